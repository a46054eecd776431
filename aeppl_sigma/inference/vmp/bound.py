"""The lower bound on a model's log evidence, as tables over its finite latents."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import as_float, leaves, placeholder
from aeppl_sigma.backend.shapes import padded, with_ndim
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.graph.tables import Block, Table
from aeppl_sigma.inference.density.core import Core, is_discrete, summands
from aeppl_sigma.inference.density.states import bind_states, spans_of
from aeppl_sigma.inference.elimination import Elimination, eliminate
from aeppl_sigma.inference.vmp.covariances import covariance_of, normal_groups
from aeppl_sigma.inference.vmp.densities import Densities
from aeppl_sigma.inference.vmp.groups import Conjugate, Factorised, Group, take
from aeppl_sigma.inference.vmp.pairs import Pairs
from aeppl_sigma.inference.vmp.polynomials import NotConjugate, terms_of
from aeppl_sigma.inference.vmp.starts import features_of
from aeppl_sigma.model.closed_forms.selection import is_gaussian
from aeppl_sigma.model.ir import Model, Site
from aeppl_sigma.model.laws.exponential import ConjugatePrior
from aeppl_sigma.model.laws.family import Family
from aeppl_sigma.model.laws.special import or_impossible
from aeppl_sigma.model.lifting import Lifted, Lifter, factor_tables
from aeppl_sigma.model.lifting.lifted import Axis

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor

_BYTES_PER_CELL = 24

_CHEAP_BYTES, _BYTES_PER_TABLE_CELL = 1e8, 500
"""What the exact sum over the finite latents may take, before some of them are factorised."""


@contextmanager
def _factor(name: str) -> Iterator[None]:
    try:
        yield
    except NotConjugate as error:
        raise ModelError(
            f"VMP cannot handle the factor of {name!r}: {error}. Try Auto() or EP()."
        ) from None


class Bound:
    """The expected log joint density, which the entropies of the `groups` make a bound.

    The finite latents stay jointly dependent, and are summed out exactly, if that is affordable.

    Attributes
    ----------
    factors
        By name, the tables of each factor's expected log density. They read the model's `inputs`,
        and the `statistics` of the groups.
    states, blocks_of
        For each finite latent's site.
    features
        For some blocks, a row of data for each entry.
    pairs
        For some blocks, a quicker way to sum them.
    """

    def __init__(self, model: Model, memory: float) -> None:
        core, self.inputs = Core(model, closed_forms=False), model.inputs
        lifter = Lifter(model, limit := memory / _BYTES_PER_CELL)
        normal_sites = self._read_latents(core, lifter)
        densities = Densities(core, {group.latent: group for group in self.conjugates}, lifter)
        terms: dict[str, list[Tensor]] = {}
        for site in core.reduced.sites:
            with _factor(site.name):
                terms[site.name] = [densities.of_site(site)]
        for term in model.terms:
            with _factor(term.name):
                known = densities.require_known(term.log_values, "potential")
                terms.setdefault(term.name, []).extend(map(or_impossible, summands(known)))
        self.cells = self._bind_covariances(normal_sites, densities, lifter, limit)
        self._scale_starts(core)
        self.blocks = lifter.numbering.blocks
        self.factors = {
            name: [table for x in own for table in factor_tables(lifter(x), lifter.numbering)]
            for name, own in terms.items()
        }
        seen = [(s, lifter(terms[s.name][0])) for s in core.reduced.sites if s.observed]
        self.features = features_of(seen, lifter.numbering, model.examples)
        shape = model.examples.shape
        self.cells += sum(t.count * math.prod(s.block.size for s in t.slots) for t in self.tables)
        self.cells += sum(math.prod(shape(s.value)) for s, _ in seen if s.law.event_ndim)
        self.memory = min(memory, _CHEAP_BYTES + _BYTES_PER_TABLE_CELL * self.cells)
        self.factorised: list[Factorised] = []
        while not self._can_sum():
            if self.cells > limit:
                name = self.factorised[-1].block.name
                raise TooLarge(f"The factors of {name!r} do not fit in memory. Raise `memory=`.")
        self.groups: list[Group] = [*self.conjugates, *self.normals, *self.factorised]
        tables: dict[Block, list[Table]] = {block: [] for block in self.blocks}
        for table in self.tables:
            for slot in table.slots:
                tables[slot.block].append(table)
        inputs = {x: model.examples.values[x] for x in self.inputs}
        self.pairs = {b: found for b in self.joint if (found := Pairs.of(tables[b], inputs))}

    def _read_latents(self, core: Core, lifter: Lifter) -> list[Site]:
        """Put the finite latents on the lattice, group the conjugate ones, and return the rest."""
        self.states, self.blocks_of, self.conjugates, normals = {}, {}, [], []
        spans = spans_of(core, [site for site in core.sites if is_discrete(site)])
        for site in core.sites:
            prior = site.law.as_conjugate_prior() if isinstance(site.law, Family) else None
            if site in spans and math.isfinite(spans[site].high - spans[site].low):
                self.states[site] = range(int(spans[site].low), int(spans[site].high) + 1)
                self.blocks_of[site] = bind_states(lifter, site, self.states[site])
            elif is_gaussian(site):
                normals.append(site)
            elif isinstance(prior, ConjugatePrior) and not site.observed:
                self.conjugates.append(Conjugate(site, prior, core.model.examples))
            else:
                with _factor(site.name):
                    raise NotConjugate(f"a latent {site.law.family} has no conjugate messages")
        return normals

    def _bind_covariances(
        self, sites: list[Site], densities: Densities, lifter: Lifter, limit: float
    ) -> float:
        """Group the normal latents, give `densities` their covariances, and return the cells."""
        sums, examples = {}, lifter.model.examples
        for covariance, (residual, site) in densities.covariances.items():
            with _factor(site.name):
                latents = densities.unknowns(residual)
                sums[covariance] = terms_of(lifter(residual).value, latents, examples)
        self.normals = normal_groups(sites, list(sums.values()), limit)
        group_of = {latent: group for group in self.normals for latent in group.columns}
        for covariance, (residual, _) in densities.covariances.items():
            axes = tuple(Axis(a.size, padded(a.ids, 0, 1)) for a in lifter(residual).axes)
            value = covariance_of(sums[covariance], group_of, limit)
            value = with_ndim(value, 1 + len(axes) + covariance.ndim)
            lifter.bind(covariance, Lifted(value, covariance.type.shape, axes))
        cells = sum(math.prod(x.type.shape) * term.width**2 for x in sums for term in sums[x])
        return cells + sum(group.cholesky.stored for group in self.normals)

    def _scale_starts(self, core: Core) -> None:
        """A product starts at the scale of its priors, with their parents at typical values."""
        typical = {x: core.model.examples.values[x] for x in (*self.inputs, *core.site_of)}
        for own in (own for own in self.conjugates if own.kind.kernel == "gamma"):
            centre = np.exp(value_of(own.site.law.guess()[0], typical))
            typical[own.latent] = np.broadcast_to(centre, own.latent.type.shape)
        for group in (group for group in self.normals if group.is_multiplied):
            group.spread = float(np.median(value_of(group.sites[0].law.guess()[1], typical)))

    @property
    def tables(self) -> list[Table]:
        """Those of all the factors."""
        return [table for own in self.factors.values() for table in own]

    def _can_sum(self) -> bool:
        """Plan to sum the blocks out. If that is too costly, factorise some, and return False."""
        probs = {group.block: group.statistics[0] for group in self.factorised}
        self.joint = [block for block in self.blocks if block not in probs]
        self.averaged = {table: averaged(table, probs) for table in self.tables}
        try:
            self.elimination: Elimination = eliminate(
                self.joint, self.averaged.values(), self.memory
            )
        except TooLarge as error:
            if not self.joint:
                raise
            culprits = [b for b in self.joint if b in getattr(error, "blocks", ())] or self.joint
            # A chain is the last to be given up.
            chains = {
                s.block for t in self.tables for s in t.slots[1:] if s.block is t.slots[0].block
            }
            self.factorised.append(Factorised(min(culprits, key=lambda b: (b in chains, b.count))))
            return False
        return True

    @cached_property
    def log_partition(self) -> Tensor:
        """The expected log joint density, with the blocks that stay joint summed out."""
        blocks = [block for block in self.joint if block not in self.pairs]
        tables = [self.averaged[table] for table in self._unpaired]
        rest = eliminate(blocks, tables, self.memory) if self.pairs else self.elimination
        return sum((own.log_partition for own in self.pairs.values()), rest.log_partition.sum())

    @property
    def _unpaired(self) -> list[Table]:
        paired = {table for own in self.pairs.values() for table in own.tables}
        return [table for table in self.tables if table not in paired]

    def energy(self) -> tuple[Tensor, list[Tensor]]:
        """The expected log joint density at given beliefs about the blocks, and their placeholders.

        Those are each entry's probabilities; or for `pairs`, the expected counts of both tables.
        """
        total, given, probs = as_float(0), [], dict[Block, Tensor]()
        for block in self.blocks:
            if block in self.pairs:
                given += (counts := [rows.type() for rows in self.pairs[block].rows])
                total += sum((x * rows).sum() for x, rows in zip(counts, self.pairs[block].rows))
            else:
                given.append(probs.setdefault(block, placeholder((block.count, block.size))))
        tables = [averaged(table, probs) for table in self._unpaired]
        return total + eliminate([], tables, self.memory).log_partition.sum(), given

    def colours(self) -> list[list[Group]]:
        """Sets of groups that share no factor, and so are updated at once."""
        scopes = [
            set(leaves(self.averaged[t].log_values for t in own)) for own in self.factors.values()
        ]
        colours: list[tuple[list[Group], set[int]]] = []
        for group in self.groups:
            own = {i for i, scope in enumerate(scopes) if not scope.isdisjoint(group.statistics)}
            if not any(own.isdisjoint(taken) for _, taken in colours):
                colours.append(([], set()))
            members, taken = next(colour for colour in colours if own.isdisjoint(colour[1]))
            members.append(group)
            taken |= own
        return [members for members, _ in colours] or [[]]


def averaged(table: Table, probs: Mapping[Block, Tensor]) -> Table:
    """The mean of `table` over the blocks that have `probs`, ``(count, size)``."""
    values, slots = table.log_values, list(table.slots)
    for position, slot in reversed(list(enumerate(table.slots))):
        if slot.block in probs:
            p = padded(
                padded(take(probs[slot.block], slot.entries), position, after=1),
                1,
                len(slots) - 1 - position,
            )
            values = (p * at.switch((p > 0) | (values > -np.inf), values, 0)).sum(2 + position)
            del slots[position]
    return (
        replace(table, slots=tuple(slots), log_values=values)
        if len(slots) < len(table.slots)
        else table
    )
