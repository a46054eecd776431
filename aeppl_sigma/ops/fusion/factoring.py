"""Take work out of a reduction, by the distributive law."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from aeppl_sigma.ops.fusion.program import Shape, needed
from aeppl_sigma.ops.fusion.values import Values

import numpy as np

Wrap = Callable[[int], int]
"""From the reduced core to the result."""


def constant_along_sum(values: Values, position: int, result: Shape) -> bool:
    return all(n <= kept for n, kept in zip(values.shapes[position], result))


def addends(values: Values, root: int) -> list[int]:
    """The log factors of a total, largest first."""
    found, stack = list[int](), [root]
    while stack and len(found) + len(stack) < 32:
        position = stack.pop()
        if values.code[position][0] == "logadd":
            stack.extend(values.code[position][1:])
        else:
            found.append(position)
    return sorted(found + stack, key=values.size, reverse=True)


def logadd(values: Values, positions: Sequence[int]) -> int:
    """The total of log factors, given largest first. The small ones meet first."""
    return reduce(partial(values.apply, "logadd"), reversed(positions))


def peel(values: Values, root: int, reduction: str, result: Shape) -> tuple[int, Wrap | None]:
    """What must stay inside a reduction to this shape, and how to finish it if that is not all."""
    if reduction == "sum":
        return _peel_factors(values, root, result)
    parts = addends(values, root)
    outside = [part for part in parts if constant_along_sum(values, part, result)]
    inside = [part for part in parts if part not in outside]
    if reduction == "logadd" or not outside or not inside:
        return root, None
    return logadd(values, inside), lambda core: logadd(values, [core, *outside])


def _peel_factors(values: Values, core: int, result: Shape) -> tuple[int, Wrap | None]:
    steps = []
    while True:
        name, *operands = values.code[core]
        if name in ("multiply", "scale") and constant_along_sum(values, operands[0], result):
            operands.reverse()
        if name not in ("negative", "multiply", "scale", "divide", "shrink"):
            break
        if not all(constant_along_sum(values, factor, result) for factor in operands[1:]):
            break
        core = operands[0]
        steps.append((name, operands[1:]))

    def wrap(total: int) -> int:
        for name, factors in reversed(steps):
            total = values.apply(name, total, *factors)
        return total

    return core, wrap if steps else None


def two_tables(values: Values, root: int, cells: Shape) -> tuple[int, int] | None:
    """A total as the sum of two tables, if both are much smaller than it: a matrix product."""
    first, *others = addends(values, root)
    groups: tuple[list[int], list[int]] = ([first], [])

    def size(group: Sequence[int]) -> int:
        return math.prod(np.broadcast_shapes(*(values.shapes[p] for p in group)))

    for part in others:
        min(groups, key=lambda group: size([*group, part]) - size(group)).append(part)
    count, sizes = math.prod(cells), map(size, groups)
    if groups[1] and all(n * 8 <= count and values.affordable(n, count) for n in sizes):
        return logadd(values, groups[0]), logadd(values, groups[1])
    return None


def by_size(values: Values, root: int) -> tuple[list[int], dict[Shape, list[int]]]:
    """The large addends of a total, and its small ones by shape. It needs those to be finite.

    A `switch` on a small condition gives its large branch, and a small addend that is else NaN.
    """
    cells, new, small = values.size(root), dict[int, int](), []
    constants = values.constant(0.0), values.constant(math.nan)

    def is_small(x: int) -> bool:
        return values.size(x) * 16 <= cells and values.affordable(values.size(x), cells)

    for x in (x for x in needed(values.code, [root], values.stored) if x not in values.stored):
        name, operands = values.code[x][0], [new.get(y, y) for y in values.code[x][1:]]
        if name == "switch" and is_small(operands[0]) and sum(map(is_small, operands)) == 2:
            new[x] = max(operands, key=values.size)
            marks = constants if new[x] == operands[1] else constants[::-1]
            small.append(values.apply(name, operands[0], *marks))
        elif not is_small(x):
            new[x] = values.apply(name, *operands)
    large = [new.get(root, root)]
    while (step := values.code[large[0]])[0] in ("logadd", "add", "subtract"):
        name, a, b = step
        a, b = (b, a) if is_small(a) and name != "subtract" else (a, b)
        if not is_small(b):
            if name == "add" and values.code[a][0] == values.code[b][0] == "multiply":
                large = [a, b]  # so that each joins an addition
            break
        large = [a]
        small.append(values.apply("negative", b) if name == "subtract" else b)
    shapes = sorted({values.shapes[x] for x in small})
    return large, {shape: [x for x in small if values.shapes[x] == shape] for shape in shapes}
