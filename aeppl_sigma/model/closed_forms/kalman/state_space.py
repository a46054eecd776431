"""The arrays that the Kalman Ops take, from a chain's equations."""

import math
from collections.abc import Sequence

from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.backend.shapes import compact, reshaped, shuffled
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine
from aeppl_sigma.model.closed_forms.kalman.chain_form import ChainForm, Timed
from aeppl_sigma.model.closed_forms.kalman.timeline import NotAChain, places
from aeppl_sigma.model.closed_forms.tensors import Tensor

import aesara.tensor as at
import numpy as np

_LONG_GAP = 8


class _Stack:
    """A matrix for each sequence and each of `steps`, filled entry by entry.

    Rows are flat positions in (sequences, `height`), and columns in (sequences, `width`).

    Attributes
    ----------
    pattern
        Where any of the matrices has an entry.
    """

    def __init__(self, count: int, steps: int, height: int, width: int = 1) -> None:
        self._shape, self._steps = (count, height, width), steps
        self._total = tn.filled(0, 2)
        self.pattern = np.zeros((height, width), bool)

    def add(self, values: Tensor, rows: np.ndarray, columns: np.ndarray, first: int = 0) -> None:
        """Add `values`, of shape (steps from `first`, or 1, entries), unless a column is absent."""
        _, height, width = self._shape
        rows, columns = (x.ravel() for x in np.broadcast_arrays(rows, columns))
        present, size = columns != ABSENT, math.prod(self._shape)
        if tn.is_all(values, 0) or not present.any():
            return
        self.pattern[rows[present] % height, columns[present] % width] = True
        length = tn.shape_of(values)[0]
        if length > 1:
            before, after = (
                np.zeros((n, len(rows))) for n in (first, self._steps - first - length)
            )
            values = tn.concatenated([as_float(before), values, as_float(after)])
        cells = np.where(present, rows * width + columns % width, ABSENT)
        for sources in tn.sources_of(cells, size).T:
            part = values
            if not np.array_equal(sources, np.arange(len(cells))):
                part = values[:, constant(np.maximum(sources, 0))]
                part = tn.made(part, [values], (tn.shape_of(values)[0], size))
                part = tn.times(part, as_float(sources[None] != ABSENT))
            self._total = tn.plus(self._total, part)

    def add_ones(self, rows: np.ndarray, columns: np.ndarray) -> None:
        self.add(as_float(np.ones((1, len(rows)))), rows, columns)

    def add_vector(self, values: Tensor, timed: Timed, rows: np.ndarray, first: int = 0) -> None:
        """Add `values`, which broadcast to the equation's shape, to the only column."""
        self.add(_by_step(values, timed.equation.value.shape[1:]), rows, np.array(0), first)

    def add_noise(self, timed: Timed, rows: np.ndarray, first: int = 0) -> None:
        """Add the covariance of the equation's noise."""
        noise, each = timed.equation.noise, timed.equation.value.shape[1:]
        if timed.equation.is_vector:
            each = (*each, timed.event_size)
        else:
            # The sign stays, so that the kernel refuses a negative sd.
            noise = tn.entrywise(lambda sd: sd * abs(sd), noise)
        events = rows.reshape(-1, timed.event_size)
        self.add(_by_step(noise, each), events[:, :, None], events[:, None, :], first)

    def tensor(self) -> Tensor:
        """The matrices, of shape (sequences, steps or 1, height, width)."""
        length = tn.shape_of(self._total)[0]
        total = tn.stretched(self._total, (length, math.prod(self._shape)))
        return shuffled(reshaped(total, (length, *self._shape)), [1, 0, 2, 3])


