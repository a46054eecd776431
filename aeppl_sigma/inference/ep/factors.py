"""Sorts densities into the equations of a normal field, and factors that send it messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.inference.ep.events import Matrix, read_events, refusal
from aeppl_sigma.inference.ep.field import Field
from aeppl_sigma.inference.ep.ports import MOST_AXES
from aeppl_sigma.inference.ep.tilted import Tilted
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.structure import Structure, expressions_of, union
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import NotAffine, Tracer
from aeppl_sigma.model.ir import Model, Site

import numpy as np
from scipy import sparse


class Factors:
    """The densities of a `model` as equations and events, for any inputs.

    Parameters
    ----------
    model
        Its `terms` are all densities but the normal ones of the sites in `normal`.
    unknown
        The latents that make the field. After theirs it has a spare unknown for each port.
    """

    @building()
    def __init__(self, model: Model, unknown: Sequence[Tensor], normal: Sequence[Site]) -> None:
        structure = Structure(model)
        self.tracer = tracer = Tracer(structure, union(structure.bit[x] for x in unknown))
        terms = [term for term in model.terms if 0 not in structure.shape(term.log_values)]
        self.events = [x for term in terms for x in read_events(term, structure, tracer.unknown)]
        affine = [(site.name, x) for site in normal for x in expressions_of(site)]
        atoms = [(events.name, atom.x) for events in self.events for atom in events.atoms]
        atoms = [(name, x) for name, x in atoms if structure.reads(x) & tracer.unknown]
        for name, x in affine + atoms:
            try:
                tracer(x)
            except NotAffine:
                raise refusal(name, "its linear predictors have too many terms") from None
        tracer.open, self.size = False, tracer.n + MOST_AXES
        equations = [Equation.of(site, tracer) for site in normal]
        residuals = [equation.whitened() for equation in equations]
        parts = [(x, equation.mask) for (x, _), equation in zip(residuals, equations)]
        self._equations = Matrix(tracer, parts, self.size)
        self._matrices = {x: self._matrix(x) for _, x in atoms}
        known = [*tracer.log_jacobian, *(x for _, x in residuals)]
        self._known = Evaluator(model.inputs, known)

    def _matrix(self, x: Tensor) -> Matrix:
        return Matrix(self.tracer, [(self.tracer(x), True)], self.size)

    def rows_of(self, x: Tensor, values: Sequence[Any]) -> tuple[Any, np.ndarray]:
        """The sparse matrix and the offsets that give an affine expression from the field."""
        matrix = self._matrix(x)(values)
        return matrix[:, :-1], matrix[:, -1].toarray().ravel()

    def linked(
        self,
        values: Sequence[Any],
        plates: Mapping[Tensor, Any],
        memory: int | None,
        rule: type = Tilted,
    ) -> tuple[Field, list[Any], float]:
        """At these inputs: the field, the factors, and the log of all that reads no latent."""
        spare = sparse.eye(MOST_AXES, self.size + 1, self.tracer.n, format="csr")
        field = Field(sparse.vstack([self._equations(values), spare], "csr"), memory)
        with np.errstate(all="ignore"):
            sources = {x: matrix(values) for x, matrix in self._matrices.items()} | dict(plates)
            factors = [
                rule(events, values, field, sources) for events in self.events if events.atoms
            ]
        known = [events.density(*values) for events in self.events if not events.atoms]
        return (
            field,
            factors,
            sum(map(np.sum, known + self._known(*values))) - MOST_AXES * np.log(2 * np.pi) / 2,
        )
