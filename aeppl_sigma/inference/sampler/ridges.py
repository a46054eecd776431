"""Finds far ridges, which chains visit too seldom, and gives each one chains of its own.

A parameter that others can switch off, such as the mean of an empty component, then has the width
of its prior. So the density levels off along its coordinate, and little mass makes much variance.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.chains import Chains
from aeppl_sigma.inference.sampler.hmc import State
from aeppl_sigma.inference.sampler.sampling import Sample, sample
from aeppl_sigma.inference.sampler.scores import Scores, Valley, as_rows
from aeppl_sigma.inference.sampler.start import Start, finite

import numpy as np

Ridge = tuple[Valley, np.ndarray]
"""The plane that cuts it off, and the scores of some points beyond that."""

_SCREEN, _BENT, _LADDER = (7, 18, 45), 25, np.array([5, 7.5, 11, 17, 25, 38, 60, 150, 600, 3000])
"""In sds: where straight ridges are looked for, where bent ones are, and where all are followed."""

_LEVEL, _SHOULDER = 1.5, 3
"""A density levels off if it falls as a lower power of distance, or so many times below before."""

_FEW, _SUSPECTS = 2, 256
"""So few plain ridges get chains too. At most so many sides of columns are followed."""

_CLIMBS, _LEAST_LOG_SHARE, _SPARE = 8, -11, 6
"""The least share of a variance after so many steps uphill. So much allows for a wider ridge."""


def find_ridges(found: Sample) -> tuple[list[Ridge], tuple[int, ...]]:
    """The ridges that may hold a share of a variance; and the columns of those left to probes.

    Of many ridges, probes take the plain ones, on which no other coordinate changes.
    """
    chains = copy(found.chains)
    chains.target = target = chains.target.within()
    target.simplify(None)  # which held only near the draws
    draws = as_rows(found.draws.scores)
    draws = target.aligned(draws[chains.rng.integers(len(draws), size=tuning.MESSAGE_DRAWS)])
    centre, sds = _bulk(draws)
    rise = partial(_climbed, chains, draws, centre, sds)
    is_suspect = _levelling(chains, draws, centre, sds)
    # A ridge that bends shows only after a climb, which the shortest latents get.
    latents = sorted(target.density.layout.columns.values(), key=lambda own: own.stop - own.start)
    order = np.r_[tuple(latents)]
    first = order[: int(np.clip(_room(chains) / _CLIMBS, 8, 32))]
    margins = rise(first.repeat(2), np.tile([[_BENT], [-_BENT]], (len(first), 1)))[1]
    is_suspect[first] |= margins.reshape(-1, 2) > 0
    places, sides = (x[:_SUSPECTS] for x in np.nonzero(is_suspect[order]))
    if not len(places):
        return [], ()
    ends, margins, is_level, is_plain = rise(order[places], np.outer(1 - 2 * sides, _LADDER))
    columns = order[places].repeat(len(_LADDER))[is_level]
    ends, margins, is_plain = ends[is_level], margins[is_level], is_plain[is_level]
    plain = np.setdiff1d(columns[margins > 0], columns[(margins > 0) & ~is_plain])
    most = min(tuning.KEPT_NUMBERS[1] / (3 * found.draws.scores.size), _SUSPECTS / 2)
    ridged = tuple(plain) if _FEW < len(plain) < most else ()
    margins[np.isin(columns, ridged)] = -np.inf
    if not len(ends := ends[np.argsort(-margins)[: (margins > 0).sum()]]):
        return [], ridged
    # Under another labelling, a ridge may lie along another coordinate, or not be far at all.
    centre, sds = _bulk(target.points(draws))
    offsets = (target.points(target.aligned(ends)) - centre) / sds
    ends, offsets = (x[abs(offsets).max(1) > _SCREEN[0]] for x in (ends, offsets))
    sides, ridges = np.hstack([offsets, -offsets]).argmax(1), []
    for side in dict.fromkeys(sides):
        normal = (np.arange(len(sds)) == side % len(sds)) * (1 if side < len(sds) else -1) / sds
        # The near quarter of a ridge holds little of its variance, and is not always level.
        distances = abs(offsets[is_own := sides == side]).max(1)
        cut = max(0.99 * distances.min(), distances.max() / 4)
        ridges.append((Valley(normal, normal @ centre + cut, target.frame), ends[is_own]))
    return ridges, ridged


def _bulk(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the sd of each coordinate, whatever some draws on a ridge do."""
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], 0)
    return centre, (high - low) / 2 + 1e-300


def _room(chains: Chains) -> float:
    """How many gradients each side of a search may take."""
    return tuning.SCREEN_SHARE * chains.work * chains.count / 2


def _levelling(
    chains: Chains, draws: np.ndarray, centre: np.ndarray, sds: np.ndarray
) -> np.ndarray:
    """For each column: whether the density levels off above the draws, and below them.

    Several entries of a long vector move at once, and each is judged by its own gradient.
    """
    latents, groups = chains.target.density.layout.columns.values(), np.zeros(len(sds), int)
    most = max(int(_room(chains) / len(_SCREEN) / len(latents)), 4)
    for own in latents:
        groups[own] = own.start + np.arange(own.stop - own.start) % most
    is_moved = np.unique(groups)[:, None] == groups
    powers, rows = [], np.resize(draws, is_moved.shape)
    for offsets in np.outer(np.outer([1, -1], _SCREEN), sds):
        forces = chains.target.force(np.where(is_moved, centre + offsets, rows))
        powers.append(-forces.T[is_moved.T] * offsets)
    return _are_level(np.reshape(powers, (2, len(_SCREEN), -1))).any(1).T


