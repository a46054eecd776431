"""The proposal of the global latents: a heavy-tailed mixture, refitted to its draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

from aeppl_sigma.inference.density.backends import Staged
from aeppl_sigma.inference.density.grids import HeavyTails
from aeppl_sigma.inference.density.loops import TRACE, arrays, repeat, xp
from aeppl_sigma.inference.estimates.weights import normalised, tempered
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.inference.particles.modes import Mode, square_root

import numpy as np
from scipy.special import logsumexp
from scipy.stats import qmc

GROWTH = 2
"""The most components that one refit adds."""

_CACHED = 1 << 14
"""The host whitens points in blocks of about so many numbers, which stay in the cache."""


def component_law(dimension: int) -> HeavyTails:
    """The law of each whitened coordinate. Excess width costs a little in every dimension."""
    width = 0.6 + 0.6 / dimension
    return HeavyTails(width, width * (2 + min(dimension, 12)))


@lru_cache(maxsize=16)
def _sobol(bits: int, dimension: int) -> np.ndarray:
    return qmc.Sobol(dimension, seed=0).random_base2(bits)


@lru_cache(maxsize=4096)
def _generator(count: int, dimension: int) -> np.ndarray:
    """The generating vector of a good rank-1 lattice rule, found component by component."""
    steps = np.arange(count)
    units = np.flatnonzero(np.gcd(steps[: count // 2 + 1], count) == 1)
    units = np.r_[1, np.random.default_rng(0).permutation(units)[:48]]
    x = np.outer(units, steps) % count / count
    kernels = 1 + 2 * np.pi**2 * (x * (x - 1) + 1 / 6) / dimension
    chosen, product = [0], kernels[0]
    while len(chosen) < dimension:
        chosen.append(int((kernels @ product).argmin()))
        product = product * kernels[chosen[-1]]
    return units[chosen]


def lattice_rule(count: int, dimension: int) -> np.ndarray:
    """The points of that rule in the unit cube."""
    return np.outer(np.arange(count), _generator(count, dimension)) % count / count


def quasi_random(count: int, dimension: int, copies: int, rng: np.random.Generator) -> np.ndarray:
    """Evenly spread sets of standard points, ``(copies, count, dimension)``.

    Their random shifts are stratified, so the spread between sets errs on the safe side.
    """
    strata = rng.permuted(np.tile(np.arange(copies), (dimension, 1)), axis=1).T[:, None]
    shifts = (strata + rng.random(strata.shape)) / copies
    if dimension <= tuning.LATTICE_DIMENSIONS:
        # Weights vanish at the faces of the cube, so they are periodic, as a lattice rule needs.
        uniforms = lattice_rule(count, dimension)
        shifts[..., 0] /= count  # a whole step along the first axis only renumbers the points
    else:
        uniforms = _sobol(int(max(count - 1, 1)).bit_length(), dimension)[:count]
    return component_law(dimension).from_uniform((uniforms + shifts) % 1)


@dataclass(frozen=True)
class Mixture(Staged):
    """Components ``centres[c] + factors[c] @ z``, with z from `component_law`.

    The last `fixed` components are never refitted. Within a stage no shape may change, so there it
    is `padded` with vacant components, whose share is 0.
    """

    centres: np.ndarray
    factors: np.ndarray
    shares: np.ndarray
    fixed: int = 0

    def staged(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self)}

    @classmethod
    def around(cls, modes: Sequence[Mode], centre: np.ndarray, spread: np.ndarray) -> "Mixture":
        """One component for each mode, and wide ones, given the prior's `centre` and `spread`."""
        # Small modes get more than their share: their mass is only a guess.
        shares = normalised(np, 0.7 * np.array([mode.log_mass for mode in modes]))
        shares = 0.9 * shares + 0.1 / len(modes)
        bare = cls(np.array([m.point for m in modes]), np.array([m.factor for m in modes]), shares)
        return bare._defended(centre, np.diag(spread))

    @property
    def free(self) -> "Mixture":
        """The components that are not fixed. Their shares need not sum to 1."""
        own = slice(len(self.shares) - self.fixed)
        return Mixture(self.centres[own], self.factors[own], self.shares[own])

    @property
    def components(self) -> Any:
        """How many are not vacant."""
        return xp.count_nonzero(self.shares)

    def mapped(self, function: Callable[..., Any], *others: "Mixture", fixed: int) -> "Mixture":
        """With `function` of its own array and those of the `others` in place of each array."""
        names = "centres", "factors", "shares"
        parts = {name: function(*(getattr(x, name) for x in (self, *others))) for name in names}
        return replace(self, **parts, fixed=fixed)

    def padded(self, free: int, fixed: int) -> "Mixture":
        """With vacant components between the free and the fixed ones, up to so many of each."""
        own, vacant = len(self.shares) - self.fixed, free + fixed - len(self.shares)
        rows = np.r_[:own, np.zeros(vacant, int), own : len(self.shares)]
        found = self.mapped(lambda x: x[rows], fixed=fixed)
        return replace(found, shares=arrays.put(found.shares, np.s_[own : own + vacant], 0))

    def trimmed(self) -> "Mixture":
        """Without vacant components."""
        fixed = int(self.components - self.free.components)
        return self.mapped(lambda x: x[self.shares > 0], fixed=fixed)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and a factor of the covariance of the components that are not fixed."""
        free = self.free
        mean = (shares := free.shares / free.shares.sum()) @ free.centres
        offsets = free.centres - mean
        within = xp.einsum("c,cij,ckj->ik", shares, free.factors, free.factors)
        return mean, square_root(within + (shares * offsets.T) @ offsets)

    def _defended(self, centre: np.ndarray, factor: np.ndarray) -> "Mixture":
        mean, own = self.moments()
        wide = own * (1.3 + 3 / len(mean))
        return Mixture(
            xp.concatenate([self.centres, mean[None], centre[None]]),
            xp.concatenate([self.factors, wide[None], factor[None]]),
            xp.concatenate([self.shares * (1 - 2 * tuning.DEFENCE), np.full(2, tuning.DEFENCE)]),
            fixed=2,
        )

    def anchored(self, first: "Mixture") -> "Mixture":
        """With the free components of `first` as fixed ones, as a refit can lose small modes."""
        own, anchors = len(self.shares) - self.fixed, first.free
        if len(anchors.shares) == 1:
            return self
        found = self.mapped(
            lambda ours, theirs: xp.concatenate([ours[:own], theirs, ours[own:]]),
            replace(anchors, shares=anchors.shares / 4 * (anchors.components > 1)),
            fixed=self.fixed + len(anchors.shares),
        )
        return replace(found, shares=found.shares / found.shares.sum())

    @cached_property
    def _inverses(self) -> tuple[np.ndarray, np.ndarray]:
        return xp.linalg.inv(self.factors), xp.linalg.slogdet(self.factors)[1][:, None]

    def _blocks(self, count: int) -> list[slice]:
        size = count if TRACE.get() else max(_CACHED // self.centres.size, 256)
        return [slice(start, start + size) for start in range(0, count, size)]

    def _whitened(self, points: np.ndarray) -> np.ndarray:
        """The z of the `points` in each component, ``(components, dimension, points)``."""
        return self._inverses[0] @ (points.T.copy() - self.centres[..., None])

    def _log_terms(self, points: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The log of each component's share times its density, ``(components, points)``."""
        levels = component_law(points.shape[1]).log_density(self._whitened(points)).sum(1)
        return levels + (xp.log(shares)[:, None] - self._inverses[1])

    @property
    def cost(self) -> float:
        """About how many lattice cells take as long as drawing one point, or fitting to it."""
        dimension = self.centres.shape[1]
        return self.components * dimension * (30.0 + 2 * dimension)

    def exposure(self, modes: Sequence[Mode]) -> np.ndarray:
        """For the `modes` it was built around: each one's log weight without its own component.

        The mean weight is 1, so a small one says that draws would have found the mode anyway.
        """
        terms = self._log_terms(self.centres[: len(modes)], self.shares).T
        np.fill_diagonal(terms, -np.inf)
        volume = self.centres.shape[1] * np.log(2 * np.pi) / 2
        total = logsumexp([mode.log_mass for mode in modes]) + volume
        return np.array([mode.log_height for mode in modes]) - total - logsumexp(terms, 1)

    def draw(
        self, count: int, copies: int, rng: np.random.Generator, length: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """`copies` independent sets of `count` points, end to end, and their log density.

        A stage draws one set, and fills it up to this `length` with points of the last component.
        """
        points = self._points(count, copies, rng, length)
        return points, self._log_density(points, count)

    def _counts(self, count: int) -> np.ndarray:
        """How many of `count` points each component gives."""
        ends = xp.rint(self.shares.cumsum() * xp.maximum(count - self.components, 0)).astype(int)
        return (self.shares > 0) * (1 + xp.diff(ends, prepend=0))

    def _points(self, count: int, copies: int, rng: np.random.Generator, length: int) -> np.ndarray:
        dimension, counts = self.centres.shape[1], self._counts(count)
        if TRACE.get():
            # A lattice rule depends on its count, whereas any stretch of Sobol's points is even.
            owners = (np.arange(length)[:, None] >= counts.cumsum()[:-1]).sum(1)
            shifts = xp.asarray(rng.random(self.centres.shape))[owners]
            uniforms = (_sobol((length - 1).bit_length(), dimension) + shifts) % 1
            z = component_law(dimension).from_uniform(uniforms)
            return (
                self.centres[owners] + (z @ self.factors.swapaxes(1, 2))[owners, np.arange(length)]
            )
        parts = [
            centre + quasi_random(n, dimension, copies, rng) @ factor.T
            for centre, factor, n in zip(self.centres, self.factors, counts)
        ]
        return np.concatenate(parts, 1).reshape(-1, dimension)

    def _log_density(self, points: np.ndarray, count: int) -> np.ndarray:
        counts, parts = self._counts(count), []
        for block in self._blocks(len(points)):
            top = (terms := self._log_terms(points[block], counts / counts.sum())).max(0)
            parts.append(top + xp.log(xp.exp(terms - top).sum(0)))
        return xp.concatenate(parts)

    def refitted(self, points: np.ndarray, log_weights: np.ndarray, grow: int) -> "Mixture":
        """After expectation-maximisation on weighted points, with up to `grow` more components."""
        mixture, most = self.free, (log_weights > -np.inf).sum() / 4
        size = xp.maximum(4 * points.shape[1] * xp.sqrt(1.0 * mixture.components), 30)
        weights = tempered(xp, log_weights, xp.minimum(size, most))
        kept = weights > 1e-6 / len(weights)
        if TRACE.get():
            points = xp.where(kept[:, None], points, points[weights.argmax()])
            weights, grow = weights * kept, kept.sum().clip(max=grow)
        else:
            points, weights, grow = points[kept], weights[kept], min(grow, kept.sum())
        if TRACE.get() or grow:
            mixture = mixture._grown(points, weights, grow)

        def step(done: Any, *parts: Any) -> tuple[Any, ...]:
            new = Mixture(*parts)._maximised(points, weights)
            return (done < 3) & (mixture.components > 1), done + 1, *new

        parts = repeat(step, 0, mixture.centres, mixture.factors, mixture.shares)[1:]
        return Mixture(*parts)._defended(self.centres[-1], self.factors[-1])

    def _grown(self, points: np.ndarray, weights: np.ndarray, count: int) -> "Mixture":
        """With `count` more components at the heaviest points, where it has too little mass."""
        old = self if TRACE.get() else self.padded(len(self.shares) + count, 0)
        order = xp.arange(len(old.shares)) - old.components
        is_new, chosen = (order >= 0) & (order < count), points[xp.argsort(-weights)[:GROWTH]]
        with np.errstate(divide="ignore"):
            nearest = old._log_terms(chosen, old.shares).argmax(0)
        own = order.clip(0, len(chosen) - 1)
        shares = xp.where(is_new, 1 / (old.components + 2), old.shares)
        return Mixture(
            xp.where(is_new[:, None], chosen[own], old.centres),
            xp.where(is_new[:, None, None], old.factors[nearest[own]], old.factors),
            shares / shares.sum(),
        )

    def _maximised(self, points: np.ndarray, weights: np.ndarray) -> tuple[Any, Any, Any]:
        """The centres, factors and shares after one step."""
        blocks = [self._sums(points[own], weights[own]) for own in self._blocks(len(points))]
        masses, squares, means, scatters = map(xp.asarray, zip(*blocks))
        totals = xp.maximum(masses.sum(0), 1e-100)
        offsets = means - (mean := (masses * means).sum(0) / totals)
        scatter = (scatters + masses * offsets * offsets.swapaxes(2, 3)).sum(0) / totals
        # Few points say little about a covariance, so the old one counts too.
        trust = (totals > 1e-100) / (1 + (1 + points.shape[1]) * squares.sum(0) / totals**2)
        root = square_root(trust * scatter + (1 - trust) * np.eye(points.shape[1]))
        shares = masses.sum(0).ravel() + 0.02 * self.shares + 1e-4 * (self.shares > 0)
        centres = self.centres + (self.factors @ mean * xp.sqrt(trust))[..., 0]
        return centres, self.factors @ root, shares / shares.sum()

    def _sums(self, points: np.ndarray, weights: np.ndarray) -> tuple[Any, ...]:
        """For each component: the sums of its weights and their squares, and z's mean and scatter.

        The scatter is summed about that mean, or far points would leave none of its digits.
        """
        white = self._whitened(points)
        fits = xp.log(self.shares)[:, None] - self._inverses[1] - (white**2).sum(1) / 2
        owned = (normalised(xp, fits.T).T * weights)[:, None]
        mass, squares = (x.sum(2, keepdims=True) for x in (owned, owned**2))
        white -= (mean := white @ owned.swapaxes(1, 2) / xp.maximum(mass, 1e-300))
        return mass, squares, mean, white * owned @ white.swapaxes(1, 2)
