"""The problem on the old data and the new together."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant, leaves, placeholder
from aeppl_sigma.backend.walks import forgetting, maker
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph.records import suggestion
from aeppl_sigma.inference.online.axes import Axes, Axis, Size
from aeppl_sigma.inference.problem import ModelProblem, TableProblem
from aeppl_sigma.inference.problem.inputs import as_input, as_mapping, input_values, with_nan
from aeppl_sigma.inference.problem.observed import GAP, read_realized
from aeppl_sigma.model.reader import Source, read_model
from aeppl_sigma.model.reader.data import as_floats
from aeppl_sigma.model.reader.flat import is_draw
from aeppl_sigma.model.reader.labels import axes_of, require_same_order
from aeppl_sigma.model.reader.precision import narrow_keys

import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.sharedvar import TensorSharedVariable

Rows = dict[int, np.ndarray]
"""New entries for some of a source's `inputs`, by position."""

_SPARE = 200
_TWICE = "A variable is given twice, such as once by its name. Keep one."


def pose(source: Source, values: Sequence[Any]) -> ModelProblem:
    """The problem of `source` at these values of its inputs."""
    with building():
        return ModelProblem(source, read_model(source, values), values)


def updated_tables(problem: TableProblem, realized: Any) -> TableProblem:
    """`problem` with further observed states. A single row of them holds for all rows."""
    variables, states = problem.tables.variables, dict[str, np.ndarray]()
    soft: dict[str, np.ndarray] = {}
    both = problem.observed, problem.tables.observe(realized, problem.inputs, None, soft)
    if len({len(own.states) for own in both if own.rows}) > 1:
        raise ModelError("The new data must have one row, or as many rows as the old data.")
    for own in both:
        ends = np.cumsum([variables[name].block.count for name in own.names], dtype=int)
        for name, new in zip(own.names, np.split(np.asarray(own.states), ends, 1)):
            old = states.get(name, new)
            states[name] = _filled(name, old, new, old == GAP, new == GAP)
    rows, labelled = {len(own.states) for own in both if own.rows}, {}
    for name, indices in (states or {next(iter(variables)): np.array([[GAP]])}).items():
        variable = variables[name]
        labels = np.array([*variable.states, None], object)[indices]
        labels = np.broadcast_to(labels, (max(rows, default=1), variable.block.count))
        labelled[name] = labels.reshape([*rows, *variable.batch_shape])
    problem = problem._replace(observed=read_realized(variables, labelled))
    if not soft:
        return problem
    if twice := soft.keys() & problem.tables.soft:
        raise ModelError(f"{min(twice)!r} has a likelihood already. Give `infer` their product.")
    shapes = {name: (None,) * (x.ndim - 2) + x.shape[-2:] for name, x in soft.items()}
    tables = problem.tables.amended((), {name: placeholder(x) for name, x in shapes.items()})
    values = {factor: soft[name] for name, factor in tables.soft.items()}
    values |= {factor: problem.values[factor] for factor in problem.tables.symbolic}
    tables.soft = problem.tables.soft | tables.soft
    return problem._replace(tables=tables, values=values)


def _filled(name: str, old: Any, new: Any, old_gaps: Any, new_gaps: Any) -> np.ndarray:
    if (clashes := ~old_gaps & ~new_gaps & (old != new)).any():
        raise ModelError(
            f"{name!r} already has other data, first at {np.argwhere(clashes)[0].tolist()}. "
            "`update` fills gaps, and `extend` appends."
        )
    return np.where(old_gaps, new, old)


