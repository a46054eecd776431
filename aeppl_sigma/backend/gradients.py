"""Gradients of graphs of any depth. ``aesara.grad`` recurses, and fails some 200 nodes deep."""

from collections.abc import Container, Mapping, Sequence

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.errors import SigmaError

import aesara.tensor as at
from aesara.gradient import DisconnectedType, NullTypeGradError
from aesara.graph.basic import Apply, Variable
from aesara.graph.null_type import NullType


class NoDerivative(SigmaError, NullTypeGradError, NotImplementedError):
    """A derivative cannot be computed. It is also what Aesara raises for one that it lacks."""


def is_real(variable: Variable) -> bool:
    """Whether it holds floating-point numbers."""
    return getattr(variable.type, "dtype", "").startswith("float")


def gradient(
    cost: Variable | Mapping[Variable, Variable], wrt: Sequence[Variable], stop: Container = ()
) -> list[Variable]:
    """The gradient of a scalar in each of `wrt`, which is zero where they are not connected.

    In place of a scalar, `cost` may map variables to their cotangents. The variables in `stop`
    are taken to be inputs.

    Examples
    --------
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> x = at.dscalar()
    >>> float(value_of(gradient(x * x, [x])[0], {x: 3.0}))
    6.0
    """
    seeds = cost if isinstance(cost, Mapping) else {cost: at.ones_like(cost)}
    totals = dict(seeds)
    varying = set(filter(is_real, wrt))
    nodes = []
    for node in toposort(seeds, stop):
        if not varying.isdisjoint(node.inputs):
            nodes.append((node, pattern := _connections(node)))
            reached = [row for x, row in zip(node.inputs, pattern) if x in varying]
            outputs = zip(node.outputs, zip(*reached))
            varying.update(y for y, column in outputs if any(column) and is_real(y))
    for node, pattern in reversed(nodes):
        known = [y in totals and y in varying for y in node.outputs]
        if not any(known):
            continue
        cotangents = [
            _as_dtype(totals[y], y) if found else DisconnectedType()()
            for y, found in zip(node.outputs, known)
        ]
        terms = node.op.L_op(list(node.inputs), node.outputs, cotangents)
        for x, row, term in zip(node.inputs, pattern, terms, strict=True):
            if x not in varying or not any(a and b for a, b in zip(row, known)):
                continue
            if isinstance(term.type, NullType):
                raise NoDerivative(term.type.why_null)
            if not isinstance(term.type, DisconnectedType):
                totals[x] = totals[x] + term if x in totals else term
    return [_as_dtype(totals[x], x) if x in totals and x in varying else _zeros(x) for x in wrt]


def _connections(node: Apply) -> Sequence[Sequence[bool]]:
    declared = getattr(node.op, "connection_pattern", None)
    return declared(node) if declared else [[True] * node.nout] * node.nin


def _as_dtype(term: Variable, variable: Variable) -> Variable:
    return term if term.dtype == variable.dtype else term.astype(variable.dtype)


def _zeros(variable: Variable) -> Variable:
    return at.zeros_like(variable, variable.dtype if is_real(variable) else "float64")
