"""The covariances of the normal factors' residuals, and the joint laws that they need."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.shapes import compact, reshaped
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.vmp.groups import Normals, take
from aeppl_sigma.inference.vmp.polynomials import ABSENT, Term
from aeppl_sigma.model.ir import Site
from aeppl_sigma.ops.sparse_cholesky import cell_of

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor

_CHEAP = 2e6
"""Several latents share a law if its factorisation stores this much, or little beside its cells."""


def normal_groups(sites: Sequence[Site], sums: Sequence[list[Term]], limit: float) -> list[Normals]:
    """A group for each latent that multiplies another, and one for the rest, if that is cheap."""
    multiplied = {x for terms in sums for t in terms if len(t.entries) > 1 for x in t.entries}

    def planned(members: list[Site]) -> Normals:
        group = Normals(members, members[0].latent in multiplied)
        pairs = (pair for terms in sums for pair in _pairs(terms))
        cells = [found[0] for a, b, _ in pairs if (found := _cells(group, a, b, limit))]
        cheap = _CHEAP + 10 * sum(x.size for x in cells)
        group.plan(cells, min(limit, cheap) if len(members) > 1 else limit)
        return group

    groups = [planned([site]) for site in sites if site.latent in multiplied]
    rest = [site for site in sites if site.latent not in multiplied]
    if len(rest) > 1:
        with suppress(TooLarge):
            return [planned(rest), *groups]
    return [*(planned([site]) for site in rest), *groups]


def _pairs(terms: list[Term]) -> Any:
    """Each two terms of vectors ``(..., d)`` that meet, on axes ``(..., d, d, width, width)``."""
    rows = [t.moved(lambda x: x[..., :, None, :, None]) for t in terms]
    columns = [t.moved(lambda x: x[..., None, :, None, :]) for t in terms]
    used = [t.weight.any((-2, -1)) for t in terms]
    for i, j in itertools.combinations_with_replacement(range(len(terms)), 2):
        if (used[i] & used[j]).any():
            yield rows[i], columns[j], i != j


def _entries(group: Normals, term: Term) -> np.ndarray | None:
    for latent in term.entries.keys() & group.columns.keys():
        own = term.entries[latent]
        return np.where(own == ABSENT, ABSENT, own + group.columns[latent].start)
    return None


def _cells(group: Normals, a: Term, b: Term, limit: float) -> tuple[Any, Any] | None:
    """The distinct blocks of cells that two terms read, and which of them each element reads."""
    first, second = _entries(group, a), _entries(group, b)
    if first is None or second is None:
        return None
    rng, plate = np.random.default_rng(0), np.broadcast_shapes(first.shape[:-4], second.shape[:-4])
    hashes = sum(
        (x * rng.integers(1 << 62, size=x.shape[-4:])).sum((-4, -3, -2, -1))
        for x in (first, second)
    )
    _, chosen, which = np.unique(hashes, return_index=True, return_inverse=True)
    if 4.0 * len(chosen) * math.prod(first.shape[-4:]) * math.prod(second.shape[-4:]) > limit:
        raise TooLarge(f"The covariances of {group.sites[0].name!r} do not fit in memory.")
    first, second = (
        np.broadcast_to(x, plate + x.shape[-4:])[np.unravel_index(chosen, plate)]
        for x in (first, second)
    )
    cells = np.where(
        (first == ABSENT) | (second == ABSENT), ABSENT, cell_of(first, second, group.size)
    )
    return cells, compact(which.reshape(plate))


def covariance_of(terms: list[Term], groups: Mapping[Any, Normals], limit: float) -> Tensor:
    """The covariance ``(..., d, d)`` of a sum of `terms`, with the group of each latent."""
    total = as_float(0)
    for a, b, is_mixed in _pairs(terms):
        # Factor by factor: the covariance of the products so far, and the product of their means.
        covariance: Any = None
        means: Any = as_float(1)
        for group in dict.fromkeys(groups[x] for x in (*a.entries, *b.entries)):
            own = math.prod(
                take(reshaped(x, (math.prod(x.type.shape),)), np.maximum(entries, 0))
                for term in (a, b)
                for x, entries in term.entries.items()
                if groups[x] is group
            )
            if found := _cells(group, a, b, limit):
                block = take(take(group.covariance, group.cells.searchsorted(found[0])), found[1])
                new = block * means if len(a.entries) + len(b.entries) > 2 else block
                covariance = new if covariance is None else covariance * (block + own) + new
            elif covariance is not None:
                covariance *= own
            means *= own
        if covariance is not None:
            part = _weighted(covariance, a.weight, b.weight, limit)
            total = total + (part + part.swapaxes(-1, -2) if is_mixed else part)
    return total


def _weighted(covariance: Tensor, a: np.ndarray, b: np.ndarray, limit: float) -> Tensor:
    """The sum of ``a * covariance * b`` over the last two axes."""
    shape = np.broadcast_shapes(a.shape, covariance.type.shape, b.shape)
    if (
        math.prod(covariance.type.shape[:-2])
        == 1
        < a.shape[-2] * b.shape[-1]
        == math.prod(shape[-2:])
    ):
        # One block serves all rows, as in a regression.
        rows = at.dot(as_float(a.reshape(-1, shape[-2])), reshaped(covariance, shape[-2:]))
        return (reshaped(rows, (*a.shape[:-2], shape[-1])) * as_float(b[..., 0, :])).sum(-1)
    if 2 * math.prod(shape) > limit:
        raise TooLarge(f"A normal factor's covariances, of shape {shape}, do not fit in memory.")
    weights = [as_float(x) for x in (a, b) if not np.all(x == 1)]
    return at.mul(covariance, *weights).sum((-2, -1))
