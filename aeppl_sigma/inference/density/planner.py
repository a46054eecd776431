"""Chooses which latents have closed forms, which are global and which are local."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.resources import limited_to, memory_limit
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.caches import Recent
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.coordinates import batch_shape
from aeppl_sigma.inference.density.core import Core, Dependence, is_discrete
from aeppl_sigma.inference.density.guesses import prior_guess
from aeppl_sigma.inference.density.layout import Layout, cheapest_layout
from aeppl_sigma.inference.density.states import Span, spans_of
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.model.closed_forms.gaussian import GaussianConditional
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.ir import Model, Site
from aeppl_sigma.model.lifting import Entangled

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

_KEPT_LAYOUTS = 12

_WIDE_SLOTS, _DEAR_SUM = 4, (1e6, 5e3)
"""A table of more finite entries is worth sampling past so much work in a row: beside up to four
coordinates, which few particles cover, and beside more."""

_SPIKE = 15
"""A spike is so many times narrower than its slab."""

_MOST_MOVES, _SWEEP_CELLS = 500, 1e8
"""A sweep tries each other state of each sampled entry: at most so many, and with so much work."""

_AFFORDABLE_SUM = 5e6
"""Up to so much work in a row, a sum takes the place of moves that do not mix."""

_CLOSED_SWEEP = 3e6
"""Past so much work in a sweep, moving the entries of a closed form is quicker than solving it."""


class _BeyondReach(TooLarge):
    """Joint particles would have too many coordinates."""


class Planning(NamedTuple):
    """How a method wants a model simplified. Methods that agree in it share their plans.

    Attributes
    ----------
    memory
        As the user gave it.
    continuous
        What the continuous latents without a closed form become: all ``"global"``; ``"split"``
        into global and local ones; all ``"local"``, in which case predictions stay in the model
        and no exact sum is planned; or ``"refused"``.
    particles, chain_factor
        The first number for each local coordinate, and how many times as many a chain gets.
    thinned
        Whether plates get fewer particles where a table has many axes of them.
    or_global
        Whether a split with too many global coordinates gives way to the default planning.
    or_sampled
        Whether finite latents that are too entangled to sum become global, for chains to move.
    untied
        Whether the last closed form is given up, as it may tie the entries of a plate together.
    varying
        Inputs of the model that have another value in each row.
    """

    memory: int | None = None
    continuous: Literal["global", "split", "local", "refused"] = "global"
    closed_forms: bool = True
    particles: int = 0
    chain_factor: int = 1
    thinned: bool = False
    or_global: bool = False
    or_sampled: bool = False
    untied: bool = False
    varying: tuple[Variable, ...] = ()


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
    planning: Planning
    global_sites: list[Site] = field(default_factory=list)
    thinning: float = 1
    windows: dict[Site, range] | None = None

    def __post_init__(self) -> None:
        self.model, self.forward = self.core.model, Forward(self.core.model)
        self.memory = memory_limit(self.planning.memory)
        self._layouts = Recent[tuple[Any, Layout]](_KEPT_LAYOUTS)
        self._spans: dict[Site, Span] = {}

    def redrafted(self, model: Model) -> "Design":
        """The same choices, on another draft of the model."""
        old, whole = self.core, self.planning.continuous == "local"
        model = _with_sites(model, self.sampled)
        return replace(self, core=Core(model, old.closed_forms, old.skip, whole))

    @cached_property
    def discrete(self) -> list[Site]:
        """The discrete latents that bear on the evidence."""
        return [site for site in self.core.sites if is_discrete(site)]

    @cached_property
    def sampled(self) -> list[Site]:
        """The finite latents among the global ones."""
        return [site for site in self.global_sites if site.sampled]

    @cached_property
    def local(self) -> list[Site]:
        """The continuous latents with particles for each entry."""
        return [site for site in self.core.continuous if site not in self.global_sites]

    def spans(self, sites: Sequence[Site]) -> dict[Site, Span]:
        """The least and the greatest state of each of the discrete `sites`."""
        if not all(site in self._spans for site in sites):
            parents = self.core.ancestors(*(site.latent for site in sites))
            self._spans.update(spans_of(self.core, [s for s in parents if is_discrete(s)]))
        return {site: self._spans[site] for site in sites}

    def is_unbounded(self, expression: Variable) -> bool:
        """Whether it reads a count that has no last state."""
        sites = [self.core.site_of[latent] for latent in self.core.reads(expression)]
        spans = self.spans([site for site in sites if is_discrete(site)])
        return any(math.isinf(span.high - span.low) for span in spans.values())

    def first_states(self, sites: Sequence[Site], values: Sequence[Any]) -> dict[Site, range]:
        """All the states of each site, or a window around its prior."""
        spans = self.spans(sites)
        states = {site: span.whole for site, span in spans.items()}
        if cut := [site for site in sites if not states[site]]:
            found = prior_guess(self.core, cut, values, Host())
            for site, centre, spread in zip(cut, found[::2], found[1::2]):
                # A vague prior starts small: the window grows to where the posterior is.
                reach = np.minimum(8 * spread, 1 << 14)
                ends = ((centre - reach).min(), (centre + reach).max()) if centre.size else (0, 0)
                few = spans[site].high - spans[site].low < 1 << 16
                states[site] = spans[site].window(
                    *((spans[site].low, spans[site].high + 1) if few else ends)
                )
        return states

    def layout(self, states: Mapping[Site, range], particles: int | None = None) -> Layout:
        """The layout with these states, and so many `particles` or else the first number."""
        particles = particles or self.planning.particles
        in_chain, in_plate = particles * self.planning.chain_factor, particles * self.thinning
        counts = {
            s: in_chain if s in self.core.chained else math.ceil(in_plate) for s in self.local
        }
        return self.with_particles(states, counts)

    def with_particles(self, states: Mapping[Site, range], counts: Mapping[Site, int]) -> Layout:
        """The layout with these states, and these numbers of particles for each local latent."""
        key = (*states.items(), *counts.values())
        rest = counts, self.memory, self.planning.varying
        return self._layouts(
            lambda entry: entry[0] == key,
            lambda: (key, cheapest_layout(self.core, self.global_sites, dict(states), *rest)),
        )[1]

    def check_rounding(
        self, values: Sequence[Any], lookup: Sequence[Variable] = (), latents: Any = None
    ) -> None:
        """Raise if rounding decides a closed form's evidence at `values`, or else a `lookup`."""
        for conditional in self.core.conditionals:
            if isinstance(conditional, GaussianConditional):
                conditional.rounding(values, lookup, latents)

    def is_stale(self, values: Sequence[Any]) -> bool:
        """True if the cached plan no longer fits the inputs, or has grown too large to keep."""
        if self.model.guards and not self.model.holds_for(values):
            return True
        if self.windows and self.windows != self.first_states(self.discrete, values):
            return True
        return any(layout.is_overgrown for _, layout in self._layouts)


