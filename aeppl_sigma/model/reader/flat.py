"""The user's graph with one variable for each value, and nothing hidden in inner graphs.

A scan clones whatever its step closes over, random variables included. Here each such clone is
moved out of the loop, where it meets its original: nodes with the same Op and the same inputs,
random generator included, are one node. The user's nodes are shared where they can be, and are
never changed. Constants are copied, so the flat graph keeps the values that it was read with.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.walks import age, arguments, is_rng, maker, twin
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.laws.stable import stable_form
from aeppl_sigma.model.reader.lengths import with_own_length
from aeppl_sigma.model.reader.running import with_running_any
from aeppl_sigma.model.reader.snapshot import holds_array, private_copy

import aesara.tensor as at
import numpy as np
from aesara.compile.builders import OpFromGraph
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.op import Op
from aesara.scan.op import Scan
from aesara.tensor.basic import AllocEmpty, Join
from aesara.tensor.random.op import RandomVariable
from aesara.tensor.subtensor import IncSubtensor, Subtensor, indices_from_subtensor
from aesara.tensor.type import TensorType

_SMALL_CONSTANT = 16


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """A scan whose step reads the variables outside it directly.

    The node's inputs are the number of steps, the sequences, the initial states (each with a
    leading axis as long as its longest lag) and whatever else the step reads. Its outputs are the
    `results` of all steps.

    Attributes
    ----------
    sequences
        The placeholder of one step of each sequence.
    taps
        For each state, the placeholder of its value at each lag.
    results
        The next value of each state; then the other outputs, and the step's named or random
        variables.
    returned
        How many of `results` the step returns.
    random
        Whether the step draws anything.
    """

    sequences: tuple[Variable, ...]
    taps: tuple[dict[int, Variable], ...]
    results: tuple[Variable, ...]
    returned: int
    random: bool

    def __str__(self) -> str:
        return "scan"

    def make_node(self, *inputs: Variable) -> Apply:
        types = [TensorType(v.type.dtype, (None,) * (v.type.ndim + 1)) for v in self.results]
        return Apply(self, inputs, [kind.make_variable() for kind in types])

    def perform(self, *args: Any) -> None:
        raise NotImplementedError("A Loop is read, never run.")


def is_draw(variable: Variable) -> bool:
    """Whether `variable` is the value that a `RandomVariable` draws."""
    return isinstance(maker(variable), RandomVariable) and not is_rng(variable)


def per_step(variable: Variable) -> Variable:
    """What a loop's output is at one step. Any other variable is returned as it is."""
    while isinstance(maker(variable), Loop):
        variable = variable.owner.op.results[variable.index]
    return variable


def unless_drawn(x: Variable) -> list[Variable]:
    """What `x` is computed from, also within the step of a loop, but not through a draw."""
    step = [x.owner.op.results[x.index]] if isinstance(maker(x), Loop) else []
    return [] if is_draw(x) else [*arguments(x), *step]


