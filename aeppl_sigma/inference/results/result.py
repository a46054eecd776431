"""What `Method.solve` returns, and a `Posterior` asks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import Factor
from aeppl_sigma.inference.problem import TableProblem
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.messages import Message

import numpy as np


def _takes(lookup: Callable[[Any], Any], key: Any) -> bool:
    try:
        lookup(key)
    except ModelError:
        return False
    return True


class Values(Mapping[str, np.ndarray]):
    """Joint values of a model's variables, indexed like the posterior: by variable or by name."""

    _progress = True
    _admitted: Callable[[Any], Any] | None = None
    _seed: int | None = None
    """Of the random variables that are drawn only when they are asked for."""

    def __init__(self, names: Sequence[str], lookup: Callable[[Any], np.ndarray]) -> None:
        self._names, self._lookup = names, lookup

    def __getitem__(self, key: Any) -> np.ndarray:
        with Progress("lookup", enabled=self._progress):
            return self._lookup(self._admitted(key) if self._admitted else key)

    def __contains__(self, key: object) -> bool:
        return _takes(self.__getitem__, key)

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


class Deferred(NamedTuple):
    """Draws that `compute` gives on request. The `example` has the shape and dtype of one."""

    example: np.ndarray
    compute: Callable[[], np.ndarray]

    def then(self, function: Callable[[np.ndarray], np.ndarray]) -> "Deferred":
        """The same after a `function` that treats all draws alike."""
        return Deferred(function(self.example), lambda: function(self.compute()))


class Pointwise(NamedTuple):
    """An observed variable at some joint draws.

    Attributes
    ----------
    data
        With NaN in its gaps.
    predicted, log_likelihood
        With a leading axis over the draws. The log-likelihood lacks the event axes.
    """

    data: np.ndarray
    predicted: Deferred
    log_likelihood: Deferred


class Result(ABC):
    """An engine's answer. A key is a variable, a name, or an expression of variables.

    `Posterior` documents the attributes and the lookups that it hands on.

    Attributes
    ----------
    failure : str or None
        Why it is no answer, if it is none. `infer` then raises `NotConverged`.
    improper : str or None
        The name of a variable with a flat prior. With one, `log_evidence` means nothing.
    has_all_marginals : bool
        Whether every lookup is at hand, and so too quick to be worth a progress bar.
    """

    log_evidence: Any
    log_evidence_se: float = 0.0
    exact: bool = True
    converged: bool = True
    has_all_marginals = False
    failure: str | None = None
    improper: str | None = None
    diagnostics: Mapping[str, float] = {}
    residuals: np.ndarray | None = None
    epsilon: float | None = None

    @property
    @abstractmethod
    def names(self) -> Sequence[str]: ...

    @property
    def plan(self) -> Plan:
        step = Step(tuple(self.names), f"by {type(self).__name__}", self.exact)
        return Plan((step,), 0, 0)

    @abstractmethod
    def marginal(self, key: Any) -> Marginal: ...

    @abstractmethod
    def sample(self, n: int, rng: np.random.Generator) -> Values: ...

    @abstractmethod
    def mode(self) -> Values: ...

    @abstractmethod
    def joint(self, keys: Sequence[Any]) -> np.ndarray: ...

    def marginal_mode(self, keys: Sequence[Any]) -> Values:
        """The most probable joint state of these variables, with all others summed out."""
        raise ModelError("This method gives no mode of some of the variables. Use Auto().")

    def require_possible(self) -> None:  # noqa: B027
        """Raise a named error unless the evidence of a `TableProblem` is finite in each row."""

    def filtered(self, key: Any) -> Marginal:
        raise ModelError(f"{key} has no filtered marginal: that takes a model's chain, and Auto().")

    def predict(self, key: Any, inputs: Any, draws: int | None, rng: np.random.Generator) -> Any:
        raise ModelError("`predict` takes the posterior of an Aesara model, not of a FactorGraph.")

    def message(self, name: str) -> Message:
        """The belief about one of the variables that `plan` names."""
        return self.marginal(name).message

    def has(self, key: Any) -> bool:
        """Whether `marginal` takes this key."""
        return _takes(self.marginal, key)

    def pointwise(self, draws: Values, rng: np.random.Generator) -> dict[str, Pointwise]:
        """Each observed variable at `draws`, which came from `sample`."""
        return {}

    def by_group(self, draws: Values, by: Any) -> tuple[str, list[Any], np.ndarray]:
        """A name, the labels of the groups in `by`, and their log-likelihood at `draws`."""
        raise ModelError("A log-likelihood by group takes an Aesara model, not a FactorGraph.")

    @property
    def prior_predictions(self) -> Collection[str] | None:
        """If this is a model's prior: the names of the variables that would have the data."""
        return None

    @property
    def is_evidence_pending(self) -> bool:
        """Whether reading `log_evidence` would start a long estimate."""
        return False

    @property
    def observed_names(self) -> Collection[str]:
        """The names of the variables that have data, and of their parts."""
        return ()

    def tables(self) -> TableProblem | None:
        """The part of the problem that was solved as one set of tables, if there is one."""
        return None

    def table_messages(self) -> Mapping[Factor, Sequence[np.ndarray]] | None:
        """If the engine passed messages on `tables`: what each factor sent to its slots."""
        return None

    def proposals(self) -> Mapping[str, Message]:
        """For each global latent, the particles at which the rest was summed out."""
        return {}
