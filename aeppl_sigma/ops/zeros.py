"""The part of a gradient that passes through the log of a probability of exactly zero.

The ordinary backward pass loses it: the cell's belief is 0, and the derivative of the log is
infinite. With an infinitesimal ε in place of the zero, the belief is ε times the derivative that
is sought, and the log divides by ε again. So a second pass, on such a graph, gives the missing
part. It is built and run only when it meets a zero that the parameters can move. Values, and the
rest of the gradient, always come from the true ``-inf``.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import toposort, value_of
from aeppl_sigma.backend.gradients import NoDerivative, gradient, is_real
from aeppl_sigma.backend.graphs import as_float, constant, float_dtype, leaves, rebuild, replace
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.backend.walks import dependents, maker
from aeppl_sigma.ops.chain.op import ChainOp, streamed_chain, streamed_table
from aeppl_sigma.ops.compiling import compile_graph
from aeppl_sigma.ops.fusion.contract import LogContract, cotangent
from aeppl_sigma.ops.kernel_op import KernelOp, PassThrough
from aeppl_sigma.ops.network.op import NetworkOp
from aeppl_sigma.ops.probabilities import (
    factors_of,
    fractional_powers,
    is_guarded,
    is_positive,
    under_guard,
)
from aeppl_sigma.ops.recurrence import Recurrence

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.compile.mode import optdb
from aesara.gradient import DisconnectedType, NullTypeGradError
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.op import HasInnerGraph
from aesara.graph.rewriting.basic import in2out, node_rewriter
from aesara.raise_op import CheckAndRaise
from aesara.scalar.math import Erfcinv, Erfinv, GammaLn
from aesara.tensor.random.type import RandomType
from aesara.tensor.xlogx import XlogY0

_LOGS = dict.fromkeys([aes.Log, aes.Log1p, aes.Log1mexp, XlogY0], math.e)
_LOGS |= {aes.Log2: 2, aes.Log10: 10}
"""The Ops that take a log of their last input, and its base."""

_POLES = (GammaLn, aes.ArcTanh, Erfinv, Erfcinv, HasInnerGraph, Recurrence)
"""Other Ops that may act as a log. A derivative through their infinities is refused."""

_STEP = 10
"""By how many nats ε is varied."""

_found = CheckAndRaise(
    NoDerivative,
    "The derivative at a probability or rate of exactly zero is out of reach: it is beside an "
    "overflow, that of a fractional power, or passes through a scan or a special function in "
    "place of a log. Evaluate it slightly above zero.",
)
_flat = CheckAndRaise(
    NoDerivative, "There is no second derivative at a probability or rate of exactly zero."
)


def one_sided_gradient(value: Variable, wrt: Sequence[Variable]) -> list[Variable]:
    """The gradient of a scalar, which is true at probabilities of zero.

    Examples
    --------
    >>> from aeppl_sigma.ops import log_contract
    >>> p = at.dvector()
    >>> total = log_contract([at.log(p), np.log([3.0, 2.0])], [0])
    >>> compile_graph([p], one_sided_gradient(total, [p]))(np.array([0.0, 1.0]))[0].round(9)
    array([1.5, 1. ])
    """
    return completed(gradient(value, wrt), value, wrt, constant(1, value.dtype))


def completed(
    gradients: Sequence[Variable], value: Variable, wrt: Sequence[Variable], seed: Variable
) -> list[Variable]:
    """The ordinary `gradients` of the sum of ``seed * value``, plus what passes through zeros."""
    limit = _Limit(value, wrt)
    if not (limit.logs or limit.poles):
        return list(gradients)
    parts = ThroughZeros(limit).make_node(limit.count(), seed, *limit.inputs[1:]).outputs
    return [a + _found(b, ~at.isnan(b).any()) for a, b in zip(gradients, parts)]


def one_sided(value: Variable) -> Variable:
    """`value`, whose gradient under ``aesara.grad`` is true at probabilities of zero."""
    roots = [x for x in leaves([value]) if not isinstance(x, Constant)]
    arguments = dict.fromkeys(_Limit(value, roots).arguments)
    return OneSided()(value, *arguments) if arguments else value


class OneSided(PassThrough):
    """Its first input. The others are the arguments of the logs that it was computed from."""

    __props__ = ()

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        (value, *arguments), (seed,) = inputs, cotangents
        return [seed, *completed([x.zeros_like() for x in arguments], value, arguments, seed)]


@node_rewriter([OneSided])
def _drop_one_sided(fgraph: Any, node: Apply) -> list[Variable]:
    return node.inputs[:1]


# After JAX has taken over its graphs, which it may yet differentiate.
optdb.register(
    "aeppl_sigma_one_sided", in2out(_drop_one_sided), "fast_run", "fast_compile", position=0.007
)


def _probability(node: Apply, argument: Variable) -> Variable:
    """What `node` takes the log of, if it is given `argument`."""
    if isinstance(node.op.scalar_op, aes.Log1mexp):
        return -at.expm1(argument)
    return 1 + argument if isinstance(node.op.scalar_op, aes.Log1p) else argument


def _streams(node: Apply) -> bool:
    return isinstance(node.op, ChainOp) and node.op.form.transition is not None


def _guards(node: Apply) -> bool:
    x = node.outputs[0]
    return is_guarded(node) or under_guard(x) is not None or _log_of_power(x) is not None


def _may_hide_a_pole(node: Apply) -> bool:
    """Whether it chooses by another test than the value itself, as a density's formula does."""
    if not isinstance(maker(node.outputs[0]), aes.Switch):
        return is_guarded(node)
    test, value, _ = node.inputs
    return test.owner is None or value not in test.owner.inputs


