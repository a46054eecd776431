"""Patches with which pandas' objects stand wherever arrays may. Without them, each is an error.

Such an object becomes an ordinary constant. Its ``tag.axes`` holds its index and columns, and for
text or a Categorical ``tag.numbering`` says which label each number stands for.
"""

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aeppl_sigma.backend.categories import Coded, coded, in_order, is_pandas
from aeppl_sigma.backend.gaps import has_gaps
from aeppl_sigma.backend.patching import patch
from aeppl_sigma.errors import ModelError

import numpy as np

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lt le gt ge"


@dataclass(eq=False)
class Numbering:
    """The `labels` along an axis, which all the text and Categoricals that index it share.

    Until a fit has fixed them, a later index may bring labels that sort in between, or a
    Categorical its own order. The `arrays` of the earlier indexes are then renumbered in place.
    """

    name: Any
    labels: list[Any] = field(default_factory=list)
    is_declared: bool = False
    arrays: list[np.ndarray] | None = field(default_factory=list)

    def fix(self) -> None:
        self.arrays = None

    def adopt(self, order: list[Any]) -> None:
        """Put these labels first, unless the present ones are fixed."""
        if self.arrays is not None:
            old, self.labels = self.labels, list(dict.fromkeys([*order, *self.labels]))
            for array in self.arrays if old != self.labels else ():
                array[...] = Coded(array, old, False, None).among(self.labels)

    def codes_of(self, index: Coded) -> np.ndarray:
        """The positions of an index's entries, once its labels are among ours."""
        if index.declared and not self.is_declared and set(self.labels) <= set(index.labels):
            self.adopt(index.labels)
            self.is_declared = True
        self.labels = [*self.labels, *index.lacking(self.labels)]
        if not self.is_declared:
            self.adopt(in_order(self.labels))
        codes = np.asarray(index.among(self.labels))
        if self.arrays is not None:
            self.arrays.append(codes)
        return codes


def _numbers(value: Any) -> np.ndarray:
    """A private array of the numbers in a pandas object, with NaN in the gaps."""
    columns = [value.iloc[:, i] for i in range(value.shape[1])] if value.ndim == 2 else [value]
    arrays = [np.asarray(column) for column in columns]
    for position, column in enumerate(columns):
        if arrays[position].dtype == object or has_gaps(column):
            entries = column.astype(object).tolist()
            if any(isinstance(entry, str) for entry in entries):
                raise _invalid(
                    column, "holds text where numbers are needed. Only an index may be text"
                )
            if has_gaps(entries):
                raise _invalid(column, "has missing entries. Fill them in, or drop their rows")
            arrays[position] = np.array(entries)
    return np.stack(arrays, 1) if value.ndim == 2 else arrays[0].copy()


def _invalid(value: Any, fault: str) -> ModelError:
    name = getattr(value, "name", None)
    return ModelError(f"{'A column' if name is None else f'The column {name!r}'} {fault}.")


def _as_constant(value: Any, labels: Coded | None, numbering: Any = None, **options: Any) -> Any:
    """The constant of `value`'s numbers, or else of the codes of its `labels`."""
    if labels is not None and (labels.codes < 0).any():
        raise _invalid(labels, "has missing entries, so it cannot be an index. Drop their rows")
    numbering = labels and (numbering or Numbering(labels.name))
    array = _numbers(value) if labels is None else numbering.codes_of(labels)
    constant = sys.modules["aesara.tensor.basic"].constant(array, **options)
    constant.tag.numbering = numbering
    if hasattr(value, "iloc") and constant.ndim == value.ndim:
        constant.tag.axes = getattr(value, "name", None) if value.ndim == 1 else None, value.axes
    return constant


def _as_index(value: Any, x: Any, axis: int) -> Any:
    """An index along this axis of `x`. A label has the position that it has in earlier ones."""
    labels = coded(value)
    if labels is None or not -x.ndim <= axis < x.ndim:
        return _as_constant(value, labels) if is_pandas(value) else value
    from aeppl_sigma.backend.walks import postorder

    def operands(v: Any) -> list[Any]:
        elementwise = v.owner and hasattr(v.owner.op, "inplace_pattern")
        return [u for u in v.owner.inputs if u.type.shape[axis] != 1] if elementwise else []

    # `(mu + tau * z)[county]` may be written again for new rows, so `z` remembers too.
    tags = [v.tag for v in postorder([x], operands) if v is x or not hasattr(v, "data")]
    key, length = f"numbering_{axis % x.ndim}", x.type.shape[axis]
    numbering = next((getattr(tag, key) for tag in tags[::-1] if hasattr(tag, key)), None)
    if numbering:
        new = labels.lacking(numbering.labels)
        overflows = bool(new) and len(numbering.labels) + len(new) > (length or np.inf)
        is_refit = numbering.arrays is None and (bool(new) or labels.declared)
        if len(labels.labels) == length and (overflows or is_refit):
            numbering = None  # it names every entry by itself; a posterior puts it in its own order
        elif overflows:
            raise ModelError(
                f"{x.name or 'The variable'} has no entry for {new[0]!r}: its {length} entries "
                "have other labels. A new group needs a variable of its own, or an unused category."
            )
        elif numbering.arrays is None:
            numbering = Numbering(numbering.name, numbering.labels, is_declared=True)
    constant = _as_constant(value, labels, numbering)
    for tag in tags:
        setattr(tag, key, constant.tag.numbering)
    return constant