def _are_level(powers: np.ndarray) -> np.ndarray:
    """Where a density is level, by the `powers` of the distance at which it falls along axis 1."""
    before, least = np.fmax.accumulate(powers, 1), np.fmin.reduce(powers, 1, keepdims=True)
    return powers < np.fmax(np.fmin(before / _SHOULDER, 2 * least), _LEVEL)


def _climbed(
    chains: Chains,
    draws: np.ndarray,
    centre: np.ndarray,
    sds: np.ndarray,
    columns: np.ndarray,
    distances: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Moves one of the `draws` to each row of `distances` along its column, and then uphill.

    Gives the ends, their heights over that of a ridge that matters, and which are level and plain.
    They follow only what has changed in the gradient, and so stay like typical draws.
    """
    target, metric, (count, rungs) = chains.target, chains.metric, distances.shape
    ends = np.resize(draws, (count, len(sds)))
    ends, usual, needed, columns = (
        x.repeat(rungs, 0) for x in (ends, target.force(ends), target.value(ends), columns)
    )
    offsets, is_free = distances.ravel() * sds[columns], np.arange(len(sds)) != columns[:, None]
    ends[~is_free] = centre[columns] + offsets
    needed += _LEAST_LOG_SHARE - 3 * np.log(abs(distances.ravel()))
    margins = np.nan_to_num(target.value(ends) - needed, nan=-np.inf, neginf=-np.inf)
    powers = -(forces := target.force(ends))[~is_free] * offsets
    slopes = metric.whiten_gradients(finite(forces - usual) * is_free)
    is_plain, first = (hopes := (slopes**2).sum(1)) < 0.1, ends.copy()
    live, sizes = np.flatnonzero(np.isfinite(margins) & ~is_plain), 3 / (3 + hopes**0.5)
    gains = hopes.copy()
    for left in range(_CLIMBS, 0, -1):
        if not len(live := live[((margins + left * gains + 3 > 0) & (hopes > 0.1))[live]]):
            break
        trial = ends[live] + sizes[live, None] * metric.colour(slopes[live]) * is_free[live]
        # What the start would have gained by the same move is no gain.
        owed = np.maximum(((trial - first[live]) * usual[live]).sum(1), 0)
        found = target.value(trial) - needed[live] - owed
        new = metric.whiten_gradients(finite(target.force(trial) - usual[live]) * is_free[live])
        is_better = (found > margins[live]) & (found < np.inf)
        # The next step suits the curvature along this one.
        fall = 1 - (new * slopes[live]).sum(1) / hopes[live]
        sizes[live] /= np.maximum(fall, np.where(is_better, 0.1, 3)).clip(max=1e3)
        gains[live] = np.where(is_better, found - margins[live], gains[live] / 10)
        own = live[is_better]
        ends[own], margins[own], slopes[own] = (x[is_better] for x in (trial, found, new))
        hopes[own] = (slopes[own] ** 2).sum(1)
        gains = np.minimum(gains, hopes)
    powers, heights = powers.reshape(count, rungs), margins.reshape(count, rungs)
    # A mere shoulder holds less, but the mean of a closed form may soar there.
    is_high = heights > _SPARE * (not target.density.layout.core.closed_entries)
    is_level = _are_level(powers) & is_high & (np.diff(heights, prepend=np.inf) > -1)
    is_level |= powers < _LEVEL
    heights = np.where(hopes.reshape(count, rungs) < 4, heights, np.nan)
    heights -= (3 - _LEVEL) * np.log(abs(distances))
    is_level[:, :-2] |= heights[:, 2:] > heights[:, :-2]
    return ends, margins, is_level.ravel(), is_plain


def cut_off(found: Sample, ridges: list[Ridge], tolerance: float) -> Iterator[Sample]:
    """A sample of each of the `ridges`, to this `tolerance`, and last one of the rest."""
    chains, rest = found.chains, found.chains.target

    def anew(target: Scores, scores: np.ndarray) -> Sample:
        target.simplify(None)
        state = State.at(np.resize(scores, chains.state.points.shape), target)
        start = Start(state, chains.metric, chains.pace.step_size, target.points(scores))
        return sample(Chains(target, start, chains.tolerance, chains.rng), tolerance)

    for valley, scores in ridges:
        if (is_own := (target := rest.within(valley)).is_within(scores)).any():
            target.is_walled = True
            yield anew(target, scores[is_own])
            rest = rest.within(Valley(-valley.normal, -valley.level, valley.frame))
    draws = np.vstack([chains.state.points, as_rows(found.draws.scores)])
    if (is_own := rest.is_within(draws)).all():
        chains = copy(chains)
        chains.target = rest
        yield replace(found, chains=chains)
    else:
        yield replace(anew(rest, draws[is_own][: 2 * chains.count]), ridged=found.ridged)
