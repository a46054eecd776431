"""Taking users' values as tensors, and evaluating tensors without waiting for a compiler."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from aeppl_sigma.backend.evaluator import evaluate, toposort
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import as_float, constant, float_dtype, leaves, replace
from aeppl_sigma.errors import MessageError
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorConstant, TensorVariable

_WORTH_FUSING = 100_000
# Remembering these keeps a long chain of operations from being walked again at every step.
_SYMBOLIC: WeakSet[Variable] = WeakSet()
# The copies that constants have on a device, for as long as those constants live.
_RESIDENT: WeakKeyDictionary[Variable, tuple[str, Any]] = WeakKeyDictionary()


def as_tensor(value: Any, what: str, keep_integers: bool = False) -> TensorVariable:
    """`value` as a floating tensor, or an int64 one. Arrays are copied."""
    if isinstance(value, list | tuple) and any(isinstance(item, Variable) for item in value):
        value = at.stack([as_tensor(item, what, keep_integers) for item in value])
    if not isinstance(value, Variable):
        array = _as_array(value, what)
        integers = keep_integers and array.dtype.kind != "f"
        return constant(array.astype("int64" if integers else float_dtype()))
    if not isinstance(value.type, TensorType) or np.dtype(value.dtype).kind not in "biuf":
        raise MessageError(f"Expected real numbers for {what}, got a variable of {value.type}.")
    if keep_integers and np.dtype(value.dtype).kind != "f":
        return at.cast(value, "int64")
    return as_float(value)


def _as_array(value: Any, what: str) -> np.ndarray:
    if np.ma.is_masked(value):
        raise MessageError(f"Expected a number in every entry of {what}, got masked ones.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise MessageError(f"Expected a rectangular array for {what}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise MessageError(f"Expected real numbers for {what}, got {type(value).__name__}.")
    return array


def is_constant(tensor: Variable) -> bool:
    """Whether `tensor` is computed from constants alone."""
    stack, seen = [tensor], {tensor}
    while stack:
        variable = stack.pop()
        parents = variable.owner.inputs if variable.owner else ()
        free = variable.owner is None and not isinstance(variable, Constant)
        if free or any(parent in _SYMBOLIC for parent in parents):
            _SYMBOLIC.add(tensor)
            return False
        stack.extend(parent for parent in parents if parent not in seen)
        seen.update(parents)
    return True


def fold(tensor: TensorVariable) -> TensorVariable:
    """`tensor` as a constant if it is computed from constants, and otherwise as it is."""
    if tensor.owner is None or not is_constant(tensor):
        return tensor
    large = any(np.size(leaf.data) > _WORTH_FUSING for leaf in leaves([tensor]))
    if large or any(isinstance(node.op, KernelOp) for node in toposort([tensor])):
        return computed([tensor])[0]
    return constant(evaluate([tensor], {})[0])


def run(
    outputs: Sequence[Variable], inputs: Mapping[Variable, Any] | None = None, device: str = "cpu"
) -> list[np.ndarray]:
    """The values of `outputs`. Kernels that are not built yet run in their NumPy forms."""
    return [result.data for result in computed(outputs, inputs, device)]


def computed(
    outputs: Sequence[Variable], inputs: Mapping[Variable, Any] | None = None, device: str = "cpu"
) -> list[TensorVariable]:
    """As `run`, giving constants. Their values also stay on `device`, for the next call there."""
    given = {variable: _input_value(variable, value) for variable, value in (inputs or {}).items()}
    free = [x for x in leaves(outputs, given) if x not in given and not isinstance(x, Constant)]
    if missing := [str(leaf) for leaf in free if not isinstance(leaf, SharedVariable)]:
        raise MessageError(f"Expected `inputs` to give a value for {', '.join(missing)}.")
    if device == "cpu":
        function = compile_graph(list(given), list(outputs), wait=False)
        # A result may be a view of a shared variable's value, which updates change in place.
        return [constant(np.array(x, copy=bool(free))) for x in function(*given.values())]
    # As inputs, the data is neither folded on the host nor compiled into the program.
    floats = (x for x in leaves(outputs, given) if isinstance(x, TensorConstant) and is_real(x))
    data = {leaf: leaf.type() for leaf in floats if np.size(leaf.data) > 1}
    given |= {stand_in: _on_device(leaf, device) for leaf, stand_in in data.items()}
    function = compile_graph(list(given), replace(outputs, data), device, fetch=False)
    results = {constant(np.array(array)): (device, array) for array in function(*given.values())}
    _RESIDENT.update(results)
    return list(results)


def _on_device(tensor: TensorConstant, device: str) -> Any:
    if _RESIDENT.get(tensor, ("",))[0] != device:
        stand_in = tensor.type()
        (array,) = compile_graph([stand_in], [stand_in], device, fetch=False)(tensor.data)
        _RESIDENT[tensor] = device, array
    return _RESIDENT[tensor][1]


def _input_value(variable: Variable, value: Any) -> Any:
    if not isinstance(variable, Variable):
        raise MessageError(f"Expected Aesara variables as the keys of `inputs`, got {variable!r}.")
    if not isinstance(variable.type, TensorType):
        return value
    array = _as_array(value, f"the input {variable}")
    # A copy, as results may be views of their inputs.
    cast = array.astype(variable.dtype)
    fits = cast.dtype.kind == "f" or np.array_equal(cast, array)
    if not (fits and variable.type.is_super(TensorType(variable.dtype, cast.shape))):
        raise MessageError(
            f"Expected {variable.dtype} values of shape {variable.type.shape} for the input "
            f"{variable}, got {array.dtype} values of shape {array.shape}."
        )
    return cast
