"""What `infer` returns."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.marginal import Marginal, ReadOnlyArrays
from aeppl_sigma.inference.methods import Method
from aeppl_sigma.inference.plan import Plan, format_bytes

import numpy as np

if TYPE_CHECKING:
    from aeppl_sigma.views.summary import Summary


def require_room_for_draws(count: int, entries: int) -> None:
    """Raise `TooLarge` unless `count` draws of so many numbers each can be made."""
    # Drawing holds noise and a working copy beside the result, and a few indices for each draw.
    size = 8 * count * (3 * entries + 4)
    if size > 1 << 24 and size > (limit := Method().memory_limit):
        raise TooLarge(
            f"{count} draws need about {format_bytes(min(size, 1e300))}, and the limit is "
            f"{format_bytes(limit)}. Ask for fewer at a time."
        )


def arviz_name(name: str) -> str:
    """ArviZ keeps two names for its own dimensions, and takes a slash for a path."""
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", "_over_")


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


class Posterior(ReadOnlyArrays, ABC):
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

    def summary(self, variables: Any = None, prob: float = 0.95) -> "Summary":
        """A table with each entry's mean, sd, central interval and mcse.

        Parameters
        ----------
        variables : variable, name or list of them, optional
            By default, all of `names`.
        prob : float
            The probability of the interval.
        """
        from aeppl_sigma.views.summary import Summary

        keys = self.names if variables is None else _as_keys(variables)
        return Summary([self[key] for key in keys], prob, self)

    def plot(self, variables: Any = None) -> Any:
        """A matplotlib Figure with `Marginal.plot` of each of `variables`.

        By default these are the first twelve, and a loopy run also shows its residual by sweep.
        """
        from aeppl_sigma.views.plots import plot_posterior

        return plot_posterior(self, None if variables is None else _as_keys(variables))

    def to_arviz(
        self, draws: int = 500, chains: int = 4, seed: Any = None, predictive: bool = True
    ) -> Any:
        """ArviZ's data, with `chains` sets of `draws` independent draws.

        With `predictive`, that of an Aesara model also has the observed data, posterior predictive
        draws and the pointwise log-likelihood. The last two are conditional on a draw of every
        latent, those that were summed out included, so ``az.loo`` leaves out one observation and
        not its group. Only the noise of an observed sum of discrete variables is summed out.
        Missing observations are left out, and a partly missing vector scores its observed entries.
        """
        from aeppl_sigma.views.inference_data import to_arviz

        return to_arviz(self, draws, chains, seed, predictive)

    def _predictive(
        self, draws: Values, rng: np.random.Generator
    ) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each observed variable: its data, predictive draws and pointwise log-likelihood.

        The data has NaN in its gaps. The other two have a leading axis over `draws`, and the
        log-likelihood lacks the event axes.
        """
        return {}

    @property
    def _observed_names(self) -> set[str]:
        """Those of the variables that have data, and of their parts."""
        return set()

    def _repr_html_(self) -> str:
        from aeppl_sigma.views.notebook import posterior_html

        return posterior_html(self)

    def __repr__(self) -> str:
        with np.printoptions(precision=6, threshold=6):
            evidence = np.asarray(self.log_evidence)
            error = "exact" if self.exact else f"se {self.log_evidence_se:.2g}"
            return f"Posterior({len(self)} variables, log_evidence={evidence}, {error})"


def _as_keys(variables: Any) -> list[Any]:
    return list(variables) if isinstance(variables, list | tuple | set) else [variables]
