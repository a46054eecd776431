"""Ops for a batch of sparse linear-Gaussian systems.

A system is a list of `Rows`, each an affine function of the unknowns, and stands for the function
``exp(-sum(rows ** 2) / 2)``. The value of an entry is the product of a `fixed` number, which the
batch shares, and one of a few `varying` ones, which may have leading axes.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.gaussian.looped import pivot_rows, substitute
from aeppl_sigma.ops.gaussian.plan import Compression, Placed, Plan, Rows, compression
from aeppl_sigma.ops.gaussian.reference import Goal, Staged
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply

Solve = Callable[..., Any]
"""(plan, goal, events, fixed, probes, their fixed, varying, given) to a matrix, batch first."""

_CHUNK_CELLS = 1 << 21
_JAX_CHUNK_CELLS = 1 << 24
_NO_EVENTS = np.zeros((0, 3), np.int64)


class System:
    """Rows, and the plans that were made for them.

    The derivative in a small noise, if taken through the rows' weights, is a difference of nearly
    equal numbers. *Events* give it directly. An event is (first row, number of rows, position),
    for consecutive rows r with the same columns. At that position of `fixed`, or of `varying`,
    starts a square block that no entry reads, and whose gradient is ``E[r @ r.T] - I``. For one
    row, that is the derivative of its normalised density in its log sd. Events are in row order.
    """

    def __init__(
        self,
        rows: Rows,
        fixed_events: np.ndarray = _NO_EVENTS,
        varying_events: np.ndarray = _NO_EVENTS,
    ) -> None:
        self.rows, self.fixed_events, self.varying_events = rows, fixed_events, varying_events
        self._plans: dict[Rows | None, tuple[Plan, Placed]] = {}
        self._latest: tuple[np.ndarray, np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows, self.fixed_events, self.varying_events)

    @cached_property
    def _compression(self) -> Compression | None:
        return compression(self.rows)

    @cached_property
    def _uncompressed(self) -> Plan:
        return Plan(self.rows)

    @cached_property
    def _planned_events(self) -> np.ndarray | None:
        """The varying events among the compressed rows. None if compression took any of them."""
        events = self.varying_events.copy()
        if self._compression:
            events[:, 0] = self._compression.numbers[events[:, 0]]
        return events if np.all(events[:, 0] >= 0) else None

    def plan(self, probes: Rows | None = None) -> tuple[Plan, Placed]:
        """A plan, and the place in it of `probes`, or by default of its own rows."""
        if probes not in self._plans:
            rows = self._compression.rows if self._compression else self.rows
            plan = Plan(rows) if probes is None else self.plan()[0]
            placed = plan.rows if probes is None else plan.place(probes)
            if probes is not None and np.any(placed.places < 0):
                plan = Plan(rows, probes)
                placed = plan.place(probes)
            self._plans[probes] = plan, placed
        return self._plans[probes]

    def _compressed(self, solve: Solve, xp: Any, fixed: Any) -> Any:
        """The fixed values of the planned rows. Particles and samplers ask again and again."""
        short, latest = self._compression, self._latest
        if short is None:
            return fixed
        if xp is np and latest is not None and np.array_equal(latest[0], fixed):
            return latest[1]
        own, one = fixed[short.entries], xp.ones((1, 1))
        triangles = solve(
            short.plan, Goal.TRIANGLES, _NO_EVENTS, own, short.plan.rows, own, one, one
        )
        result = xp.concatenate([fixed[short.kept], triangles[0, short.results]])
        if xp is np:
            self._latest = fixed.copy(), result
        return result

    def solve(
        self,
        solve: Solve,
        xp: Any,
        goal: Goal,
        fixed: Any,
        varying: Any,
        given: Any = None,
        probes: Rows | None = None,
        probe_fixed: Any = None,
    ) -> Any:
        """`goal` for each row of the matrix `varying`, through any form of the kernel."""
        events = self._planned_events if goal == Goal.VARYING_GRADIENT else _NO_EVENTS
        if goal == Goal.FIXED_GRADIENT or events is None:
            plan = self._uncompressed if self._compression else self.plan()[0]
            events = self.varying_events if events is None else self.fixed_events
            return solve(plan, goal, events, fixed, plan.rows, fixed, varying, given)
        fixed, (plan, placed) = self._compressed(solve, xp, fixed), self.plan(probes)
        probe_fixed = fixed if probes is None else probe_fixed
        given = varying[:, :1] if given is None else given
        return solve(plan, goal, events, fixed, placed, probe_fixed, varying, given)


def _reference_solver(arrays: Arrays) -> Solve:
    """The kernel in whole-array operations, on so many systems at once as fit into a chunk."""
    cells = _CHUNK_CELLS if arrays.xp is np else _JAX_CHUNK_CELLS
    staged = cache(partial(Staged, arrays=arrays))

    def solve(plan: Plan, goal: Goal, events: Any, fixed: Any, probes: Placed, *values: Any) -> Any:
        fixed, own, varying, given = (arrays.xp.asarray(x, float) for x in (fixed, *values))
        run = partial(staged(plan).solve, goal, events, fixed, probes, own)
        if goal in (Goal.ROOT, Goal.TRIANGLES):
            kept = plan.root[0] if goal == Goal.ROOT else np.s_[:-2]
            run = partial(pivot_rows, staged(plan), kept, fixed)
        chunk = 1 + cells // (staged(plan).size + len(own))
        return arrays.map_columns(run, varying.T, given.T, chunk, goal == Goal.FIXED_GRADIENT).T

    return solve


class GaussianOp(KernelOp):
    """An Op on one `System`, whose first inputs are `fixed` and `varying`."""

    __props__: tuple[str, ...] = ("system",)
    source = "gaussian.cpp"
    batched_inputs: tuple[int, ...] = (1,)
    """The inputs that may have leading axes."""
    noise_inputs = (0,)
    """The inputs that a common change in the scale of the noise multiplies."""

    def __init__(self, system: System) -> None:
        self.system = system

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{self.system.rows.n} unknowns}}"

    def result(self, solve: Solve, xp: Any, *values: Any) -> Any:
        """The result, for any form of the kernel and its array library `xp`."""
        raise NotImplementedError

    def _form(self, node: Apply, solve: Solve, xp: Any = np) -> NodeFunction:
        dtype = node.outputs[0].dtype
        return lambda *values: xp.asarray(self.result(solve, xp, *values), dtype)

    def array_form(self, node: Apply, arrays: Arrays) -> NodeFunction:
        return self._form(node, _reference_solver(arrays), arrays.xp)

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        return self._form(node, lambda p, *rest: kernel.solve(p.cost, p.fronts, p.rows, *rest))

    def _apply(self, inputs: Sequence[Any], shape: Sequence[int | None]) -> Apply:
        return Apply(self, list(inputs), [placeholder(shape, float_dtype())])


def _matrix(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1])


class LogIntegral(GaussianOp):
    """The log of the integral over the unknowns: ``(entries,), (..., factors) -> (...)``.

    It is ``-inf`` for a system that is singular or not finite.
    """

    def make_node(self, fixed: Any, varying: Any) -> Apply:
        return self._apply([fixed, varying], varying.type.shape[:-1])

    def result(self, solve: Solve, xp: Any, *values: Any) -> Any:
        fixed, varying = values
        result = self.system.solve(solve, xp, Goal.LOG_INTEGRAL, fixed, _matrix(varying))
        return result.reshape(varying.shape[:-1]) + self.system.rows.n * np.log(2 * np.pi) / 2

    def gradients(self) -> list["LogIntegralGradient"]:
        """An Op for each input, so that the costly gradient of `fixed` can be left out."""
        goals = Goal.FIXED_GRADIENT, Goal.VARYING_GRADIENT
        return [LogIntegralGradient(self.system, goal) for goal in goals]

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.arrays_jax import with_gradient

        forms = [op.jax_form(node) for op in self.gradients()]
        return with_gradient(super().jax_form(node), lambda *values: [f(*values) for f in forms])

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        return [op(*inputs, at.cast(gradients[0], float_dtype())) for op in self.gradients()]


class LogIntegralGradient(GaussianOp):
    """The gradient of `LogIntegral` in one input, for the weights in the last input."""

    __props__ = ("system", "goal")
    batched_inputs = ()

    def __init__(self, system: System, goal: Goal) -> None:
        self.system, self.goal = system, goal

    def make_node(self, fixed: Any, varying: Any, weights: Any) -> Apply:
        like = fixed if self.goal == Goal.FIXED_GRADIENT else varying
        return self._apply([fixed, varying, weights], like.type.shape)

    def result(self, solve: Solve, xp: Any, *values: Any) -> Any:
        fixed, varying, weights = values
        weights = xp.broadcast_to(weights, varying.shape[:-1]).reshape(-1, 1)
        result = self.system.solve(solve, xp, self.goal, fixed, _matrix(varying), weights)
        return result.sum(0) if self.goal == Goal.FIXED_GRADIENT else result.reshape(varying.shape)


class RowMoments(GaussianOp):
    """The means and variances of other rows, `probes`, under the normalised system.

    ``(entries,), (..., factors), (probes' entries,) -> (..., 2, probes)``. The probes take their
    factors from the same `varying`. A system whose integral is ``-inf`` gives zeros, and
    a variance that underflows is the least normal number.
    """

    __props__ = ("system", "probes")

    def __init__(self, system: System, probes: Rows) -> None:
        self.system, self.probes = system, probes

    def make_node(self, fixed: Any, varying: Any, probe_fixed: Any) -> Apply:
        shape = (*varying.type.shape[:-1], 2, len(self.probes))
        return self._apply([fixed, varying, probe_fixed], shape)

    def result(self, solve: Solve, xp: Any, *values: Any) -> Any:
        fixed, varying, own = values
        result = self.system.solve(
            solve, xp, Goal.MOMENTS, fixed, _matrix(varying), None, self.probes, own
        )
        return result.reshape(*varying.shape[:-1], 2, len(self.probes))


class Draws(GaussianOp):
    """Joint draws: ``(entries,), (n or 1, factors), (n, unknowns) -> (n, unknowns)``.

    The last input is standard normal noise.
    """

    batched_inputs = ()

    def make_node(self, fixed: Any, varying: Any, noise: Any) -> Apply:
        return self._apply([fixed, varying, noise], noise.type.shape)

    def result(self, solve: Solve, xp: Any, *values: Any) -> Any:
        return self.system.solve(solve, xp, Goal.DRAWS, *values)


class Root(GaussianOp):
    """The triangular root of each precision: ``(entries,), (n, factors) -> (n, cells)``.

    `Plan.root` describes its cells.
    """

    batched_inputs = ()

    def make_node(self, fixed: Any, varying: Any) -> Apply:
        return self._apply([fixed, varying], (None, None))

    def result(self, solve: Solve, xp: Any, *values: Any) -> Any:
        return self.system.solve(solve, xp, Goal.ROOT, *values)


class Substitution(KernelOp):
    """As `Draws`, from a known `Root`: ``(n, cells), (n * k, unknowns) -> (n * k, unknowns)``.

    If `transposed`, it takes gradients in the unknowns to those in the noise.
    """

    __props__ = ("system", "transposed")
    source = "gaussian.cpp"

    def __init__(self, system: System, transposed: bool) -> None:
        self.system, self.transposed = system, transposed

    def array_form(self, node: Apply, arrays: Arrays) -> NodeFunction:
        return partial(substitute, Staged(self.system.plan()[0], arrays), self.transposed)

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        fronts = self.system.plan()[0].fronts
        return lambda roots, x: kernel.substitute(fronts, roots, x, self.transposed)
