"""The operations on a message's batch dimensions."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import rearrange as moves
from aeppl_sigma.messages.booleans import all_of, decide, guards
from aeppl_sigma.messages.contents import Contents
from aeppl_sigma.messages.rearrange import Move, Rearrange
from aeppl_sigma.messages.sizes import Sizes, merge, sizes_of
from aeppl_sigma.messages.tensors import as_tensor, fold
from aeppl_sigma.messages.weights import LogWeights

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable
from typing_extensions import Self

Function = Callable[[TensorVariable], TensorVariable]


def as_dim(dim: Any, count: int, what: str) -> int:
    """A position among `count` dimensions, made non-negative."""
    if not isinstance(dim, numbers.Integral) or not -count <= int(dim) < count:
        raise MessageError(f"Expected {what} in [{-count}, {count - 1}], got {dim!r}.")
    return int(dim) % count


def as_dims(dims: Any, count: int, what: str) -> list[int]:
    """Distinct positions among `count` dimensions, made non-negative."""
    if not isinstance(dims, Iterable):
        raise MessageError(f"Expected a list of dimensions for {what}, got {dims!r}.")
    positions = [as_dim(dim, count, what) for dim in dims]
    if len(set(positions)) < len(positions):
        raise MessageError(f"Expected distinct dimensions for {what}, got {positions}.")
    return positions


def _as_sizes(sizes: Any, smallest: int, what: str) -> tuple[int, ...]:
    values = tuple(sizes) if isinstance(sizes, Iterable) else ()
    if not values or not all(
        isinstance(n, numbers.Integral) and int(n) >= smallest for n in values
    ):
        raise MessageError(
            f"Expected whole numbers of at least {smallest} for {what}, got {sizes!r}."
        )
    return tuple(map(int, values))


def _as_index(index: Any) -> TensorVariable:
    tensor = as_tensor(index, "index", keep_integers=True)
    if tensor.type.shape == (0,):
        return constant([], "int64")
    mask = str(getattr(index, "dtype", "")) == "bool"
    if tensor.ndim != 1 or tensor.dtype != "int64" or mask:
        raise MessageError(f"Expected a vector of integers for index, got {index!r}.")
    return fold(tensor)


class BatchOperations(Contents):
    """The part of `Message` that rearranges batch entries.

    New entries are identities: a parameter of zeros, and unnormalised weights of ones.
    """

    def _dim(self, dim: Any, what: str = "dim") -> int:
        if not self._batch:
            raise MessageError(f"Expected a message with batch dimensions, got {self.shape}.")
        return as_dim(dim, len(self._batch), what)

    def _map_particles(self, function: Function) -> dict[str, Any]:
        """`function` of the particles and log densities that have batch axes."""
        return {
            "_particles": tuple(function(x) if x.ndim > 2 else x for x in self._particles),
            "_densities": tuple(function(x) if x.ndim > 1 else x for x in self._densities),
        }

    def _map_batch(self, function: Function, batch: Sizes, **fields: Any) -> Self:
        parameter = None if self._parameter is None else function(self._parameter)
        weights = LogWeights((function(self._weights.total),)) if self._weights else LogWeights()
        fields = fields or self._map_particles(function)
        for tensor in (parameter, *weights.terms):
            if tensor is not None and None in batch:
                batch = merge(batch, sizes_of(tensor))
        return self._replace(_batch=batch, _parameter=parameter, _weights=weights, **fields)

    def _shuffle(self, order: Sequence[int | str]) -> Self:
        count = len(self._batch)
        batch = tuple(self._batch[axis] if isinstance(axis, int) else 1 for axis in order)
        return self._map_batch(lambda x: x.dimshuffle(*order, *range(count, x.ndim)), batch)

    def _move_last(self, dims: Sequence[int]) -> Self:
        order = [axis for axis in range(len(self._batch)) if axis not in dims] + list(dims)
        return self if order == sorted(order) else self._shuffle(order)

    def _move(self, move: Move, *index: TensorVariable) -> Self:
        batch = move.shape(self.b_shape, moves.known(index))
        return self._map_batch(lambda x: Rearrange(move)(x, *index), batch)

    def _move_and_fill(self, move: Move, axis: int, *index: TensorVariable) -> Self:
        """As `_move`, where new entries along `axis` need particles too."""
        batch = move.shape(self.b_shape, moves.known(index))
        uniform, op = self._uniform_along(axis), Rearrange(move)

        def fill(x: TensorVariable) -> TensorVariable:
            first = _first(x, axis)
            if len(batch) > len(self._batch):
                first = at.shape_padaxis(first, axis)
            return first + op(at.zeros_like(x), *index)

        return uniform._map_batch(lambda x: op(x, *index), batch, **uniform._map_particles(fill))

    def _uniform_along(self, axis: int) -> Self:
        """This message, checked to have the same particles in all entries along `axis`."""
        own = [x for x in self._particles if x.ndim > 2]
        own += [x for x in self._densities if x.ndim > 1]
        checks = guards(
            all_of(decide(at.all(at.eq(x, _first(x, axis)))) for x in own),
            "Expected the same particles in all batch entries that are merged or filled, "
            "got different ones.",
        )
        if not checks:
            return self
        weights = self._weights + LogWeights(tuple(checks)) if self._weights else self._weights
        densities = tuple(sum(checks, density) for density in self._densities)
        return self._replace(_weights=weights, _densities=densities)

    def batch_permute(self, target_dims: Iterable[int]) -> Self:
        """Put the batch dimensions in the order `target_dims`."""
        order = as_dims(target_dims, len(self._batch), "target_dims")
        if len(order) != len(self._batch):
            raise MessageError(f"Expected {len(self._batch)} target_dims, got {len(order)}.")
        return self._shuffle(order)

    def batch_unsqueeze(self, dim: int) -> Self:
        """Insert a batch dimension of size 1 at `dim`."""
        order: list[int | str] = list(range(len(self._batch)))
        order.insert(as_dim(dim, len(order) + 1, "dim"), "x")
        return self._shuffle(order)

    def batch_index_select(self, dim: int, index: Any) -> Self:
        """Slice i of the result, along `dim`, is slice ``index[i]`` of this message."""
        return self._move(moves.Select(self._dim(dim)), _as_index(index))

    def batch_index_put(self, dim: int, index: Any) -> Self:
        """Slice ``index[i]`` of the result, along `dim`, is slice i; the rest are identities.

        The indices must be distinct. The new size is ``max(index) + 1``.
        """
        axis, index = self._dim(dim), _as_index(index)
        values = moves.known([index])
        if values is not None and np.array_equal(np.sort(values), np.arange(len(values))):
            return self._move(moves.Put(axis), index)
        return self._move_and_fill(moves.Put(axis), axis, index)

    def batch_diagonal(self, dim1: int = 0, dim2: int = 1) -> Self:
        """Replace `dim1` and `dim2` by their diagonal, as the last batch dimension."""
        dims = as_dims([dim1, dim2], len(self._batch), "dim1 and dim2")
        return self._move_last(dims)._move(moves.Diagonal(len(self._batch) - 2))

    def batch_diag_embed(
        self, diag_dim: int = -1, target_dim1: int = -2, target_dim2: int = -1
    ) -> Self:
        """Put `diag_dim` on the diagonal of two dimensions of the result, among identities."""
        diag, last = self._dim(diag_dim, "diag_dim"), len(self._batch) - 1
        targets = as_dims([target_dim1, target_dim2], last + 2, "target_dim1 and target_dim2")
        order = list(range(last))
        for source, target in enumerate(sorted(targets), last):
            order.insert(target, source)
        return self._move_last([diag])._move_and_fill(moves.Embed(last), last)._shuffle(order)

    def batch_narrow(self, dim: int, length: int) -> Self:
        """Keep the first `length` entries along `dim`."""
        (length,) = _as_sizes([length], 0, "length")
        return self._move(moves.Resize(self._dim(dim), length, grow=False))

    def batch_broaden(self, dim: int, length: int) -> Self:
        """Append identities along `dim`, up to the greater size `length`."""
        axis, (length,) = self._dim(dim), _as_sizes([length], 0, "length")
        return self._move_and_fill(moves.Resize(axis, length, grow=True), axis)

    def batch_summarize(self, dim: int, reduce: str = "mean") -> Self:
        """Remove `dim`, multiplying the weights along it.

        Parameters are averaged, or with ``reduce="sum"`` added, which multiplies the densities
        that natural parameters stand for.
        """
        axis = self._dim(dim)
        if len(self._batch) == 1:
            raise MessageError(
                "Expected at least 2 batch dimensions for batch_summarize, got 1. "
                "Call batch_unsqueeze(0) first."
            )
        if reduce not in ("mean", "sum"):
            raise MessageError(f"Expected 'mean' or 'sum' for reduce, got {reduce!r}.")
        uniform, parameter = self._uniform_along(axis), self._parameter
        if parameter is not None:
            count = parameter.shape[axis] if reduce == "mean" else 1
            parameter = parameter.sum(axis) / as_float(count)
        weights = LogWeights()
        if self._weights:
            weights = LogWeights((LogWeights((uniform._weights.total,)).contract((), [axis]),))

        def drop(x: TensorVariable) -> TensorVariable:
            return _first(x, axis).dimshuffle([k for k in range(x.ndim) if k != axis])

        batch = self._batch[:axis] + self._batch[axis + 1 :]
        particles = uniform._map_particles(drop)
        return self._replace(_batch=batch, _parameter=parameter, _weights=weights, **particles)

    def batch_flatten(self, dims: Iterable[int] | None = None) -> Self:
        """Merge `dims` (by default all), in the order given, into one last batch dimension."""
        count = len(self._batch)
        merged = as_dims(range(count) if dims is None else dims, count, "dims")
        if not merged:
            raise MessageError("Expected at least one batch dimension to flatten, got none.")
        return self._move_last(merged)._move(moves.Regroup(count - len(merged), count, (-1,)))

    def batch_reshape(self, new_batch_shape: Iterable[int]) -> Self:
        """Give the same entries another batch shape, in which one size may be -1."""
        sizes = _as_sizes(new_batch_shape, -1, "new_batch_shape")
        if sizes.count(-1) > 1:
            raise MessageError(f"Expected at most one -1 in new_batch_shape, got {sizes}.")
        return self._move(moves.Regroup(0, len(self._batch), sizes))

    def batch_expand(self, new_batch_shape: Iterable[int]) -> Self:
        """Repeat batch dimensions of size 1. A size of -1 leaves a dimension as it is."""
        sizes = _as_sizes(new_batch_shape, -1, "new_batch_shape")
        if len(sizes) != len(self._batch):
            raise MessageError(f"Expected {len(self._batch)} sizes to expand to, got {sizes}.")
        return self._move(moves.Expand(tuple(None if size == -1 else size for size in sizes)))


def _first(x: TensorVariable, axis: int) -> TensorVariable:
    return Rearrange(moves.Resize(axis, 1, grow=False))(x)
