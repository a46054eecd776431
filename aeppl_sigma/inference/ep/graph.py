"""Message passing on a `FactorGraph` that has variables of continuous families."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.backend.shapes import reshaped
from aeppl_sigma.errors import MessageError, ModelError
from aeppl_sigma.graph import Factor, GraphVariable
from aeppl_sigma.graph.continuous import Density, Fixed
from aeppl_sigma.graph.nodes import reply
from aeppl_sigma.graph.plates import log_weights_of
from aeppl_sigma.graph.records import find_variable
from aeppl_sigma.inference.approximate.result import Approximate, Report
from aeppl_sigma.inference.approximate.sweeps import Sweeping
from aeppl_sigma.inference.density.loops import Compiled, xp
from aeppl_sigma.inference.ep.factors import Factors
from aeppl_sigma.inference.ep.field import Field
from aeppl_sigma.inference.ep.propagation import Propagation
from aeppl_sigma.inference.ep.tilted import Expected, Tilted
from aeppl_sigma.inference.ep.variables import Plate, Port
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.continuous import ContinuousMarginal
from aeppl_sigma.inference.memory import require_room_for_draws
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import TableProblem
from aeppl_sigma.inference.problem.inputs import values_at
from aeppl_sigma.inference.problem.observed import GAP, state_values
from aeppl_sigma.inference.results.marginal import FiniteMarginal, Marginal, read_only
from aeppl_sigma.inference.results.plan import Plan
from aeppl_sigma.inference.results.result import Values
from aeppl_sigma.messages import Message
from aeppl_sigma.model.ir import Examples, Model, Site, Term
from aeppl_sigma.model.laws import Normal, numeric

import numpy as np
from aesara.graph.basic import Constant
from scipy import special

_FIRST_MESSAGES: dict[str, Any] = {"gamma": [1, -1], "beta": 1, "dirichlet": 1}


class Constants:
    """A factor that always sends `eta` to one port. It counts as normalised if it can be."""

    moving = ("log_scale",)
    trouble, cells, products = None, 0, ()

    def __init__(self, name: str, port: Port, eta: np.ndarray) -> None:
        self.name, self.ports, self._eta, port.memory[:] = name, [port], eta, eta
        own, is_finite = port.variables.rules.normalise, port.variables.family.kind.discrete
        self._normaliser = 0 if is_finite else np.nansum(own(eta)[0])

    def messages(self) -> list[np.ndarray]:
        self.log_scale = self.ports[0].variables.level(self.ports[0]) - self._normaliser
        return [self._eta]


class Rule:
    """A user's node. It hears cavities, or under variational message passing whole beliefs."""

    moving = ("_is_valid",)
    log_scale, cells, products = np.nan, 0, ()

    def __init__(self, factor: Factor, ports: list[Port], inputs: Any, variational: bool) -> None:
        self.name, self.ports, self._variational = factor.name, ports, variational
        etas, node = [placeholder(port.memory.shape) for port in ports], factor.node
        heard = {v: v.message(eta) for v, eta in zip(node.neighbours, etas)}
        sent = [log_weights_of(reply(node, v, heard), v, factor.count) for v in heard]
        sent = _bound(sent, inputs, etas)
        self._functions = [Compiled(etas, [x], float, raises=False) for x in sent]

    @property
    def trouble(self) -> str | None:
        return None if self._is_valid else self._fault

    def messages(self) -> list[Any]:
        heard = [port.variables.made_proper(port, self._variational) for port in self.ports]
        sent, self._is_valid, self._fault = [], np.True_, "its rule sends NaN or infinity"
        for function, port in zip(self._functions, self.ports):
            try:
                (eta,) = function(*heard)
            except MessageError as error:  # a neighbour may yet become proper
                eta, self._fault = np.nan * port.memory, f"its rule raised {error!r}"
            is_valid = eta < np.inf if port.variables.family.kind.discrete else xp.isfinite(eta)
            self._is_valid &= is_valid.all()
            sent.append(xp.where(is_valid.all(1, keepdims=True), eta, port.memory))
        return sent


