"""Chains in separate modes: each mode is sampled alone, and weighed by its evidence."""

import math
import sys
from copy import copy, deepcopy
from dataclasses import replace

from aeppl_sigma.inference import watch
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import judged, largest_share, weigh
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.evidence import log_evidence
from aeppl_sigma.inference.sampler.finite import FiniteScores
from aeppl_sigma.inference.sampler.probes import with_tails
from aeppl_sigma.inference.sampler.ridges import cut_off, find_ridges
from aeppl_sigma.inference.sampler.sampling import Sample, sample

import numpy as np
from scipy.special import logsumexp, ndtri, softmax


def weigh_modes(whole: Sample, tolerance: float) -> Sample:
    """A sample of all the modes that the chains of `whole` are in, and of their ridges and tails.

    The space is cut along valleys until the chains in each part agree, and then before each
    ridge. If that fails, `whole` is returned with a failure.
    """
    if isinstance(whole.chains.target, FiniteScores):  # whose space no plane cuts into modes
        return _completed(whole)
    # However many draws a part gets, they are no estimate of the whole.
    watch.offer(sys.maxsize, lambda: whole.weighted, lambda: whole.weighted.worst()[0])
    parts = _parts(whole, max(tuning.ROUGH_TOLERANCE, tolerance))
    if len(parts) == 1:
        return _completed(parts[0])
    if found := parts and _weighed(parts, tolerance):
        return found
    failure = whole.weighted.failure or "the density has modes or ridges that chains cannot weigh"
    return replace(whole, weighted=replace(whole.weighted, failure=failure))


def run_on(found: Sample, tolerance: float) -> Sample | None:
    """A sample to a smaller `tolerance`, by copies of the chains that `weigh_modes` ended with.

    There is none if some of them have spent most of their budget and still fail.
    """
    if any(x.weighted.failure and x.chains.work > tuning.BUDGET / 2 for x in found.parts):
        return None
    parts = [replace(x, chains=copy(x.chains)) for x in found.parts or [found]]
    rng = deepcopy(found.chains.rng)
    for part in parts:
        part.chains.target, part.chains.rng = part.chains.target.within(), rng
    return _weighed(parts, tolerance) if found.parts else _refined(parts[0], tolerance)


def _refined(part: Sample, tolerance: float) -> Sample:
    longer = sample(part.chains, tolerance, part.draws)
    return _completed(replace(longer, ridged=part.ridged, unweighed=part.unweighed))


def _completed(part: Sample) -> Sample:
    """With rows for what the chains visit too seldom."""
    if isinstance(target := part.chains.target, FiniteScores) and not part.weighted.failure:
        return replace(part, weighted=target.with_rare_states(part))
    layout, lost = part.weighted.layout, np.array(part.unweighed)
    spans = {x.name: layout.columns[layout.core.coordinates(x).free] for x in layout.global_sites}
    names = {name for name, own in spans.items() if ((own.start <= lost) & (lost < own.stop)).any()}
    return replace(part, weighted=replace(with_tails(part), unweighed=frozenset(names)))


def _weighed(parts: list[Sample], tolerance: float, hopeful: bool = True) -> Sample | None:
    """The `parts` as one sample. A part gets the more work, the more it weighs.

    If `hopeful`, a part that has nearly all the mass leaves hardly any of the error to the weights.
    """
    rough, rng = max(tuning.ROUGH_TOLERANCE, tolerance), parts[0].chains.rng
    evidences = np.array([log_evidence(part, 3 * rough, rng) for part in parts])
    if not np.isfinite(evidences).all():
        return None
    failure, hopeful = None, hopeful and softmax(evidences[:, 0]).max() > 1 - tuning.SLIGHT
    leverages = np.array([_leverage(part, parts[evidences[:, 0].argmax()]) for part in parts])
    for i, is_own in enumerate(np.eye(len(parts))):
        values, margins = evidences[:, 0], 3 * evidences[:, 1]
        # A light part that lies far off counts by its share of a variance.
        share, rest = (
            np.maximum(x, np.minimum(x * leverages, 1) / 4)
            for x in (softmax(values + margins * y) for y in (is_own, 1 - 2 * is_own))
        )
        needed, mass = 0.7 * tolerance / max(share[i], 1e-12) ** 0.5, softmax(values)[i]
        needed *= 1.4 if hopeful and mass > 0.5 else 1
        # Where a part can hardly move a mean, its failure only leaves its weight in doubt.
        most = softmax(values + margins * is_own)[i]
        is_harmless = most * min(most * leverages[i], 1) < tolerance**2 / 2
        is_stuck = parts[i].weighted.failure and parts[i].chains.target.is_walled
        if (is_stuck and not is_harmless) or (not is_stuck and needed < rough):
            parts[i] = _refined(parts[i], min(needed, rough))
            # The weight of a part that has nearly all the mass is known, whatever its evidence.
            aim = needed / (2 * len(parts) * np.clip(2 * rest @ (1 - is_own), 1e-12, 1)) ** 0.5
            is_slight = min(mass, 1 - mass) < tuning.SLIGHT
            is_decisive = aim < needed and mass > tuning.LIGHT and not is_slight
            aim = max(min(aim, needed), 1.5 * tolerance * is_slight)
            if is_stuck or not is_slight or evidences[i, 1] > aim:
                effort = tuning.MODE_EFFORT if is_decisive else tuning.EFFORT
                evidences[i] = log_evidence(parts[i], aim, rng, effort)
        if parts[i].weighted.failure and is_harmless:
            evidences[i, 1] += 1
        else:
            failure = failure or parts[i].weighted.failure
    found = _joined(parts, evidences, leverages, failure, tolerance)
    is_near_miss = hopeful and found.weighted.failure and not failure
    return _weighed(parts, tolerance, False) if is_near_miss else found


