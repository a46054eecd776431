"""Lookups along one dimension: a quantity of known law, or a coordinate of the global latents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator, toposort
from aeppl_sigma.backend.graphs import as_float, float_dtype, placeholder
from aeppl_sigma.backend.walks import postorder
from aeppl_sigma.inference.density.core import Core, is_discrete
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.draws import complete, draw_lattice
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.moments import Moments
from aeppl_sigma.inference.estimates.quadrature import Integral, integrate
from aeppl_sigma.inference.estimates.weights import normalised
from aeppl_sigma.model.laws import Law
from aeppl_sigma.model.laws.patterns import Originals

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.var import TensorVariable as Tensor

_REMOTE, _REMOTE_IN_CLOSED_FORM = 1e-20, 1e-100
"""Tails are followed until their density has fallen this far."""

_LINES_AT_ONCE = 2000


def kink_of(node: Apply, poles: bool = False) -> Tensor | None:
    """What changes sign where `node` has a pole; or, unless only `poles` count, jumps or bends."""
    op, inputs = getattr(node.op, "scalar_op", None), node.inputs
    if not isinstance(node.op, Elemwise):
        return None
    if isinstance(op, aes.TrueDivide | aes.Reciprocal):
        return as_float(inputs[-1])
    if isinstance(op, aes.Tan):
        return at.cos(inputs[0])
    if isinstance(op, aes.Pow | aes.Abs | aes.Sqr | aes.Sgn):
        return None if poles and not isinstance(op, aes.Pow) else as_float(inputs[0])
    compares = isinstance(op, aes.LogicalComparison | aes.ScalarMaximum | aes.ScalarMinimum)
    return as_float(inputs[0]) - as_float(inputs[1]) if compares and not poles else None


def law_of(expectations: Expectations, x: Tensor) -> Law | None:
    """The law of each entry of `x` given the lattice, if it is a known and continuous one."""
    moments, site = expectations.moments(x), expectations.core.site_of.get(x)
    law = None if moments is None else moments.law
    if law is None and site in expectations.core.predicted and site.time_axis is None:
        law = site.law
    return law if law and not any(law.param_ndims) and law.support().kind == "real" else None


@dataclass(frozen=True)
class Entrywise:
    """An expression as an entrywise function of `operands`, of which the `subjects` are random.

    Attributes
    ----------
    laws
        Of those subjects whose law is known.
    function
        From a vector for each operand, to the values and the kinks.
    """

    operands: list[Tensor]
    subjects: list[Tensor]
    laws: dict[Tensor, Law]
    function: Evaluator

    @staticmethod
    def of(expectations: Expectations, expression: Tensor) -> "Entrywise":
        """With a single subject of known law if possible, and else with the largest such ones."""

        def build() -> Entrywise:
            whole = _split(expectations, expression, early=False)
            is_single = len(whole.subjects) == len(whole.laws) == 1
            return whole if is_single else _split(expectations, expression, early=True)

        return expectations.weighted.layout.memo(("entrywise", expression), build)

    def along(
        self,
        expectations: Expectations,
        subject: Tensor,
        shape: tuple[int, ...],
        entries: Any = None,
        scales: Any = None,
    ) -> Integral:
        """The moments over `subject` alone: of all entries, or roughly of some, at one draw."""
        law, is_whole = self.laws[subject], entries is None
        key = ("line", subject)
        line_of_law = expectations.weighted.layout.memo(key, partial(_line_of_law, law))
        draw = {} if is_whole else expectations.one_draw
        others = [x for x in self.operands if x is not subject]
        arrays = [
            np.broadcast_to(x[0], shape).ravel()
            for x in expectations.evaluate(draw, [*law.params, *others])
        ]
        params, given = arrays[: len(law.params)], dict(zip(others, arrays[len(law.params) :]))

        def line(own: np.ndarray, lines: np.ndarray, t: np.ndarray) -> Any:
            at_entries = own[lines]
            x, logs = line_of_law(t.astype(float_dtype()), *(p[at_entries] for p in params))
            inputs = (
                given[v][at_entries] if v in given else x.astype(v.dtype) for v in self.operands
            )
            values, *kinks = self.function(*inputs)
            return logs, values.astype(float), np.reshape(kinks, (len(kinks), len(t))).T

        is_fixed = not expectations.core.reads(*law.params)
        remote = _REMOTE_IN_CLOSED_FORM if is_fixed and float_dtype() == "float64" else _REMOTE
        entries = np.arange(math.prod(shape)) if is_whole else entries
        parts = [
            integrate(partial(line, own), len(own), remote, None if is_whole else scales[own])
            for own in np.array_split(entries, 1 + len(entries) // _LINES_AT_ONCE)
        ]
        return Integral(*map(np.concatenate, zip(*parts)))


def _split(expectations: Expectations, expression: Tensor, early: bool) -> Entrywise:
    """Down through entrywise Ops: all the way, or if `early` only to the first known laws."""
    reads, first = expectations.core.reads, Originals()

    def parts(x: Tensor) -> list[Tensor]:
        op = x.owner and x.owner.op
        pads = isinstance(op, DimShuffle) and list(op.new_order) == [
            *["x"] * len(op.augment),
            *range(x.owner.inputs[0].ndim),
        ]
        if not (reads(x) and (pads or isinstance(op, Elemwise))):
            return []
        return (
            []
            if early and not pads and law_of(expectations, x)
            else list(map(first, x.owner.inputs))
        )

    flat: dict[Tensor, Any] = {}
    operands, kinks = [], []
    for x in postorder([first(expression)], parts):
        inputs = [flat[v] for v in parts(x)]
        if not inputs:
            flat[x] = placeholder((None,), x.dtype)
            operands.append(x)
        elif isinstance(x.owner.op, DimShuffle):
            flat[x] = inputs[0]
        else:
            flat[x] = x.owner.op(*inputs)
            kinks.append(kink_of(flat[x].owner))
    subjects = [x for x in operands if reads(x)]
    laws = {x: law for x in subjects if (law := law_of(expectations, x))}
    outputs = [flat[first(expression)], *(x for x in kinks if x is not None)]
    return Entrywise(operands, subjects, laws, Evaluator([flat[x] for x in operands], outputs))


def _line_of_law(law: Law) -> Evaluator:
    """From positions in the free coordinate and the parameters, to values and log densities."""
    t, params = placeholder((None,)), [placeholder((None,), x.dtype) for x in law.params]
    general = law.with_params(tuple(params))
    centre, spread = general.guess()
    return Evaluator([t, *params], general.from_free(centre + spread * t))


def kinks_in(core: Core, expressions: Sequence[Tensor], poles: bool = False) -> list[Tensor]:
    """The kinks of `expressions` that read continuous latents."""

    def build() -> list[Tensor]:
        kinks = (kink_of(node, poles) for node in toposort(expressions))
        return [x for x in kinks if x is not None and reads_continuous(core, x)]

    return core.memo(("kinks", poles, *expressions), build)


def reads_continuous(core: Core, x: Any) -> bool:
    """Whether `x` reads a continuous latent."""
    return not all(is_discrete(core.site_of[latent]) for latent in core.reads(x))


def values_at(
    own: Expectations, density: Density, points: np.ndarray, expressions: Sequence[Tensor]
) -> list[np.ndarray]:
    """`expressions` at one draw given each of these `points` of the global latents."""
    rng, count = np.random.default_rng(own.seed), len(points)
    draws = draw_lattice(density, points, np.arange(count), rng, expressions)
    draws = complete(own.core, own.design.forward, own.values, draws, count, rng, expressions)
    return [x.astype(float) for x in own.evaluate(draws, expressions)]


class Axes:
    """Lines along the coordinates of the global latents, through the densest row."""

    def __init__(self, expectations: Expectations) -> None:
        self._expectations, weighted = expectations, expectations.weighted
        self._density, points = expectations.density(weighted.layout), weighted.particles.points
        weights = normalised(np, weighted.log_weights)
        levels = weighted.log_weights + np.where(weights > 0, weighted.particles.log_proposal, 0)
        self._centre = points[levels.argmax()]
        self._points, self._weights, self._levels = points, weights, levels

    def _spreads(self, columns: np.ndarray) -> np.ndarray:
        """Mean distances from the centre, which a heavy tail inflates little."""
        offsets = abs(self._points[:, columns] - self._centre[columns])
        return (self._weights @ np.sqrt(offsets)) ** 2 * 1.5

    def _at(
        self, columns: np.ndarray, steps: np.ndarray, expressions: Sequence[Tensor]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The log density after these steps, and `expressions` at one draw there, flattened."""
        own, core = self._expectations, self._expectations.core
        moves, places = np.unique(columns + 1j * steps, return_inverse=True)
        points = np.tile(self._centre, (len(moves), 1))
        points[np.arange(len(moves)), moves.real.astype(int)] += moves.imag
        logs = self._density.log_density(np.vstack([points, self._centre]))
        is_sampled = not core.reads(*expressions) <= {s.latent for s in own.design.global_sites}
        is_sampled |= bool(core.reads(*core.continuous_values))  # as a discrete bound does
        # Nothing need be valid where there is no weight. That of a cell grows with its distance.
        weights = logs[:-1] - logs[-1] + np.log(np.hypot(1, moves.imag))
        least = 3 * math.log(_REMOTE) if is_sampled else 1.5 * math.log(_REMOTE_IN_CLOSED_FORM)
        is_alive = (weights > least) & (weights < np.inf)
        points[~is_alive] = self._centre
        found = [x.reshape(len(x), -1) for x in values_at(own, self._density, points, expressions)]
        logs = np.where(is_alive, logs[:-1], -np.inf)[places]
        return logs, [x[places % len(x)] for x in found]

    def moments(self, moments: Moments, shape: tuple[int, ...]) -> Integral:
        """The means of all entries, if there is one coordinate and `moments` read nothing else."""
        kinks, zero = kinks_in(self._expectations.core, [moments.mean]), np.zeros(1, int)
        (spread,) = self._spreads(zero)

        def line(entries: np.ndarray, t: np.ndarray) -> Any:
            logs, (values, *signs) = self._at(zero, spread * t, [moments.mean, *kinks])
            return logs, values[np.arange(len(t)), entries], np.hstack([values[:, :0], *signs])

        # The rows show the modes.
        order = self._points[:, 0].argsort()
        ranks = self._weights[order].cumsum().searchsorted(np.linspace(0.001, 0.999, 40))
        levels = np.pad(self._levels[order], 1, constant_values=-np.inf)
        peaks = np.flatnonzero((levels[1:-1] > levels[:-2]) & (levels[1:-1] >= levels[2:]))
        ranks = np.r_[ranks, peaks[np.argsort(-levels[peaks + 1])[:256]]]
        marks = (self._points[order[ranks], 0] - self._centre) / spread
        return integrate(line, math.prod(shape), _REMOTE_IN_CLOSED_FORM, marks=marks)

    def orders(
        self, moments: Moments, columns: np.ndarray, entries: np.ndarray, scales: np.ndarray
    ) -> np.ndarray:
        """For these `entries`, how many moments exist along all of these `columns`."""
        poles, spreads = (
            kinks_in(self._expectations.core, moments.parts, True),
            self._spreads(columns),
        )
        most = np.full(len(entries), 2)
        least = self._density.log_density(self._centre[None]) + math.log(_REMOTE)

        def line(lines: np.ndarray, t: np.ndarray) -> Any:
            axes, own = np.divmod(lines, len(entries))
            logs, found = self._at(columns[axes], spreads[axes] * t, [*moments.parts, *poles])
            parts, signs = found[: len(moments.parts)], found[len(moments.parts) :]
            values, *variance = (x[np.arange(len(t)), entries[own] % x.shape[1]] for x in parts)
            if variance:
                is_heavy = ~np.isfinite(variance[0])
                most[own[is_heavy & (logs > least)]] = 1
                values = abs(values) + np.sqrt(np.where(is_heavy, 0, variance[0]))
            return logs, values, np.hstack([np.empty((len(t), 0)), *signs])

        orders = integrate(
            line, len(columns) * len(entries), _REMOTE, np.tile(scales[entries], len(columns))
        ).orders
        return np.minimum(orders.reshape(len(columns), -1).min(0), most)
