"""Corrects the Gaussian approximation by Markov chains, where importance weights are too uneven.

A chain holds hyperparameters, and the noise that the approximation turns into the field. Its law is
the approximation's own, times the importance weight. Two moves alternate: new hyperparameters from
the mixture under the same noise, and Hamiltonian Monte Carlo on the noise. Both would give
independent draws if the approximation were exact, in any number of dimensions.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.inference import watch
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, weigh
from aeppl_sigma.inference.gaussian.approximation import Approximation
from aeppl_sigma.inference.gaussian.importance import MAX_ENTRIES
from aeppl_sigma.inference.gaussian.marginal import Marginal
from aeppl_sigma.inference.gaussian.whitening import Whitening
from aeppl_sigma.inference.sampler.evidence import bennett
from aeppl_sigma.ops.arrays import arrays_of
from aeppl_sigma.ops.fusion.typical import typical

import numpy as np
from scipy.linalg.blas import drot

_WARM_UP = (6, 6, 8, 10, 12)
"""The moves before each adaptation. It ends early once most jumps are accepted."""

_REPLICATES, _WIDTH = 128, 0.63

_REJECTED, _STEPS = 0.3, (2, 24)
"""The most trajectories that may be rejected, as a share, and the range of their steps."""

_BLOCK = 16
"""So many moves share one draw from the mixture, and on a device one launch."""


class State(NamedTuple):
    """For each chain: hyperparameters, noise ``(1, n)``, and the latents that the two make."""

    points: Any
    log_proposal: Any
    whitening: Whitening
    noise: Any
    rows: Any
    log_weights: Any


def _state(
    marginal: Marginal, noise: Any, points: Any, log_proposal: Any, known: Any = None
) -> State:
    whitening = known or marginal.whitening(points)
    rows = marginal.joined(points, whitening.colour(noise))
    log_normal = -(_squares(noise) + noise.shape[2] * np.log(2 * np.pi)) / 2
    found = marginal.joint.log_density(rows) - log_normal - log_proposal - whitening.log_determinant
    log_weights = marginal.backend.xp.where(found < np.inf, found, -np.inf)
    return State(points, log_proposal, whitening, noise, rows, log_weights)


def _tested(old: State, new: State, power: Any, error: Any, rng: Any) -> tuple[State, Any]:
    """Metropolis' choice, with the weight to this `power`; and the share of chains that moved."""
    xp, gain = arrays_of(old.noise).xp, power * (new.log_weights - old.log_weights) - error
    accepted = gain > xp.log(rng.random(gain.shape))

    def chosen(x: Any, y: Any) -> Any:
        if x is y or not isinstance(x, (Whitening, xp.ndarray)):
            return x
        if isinstance(x, Whitening):
            return Whitening(**{name: chosen(own, vars(y)[name]) for name, own in vars(x).items()})
        mask = accepted.reshape(-1, *[1] * (x.ndim - 1))
        if xp is not np:
            return xp.where(mask, y, x)
        np.copyto(x, y, where=mask)
        return x

    return State(*map(chosen, old, new)), accepted.mean()


def _slid(marginal: Marginal, state: State, power: Any, steps: Any, rng: Any, force: Any) -> Any:
    """A move of the noise, as `_tested`. It turns by about a right angle; only the weight kicks it.

    A few trajectories are short, to get a chain away from a steep wall.
    """
    xp, (jitter, choice, share) = marginal.backend.xp, rng.random((3, len(state.noise), 1, 1))
    sizes = np.pi / 2 / steps * (0.95 + 0.35 * jitter) * xp.where(choice < 0.12, share, 1)

    def step(carry: Any) -> Any:
        left, noise, velocity = carry
        kick = marginal.gradients(state.points, state.whitening, noise, force)
        kick += noise
        kick *= power * sizes
        velocity += kick
        return left - 1, *_rotated(noise, velocity, xp.where(left > 1, sizes, sizes / 2))

    velocity = rng.standard_normal(state.noise.shape)
    error = -(_squares(state.noise) + _squares(velocity)) / 2
    start = steps, *_rotated(state.noise.copy(), velocity, sizes / 2)
    _, noise, velocity = marginal.backend.loop_while(lambda carry: carry[0] > 0, step, start)
    error += (_squares(noise) + _squares(velocity)) / 2
    return _tested(state, _state(marginal, noise, *state[:3]), power, error, rng)


