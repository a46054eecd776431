"""Fits the messages of a latent Gaussian model, and a proposal for its hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.gradients import NoDerivative
from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.density.backends import Arrays, Host, Staged
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.planner import Design, Planning
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE
from aeppl_sigma.inference.estimates.weights import effective_size, resample, tempered
from aeppl_sigma.inference.gaussian.field import find_field
from aeppl_sigma.inference.gaussian.marginal import Marginal
from aeppl_sigma.inference.gaussian.skew import normal_quantiles, refitted, skewed
from aeppl_sigma.inference.gaussian.surrogate import Surrogate
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.folded import Folded, Labelling
from aeppl_sigma.inference.particles.modes import bfgs, merge_modes, scatter
from aeppl_sigma.inference.particles.proposal import Mixture, component_law
from aeppl_sigma.inference.particles.search import ModeSearch
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.model.closed_forms.tracing import NotAffine
from aeppl_sigma.model.laws import Noiseless
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_ALTERNATIONS, _SKEW_PAIRS, _SHUFFLES = 12, 32, 24

_KNOTS = (0, 1, 2.5, 7)
"""Where the skew is fitted along each axis. Beside more than two axes, the last is left out."""

_SETTLED = 0.3
"""A refit that changes a skew by less, in its sum of squares, leaves a tenth of that to do."""

_MANY_EFFECTS, _NARROW = 200, 0.75
"""Beside so many, Laplace's estimate misplaces a scale, and rows are too dear for a wider law."""


class GaussianDesign(Design):
    """A design without closed forms, in which all latents are global."""

    @property
    def surrogate(self) -> Surrogate | None:
        """None unless the model is a latent Gaussian one with few hyperparameters."""
        return self.core.memo("surrogate", self._surrogate)

    def _surrogate(self) -> Surrogate | None:
        model = self.core.reduced
        has_density = not any(isinstance(site.law, Noiseless) for site in model.sites)
        if self.discrete or not has_density or float_dtype() != "float64":
            return None
        try:
            field = find_field(model)
            return Surrogate(field, self.layout({})) if field else None
        except (NotAffine, NoDerivative, NotImplementedError, TooLarge, ModelError):
            return None


def gaussian_design(problem: ModelProblem, memory: int | None) -> GaussianDesign:
    """The design of `problem`, from its cache if one there fits."""

    def build() -> GaussianDesign:
        core = Core(problem.model.draft(problem.values), False)
        return GaussianDesign(core, Planning(memory, closed_forms=False), core.continuous)

    return problem.plan(("gaussian", memory), build)


class Trend(NamedTuple):
    """What a skew gains at offsets ``axes @ u`` of the hyperparameters: a broken line in each u.

    It has the `rises` between `knots` on either side of 0, and is level beyond them. A skew levels
    off as a scale vanishes, and a curve that went on would hide that part of the posterior.
    """

    axes: np.ndarray
    knots: np.ndarray
    rises: np.ndarray

    def __call__(self, offsets: np.ndarray) -> np.ndarray:
        xp = arrays_of(offsets).xp
        u = xp.linalg.solve(self.axes, offsets.T).T
        shares = (xp.hstack([u, -u])[..., None] - self.knots[:-1]) / xp.diff(self.knots)
        return shares.clip(0, 1).reshape(len(u), -1) @ self.rises


class _Hypercubes(Staged):
    """`copies` of a Latin hypercube of this `shape`, end to end, each shifted at random.

    One cancels most of the noise in an effect's sd, and in a sum over effects. A device computes
    its strata from a few keys, so that the hypercube is not sent to it.
    """

    def __init__(self, shape: tuple[int, int, int], copies: int, rng: Any, is_staged: bool) -> None:
        self._length, self._pairs, self._keys = np.int64(shape[0]), shape[1], None
        if is_staged:
            self._keys, copies = rng.integers(1 << 63, size=(_SHUFFLES, shape[2])), max(copies, 32)
        else:
            strata = np.tile(np.linspace(0, 1, shape[0] * shape[1], endpoint=False), (shape[2], 1))
            self._cube = np.ascontiguousarray(rng.permuted(strata, axis=1).T).reshape(shape)
        self._shifts = rng.random((copies, 1, shape[2]))

    def __getitem__(self, rows: Any) -> np.ndarray:
        copy, own = divmod(rows, self._length)
        found = (self._cube[own] if self._keys is None else self._strata(own)) + self._shifts[copy]
        return found - (found >= 1)

    def _strata(self, rows: Any) -> Any:
        """By the swap-or-not shuffle of Hoang, Morris and Rogaway, for each coordinate."""
        arrays, keys, count = arrays_of(rows), self._keys, self._length * self._pairs
        assert keys is not None

        def shuffled(i: Any, x: Any) -> Any:
            partner = keys[i] % count - x
            partner += count * (partner < 0)
            # The sign of a product that overflows is a coin that both partners see.
            coin = (arrays.xp.maximum(x, partner) + 1) * (2 * keys[i] + 1) < 0
            return arrays.xp.where(coin, partner, x)

        start = rows[:, None, None] * self._pairs + np.arange(self._pairs)[:, None] + 0 * keys[0]
        return arrays.loop(_SHUFFLES, shuffled, start) / count


