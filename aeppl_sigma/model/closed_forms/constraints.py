"""Equations without noise: sparse elimination takes their limit, if they are independent."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.shapes import with_shape
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.links import scattered
from aeppl_sigma.model.closed_forms.sparse import coefficients
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import Tracer
from aeppl_sigma.model.laws import Check
from aeppl_sigma.ops.gaussian import RowMoments, Rows, System, offsets
from aeppl_sigma.ops.mvnormal import StopGradient

import aesara.tensor as at
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import structural_rank

# Stand-in noise adds the square of these shares to a variance: of the finest noise, and of the
# noise that one equation keeps given all the others. Less of it would cost digits in the solver.
_OF_FINEST = 1e-9
_OF_INDEPENDENT = 1e-6
# A row at a smaller angle to the span of the others differs from it by rounding.
_LEAST_ANGLE = 1e-11
_CROWDED = 256
_STATES = 8


def regularized(
    equations: Sequence[Equation], singular: Collection[Equation], condition: Tensor
) -> list[Equation]:
    """`equations`, with negligible noise in the `singular` ones, for their `condition_of`."""
    if not singular:
        return list(equations)
    sds, gains = [], [tn.filled(1, 0)]
    for equation in equations:
        weights = [at.max(abs(piece.weights), -1) for piece in equation.mean.pieces]
        gain = reduce(at.maximum, weights, tn.filled(0, 0))
        finest = _least_positive(equation.sds())
        if equation.is_vector:  # a correlation near one is a fine noise too
            finest = at.minimum(finest, 1 / at.max(abs(equation.inverse_root)))
        sds.append(finest / at.maximum(at.max(gain), 1))
        if equation.is_constraint:
            gains.append(_least_positive(gain))
    share = at.minimum(reduce(at.minimum, gains) * _OF_FINEST, _OF_INDEPENDENT / condition)
    least = StopGradient()(with_shape(reduce(at.minimum, sds) * share, ()))
    return [e.regularized(least) if e in singular else e for e in equations]


def condition_of(tracer: Tracer, equations: Sequence[Equation]) -> Tensor:
    """One, or if it is more, the inverse of the least distance of a noiseless row from the rest."""
    if not any(equation.is_noiseless for equation in equations):
        return tn.filled(1, 0)
    largest = at.sqrt(at.max(_inverse_square_distances(*_transposed(tracer, equations))))
    return tn.made(at.maximum(largest, 1), list(graphs.leaves([largest])), ())


def _transposed(tracer: Tracer, equations: Sequence[Equation]) -> tuple[Rows, Tensor]:
    """The transpose of the matrix of the noiseless rows, and the value of each entry."""
    rows, values = coefficients(tracer, [e for e in equations if e.is_noiseless])
    # A latent that most rows read would make this dense, and the others seldom need its help.
    kept = np.flatnonzero(np.bincount(rows.columns)[rows.columns] <= _CROWDED)
    pattern = np.ones(len(kept)), (rows.owners[kept], rows.columns[kept])
    if structural_rank(sparse.csr_matrix(pattern, (len(rows), rows.n))) < len(rows):
        kept = np.arange(len(rows.columns))
    kept = kept[np.argsort(rows.columns[kept], kind="stable")]
    starts = offsets(np.bincount(rows.columns[kept]))
    transposed = Rows(len(rows), starts, rows.owners[kept], 1 + np.arange(len(kept)))
    return transposed, tn.at_positions(values, kept)


def _inverse_square_distances(transposed: Rows, values: Tensor) -> Tensor:
    """For each row, from the span of the others: the variances of the transposed system."""
    count = transposed.n
    each = Rows(count, np.arange(count + 1), np.arange(count), np.zeros(count, np.int64))
    fixed, own = (graphs.as_float(np.ones(size)) for size in (len(transposed.columns), count))
    varying = tn.concatenated([tn.filled(1, 1), values])
    return RowMoments(System(transposed), each)(fixed, varying, own)[1]


def _least_positive(x: Tensor) -> Tensor:
    return -at.max(at.switch(x > 0, -x, tn.filled(-np.inf, 0)))


def rank_checks(tracer: Tracer, equations: Sequence[Equation]) -> list[tuple[str, Check]]:
    """That the observed functions among `equations`, if there are any, have a joint density."""
    names = [equation.site.name for equation in equations if equation.is_constraint]
    if not names:
        return []
    demand = (
        "it is rank-deficient, and so has no density: some entries follow from the others, or from "
        "other data. Mark those as missing, or give each its own noise with `size=`"
    )
    holds = _are_independent(tracer.structure, *_transposed(tracer, equations))
    return [(names[-1], Check(holds, demand))]


def _are_independent(structure: Structure, transposed: Rows, values: Tensor) -> Tensor:
    """Whether the noiseless rows have full rank, at typical values of the other latents."""
    for groups, size in ((transposed.owners, len(transposed)), (transposed.columns, transposed.n)):
        sizes = scattered(tn.entrywise(abs, values), graphs.constant(groups), (size,))
        sizes = tn.at_positions(sizes, groups)
        values = tn.entrywise(lambda x, size: x / at.switch(size > 0, size, 1), values, sizes)
    variances = _inverse_square_distances(transposed, values)
    holds = at.all((variances > 0) & (variances < _LEAST_ANGLE**-2))
    value, others = structure.model.examples.value, structure.sites_in(structure.reads(holds))
    typical: dict[Any, Any] = {site.latent: value(site.latent) for site in others}
    cases = [typical]
    for site in others:  # a whole number may switch a term off, most likely at a small value
        x, support = site.latent, site.law.support()
        if site.law.discrete and support.lower is not None:
            most = np.inf if support.upper is None else value(support.upper)
            states = (np.minimum(value(support.lower) + step, most) for step in range(_STATES))
            cases += [typical | {x: 0 * typical[x] + state} for state in states]
    changes = ({x: graphs.constant(own, x.dtype) for x, own in case.items()} for case in cases)
    holds = reduce(at.and_, (graphs.replace([holds], change)[0] for change in changes))
    return tn.made(holds, list(graphs.leaves([holds])), ())
