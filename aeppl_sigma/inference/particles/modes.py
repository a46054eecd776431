"""Finds the modes of the global latents, by BFGS from many starts at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from aeppl_sigma.inference.density.backends import Arrays
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.weights import normalised, tempered
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np


def scatter(xp: Any, centre: Any, spread: Any, count: int, rng: np.random.Generator) -> Any:
    """Starting points: from the prior, and closer to its centre, where a vague one is sane."""
    noise = rng.standard_normal((count, len(centre)))
    share = np.linspace(0, 1.5, count).clip(max=1)[:, None]
    return centre + 1.5 * noise * xp.minimum(spread, 0.3) ** (1 - share) * spread**share


class Race:
    """Tells which searches to abandon, once a mode is `known` or a quarter of them have ended.

    Its `trail` holds the points that they passed, and the values there.
    """

    def __init__(self, density: Density, count: int, known: Sequence["Mode"]) -> None:
        self._density, self._missing = density, max(count // 4, 2)
        self._top, self._height, self._rounds = np.empty(0), -np.inf, 0
        self._before = np.full(count, -np.inf)
        self.trail: list[tuple[np.ndarray, np.ndarray]] = []
        if known:
            self._top, self._height = known[0].point, known[0].log_height
            self._missing = 0 if known[0].visits > 1 else 2  # or it could never be reached twice

    def losers(self, x: np.ndarray, f: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Every few rounds, those that gain too slowly, or from which the best is all uphill."""
        lost, ended = np.zeros_like(done), np.where(done, f, -np.inf)
        self._missing -= np.isfinite(ended).sum()
        self.trail.append((x, f))
        if ended.max() > self._height:
            self._top, self._height = x[ended.argmax()], ended.max()
        if self._missing <= 0:
            if self._rounds % 4 == 0:
                lost = ~done & (f + 4 * (f - self._before) < self._height - tuning.NEGLIGIBLE_MODE)
                if (rest := ~done & ~lost & (f < self._height)).any():
                    lost[rest] = _is_uphill(
                        self._density, x[rest], f[rest], self._top, self._height
                    )
                self._before = f
            self._rounds += 1
        self._before = self._before[~(done | lost)]
        return lost


def _is_uphill(
    density: Density, points: Any, values: Any, top: Any, height: Any, ceiling: Any = np.inf
) -> np.ndarray:
    """For each of the `points`, whether the density rises on the line to `top`, below `ceiling`."""
    way = points + np.array([0.03, 0.15, 0.4, 0.65, 0.9])[:, None, None] * (top - points)
    levels = density.log_density(way.reshape(-1, points.shape[1])).reshape(len(way), -1)
    levels = np.minimum([values, *levels, np.full(len(values), height)], ceiling)
    with np.errstate(invalid="ignore"):
        return (np.diff(levels, axis=0) > -0.05).all(0)


