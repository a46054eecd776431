"""Weighted rows of a lattice, what was read off them, and how large its errors are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.lattice.averages import Estimate, Rows, average, evidence_of
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.moments import moments_of
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.proposal import Proposal, effective_size, normalised
from aeppl_sigma.inference.lattice.readouts import LatentStates, MeanAndVariance, Readout
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.model.ir import Site

import numpy as np


@dataclass(frozen=True)
class Solution:
    """Weighted rows, and what was read off them.

    Attributes
    ----------
    bias
        What a finer or wider lattice changes: in the log evidence, and in means in units of the sd.
    failure
        Why the tolerance was not met, if it was not.
    """

    layout: Layout
    rows: Rows
    log_weights: np.ndarray
    estimates: dict[Site, Estimate]
    proposal: Proposal | None = None
    bias: tuple[float, float] = (0.0, 0.0)
    failure: str | None = None

    @property
    def exact(self) -> bool:
        return not self.layout.core.continuous

    @property
    def evidence(self) -> tuple[float, float]:
        """The log evidence and its standard error."""
        value, error = evidence_of(self.log_weights, len(self.rows.seeds))
        return value, float(np.hypot(error, self.bias[0]))

    def error_of(self, estimate: Estimate) -> np.ndarray:
        """The standard error of a mean, bias included."""
        if self.exact:
            return estimate.error
        return np.hypot(
            estimate.error, self.bias[1] * np.where(estimate.sd < np.inf, estimate.sd, 0)
        )

    def sd_error(self) -> float:
        """The largest standard error of an sd, as a share of it."""
        known = [each for each in self.estimates.values() if each.sd_error is not None]
        return max((largest_share(each.sd_error, each) for each in known), default=0.0)

    def is_too_narrow(self) -> bool:
        """Whether, in some direction, only a few floats lie within the posterior's sd."""
        spacing = 4 * np.finfo(float_dtype()).eps
        for site in {local.site for local in self.layout.locals}:
            own = self.estimates.get(site)
            if (
                own
                and site.law.support().upper is None
                and (own.sd < spacing * abs(own.mean)).any()
            ):
                return True
        weights = normalised(np, self.log_weights)
        if not 0 < 2 * self.layout.dimension < effective_size(np, self.log_weights):
            return False
        kept = weights > 1e-6 * weights.max()
        points, weights = self.rows.points[kept], weights[kept]
        offsets = points - points[weights.argmax()]
        offsets = (offsets - weights @ offsets) * np.sqrt(weights)[:, None]
        # Near 0 floats are dense, but their exponentials are not: the density then falls in steps.
        levels = np.unique((self.log_weights + self.rows.log_proposal)[kept].round(9))
        floor = 1 if 8 * len(levels) < len(weights) else np.finfo(float_dtype()).tiny
        sizes = np.maximum(weights @ abs(points), floor)
        return bool(np.linalg.svd(offsets / sizes, compute_uv=False).min() < spacing)

    def worst(self) -> tuple[float, str]:
        """The largest error, as `Auto` measures them, and what it is the error of."""
        errors = [(self.evidence[1], "the log evidence")]
        for site, estimate in self.estimates.items():
            errors.append((largest_share(self.error_of(estimate), estimate), repr(site.name)))
        return max(errors)


def largest_share(errors: Any, estimate: Estimate) -> float:
    """The largest of `errors` as a share of the sd. A state that is all but sure has none."""
    scale = np.maximum(
        estimate.sd, 1e-3 if estimate.states is not None else 1e-9 * abs(estimate.mean)
    )
    with np.errstate(all="ignore"):
        shares = errors / scale
    return float(np.max(shares, initial=0, where=np.isfinite(shares)))


def reports(layout: Layout) -> dict[Site, Readout]:
    """A readout for each latent that bears on the evidence; if exact, for those on the lattice."""

    def build() -> dict[Site, Readout]:
        core, belief = layout.core, layout.elimination.belief
        closed = [site for each in core.conditionals for site in each.sites if core.continuous]
        found: dict[Site, Readout] = {}
        for site in [*core.sites, *closed]:
            if site in layout.states:
                found[site] = LatentStates(layout, site, belief)
            elif (moments := moments_of(core, site.latent, ())) is not None:
                found[site] = MeanAndVariance(layout, moments, belief)
        return found

    return layout.cached("reports", build)


def widened(
    design: Design, states: Mapping[Site, range], estimates: Mapping[Site, Estimate]
) -> dict[Site, range]:
    """`states`, with each window grown at the ends where `estimates` show mass."""
    result = dict(states)
    for site, span in design.spans([site for site in states if site in estimates]).items():
        if not span.whole and estimates[site].mean.size:
            ends = design.open_ends(site, states[site], estimates[site].probs)
            result[site] = span.widened(states[site], *map(bool, ends))
    return result


def cut_error(design: Design, solution: Solution) -> tuple[float, float]:
    """What the windows may leave out, in the units of `Solution.bias`.

    A tail that falls as slowly as a finite variance allows holds four times the outer eighth.
    """
    lost, shift, states = 0.0, 0.0, solution.layout.states
    for site, span in design.spans(list(states)).items():
        own, estimate = states[site], solution.estimates[site]
        assert estimate.probs is not None
        edge = max(len(own) // 8, 1)
        below = (own.start > span.low) * estimate.probs[..., :edge].sum(-1)
        above = (own.stop <= span.high) * estimate.probs[..., -edge:].sum(-1)
        mass = 4 * (below + above)
        lost = max(lost, float(np.max(mass, initial=0)))
        shift = max(shift, largest_share(mass * len(own), estimate))
    return lost, shift


def weigh(target: Target, rows: Rows, proposal: Proposal | None = None) -> Solution:
    """The weight of each row, and the estimate of each of the layout's `reports`."""
    readouts = reports(target.layout)
    log_weights, estimates = average(target, rows, list(readouts.values()))
    found = dict(zip(readouts, estimates))
    return Solution(target.layout, rows, defined(log_weights), found, proposal)


def defined(log_weights: np.ndarray) -> np.ndarray:
    """The rare NaN is an overflow at a far particle. More of them are the model's fault."""
    undefined = ~(log_weights < np.inf)
    if not undefined.any():
        return log_weights
    if undefined.mean() > 0.1:
        raise ModelError(
            "The log density is NaN or +inf for values that the latents can take. Check the "
            "potentials, and every log, root, power and division between the variables."
        )
    return np.where(undefined, -np.inf, log_weights)
