"""One way to put a model's latents on the lattice, as tables and a plan to sum them."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.backend.shapes import broadcast, reshaped
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.graph import Factor, GraphVariable
from aeppl_sigma.graph.tables import Block, Slot, Table
from aeppl_sigma.graph.validation import whole_slot
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.coordinates import columns_of, latent_shape, log_density_of
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.density.grids import draw_grid, refit
from aeppl_sigma.inference.density.guesses import guesses
from aeppl_sigma.inference.density.states import bind_states, blocks_for
from aeppl_sigma.inference.elimination import Elimination, eliminate
from aeppl_sigma.inference.problem import TableProblem, Tables
from aeppl_sigma.inference.problem.observed import NOTHING_OBSERVED
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.laws import Bernoulli
from aeppl_sigma.model.lifting import ChainingLifter, Lifted, NoisyProducts, factor_tables, tabulate
from aeppl_sigma.model.lifting.lifted import Axis
from aeppl_sigma.ops import compile_graph, log_contract

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

_CHEAP_CELLS = 1e5
_BYTES_PER_CELL = 24
"""A stored cell is eight bytes, and an expression holds a few tensors at once."""

_CHAINED_POINTS, _TABLE_POINTS, _LOOKUP_POINTS = 1 << 7, 1 << 12, 1 << 16
"""The lattices past which a reduction may be chained, that is tried, and a lookup's is chained."""

_GAIN, _LOOKUP_CELLS = 4, 1e9
"""How many times cheaper chains must be than tables, and the work that a lookup's may add."""

Grids = Sequence[tuple[np.ndarray, np.ndarray]]


class BeliefGraphs(NamedTuple):
    """Where readouts get their probabilities from, each with a leading axis of rows."""

    single: Callable[[Block], TensorVariable]
    joint: Callable[[Sequence[Table]], list[TensorVariable]]


@dataclass(frozen=True, eq=False)
class Local:
    """One coordinate of a local latent. Its particles are ``centre + spread * nodes``.

    `centre` and `spread` are ``(rows, count)``; `nodes` and `log_weights` are ``(count, size)``.
    """

    site: Site
    block: Block
    centre: TensorVariable
    spread: TensorVariable
    nodes: TensorVariable
    log_weights: TensorVariable

    @classmethod
    def of(cls, site: Site, block: Block) -> "Local":
        rows, grid = (None, block.count), (block.count, block.size)
        return cls(site, block, *(placeholder(shape) for shape in (rows, rows, grid, grid)))

    def lifted(self, ids: np.ndarray) -> Lifted:
        """The particles, on the axis with these `ids`."""
        shape, size = self.block.shape, self.block.size
        centre, spread = (reshaped(x, (None, 1, *shape)) for x in (self.centre, self.spread))
        nodes = reshaped(self.nodes, (*shape, size)).dimshuffle("x", len(shape), *range(len(shape)))
        return Lifted(centre + spread * nodes, shape, (Axis(size, ids),))

    def table(self) -> Table:
        """One over the proposal's density and the number of particles."""
        count = self.block.count
        # Particles that rounding makes equal would each count a narrow peak at its full height.
        distinct = self.spread > abs(self.centre) * as_float(16 * np.finfo(self.centre.dtype).eps)
        log_spread = at.switch(distinct, at.log(self.spread), as_float(-np.inf))
        log_weights = log_spread[:, :, None] + self.log_weights[None]
        return Table((Slot(self.block, np.arange(count)),), count, log_weights)


