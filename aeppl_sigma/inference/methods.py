"""The choices for ``method=``."""

import numbers
import secrets
from dataclasses import dataclass, field
from typing import Any

from aeppl_sigma.backend.resources import available_memory
from aeppl_sigma.errors import ModelError

import numpy as np


def _require(holds: Any, name: str, expected: str, value: Any) -> None:
    if not holds:
        raise ModelError(f"`{name}` must be {expected}, not {value!r}.")


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


@dataclass(frozen=True)
class Method:
    """What all methods share.

    Parameters
    ----------
    memory : int, optional
        The bytes that a plan may use. The default is half of what the process may.
    """

    memory: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        holds = self.memory is None or _is_positive(self.memory)
        _require(holds, "memory", "a positive number of bytes", self.memory)

    @property
    def memory_limit(self) -> int:
        """`memory`, or its default."""
        return available_memory() // 2 if self.memory is None else int(self.memory)


@dataclass(frozen=True)
class Auto(Method):
    """Exact wherever possible, and a particle lattice for the rest, refined to `tolerance`.

    Parameters
    ----------
    tolerance : float
        The largest `mcse` as a share of each variable's sd, and the largest `log_evidence_se`.
    memory : int, optional
        The bytes that a plan may use.
    """

    tolerance: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(_is_positive(self.tolerance), "tolerance", "positive", self.tolerance)


@dataclass(frozen=True)
class Exact(Method):
    """An exact answer, or a `ModelError` that names the variable which prevents it.

    Parameters
    ----------
    memory : int, optional
        The bytes that a plan may use.
    """


@dataclass(frozen=True)
class Lattice(Method):
    """A fixed number of particles for every continuous latent, with no closed forms.

    Parameters
    ----------
    particles : int
        The number of particles, at least 4.
    memory : int, optional
        The bytes that a plan may use.
    """

    particles: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        holds = isinstance(self.particles, numbers.Integral) and self.particles >= 4
        _require(holds, "particles", "an integer of at least 4", self.particles)


@dataclass(frozen=True)
class Loopy(Method):
    """Loopy belief propagation: exact on trees, and an approximation of unknown error elsewhere.

    Parameters
    ----------
    damping : float
        The share of its old log message that a link keeps in each sweep, in [0, 1).
    epsilon : float
        A link is new while a normalised log weight changes by more than this.
    sweeps : int, optional
        Run exactly this many sweeps, and do not raise `NotConverged`.
    memory : int, optional
        The bytes that a plan may use.
    """

    damping: float = 0.5
    epsilon: float = 1e-6
    sweeps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        holds = isinstance(self.damping, numbers.Real) and 0 <= self.damping < 1
        _require(holds, "damping", "in [0, 1)", self.damping)
        _require(_is_positive(self.epsilon), "epsilon", "positive", self.epsilon)
        count = isinstance(self.sweeps, numbers.Integral) and self.sweeps >= 0
        _require(self.sweeps is None or count, "sweeps", "a whole number", self.sweeps)


_DEFAULT = Auto()


def as_method(method: Method | None) -> Method:
    """`method`, checked, or the default."""
    if method is None:
        return _DEFAULT
    expected = "Auto(), Exact(), Lattice(...) or Loopy(...)"
    _require(isinstance(method, Method), "method", expected, method)
    return method


def fixed_seed(seed: Any) -> int:
    """A `seed` as a number that gives the same result each time it is used."""
    if isinstance(seed, (int, np.integer)) and seed >= 0:
        return int(seed)
    if seed is None:
        return secrets.randbits(62)
    try:
        return int(np.random.default_rng(seed).integers(1 << 62))
    except (TypeError, ValueError) as error:
        raise ModelError(f"`seed` must be a whole number or a Generator, not {seed!r}.") from error
