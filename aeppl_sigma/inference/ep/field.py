"""The normal variables, which multiply their messages into one joint law."""

from typing import Any

from aeppl_sigma.inference.density.loops import Sparse, arrays, when, xp
from aeppl_sigma.inference.ep.solvers import Factorised, joint_solver
from aeppl_sigma.inference.ep.variables import VAGUE, Port, Variables

import numpy as np
from scipy import sparse


class Field(Variables):
    """All normal unknowns. Each link is to a *predictor*: a linear function of them.

    Parameters
    ----------
    equations
        The normal densities, which need no approximation: a sparse row for each whitened residual,
        with its constant in the last column.

    Attributes
    ----------
    mean, variance
        Those of each link's predictor. For the link of a product: 0, and the product of two sds.
    covariance
        The same as `variance`, but for a product the covariance of its two predictors.
    has_products
        Whether the solver has room for the links of products. If not, they must stay at 0.
    """

    moving = "memory", "solution", "mean", "variance", "covariance", "beliefs", "log_partition"
    solution: Any = None
    solver: Any = None

    def __init__(self, equations: Any, memory: int | None) -> None:
        super().__init__("field", "normal", 2)
        self._equations, self._memory = equations[:, :-1], memory
        self._constants = equations[:, -1].toarray().ravel()
        self._products = np.zeros((3, 0), int)

    def link_product(self, first: Port, second: Port) -> Port:
        """New links, whose second parameter multiplies the product of two predictors."""
        port = self.link(sparse.csr_matrix((len(first.memory), self._equations.shape[1])))
        self._products = np.c_[self._products, [np.r_[x.links] for x in (port, first, second)]]
        return port

    def share_latents(self, products: Port) -> bool:
        """Whether the two predictors of any of these `products` have a latent in common."""
        pairs = self._products[1:, np.isin(self._products[0], np.r_[products.links])]
        first, second = (abs(sparse.vstack(self.read, "csr")[own]) for own in pairs)
        return bool(first.multiply(second).nnz)

    def _plan(self) -> None:
        """Choose the solver. It only takes squares, and ``2ab = (a + b)**2 - a**2 - b**2``."""
        own, count, known = self._products[0], len(self.memory), len(self._constants)
        rows = sparse.vstack([self._equations, *self.read], "csr")
        squares = sparse.identity(count, format="csr")
        if len(own):
            cells = np.tile(own, 2), self._products[1:].ravel()
            sums = sparse.csr_matrix((np.ones(2 * len(own)), cells), (count, count))
            whole = sparse.vstack([self._equations, (squares + sums) @ rows[known:]], "csr")
            self.solver = joint_solver(whole, self._memory)
            if self.solver:
                squares = squares - sparse.diags(np.bincount(own, minlength=count) / 2) - sums.T / 2
        self.has_products = bool(self.solver)
        self.solver = self.solver or joint_solver(rows, self._memory) or Factorised(rows)
        self._rows, self._squares = Sparse(rows), Sparse(squares)

    def multiply(self) -> Any:
        if self.solver is None:
            self._plan()
        known, (own, first, second) = len(self._constants), self._products
        precisions = xp.concatenate([np.ones(known), -2 * (self._squares @ self.memory[:, 1])])
        shifts = xp.concatenate([-self._constants, self.memory[:, 0]])
        found = self.solver.solve(precisions, shifts, self.solution)
        rows, covariance = self._rows @ found.mean, self._squares.T @ found.variances[known:]
        residuals, mean = rows[:known] + self._constants, rows[known:]
        products = xp.sqrt(covariance[first] * covariance[second])
        variance = arrays.put(covariance.copy(), own, products)
        beliefs = arrays.put(xp.stack([mean / variance, -0.5 / variance], 1), own, 0)
        volume = len(found.mean) * np.log(2 * np.pi) - found.log_determinant
        log_partition = (volume - residuals @ residuals) / 2
        is_proper = xp.isfinite(log_partition + found.mean.sum()) & (variance > 0).all()

        def keep() -> None:
            self.solution, self.mean, self.variance = found, mean, variance
            self.covariance, self.beliefs, self.log_partition = covariance, beliefs, log_partition

        when(is_proper, keep)
        return is_proper

    def normal(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """The means and the variances of ``rows @ x``."""
        with np.errstate(all="ignore"):
            return rows @ self.solution.mean, self.solver.variances_of(self.solution, rows)

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """``(unknowns, n)``."""
        return self.solver.draw(self.solution, n, rng).T

    def gradient(self, messages: np.ndarray) -> np.ndarray:
        """That of the log `messages` of all links, in each predictor at the means."""
        own, pairs = self._products[0], self._products[1:]
        terms = messages[own, 1] * self.mean[pairs[::-1]]
        crossed = arrays.sum_at(len(messages), pairs.ravel(), terms.ravel())
        return messages[:, 0] + 2 * messages[:, 1] * self.mean + crossed

    def made_proper(self, port: Port, whole: bool = False) -> np.ndarray:
        cavity = port.belief if whole else port.cavity
        lacking = xp.maximum(cavity[:, 1] - VAGUE * port.belief[:, 1], 0)
        return cavity + xp.stack([2 * lacking * self.mean[port.links], -lacking], 1)

    def weigh(self, port: Port, cavity: np.ndarray, free: np.ndarray) -> list[np.ndarray]:
        mean, variance = self.mean[port.links], self.variance[port.links]
        offsets, slope = free[..., 0] - mean, cavity[:, 0] + 2 * cavity[:, 1] * mean
        return [free, offsets * (slope + cavity[:, 1] * offsets) - xp.log(2 * np.pi * variance) / 2]

    def level(self, port: Port) -> float:
        mean = self.mean[port.links]
        return mean @ (port.memory[:, 0] + mean * port.memory[:, 1])

    def in_units(self, change: np.ndarray) -> np.ndarray:
        sd = xp.sqrt(self.variance)
        return xp.stack([self.gradient(change) * sd, 2 * change[:, 1] * self.variance], 1)