def _bound(tensors: Sequence[Any], inputs: Any, arguments: Sequence[Any]) -> list[Any]:
    """`tensors`, with the present values of all that they read but their `arguments`."""
    free = [v for v in graphs.leaves(tensors) if v not in arguments and not isinstance(v, Constant)]
    return graphs.replace(tensors, dict(zip(free, map(constant, values_at(free, inputs)))))


def _term(problem: TableProblem, factor: Factor, latents: Mapping[str, Any]) -> Term:
    """The log values of a table or a density, as an expression of the `latents`."""
    values = [latents[slot.block.name][constant(slot.entries)] for slot in factor.slots]
    if factor.node is None:
        table = problem.log_values(factor)
        return Term(factor.name, as_float(table)[(np.arange(factor.count) % len(table), *values)])
    arguments = factor.node.arguments
    changes = {x: reshaped(value, x.type.shape) for x, value in zip(arguments, values)}
    bound = _bound([factor.node.log_values], problem.inputs, arguments)
    return Term(factor.name, graphs.replace(bound, changes)[0])


def solve_graph(
    problem: TableProblem, method: Sweeping, options: Options, variational: bool = False
) -> "GraphResult":
    """By expectation propagation, or else by `variational` message passing."""
    variables, observed = problem.tables.variables, problem.observed
    if observed.rows or problem.tables.has_particles:
        raise ModelError(
            "A graph with continuous families takes no particles, and one case of data."
        )
    latents, plates = {}, {}
    for name, own in variables.items():
        x = latents[name] = placeholder(
            (own.block.count, *own.event_shape), None if own.family else "int64"
        )
        if own.family != "normal":
            plates[x] = Plate(name, own.family or "categorical", own.size, own.block.count), 0
    stated = [f for f in problem.tables.factors if f.node is None or isinstance(f.node, Density)]
    unused = Normal(as_float(0), as_float(1))  # a site's law is not read here
    sites = [Site(name, unused, x, x) for name, x in latents.items()]
    examples = Examples({x: np.zeros(x.type.shape, x.dtype) for x in latents.values()})
    model = Model([], sites, [_term(problem, f, latents) for f in stated if f.count], examples)
    read = Factors(model, [x for x in latents.values() if x not in plates], [])
    field, factors, log_constant = read.linked(
        [], plates, method.memory, Expected if variational else Tilted
    )
    rows = {name: read.rows_of(x, [])[0] for name, x in latents.items() if x not in plates}

    def link(name: str, entries: np.ndarray) -> Port:
        if name in rows:
            return field.link(rows[name][entries])
        return plates[latents[name]][0].link(entries)

    fixed, states = [], np.asarray(observed.states[0])
    for factor in problem.tables.factors:
        if factor.node is not None and not isinstance(factor.node, Density):
            ports = [link(slot.block.name, slot.entries) for slot in factor.slots]
            if isinstance(factor.node, Fixed):
                (eta,) = values_at([factor.node.message.parameter], problem.inputs)
                fixed.append((factor.name, ports[0], eta))
            else:
                factors.append(Rule(factor, ports, problem.inputs, variational))
    for name in observed.names:
        block = variables[name].block
        seen, states = states[: block.count, None], states[block.count :]
        weights = np.where((seen == np.arange(block.size)) | (seen == GAP), 0, -np.inf)
        fixed.append((f"observed {name}", link(name, np.arange(block.count)), weights))
    field.memory[:, 1] = -0.5  # so that the first law is proper
    rng = np.random.default_rng(options.seed)
    for plate, _ in plates.values() if variational else ():
        if plate.family.kind.discrete:  # a random start tells the states apart
            plate.memory = rng.gumbel(0, 3, plate.memory.shape)
        else:  # a vague prior alone is too wide for quadrature
            plate.memory[:] = _FIRST_MESSAGES.get(plate.family.name, 0)
    factors += [Constants(*each) for each in fixed]
    result = GraphResult(
        variables, field, rows, {plate.name: plate for plate, _ in plates.values()}
    )
    how = "variational message passing" if variational else "expectation propagation"
    propagation = Propagation(method, field, result.plates.values(), factors, (), variational)
    log_constant += problem.log_potential
    result.finish(propagation.run(options.device, result.normal_messages, log_constant), how)
    return result


