"""The linear-Gaussian model in which messages stand for the factors, as a sparse system."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.shapes import reshaped
from aeppl_sigma.inference.density.coordinates import columns_of
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.loops import Compiled
from aeppl_sigma.inference.gaussian.field import Field
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.sparse import as_rows
from aeppl_sigma.model.closed_forms.structure import expressions_of
from aeppl_sigma.model.closed_forms.tracing import Tracer
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import Lifted, Lifter
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.arrays import arrays_of
from aeppl_sigma.ops.gaussian import Root, Rows, Substitution, System, offsets

import numpy as np
from scipy import sparse

_DENSE_LENGTH, _MAX_DENSE_ROWS = 100, 16
"""Rows of more entries, such as a soft constraint on a sum, stay out of the solver if few."""

_FEW_TERMS = 4096
"""So few are summed sooner than a sparse matrix is built."""


class AffineMap:
    """The `chosen` ones of `rows`, as a function of the unknowns.

    Its methods take the values `fixed` and `varying` of all `rows`, and ``(systems, draws, any)``.
    """

    def __init__(self, rows: Rows, chosen: np.ndarray) -> None:
        self.rows, self.entries = rows.select(chosen)

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, ...]:
        """The distinct pairs of a factor and a column, and that of each entry."""
        rows = self.rows
        keys, pairs = np.unique(rows.factors * (rows.n + 1) + rows.columns, return_inverse=True)
        return *np.divmod(keys, rows.n + 1), pairs

    def _times(self, fixed: Any, x: Any, transposed: bool) -> Any:
        """Each row of `x` times the sparse matrix from the pairs to the rows, or its transpose."""
        rows, pairs, shape = self.rows, self._pairs[2], (len(self.rows), len(self._pairs[0]))
        if isinstance(x, np.ndarray) and len(x) * len(pairs) > _FEW_TERMS:
            matrix = sparse.csr_matrix((fixed[self.entries], pairs, rows.starts), shape)
            return x @ matrix if transposed else (matrix @ x.T).T
        source, target = (rows.owners, pairs) if transposed else (pairs, rows.owners)
        terms = (x[:, source] * fixed[self.entries]).T
        return arrays_of(x).sum_at(shape[transposed], target, terms).T

    def __call__(self, fixed: np.ndarray, varying: np.ndarray, x: np.ndarray) -> np.ndarray:
        (factors, columns, _), xp = self._pairs, arrays_of(x).xp
        terms = xp.concatenate([x, xp.ones((*x.shape[:2], 1))], -1).take(columns, -1)
        terms = (terms * varying[:, None, factors]).reshape(-1, len(factors))
        return self._times(fixed, terms, False).reshape(*x.shape[:2], -1)

    def transposed(self, fixed: np.ndarray, varying: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The gradients in the unknowns, from those in the rows."""
        (factors, columns, _), flat = self._pairs, y.reshape(-1, y.shape[2])
        terms = self._times(fixed, flat, True).reshape(*y.shape[:2], -1) * varying[:, None, factors]
        sums = arrays_of(y).sum_at(self.rows.n + 1, columns, terms.reshape(len(flat), -1).T)
        return sums[:-1].T.reshape(*y.shape[:2], -1)


