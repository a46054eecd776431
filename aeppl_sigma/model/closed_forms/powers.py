"""Reading an expression as a coefficient times a power of a latent's entries."""

from dataclasses import dataclass

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, replace
from aeppl_sigma.backend.shapes import shuffled, with_shape
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.structure import MOVES, Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.vectorize import IDENTITIES

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.basic import Alloc
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.extra_ops import BroadcastTo

# The exponents of the operands of each scalar Op.
_EXPONENTS: dict[type, tuple[float, ...]] = {
    aes.TrueDivide: (1, -1),
    aes.Reciprocal: (-1,),
    aes.Sqrt: (0.5,),
    aes.Sqr: (2,),
    aes.Identity: (1,),
    aes.Cast: (1,),
    aes.Second: (0, 1),
}
_PLAIN = (aes.Identity, aes.Cast, aes.Second)


@dataclass(frozen=True, eq=False)
class Power:
    """``coefficient * latent.ravel()[entries] ** exponent``; `plain` if it is the entries alone."""

    entries: np.ndarray
    exponent: float = 1
    plain: bool = True


def coefficient(structure: Structure, expression: Variable, latent: Variable) -> Tensor:
    """The coefficient of an expression that is a `Power`."""
    ones = as_float(np.ones(structure.shape(latent)))
    return with_shape(
        as_float(replace([expression], {latent: ones})[0]), structure.shape(expression)
    )


def power_of(structure: Structure, expression: Variable, latent: Variable) -> Power | None:
    """`expression` as a power of `latent`, if it is one."""
    found = {latent: Power(tn.numbers(structure.shape(latent)))}
    for node in toposort([expression]):
        if structure.reads(*node.outputs) & structure.bit[latent]:
            power = _rule(structure, node, [found.get(x) for x in node.inputs])
            if power is None or "float" not in node.outputs[0].dtype:
                return None
            found[node.outputs[0]] = power
    return found.get(expression)


def _rule(structure: Structure, node: Apply, powers: list[Power | None]) -> Power | None:
    op, first = node.op, powers[0]
    if isinstance(op, Elemwise):
        return _elementwise(structure, node, powers)
    if first is None or any(powers[1:]):
        return None
    if isinstance(op, DimShuffle):
        entries = shuffled(first.entries, op.new_order)
    elif isinstance(op, (*IDENTITIES, Alloc, BroadcastTo)):
        entries = np.broadcast_to(first.entries, structure.shape(node.outputs[0]))
    elif isinstance(op, MOVES) and not structure.reads(*node.inputs[1:]):
        entries = structure.moved(node, [first.entries])
    else:
        return None
    return Power(entries, first.exponent, first.plain)


def _elementwise(structure: Structure, node: Apply, powers: list[Power | None]) -> Power | None:
    kind = type(node.op.scalar_op)
    exponents = (1.0,) * node.nin if kind is aes.Mul else _EXPONENTS.get(kind)
    if kind is aes.Pow and not structure.reads(node.inputs[1]):
        values = np.unique(structure.concrete(node.inputs[1]))
        exponents = (float(values[0]), 0) if len(values) == 1 else None
    used = [(p, e) for p, e in zip(powers, exponents or ()) if p is not None and e]
    if not used or any(not np.all(p.entries == used[0][0].entries) for p, _ in used[1:]):
        return None
    entries = np.broadcast_to(used[0][0].entries, structure.shape(node.outputs[0]))
    return Power(entries, sum(p.exponent * e for p, e in used), kind in _PLAIN and used[0][0].plain)
