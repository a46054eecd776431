"""A fit in a few passes: the mode of a sample, Newton steps on all the data, and then weights."""

from dataclasses import replace

from aeppl_sigma.inference.cluster.product import Product
from aeppl_sigma.inference.density.automorphisms import find_symmetry
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, judged, weigh
from aeppl_sigma.inference.particles.adaptive import AdaptiveSampler, shortfall
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.modes import Mode
from aeppl_sigma.inference.particles.search import ModeSearch

import numpy as np

_STEPS, _DIFFERENCE = 24, 0.5
"""The most Newton steps; and how many sds apart the gradients are that give the curvature."""

_MOST_MOVED, _NEGLIGIBLE = 5, 20
"""In each coordinate's sds, how far a sample's mode may be off. And a drop in log density."""

_TRIALS, _WIDER, _PROBES = 112, 1.15, 8
"""The normal law is tested at so many of its points, a little wider, and twice so many far ones."""

_NORMAL_ROWS, _MOST_ROWS, _REPLICATES = 1 << 14, 4e4, 16


def fit_single_mode(
    density: Density, product: Product, tolerance: float, rng: np.random.Generator
) -> WeightedRows | None:
    """Rows that meet the `tolerance`; or None if the posterior seems to need a search."""
    search = ModeSearch(density, Budget(tolerance), rng)
    with product.using(sample=True):
        symmetry, (modes, missed) = find_symmetry(density), search.find_modes([], scans=True)
    if len(modes) != 1 or missed:
        return None
    (first,), dimension = modes, density.dimension
    share = len(product.sample[0]) / sum(product.chunks.lengths)
    with product.using(gradients=True):
        mode = _newton(density, first.point, first.factor * np.sqrt(share))
    if mode is None or _distances(first, mode.point) > _MOST_MOVED**2 * (dimension + 4):
        return None

    # Another mode would lie where the sample's posterior does, or at an image of this one.
    scores = _WIDER * rng.standard_normal((_TRIALS, dimension))
    far = first.point + rng.standard_normal((2 * _PROBES, dimension)) @ first.factor.T
    if symmetry:
        far[:_PROBES] = symmetry.scattered(np.tile(mode.point, (_PROBES, 1)), rng)
    levels = density.log_density(np.vstack([mode.point + scores @ mode.factor.T, far]))
    is_far = _distances(mode, far) > 4 * dimension + 10 * _NEGLIGIBLE
    if (levels[_TRIALS:][is_far] > mode.log_height - _NEGLIGIBLE).any():
        return None

    # No mean under the normal law is off by more sds than the sd of the weights that it lacks.
    logs = levels[:_TRIALS] - _log_normal(mode, scores)
    if (bias := float(np.exp(logs - logs.mean()).std())) < 0.7 * tolerance:
        count = int(np.clip(10 / tolerance**2, _NORMAL_ROWS, 1 << 18)) // (2 * _REPLICATES)
        half = rng.standard_normal((_REPLICATES, count, dimension))
        scores = np.hstack([half, -half]).reshape(-1, dimension)
        points = mode.point + scores @ mode.factor.T
        particles = JointParticles.of(points, _log_normal(mode, scores), _REPLICATES, rng)
        rows = weigh(density, particles, log_weights=np.full(len(points), logs.mean()))
        rows = replace(rows, bias=(bias, bias))
    else:
        budget = Budget(tolerance, density.work + _MOST_ROWS * density.row_work)
        budget.charge(density)
        proposal = search.first_proposal([mode])
        rows = AdaptiveSampler(density, budget, rng).sample(proposal, tolerance, None, None)
    if not rows.estimates or (rows := judged(rows, tolerance)).failure:
        return None
    return rows if rows.worst()[0] <= tolerance and shortfall(rows, tolerance) <= 1.5 else None


def _distances(mode: Mode, points: np.ndarray) -> np.ndarray:
    return (((points - mode.point) @ mode.whitening.T) ** 2).sum(-1)


def _log_normal(mode: Mode, scores: np.ndarray) -> np.ndarray:
    volume = np.linalg.slogdet(np.sqrt(2 * np.pi) * mode.factor)[1]
    return -(scores**2).sum(1) / 2 - volume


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