def bfgs(
    density: Density, starts: Any, spread: Any, race: Race | None = None, first: Any = None
) -> tuple[Any, ...]:
    """BFGS in a trust region, on all `starts` together: the points, values and inverse Hessians.

    Those that lose the `race` get the value ``-inf``. A device runs them in step, from the `first`
    values, gradients and local proposals. None loses there, and the race gets their last points.
    """
    xp, (count, dimension) = density.backend.xp, starts.shape
    unit = xp.minimum(spread := xp.broadcast_to(spread, starts.shape), 1 + xp.abs(starts))

    def measure(points: Any, scales: Any, nearby: Arrays) -> Arrays:
        points, *proposals = density.with_proposals(points, nearby)
        f, g = density.value_and_gradient(points, scales, proposals)
        return [xp.where(xp.isfinite(f), f, -np.inf), xp.where(xp.isfinite(g), g, 0), *proposals]

    def step(fixed: Arrays, state: Arrays) -> tuple[Arrays, Any]:
        (unit,), (x, f, g, inverse, trail, radius, *proposals) = fixed, state
        # Beyond the rows that it counts itself: their gradients, the updates, and Python's time.
        density.work += len(x) * (2 * density.layout.cells + 8 * dimension**2) + 2e5
        direction = (inverse @ g[..., None])[..., 0]
        length = xp.sqrt(((direction / unit) ** 2).sum(1))
        move = direction * xp.minimum(radius / (length + 1e-300), 1)[:, None]
        scales = xp.minimum(xp.sqrt(xp.abs(xp.einsum("nii->ni", inverse))), unit)
        new_f, new_g, *refitted = measure(x + move, scales, proposals)
        slope, change = (g * move).sum(1), g - new_g
        better, curvature = new_f > f + 1e-4 * slope, (move * change).sum(1)
        # A step that went too far still shows the curvature, if the density fell as a parabola.
        is_parabola = abs(new_f - f - slope + curvature / 2) < 0.15 * curvature
        bent = (better | is_parabola) & (curvature > 0)
        scaled = move / xp.where(bent, curvature, 1)[:, None]
        pulled = (inverse @ change[..., None])[..., 0]
        half = (move + scaled * (change * pulled).sum(1, keepdims=True)) / 2 - pulled
        update = scaled[:, :, None] * half[:, None, :]
        updated = inverse + update + update.transpose(0, 2, 1)
        bent &= xp.isfinite(half).all(1) & (xp.einsum("nii->ni", updated) > 0).all(1)
        inverse = xp.where(bent[:, None, None], updated, inverse * (1 + better)[:, None, None])

        taken = xp.minimum(length, radius)
        radius = xp.where(better, xp.maximum(radius, 3 * taken), taken / 4)
        if first:
            longer = xp.concatenate([xp.column_stack([x, f])[:, None], trail[:, :-1]], 1)
            trail = xp.where(better[:, None, None], longer, trail)
        x = xp.where(better[:, None], x + move, x)
        f, g = xp.where(better, new_f, f), xp.where(better[:, None], new_g, g)
        expected = (g * (inverse @ g[..., None])[..., 0]).sum(1)
        stuck = ~better & ~((g * move).sum(1) > tuning.ARRIVED / 20)
        done = ~(expected > tuning.ARRIVED) | stuck
        if race is not None:
            lost = race.losers(x, f, done)
            f, done = np.where(lost, -np.inf, f), done | lost
        proposals = [xp.where(better[:, None], new, old) for new, old in zip(refitted, proposals)]
        return [x, f, g, inverse, trail, radius, *proposals], done

    with np.errstate(all="ignore"):
        f, g, *proposals = first or measure(starts, unit, [])
    if density.backend.has_stages:
        *found, trail = density.by_rows(_searched, [starts, f, g, *proposals, spread], passes=30)
        if race is not None:
            passed = trail[trail[..., -1] > -np.inf]
            race.trail.append((passed[:, :-1], passed[:, -1]))
        return tuple(found)
    inverse = spread[..., None] ** 2 * xp.eye(dimension, dtype=spread.dtype)
    state = [
        starts,
        f.astype(starts.dtype),
        g.astype(starts.dtype),
        inverse,
        xp.full((count, 24 + 2 * dimension if first else 0, dimension + 1), -np.inf),
        xp.ones(count),
        *proposals,
    ]
    x, f, _, inverse, trail, *_ = density.backend.iterate(step, [unit], state, 100 + 20 * dimension)
    return (x, f, inverse, trail) if first else (x, f, inverse)


def _searched(density: Density, starts: Any, *rest: Any) -> tuple[Any, ...]:
    return bfgs(density, starts, rest[-1], first=rest[:-1])


@dataclass(frozen=True)
class Mode:
    """A normal approximation at a local maximum, and how many searches ended there."""

    point: np.ndarray
    factor: np.ndarray
    log_height: float
    visits: int = 1

    @cached_property
    def log_mass(self) -> float:
        return self.log_height + np.linalg.slogdet(self.factor)[1]

    @cached_property
    def whitening(self) -> np.ndarray:
        return np.linalg.inv(self.factor)


def square_root(covariance: np.ndarray) -> np.ndarray:
    """A factor of each `covariance`, which rounding may have left a little indefinite."""
    xp = arrays_of(covariance).xp
    scales = xp.sqrt(abs(covariance.diagonal(0, -2, -1)))[..., None] + 1e-150
    values, vectors = xp.linalg.eigh(covariance / scales.swapaxes(-2, -1) / scales)
    return scales * vectors * xp.sqrt(xp.maximum(values, 1e-14))[..., None, :]


def merge_modes(
    density: Density, known: list[Mode], found: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> list[Mode]:
    """The modes that matter among those `known` and the results of more searches, largest first."""
    points, values, inverses = found
    modes, left = [], np.isfinite(values)

    def claim(mode: Mode, *own: int) -> None:
        distances = (((points - mode.point) @ mode.whitening.T) ** 2).sum(1)
        near = left & (distances < tuning.SAME_MODE + 0.1 * len(mode.point))
        near[[*own]] = True
        left[near] = False
        modes.append(replace(mode, visits=mode.visits + near.sum()))

    for mode in known:
        claim(mode)
    floor = max((mode.log_mass for mode in modes), default=-np.inf) - tuning.NEGLIGIBLE_MODE
    for best in np.argsort(-values):
        if left[best] and len(modes) < 2 * tuning.MAX_MODES:
            rough = Mode(points[best], square_root(inverses[best]), values[best], 0)
            if rough.log_mass + 10 < floor:
                continue
            if (basin := basins(density, points[[best]], values[[best]], modes)[0]) < 0:
                claim(_with_curvature(density, rough), best)
                floor = max(floor, modes[-1].log_mass - tuning.NEGLIGIBLE_MODE)
            else:
                modes[basin] = replace(modes[basin], visits=modes[basin].visits + 1)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass >= floor]  # equal, if far below 0


