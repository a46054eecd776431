"""Tensors that are not stored: expressions over stored ones, with sums still to be taken."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.ops.fusion import algebra
from aeppl_sigma.ops.fusion.program import Labels
from aeppl_sigma.ops.fusion.terms import Term, leaf, relabelled

from aesara.graph.basic import Variable

Leaves = frozenset[Term]

MAX_DEPTH, MAX_LEAVES, MAX_PIECES = 96, 48, 8
"""Past these, an expression is stored and started afresh, which keeps rewriting linear."""
LATTICE_ALLOWANCE = 40
"""How many times larger an expression may grow when storing it would take a whole lattice."""


class Piece(NamedTuple):
    """`term`, summed along the axes that are not in `labels`. The rest is as in `Output`."""

    term: Term
    labels: Labels
    frame: Leaves
    like: Leaves | None = None
    extra: Leaves = frozenset()

    @property
    def spanned(self) -> frozenset[int]:
        """The axes of its cells."""
        return frozenset().union(*[x.labels for x in self.frame | self.extra])

    @property
    def pending(self) -> bool:
        """Whether a sum is still to be taken."""
        return self.like is not None or not self.spanned.issubset(self.labels)

    @property
    def lattice(self) -> bool:
        """Whether it is an outer product: larger than any array that it is made of."""
        kept = frozenset(label for label in self.labels if label is not None)
        return len(kept) > 1 and not any(kept <= x.labels for x in self.frame | self.extra)

    def outline(self) -> "Piece":
        """Zeros of the same shape."""
        leaves = list(self.frame if self.like is None else self.like | self.extra)
        summed = dict.fromkeys(self.spanned.difference(self.labels))
        frame = frozenset(x for x in relabelled(leaves, summed) if x.labels)
        return Piece(algebra.ZERO, self.labels, frame)

    def early_outline(self) -> "Piece":
        """Zeros of the same shape, taken from the inputs of its jobs so as not to wait for them."""
        outline, frame = self.outline(), set[Term]()
        for term in outline.frame:
            source, labels = term.detail
            frame |= (
                source.piece.outline().along(labels).frame if isinstance(source, Job) else {term}
            )
        return outline._replace(frame=frozenset(frame))

    def spans(self, others: Sequence["Piece"]) -> bool:
        """Whether static shapes show that broadcasting with `others` would change nothing."""
        known = static_axes(self.frame if self.like is None else self.like | self.extra)
        pairs = (pair for other in others for pair in zip(self.labels, other.labels))
        return all(theirs is None or own in known for own, theirs in pairs)

    def along(self, labels: Labels) -> "Piece":
        """This piece, moved to the axes `labels`. No sum may be pending."""
        renames = {a: b for a, b in zip(self.labels, labels) if a is not None and a != b}
        if not renames:
            return self
        term, *frame = relabelled([self.term, *self.frame], renames)
        return Piece(term, tuple(renames.get(a, a) for a in self.labels), frozenset(frame))  # type: ignore[arg-type]

    def widened(self, others: Sequence["Piece"]) -> tuple["Piece", list[Term]]:
        """This piece broadcast with `others`, and their terms along its axes."""
        labels, fresh = list(self.labels), max(self.spanned, default=-1)
        for axis in reversed(range(len(labels))):
            if labels[axis] is None and any(other.labels[axis] is not None for other in others):
                labels[axis] = fresh = fresh + 1
        moved = [other.along(tuple(labels)) for other in others]
        field = "frame" if self.like is None else "extra"
        leaves = getattr(self, field).union(*[other.frame for other in moved])
        return self._replace(labels=tuple(labels), **{field: leaves}), [x.term for x in moved]


class Job(NamedTuple):
    """An array that a kernel must store: a piece, with its sums taken by `reduction`."""

    piece: Piece
    reduction: str
    dtype: str


def static_axes(leaves: Leaves) -> set[int]:
    """The axes along which some variable's length is static, and so is not 1."""
    return {
        label
        for source, labels in (term.detail for term in leaves)
        if isinstance(source, Variable)
        for label, length in zip(labels, source.type.shape)
        if length is not None and label is not None
    }


def stored(source: Any, varying: Iterable[bool]) -> Piece:
    """The piece for a variable or a job. Axes are numbered from the last, as they broadcast."""
    flags = list(varying)
    labels = tuple(len(flags) - 1 - axis if flag else None for axis, flag in enumerate(flags))
    term = leaf(source, labels)
    return Piece(term, labels, frozenset([term]))


