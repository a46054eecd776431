"""Chooses which latents have closed forms, which are global and which are local."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.lattice.backends import Backend, Host
from aeppl_sigma.inference.lattice.core import Core, Dependence, is_discrete, plate_of
from aeppl_sigma.inference.lattice.guesses import guesses
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.states import Span, spans_of
from aeppl_sigma.inference.methods import Exact, Lattice, Loopy, Method
from aeppl_sigma.model.ir import Model, Site

import numpy as np
from aesara.graph.basic import Variable

MAX_GLOBAL = 100
"""The most coordinates that joint particles are tried on."""

_ALL_GLOBAL = 8
"""Up to this many coordinates outside plates are all global, whatever their graph."""

_LOCAL_AXES = 4
"""The most axes of particles in one table."""

_THINNING = {3: 0.625, 4: 0.5}

_ROW_CELLS = 2e7
"""Past this much work in a row, a small local latent is cheaper as a global one."""

_SURPRISING = -25
_PROBE_CELLS = 3e5
_KEPT_LAYOUTS = 12
_HOST = Host()


@dataclass(eq=False)
class Design:
    """A `Core` with its global latents: what stays fixed while the lattice is refined.

    Attributes
    ----------
    thinning
        The share of the particles asked for that plates get, as many axes multiply their cost.
    windows
        The first states that it was chosen for, if others might have led to another design.
    """

    core: Core
    shared: list[Site]
    memory: float
    varying: Sequence[Variable] = ()
    thinning: float = 1
    windows: dict[Site, range] | None = None
    _layouts: OrderedDict = field(default_factory=OrderedDict)
    _spans: dict[Site, Span] = field(default_factory=dict)
    _guesses: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def discrete(self) -> list[Site]:
        """The discrete latents that bear on the evidence."""
        return [site for site in self.core.sites if is_discrete(site)]

    @cached_property
    def local(self) -> list[Site]:
        """The continuous latents with particles for each entry."""
        return [site for site in self.core.continuous if site not in self.shared]

    def spans(self, sites: Sequence[Site]) -> dict[Site, Span]:
        """Those of discrete `sites`."""
        if not all(site in self._spans for site in sites):
            parents = self.core.ancestors(*(site.latent for site in sites))
            self._spans.update(spans_of(self.core, [s for s in parents if is_discrete(s)]))
        return {site: self._spans[site] for site in sites}

    def is_unbounded(self, expression: Variable) -> bool:
        """Whether it reads a count that has no last state."""
        sites = [self.core.site_of[latent] for latent in self.core.reads(expression)]
        spans = self.spans([site for site in sites if is_discrete(site)])
        return any(math.isinf(span.high - span.low) for span in spans.values())

    def prior_guess(
        self, sites: Sequence[Site], values: Sequence[Any], backend: Backend = _HOST
    ) -> list[Any]:
        """The centre and the spread of each of `sites` in turn, each ``(1, entries)``."""
        key = (backend, *sites)
        if key not in self._guesses:
            outputs = [x for guess in guesses(self.core, sites, {}) for x in guess]
            self._guesses[key] = backend.compile(self.core.model.inputs, outputs)
        return self._guesses[key](*values)

    def shared_prior(self, values: Sequence[Any], backend: Backend = _HOST) -> tuple[Any, Any]:
        """The centre and the spread of the global coordinates, as vectors."""
        guess = self.prior_guess(self.shared, values, backend)
        centre, spread = (backend.xp.concatenate(guess[i::2], 1)[0].astype(float) for i in (0, 1))
        return centre, spread

    def first_states(self, sites: Sequence[Site], values: Sequence[Any]) -> dict[Site, range]:
        """All the states of each site, or a window around its prior."""
        spans = self.spans(sites)
        states = {site: span.whole for site, span in spans.items()}
        if cut := [site for site in sites if not states[site]]:
            found = self.prior_guess(cut, values)
            for site, centre, spread in zip(cut, found[::2], found[1::2]):
                # A vague prior starts small: the window grows to where the posterior is.
                reach = np.minimum(8 * spread, 1 << 14)
                ends = ((centre - reach).min(), (centre + reach).max()) if centre.size else (0, 0)
                few = spans[site].high - spans[site].low < 1 << 16
                states[site] = spans[site].window(
                    *((spans[site].low, spans[site].high + 1) if few else ends)
                )
        return states

    def open_ends(self, site: Site, states: range, probs: Any) -> tuple[Any, Any]:
        """As `Span.open_ends`. Beside particles, whose error is far larger, more may be cut."""
        share = 1e-7 if self.core.continuous else 1
        return self.spans([site])[site].open_ends(states, probs * share)

    def probe(self, layout: Layout, log_evidence: float) -> dict[Site, range]:
        """The layout's states; or much wider windows, if cheap and the data are very unlikely.

        Far states might explain such data, while another explanation keeps a window's edge empty.
        """
        states, spans = dict(layout.states), self.spans(list(layout.states))
        windows = {b for site in states if not spans[site].whole for b in layout.blocks_of[site]}
        axes = max((sum(s.block in windows for s in t.slots) for t in layout.tables), default=0)
        cells = layout.cells * (1000 if layout.dimension else 1)
        for _ in range(5 if log_evidence < _SURPRISING else 0):
            if (cells := cells * 3**axes) < _PROBE_CELLS:
                states = {site: spans[site].widened(own) for site, own in states.items()}
        return states

    def layout(self, states: Mapping[Site, range], particles: int, chains: int = 1) -> Layout:
        """With `particles` for each local coordinate, and `chains` times as many in a chain."""
        own = math.ceil(particles * self.thinning)
        counts = {s: particles * chains if s in self.core.chained else own for s in self.local}
        return self.with_particles(states, counts)

    def with_particles(self, states: Mapping[Site, range], counts: Mapping[Site, int]) -> Layout:
        """With these numbers of particles for each local latent."""
        key = (*states.items(), *counts.values())
        if key not in self._layouts:
            arguments = self.core, self.shared, dict(states), counts, self.memory, self.varying
            self._layouts[key] = Layout(*arguments)
            if len(self._layouts) > _KEPT_LAYOUTS:
                self._layouts.popitem(last=False)
        self._layouts.move_to_end(key)
        return self._layouts[key]

    def serves(self, values: Sequence[Any]) -> bool:
        """Whether it is what `values` would be given, and has not grown too large to keep."""
        if self.windows and self.windows != self.first_states(self.discrete, values):
            return False
        return not any(layout.worn for layout in self._layouts.values())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layouts": OrderedDict(), "_guesses": {}}


@building()
def design_for(
    model: Model,
    values: Sequence[Any],
    method: Method,
    resolution: tuple[int, int],
    varying: Sequence[Variable] = (),
) -> Design:
    """The design for `method`, which fits in memory with `resolution` (see `Design.layout`)."""
    memory = method.memory_limit
    if isinstance(method, Loopy):
        return Design(Core(model, closed_forms=False, whole=True), [], memory)
    core = Core(model, closed_forms=not isinstance(method, Lattice))
    shared = _obviously_global(core)
    if _has_optional_closed_form(core) and _dimension(core, shared) > _ALL_GLOBAL:
        # Summing out a common mean ties together latents that were independent given it.
        other = _without_last_closed_form(core)
        if _dimension(other, fewer := _obviously_global(other)) < _dimension(core, shared):
            core, shared = other, fewer
    while True:
        if isinstance(method, Exact) and core.continuous:
            raise ModelError(
                f"{core.continuous[0].name!r} is continuous and has no closed form here, so there "
                "is no exact answer. Use Auto(), which puts it on a lattice of particles."
            )
        _check_reach(core, shared)
        design = Design(core, shared, memory, varying)
        try:
            states = design.first_states(design.discrete, values)
            layout = design.layout(states, *resolution)
            culprits = _awkward(layout)
            if not culprits:
                if not isinstance(method, Lattice):
                    design.thinning = _THINNING.get(_most_local_axes(layout), 1)
                if core.skip or _obviously_global(core) != core.continuous:
                    design.windows = states
                return design
        except TooLarge as error:
            names = {block.name for block in getattr(error, "blocks", ())}
            culprits = [site for site in design.local if site.name in names]
            if not culprits or _dimension(core, [*shared, _smallest(core, culprits)]) > MAX_GLOBAL:
                if not _has_optional_closed_form(core):
                    _check_reach(core, [*shared, *culprits])
                    raise
                # A closed form can tie together the plate of latents that it depends on.
                core = _without_last_closed_form(core)
                shared = _obviously_global(core)
                continue
        chosen = {*shared, _smallest(core, culprits)}
        shared = [site for site in core.continuous if site in chosen]


def _has_optional_closed_form(core: Core) -> bool:
    return bool(core.conditionals) and core.conditionals[-1].is_optional


def _without_last_closed_form(core: Core) -> Core:
    return Core(core.model, True, core.skip | {s.latent for s in core.conditionals[-1].sites})


def _dimension(core: Core, sites: Iterable[Site]) -> int:
    return sum(math.prod(core.coordinates(site).free.type.shape) for site in sites)


def _smallest(core: Core, sites: Sequence[Site]) -> Site:
    return min(sites, key=lambda site: _dimension(core, [site]))


def _check_reach(core: Core, shared: Sequence[Site]) -> None:
    if (dimension := _dimension(core, shared)) > MAX_GLOBAL:
        largest = max(shared, key=lambda site: _dimension(core, [site]))
        raise TooLarge(
            f"{largest.name!r} and the latents tied to it make {dimension} continuous dimensions "
            f"without a closed form or a plate to split them, and particles reach {MAX_GLOBAL} at "
            "most. Hand `log_density` to a gradient sampler such as NUTS."
        )


def _obviously_global(core: Core) -> list[Site]:
    """The latents outside plates, except those that form a thin graph, such as named steps."""
    single = [site for site in core.continuous if math.prod(plate_of(site)) == 1]
    single = [site for site in single if site not in core.chained]
    if _dimension(core, single) <= _ALL_GLOBAL:
        return single
    shared = {site for site in single if _dimension(core, [site]) != 1}
    frees = {core.coordinates(site).free: site for site in core.continuous}
    reads = Dependence([*core.site_of, *frees])
    scopes = [{frees.get(v) or core.site_of[v] for v in reads(term)} for term in core.terms]
    candidates = set(single)
    while True:
        neighbours: dict[Site, set[Site]] = {site: set() for site in single if site not in shared}
        crowded: Counter[Site] = Counter()
        for scope in scopes:
            rest = scope - shared
            wide = len(rest) > 2 or any(math.prod(plate_of(site)) > 1 for site in rest)
            for site in rest & candidates:
                neighbours[site] |= rest - {site}
                crowded[site] += wide
        hubs = [site for site, near in neighbours.items() if crowded[site] or len(near) > 2]
        if not hubs or len(shared) > MAX_GLOBAL:
            return [site for site in single if site in shared]
        shared.add(max(hubs, key=lambda site: (len(neighbours[site]), crowded[site])))


def _most_local_axes(layout: Layout) -> int:
    blocks = {local.block for local in layout.locals}
    return max((sum(s.block in blocks for s in table.slots) for table in layout.tables), default=0)


def _awkward(layout: Layout) -> list[Site]:
    """Local latents that the tables show to be better off as global ones."""
    site_of = {local.block: local.site for local in layout.locals}
    room = MAX_GLOBAL - layout.dimension
    for table in layout.tables:
        blocks = [slot.block for slot in table.slots if slot.block in site_of]
        # Every factor reading the same few entries is a vector of parameters, and no plate.
        fixed = [
            slot.block
            for slot in table.slots
            if blocks.count(slot.block) > 1 and table.count > 0 and np.ptp(slot.entries) == 0
        ]
        chained = any(site_of[block] in layout.core.chained for block in blocks)
        found = blocks if len(blocks) > _LOCAL_AXES else [] if chained else fixed
        if fitting := [site_of[b] for b in found if _dimension(layout.core, [site_of[b]]) <= room]:
            return fitting
    how = layout.elimination.how
    if layout.cells > _ROW_CELLS:
        small = [s for b, s in site_of.items() if _dimension(layout.core, [s]) <= min(room, 20)]
        return [s for s in small if any(how[b] == "network" for b in layout.blocks_of[s])]
    return []