class _Update:
    """``x = same_time @ x + earlier @ x_before + offset + noise``, while it is being filled."""

    def __init__(self, count: int, steps: int, d: int) -> None:
        self.same_time, self.earlier, self.noise, self.loading = (
            _Stack(count, steps, d, d) for _ in range(4)
        )
        self.offset = _Stack(count, steps, d)

    def add(self, timed: Timed, rows: np.ndarray) -> None:
        self.offset.add_vector(timed.equation.mean.offset, timed, rows)
        if timed.equation.is_vector:
            self.noise.add_noise(timed, rows)
            self.loading.add_ones(rows, rows)
        else:  # an sd has twice the range of a variance
            sd = tn.entrywise(lambda sd: at.switch(sd < 0, np.nan, sd), timed.equation.noise)
            self.noise.add_ones(rows, rows)
            self.loading.add(_by_step(sd, timed.equation.value.shape[1:]), rows, rows)

    def solved(self) -> list[Tensor]:
        """The transition, the drift, the noise's covariance and its loading, once solved for x."""
        earlier, offset, loading = (x.tensor() for x in (self.earlier, self.offset, self.loading))
        if self.same_time.pattern.any():
            inverse = _resolvent(self.same_time.tensor(), self.same_time.pattern)
            earlier, offset, loading = (_product(inverse, x) for x in (earlier, offset, loading))
        noise = self.noise.tensor()
        shape = np.broadcast_shapes(tn.shape_of(noise), tn.shape_of(loading))
        noise, loading = (tn.stretched(x, shape) for x in (noise, loading))
        return [earlier, shuffled(offset, [0, 1, 2]), noise, loading]


def kalman_inputs(form: ChainForm) -> list[Tensor]:
    """The arrays of a `StateSpace` and the mask, each with a leading axis of sequences."""
    start = [shuffled(x, [0, *range(2, x.ndim)]) for x in _start(form).solved()[1:]]
    (*move, loading), (*data, mask) = _move(form).solved(), _data(form)
    return [*start[:2], *move, *data, start[2], loading, mask]


def growth_in_gaps(transition: Tensor, mask: np.ndarray) -> list[Tensor]:
    """The factors by which the states grow in the long gaps of any column of the data."""
    _, steps, d, _ = shape = tn.shape_of(transition)
    seen = mask if d > 1 else mask.any(-1, keepdims=True)
    last_seen = np.maximum.accumulate(seen * np.arange(mask.shape[1])[:, None], 1)
    lengths = np.diff(last_seen, axis=1).max((0, 2), initial=0)
    if not len(ends := np.flatnonzero(lengths >= _LONG_GAP)):
        return []
    if steps == 1:
        return [_growth(transition, int(lengths.max()))]
    found, identity, sizes = [], as_float(np.eye(d)[None, None]), np.log2(lengths[ends]) // 1
    for own in (ends[sizes == size] for size in np.unique(sizes)):  # gaps of like lengths together
        back = np.arange(count := int(lengths[own].max()))[::-1]
        places = tn.numbers(shape)[:, np.maximum(own[:, None] - back, 0)].reshape(-1, count, d, d)
        inside = np.tile(back < lengths[own, None], (shape[0], 1))[..., None, None]
        moves = tn.entrywise(
            at.switch, constant(inside), tn.at_positions(transition, places), identity
        )
        found.append(_growth(moves, count))
    return found


def _growth(moves: Tensor, count: int) -> Tensor:
    """The diagonal of the product of so many `moves`. Its other entries depend on the units."""

    def steps(x: Tensor, *span: int) -> Tensor:
        shape = tn.shape_of(x)
        return x if shape[1] == 1 else tn.at_positions(x, tn.numbers(shape)[:, slice(*span)])

    total = identity = as_float(np.eye(tn.shape_of(moves)[-1])[None, None])
    while count:  # neighbours are multiplied in pairs
        total = _product(total, steps(moves, count - 1, count)) if count % 2 else total
        if count := count // 2:
            moves = _product(steps(moves, 1, 2 * count, 2), steps(moves, 0, 2 * count, 2))
    return tn.entrywise(at.mul, total, identity)


def _start(form: ChainForm) -> _Update:
    state, timeline = form.state, form.timeline
    update = _Update(state.count, 1, state.d)
    held = np.flatnonzero(state.origins != ABSENT)
    copies = held[state.homes[state.origins[held]] != held]
    update.same_time.add_ones(copies, state.homes[state.origins[copies]])
    homes = np.full(timeline.n_series + 1, ABSENT)
    homes[timeline.series[timeline.static]] = state.homes[timeline.static]
    for timed in form.starts:
        rows = homes[timed.nodes]
        update.add(timed, rows)
        for reading in timed.readings:
            update.same_time.add(reading.weights, rows[:, None], homes[reading.series])
    return update


