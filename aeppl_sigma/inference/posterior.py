"""What `infer` returns."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.marginal import Marginal
from aeppl_sigma.inference.plan import Plan

import numpy as np


class Values(Mapping[str, np.ndarray]):
    """Joint values of a model's variables, indexed like the posterior: by variable or by name."""

    def __init__(self, names: Sequence[str], lookup: Callable[[Any], np.ndarray]) -> None:
        self._names, self._lookup = names, lookup

    def __getitem__(self, key: Any) -> np.ndarray:
        return self._lookup(key)

    def __contains__(self, key: object) -> bool:
        try:
            self._lookup(key)
        except ModelError:
            return False
        return True

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=12):
            return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Posterior(ABC):
    """The answer to a query. ``post[variable]`` or ``post["name"]`` is a `Marginal`.

    Attributes
    ----------
    log_evidence : float or ndarray
        The log probability of the data; one for each row where the evidence has rows.
    log_evidence_se : float
        Its standard error, bias included; 0 when exact.
    exact : bool
        Whether every latent was summed out exactly.
    converged : bool
        Whether the method's tolerance was met.
    plan : Plan
        What was exact, what was on a lattice, and the cost.
    names : sequence of str
        The variables that `summary` and `sample` report, and that iteration yields.
    """

    log_evidence: Any
    log_evidence_se: float = 0.0
    exact: bool = True
    converged: bool = True
    plan: Plan
    names: Sequence[str]

    @abstractmethod
    def __getitem__(self, key: Any) -> Marginal:
        """The marginal of a variable, of a name, or of a deterministic function of latents."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, key: object) -> bool:
        try:
            self[key]
        except ModelError:
            return False
        return True

    def sample(self, n: int, seed: Any = None) -> Values:
        """`n` equally weighted joint draws, with the draws along the first axis."""
        if not isinstance(n, numbers.Integral) or n < 0:
            raise ModelError(f"The number of draws must be a whole number, not {n!r}.")
        return self._sample(int(n), np.random.default_rng(seed))

    @abstractmethod
    def _sample(self, n: int, rng: np.random.Generator) -> Values: ...

    @abstractmethod
    def mode(self) -> Values:
        """The most probable joint state of an all-discrete posterior."""

    @abstractmethod
    def joint(self, *variables: Any) -> np.ndarray:
        """The joint probabilities of a few finite variables, with an axis for each."""

    def filtered(self, variable: Any) -> Marginal:
        """A chain's marginal at each step, given the data up to that step."""
        raise ModelError(f"{variable} is not a chain, so it has no filtered marginal.")

    def __repr__(self) -> str:
        with np.printoptions(precision=6, threshold=6):
            evidence = np.asarray(self.log_evidence)
            error = "exact" if self.exact else f"se {self.log_evidence_se:.2g}"
            return f"Posterior({len(self)} variables, log_evidence={evidence}, {error})"
