"""The measurable Op of a variable whose latents are summed out."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import replace
from aeppl_sigma.backend.walks import is_rng, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.evidence import log_evidence
from aeppl_sigma.inference.method import Method
from aeppl_sigma.measurable.unmeasurable import Forwarding
from aeppl_sigma.model.laws import law_of
from aeppl_sigma.model.laws.free import settled
from aeppl_sigma.model.reader.snapshot import Snapshot

import aesara.tensor as at
import numpy as np
from aeppl import transforms
from aeppl.abstract import MeasurableVariable, UnmeasurableVariable, ValuedVariable
from aeppl.logprob import _logprob
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.random.basic import VonMisesRV
from aesara.tensor.random.op import RandomVariable


@dataclass(eq=False)
class Siblings:
    """Variables that share summed-out latents, as a model of their own.

    Attributes
    ----------
    children
        Parents first. Their graphs end in `parents`.
    parents
        Placeholders for everything that comes from outside, in the order of first use.
    parent_counts
        For each child, how many of `parents` it and the earlier ones use.
    request
        What was asked for. Equal requests give equal Ops.
    """

    children: list[Variable]
    parents: list[Variable]
    parent_counts: list[int]
    method: Method | None
    seed: int
    request: Hashable
    _evidence: dict[int, tuple[Variable, list[Variable], Snapshot]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_evidence": {}}

    def log_evidence(self, values: Sequence[Variable], parents: Sequence[Variable]) -> Variable:
        """log p(the first children have `values` | `parents`)."""
        count = len(values)
        # One Op for each count: the terms of the chain rule then merge, and cancel exactly.
        if count not in self._evidence or self._evidence[count][2].is_stale:
            slots = [child.type() for child in self.children[:count]]
            realized = dict(zip(self.children, slots))
            graph = log_evidence(realized=realized, method=self.method, seed=self.seed)
            self._evidence[count] = graph, slots, Snapshot(self.children)
        graph, slots, _ = self._evidence[count]
        return replace([graph], dict(zip([*slots, *self.parents], [*values, *parents])))[0]


class Marginal(Forwarding):
    """One of `siblings`, scored by the chain rule: log p(this one | the earlier ones, the parents).

    Its inputs are a forward draw, which it passes on, then the earlier siblings, then the parents.
    Each Op has one output, because aeppl pairs values with outputs in its caller's order.
    """

    default_transform: transforms.RVTransform | None = None

    def __init__(self, siblings: Any = None, position: int = 0) -> None:
        self.siblings, self.position = siblings, position

    def __init_subclass__(cls) -> None:
        if "transform" in vars(cls):
            # aeppl is deriving a class for a value transform, and registers this Op's density
            # under it. So it equals no other, and its Jacobian must be a scalar like that density.
            cls.id_obj = object()
            cls.transform = _Summed(vars(cls)["transform"])

    def _identity(self) -> tuple[Any, ...]:
        request = self.siblings and self.siblings.request
        return type(self), self.position, self.default_transform, request

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Marginal) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(type(self))

    def __str__(self) -> str:
        return type(self).__name__

    def __copy__(self) -> "Marginal":
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin


MeasurableVariable.register(Marginal)


class _Summed(transforms.RVTransform):
    """A value transform whose log Jacobian is one number."""

    def __init__(self, inner: transforms.RVTransform) -> None:
        self.inner = inner

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self.inner.forward(value, *inputs)

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self.inner.backward(value, *inputs)

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        terms = self.inner.log_jac_det(value, *inputs)
        if isinstance(self.inner, transforms.ScaleTransform):
            terms = at.fill(value, terms)  # it leaves this to broadcasting
        return at.sum(terms)


def is_random(node: Apply) -> bool:
    """Whether `node` draws: a random variable, a scan over some, or a marginal."""
    return any(map(is_rng, node.inputs)) or isinstance(node.op, Marginal)


def label(node: Apply) -> str:
    """What an error calls the variable that `node` makes."""
    named = next((x.name for x in node.outputs if x.name), None)
    if named is None and isinstance(node.op, Marginal):
        return label(node.op.siblings.children[node.op.position].owner)
    return named or f"an unnamed {node.op.name if isinstance(node.op, RandomVariable) else 'value'}"


def summed_out_of(marginal: Variable) -> list[Variable]:
    """The random variables in the forward draw of what `marginalize` returned."""
    draw, *given = marginal.owner.inputs
    return [x for node in toposort([draw], set(given)) if is_random(node) for x in node.outputs]


def unvalued(variables: Sequence[Variable]) -> list[Apply]:
    """The nodes that make those `variables` which aeppl has not bound to a value."""
    return [x.owner for x in variables if x.owner and not isinstance(x.owner.op, ValuedVariable)]


def _require_values(name: str, given: Sequence[Variable]) -> None:
    for node in reversed(postorder(unvalued(given), lambda node: unvalued(node.inputs))):
        if is_random(node):
            raise ModelError(
                f"The density of {name} needs a value for {label(node)}. Give it one, or add it "
                "to `over`. Variables that `marginalize` returned take the place of the originals."
            )


@_logprob.register
def _marginal_logprob(
    op: Marginal, values: Sequence[Variable], draw: Variable, *given: Variable, **options: Any
) -> Variable:
    (value,) = values
    child = op.siblings.children[op.position]
    name = child.name or label(child.owner)
    if isinstance(op, UnmeasurableVariable) and value.ndim:
        raise ModelError(
            f"The marginal density of {name} is one number, but aeppl would transform or mix "
            "it entry by entry. Apply `marginalize` to the finished variable instead."
        )
    _require_values(name, given)
    earlier, parents = given[: op.position], given[op.position :]
    log_density = op.siblings.log_evidence([*earlier, value], parents)
    if earlier:
        before = op.siblings.log_evidence(earlier, parents)
        log_density = at.switch(before > -np.inf, log_density - before, -np.inf)
    if op.default_transform is not None and options.get("use_jacobian", True):
        log_density += op.default_transform.log_jac_det(value.owner.inputs[1])
    return log_density


def _fixed_transform(child: Variable) -> transforms.RVTransform | None:
    """The transform onto the support of a plain distribution, if no parameter moves that."""
    if not isinstance(child.owner.op, RandomVariable):
        return None
    if isinstance(child.owner.op, VonMisesRV):
        return transforms.CircularTransform()
    support = law_of(child.owner.op, child.owner.inputs[3:]).support()
    if support.kind == "simplex":
        return transforms.SimplexTransform()
    ends = map(settled, (support.lower, support.upper))
    bounds = [end if isinstance(end, Constant) else None for end in ends]
    if support.kind != "real" or bounds == [None, None]:
        return None
    return transforms.IntervalTransform(lambda *inputs: bounds)


@transforms._default_transformed_rv.register
def _default_transform(op: Marginal, node: Apply) -> Apply | None:
    transform = _fixed_transform(op.siblings.children[op.position])
    if transform is None:
        return None
    result = node.clone()
    result.op = copy.copy(op)
    result.op.transform = result.op.default_transform = _Summed(transform)
    return result
