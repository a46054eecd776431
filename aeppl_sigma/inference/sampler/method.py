"""The method that runs gradient chains, and its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.errors import NotConverged
from aeppl_sigma.inference.density.automorphisms import find_symmetry, is_symmetric
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import impossible
from aeppl_sigma.inference.density.merging import merge
from aeppl_sigma.inference.density.planner import Design, Planning, can_sum, plan
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.rearranged import UnmergedRows, unmerged
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows
from aeppl_sigma.inference.exact import sum_out
from aeppl_sigma.inference.memory import require_room_for_rows
from aeppl_sigma.inference.method import Method, Options, is_positive, require
from aeppl_sigma.inference.problem import ModelProblem, Problem
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.results.result import Result
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.chains import Chains
from aeppl_sigma.inference.sampler.evidence import log_evidence
from aeppl_sigma.inference.sampler.finite import FiniteScores
from aeppl_sigma.inference.sampler.modes import run_on, weigh_modes
from aeppl_sigma.inference.sampler.sampling import Sample, rows_of, sample
from aeppl_sigma.inference.sampler.scores import Scores
from aeppl_sigma.inference.sampler.start import find_start

import numpy as np
from aesara.tensor.var import TensorVariable


@dataclass(frozen=True)
class Sampler(Method):
    """Gradient chains on the continuous latents that exact sums and closed forms leave.

    Its `log_evidence` is estimated when first read, with an error that may exceed the tolerance.

    Parameters
    ----------
    tolerance : float
        The largest `mcse` as a share of each variable's sd.
    memory : int, optional
        The bytes that a plan may use.
    """

    tolerance: float = DEFAULT_TOLERANCE

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_positive(self.tolerance), "tolerance", "positive", self.tolerance)

    @cached_property
    def planning(self) -> Planning:
        return Planning(self.memory, or_sampled=True)

    def solve(self, problem: Problem, options: Options) -> Result:
        if not isinstance(problem, ModelProblem):
            return sum_out(problem, self, options)
        return sampled_or_summed(partial(self.fit, problem, options, None), problem, self.planning)

    def fit(
        self,
        problem: ModelProblem,
        options: Options,
        hints: WeightedRows | None,
        planning: Planning,
    ) -> Result:
        """The chains' result. They also start from `hints`, the rows of an engine that failed."""
        if not (design := plan(problem, planning)).global_sites:
            return sum_out(problem, self, options)
        backend = Host() if design.sampled else Host(options.device)
        merged = merge(design, problem.values)

        def result_of(rows: WeightedRows, found: Sample | None = None) -> SampledResult:
            rows = unmerged(merged, rows)
            result = SampledResult(problem, design, rows, backend, options.seed, self.tolerance)
            if found:
                result.finished, result.diagnostics = _at_rest(found), found.diagnostics
            return result

        with options.watch.stage("chains", self.tolerance, result_of):
            found = _sample_design(
                merged.design, merged.values, backend, options.seed, self.tolerance, hints
            )
        return result_of(found.weighted, found)


def sampled_or_summed(
    fit: Callable[[Planning], Result], problem: ModelProblem, planning: Planning
) -> Result:
    """The `fit` of `planning`. If its finite latents do not mix, they are summed where possible."""
    result, summing = fit(planning), planning._replace(or_sampled=False)
    is_sampled = isinstance(result, WeightedResult) and result.design.sampled
    return fit(summing) if result.failure and is_sampled and can_sum(problem, summing) else result


def _at_rest(found: Sample) -> Sample:
    """Frees the chains' recorded steps, which hold every intermediate array of the gradient."""
    for part in found, *found.parts:
        part.chains.target.simplify(None)
    return found


