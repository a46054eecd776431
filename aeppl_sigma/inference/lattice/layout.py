"""One way to put a model's latents on the lattice, as tables and a plan to sum them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.graph.tables import Block, Slot, Table
from aeppl_sigma.inference.elimination import Elimination, eliminate
from aeppl_sigma.inference.lattice.core import Core, plate_of
from aeppl_sigma.inference.lattice.grids import draw_grid, refit
from aeppl_sigma.inference.lattice.guesses import guesses
from aeppl_sigma.inference.lattice.states import bind_states
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import Lifted, Lifter, factor_tables
from aeppl_sigma.model.lifting.lifted import Axis
from aeppl_sigma.model.vectorize import reshaped
from aeppl_sigma.ops import log_contract

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

_BYTES_PER_CELL = 24
"""A stored cell is eight bytes, and an expression holds a few tensors at once."""

Grids = list[tuple[np.ndarray, np.ndarray]]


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
    def of(cls, site: Site, size: int) -> "Local":
        block = Block(site.name, plate_of(site), size)
        rows, grid = (None, block.count), (block.count, size)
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
    shared
        The global latents. Their coordinates are the columns of `points`.
    states
        For each discrete latent. Those of predicted ones put them on the lattice too.
    particles
        For each local latent, how many it gets for each coordinate.
    varying
        Inputs of the model that have another value in each row: further columns of `points`.

    Attributes
    ----------
    inputs : list
        Of every graph built here: the model's; `points`; the centre and spread of each local;
        the nodes and log weights of each local.
    """

    @building()
    def __init__(
        self,
        core: Core,
        shared: Sequence[Site],
        states: Mapping[Site, range],
        particles: Mapping[Site, int],
        memory: float,
        varying: Sequence[Variable] = (),
    ) -> None:
        self.core, self.shared, self.states, self.memory = core, shared, states, memory
        self.particles = particles
        self.lifter = Lifter(core.model, memory / _BYTES_PER_CELL)
        self.locals: list[Local] = []
        self.blocks_of: dict[Site, list[Block]] = {}
        self._programs: dict[Any, Any] = {}

        in_rows = [*(core.coordinates(site).free for site in shared), *varying]
        ends = np.cumsum([0, *(math.prod(v.type.shape) for v in in_rows)]).tolist()
        self.dimension = ends[-1]
        self.points = placeholder((None, self.dimension))
        self.columns = {v: slice(*ends[i : i + 2]) for i, v in enumerate(in_rows)}
        self._known = {}
        for variable, columns in self.columns.items():
            value = reshaped(self.points[:, columns], (None, *variable.type.shape))
            self._known[variable] = Lifted(value.astype(variable.dtype), variable.type.shape)
        for variable, lifted in self._known.items():
            self.lifter.bind(variable, lifted)

        on_lattice = set(core.sites)
        extra = [site for site in states if site not in on_lattice]
        for site in [*core.sites, *extra]:
            self._bind(site)
        terms = [self.lifter(term) for term in [*core.terms, *map(core.density, extra)]]
        self._term_cells = sum(term.cells for term in terms)
        self.tables = [t for term in terms for t in factor_tables(term, self.lifter.numbering)]
        self.tables += [local.table() for local in self.locals]
        self.blocks = self.lifter.numbering.blocks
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
            count = math.prod(shape[len(plate_of(site)) :])
            new = [Local.of(site, self.particles[site]) for _ in range(count)]
            parts = [local.lifted(self.lifter.numbering.add(local.block)) for local in new]
            self.lifter.bind(own.free, self.lifter.assemble(parts, shape))
            self.locals += new
            self.blocks_of[site] = [local.block for local in new]
        self.lifter.bind(site.latent, self.lifter(own.value))

    @cached_property
    def elimination(self) -> Elimination:
        """The exact sum over the lattice."""
        return eliminate(self.blocks, self.tables, self.memory)

    def joint_beliefs(self, tables: Sequence[Table]) -> list[TensorVariable]:
        """For the scope of each table, its variables' joint probabilities."""
        probes = [
            Table(t.slots, t.count, as_float(np.zeros((1,) * (2 + len(t.slots))))) for t in tables
        ]
        elimination = eliminate(self.blocks, [*self.tables, *probes], self.memory)
        return [elimination.table_belief(probe) for probe in probes]

    @cached_property
    def cells(self) -> float:
        """The work of one row."""
        data = sum(math.prod(variable.type.shape) for variable in self.core.model.inputs)
        return self.elimination.cells + self._term_cells + self.lifter.limits.largest + data + 1

    @cached_property
    def bytes_per_row(self) -> float:
        """The memory of one row."""
        latents = sum(math.prod(latent.type.shape) for latent in self.core.site_of)
        return self.elimination.bytes_per_row + _BYTES_PER_CELL * (
            self.lifter.limits.largest + latents + 1
        )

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

    def cached(self, key: Any, build: Callable[[], Any]) -> Any:
        """What `build` gives, kept for as long as the layout is."""
        if key not in self._programs:
            with building():
                self._programs[key] = build()
        return self._programs[key]

    @property
    def worn(self) -> bool:
        """Whether lookups of ever new expressions have left much more than the model needs."""
        return len(self._programs) > 200 + 4 * len(self.core.site_of)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_programs": {}}
