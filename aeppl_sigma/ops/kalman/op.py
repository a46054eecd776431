"""Ops for a batch of Gaussian chains, on a square-root Kalman filter and smoother.

The inputs of each are the arrays of a `StateSpace`, a boolean mask ``(T or 1, k)`` that is true
for the data that count, and for some Ops one more. All have equally many leading axes, which
broadcast.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, ClassVar

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.backend.numpy_ops import NodeFunction, cast_for_node
from aeppl_sigma.backend.shapes import broadcast_shapes, sum_to
from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.kalman.reference import Filter, Goal, StateSpace, run_reference
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply

_MODEL = len(StateSpace._fields)
_CORE_NDIMS = (1, 2, 3, 2, 3, 3, 2, 3, 2, 3, 2)

Run = Callable[..., Sequence[Any]]


class KalmanOp(KernelOp):
    """An Op on a batch of chains. The lengths of its inputs' last axes must be static."""

    __props__: tuple[str, ...] = ()
    source = "kalman.cpp"
    core_ndims: ClassVar[tuple[int, ...]]
    goal: Goal
    noise_inputs = (1, 4, 7)
    """The inputs that a common change in the scale of the noise multiplies."""

    def make_node(self, *inputs: Any) -> Apply:
        depth = inputs[0].ndim - 1
        batch = broadcast_shapes(x.type.shape[:depth] for x in inputs)
        shapes = self.shapes([x.type.shape[depth:] for x in inputs])
        return Apply(self, list(inputs), [placeholder((*batch, *shape)) for shape in shapes])

    def shapes(self, inputs: Sequence[tuple]) -> list[tuple]:
        """The last axes of the outputs, from those of the inputs."""
        raise NotImplementedError

    def results(self, run: Run, *values: Any) -> Sequence[Any]:
        """The outputs, through any form of the kernel."""
        return run(self.goal, *values)

    def array_form(self, node: Apply, arrays: Arrays) -> NodeFunction:
        return cast_for_node(partial(self.results, partial(run_reference, Filter, arrays)), node)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.arrays_gpu import GPU, by_platform
        from aeppl_sigma.ops.kalman.parallel import ParallelFilter

        on_gpu = partial(self.results, partial(run_reference, ParallelFilter, GPU))
        return by_platform(cast_for_node(on_gpu, node), super().jax_form(node))

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        def run(goal: Goal, *values: Any) -> Any:
            _check_shapes(goal, tuple(x.shape for x in values))
            return kernel.run(goal, *values)

        return cast_for_node(partial(self.results, run), node)


@lru_cache(maxsize=256)
def _check_shapes(goal: Goal, shapes: tuple[tuple[int, ...], ...]) -> None:
    """The kernel trusts these, and would read out of bounds otherwise."""
    depth = len(shapes[0]) - 1
    np.broadcast_shapes(*(shape[:depth] for shape in shapes))
    (d,), (n, k) = shapes[0][depth:], shapes[6][depth:]
    timed = [(n - 1, d, d), (n - 1, d), (n - 1, d, d), (n, k, d), (n, k), (n, k, k), (n, k)]
    allowed: list[list[tuple]] = [[(d,)], [(d, d)], *([shape, (1, *shape[1:])] for shape in timed)]
    allowed[-1:-1] = [[(d, d)], [shapes[4][depth:]]]
    if goal in (Goal.FILTERED, Goal.SMOOTHED):
        allowed.append([(length, shapes[-1][-2], d) for length in (n, 1)])
    elif goal == Goal.DRAWS:
        allowed.append([(n, d)])
    if n < 2 or any(shape[depth:] not in own for shape, own in zip(shapes, allowed)):
        raise ValueError(f"These are not the shapes of a chain of at least two steps: {shapes}.")


class KalmanLikelihood(KalmanOp):
    """The log density of the data: ``-inf`` if a covariance is invalid or leaves them none."""

    core_ndims, goal = _CORE_NDIMS, Goal.LIKELIHOOD
    disconnected = (_MODEL,)

    def shapes(self, inputs: Sequence[tuple]) -> list[tuple]:
        return [()]

    def results(self, run: Run, *values: Any) -> Sequence[Any]:
        return run(self.goal, *values, values[0][..., 0])

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.arrays_jax import with_gradient

        gradient = KalmanGradient().jax_form(node)
        return with_gradient(super().jax_form(node), lambda *values: [*gradient(*values), None])

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        weights = at.cast(gradients[0], float_dtype())
        return [*KalmanGradient()(*inputs, weights), DisconnectedType()()]


class KalmanGradient(KalmanOp):
    """The gradient of `KalmanLikelihood` in each array of the model, for the weights given last."""

    goal = Goal.GRADIENT

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, list(inputs), [x.type() for x in inputs[:_MODEL]])

    def results(self, run: Run, *values: Any) -> Sequence[Any]:
        return [sum_to(result, x.shape) for result, x in zip(run(self.goal, *values), values)]


class KalmanMoments(KalmanOp):
    """The means and variances ``(T, p)`` of ``probes[t] @ x[t]``, for probes ``(T or 1, p, d)``.

    They are given all data if `smoothed`, and otherwise those up to step t. A chain whose
    likelihood is ``-inf`` gives zeros.
    """

    __props__ = ("goal",)
    core_ndims = (*_CORE_NDIMS, 3)

    def __init__(self, smoothed: bool) -> None:
        self.goal = Goal.SMOOTHED if smoothed else Goal.FILTERED

    def shapes(self, inputs: Sequence[tuple]) -> list[tuple]:
        return [(StateSpace(*inputs[:_MODEL]).data[0], inputs[-1][1])] * 2


class KalmanBoundary(KalmanOp):
    """The log density of the data, the last state's mean, and a root R of its covariance, R'R."""

    core_ndims, goal = _CORE_NDIMS, Goal.LAST
    results = KalmanLikelihood.results

    def shapes(self, inputs: Sequence[tuple]) -> list[tuple]:
        return [(), *inputs[:2]]


class KalmanDraws(KalmanOp):
    """Joint draws ``(T, d)`` of the states, from standard normal noise of that shape."""

    core_ndims, goal = (*_CORE_NDIMS, 2), Goal.DRAWS

    def shapes(self, inputs: Sequence[tuple]) -> list[tuple]:
        return [inputs[-1]]
