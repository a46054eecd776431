"""Aesara's JAX forms, imported without their effect on the precision of everybody's JAX code."""

from functools import cache

from aeppl_sigma.backend.patching import lending

import aesara
import jax

with lending(vars(jax.config), {"update": lambda name, value: None}):
    from aesara.link.jax.dispatch import jax_funcify

__all__ = ["jax_funcify", "match_precision"]


@cache
def match_precision() -> None:
    """Set JAX to Aesara's ``floatX``, once, for those who will call JAX on our graphs."""
    jax.config.update("jax_enable_x64", aesara.config.floatX == "float64")
