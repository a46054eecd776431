"""Checks the fit of the local latents by a route that does not start from it.

A proposal with one centre and one spread settles on the first mode that it meets. So a few rows are
summed on a far wider and finer lattice. If a belief shows another peak there, the lattice zooms in
on all that may have mass. Meshes replace a fit that cannot resolve what then shows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any

from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.density.density import Density, power_of_two
from aeppl_sigma.inference.density.grids import LOCAL_LAW
from aeppl_sigma.inference.density.layout import Layout, Local
from aeppl_sigma.inference.density.mesh import Mesh, batches, graded
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.memory import require_room_for_fit
from aeppl_sigma.inference.particles import tuning

import numpy as np


@dataclass(frozen=True)
class Profile:
    """One local's log `beliefs` ``(rows, count, size)`` at the `nodes` of a `mesh`.

    Attributes
    ----------
    log_widths
        The cell of each node.
    tied
        Over how many entries the loss of a coarse mesh adds up: a chain's length.
    """

    mesh: Mesh
    nodes: np.ndarray
    log_widths: np.ndarray
    beliefs: np.ndarray
    tied: int

    def parts(self, *others: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """A few entries at a time, also of `others`, so what is derived takes little memory."""
        for own in batches(len(self.nodes), self.beliefs[:, 0].size):
            arrays = self.nodes[own], self.log_widths[own], self.beliefs[:, own]
            nodes, log_widths, beliefs = (np.asarray(x, float) for x in arrays)
            part = Profile(self.mesh[own], nodes, log_widths, beliefs, self.tied)
            yield part, *(x[:, own] for x in others)

    @cached_property
    def widths(self) -> np.ndarray:
        return np.exp(self.log_widths)

    @cached_property
    def _rises(self) -> np.ndarray:
        """How the log density changes into each node, and out of the last."""
        return np.diff(self.beliefs - self.log_widths, prepend=np.nan, append=np.nan)

    @cached_property
    def peaks(self) -> np.ndarray:
        """Each maximum's height over its neighbours, if a finer mesh may find mass there; or -1."""
        into, out = self._rises[..., :-1], self._rises[..., 1:]
        heights = np.minimum(into - out, 1e6)
        may_matter = self.beliefs + (self.tied + 3) * heights > -tuning.NEGLIGIBLE_MODE
        return np.where((into > 0) & (out <= 0) & may_matter, heights, -1)

    @property
    def has_edge(self) -> bool:
        """Whether a node with mass lies beside an impossible one."""
        is_cut = np.isinf(self._rises[..., :-1]) | np.isinf(self._rises[..., 1:])
        return bool((self.beliefs[is_cut] > -tuning.NEGLIGIBLE_MODE).any())

    @cached_property
    def masses(self) -> np.ndarray:
        """Each node's share of the mass and of the variance, in equal parts."""
        masses = np.exp(self.beliefs)
        squares = masses * (self.nodes - (masses * self.nodes).sum(-1, keepdims=True)) ** 2
        return (masses + squares / (squares.sum(-1, keepdims=True) + 1e-300)) / 2

    @cached_property
    def _bends(self) -> np.ndarray:
        """Each cell in units of the length over which the density changes, as far as that shows."""
        slopes = self._rises / np.diff(self.nodes, prepend=np.nan, append=np.nan)
        return np.fmin(np.sqrt(abs(np.diff(slopes)) * self.widths), 4) + self.masses

    def missed_by(self, centre: np.ndarray, spread: np.ndarray, size: int) -> float:
        """The most mass of an entry that lies where this proposal's `size` nodes are too sparse."""
        centre, spread = centre[..., None], spread[..., None]
        spacing = spread / size * np.exp(-LOCAL_LAW.log_density((self.nodes - centre) / spread))
        is_sparse = spacing > 1.5 * graded(self.nodes, self.widths / self._bends)
        return (self.masses * is_sparse).sum(-1).mean(0).max(initial=0)

    def refined(self, zoom: bool) -> Mesh:
        """A mesh for the mass in all rows; and to `zoom` in, for sharp peaks that may hide more."""
        return Mesh.joined(part._refined(zoom) for (part,) in self.parts())

    def _refined(self, zoom: bool) -> Mesh:
        # The cube root gives small modes and tails more than their share.
        cells = np.cbrt(self.masses * self._bends**2).mean(0)
        if zoom:
            sharp = self.peaks.max(0) > tuning.SHARP_PEAK
            # A path needs a node at every step, so entries also look where their peers have peaks.
            peers = np.sort(self.nodes[sharp])
            low, high = (peers.searchsorted(self.nodes + x * self.widths) for x in (-0.5, 0.5))
            cells += sharp + np.minimum(2 * (high - low) / len(sharp), 1)
        ends = self.mesh.knots[:, [0, -1]]
        knots = np.concatenate([ends[:, :1], self.nodes, ends[:, 1:]], 1)
        old, new = (
            Mesh(knots, graded(knots, np.pad(x, [(0, 0), (1, 1)], constant_values=np.inf)))
            for x in (self.widths, self.widths / (cells + 1e-30))
        )
        return new.blended(old, 0.5 if zoom else 0.15)


