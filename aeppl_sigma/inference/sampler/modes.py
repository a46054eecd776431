"""Chains in separate modes: each mode is sampled alone, and weighed by its evidence."""

import math
import sys
from copy import copy, deepcopy
from dataclasses import replace

from aeppl_sigma.inference import watch
from aeppl_sigma.inference.estimates.averages import Estimate, JointParticles
from aeppl_sigma.inference.estimates.weighted import judged, largest_share, weigh
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.evidence import log_evidence
from aeppl_sigma.inference.sampler.finite import FiniteScores
from aeppl_sigma.inference.sampler.probes import with_tails
from aeppl_sigma.inference.sampler.ridges import Ridge, cut_off, find_ridges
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
    failure = whole.weighted.failure or "the density has more far ridges than chains can weigh"
    return replace(whole, weighted=replace(whole.weighted, failure=failure))


def run_on(found: Sample, tolerance: float) -> Sample | None:
    """A sample to a smaller `tolerance`, by copies of the chains that `weigh_modes` ended with."""
    parts = [replace(x, chains=copy(x.chains)) for x in found.parts or [found]]
    rng = deepcopy(found.chains.rng)
    for part in parts:
        part.chains.target, part.chains.rng = part.chains.target.within(), rng
    return _weighed(parts, tolerance) if found.parts else _refined(parts[0], tolerance)


def _refined(part: Sample, tolerance: float) -> Sample:
    return _completed(replace(sample(part.chains, tolerance, part.draws), ridged=part.ridged))


def _completed(part: Sample) -> Sample:
    """With rows for what the chains visit too seldom."""
    if isinstance(target := part.chains.target, FiniteScores) and not part.weighted.failure:
        return replace(part, weighted=target.with_rare_states(part))
    return replace(part, weighted=with_tails(part))


def _weighed(parts: list[Sample], tolerance: float) -> Sample | None:
    """The `parts` as one sample. A part gets the more work, the more it weighs."""
    rough, rng = max(tuning.ROUGH_TOLERANCE, tolerance), parts[0].chains.rng
    evidences = np.array([log_evidence(part, 3 * rough, rng) for part in parts])
    if not np.isfinite(evidences).all():
        return None
    failure = None
    leverages = np.array([_leverage(part, parts[evidences[:, 0].argmax()]) for part in parts])
    for i, is_own in enumerate(np.eye(len(parts))):
        values, margins = evidences[:, 0], 3 * evidences[:, 1]
        # A light part that lies far off counts by its share of a variance.
        share, rest = (
            np.maximum(x, np.minimum(x * leverages, 1) / 4)
            for x in (softmax(values + margins * y) for y in (is_own, 1 - 2 * is_own))
        )
        needed = 0.7 * tolerance / max(share[i], 1e-12) ** 0.5
        if needed < rough and not (parts[i].weighted.failure and parts[i].chains.target.is_walled):
            parts[i] = _refined(parts[i], needed)
            # The weight of a part that has nearly all the mass is known, whatever its evidence.
            aim = needed / (2 * len(parts) * np.clip(2 * rest @ (1 - is_own), 1e-12, 1)) ** 0.5
            is_heavy = softmax(values)[i] > tuning.LIGHT
            effort = tuning.MODE_EFFORT if aim < needed and is_heavy else tuning.EFFORT
            evidences[i] = log_evidence(parts[i], min(aim, needed), rng, effort)
        # Where a part can hardly move a mean, its failure only leaves its weight in doubt.
        mass = softmax(values + margins * is_own)[i]
        if parts[i].weighted.failure and mass * min(mass * leverages[i], 1) < tolerance**2:
            evidences[i, 1] += 1
        else:
            failure = failure or parts[i].weighted.failure
    return _joined(parts, evidences, failure, tolerance)


def _parts(whole: Sample, tolerance: float) -> list[Sample]:
    """A sample of each mode and of each ridge that leaves one. There are none if too many."""
    parts: list[Sample] = []
    waiting = [(whole, True)]
    while waiting:
        own, is_mode = waiting.pop()
        ridges: list[Ridge] = []
        if is_mode and not own.valley:
            ridges, ridged = find_ridges(own)
            own = replace(own, ridged=ridged)
        room = tuning.MAX_MODES - len(parts) - len(waiting) - 1
        if is_mode and len(ridges) + bool(own.valley) > room:
            return []
        if own.valley and (is_mode or 2 * room > tuning.MAX_MODES):
            waiting += [(sample(half, tolerance), is_mode) for half in own.chains.split(own.valley)]
        elif ridges:
            waiting += [(part, False) for part in cut_off(own, ridges, tolerance)]
        else:
            parts.append(own)
    return parts


def _leverage(part: Sample, main: Sample) -> float:
    """Its largest mean square distance from the `main` part, in the sds of that."""
    target, points = main.chains.target, [x.weighted.particles.points for x in (part, main)]
    if target.symmetry:
        points = [target.symmetry.aligned(x, *target.frame) for x in points]
    pairs = [[Estimate(x.mean(0), x.std(0), x[0]) for x in points]]
    pairs += [[x, main.weighted.estimates[site]] for site, x in part.weighted.estimates.items()]
    return max(largest_share(np.hypot(a.mean - b.mean, a.sd), b) for a, b in pairs) ** 2


def _joined(
    parts: list[Sample], evidences: np.ndarray, failure: str | None, tolerance: float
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
    of_weights = np.sqrt((shares * (1 - shares)) @ errors**2)
    within = shares**2 @ [1 / own.effective_size for own in rows]
    bias = np.hypot(of_weights, np.sqrt(shares @ [own.bias[1] ** 2 for own in rows]))
    efficiency = min(1 / within / weighted.effective_size, 0.99)
    weighted = replace(weighted, bias=(math.hypot(*shares * errors), bias), efficiency=efficiency)
    if not failure and (error := np.hypot(bias, np.sqrt(within))) > tolerance:
        failure = f"the chains are in {len(parts)} modes, whose weights leave {error:.3g} sds open"
    diagnostics = {
        "effective_draws": float(1 / within),
        "r_hat": max(part.diagnostics["r_hat"] for part in parts),
        "divergences": sum(part.diagnostics["divergences"] for part in parts),
        "modes": len(parts),
    }
    return replace(
        parts[0],
        weighted=judged(replace(weighted, failure=failure), tolerance),
        diagnostics=diagnostics,
        parts=tuple(parts),
    )