@patch("tensor.basic")
def _constants(module: Any) -> Iterator[None]:
    yield
    refuse = module._as_tensor_variable.dispatch(object)

    @module._as_tensor_variable.register(object)
    def convert(x: Any, name: Any, ndim: Any, **options: Any) -> Any:
        if not is_pandas(x):
            return refuse(x, name, ndim, **options)
        labels = coded(x)
        labels = None if labels is None or labels.is_numeric else labels
        return _as_constant(x, labels, name=name, ndim=ndim, dtype=options.get("dtype"))


@patch("tensor.sharedvar")
def _shared_variables(module: Any) -> Iterator[None]:
    yield
    generic = module.shared_constructor.dispatch(object)

    @module.shared_constructor.register(object)
    def construct(value: Any, **options: Any) -> Any:
        if is_pandas(value):
            return module.tensor_constructor(_numbers(value), **options)
        return generic(value, **options)


@patch("tensor.subtensor")
def _take(module: Any) -> Iterator[None]:
    yield
    take = module.take

    @functools.wraps(take)
    def by_label(a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Any:
        if is_pandas(indices):
            a = module.as_tensor_variable(a)
            a = a.flatten() if axis is None and a.ndim != 1 else a
            indices = _as_index(indices, a, axis := axis or 0)
        return take(a, indices, axis, mode)

    module.take = by_label


@patch("scan.basic")
def _sequences(module: Any) -> Iterator[None]:
    yield
    scan = module.scan

    def converted(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return list(map(converted, x))
        if isinstance(x, dict):
            return {key: converted(value) for key, value in x.items()}
        return module.at.as_tensor_variable(x) if is_pandas(x) else x

    @functools.wraps(scan)
    def by_position(fn: Any, sequences: Any = None, *args: Any, **options: Any) -> Any:
        return scan(fn, converted(sequences), *args, **options)

    module.scan = by_position


@patch("tensor.var")
def _indexing(module: Any) -> Iterator[None]:
    yield
    operators = module._tensor_py_operators
    operators.__pandas_priority__ = 5000  # so that pandas leaves `column * x` to `x`
    getitem = operators.__getitem__

    def by_label(self: Any, args: Any) -> Any:
        given = args if isinstance(args, tuple) else (args,)
        if not any(is_pandas(index) or coded(index) for index in given):
            return getitem(self, args)
        indices, axis = [], 0
        for position, index in enumerate(given):
            if index is Ellipsis:
                axis = -1 - sum(later is not None for later in given[position + 1 :])
            indices.append(index := _as_index(index, self, axis))
            is_mask = getattr(index, "dtype", None) == "bool"
            axis += index.ndim if is_mask else index is not None
        return getitem(self, tuple(indices))

    operators.__getitem__ = by_label


def _defer(kind: Any) -> None:
    """Leave it to a tensor to combine with this `kind` of pandas' objects.

    ``@``, ``+=`` and `dot` ask for no operand's priority, and before version 2.1 no operator does.
    """

    def deferring(method: Any) -> Any:
        @functools.wraps(method)
        def operator(self: Any, other: Any) -> Any:
            tensors = getattr(sys.modules.get("aesara.tensor.var"), "_tensor_py_operators", ())
            if not isinstance(other, tensors):
                return method(self, other)
            return self @ other if method.__name__ == "dot" else NotImplemented

        return operator

    names = ["matmul", *(f"i{name}" for name in _OPERATORS.split())]
    names += [] if hasattr(kind, "__pandas_priority__") else _OPERATORS.split()
    for name in ["dot", *(f"__{name}__" for name in names)]:
        if method := getattr(kind, name, None):
            setattr(kind, name, deferring(method))


@patch("core.api", package="pandas")
def _operators(module: Any) -> Iterator[None]:
    yield
    for kind in module.Series, module.DataFrame, module.Categorical:
        _defer(kind)


if "pandas.core.api" in sys.modules:
    list(_operators(sys.modules["pandas.core.api"]))