def _parts(whole: Sample, tolerance: float) -> list[Sample]:
    """A sample of each mode and of each ridge that leaves one. Empty if modes are too many."""
    parts: list[Sample] = []
    waiting, modes, room = [(whole, True)], 1, tuning.MAX_RIDGES
    while waiting:
        own, is_mode = waiting.pop()
        if own.valley and is_mode and parts and _is_negligible(own, parts):
            parts.append(replace(own, valley=None))
            continue
        if own.valley and (is_mode or room > 0):
            modes, room = modes + is_mode, room - (not is_mode)
            if modes > tuning.MAX_MODES:
                return []
            budget = None if is_mode else max(own.chains.work, tuning.RIDGE_WORK)
            halves = own.chains.split(own.valley)
            waiting += [(sample(half, tolerance, budget=budget), is_mode) for half in halves]
            waiting.sort(key=lambda pair: _level(pair[0]))
            continue
        own, ridges = find_ridges(own, room) if is_mode else (own, [])
        if ridges:
            waiting += [(part, False) for part in cut_off(own, ridges, tolerance)]
            room -= len(ridges)
        else:
            parts.append(own)
    return parts


def _level(part: Sample) -> float:
    """The mean log density of its highest chain."""
    return float(part.draws.values.mean(0).max())


def _is_negligible(part: Sample, others: list[Sample]) -> bool:
    """Whether its chains all lie lower than those of another part, and it has far less evidence.

    Cutting it further may never end, as chains that press against a valley disagree too.
    """
    if _level(part) > (best := max(others, key=_level)).draws.values.mean():
        return False
    (own, error), (found, other_error) = (log_evidence(x, 1, x.chains.rng) for x in (part, best))
    return own + 3 * (error + other_error) < found - tuning.NEGLIGIBLE_MODE


def _leverage(part: Sample, main: Sample) -> float:
    """Its largest mean square distance from the `main` part in any latent, in the sds of that."""
    pairs = [[x, main.weighted.estimates[site]] for site, x in part.weighted.estimates.items()]
    return max([1, *(largest_share(np.hypot(a.mean - b.mean, a.sd), b) for a, b in pairs)]) ** 2


def _joined(
    parts: list[Sample],
    evidences: np.ndarray,
    leverages: np.ndarray,
    failure: str | None,
    tolerance: float,
) -> Sample:
    """One sample whose every replicate has rows of each part, weighted by its log evidence."""
    values, errors = evidences.T
    rows, chains, shares = [part.weighted for part in parts], parts[0].chains, softmax(values)
    replicates = math.gcd(*(len(own.particles.seeds) for own in rows))
    size, levels = sum(len(x.log_weights) for x in rows), np.arange(0.5, replicates) / replicates

    def interleaved(arrays: list[np.ndarray]) -> np.ndarray:
        pieces = [x.reshape(replicates, -1, *x.shape[1:]) for x in arrays]
        return np.concatenate(pieces, 1).reshape(-1, *arrays[0].shape[1:])

    offsets = []
    for own, value, error, share in zip(rows, values, errors, shares):
        # The weight of a light part varies between replicates, so every lookup has its error.
        variance = (share < tuning.LIGHT) * (error**2 + errors[shares.argmax()] ** 2) * replicates
        noise = np.sqrt(np.log1p(variance)) * ndtri(chains.rng.permutation(levels))
        noise = noise.repeat(len(own.log_weights) // replicates)
        offsets.append(noise + value + np.log(size) - logsumexp(own.log_weights + noise))
    log_weights = interleaved([own.log_weights + x for own, x in zip(rows, offsets)])
    points = interleaved([own.particles.points for own in rows])
    log_proposal = interleaved([own.particles.log_proposal - x for own, x in zip(rows, offsets)])
    particles = JointParticles.of(points, log_proposal, replicates, chains.rng)
    weighted = weigh(chains.target.density, particles, log_weights=log_weights)
    # However far apart the modes lie, the errors of their weights move no mean by more sds.
    reach = np.where(shares < tuning.SLIGHT, np.minimum(shares * leverages, 1), 1 - shares)
    of_weights = np.sqrt((shares * reach) @ errors**2)
    within = shares**2 @ [1 / own.effective_size for own in rows]
    bias = np.hypot(of_weights, np.sqrt(shares @ [own.bias[1] ** 2 for own in rows]))
    efficiency = min(1 / within / weighted.effective_size, 0.99)
    weighted = replace(weighted, bias=(math.hypot(*shares * errors), bias), efficiency=efficiency)
    if not failure and (error := np.hypot(bias, np.sqrt(within))) > tolerance:
        failure = f"the chains are in {len(parts)} modes, whose weights leave {error:.3g} sds open"
    unweighed = frozenset().union(*(own.unweighed for own in rows))
    diagnostics = {
        "effective_draws": float(1 / within),
        "r_hat": max(part.diagnostics["r_hat"] for part in parts),
        "divergences": sum(part.diagnostics["divergences"] for part in parts),
        "modes": len(parts),
    }
    return replace(
        parts[0],
        weighted=judged(replace(weighted, failure=failure, unweighed=unweighed), tolerance),
        diagnostics=diagnostics,
        parts=tuple(parts),
    )
