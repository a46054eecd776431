"""The two ways in which fitting loops run: step by step on arrays, or traced by JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.ops import compile_graph

import numpy as np
from aesara.graph.basic import Variable

Arrays = list[Any]
RowStep = Callable[[Arrays, Arrays], tuple[Arrays, Any]]
"""From what is fixed and a state, both by rows, to a new state and which rows are done."""


@dataclass(frozen=True)
class Host:
    """Loops in Python on NumPy arrays, with the graphs running on `device`."""

    device: str = "cpu"
    traced = False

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

    def iterate(self, step: RowStep, fixed: Arrays, state: Arrays, rounds: int) -> Arrays:
        """Apply `step` to each row until it is done, at most `rounds` times."""
        state = [np.array(x) for x in state]
        active, current = np.arange(len(state[0])), state
        with np.errstate(all="ignore"):
            for _ in range(rounds):
                current, done = step(fixed, current)
                for whole, part in zip(state, current):
                    whole[active] = part
                if done.all():
                    break
                if done.any():
                    active = active[~done]
                    fixed, current = [x[~done] for x in fixed], [x[~done] for x in current]
        return state


@dataclass(frozen=True)
class Traced:
    """Loops inside a JAX trace. Gradients do not pass through them."""

    traced = True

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

    def iterate(self, step: RowStep, fixed: Arrays, state: Arrays, rounds: int) -> Arrays:
        """As `Host.iterate`."""
        import jax

        def advance(carry: Any) -> Any:
            count, done, old = carry
            new, finished = step(fixed, old)
            kept = [self.xp.where(done, a.T, b.T).T.astype(a.dtype) for a, b in zip(old, new)]
            return count + 1, done | finished, kept

        start = (0, self.xp.zeros(len(state[0]), bool), [self.xp.asarray(x) for x in state])
        return jax.lax.while_loop(lambda c: (c[0] < rounds) & ~c[1].all(), advance, start)[2]


Backend = Host | Traced