def _log_of_power(x: Variable) -> tuple[Variable, Variable] | None:
    """`p` and `k`, if `x` is ``log(p ** k)`` and k > 1, which a factor may yet undo."""
    power = x.owner.inputs[0] if isinstance(maker(x), aes.Log) else x
    if power is x or not isinstance(maker(power), (aes.Pow, aes.Sqr)):
        return None
    p, k = (*power.owner.inputs, as_float(2))[:2]
    known = all(isinstance(leaf, Constant) for leaf in leaves([k]))
    return (p, k) if known and np.all(value_of(k) > 1) else None


class _Limit:
    """The graphs that give the gradient of `value` in `wrt` through the zeros of its logs.

    Attributes
    ----------
    logs
        The nodes that take the log of what depends on `wrt`, and may be zero.
    poles
        The outputs of other nodes that may turn what depends on `wrt` into an infinity.
    arguments
        What the logs read, and the inputs from which the poles are computed.
    operands
        What each node is computed from, parents first. That includes what is not among its inputs:
        the table that a chain computes as it goes, and the plain log that a guard stands for.
    """

    def __init__(self, value: Variable, wrt: Sequence[Variable]) -> None:
        self.value, self.wrt, self.seed = value, list(wrt), value.type()
        self.operands: dict[Apply, list[Variable]] = {}
        for node in toposort([value]):
            operands = node.inputs
            if _streams(node):
                operands = [*node.inputs[:3], streamed_table(node)]
                self.operands |= {x: x.inputs for x in toposort(operands, set(node.inputs))}
            elif (p := under_guard(node.outputs[0])) is not None:
                operands = [at.log(p), *node.inputs]
                self.operands[operands[0].owner] = [p]
            elif power := _log_of_power(node.outputs[0]):
                operands = [at.log(power[0]) * power[1], *node.inputs]
                self.operands |= {x: x.inputs for x in toposort(operands[:1], set(power))}
            self.operands[node] = operands
        varying = dependents(self.operands, wrt)
        # Behind a guard there is only the same log again, on a harmless argument.
        live, self.logs = {value}, []
        bare, self.poles = {value}, []
        for node in reversed(self.operands):
            if not (bare.isdisjoint(node.outputs) or _may_hide_a_pole(node)):
                bare.update(node.inputs)
                if isinstance(maker(node.outputs[0]), _POLES):
                    self.poles += [y for y in node.outputs if y in varying and is_real(y)]
            if not live.isdisjoint(node.outputs):
                live.update(self.operands[node][: 1 if _guards(node) else None])
                x = node.inputs[-1] if type(maker(node.outputs[0])) in _LOGS else None
                if x in varying and is_real(x) and not is_positive(x):
                    self.logs.append(node)
                    if isinstance(maker(x), (aes.TrueDivide, aes.Reciprocal)):
                        self.poles += [x] * (node.outputs[0] in bare)  # as in ``-log(1 / p)``
        sources = [x for x in leaves(self.poles) if x in varying and is_real(x)]
        self.arguments = [*(node.inputs[-1] for node in self.logs), *sources]

    @cached_property
    def zeros(self) -> list[Variable]:
        """For each log: 1 where it is -inf, and else 0."""
        probabilities = (_probability(node, node.inputs[-1]) for node in self.logs)
        return [at.eq(p, 0).astype(p.dtype) for p in probabilities]

    def count(self) -> Variable:
        """A cheap number that is 0 only if no zero can move: ``mask * p`` needs a zero in `p`."""
        probabilities = [_probability(node, node.inputs[-1]) for node in self.logs]
        varying = dependents(self.operands, [*self.wrt, *probabilities])
        factors = factors_of(probabilities, varying, set(self.wrt))
        return _count_zeros([*factors, *(~at.isinf(y) for y in self.poles)])

    def _leaves_a_pole(self, x: Variable) -> Variable:
        """Whether a small change of `x`, up or down, makes one of the infinities finite."""
        step = as_float(np.finfo(float_dtype()).eps ** 0.5) * (1 + abs(x))
        changes = [constant(False)]
        for other in (x + step, x - step) if is_real(x) else ():
            nudged = replace(self.poles, {x: other.astype(x.dtype)})
            changes += [(at.isinf(a) & (abs(b) < np.inf)).any() for a, b in zip(self.poles, nudged)]
        return at.stack(changes).any()

    @cached_property
    def inputs(self) -> list[Variable]:
        """What the graphs start from. Nothing is drawn a second time."""
        draws = [n for n in self.operands if any(isinstance(x.type, RandomType) for x in n.inputs)]
        roots = leaves([self.value], {x for node in draws for x in node.outputs})
        roots = [x for x in roots if not isinstance(x, Constant)]
        return [self.seed, *dict.fromkeys([*self.wrt, *roots])]

    @cached_property
    def motion(self) -> list[Variable]:
        """The gradient of the sum of the zeros. None can fall, so it is 0 only if none moves."""
        seeds = {log.inputs[-1].copy(): cotangent(x) for log, x in zip(self.logs, self.zeros)}
        return gradient(seeds, self.wrt, set(self.wrt))

    def _movable(self) -> list[Variable]:
        """For each log: which cells change as `wrt` goes in a direction with no pattern."""
        seeds = {}
        for start, x in enumerate(self.motion, 1):
            angles = as_float(at.arange(x.size)) + as_float(math.sqrt(2) * start)
            seeds[x.copy()] = at.specify_shape(at.sin(angles).reshape(x.shape), x.type.shape)
        try:
            return [at.neq(change, 0) for change in gradient(seeds, self.zeros)]
        except (NullTypeGradError, NotImplementedError):
            return [constant(True)] * len(self.logs)

    def moves(self) -> tuple[list[Variable], list[Variable]]:
        """The graph of whether `wrt` moves any zero."""
        return self.inputs, [_any_nonzero([*self.motion, *map(self._leaves_a_pole, self.wrt)])]

    def gradients(self) -> tuple[list[Variable], list[Variable]]:
        """The graph of the gradients. It takes `inputs`, and then `wrt` a second time."""
        # The zeros read copies of `wrt`, so that no other path adds to the gradient.
        copies = [x.type() for x in self.wrt]
        moving = replace([node.inputs[-1] for node in self.logs], dict(zip(self.wrt, copies)))
        values = self._with_epsilon(dict(zip(self.logs, moving)))
        seed = at.switch(self.value > -np.inf, self.seed, 0)
        found, others = (gradient({value: seed}, copies) for value in values)
        # ε adds log(1 + ε d) to the value, which tells the size of a derivative d beyond 1 / ε.
        gain = at.switch(self.value > -np.inf, values[0] - self.value, 0)
        room = math.log(np.finfo(float_dtype()).max) + _log_epsilon()
        overflows = (gain > as_float(room)).any()
        return [*self.inputs, *copies], [
            self._judged(*parts, overflows) for parts in zip(self.wrt, found, others)
        ]

    def _judged(self, x: Variable, found: Variable, other: Variable, overflows: Any) -> Variable:
        """The gradient `found` in `x`, but NaN where it is not the limit that is sought."""
        digits = np.finfo(float_dtype()).eps ** 0.25
        # A limit does not depend on ε. Beside an overflow, a small result may be a crushed one.
        negligible = at.switch(overflows, as_float(0), as_float(digits))
        wrong = abs(found - other) > digits * (abs(found) + negligible)
        wrong &= ~(overflows & _is_capped(found, other))
        # Where a zero moves infinitely fast, as ``sqrt(p)`` does, its higher powers count too.
        wrong |= at.isinf(self.motion[self.wrt.index(x)]) & ~at.isinf(found)
        wrong |= self._leaves_a_pole(x)
        if x.owner:
            # Aesara takes the gradient on from here, and may multiply it by the zeros of a mask.
            varying = dependents(self.operands, self.inputs)
            wrong &= _count_zeros(factors_of([x], varying)) > 0
            for root, exponent in fractional_powers(x):
                vanishes = (_count_zeros(factors_of([root], varying)) > 0) & (exponent < 1).any()
                wrong |= vanishes & at.eq(x, 0) & at.eq(found, 0)
        return at.switch(wrong, np.nan, found).astype(found.dtype)

    def _with_epsilon(self, moving: Mapping[Apply, Variable]) -> list[Variable]:
        """The value, for two sizes of ε."""
        log_epsilon = _log_epsilon()
        movable = dict(zip(self.logs, self._movable()))
        # A twin graph with a larger ε tells the power of ε in each cell.
        graphs: dict[float, dict] = {log_epsilon: {}, log_epsilon + _STEP: {}}
        for node, originals in self.operands.items():
            if node not in moving and graphs[log_epsilon].keys().isdisjoint(originals):
                continue
            twins = [[new.get(x, x) for x in originals] for new in graphs.values()]
            for (level, new), operands in zip(graphs.items(), _first_order(node, twins)):
                results = _rebuilt(node, operands)
                if node in moving:
                    zero = at.eq(_probability(node, operands[-1]), 0) & movable[node]
                    p = _probability(node, moving[node])
                    tangent = p * as_float(math.exp(-level)) + as_float(level)
                    tangent /= as_float(math.log(_LOGS[type(node.op.scalar_op)]))
                    results = [at.switch(zero, at.mul(tangent, *operands[:-1]), results[0])]
                new.update(zip(node.outputs, results))
        return [new.get(self.value, self.value) for new in graphs.values()]