def updated(
    problem: ModelProblem,
    realized: Any,
    inputs: Any,
    after: Source | None = None,
    known: Any = None,
    alone: bool = False,
) -> tuple[Source, list[Any]]:
    """The source and the values with data on more variables or in gaps; or with those `alone`.

    A later source, which this comes `after`, has read some of them, at the `known` inputs.
    """
    old, count = problem.source, len(problem.source.free)
    data, inputs = dict(zip(old.observed, problem.values[count:])), as_mapping(inputs, "inputs")
    given = {variable_of(old, key): x for key, x in as_mapping(realized, "realized").items()}
    if len(given) < len(realized or ()):
        raise ModelError(_TWICE)
    for key, value in given.items():
        if (position := _position(old, key)) is None or position < count:
            data[key] = value
            continue
        key, before = old.observed[position - count], problem.values[position]
        new = _numbers(old, position, value)
        if new.shape != before.shape:
            raise ModelError(
                f"{old.name_of(key)!r} has the shape {before.shape}, but its new data have "
                f"{new.shape}. `update` fills gaps, and `extend` appends."
            )
        data[key] = _filled(old.name_of(key), before, new, np.isnan(before), np.isnan(new))
    after, known = after or old, known or dict(zip(old.free, problem.values))
    narrow = {**narrow_keys({**inputs, **given}), **after.narrow}
    data = {key: x for key, x in data.items() if key in given} if alone else data
    reported, potentials = ((), ()) if alone else (old.reported, old.potentials)
    with building():
        source = Source(reported, list(data), potentials, old.given, narrow, after)
    values = input_values(source, data.values(), {**known, **inputs})
    for x, value in zip(source.free, values):
        if x in known and not np.array_equal(value, known[x], equal_nan=True):
            raise ModelError(f"The old data were given at another value of the input {x}.")
    return source, values


def variable_of(source: Source, key: Any) -> Any:
    """`key` itself, or the variable that it names."""
    return source.find(key) if isinstance(key, str) else key


def _position(source: Source, key: Any) -> int | None:
    """The place among the source's inputs of an observed variable or of a symbolic input."""
    if not isinstance(key, Variable):
        return None
    if key not in source.flatten.flat:
        with forgetting(*source.tables):
            (key,) = source.flatten([key])
    flat = source.flatten.flat
    found = [flat.get(x, x) for x in (*source.free, *source.observed)]
    return found.index(own) if (own := flat.get(key, key)) in found else None


def label(source: Source, position: int) -> str:
    """The name of one of the source's inputs, for a message."""
    return repr(source.name_of([*source.free, *source.observed][position]))


def _numbers(source: Source, position: int, value: Any) -> np.ndarray:
    """A private array of new values for one of the source's inputs, whatever their shape."""
    if isinstance(value, Variable):
        if not all(isinstance(x, (Constant, TensorSharedVariable)) for x in leaves([value])):
            raise ModelError(f"The new values of {label(source, position)} must be known numbers.")
        value = value_of(value)
    try:
        if position >= len(source.free):
            return np.array(as_floats(value))
        x = source.free[position]
        like = placeholder([None] * np.ndim(value), x.dtype)
        like.name = x.name
        return as_input(like, with_nan(x, value, source))
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"The new values of {label(source, position)} must be a rectangular array of numbers: "
            f"{error}"
        ) from error


def new_rows(problem: ModelProblem, data: Mapping[Any, Any], inputs: Mapping[Any, Any]) -> Rows:
    """The arguments of `extend`, checked. A value with one axis too few is a single row."""
    source, rows, count = problem.source, {}, len(problem.source.free)
    if inputs or len(data) > 1:
        axes = [axis for item in (*data.items(), *inputs.items()) for axis in axes_of(*item)]
        require_same_order(axes, source.may_pair)
    for key, value in data.items():
        position = _position(source, variable_of(source, key))
        if position is None or position < count:
            name = source.name_of(key) if isinstance(key, Variable) else key
            raise ModelError(
                f"{name!r} is not a key of the old data, so nothing can be appended to it. Give "
                "data on a new variable to `update`, and new rows of an input in `inputs`."
            )
        rows[position] = value
    for key, value in inputs.items():
        found = [i for i, x in enumerate(source.free) if key is x or key == x.name]
        if len(found) != 1:
            hint = suggestion(key, [x.name for x in source.free if x.name])
            raise ModelError(f"{key} is not one symbolic input of the model. {hint}".rstrip())
        rows[found[0]] = value
    if len(rows) < len(data) + len(inputs):
        raise ModelError(_TWICE)
    for position, value in rows.items():
        new, old = _numbers(source, position, value), problem.values[position]
        rows[position] = new = new[None] if new.ndim == old.ndim - 1 else new
        if new.shape[1:] != old.shape[1:] or new.ndim != old.ndim:
            raise ModelError(
                f"The new values of {label(source, position)} have the shape {new.shape}, so they "
                f"cannot be appended to the old ones, of shape {old.shape}."
            )
    return rows


