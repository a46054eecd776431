"""Sweeping until no link is new."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.loopy.packing import Packing, Weights
from aeppl_sigma.inference.problem.observed import Observed
from aeppl_sigma.ops.compiling import compile_graph, when_read
from aeppl_sigma.ops.loopy import MAX_SWEEPS, ArraySweep, LoopySweeps, Schedule

import aesara.tensor as at
import numpy as np

Advance = Callable[..., None]

_CALL_SECONDS = 0.3
"""How long one call of the compiled sweeps should take, between two reports of progress."""

_BATCH = 128
"""The kernel is costly to set up and notices Ctrl-C itself, so a call may always run this many."""

_BATCH_BYTES = 1 << 30
"""The most memory for the rows of evidence that a device sweeps side by side."""

_PATIENCE = 500
"""The sweeps in a round on a graph with loops, times 1 - damping."""

PROGRESS = 0.9
"""A run gives up when a round leaves more than this share of the residual."""


class Settings(NamedTuple):
    """The arguments of `Loopy`."""

    damping: float = 0.5
    epsilon: float = 1e-6
    sweeps: int | None = None
    memory: int | None = None


class Pace(NamedTuple):
    """A round of at most `sweeps`, down to `epsilon`. With `to_rest`, more follow if it gains."""

    damping: float
    epsilon: float
    sweeps: int
    to_rest: bool = False

    def left(self, residuals: Sequence[float]) -> int:
        """The sweeps that remain of this round or the next, after those with these `residuals`."""
        if not self.sweeps or (residuals and residuals[-1] <= self.epsilon):
            return 0
        if (within := len(residuals) % self.sweeps) or not residuals:
            return self.sweeps - within
        before = min(residuals[-2 * self.sweeps : -self.sweeps], default=np.inf)
        return self.sweeps * (self.to_rest and min(residuals[-self.sweeps :]) < PROGRESS * before)


@dataclass
class Run:
    """The state of one propagation.

    Attributes
    ----------
    prior
        The log weight of each cell apart from its messages, with the evidence.
    memories
        The log messages of the tables, followed by any that other rules send.
    totals
        The unnormalised log belief of each cell.
    log_partition
        The Bethe estimate; ``-inf`` if propagation has shown that no state is possible.
    residuals
        For each sweep, the largest undamped change of a link.
    """

    prior: np.ndarray
    tables: np.ndarray
    memories: list[np.ndarray]
    totals: np.ndarray
    log_partition: float = np.nan
    residuals: list[float] = field(default_factory=list)
    converged: bool = False
    exact: bool = False

    @property
    def impossible(self) -> bool:
        """Whether the evidence is known to have probability zero."""
        return self.log_partition == -np.inf

    def incoming(self, schedule: Schedule) -> list[list[np.ndarray]]:
        """For each group and slot, the ``(count, size)`` log messages to the factors."""
        with np.errstate(invalid="ignore"):
            said = ArraySweep(schedule).incoming(self.totals, np.asarray(self.memories[0]))
        parts = schedule.memories(said)
        return [group.by_slot(part) for group, part in zip(schedule.groups, parts)]


class Propagation:
    """The compiled sweeps of one packing, and the loop that calls them."""

    def __init__(self, packing: Packing, device: str = "cpu") -> None:
        self.packing, self.device = packing, device
        self.native = device == "cpu" and load_kernel(LoopySweeps.source) is not None
        self._functions: dict[Any, Any] = {}
        self._depths: dict[bytes, int | None] = {}
        # A cautious guess, which the first call replaces.
        rate = 1e-10 if device.startswith("cuda") else 1e-8
        self._sweep_seconds = 1e-6 + rate * (packing.cells + 10 * packing.n_message_cells)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_functions": {}}

    def run(
        self,
        weights: Weights,
        observed: np.ndarray,
        settings: Settings,
        advance: Advance,
        maximise: bool = False,
    ) -> Run:
        """Propagate, from uniform messages.

        `observed` holds a state, or -1, for each variable. Nothing is raised for a run that does
        not converge or shows the evidence to be impossible: the result says so.
        """
        return self._together(weights, [observed], settings, advance, maximise, 1)[0]

    def run_rows(
        self, weights: Weights, observed: Observed, settings: Settings, advance: Advance
    ) -> list[Run]:
        """`run` for each row of evidence. A device sweeps many of them side by side."""
        rows, width = self.packing.observed_rows(observed), 1
        if self.device != "cpu" and not self.packing.rules:
            room = min(_BATCH_BYTES, memory_limit(settings.memory) / 2)
            # With powers of two, a similar number of rows needs no new program.
            most = 1 << (len(observed.states) - 1).bit_length()
            width = max(min(most, int(room / (1 + self.packing.bytes(False)))), 1)
        runs: list[Run] = []
        while batch := list(itertools.islice(rows, width)):
            runs += self._together(weights, batch, settings, advance, False, width)
        return runs

    def _together(
        self,
        weights: Weights,
        rows: Sequence[np.ndarray],
        settings: Settings,
        advance: Advance,
        maximise: bool,
        width: int,
    ) -> list[Run]:
        """The runs of at most `width` rows, which share their calls."""
        packing, (rounding, epsilon) = self.packing, self._tolerances(settings)
        conditioned = (packing.conditioned(weights.prior, x) for x in rows)
        priors, shifts = zip(*map(packing.centred, conditioned))
        paces, depths = zip(*((self.pace(settings, x), self.tree_depth(x)) for x in rows))
        controls = np.array([pace[:2] for pace in paces], packing.dtype)
        paces = tuple(pace._replace(epsilon=float(x[1])) for pace, x in zip(paces, controls))
        runs = [Run(prior, weights.tables, [], prior) for prior in priors]
        if width == 1:
            runs[0].memories, own = self._first_memories(), list(map(np.array, controls[0]))
            call = lambda limits: [self._call(runs[0], maximise, own, *limits)]  # noqa: E731
            self._settle(runs, paces, call, maximise, advance)
        else:
            self._side_by_side(runs, paces, width, advance)
        for run, prior, shift, depth in zip(runs, priors, shifts, depths):
            run.prior, run.tables, run.totals = prior, weights.tables, np.asarray(run.totals)
            run.memories = list(map(when_read, run.memories))
            last = run.residuals[-1] if run.residuals else np.inf
            run.exact = depth is not None and (settings.sweeps is None or last <= rounding)
            run.converged = run.exact or last <= epsilon
            run.log_partition += weights.constant + shift
            if not run.log_partition < np.inf:
                raise ModelError(f"The log values are too large to add up in {packing.dtype}.")
        return runs

    def _tolerances(self, settings: Settings) -> tuple[float, float]:
        """The residuals that count as mere rounding, and as converged."""
        eps = float(np.finfo(self.packing.dtype).eps)
        return eps**0.7, max(settings.epsilon, 64 * eps)

    def pace(self, settings: Settings, observed: np.ndarray) -> Pace:
        """How to sweep for these settings and this pattern of evidence."""
        rounding, epsilon = self._tolerances(settings)
        if settings.sweeps is not None:
            return Pace(settings.damping, -1.0, settings.sweeps)
        if (depth := self.tree_depth(observed)) is not None:
            # A tree has one fixed point and cannot oscillate, so damping would only delay it.
            return Pace(0.0, rounding, depth)
        return Pace(settings.damping, epsilon, round(_PATIENCE / (1 - settings.damping)), True)

    def tree_depth(self, observed: np.ndarray) -> int | None:
        """`Packing.tree_depth`, remembered for the last pattern of evidence."""
        key = np.packbits(observed < 0).tobytes()
        depths = self._depths
        if key not in depths:
            depths = self._depths = {key: self.packing.tree_depth(observed)}
        return depths[key]

    def _first_memories(self) -> list[np.ndarray]:
        if "zeros" not in self._functions:  # made on the device, and not sent there
            zero = placeholder((), self.packing.dtype)
            zeros = at.alloc(zero, self.packing.schedule.n_memories)
            self._functions["zeros"] = compile_graph([zero], [zeros], self.device, fetch=False)
        return list(self._functions["zeros"](np.zeros((), self.packing.dtype)))

    def _settle(
        self, runs: list[Run], paces: Sequence[Pace], call: Callable, key: Any, advance: Advance
    ) -> None:
        """Sweep until all `runs` are over. `call` gives their residuals, from a limit for each.

        The function that it compiles is kept under `key`.
        """
        left = [pace.sweeps for pace in paces]
        while True:
            fitting = int(_CALL_SECONDS / self._sweep_seconds / len(runs))
            limit = min(max(fitting, _BATCH if self.native else 1), MAX_SWEEPS)
            began, is_compiled = time.perf_counter(), self.native or key in self._functions
            found = [x[~np.isnan(x)].tolist() for x in call([min(n, limit) for n in left])]
            for i, (run, new) in enumerate(zip(runs, found)):
                run.residuals += new
                left[i] = paces[i].left(run.residuals) if new and not run.impossible else 0
            if longest := max(map(len, found)):
                if is_compiled:
                    each = 1e-6 + (time.perf_counter() - began) / longest
                    self._sweep_seconds = each / len(runs)
                advance(sum(map(len, found)), residual=max(new[-1] for new in found if new))
            if not any(left):
                return

    def _side_by_side(
        self, runs: list[Run], paces: Sequence[Pace], width: int, advance: Advance
    ) -> None:
        """`_settle` with a program for `width` rows, among which `runs` are repeated."""
        from aeppl_sigma.ops.jax.devices import jit_on, put_on

        import jax

        packing, rows = self.packing, np.arange(width) % len(runs)
        arrays = [run.prior for run in runs], [p.damping for p in paces], [p.epsilon for p in paces]
        padded = [np.array(x, packing.dtype)[rows] for x in arrays]
        zeros = np.zeros((width, packing.schedule.n_memories), packing.dtype)
        tables, memories, priors, *controls = put_on(self.device, [runs[0].tables, zeros, *padded])
        totals = priors

        def call(limits: list[int]) -> Any:
            nonlocal memories, totals
            if (key := ("rows", width)) not in self._functions:
                node = LoopySweeps(packing.schedule).make_node(*sweep_inputs(packing))
                mapped = jax.vmap(node.op.jax_form(node), (0, None, 0, 0, 0, 0))
                self._functions[key] = jit_on(self.device, mapped)
            values = priors, tables, memories, *controls, np.array(limits)[rows]
            memories, totals, residuals, estimates = self._functions[key](*values)
            for run, estimate in zip(runs, np.asarray(estimates).tolist()):
                run.log_partition = estimate
            return np.asarray(residuals)[: len(runs)]

        self._settle(runs, paces, call, ("rows", width), advance)
        for run, own, total in zip(runs, np.asarray(memories), np.asarray(totals)):
            run.memories, run.totals = [own], total

    def _call(self, run: Run, maximise: bool, controls: Sequence[Any], limit: int) -> np.ndarray:
        """Move `run` on by at most `limit` sweeps, and return their residuals."""
        if maximise not in self._functions:
            inputs = sweep_inputs(self.packing)
            outputs = LoopySweeps(self.packing.schedule, maximise)(*inputs)
            # With the prior and the tables among the results, all state stays on the device.
            outputs = [*outputs, *inputs[:2]]
            self._functions[maximise] = compile_graph(inputs, outputs, self.device, fetch=False)
        arguments = run.prior, run.tables, run.memories[0], *controls, np.array(limit, np.int64)
        results = self._functions[maximise](*arguments)
        run.memories[0], run.totals, residuals, estimate, run.prior, run.tables = results
        run.log_partition = float(estimate)
        return np.asarray(residuals)


def sweep_inputs(packing: Packing) -> list[Any]:
    """Symbolic inputs for `LoopySweeps`."""
    schedule = packing.schedule
    shapes = [(packing.n_cells,), (schedule.n_table_cells,), (schedule.n_memories,), (), ()]
    return [*(placeholder(shape, packing.dtype) for shape in shapes), placeholder((), "int64")]


def not_converged_text(run: Run, settings: Settings) -> str:
    """Why a run that did not converge is no answer, and what to try."""
    return (
        f"After {len(run.residuals)} sweeps a link still changes by {run.residuals[-1]:.3g}, above "
        f"epsilon={settings.epsilon:g}, and the change has stopped falling. Try more damping than "
        f"{settings.damping:g} or an exact method, or accept a fixed number with Loopy(sweeps=n)."
    )