class Surrogate:
    """The plans and programs of a `field`, which hold for any inputs and any messages.

    The unknowns are the field's entries, except that running sums stand in for their summands.

    Parameters
    ----------
    whole
        The layout in which all the latents are global.

    Attributes
    ----------
    outer, inner
        The columns of `whole` that hold the hyperparameters, and the slices that hold the field.
    latents, predictors
        Those entries of the field and the predictors, as functions of the unknowns.
    system, sparse_entries, dense
        The rows of the normal sites and of the messages: those for the solver, which of all the
        entries are theirs, and the others.
    shape
        The number of events, and the most predictors of one. Other events are padded.
    by_row
        Whether the factors read hyperparameters, so that each row needs messages of its own.
    """

    def __init__(self, field: Field, whole: Layout) -> None:
        structure, self.field, self.whole = field.structure, field, whole
        tracer = Tracer(structure, field.unknown)
        predictors = [x for factor in field.factors for x in factor.predictors]
        for x in [*(x for site in field.sites for x in expressions_of(site)), *predictors]:
            tracer(x)
        tracer.open, self.n, self.is_summed = False, tracer.n, bool(tracer.log_jacobian)
        equations = [Equation.of(site, tracer) for site in field.sites]
        parts: list[Any] = [(equation.whitened()[0], equation.mask) for equation in equations]
        parts += [(tracer(x), True) for x in [*tracer.columns, *predictors]]
        rows, fixed, varying = as_rows(tracer, parts)
        sizes = [equation.mask.sum() for equation in equations]
        kinds = np.repeat([0, 1, 2], [sum(sizes), self.n, len(rows) - sum(sizes) - self.n])
        self._normal, self.latents, self.predictors = (
            AffineMap(rows, kinds == i) for i in range(3)
        )
        self._place_predictors()

        hyperparameters = structure.sites_in(field.hyperparameters)
        self.outer = np.r_[(slice(0), *_columns(whole, hyperparameters))].astype(np.int64)
        self.inner = _columns(whole, structure.sites_in(field.unknown))
        lifter, points = _on_rows(whole, hyperparameters)
        inputs = [*structure.model.inputs, points]
        log_jacobian = sum((x.sum() for x in tracer.log_jacobian), tn.filled(0, 0))
        self.varying = Compiled(inputs, [lifter(x).value for x in (varying, log_jacobian)])
        self.fixed = compile_graph(inputs[:-1], [fixed])
        self._compile_factors(predictors, lifter, inputs)
        is_prior = np.repeat([not site.observed for site in field.sites], sizes)
        self._plan_system(tn.size_of(varying), is_prior)

    def _place_predictors(self) -> None:
        """Gives each element of each predictor its flat position in an array of `shape`."""
        factors = self.field.factors
        size = max(sum(x.shape[1] for x in factor.elements) for factor in factors)
        self._places, events = [], 0
        for factor in factors:
            starts = size * (events + np.arange(len(factor.elements[0])))[:, None]
            for predictor, elements in zip(factor.predictors, factor.elements):
                places = np.empty(self.field.structure.shape(predictor), np.int64)
                places.flat[elements] = starts + np.arange(elements.shape[1])
                self._places.append(places)
                starts = starts + elements.shape[1]
            events += len(starts)
        self.shape, self.places = (events, size), np.concatenate([x.ravel() for x in self._places])

    def _compile_factors(self, predictors: list[Any], lifter: Lifter, inputs: list[Any]) -> None:
        model = lifter.model
        given = [placeholder((None, *places.shape)) for places in self._places]
        stand_ins = [placeholder(places.shape) for places in self._places]
        for old, new, rows in zip(predictors, stand_ins, given):
            model.examples.values[new] = model.examples.value(old)
            lifter.bind(new, Lifted(rows, new.type.shape))
        unused = iter(stand_ins)
        terms = [
            factor.log_density(model, {x: next(unused) for x in factor.predictors})
            for factor in self.field.factors
        ]
        self.by_row = bool(self.field.structure.reads(*terms))
        terms = [lifter(term).value for term in terms]
        self._terms = compile_graph(inputs + given, terms)
        self._gradients = Compiled(inputs + given, gradient(sum(x.sum() for x in terms), given))

    def log_densities(self, values: Sequence[Any], points: Any, predictors: np.ndarray) -> Any:
        """Those of all events, ``(rows, any)``, in rows of `predictors`, ``(rows, *shape)``."""
        flat = predictors.reshape(len(predictors), -1)
        parts = self._terms(*values, points, *(flat[:, x] for x in self._places))
        return np.hstack([x.reshape(len(flat), -1) for x in parts])

    def gradients(self, values: Sequence[Any], points: Any, predictors: np.ndarray) -> np.ndarray:
        """Those of the `log_densities` in the `predictors`."""
        flat, arrays = predictors.reshape(len(predictors), -1), arrays_of(predictors)
        parts = self._gradients(*values, points, *(flat[:, x] for x in self._places))
        found = arrays.xp.zeros(flat.shape)
        for places, part in zip(self._places, parts):
            found = arrays.put(found, np.s_[:, places], part)
        return found.reshape(predictors.shape)

    def _plan_system(self, n_varying: int, is_prior: np.ndarray) -> None:
        """Each row of a message is a weighted sum of its event's predictors and a constant."""
        (events, size), own = self.shape, self.predictors.rows
        event, position = np.divmod(self.places[own.owners], size)
        event, position = np.append(event, np.arange(events)), np.append(position, [size] * events)
        targets = (size * event[:, None] + np.arange(size)).ravel()
        order = np.argsort(targets, kind="stable")
        self._weights = targets[order] * (size + 1) + position[order // size]
        # The constant is a further entry after those of the predictors.
        self._sources = np.minimum(order // size, len(own.columns))
        columns = np.append(own.columns, self.n)[self._sources]
        factors = np.append(own.factors, 0)[self._sources]
        if self.by_row:
            keys, factors = np.unique(self._weights * n_varying + factors, return_inverse=True)
            self._products, factors = np.divmod(keys, n_varying), factors + n_varying
        messages = Rows(self.n, offsets(np.bincount(targets)), columns, factors)
        rows = self._normal.rows.followed_by(messages)
        is_dense = np.diff(rows.starts) > _DENSE_LENGTH
        is_dense[: len(is_prior)] &= ~is_prior  # which keep the solver's part positive definite
        is_dense &= is_dense.sum() <= _MAX_DENSE_ROWS
        self.dense, (kept, self.sparse_entries) = AffineMap(rows, is_dense), rows.select(~is_dense)
        self.system, vector = System(kept), placeholder((None,))
        first, second = placeholder((None, None)), placeholder((None, None))
        self.root = Compiled([vector, first], [Root(self.system)(vector, first)])
        self.substitutions = [
            Compiled([first, second], [Substitution(self.system, flag)(first, second)])
            for flag in (False, True)
        ]
        # Per multiplication, the solver is many times as fast as a lattice is per cell.
        plan = self.system.plan()[0]
        self.cells = plan.cost / 12 + n_varying
        self.width = n_varying + len(plan.root[0]) + (len(columns) if self.by_row else 0)
        self.cells += 30 * events * size**3 if self.by_row else 0

    def system_fixed(self, fixed: np.ndarray, matrices: np.ndarray | None) -> np.ndarray:
        """The fixed values of all rows, with the `matrices` of messages unless they go by row."""
        xp = arrays_of(fixed).xp
        own = xp.append(fixed[self.predictors.entries], 1)[self._sources]
        own = own if matrices is None else own * matrices.ravel()[self._weights]
        return xp.concatenate([fixed[self._normal.entries], own])

    def system_varying(self, varying: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """The varying values of all rows, where messages with these `matrices` go by row."""
        weights, factors = self._products
        own = matrices.reshape(len(varying), -1)[:, weights] * varying[:, factors]
        return arrays_of(own).xp.concatenate([varying, own], 1)


def _columns(layout: Layout, sites: Sequence[Site]) -> list[slice]:
    return [layout.columns[layout.core.coordinates(site).free] for site in sites]


def _on_rows(layout: Layout, sites: Sequence[Site]) -> tuple[Lifter, Any]:
    """A lifter for expressions of these latents alone, and the placeholder of their points."""
    coordinates = [layout.core.coordinates(site) for site in sites]
    lifter, points = Lifter(layout.core.model, np.inf), placeholder((None, None))
    columns = columns_of([own.free for own in coordinates])
    for site, own in zip(sites, coordinates):
        shape = own.free.type.shape
        lifter.bind(own.free, Lifted(reshaped(points[:, columns[own.free]], (None, *shape)), shape))
        lifter.bind(site.latent, lifter(own.value))
    return lifter, points
