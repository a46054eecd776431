"""Skip the branches for huge numbers, on the bet that there are none.

A `switch` computes both its branches. So a program that tests ``x > huge()`` is first run as if
that were false everywhere, and again in full only if it was not.
"""

from functools import lru_cache
from typing import Any

from aeppl_sigma.ops.fusion.program import Output, Program, needed

import numpy as np

_ZERO = ("constant", (0.0).hex())


def huge(dtype: str) -> float:
    """About 50,000 in float64, where the direct formula of a log mass loses the tenth decimal."""
    return float(np.float32(float(np.finfo(dtype).eps) ** -0.3))


@lru_cache(maxsize=1024)
def without_huge(program: Program) -> Program | None:
    """The program for ordinary numbers, if it differs. Its further outputs count the others."""
    limit = ("constant", huge(program.dtype).hex())
    if limit not in program.code:
        return None
    code: list[tuple[Any, ...]] = [_ZERO]
    new: list[int] = []
    tests = []
    for name, *old in program.code:
        leaf = name in ("input", "constant")
        step = (name, *(old if leaf else (new[position] for position in old)))
        same = 0 if step == _ZERO else None if leaf else _shortcut(code, *step)
        if same is None:
            same = len(code)
            code.append(step)
        if name == "less" and code[step[1]] == limit:
            inputs = tuple(p for p in needed(code, [same]) if code[p][0] == "input")
            tests.append(Output(same, "sum", (), inputs))
            same = 0
        new.append(same)

    def moved(positions: Any) -> Any:
        return positions and tuple(new[position] for position in positions)

    outputs = [
        x._replace(
            value=new[x.value], frame=moved(x.frame), like=moved(x.like), extra=moved(x.extra)
        )
        for x in program.outputs
    ]
    return program._replace(code=tuple(code), outputs=(*outputs, *tests)) if tests else None


def _shortcut(code: list[tuple[Any, ...]], name: str, *operands: int) -> int | None:
    """The position that has an instruction's value already, given that position 0 holds zero."""
    a, b = operands[0], operands[-1]
    if name == "switch":
        return b if not a or operands[1] == b else None
    if name in ("add", "subtract") and not b:
        return a
    if name == "add" and not a:
        return b
    by_constant = name in ("multiply", "divide") and code[b][0] == "constant"
    finite = by_constant and 0 < abs(float.fromhex(code[b][1])) < np.inf
    return 0 if not a and (finite or name in ("negative", "scale", "shrink")) else None
