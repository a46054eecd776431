"""A design in which identical entries are computed once, for a fit to run on.

Which entries stay depends on the data. Theirs are further inputs, so fresh data reuse the plan.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.backend.shapes import broadcast, compact
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.caches import Memo, Recent
from aeppl_sigma.inference.density.backends import Arrays
from aeppl_sigma.inference.density.coordinates import batch_shape
from aeppl_sigma.inference.density.core import Core, Dependence, is_discrete
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.mesh import Mesh
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.density.twins import Kept, Twins
from aeppl_sigma.model.entries import Entries, Fingerprints, Known, Picker, firsts, mixed, numbered
from aeppl_sigma.model.ir import Examples, Site
from aeppl_sigma.model.laws.patterns import Originals
from aeppl_sigma.model.lifting import tabulate

import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.var import TensorVariable as Tensor

_LEAST_SAVED, _MOST_KEPT = 2000, 0.7
"""Merging must save so many cells of a row, and keep at most this share, to pay for a new plan."""

_ROWS_FOR_GLOBALS = 100
"""A fit with global latents takes about so many times the rows of one without."""

_KEPT_DESIGNS = 8


@dataclass(frozen=True, eq=False)
class Merged:
    """A `design` to fit, for the input `values`, in place of the `original` one.

    Attributes
    ----------
    sources
        For each merged site, the original one and what was kept of it.
    """

    original: Design
    design: Design
    values: Sequence[Any]
    sources: Mapping[Site, tuple[Site, Kept]] = field(default_factory=dict)
    memo: Memo = field(default_factory=Memo)

    def unmerged(self, layout: Layout) -> Layout:
        """The original design's layout with these states, and these particles if they fit."""
        originals = {site: original for site, (original, _) in self.sources.items()}
        states = {originals.get(site, site): own for site, own in layout.states.items()}
        counts = {originals.get(site, site): own for site, own in layout.particles.items()}
        try:
            return self.original.with_particles(states, counts)
        except TooLarge:
            return self.original.layout(states)

    def serves(self, layout: Layout, expressions: Sequence[Tensor]) -> bool:
        """Whether `expressions` read merged latents, and none of their entries two components."""
        own = {b: k.components for s, k in self.sources.values() for b in layout.blocks_of[s]}
        axes = [axis for x in expressions for axis in layout.lifter(x).axes]
        labels = [own.get(block, np.full(block.count, -1)).ravel() for block in layout.blocks]
        of_ids = np.concatenate([*labels, [-1]])
        if any(axis.ids.max(initial=-1) >= len(of_ids) - 1 for axis in axes):
            return False  # a partial result may read any entries
        read = [of_ids[np.maximum(axis.ids, -1)] for axis in axes]
        read = [labels for labels in read if (labels >= 0).any()]
        joins = (((a != b) & (a >= 0) & (b >= 0)).any() for a, b in combinations(read, 2))
        return bool(read) and not any(joins)

    def distinct(self, expressions: Sequence[Tensor]) -> tuple[list[Tensor], np.ndarray]:
        """The distinct entries of `expressions` on merged latents, and where each entry went."""
        model, changes = self.design.model, {}
        for site, (original, kept) in self.sources.items():
            changes[original.latent] = site.value[kept.behind]
        expressions, shape_of = graphs.replace(expressions, changes), model.examples.shape
        unknown = Dependence([*model.inputs, *self.design.core.site_of])
        known = partial(_known, unknown, model.examples)
        prints = mixed(*map(Fingerprints(known, shape_of), expressions))
        first, places = np.unique(firsts(prints.ravel()), return_inverse=True)
        index, pick = np.unravel_index(first, prints.shape or (1,)), Picker(known)
        found = (broadcast(pick(Entries(x, index, 1, shape_of)), first.shape) for x in expressions)
        return list(found), places.reshape(prints.shape)


