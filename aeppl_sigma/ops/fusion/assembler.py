"""Turn the steps of one pass into the words that ``c/interpreter.h`` reads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from aeppl_sigma.ops.fusion.program import IDENTITIES, Shape
from aeppl_sigma.ops.fusion.tiling import Tiling, View, Work

ELEMENTS = {"float64": 0, "float32": 1, "int64": 2, "int32": 3, "int8": 4, "uint8": 5, "bool": 5}
"""The dtypes that the kernel reads."""

_CYCLES = {
    **dict.fromkeys(["divide", "sqrt"], 6),
    **dict.fromkeys(["exp", "share", "logsumexp"], 10),
    **dict.fromkeys(["log", "log1p", "expit", "expm1", "tanh"], 20),
    **dict.fromkeys(["softplus", "log1mexp", "power", "gammaln", "digamma"], 50),
    **dict.fromkeys(["erf", "erfc", "erfcx"], 60),
    **dict.fromkeys(["sin", "cos", "arctan"], 300),
}

Steps = dict[int, tuple[Any, ...]]
"""The instructions to execute, in order, by their positions in the program."""


class Store(NamedTuple):
    """Reduce the value at this position of the program into `view`."""

    value: int
    reduction: str
    view: View
    task_step: int = 0


@lru_cache
def machine(kernel: ModuleType) -> tuple[dict[str, int], int]:
    """The opcode of each of the kernel's instructions, and the bytes in its vectors."""
    names, vector_bytes = kernel.describe()
    return {name: opcode for opcode, name in enumerate(names.split())}, vector_bytes


def work(steps: Steps, stores: Sequence[Store]) -> Work:
    """A guess at what these take."""
    names = [step[0] for step in steps.values()] + [store.reduction for store in stores]
    cycles = sum([_CYCLES.get(name, 2) for name in names])
    return Work(cycles, len(names), "logsumexp" in names, [store.view for store in stores])


def compound(steps: Steps, roots: Sequence[int], shapes: Sequence[Shape]) -> Steps:
    """`steps`, with common sequences joined into one instruction."""
    uses = Counter([*roots, *(operand for step in steps.values() for operand in step[1:])])
    steps = dict(steps)

    def private(position: int, name: str, user: int, count: int = 1) -> bool:
        found = position in steps and steps[position][0] == name
        return found and uses[position] == count and shapes[position] == shapes[user]

    for position, (name, *operands) in list(steps.items()):
        a, b = operands[0], operands[-1]
        if name == "multiply" and a == b:
            for kind, joined in (("divide", "squared_score"), ("multiply", "squared_product")):
                if private(a, kind, position, 2) and private(steps[a][1], "subtract", position):
                    _, difference, scale = steps.pop(a)
                    steps[position] = (joined, *steps.pop(difference)[1:], scale)
        elif name == "multiply" and all(private(x, "less_equal", position) for x in operands):
            for first, second in (steps[a], steps[b]), (steps[b], steps[a]):
                if first[2] == second[1]:
                    steps[position] = ("between", *first[1:], second[2])
            if steps[position][0] == "between":
                del steps[a], steps[b]
        elif name == "switch" and private(a, "less", position) and steps[a][1] == operands[1]:
            steps[position] = ("keep_below", *steps.pop(a)[1:], b)
        elif name in ("add", "subtract") and private(a, "multiply", position):
            steps[position] = (f"multiply_{name}", *steps.pop(a)[1:], b)
        elif name in ("add", "subtract") and private(b, "multiply", position):
            joined = "multiply_add" if name == "add" else "subtract_product"
            steps[position] = (joined, *steps.pop(b)[1:], a)
    return steps


def allocate(
    loads: Sequence[int], steps: Steps, roots: Sequence[int], shapes: Sequence[Shape]
) -> dict[int, int]:
    """A register for each value. Loads keep theirs from tile to tile."""
    registers = {position: index for index, position in enumerate(loads)}
    last_use = {operand: position for position, step in steps.items() for operand in step[1:]}
    free: list[int] = []
    count = len(loads)
    for position, step in steps.items():
        spent = [
            x for x in set(step[1:]) if last_use[x] == position and x in steps and x not in roots
        ]
        # An operand that is broadcast is read many times, so the result must not overwrite it.
        free += [registers[x] for x in spent if shapes[x] == shapes[position]]
        if not free:
            free.append(count)
            count += 1
        registers[position] = free.pop()
        free += [registers[x] for x in spent if shapes[x] != shapes[position]]
    return registers


def instruction_words(
    steps: Steps, registers: Mapping[int, int], opcodes: Mapping[str, int]
) -> list[int]:
    """A ``Stage::Instruction`` for each of `steps`."""
    words = []
    for position, (name, *operands) in steps.items():
        sources = [registers[operand] for operand in (*operands, operands[0], operands[0])[:3]]
        words += [opcodes[name], registers[position], *sources]
    return words


def stage_words(
    tiling: Tiling,
    loads: Mapping[int, View],
    steps: Steps,
    stores: Sequence[Store],
    registers: Mapping[int, int],
    opcodes: Mapping[str, int],
) -> list[int]:
    """A ``Stage`` from ``n_loops`` on, with its loops, loads, instructions and stores."""
    loops = tiling.loops
    words = [len(loops), tiling.row, tiling.column, tiling.split, tiling.tasks]
    words += [len(loads), len(steps), len(stores), max(registers.values()) + 1]
    for loop in loops:
        words += [loop.extent, loop.block]
    for position, view in loads.items():
        strides = [loop.stride(view) for loop in loops]
        last = sum([max(0, stride * (loop.extent - 1)) for stride, loop in zip(strides, loops)])
        end = view.offset + last + view.itemsize
        words += [view.array, view.offset, registers[position], ELEMENTS[view.dtype], end, *strides]
    words += instruction_words(steps, registers, opcodes)
    for value, reduction, view, task_step in stores:
        kind = list(IDENTITIES).index(reduction)
        words += [view.array, view.offset, registers[value], kind, task_step]
        words += [loop.stride(view) for loop in loops]
    return words
