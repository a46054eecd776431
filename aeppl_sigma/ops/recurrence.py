"""A deterministic recurrence over time, such as the variance of a GARCH model."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.errors import ModelError
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara
import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType, grad_undefined
from aesara.graph.basic import Apply, Variable
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable as Tensor


class Recurrence(KernelOp):
    """``carries = updates(carries, operands[t])`` for `length` steps.

    The node's inputs are the initial carries, and then the operands, each with a leading axis of
    `length`, or of static length 1 if it is the same at all steps. Its outputs are the carries
    after each step. Those flagged in `last_only` have the last step alone.

    Parameters
    ----------
    carries, operands, updates
        The inner graph: its inputs, and its outputs.
    """

    def __init__(
        self,
        length: int,
        carries: Sequence[Tensor],
        operands: Sequence[Tensor],
        updates: Sequence[Tensor],
        last_only: Sequence[bool] | None = None,
    ) -> None:
        self.length, self.carries, self.operands = length, list(carries), list(operands)
        self.updates, self.last_only = list(updates), list(last_only or [False] * len(carries))

    def __str__(self) -> str:
        return "scan"

    def make_node(self, *inputs: Variable) -> Apply:
        types = [
            TensorType(carry.dtype, (1 if last else self.length, *carry.type.shape))
            for carry, last in zip(self.carries, self.last_only)
        ]
        return Apply(self, inputs, [kind() for kind in types])

    def infer_shape(self, fgraph: Any, node: Apply, shapes: Any) -> list[Any]:
        return [(1 if last else self.length, *own) for own, last in zip(shapes, self.last_only)]

    def numpy_form(self, node: Apply) -> NodeFunction:
        step, count = Evaluator([*self.carries, *self.operands], self.updates), len(self.carries)

        def run(*values: Any) -> Any:
            carries, operands = list(values[:count]), values[count:]
            paths = [
                np.empty((output.type.shape[0], *np.shape(carry)), output.dtype)
                for output, carry in zip(node.outputs, carries)
            ]
            for t in range(self.length):
                try:
                    carries = step(*carries, *(x[t % len(x), ...] for x in operands))
                except IndexError as error:
                    raise ModelError(f"An index is out of range at step {t} of a scan.") from error
                for path, carry in zip(paths, carries):
                    path[t % len(path)] = carry
            return paths if count > 1 else paths[0]

        return run

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.jax import jax_function

        import jax
        import jax.numpy as jnp

        step, count = jax_function([*self.carries, *self.operands], self.updates), len(self.carries)

        def run(*values: Any) -> Any:
            def advance(carries: Any, t: Any) -> Any:
                rows = [jnp.asarray(x)[t % len(x)] for x in values[count:]]
                new = [
                    jnp.broadcast_to(x, c.shape).astype(c.dtype)
                    for x, c in zip(step(*carries, *rows), carries)
                ]
                return new, [None if last else x for x, last in zip(new, self.last_only)]

            starts = [jnp.asarray(x, carry.dtype) for x, carry in zip(values, self.carries)]
            ends, paths = jax.lax.scan(advance, starts, jnp.arange(self.length))
            outputs = [end[None] if path is None else path for end, path in zip(ends, paths)]
            return outputs if count > 1 else outputs[0]

        return run

    def L_op(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        """The adjoint recurrence, which runs backwards."""
        count = len(self.carries)
        if any(self.last_only):
            whole = Recurrence(self.length, self.carries, self.operands, self.updates)
            outputs = whole.make_node(*inputs).outputs
        inner = [*self.carries, *self.operands]
        floats = [i for i, x in enumerate(inner) if "float" in x.dtype]
        carried = [i for i in floats if i < count]
        seeds = {i: self.carries[i].type() for i in carried}
        sums = {i: inner[i].type() for i in floats}
        # A cost, as `known_grads` would hide what one update contributes through another.
        cost = sum((self.updates[i] * (sums[i] + seeds[i])).sum() for i in carried)
        gradients = aesara.grad(cost, [inner[i] for i in floats], disconnected_inputs="ignore")

        constant = [i >= count and inputs[i].type.shape[0] == 1 for i in floats]
        updates = [
            (sums[i] + gradient if fixed else gradient).astype(inner[i].dtype)
            for i, gradient, fixed in zip(floats, gradients, constant)
        ]
        earlier = [at.join(0, inputs[i][None], path)[:-1] for i, path in enumerate(outputs[:count])]
        incoming = [self._by_step(outputs[i], cotangents[i], self.last_only[i]) for i in carried]
        operands = [
            x if x.type.shape[0] == 1 else x[::-1] for x in (*earlier, *inputs[count:], *incoming)
        ]
        starts = [at.zeros_like(inputs[i] if i < count else inputs[i][0]) for i in floats]
        last_only = [i < count or fixed for i, fixed in zip(floats, constant)]
        backward = Recurrence(
            self.length, [*sums.values()], [*inner, *seeds.values()], updates, last_only
        )
        result = [grad_undefined(self, i, x) for i, x in enumerate(inputs)]
        for i, path in zip(floats, backward.make_node(*starts, *operands).outputs):
            result[i] = path[0] if i < count else path[::-1]
        return result

    def _by_step(self, path: Tensor, cotangent: Any, last_only: bool) -> Tensor:
        if isinstance(cotangent.type, DisconnectedType):
            return at.zeros_like(path)
        return at.set_subtensor(at.zeros_like(path)[-1], cotangent[0]) if last_only else cotangent
