"""Data or limits that were rounded to float32 or float16 still meet the point that they stand for.

The datum ``float32(0.7)`` lies just below a limit of 0.7, and would count as uncensored.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aeppl_sigma.backend.gaps import parts_of
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import as_float, leaves
from aeppl_sigma.backend.numpy_ops import Narrow
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.model.laws import Censored, Choice, Law, PointMass
from aeppl_sigma.model.laws.composite import Composite
from aeppl_sigma.model.laws.patterns import CLIPS, is_scalar, literal
from aeppl_sigma.model.laws.special import is_whole
from aeppl_sigma.model.laws.transformed import Transformed
from aeppl_sigma.model.reader.flat import is_draw, unless_drawn

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.elemwise import Elemwise
from aesara.tensor.var import TensorVariable as Tensor

FULL = 64
_PARTS = 16  # multiples of one in so many are round numbers


def bits_of(value: Any) -> int:
    """The width of the narrowest floats in a number, an array, a tensor or nested lists."""
    if isinstance(value, (list, tuple)):
        dtypes = {getattr(part, "dtype", None) for part in parts_of(value)}
    else:
        dtypes = {*value.dtypes} if hasattr(value, "columns") else {getattr(value, "dtype", None)}
    names = "".join(map(str, dtypes))
    return 16 if "loat16" in names else 32 if "loat32" in names else FULL


def narrow_keys(values: Mapping[Any, Any]) -> dict[Any, int]:
    """The bits of each narrow value. Symbolic data are as narrow as the inputs that they read."""
    narrow = {key: bits for key, value in values.items() if (bits := bits_of(value)) < FULL}
    for key, value in values.items():
        for leaf in leaves([value]) if narrow and isinstance(value, Variable) else ():
            if bits := narrow.get(leaf, narrow.get(leaf.name, 0)):
                narrow[key] = bits
    return narrow


def bits_for(key: Variable, given: Mapping[Any, int]) -> int:
    """The narrowest float width in an observed variable's limits and states, `given` inputs too."""

    def own(v: Variable) -> int:
        single = isinstance(v, Constant) and not v.ndim and v.dtype == "float32"
        if single and float(str(v.data)) == float(v.data):
            return FULL  # Aesara narrows a literal such as 0.5, which loses nothing
        leaf = v.owner is None or isinstance(maker(v), aes.Cast)
        return min(bits_of(v), given.get(v, given.get(v.name, FULL))) if leaf else FULL

    operands = [key, *(arguments(key) if is_draw(key) else ())]
    for v in postorder([key], unless_drawn):
        operands += arguments(v) if isinstance(maker(v), (*CLIPS, aes.Switch)) else ()
    widths = [FULL]
    for operand in operands:
        floats = list(filter(is_real, postorder([operand], unless_drawn)))
        # A narrow covariate of a continuous operand says nothing about its limits.
        if bits_of(operand) < FULL or not any(map(is_draw, floats)):
            widths += map(own, floats)
    return min(widths)


def snapped(law: Law, data: Tensor, bits: int, usable: Callable[[Tensor], bool]) -> Tensor:
    """`data`, on the point mass or the bound that each was rounded from, if that is `usable`."""
    result, support = data, law.support()
    if bits >= np.finfo(data.dtype).bits:
        # Nothing is narrow any more, but its digits may tell that it was.
        for point in filter(usable, () if law.discrete else _atoms(law, data)):
            if (known := literal(point)) is None or (known * _PARTS % 1 != 0).any():
                widened = _was_widened(data) | _was_widened(point)
                result = at.switch(widened & _is_near(data, point, 32), point, result)
        return result
    for point in filter(usable, _atoms(law, data)):
        result = at.switch(_is_near(data, point, bits, law.discrete), point, result)
    for bound, beyond in (support.lower, at.lt), (support.upper, at.gt):
        if bound is not None and not law.discrete and not is_scalar(bound, 0) and usable(bound):
            result = at.switch(_is_near(data, bound, bits) & beyond(data, bound), bound, result)
    return result


def _was_widened(x: Tensor) -> Tensor:
    """Whether `x` fits float32 exactly, though it is no round number such as 3 or 2.5."""
    return at.eq(Elemwise(Narrow("float32"))(x), x) & ~is_whole(x * _PARTS)


def _is_near(x: Tensor, point: Tensor, bits: int, discrete: bool = False) -> Tensor:
    """Whether one of the two may be the other, rounded to so many `bits`."""
    narrow = Elemwise(Narrow(f"float{bits}"))
    near = at.eq(narrow(x), narrow(point)) & (abs(x) <= as_float(np.finfo(f"float{bits}").max))
    if discrete and bits == 32:
        # No other value is possible nearby, so allow for a few operations in single precision.
        near |= abs(x - point) <= at.minimum(abs(x) * as_float(2 * np.finfo("float32").eps), 0.25)
    return near


def _atoms(law: Law, x: Tensor) -> Iterator[Tensor]:
    """Candidates for a value near `x` that has a probability of its own."""
    if isinstance(law, PointMass):
        yield law.params[0]
    elif isinstance(law, Choice):
        states, distances = law.params[0], abs(at.shape_padright(x) - law.params[0])
        yield at.switch(distances <= distances.min(-1, keepdims=True), states, -np.inf).max(-1)
    elif isinstance(law, Transformed):
        before = law.mapping.inverse(x, *law.operands)
        whole = [at.floor(before + 0.5)] if law.base.support().kind == "integer" else []
        for point in whole or _atoms(law.base, before):
            yield law.mapping.forward(point, *law.operands)
    elif isinstance(law, Composite):
        for part in law.parts:
            yield from _atoms(part, x)
        if isinstance(law, Censored):
            yield from law.operands
