"""What is read off the lattice in each row: a quantity's moments, or its states' probabilities."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.layout import BeliefGraphs, Layout
from aeppl_sigma.inference.estimates.moments import Moments
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import Lifted, Lifter, moves, tabulate
from aeppl_sigma.ops.arrays import arrays_of

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_MAX_PROBABILITIES = 5e7


class TooManyStates(Exception):
    """A table of each entry's probabilities would be too large."""


@dataclass(frozen=True)
class Reading:
    """A quantity in some rows. The leading axis may have length 1.

    Attributes
    ----------
    mean
        ``(rows, *shape)``; or, with `states`, their probabilities ``(rows, *shape, states)``.
    """

    mean: np.ndarray
    variance: np.ndarray | None = None
    states: Any = None


class Readout(ABC):
    """Tensors to compute in each row, and what to make of their values.

    Attributes
    ----------
    form
        The shape of a row's mean and its states, if those are fixed. A device can then `read`.
    """

    outputs: list[TensorVariable]
    form: tuple[tuple[int, ...], Any] | None = None

    @abstractmethod
    def read(self, results: Sequence[np.ndarray]) -> Reading: ...


class LatentStates(Readout):
    """The probabilities of a discrete latent."""

    def __init__(self, layout: Layout, site: Site, beliefs: BeliefGraphs) -> None:
        if states := site.sampled:
            marks = at.eq(at.shape_padright(site.latent), np.array(states))
            self.outputs = [as_float(layout.lifter(marks).value)]
        else:
            states = layout.states[site]
            self.outputs = [beliefs.single(block) for block in layout.blocks_of[site]]
        self.form = (*latent_shape(site), len(states)), states

    def read(self, results: Sequence[np.ndarray]) -> Reading:
        assert self.form is not None
        xp = arrays_of(results[0]).xp
        probs = results[0] if len(results) == 1 else xp.stack(xp.broadcast_arrays(*results), 2)
        return Reading(probs.reshape(len(probs), *self.form[0]), None, self.form[1])


