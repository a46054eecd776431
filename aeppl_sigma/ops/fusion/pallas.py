"""A fused log-sum-exp as one Pallas kernel for a GPU, where XLA would compute the lattice twice.

Each thread owns an entry of one axis, the lanes, and walks along a summed one with a running
maximum. Threads share nothing. All that does not vary along both axes is left to XLA, and so is
the sum of the threads' results.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from aeppl_sigma.ops.arrays_gpu import by_platform
from aeppl_sigma.ops.arrays_jax import JAX, enable_x64
from aeppl_sigma.ops.fusion.arrays import ArrayRunner, functions
from aeppl_sigma.ops.fusion.program import Output, Program, ProgramShapes, Shape, needed, operands

import jax
import jax.numpy as jnp
import numpy as np

LANES = 128
"""The threads of a block."""

BLOCKS = 4096
"""So many blocks fill a GPU. With fewer, the summed axis is split among more of them."""

FEWEST_STEPS = 32
"""The shortest walk that pays."""

FEWEST_CELLS, MOST_RESULTS = 1 << 22, 1 << 27

UNSUPPORTED = {"sign", "floor", "power", "expm1", "log1mexp", "arctan"}
UNSUPPORTED |= {"gammaln", "digamma", "erf", "erfc", "erfcx"}
"""The instructions that a kernel cannot run in every cell."""


def _log1p(x: Any) -> Any:
    """The rounding of 1 + x is undone by the ratio."""
    y = 1 + x
    return jnp.where((y == 1) | (y == np.inf), x, jnp.log(y) * (x / (y - 1)))


_FUNCTIONS = functions(jnp, JAX.special) | {
    "log1p": _log1p,
    "softplus": lambda x: jnp.maximum(x, 0) + _log1p(jnp.exp(-abs(x))),
    "expit": lambda x: 1 / (1 + jnp.exp(-x)),
}


class PallasRunner(ArrayRunner):
    """Gives each large log-sum-exp to a kernel, and all else to `ArrayRunner`."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, JAX)
        self._in_kernel = ArrayRunner(program, JAX)
        self._in_kernel.functions = _FUNCTIONS

    def _group(
        self, shapes: ProgramShapes, cells: Shape, indices: list[int], inputs: dict
    ) -> list[Any]:
        plain, results = partial(super()._group, shapes, cells), {}
        for i in indices:
            if (plan := self._plan(shapes, i)) and is_usable():
                by_xla = lambda inputs, i=i: plain([i], inputs)[0]  # noqa: E731
                results[i] = by_platform(partial(self._log_sum, shapes, i, *plan), by_xla)(inputs)
        if rest := [i for i in indices if i not in results]:
            results |= zip(rest, plain(rest, inputs))
        return [results[i] for i in indices]

    def _plan(self, shapes: ProgramShapes, index: int) -> tuple[int, int, list[int]] | None:
        """The axes of the lanes and of the walk, and the values that the kernel reads."""
        code, output, cells = self.program.code, self.program.outputs[index], shapes.cells[index]
        size, longest = math.prod(cells), sorted(range(len(cells)), key=lambda axis: -cells[axis])
        summed = [axis for axis in longest if shapes.results[index][axis] == 1]
        if output.reduction != "logsumexp" or size <= FEWEST_CELLS or len(cells) < 2 or not summed:
            return None
        walk, spans = summed[0], dict[int, Any]()
        lanes = next(axis for axis in longest if axis != walk)
        for i in needed(code, [output.value]):
            parts = [(1,) * len(cells), *(spans[x] for x in operands(code[i]))]
            spans[i] = shapes.inputs.get(i) or np.broadcast_shapes(*parts)
        outer = {i for i, x in spans.items() if 1 in (x[lanes], x[walk]) or i in shapes.inputs}
        order = needed(code, [output.value], outer)
        given = [i for i in order if i in outer]
        is_wide = cells[walk] >= FEWEST_STEPS and 2 * cells[lanes] > LANES
        # A stored table is read at the speed of memory anyway.
        is_lean = all(math.prod(spans[i]) <= min(size / 8, MOST_RESULTS) for i in given)
        runs = UNSUPPORTED.isdisjoint(code[i][0] for i in order if i not in outer)
        fits = is_wide and is_lean and runs and size / cells[walk] <= MOST_RESULTS
        return (lanes, walk, given) if fits else None

    def _log_sum(
        self, shapes: ProgramShapes, index: int, lanes: int, walk: int, given: list, inputs: dict
    ) -> Any:
        from jax.experimental import pallas
        from jax.experimental.pallas import mosaic_gpu

        code, cells = self.program.code, shapes.cells[index]
        root = self.program.outputs[index].value
        rest = [axis for axis in range(len(cells)) if axis not in (lanes, walk)]
        grid = [*(cells[axis] for axis in rest), 1, -(-cells[lanes] // LANES)]
        steps = max(FEWEST_STEPS, -(-cells[walk] * math.prod(grid) // BLOCKS))
        grid[-2], axes = -(-cells[walk] // steps), [*rest, walk, lanes]
        known = self._values(needed(code, given), inputs, set(given))
        for i in given:
            x = known[i].reshape(known[i].shape or [1] * len(cells)).transpose(axes)
            padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES * (x.shape[-1] > 1))]
            known[i] = jnp.pad(x, padding)
        order = needed(code, [root], given)
        layouts, dtype = [known[i].shape for i in given], np.dtype(self.program.dtype)

        def kernel(*refs: Any) -> None:
            block, place = jax.lax.axis_index("block"), []
            for axis, count in enumerate(grid):
                place.append(jax.lax.rem(jax.lax.div(block, _int(grid[axis + 1 :])), _int([count])))
            first = place[-2] * steps

            def load(ref: Any, shape: Shape, t: Any) -> Any:
                where = enumerate([*place[:-2], t, place[-1] * LANES])
                start = sum((i * _int(shape[a + 1 :]) for a, i in where if shape[a] > 1), _int([0]))
                if shape[-1] > 1:
                    return ref[pallas.ds(start, LANES)]
                return jnp.full(LANES, ref[start])

            def advance(t: Any, state: Any) -> Any:
                values = fixed | {i: load(ref, s, t) for i, ref, s in read if s[-2] > 1}
                x, (peak, total) = self._in_kernel._values(order, values, {root})[root], state
                ratio = jnp.where(x == peak, 1, jnp.exp(-abs(x - peak)))
                return jnp.maximum(x, peak), jnp.where(x > peak, total * ratio + 1, total + ratio)

            read = list(zip(given, refs, layouts))
            fixed = {i: load(ref, s, first) for i, ref, s in read if s[-2] == 1}
            start = jnp.full(LANES, np.finfo(dtype).min), jnp.zeros(LANES, dtype)
            end = jnp.minimum(first + steps, cells[walk])
            peak, total = jax.lax.fori_loop(first, end, advance, start)
            refs[-1][pallas.ds(block * LANES, LANES)] = peak + jnp.log(total)

        blocks = math.prod(grid)
        out = jax.ShapeDtypeStruct((blocks * LANES,), dtype)
        run = mosaic_gpu.kernel(kernel, out_type=out, grid=(blocks,), grid_names=("block",))
        sums = run(*(known[i].ravel() for i in given)).reshape(*grid[:-1], -1)[..., : cells[lanes]]
        return self.reduce("logsumexp", sums.transpose(np.argsort(axes)), shapes.results[index])


def _int(factors: Any) -> Any:
    return np.int32(math.prod(factors))


@cache
def is_usable() -> bool:
    """Whether this JAX builds kernels for this GPU. A trial tells, as both must be recent."""
    if jax.default_backend() != "gpu" or jax.__version_info__ < (0, 12):
        return False
    with ThreadPoolExecutor(1) as outside_any_trace:
        trial = outside_any_trace.submit(_passes_trial)
    return trial.exception() is None and trial.result()


def _passes_trial() -> bool:
    code = ("input", 0, (0,)), ("input", 1, (1,)), ("multiply", 0, 1)
    program = Program(code, (Output(2, "logsumexp", (0,), (0, 1)),), 2, "float64")
    x, y = np.linspace(-3, 3, 200), np.linspace(0, 9, 70)
    plan = ProgramShapes(program, [x.shape, y.shape]), 0, 0, 1, [0, 1]
    with enable_x64(True):
        found = jax.jit(partial(PallasRunner(program)._log_sum, *plan))({0: x[:, None], 1: y[None]})
    return np.allclose(np.ravel(found), np.logaddexp.reduce(np.outer(x, y), 1), 1e-12, 1e-12)
