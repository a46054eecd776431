"""The posterior of one variable."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import ModelError, NotConverged
from aeppl_sigma.inference.problem.observed import state_values
from aeppl_sigma.messages import Message, MessageType
from aeppl_sigma.model.reader.labels import Axis

import numpy as np

if TYPE_CHECKING:
    from aeppl_sigma.views.summary import Summary


def read_only(value: Any) -> Any:
    """`value`, which can no longer be written to if it is an array."""
    if isinstance(value, np.ndarray):
        value.setflags(False)  # type: ignore[call-arg]  # a keyword takes twice as long
    return value


class ReadOnlyArrays:
    """A result whose public arrays are read-only, also in a copy or after a pickle."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for value in state.values():
            read_only(value)


class Marginal(ReadOnlyArrays, ABC):
    """The posterior of one variable, entry by entry. Its arrays are read-only.

    Attributes
    ----------
    name : str
    mean, sd : ndarray
        In the variable's shape. Where states are labels, these are of the state's index. Reading
        one raises `NotConverged` if it does not exist, or if a far tail dominates it.
    mcse : ndarray
        The standard error of `mean`, bias included; 0 when exact.
    states : sequence
        For a finite variable, its states.
    probs : ndarray
        For a finite variable, its shape plus a last axis over `states`.
    time_axis : int or None
        For a chain, the axis of the variable that is time.
    coords : tuple
        For each axis, the labels of its entries, or None.
    categories : sequence or None
        If its states number text or a Categorical, the label of each.
    """

    name: str
    mean: Any
    sd: Any
    mcse: Any
    time_axis: int | None = None
    _orders: Any = 2
    _sd_doubt: float = np.inf
    """The largest relative error of an sd that a longer run might mend."""
    _from_longer_run: Callable[[], "Marginal"] | None = None
    _progress = True
    _axes: Sequence[Axis | None] = ()
    categories: Sequence[Any] | None = None

    @property
    def coords(self) -> tuple[Sequence[Any] | None, ...]:
        own = tuple(axis and copy.copy(axis.labels) for axis in self._axes)
        return own or (None,) * len(self._shape)

    @property
    def _shown(self) -> tuple[Any, Any]:
        """The mean and the sd, with NaN for the entries that make reading them raise."""
        return self.mean, self.sd

    @property
    def _shape(self) -> tuple[int, ...]:
        return np.shape(self.mcse)

    @abstractmethod
    def particles(self) -> tuple[np.ndarray, np.ndarray]:
        """Values and their probabilities: the variable's shape plus a last axis, or less."""

    def quantile(self, q: Any) -> Any:
        """The quantiles `q`, with the shape of `q` in front of the variable's."""
        levels = np.asarray(q, float)
        if not np.all((levels >= 0) & (levels <= 1)):
            raise ModelError(f"Quantiles of {self.name!r} must lie in [0, 1], not {q!r}.")
        with Progress("quantile", enabled=self._progress):
            results = self._quantiles(levels.ravel())
        return results.reshape(levels.shape + self._shape)[()]

    @abstractmethod
    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Shape ``(len(levels), *shape)``."""

    @property
    def message(self) -> Message:
        """The marginal as a `Message`, with a batch entry for each entry of the variable."""
        values, weights = self.particles()
        batch, count = weights.shape[:-1] or (1,), weights.shape[-1]
        if values.ndim > 1:
            values = np.broadcast_to(values, (*batch, count))
        return Message(
            MessageType.Particles,
            batch_shape=batch,
            sample_shape=(count,),
            event_shape=(1,),
            particles=[values[..., None].astype(float)],
            weight=weights.reshape(*batch, count),
            log_densities=[np.full(values.shape, -np.log(count))],
        )

    def summary(self, prob: float = 0.95) -> "Summary":
        """A table with each entry's mean, sd, central interval of probability `prob`, and mcse."""
        from aeppl_sigma.views.summary import Summary

        return Summary([self], prob)

    def to_pandas(self) -> Any:
        """A DataFrame of `mean`, `sd` and `mcse`, with a row for each entry, by its labels.

        Several axes give a MultiIndex. A moment that cannot be read is NaN.

        Examples
        --------
        >>> import aeppl_sigma as sg, aesara.tensor as at
        >>> x = at.random.normal([0, 3], 1, name="x")
        >>> sg.infer(x, coords={x: ["left", "right"]})[x].to_pandas()
               mean   sd  mcse
        left    0.0  1.0   0.0
        right   3.0  1.0   0.0
        """
        from aeppl_sigma.views.summary import marginal_frame

        return marginal_frame(self)

    def plot(self, ax: Any = None) -> Any:
        """Draw the fitting picture on matplotlib Axes, and return them.

        That is bars for states, a density for a scalar, intervals for a plate, and a band or a heat
        map along time. The columns of a matrix each get a part of `ax`, which becomes the first.
        """
        from aeppl_sigma.views.plots import plot_marginal

        with Progress("plot", enabled=self._progress):
            return plot_marginal(self, ax)

    def _repr_html_(self) -> str:
        from aeppl_sigma.views.notebook import marginal_html

        return marginal_html(self)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=12):
            mean, sd = map(np.asarray, self._shown)
            return f"Marginal({self.name!r}, mean={mean}, sd={sd})"