class Layout:
    """The tables of `core`, for given global latents, states and numbers of particles.

    Parameters
    ----------
    global_sites
        The global latents. Their coordinates are the columns of `points`.
    states
        For each discrete latent. Those of predicted ones put them on the lattice too.
    particles
        For each local latent, how many it gets for each coordinate.
    varying
        Inputs of the model that have another value in each row: further columns of `points`.
    chained
        Whether wide reductions get partial results, which are blocks without a site.
    noisy
        Whether wide products in the probabilities of Bernoulli variables then get them too.

    Attributes
    ----------
    inputs : list
        Of every graph built here: the model's; `points`; the centre and spread of each local;
        the nodes and log weights of each local.
    parts : dict
        The `columns` of `points` that hold each latent's coordinates, or a varying input.
    memo : Memo
        For the graphs and the compiled functions that are built on it.
    """

    @building()
    def __init__(
        self,
        core: Core,
        global_sites: Sequence[Site],
        states: Mapping[Site, range],
        particles: Mapping[Site, int],
        memory: float,
        varying: Sequence[Variable] = (),
        *,
        chained: bool = False,
        noisy: bool = True,
    ) -> None:
        self.core, self.global_sites, self.memory = core, global_sites, memory
        self.states, self.particles = states, particles
        most_points = _CHAINED_POINTS if chained else math.inf
        self.lifter = ChainingLifter(core.model, memory / _BYTES_PER_CELL, most_points)
        self.locals: list[Local] = []
        self.blocks_of: dict[Site, list[Block]] = {}
        self.memo = Memo()

        self.columns = columns_of([*(core.coordinates(s).free for s in global_sites), *varying])
        self.dimension = max((part.stop for part in self.columns.values()), default=0)
        self.points = placeholder((None, self.dimension))
        self.parts = {variable: self.points[:, own] for variable, own in self.columns.items()}
        self._known = {}
        for variable, part in self.parts.items():
            value = reshaped(part, (None, *variable.type.shape))
            self._known[variable] = Lifted(value.astype(variable.dtype), variable.type.shape)
        for variable, lifted in self._known.items():
            self.lifter.bind(variable, lifted)

        on_lattice = set(core.sites)
        extra = [site for site in states if site not in on_lattice]
        for site in [*core.sites, *extra]:
            self._bind(site)
        densities = [*core.terms, *map(core.log_density, extra)]
        swaps = self._noisy_densities([*core.reduced.sites, *extra]) if chained and noisy else {}
        terms = [self.lifter(swaps.get(term, term)) for term in densities]
        self.is_wide = any(len(x.axes) > 3 and x.points > _TABLE_POINTS for x in terms)
        self._term_cells = sum(x.cells for x in terms) + sum(x.cells for x in core.conditionals)
        self.tables = [t for term in terms for t in factor_tables(term, self.lifter.numbering)]
        self.tables += [local.table() for local in self.locals]
        self.blocks = [block for blocks in self.blocks_of.values() for block in blocks]
        self.partials, tables = self._partials_behind(self.tables)
        self.blocks, self.tables = self.blocks + self.partials, self.tables + tables
        self.is_noisy = not self.lifter.partials.noisy.isdisjoint(self.partials)
        self.lifter.most_points = _LOOKUP_POINTS
        self.inputs = [
            *core.model.inputs,
            self.points,
            *(x for local in self.locals for x in (local.centre, local.spread)),
            *(x for local in self.locals for x in (local.nodes, local.log_weights)),
        ]

    def _bind(self, site: Site) -> None:
        if site in self.states:
            self.blocks_of[site] = bind_states(self.lifter, site, self.states[site])
            return
        own = self.core.coordinates(site)
        if own.free not in self.columns:
            shape = own.free.type.shape
            blocks = self.blocks_of[site] = blocks_for(
                self.lifter, site, shape, self.particles[site]
            )
            new = [Local.of(site, block) for block in blocks]
            parts = [local.lifted(self.lifter.numbering.add(local.block)) for local in new]
            self.lifter.bind(own.free, self.lifter.assemble(parts, shape))
            self.locals += new
        self.lifter.bind(site.latent, self.lifter(own.value))

    def _noisy_densities(self, sites: Sequence[Site]) -> dict[TensorVariable, TensorVariable]:
        """For the densities of noisy-ORs, others that read a chain in place of a product."""
        core, found = self.core, {}
        bounds = {site.latent: self._bounds(site) for site in [*self.blocks_of, *self.global_sites]}
        replacement = NoisyProducts(self.lifter, bounds)
        for site in (site for site in sites if type(site.law) is Bernoulli):
            shape = core.model.examples.shape(site.value)
            mask = np.broadcast_to(True if site.mask is None else site.mask, shape)
            if (p := replacement(site.law.params[0], mask)) is not None:
                noisy = replace(site, law=site.law.with_params((p,)))
                found[core.log_density(site)] = log_density_of(core.model, noisy)
        return found

    def _bounds(self, site: Site) -> tuple[TensorVariable, TensorVariable]:
        """The least and the greatest value that each entry of a latent takes here."""
        support, shape = site.law.support(), latent_shape(site)
        low, high = (
            end if x is None or site.observed or self.core.reads(x) else x
            for x, end in ((support.lower, -np.inf), (support.upper, np.inf))
        )
        if states := self.states.get(site):
            low, high = states[0], states[-1]
        return broadcast(as_float(low), shape), broadcast(as_float(high), shape)

    def _partials_behind(self, tables: Sequence[Table]) -> tuple[list[Block], list[Table]]:
        """The partial results that `tables` need and `blocks` lacks, and their own tables."""
        partials = self.lifter.partials
        if not partials.tables:
            return [], []
        blocks = partials.behind((s.block for table in tables for s in table.slots), self.blocks)
        return blocks, [table for block in blocks for table in partials.tables[block]]

    def including(self, *expressions: TensorVariable) -> "Layout":
        """This layout, with any further partial results that `expressions` read."""
        lifted = map(self.lifter, expressions)
        blocks, tables = self._partials_behind(
            [t for x in lifted for _, t in tabulate(x, self.lifter.numbering)]
        )
        if not blocks:
            return self
        wider = copy.copy(self)
        for name in "elimination", "as_tables", "cells", "bytes_per_row":
            vars(wider).pop(name, None)
        wider.blocks, wider.partials = self.blocks + blocks, self.partials + blocks
        wider.tables, wider.memo = self.tables + tables, Memo()
        return wider

    def for_mode(self) -> "Layout":
        """A layout whose largest term is the joint mode, as the sites decide all other blocks."""
        if not self.is_noisy:
            return self
        arguments = self.core, self.global_sites, self.states, self.particles, self.memory
        try:
            return self.memo("for mode", lambda: cheapest_layout(*arguments, noisy=False))
        except TooLarge as error:
            raise TooLarge(
                f"The joint mode of the causes of a noisy-OR needs its whole table. {error}"
            ) from None

    @cached_property
    def elimination(self) -> Elimination:
        """The exact sum over the lattice."""
        return eliminate(self.blocks, self.tables, self.memory)

    @property
    def beliefs(self) -> BeliefGraphs:
        """The exact beliefs of blocks, and of the scopes of tables."""
        return BeliefGraphs(self._belief, self._joint_beliefs)

    def _belief(self, block: Block) -> TensorVariable:
        if block in self.elimination.how:
            return self.elimination.belief(block)
        probe = Table((whole_slot(block),), block.count, as_float(np.zeros((1, 1, 1))))
        return self._joint_beliefs([probe])[0]

    def _joint_beliefs(self, tables: Sequence[Table]) -> list[TensorVariable]:
        probes = [
            Table(t.slots, t.count, as_float(np.zeros((1,) * (2 + len(t.slots))))) for t in tables
        ]
        blocks, more = self._partials_behind(probes)
        elimination = eliminate(self.blocks + blocks, [*self.tables, *more, *probes], self.memory)
        work = elimination.cells + 4 * elimination.bytes_per_row
        if blocks and work > 8 * (self.cells + 4 * self.bytes_per_row) + _LOOKUP_CELLS:
            raise TooLarge("This reduction costs far more than the rest of the lattice.")
        # A probe of entries k apart makes a whole plate a chain of order k. Draws are cheaper then.
        own = sum(t.count * math.prod(slot.block.size for slot in t.slots) for t in tables)
        if self.core.continuous and elimination.cells > 8 * (self.cells + own) + _CHEAP_CELLS:
            raise TooLarge("These joint beliefs cost far more than the rest of the lattice.")
        return [elimination.table_belief(probe) for probe in probes]

    @cached_property
    def cells(self) -> float:
        """The work of one row."""
        data = sum(math.prod(variable.type.shape) for variable in self.core.model.inputs)
        data += self.core.model.cells
        return self.elimination.cells + self._term_cells + self.lifter.limits.largest + data + 1

    @cached_property
    def bytes_per_row(self) -> float:
        """The memory of one row."""
        latents = sum(math.prod(latent.type.shape) for latent in self.core.site_of)
        return self.elimination.bytes_per_row + _BYTES_PER_CELL * (
            self.lifter.limits.largest + latents + 1
        )

    @cached_property
    def local_axes(self) -> int:
        """The most axes of local particles in one table."""
        blocks = {local.block for local in self.locals}
        return max((sum(s.block in blocks for s in t.slots) for t in self.tables), default=0)

    def new_grids(self, rng: np.random.Generator) -> Grids:
        """A grid for each local, with fresh shifts."""
        return [draw_grid(each.block.count, each.block.size, rng) for each in self.locals]

    def next_proposals(self, log_beliefs: Sequence[TensorVariable]) -> list[TensorVariable]:
        """Each local's centre and spread after a refit, and then how far each row's have moved."""
        outputs, changes = [], [as_float(np.zeros(1))]
        for local, log_belief in zip(self.locals, log_beliefs):
            move, scale = refit(local.nodes, local.log_weights, log_belief)
            outputs += [local.centre + local.spread * move, local.spread * scale]
            if local.block.count:
                changes.append(log_contract([abs(move) + abs(at.log(scale))], (1,), "max"))
        return [*outputs, reduce(at.maximum, changes)]

    def first_proposals(self) -> list[TensorVariable]:
        """The centre and spread of each local, from its prior in each row."""
        sites = list(dict.fromkeys(local.site for local in self.locals))
        outputs = []
        for site, guess in zip(sites, guesses(self.core, sites, self._known)):
            step = len(self.blocks_of[site])
            outputs += [
                x[:, start::step] if step > 1 else x for start in range(step) for x in guess
            ]
        return outputs

    def first_arguments(self, values: Sequence[Any], rng: np.random.Generator) -> list[Any]:
        """Without global latents: values for `inputs`, with each local's particles on its prior."""
        rows, grids = [*values, np.empty((1, 0), self.points.dtype)], self.new_grids(rng)
        inputs = self.inputs[: len(rows)]
        start = self.memo("priors", lambda: compile_graph(inputs, self.first_proposals()))
        return [*rows, *start(*rows), *(x for grid in grids for x in grid)]

    def global_latents(self, values: Sequence[Any], point: np.ndarray) -> dict[Variable, Any]:
        """The global latents beside closed forms, at one `point` of shape ``(1, dimension)``."""
        if not (self.global_sites and self.core.conditionals):
            return {}
        latents: list[Any] = [site.latent for site in self.global_sites]
        lifted = {latent: self.lifter(latent) for latent in latents}
        own = {latent: x.value for latent, x in lifted.items() if not x.axes}
        inputs = [*self.core.model.inputs, self.points]
        program = self.memo("global latents", lambda: compile_graph(inputs, list(own.values())))
        return {
            v: np.broadcast_to(x[0], v.type.shape) for v, x in zip(own, program(*values, point))
        }

    @property
    def is_overgrown(self) -> bool:
        """True if lookups of ever new expressions have left much more than the model needs."""
        return len(self.memo) > 200 + 4 * len(self.core.site_of)

    @cached_property
    def as_tables(self) -> Tables:
        """The tables of a layout without global latents, as those of a factor graph."""
        states = {b: self.states.get(s) for s, blocks in self.blocks_of.items() for b in blocks}
        states |= dict.fromkeys(self.partials)
        variables = {
            block.name: GraphVariable(own or range(block.size), whole_slot(block))
            for block, own in states.items()
        }
        return Tables(variables, list(map(_as_factor, self.tables)))

    def table_problem(self, arguments: Sequence[Any], device: str = "cpu") -> TableProblem:
        """`as_tables` at these values of `inputs`."""
        tables = self.as_tables
        outputs = [factor.log_values for factor in tables.factors]
        program = self.memo(("tables", device), lambda: compile_graph(self.inputs, outputs, device))
        values = {}
        for factor, array in zip(tables.factors, program(*arguments)):
            if array.size and not array.max() < np.inf:
                names = ", ".join(map(repr, factor.scope)) or "the data"
                raise ModelError(
                    f"A log density over {names} is NaN or +inf. Check its parameters."
                )
            values[factor] = np.broadcast_to(array, (len(array), *factor.sizes))
        return TableProblem(tables, values, NOTHING_OBSERVED)

    def local_particles(self, arguments: Sequence[Any]) -> dict[str, np.ndarray]:
        """For each local block, its particles ``(*shape, size)`` at one row of `inputs`."""
        given = dict(zip(self.inputs, arguments))
        return {
            x.block.name: (given[x.centre].T + given[x.spread].T * given[x.nodes]).reshape(
                *x.block.shape, x.block.size
            )
            for x in self.locals
        }


def cheapest_layout(*arguments: Any, **options: Any) -> Layout:
    """The `Layout` with a table for each density, unless chains of partial results save much."""

    def cost(layout: Layout) -> float:
        with suppress(TooLarge):
            return layout.cells
        return math.inf

    try:
        plain = Layout(*arguments)
    except TooLarge:
        return Layout(*arguments, chained=True, **options)
    with suppress(TooLarge):
        if plain.is_wide and (other := Layout(*arguments, chained=True, **options)).partials:
            return other if _GAIN * cost(other) <= cost(plain) else plain
    return plain


def _as_factor(table: Table) -> Factor:
    """A table of one row, with the static shape that a factor's log values have."""
    full = [1, table.count, *(slot.block.size for slot in table.slots)]
    shape = [1 if size == 1 else n for size, n in zip(table.log_values.type.shape, full)]
    shape[0] = 1
    values = at.specify_shape(table.log_values, shape).dimshuffle(*range(1, len(shape)))
    if not table.slots:
        return Factor("f(data)", (), 1, values.sum(keepdims=True) * (table.count // shape[1]))
    name = ", ".join(dict.fromkeys(slot.block.name for slot in table.slots))
    return Factor(f"f({name})", table.slots, table.count, values)
