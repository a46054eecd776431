"""Expectation maximisation of a network's tables, with L-BFGS steps and restarts."""

import math
import time
from functools import partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.inference.learning.cases import Cases, dot

import numpy as np

_RESTARTS = 3
"""With hidden variables, EM also starts from so many random tables."""

_ROUGH = 1e-3
"""The tolerance at which the starts are compared."""

_HISTORY = 12
"""The past steps that L-BFGS remembers."""

_CALL_SECONDS = 0.3
"""How long the steps between two reports of progress should take."""

_TRIALS = 3
"""How often an accelerated step is tried, each time shorter, before the plain one is taken."""

_MARGIN = 1.0
"""The nats by which a random start must win, as its hidden states have lost their meaning."""


class Run(NamedTuple):
    """Where EM has got to, and how far its last step moved the tables, in nats."""

    probs: np.ndarray
    objective: Any
    change: Any = math.inf
    iterations: Any = 0


class _Search(NamedTuple):
    """A `Run` with what L-BFGS remembers: the last move, and its pairs, padded with zeros."""

    run: Run
    roots: Any
    moved: Any
    gradient: Any
    history: Any
    stretch: Any


def _step(cases: Cases, prior: float, search: _Search) -> _Search:
    """One step of EM, accelerated by L-BFGS where that raises the objective.

    Plain EM crawls where much is hidden. Steps are taken in the square roots of the probabilities,
    in which zero is no edge.
    """
    xp, (run, roots, moved, last_gradient, history, stretch) = cases.arrays.xp, search
    counts = cases.expected_counts(roots**2) + prior
    probs, totals = cases.normalised(counts), xp.maximum(cases.totals(counts), 1e-6)
    step = xp.copysign(xp.sqrt(probs), roots) - roots
    gradient = totals * step
    turn = last_gradient - gradient
    curvature = dot(moved, turn)
    pair = xp.stack([moved, turn]) / xp.where(curvature > 0, curvature, 1) ** 0.5
    history = xp.where(curvature > 0, xp.concatenate([history[1:], pair[None]]), history)
    stretch = xp.where(curvature < 0, 2 * stretch, 1.0)  # which leaves a saddle quickly
    accelerated = stretch * _lbfgs_step(gradient, totals, history)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        new = roots + xp.where(state[0] < _TRIALS, accelerated / 4.0 ** state[0], step)
        new = new / xp.sqrt(cases.totals(new**2))
        return state[0] + 1, new, cases.objective(new**2, prior)

    least = run.objective - 1e-14 * abs(run.objective)
    falls = lambda state: (state[0] <= _TRIALS) & ~(state[2] >= least)  # noqa: E731
    tried, new, value = cases.arrays.loop_while(falls, attempt, (0, roots, xp.array(np.nan)))
    run = Run(probs, value, 2 * dot(gradient, step), run.iterations + 1)
    history, stretch = history * (tried <= _TRIALS), xp.where(tried > 1, 1.0, stretch)
    return _Search(run, new, new - roots, gradient, history, stretch)


def _steps(cases: Cases, prior: float, search: _Search, tolerance: Any, limit: Any) -> _Search:
    """Step until the change is within `tolerance`, or `limit` iterations are done."""
    moves = lambda s: (s.run.change > tolerance) & (s.run.iterations < limit)  # noqa: E731
    return cases.arrays.loop_while(moves, partial(_step, cases, prior), search)


def _lbfgs_step(gradient: np.ndarray, totals: np.ndarray, history: Any) -> np.ndarray:
    """The two loops of L-BFGS, on pairs whose product is 1. Without any it is the step of EM."""
    shares = []
    for s, y in history[::-1]:
        shares.append(dot(s, gradient))
        gradient = gradient - shares[-1] * y
    step = gradient / totals
    for (s, y), share in zip(history, reversed(shares)):
        step = step + (share - dot(y, step)) * s
    return step


def best_run(
    cases: Cases, given: list, prior: float, tolerance: float, limit: int, rng: np.random.Generator
) -> Run:
    """EM from the complete counts and the `given` tables, with noise that breaks their symmetry."""
    own = cases.normalised(np.concatenate([table.ravel() for table in given]))
    noise = [cases.normalised(rng.exponential(size=len(own))) for _ in range(1 + _RESTARTS)]
    guesses = [0.9 * own + 0.1 * noise[0], *noise[1:] * cases.hidden]
    starts = [cases.normalised(cases.complete + guess) for guess in guesses]
    steps = cases.on_device(lambda cases, *values: _steps(cases, prior, *values))

    def em(run: Run, tolerance: float) -> Run:
        zeros, history, count = 0 * run.probs, np.zeros((_HISTORY, 2, len(run.probs))), 1
        run = Run(*map(np.array, run))
        search = _Search(run, run.probs**0.5, zeros, zeros, history, np.ones(()))
        change, done = float(run.change), int(run.iterations)
        while change > tolerance and done < limit:
            began, before = time.perf_counter(), done
            search = steps(search, float(tolerance), int(min(done + count, limit)))
            change, done = float(search.run.change), int(search.run.iterations)
            progress.advance(done - before, change=change)
            count = 1 + int(_CALL_SECONDS * count / (time.perf_counter() - began + 1e-6))
        probs = np.asarray(search.run.probs)
        return Run(probs, float(cases.objective(probs, prior)), change, done)

    with Progress("EM") as progress:
        runs = [Run(probs, float(cases.objective(probs, prior))) for probs in starts]
        runs = [em(run, max(tolerance, _ROUGH)) for run in runs]
        return em(max(runs, key=lambda run: run.objective + _MARGIN * (run is runs[0])), tolerance)