def _sample_design(
    design: Design,
    values: Sequence[Any],
    backend: Host,
    seed: int,
    tolerance: float,
    hints: WeightedRows | None,
) -> Sample:
    """Draws whose errors meet `tolerance`, or else that name their `failure`."""
    windows, rng = Windows.around_prior(design, values), np.random.default_rng(seed)
    may_fold, scores = not design.sampled, FiniteScores if design.sampled else Scores
    while True:
        density = Density(design.layout(windows.states), values, backend)
        layout = density.layout
        require_room_for_rows(layout.dimension, tolerance, layout.memory)
        symmetry = find_symmetry(density) if may_fold else None
        with np.errstate(all="ignore"):
            if (start := find_start(target := scores(density, symmetry), hints, rng)) is None:
                if windows.grow(layout, -np.inf, dict):
                    continue
                raise impossible(design.core, values)
            chains = Chains(target, start, tolerance, rng)
            # A constraint may break a symmetry just where the posterior lies.
            if symmetry and not is_symmetric(density, target.points(chains.state.points), symmetry):
                may_fold = False
                continue
            if windows.cut and windows.hold(rows_of(chains, chains.run(2)).state_probs()):
                continue
            found = weigh_modes(sample(chains, tolerance), tolerance)
        if symmetry and not is_symmetric(density, found.weighted.particles.points, symmetry):
            may_fold = False
        elif not windows.grow(layout, 0.0, found.weighted.state_probs):
            return found


class SampledResult(WeightedResult):
    """Draws, whose evidence takes more work on the `finished` chains, unless modes were weighed."""

    rows, is_annealed = "draws of gradient chains", True
    finished: Sample | None = None
    extensions = tuning.EXTENSIONS
    """How often the chains may still run on."""

    def marginal_of(self, name: str, expression: TensorVariable) -> Marginal:
        """Where an sd is only a little too uncertain, reading it takes a longer run."""
        marginal = super().marginal_of(name, expression)
        if not (self.finished and self.extensions) or self.failure:
            return marginal
        if (order := np.min(marginal._orders, initial=2)) == 2:
            is_early = tuning.EXTENSIONS - self.extensions < tuning.SHAKY_EXTENSIONS
            is_dear = self.finished.chains.work > tuning.LONG_RUN
            limit = tuning.SHAKY_AFTER_LONG_RUN if is_dear else tuning.SHAKY
            is_worthwhile = is_early and marginal._sd_doubt > limit
        else:
            is_worthwhile = order == 1 and not self.expectations.weighted.unweighed
        if is_worthwhile and marginal._sd_doubt < tuning.NEAR_MISS:
            marginal._from_longer_run = partial(self._longer_marginal, name, expression)
        return marginal

    @cached_property
    def _longer(self) -> "SampledResult | None":
        """The result of a copy of the chains that runs on, unless that fails."""
        assert self.finished is not None
        own = self.expectations
        with np.errstate(all="ignore"):
            found = run_on(self.finished, tolerance := own.tolerance / tuning.CLOSER)
        if not found or (rows := found.weighted).failure:
            return None
        if isinstance(own.weighted, UnmergedRows):
            rows = unmerged(own.weighted.merged, rows)
        result = SampledResult(self.problem, self.design, rows, own.backend, own.seed, tolerance)
        result.finished, result.extensions = _at_rest(found), self.extensions - 1
        return result

    def _longer_marginal(self, name: str, expression: TensorVariable) -> Marginal:
        if not (longer := self._longer):
            return self.ask(lambda: WeightedResult.marginal_of(self, name, expression))
        return longer.ask(lambda: longer.marginal_of(name, expression))

    @cached_property
    def evidence(self) -> tuple[float, float]:
        if self.finished is None:
            return np.nan, np.nan
        own = self.expectations
        if "modes" in self.diagnostics:
            return own.weighted.evidence
        value, error = log_evidence(
            self.finished, own.tolerance, np.random.default_rng([own.seed, 5])
        )
        if self.design.sampled and not error < tuning.MAX_EVIDENCE_ERROR:
            raise NotConverged(
                "The log evidence cannot be estimated, as annealing does not find the likely "
                f"states of {self.design.sampled[0].name!r}. Compare models with `az.loo`."
            )
        return value, float(np.hypot(error, own.weighted.bias[1]))
