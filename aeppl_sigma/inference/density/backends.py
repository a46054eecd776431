"""The ways in which fitting loops run: step by step on arrays, or traced by JAX.

A *stage* is a function that serves both. On a device, `Host.run` or `Host.run_on` makes one program
of it, in which `OnDevice` takes the place of each `Host`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.loops import TRACE, Compiled
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.arrays import NUMPY

import numpy as np
from aesara.graph.basic import Variable

Arrays = list[Any]
RowStep = Callable[[Arrays, Arrays], tuple[Arrays, Any]]
"""From what is fixed and a state, both by rows, to a new state and which rows are done."""


class Staged:
    """An object that a stage may take. It never changes the arrays that it holds.

    Its arrays and floats are the arguments of the compiled program, also within lists, tuples and
    other such objects. Any other value must be hashable, and a new one means a new program.
    """

    def staged(self) -> dict[str, Any]:
        """The attributes that it has within a stage."""
        return vars(self)


@dataclass(frozen=True)
class Host:
    """Loops in Python on NumPy arrays, with the graphs and whole stages running on `device`."""

    device: str = "cpu"
    traced = False
    loop_while = NUMPY.loop_while

    @property
    def has_stages(self) -> bool:
        return self.device != "cpu"

    def run(self, memo: Memo, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(*arguments)``. On a device that is one program, which `memo` keeps."""
        if not self.has_stages:
            return function(*arguments)
        from aeppl_sigma.inference.density.stages import run

        return run(self.device, memo, function, arguments)

    def run_on(self, holders: Sequence[Any], function: Callable[[], Any]) -> Any:
        """``function()``, which may change what is `moving` in the `holders`. See `loops`."""
        if not self.has_stages:
            return function()
        from aeppl_sigma.inference.density.stages import run_on

        return run_on(self.device, holders, function)

    def fetch(self, results: Any) -> Any:
        """Those of `run`, which stay on the device until then."""
        if not self.has_stages:
            return results
        from aeppl_sigma.inference.density.stages import fetched

        return fetched(results)

    @property
    def xp(self) -> Any:
        return np

    def compile(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Any:
        return compile_graph(inputs, outputs, self.device)

    def resident(self, arrays: Sequence[Any]) -> Arrays:
        """`arrays` on the device, so that no later call copies them there."""
        if self.device == "cpu":
            return list(arrays)
        from aeppl_sigma.ops.jax.devices import put_on

        return put_on(self.device, arrays)

    def row_count(self, count: int, cells: float) -> int:
        """At least `count`, and one of a few numbers: each takes new plans or a compilation."""
        cheap, step = (2e4, 1) if self.device == "cpu" else (1e6, 2)
        least = min(int(cheap / cells), 16**step)
        bits = (max(count, least) - 1).bit_length()
        return 1 << (bits + bits % step if cells * count < 10 * cheap else bits)

    def only_if(self, condition: Any, test: Callable[..., Any], *arguments: Any) -> Any:
        """Whether both `condition` and the `test` hold. The test runs only if needed."""
        return condition and test(*arguments)

    def iterate(
        self, step: RowStep, fixed: Arrays, state: Arrays, rounds: int, done: Any = None
    ) -> Arrays:
        """Apply `step` to each row until it is `done`, at most `rounds` times."""
        state = [np.array(x) for x in state]
        active, current = np.arange(len(state[0])), state
        done = np.zeros(len(active), bool) if done is None else done
        with np.errstate(all="ignore"):
            for _ in range(rounds):
                if done.all():
                    break
                if done.any():
                    active = active[~done]
                    fixed, current = [x[~done] for x in fixed], [x[~done] for x in current]
                current, done = step(fixed, current)
                for whole, part in zip(state, current):
                    whole[active] = part
        return state


@dataclass(frozen=True)
class Traced:
    """Loops inside a JAX trace. Gradients do not pass through them."""

    traced, has_stages = True, False

    @property
    def xp(self) -> Any:
        import jax.numpy

        return jax.numpy

    def compile(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Any:
        from aeppl_sigma.ops.jax import jax_function

        return jax_function(inputs, outputs)

    def resident(self, arrays: Sequence[Any]) -> Arrays:
        return list(arrays)

    def row_count(self, count: int, cells: float) -> int:
        return count

    def only_if(self, condition: Any, test: Callable[..., Any], *arguments: Any) -> Any:
        import jax

        return jax.lax.cond(condition, lambda: test(*arguments), lambda: self.xp.asarray(False))

    def run(self, memo: Memo, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def fetch(self, results: Any) -> Any:
        return results

    def loop_while(self, holds: Callable, step: Callable, state: Any) -> Any:
        import jax

        return jax.lax.while_loop(holds, step, state)

    def iterate(
        self, step: RowStep, fixed: Arrays, state: Arrays, rounds: int, done: Any = None
    ) -> Arrays:
        """As `Host.iterate`. If some rows are `done` already, a step takes only a few others."""
        xp, count = self.xp, len(state[0])
        fixed, state = ([xp.asarray(x) for x in own] for own in (fixed, state))

        def advance(carry: Any) -> Any:
            left, whole = carry
            own = slice(None) if done is None else xp.argsort(left == 0)[: max(count // 8, 1)]
            old, is_done = [x[own] for x in whole], left[own] == 0
            new, finished = step([x[own] for x in fixed], old)
            kept = [xp.where(is_done, a.T, b.T).T.astype(a.dtype) for a, b in zip(old, new)]
            left = left.at[own].set(xp.where(is_done | finished, 0, left[own] - 1))
            return left, [x.at[own].set(part) for x, part in zip(whole, kept)]

        start = xp.full(count, rounds, int) * (True if done is None else ~done), state
        return self.loop_while(lambda carry: carry[0].any(), advance, start)[1]


@dataclass(frozen=True)
class OnDevice(Traced):
    """Loops inside a stage. A check of a graph that fails is raised when the stage has ended."""

    def compile(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Any:
        return Compiled(inputs, outputs)

    def loop_while(self, holds: Callable, step: Callable, state: Any) -> Any:
        return TRACE.get().loop_while(holds, step, state)


Backend = Host | Traced
