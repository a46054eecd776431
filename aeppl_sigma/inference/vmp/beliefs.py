"""What a fit believes about each latent, and the messages on its links."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.graphs import as_float, constant, leaves, placeholder
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.approximate.beliefs import Belief, Independent
from aeppl_sigma.inference.approximate.result import Link
from aeppl_sigma.inference.density.coordinates import batch_shape, latent_shape
from aeppl_sigma.inference.estimates.moments import Pair
from aeppl_sigma.inference.vmp.ascent import Point, Schedule
from aeppl_sigma.inference.vmp.groups import Normals
from aeppl_sigma.inference.vmp.polynomials import copied_inputs
from aeppl_sigma.messages import Message, MessageType
from aeppl_sigma.model.ir import Batched, Site
from aeppl_sigma.model.laws import Law
from aeppl_sigma.model.laws.categorical import draw_index
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.sparse_cholesky import cell_of

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable as Tensor

_HOW = "variational messages"
_DRAW_CELLS = 2e7


def _message(family: str, eta: np.ndarray) -> Message:
    eta = eta if eta.ndim > 1 else eta[None]
    info = {"family": family}
    return Message(
        MessageType.Parameter, eta.shape[:-1], eta.shape[-1:], parameter=eta, dist_info=info
    )


class Fit:
    """The point that a run ended at, without its compiled sweeps."""

    def __init__(self, schedule: Schedule, point: Point) -> None:
        self.bound, self.naturals = schedule.bound, dict(zip(schedule.bound.groups, point.naturals))
        self.values = dict(zip(schedule.inputs, schedule.arguments(self.naturals, point.expected)))

    def compile(self, outputs: list[Tensor], *extra: Tensor) -> Any:
        """A function of `extra`, at this fit's inputs and statistics."""
        function = compile_graph([*self.values, *extra], outputs)
        return lambda *arguments: function(*self.values.values(), *arguments)

    def beliefs(self) -> list[Belief]:
        """The independent parts of the approximation."""
        found: list[Belief] = [JointNormals(self, group) for group in self.bound.normals]
        for group in self.bound.conjugates:
            found.append(
                Independent(group.site, _message(group.kind.name, self.naturals[group]), _HOW)
            )
        # The first are drawn last, and only if they are needed.
        return [Finite(self), *found] if self.bound.states else found

    @cached_property
    def probs(self) -> dict[Block, np.ndarray]:
        """The marginals ``(count, size)`` of each block."""
        joint, elimination = self.bound.joint, self.bound.elimination
        found = self.compile([elimination.belief(block) for block in joint])()
        factorised = {
            group.block: self.values[group.statistics[0]] for group in self.bound.factorised
        }
        return {block: x[0] for block, x in zip(joint, found)} | factorised

    def links(self) -> Iterator[Link]:
        """Each factor hears a latent's belief, and sends the gradient of its expected log density.

        What a joint law adds to the product of those is shared among the factors that couple it.
        """
        bound, sent = self.bound, dict[Site, dict[str, Any]]()
        believed = {site: (b, b.message(site)) for b in self.beliefs() for site in b.sites}
        for name, tables in bound.factors.items():
            for site, eta, couples in self._sent_by(tables, believed):
                old = sent.setdefault(site, {}).get(name, (0, False))
                sent[site][name] = old[0] + eta, old[1] or couples
        for site, own in sent.items():
            belief = believed[site][1]
            total, sharing = belief.parameter.data, sum(couples for _, couples in own.values())
            with np.errstate(invalid="ignore"):
                rest = total - sum(np.reshape(eta, total.shape) for eta, _ in own.values())
            rest = np.where(total > -np.inf, rest, -np.inf) / max(sharing, 1)
            for name, (eta, couples) in own.items():
                message = _message(
                    belief.family.name, eta.reshape(total.shape) + (rest if couples else 0)
                )
                yield Link(site.name, f"f({name})", message, belief)

    def _sent_by(self, tables: list[Any], believed: Any) -> Iterator[tuple[Site, Any, bool]]:
        """The natural parameters that one factor sends, and whether it couples their entries."""
        bound, own = self.bound, [self.bound.averaged[table] for table in tables]
        weights = [
            constant(x) for x in self.compile([bound.elimination.table_belief(t) for t in own])()
        ]
        energy = sum((at.switch(w > 0, t.log_values, 0) * w).sum() for w, t in zip(weights, own))
        read = [
            x for group in bound.groups for x in group.statistics if x in leaves([as_float(energy)])
        ]
        found = dict(zip(read, self.compile(gradient(as_float(energy), read))()))
        for group in bound.conjugates:
            if group.expected in found:
                yield group.site, found[group.expected], False
        for joint in bound.normals:
            for site in (site for site in joint.sites if site.latent in found):
                weight = found[joint.covariance]
                eta = believed[site][0].restricted(site, found[site.latent], weight)
                yield site, eta, bool(weight[joint.rows != joint.others].any())
        for site, blocks in bound.blocks_of.items():
            for table in (t for t in tables if any(slot.block in blocks for slot in t.slots)):
                eta = np.zeros((blocks[0].count, len(blocks), blocks[0].size))
                if len(table.slots) == 1:
                    (slot,), (values,) = table.slots, self.compile([table.log_values])()
                    np.add.at(eta[:, blocks.index(slot.block)], slot.entries, values[0])
                yield site, eta, len(table.slots) > 1


