"""Which latents each expression of a model reads, and how its Ops move entries about."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, leaves
from aeppl_sigma.backend.numpy_ops import numpy_function
from aeppl_sigma.backend.shapes import Shape, with_shape
from aeppl_sigma.model import indexing
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.ir import Model, Site
from aeppl_sigma.model.laws import Law

import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.shape import Reshape, Shape_i
from aesara.tensor.shape import Shape as ShapeOp

MOVES = (*indexing.READS, Reshape)
"""Ops whose result consists of entries of their first input, chosen by the others."""

# A latent with more entries than this is a plate, which its own lattice treats entry by entry.
_FEW_ENTRIES = 4
_UNBOUNDED_STATES = 64
_MAX_STATE_BITS = 10


def members(mask: int) -> Iterator[int]:
    """The positions of the bits that are set."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def union(masks: Iterable[int]) -> int:
    """The bits that any of `masks` has."""
    result = 0
    for mask in masks:
        result |= mask
    return result


def expressions_of(site: Site) -> list[Tensor]:
    """All that the density of `site` is a function of."""
    return [site.value, *site.law.params]


class Structure:
    """The latents of a model, numbered so that a set of them is the bits of one integer.

    `aliases` maps expressions to the latents that were put in their place in the model.
    """

    def __init__(self, model: Model, aliases: Mapping[Variable, Tensor] | None = None) -> None:
        self.model, self.aliases = model, dict(aliases or {})
        self.sites = [site for site in model.sites if site.latent is not None]
        self.bit = {site.latent: 1 << number for number, site in enumerate(self.sites)}
        self._reads: dict[Variable, int] = dict(self.bit)
        self._reads.update({old: self.bit[new] for old, new in self.aliases.items()})
        self._sized: dict[Variable, Tensor] = {}
        self._guarded: set[Variable] = set()

    def reads(self, *expressions: Variable) -> int:
        """The latents that the values of `expressions` depend on."""
        for node in toposort(expressions, self._reads):
            is_shape = isinstance(node.op, (ShapeOp, Shape_i))
            mask = 0 if is_shape else union(self._reads.get(x, 0) for x in node.inputs)
            self._reads.update(dict.fromkeys(node.outputs, mask))
        return union(self._reads.get(x, 0) for x in expressions)

    @cached_property
    def readers(self) -> list[list[Site]]:
        """For each latent, the other sites that read it."""
        found: list[list[Site]] = [[] for _ in self.sites]
        for site in self.model.sites:
            for number in members(self.reads(*expressions_of(site))):
                if self.sites[number] is not site:
                    found[number].append(site)
        return found

    def children(self, site: Site) -> list[Site]:
        """The other sites that read the latent of `site`."""
        return self.readers[self.bit[site.latent].bit_length() - 1]

    def sites_in(self, mask: int) -> list[Site]:
        """The sites of these latents."""
        return [self.sites[number] for number in members(mask)]

    def shape(self, expression: Variable) -> Shape:
        """The concrete shape."""
        return tuple(self.model.examples.shape(expression))

    def size(self, mask: int) -> int:
        """The number of entries of these latents."""
        return sum(math.prod(self.shape(site.latent)) for site in self.sites_in(mask))

    def sized(self, expression: Variable) -> Tensor:
        """`expression` as a floating tensor with a complete static shape."""
        if expression not in self._sized:
            self._sized[expression] = with_shape(as_float(expression), self.shape(expression))
        return self._sized[expression]

    def concrete(self, expression: Variable) -> np.ndarray:
        """The value of an expression of the inputs, for which alone the plan then holds."""
        value = self.model.examples.value(expression)
        if expression not in self._guarded:
            self._guarded.add(expression)
            for root in self._tensors_within(expression):
                self.model.guards.append((root, np.array(self.model.examples.value(root))))
        return value

    def _tensors_within(self, expression: Variable) -> list[Variable]:
        if all(isinstance(leaf, Constant) for leaf in leaves([expression])):
            return []
        if hasattr(expression, "dtype"):
            return [expression]
        return [x for part in expression.owner.inputs for x in self._tensors_within(part)]

    def moved(self, node: Apply, ids: Sequence[np.ndarray]) -> np.ndarray:
        """What `node` makes of `ids` in place of its first inputs. The rest must be known."""
        if isinstance(node.op, Reshape):
            return ids[0].reshape(self.shape(node.outputs[0]))
        others = [self.concrete(x) for x in node.inputs[len(ids) :]]
        return np.asarray(numpy_function(node.op, node)(*ids, *others)).astype(np.int64)

    def plates(self, mask: int) -> int:
        """Those of these latents that have many entries."""
        sites = self.sites_in(mask)
        return union(b for site in sites if self.size(b := self.bit[site.latent]) > _FEW_ENTRIES)

    def finite(self, mask: int) -> int:
        """Those of these latents that take whole numbers, and are summed."""
        sites = self.sites_in(mask)
        return union(self.bit[s.latent] for s in sites if s.law.discrete and not s.sampled)

    def has_few_states(self, mask: int) -> bool:
        """Whether one table can hold all joint states of these finite latents."""
        sites = self.sites_in(mask)
        bits = sum(self.size(self.bit[s.latent]) * math.log2(self._states(s.law)) for s in sites)
        return bits <= _MAX_STATE_BITS

    def _states(self, law: Law) -> float:
        support = law.support()
        if support.lower is None or support.upper is None:
            return _UNBOUNDED_STATES
        lower, upper = map(self.model.examples.value, (support.lower, support.upper))
        return float(np.max(upper - lower, initial=0)) + 1
