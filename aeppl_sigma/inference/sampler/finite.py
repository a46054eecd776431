"""Finite latents that are too entangled to sum, which the chains move one entry at a time.

Each entry has a normal score. Its states are intervals of that score, which are fitted to be about
as probable as the states themselves. So the metric, the diagnostics and the evidence see ordinary
coordinates. Trajectories leave these scores alone, and Metropolis moves redraw them. Such a move
keeps the other scores, so it takes an effect in a funnel to where the new state wants it.
"""

import math
from dataclasses import replace
from typing import Any

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, weigh
from aeppl_sigma.inference.sampler.hmc import State, Target
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.sampling import Sample
from aeppl_sigma.inference.sampler.scores import Scores, as_rows
from aeppl_sigma.inference.sampler.start import finite

import numpy as np
from scipy.special import ndtr, ndtri

_EVEN_SHARE = 0.1
"""So much of an entry's probability is spread evenly, so that every state is proposed."""

_RARE, _FORCED, _NUMBERS = 0.1, 0.4, 1e7
"""A rarer state gets so many rows, over the tolerance squared, up to so many numbers in all."""

_TIED, _PROBES = 0.3, 256
"""The correlation from which entries move in pairs, and the rows that messages are fitted to."""

_SHIFTS = 4
"""So often in a sweep, more than two correlated entries move together."""

_TILTS = 0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5
"""The log odds of the last state against the first, as tried for starts under a constraint."""