class JointNormals(Belief):
    """Normal latents with a joint law."""

    def __init__(self, fit: Fit, group: Normals) -> None:
        self.fit, self.group, self.sites = fit, group, tuple(group.sites)
        self.how = f"{_HOW}, jointly normal" if len(group.cells) > group.size else _HOW

    def _blocks(self, site: Site, values: np.ndarray) -> np.ndarray:
        """The ``(events, d, d)`` part of `values`, which has a number for each cell."""
        own = np.arange(self.group.size)[self.group.columns[site.latent]]
        own = own.reshape(math.prod(batch_shape(site)), -1)
        return values[
            self.group.cells.searchsorted(cell_of(own[:, :, None], own[:, None], self.group.size))
        ]

    def restricted(self, site: Site, in_mean: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The message to each event, from a factor's gradients in the mean and the covariance."""
        quadratic = self._blocks(site, weights)
        quadratic = quadratic * (1 + np.eye(quadratic.shape[-1])) / 2
        mean = self.fit.values[site.latent].reshape(len(quadratic), -1, 1)
        linear = in_mean.reshape(len(mean), -1) - 2 * (quadratic @ mean)[..., 0]
        return np.hstack([linear, quadratic.reshape(len(mean), -1)])

    def message(self, site: Site) -> Message:
        cov, mean = (
            self._blocks(site, self.fit.values[self.group.covariance]),
            self.fit.values[site.latent],
        )
        if (batch := batch_shape(site)) == mean.shape:
            return Message.from_family("normal", mean, np.sqrt(cov).reshape(batch))
        return Message.from_family("mvnormal", mean, cov.reshape(*batch, *cov.shape[1:]))

    def _marginal(self, expression: Any) -> Independent | None:
        """The marginals of the latent that `expression` holds copies from, if that is all."""
        while expression.owner and len(copied := copied_inputs(expression)) == 1:
            expression = expression.owner.inputs[copied[0]]
        own = (
            Independent(s, self.message(s), self.how) for s in self.sites if s.latent is expression
        )
        return next(own, None)

    def moments(self, expression: Tensor) -> Pair | None:
        return own.moments(expression) if (own := self._marginal(expression)) else None

    def law_of(self, expression: Tensor) -> Law | None:
        return own.law_of(expression) if (own := self._marginal(expression)) else None

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        group, means = self.group, self.fit.values
        noise = group.cholesky.draw(group.precision(self.fit.naturals[group]), n, rng)
        parts = ((x, noise[:, own].reshape(n, *x.type.shape)) for x, own in group.columns.items())
        return {x: (means[x] + part).astype(x.dtype) for x, part in parts}


class Finite(Belief):
    """The finite latents, with what depends on what kept as far as the bound keeps it."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.sites = fit, tuple(fit.bound.states)
        whole = "chain" in fit.bound.elimination.how.values()
        self.how = f"{_HOW}, with whole chains" if whole else _HOW

    def _probs(self, site: Site) -> np.ndarray:
        parts = [self.fit.probs[block] for block in self.fit.bound.blocks_of[site]]
        return np.stack(parts, 1).reshape(*latent_shape(site), parts[0].shape[1])

    def message(self, site: Site) -> Message:
        with np.errstate(divide="ignore"):
            return _message("categorical", np.log(self._probs(site)))

    def states(self, expression: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        for site in (site for site in self.sites if site.latent is expression):
            return np.array(self.fit.bound.states[site]), self._probs(site)
        return None

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        bound, found = self.fit.bound, {}
        rows, uniforms = (
            placeholder((None,), "int64"),
            placeholder((None, bound.elimination.n_uniforms)),
        )
        function = self.fit.compile(
            list(bound.elimination.draw(rows, uniforms).values()), rows, uniforms
        )
        chunks = np.array_split(
            np.zeros(n, np.int64), min(1 + int(n * bound.cells / _DRAW_CELLS), max(n, 1))
        )
        parts = [
            function(x, rng.random((len(x), uniforms.type.shape[1]), uniforms.dtype))
            for x in chunks
        ]
        states = dict(zip(bound.joint, map(np.concatenate, zip(*parts))))
        for block in (group.block for group in bound.factorised):
            states[block] = draw_index(rng, self.fit.probs[block], (n, block.count))
        for site, blocks in bound.blocks_of.items():
            values = np.stack([states[block] for block in blocks], -1) + bound.states[site].start
            latent: Any = site.latent
            found[latent] = values.reshape(n, *latent.type.shape).astype(latent.dtype)
        return found
