"""Equations without noise: sparse elimination takes their limit, if they are independent."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.links import scattered
from aeppl_sigma.model.closed_forms.sparse import coefficients
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import Tracer
from aeppl_sigma.model.laws import Check
from aeppl_sigma.ops.gaussian import RowMoments, System
from aeppl_sigma.ops.gaussian_plan import Rows, offsets

import aesara.tensor as at
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import structural_rank

# Noise of this share of the finest scale adds less than rounding to any variance.
_NEGLIGIBLE = 1e-9
# A row at a smaller angle to the span of the others differs from it by rounding.
_LEAST_ANGLE = 1e-12
_CROWDED = 256
_STATES = 8


def regularized(equations: Sequence[Equation], singular: Collection[Equation]) -> list[Equation]:
    """`equations`, with negligible noise where the `singular` ones have none."""
    if not singular:
        return list(equations)
    sds, gains = [], [tn.filled(1, 0)]
    for equation in equations:
        weights = [at.max(abs(piece.weights), -1) for piece in equation.mean.pieces]
        gain = reduce(at.maximum, weights, tn.filled(0, 0))
        sds.append(_least_positive(equation.sds()) / at.maximum(at.max(gain), 1))
        if equation.is_constraint:
            gains.append(_least_positive(gain))
    least = tn.sized(reduce(at.minimum, sds) * reduce(at.minimum, gains) * _NEGLIGIBLE, ())
    return [e.regularized(least) if e in singular else e for e in equations]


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
    holds = _are_independent(tracer, [equation for equation in equations if equation.is_noiseless])
    return [(names[-1], Check(holds, demand))]


def _are_independent(tracer: Tracer, equations: Sequence[Equation]) -> Tensor:
    """Whether the rows of `equations` have full rank, at typical values of the other latents."""
    rows, values = coefficients(tracer, equations)
    count, structure = len(rows), tracer.structure
    # A latent that most rows read would make this dense, and the others seldom need its help.
    kept = np.flatnonzero(np.bincount(rows.columns)[rows.columns] <= _CROWDED)
    pattern = np.ones(len(kept)), (rows.owners[kept], rows.columns[kept])
    if structural_rank(sparse.csr_matrix(pattern, (count, rows.n))) < count:
        kept = np.arange(len(rows.columns))
    kept = kept[np.argsort(rows.columns[kept], kind="stable")]
    owners, columns, values = rows.owners[kept], rows.columns[kept], tn.at_positions(values, kept)
    for groups, size in ((columns, rows.n), (owners, count)):
        sizes = scattered(tn.entrywise(abs, values), graphs.constant(groups), (size,))
        sizes = tn.at_positions(sizes, groups)
        values = tn.entrywise(lambda x, size: x / at.switch(size > 0, size, 1), values, sizes)
    # In the transposed system, a variance is the inverse square of a row's distance from the rest.
    transposed = Rows(count, offsets(np.bincount(columns)), owners, np.zeros_like(owners))
    each = Rows(count, np.arange(count + 1), np.arange(count), np.zeros(count, np.int64))
    ones = [graphs.as_float(np.ones(size)) for size in (1, count)]
    variances = RowMoments(System(transposed), each)(values, *ones)[1]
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
