"""The conditional law of a Gaussian chain, by the Kalman filter and smoother."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import Affine
from aeppl_sigma.model.closed_forms.constraints import condition_of, regularized
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.gaussian import GaussianConditional
from aeppl_sigma.model.closed_forms.kalman.chain_form import ChainForm, chain_form
from aeppl_sigma.model.closed_forms.kalman.state_space import (
    growth_in_gaps,
    kalman_inputs,
    probes_for,
)
from aeppl_sigma.model.closed_forms.kalman.timeline import NotAChain
from aeppl_sigma.model.closed_forms.sparse import SparseSystem
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import Tracer
from aeppl_sigma.model.ir import Batched
from aeppl_sigma.ops.kalman import KalmanDraws, KalmanLikelihood, KalmanMoments

import numpy as np

# A step with more states or data than this is mostly zeros, which sparse elimination skips.
_MAX_STEP = 64
# That limit for independent noise, which data read at fixed lags.
_MAX_WINDOW = 16


def kalman_conditional(tracer: Tracer, equations: Sequence[Equation]) -> "KalmanConditional | None":
    """The conditional law of the equations' unknowns, if they are a chain that suits the filter."""
    if (form := chain_form(tracer, equations)) is None:
        return None
    limit = _MAX_STEP if any(e.site.time_axis == 0 for e in equations) else _MAX_WINDOW
    is_small = max(form.state.d, form.state.k) <= limit
    if is_small or any(e.is_singular and not e.is_constraint for e in equations):
        with suppress(NotAChain):
            return KalmanConditional(tracer, equations, form)
    return None


class KalmanConditional(GaussianConditional):
    """Jointly normal latents that form a state-space model, whose noise may be singular."""

    how = "Kalman filter"

    def __init__(self, tracer: Tracer, equations: Sequence[Equation], form: ChainForm) -> None:
        super().__init__(tracer, equations)
        self.form, self._inputs = form, kalman_inputs(form)
        self.cells = 4 * form.state.count * form.steps * (form.state.d + form.state.k) ** 2
        self.growth = growth_in_gaps(self._inputs[2], self._inputs[-1].data)
        self._states: dict[bool, list[Tensor]] = {}

    @cached_property
    def system(self) -> SparseSystem:
        """For what the smoother does not give: sums over distant steps, and the gaps in vectors."""
        condition = condition_of(self.tracer, self.equations)
        return SparseSystem(self.tracer, regularized(self.equations, self.equations, condition))

    @cached_property
    def condition(self) -> Tensor:
        """One, as the filter takes equations without noise as they are."""
        return tn.filled(1, 0)

    def _log_terms(self) -> list[Tensor]:
        return [KalmanLikelihood()(*self._inputs)]

    def _linear_moments(self, x: Affine, smoothed: bool) -> tuple[Tensor, Tensor]:
        try:
            if x.terms == 1:
                return self._from_states(x, smoothed)
            probes, positions = probes_for(self.form, x)
            mean, variance = KalmanMoments(smoothed)(*self._inputs, probes)
            return tn.at_positions(mean, positions), tn.at_positions(variance, positions)
        except NotAChain:
            if not smoothed:
                raise
        mean, variance = self.system.moments(x)
        # Means add up, and the smoother's need no stand-in for singular noise.
        with suppress(NotAChain):
            mean = self._from_states(x, smoothed)[0]
        return mean, variance

    def filtered(self, expression: Tensor) -> tuple[Tensor, Tensor] | None:
        try:
            return self.moments(expression, smoothed=False)
        except NotAChain:
            return None

    def _from_states(self, x: Affine, smoothed: bool) -> tuple[Tensor, Tensor]:
        """The mean of `x`, and the variance that it has if its terms are uncorrelated."""
        if len(self.form.gaps) and np.isin(x.columns(), self.form.gaps).any():
            raise NotAChain
        if smoothed not in self._states:
            identity = as_float(np.eye(self.form.state.d)[None, None])
            self._states[smoothed] = KalmanMoments(smoothed)(*self._inputs, identity)
        means, variances = self._states[smoothed]
        return x.moments_from(means, variances, self.form.positions)

    def _draw_columns(self, given: Batched, n: int, rng: np.random.Generator) -> np.ndarray:
        if len(self.form.gaps):
            return super()._draw_columns(given, n, rng)
        form = self.form
        noise = rng.standard_normal((n, form.state.count, form.steps, form.state.d))
        (states,) = self._draws(*given(self._inputs), noise)
        return states.reshape(n, math.prod(noise.shape[1:]))[
            :, form.positions(np.arange(self.tracer.n))
        ]

    @cached_property
    def _draws(self) -> Evaluator:
        inputs = [placeholder((None, *tn.shape_of(x)), x.dtype) for x in self._inputs]
        inputs.append(placeholder((None,) * 4))
        return Evaluator(inputs, [KalmanDraws()(*inputs)])
