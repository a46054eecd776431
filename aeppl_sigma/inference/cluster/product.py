"""The product of the chunks' messages, as a potential of the global latents."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from aeppl_sigma.inference.cluster.chunks import Chunks
from aeppl_sigma.inference.cluster.sender import Sender
from aeppl_sigma.ops.batched import BatchedOp
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np

_REMEMBERED, _SEARCH_ROWS, _PASS_ROWS = 1 << 17, 32, 4096


class Product:
    """The sum over `chunks` of their log evidence, at rows of values of the global latents.

    Attributes
    ----------
    sample
        The columns of a few of the rows.
    particles
        How many each continuous local latent gets, if it has no closed form.
    """

    def __init__(self, chunks: Chunks, sender: Sender, sample: Sequence[np.ndarray]) -> None:
        self.chunks, self.sender, self.sample, self.particles = chunks, sender, sample, 16
        self._is_sampled = self._has_gradients = self._searches = False
        self._known: dict[Any, np.ndarray] = {}

    def __call__(self, points: np.ndarray, gradient: bool) -> np.ndarray:
        """See `Sender.message`. Points that were seen before take no pass."""
        # A search asks for values and gradients in turn, and one pass can give both.
        is_search, self._searches = self._searches and len(points) <= _SEARCH_ROWS, gradient
        gradient = gradient or is_search or self._has_gradients
        mode = self._is_sampled, self.particles
        keys = [(point.tobytes(), mode) for point in points]
        if len(self._known) > _REMEMBERED:
            self._known = {}
        new = {k: x for k, x in zip(keys, points) if len(self._known.get(k, ())) <= gradient}
        waiting = list(new)
        for start in range(0, len(new), _PASS_ROWS):
            rows = np.array([new[key] for key in waiting[start : start + _PASS_ROWS]])
            options: Any = {"points": rows, "particles": self.particles, "gradient": gradient}
            if self._is_sampled:
                found: Any = self.sender.message(self.sample, 0, **options)
            else:
                # In the order of the chunks, whichever came first.
                found = sum(self.chunks.map(Sender.message, self.sender, **options))
            self._known.update(zip(waiting[start:], found))
        width = 1 + gradient * points.shape[1]
        return np.reshape([self._known[key][:width] for key in keys], (len(keys), width))

    def check(self, points: np.ndarray) -> list[np.ndarray]:
        """`Sender.check` on each chunk, and the results of those that have particles."""
        found = self.chunks.map(Sender.check, self.sender, points=points, particles=self.particles)
        return [gaps for gaps in found if gaps is not None]

    @contextmanager
    def using(self, sample: bool = False, gradients: bool = False) -> Iterator[None]:
        """Within this block: the `sample` for the chunks; or `gradients` along with each value."""
        self._is_sampled, self._has_gradients = sample, gradients
        try:
            yield
        finally:
            self._is_sampled = self._has_gradients = False


class LogProduct(BatchedOp):
    """A `Product` at the points along the last axis."""

    core_ndims = (1,)

    def __init__(self, product: Product) -> None:
        self.product = product

    def compute(self, xp: Any, points: Any) -> Any:
        return _at(self.product, points, False)[..., 0]

    def grad(self, inputs: Sequence[Any], output_grads: Sequence[Any]) -> list[Any]:
        return [output_grads[0][..., None] * _Gradient(self.product)(*inputs)]


class _Gradient(KernelOp):
    def __init__(self, product: Product) -> None:
        self.product = product

    def compute(self, xp: Any, points: Any) -> Any:
        return _at(self.product, points, True)[..., 1:]


def _at(product: Product, points: np.ndarray, gradient: bool) -> np.ndarray:
    *shape, width = points.shape
    found = product(points.reshape(np.prod(shape, dtype=int), width), gradient)
    return found.reshape(*shape, found.shape[1])
