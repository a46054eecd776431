"""Sweeping until no link is new."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.loopy.packing import Packing, Weights
from aeppl_sigma.ops.compiling import compile_graph, when_read
from aeppl_sigma.ops.loopy import MAX_SWEEPS, ArraySweep, LoopySweeps, Schedule

import aesara.tensor as at
import numpy as np

Advance = Callable[..., None]

_CALL_SECONDS = 0.3
"""How long one call of the compiled sweeps should take, between two reports of progress."""

_BATCH = 128
"""The kernel is costly to set up and notices Ctrl-C itself, so a call may always run this many."""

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
        self._functions: dict[bool | str, Callable[..., Sequence[Any]]] = {}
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
        rounding, epsilon = self._tolerances(settings)
        depth = self.tree_depth(observed)
        prior, shift = self.packing.centred(self.packing.conditioned(weights.prior, observed))
        run = Run(prior, weights.tables, self._first_memories(), prior)
        pace, best = self.pace(settings, observed), np.inf
        while not self._sweep(run, maximise, pace, advance) and pace.to_rest:
            before, best = best, min(run.residuals[-pace.sweeps :])
            if best >= PROGRESS * before:
                break
        run.prior, run.tables, run.totals = prior, weights.tables, np.asarray(run.totals)
        run.memories = list(map(when_read, run.memories))
        last = run.residuals[-1] if run.residuals else np.inf
        run.exact = depth is not None and (settings.sweeps is None or last <= rounding)
        run.converged = run.exact or last <= epsilon
        run.log_partition += weights.constant + shift
        if not run.log_partition < np.inf:
            raise ModelError(f"The log values are too large to add up in {self.packing.dtype}.")
        return run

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

    def _sweep(self, run: Run, maximise: bool, pace: Pace, advance: Advance) -> bool:
        """One more round of sweeps. Returns whether there is no need for any others."""
        controls = [np.array(value, self.packing.dtype) for value in (pace.damping, pace.epsilon)]
        end = len(run.residuals) + pace.sweeps
        while True:
            fitting = max(int(_CALL_SECONDS / self._sweep_seconds), _BATCH if self.native else 1)
            limit = min(end - len(run.residuals), fitting, MAX_SWEEPS)
            began, is_compiled = time.perf_counter(), self.native or maximise in self._functions
            residuals = self._call(run, maximise, controls, limit)
            residuals = residuals[~np.isnan(residuals)].tolist()
            run.residuals += residuals
            if not residuals or run.impossible:
                return True
            if is_compiled:
                self._sweep_seconds = 1e-6 + (time.perf_counter() - began) / len(residuals)
            advance(len(residuals), residual=residuals[-1])
            if residuals[-1] <= controls[1]:
                return True
            if len(run.residuals) == end:
                return False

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
