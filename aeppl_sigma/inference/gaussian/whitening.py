"""The map from standard normal noise to the surrogate's unknowns, in each of some rows."""

from dataclasses import dataclass, replace

from aeppl_sigma.inference.density.backends import Staged
from aeppl_sigma.inference.gaussian.surrogate import Surrogate
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np


@dataclass(eq=False)
class Whitening(Staged):
    """Its methods take and give arrays ``(rows, draws, n)``. One row of its own may serve for all.

    The solver's `root` lacks the dense rows, which would fill it. They act on the noise instead:
    they `shift` it, and `shrink` it along a few orthonormal `axes`.

    Attributes
    ----------
    log_determinant
        That of the map from the field's entries back to the noise.
    sharpness
        The reciprocal of the least sd of an unknown, given those that are eliminated after it.
    """

    surrogate: Surrogate
    root: np.ndarray
    log_determinant: np.ndarray
    sharpness: np.ndarray
    axes: np.ndarray
    shrink: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(
        cls, surrogate: Surrogate, fixed: np.ndarray, varying: np.ndarray, log_jacobian: np.ndarray
    ) -> "Whitening":
        """For these values of the surrogate's rows, and the field's Jacobian in its unknowns."""
        (root,) = surrogate.root(fixed[surrogate.sparse_entries], varying)
        xp, diagonal = arrays_of(root).xp, abs(root.take(surrogate.system.plan()[0].root[1], 1))
        log_determinant, empty = xp.log(diagonal).sum(1) - log_jacobian, xp.empty((len(root), 0))
        bare = cls(surrogate, root, log_determinant, diagonal.max(1), empty, empty, empty)
        if not len(surrogate.dense.rows):
            return bare
        dense = surrogate.dense(fixed, varying, bare.colour(xp.zeros((len(root), 1, surrogate.n))))
        units = xp.tile(np.eye(dense.shape[2]), (len(root), 1, 1))
        loadings = bare.pull(surrogate.dense.transposed(fixed, varying, units))
        left, sizes, axes = xp.linalg.svd(xp.nan_to_num(loadings, posinf=0, neginf=0), False)
        precisions = 1 + sizes**2
        bare.log_determinant += xp.log(precisions).sum(1) / 2
        shift = -(dense @ left)[:, 0] * sizes / precisions
        return replace(bare, axes=axes, shrink=precisions**-0.5 - 1, shift=shift)

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """The unknowns for this `noise`."""
        return self._solved(self._shrunk(noise, self.shift[:, None]), transposed=False)

    def pull(self, gradients: np.ndarray) -> np.ndarray:
        """The gradients in the noise, from those in the unknowns."""
        return self._shrunk(self._solved(gradients, transposed=True), 0)

    def _shrunk(self, x: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
        if not self.axes.size:
            return x
        return x + (x @ self.axes.swapaxes(1, 2) * self.shrink[:, None] + shift) @ self.axes

    def _solved(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        program = self.surrogate.substitutions[transposed]
        return program(self.root, x.reshape(-1, x.shape[2]))[0].reshape(x.shape)