def importances(modes: Sequence[Mode]) -> np.ndarray:
    """The log of what each mode adds to the mass or to a variance, as a share of the largest's."""
    if not modes:
        return np.empty(0)
    points, masses = np.array([m.point for m in modes]), np.array([m.log_mass for m in modes])
    weights, offsets = normalised(np, masses), points - points[masses.argmax()]
    variances = weights @ (offsets**2 + [(mode.factor**2).sum(1) for mode in modes])
    return masses - masses.max() + np.log1p((offsets**2 / variances).max(1))


def nearest_modes(points: np.ndarray, modes: Sequence[Mode]) -> np.ndarray:
    """For each of the `points`, the position of the mode that is nearest in its own sds."""
    tops, whitenings = np.array([m.point for m in modes]), [m.whitening.T for m in modes]
    return (((points - tops[:, None]) @ np.array(whitenings)) ** 2).sum(2).argmin(0)


def basins(density: Density, points: np.ndarray, values: Any, modes: list[Mode]) -> np.ndarray:
    """For local maxima at `points`, the nearest of `modes` if no valley lies between; or -1."""
    if not modes or not len(points):
        return np.full(len(points), -1)
    tops, heights = np.array([m.point for m in modes]), np.array([m.log_height for m in modes])
    own = nearest_modes(points, modes)
    lower = np.minimum(values, heights[own])
    is_joined = _is_uphill(density, points, values, tops[own], heights[own], lower)
    # A far higher point is a mode of its own, of which the other is a shoulder.
    return np.where(is_joined & (values < heights[own] + 3 + points.shape[1]), own, -1)


def _with_curvature(density: Density, mode: Mode, is_peak: bool = True) -> Mode:
    """`mode`, with the curvature that gradients half a standard deviation away show."""
    factor, dimension = mode.factor, len(mode.point)
    for _ in range(4):
        offsets = 0.5 * np.concatenate([factor.T, -factor.T])
        scales = np.broadcast_to(np.sqrt((factor**2).sum(1)), offsets.shape)
        with np.errstate(all="ignore"):
            levels, gradients = density.value_and_gradient(mode.point + offsets, scales)
            curvature = (gradients[dimension:] - gradients[:dimension]) @ factor
        if is_peak and (levels == -np.inf).any():
            return _within_constraints(density, replace(mode, factor=factor))
        if not np.isfinite(curvature).all():
            break
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        # A ridge that is a little convex is as level as one that is a little concave.
        values = np.where(values > 0, values, 1 if is_peak else np.minimum(-values, 1))
        factor = factor @ vectors / np.sqrt(values.clip(1e-2, 1e4))
        if np.all((values > 0.3) & (values < 3)):
            break
    return replace(mode, factor=factor)


def _within_constraints(density: Density, mode: Mode) -> Mode:
    """A mode beside a constraint, which no curvature shows: the moments of draws in its region."""
    dimension, rng = len(mode.point), np.random.default_rng(0)
    point, factor, count = mode.point, mode.factor, 64 * dimension
    for _ in range(16):
        noise = 1.5 * rng.standard_normal((count, dimension))
        with np.errstate(all="ignore"):
            levels = density.log_density(points := point + noise @ factor.T)
        if (own := np.isfinite(levels)).any():
            own[own] = _is_uphill(density, points[own], levels[own], point, 0.0, -1e30)
        if own.sum() < 3 * dimension:
            factor = factor / 2
            continue
        log_weights = levels[own] + (noise[own] ** 2).sum(1) / 4.5
        weights = tempered(np, log_weights, 2 * dimension)
        move = weights @ noise[own]
        root = square_root((weights * (noise[own] - move).T) @ (noise[own] - move))
        point, factor = point + factor @ move, factor @ root
        if abs(move).max() < 0.4 and abs(np.log(np.linalg.svd(root)[1])).max() < 0.3:
            break
    (height,) = density.log_density(point[None])
    return Mode(point, factor, height, mode.visits) if np.isfinite(height) else mode