def settled(piece: Piece, dtype: str, reduction: str = "sum") -> Piece:
    """A piece that reads the result of a kernel which computes `piece`."""
    job = Job(piece, reduction, dtype or "float64")
    return stored(job, (label is not None for label in piece.labels))


def combined(function: Callable[..., Term], pieces: Sequence[Piece], keep: bool = False) -> Piece:
    """A function of pieces without pending sums.

    With `keep`, it stays on the axes of the widest, so that it shares terms with that one's kin.
    """
    ndim = len(pieces[0].labels)
    if keep:
        base = max(pieces, key=lambda piece: piece.term.depth)
    else:
        varying = [any(p.labels[axis] is not None for p in pieces) for axis in range(ndim)]
        labels = tuple(ndim - 1 - axis if flag else None for axis, flag in enumerate(varying))
        base = Piece(algebra.ZERO, labels, frozenset())
    base, terms = base.widened(pieces)
    return base._replace(term=function(*terms))


class Lazy(NamedTuple):
    """The sum of some pieces of one shape.

    `dtype` is the widest floating type that went into it, if any. A `cotangent` is linear in the
    beliefs of a contraction. Its sums are put off while it is a lattice, so that the factors
    which follow them in the graph of a gradient can join the same loop.
    """

    pieces: tuple[Piece, ...]
    dtype: str
    cotangent: bool = False

    @property
    def computed(self) -> bool:
        """Whether there is more to it than reading an array or a number."""
        piece = self.pieces[0]
        simple = not piece.term.depth and piece.frame <= {piece.term} and not piece.pending
        return len(self.pieces) > 1 or not simple

    @property
    def lattice(self) -> bool:
        return any(piece.lattice for piece in self.pieces)

    def plain(self) -> Piece:
        """One piece without pending sums."""
        pieces = [settled(p, self.dtype) if p.pending else p for p in self.pieces]
        return pieces[0] if len(pieces) == 1 else combined(_add_all, pieces, self.cotangent)

    def each(self, change: Callable[[Piece], Piece]) -> "Lazy":
        return self._replace(pieces=tuple(map(change, self.pieces)))

    def bounded(self) -> "Lazy":
        """This tensor, with each piece that has grown too long computed by a kernel of its own."""

        def bound(piece: Piece) -> Piece:
            excess = max(piece.term.depth / MAX_DEPTH, len(piece.frame | piece.extra) / MAX_LEAVES)
            too_long = excess > 1 and (excess > LATTICE_ALLOWANCE or not piece.lattice)
            return settled(piece, self.dtype) if too_long else piece

        pieces = (self.plain(),) if len(self.pieces) > MAX_PIECES else self.pieces
        return self._replace(pieces=tuple(map(bound, pieces)))


def _add_all(*terms: Term) -> Term:
    return reduce(algebra.add, terms)


def linear(
    x: Lazy,
    function: Callable[..., Term],
    factors: Sequence[Piece],
    inside: Callable[..., Any] = lambda *terms: True,
) -> Lazy:
    """``function(x, *factors)``, which is linear in the cotangent `x`.

    A pending sum with a small result is taken first, unless ``inside(x, *factors)`` says that
    there is a gain in working on its cells.
    """

    def change(piece: Piece) -> Piece:
        wide, terms = piece.widened(factors)
        if piece.pending and not piece.lattice and not inside(piece.term, *terms):
            piece = settled(piece, x.dtype)
            wide, terms = piece.widened(factors)
        return wide._replace(term=function(piece.term, *terms))

    return summed([x.each(change)]) if len(x.pieces) > 1 else x.each(change)


def summed(addends: Sequence[Lazy]) -> Lazy:
    """The sum of cotangents, with pieces that have the same cells and sums joined."""
    pieces = [piece for addend in addends for piece in addend.pieces]
    plain = [piece for piece in pieces if not piece.pending]
    joined: dict[Any, Piece] = {}
    for piece in pieces:
        key = (piece.labels, piece.frame, piece.like)
        if key in joined:
            term = algebra.add(joined[key].term, piece.term)
            joined[key] = piece._replace(term=term, extra=joined[key].extra | piece.extra)
        elif piece.pending:
            joined[key] = piece
    pieces = [*joined.values(), *([combined(_add_all, plain, keep=True)] if plain else [])]
    if len(pieces) > 1:
        outlines = [piece.early_outline() for piece in pieces]
        # A piece that waited for the others' arrays only for their shape would get a later kernel.
        pieces = [p if p.spans(outlines) else p.widened(outlines)[0] for p in pieces]
    return Lazy(tuple(pieces), max(addend.dtype for addend in addends), cotangent=True)
