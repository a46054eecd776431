"""Explains data of probability zero."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.errors import ImpossibleEvidence
from aeppl_sigma.inference.lattice.core import Core
from aeppl_sigma.model.ir import Site

import numpy as np


def impossible(core: Core, values: Sequence[Any], where: str = "") -> ImpossibleEvidence:
    """The error that names a datum outside its support if there is one, and else all the data."""
    observed = [site for site in core.model.sites if site.observed]
    for site in observed:
        if fault := _outside_support(core, site, values):
            return ImpossibleEvidence(f"{site.name!r} has probability zero{where}: {fault}.")
    tried = " at every particle that was tried" if core.continuous else ""
    names = ", ".join(repr(site.name) for site in observed[:8]) or "the potentials"
    return ImpossibleEvidence(
        f"The values of {names} have probability zero{where}{tried}. Check that they lie in their "
        "variables' supports, and agree with each other."
    )


def _outside_support(core: Core, site: Site, values: Sequence[Any]) -> str | None:
    support, inputs = site.law.support(), dict(zip(core.model.inputs, values))
    for bound, sign, word in [(support.lower, -1, "below"), (support.upper, 1, "above")]:
        if bound is None or core.reads(bound, site.value):
            continue
        data, limit = np.broadcast_arrays(value_of(site.value, inputs), value_of(bound, inputs))
        faults = (sign * data > sign * limit) & (True if site.mask is None else site.mask)
        if faults.any():
            index = tuple(np.argwhere(faults)[0].tolist())
            place = f" at {list(index)}" if index else ""
            return f"the value {data[index]:g}{place} is {word} its bound of {limit[index]:g}"
    return None
