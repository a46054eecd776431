"""The operations on a message's particles."""

from collections.abc import Iterable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.batch import as_dim, as_dims
from aeppl_sigma.messages.contents import Contents
from aeppl_sigma.messages.message_type import MessageType
from aeppl_sigma.messages.rearrange import Rearrange, Regroup
from aeppl_sigma.messages.sizes import conform_lazily, merge, sizes_of
from aeppl_sigma.messages.tensors import as_tensor, fold
from aeppl_sigma.messages.weights import LogWeights, log_count

import aesara.tensor as at
from aeppl.transforms import ChainedTransform, RVTransform
from aesara.tensor.var import TensorVariable
from typing_extensions import Self

_BY_VARIABLE = ("_sample", "_event", "_particles", "_densities")


class EventOperations(Contents):
    """The part of `Message` that transforms, reweights and sums out random variables."""

    def event_transform(self, trans: RVTransform) -> Self:
        """Map every particle through an aeppl transform, keeping the weights.

        With y = ``trans.forward(x)``, log P(y) = log P(x) + ``trans.log_jac_det(y)``.
        The result is a ``Particles`` message.
        """
        self._require(MessageType.Particles, "event_transform")
        if not all(hasattr(trans, name) for name in ("forward", "log_jac_det")):
            raise MessageError(f"Expected an aeppl RVTransform, got {trans!r}.")
        pairs = [_transformed(trans, *pair) for pair in zip(self._particles, self._densities)]
        return self._replace(
            type=MessageType.Particles,
            _particles=tuple(y for y, _ in pairs),
            _densities=tuple(density for _, density in pairs),
            _event=tuple(sizes_of(y)[-1] for y, _ in pairs) or self._event,
        )

    def event_reweight(self, target_log_prob: Any) -> Self:
        """Weight the particles by a target's density over their sampling density.

        The old weights are discarded. The new ones include 1/∏K, so that `log_scale` estimates
        the log of the target's integral.

        Parameters
        ----------
        target_log_prob : tensor
            Shape ``b_shape + s_shape``. An elementwise expression is fused into the contraction
            that follows, and not stored.
        """
        self._require_particles("event_reweight")
        target = as_tensor(target_log_prob, "target_log_prob")
        batch = self._batch or (None,) * max(target.ndim - self.num_rvs, 1)
        terms, sizes = conform_lazily(target, batch + self._sample, "target_log_prob")
        # An identity need not have declared a batch shape. It takes the target's.
        base = self if self._batch else self._replace(_batch=batch)
        terms += [fold(-base._on_lattice(d, j)) for j, d in enumerate(self._densities)]
        batch, sample = sizes[: len(batch)], sizes[len(batch) :]
        weights = LogWeights(tuple(terms), -log_count(sample))
        return self._replace(_batch=batch, _sample=sample, _weights=weights)

    def event_marginalize(self, event_dim: int, grid: bool = False) -> Self:
        """Sum out a random variable, keeping `log_scale`. The result is a ``Particles`` message.

        Parameters
        ----------
        event_dim : int
            The variable's position.
        grid : bool
            By default the weights are summed, which is right for particles drawn from their
            sampling density. If the particles list a support or an even grid instead, pass True
            to multiply the weights by that density first.
        """
        self._require_particles("event_marginalize")
        j = as_dim(event_dim, self.num_rvs, "event_dim")
        if self.num_rvs == 1:
            raise MessageError(
                "Expected at least 2 random variables for event_marginalize, got 1. "
                "The sum over the last one is `log_scale`."
            )
        n_batch = len(self._batch)
        if self._weights:
            weights = self._grid_sum(j) if grid else self._weights.sum_out(n_batch + j)
        else:
            # Uniform weights stay uniform, except that their sum must be kept.
            weights = self._weights.shifted(log_count(self._sample[j : j + 1]))
        fields = {name: _without(getattr(self, name), [j]) for name in _BY_VARIABLE}
        return self._replace(type=MessageType.Particles, _weights=weights, **fields)

    def _grid_sum(self, j: int) -> LogWeights:
        n_batch = len(self._batch)
        density = LogWeights((self._on_lattice(self._densities[j], j),))
        summed = (self._weights + density).sum_out(n_batch + j)
        summed = summed.folded() if self._foldable else summed
        return summed.shifted(self._weights.log_sum(n_batch) - summed.log_sum(n_batch))

    def event_concatenate(self, cat_event_dims: Iterable[int], target_event_dim: int = -1) -> Self:
        """Join random variables into one, whose particles are all combinations of theirs.

        The first of `cat_event_dims` varies slowest, and comes first in each event. The new
        variable is at `target_event_dim` of the result, which is a ``Particles`` message.
        """
        self._require_particles("event_concatenate")
        dims = as_dims(cat_event_dims, self.num_rvs, "cat_event_dims")
        if len(dims) < 2:
            raise MessageError(f"Expected at least 2 cat_event_dims, got {len(dims)}.")
        rest = _without(range(self.num_rvs), dims)
        target = as_dim(target_event_dim, len(rest) + 1, "target_event_dim")

        particles = _combinations([self._particles[j] for j in dims])
        densities = _combinations([as_float(self._densities[j])[..., None] for j in dims]).sum(-1)
        sample, event = sizes_of(particles)[-2:]
        known_sample, known_event = zip(*((self.s_shape[j], self.e_shape[j]) for j in dims))
        if None not in known_sample:
            sample = Regroup(0, len(dims), (-1,)).shape(known_sample, None)[0]
        (event,) = merge((event,), (None if None in known_event else sum(known_event),))
        fields = {}
        for name, joined in zip(_BY_VARIABLE, (sample, event, particles, densities)):
            others = _without(getattr(self, name), dims)
            fields[name] = (*others[:target], joined, *others[target:])

        n_batch = len(self._batch)
        order = [*range(n_batch), *(n_batch + j for j in (*rest[:target], *dims, *rest[target:]))]
        flatten = Rearrange(Regroup(n_batch + target, n_batch + target + len(dims), (-1,)))
        weights = self._weights.map(lambda x: flatten(x.dimshuffle(order)))
        return self._replace(type=MessageType.Particles, _weights=weights, **fields)