@dataclass(frozen=True)
class Approximation:
    """A `Proposal` for ``marginal.joint``: hyperparameters, then the field given them.

    Attributes
    ----------
    mode
        The hyperparameters at which the `marginal` is highest, ``(1, dimension)``.
    mixture
        Their proposal. None if there are none.
    skew, trend
        The law of the noise at the `mode`, and its change with the hyperparameters.
    """

    marginal: Marginal
    mode: np.ndarray
    skew: np.ndarray
    mixture: Mixture | None = None
    trend: Trend | None = None

    @property
    def pairs(self) -> int:
        """How many antithetic pairs of draws share one factorisation."""
        surrogate, cells = self.marginal.surrogate, self.marginal.joint.row_work
        ratio = surrogate.cells / (cells + 30 * surrogate.n)
        # In few dimensions, few rows of hyperparameters are spread evenly enough.
        return 1 if ratio < 4 or self.marginal.dimension not in (1, 2) else 4

    @property
    def cost(self) -> float:
        """About how many lattice cells take as long as one draw."""
        return 30 * self.marginal.surrogate.n + self.marginal.surrogate.cells / (2 * self.pairs)

    def draw(
        self, count: int, copies: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """`copies` independent sets of about `count` points, end to end, and their log density."""
        return self.weighed(count, copies, rng, weighs=False)[:2]

    def weighed(
        self, count: int, copies: int, rng: np.random.Generator, weighs: bool = True
    ) -> Any:
        """As `draw`; the log weights, if it `weighs`; and the `resident` blocks of the points."""
        outer = max(count // (2 * self.pairs), len(self.mixture.shares) if self.mixture else 1)
        n = self.marginal.surrogate.n
        uniforms = _Hypercubes(
            (outer, self.pairs, n), copies, rng, self.marginal.backend.has_stages
        )
        points, log_mixture = np.empty((outer * copies, 0)), np.zeros(outer * copies)
        if self.mixture:
            mixture = self.narrowed(_NARROW if n >= _MANY_EFFECTS else np.inf)
            points, log_mixture = mixture.draw(outer, copies, rng)
        marginal, offsets = self.marginal, self.aligned(points) - self.mode
        laws, each = (uniforms, self.skew, self.trend, weighs), 2 * self.pairs
        given, kept = [points, offsets, np.arange(len(points))], dict[int, Any]()
        with np.errstate(all="ignore"):
            rows, levels, heights = marginal.by_rows(_drawn, given, *laws, copies=each, kept=kept)
        levels, heights = (levels + log_mixture[:, None]).ravel(), heights.ravel()
        rows = rows.reshape(len(levels), -1)
        # Far out, a system may overflow. A valid row without weight then takes its place.
        lost = ~(np.isfinite(levels) & np.isfinite(rows.sum(1)))
        rows[lost], levels[lost], heights[lost] = rows[lost.argmin()], np.inf, 0
        spans = ((each * start + np.arange(each * len(x)), x) for start, x in kept.items())
        return rows, levels, heights - levels, [(i.clip(max=len(rows) - 1), x) for i, x in spans]

    def narrowed(self, width: float) -> Mixture:
        """The mixture, with components whose law has at most this `width`."""
        assert self.mixture is not None
        share = min(width / component_law(self.marginal.dimension).width, 1)
        return replace(self.mixture, factors=share * self.mixture.factors)

    def aligned(self, points: np.ndarray) -> np.ndarray:
        """These hyperparameters in the labelling that was fitted."""
        if not isinstance(self.mixture, Folded):
            return points
        return self.mixture.labelling.symmetry.aligned(points, *self.mixture.labelling.around)

    def _given(self, points: np.ndarray, w: np.ndarray) -> tuple[Any, Any]:
        """Antithetic draws of the unknowns at each of `points`, and the field's log density."""
        offsets = self.aligned(points) - self.mode
        return _field(self.marginal, points, offsets, w, self.skew, self.trend)

    def refined(self, rng: np.random.Generator) -> "Approximation":
        """With the mixture fitted to the marginal, and messages and skew to its draws."""
        marginal, mixture = self.marginal, self.mixture
        count = int(np.clip(2e6 / np.prod(marginal.surrogate.shape), 2, 32))
        points = np.repeat(self.mode, count, 0)
        if mixture is not None:
            points, log_proposal = mixture.draw(64 * marginal.dimension, 1, rng)
            log_weights = marginal.log_density(points) - log_proposal
            mixture = mixture.refitted(points, log_weights, grow=0)
            points = points[resample(tempered(np, log_weights, count), count, rng)]
        w = rng.standard_normal((count, 1, marginal.surrogate.n))
        rematched = marginal.rematched(points, self._given(points, w)[0])
        found = replace(self, marginal=rematched, mixture=mixture).with_skew(rng)
        if marginal.surrogate.n < _MANY_EFFECTS or mixture is None or len(mixture.shares) > 3:
            return found
        return found._recentred(marginal, rng)

    def _recentred(self, laplace: Marginal, rng: np.random.Generator) -> "Approximation":
        """With the mixture moved by the slope of what `laplace` misses of the mean log weight."""
        assert self.mixture is not None
        centres, factor = self.mixture.centres.copy(), self.mixture.factors[0]
        points = centres[0] + np.concatenate([factor.T, -factor.T])
        # All points share their noise, so that most of its effect cancels in the differences.
        w = np.tile(rng.standard_normal((4, self.marginal.surrogate.n)), (len(points), 1, 1))
        unknowns, log_density = self._given(points, w)
        levels = self.marginal.joint.log_density(self.marginal.joined(points, unknowns))
        missed = (levels.reshape(log_density.shape) - log_density).mean(1)
        shift = factor @ np.subtract(*np.split(missed - laplace.log_density(points), 2)) / 2
        if not np.isfinite(shift).all():
            return self
        centres[:-1] += shift
        return replace(self, mode=self.mode + shift, mixture=replace(self.mixture, centres=centres))

    def adapted(
        self, rows: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
    ) -> "Approximation":
        """Refitted to its own weighted `rows`, which know better than Laplace's estimate."""
        assert self.mixture is not None
        points = rows[:, self.marginal.surrogate.outer]
        grow = 2 * (effective_size(np, log_weights) > 100 * points.shape[1])
        mixture = self.mixture.refitted(points, log_weights, grow)
        mode = mixture.centres[[mixture.shares.argmax()]]
        return replace(self, mixture=mixture, mode=mode).with_trend(rng)

    def _skew_at(self, point: np.ndarray, w: np.ndarray, start: np.ndarray) -> np.ndarray:
        return self.marginal.backend.fetch(self.marginal.run(_fitted_skew, start, point, w))

    def with_skew(self, rng: np.random.Generator) -> "Approximation":
        """With the skew fitted at the `mode`."""
        w = rng.standard_normal((1, _SKEW_PAIRS, self.marginal.surrogate.n))
        return replace(self, skew=self._skew_at(self.mode, w, self.skew))

    def with_trend(self, rng: np.random.Generator) -> "Approximation":
        """With the skew refitted at the `mode`, and its `trend` along the axes of any mixture."""
        if self.mixture is None:
            return self
        w = rng.standard_normal((1, _SKEW_PAIRS, self.marginal.surrogate.n))
        axes = 1.5 * self.mixture.factors[self.mixture.shares.argmax()]
        # All fits use the same draws, so that their errors cancel in these differences.
        skew = self._skew_at(self.mode, w, self.skew)
        knots, rises = np.array(_KNOTS if len(axes) <= 2 else _KNOTS[:3]), []
        for axis in *axes.T, *-axes.T:
            fits = [skew]
            for knot in knots[1:]:
                fits.append(self._skew_at(self.mode + knot * axis, w, fits[-1]))
            rises += list(np.diff(fits, axis=0))
        return replace(self, skew=skew, trend=Trend(axes, knots, np.stack(rises, 1)))


def _field(
    marginal: Marginal, points: Any, offsets: Any, w: Any, skew: Any, trend: Trend | None
) -> tuple[Any, Any]:
    """As `Approximation._given`, for hyperparameters at these `offsets` from the mode."""
    skew = skew[:, None] + trend(offsets) if trend else skew[:, None]
    (noise, log_density), whitening = skewed(skew, w), marginal.whitening(points)
    return whitening.colour(noise), log_density + whitening.log_determinant[:, None]


def _drawn(marginal: Marginal, points: Any, offsets: Any, positions: Any, *laws: Any) -> Arrays:
    """For each of the `points`: rows of all latents, the field's log density, and the joint one."""
    marginal.count(0)  # time may be up
    uniforms, skew, trend, weighs = laws
    (w,) = normal_quantiles()(uniforms[positions])
    unknowns, levels = _field(marginal, points, offsets, w, skew, trend)
    rows = marginal.joined(points, unknowns)
    heights = marginal.joint.log_density(rows).reshape(levels.shape) if weighs else 0 * levels
    return [rows.reshape(*levels.shape, -1), levels, heights]


def _fitted_skew(marginal: Marginal, skew: Any, point: Any, w: Any) -> Any:
    """After one refit, and another if that moved it far. A device compiles the solver once."""
    gradients = partial(marginal.gradients, point, marginal.whitening(point))

    def step(state: Any) -> Any:
        new = refitted(state[1], gradients, w)
        return (state[0] - 1) * (((new - state[1]) ** 2).sum() > _SETTLED), new

    return marginal.backend.loop_while(lambda x: x[0] > 0, step, (np.int64(2), skew))[1]


def approximate(
    problem: ModelProblem,
    backend: Host,
    rng: np.random.Generator,
    work: float,
    memory: int | None = None,
) -> Approximation | None:
    """The fitted approximation.

    It is None if the model is of another kind, if the fit would take far more than `work` cells, or
    if its modes cannot be vouched for.
    """
    design = gaussian_design(problem, memory)
    if (surrogate := design.surrogate) is None:
        return None
    if (surrogate.cells + surrogate.whole.cells) * (30 + 300 * len(surrogate.outer)) > work:
        return None
    with np.errstate(all="ignore"):
        found = laplace(design, problem.values, backend, rng)
        return found and found.refined(rng)


def laplace(
    design: Any, values: Sequence[Any], backend: Host, rng: np.random.Generator, gain: float = 0.02
) -> Approximation | None:
    """Laplace's messages at the mode of the hyperparameters, and a mixture around their modes.

    It is None unless the field has one mode, and the searches seem to have found all of theirs.
    Newton's method stops once a step adds less than `gain` to the log density.
    """
    surrogate = design.surrogate
    marginal = Marginal(surrogate, Density(surrogate.whole, values, backend))
    centre, spread = marginal.prior()
    scales = np.minimum(spread, 1)
    # Under a vague prior, a point near zero is saner than the centre.
    starts = scatter(np, np.clip(0, centre - spread, centre + spread), scales, 8, rng)
    point = starts[[(heights := marginal.log_density(starts)).argmax()]]
    if heights.max() == -np.inf:
        return None
    for _ in range(_ALTERNATIONS):
        marginal = marginal.at_mode(point, gain)
        if not marginal.is_log_concave(point, rng):
            return None
        if not marginal.dimension:
            break
        before = marginal.log_density(point)
        point, after, inverses = search = bfgs(marginal, point, scales)
        scales = np.fmin(np.sqrt(abs(np.diag(inverses[0]))), 1)
        if not after > before + 1:
            break
    found = Approximation(marginal, point, np.zeros((3, surrogate.n)))
    if not marginal.dimension:
        return found
    symmetry = marginal.symmetry()
    for labelling in [Labelling(symmetry), None] if symmetry else [None]:
        sampler = ModeSearch(marginal, Budget(DEFAULT_TOLERANCE), rng, labelling)
        nearest = labelling.aligned(search) if labelling else search
        modes, missed = sampler.find_modes([])
        if missed or not (modes := merge_modes(marginal, modes, nearest)):
            return None
        mixture = sampler.first_proposal(modes)
        if not (isinstance(mixture, Folded) and mixture.is_tangled):
            break
    return replace(found, mixture=mixture)
