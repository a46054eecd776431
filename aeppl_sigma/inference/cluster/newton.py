"""A fit in a few passes: the mode of a sample, Newton steps on all the data, and a correction."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from aeppl_sigma.inference.cluster.product import Product
from aeppl_sigma.inference.density.automorphisms import find_symmetry
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, judged, weigh
from aeppl_sigma.inference.estimates.weights import normalised
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.folded import Labelling
from aeppl_sigma.inference.particles.modes import Mode
from aeppl_sigma.inference.particles.search import ModeSearch

import numpy as np
from scipy import stats

_STEPS, _DIFFERENCE = 24, 0.5
"""The most Newton steps; and how many sds apart the gradients are that give the curvature."""

_MOST_MOVED, _NEGLIGIBLE = 5, 20
"""In each coordinate's sds, how far a sample's mode may be off. And a drop in log density."""

_TRIALS, _WIDER, _PROBES = 104, 1.15, 12
"""The normal law is tested at so many of its points, a little wider, and at so many far ones."""

_FREE_ROWS, _REPLICATES = (1 << 14, 1 << 18), 32
"""The range of the number of rows that take no pass."""

_CUBIC_SPREAD, _CUBIC_TERMS = 0.6, 1000
"""A cubic is tried below this sd of the log weights, if it takes at most so many gradients."""

_MOST_SPREAD, _ROUNDS, _LEAST_EFFICIENCY, _MOST_WEIGHT = 4, 3, 0.03, 20
"""Weights are tried below this sd of their logs, so often, while a row is worth so much.