class FiniteScores(Scores):
    """`Scores` with sampled finite latents. In a point, the floor of an entry numbers its state."""

    has_funnels = True  # type: ignore[assignment]

    def __init__(self, density: Density, symmetry: Any = None) -> None:
        super().__init__(density, None)
        layout, core = density.layout, density.layout.core
        sizes = np.zeros(density.dimension, int)
        priors = np.zeros((density.dimension, max(len(s.sampled) for s in layout.global_sites)))
        for site in layout.global_sites:
            own = layout.columns[core.coordinates(site).free]
            sizes[own] = len(site.sampled)
            for k, state in enumerate(site.sampled):
                priors[own, k] = np.exp(core.in_state(core.log_density(site), site, state)).ravel()
        self._columns, self._is_smooth = np.flatnonzero(sizes), sizes == 0
        self._sizes, self._priors = sizes[self._columns], np.nan_to_num(priors[self._columns])
        self._pairs, self._swaps = np.empty((0, 2)), len(self._sizes) // 2
        self._patterns = np.zeros((0, len(self._sizes)))
        # Even starts find entries that matter only together. A constraint may allow none of them.
        centres = np.tile(self.prior()[0], (_PROBES, 1))
        noise = np.random.default_rng(0).normal(size=(_PROBES, len(self._sizes)))
        ranks = np.linspace(0, 1, self._priors.shape[1]) * np.ones_like(self._priors)
        even, *tilted = (np.exp(slope * ranks) for slope in _TILTS)
        for counts in even, *tilted, self._priors + 1e-9:
            self._fit_intervals(counts, _EVEN_SHARE / len(self._sizes))
            possible = self._states(noise)[np.isfinite(self.value(self._placed(centres, noise)))]
            if len(possible) > _PROBES / 50:
                break
        # A state is settled once a move could reach it, or if it is ruled out: by its prior, or
        # in each of many even starts, as when a covariate is forced in.
        self._settled = self._priors.T <= 0
        if counts is even and len(possible) >= 12 * len(self._probs):
            self._settled |= ~self._marks(possible).any(0)

    def _fit_intervals(self, counts: np.ndarray, share: float = _EVEN_SHARE) -> None:
        """From the `counts` of each entry's states. The tables have a row for each state."""
        even = (np.arange(counts.shape[1])[:, None] < self._sizes) / self._sizes
        counts = counts.T * (even > 0)
        self._probs = (1 - share) * counts / counts.sum(0) + share * even
        self._below = np.where(even, self._probs.cumsum(0) - self._probs, np.inf)

    def _states(self, scores: np.ndarray) -> np.ndarray:
        """The state of each entry's score, with a fraction for its place in the interval."""
        shares = ndtr(scores)
        states = sum(shares >= below for below in self._below[1:]) + np.zeros(scores.shape, int)
        at = states, np.arange(len(self._sizes))
        return states + np.fmin((shares - self._below[at]) / self._probs[at], 1 - 1e-5)

    def _scores(self, states: np.ndarray) -> np.ndarray:
        """The inverse of `_states`."""
        at = states.astype(int), np.arange(len(self._sizes))
        return ndtri((self._below[at] + states % 1 * self._probs[at]).clip(1e-15, 1 - 1e-15))

    def _marks(self, states: np.ndarray) -> np.ndarray:
        """``(rows, state, entry)``: whether the entry is in that state."""
        return states.astype(int)[:, None] == np.arange(len(self._probs))[:, None]

    def _log_widths(self, states: np.ndarray) -> np.ndarray:
        """The log probability that normal scores fall into each row of `states`."""
        return np.log(self._probs[states.astype(int), np.arange(len(self._sizes))]).sum(1)

    def _placed(self, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[..., self._columns] = entries
        return x

    def _run(self, name: str, x: np.ndarray) -> list[np.ndarray]:
        if name == "funnels":  # of points
            return super()._run(name, x)
        states = self._states(own := x[:, self._columns])
        (found,) = super()._run(name, self._placed(x, states))
        if name == "value":
            return [found - (own * own + np.log(2 * np.pi)).sum(1) / 2 - self._log_widths(states)]
        return [self._placed(found, -own) if name == "gradient" else found]

    def prior(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        centre, spread, unit = super().prior()
        centre[self._columns], spread[self._columns] = 0, 1
        return centre, spread, unit

    def simplify(self, samples: np.ndarray | None) -> None:
        """The force stays exact, as a branch that is rare now may be taken after a jump."""

    def _may_replay(self, rows: int) -> bool:
        return False  # a recorded loop would skip the map from scores to states

    def of(self, points: np.ndarray) -> np.ndarray:
        return self._placed(super().of(points), self._scores(points[..., self._columns]))

    def refit(self, scores: np.ndarray) -> np.ndarray:
        points = self.points(scores)
        super().refit(scores)
        rows = as_rows(points)
        states = rows[:, self._columns].astype(int)
        self._fit_intervals(self._marks(states).sum(0).T)
        # Entries may stand in for each other, as those of collinear covariates do.
        ties = abs(finite(np.atleast_2d(np.corrcoef(states.T)))) - np.eye(len(self._sizes))
        pairs = np.sort([np.arange(len(ties)), ties.argmax(1)], 0).T
        self._pairs = np.unique(pairs[is_tied := ties.max(1) > _TIED], axis=0)
        self._patterns = states[: len(states) * (is_tied.sum() > 2)] * is_tied
        # Where their total varies less than they do, single moves are not enough.
        is_held = 2 * states.sum(1).var() <= states.var(0).sum()
        self._swaps = len(self._sizes) // 2 if is_held else 1
        self._fit_switched(np.resize(rows[:: -(-len(rows) // _PROBES)], (_PROBES, rows.shape[1])))
        return self.of(points)

    def _fit_switched(self, points: np.ndarray) -> None:
        """The messages to effects that the states scale, of which draws say little while it is off.

        All are switched on, with no change in what their children see. Steps with random signs then
        show each one's curvature.
        """
        states = (np.minimum(k, self._sizes - 1) for k in range(len(self._probs)))
        ways = [self._placed(points, own) for own in states]
        for (columns, now), *others in zip(*map(self._funnels, [points, *ways])):
            widths = [abs(funnel.sd * funnel.factor).sum() for _, funnel in others]
            if not np.ptp(widths) > 0:
                continue
            on, probes = others[np.argmax(widths)][1], ways[np.argmax(widths)].copy()
            seen, slopes = points[:, columns] * now.factor + now.offset, []
            steps = 0 * seen
            for _ in range(2):
                x = probes[:, columns] = np.nan_to_num((seen + steps - on.offset) / on.factor)
                gradients = self.density.value_and_gradient(probes)[1][:, columns]
                slopes.append((gradients + (x - on.mean) / on.sd**2) / on.factor)
                signs = np.random.default_rng(0).choice([-1e-3, 1e-3], seen.shape)
                steps = finite(signs / np.sqrt((slopes[0] ** 2).mean(0)))
            curvatures = ((slopes[0] - slopes[1]) / steps).mean(0)
            peaks = seen + slopes[0] / curvatures
            precision = np.where(curvatures > 0, 1 / (1 / curvatures + peaks.var(0)), 0)
            self._messages[:, columns] = finite(np.array([precision, precision * peaks.mean(0)]))

    @property
    def steps_of_jump(self) -> float:  # type: ignore[override]
        """About how many times `jump` takes the density."""
        singles = 2 * (1 - (self._probs**2).sum(0)).sum()
        return 3 + singles + len(self._pairs) + self._swaps + min(len(self._patterns), _SHIFTS)

    def jump(
        self, state: State, target: Target, metric: Metric, loops: Loops
    ) -> tuple[State, Metric]:
        """`state` after a sweep over the finite entries, and a `metric` that holds those still.

        Most proposals keep their state. Each chain goes through its others, in step with the rest.
        """
        (points, values, _), own = state, state.points[:, self._columns]

        def attempt(new: np.ndarray, log_correction: Any = 0) -> np.ndarray:
            """A Metropolis step, for a draw of some scores. Gives where `new` is possible."""
            nonlocal points, values, own
            found = target.value(trial := self._placed(points, new))
            gains = found - values + (new * new - own * own).sum(1) / 2 + log_correction
            taken = (found < np.inf) & (gains > -loops.exponential(gains.shape))
            points, values = np.where(taken[:, None], trial, points), np.where(taken, found, values)
            own = points[:, self._columns]
            return found > -np.inf

        states, proposed = np.floor(self._states(own)), loops.normal(own.shape)
        attempt(self._scores(states + loops.uniform(own.shape)))
        differs = np.floor(self._states(proposed)) != states
        turns = differs.cumsum(1) * differs
        for turn in range(turns.max()):
            attempt(np.where(turns == turn + 1, proposed, own))
        for pair in self._pairs:
            attempt(np.where(np.isin(range(own.shape[1]), pair), loops.normal(own.shape), own))
        shifts = [self._shifted] * min(len(self._patterns), _SHIFTS)
        for move in [self._swapped] * self._swaps + shifts:  # all of which are symmetric
            states = np.floor(self._states(own))
            new = move(states, loops)
            changed, scores = new != states, self._scores(new + loops.uniform(own.shape))
            log_correction = self._log_widths(new) - self._log_widths(states)
            is_possible = attempt(np.where(changed, scores, own), log_correction)
            rows, entries = np.nonzero(changed & is_possible[:, None])
            self._settled[new[rows, entries].astype(int), entries] = True
        still = metric._replace(scales=metric.scales * self._is_smooth)
        return State(points, values, target.force(points)), still

    def _swapped(self, states: np.ndarray, loops: Loops) -> np.ndarray:
        """In each row, two random entries that differ exchange their states, if both have them."""
        rows, new = np.arange(len(states)), states.copy()
        first = loops.uniform(states.shape).argmax(1)
        second = (loops.uniform(states.shape) + (states != states[rows, first, None])).argmax(1)
        new[rows, first], new[rows, second] = states[rows, second], states[rows, first]
        return np.where((new < self._sizes).all(1, keepdims=True), new, states)

    def _shifted(self, states: np.ndarray, loops: Loops) -> np.ndarray:
        """Tied entries move by the difference of two earlier draws, which may be in two modes."""
        chosen = (loops.uniform((2, len(states))) * len(self._patterns)).astype(int)
        return (states + np.subtract(*self._patterns[chosen])) % self._sizes

    def with_rare_states(self, sample: Sample) -> WeightedRows:
        """The rows of `sample`, and for each rare state of an entry, some that are forced into it.

        They are weighed by the balance heuristic, so lookups see what the chains seldom visit.
        """
        weighted, rng = sample.weighted, sample.chains.rng
        count, points = len(weighted.particles.seeds), weighted.particles.points
        x = self._placed(self.of(points), states := points[:, self._columns])
        shares = self._marks(states).mean(0)
        is_rare = (shares < _RARE) & (self._probs > 0)
        rare, entries = np.nonzero(is_rare)
        wanted = min(_FORCED / sample.chains.tolerance**2, _NUMBERS / len(x.T) / (len(rare) + 1))
        each, draws = math.ceil(wanted / count), x.reshape(count, -1, len(x.T))
        forced = draws[:, rng.integers(draws.shape[1], size=each * len(rare))]
        forced[:, range(each * len(rare)), self._columns[entries].repeat(each)] = rare.repeat(each)
        x, run = as_rows(np.hstack([draws, forced])), super()._run
        (levels,), states = run("value", x), x[:, self._columns].astype(int)
        densities = np.full(len(x), float(draws.shape[1]))
        for entry, (column, size) in enumerate(zip(self._columns, self._sizes)):
            rows = np.flatnonzero(is_rare[states[:, entry], entry])
            for shift in range(1, size * bool(len(rows))):
                others = x[rows]
                others[:, column] = (states[rows, entry] + shift) % size
                densities[rows] += each * np.exp(run("value", others)[0] - levels[rows])
            densities[rows] += each
        log_weights = np.where(np.isfinite(levels + densities), -np.log(densities), -np.inf)
        log_proposal = np.nan_to_num(levels - log_weights, nan=np.inf)
        particles = JointParticles.of(run("points", x)[0], log_proposal, count, rng)
        found = weigh(self.density, particles, log_weights=log_weights)
        efficiency = min(weighted.effective_size / found.effective_size, 0.99)
        # The moves need not connect the states that a constraint leaves.
        is_stuck = not (self._marks(states[levels > -np.inf]).any(0) | self._settled).all()
        failure = "a constraint keeps finite latents from changing singly" if is_stuck else None
        return replace(found, bias=weighted.bias, efficiency=efficiency, failure=failure)