class GuardedMarginal(Marginal):
    """A marginal whose `_orders` say, for each entry, how many of its moments can be read."""

    _mean: Any
    _sd: Any
    _mcse: Any

    def _guarded(self, order: int, moment: str) -> None:
        if (lacking := self._orders < order) is not False and np.any(lacking):
            entry = np.argwhere(lacking)[0].tolist() if np.ndim(lacking) else ""
            raise NotConverged(
                f"The {moment} of {self.name!r}{entry} does not exist, or rests on a long tail "
                "that the draws do not reach. Read quantiles instead: `.quantile([0.1, 0.5, 0.9])`."
            )

    def _masked(self, order: int, value: Any) -> Any:
        lacking = self._orders < order
        return read_only(np.where(lacking, np.nan, value)[()]) if np.any(lacking) else value

    @cached_property
    def mean(self) -> Any:  # type: ignore[override]
        self._guarded(1, "mean")
        return self._mean

    @cached_property
    def sd(self) -> Any:  # type: ignore[override]
        if self._from_longer_run:
            with Progress("sd", enabled=self._progress):
                return self._from_longer_run().sd
        self._guarded(2, "sd")
        return self._sd

    @cached_property
    def mcse(self) -> Any:  # type: ignore[override]
        error = np.zeros(self._shape)[()] if self._mcse is None else self._mcse
        return self._masked(1, read_only(error))

    @property
    def _shown(self) -> tuple[Any, Any]:
        return self._masked(1, self._mean), self._masked(2, self._sd)

    @property
    def _shape(self) -> tuple[int, ...]:
        return np.shape(self._mean)


class FiniteMarginal(GuardedMarginal):
    """A marginal given by the probability of each state. Pass it read-only arrays."""

    def __init__(
        self, name: str, states: Sequence[Any] | np.ndarray, probs: np.ndarray, mcse: Any = None
    ) -> None:
        self.name, self.states, self.probs, self._mcse = name, states, probs, mcse

    @cached_property
    def _values(self) -> np.ndarray:
        return read_only(state_values(self.states))

    @cached_property
    def _mean(self) -> Any:  # type: ignore[override]
        # Far from zero, the rounding of the probabilities' total would count for more than the sd.
        values = self._values.astype(self.probs.dtype)
        origin = min(max(values.min(), 0), values.max()) if len(values) else 0
        mean = self.probs @ (values - origin)
        return read_only(mean + origin if origin else mean)

    @cached_property
    def _sd(self) -> Any:  # type: ignore[override]
        deviations = self._values - np.asarray(self._mean)[..., None]
        deviations -= np.einsum("...k,...k->...", self.probs, deviations)[..., None]  # its rounding
        return read_only(np.sqrt((self.probs * deviations**2).sum(-1)))

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.probs.shape[:-1]

    def particles(self) -> tuple[np.ndarray, np.ndarray]:
        return self._values, self.probs

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        order = np.argsort(self._values)
        below = np.cumsum(self.probs[..., order], -1)
        below /= below[..., -1:]
        ranks = [((below < level - 1e-12) | (below == 0)).sum(-1) for level in levels]
        return self._values[order][np.array(ranks, int)]
