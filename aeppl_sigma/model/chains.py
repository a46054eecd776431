"""Markov chains, without the ceremony of `aesara.scan`."""

import inspect
from collections.abc import Callable
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.walks import age, substitute
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.reader.builder import wide

import aesara
import aesara.tensor as at
import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Variable
from aesara.scan.op import Scan
from aesara.tensor.random.op import RandomVariable
from aesara.tensor.shape import specify_broadcastable, unbroadcast
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable as Tensor


def markov_chain(step: Callable[..., Any], init: Any, n_steps: Any, name: Any = None) -> Any:
    """The `n_steps` states that follow `init`.

    Parameters
    ----------
    step : callable
        ``step(previous)`` gives the next state. It may draw from a `RandomStream` or from
        ``at.random``, and read any other variable of the model. For a tuple of states it is
        ``step(a, b, ...)`` or ``step((a, b, ...))``, and returns a tuple. If it requires one more
        argument, that is the number of the step, from 0.
    init : TensorVariable, array_like, or a tuple of those
        The state before the first step. It may be random.
    n_steps : int or TensorVariable
    name : str or tuple of str, optional
        One for each state. A single name for several states gets the suffixes ``_0``, ``_1``, ...

    Returns
    -------
    TensorVariable, or a tuple of them
        Each has the shape ``(n_steps, *state.shape)``, and does not include `init`.

    Examples
    --------
    >>> srng = at.random.RandomStream(0)
    >>> flip = at.as_tensor([[0.0, 1.0], [1.0, 0.0]])
    >>> z = markov_chain(lambda previous: srng.categorical(flip[previous]), 0, 5, name="z")
    >>> z.eval()
    array([1, 0, 1, 0, 1])
    """
    several = isinstance(init, tuple)
    starts = [_state(start) for start in (init if several else [init])]
    count = at.as_tensor_variable(n_steps)
    if count.ndim or "int" not in count.dtype or getattr(count, "data", 1) < 1:
        raise ModelError(f"`n_steps` must be a whole number, at least 1, not {n_steps!r}.")
    call, timed = _caller(step, len(starts), several)
    time = at.lscalar("step")
    # A start such as 0 says little about the dtype and the shape of the states that follow.
    for _ in range(len(starts) + 1):
        previous = [start.type() for start in starts]
        following = call(previous, time)
        fitted = [_fitted(start, new) for start, new in zip(starts, following)]
        if all(new is old for new, old in zip(fitted, starts)):
            break
        starts = fitted
    following = [_typed(new, start) for new, start in zip(following, starts)]
    names = _names(name, len(starts), several)
    for new, label in zip(following, names):
        # Named inside too, a state keeps its name in models that read only the other states.
        if not new.name and age(new) > age(time):
            new.name = label
    generators = _advanced(following, age(time))

    def body(*arguments: Tensor) -> Any:
        changes = dict(zip([time, *previous] if timed else previous, arguments))
        # Only what reads the arguments is copied, names included.
        substitute(toposort([*following, *generators.values()]), changes)
        outputs = [changes.get(v, v) for v in (*following, *generators.values())]
        return outputs[: len(starts)], dict(zip(generators, outputs[len(starts) :]))

    for generator in generators:
        generator.default_update = None
    sequences = [at.arange(count, dtype="int64")] if timed else []
    paths, updates = aesara.scan(body, sequences, starts, n_steps=count, return_list=True)
    for generator in generators:
        generator.default_update = updates[generator]  # so that each call draws anew
    for path, label in zip(paths, names):
        path.name = label
    return tuple(paths) if several else paths[0]


def _state(value: Any) -> Tensor:
    symbolic = isinstance(value, Variable) or (
        isinstance(value, list) and any(isinstance(entry, Variable) for entry in value)
    )
    x = at.as_tensor_variable(value) if symbolic else constant(value)
    return at.cast(x, wide(x.dtype))


def _fitted(start: Tensor, following: Tensor) -> Tensor:
    if following.ndim != start.ndim:
        raise ModelError(
            f"The step turns a state with {start.ndim} axes into one with {following.ndim}. "
            "Give `init` the shape of a state."
        )
    return at.cast(start, wide(np.result_type(start.dtype, following.dtype)))


def _typed(following: Tensor, start: Tensor) -> Tensor:
    """`following`, with the dtype of `start` and its axes of length 1, as a scan demands."""
    following = at.cast(following, start.dtype)
    if following.type.broadcastable == start.type.broadcastable:
        return following
    ones = [axis for axis, size in enumerate(start.type.shape) if size == 1]
    others = [axis for axis in range(start.ndim) if axis not in ones]
    return unbroadcast(specify_broadcastable(following, *ones), *others)


def _caller(step: Callable[..., Any], count: int, several: bool) -> tuple[Callable[..., Any], bool]:
    """`step` as a function from a list of states and a time to a list; and if it takes the time."""
    parameters = inspect.signature(step).parameters.values()
    required = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters
    )
    timed = required == count + 1
    packed = several and required == 1 and not any(p.kind == p.VAR_POSITIONAL for p in parameters)

    def call(states: list[Tensor], time: Tensor) -> list[Tensor]:
        result = step(*([tuple(states)] if packed and count > 1 else states), *[time] * timed)
        results = list(result) if several and isinstance(result, (tuple, list)) else [result]
        if len(results) != count or isinstance(results[0], tuple):
            raise ModelError(
                f"The step must return {count} state(s), like `init`. Several states are a tuple."
            )
        return [
            new if isinstance(getattr(new, "type", 0), TensorType) else _state(new)
            for new in results
        ]

    return call, timed


def _advanced(outputs: list[Tensor], since: int) -> dict[Variable, Variable]:
    """Each generator that was made after `since`, and so by the step, after its use."""
    after = {}
    for node in toposort(outputs):
        if isinstance(node.op, RandomVariable):
            after[node.inputs[0]] = node.outputs[0]
        elif isinstance(node.op, Scan):
            used = node.op.outer_shared(node.inputs), node.op.outer_shared_outs(node.outputs)
            after.update(zip(*used))
    return {
        generator: state
        for generator, state in after.items()
        if isinstance(generator, SharedVariable) and age(generator) > since
    }


def _names(name: Any, count: int, several: bool) -> list[str | None]:
    if isinstance(name, str) or name is None:
        return [f"{name}_{i}" for i in range(count)] if name and several else [name] * count
    if len(name) != count:
        raise ModelError(f"There are {count} states, but {len(name)} names.")
    return list(name)
