"""Estimates from joint draws, taken in batches until their errors meet the tolerance."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.inference.density.coordinates import bounds_of
from aeppl_sigma.inference.density.core import Core, is_discrete
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.lines import reads_continuous

import aesara.scalar as aes
import numpy as np
from aesara.tensor.var import TensorVariable

_MAX_PROBABILITIES = 2e7

_SD_ERROR, _SPARE_CELLS, _MOST_DRAWS = 0.025, 2e7, 1e5
"""While an sd has a larger error as a share of it, so many more numbers or draws may be drawn."""

_CONDITIONS, _JUMP_DRAWS = 8, 15
"""The jumps at so many conditions are measured, each in so many draws."""

_FAR_DRAWS, _NEAR = 4000, 3
_STRETCHES = 1.3, 1.6, 1.9, 2.3, 2.8, 3.5, 4.5, 6, 8, 12, 20, 40, 100, 1e3, 1e4
"""To see past the draws, so many are spread out by each of these factors. So many are near."""

_STEEP, _FEW_ENTRIES = 3, 64
"""A step is steep if its argument has a larger sd. Lookups of so many entries are checked."""

_STEPS = aes.Sigmoid, aes.Tanh, aes.Erf, aes.Erfc, aes.ArcTan, aes.Softplus, aes.Exp

_PIECEWISE = (aes.ScalarMaximum, aes.ScalarMinimum, aes.Clip, aes.Sgn, aes.Floor, aes.Ceil)
_PIECEWISE += (aes.RoundHalfToEven, aes.RoundHalfAwayFromZero, aes.Trunc, aes.Mod, aes.FloorDivide)  # type: ignore[assignment]


def is_piecewise(core: Core, expression: TensorVariable) -> bool:
    """Whether it jumps, or is flat in places, as a continuous latent moves."""
    return core.memo(
        ("piecewise", expression),
        lambda: any(
            reads_continuous(core, x)
            for node in toposort([expression])
            for x in node.outputs
            if isinstance(getattr(node.op, "scalar_op", None), _PIECEWISE)
            or "float" not in getattr(x, "dtype", "float")
        ),
    )


def is_steep(expectations: Expectations, expression: TensorVariable) -> bool:
    """Whether it holds a smooth step or hinge that is so steep as to act like a jump."""
    core, shape_of = expectations.core, expectations.core.model.examples.shape

    def build() -> list[Any]:
        nodes = toposort([expression]) if math.prod(shape_of(expression)) <= _FEW_ENTRIES else []
        steps = (x for x in nodes if isinstance(getattr(x.op, "scalar_op", None), _STEPS))
        return [x.inputs[0] for x in steps if reads_continuous(core, x.inputs[0])]

    for argument in core.memo(("steps", expression), build):
        if math.prod(shape_of(argument)) <= _FEW_ENTRIES:
            own = expectations.estimate(argument)
            sd = own.sd if own else expectations.drawn(argument).std(0)
            if np.any((sd > _STEEP) & (sd < np.inf)):
                return True
    return False


def rests_on_few(kurtosis: Any, size: float) -> Any:
    """Whether a handful of so many draws hold the variance."""
    return kurtosis > max(size / 10, 100)


def estimate_by_draws(expectations: Expectations, expression: TensorVariable) -> Estimate:
    """The estimate from fixed joint draws, with probabilities if it is finite."""
    core, draws = expectations.core, expectations.drawn(expression)
    states = _states_among(expectations, expression, draws)
    origin, shape = draws[0].astype(float), draws.shape[1:]
    sums, reach, count = np.zeros((4, *shape)), np.zeros(shape), 0
    counts = np.zeros((*shape, 0))
    least = expectations.enough_draws
    most = max(least, min(_SPARE_CELLS / max(expectations.entries, origin.size, 1), _MOST_DRAWS))
    with np.errstate(all="ignore"):
        origin = np.where(np.isfinite(origin), origin, 0)
        size = abs(draws - origin).max(0)
        size = np.where((size > 0) & (size < 1), size, 1)  # so that fourth powers do not underflow
        while True:
            offsets = (draws - origin) / size
            squares = offsets * offsets
            sums += [x.sum(0) for x in (offsets, squares, squares * offsets, squares * squares)]
            reach, count = np.maximum(reach, squares.max(0)), count + len(draws)
            states, counts = _counted(states, counts, draws)
            mean, second, third, fourth = sums / count
            variance = np.maximum(second - mean**2, 0)
            kurtosis = (
                fourth - mean * (4 * third - mean * (6 * second - 3 * mean**2))
            ) / variance**2
            kurtosis = np.where(fourth < np.inf, np.fmax(kurtosis, 1), np.inf)
            sd_share = np.sqrt((kurtosis - 1) / (4 * count))
            if count >= (most if draws.dtype != bool and (sd_share > _SD_ERROR).any() else least):
                break
            draws = expectations.drawn(expression, after=count)
        mean, sd, reach = mean * size, np.sqrt(variance) * size, reach * size**2
        noise = 1 / count + 1 / expectations.rows_behind_draws
        error = sd * np.sqrt(noise + expectations.weighted.bias[1] ** 2)
        # Whatever is rarer than one draw may have been missed. Without a sign of its size, take 1.
        is_rare = rests_on_few(kurtosis, 1 / noise) & (expression not in core.site_of)
        is_rare |= not reach.any() and reads_continuous(core, expression)
        may_jump = core.reads(expression) and (states is not None or is_piecewise(core, expression))
        if np.any(is_unseen := is_rare | (reach == 0)):
            unit = np.maximum(_largest_jump(expectations, expression, shape, _is_flat), 1)
            reach = np.where(is_unseen, np.maximum(reach, unit**2), reach)
        reach = np.maximum(reach, _largest_jump(expectations, expression, shape, _is_test) ** 2)
        error = np.where(is_rare | bool(may_jump), np.hypot(error, 1.5 * noise * reach**0.5), error)
        if np.any(is_rare) or is_steep(expectations, expression):
            near, far = mean_beyond(expectations, expression, origin)
            error = np.maximum(error, np.maximum(is_rare * near, far))
        mean, sd, error, sd_error = map(np.asarray, (origin + mean, sd, error, sd * sd_share))
        estimate = Estimate(mean, sd, error, sd_error=sd_error, kurtosis=kurtosis)
    return estimate if states is None else replace(estimate, states=states, probs=counts / count)


def mean_beyond(
    expectations: Expectations, expression: TensorVariable, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """About what each entry's mean would gain past the draws: near them, and at any distance.

    Under a generalised Pareto tail of shape k, a chance of 1 / n becomes
    (1 + s (n ** k - 1)) ** (-1 / k) at s times the distance. That tail is too heavy on purpose,
    which can make a gain grow without end. So the second result counts only those that fall again.
    """
    core, draws = expectations.core, expectations.first_draws(_FAR_DRAWS)
    latents = [x for x in core.reads(expression) if "float" in x.dtype]
    gaps = (core.memo(("gaps", x), partial(_gaps_to_bounds, core, x)) for x in latents)
    stretched = [
        _stretched(draws[x], expectations.evaluate(draws, g)) for x, g in zip(latents, gaps)
    ]
    rises = np.zeros((len(_STRETCHES), *origin.shape))
    with np.errstate(all="ignore"):
        for i, far in enumerate(zip(*stretched)):
            with suppress(IndexError, ValueError):
                (values,) = expectations.evaluate(draws | dict(zip(latents, far)), [expression])
                rises[i] = np.fmax(abs(values - origin), 0).max(0)
        count = min(
            max((len(draws[x]) for x in latents), default=2), expectations.rows_behind_draws
        )
        # The farther out, the more is allowed for the error of the shape.
        is_far = np.arange(len(_STRETCHES)) >= _NEAR
        shape = max((_tail_shape(draws[x]) for x in latents), default=1)
        shapes = np.maximum(shape + np.where(is_far, 6, -6) / np.sqrt(count), 0.005)
        # A rise that first shows at a far stretch may lie just past the one before.
        reached = np.where(is_far, np.roll(_STRETCHES, 1), _STRETCHES)
        rises[_NEAR:] = np.diff(rises[_NEAR - 1 :], axis=0).clip(0)
        gains = (rises.T * (1 + reached * (count**shapes - 1)) ** (-1 / shapes)).T
    is_finite = gains < np.inf
    is_peak = is_finite[:-1] & (gains[:-1] >= gains[1:])
    return np.where(is_finite, gains, 0)[:_NEAR].max(0), np.where(is_peak, gains[:-1], 0).max(0)


def _tail_shape(draws: np.ndarray) -> float:
    """The shape of the heavier tails, by how the mean excess grows from one level to another."""
    sizes = np.sort(abs(draws - np.median(draws, 0)).reshape(len(draws), -1)[:, :256], 0)[::-1]
    far, near = (sizes[: i + 1].mean(0) - sizes[i] for i in (len(sizes) // 100, len(sizes) // 10))
    return float(np.quantile(np.nan_to_num(np.log10(far / near)).clip(-1, 1), 0.9))


def _gaps_to_bounds(core: Core, latent: Any) -> list[TensorVariable]:
    site = core.site_of[latent]
    bounds: Any = [0] if site.law.support().kind == "simplex" else bounds_of(core.model, site)
    return [latent - bound for bound in bounds if bound is not None]


def _stretched(draws: np.ndarray, gaps: list[np.ndarray]) -> Iterator[np.ndarray]:
    """`draws` ever farther from their median. Towards a bound, the log of their gap to it moves."""
    median, ratios = np.median(draws, 0), [gap / np.median(gap, 0) for gap in gaps]
    for stretch in _STRETCHES:
        far = median + stretch * (draws - median)
        for gap, ratio in zip(gaps, ratios):
            far = np.where(ratio < 1, draws - gap + gap * ratio ** (stretch - 1), far)
        yield far.astype(draws.dtype)


def _is_test(x: Any) -> bool:
    return getattr(x, "dtype", "") == "bool"


def _is_flat(x: Any) -> bool:
    return isinstance(getattr(x.owner.op, "scalar_op", None), _PIECEWISE)


def _largest_jump(
    expectations: Expectations,
    expression: TensorVariable,
    shape: tuple[int, ...],
    chosen: Callable[[Any], bool],
) -> np.ndarray:
    """How far each entry usually moves when one entry of a `chosen` part is negated or gains 1."""
    core, largest = expectations.core, np.zeros(shape)

    def build() -> list[tuple[Any, float]]:
        outputs: list[Any] = [x for node in toposort([expression]) for x in node.outputs]
        parts = [x for x in outputs if chosen(x) and core.reads(x)][-_CONDITIONS:]
        changes = [{x: ~x if _is_test(x) else (x + 1).astype(x.dtype)} for x in parts]
        sizes = (math.prod(core.model.examples.shape(x)) for x in parts)
        return [(graphs.replace([expression], own)[0], size) for own, size in zip(changes, sizes)]

    if expression.dtype == "bool" or not (others := core.memo((chosen, expression), build)):
        return largest
    draws = expectations.first_draws(_JUMP_DRAWS)
    (usual,) = expectations.evaluate(draws, [expression])
    for other, size in others:
        with suppress(IndexError, ValueError):  # a condition may guard an index
            gaps = abs(expectations.evaluate(draws, [other])[0].astype(float) - usual)
            gap = np.median(np.where(gaps < np.inf, gaps, 0), 0)
            largest = np.maximum(largest, gap / max(size / max(largest.size, 1), 1))
    return largest


def _counted(states: Any, counts: np.ndarray, draws: np.ndarray) -> tuple[Any, np.ndarray]:
    """`states` and each entry's `counts` of them, with more `draws`. None for too many states."""
    if states is None or (draws.dtype.kind == "f" and (draws % 1 != 0).any()):
        return None, counts
    new, shape, size = np.union1d(states, draws).astype(int), draws.shape[1:], draws[0].size
    if len(new) and new[-1] - new[0] < 4 * len(new):
        new = np.arange(new[0], new[-1] + 1)
    if size * len(new) > _MAX_PROBABILITIES:
        return None, counts
    bins = new.searchsorted(draws) + len(new) * np.arange(size).reshape(shape)
    total = np.bincount(bins.ravel(), minlength=size * len(new)).reshape(*shape, len(new))
    if counts.size:
        total[..., new.searchsorted(states)] += counts
    return new, total


def _states_among(expectations: Expectations, expression: TensorVariable, draws: np.ndarray) -> Any:
    """The states that are known to be possible, if any. None if it is continuous."""
    sites = [expectations.core.site_of[latent] for latent in expectations.core.reads(expression)]
    if draws.dtype.kind == "f" and not all(map(is_discrete, sites)):
        return None
    site = expectations.core.site_of.get(expression)
    if site is not None and (whole := expectations.design.spans([site])[site].whole):
        return np.asarray(whole)
    return np.arange(2 * (draws.dtype == bool))
