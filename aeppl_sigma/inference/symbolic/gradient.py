"""The gradient of the log evidence on one lattice, and whether its particles can give it.

The proposals follow the inputs, which cancels the quadrature's error. That needs a value which
hardly depends on where the particles lie. The *roughness* is how much it does: its gradient in a
shift of a proposal by one spread, or in a stretch. Only a jump, or a step that the particles do not
resolve, makes that large. Such particles are held fixed, and miss what an input that moves the step
adds. So the gradient in an input that may do so is compared with differences of the value.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from aeppl_sigma.backend.gradients import NoDerivative, gradient
from aeppl_sigma.backend.graphs import as_float, float_dtype, placeholder
from aeppl_sigma.inference.density.backends import Arrays
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Local
from aeppl_sigma.inference.symbolic.attempt import Attempt
from aeppl_sigma.inference.symbolic.jumps import inputs_in_likelihood, steps_in
from aeppl_sigma.ops.zeros import completed

import aesara.tensor as at
import numpy as np
from aesara.gradient import NullTypeGradError
from aesara.tensor.var import TensorVariable

_ROUGH = 0.05
"""A smooth density has far less roughness than this, and a jump of ordinary height far more."""

_MANY_DRAWS = 2000
"""Random particles show their roughness only if they are worth so many."""

_SHRINK = 2.5

_MOVING_STEP = (
    "The density jumps in a continuous latent (of {}), or is too steep for its particles, at a "
    "place that a parameter moves. So they cannot give the gradient in that parameter. Put a wider "
    "sigmoid in place of the step, or move the latent's own law and keep the step fixed. The value "
    "alone is right."
)
_EMPTY_ROWS = (
    "A probability or rate of exactly zero rules out some values of a continuous latent (of {}), "
    "and the gradient depends on those. Evaluate it slightly above zero."
)


class Gradient:
    """The gradient of an attempt's value in the inputs at the positions `wrt`.

    Attributes
    ----------
    rough_locally, rough_globally
        Whether the local or the joint particles miss a step that one of those inputs may move.
    """

    def __init__(self, attempt: Attempt, wrt: tuple[int, ...]) -> None:
        self._attempt, self._wrt = attempt, wrt
        layout, proposal, xp = attempt.layout, attempt.proposal, attempt.xp
        is_checked, follows = attempt.tolerance < np.inf, not steps_in(layout)
        self._doubtful = inputs_in_likelihood(layout.core, wrt) if is_checked else []
        limit = _ROUGH if is_checked else np.inf
        self._program = _program(attempt.density, wrt, limit, follows, bool(self._doubtful))
        weights = attempt.weights if layout.dimension else xp.ones(1)
        self._totals, local_roughness, in_points = self._sums(weights)
        roughness = np.inf if layout.dimension else 0
        if not proposal and in_points is not None and weights @ weights < 1 / _MANY_DRAWS:
            # Gradients in the latents have mean zero, unless the particles miss a step.
            imbalance = abs(in_points.sum(0)) / abs(in_points).sum(0)
            roughness = np.nan_to_num(imbalance.max(), nan=np.inf) - 4 * np.linalg.norm(weights)
        if proposal and (follows or self._doubtful):
            added, roughness = proposal.pull_back(weights, in_points)
            if follows:
                more = self._sums(xp.where(roughness > limit, 0, added))[0]
                self._totals = [a + b for a, b in zip(self._totals, more)]
        matters = bool(self._doubtful) & (attempt.value > -np.inf)
        self.rough_locally = matters & (local_roughness > _ROUGH)
        self.rough_globally = matters & (roughness > _ROUGH)

    def _sums(self, weights: Any, chunks: Any = None) -> tuple[Arrays, Any, Any]:
        """`_program` for all rows, or these `chunks`. Its gradients in the points may be None."""
        attempt, count = self._attempt, len(self._wrt)
        xp, in_points = attempt.xp, []
        totals: list[Any] = [0] * (count + 1)
        for chunk in chunks or attempt.chunks:
            own = weights[chunk].astype(float_dtype())
            # A row without weight may hold overflows, so a sound one stands in for it.
            sound = xp.where(own != 0, xp.arange(len(own)), abs(own).argmax())
            rows = [x[chunk][sound] for x in attempt.rows]
            found = attempt.density.call(self._program, rows, attempt.density.grids, own)
            totals = [total + xp.where(own.any(), x, 0) for total, x in zip(totals, found)]
            in_points += found[count + 1 :]
        return totals[:count], totals[count].max(), xp.concatenate(in_points) if in_points else None

    def errors(self, groups: Sequence[np.ndarray]) -> Arrays:
        """The standard error of each entry, from its spread among independent `groups` of rows."""
        weights, squares = self._attempt.weights, [0] * len(self._wrt)
        for own in groups:
            parts = zip(squares, self._sums(weights, [own])[0], self._totals)
            squares = [sum_ + (x - weights[own].sum() * whole) ** 2 for sum_, x, whole in parts]
        return [np.asarray(np.sqrt(x)) for x in squares]

    def contradicted(self) -> Arrays:
        """For each input, whether differences of the value show its gradient to be wrong."""
        attempt, is_rough = self._attempt, self.rough_locally | self.rough_globally
        only_if = attempt.density.backend.only_if
        return [
            position in self._doubtful and only_if(is_rough, _contradicted, attempt, position, x)
            for position, x in zip(self._wrt, self._totals)
        ]

    def arrays(self, moves_a_step: Arrays) -> Arrays:
        """The gradient in each input, unless one `moves_a_step` that the particles miss."""
        attempt = self._attempt
        totals = self._unless(moves_a_step, self._totals, _MOVING_STEP)
        may_be_empty = attempt.density.backend.traced or -np.inf in attempt.log_weights
        if not (attempt.layout.dimension and may_be_empty):
            return totals
        gains = _gains_of_empty_rows(attempt, self._wrt)
        # The proposal was not fitted to those rows, so it cannot tell how much they gain.
        unsure = [abs(gain) > attempt.tolerance * (1 + abs(x)) for gain, x in zip(gains, totals)]
        return self._unless(unsure, [a + b for a, b in zip(totals, gains)], _EMPTY_ROWS)

    def _unless(self, faults: Arrays, gradients: Arrays, cause: str) -> Arrays:
        """`gradients`, if none has a fault. A trace cannot raise, and gives NaN for those."""
        attempt = self._attempt
        if attempt.density.backend.traced:
            return [attempt.xp.where(fault, np.nan, x) for fault, x in zip(faults, gradients)]
        if any(map(np.any, faults)):
            names = ", ".join(repr(site.name) for site in attempt.layout.core.continuous[:6])
            raise NoDerivative(cause.format(names))
        return gradients


def _program(
    density: Density, positions: tuple[int, ...], limit: float, follows: bool, measures: bool
) -> Any:
    """From a weight for each row: gradients in some inputs, local roughness, those in the points.

    If it `follows`, local proposals that are no rougher than `limit` move with the inputs. Unless
    it follows or `measures`, nothing is differentiated in the latents.
    """
    layout, count = density.layout, len(positions)
    weights = layout.memo("by row", lambda: placeholder((None,)))
    inputs = [layout.core.model.inputs[position] for position in positions]
    locals_ = layout.locals if follows or measures else []

    def outputs(wrt: list[TensorVariable]) -> list[TensorVariable]:
        value = layout.elimination.log_partition
        seed = weights.sum(keepdims=True) if value.broadcastable[0] else weights
        totals, in_proposals = _gradients({value: seed}, wrt, locals_)
        totals[:count] = completed(totals[:count], value, inputs, seed)
        roughness, cotangents = [as_float(np.zeros(1))], []
        for local, pair in zip(locals_, in_proposals):
            own = at.maximum(*map(abs, pair)) * local.spread
            roughness.append(own.sum(0))
            is_rough = own > as_float(limit) * abs(weights)[:, None]
            cotangents.append([at.switch(is_rough, as_float(0), x) for x in pair])
        if follows and locals_:
            for terms in _through_proposals(density, cotangents, wrt):
                totals = [a + b for a, b in zip(totals, terms)]
        return [*totals[:count], at.concatenate(roughness), *totals[count:]]

    def build() -> list[TensorVariable]:
        if layout.dimension and (follows or measures):
            with suppress(NullTypeGradError, NotImplementedError):
                return outputs([*inputs, layout.points])
        return outputs(inputs)

    return density.program(("gradient", positions, limit), build, weights)


def _gradients(seeds: Any, wrt: Sequence[Any], locals_: Sequence[Local]) -> tuple[Arrays, Arrays]:
    """The gradients in `wrt`, and a pair for the centre and the spread of each of `locals_`."""
    found = gradient(seeds, [*wrt, *(x for each in locals_ for x in (each.centre, each.spread))])
    return found[: len(wrt)], list(zip(found[len(wrt) :: 2], found[len(wrt) + 1 :: 2]))


def _through_proposals(
    density: Density, cotangents: Arrays, wrt: Sequence[Any]
) -> Iterator[Arrays]:
    """Terms of the gradients in `wrt`, given those in each local centre and spread.

    The last refit gives most. Before it, a proposal that is about as wide as its prior is taken to
    shift and stretch with that. This is exact as the prior's scale falls to zero, where it matters.
    """
    layout = density.layout
    try:
        refitted = dict(zip(density.refitted(), chain(*cotangents)))
        terms, cotangents = _gradients(refitted, wrt, layout.locals)
    except (NullTypeGradError, NotImplementedError):
        return  # a chain's beliefs have no gradient, and its finer grid needs none
    yield terms
    priors = layout.first_proposals()
    seeds: dict[Any, Any] = {}
    for local, centre, spread, pair in zip(layout.locals, priors[::2], priors[1::2], cotangents):
        stretch = (pair[0] * (local.centre - centre) + pair[1] * local.spread) / spread
        for x, cotangent in (centre, pair[0]), (spread, stretch):
            own = at.switch(local.spread > spread / 4, cotangent, as_float(0))
            seeds[x] = seeds.get(x, 0) + (own.sum(0, keepdims=True) if x.broadcastable[0] else own)
    with suppress(NullTypeGradError, NotImplementedError):
        yield [at.switch(abs(x) < np.inf, x, as_float(0)) for x in gradient(seeds, wrt)]


def _contradicted(attempt: Attempt, position: int, found: Any) -> Any:
    """Whether central differences in one input agree with each other, but not with `found`.

    The increments shrink from the size of the input. Those count that change the value by less than
    a half, and yet by enough to take a step of the density across several particles.
    """
    xp, density = attempt.xp, attempt.density
    start, rng = density.values[position], np.random.default_rng([attempt.seed, 3])
    direction = rng.uniform(0.5, 1, start.shape) * (1 + abs(start))
    claimed = (found * direction).sum()
    rounding = 64 * np.finfo(start.dtype).eps * (1 + abs(attempt.value))

    def change(increment: Any) -> Any:
        values = list(density.values)
        values[position] = xp.asarray(start + increment * direction, start.dtype)
        return attempt.value_at(values, density.grids) - attempt.value

    def shrink(_: Arrays, state: Arrays) -> tuple[Arrays, Any]:
        increment, last_secant, last_size, last_bend, largest, _ = state[0][0]
        up, down = change(increment), change(-increment)
        secant, size = (up - down) / (2 * increment), xp.maximum(abs(up), abs(down))
        # The root of the curvature is a gradient's natural unit. A kink in the input itself, as at
        # the end of its domain, is the part of the bend that does not shrink like a square.
        bend = abs(up + down)
        kink = xp.maximum(bend - last_bend / _SHRINK**2, 0)
        slack = ((size + bend**0.5) / 10 + kink + rounding) / increment
        counts = (size < 0.5) & (1.5 * size < last_size)
        wrong = counts & (abs(claimed - secant) > abs(secant - last_secant) + slack)
        largest = xp.minimum(xp.fmax(largest, size), 0.5)
        state = [xp.array([[increment / _SHRINK, secant, size, bend, largest, wrong]])]
        return state, (wrong | (size <= largest / 8))[None]

    (state,) = density.backend.iterate(shrink, [], [xp.array([[1.0, 0, 0, 0, 0, 0]])], 30)
    return state[0, -1] > 0


def _gains_of_empty_rows(attempt: Attempt, inputs: tuple[int, ...]) -> Arrays:
    """What the gradients gain from the rows that a probability of zero now rules out."""
    xp, density, layout = attempt.xp, attempt.density, attempt.layout
    log_scales = layout.memo("by row", lambda: placeholder((None,)))
    wrt = [layout.core.model.inputs[position] for position in inputs]

    def outputs() -> list[TensorVariable]:
        total = (layout.elimination.log_partition + log_scales).exp().sum()
        return completed([x.zeros_like() for x in wrt], total, wrt, as_float(1))

    program, gains = density.program(("empty rows", inputs), outputs, log_scales), [0] * len(wrt)
    empty = (attempt.log_weights == -np.inf) & (attempt.value > -np.inf)
    scales = xp.where(empty, -attempt.log_proposal - attempt.value - np.log(len(empty)), -np.inf)
    for chunk in attempt.chunks:
        rows, own = [x[chunk] for x in attempt.rows], scales[chunk].astype(float_dtype())
        parts = density.call(program, rows, density.grids, own)
        gains = [gain + xp.nan_to_num(x) for gain, x in zip(gains, parts)]
    return gains