def _log_epsilon() -> float:
    """This leaves room below ε for the beliefs of small derivatives."""
    return 0.85 * math.log(np.finfo(float_dtype()).tiny)


def _is_capped(found: Variable, other: Variable) -> Variable:
    """Where a derivative is so large that ε holds all the weight, and so it goes as 1 / ε."""
    digits = as_float(np.finfo(float_dtype()).eps ** 0.5)
    return abs(found - other * as_float(math.exp(_STEP))) < digits * abs(found)


def _first_order(node: Apply, twins: list[list[Variable]]) -> list[list[Variable]]:
    """The operands of a sum, less the cells with a higher power of ε.

    Those have no derivative, but the data may favour them by more than ε weighs.
    """
    if not isinstance(node.op, (LogContract, ChainOp, NetworkOp)):
        return twins
    changed = [i for i, (a, b) in enumerate(zip(*twins)) if a is not b]
    multiplied = [changed] if isinstance(node.op, LogContract) else [[i] for i in changed]
    for group in multiplied:
        growth = at.add(*(twins[1][i] - twins[0][i] for i in group))
        for operands in twins:
            operands[group[0]] = at.switch(growth > 1.5 * _STEP, -np.inf, operands[group[0]])
    return twins


def _rebuilt(node: Apply, operands: Sequence[Variable]) -> Sequence[Variable]:
    """The outputs of `node` where zeros have become ε."""
    if _streams(node):
        return streamed_chain(node, *operands)
    if _guards(node):
        raw, (safe,) = operands[0], rebuild(node, operands[-node.nin :])
        return [at.switch(at.eq(safe, -np.inf) & (raw < 0), raw, safe)]
    if isinstance(node.op, OneSided):
        # It sees to its finite entries itself.
        return [at.switch(at.eq(node.outputs[0], -np.inf), operands[0], node.outputs[0])]
    return rebuild(node, operands)


