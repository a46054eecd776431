"""The conditional law of a linear-Gaussian part of a model."""

from collections.abc import Sequence
from functools import cached_property

from aeppl_sigma.backend.shapes import reshaped
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine
from aeppl_sigma.model.closed_forms.constraints import condition_of, regularized
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.rounding import RoundingCheck
from aeppl_sigma.model.closed_forms.selection import Part
from aeppl_sigma.model.closed_forms.sparse import SparseSystem
from aeppl_sigma.model.closed_forms.structure import Structure, expressions_of
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import NotAffine, Tracer
from aeppl_sigma.model.ir import Batched, Conditional
from aeppl_sigma.model.laws import Law, Normal

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable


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

    growth: Sequence[Tensor] = ()
    """The factors by which the states of a chain grow in long gaps."""

    def __init__(self, tracer: Tracer, equations: Sequence[Equation]) -> None:
        self.tracer, self.equations = tracer, equations
        self.is_optional = not any(equation.is_constraint for equation in equations)
        self._moments: dict[tuple[Tensor, bool], tuple[Tensor, Tensor]] = {}
        added = set(tracer.structure.aliases.values())
        sites = tracer.structure.sites_in(tracer.unknown)
        self.sites = tuple(site for site in sites if site.latent not in added)

    @cached_property
    def system(self) -> SparseSystem:
        """The equations as rows."""
        noiseless = [equation for equation in self.equations if equation.is_noiseless]
        return SparseSystem(self.tracer, regularized(self.equations, noiseless, self.condition))

    @cached_property
    def condition(self) -> Tensor:
        """The factor by which equations without noise magnify errors."""
        return condition_of(self.tracer, self.equations)

    @cached_property
    def rounding(self) -> RoundingCheck:
        """The check of all that is asked of this part."""
        return RoundingCheck(self)

    def log_term(self) -> Tensor:
        """The log of the product of the part's densities, integrated over its latents."""
        terms = [*self._log_terms(), *self.tracer.log_jacobian]
        terms += [e.log_jacobian for e in self.equations if e.log_jacobian is not None]
        total = reshaped(tn.summed(tn.concatenated([tn.flat(x) for x in terms]), [0]), ())
        total = at.switch(abs(total) < np.inf, total, tn.filled(-np.inf, 0))
        self.rounding.watch([total])
        return total

    def _log_terms(self) -> list[Tensor]:
        return self.system.log_terms()

    def _linear_moments(self, x: Affine, smoothed: bool) -> tuple[Tensor, Tensor]:
        return self.system.moments(x)

    def moments(self, expression: Tensor, smoothed: bool = True) -> tuple[Tensor, Tensor] | None:
        if (expression, smoothed) not in self._moments:
            try:
                x = self.tracer(expression)
                mean = variance = tn.filled(0, x.ndim)
                if x.pieces:
                    mean, variance = self._linear_moments(x.linear(), smoothed)
                    self.rounding.watch([mean, variance], variance)
            except NotAffine:
                return None
            mean, variance = (tn.stretched(y, x.shape) for y in (tn.plus(mean, x.offset), variance))
            self._moments[expression, smoothed] = mean, variance
        return self._moments[expression, smoothed]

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
        terms = np.where(piece.columns == ABSENT, 0, own * draws[:, piece.columns])
        result = result + terms.sum(-1)
    return np.broadcast_to(result, (len(draws), *x.shape))
