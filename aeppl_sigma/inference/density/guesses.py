"""Where each latent's prior lies, as a graph: its first proposal, or its first states."""

from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.backend.shapes import broadcast
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.density.backends import Backend
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.core import Core, is_discrete
from aeppl_sigma.inference.density.states import bind_states, spans_of
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import Entangled, Lifted, Lifter, moves
from aeppl_sigma.model.lifting.lifted import Axis

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

_SCENARIOS = 8
"""Where finite parents have too many joint states, they run through their own in step."""

_LATTICE_CELLS = 1e7

Guess = tuple[TensorVariable, TensorVariable]


def prior_guess(
    core: Core, sites: Sequence[Site], values: Sequence[Any], backend: Backend
) -> list[Any]:
    """The centre and the spread of each of `sites` in turn, each an array ``(1, entries)``."""

    def build() -> Any:
        outputs = [x for guess in guesses(core, sites, {}) for x in guess]
        return backend.compile(core.model.inputs, outputs)

    return core.memo((backend, *sites), build)(*values)


def guesses(core: Core, sites: Sequence[Site], known: Mapping[Variable, Lifted]) -> list[Guess]:
    """A centre and a spread for the coordinates or counts of `sites`, each ``(rows, entries)``.

    It covers all states of finite parents. The others sit at their own centres, unless `known`
    gives their coordinates for each row.
    """
    parents = core.ancestors(*(param for site in sites for param in site.law.params))
    finite = [site for site in parents if is_discrete(site)]
    states = {site: span.whole for site, span in spans_of(core, finite).items() if span.whole}
    try:
        return _guesses(core, sites, known, states, _LATTICE_CELLS)
    except Entangled:
        return _guesses(core, sites, known, {}, np.inf)


def _guesses(
    core: Core,
    sites: Sequence[Site],
    known: Mapping[Variable, Lifted],
    states: Mapping[Site, range],
    max_cells: float,
) -> list[Guess]:
    lifter, scenario = Lifter(core.model, max_cells), placeholder(())
    core.model.examples.values[scenario] = as_float(0.5).data
    levels = as_float([(np.arange(_SCENARIOS) + 0.5) / _SCENARIOS])
    axis = Axis(_SCENARIOS, lifter.numbering.add(Block("scenario", (), _SCENARIOS)))
    lifter.bind(scenario, Lifted(levels, (), (axis,)))
    for variable, lifted in known.items():
        lifter.bind(variable, lifted)

    placed: set[Variable] = set()

    def lift(expression: TensorVariable, shape: tuple[int, ...]) -> Lifted:
        # A chain reads itself, for which any valid value will do.
        examples = core.model.examples
        cycle = {v: constant(examples.value(v)) for v in core.reads(expression) - placed}
        x = lifter(graphs.replace([expression], cycle)[0]).with_ndim(len(shape))
        return Lifted(x.value, shape, x.axes)

    found: dict[Site, tuple[Lifted, ...]] = {}
    for site in core.ancestors(*(site.latent for site in sites)):
        shape = latent_shape(site)
        if site in states:
            bind_states(lifter, site, states[site])
            placed.add(site.latent)
            continue
        if is_discrete(site):
            centre, spread, value = _count_guess(site, scenario)
            found[site] = lift(centre, shape), lift(spread, shape)
        else:
            own = core.coordinates(site)
            value = own.value
            if own.free not in known:
                found[site] = tuple(lift(x, own.free.type.shape) for x in (own.centre, own.spread))
                lifter.bind(own.free, found[site][0])
        lifter.bind(site.latent, lift(value, shape))
        placed.add(site.latent)
    return [_envelope(*found[site]) for site in sites]


def _count_guess(site: Site, scenario: TensorVariable) -> tuple[TensorVariable, ...]:
    """The centre and spread of a discrete latent, and its value in a scenario."""
    (centre, spread), support = site.law.guess(), site.law.support()
    value = at.floor(centre)
    if support.lower is not None and support.upper is not None:
        states = support.upper - support.lower + 1
        spanned = support.lower + at.floor(states * scenario)
        value = at.switch(states <= 4 * _SCENARIOS, spanned, value)
    results = [centre, spread, at.cast(value, "int64")]
    if site.observed:
        results = [at.alloc(x, *site.value.shape)[site.gaps] if x.ndim else x for x in results]
    return tuple(results)


def _envelope(centre: Lifted, spread: Lifted) -> Guess:
    """One centre and spread that cover the whole lattice."""
    count = int(np.prod(centre.shape))
    middle, width = (moves.reshape(x, (count,)).value for x in (centre, spread))
    if spread.axes:
        width = width.max(list(range(1, spread.lead)))
    if lattice := list(range(1, centre.lead)):
        high, low = middle.max(lattice), middle.min(lattice)
        middle, width = (high + low) / 2, width + (high - low) / 2
    return broadcast(as_float(middle), (1, count)), broadcast(as_float(width), (1, count))
