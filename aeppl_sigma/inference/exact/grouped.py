"""Tables in the groups that the kernels take, and the parts of them that a query needs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.graph import Factor, GraphVariable
from aeppl_sigma.inference.problem import Tables
from aeppl_sigma.inference.problem.tables import varies_by_row
from aeppl_sigma.ops.reshaping import CheckedReshape

import numpy as np
from aesara.tensor.var import TensorVariable

_ROUNDING = 1e-13


class Pattern(NamedTuple):
    """All of a query that its plan depends on.

    Attributes
    ----------
    names, gaps, rows
        Those of its `Observed`.
    memory, device
        As the user gave them.
    """

    names: tuple[str, ...]
    gaps: bytes
    rows: int
    memory: int | None
    device: str


class GroupedTables(Tables):
    """Variables, and factors in groups.

    A `probe` is one more factor. It has the last group to itself, so its belief can be read.

    Attributes
    ----------
    groups
        The factors, in lists that go to a kernel as one table. In a graph with plates, each has
        its own. In one without, all constant factors of one shape share one.
    """

    def __init__(
        self,
        variables: Mapping[str, GraphVariable],
        factors: Sequence[Factor],
        probe: Factor | None = None,
    ) -> None:
        super().__init__(variables, [*factors, *([probe] if probe else [])])
        self.probe, self.has_plates = probe, any(block.shape for block in self.blocks)
        groups: dict[Any, list[Factor]] = {}
        for factor in self.factors:
            values = factor.require_values()
            alone = self.has_plates or factor is probe or factor.count != 1
            key = factor if alone or not isinstance(values, np.ndarray) else values.shape
            groups.setdefault(key, []).append(factor)
        self.groups = list(groups.values())
        self._conditional: dict[tuple[Factor, str], bool] = {}
        self._symbolic = {
            group[0]: number
            for number, group in enumerate(self.groups)
            if not isinstance(group[0].log_values, np.ndarray)
        }

    @cached_property
    def constants(self) -> list[Any]:
        """The array of each group, with one row; None where it is symbolic."""
        parts: list[list[Any]] = [[factor.log_values for factor in group] for group in self.groups]
        return [
            (np.concatenate(part) if len(part) > 1 else part[0])[None]
            if isinstance(part[0], np.ndarray)
            else None
            for part in parts
        ]

    def shapes(self) -> list[tuple[int | None, ...]]:
        """The shapes of `values`."""
        shapes: list[Any] = [np.shape(table) for table in self.constants]
        for factor, number in self._symbolic.items():
            lead = factor.shape[:2] if varies_by_row(factor) else (1, factor.shape[0])
            shapes[number] = (*lead, *factor.sizes)
        return shapes

    def tensors(self) -> list[TensorVariable]:
        """The table of each group, ``(rows or 1, count or 1, *sizes)``."""
        tables = list(self.constants)
        for factor, number in self._symbolic.items():
            tables[number] = values = as_float(factor.log_values)
            if varies_by_row(factor):
                continue
            # Plates fuse through a DimShuffle, but each kind of it costs a compiler run.
            with_row = CheckedReshape(values.type.shape, (1, *values.type.shape))
            tables[number] = values[None] if self.has_plates else with_row(values)
        return [as_float(table) for table in tables]

    def values(self, evaluated: Mapping[Factor, np.ndarray]) -> list[np.ndarray]:
        """The values of `tensors`, given those of the symbolic factors."""
        if not self._symbolic:
            return self.constants
        tables = list(self.constants)
        for factor, number in self._symbolic.items():
            tables[number] = evaluated[factor] if varies_by_row(factor) else evaluated[factor][None]
        return tables

    @cached_property
    def _touching(self) -> dict[str, list[Factor]]:
        touching: dict[str, list[Factor]] = {name: [] for name in self.variables}
        for factor in self.factors:
            for slot in factor.slots:
                touching[slot.block.name].append(factor)
        return touching

    def barren(self, wanted: Collection[str]) -> dict[str, Factor]:
        """The variables that sum out to 1 with their table, children first, if not `wanted`.

        In a Bayesian network, these are all but the ancestors of `wanted`.
        """
        found: dict[str, Factor] = {}
        dropped: set[Factor] = set()
        left = {name: len(factors) for name, factors in self._touching.items()}
        pending = [name for name, count in left.items() if count == 1]
        for name in pending:
            if name in wanted or left[name] != 1:
                continue
            (factor,) = [f for f in self._touching[name] if f not in dropped]
            if (factor, name) not in self._conditional:
                self._conditional[factor, name] = _is_conditional(factor, self.variables[name])
            if self._conditional[factor, name]:
                found[name] = factor
                dropped.add(factor)
                for other in factor.scope:
                    left[other] -= 1
                    if left[other] == 1:
                        pending.append(other)
        return found

    def needed_for(self, wanted: Collection[str], probe: Factor | None = None) -> "GroupedTables":
        """The part that decides the joint distribution of `wanted`, and the evidence on them."""
        barren = self.barren(wanted)
        if not barren and not probe:
            return self
        dropped = set(barren.values())
        variables = {name: v for name, v in self.variables.items() if name not in barren}
        return GroupedTables(
            variables, [factor for factor in self.factors if factor not in dropped], probe
        )

    def parts(self, wanted: Collection[str]) -> Iterator["GroupedTables"]:
        """What `wanted` and each childless variable need. There are none if nothing is barren."""
        barren, core = self.barren(wanted), self.needed_for(wanted)
        covered: set[str] = set()
        for childless in barren:
            if childless in covered:
                continue
            own, pending = {childless: barren[childless]}, [childless]
            for name in pending:
                parents = [p for p in barren[name].scope if p in barren and p not in own]
                own.update((parent, barren[parent]) for parent in parents)
                pending += parents
            covered.update(own)
            variables = core.variables | {name: self.variables[name] for name in own}
            yield GroupedTables(variables, [*core.factors, *own.values()])


def _is_conditional(factor: Factor, child: GraphVariable) -> bool:
    """Whether the factor is one constant table that sums to 1 over the states of `child`."""
    values = factor.log_values
    if not isinstance(values, np.ndarray) or factor.count != 1 or child.batch_shape:
        return False
    if values.max() > _ROUNDING:
        return False
    sums = np.exp(values).sum(1 + factor.scope.index(child.name))
    return bool(np.abs(sums - 1).max() < _ROUNDING)