def plan(problem: ModelProblem, planning: Planning, validate: bool = True) -> Design:
    """The design of `problem`, from its cache if one there fits.

    Invalid inputs would mislead the planner, so it refuses them unless they need not `validate`.
    """

    def build() -> Design:
        if planning.or_sampled and not planning.varying:
            return _summed_or_sampled(problem, planning._replace(or_sampled=False), validate)
        if validate:
            problem.check_inputs()
        try:
            with limited_to(planning.memory):
                return design_for(problem.model.draft(problem.values), problem.values, planning)
        except _BeyondReach:
            if not planning.or_global:
                raise
        return plan(problem, Planning(planning.memory), validate=False)

    return problem.plan(planning, build)


def _summed_or_sampled(problem: ModelProblem, planning: Planning, validate: bool) -> Design:
    """The design that sums all finite latents, unless that is too large or far more work."""
    sampling, values = Planning(planning.memory, or_sampled=True), problem.values
    draft = problem.model.draft
    try:
        summed = plan(problem, planning, validate)
    except TooLarge as error:
        if all(is_discrete(site) for site in problem.model.sites if site.latent is not None):
            raise
        return _sampled(draft(values), values, sampling, error)
    if summed.core.continuous and summed.discrete:
        layout = summed.layout(summed.first_states(summed.discrete, values))
        if blocks := (spikes := _spikes(layout)) + _too_wide(layout):
            with suppress(TooLarge):
                other = _sampled(draft(values), values, sampling, Entangled("", blocks))
                return other if spikes or _sweep_cells(other, values) < 8 * layout.cells else summed
    return summed


def can_sum(problem: ModelProblem, planning: Planning) -> bool:
    """Whether a `planning` that samples no finite latents has an affordable design."""
    try:
        design = plan(problem, planning)
    except TooLarge:
        return False
    states = design.first_states(design.discrete, problem.values)
    return design.layout(states).cells < _AFFORDABLE_SUM


def _spikes(layout: Layout) -> list[Block]:
    """The finite blocks that switch a global plate between widths too unlike for one step size."""
    core, found = layout.core, []
    for site in (s for s in layout.global_sites if math.prod(batch_shape(s)) > _WIDE_SLOTS):
        spread = core.coordinates(site).spread
        for own in (s for s in layout.states if s.latent in core.reads(spread)):
            first, last = (core.in_state(spread, own, layout.states[own][i]) for i in (0, -1))
            if np.any(np.maximum(first, last) > _SPIKE * np.minimum(first, last)):
                found += layout.blocks_of[own]
    return found