def _moves(marginal: Marginal, state: State, steps: Any, plan: Any, rng: Any, force: Any) -> Any:
    """The state and the `steps` after some moves; and for each its rows, weights and jumps."""
    count, tunes, powers, points, log_proposal = plan
    xp = (arrays := arrays_of(powers)).xp

    def move(carry: Any) -> Any:
        i, state, steps, records = carry
        state, share = _slid(marginal, state, powers[i], steps, rng, force)
        tuned = xp.ceil(steps * (xp.maximum(1 - share, 0.1) / _REJECTED) ** (1 / 3)).clip(*_STEPS)
        steps, share = xp.where(tunes, tuned, steps), 1.0
        if marginal.dimension:
            new = _state(marginal, state.noise, points[i], log_proposal[i])
            state, share = _tested(state, new, powers[i], 0, rng)
        found = state.rows, state.log_weights, share
        return i + 1, state, steps, [arrays.put(x, i, own) for x, own in zip(records, found)]

    records = [xp.empty((_BLOCK, *x)) for x in (state.rows.shape, state.log_weights.shape, ())]
    start = np.int64(0), state, steps, records
    return marginal.backend.loop_while(lambda carry: carry[0] < count, move, start)[1:]


class Chains:
    """Chains that run in step, from draws of the `approximation`. A device keeps their `state`."""

    def __init__(
        self, approximation: Approximation, rng: np.random.Generator, steps: float = _STEPS[0]
    ) -> None:
        self.rng, self.steps, self.moves = rng, float(steps), 0
        surrogate = approximation.marginal.surrogate
        self.count = 32 if surrogate.width > 8192 else 64
        self.restart(approximation, rng.standard_normal((self.count, 1, surrogate.n)))
        self._force: Any = None

    def restart(self, approximation: Approximation, noise: np.ndarray) -> None:
        """Go on under this `approximation`, from new hyperparameters."""
        self.approximation, self.marginal = approximation, approximation.marginal
        self.state = self.marginal.run(_state, noise, *(x[0] for x in self._proposals()))

    def _proposals(self) -> tuple[np.ndarray, np.ndarray]:
        if self.approximation.mixture is None:
            return np.empty((_BLOCK, self.count, 0)), np.zeros((_BLOCK, self.count))
        # Width that costs weights little would have most jumps rejected.
        mixture = self.approximation.narrowed(_WIDTH)
        points, log_density = mixture.draw(_BLOCK * self.count, 1, self.rng)
        orders = self.rng.permutation(len(points)).reshape(_BLOCK, -1)
        return points[orders], log_density[orders]

    def advance(self, powers: np.ndarray, read: slice, tunes: bool = False) -> Iterator[Any]:
        """A move for each of the `powers`. Gives what is `read` of its rows, weights and jumps."""
        marginal = self.marginal
        for own in np.split(powers, range(_BLOCK, len(powers), _BLOCK)):
            marginal.count(len(own) * self.count)
            plan = np.int64(len(own)), np.array(tunes), np.resize(own, _BLOCK), *self._proposals()
            arguments = self.state, self.steps, plan, self.rng, self._force
            self.state, steps, records = marginal.run(_moves, *arguments)
            self.steps = float(steps)
            yield from zip(*(x[: len(own)] for x in marginal.backend.fetch(records[read])))

    def warm_up(self) -> None:
        """Tune the steps, and refit the approximation to the draws."""
        for length in _WARM_UP:
            rows, _, jumps = zip(*self.advance(np.ones(length), np.s_[:], tunes=True))
            marginal, mixture = self.marginal, self.approximation.mixture
            if not marginal.backend.has_stages:
                self._force = self._force or _cheap_gradient(marginal.joint, self.state.rows)
            if np.mean(jumps[length // 2 :]) > 0.55:
                return
            assert mixture is not None
            kept = np.concatenate([x[:, marginal.surrogate.outer] for x in rows[length // 2 :]])
            mixture = mixture.refitted(kept, np.zeros(len(kept)), grow=0)
            state = marginal.backend.fetch(self.state)
            is_live = state.log_weights > -np.inf
            unknowns = state.whitening.colour(state.noise)[is_live]
            marginal = marginal.rematched(state.points[is_live], unknowns)
            self.restart(
                replace(self.approximation, marginal=marginal, mixture=mixture), state.noise
            )

    def sample(self, tolerance: float, work: float) -> WeightedRows:
        """Draws that meet the `tolerance`, or a `failure` once that would take more than `work`."""
        draws: list[np.ndarray] = []
        length, every = max(int(2 / tolerance**2 / self.count), 20), 1
        while True:
            for (rows,) in self.advance(np.ones(length - self.moves), np.s_[:1]):
                self.moves += 1
                draws += [rows.copy()] if self.moves % every == 0 else []
                if len(draws) * rows.size > 1.25 * MAX_ENTRIES:
                    draws, every = draws[1::2], 2 * every
            weighted, error = self._judged(draws[len(draws) // 10 :], tolerance)
            watch.offer(self.moves * self.count, partial(replace, weighted), partial(float, error))
            if error <= tolerance:
                return weighted
            lack = (error / tolerance) ** 2
            if not (lack - 1) * length * self.count * _move_cells(self.marginal, self.steps) < work:
                return replace(weighted, failure=f"an error is still {error:.3g} sds")
            # The worst error is often that of one long stay, which fades faster than noise.
            length = int(length * np.clip(lack**0.7, 1.15, 3))

    def _judged(self, draws: list[np.ndarray], tolerance: float) -> tuple[WeightedRows, float]:
        """The `draws` as rows of equal weight, cut into replicates; and their error."""
        pieces = _REPLICATES // self.count
        draws = draws[len(draws) % pieces :]
        rows, joint = np.stack(draws, 1).reshape(-1, draws[0].shape[1]), self.marginal.joint
        particles = JointParticles.of(rows, 0.0, _REPLICATES, self.rng)
        weighted = weigh(joint, particles, log_weights=np.zeros(len(rows)))
        # Hyperparameters that can be relabelled mix more slowly than their own errors show.
        points = self.approximation.aligned(rows[:, self.marginal.surrogate.outer])
        means = points.reshape(self.count, pieces, len(draws) // pieces, -1).mean(2)
        # Whole chains would show a slow drift that their pieces hide, but are few.
        variances = np.maximum(means.var((0, 1)) / pieces, means.mean(1).var(0) / 1.5) / self.count
        hidden = np.max(variances / points.var(0), initial=0)
        noise = max(weighted.worst()[0], weighted.sd_error() / 1.1, np.sqrt(hidden))
        efficiency = min(1 / (noise**2 * len(rows)), 0.99)
        weighted = replace(weighted, bias=(0.0, tolerance / 10), efficiency=efficiency)
        is_valid = (np.asarray(self.state.log_weights) > -np.inf).all()
        return weighted, float(np.hypot(noise, tolerance / 10)) if is_valid else np.inf


def _move_cells(marginal: Marginal, steps: float) -> float:
    surrogate = marginal.surrogate
    return surrogate.cells + (3 * steps + 2) * (marginal.joint.row_work + 10 * surrogate.n)


def usual_work(marginal: Marginal, tolerance: float) -> float:
    """That of the chains. The more hyperparameters there are, the more jumps are rejected."""
    return (3 + 1.3 * marginal.dimension) / tolerance**2 * _move_cells(marginal, _STEPS[0])


def log_evidence(
    approximation: Approximation, steps: float, moves: int, seed: int
) -> tuple[float, float]:
    """The estimate and its error, by annealing to the posterior and back in so many `moves`."""
    chains, totals = Chains(approximation, np.random.default_rng([seed, 5]), steps), []
    powers = np.linspace(0, 1, max(moves // 2, 16)) ** 1.5
    for schedule in np.r_[powers, np.ones(len(powers) // 3)], powers[::-1]:
        first = np.array(chains.state.log_weights)
        levels = np.array([first, *(x for (x,) in chains.advance(schedule[1:], np.s_[1:2]))])
        changes = abs(np.diff(schedule))
        totals.append(changes[changes > 0] @ levels[:-1][changes > 0])
    return bennett(*totals)


def _rotated(x: Any, y: Any, angles: Any) -> tuple[Any, Any]:
    """NumPy's arrays are rotated in place."""
    if (xp := arrays_of(x).xp) is not np:
        return xp.cos(angles) * x + xp.sin(angles) * y, xp.cos(angles) * y - xp.sin(angles) * x
    for first, second, angle in zip(x[:, 0], y[:, 0], angles.flat):
        drot(first, second, math.cos(angle), math.sin(angle), overwrite_x=True, overwrite_y=True)
    return x, y


def _cheap_gradient(density: Density, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """For so many `rows`, the gradient without the guards that these do not need."""
    layout, size = density.layout, min(next(density.chunks(len(rows))).stop, len(rows))
    program = density.program(
        "force", lambda: gradient(layout.elimination.log_partition.sum(), [layout.points])
    )
    if isinstance(program, Evaluator):
        samples = rows[:size], rows[::-1][:size].copy()
        program = typical(program, [[*density.values, x] for x in samples])

    def force(x: np.ndarray) -> np.ndarray:
        parts = [density.call(program, [own], ())[0] for own in np.split(x, len(x) // size)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return force


def _squares(x: np.ndarray) -> np.ndarray:
    return arrays_of(x).xp.einsum("ijk,ijk->i", x, x)