def _move(form: ChainForm) -> _Update:
    state, slots = form.state, form.state.slots
    update = _Update(state.count, form.steps - 1, state.d)
    # Static latents stay where they are, and the older states of a window move along.
    static, older = slots[form.timeline.n_moving :, 0], slots[:, 1:] != ABSENT
    update.earlier.add_ones(static, static)
    update.earlier.add_ones(slots[:, 1:][older], slots[:, :-1][older])
    for timed in form.moves:
        rows = slots[timed.nodes, 0]
        update.add(timed, rows)
        for reading in timed.readings:
            now = np.where(reading.lags == 0, state.slots_of(reading), ABSENT)
            update.same_time.add(reading.weights, rows[:, None], now)
            update.earlier.add(reading.weights, rows[:, None], state.slots_of(reading, back=1))
    return update


def _data(form: ChainForm) -> list[Tensor]:
    state, steps = form.state, form.steps
    count, k = state.count, state.k
    design, data, noise = (_Stack(count, steps, k, width) for width in (state.d, 1, k))
    mask = np.zeros((steps, count * k), bool)
    for timed in form.data:
        equation, first = timed.equation, timed.first + 1
        rows, length = state.rows[timed.nodes - form.timeline.n_series], len(equation.mask)
        mask[first : first + length, rows] = equation.mask.reshape(length, -1)
        known = equation.value - Affine.known(equation.mean.offset)
        data.add_vector(known.offset, timed, rows, first)
        noise.add_noise(timed, rows, first)
        for reading in timed.readings:
            design.add(reading.weights, rows[:, None], state.slots_of(reading), first)
    mask = compact(mask.reshape(steps, count, k).swapaxes(0, 1))
    return [
        design.tensor(),
        tn.stretched(shuffled(data.tensor(), [0, 1, 2]), (count, steps, k)),
        noise.tensor(),
        constant(np.broadcast_to(mask, (*mask.shape[:2], k)).copy()),
    ]


def probes_for(form: ChainForm, x: Affine) -> tuple[Tensor, np.ndarray]:
    """Probes that give `x`, and the flat position of each of its elements in the Ops' results."""
    state, along = form.state, form.timeline.align(x)
    origins, positions = along.array(tn.numbers(x.shape), ABSENT), np.empty(x.shape, np.int64)
    x, first = along.affine(x), along.first
    readings = form.timeline.readings(x, first)
    slots = [state.slots_of(reading) for reading in readings]
    every = np.concatenate(slots, 1)
    sequences = np.maximum(every.max(1), 0) // state.d
    mixed = (every != ABSENT) & (every // state.d != sequences[:, None])
    if mixed.any() or not all(map(state.holds, readings)):
        raise NotAChain
    # Elements without unknowns, such as the data around a gap, all read one empty probe.
    is_empty, own = (every == ABSENT).all(1), np.arange(len(every))
    own, shared = np.unique(np.where(is_empty, is_empty.argmax(), own), return_inverse=True)
    rows, height = places(sequences[own])
    rows = rows[shared]
    probes = _Stack(state.count, form.steps, height, state.d)
    for reading, columns in zip(readings, slots):
        probes.add(reading.weights, rows[:, None], columns, first + 1)
    steps = first + 1 + np.arange(x.shape[0])[:, None]
    found = ((sequences * form.steps + steps) * height + rows % height).reshape(x.shape)
    np.put(positions, origins[origins != ABSENT], found[origins != ABSENT])
    return probes.tensor(), positions


def _by_step(x: Tensor, each: Sequence[int]) -> Tensor:
    """`x` as (steps or 1, entries of one step)."""
    length = tn.shape_of(x)[0]
    return reshaped(tn.stretched(x, (length, *each)), (length, math.prod(each)))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """The products of two stacks of small matrices."""
    a, b = shuffled(a, [0, 1, 2, 3, "x"]), shuffled(b, [0, 1, "x", 2, 3])
    return shuffled(tn.summed(tn.entrywise(at.mul, a, b), [3]), [0, 1, 2, 4])


def _resolvent(matrix: Tensor, pattern: np.ndarray) -> Tensor:
    """The inverse of the identity less `matrix`, as a series, which ends if there is no cycle."""
    inverse = tn.plus(as_float(np.eye(len(pattern))[None, None]), matrix)
    for _ in range(len(pattern).bit_length()):
        pattern = pattern @ pattern
        if not pattern.any():
            return inverse
        matrix = _product(matrix, matrix)
        inverse = tn.plus(inverse, _product(matrix, inverse))
    raise NotAChain
