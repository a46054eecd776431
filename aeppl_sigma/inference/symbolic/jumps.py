"""Where a density jumps in a continuous latent, and whether an input moves that place.

A gradient that is taken particle by particle misses the mass that crosses a jump. So particles
must not move across one, and an input that moves the jump itself has no gradient here.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.inference.density.backends import Arrays
from aeppl_sigma.inference.density.core import Core, Dependence, summands
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.model.laws.base import Law
from aeppl_sigma.model.laws.mixtures import Mixture
from aeppl_sigma.model.laws.transformed import Transformed
from aeppl_sigma.ops.recurrence import Recurrence

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.shape import Shape, Shape_i
from aesara.tensor.var import TensorVariable

_ROUNDINGS = (aes.Floor, aes.Ceil, aes.Trunc, aes.RoundHalfToEven, aes.RoundHalfAwayFromZero)
_SEGMENTS = 32
_LEAST_HEIGHT = 1e-3
"""A jump is ignored where the density is below this share of its peak."""


def steps_in(layout: Layout) -> list[TensorVariable]:
    """The step functions of continuous latents at which the density may jump, on the lattice."""
    core = layout.core

    def lifted() -> list[TensorVariable]:
        steps = _steps(list(_expressions(core)), {site.latent for site in core.continuous})
        on_lattice = {site.latent for site in core.sites}
        return [layout.lifter(x).value for x in steps if core.reads(x) <= on_lattice]

    return layout.memo("steps", lifted)


def _moving_steps(layout: Layout, wrt: Sequence[int]) -> list[TensorVariable]:
    reads = Dependence(layout.core.model.inputs[position] for position in wrt)
    return layout.memo(("moving steps", wrt), lambda: list(filter(reads, steps_in(layout))))


def has_fixed_steps(layout: Layout, wrt: Sequence[int]) -> bool:
    """Whether some step reads none of the inputs at the positions `wrt`."""
    return len(_moving_steps(layout, wrt)) < len(steps_in(layout))


def inputs_in_likelihood(core: Core, wrt: Sequence[int]) -> list[int]:
    """The positions in `wrt` of inputs that share parameters or a potential with particles.

    Only those can move a step. The others, like a latent's own mean, act through smooth formulas.
    """

    def find() -> list[int]:
        latents = dict(zip((site.latent for site in core.continuous), core.continuous_values))
        groups = [[x] for term in core.model.terms for x in summands(term.log_values)]
        for site in core.model.sites:
            if site not in core.predicted:
                groups.append([*site.law.params, *[site.value] * site.observed])
        reads, found = Dependence(core.model.inputs), set[Variable]()
        for group in groups:
            if particles := [latents[x] for x in core.reads(*group) if x in latents]:
                found |= reads(*group, *particles)
        return [position for position in wrt if core.model.inputs[position] in found]

    return core.memo(("in likelihood", wrt), find)


def _steps(expressions: list[Variable], smooth: set[Any]) -> list[TensorVariable]:
    """The parts of `expressions` that turn what varies smoothly into whole numbers."""
    steps, nodes = [], toposort(expressions)
    used = {*expressions, *(x for node in nodes for x in node.inputs)}
    for node in nodes:
        if smooth.isdisjoint(node.inputs) or isinstance(node.op, (Shape, Shape_i)):
            continue
        op = getattr(node.op, "scalar_op", None)
        if isinstance(op, aes.Mod):
            steps.append(at.floor(node.inputs[0] / node.inputs[1]))
        if isinstance(node.op, Recurrence):
            steps += _steps_of_scan(node)
        for y in node.outputs:
            if is_real(y) and not isinstance(op, (*_ROUNDINGS, aes.FloorDivide, aes.Sgn)):
                smooth.add(y)
            elif y in used and isinstance(y, TensorVariable):
                steps.append(y)
    return steps


def _steps_of_scan(node: Apply) -> list[TensorVariable]:
    """The sum of the steps in the body of a `Recurrence`, as one more carry, if there are any."""
    op = node.op
    steps = _steps(op.updates, set(filter(is_real, [*op.carries, *op.operands])))
    if not steps:
        return []
    total = _level(as_float(x).sum() for x in steps)
    longer = Recurrence(op.length, [total.type(), *op.carries], op.operands, [total, *op.updates])
    return [longer(as_float(0), *node.inputs)[0]]


def _level(steps: Iterable[TensorVariable]) -> TensorVariable:
    """Their sum with unequal weights, so that ``x > c`` and ``x <= c`` do not cancel."""
    return at.add(*(x * as_float(np.sqrt(np.pi + i)) for i, x in enumerate(steps)))


def _expressions(core: Core) -> Iterator[TensorVariable]:
    """The user's expressions, and the densities that have an edge. Other formulas never jump."""
    continuous = {site.latent for site in core.continuous}

    def vary(*expressions: TensorVariable) -> bool:
        return not continuous.isdisjoint(core.reads(*expressions))

    def has_edge(law: Law, value_varies: bool, may_leave_support: bool) -> bool:
        if law.discrete:
            return False
        if may_leave_support:
            support = law.support()
            bounds = [x for x in (support.lower, support.upper) if x is not None]
            if bounds and (value_varies or vary(*bounds)):
                return True
        value_varies |= isinstance(law, Transformed) and vary(*law.operands)
        parts = getattr(law, "parts", ())
        return any(has_edge(part, value_varies, isinstance(law, Mixture)) for part in parts)

    yield from (term.log_values for term in core.model.terms)
    for site in core.model.sites:
        if site not in core.predicted:
            yield from (site.value, *site.law.params)
            own = core.coordinates(site) if site.latent in continuous else None
            unconstrained = site.observed or (own is not None and own.value is own.free)
            if has_edge(site.law, site.gaps is None and vary(site.value), unconstrained):
                yield core.log_density(site)


