"""Exponential families in natural parameters.

Every base measure is 1, so adding natural parameters multiplies densities.
"""

from collections.abc import Mapping
from typing import Any

from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.families.base import Family
from aeppl_sigma.messages.families.finite import Bernoulli, Categorical
from aeppl_sigma.messages.families.normal import MvNormal, Normal
from aeppl_sigma.messages.families.positive import Beta, Dirichlet, Gamma

__all__ = ["FAMILIES", "Family", "family_name", "get_family"]

FAMILIES: dict[str, Family] = {
    family.name: family()
    for family in (Normal, MvNormal, Categorical, Bernoulli, Gamma, Beta, Dirichlet)
}


def get_family(name: Any) -> Family:
    """The family of this name."""
    if not isinstance(name, str) or name.lower() not in FAMILIES:
        raise MessageError(
            f'Expected dist_info={{"family": name}} with a name in {list(FAMILIES)}, got {name!r}.'
        )
    return FAMILIES[name.lower()]


def family_name(attr: Mapping[str, Any]) -> str | None:
    """The family that a message's attributes name, if any."""
    info = attr.get("dist_info")
    name = info.get("family") if isinstance(info, Mapping) else None
    return name.lower() if isinstance(name, str) else None
