"""The surrogate for given inputs and messages: a density of the hyperparameters, and draws."""

import math
from copy import copy
from typing import Any

from aeppl_sigma.inference import watch
from aeppl_sigma.inference.density.automorphisms import find_symmetry
from aeppl_sigma.inference.density.backends import Arrays
from aeppl_sigma.inference.density.density import Density, power_of_two
from aeppl_sigma.inference.density.symmetry import Symmetry
from aeppl_sigma.inference.estimates.weights import normalised, resample
from aeppl_sigma.inference.gaussian.messages import SigmaPoints
from aeppl_sigma.inference.gaussian.surrogate import Surrogate
from aeppl_sigma.inference.gaussian.whitening import Whitening
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_CHUNK_ENTRIES, _SHARPEST = 1 << 17, 1e13

_PROBED, _FAR = 4, 6
"""The widest so many predictors are probed, at so many of their sds."""

_NEWTON_STEPS, _SHARES = 50, np.r_[0, 0.5 ** np.array([0, -1, 1, 2, 4, 7, 12, 19, 27, 36])]
"""The most steps, and the shares of each that its line search tries, all at once."""


class Marginal(Density):
    """Laplace's estimate of the `joint` density of all latents, with the field integrated out.

    It takes the true density at the surrogate's mean. So it is too low, and not too high, for
    hyperparameters under which the messages do not hold.

    Parameters
    ----------
    around
        The laws of the predictors under which messages are matched. None for no messages.
    magnitude
        About the largest size of an unknown.
    entries
        The surrogate's fixed values, if they are known.
    """

    def __init__(
        self,
        surrogate: Surrogate,
        joint: Density,
        around: SigmaPoints | None = None,
        magnitude: Any = 0.0,
        entries: Any = None,
    ) -> None:
        super().__init__(joint.layout, joint.values, joint.backend)
        self.surrogate, self.joint, self.dimension = surrogate, joint, len(surrogate.outer)
        self.around, self.magnitude = around, magnitude
        if self.backend.has_stages:  # between stages, the surrogate runs on the host
            self.values = list(map(np.asarray, self.values))
        self.entries = surrogate.fixed(*self.values)[0] if entries is None else entries
        nowhere = arrays_of(self.entries).xp.zeros((1, self.dimension))
        messages = None if surrogate.by_row else self._messages(nowhere)
        self.fixed = surrogate.system_fixed(self.entries, messages)

    def staged(self) -> dict[str, Any]:
        return super().staged() | {"values": self.joint.values}

    @property
    def row_work(self) -> float:
        return self.joint.row_work + self.surrogate.cells

    def prior(self) -> tuple[Any, Any]:
        centre, spread = self.joint.prior()
        return centre[self.surrogate.outer], spread[self.surrogate.outer]

    def _messages(self, points: np.ndarray) -> np.ndarray:
        xp, count, (events, size) = arrays_of(points).xp, len(points), self.surrogate.shape
        if self.around is None:
            return xp.zeros((count, events, size, size + 1))
        rows = xp.repeat(points, 2 * size, 0), xp.tile(self.around.points, (count, 1, 1))
        gradients = self.surrogate.gradients(self.values, *rows)
        return self.around.matched(gradients.reshape(count, 2 * size, events, size))

    def whitening(self, points: np.ndarray) -> Whitening:
        """The surrogate's law of the unknowns at each of `points`.

        Where a scale is so small that rounding would remove the noise, and so inflate the density
        of its effects, a draw gets no weight.
        """
        surrogate, xp = self.surrogate, arrays_of(points).xp
        varying, log_jacobian = surrogate.varying(*self.values, points)
        if self.dimension:
            varying = xp.broadcast_to(varying, (len(points), varying.shape[1]))
        if surrogate.by_row:
            varying = surrogate.system_varying(varying, self._messages(points))
        found = Whitening.of(surrogate, self.fixed, varying, log_jacobian)
        is_lost = found.sharpness * self.magnitude > _SHARPEST
        found.log_determinant = xp.where(is_lost, np.inf, found.log_determinant)
        return found

    def is_resolved(self, rows: np.ndarray, log_weights: np.ndarray) -> bool:
        """Whether both tails of each hyperparameter in these `rows` end well before such scales."""
        points = rows[:, self.surrogate.outer]
        points = points[resample(normalised(np, log_weights), 500, np.random.default_rng(0))]
        ends = points[np.r_[0, points.argmin(0), points.argmax(0)]]
        return bool((self.whitening(ends).sharpness * self.magnitude < _SHARPEST / 100).all())

    def far_height(self, rows: np.ndarray, log_weights: np.ndarray) -> float:
        """The density far along a predictor over that at its mean, averaged over these `rows`.

        Where zero counts alone hold an effect, it has the width of its prior on one side. Neither
        weights nor guided chains would show how much lies there. Such predictors are the widest.
        """
        surrogate, rng = self.surrogate, np.random.default_rng(0)
        points = rows[resample(normalised(np, log_weights), 16, rng)][:, surrogate.outer]
        whitening = self.whitening(points)
        given = self.entries, surrogate.varying(*self.values, points)[0]
        noise = rng.standard_normal((len(points), 8, surrogate.n))
        spreads = surrogate.predictors(*given, whitening.colour(noise)).var(1).sum(0)
        units = np.argsort(-spreads)[:_PROBED, None] == np.arange(len(spreads))
        units = np.tile(1.0 * units, (len(points), 1, 1))
        axes = whitening.pull(surrogate.predictors.transposed(*given, units))
        axes = _FAR * axes / np.linalg.norm(axes, axis=2, keepdims=True)
        unknowns = whitening.colour(np.hstack([0 * noise[:, :1], axes, -axes]))
        levels = self.joint.log_density(self.joined(points, unknowns)).reshape(len(points), -1)
        heights = np.exp(np.minimum(levels[:, 1:] - levels[:, :1], 0))
        return float(np.nan_to_num(heights).mean(0).max())

    def chunk_size(self, copies: int = 1) -> int:
        surrogate = self.surrogate
        # Without hyperparameters, the rows of a chunk share one factorisation.
        least = 16 if self.dimension else 16 + surrogate.cells / surrogate.n
        return power_of_two(max(_CHUNK_ENTRIES / (surrogate.width + copies * surrogate.n), least))

    def count(self, rows: int) -> None:
        self.work += rows * self.row_work
        watch.count(rows * self.backend.has_stages)  # or else the joint density tells it

    def log_density(self, points: Any) -> Any:
        # Without hyperparameters it is needed once, which does not repay a program of its own.
        return super().log_density(points) if self.dimension else self._log_density(points)[0]

    def _log_density(self, points: Any) -> Arrays:
        self.count(len(points))
        means, log_determinants = self.means(points)
        found = self.joint.log_density(self.joined(points, means)) - log_determinants
        return [self.backend.xp.where(found < np.inf, found, -np.inf)]

    def value_and_gradient(
        self, points: Any, scales: Any = None, proposals: Any = ()
    ) -> tuple[Any, Any]:
        """By forward differences, as draws and messages have no derivative."""
        steps, stencil = 1e-4 * scales, np.eye(self.dimension + 1)[:, 1:]
        moved = points[:, None] + stencil * steps[:, None]
        values = self.log_density(moved.reshape(-1, self.dimension)).reshape(len(points), -1)
        return values[:, 0], (values[:, 1:] - values[:, :1]) / steps

    def means(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the unknowns, ``(rows, 1, n)``, and the whitening's log determinants."""
        whitening = self.whitening(points)
        noise = arrays_of(points).xp.zeros((len(points), 1, self.surrogate.n))
        return whitening.colour(noise), whitening.log_determinant

    def gradients(
        self, points: np.ndarray, whitening: Whitening, noise: np.ndarray, force: Any = None
    ) -> np.ndarray:
        """Those of the `joint` log density in the `noise` of the `whitening` at `points`.

        A `force` is a function of rows of all latents that stands in for the gradient in those.
        """
        surrogate, rows = self.surrogate, self.joined(points, whitening.colour(noise))
        found = force(rows) if force else self.joint.value_and_gradient(rows)[1]
        found = self.backend.xp.hstack([found[:, own] for own in surrogate.inner]).reshape(
            noise.shape
        )
        if surrogate.is_summed:
            varying = surrogate.varying(*self.values, points)[0]
            found = surrogate.latents.transposed(self.entries, varying, found)
        return whitening.pull(found)

    def joined(self, points: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
        """Rows of all the latents, for `unknowns` ``(rows, draws, n)`` at each of `points`."""
        surrogate = self.surrogate
        if surrogate.is_summed:
            varying = surrogate.varying(*self.values, points)[0]
            unknowns = surrogate.latents(self.entries, varying, unknowns)
        arrays, start = arrays_of(unknowns), 0
        rows = arrays.xp.empty((*unknowns.shape[:2], self.joint.dimension))
        rows = arrays.put(rows, (..., surrogate.outer), points[:, None])
        for own in surrogate.inner:
            part = unknowns[..., start : (start := start + own.stop - own.start)]
            rows = arrays.put(rows, (..., own), part)
        return rows.reshape(-1, self.joint.dimension)

    def rematched(self, points: np.ndarray, unknowns: np.ndarray) -> "Marginal":
        """With messages matched to these draws of the field, ``(rows, draws, n)``."""
        surrogate, arrays, count = self.surrogate, arrays_of(points), math.prod(unknowns.shape[:2])
        varying = surrogate.varying(*self.values, points)[0]
        found = surrogate.predictors(self.entries, varying, unknowns).reshape(count, -1)
        draws = arrays.xp.zeros((count, math.prod(surrogate.shape)))
        draws = arrays.put(draws, np.s_[:, surrogate.places], found).reshape(-1, *surrogate.shape)
        reach = abs(unknowns).max(2).ravel()
        reach = arrays.xp.sort(reach)[count // 2]
        return Marginal(surrogate, self.joint, SigmaPoints.of(draws), reach, self.entries)

    def at_mode(self, point: np.ndarray, gain: float) -> "Marginal":
        """With Laplace's messages at the field's mode given `point`, to within this `gain`."""
        # The first messages are matched here, so that every call has the same form.
        found = self.rematched(point, x := self.means(point)[0])
        matched = self.backend.fetch(found.run(Marginal._newton, point, x, gain))
        found.around, found.magnitude, found.fixed = matched
        return found

    def _newton(self, point: Any, x: Any, gain: float) -> Any:
        """Newton's method from `x`, where the messages are matched. Gives the last of those."""
        xp, own = self.backend.xp, copy(self)

        def step(state: Any) -> Any:
            left, x, (own.around, own.magnitude, own.fixed) = state
            line = x + _SHARES[:, None] * (own.means(point)[0] - x)
            heights = self.joint.log_density(self.joined(point, line))
            best = xp.where(heights < np.inf, heights, -np.inf).argmax()
            is_better = heights[best] > heights[0] + gain
            x = xp.where(is_better, line[:, best, None], x)
            new = self.rematched(point, x) if self.backend.traced or is_better else own
            return (left - 1) * is_better, x, (new.around, new.magnitude, new.fixed)

        start = np.int64(_NEWTON_STEPS), x, (self.around, self.magnitude, self.fixed)
        return self.backend.loop_while(lambda state: state[0] > 0, step, start)[2]

    def symmetry(self) -> Symmetry | None:
        """The relabellings of the hyperparameters alone, as of cutpoints that are sorted."""
        whole, outer = self.dimension > 1 and find_symmetry(self.joint), self.surrogate.outer
        if not whole:
            return None
        own, last = whole.entries.own, whole.entries.last
        levels = [level for level in whole.levels if level.moved[own[outer]].any()]
        is_apart = levels and not any(x.moved[np.delete(own, outer)].any() for x in levels)
        entries = whole.entries._replace(own=own[outer], last=last[outer])
        return Symmetry(entries, levels) if is_apart else None

    def is_log_concave(self, point: np.ndarray, rng: np.random.Generator) -> bool:
        """Whether each event's log density is concave along a random line, near and far.

        The field then has a single mode, whatever its prior. Unlike gradients, values show steps.
        """
        assert self.around is not None
        centre, ladder = self.around.centre, 2.0 ** np.arange(-6, 10.1, 0.5)
        direction = (1 + abs(centre)) * rng.uniform(0.5, 1, centre.shape)
        direction *= rng.choice([-1, 1], centre.shape)
        shares = np.r_[-ladder[::-1], ladder][:, None]
        levels = np.vstack(
            [
                self.surrogate.log_densities(
                    self.values, point, centre + own[..., None] * direction
                )
                for own in np.array_split(shares, min(1 + centre.size // 4096, len(shares)))
            ]
        )
        # What lies beyond such a wall is an overflow.
        for half in levels[len(ladder) :], levels[len(ladder) - 1 :: -1]:
            half[((half < -1e30) & (half > -np.inf)).cumsum(0) > 0] = -np.inf
        middle = levels[1:-1]
        weights = np.diff(shares, axis=0)[:-1] / (shares[2:] - shares[:-2])
        chords = levels[:-2] * (1 - weights) + levels[2:] * weights
        is_possible = levels > -np.inf
        has_gap = (np.diff(is_possible, axis=0, prepend=False, append=False).sum(0) > 2).any()
        # Far out, an exponential loses its digits before it underflows.
        slack = 1e-6 * (1 + abs(middle)) + 2e-3 * (np.fmax.reduce(levels) - middle)
        return not (has_gap or (chords - middle > slack).any())