def moves_a_jump(density: Density, rows: Arrays, wrt: Sequence[int], seed: int) -> list[Any]:
    """For the input at each position in `wrt`: whether it moves a jump that has weight.

    Not every step is a jump: ``switch(x > c, x - c, 0)`` is continuous. So bisection between
    neighbouring `rows` closes in on steps, and the density is compared on their two sides.
    """
    layout, xp, limits = density.layout, density.backend.xp, np.finfo(float_dtype())
    if not (steps := _moving_steps(layout, wrt)):
        return [False] * len(wrt)
    sums = (as_float(x).sum(list(range(1, x.ndim))) for x in steps)
    program = density.program(("steps", wrt), lambda: [_level(sums)])

    def level(rows: Arrays, on: Density = density) -> Any:
        """A number for each row, which changes when a particle crosses a step."""
        return on.each_row(program, rows)[0]

    def log_density(rows: Arrays) -> Any:
        return density.each_row(density.value_program, rows)[0]

    def choose(first: Any, these: Arrays, others: Arrays) -> Arrays:
        return [xp.where(first[:, None], a, b) for a, b in zip(these, others)]

    def halve(start: Arrays, ends: Arrays) -> tuple[Arrays, Any]:
        near, far = ends[: len(rows)], ends[len(rows) :]
        middle = [(a + b) / 2 for a, b in zip(near, far)]
        same = level(middle) == start[0]
        return [*choose(same, middle, near), *choose(same, far, middle)], start[1]

    rng = np.random.default_rng([seed, 2])
    rows = [x[np.linspace(0, len(x) - 1, _SEGMENTS + 1).astype(int)] for x in rows]
    for i in range(1, len(rows), 2):  # local particles cross steps when their centres are shifted
        rows[i] = rows[i] + rows[i + 1] * rng.uniform(-1, 1, rows[i].shape).astype(limits.dtype)
    heights = xp.nan_to_num(log_density(rows), nan=-np.inf)
    left, right, falls = [x[:-1] for x in rows], [x[1:] for x in rows], heights[:-1] > heights[1:]
    near, far = choose(falls, left, right), choose(falls, right, left)
    start = [level(near), level(near) == level(far)]
    rounds = 3 * limits.nmant // 4
    ends = density.backend.iterate(halve, start, [*near, *far], rounds)
    near, far = ends[: len(rows)], ends[len(rows) :]

    a, b = log_density(near), log_density(far)
    top = xp.maximum(a, b)
    jumps = ~start[1] & (abs(a - b) > 0.5 ** (rounds / 2) + 64 * limits.eps * abs(top))
    jumps &= top > heights.max() + np.log(_LEAST_HEIGHT)
    found = []
    for position in wrt:
        values, x = list(density.values), density.values[position]
        nudge = limits.eps**0.25 * rng.uniform(0.5, 1, x.shape) * (1 + abs(x))
        values[position] = xp.asarray(x + nudge, x.dtype)
        nudged = Density(layout, values, density.backend, density.grids)
        moved = (level(near, nudged) != level(near)) | (level(far, nudged) != level(far))
        found.append((jumps & moved).any())
    return found
