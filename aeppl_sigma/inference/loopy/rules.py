"""Propagation in a graph where some factors are users' own nodes."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.graphs import constant, leaves, placeholder
from aeppl_sigma.errors import MessageError, ModelError
from aeppl_sigma.graph.nodes import reply
from aeppl_sigma.graph.plates import log_weights_of
from aeppl_sigma.graph.records import Factor
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.loops import Compiled, arrays, repeat, xp
from aeppl_sigma.inference.loopy.packing import Packing
from aeppl_sigma.inference.loopy.propagation import Propagation, Run, sweep_inputs
from aeppl_sigma.inference.problem.inputs import values_at
from aeppl_sigma.ops import segment_sum, take
from aeppl_sigma.ops.loopy import MAX_SWEEPS, LoopySweeps, without_own, write_link

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.var import TensorVariable


class RulePropagation(Propagation):
    """One sweep runs each rule's own graph, and then the kernel for the factors with tables.

    The rules are traced for each query, because they may read attributes that have changed.
    """

    def __init__(self, packing: Packing, inputs: Any, device: str = "cpu") -> None:
        super().__init__(packing, device)
        rules = packing.rules
        self.links = [(rule, slot) for rule in rules for slot in rule.slots]
        prior, tables, memories, damping, epsilon, _ = sweep_inputs(packing)
        totals = prior.type()
        olds = [placeholder((rule.count, slot.block.size)) for rule, slot in self.links]
        cells = [packing.cells_of(slot).ravel() for _, slot in self.links]

        remaining = iter(zip(olds, cells))
        fresh = []
        for rule in rules:
            fresh += _replies(rule, totals, [next(remaining) for _ in rule.slots])
        news, changes = zip(*(write_link(at, *pair, damping) for pair in zip(olds, fresh)))
        heard = at.concatenate([new.ravel() for new in news])
        informed = prior + segment_sum(heard, np.concatenate(cells), packing.n_cells, 0)

        once = constant(1, "int64")
        sweep = LoopySweeps(packing.schedule)
        after, beliefs, residuals, estimate = sweep(
            informed, tables, memories, damping, epsilon, once
        )
        residual = at.stack([residuals[0], *changes]).max()
        valid = at.stack([at.all(weights < np.inf) for weights in fresh])
        arguments = [damping, epsilon, prior, tables, totals, memories, *olds]
        outputs = [valid, residual, estimate, beliefs, after, *news]
        free = [v for v in leaves(outputs) if v not in arguments and not isinstance(v, Constant)]
        self._given = values_at(free, inputs)
        self._function = Compiled([*arguments, *free], outputs)

    def tree_depth(self, observed: np.ndarray) -> None:
        """None, since a rule need not settle even on a tree."""
        return None

    def _first_memories(self) -> list[np.ndarray]:
        shapes = [(rule.count, slot.block.size) for rule, slot in self.links]
        return [*super()._first_memories(), *(np.zeros(s, self.packing.dtype) for s in shapes)]

    def _call(self, run: Run, maximise: bool, controls: Sequence[Any], limit: int) -> np.ndarray:
        if not run.residuals:
            possible = np.maximum.reduceat(run.prior, self.packing.schedule.starts[:-1]) > -np.inf
            run.log_partition = 0.0 if possible.all() else -np.inf
        if limit == 0 or run.impossible:
            return np.zeros(0)
        host, memo = Host(self.device), self._functions.setdefault(maximise, Memo())
        fixed, state = [*controls, run.prior, run.tables], [run.totals, *run.memories]
        found = host.run(memo, _sweeps, self._function, fixed, state, self._given, np.int64(limit))
        (residuals, valid, estimate), (run.totals, *run.memories) = host.fetch(found[:3]), found[3:]
        for (rule, slot), fine in zip(self.links, valid):
            if not fine:
                raise ModelError(f"{rule.node!r} sent NaN or +inf to {slot.block.name!r}.")
        run.log_partition = float(estimate)
        return residuals


def _sweeps(
    sweep: Compiled, fixed: list[Any], state: list[Any], given: list[Any], limit: Any
) -> Any:
    """A stage: the residuals of up to `limit` sweeps, and the other results of the last one."""

    def step(i: Any, residuals: Any, _: Any, __: Any, *old: Any) -> tuple[Any, ...]:
        valid, residual, estimate, *new = sweep(*fixed, *old, *given)
        goes_on = (i + 1 < limit) & valid.all() & (residual > fixed[1]) & (estimate != -np.inf)
        return goes_on, i + 1, arrays.put(residuals, i, residual), valid, estimate, *new

    return repeat(step, 0, xp.full(MAX_SWEEPS, np.nan), None, None, *state)[1:]


def _replies(
    rule: Factor, totals: TensorVariable, links: Sequence[tuple[TensorVariable, np.ndarray]]
) -> list[TensorVariable]:
    """The log weights that a rule sends to each slot, given each link's memory and cells."""
    heard = {}
    for neighbour, slot, (own, cells) in zip(rule.node.neighbours, rule.slots, links):
        gathered = take(totals, cells, 0).reshape(own.type.shape)
        weights = at.specify_shape(without_own(at, gathered, own), own.type.shape)
        heard[neighbour] = neighbour.message(weights, slot.entries)
    try:
        return [log_weights_of(reply(rule.node, v, heard), v, rule.count) for v in heard]
    except MessageError as error:
        raise MessageError(
            f"Loopy could not compile the rule of {rule.node!r}, which it calls with symbolic "
            f"messages that have no values yet. {error}"
        ) from error
