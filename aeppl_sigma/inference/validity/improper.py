"""Flat priors: they leave no evidence, and the data must make the posterior proper."""

from contextlib import suppress

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.estimates.model_result import ModelResult
from aeppl_sigma.inference.gaussian.field import predictors_of
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine
from aeppl_sigma.model.closed_forms.structure import Structure, expressions_of, union
from aeppl_sigma.model.closed_forms.tracing import NotAffine, Tracer
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.laws.regression import FLAT_SD, Flat, HalfFlat

import aesara.tensor as at
import numpy as np
from scipy import sparse

_WIDEST = FLAT_SD * 1e-6
"""Below this sd, the normal law that stands for a flat one moves a result by under 1e-12."""

_LEAST = 1e-100
"""A positive latent below this has run off to zero."""

_MOST_FLAT = 2000
"""So many flat entries are checked for collinearity before a fit. More are left to the fit."""


def check_identified(problem: ModelProblem, core: Core) -> None:
    """Raise `ModelError` if flat latents can move together without moving any linear predictor.

    An engine would follow such a ridge without end.
    """
    if not (flat := [site for site in core.sites if type(site.law) is Flat]):
        return
    structure = Structure(model := problem.model.draft(problem.values))
    tracer = Tracer(structure, union(structure.bit[site.latent] for site in flat))
    tracer.open = False
    readers = (site for site in model.sites if site not in (*flat, *core.predicted))
    roots = [x for site in readers for x in expressions_of(site)]
    roots += [term.log_values for term in model.terms]
    predictors, in_products = predictors_of(structure, roots, tracer.unknown)
    if in_products or not predictors or not 0 < tracer.n <= _MOST_FLAT:
        return
    with suppress(NotAffine):
        design = sparse.vstack([_matrix(tracer, tracer(x)) for x in predictors])
        ridge = _null_vector(design.tocsr())
        for site in flat:
            if entries := np.flatnonzero(ridge[tracer.columns[site.latent]]).tolist():
                raise ModelError(
                    f"The posterior is improper: the entries {entries[:10]} of {site.name!r} have "
                    "a flat prior, and are collinear with others or have no data. Drop a column, "
                    "or give them a proper prior."
                )


def _matrix(tracer: Tracer, x: Affine) -> sparse.coo_array:
    """The weight of each unknown in each entry of `x`, unless another latent decides it."""
    structure, size = tracer.structure, int(np.prod(x.shape))
    found = sparse.coo_array((size, tracer.n))
    for piece in x.pieces:
        if structure.reads(piece.weights):
            raise NotAffine
        columns, weights = (
            np.broadcast_to(own, (*x.shape, piece.terms)).reshape(size, piece.terms)
            for own in (piece.columns, structure.model.examples.value(piece.weights))
        )
        kept = (columns != ABSENT) & (weights != 0)
        found += sparse.coo_array((weights[kept], (kept.nonzero()[0], columns[kept])), found.shape)
    return found


def _null_vector(design: sparse.csr_array) -> np.ndarray:
    """Which columns have a combination that is zero up to rounding. None of them, as a rule."""
    gram = (design.T @ design).toarray()
    if not np.isfinite(gram).all():
        return np.zeros(len(gram), bool)
    scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    least = np.linalg.eigh(gram / scales / scales[:, None])[1][:, 0]
    # The Gram matrix has half the digits, so the design itself has the last word.
    return (abs(least) > 1e-6) & (np.linalg.norm(design @ (least / scales)) < 1e-12)


def check_proper(result: ModelResult) -> None:
    """Raise `ModelError` if the data do not hold a latent whose prior is flat."""
    result.improper, core = result.problem.source.improper, result.design.core
    closed = [site for each in core.conditionals for site in each.sites]
    for site in (*closed, *core.sites) if result.improper else ():
        if isinstance(site.law, Flat) and not _is_held(result, site, site in closed):
            raise ModelError(
                f"The posterior is improper: the data do not determine all of {site.name!r}, "
                f"whose prior is flat, to within {_WIDEST:g}. Give it a proper prior."
            )


def _is_held(result: ModelResult, site: Site, is_closed: bool) -> bool:
    if is_closed:
        found = result.states_of(site.value)
        return bool(np.all(abs(found.mean) + found.sd < _WIDEST))
    # A proper posterior may have no mean, but its log has one.
    size = site.value if isinstance(site.law, HalfFlat) else 1 + abs(site.value)
    found = result.states_of(at.log(size))
    low, high = found.mean - found.sd, found.mean + found.sd
    return bool(np.all((low > np.log(_LEAST)) & (high < np.log(_WIDEST))))
