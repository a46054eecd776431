"""A stretch of transitions of all chains, which a device runs without a visit to the host."""

from typing import Any, NamedTuple

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import Outcome, State, transition
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.scores import Scores
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np


class Pace(NamedTuple):
    """How chains move.

    Attributes
    ----------
    time, most_steps
        The mean length of a trajectory in whitened units, and a limit on that in steps.
    acceptance
        The mean probability of accepting that the step size aims at.
    holds_labels
        Whether the chains are kept near one labelling.
    """

    step_size: float
    time: float
    most_steps: int
    acceptance: float
    holds_labels: bool


def advance(
    target: Scores,
    loops: Loops,
    state: State,
    metric: Metric,
    pace: Pace,
    tunes: bool,
    length: int,
    slots: int,
) -> tuple[State, Pace, Any, list[np.ndarray]]:
    """The state and the pace after `length` transitions, their leapfrog steps, and their records.

    These are the points, their values, and which chains diverged and were retried, in so many
    `slots`. If it `tunes`, each transition corrects the pace.
    """
    xp, put, count = loops.xp, arrays_of(state.points).put, len(state.points)

    def move(i: Any, carry: Any) -> Any:
        old, pace, work, records = carry
        # Random lengths avoid cycles, and the odd short step gets a chain out of a tight place.
        reach = xp.minimum(pace.time / pace.step_size, pace.most_steps) * (0.5 + loops.uniform(()))
        steps, (spread, odd) = xp.ceil(reach), loops.uniform((2, count))
        shares = 1.16 * spread**0.25 / xp.where(odd < 0.1, tuning.RETRY, 1)
        sizes = pace.step_size * xp.minimum(1.25 * reach / steps, 1) * shares
        retries = pace.most_steps >= tuning.WARM_UP[-1]
        new, outcome = transition(old, target, metric, sizes, steps, loops, retries=retries)
        if target.symmetry:
            new = loops.only_if(pace.holds_labels, lambda x: _held(target, loops, old, x), new)
        pace = loops.only_if(tunes, lambda own: _tuned(xp, own, outcome, i), pace)
        found = *new[:2], outcome.diverged, outcome.retried
        records = [put(x, i, own) for x, own in zip(records, found)]
        return new, pace, work + steps + 1, records

    flags = [xp.empty(count, bool)] * 2
    records = [xp.empty((slots, *x.shape), x.dtype) for x in (*state[:2], *flags)]
    return loops.repeat(length, move, (state, pace, 0.0, records))


def _held(target: Scores, loops: Loops, old: State, new: State) -> State:
    """Keeps chains that moved from `old` to `new` near the labelling that the metric suits.

    They sample the density times the probability of the labelling, which leaves the law of
    whatever is symmetric unchanged. So a move is tested again, and then the labels are redrawn.
    """
    before, after = target.log_labelling(loops.xp.vstack([old.points, new.points])).reshape(2, -1)
    new = new.where(after - before > -loops.exponential(before.shape), old)
    scores = target.relabelled(new.points, loops)
    return loops.only_if((scores != new.points).any(), lambda _: State.at(scores, target), new)


def _tuned(xp: Any, pace: Pace, outcome: Outcome, trial: Any) -> Pace:
    """Bring the probability of accepting to the aim, or else shorten blocked trajectories."""
    rejection, is_free = 1 - outcome.acceptance, ~outcome.blocked
    is_long = (rejection * outcome.blocked).mean() > tuning.MAX_BLOCKED
    ratio = (1 - pace.acceptance) / xp.maximum((rejection * is_free).sum() / is_free.sum(), 1e-3)
    ratio = xp.where(is_long | ~is_free.any(), 1, xp.clip(ratio, 0.2, 4))
    time, size = pace.time / (1 + is_long), pace.step_size * ratio ** (0.5 / (1 + trial / 2))
    return pace._replace(time=time, step_size=xp.minimum(size, xp.minimum(time, 1.2)))