class _Store(np.ndarray):
    """An array with room at its end. Views of its first `used` rows never change."""

    used = 0


def appended(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Their concatenation, which copies the first only if others were appended to it before."""
    if axis or len(parts) == 1:
        return np.concatenate(parts, axis)
    old, new = parts[0], np.concatenate(parts[1:])
    store, end = getattr(old.base, "base", None), len(old) + len(new)
    if not (isinstance(store, _Store) and store.used == len(old) and end <= len(store)):
        store = _Store((end + end // 4 + _SPARE, *new.shape[1:]), new.dtype)
        store[: len(old)] = old
    store.used, store[len(old) : end] = end, new
    return np.ndarray(store.shape, store.dtype, store)[:end]


def leading_axes(source: Source, rows: Rows) -> dict[Axis, int]:
    """By how much `rows` lengthen the axes that they are appended to."""
    flat = source.flatten([*source.free, *source.observed])
    return {Axis(flat[position], 0): len(x) for position, x in rows.items() if x.ndim}


def extended(problem: ModelProblem, rows: Rows) -> ModelProblem:
    """`problem` with `rows` appended, and everything that is as long as they are lengthened."""
    old, axes, values = problem.source, Axes(problem), list(problem.values)
    for position, x in rows.items():
        values[position] = np.concatenate([values[position], x]) if x.ndim else x
    seeds = leading_axes(old, rows)
    growth = axes.spread(seeds | _new_groups(axes, axes.spread(seeds), values))
    for item, more in growth.items():
        if more and isinstance(item, Axis) and axes.shape(item.variable)[item.axis] == 1:
            _require_clear(axes, item)
    for position, x in enumerate(old.flatten([*old.free, *old.observed])):
        before, name = problem.values[position], label(old, position)
        if not x.ndim and (position in rows or Size(x, 0, None) in growth):
            amount = growth.get(Size(x, 0, None))
            given = rows.get(position, before + (amount or 0))
            if amount is not None and given in (amount, before + amount):
                values[position] = np.asarray(before + amount, before.dtype)
            elif given != before and (amount is not None or not _is_size(axes, x)):
                raise ModelError(f"The input {name} cannot change from {before} to {given}.")
        for axis in range(position in rows, x.ndim):
            if not (amount := growth.get(Axis(x, axis))):
                continue
            padding = np.nan if position >= len(old.free) else getattr(x.tag, "padding", None)
            if padding is not None:
                widths = [(0, amount * (other == axis)) for other in range(x.ndim)]
                values[position] = np.pad(values[position], widths, constant_values=padding)
            elif before.shape[axis] > 1:
                raise ModelError(
                    f"The input {name} grows with the new data along its axis {axis}. Give "
                    f"{amount} new rows of it in `inputs`, which appends along the leading axis."
                )
    source = resized(axes, growth)
    try:
        return pose(source, values)
    except ModelError as error:
        names = ", ".join(label(old, position) for position in rows)
        raise ModelError(f"The model cannot take these new values of {names}. {error}") from error


def _is_size(axes: Axes, x: Variable) -> bool:
    """Whether a scalar input sets the length of something, such as the number of groups."""
    return len(axes.spread({Size(x, 0, None): 0})) > 1


def _new_groups(axes: Axes, growth: Mapping[Any, int], values: Sequence[Any]) -> dict[Axis, int]:
    """The axes that new rows index past their end, if those use all the numbers in between."""
    source, labels = axes.source, []
    known = dict(zip(source.free, values))
    for axis, index in axes.indexed:
        if Axis(index, 0) in growth and axis not in growth and index not in source.uncertain:
            with suppress(ValueError, IndexError):
                labels.append((axis, np.unique(value_of(index, known))))
    seeds = {}
    for axis, _ in labels:
        tied, length = axes.spread({axis: 0}), axes.shape(axis.variable)[axis.axis]
        used = np.unique(np.concatenate([own for other, own in labels if other in tied]))
        is_free = not any(isinstance(x, Size) and x.variable in source.free for x in tied)
        new = used[used >= length]
        if len(new) and (new[-1] == length + len(new) - 1 or not is_free):
            seeds[axis] = int(new[-1]) + 1 - length
    return seeds


def _require_clear(axes: Axes, axis: Axis) -> None:
    """A latent of ``size=1`` may be one for each row, or one that all rows share."""
    x, source = axis.variable, axes.source
    is_sized = is_draw(x) and axis.axis < len(axes.value(x.owner, 1))
    if is_sized and x not in source.exposed(surely=False):
        raise ModelError(
            f"{source.name_of(x)!r} has the size 1, so new rows may share it or have their own. "
            "Start with two rows, of NaN if need be, or give it no size if it is shared."
        )


def shortened(axes: Axes, cuts: Mapping[Any, int]) -> tuple[Source, list[Any]]:
    """The source and the values of its inputs, with so many fewer entries in each axis and size."""
    source, values = axes.source, list(axes.problem.values)
    for position, x in enumerate(source.flatten([*source.free, *source.observed])):
        own = values[position]
        if cut := cuts.get(Size(x, 0, None)):
            values[position] = np.asarray(
                own - cut * (np.arange(own.size) == 0).reshape(own.shape), own.dtype
            )
        elif cut := cuts.get(Axis(x, 0)):
            values[position] = own[: len(own) - cut]
    return resized(axes, {item: -cut for item, cut in cuts.items()}), values


def resized(axes: Axes, growth: Mapping[Any, int]) -> Source:
    """The source with its literal sizes and its constant arrays grown, or cut short."""
    source = copy(axes.source)
    source.resized = changes = {node: dict(own) for node, own in source.resized.items()}
    uses = [(v.owner, i) for v in source.order if v.owner for i in range(len(v.owner.inputs))]
    for item, amount in growth.items():
        if isinstance(item, Size) and item.use:
            node, position = item.use
            own = changes.setdefault(node, {})
            sizes = np.array(own[position].data if position in own else axes.value(*item.use), int)
            sizes.flat[item.entry] += amount
            own[position] = constant(sizes)
        elif isinstance(item, Axis) and isinstance(item.variable, Constant) and amount:
            for node, position in set(uses):
                if node.inputs[position] is item.variable:
                    own = changes.setdefault(node, {})
                    array = own.get(position, item.variable)
                    own[position] = _stretched(source, node, array, item, amount)
    if source.outgrown is not None:
        grown = [x for x, amount in growth.items() if amount and isinstance(x, Axis)]
        grown.sort(key=lambda x: x.variable in source.names)
        source.outgrown = source.outgrown | {
            (x.type.shape, axis): source.name_of(x) for x, axis in grown if all(x.type.shape)
        }
        source.require_no_old_length(source.roots)
    return source


def _stretched(source: Source, node: Any, x: Constant, axis: Axis, amount: int) -> Constant:
    """`x`, which stands for the constant of `axis`, at another length."""
    first, array = (np.moveaxis(own.data, axis.axis, 0) for own in (axis.variable, x))
    length, name = len(array) + amount, axis.variable.name
    if len(array) == 1:
        return x
    if length <= len(first) and first.shape[1:] == array.shape[1:]:
        return constant(np.moveaxis(first[:length], 0, axis.axis))
    if (array != array[:1]).any():
        name = repr(name) if name else f"of shape {x.data.shape}"
        reader = source.names.get(node.outputs[-1]) or maker(node.outputs[-1])
        raise ModelError(
            f"The constant array {name}, which {reader} reads, has no values for the new entries. "
            "Make it a symbolic input or a shared variable, and give its new rows in `inputs`."
        )
    return constant(
        np.moveaxis(np.broadcast_to(array[:1], (length, *array.shape[1:])), 0, axis.axis)
    )