def tail_components(density: Density, mode: Mode, seen: np.ndarray) -> list[Mode]:
    """Further components where the density falls far more slowly than a normal from `mode`.

    It looks along each coordinate, as log scales have long tails, and at the points `seen`.
    """
    covariance = mode.factor @ mode.factor.T
    sds = np.sqrt(np.diag(covariance))
    # Far out, a ridge no longer follows the correlations at the mode.
    steps = np.concatenate([4 * covariance / sds[:, None], 16 * np.diag(sds)])
    steps = np.concatenate([steps, -steps, seen - mode.point])
    values = density.log_density(mode.point + steps)
    falls, squares = mode.log_height - values, ((steps @ mode.whitening.T) ** 2).sum(1)
    is_long = _is_long(mode, mode.point + steps, values) & (falls < tuning.NEGLIGIBLE_MODE)
    found: list[Mode] = []
    while is_long.any() and len(found) < tuning.MAX_TAIL_COMPONENTS:
        # In turn, the highest and the farthest that are left.
        i = np.where(is_long, -squares if len(found) % 2 else falls, np.inf).argmin()
        factor = square_root(covariance + np.outer(steps[i], steps[i]) / 5)
        height = mode.log_height - np.clip(0.6 * falls[i], 0, 5) - 1
        found.append(Mode(mode.point + 0.75 * steps[i], factor, height, 0))
        is_long &= (((steps - 0.75 * steps[i]) @ found[-1].whitening.T) ** 2).sum(1) > 2
    return found


def plateau_components(
    density: Density, mode: Mode, centre: np.ndarray, spread: np.ndarray
) -> list[Mode]:
    """Components on the ridges where one coordinate of `mode` has ceased to bear on the data.

    The mean of an empty component does so, and then has the `centre` and `spread` of its prior. A
    search may never pass there, so the coordinate is held a spread off while the others climb.
    """
    sds, found = np.linalg.norm(mode.factor, axis=1), []
    if len(sds) == 1 or not (is_vague := spread > tuning.VAGUE * sds).any():
        return []
    is_held = np.eye(len(sds), dtype=bool)[is_vague].repeat(2, 0)
    steps = np.resize([1, -1], (len(is_held), 1)) * spread
    probes = np.where(is_held, [centre + steps, centre + 2 * steps], mode.point)
    with np.errstate(all="ignore"):
        near, far = density.log_density(probes.reshape(-1, len(sds))).reshape(2, -1)
        # On a plateau only the prior falls.
        level = np.flatnonzero((abs(near - far) < 3) & (near < mode.log_height))
    if not len(level := level[np.argsort(-near[level])[: tuning.MAX_TAIL_COMPONENTS]]):
        return []
    points, values, _ = bfgs(density, probes[0, level], np.where(is_held[level], 1e-6, 2) * sds)
    for point, value, held in zip(points, values, is_held[level]):
        leverage = np.log1p((((point - mode.point) / sds) ** 2).max())
        if value + leverage > mode.log_height - tuning.NEGLIGIBLE_MODE:
            rough = Mode(point, np.diag(np.where(held, spread / 4, sds)), value, 0)
            own = _with_curvature(density, rough, is_peak=False)
            # Its share of the draws follows its share in the variance, and not in the mass.
            if (share := own.log_mass + leverage - mode.log_mass) > -tuning.RIDGE_MASS:
                found.append(replace(own, log_height=value + leverage - max(share + 2, 0)))
    return found


def ridge_components(
    density: Density, known: list[Mode], points: np.ndarray, values: np.ndarray
) -> list[Mode]:
    """Components on the ridges that searches climbed, at `points` which the `known` ones miss.

    A ridge has no peak, but may hold a share of a variance. Its curvature tells whether it does.
    """
    best, found = known[0], []
    covariance, steps = best.factor @ best.factor.T, points - best.point
    leverages = np.log1p((steps**2 / np.diag(covariance)).max(1))
    scores = values + leverages - best.log_height
    for mode in known:
        scores[~_is_long(mode, points, values)] = -np.inf
    for _ in range(tuning.MAX_TAIL_COMPONENTS):
        if not scores.max(initial=-np.inf) > -tuning.RIDGE_HEIGHT:
            break
        i = scores.argmax()
        factor = square_root(covariance + np.outer(steps[i], steps[i]) / 16)
        own = _with_curvature(density, Mode(points[i], factor, values[i], 0), is_peak=False)
        if own.log_mass + leverages[i] > best.log_mass - tuning.RIDGE_MASS:
            found.append(own)
        scores[~_is_long(own, points, values)] = -np.inf
    return found


def _is_long(mode: Mode, points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which `points` lie far from `mode`, and far higher than its normal law."""
    squares = (((points - mode.point) @ mode.whitening.T) ** 2).sum(1)
    return (squares > 15) & (mode.log_height - values < 0.3 * squares)