class UnmergedDensity(Density):
    """The density of an original layout, whose local proposals are those of a `merged` one."""

    def __init__(self, merged: Density, sources: Mapping[Site, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        sites = [local.site for local in merged.layout.locals for _ in ("centre", "spread")]
        self._merged = merged
        flat = {s: numbered(k.copies.shape)[k.behind].ravel() for s, (_, k) in sources.items()}
        self._columns = [flat.get(site, ...) for site in sites]
        if merged.meshes:
            pairs = zip(merged.meshes, self._columns[::2])
            self.meshes = [Mesh(mesh.knots[own], mesh.sizes[own]) for mesh, own in pairs]

    def with_proposals(self, points: Any, nearby: Sequence[Any] = ()) -> Arrays:
        points, *proposals = self._merged.with_proposals(points)
        return [points, *(x[:, own] for x, own in zip(proposals, self._columns))]


def _known(unknown: Dependence, examples: Examples, x: Any) -> Any:
    return None if unknown(x) else examples.value(x)


def merge(design: Design, values: Sequence[Any]) -> Merged:
    """`design` with its identical entries merged; or as it is, if that would gain little."""
    if not design.core.continuous:
        # An exact sum takes no longer than a search for twins.
        return Merged(design, design, values)
    _, found = design.core.memo(("merged", design), partial(Recent, 1))(
        lambda last: all(map(partial(np.array_equal, equal_nan=True), last[0], values)),
        lambda: (values, _merged(design, values)),
    )
    return found or Merged(design, design, values)


def _first_layout(design: Design, values: Sequence[Any]) -> Layout:
    return design.layout(design.first_states(design.discrete, values))


def _merged(design: Design, values: Sequence[Any]) -> Merged | None:
    core, layout, shape_of = design.core, _first_layout(design, values), design.model.examples.shape
    if layout.partials:
        return None
    frees = (core.coordinates(site).free for site in core.continuous)
    unknown = core.memo("unknown", lambda: Dependence([*core.site_of, *frees]))
    lifted = {term: layout.lifter(term) for term in core.terms if unknown(term)}
    work = {term: x.points * math.prod(x.shape) for term, x in lifted.items()}
    least = _LEAST_SAVED * (1 if design.global_sites else _ROWS_FOR_GLOBALS)
    if sum(work.values()) < least:
        return None
    known = partial(_known, unknown, Examples(dict(zip(core.model.inputs, values))))
    fingerprints = Fingerprints(known, shape_of)
    terms = [x for x in work if lifted[x].axes or fingerprints.may_repeat(x)]
    blocks = {site: own[0] for site, own in layout.blocks_of.items() if own and not site.observed}
    plates = [site for site, block in blocks.items() if block.count > 1 and block.size > 1]

    if not plates and not terms:
        return None

    def attempt(fewest: int) -> tuple[float, Twins, dict[Any, Kept]]:
        sites = [site for site in plates if blocks[site].count >= fewest]
        twins = core.memo(("twins", *sites, *terms), lambda: Twins(core, sites, terms))
        kept = twins.kept(Fingerprints(known, shape_of))
        shares = {x: kept[x].copies.size / max(math.prod(shape_of(x)), 1) for x in terms}
        return sum(work[x] * (1 - share) for x, share in shares.items()), twins, kept

    # Groups that differ may have twins within them, given the latents of each group.
    counts = sorted({blocks[site].count for site in plates}) or [0]
    saved, twins, kept = max(map(attempt, counts[:1] + counts[1:][-1:]), key=lambda found: found[0])
    if saved < max(least, (1 - _MOST_KEPT) * sum(work.values())):
        return None

    new = _Reduction(core, values, known, twins.reads, kept)
    all_values = [*values, *new.inputs.values()]
    old, small = core.memo(("reductions", design), partial(Recent, _KEPT_DESIGNS))(
        lambda plan: new.is_same(plan[0]) and not (plan[1] and plan[1].is_stale(all_values)),
        lambda: (new, new.planned(design, all_values, layout.cells)),
    )
    sources = {merged: (site, kept[site]) for site, merged in old.sites.items()}
    return small and Merged(design, small, all_values, sources)


class _Reduction(Picker):
    """The `core` of the entries that are `kept`.

    Its `terms` and `sites` are theirs. Its model also has the original sites, as closed forms and
    predictions read those.

    Attributes
    ----------
    inputs
        The new ones, with their values.
    sites
        What has become of each local site.
    """

    def __init__(
        self, old: Core, values: Sequence[Any], known: Known, reads: Dependence, kept: Mapping
    ) -> None:
        super().__init__(known)
        self._reads, self._shape = reads, old.model.examples.shape
        self.inputs: dict[Tensor, np.ndarray] = {}
        self._latents: dict[Any, tuple[Tensor, Any]] = {}
        model, local = old.model.draft(values), [site for site in old.sites if site in kept]
        for site in local:
            plate, example = kept[site].copies.shape, model.examples.value(site.latent)
            latent = placeholder(
                plate + example.shape[len(batch_shape(site)) :], example.dtype.name
            )
            model.examples.values[latent] = example[kept[site].index]
            self._latents[site.latent] = latent, kept[site].behind
        self.sites = {site: self._site(site, kept[site]) for site in local}

        both = (x for site in model.sites for x in (site, self.sites.get(site)) if x)
        model = replace(model, inputs=list(model.inputs), sites=list(both))
        model.examples.values |= self.inputs
        core = self.core = old.with_sites(model, self.sites)
        for site, new in self.sites.items():
            if not is_discrete(site):
                free = core.coordinates(new).free
                self._latents[old.coordinates(site).free] = free, self._latents[site.latent][1]
        terms = [x for x in old.terms if known(x) is None]
        self._kept = [kept.get(x) for x in terms]
        rest = sum(np.sum(known(x), dtype=float) for x in old.terms if x not in terms)
        core.terms = [*map(self._term, terms, self._kept), self._input(rest)]
        model.examples.values |= self.inputs
        model.inputs.extend(self.inputs)

    def _input(self, value: Any, dtype: str | None = None) -> Tensor:
        x = placeholder(np.shape(value), dtype or float_dtype())
        self.inputs[x] = np.array(value, x.dtype)
        return x

    def leaf(self, entries: Entries) -> Tensor | None:
        x = entries.x
        if x in self._latents:
            latent, places = self._latents[x]
            plate, event = entries.index[: places[0].ndim], entries.index[places[0].ndim :]
            return entries.of(latent, [*(compact(own[plate]) for own in places), *event]).gathered()
        found: Any = None if self._reads(x) else super().leaf(entries)
        is_whole = isinstance(x, Constant) and math.prod(entries.shape) == np.size(x.data)
        is_data = isinstance(found, Constant) and not is_whole
        return self._input(found.data, found.dtype) if is_data else found

    def _site(self, site: Site, kept: Kept) -> Site:
        plate = Entries(placeholder(batch_shape(site)), kept.index, kept.copies.ndim, self._shape)
        wanted = map(plate.with_events, site.law.params, site.law.param_ndims)
        params = (broadcast(self(x), x.shape[plate.ndim :]) for x in wanted)
        law, latent = site.law.with_params(tuple(params)), self._latents[site.latent][0]
        copies = self._input(kept.copies.ravel())
        return Site(site.name, law, latent, latent, time_axis=site.time_axis, copies=copies)

    def _term(self, term: Tensor, kept: Kept | None) -> Tensor:
        repeats = kept and (kept.copies > 1).any()
        if kept is None or not (repeats or self._reads(term)):
            return term
        entries = Entries(term, kept.index, kept.copies.ndim, self._shape)
        term = broadcast(self(entries), entries.shape)
        return term * self._input(kept.copies) if repeats else term

    @property
    def _leaves(self) -> list[Tensor]:
        return [*self.inputs, *(latent for latent, _ in self._latents.values())]

    @property
    def _outputs(self) -> list[Tensor]:
        return [*self.core.terms, *(x for site in self.sites.values() for x in site.law.params)]

    def is_same(self, other: "_Reduction") -> bool:
        """Whether the graphs of both agree, whatever the values of their `inputs`."""
        ours, theirs = ([x.type for x in (*own._leaves, *own._outputs)] for own in (self, other))
        first = Originals()
        first.update(zip(self._leaves, other._leaves))
        pairs = zip(self._outputs, other._outputs)
        return ours == theirs and all(first(a.copy()) is first(b.copy()) for a, b in pairs)

    def planned(self, design: Design, values: Sequence[Any], cells: float) -> Design | None:
        """`design` on the new core, if that counts each factor once and takes fewer `cells`."""
        if self._reads(*self._outputs):
            return None
        design = replace(design, core=self.core, windows=None)
        try:
            if (layout := _first_layout(design, values)).cells > cells:
                return None
        except TooLarge:
            return None
        # A local factor gets its copies from the latents, but lifting may find that it reads none.
        for term, kept in zip(self.core.terms, self._kept):
            for members, table in tabulate(layout.lifter(term), layout.lifter.numbering):
                is_local = any(slot.block.copies is not None for slot in table.slots)
                if kept and (np.ravel(kept.is_local)[members] != is_local).any():
                    return None
        return design