class Flattener:
    """Maps variables of the user's graph to flat ones, which map to themselves.

    Attributes
    ----------
    flat
        That map, parents first.
    nodes
        The flat outputs for each Op and its inputs.
    labels
        The names that variables have inside inner graphs, for their flat variables.
    replaced
        For each flat variable that an intervention sets, its value and the user's name for it.
    """

    def __init__(self) -> None:
        self.flat: dict[Variable, Variable] = {}
        self.nodes: dict[Any, Sequence[Variable]] = {}
        self.labels: dict[Variable, str] = {}
        self.replaced: dict[Variable, tuple[Variable, str | None]] = {}

    def __getstate__(self) -> Any:
        # In this order nothing is pickled recursively, and no Op is hashed before it is complete.
        return self.flat, list(self.nodes.items()), self.labels, self.replaced

    def __setstate__(self, state: Any) -> None:
        self.flat, nodes, self.labels, self.replaced = state
        self.nodes = dict(nodes)

    def __call__(self, variables: Iterable[Variable]) -> list[Variable]:
        return self._flatten(list(variables), self.flat)

    def _flatten(self, outputs: list[Variable], flat: dict[Variable, Variable]) -> list[Variable]:
        for node in toposort(outputs, flat):
            inputs = [self._known(variable, flat) for variable in node.inputs]
            key = (_original(node.op), *map(_identity, inputs))
            if key not in self.nodes:
                self.nodes[key] = self._outputs(node, inputs, flat is self.flat)
            for old, new in zip(node.outputs, self.nodes[key]):
                if new in self.replaced:
                    # A scan's copy of a function is known by its name alone.
                    value, name = self.replaced[new]
                    new = value if is_draw(new) or (name and old.name == name) else new
                flat.setdefault(old, new)
                if old.name and flat is not self.flat:
                    self.labels.setdefault(new, old.name)
        return [self._known(variable, flat) for variable in outputs]

    def _known(self, variable: Variable, flat: dict[Variable, Variable]) -> Variable:
        """The flat form of a leaf, or of a variable that `flat` has."""
        if not holds_array(variable):
            return flat.get(variable, variable)
        if variable not in self.flat:
            own = self.flat[variable] = private_copy(variable)
            self.flat[own] = own
        return self.flat[variable]

    def _outputs(self, node: Apply, inputs: list[Variable], outer: bool) -> Sequence[Variable]:
        if getattr(node.op, "forwards_first_input", False):
            return inputs[:1]
        if isinstance(node.op, OpFromGraph):
            return self._flatten(node.op.inner_outputs, dict(zip(node.op.inner_inputs, inputs)))
        if isinstance(node.op, Scan):
            return self._own(self._loop(node, inputs))
        if not outer or any(new is not old for new, old in zip(inputs, node.inputs)):
            node = twin(node, inputs)
        better = _without_initial_states(node) or stable_form(node.outputs[0])
        better = with_running_any(node) if better is None else better
        better = with_own_length(node) if better is None else better
        return self._own(node.outputs if better is None else [better])

    def _own(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        for node in toposort(variables, self.flat):
            self.flat.update(zip(node.outputs, node.outputs))
        return variables

    def _loop(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op, info = node.op, node.op.info
        if info.as_while or info.n_mit_mot:
            raise ModelError(
                "A scan that stops on a condition (`until`), or the gradient of a scan, cannot be "
                "part of a model. Run a fixed number of steps, and freeze the state with `switch`."
            )
        inner = op.inner_inputs
        fixed = dict(zip(op.inner_non_seqs(inner), op.outer_non_seqs(inputs)))
        fresh = {v: v.type.make_variable() for v in inner if v not in fixed}
        outputs = op.inner_outputs[: len(op.inner_outputs) - info.n_shared_outs]
        results = self._flatten(outputs, fixed | fresh)

        varying = set(fresh.values())
        step = []
        for inner_node in toposort(results, set(fixed.values())):
            varies = any(variable in varying for variable in inner_node.inputs)
            _require_fresh_draws(inner_node, varies, varying, node)
            if varies:
                varying.update(inner_node.outputs)
                step.append(inner_node)
        made = [v for n in step for v in n.outputs if isinstance(v.type, TensorType)]
        results += [
            v for v in made if (is_draw(per_step(v)) or v in self.labels) and v not in results
        ]
        read = [*(variable for n in step for variable in n.inputs), *results]
        closure = [v for v in dict.fromkeys(read) if v not in varying]

        lagged = iter([*op.inner_mitsot(inner), *op.inner_sitsot(inner)])
        slices = (*info.mit_sot_in_slices, *info.sit_sot_in_slices)
        taps = tuple({-int(tap): fresh[next(lagged)] for tap in own} for own in slices)
        buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
        initial = [_initial_states(buffer, max(own)) for buffer, own in zip(buffers, taps)]
        loop = Loop(
            tuple(fresh[v] for v in op.inner_seqs(inner)),
            taps,
            tuple(results),
            len(outputs),
            any(is_draw(per_step(v)) for v in made),
        )
        generators = op.outer_shared(inputs)
        paths = loop.make_node(
            inputs[0], *op.outer_seqs(inputs), *initial, *closure, *generators
        ).outputs
        for path, result in zip(paths, results):
            if result in varying and result in self.labels:
                self.labels[path] = self.labels[result]
        # A scan's own outputs begin with the initial states, and end with the used generators.
        whole = [at.join(0, start, path) for start, path in zip(initial, paths)]
        used = [Apply(loop, [paths[0]], [v.type.make_variable()]).outputs[0] for v in generators]
        # Two scans may differ only in how the variables that they read got inside.
        key = (Loop, _original(op), *map(_identity, paths[0].owner.inputs))
        return self.nodes.setdefault(key, [*whole, *paths[len(whole) : len(outputs)], *used])


def _original(op: Op) -> Op:
    """`marginalize` copies the variables that it sums out, and they are still the same draws."""
    return getattr(op, "copy_of", op)


def _identity(variable: Variable) -> Any:
    """Small constants are told apart by value, as Aesara makes them anew all the time."""
    is_plain = isinstance(variable, Constant) and not hasattr(variable.tag, "numbering")
    data = variable.data if is_plain else variable
    if isinstance(data, (np.ndarray, np.generic)) and data.size <= _SMALL_CONSTANT:
        return data.dtype, data.shape, data.tobytes()
    return repr(data) if data is None or isinstance(data, (slice, int)) else variable


def _initial_states(buffer: Variable, depth: int) -> Variable:
    if isinstance(maker(buffer), IncSubtensor):
        empty, states = buffer.owner.inputs[:2]
        if isinstance(maker(empty), AllocEmpty):
            return states
    return buffer[:depth]


def _without_initial_states(node: Apply) -> Variable | None:
    """The loop's output, if `node` is the slice by which `scan` drops the initial states."""
    if not isinstance(node.op, Subtensor) or not isinstance(maker(node.inputs[0]), Join):
        return None
    _, *parts = node.inputs[0].owner.inputs
    loop = maker(parts[-1])
    if len(parts) != 2 or not isinstance(loop, Loop) or parts[1].index >= len(loop.taps):
        return None
    index, *others = indices_from_subtensor(node.inputs[1:], node.op.idx_list)
    own = parts[0] is parts[1].owner.inputs[1 + len(loop.sequences) + parts[1].index]
    if own and not others and isinstance(index, slice) and index.stop is index.step is None:
        depth = max(loop.taps[parts[1].index])
        return parts[1] if getattr(index.start, "data", None) == depth else None
    return None


def _require_fresh_draws(node: Apply, varies: bool, varying: set[Variable], scan: Apply) -> None:
    stuck = [v for v in node.inputs if is_rng(v) and v not in varying]
    if not stuck:
        return
    # A draw that is the same at every step is legitimate if the step closes over it, and an
    # oversight if the step made it. `scan` prepares its sequences and states just before the step.
    info = scan.op.info
    prepared = scan.inputs[1 : 1 + info.n_seqs + info.n_mit_sot + info.n_sit_sot]
    made_by_step = (
        prepared
        and any(v in scan.inputs and max(map(age, prepared)) < age(v) for v in stuck)
        and max(map(age, stuck)) < age(scan.outputs[0])
    )
    if varies or made_by_step:
        name = node.outputs[-1].name or getattr(node.op, "name", None) or str(node.op)
        raise ModelError(
            f"The scan never advances the random generator of {name!r}, so every step would reuse "
            "the same random numbers. Draw from a `RandomStream` inside the step (and return the "
            "updates of any inner scan), or use `sg.markov_chain`."
        )
