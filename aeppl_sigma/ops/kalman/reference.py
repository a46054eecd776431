"""The square-root Kalman filter and smoother in whole-array operations, for NumPy and for JAX.

A filtered state is ``mean + u @ root`` for standard normal u. A step writes the data, the new
state and the old u in terms of independent noises, and triangularises that matrix. The result gives
the old u from the white innovation, the new u, and noise that no later datum sees. So the smoother
multiplies by parts of orthogonal matrices only. It subtracts and inverts no covariance, and
neither singular noise nor a vague start is a special case. The gradient traces each move's standard
normal noise back too. That noise and the old u are the step's sources.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.linalg import transposed, triangularize, variance_of

import numpy as np

# A datum with a smaller sd may owe it to a variance that underflowed.
_LEAST_SD = 1e-150


class Goal(IntEnum):
    """What to compute from a batch of chains."""

    LIKELIHOOD = 0
    FILTERED = 1
    SMOOTHED = 2
    GRADIENT = 3
    DRAWS = 4
    LAST = 5


class StateSpace(NamedTuple):
    """A chain of T states of size d, each with k data, after any leading axes.

    ``x[0] ~ N(start_mean, start_covariance)``, ``x[t + 1] ~ N(transition[t] @ x[t] + drift[t],
    noise[t])`` and ``data[t] ~ N(design[t] @ x[t], data_noise[t])``. Covariances may be singular.
    Every time axis but that of `data` may have length 1.

    The noises of the start and of the moves are multiplied by their loadings, whose shapes they
    share. Within one covariance, a small noise would be lost in its sum with a large one.
    """

    start_mean: Any  # (d,)
    start_covariance: Any  # (d, d)
    transition: Any  # (T - 1, d, d)
    drift: Any  # (T - 1, d)
    noise: Any  # (T - 1, d, d)
    design: Any  # (T, k, d)
    data: Any  # (T, k), finite also where the mask is false
    data_noise: Any  # (T, k, k)
    start_loading: Any  # (d, d)
    loading: Any  # (T - 1, d, d)


_UNTIMED = [i for i, name in enumerate(StateSpace._fields) if name.startswith("start")]


def _times(x: Any, matrix: Any) -> Any:
    return (x[..., None] * matrix).sum(-2)


def _outer(x: Any, y: Any) -> Any:
    return x[..., :, None] * y[..., None, :]


def blocks(xp: Any, rows: Sequence[Sequence[Any]]) -> Any:
    """`np.block` for stacks of matrices, whose leading axes broadcast."""
    lead = np.broadcast_shapes(*(x.shape[:-2] for row in rows for x in row))
    full = [[xp.broadcast_to(x, lead + x.shape[-2:]) for x in row] for row in rows]
    return xp.concatenate([xp.concatenate(row, -1) for row in full], -2)


def recurrence(arrays: Arrays, matrices: Any, terms: Any, add: Callable) -> Any:
    """``x[t] = add(x[t - 1], matrices[t], terms[t])``, from ``x[0] = terms[0]``."""
    return arrays.accumulate(lambda a, b: (a[0] @ b[0], add(a[1], *b)), (matrices, terms))[1]


class Filter:
    """A finished forward pass. Its arrays have time, and then one axis for the batch, in front.

    Covariances do not depend on the data, so chains that differ in nothing else share them: their
    axis for the batch has the length `shared`. Given those, each pass is an affine recurrence.
    """

    def __init__(self, arrays: Arrays, model: StateSpace, mask: Any, goal: Goal) -> None:
        self.arrays, self.xp, self.model, self.mask = arrays, arrays.xp, model, mask
        xp, self.length, (k, d) = self.xp, len(model.data), model.design.shape[-2:]
        self.noise_root = self._after(self._root(model.start_covariance), self._root(model.noise))
        self.loading = self._after(model.start_loading, model.loading)
        self.noise = self.noise_root @ transposed(self.loading)
        self.traced = np.roll(np.eye(2 * d), d, 0)[:, : 2 * d if goal == Goal.GRADIENT else d]
        self.moves = self._after(xp.zeros((1, d, d)), transposed(model.transition))
        self.data_noise, design = self._root(model.data_noise), transposed(model.design)
        spreads = self.noise, self.moves, self.data_noise, design, mask
        (self.shared,) = np.broadcast_shapes(*(x.shape[1:2] for x in spreads))

        r = self._triangles(xp.zeros((self.shared, k + 2 * d, k + d + self.traced.shape[1])))
        self.gain, self.root = r[..., :k, k : k + d], r[..., k : k + d, k : k + d]
        self.from_innovation, self.from_next, self.rest = xp.split(r[..., k + d :], [k, k + d], -2)
        self.whiten, drift = self._whiten(r), self._after(model.start_mean, model.drift)
        self.weights = self.whiten @ self.gain
        self.onward = self.moves - self.moves @ design @ self.weights
        own = drift + _times(model.data - _times(drift, design), self.weights)
        self.mean = self._recurrence(self.onward, own, self._add)
        predicted = _times(xp.roll(self.mean, 1, 0), self.moves) + drift
        self.innovation = _times(model.data - _times(predicted, design), self.whiten)
        scales = abs(xp.diagonal(r[..., :k, :k], 0, -2, -1))
        logs = xp.log(xp.where(scales > _LEAST_SD, scales, 0)) + mask * np.log(2 * np.pi) / 2
        total = -(logs + self.innovation**2 / 2).sum((0, 2))
        self.possible = xp.isfinite(total)
        self.log_likelihood = xp.where(self.possible, total, -np.inf)

    def _after(self, first: Any, others: Any) -> Any:
        """A value for each step, from that of the `first` and those of the `others`."""
        xp, shape = self.xp, np.broadcast_shapes(first.shape, others.shape[1:])
        others = xp.broadcast_to(others, (self.length - 1, *shape))
        return xp.concatenate([xp.broadcast_to(first, (1, *shape)), others])

    def _upper(self, matrices: Any, height: int) -> Any:
        """The first `height` rows of the R of each matrix."""
        stack = matrices.reshape(-1, *matrices.shape[-2:], 1)
        r = triangularize(self.arrays, stack, height)[0]
        return r.reshape(*matrices.shape[:-2], height, matrices.shape[-1])

    def _triangle(self, t: Any, root: Any) -> Any:
        """The triangle of step `t`, from the `root` of the step before."""
        xp, (k, d) = self.xp, self.model.design.shape[-2:]
        series = self.noise, self.moves, self.data_noise, self.model.design, self.mask
        noise, move, data_noise, design, seen = (x[t % len(x)] for x in series)
        sources, traced = blocks(xp, [[noise], [root @ move]]), xp.asarray(self.traced)
        zeros = xp.zeros((k, d + traced.shape[1]))
        rows = [
            [data_noise * seen[:, None], zeros],
            [xp.eye(k) * ~seen[:, None], zeros],  # a missing datum is a standard normal at zero
            [sources @ transposed(design) * seen[:, None], sources, traced],
        ]
        return self._upper(blocks(xp, rows), k + 2 * d)

    def _triangles(self, start: Any) -> Any:
        k, d = self.model.design.shape[-2:]
        step = lambda t, r: self._triangle(t, r[:, k : k + d, k : k + d])  # noqa: E731
        return self.arrays.scan(step, start, self.length)[1:]

    def _whiten(self, r: Any) -> Any:
        """The matrices that make the innovations white. Where there are none, they are NaN."""
        k = self.mask.shape[-1]
        inverse = self.arrays.solve_triangular(r[..., :k, :k], self.xp.eye(k), lower=False)
        is_finite = self.xp.isfinite(r).all((-2, -1), keepdims=True)
        return self.xp.where(is_finite, inverse * self.mask[..., None], np.nan)

    def _recurrence(self, matrices: Any, terms: Any, add: Callable) -> Any:
        return recurrence(self.arrays, matrices, terms, add)

    def _backwards(self, matrices: Any, terms: Any, last: Any, add: Callable) -> Any:
        """``x[t - 1] = add(x[t], matrices[t], terms[t])``, from the `last` x."""
        terms = self._after(last, terms[:0:-1])
        return self._recurrence(self.xp.roll(matrices[::-1], 1, 0), terms, add)[::-1]

    def _add(self, x: Any, matrix: Any, term: Any) -> Any:
        return _times(x, matrix) + term

    def _add_roots(self, root: Any, matrix: Any, term: Any) -> Any:
        return self._upper(blocks(self.xp, [[root @ matrix], [term]]), root.shape[-1])

    def _add_ties(self, tie: Any, sides: Any, term: Any) -> Any:
        return transposed(sides[:, 0]) @ tie @ sides[:, 1] + term

    def _root(self, covariance: Any) -> Any:
        """``root.T @ root`` is the covariance; NaN unless that is positive semi-definite."""
        xp = self.xp
        sd = xp.sqrt(xp.diagonal(covariance, 0, -2, -1))[..., None, :]
        scaled = (covariance + transposed(covariance)) / 2
        scaled = xp.where(scaled == 0, 0, scaled / sd / transposed(sd))
        finite = xp.isfinite(scaled).all((-2, -1), keepdims=True)
        values, vectors = xp.linalg.eigh(xp.where(finite, scaled, 0))
        lengths = xp.sqrt(xp.where(values > 1e-15 * sd.shape[-1], values, 0))
        valid = finite & (values[..., :1, None] > -1e-6)
        return xp.where(valid, lengths[..., None] * transposed(vectors) * sd, np.nan)

    def draw(self, noise: Any) -> Any:
        """The states for standard normal `noise`, and for zeros their means."""
        terms = _times(self.innovation, self.from_innovation)
        terms = terms + _times(self.xp.roll(noise, 1, 0), self.rest)
        u = self._backwards(self.from_next, terms, noise[-1], self._add)
        return self.mean + _times(u, self.root)

    def moments(self, probes: Any, smoothed: bool) -> list[Any]:
        """The means and variances of ``probes[t] @ x[t]``."""
        xp, loadings, means = self.xp, self.root @ transposed(probes), self.mean
        if smoothed:  # with a root of the covariance of each step's u
            last = xp.eye(means.shape[-1])
            loadings = self._backwards(self.from_next, self.rest, last, self._add_roots) @ loadings
            means = self.draw(xp.zeros((1, 1, len(last))))
        variances = variance_of(xp, (loadings**2).sum(-2), abs(loadings).sum(-2))
        return [_times(means, transposed(probes)), variances]

    def gradient(self) -> StateSpace:
        """The gradient of the log likelihood, from a backward pass through the states.

        No curvature is multiplied by a covariance, as a vague state would magnify its rounding.
        """
        xp, model, (_, d) = self.xp, self.model, self.model.design.shape[-2:]
        transition, back, zeros = transposed(self.moves), transposed(self.onward), xp.zeros((d, d))
        gain, white = self.weights, transposed(self.whiten) @ model.design
        score = _times(self.innovation, transposed(self.whiten))
        # The slope, and a root of the curvature, of all later data in each filtered mean.
        terms = _times(_times(score, model.design), transition)
        adjoint = self._backwards(back, terms, zeros[0], self._add)
        terms = self._upper(blocks(xp, [[white @ transition], [zeros]]), d)
        after = self._backwards(back, terms, zeros, self._add_roots)
        # That curvature times the state's covariance with its u; and the smoothed u.
        own_ties, to_last = transposed(white) @ self.from_innovation, self.from_next[..., :d]
        sides = xp.stack([back, to_last], 2)
        tie = self._backwards(sides, self.moves @ own_ties[..., :d], zeros, self._add_ties)
        own = _times(self.innovation, self.from_innovation)
        u = self._backwards(to_last, own[..., :d], zeros[0], self._add)

        # The same in each predicted mean, and for all its sources.
        score = score - _times(adjoint, transposed(gain))
        pull = adjoint + _times(score, model.design)
        keep = xp.eye(d) - transposed(gain) @ model.design
        curvature = blocks(xp, [[after @ keep], [white]])
        ties = transposed(keep) @ tie @ self.from_next + own_ties
        states, sources = self.mean + _times(u, self.root), own + _times(u, self.from_next)

        def of_covariance(slope: Any, root: Any) -> Any:
            return (_outer(slope, slope) - transposed(root) @ root) / 2

        of_noise = of_covariance(_times(pull, self.loading), curvature @ self.loading)
        of_loading = (_outer(pull, sources[..., d:]) - ties[..., d:]) @ self.noise_root
        seen = blocks(xp, [[transposed(self.whiten)], [after @ transposed(gain)]])
        result = StateSpace(
            start_mean=pull[0],
            start_covariance=of_noise[0],
            transition=_outer(pull[1:], states[:-1]) - ties[1:, ..., :d] @ self.root[:-1],
            drift=pull[1:],
            noise=of_noise[1:],
            design=_outer(score, states) - gain + gain @ tie @ self.root,
            data=-score,
            data_noise=of_covariance(score, seen),
            start_loading=of_loading[0],
            loading=of_loading[1:],
        )
        summed = [i not in _UNTIMED and len(x) == 1 for i, x in enumerate(model)]
        return StateSpace._make(x.sum(0)[None] if sums else x for x, sums in zip(result, summed))


def run_reference(kind: type[Filter], arrays: Arrays, goal: Goal, *values: Any) -> list[Any]:
    """As the native kernel's ``run``, for the model's arrays, the mask, and what the goal needs."""
    xp, depth = arrays.xp, values[0].ndim - 1
    batch = np.broadcast_shapes(*(x.shape[:depth] for x in values))
    count = math.prod(batch)

    def inward(x: Any, timed: bool) -> Any:
        own = x.shape[:depth] if set(x.shape[:depth]) == {1} else batch
        x = xp.broadcast_to(x, own + x.shape[depth:]).reshape(math.prod(own), *x.shape[depth:])
        x = x if x.dtype == bool else x.astype(float)
        return x.swapaxes(0, 1) if timed else x

    *model, mask, given = (
        inward(x, i not in _UNTIMED and x.ndim > depth) for i, x in enumerate(values)
    )
    done = kind(arrays, StateSpace(*model), mask, goal)
    total = xp.broadcast_to(done.log_likelihood, (count,)).reshape(batch)
    if goal == Goal.LIKELIHOOD:
        return [total]
    factor = xp.ones(count)
    if goal == Goal.GRADIENT:
        factor = factor * given
        results = [x if i in _UNTIMED else x.swapaxes(0, 1) for i, x in enumerate(done.gradient())]
    elif goal == Goal.LAST:
        results = [done.mean[-1], done.root[-1]]
    elif goal == Goal.DRAWS:
        results = [done.draw(given).swapaxes(0, 1)]
    else:
        results = [x.swapaxes(0, 1) for x in done.moments(given, goal == Goal.SMOOTHED)]

    def outward(x: Any) -> Any:
        weight = xp.where(done.possible, factor, 0).reshape(-1, *[1] * (x.ndim - 1))
        return xp.where(weight != 0, weight * x, 0).reshape(batch + x.shape[1:])

    return [total] * (goal == Goal.LAST) + list(map(outward, results))