def _without(items: Iterable[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for position, item in enumerate(items) if position not in positions)


def _combinations(parts: Sequence[TensorVariable]) -> TensorVariable:
    """From ``(..., K_j, E_j)`` for each part j to ``(..., ∏K_j, ΣE_j)``."""
    count, n_batch = len(parts), max(part.ndim for part in parts) - 2
    spread = []
    for j, part in enumerate(parts):
        batch = range(n_batch) if part.ndim > 2 else ["x"] * n_batch
        sample = [part.ndim - 2 if k == j else "x" for k in range(count)]
        spread.append(part.dimshuffle(*batch, *sample, part.ndim - 1))
    lattice = at.add(*(at.zeros_like(part).sum(-1, keepdims=True) for part in spread))
    joined = at.concatenate([part + lattice for part in spread], n_batch + count)
    return Rearrange(Regroup(n_batch, n_batch + count, (-1,)))(joined)


def _transformed(
    trans: RVTransform, x: TensorVariable, log_density: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    # aeppl's chain adds up its parts' Jacobians wrongly on vector events.
    if isinstance(trans, ChainedTransform):
        for part in trans.transform_list:
            x, log_density = _transformed(part, x, log_density)
        return x, log_density
    y = fold(as_tensor(trans.forward(as_float(x)), "the transformed particles"))
    log_jacobian = as_tensor(trans.log_jac_det(y), "the log Jacobian")
    if not _is_multivariate(trans, y, log_jacobian):
        log_jacobian = (log_jacobian + at.zeros_like(y)).sum(-1)
    return y, log_density + log_jacobian


def _is_multivariate(trans: RVTransform, y: TensorVariable, log_jacobian: TensorVariable) -> bool:
    """Whether the Jacobian has one entry for each event, and not for each of their coordinates."""
    if log_jacobian.ndim != y.ndim - 1:
        return False
    # A scale for each coordinate has one axis fewer too, but does not gain one with its argument.
    return at.as_tensor_variable(trans.log_jac_det(at.shape_padleft(y))).ndim == y.ndim
