"""Scalar expressions over the cells of arrays. Equal expressions are the same object."""

import itertools
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from aeppl_sigma.backend.walks import postorder
from aeppl_sigma.ops.fusion.arrays import functions
from aeppl_sigma.ops.fusion.program import Labels

import numpy as np
import scipy.special

_FUNCTIONS = functions(np, scipy.special)
_known: "WeakValueDictionary[tuple[Any, ...], Term]" = WeakValueDictionary()
_serials = itertools.count()


class Term:
    """An instruction of a `Program`, with terms for operands.

    Attributes
    ----------
    name : str
    operands : tuple of Term
    detail : tuple
        For an "input", its source and the labels of its axes; for a "constant", its value in hex.
    labels : frozenset of int
        The axes along which it varies.
    depth : int
        0 for inputs and constants.
    """

    __slots__ = ("__weakref__", "depth", "detail", "labels", "name", "operands", "serial")

    def __init__(self, name: str, operands: tuple["Term", ...], detail: tuple[Any, ...]) -> None:
        self.name, self.operands, self.detail = name, operands, detail
        self.serial = next(_serials)
        self.depth: int = max([operand.depth + 1 for operand in operands], default=0)
        own = [label for label in detail[1] if label is not None] if name == "input" else ()
        self.labels: frozenset[int] = frozenset(own).union(*[x.labels for x in operands])

    @property
    def value(self) -> float | None:
        """The value of a constant."""
        return float.fromhex(self.detail[0]) if self.name == "constant" else None


def _interned(name: str, operands: tuple[Term, ...], detail: tuple[Any, ...] = ()) -> Term:
    key = (name, operands, detail)
    term = _known.get(key)
    if term is None:
        term = _known[key] = Term(name, operands, detail)
    return term


def leaf(source: Any, labels: Labels) -> Term:
    """The cells of an array. An axis labelled None has length 1, or is of no interest."""
    return _interned("input", (), (source, labels))


def number(value: float) -> Term:
    return _interned("constant", (), (float(value).hex(),))


def apply(name: str, *operands: Term | float) -> Term:
    """An instruction, as it stands; or its value, if all operands are constants."""
    terms = tuple([x if isinstance(x, Term) else number(x) for x in operands])
    if all(term.name == "constant" for term in terms):
        with np.errstate(all="ignore"):
            return number(_FUNCTIONS[name](*[np.float64(term.value) for term in terms]))
    return _interned(name, terms)


def ordered(roots: Iterable[Term]) -> list[Term]:
    """The terms in `roots`, operands first."""
    return postorder(roots, attrgetter("operands"))


def relabelled(roots: list[Term], renames: Mapping[int, int | None]) -> list[Term]:
    """`roots` with some labels changed."""
    new: dict[Term, Term] = {}

    def affected(terms: Iterable[Term]) -> list[Term]:
        return [term for term in terms if not term.labels.isdisjoint(renames)]

    for term in postorder(affected(roots), lambda term: affected(term.operands)):
        if term.name == "input":
            source, labels = term.detail
            new[term] = leaf(source, tuple([renames.get(label, label) for label in labels]))
        else:
            new[term] = _interned(term.name, tuple([new.get(x, x) for x in term.operands]))
    return [new.get(root, root) for root in roots]