def _too_wide(layout: Layout) -> list[Block]:
    """The finite blocks of which a table reads many entries at once, if that makes rows dear."""
    finite = {block for site in layout.states for block in layout.blocks_of[site]}
    scopes = ([s.block for s in table.slots if s.block in finite] for table in layout.tables)
    is_dear = layout.cells > _DEAR_SUM[layout.dimension > 4]
    return [block for scope in scopes if is_dear and len(scope) > _WIDE_SLOTS for block in scope]


@building()
def _sampled(model: Model, values: Sequence[Any], planning: Planning, error: TooLarge) -> Design:
    """The design that samples the finite latents which `error` names, and any others it must."""
    core = Core(model, closed_forms=False)
    plain = [site for site in core.sites if is_discrete(site) and not site.law.event_ndim]
    plain = [site for site in plain if site.time_axis is None and not site.observed]
    spans = Design(core, planning).spans(_owners(plain, getattr(error, "blocks", ())))
    if not (sites := [replace(s, sampled=x.whole) for s, x in spans.items() if x.whole]):
        raise error
    model = _with_sites(model, sites)
    try:
        with limited_to(planning.memory):
            design = design_for(model, values, planning)
            core = design.core
            if _sweep_cells(design, values) * core.closed_entries > _CLOSED_SWEEP:
                skip = {s.latent for c in core.conditionals if c.is_optional for s in c.sites}
                design = design_for(model, values, planning, skip)
    except TooLarge as other:
        return _sampled(model, values, planning, other)
    if wide := _too_wide(design.layout(design.first_states(design.discrete, values))):
        with suppress(TooLarge):
            return _sampled(model, values, planning, Entangled("", wide))
    if _moves(design) > _MOST_MOVES or _sweep_cells(design, values) > _SWEEP_CELLS:
        raise TooLarge(
            f"The {_dimension(design.core, design.sampled)} entries of {sites[0].name!r} are tied "
            "together in too many joint states to sum, and are too much work to sample one by one. "
            "Let each density read fewer of them, or use continuous weights in their place, "
            "such as those of a horseshoe prior."
        )
    return design


def _moves(design: Design) -> int:
    return sum(_dimension(design.core, [site]) * (len(site.sampled) - 1) for site in design.sampled)


def _sweep_cells(design: Design, values: Sequence[Any]) -> float:
    return _moves(design) * design.layout(design.first_states(design.discrete, values)).cells


def _with_sites(model: Model, sites: Iterable[Site]) -> Model:
    """`model` with `sites` in place of those that have their latents."""
    new = {site.latent: site for site in sites}
    return replace(model, sites=[new.get(s.latent, s) for s in model.sites]) if new else model


@building()
def design_for(
    model: Model, values: Sequence[Any], planning: Planning, skip: Collection[Variable] = ()
) -> Design:
    """A new design on the draft `model`, whose first layout fits in memory.

    The latents in `skip` get no closed form.
    """
    if planning.continuous == "local":
        return Design(Core(model, planning.closed_forms, whole=True), planning)
    split = planning.continuous == "split"
    first_global = _obviously_global if split else lambda core: core.continuous
    core = Core(model, planning.closed_forms, skip)
    if planning.untied and _has_optional_closed_form(core):
        core = _without_last_closed_form(core)
    chosen = first_global(core)
    if _has_optional_closed_form(core) and _dimension(core, chosen) > _ALL_GLOBAL and split:
        # Summing out a common mean ties together latents that were independent given it.
        other = _without_last_closed_form(core)
        if _dimension(other, fewer := first_global(other)) < _dimension(core, chosen):
            core, chosen = other, fewer
    while True:
        if planning.continuous == "refused" and core.continuous:
            raise ModelError(
                f"{core.continuous[0].name!r} is continuous and has no closed form here, so there "
                "is no exact answer. Use Auto(), which puts it on a lattice of particles."
            )
        if split:
            _check_reach(core, chosen)
        design = Design(core, planning, chosen)
        try:
            states = design.first_states(design.discrete, values)
            layout = design.layout(states)
            if not (culprits := _awkward(layout)):
                if planning.thinned:
                    design.thinning = _THINNING.get(layout.local_axes, 1)
                if core.skip or first_global(core) != core.continuous:
                    design.windows = states
                return _cheaper(design, layout, values) or design
        except TooLarge as error:
            culprits = _owners(design.local, getattr(error, "blocks", ()))
            if not culprits or _dimension(core, [*chosen, _smallest(core, culprits)]) > MAX_GLOBAL:
                if not _has_optional_closed_form(core):
                    _check_reach(core, [*chosen, *culprits] if split else [])
                    raise
                # A closed form can tie together the plate of latents that it depends on.
                core = _without_last_closed_form(core)
                chosen = first_global(core)
                continue
        chosen = [s for s in core.continuous if s in chosen or s is _smallest(core, culprits)]


