"""The conditional law of a linear-Gaussian part of a model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine
from aeppl_sigma.model.closed_forms.constraints import regularized
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.selection import Part
from aeppl_sigma.model.closed_forms.sparse import SparseSystem
from aeppl_sigma.model.closed_forms.structure import Structure, expressions_of
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import NotAffine, Tracer
from aeppl_sigma.model.ir import Batched, Conditional
from aeppl_sigma.model.laws import Law, Normal

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant, Variable

Pair = tuple[Tensor, Tensor]

# Rounding adds about the square of 1e-16 times the ratio of the widest scale to the finest.
_SAFE_RATIO = 1e12
_ROUNDING = 0.005
_NUDGES = (1e-11, -2e-11, 3e-11, -5e-11)


class NormalConditional(Conditional):
    """A conditional law under which all that has `moments` is normal."""

    def law_of(self, expression: Tensor) -> Law | None:
        moments = self.moments(expression)
        return None if moments is None else Normal(moments[0], at.sqrt(moments[1]))


def traced(structure: Structure, part: Part) -> tuple[Tracer, list[Equation]]:
    """The equations of a part, after every change of variables that they call for."""
    tracer = Tracer(structure, part.unknown)
    for site in part.sites:
        for expression in expressions_of(site):
            tracer(expression)
    tracer.open = False
    return tracer, [Equation.of(site, tracer) for site in part.sites]


class GaussianConditional(NormalConditional):
    """Jointly normal latents, through sparse elimination."""

    how = "Gaussian elimination"

    def __init__(self, tracer: Tracer, equations: Sequence[Equation]) -> None:
        self.tracer, self.equations = tracer, equations
        self.is_optional = not any(equation.is_constraint for equation in equations)
        added = set(tracer.structure.aliases.values())
        sites = tracer.structure.sites_in(tracer.unknown)
        self.sites = tuple(site for site in sites if site.latent not in added)

    @cached_property
    def system(self) -> SparseSystem:
        """The equations as rows."""
        noiseless = [equation for equation in self.equations if equation.is_noiseless]
        return SparseSystem(self.tracer, regularized(self.equations, noiseless))

    def log_term(self) -> Tensor:
        """The log of the product of the part's densities, integrated over its latents."""
        self._require_resolved(GaussianConditional._log_term, is_sd=False)
        return self._log_term()

    def _log_term(self) -> Tensor:
        terms = [*self._log_terms(), *self.tracer.log_jacobian]
        terms += [e.log_jacobian for e in self.equations if e.log_jacobian is not None]
        total = tn.reshaped(tn.summed(tn.concatenated([tn.flat(x) for x in terms]), [0]), ())
        return at.switch(abs(total) < np.inf, total, tn.filled(-np.inf, 0))

    def _log_terms(self) -> list[Tensor]:
        return self.system.log_terms()

    def _linear_moments(self, x: Affine) -> tuple[Tensor, Tensor]:
        return self.system.moments(x)

    def moments(self, expression: Tensor) -> tuple[Tensor, Tensor] | None:
        try:
            x = self.tracer(expression)
            return self._moments_by(x, lambda each, x: each._linear_moments(x))
        except NotAffine:
            return None

    def _moments_by(self, x: Affine, find: Callable[[Any, Affine], Pair]) -> Pair:
        """The mean and variance of `x` in its full shape, where `find` gives its linear part's."""
        mean = variance = tn.filled(0, x.ndim)
        if x.pieces:
            mean, variance = find(self, x.linear())
            self._require_resolved(lambda each: at.sqrt(find(each, x.linear())[1]), is_sd=True)
        return tn.stretched(tn.plus(mean, x.offset), x.shape), tn.stretched(variance, x.shape)

    def _twin(self, equations: Sequence[Equation]) -> "GaussianConditional":
        return GaussianConditional(self.tracer, equations)

    @cached_property
    def _twins(self) -> list["GaussianConditional"]:
        return [self._twin([e.scaled(1 + nudge) for e in self.equations]) for nudge in _NUDGES]

    def _example(self, x: Tensor) -> np.ndarray:
        return self.tracer.structure.model.examples.value(x)

    @cached_property
    def _scales(self) -> tuple[float, float]:
        """At the example values: the least sd, and the largest times the largest coefficient."""
        weights = [piece.weights for equation in self.equations for piece in equation.mean.pieces]
        with np.errstate(all="ignore"):
            sds = np.concatenate([np.ravel(self._example(e.sds())) for e in self.equations])
            gain = max(
                (float(np.max(abs(self._example(x)), initial=1)) for x in weights), default=1
            )
        return float(sds[sds > 0].min(initial=np.inf)), float(sds.max(initial=0)) * gain

    def _require_resolved(self, result_of: Callable[[Any], Tensor], is_sd: bool) -> None:
        """Refuse an sd or a log density that moves when the noise changes imperceptibly.

        That takes a combination of latents that the data leave open, and scales far apart.
        """
        if not self._scales[1] > _SAFE_RATIO * self._scales[0]:
            return
        rtol, atol = 1e-7, _ROUNDING
        if is_sd:  # what the data's own last digits hide does not count
            data = max(
                np.max(abs(self._example(e.value.offset)), initial=0) for e in self.equations
            )
            rtol, atol = _ROUNDING, _ROUNDING * self._scales[0] + float(data) / _SAFE_RATIO
        results = [result_of(each) for each in (self, *self._twins)]
        inputs = [x for x in leaves(results) if not isinstance(x, Constant)]
        with np.errstate(all="ignore"):
            own, *others = Evaluator(inputs, results)(*map(self._example, inputs))
            moves = np.any(abs(np.array(others) - own) > atol + rtol * abs(own))
        if moves:
            names = ", ".join(repr(site.name) for site in self.sites[:6])
            raise ModelError(
                f"Rounding would decide this result: the priors of {names} are more than "
                f"{_SAFE_RATIO:g} times as wide as the finest noise, and the data leave a "
                "combination of them open. Narrow the priors, or drop a redundant latent."
            )

    def _draw_columns(self, given: Batched, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.system.draw(given, n, rng)

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        columns = self._draw_columns(given, n, rng)
        latents = [site.latent for site in self.sites]
        if self.tracer.log_jacobian:
            return {x: _evaluate(self.tracer(x), given, columns) for x in latents}
        return {x: columns[:, self.tracer.columns[x]] for x in latents}


def _evaluate(x: Affine, given: Batched, draws: np.ndarray) -> np.ndarray:
    result, *weights = given([x.offset, *(piece.weights for piece in x.pieces)])
    for piece, own in zip(x.pieces, weights):
        result = result + np.where(piece.columns == ABSENT, 0, own * draws[:, piece.columns]).sum(
            -1
        )
    return np.broadcast_to(result, (len(draws), *x.shape))