They are accepted if none is so many times that of an effective draw.
"""


def fit_single_mode(
    density: Density, product: Product, tolerance: float, rng: np.random.Generator
) -> WeightedRows | None:
    """Rows that meet the `tolerance`; or None if the posterior seems to need a search."""
    with product.using(sample=True):
        labelling = Labelling(symmetry) if (symmetry := find_symmetry(density)) else None
        search = ModeSearch(density, Budget(tolerance), rng, labelling)
        modes, missed = search.find_modes([], scans=True)
    if len(modes) != 1 or missed or (labelling and labelling.is_broken):
        return None
    (first,), dimension = modes, density.dimension
    share = len(product.sample[0]) / sum(product.chunks.lengths)
    with product.using(gradients=True):
        mode = _newton(density, first.point, first.factor * np.sqrt(share))
    if mode is None or _distances(first, mode.point) > _MOST_MOVED**2 * (dimension + 4):
        return None

    # Another mode would lie where the sample's posterior does, or at an image of this one.
    scores = _WIDER * rng.standard_normal((_TRIALS, dimension))
    near = mode.point + scores @ mode.factor.T
    far = first.point + rng.standard_normal((_PROBES, dimension)) @ first.factor.T
    far = far[_distances(mode, far) > (reach := 4 * dimension + 10 * _NEGLIGIBLE)]
    images = symmetry.scattered(near[:_PROBES], rng) if symmetry else near[:0]
    levels = density.log_density(np.vstack([near, images, far]))
    if (levels[_TRIALS + len(images) :] > mode.log_height - _NEGLIGIBLE).any():
        return None
    if symmetry and (_distances(mode, images) < reach).all():
        symmetry = None  # it leaves the mode where it is
    elif symmetry:
        wide, sds = mode.point + 2 * (near - mode.point), np.linalg.norm(mode.factor, axis=1)
        is_apart = symmetry.in_domain(wide, mode.point, sds).all()
        if not (is_apart and abs(levels[_TRIALS:][:_PROBES] - levels[:_PROBES]).max() < 1e-3):
            return None

    logs = levels[:_TRIALS] - stats.norm.logpdf(scores).sum(1) + np.linalg.slogdet(mode.factor)[1]
    logs += symmetry.log_order if symmetry else 0
    for skew in _skews(density, product, mode, logs.std(), tolerance):
        # No mean under this law is off by more sds than the sd of the weights that it lacks.
        gaps = logs - skew(scores)
        if (bias := float(np.exp(gaps - gaps.mean()).std())) < 0.7 * tolerance:
            count = np.clip(16 / tolerance**2, *_FREE_ROWS)
            particles, own = _drawn(mode, symmetry, np.inf, count, rng)
            rows = weigh(density, particles, None, gaps.mean() + np.hstack(list(map(skew, own))))
            if found := _accepted(replace(rows, bias=(bias, bias)), tolerance):
                return found
    return (
        _corrected(density, mode, symmetry, tolerance, rng) if logs.std() < _MOST_SPREAD else None
    )


def _skews(
    density: Density, product: Product, mode: Mode, spread: float, tolerance: float
) -> Iterator[Callable]:
    """Guesses at what the log density adds to its normal law: nothing, and then a cubic.

    Each takes whitened points. The cubic is that whose gradient is right at a few.
    """
    yield lambda scores: np.zeros(len(scores))
    units = np.eye(density.dimension + 1)[:, 1:]
    first, second = np.triu_indices(len(units))
    if not spread < _CUBIC_SPREAD or len(first) > min(tolerance**-2, _CUBIC_TERMS):
        return

    def terms(scores: np.ndarray) -> np.ndarray:
        padded = np.column_stack([np.ones(len(scores)), scores])
        return padded[:, first] * padded[:, second]

    knots = units[first] + units[second]
    with product.using(gradients=True):
        gradients = density.value_and_gradient(mode.point + knots @ mode.factor.T)[1]
    slopes = np.linalg.solve(terms(knots), gradients @ mode.factor + knots)
    slopes /= (1 + np.sign(first) + np.sign(second))[:, None]  # integrated from the mode
    yield lambda scores: (terms(scores) @ slopes * scores).sum(1)


def _corrected(
    density: Density, mode: Mode, symmetry: Any, tolerance: float, rng: np.random.Generator
) -> WeightedRows | None:
    """Importance sampling from a Student-t law, which moves from the mode to the mean."""
    count = least = 2.7 / tolerance**2
    for _ in range(_ROUNDS):
        particles, scores = _drawn(mode, symmetry, 2 * density.dimension + 4, count, rng)
        rows = weigh(density, particles)
        if not rows.estimates:
            break
        weights, efficiency = normalised(np, rows.log_weights), rows.effective_size / count
        if found := _accepted(replace(rows, bias=(weights.max(),) * 2), tolerance):
            return found
        if efficiency < _LEAST_EFFICIENCY:
            break
        mode = replace(mode, point=mode.point + mode.factor @ (weights @ np.vstack(scores)))
        count = max(2 * count, least / efficiency)
    return None


def _drawn(
    mode: Mode, symmetry: Any, freedom: float, count: float, rng: np.random.Generator
) -> tuple[JointParticles, Any]:
    """About `count` points around `mode` or its images, and each replicate's whitened ones.

    They come in opposite pairs, with so many degrees of `freedom`.
    """
    dimension, pairs = len(mode.point), 16 * math.ceil(count / 32 / _REPLICATES)
    law = stats.multivariate_t(np.zeros(dimension), df=freedom)
    half = law.rvs(_REPLICATES * pairs, rng).reshape(_REPLICATES, pairs, dimension)
    flat = np.vstack(scores := list(np.hstack([half, -half])))
    points = mode.point + flat @ mode.factor.T
    logs = law.logpdf(flat) - np.linalg.slogdet(mode.factor)[1]
    if symmetry:
        is_own = symmetry.in_domain(points, mode.point, np.linalg.norm(mode.factor, axis=1))
        points, logs = symmetry.scattered(points, rng), np.where(is_own, logs, np.inf)
        logs -= symmetry.log_order
    return JointParticles.of(points, logs, _REPLICATES, rng), scores


def _accepted(rows: WeightedRows, tolerance: float) -> WeightedRows | None:
    rows = judged(rows, tolerance)
    is_even = rows.effective_size * normalised(np, rows.log_weights).max() < _MOST_WEIGHT
    is_enough = rows.effective_size * tolerance**2 > 1
    return (
        rows
        if is_even and is_enough and not rows.failure and rows.worst()[0] <= tolerance
        else None
    )


def _distances(mode: Mode, points: np.ndarray) -> np.ndarray:
    return (((points - mode.point) @ mode.whitening.T) ** 2).sum(-1)


def _newton(density: Density, point: np.ndarray, factor: np.ndarray) -> Mode | None:
    """The nearby maximum, in one pass for each step. `factor` is a guess at its sds."""
    height, step = -np.inf, np.zeros_like(point)
    for _ in range(_STEPS):
        offsets = np.vstack([np.zeros_like(point), _DIFFERENCE * factor.T])
        levels, gradients = density.value_and_gradient(point + step + offsets)
        if not (levels[0] > height - 0.1 and np.isfinite(levels + gradients.sum(1)).all()):
            if not step.any():
                return None
            step /= 4
            continue
        curvature = (gradients[0] - gradients[1:]) @ factor / _DIFFERENCE
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        factor = factor @ vectors / np.sqrt(abs(values).clip(1e-4))
        white = gradients[0] @ factor
        point, height, step = point + step, levels[0], factor @ white
        if white @ white < 0.25 and values.min() > 0.3 and values.max() < 3:
            return Mode(point + step, factor, height + white @ white / 2)
    return None