def survey(
    design: Design, density: Density, points: np.ndarray, rng: np.random.Generator
) -> Sequence[Mesh] | None:
    """A mesh for each local that serves the rows `points`, unless their fitted proposals do.

    A `density` that has meshes gets better ones.
    """
    layout, meshes = density.layout, density.meshes
    if not all(local.block.count for local in layout.locals):
        return None
    with np.errstate(all="ignore"):
        if meshes is None:
            fits = density.with_proposals(points)[1:]
            pairs = zip(*(x[i::2] for x in (density.with_priors(points)[1:], fits) for i in (0, 1)))
            meshes = [
                Mesh.joined(_wide(*(x[:, i] for x in own)) for i in batches(own[0].shape[1], 48))
                for own in pairs
            ]
            work = max(tuning.SURVEY_WORK, tuning.SURVEY_ROWS * layout.cells * len(points))
            found = _profiles(design, density, points, meshes, work, rng)
            parts = (own for x, *fit in zip(found, fits[::2], fits[1::2]) for own in x.parts(*fit))
            if not any(starmap(_is_suspect, parts)):
                return None
            meshes = [x.refined(zoom=True) for x in found]
        work = max(tuning.ZOOM_WORK, tuning.SURVEY_ROWS * layout.cells * len(points))
        for _ in range(tuning.ZOOMS):
            if not (found := _profiles(design, density, points, meshes, work, rng)):
                return density.meshes
            pieces = (part for x in found for (part,) in x.parts())
            if not any(x.has_edge or (x.peaks > tuning.SHARP_PEAK).any() for x in pieces):
                break
            meshes = [x.refined(zoom=True) for x in found]
        if density.meshes is None:
            missed = (
                part.missed_by(centre, spread, 2 * local.block.size)
                for local, x, *fit in zip(layout.locals, found, fits[::2], fits[1::2])
                for part, centre, spread in x.parts(*fit)
            )
            if max(missed) < tuning.MISSED:
                return None
        return [x.refined(zoom=False) for x in found]


def _is_suspect(profile: Profile, centre: np.ndarray, spread: np.ndarray) -> bool:
    """True if an entry has several peaks, one far from its fit, or a constraint beside mass."""
    peaks = profile.peaks >= 0
    is_far = abs(profile.nodes - centre[..., None]) > 4 * spread[..., None] + profile.widths
    return bool((peaks.sum(-1) > 1).any() or (peaks & is_far).any() or profile.has_edge)


def _wide(*priors_and_fits: np.ndarray) -> Mesh:
    """Cells that grow with the distance from the prior's centre; and the same around the fit."""
    prior, spread, centre, width = (np.median(x, 0)[:, None] for x in priors_and_fits)
    width = np.maximum(np.hypot(width, priors_and_fits[2].std(0)[:, None]), 1e-15 * abs(centre))
    reach = tuning.SURVEY_REACH * spread + 2 * abs(centre - prior).max(initial=0)
    # Under a vague prior, values near its centre are still the likeliest.
    parts = (prior, np.minimum(spread, 1), reach), (centre, width, 10 * width)
    steps = np.linspace(-1, 1, 24)
    knots = [c + unit * np.sinh(steps * np.arcsinh(100 * reach / unit)) for c, unit, _ in parts]
    both = np.sort(np.concatenate(knots, 1))
    wide, near = (
        Mesh(both, np.hypot(unit, both - c) * np.hypot(far, both - c)) for c, unit, far in parts
    )
    return wide.blended(near, 0.25)


def _finer(design: Design, layout: Layout, work: float) -> Layout:
    """The layout with as many more particles as `work` pays for in one row."""
    sizes = [(local.block.size, local.block.count) for local in layout.locals]
    nodes = sum(size * count for size, count in sizes)
    factor = min((work / layout.cells) ** (1 / layout.local_axes), work / tuning.NODE_CELLS / nodes)
    factor = max(factor, 8 if layout.local_axes == 1 else 2)
    factor = power_of_two(min(factor, tuning.MAX_LOCAL_PARTICLES / max(sizes)[0]))
    return design.with_particles(
        layout.states, {s: factor * n for s, n in layout.particles.items()}
    )


def require_room_for_particles(layout: Layout, copies: float = tuning.PARTICLE_COPIES) -> None:
    """Raise `TooLarge` unless so many numbers fit for each particle of the local latents."""
    count = sum(local.block.size * local.block.count for local in layout.locals)
    require_room_for_fit("The particles of the local latents", copies * count, layout.memory)


def _profiles(
    design: Design,
    density: Density,
    points: np.ndarray,
    meshes: Sequence[Mesh],
    work: float,
    rng: np.random.Generator,
) -> list[Profile]:
    """The beliefs on `meshes` in those rows that are possible. There may be no such rows."""
    try:
        layout = _finer(design, density.layout, work / len(points))
        fine = Density(layout, density.values, density.backend, meshes=meshes)
        total, outline = layout.elimination.log_partition, layout.elimination.log_outline
        program = fine.program(
            "survey", lambda: [total, *(outline(x.block) for x in layout.locals)]
        )
    except TooLarge:
        return []
    require_room_for_particles(layout, tuning.SURVEY_COPIES + len(points))
    grids = fine.new_grids(rng)
    totals, *beliefs = fine.each_row(program, fine.with_proposals(points), grids)
    density.work, possible = density.work + fine.work, np.isfinite(totals)

    def profile(local: Local, mesh: Mesh, grid: Sequence[np.ndarray], own: np.ndarray) -> Profile:
        tied = local.block.count if local.site in layout.core.chained else 1
        return Profile(mesh, grid[0], grid[1], own[possible], tied)

    return list(map(profile, layout.locals, meshes, grids, beliefs)) if possible.any() else []
