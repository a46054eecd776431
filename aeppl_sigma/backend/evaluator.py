"""Run an Aesara graph on NumPy, with no rewrites, no compiler and no recursion."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction, for_node, numpy_function

import numpy as np
from aesara.compile.builders import OpFromGraph
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.utils import MissingInputError


def toposort(outputs: Iterable[Variable], known: Any = ()) -> list[Apply]:
    """The nodes that compute `outputs`, parents first, stopping at the variables in `known`."""
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack: list[tuple[Variable, bool]] = [(v, False) for v in reversed(list(outputs))]
    while stack:
        variable, ready = stack.pop()
        node = variable.owner
        if ready:
            order.append(node)
        elif node is not None and node not in seen and variable not in known:
            seen.add(node)
            stack.append((variable, True))
            stack.extend((parent, False) for parent in reversed(node.inputs))
    return order


def leaf_value(variable: Variable) -> Any:
    """The current value of a constant or a shared variable."""
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value(borrow=True)
    raise MissingInputError(f"No value was given for {variable}.", variable=variable)


def evaluate(outputs: Sequence[Variable], values: dict[Variable, Any]) -> list[Any]:
    """Evaluate `outputs` once. `values` holds what is known, and gains every result on the way."""
    with np.errstate(all="ignore"):
        for node in toposort(outputs, values):
            arguments = [values[v] if v in values else leaf_value(v) for v in node.inputs]
            result = numpy_function(node.op, node)(*arguments)
            for variable, value in zip(node.outputs, result if node.nout > 1 else [result]):
                values.setdefault(variable, value)
    return [values[v] if v in values else leaf_value(v) for v in outputs]


def value_of(variable: Variable, values: Mapping[Variable, Any] | None = None) -> Any:
    """The value of one variable."""
    return evaluate([variable], dict(values or {}))[0]


class Evaluator:
    """A graph as straight-line Python, for repeated calls.

    Arguments must already have their variables' dtypes. Results may be views of the arguments
    or of constants. Shared variables are read at each call, and never updated.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._function = self._generate()

    def __call__(self, *values: Any) -> list[Any]:
        with np.errstate(all="ignore"):
            return self._function(*values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.inputs, self.outputs)

    def _generate(self) -> Callable[..., list[Any]]:
        # The source holds generated names only: values and users' text stay in `scope`.
        scope: dict[str, Any] = {}
        names = {variable: f"a{i}" for i, variable in enumerate(self.inputs)}
        lines = [f"def run({', '.join(f'a{i}' for i in range(len(self.inputs)))}):"]

        def name_of(variable: Variable) -> str:
            if variable not in names:
                name = f"c{len(scope)}"
                value = leaf_value(variable)
                shared = isinstance(variable, SharedVariable)
                scope[name] = variable.container if shared else value
                names[variable] = f"{name}.storage[0]" if shared else name
            return names[variable]

        nodes = toposort(self.outputs, names)
        last_use = {variable: node for node in nodes for variable in node.inputs}
        kept = {*self.inputs, *self.outputs}
        for position, node in enumerate(nodes):
            arguments = ", ".join(name_of(variable) for variable in node.inputs)
            scope[f"f{position}"] = numpy_function(node.op, node)
            targets = [f"v{position}_{i}" for i in range(node.nout)]
            for variable, target in zip(node.outputs, targets):
                names.setdefault(variable, target)
            lines.append(f" {', '.join(targets)} = f{position}({arguments})")
            done = {v for v in node.inputs if v.owner and last_use[v] is node and v not in kept}
            if done:
                lines.append(f" del {', '.join(sorted(names[v] for v in done))}")
        lines.append(f" return [{', '.join(name_of(variable) for variable in self.outputs)}]")
        exec("\n".join(lines), scope)
        return scope.pop("run")


@numpy_function.register
def _inner_graph(op: OpFromGraph, node: Apply) -> NodeFunction:
    return for_node(Evaluator(op.inner_inputs, op.inner_outputs), node)