class GraphResult(Approximate):
    """The normal variables are `rows` of the `field`, and the others are independent `plates`."""

    log_evidence_se = np.nan

    def __init__(
        self,
        variables: Mapping[str, GraphVariable],
        field: Field,
        rows: Mapping[str, Any],
        plates: Mapping[str, Plate],
    ) -> None:
        self._variables, self._field, self._rows, self.plates = variables, field, rows, plates

    def finish(self, report: Report, how: str) -> None:
        """Take the `report` of the run."""
        self.take(report)
        self.log_evidence, self._how = report.log_evidence, how
        for name, plate in self.plates.items() if not self.failure else ():
            if np.isnan(plate.normalisers).any():
                raise ModelError(f"The messages to {name!r} make no proper law. Give it a prior.")

    @property
    def names(self) -> list[str]:
        return list(self._variables)

    @property
    def plan(self) -> Plan:
        kinds = (self._field.solver.how if x in self._rows else "independent" for x in self.names)
        return self.plan_of(([x], f"{kind} by {self._how}") for x, kind in zip(self.names, kinds))

    def message(self, name: str) -> Message:
        if name in self.plates:
            return self.plates[name].message(self.plates[name].totals)
        mean, variance = self._field.normal(self._rows[name])
        return Message.from_family("normal", mean, np.sqrt(variance))

    def normal_messages(self) -> dict[str, Message]:
        """The `message` of each normal variable."""
        return {name: self.message(name) for name in self._rows}

    def marginal(self, key: Any) -> Marginal:
        own = find_variable(self._variables, key)
        if own.family:
            return _FamilyMarginal(own, self.message(own.name))
        probs = special.softmax(self.plates[own.name].totals, 1).reshape(*own.batch_shape, own.size)
        return FiniteMarginal(own.name, own.states, read_only(probs), probs[..., 0] * np.nan)

    def sample(self, n: int, rng: np.random.Generator) -> Values:
        require_room_for_draws(
            n, sum(own.block.count * own.size for own in self._variables.values())
        )
        field, draws = self._field.draw(n, rng), {}
        for name, own in self._variables.items():
            x = (
                (self._rows[name] @ field).T
                if name in self._rows
                else self.message(name).sample(n, rng)
            )
            x = x if own.family else state_values(own.states)[x]
            draws[name] = x.reshape(n, *own.batch_shape, *own.event_shape)
        return Values(
            self.names, lambda key: draws[find_variable(self._variables, key).name].copy()
        )

    def joint(self, keys: Sequence[Any]) -> np.ndarray:
        raise ModelError("This approximation has no joint tables. Use the marginals or `sample`.")


class _FamilyMarginal(ContinuousMarginal):
    """The law that a message stands for."""

    def __init__(self, variable: GraphVariable, message: Message) -> None:
        shape = (*variable.batch_shape, *variable.event_shape)
        mean, variance = (x.reshape(shape) for x in values_at(message.moments(), None))
        estimate = Estimate(np.array(mean), np.asarray(np.sqrt(variance)), np.full(shape, np.nan))
        super().__init__(variable.name, estimate, partial(_particles, message, shape))
        self._message = message

    @property
    def message(self) -> Message:
        return self._message.clone()

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        law = self._message.family.law(self._message.parameter)
        if law.event_ndim:
            return super()._quantiles(levels)
        found = numeric.quantile(law, levels[:, None], values_at(law.params, None))
        return found.reshape(len(levels), *self._shape)


def _particles(message: Message, shape: tuple[int, ...], count: int = 4000) -> Any:
    return np.moveaxis(message.sample(count, 0).reshape(count, *shape), 0, -1), np.full(
        count, 1 / count
    )
