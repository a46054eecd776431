"""Finds the latents whose spread depends on other latents, and builds coordinates that undo it.

In ``normal(mean, scale)`` with weak data, an effect must shrink with its scale. In ``scale * z``
with strong data, `z` must shrink as the scale grows. Either way the children send the effect a
message that is nearly normal. So the chains move its standard score under the prior times that.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.backend.shapes import broadcast, reshaped
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import Lifted, Lifter

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.elemwise import Elemwise
from aesara.tensor.var import TensorVariable

_POSITIVE = "lognormal", "weibull", "gamma"
_FAMILIES = (
    "normal",
    "t",
    "cauchy",
    "laplace",
    "logistic",
    "gumbel",
    "multivariate_normal",
    *_POSITIVE,
)
"""Those whose coordinates have a location and a scale. Any such map keeps the density."""

_AFFINE = (aes.Mul, aes.Add, aes.Sub, aes.Neg)


class Funnel(NamedTuple):
    """A latent's prior `mean` and `sd`, of which its children see ``factor * x + offset``."""

    mean: Any
    sd: Any
    factor: Any
    offset: Any

    def given(self, precision: Any, shift: Any) -> tuple[Any, Any]:
        """The mean and sd of the prior times a message with these natural parameters."""
        variance, shift = self.sd * self.sd, shift - precision * self.offset
        share = 1 / (1 + variance * self.factor * self.factor * precision)
        return (self.mean + variance * self.factor * shift) * share, self.sd * share**0.5

    def message(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """The precision and shift for each column that suit the draws `x` and their `gradients`.

        Of several candidates that are fitted to half of the draws, it is the one that makes the
        scores of the other half nearest to normal, by the Fisher divergence.
        """
        half = len(x) // 2
        first, second = Funnel(*(y[:half] for y in self)), Funnel(*(y[half:] for y in self))

        def divergence(message: np.ndarray) -> float:
            centre, scale = second.given(*message)
            spreads = ((x[half:] - centre) / scale).std(0) * (gradients[half:] * scale).std(0)
            return np.nan_to_num(np.log(spreads).sum(), nan=np.inf)

        found = list(map(divergence, first._candidates(x[:half], gradients[:half])))
        return self._candidates(x, gradients)[np.argmin(found)]

    def _candidates(self, x: np.ndarray, gradients: np.ndarray) -> list[np.ndarray]:
        """Messages that explain the spread of each effect, or its curvature, or a part of that."""
        prior = ((self.sd * self.factor) ** 2).mean(0)
        marginal = np.maximum(1 / (x * self.factor + self.offset).var(0) - 1 / prior, 0)
        # By Stein's identity. Where the prior is narrow, the gradient is all noise.
        weights = np.minimum(self.sd, np.median(self.sd, 0)) ** 2
        children = gradients + (x - self.mean) / self.sd**2
        curvature = (weights * (children - children.mean(0)) * gradients).sum(0)
        conditional = np.maximum(curvature / (weights * self.factor**2).sum(0), 0)
        found = [np.zeros((2, x.shape[1]))]
        for precision in marginal, marginal / 8, marginal / 64, conditional, conditional / 4:
            centre, scale = self.given(precision, 0)
            shift = ((x - centre) * self.factor).sum(0) / ((scale * self.factor) ** 2).sum(0)
            is_used = (precision > 0) & np.isfinite(precision + shift)
            found.append(np.where(is_used, [precision, shift], 0))
        return found


def find_funnels(layout: Layout) -> dict[Site, Funnel | None]:
    """Every global latent, after all that its funnel reads."""
    core, sites = layout.core, layout.global_sites
    vectors = {s for s in sites if _is_shifted(s) and math.prod(s.value.type.shape) > 1}
    vectors = {s for s in vectors if s.law.family not in _POSITIVE}
    scales = [s for s in sites if vectors.isdisjoint(core.ancestors(s.latent))]
    users: dict[Variable, list[Apply]] = defaultdict(list)
    params = [x for site in core.reduced.sites for x in site.law.params]
    for node in toposort([*params, *(term.log_values for term in core.reduced.terms)]):
        for x in node.inputs:
            users[x].append(node)
    found: dict[Site, Funnel | None] = {}
    known: set[Variable] = set()
    for site in dict.fromkeys([*scales, *sites]):
        own = core.coordinates(site)
        factor, offset = _as_seen(core, site, users if site in vectors else {}, known)
        parents = core.reads(*site.law.params)
        has_funnel = _is_shifted(site) and parents <= known and (parents or core.reads(factor))
        found[site] = Funnel(own.centre, own.spread, factor, offset) if has_funnel else None
        if core.reads(own.value) <= known:
            known.add(site.latent)
    return found


def _is_shifted(site: Site) -> bool:
    return site.law.family in _FAMILIES and not site.observed


def _as_seen(
    core: Core, site: Site, users: Mapping[Variable, Sequence[Apply]], known: set[Variable]
) -> tuple[Variable, Variable]:
    """The factor and the offset that `known` latents give `site` on the way to its first child."""
    x, shape, is_aligned, is_whole = site.latent, site.value.type.shape, True, True
    factor, offset = as_float(1), as_float(0)
    while users.get(x):
        node = users[x][0]
        position, op = node.inputs.index(x), maker(x := node.outputs[0])
        is_aligned &= isinstance(node.op, Elemwise) and core.model.examples.shape(x) == shape
        if isinstance(node.op, Elemwise) and not isinstance(op, _AFFINE):
            break
        # After any other step, the offset would be in other units than the rest.
        is_whole &= is_aligned and not isinstance(op, aes.Neg)
        for other in (*node.inputs[:position], *node.inputs[position + 1 :]):
            is_single = math.prod(core.model.examples.shape(other)) == 1
            is_known = (is_single or is_aligned) and set() < core.reads(other) <= known
            if is_known:
                other = _ordinary(reshaped(other, ()) if is_single else other)
            if isinstance(op, aes.Mul) and is_known:
                factor, offset = factor * other, offset * other
            elif is_known and is_whole:
                offset += other if isinstance(op, aes.Add) else -other
            is_whole &= is_known or not isinstance(op, aes.Mul)
        is_whole &= not (isinstance(op, aes.Sub) and position)
    return factor, offset


def _ordinary(x: Variable) -> Variable:
    """`x`, with zero where it is NaN or so large that it masks an entry, as ``log(0)`` does."""
    return at.switch(abs(x := as_float(x)) < 1e12, x, 0)


class ScoreGraphs:
    """Graphs of rows of `scores`, which are the coordinates of latents that have no funnel.

    Attributes
    ----------
    messages
        The inputs after `scores`: the precision and the shift of each column's message.
    parts
        The columns of `scores` for each latent, in their order.
    points, value
        The layout's own coordinates, and the log density of the scores.
    columns, funnels
        Where each funnel lies; and its parts ``(rows, size)``, if `scores` are in fact points.
    """

    def __init__(self, layout: Layout) -> None:
        self.scores = placeholder((None, layout.dimension))
        self.messages = [placeholder((layout.dimension,)) for _ in range(2)]
        self._layout, self._sites = layout, find_funnels(layout)
        self._parts = {free: self.scores[:, own] for free, own in layout.columns.items()}
        self.parts = list(self._parts.values())
        self.columns = [
            layout.columns[layout.core.coordinates(site).free]
            for site, funnel in self._sites.items()
            if funnel
        ]
        parts, log_jacobians, _ = self._walk(from_scores=True)
        changes = {old: parts[free] for free, old in layout.parts.items()}
        (value,) = graphs.replace([layout.elimination.log_partition], changes)
        self.value = sum(log_jacobians, value)
        self.points = at.concatenate(list(changes.values()), 1)
        self.funnels = self._walk(from_scores=False)[2]

    def _walk(self, from_scores: bool) -> tuple[dict, list[TensorVariable], list[TensorVariable]]:
        """The coordinates of each latent, their log Jacobians, and the parts of the funnels."""
        layout, core = self._layout, self._layout.core
        lifter, rows = Lifter(core.model, np.inf), self.scores.shape[0]
        parts, log_jacobians, funnels = dict(self._parts), [], []
        for site, funnel in self._sites.items():
            own = core.coordinates(site)
            shape, columns = own.free.type.shape, layout.columns[own.free]
            x, flat = reshaped(parts[own.free], (None, *shape)), (None, math.prod(shape))
            if funnel:
                funnel = Funnel(*(as_float(lifter(p).with_ndim(len(shape)).value) for p in funnel))
                funnels += [reshaped(broadcast(p, (rows, *shape)), flat) for p in funnel]
            if funnel and from_scores:
                centre, scale = funnel.given(
                    *(reshaped(m[columns], (1, *shape)) for m in self.messages)
                )
                x = centre + scale * x
                parts[own.free] = reshaped(x, flat)
                log_jacobians.append(at.log(scale).sum(list(range(1, x.ndim))))
            lifter.bind(own.free, Lifted(x, shape))
            if core.reads(own.value) <= {each.latent for each in layout.global_sites}:
                lifter.bind(site.latent, lifter(own.value))
        return parts, log_jacobians, funnels
