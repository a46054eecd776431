"""The independent parts of the approximation, each a variable node with natural parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.backend.shapes import reshaped, with_shape
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.density.coordinates import batch_shape, columns_of, latent_shape
from aeppl_sigma.messages import Message
from aeppl_sigma.messages.families import FlatFamily
from aeppl_sigma.model.ir import Examples, Site
from aeppl_sigma.model.laws.exponential import ConjugatePrior
from aeppl_sigma.model.laws.special import LOG_ROOT_2PI
from aeppl_sigma.ops import log_contract, segment_sum
from aeppl_sigma.ops.gather import Take
from aeppl_sigma.ops.sparse_cholesky import SparseCholesky

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor


def take(x: Tensor, index: np.ndarray) -> Tensor:
    """``x[index]``, with its static shape and a gradient that adds up natively."""
    found = Take(0)(x, constant(np.ravel(index), "int64"))
    return reshaped(found, (*np.shape(index), *x.type.shape[1:]))


class Group(ABC):
    """Latents that are updated together.

    Attributes
    ----------
    eta
        The placeholder of the natural parameters.
    statistics
        The placeholders of the expectations that factors read.
    origin
        If `eta` less this keeps its signs, it is extrapolated by ratios, and else by differences.
    is_multiplied
        Whether it is in a sum of products, whose terms a start must tell apart.
    """

    eta: Tensor
    statistics: list[Tensor]
    origin: Any = None
    is_multiplied = False

    @abstractmethod
    def expectations(self) -> tuple[list[Tensor], Tensor]:
        """The `statistics` and the entropy, from `eta`. That is NaN for an improper one."""

    @abstractmethod
    def first(self, rng: np.random.Generator) -> np.ndarray:
        """The `eta` to begin with."""

    def resumed(self, earlier: Mapping[str, Message]) -> np.ndarray | None:
        """The `eta` to go on from the `earlier` belief about each name, if that still fits."""
        return None

    def product(self, gradients: Sequence[Tensor]) -> Tensor:
        """The `eta` of the product of the messages of some factors, from their gradients."""
        return gradients[0]


class Conjugate(Group):
    """A beta, Dirichlet, gamma or Wishart latent, or an inverse one. Its events are independent.

    `parts` are the `expected` statistics, as the family's `statistics` gives them.
    """

    def __init__(self, site: Site, prior: ConjugatePrior, examples: Examples) -> None:
        self.site, self.kind, self.family = site, type(prior), FlatFamily(type(prior))
        self.latent: Tensor = site.latent
        self.batch = batch_shape(site)
        self._event = math.prod(latent_shape(site)[len(self.batch) :])
        self._events = placeholder((*self.batch, self._event))
        self._statistics = self.family.statistics(self._events)
        start = self.statistics_of(examples.value(self.latent))
        self.eta, self.expected = placeholder(start.shape), placeholder(start.shape)
        self.statistics, examples.values[self.expected] = [self.expected], start
        parts = zip(self.family.parts(self.expected), self.kind.statistic_ndims)
        shape = latent_shape(site)
        self.parts = [with_shape(x, shape[: len(self.batch) + ndim]) for x, ndim in parts]
        natural = tuple(as_float(examples.value(x)) for x in prior.natural())
        self._prior = np.broadcast_to(value_of(self.family.flattened(natural)), start.shape)
        if self.kind.event_ndim < 2:
            self.origin = np.array(self.kind.base_measure)

    def statistics_of(self, value: np.ndarray) -> np.ndarray:
        """Those of one value of the latent."""
        events = np.reshape(value, self._events.type.shape).astype(self._events.dtype)
        return value_of(self._statistics, {self._events: events})

    def expectations(self) -> tuple[list[Tensor], Tensor]:
        entropy = self.family.entropy(self.eta, expected := self.family.expected(self.eta))
        return [expected], at.switch(self.family.is_proper(self.eta), entropy, np.nan).sum()

    def first(self, rng: np.random.Generator) -> np.ndarray:
        """The prior. In a sum of products it is made random, and no sparser than uniform."""
        if not self.is_multiplied:
            return self._prior
        natural = self._prior - self.origin
        shapes = natural[..., :1] if self.kind.kernel == "gamma" else natural
        return self.origin + natural / np.minimum(shapes, 1) * rng.lognormal(0, 0.3, natural.shape)

    def resumed(self, earlier: Mapping[str, Message]) -> np.ndarray | None:
        eta = value_of(earlier[self.site.name].parameter) if self.site.name in earlier else []
        return np.reshape(eta, self._prior.shape) if np.size(eta) == self._prior.size else None


class Factorised(Group):
    """A block of finite latents whose entries are taken to be independent."""

    def __init__(self, block: Block) -> None:
        self.block, self.eta = block, placeholder((block.count, block.size))
        self.statistics = [self.eta.type()]

    def expectations(self) -> tuple[list[Tensor], Tensor]:
        logs = self.eta - log_contract([self.eta], (1,))[:, None]
        probs = at.exp(logs)
        return [probs], -(probs * at.switch(probs > 0, logs, 0)).sum()

    def first(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(self.eta.type.shape)


class Normals(Group):
    """Normal latents with one joint law, whose precision is as sparse as the factors leave it.

    The statistics are the latents' means, and the covariance at the `cells` of its lower triangle.
    `eta` is the precision times the mean, and then the weight of each cell's product of entries.
    `spread` is that of a random start.
    """

    def __init__(self, sites: Sequence[Site], is_multiplied: bool) -> None:
        self.sites, self.is_multiplied = sites, is_multiplied
        self.columns = columns_of([site.latent for site in sites])  # type: ignore[misc]
        self.spread = 1.0
        self.size = max(own.stop for own in self.columns.values())

    def plan(self, cells: Sequence[np.ndarray], limit: float) -> None:
        """Get ready to give the covariance at `cells`, which may repeat."""
        diagonal = np.arange(self.size) * (self.size + 1)
        self.cells = np.unique(np.concatenate([diagonal, *(x[x >= 0] for x in cells)]))
        self.rows, self.others = np.divmod(self.cells, self.size)
        self.cholesky = SparseCholesky(self.cells, self.size, limit)
        self.eta = placeholder((self.size + len(self.cells),))
        self.covariance = placeholder(self.cells.shape)
        self.statistics = [*self.columns, self.covariance]

    def precision(self, eta: Any) -> Any:
        """That at the `cells`."""
        return eta[self.size :] * (-1.0 - (self.rows == self.others)).astype(eta.dtype)

    def expectations(self) -> tuple[list[Tensor], Tensor]:
        linear = take(self.eta, np.arange(self.size))
        precision = with_shape(self.precision(self.eta), self.cells.shape)
        mean, covariance, log_determinant = self.cholesky(precision, linear)
        means = [take(mean, np.r_[own].reshape(x.type.shape)) for x, own in self.columns.items()]
        entropy = as_float(self.size * (LOG_ROOT_2PI + 0.5)) - log_determinant / 2
        return [*means, covariance], entropy

    def product(self, gradients: Sequence[Tensor]) -> Tensor:
        # The gradient in the mean is the linear parameter, less the precision times that mean.
        linear, mean = (
            with_shape(at.concatenate([x.flatten() for x in parts]), (self.size,))
            for parts in (gradients[:-1], self.columns)
        )
        for rows, others in (self.rows, self.others), (self.others, self.rows):
            linear -= segment_sum(gradients[-1] * take(mean, others), rows, self.size, 0)
        return at.concatenate([linear, gradients[-1]])

    def first(self, rng: np.random.Generator) -> np.ndarray:
        """Zero, but in a product a random point, as zero would stay zero."""
        return self._near(rng.standard_normal(self.size) * self.spread * self.is_multiplied)

    def resumed(self, earlier: Mapping[str, Message]) -> np.ndarray | None:
        mean = np.zeros(self.size)
        for site, own in zip(self.sites, self.columns.values()):
            old = value_of(earlier[site.name].moments()[0]) if site.name in earlier else []
            if np.size(old) == mean[own].size:
                mean[own] = np.ravel(old)
        return self._near(mean) if mean.any() else None

    def _near(self, mean: np.ndarray) -> np.ndarray:
        """The `eta` of a law that is nearly a point."""
        return np.r_[mean, -0.5 * (self.rows == self.others)] * (1e6 / self.spread) ** 2