class OnLattice:
    """An expression's value at each point of the lattice that it reads, and the point's belief."""

    def __init__(self, lifter: Lifter, lifted: Lifted, beliefs: BeliefGraphs) -> None:
        self.shape, self.count = lifted.shape, math.prod(lifted.shape)
        self._groups = list(tabulate(lifted, lifter.numbering))
        self.width, self.reads_beliefs = lifted.points, bool(lifted.axes)
        wide = [table for _, table in self._groups if len(table.slots) > 1]
        joint = iter(beliefs.joint(wide) if wide else ())
        self.outputs = []
        for _, table in self._groups:
            self.outputs.append(table.log_values)
            if len(table.slots) == 1:
                (slot,) = table.slots
                self.outputs.append(moves.take(beliefs.single(slot.block), slot.entries, 1))
            elif table.slots:
                self.outputs.append(next(joint))

    def groups(self, results: Sequence[np.ndarray]) -> Iterator[tuple[Any, np.ndarray, Any]]:
        """Flat positions, with their values and probabilities over ``(rows, count, *lattice)``."""
        arrays = iter(results)
        for positions, table in self._groups:
            yield positions, next(arrays), next(arrays) if table.slots else None

    def listed(self, results: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The values and their probabilities, ``(count, rows, width)``."""
        listed = np.zeros((2, max(map(len, results), default=1), self.count, self.width))
        for positions, values, probs in self.groups(results):
            both = np.broadcast_arrays(values, 1.0 if probs is None else probs)
            values, probs = (x.reshape(*x.shape[:2], -1) for x in both)
            # Entries that read fewer points repeat their first, without weight.
            listed[0][:, positions, values.shape[2] :] = values[:, :, :1]
            listed[0][:, positions, : values.shape[2]] = values
            listed[1][:, positions, : values.shape[2]] = probs
        return listed[0].swapaxes(0, 1), listed[1].swapaxes(0, 1)

    def moments(self, results: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
        """The mean and the variance over the lattice, ``(rows, *shape)``."""
        rows = max(map(len, results), default=1)
        if len(results) == 1 and results[0].shape[1] == self.count:
            return results[0].reshape(rows, *self.shape), None
        arrays = arrays_of(results[0] if results else np.empty(0))
        xp = arrays.xp
        mean, variance = xp.empty((rows, self.count)), None
        for positions, values, probs in self.groups(results):
            if probs is None:
                mean = arrays.put(mean, np.s_[:, positions], values)
                continue
            lattice = tuple(range(2, probs.ndim))
            if xp is not np or not np.isfinite(values).all():
                values = xp.where(probs > 0, values, 0)
            middle = (probs * values).sum(lattice, keepdims=True)
            variance = xp.zeros_like(mean) if variance is None else variance
            mean = arrays.put(mean, np.s_[:, positions], middle.reshape(middle.shape[:2]))
            squares = (probs * (values - middle) ** 2).sum(lattice)
            variance = arrays.put(variance, np.s_[:, positions], squares)
        shape = (rows, *self.shape)
        return mean.reshape(shape), None if variance is None else variance.reshape(shape)


class MeanAndVariance(Readout):
    """The moments of a quantity, by the law of total variance."""

    def __init__(self, layout: Layout, moments: Moments, beliefs: BeliefGraphs) -> None:
        self._parts = [OnLattice(layout.lifter, layout.lifter(x), beliefs) for x in moments.parts]
        self.outputs = [output for part in self._parts for output in part.outputs]
        self.form = self._parts[0].shape, None

    def read(self, results: Sequence[np.ndarray]) -> Reading:
        split = len(self._parts[0].outputs)
        mean, variance = self._parts[0].moments(results[:split])
        if len(self._parts) > 1:
            within = self._parts[1].moments(results[split:])[0]
            variance = within if variance is None else variance + within
        return Reading(mean, variance)


class ValueStates(Readout):
    """The probability of each value of an expression whose values are the same in all rows."""

    def __init__(self, lifter: Lifter, expression: TensorVariable, beliefs: BeliefGraphs) -> None:
        self._part = OnLattice(lifter, lifter(expression), beliefs)
        self._boolean, self.outputs = expression.dtype == "bool", self._part.outputs

    def read(self, results: Sequence[np.ndarray]) -> Reading:
        groups, count = list(self._part.groups(results)), self._part.count
        found = [np.unique(values) for _, values, _ in groups] or [np.zeros(1, int)]
        states = np.arange(2) if self._boolean else np.unique(np.concatenate(found))
        rows = max(map(len, results), default=1)
        if rows * count * len(states) > _MAX_PROBABILITIES or np.isnan(states).any():
            raise TooManyStates
        total = np.zeros(rows * count * len(states))
        starts = np.arange(rows * count).reshape(rows, count) * len(states)
        for positions, values, probs in groups:
            own = starts[:, positions]
            bins = own.reshape(own.shape + (1,) * (values.ndim - 2)) + states.searchsorted(values)
            bins, weights = np.broadcast_arrays(bins, 1.0 if probs is None else probs)
            total += np.bincount(bins.ravel(), weights.ravel(), len(total))
        return Reading(total.reshape(rows, *self._part.shape, len(states)), None, states)


def readout_for(
    layout: Layout, moments: Moments, beliefs: BeliefGraphs, finite: bool
) -> Readout | None:
    """A readout of states where `finite` allows and the lattice lists them, else of moments.

    None for whole numbers whose states only draws can show.
    """
    core, expression = layout.core, moments.mean
    if finite and moments.variance is None:
        site = core.site_of.get(expression)
        if site is not None and site in layout.states:
            return LatentStates(layout, site, beliefs)
        parents = [core.site_of[latent] for latent in core.reads(expression)]
        listed = all(parent in layout.states for parent in parents)
        if expression.dtype == "bool" or (listed and (parents or "float" not in expression.dtype)):
            return ValueStates(layout.lifter, expression, beliefs)
        if "float" not in expression.dtype:
            return None
    return MeanAndVariance(layout, moments, beliefs)