def _cheaper(design: Design, layout: Layout, values: Sequence[Any]) -> Design | None:
    """The design without a small closed form that each state of a finite latent solves anew."""
    core = design.core
    is_small = _has_optional_closed_form(core) and core.closed_entries <= _ALL_GLOBAL
    if is_small and core.continuous and design.discrete and layout.cells > _ROW_CELLS / 1000:
        with suppress(TooLarge):
            skip = _without_last_closed_form(core).skip
            other = design_for(core.model, values, design.planning, skip)
            if 10 * other.layout(other.first_states(other.discrete, values)).cells < layout.cells:
                return other
    return None


def _owners(sites: Iterable[Site], blocks: Iterable[Block]) -> list[Site]:
    """Those of `sites` that `blocks` belong to, by the names that `blocks_for` gives."""
    names = {name for block in blocks for name in (block.name, block.name.rpartition("[")[0])}
    return [site for site in sites if site.name in names]


def _has_optional_closed_form(core: Core) -> bool:
    return bool(core.conditionals) and core.conditionals[-1].is_optional


def _without_last_closed_form(core: Core) -> Core:
    return Core(core.model, True, core.skip | {s.latent for s in core.conditionals[-1].sites})


def _dimension(core: Core, sites: Iterable[Site]) -> int:
    return sum(math.prod(core.coordinates(site).free.type.shape) for site in sites)


def _smallest(core: Core, sites: Sequence[Site]) -> Site:
    return min(sites, key=lambda site: _dimension(core, [site]))


def _check_reach(core: Core, chosen: Sequence[Site]) -> None:
    if (dimension := _dimension(core, chosen)) > MAX_GLOBAL:
        largest = max(chosen, key=lambda site: _dimension(core, [site]))
        raise _BeyondReach(
            f"{largest.name!r} and the latents tied to it make {dimension} continuous dimensions "
            f"without a closed form or a plate to split them, and particles reach {MAX_GLOBAL} at "
            "most. Use `infer` with Auto(), or hand `log_density` to a gradient sampler."
        )


def _obviously_global(core: Core) -> list[Site]:
    """The latents outside plates, except those that form a thin graph, such as named steps."""
    single = [site for site in core.continuous if math.prod(batch_shape(site)) == 1]
    single = [site for site in single if site not in core.chained]
    if _dimension(core, single) <= _ALL_GLOBAL:
        return single
    chosen = {site for site in single if _dimension(core, [site]) != 1}
    frees = {core.coordinates(site).free: site for site in core.continuous}
    reads = Dependence([*core.site_of, *frees])
    scopes = [{frees.get(v) or core.site_of[v] for v in reads(term)} for term in core.terms]
    candidates = set(single)
    while True:
        neighbours: dict[Site, set[Site]] = {site: set() for site in single if site not in chosen}
        crowded: Counter[Site] = Counter()
        for scope in scopes:
            rest = scope - chosen
            wide = len(rest) > 2 or any(math.prod(batch_shape(site)) > 1 for site in rest)
            for site in rest & candidates:
                neighbours[site] |= rest - {site}
                crowded[site] += wide
        hubs = [site for site, near in neighbours.items() if crowded[site] or len(near) > 2]
        if not hubs or len(chosen) > MAX_GLOBAL:
            return [site for site in single if site in chosen]
        chosen.add(max(hubs, key=lambda site: (len(neighbours[site]), crowded[site])))


def _awkward(layout: Layout) -> list[Site]:
    """Local latents that the tables show to be better off as global ones."""
    site_of = {local.block: local.site for local in layout.locals}
    room = MAX_GLOBAL - layout.dimension
    for table in layout.tables:
        blocks = [slot.block for slot in table.slots if slot.block in site_of]
        # Every factor reading the same few entries is a vector of parameters, and no plate.
        fixed = [
            block
            for slot in table.slots
            if (block := slot.block) in site_of and table.count > 0 and np.ptp(slot.entries) == 0
            if blocks.count(block) > 1 or (table.slots[1:] and 1 < block.count <= _ALL_GLOBAL)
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
