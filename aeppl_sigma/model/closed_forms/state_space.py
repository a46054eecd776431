"""The matrices of a state-space model, from the equations of a Gaussian chain."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.timeline import Block, Layout, NotAChain, Reading, Timeline
from aeppl_sigma.model.closed_forms.tracing import Tracer
from aeppl_sigma.ops.kalman_arrays import StateSpace

import aesara.tensor as at
import numpy as np


@dataclass(frozen=True, eq=False)
class _Timed:
    """An equation with time as its first axis, which starts at time `first`."""

    equation: Equation
    first: int
    block: Block


def _with_time_first(equation: Equation, axis: int | None) -> Equation:
    ndim = equation.value.ndim
    if equation.is_vector and axis == ndim - 1:
        raise NotAChain
    order = ["x" if axis is None else axis, *(other for other in range(ndim) if other != axis)]
    return Equation(
        equation.site,
        equation.value.shuffled(order),
        equation.mean.shuffled(order),
        tn.shuffled(equation.noise, [*order, ndim] if equation.is_vector else order),
        tn.rearranged(equation.mask, order),
    )


def _without_gaps(equation: Equation) -> Equation:
    """With a mask in place of the unknowns in the gaps of its data."""
    if not equation.value.pieces:
        return equation
    if not equation.site.observed or equation.site.time_axis is not None:
        raise NotAChain
    gaps = (equation.value.merged().columns != ABSENT).any(-1)
    value = Affine(equation.value.shape, (), equation.value.offset)
    return replace(equation, value=value, mask=equation.mask & ~gaps)


def _by_step(x: Tensor, each: Sequence[int]) -> Tensor:
    """`x` as (steps or 1, entries of one step)."""
    length = tn.shape_of(x)[0]
    return tn.reshaped(tn.stretched(x, (length, *each)), (length, math.prod(each)))


def _placed(x: Tensor, targets: np.ndarray, size: int) -> Tensor:
    """(steps or 1, `size`): the sum of the entries of each step of `x` that go to each target."""
    total = tn.filled(0, 2)
    for sources in () if tn.is_all(x, 0) else tn.sources_of(targets.ravel(), size).T:
        part = x
        if not np.array_equal(sources, np.arange(tn.shape_of(x)[1])):
            index = constant(np.maximum(sources, 0))
            part = tn.made(x[:, index], [x], (tn.shape_of(x)[0], size))
            part = tn.times(part, as_float(sources[None] != ABSENT))
        total = tn.plus(total, part)
    return total


def _cells(rows: np.ndarray, slots: np.ndarray, width: int) -> np.ndarray:
    """Flat positions in a stack of matrices of this `width`."""
    return np.where(slots == ABSENT, ABSENT, rows * width + slots % width)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """The products of two stacks of small matrices, each (sequences, steps or 1, rows, columns)."""
    terms = tn.entrywise(
        at.mul, tn.shuffled(a, [0, 1, 2, 3, "x"]), tn.shuffled(b, [0, 1, "x", 2, 3])
    )
    return tn.shuffled(tn.summed(terms, [3]), [0, 1, 2, 4])


class ChainForm:
    """A Gaussian part as the inputs of the Kalman Ops. Raises `NotAChain` if it is none.

    Step 0 holds the initial states and the static latents, and step t + 1 the states of time t.
    """

    def __init__(
        self, tracer: Tracer, equations: Sequence[Equation], moving: Sequence[Equation]
    ) -> None:
        own = {e: tracer.columns[e.site.latent] for e in equations if _is_unknown(e, tracer)}
        self.timeline = timeline = Timeline(tracer.n, [own[e] for e in moving])
        self._moves = [self._timed(e, 0, timeline.series[own[e][0]]) for e in moving]
        self._starts, self._data = [], []
        nodes = int(timeline.series.max()) + 1
        self._first_row = nodes
        for equation in equations:
            if equation in own and equation not in moving:
                timed = _with_time_first(equation, None)
                if (timeline.times[timed.mean.columns()] >= 0).any():
                    raise NotAChain
                self._starts.append(self._timed(timed, -1, timeline.series[own[equation]]))
            elif equation not in own:
                axis, first = timeline.align(equation.mean)
                timed = _with_time_first(_without_gaps(equation), axis)
                self._data.append(
                    self._timed(timed, first, nodes + tn.numbers(timed.value.shape[1:]))
                )
                nodes += len(self._data[-1].block.nodes)
        self.gaps = np.concatenate(
            [[], *(e.value.columns() for e in equations if e not in own)]
        ).astype(int)
        read = (
            np.concatenate([[], *(e.mean.columns() for e in equations)]) if len(self.gaps) else []
        )
        if not self._data or np.isin(self.gaps, read).any():
            raise NotAChain
        blocks = (
            [timed.block for timed in kind] for kind in (self._moves, self._starts, self._data)
        )
        self.layout = Layout(timeline, *blocks)
        self.steps = timeline.length + 1

    def _timed(self, equation: Equation, first: int, nodes: np.ndarray) -> _Timed:
        size = equation.value.shape[-1] if equation.is_vector else 1
        return _Timed(
            equation,
            first,
            Block(np.ravel(nodes), self.timeline.readings(equation.mean, first), size),
        )

    def inputs(self) -> list[Tensor]:
        """The model's arrays and the mask, each with a leading axis of sequences."""
        start_mean, start_covariance = (
            tn.shuffled(x, [0, *range(2, x.ndim)]) for x in self._start()
        )
        design, data, data_noise, mask = self._observations()
        model = StateSpace(
            start_mean, start_covariance, *self._transition(), design, data, data_noise
        )
        return [*model, mask]

    def _stack(self, parts: Sequence[Tensor], *shape: int) -> Tensor:
        """The sum of `parts` as (sequences, steps or 1, *shape)."""
        total, count = tn.plus(tn.filled(0, 2), *parts), self.layout.count
        length = tn.shape_of(total)[0]
        total = tn.reshaped(
            tn.stretched(total, (length, count * math.prod(shape))), (length, count, *shape)
        )
        return tn.shuffled(total, [1, 0, *range(2, total.ndim)])

    def _noise(self, timed: _Timed, rows: np.ndarray, width: int) -> Tensor:
        noise, shape = timed.equation.noise, timed.equation.value.shape
        size = timed.block.event_size
        if timed.equation.is_vector:
            noise = _by_step(noise, (*shape[1:], size))
        else:
            noise = _by_step(tn.entrywise(_variance, noise), shape[1:])
        events = rows.reshape(-1, size)
        cells = _cells(events[:, :, None], events[:, None, :], width)
        return _placed(noise, cells, self.layout.count * width * width)

    def _matrix(self, reading: Reading, rows: np.ndarray, slots: np.ndarray, height: int) -> Tensor:
        d = self.layout.d
        return _placed(
            reading.weights, _cells(rows[:, None], slots, d), self.layout.count * height * d
        )

    def _copies(self, rows: np.ndarray, slots: np.ndarray) -> Tensor:
        d = self.layout.d
        ones = np.zeros((1, self.layout.count * d * d))
        ones[0, _cells(rows, slots, d)] = 1
        return as_float(ones)

    def _offsets_and_noise(
        self, equations: Sequence[_Timed], rows: Sequence[np.ndarray]
    ) -> list[Tensor]:
        d, offsets, noises = self.layout.d, [], []
        for timed, own in zip(equations, rows):
            mean = timed.equation.mean
            offsets.append(
                _placed(_by_step(mean.offset, mean.shape[1:]), own, self.layout.count * d)
            )
            noises.append(self._noise(timed, own, d))
        return [self._stack(offsets, d), self._stack(noises, d, d)]

    def _start(self) -> list[Tensor]:
        layout, timeline = self.layout, self.timeline
        homes = np.full(self._first_row + 1, ABSENT)
        homes[timeline.series[timeline.static]] = layout.homes[timeline.static]
        held = np.flatnonzero(layout.origins != ABSENT)
        copied = held[layout.homes[layout.origins[held]] != held]
        links = [(copied, layout.homes[layout.origins[copied]])]
        same_time = [self._copies(*links[0])]
        rows = [homes[timed.block.nodes] for timed in self._starts]
        for timed, own in zip(self._starts, rows):
            for reading in timed.block.readings:
                same_time.append(self._matrix(reading, own, homes[reading.series], layout.d))
                links.append((own[:, None], homes[reading.series]))
        return self._solved(same_time, links, *self._offsets_and_noise(self._starts, rows))

    def _transition(self) -> list[Tensor]:
        slots, d, n_moving = self.layout.slots, self.layout.d, self.timeline.n_moving
        older, resting = slots[:, 1:] != ABSENT, slots[n_moving:, 0]
        resting = resting[resting != ABSENT]
        earlier = [
            self._copies(slots[:, 1:][older], slots[:, :-1][older]),
            self._copies(resting, resting),
        ]
        earlier, same_time, links = [tn.plus(*earlier)], [], []
        rows = [slots[timed.block.nodes, 0] for timed in self._moves]
        for timed, own in zip(self._moves, rows):
            for reading in timed.block.readings:
                now = np.where(reading.lags == 0, self.layout.slots_of(reading), ABSENT)
                earlier.append(self._matrix(reading, own, self.layout.slots_of(reading, 1), d))
                same_time.append(self._matrix(reading, own, now, d))
                links.append((own[:, None], now))
        drift, noise = self._offsets_and_noise(self._moves, rows)
        *drift_and_noise, transition = self._solved(
            same_time, links, drift, noise, self._stack(earlier, d, d)
        )
        return [transition, *drift_and_noise]

    def _solved(
        self,
        parts: list[Tensor],
        links: list[tuple],
        offset: Tensor,
        noise: Tensor,
        *others: Tensor,
    ) -> list[Tensor]:
        """The offset, noise and `others` of ``x = sum(parts) @ x + ...``, solved for x."""
        d = self.layout.d
        pattern = np.zeros((d, d), bool)
        for rows, slots in (np.broadcast_arrays(*link) for link in links):
            pattern[rows[slots != ABSENT] % d, slots[slots != ABSENT] % d] = True
        if not pattern.any():
            return [offset, noise, *others]
        # No state reads itself, however indirectly, so the series for the inverse ends.
        power = self._stack(parts, d, d)
        inverse = tn.plus(as_float(np.eye(d)[None, None]), power)
        for _ in range(d.bit_length()):
            if not (pattern := pattern @ pattern).any():
                offset = tn.shuffled(
                    _product(inverse, tn.shuffled(offset, [0, 1, 2, "x"])), [0, 1, 2]
                )
                noise = _product(_product(inverse, noise), tn.shuffled(inverse, [0, 1, 3, 2]))
                return [offset, noise, *(_product(inverse, x) for x in others)]
            power = _product(power, power)
            inverse = tn.plus(inverse, _product(power, inverse))
        raise NotAChain

    def _observations(self) -> list[Tensor]:
        layout, k = self.layout, self.layout.k
        designs, data, noises = [], [], []
        mask = np.zeros((self.steps, layout.count * k), bool)
        for timed in self._data:
            equation, rows = timed.equation, layout.rows[timed.block.nodes - self._first_row]
            length, *each = equation.value.shape
            mask[timed.first + 1 : timed.first + 1 + length, rows] = equation.mask.reshape(
                length, -1
            )
            own = tn.plus(
                equation.value.offset, tn.times(equation.mean.offset, tn.filled(-1, len(each) + 1))
            )
            own = _placed(_by_step(own, each), rows, layout.count * k)
            data.append(self.padded(own, timed.first, length))
            noises.append(self.padded(self._noise(timed, rows, k), timed.first, length))
            designs += [
                self.padded(
                    self._matrix(reading, rows, layout.slots_of(reading), k), timed.first, length
                )
                for reading in timed.block.readings
            ]
        every = tn.stretched(self._stack(data, k), (layout.count, self.steps, k))
        mask = tn.compact(mask.reshape(self.steps, layout.count, k).swapaxes(0, 1))
        mask = np.ascontiguousarray(np.broadcast_to(mask, (*mask.shape[:2], k)))
        return [self._stack(designs, k, layout.d), every, self._stack(noises, k, k), constant(mask)]

    def padded(self, x: Tensor, first: int, length: int) -> Tensor:
        """`x`, which runs for `length` steps from time `first`, with zeros at all other steps."""
        if tn.shape_of(x)[0] == 1:
            return x
        before, after = first + 1, self.steps - first - 1 - length
        zeros = [as_float(np.zeros((count, tn.shape_of(x)[1]))) for count in (before, after)]
        return tn.concatenated([zeros[0], x, zeros[1]])

    def probes(self, x: Affine) -> tuple[Tensor, np.ndarray]:
        """Probes that give `x`, and the flat position of each element in the Ops' results."""
        layout = self.layout
        axis, first = self.timeline.align(x)
        order = [axis, *(other for other in range(x.ndim) if other != axis)]
        x = x.shuffled(order)
        readings = self.timeline.readings(x, first)
        slots = [layout.slots_of(reading) for reading in readings]
        every = np.concatenate(slots, 1)
        sequences = np.maximum(every.max(1), 0) // layout.d
        if ((every != ABSENT) & (every // layout.d != sequences[:, None])).any():
            raise NotAChain
        for reading, own in zip(readings, slots):
            if ((own == ABSENT) & (reading.series != ABSENT)).any():
                raise NotAChain
            series, lags, columns = reading.starts.T
            if (layout.origins[layout.slots[series, lags]] != columns).any():
                raise NotAChain
        ranks = tn.ranks_within(sequences)
        width = int(ranks.max()) + 1
        parts = [
            self.padded(
                self._matrix(reading, sequences * width + ranks, own, width), first, x.shape[0]
            )
            for reading, own in zip(readings, slots)
        ]
        steps = first + 1 + np.arange(x.shape[0])[:, None]
        positions = ((sequences * self.steps + steps) * width + ranks).reshape(x.shape)
        return self._stack(parts, width, layout.d), positions.transpose(np.argsort(order))

    def positions(self, columns: np.ndarray) -> np.ndarray:
        """The flat position of each column among all states, which is negative for a gap."""
        sequences, slots = np.divmod(self.layout.homes[columns], self.layout.d)
        return (sequences * self.steps + self.timeline.times[columns] + 1) * self.layout.d + slots


def _variance(sd: Tensor) -> Tensor:
    """The square with the sign of `sd`, so that the kernel refuses a negative one."""
    return sd * abs(sd)


def _is_unknown(equation: Equation, tracer: Tracer) -> bool:
    return equation.site.latent in tracer.columns and not equation.site.observed


def chain_form(tracer: Tracer, equations: Sequence[Equation]) -> ChainForm | None:
    """The equations as a state-space model, if they are one."""
    unknown = [equation for equation in equations if _is_unknown(equation, tracer)]
    chains = [equation for equation in unknown if equation.site.time_axis == 0]
    lengths = {equation.value.shape[0] for equation in chains}
    if len(lengths) != 1 or tracer.log_jacobian:
        return None
    # A latent as long as the chain is a series too, unless that length is a coincidence.
    aligned = [equation for equation in unknown if {*equation.value.shape[:1]} == lengths]
    aligned = [e for e in aligned if e.value.ndim > e.is_vector]
    for moving in [aligned, chains][: 1 + (aligned != chains)]:
        with suppress(NotAChain):
            return ChainForm(tracer, equations, moving)
    return None
