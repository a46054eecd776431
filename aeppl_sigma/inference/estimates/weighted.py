"""Weighted rows of a lattice, what was read off them, and how large its errors are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference import watch
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.mesh import Mesh
from aeppl_sigma.inference.density.predictor import Predictor
from aeppl_sigma.inference.estimates.averages import Estimate, JointParticles, average, evidence_of
from aeppl_sigma.inference.estimates.moments import moments_of
from aeppl_sigma.inference.estimates.readouts import LatentStates, MeanAndVariance, Readout
from aeppl_sigma.inference.estimates.weights import effective_size, normalised, resample
from aeppl_sigma.model.ir import Site

import numpy as np

DEFAULT_TOLERANCE = 0.03

UNDEFINED = (
    "The log density is NaN or +inf for values that the latents can take. Check the potentials, "
    "and every log, root, power and division between the variables."
)

_ERROR_FLOOR = 1e-3
"""No smaller error is stated: replicates cannot see the far tails that none of them reaches."""

_LEAST_DRAWS = 20
"""Particles that are worth fewer draws than this cannot even measure their error."""

_THINNED_ROWS = 128
"""The effective number of rows that `WeightedRows.thinned` keeps at least."""

_LARGE_CELLS = 2e5
"""Closed forms with fewer entries in all rows together are read in some hundredths of a second."""


class Proposal(Protocol):
    """A law of the global latents, from which lookups can have more particles."""

    @property
    def cost(self) -> float:
        """About how many lattice cells take as long as drawing one point."""

    def draw(
        self, count: int, copies: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """`copies` independent sets of `count` points, end to end, and their log density."""


@dataclass(frozen=True)
class WeightedRows:
    """Weighted rows, and what was read off them.

    Attributes
    ----------
    bias
        What a finer or wider lattice changes: in the log evidence, and in means in units of the sd.
    failure
        Why the tolerance was not met, if it was not.
    efficiency
        What a row is worth as a share of an independent one, if the rows come from chains.
    unweighed
        The names of the global latents that have far ridges which the rows leave out.
    """

    layout: Layout
    particles: JointParticles
    log_weights: np.ndarray
    estimates: dict[Site, Estimate]
    proposal: Proposal | None = None
    bias: tuple[float, float] = (0.0, 0.0)
    failure: str | None = None
    efficiency: float = 1.0
    predictor: Predictor | None = None
    meshes: Sequence[Mesh] | None = None
    unweighed: frozenset[str] = frozenset()

    @property
    def exact(self) -> bool:
        return not self.layout.core.continuous

    @cached_property
    def evidence(self) -> tuple[float, float]:
        """The log evidence and its standard error."""
        value, error = evidence_of(self.log_weights, len(self.particles.seeds))
        return value, float(np.hypot(error, self.bias[0]))

    def misses(self, other: "WeightedRows") -> bool:
        """Whether `other` clearly has more evidence, which importance weights seldom overstate."""
        (own, own_error), (found, error) = self.evidence, other.evidence
        return other.efficiency == 1 and found - own > 4 * np.hypot(own_error, error)

    @property
    def best_row(self) -> np.ndarray:
        """The point of the greatest weight, ``(1, dimension)``."""
        return self.particles.points[[self.log_weights.argmax()]]

    @cached_property
    def effective_size(self) -> float:
        """The number of equally weighted draws that the joint particles are worth."""
        size = effective_size(np, self.log_weights) if self.layout.dimension else np.inf
        return float(self.efficiency * size)

    @cached_property
    def thinned(self) -> "WeightedRows | None":
        """Evenly spaced rows of each replicate, if the closed forms are large.

        The variance of those lies mostly within a row, so few rows often serve to read them.
        """
        count = len(self.log_weights)
        if not self.layout.dimension or self.layout.core.closed_entries * count < _LARGE_CELLS:
            return None
        return self.thinned_by(effective_size(np, self.log_weights) / _THINNED_ROWS)

    def thinned_by(self, factor: float) -> "WeightedRows":
        """Every k-th row of each replicate, for a k of at most `factor`."""
        particles = self.particles
        rows = np.arange(len(self.log_weights)).reshape(len(particles.seeds), -1)
        # Every k-th point of a lattice rule is such a rule too, if k divides their number.
        most = min(factor, rows.shape[1])
        step = max((k for k in range(1, int(most) + 1) if not rows.shape[1] % k), default=1)
        kept = (rows[:, ::step] + particles.seeds[:, None] % step).ravel()
        fewer = JointParticles(
            particles.points[kept], particles.log_proposal[kept], particles.seeds
        )
        return replace(self, particles=fewer, log_weights=self.log_weights[kept], proposal=None)

    def pooled(self, other: "WeightedRows") -> "WeightedRows":
        """With `other` replicates of the same length, from the same proposal.

        The bias of either must be that of its heaviest row.
        """
        ours, theirs = self.particles, other.particles
        columns = zip(*((x.points, x.log_proposal, x.seeds) for x in (ours, theirs)))
        log_weights = np.concatenate([self.log_weights, other.log_weights])
        share = normalised(np, log_weights)[len(ours.points) :].sum()
        found = {site: self.estimates[site].pooled(x, share) for site, x in other.estimates.items()}
        particles = JointParticles(*map(np.concatenate, columns))
        bias = max((1 - share) * self.bias[0], share * other.bias[0])
        return replace(
            self, particles=particles, log_weights=log_weights, estimates=found, bias=(bias, bias)
        )

    def state_probs(self) -> dict[Site, Any]:
        """For each discrete latent, the probabilities of each entry's states."""
        return {site: self.estimates[site].probs for site in self.layout.states}

    def as_starts(self, layout: Layout, points: np.ndarray) -> np.ndarray:
        """`points` of another `layout`, with the heaviest rows in the latents that both hold."""
        ours, theirs = (
            {site.name: own.columns[own.core.coordinates(site).free] for site in own.global_sites}
            for own in (self.layout, layout)
        )
        # Among rows of equal weight, those that are evenly spaced come first.
        phases = np.arange(len(self.log_weights)) % max(len(self.log_weights) // len(points), 1)
        chosen, points = (
            np.resize(np.lexsort([phases, -self.log_weights]), len(points)),
            points.copy(),
        )
        for name in ours.keys() & theirs.keys():
            points[:, theirs[name]] = self.particles.points[chosen, ours[name]]
        return points

    def error_of(self, estimate: Estimate) -> np.ndarray:
        """The standard error of a mean, bias included."""
        if self.exact:
            return estimate.error
        return np.hypot(
            estimate.error, self.bias[1] * np.where(estimate.sd < np.inf, estimate.sd, 0)
        )

    def sd_error(self, kurtosis: float = 0) -> float:
        """The largest standard error of an sd, as a share of it, past this `kurtosis`."""
        known: Any = [each for each in self.estimates.values() if each.sd_error is not None]
        errors = (np.where(each.kurtosis > kurtosis, each.sd_error, 0) for each in known)
        return max(map(largest_share, errors, known), default=0.0)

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
        if not 0 < 2 * self.layout.dimension < 1 / (weights @ weights):
            return False
        count = 128 + 8 * self.layout.dimension * (is_few := self.layout.dimension <= 100)
        points = self.particles.points[resample(weights, count, np.random.default_rng(0))]
        offsets = points - points[0]
        offsets = (offsets - offsets.mean(0)) / np.sqrt(count)

        def is_unresolved(floor: float) -> bool:
            """Of hundreds of coordinates, each is judged alone."""
            own = offsets / np.maximum(abs(points).mean(0), floor)
            sds = np.linalg.svd(own, compute_uv=False) if is_few else np.linalg.norm(own, axis=0)
            return bool(sds.min() < spacing)

        if not is_unresolved(1):
            return False
        # Near 0 floats are dense, but their exponentials are not: the density then falls in steps.
        kept = weights > 1e-6 * weights.max()
        levels = np.unique((self.log_weights[kept] + self.particles.log_proposal[kept]).round(9))
        return 8 * len(levels) < kept.sum() or is_unresolved(float(np.finfo(float_dtype()).tiny))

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
    return float(np.maximum.reduce(shares, None, initial=0, where=np.isfinite(shares)))


def reports(layout: Layout) -> dict[Site, Readout]:
    """A readout for each latent that bears on the evidence; if exact, for those on the lattice."""

    def build() -> dict[Site, Readout]:
        core, beliefs = layout.core, layout.beliefs
        closed = [site for each in core.conditionals for site in each.sites if core.continuous]
        found: dict[Site, Readout] = {}
        for site in [*core.sites, *closed]:
            if site in layout.states or site.sampled:
                found[site] = LatentStates(layout, site, beliefs)
            elif (moments := moments_of(core, site.latent, ())) is not None:
                found[site] = MeanAndVariance(layout, moments, beliefs)
        return found

    return layout.memo("reports", build)


def weigh(
    density: Density,
    particles: JointParticles,
    proposal: Proposal | None = None,
    log_weights: np.ndarray | None = None,
) -> WeightedRows:
    """The weight of each row unless it is given, and the estimate of each of the `reports`."""
    readouts = reports(density.layout)
    log_weights, estimates = average(density, particles, list(readouts.values()), log_weights)
    found = dict(zip(readouts, estimates))
    log_weights = defined(log_weights, particles.log_proposal)
    weighted = WeightedRows(density.layout, particles, log_weights, found, proposal)
    weighted = replace(weighted, predictor=density.predictor, meshes=density.meshes)
    if found:
        watch.offer(len(log_weights), lambda: weighted, lambda: weighted.worst()[0])
    return weighted


def judged(weighted: WeightedRows, tolerance: float = DEFAULT_TOLERANCE) -> WeightedRows:
    """With a floor under its errors, and with a `failure` if those cannot be trusted."""
    if weighted.exact:
        return weighted
    floor = min(_ERROR_FLOOR, tolerance / 10) * (4 if weighted.layout.dimension > 2 else 1)
    weighted = replace(weighted, bias=(max(weighted.bias[0], floor), max(weighted.bias[1], floor)))
    failure = None
    if weighted.is_too_narrow():
        failure = "the posterior is narrower than floating-point numbers can resolve"
    elif weighted.failure:
        return weighted
    elif weighted.effective_size < _LEAST_DRAWS:
        failure = f"the joint particles are worth only {weighted.effective_size:.0f} draws"
    elif not np.isfinite(weighted.worst()[0]):
        failure = "the particles miss the posterior"
    return replace(weighted, failure=failure)


def in_bulk(xp: Any, log_weights: Any, log_proposal: Any, depth: float = 4) -> Any:
    """Which rows were proposed as densely as one whose log weight is within `depth` of the top."""
    finite = xp.where(log_weights < np.inf, log_weights, -np.inf)
    least = xp.where(finite > finite.max() - depth, log_proposal, np.inf).min()
    return (log_proposal >= least) & (log_proposal < np.inf)


def defined(log_weights: np.ndarray, log_proposal: np.ndarray | None = None) -> np.ndarray:
    """The log weights, with ``-inf`` for the rare NaN, which is an overflow at a far particle.

    More of them are the model's fault, and so is one that `log_proposal` shows to be in the bulk.
    """
    undefined = ~(log_weights < np.inf)
    if not undefined.any():
        return log_weights
    is_near = log_proposal is not None and undefined[in_bulk(np, log_weights, log_proposal)].any()
    if is_near or undefined.mean() > 0.1:
        raise ModelError(UNDEFINED)
    return np.where(undefined, -np.inf, log_weights)
