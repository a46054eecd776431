"""What the views show of a posterior by default, and what they must say about reading it."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

from aeppl_sigma.errors import SigmaError
from aeppl_sigma.inference.density.automorphisms import find_symmetry, is_symmetric
from aeppl_sigma.inference.estimates.model_result import ModelResult
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weights import normalised, resample
from aeppl_sigma.inference.posterior import Posterior

import numpy as np

_MOST_ENTRIES = 10_000
"""A named result with more entries is shown only on request."""


def shown_names(posterior: Posterior) -> list[str]:
    """`names`, and then the deterministic results that the user named and the method can give."""
    result, names = posterior._result, list(posterior.names)
    if isinstance(result, ModelResult):
        source = result.problem.source
        others = {*source.random, *source.hidden}
        for name in [name for name in source.variables if name not in others]:
            with suppress(SigmaError):
                value, core = result.translate(name), result.design.core
                size = math.prod(core.model.examples.shape(value))
                if core.reads(value) and size <= _MOST_ENTRIES:
                    names.append(posterior[name].name)
    return names


def named_first(posterior: Posterior) -> list[str]:
    """`shown_names`, with those last that the user gave no name."""
    source: Any = getattr(getattr(posterior._result, "problem", None), "source", None)
    unnamed = {source.names[variable] for variable in source.unnamed} if source else ()
    return sorted(shown_names(posterior), key=lambda name: name in unnamed)


def switching(posterior: Posterior | None) -> dict[str, str]:
    """For each latent that a symmetry of the posterior moves: its ``"labels"`` or ``"signs"``."""
    result = None if posterior is None else posterior._result
    if not isinstance(result, WeightedResult):
        return {}
    with result.roughly():
        found = _switching_of_particles(result)
    return found or dict.fromkeys(_switching_of_sums(result), "labels")


def _switching_of_sums(result: WeightedResult) -> list[str]:
    """A summed latent whose states stay equally likely, and the latents that it picks among.

    Those are known by their entries, each of which has the same moments as another.
    """
    probs = result.expectations.weighted.state_probs() if result.problem.source.observed else {}
    pickers = [site.name for site, own in probs.items() if _is_uniform(own, 1e-9)]
    moments = {}
    for name in result.names if pickers else ():
        if not hasattr(marginal := result.marginal(name), "states"):
            mean, sd = (np.ravel(x).astype("float32").tolist() for x in marginal._shown)
            moments[name] = list(zip(mean, sd))
    counts = Counter(entry for own in moments.values() for entry in own)
    alike = [name for name, own in moments.items() if all(counts[entry] > 1 for entry in own)]
    return [*alike, *pickers] if alike else []


def _is_uniform(probs: np.ndarray | None, tolerance: float) -> bool:
    return (
        probs is not None and probs.shape[-1] > 1 and np.ptp(probs, -1).max(initial=0) < tolerance
    )


def _switching_of_particles(result: WeightedResult) -> dict[str, str]:
    if not result.design.global_sites:
        return {}
    own = result.expectations
    own = own._on_merged[1] if own._on_merged else own
    layout, density = own.weighted.layout, own.density(own.weighted.layout)
    rows = resample(normalised(np, own.weighted.log_weights), 256, np.random.default_rng(0))
    points, symmetry = own.weighted.particles.points[rows], find_symmetry(density)
    if symmetry is None or not is_symmetric(density, points, symmetry):
        return {}
    swaps = np.any([(level.sources != level.sources[0]).any(0) for level in symmetry.levels], 0)
    flips = np.any([level.moved for level in symmetry.levels], 0)[symmetry.entries.own]
    # A flip matters only if it leads to another mode.
    flips &= abs(points).mean(0) > 2 * abs(points).std(0)
    found = {
        site.name: kind
        for kind, moved in (("signs", flips), ("labels", swaps[symmetry.entries.own]))
        for site in layout.global_sites
        if moved[layout.columns[layout.core.coordinates(site).free]].any()
    }
    for site, probs in own.weighted.state_probs().items() if "labels" in found.values() else ():
        if _is_uniform(probs, 0.2):  # it picks a component
            found[site.name] = "labels"
    return found


def switching_note(switched: dict[str, str]) -> str:
    """How to read the variables whose labels or signs switch."""
    advice = {
        "labels": "so each entry is a blend of all components. Sort them by one variable x, as in "
        "`post[at.sort(x)]`, and read any other w in that order: `post[w[at.argsort(x)]]`",
        "signs": "so their means are 0. Read what the sign does not change, such as `post[abs(x)]`",
    }
    return " ".join(
        f"The {kind} of {', '.join(map(repr, names))} switch, {text}."
        for kind, text in advice.items()
        if (names := [name for name in switched if switched[name] == kind])
    )


def known_evidence(posterior: Posterior) -> Any:
    """The log evidence; or None if there is none, or if reading it would start a long run."""
    result = posterior._result
    is_known = not (result.is_evidence_pending or result.improper)
    return np.asarray(result.log_evidence) if is_known else None
