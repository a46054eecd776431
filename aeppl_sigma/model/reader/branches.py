"""`ifelse` is lazy. We compute both branches, so the one not taken must be made harmless."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import permutations, product
from typing import Any, Protocol

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import constant, leaves
from aeppl_sigma.backend.numpy_ops import MATRIX_OPS
from aeppl_sigma.backend.walks import arguments, is_rng, maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.laws import Check, law_of
from aeppl_sigma.model.reader.builder import Builder, Kind, Tensor
from aeppl_sigma.model.reader.dtypes import Rounding
from aeppl_sigma.model.reader.flat import is_draw
from aeppl_sigma.model.reader.lookups import Lookups

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.gradient import disconnected_grad_
from aesara.graph.basic import Apply, Constant, Variable
from aesara.ifelse import IfElse
from aesara.tensor.math import Dot, MatMul, Prod
from aesara.tensor.random.op import RandomVariable

Case = frozenset[tuple[Variable, bool]]
"""Conditions of `ifelse`, each with the truth value that it must have."""

_ALWAYS: set[Case] = {frozenset()}
_MOST_CASES = 16
_LINEAR = (aes.Add, aes.Sub, aes.Neg, aes.Cast, aes.Identity, aes.Second, aes.Switch)
_PRODUCTS = (aes.Mul, aes.TrueDivide, Dot, MatMul)


class Rebuilder(Protocol):
    """What `Branches` needs of the `Specialiser` that calls it."""

    builder: Builder
    lookups: Lookups
    rounding: Rounding
    exposed: set[Variable]

    def compute(self, node: Apply, inputs: Sequence[Any]) -> Sequence[Variable]: ...

    def adopt(self, expression: Tensor) -> Tensor: ...


class Branches:
    """Computes the nodes of `order`, of which `outputs` may need some only in certain cases.

    The checks of such a node are waived in the other cases, and no gradient passes through it.
    If it cannot be computed at all, its outputs are None, and its cases must not occur.
    """

    def __init__(
        self,
        specialiser: Rebuilder,
        outputs: Sequence[Variable],
        order: Sequence[Variable],
        new: dict[Variable, Any],
    ) -> None:
        self.specialiser, self.builder, self.new = specialiser, specialiser.builder, new
        self._cases: dict[Apply, set[Case]] = {}
        self._ungated: set[Apply] = set()
        self._checks: list[tuple[Apply, str, Check]] = []
        self._failures: dict[Apply, ModelError] = {}
        if any(isinstance(maker(v), IfElse) for v in order):
            self._find_cases(outputs, [*dict.fromkeys(v.owner for v in order if v.owner)])

    def _find_cases(self, outputs: Sequence[Variable], nodes: Sequence[Apply]) -> None:
        found = {v.owner: _ALWAYS for v in outputs}
        for node in reversed(nodes):
            if (own := found[node]) != _ALWAYS:
                self._cases[node] = own
                # Sizes, indices and the parameters of draws must not come to read a condition.
                if node in self._ungated or not all(map(is_real, node.outputs)):
                    self._ungated.update([node, *(v.owner for v in node.inputs)])
            for position, x in enumerate(node.inputs):
                needed = own
                if position and isinstance(node.op, IfElse):
                    branch = node.inputs[0], position <= node.op.n_outs
                    needed = {case | {branch} for case in own}
                found[x.owner] = _merged({*found.get(x.owner, ()), *needed})

    def compute(self, node: Apply, inputs: Sequence[Any]) -> Sequence[Any]:
        """The outputs of `node` on these inputs."""
        if self._failures and isinstance(node.op, IfElse):
            count = node.op.n_outs
            others = [None, *inputs[1 + count :], *inputs[1 : 1 + count]]
            inputs = [other if x is None else x for x, other in zip(inputs, others)]
        failed = self._failures and any(x is None for x in inputs)
        if node not in self._cases:
            if failed:
                raise next(iter(self._failures.values()))
            return self.specialiser.compute(node, inputs)
        lookups, checks = self.specialiser.lookups, self.builder.checks
        outside, count = lookups.lazy, len(checks)
        lookups.lazy = True
        try:
            if not failed:
                shield = self._valid if isinstance(node.op, RandomVariable) else self._gated
                return self.specialiser.compute(node, shield(node, inputs))
        except ModelError as error:
            self._failures[node] = error
        finally:
            lookups.lazy = outside
            self._checks += [(node, *checks.popitem()[1]) for _ in range(count, len(checks))]
        return [None] * node.nout

    def finish(self, kept: Container[Variable]) -> None:
        """Add the checks, now that all conditions are known."""
        builder = self.builder
        for node, name, check in self._checks:
            holds = builder.elemwise(at.or_, check.holds, self._idle(self._cases[node]))
            builder.require(name, replace(check, holds=holds))
        for node, error in self._failures.items():
            idle = self._idle(self._cases[node])
            if builder.kind(idle) == Kind.LATENT:
                demand = f"it must not take the branch that fails ({str(error).rstrip('.')})"
                builder.require("an ifelse", Check(idle, demand))
            elif not builder.fixed(idle, "A condition"):
                raise error
        # What holds only within a branch is read anew if it is looked up, unless it cannot be.
        for node in self._cases if self._checks or self._failures else ():
            for x in node.outputs:
                if self.new[x] is not None and (is_draw(x) or x in kept):
                    self.new[x] = self._where_defined(x)
                elif self.new[x] is None or not is_rng(x):
                    del self.new[x]

    def _where_defined(self, x: Variable) -> Tensor:
        """What `x` has become. Where it is undefined it is NaN, or else raises if it is read."""
        builder, result = self.builder, self.new[x]
        ancestors = {v.owner for v in postorder([x], arguments)}
        for _, name, check in (own for own in self._checks if own[0] in ancestors):
            if is_real(result):
                (holds,) = builder.apply(at.math.All(), [check.holds])
                result = builder.switch(holds, result, np.nan)
            else:
                message = f"{name!r} is undefined where its branch is not taken: {check.demand}."
                result = builder.asserted(result, check.holds, message)
        return result

    def _idle(self, cases: Iterable[Case]) -> Tensor:
        """Whether none of `cases` occurs."""
        apply, idle = self.builder.elemwise, self.builder.constant(True)
        for case in cases:
            if all(self.new[condition] is not None for condition, _ in case):
                misses = (apply(at.eq if true else at.neq, self.new[c], 0) for c, true in case)
                idle = apply(at.and_, idle, reduce(partial(apply, at.or_), misses))
        return idle

    def _valid(self, node: Apply, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs of a draw, with valid stand-ins for parameters that a condition may guard."""
        op, builder, params = node.op, self.builder, inputs[3:]
        if node.outputs[1] in self.specialiser.exposed:
            return inputs  # a mixture that is observed checks only the selected component
        conditions = (self.new.get(c) for case in self._cases[node] for c, _ in case)
        read = builder.kinds.keys() & leaves(c for c in conditions if c is not None)
        law = law_of(op, params)
        checks = [check for check in law.checks() if not read.isdisjoint(leaves([check.holds]))]
        widths = [builder.shape(x)[x.ndim - ndim :] for x, ndim in zip(params, op.ndims_params)]
        candidates = product(*map(_plain_values, widths)) if checks else ()
        stand_ins = next((values for values in candidates if _allows(op, values)), None)
        if stand_ins is None:
            return inputs
        safe = list(params)
        for check in checks:
            holds = self.specialiser.adopt(check.by_event)
            builder.require(node.outputs[1].name or op.name, Check(holds, check.demand))
            for position, param in enumerate(params):
                if param in postorder([check.holds], arguments):
                    by_entry = builder.pad(holds, 0, len(widths[position]))
                    safe[position] = builder.switch(by_entry, safe[position], stand_ins[position])
        return [*inputs[:3], *safe]

    def _gated(self, node: Apply, inputs: Sequence[Any]) -> Sequence[Any]:
        """`inputs`, which a gradient (it may be NaN) now reaches only if their branch is taken."""
        builder, op = self.builder, maker(node.outputs[0])
        case = frozenset.intersection(*self._cases[node])
        curved = isinstance(op, (aes.ScalarOp, Prod, *_PRODUCTS, *MATRIX_OPS))
        if not case or node in self._ungated or not curved or isinstance(op, _LINEAR):
            return inputs
        gated = list(inputs)
        for position, (old, x) in enumerate(zip(node.inputs, inputs)):
            # Closed forms and changes of variables follow continuous latents through these.
            followed = isinstance(op, _PRODUCTS) or old in self.specialiser.exposed
            if not is_real(x) or isinstance(x, Constant):
                continue
            if not (followed and self.specialiser.rounding.is_continuous(old, x)):
                (frozen,) = builder.node(disconnected_grad_, [x], [(x.dtype, builder.shape(x))])
                gated[position] = builder.switch(self._idle([case]), frozen, x)
        return gated


def _plain_values(shape: Sequence[int]) -> Sequence[Any]:
    """Parameters of this shape, of which most families allow one."""
    if not shape:
        return 1, 2, 0.5
    return [
        np.eye(shape[0], shape[1]) if len(shape) == 2 else np.full(shape, 1 / max(shape[-1], 1))
    ]


def _allows(op: RandomVariable, values: Sequence[Any]) -> bool:
    law = law_of(op, [constant(value) for value in values])
    return all(value_of(check.holds).all() for check in law.checks())


def _merged(cases: set[Case]) -> set[Case]:
    """Fewer cases that cover these."""
    for a, b in permutations(cases, 2):
        opposite = len(a) == len(b) and len({condition for condition, _ in a ^ b}) == 1
        if a < b or opposite:
            return _merged(cases - {a, b} | {a & b})
    return cases if len(cases) <= _MOST_CASES else {frozenset.intersection(*cases)}
