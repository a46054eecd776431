"""A quick search of the latents' supports for values that fail a check, whatever their weight."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.core import Core, Dependence, is_discrete, summands
from aeppl_sigma.inference.density.planner import Design, Planning
from aeppl_sigma.inference.density.states import bind_states
from aeppl_sigma.inference.estimates.draws import Draws
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.model.forward import Forward, largest_array
from aeppl_sigma.model.ir import Site, Term
from aeppl_sigma.model.laws.base import Check, Support
from aeppl_sigma.model.lifting import Entangled, Lifter, tabulate
from aeppl_sigma.ops import compile_graph

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

NamedCheck = tuple[str, Check]
"""A check, and the name of the variable or potential that an error would blame."""

_PAIRS = (8, 256)
"""The fewest and the most pairs of opposite points that are tried."""

_CELLS_ONCE, _CELLS_EACH_CALL = 5e5, 3e3
"""The work of a search that serves all inputs, and of one that is repeated for each."""

_INPUT_CELLS, _PERIOD = 10_000_000, 100_003
"""The most random entries of inputs that are held at once, and after how many they repeat."""

_OVERFLOWING = (aes.Exp, aes.Exp2, aes.Expm1, aes.Pow, aes.Gamma, aes.Sinh, aes.Cosh, type(None))
_LIMITS = {aes.Exp: [0], aes.Softplus: [0], aes.Sigmoid: [0, 1], aes.Erfc: [0, 2]}
_LIMITS |= {aes.Tanh: [1], aes.Erf: [1], aes.Expm1: [1]}
"""The magnitudes that these functions reach by rounding alone."""


def potential_checks(term: Term) -> list[Check]:
    """Checks that each part of a potential is a log weight."""
    demand = "it must not be NaN or +inf"
    return [Check(x < as_float(np.inf), demand) for x in summands(term.log_values)]


def all_checks(core: Core) -> list[NamedCheck]:
    """The checks that closed forms have not relaxed, and those of the potentials."""
    potentials = [(term.name, c) for term in core.model.terms for c in potential_checks(term)]
    return [*core.reduced.checks, *potentials]


def can_fail(problem: ModelProblem) -> bool:
    """Whether some values of the latents fail a check that closed forms could not relax."""
    core = Core(problem.model.draft(problem.values), closed_forms=False)
    checks = [(name, c) for name, c in all_checks(core) if not c.singular or core.reads(c.holds)]
    return bool(Screen(Design(core, Planning()), checks).suspects(problem.values))


def _bounds(site: Site) -> list[TensorVariable]:
    support = site.law.support()
    return [x for x in (support.lower, support.upper) if x is not None]


def has_moving_support(core: Core, site: Site) -> bool:
    """Whether other latents bound this discrete one, so that some states never occur together."""
    return is_discrete(site) and bool(core.reads(*_bounds(site)))


class _Range(NamedTuple):
    """Finite values of an input: the sign of the least one, and whether all lie in [0, 1)."""

    sign: int = -1
    is_fraction: bool = False

    @classmethod
    def of(cls, value: np.ndarray) -> "_Range | None":
        """None if an entry is not finite."""
        low, high = map(float, (value.min(), value.max()) if value.size else (0, 0))
        if not (-np.inf < low and high < np.inf):
            return None
        return cls((low > 0) - (low < 0), low >= 0 and high < 1)

    def scatter(self, shape: Any, stretch: np.ndarray, count: int, rng: Any) -> np.ndarray:
        """`count` arrays in the range, of some `stretch`, with zeros and ones if it has those."""
        noise = rng.standard_normal((count, min(math.prod(shape), _PERIOD)))
        noise *= rng.permutation(np.tile(stretch, 2))[:count, None]
        noise = noise if self.sign < 0 else abs(noise)
        noise = noise if self.sign > 0 else noise * (rng.random(noise.shape) > 0.05)
        rows = noise / (1 + noise) if self.is_fraction else np.where(abs(noise - 1) < 0.2, 1, noise)
        return rows.take(np.arange(math.prod(shape)) % _PERIOD, 1).reshape(count, *shape)


class Screen:
    """Finds the checks that can fail.

    Those that read only inputs and finite latents are evaluated at every state. The others are
    tried at points from the middle of the prior to far beyond it, since data may pull that far.

    Attributes
    ----------
    exhaustive
        The checks that are evaluated at every state, each with that graph.
    varying
        The checks that are searched and depend on inputs, each with those inputs.
    """

    def __init__(self, design: Design, checks: Sequence[NamedCheck]) -> None:
        core, self._forward = design.core, design.forward
        self._core = core
        lifter = Lifter(core.model, 1e7)
        self.exhaustive: list[tuple[NamedCheck, TensorVariable]] = []
        self.varying: dict[NamedCheck, frozenset[Variable]] = {}
        self._constant: list[NamedCheck] = []
        self._reads_inputs = Dependence(core.model.inputs)
        self._found: dict[Any, list[NamedCheck]] = {}
        self._guesses: dict[Site, list[TensorVariable]] = {}
        bound: set[Site] = set()

        def at_every_state(check: Check, parents: list[Site]) -> list[TensorVariable]:
            states = {site: span.whole for site, span in design.spans(parents).items()}
            if not all(states.values()):
                raise Entangled("A count has no last state.")
            for site in states.keys() - bound:
                bind_states(lifter, site, states[site])
                bound.add(site)
            lifted = lifter(check.holds)
            if len(lifted.axes) <= 1:
                return [lifted.value]
            # Two axes may stand for one entry, as on a diagonal.
            return [table.log_values for _, table in tabulate(lifted, lifter.numbering)]

        for name, check in checks:
            parents = [core.site_of[latent] for latent in core.reads(check.holds)]
            discrete = all(map(is_discrete, parents))
            # A search keeps within moving supports, but is too slow to repeat for new inputs.
            moving = any(has_moving_support(core, site) for site in parents)
            if discrete and (not moving or self._reads_inputs(check.holds)):
                with suppress(Entangled):
                    self.exhaustive += [((name, check), x) for x in at_every_state(check, parents)]
                    continue
            if check.singular and not discrete:
                continue  # rounding makes matrices singular in the tails of continuous latents
            bounds = [x for site in core.ancestors(check.holds) for x in _bounds(site)]
            if inputs := self._reads_inputs(check.holds, *bounds):
                self.varying[name, check] = inputs
            else:
                self._constant.append((name, check))

    @cached_property
    def _evaluate(self) -> Any:
        return compile_graph(self._core.model.inputs, [holds for _, holds in self.exhaustive])

    @cached_property
    def _supports(self) -> dict[Site, Support]:
        checks = [check.holds for _, check in (*self._constant, *self.varying)]
        return {site: site.law.support() for site in self._core.ancestors(*checks)}

    @cached_property
    def _inputs(self) -> dict[int, Variable]:
        """The inputs that the `varying` checks read, by position."""
        read = frozenset().union(*self.varying.values())
        return {i: x for i, x in enumerate(self._core.model.inputs) if x in read}

    def failing_states(self, values: Sequence[Any]) -> list[NamedCheck]:
        """The `exhaustive` checks that fail at some state."""
        found = zip(self.exhaustive, self._evaluate(*values))
        return [named for (named, _), holds in found if np.count_nonzero(holds) < holds.size]

    def suspects(self, values: Sequence[Any]) -> list[NamedCheck]:
        """The checks that fail somewhere, for these values of the inputs."""
        found = self.failing_states(values)
        found += self._search_once(self._constant, values, {})
        if self.varying:
            found += self._search(self._doubtful(values), values, None)
        return list(dict.fromkeys(found))

    def needs_inputs(self, values: Sequence[Any]) -> list[NamedCheck]:
        """The `varying` checks that fail for some finite inputs. Most hold for all."""
        ranges = dict.fromkeys(self._inputs.values(), _Range())
        return self._search_once(list(self.varying), values, ranges)

    def _doubtful(self, values: Sequence[Any]) -> list[NamedCheck]:
        """The `varying` checks that fail for some inputs in the same ranges as these."""
        ranges = {x: _Range.of(values[i]) for i, x in self._inputs.items()}
        if None in ranges.values():
            return list(self.varying)
        checks = self.needs_inputs(values)
        read = {x for named in checks for x in self.varying[named]}
        return self._search_once(checks, values, {x: ranges[x] for x in ranges if x in read})

    def _search_once(
        self, checks: list[NamedCheck], values: Sequence[Any], ranges: Any
    ) -> list[NamedCheck]:
        key = (*checks, *ranges.values())
        if key not in self._found:
            try:
                self._found[key] = self._search(checks, values, ranges)
            except IndexError:  # an input is part of an index
                self._found[key] = checks
        return self._found[key]

    def _search(
        self,
        checks: list[NamedCheck],
        values: Sequence[Any],
        ranges: Mapping[Variable, _Range] | None,
    ) -> list[NamedCheck]:
        """The `checks` that fail for `values`; or, given `ranges`, for any inputs within those."""
        if not checks:
            return []
        core, rng, once = self._core, np.random.default_rng(0), ranges is not None
        conditions = [check.holds for _, check in checks]
        sites, ranges = core.ancestors(*conditions), ranges or {}
        sizes = [*map(latent_shape, sites), *map(core.model.examples.shape, [*conditions, *ranges])]
        cells = _CELLS_ONCE if once else _CELLS_EACH_CALL
        if once:  # a step on the way costs less than a draw, but may be far larger
            sizes.append((largest_array(conditions, [site.latent for site in sites]) // 16,))
        pairs = int(np.clip(cells / max(1, *map(math.prod, sizes)), *_PAIRS))
        stretch = np.exp(np.linspace(-3.5, 7, pairs))
        # Each point holds its own copy of the inputs, so large ones allow few points at a time.
        turns = 1 + 2 * pairs * sum(math.prod(x.type.shape) for x in ranges) // _INPUT_CELLS
        failed: set[NamedCheck] = set()
        for own in np.array_split(stretch, min(turns, pairs)):
            # A chain reads itself, for which any valid value will do.
            draws = {s.latent: core.model.examples.value(s.latent)[None] for s in sites}
            for x, within in ranges.items():
                draws[x] = within.scatter(x.type.shape, stretch, 2 * len(own), rng)
            with np.errstate(all="ignore"):
                for site in sites:
                    # What is searched once must not depend on the inputs of that call.
                    blind = once and bool(self._reads_inputs(*site.law.params))
                    draws[site.latent] = self._scatter(site, values, draws, own, rng, blind)
                arguments = core, self._forward, values, draws
                results = self._forward.evaluate(values, draws, conditions)
                for named, x, holds in zip(checks, conditions, results):
                    if not holds.all() and failures_without_overflow(*arguments, x, holds).any():
                        failed.add(named)
        return [named for named in checks if named in failed]

    def _scatter(
        self, site: Site, values: Any, draws: Draws, stretch: np.ndarray, rng: Any, blind: bool
    ) -> np.ndarray:
        """Values in the support: `stretch` times as wide as the prior, unless `blind` to it."""
        forward, support = self._forward, self._supports[site]
        kind = support.kind

        def around(centre: np.ndarray, spread: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
            noise = (rng.standard_normal((len(stretch), *shape)).T * stretch ** (1 + blind)).T
            noise = np.concatenate([noise, -noise])
            return noise if blind else centre + spread * noise

        def at_draws(expressions: Sequence[TensorVariable], ndim: int) -> list[np.ndarray]:
            found = forward.evaluate(values, draws, expressions)
            return [x.reshape(len(x), *[1] * (ndim + 1 - x.ndim), *x.shape[1:]) for x in found]

        def from_prior(fallback: np.ndarray) -> np.ndarray:
            others = {latent: x for latent, x in draws.items() if latent is not site.latent}
            with suppress(ModelError):  # its own checks fail, which is found
                found = forward.draw(values, others, 2 * len(stretch), rng, [site.latent])
                return found[site.latent]
            return fallback

        if kind == "real" or (kind == "simplex" and not site.observed):
            own = self._core.coordinates(site)
            shape = own.free.type.shape
            centre, spread = at_draws([own.centre, own.spread], len(shape))
            free = around(centre, spread, shape)
            return forward.evaluate(values, {**draws, own.free: free}, [own.value])[0]
        if kind == "integer" and not site.law.event_ndim:
            shape = site.value.type.shape
            if site not in self._guesses:
                ends = (support.lower, -1e15), (support.upper, 1e15)
                bounds = [as_float(far) if end is None else end for end, far in ends]
                self._guesses[site] = [*site.law.guess(), *bounds]
            centre, spread, low, high = at_draws(self._guesses[site], len(shape))
            states = np.clip(np.rint(around(centre, spread + 1, shape)), low, high).astype("int64")
            if site.gaps is not None:
                in_gaps: Any = (slice(None), *site.gaps)
                return states[in_gaps]
            if site.latent in self._core.reads(*_bounds(site)):
                # Those are one step away from the example's path, and whole paths reach farther.
                states[::2] = from_prior(states)[::2]
            return states
        return from_prior(draws[site.latent])


def failures_without_overflow(
    core: Core,
    forward: Forward,
    values: Sequence[Any],
    draws: Draws,
    condition: TensorVariable,
    holds: np.ndarray,
) -> np.ndarray:
    """Which `draws` fail `condition` though nothing over- or underflowed, as in vague priors."""
    latents = core.reads(condition)
    steps = [x for node in toposort([condition]) for x in node.outputs if core.reads(x)]
    floats = [x for x in [*latents, *steps] if "float" in getattr(x.type, "dtype", "")]
    floats = [x for x in floats if not all(is_discrete(core.site_of[v]) for v in core.reads(x))]
    failed = np.logical_not(holds.reshape(len(holds), -1).all(1))
    arrays = dict(zip(floats, forward.evaluate(values, draws, floats)))
    for variable, array in arrays.items():
        size = np.abs(array)
        if variable in latents:
            extreme, limits = ~(size < 1e30), [0, 1]
        else:
            op = type(getattr(variable.owner.op, "scalar_op", None))
            # Other infinities are meant, as in a potential that rules values out.
            extreme = (size > 1e30) & ((size < np.inf) | (op in _OVERFLOWING))
            limits = _LIMITS.get(op, [])
            if op is aes.Exp and variable.owner.inputs[0] in arrays:
                extreme |= (size == 1) & (arrays[variable.owner.inputs[0]] != 0)
        for limit in limits:
            extreme |= abs(size - limit) < 1e-30
        failed = failed & ~extreme.reshape(len(array), -1).any(1)
    return failed
