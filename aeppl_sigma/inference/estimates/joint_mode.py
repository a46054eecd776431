"""The jointly most probable states of all discrete latents, or of some."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import evaluate
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.errors import ModelError, NotConverged, TooLarge
from aeppl_sigma.inference.density.core import is_discrete
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.estimates.counts import log_masses
from aeppl_sigma.inference.estimates.draws import Draws, as_draws
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.model_result import ModelResult
from aeppl_sigma.inference.memory import require_room
from aeppl_sigma.inference.results.marginal import FiniteMarginal
from aeppl_sigma.inference.results.result import Values
from aeppl_sigma.inference.results.tables import best_entries
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import tabulate
from aeppl_sigma.model.reader.source import Names
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant, equal_computations
from aesara.tensor.var import TensorVariable

_MOST_TIED = 4096


def joint_mode(expectations: Expectations, unobserved: Sequence[TensorVariable]) -> Draws:
    """The joint mode, as one draw of the discrete latents.

    Missing data on which neither other data nor `unobserved` depend are summed out, so that a gap
    favours no state of its parents. They then get their best value given the rest.
    """
    core, predictions = expectations.core, expectations.predictions
    closed = [site for each in core.conditionals for site in each.sites]
    stranded = [s for s in core.predicted if is_discrete(s) and s not in predictions]
    if others := [*core.continuous, *closed, *stranded]:
        raise ModelError(
            f"A joint mode needs an all-discrete posterior, but {others[0].name!r} is "
            "continuous or depends on something that is. Use the marginals or `sample`."
        )
    tied = [s.latent for s in predictions if s.law.event_ndim or s.time_axis is not None]
    needed = set(core.ancestors(*unobserved, *tied))
    layout = _layout_with(expectations, [site for site in predictions if site in needed]).for_mode()
    density = expectations.density(layout)
    program = density.program("mode", lambda: list(layout.elimination.mode().values()))
    results = density.call(program, density.with_proposals(np.empty((1, 0))), [])
    draws = as_draws(layout, dict(zip(layout.blocks, results)))
    for site in (site for site in predictions if site not in needed):
        states = expectations.design.spans([site])[site].whole
        states = states or _layout_with(expectations, predictions).states[site]
        masses = layout.memo(("masses", site, states), lambda: log_masses(site, site.law, states))  # noqa: B023
        draws[site.latent] = states.start + expectations.evaluate(draws, [masses])[0].argmax(1)
    return draws


def marginal_mode(result: ModelResult, expectations: Expectations, keys: Sequence[Any]) -> Values:
    """The most probable values of `keys`, with all else summed out, and any function of those."""
    expressions, names = list(map(result.translate, keys)), Names()
    values = _by_elimination(expectations, expressions) or _by_table(result, keys)
    named = {names.claim(result.name_of(key)): x for key, x in zip(keys, expressions)}
    known = dict(zip([*expressions, *result.problem.model.inputs], [*values, *expectations.values]))

    def lookup(key: Any) -> np.ndarray:
        x = named[key] if isinstance(key, str) and key in named else result.translate(key)
        x = x if x in known else next((e for e in expressions if equal_computations([x], [e])), x)
        if not all(v in known or isinstance(v, Constant) for v in leaves([x], known)):
            raise ModelError(f"{key} was summed out of this mode. Pass it to `mode` too.")
        return np.array(evaluate([x], known)[0])[()]

    return Values(list(named), lookup)


def _by_table(result: ModelResult, keys: Sequence[Any]) -> list[np.ndarray]:
    """The best cell of the joint table, into which continuous latents tie all entries."""
    variables = [result.problem.source.find(k) if isinstance(k, str) else k for k in keys]
    shapes, states = [], []
    for marginal in map(result.marginal, keys):
        if not isinstance(marginal, FiniteMarginal):
            raise ModelError(f"{marginal.name!r} is not finite, so it has no mode.")
        shapes.append(np.shape(marginal.mean))
        states += [np.asarray(marginal.states)] * np.size(marginal.mean)
    if len(states) > 30 or math.prod(map(len, states)) > _MOST_TIED:
        raise TooLarge(
            f"Continuous latents tie these {len(states)} entries together, in over {_MOST_TIED} "
            "joint states. Ask for fewer, or take each one's best state from its marginal."
        )
    entries = [v[i] if i else v for v, shape in zip(variables, shapes) for i in np.ndindex(shape)]
    # Draws of one entry may show fewer states than its whole variable has.
    singles: list[Any] = list(map(result.marginal, entries))
    table, states = result.joint(entries), [np.asarray(single.states) for single in singles]
    cells = np.transpose(np.unravel_index(np.argsort(-table, None)[:2], table.shape))
    best, *rivals = ([own[i].item() for own, i in zip(states, cell)] for cell in cells)
    for rival in () if result.exact else rivals:
        first, second = (at.all([*map(at.eq, entries, own)]) for own in (best, rival))
        if np.isnan((lead := result.marginal(1 * first - second)).mcse):
            raise ModelError("This method's error is unknown, so it gives no mode. Use Auto().")
        if lead.mean < 3 * lead.mcse:
            raise NotConverged(
                f"The joint states {best} and {rival} are equally probable within the error of "
                "the fit. Lower its tolerance, or read their probabilities from `joint`."
            )
    values = iter(best)
    return [np.reshape([next(values) for _ in np.ndindex(shape)], shape) for shape in shapes]


def _by_elimination(
    expectations: Expectations, expressions: Sequence[TensorVariable]
) -> list[np.ndarray] | None:
    """None unless `expressions` are functions of the states of a lattice that is summed exactly."""
    core, lattice = expectations.core, expectations.weighted.layout
    needed = set(core.ancestors(*expressions))
    predictions = [site for site in expectations.predictions if site in needed]
    listed = {site.latent for site in (*lattice.states, *predictions)}
    if core.continuous or not core.reads(*expressions) <= listed:
        return None
    layout = _layout_with(expectations, predictions).including(*expressions)
    arguments = [*expectations.values, np.empty((1, 0), layout.points.dtype)]
    problem = layout.table_problem(arguments)
    groups, program = layout.memo(("values", *expressions), lambda: _tabulated(layout, expressions))
    results = [np.empty(core.model.examples.shape(x), x.dtype) for x in expressions]
    readings: list[tuple[np.ndarray, int, int, np.ndarray]] = []
    derived: list[tuple[tuple[int, ...], np.ndarray]] = []
    for (number, positions, table), array in zip(groups, program(*arguments)):
        sizes = [slot.block.size for slot in table.slots]
        ids = [(problem.tables.first[s.block.name] + s.entries).tolist() for s in table.slots]
        own = np.arange(results[number].size)[positions]
        tables = np.broadcast_to(array[0], (len(own), *sizes))
        for position, values, *scope in zip(own, tables, *ids):
            # An entry that tells one state from all others stands for its latent. Any other
            # becomes a variable of its own.
            varies = [(values != values.take([0], axis)).any() for axis in range(values.ndim)]
            values = values[(*(slice(None) if flag else 0 for flag in varies), ...)]
            scope, states = list(itertools.compress(scope, varies)), np.unique(values)
            if len(scope) == 1 and len(states) == len(values):
                readings.append((results[number], position, scope[0], values))
                continue
            v = problem.tables.n_entries + len(derived)
            require_room("The table of a function of latents", values.size * len(states))
            derived.append(((*scope, v), np.where(values[None, ..., None] == states, 0, -np.inf)))
            readings.append((results[number], position, v, states))
    (best,) = best_entries(problem, [v for _, _, v, _ in readings], layout.memory, derived)
    for (result, position, _, values), state in zip(readings, best):
        result.flat[position] = values[state]
    return results


def _tabulated(layout: Layout, expressions: Sequence[TensorVariable]) -> tuple[list[Any], Any]:
    """The entries of `expressions` in groups that read the same blocks, and their program."""
    lifter = layout.lifter
    groups = [
        (i, *group)
        for i, x in enumerate(expressions)
        for group in tabulate(lifter(x), lifter.numbering)
    ]
    return groups, compile_graph(layout.inputs, [table.log_values for *_, table in groups])


def _layout_with(expectations: Expectations, sites: Sequence[Site]) -> Layout:
    if (extension := expectations.extended(sites)) is None:
        raise TooLarge("The joint mode of all predictions does not fit. Report fewer of them.")
    return extension[0]