def _count_zeros(tensors: Sequence[Variable]) -> Variable:
    return at.add(as_float(0), *(as_float(at.eq(x, 0)).sum() for x in tensors))


def _any_nonzero(tensors: Sequence[Variable]) -> Variable:
    return at.neq(at.add(*(abs(x).sum() for x in tensors)), constant(0.0))


class ThroughZeros(KernelOp):
    """From the number of zeros and a limit's inputs, to its gradients and whether a zero moves."""

    __props__ = ("limit",)

    def __init__(self, limit: _Limit) -> None:
        self.limit = limit

    def __str__(self) -> str:
        return "ThroughZeros"

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [*(x.type() for x in self.limit.wrt), at.scalar(dtype="bool")])

    def _programs(self, compiler: Callable) -> list[Callable[[], Callable]]:
        """The limit's two functions, each built when it is first asked for."""

        def lazily(graph: Callable) -> Callable:
            return cache(building()(lambda: compiler(*graph())))

        return [lazily(self.limit.moves), lazily(self.limit.gradients)]

    def numpy_form(self, node: Apply) -> NodeFunction:
        moves, gradients = self._programs(compile_graph)
        end = 1 + len(self.limit.wrt)

        def run(count: Any, *values: Any) -> list[Any]:
            if count and moves()(*values)[0]:
                return [*map(np.array, gradients()(*values, *values[1:end])), np.array(True)]
            return [*[np.zeros(x.shape, x.dtype) for x in values[1:end]], np.array(False)]

        return run

    fastest_form = numpy_form

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.arrays_jax import if_needed
        from aeppl_sigma.ops.jax.tracing import pure_function

        import jax

        moves, gradients = self._programs(pure_function)

        def run(count: Any, *values: Any) -> list[Any]:
            wrt, (moved,) = values[1 : 1 + len(self.limit.wrt)], moves()(*values)
            zeros = list(map(jax.numpy.zeros_like, wrt))
            return [*if_needed(moved, gradients(), (*values, *wrt), zeros), moved]

        return run

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        rows = [False, *map(is_real, node.inputs[1:])]
        return [[row] * (node.nout - 1) + [False] for row in rows]

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        """Zeros, provided that no zero moves in the first or the second order."""
        limit = self.limit
        seeds = {x.copy(): x.type() for x in limit.motion}
        pairs = zip(outputs[:-1], cotangents)
        given = [y.zeros_like() if isinstance(c.type, DisconnectedType) else c for y, c in pairs]
        bends = _any_nonzero(gradient(seeds, limit.wrt, set(limit.wrt)))
        (bends,) = replace([bends], dict(zip([*limit.inputs, *seeds.values()], inputs[1:] + given)))
        zero = _flat(as_float(0), ~(outputs[-1] | bends))
        return [
            at.second(x, zero.astype(x.dtype)) if i and is_real(x) else DisconnectedType()()
            for i, x in enumerate(inputs)
        ]
