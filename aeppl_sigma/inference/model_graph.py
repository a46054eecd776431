"""The factor graph of an Aesara model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.graph.tables import Block, Slot
from aeppl_sigma.inference.lattice.core import Dependence
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.lookups import Guarded
from aeppl_sigma.inference.lattice.propagated import Propagated, first_arguments
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.inference.query import Query, as_list, as_mapping, input_values
from aeppl_sigma.model.reader import as_data
from aeppl_sigma.model.reader.precision import FULL, bits_of

import aesara.tensor as at
import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable

_PARTICLES = 16


class ModelGraph(FactorGraph):
    """A `FactorGraph` that remembers its model, so that inference can refit its particles."""

    def __init__(self, query: Query, realized: Mapping[Any, Any]) -> None:
        super().__init__()
        self.query, self.realized = query, realized
        self.read_version, self.adaptive = 0, False


def factor_graph(
    *random_variables: Any,
    realized: Mapping[Any, Any] | None = None,
    potentials: Sequence[Any] = (),
) -> FactorGraph:
    """The model's `FactorGraph`: a variable for each latent, and factors for each density.

    A continuous latent has particles on its unconstrained scale, fitted by loopy propagation to the
    current values of the inputs. Log values stay symbolic in the model's inputs. `infer` and
    `log_evidence` take the graph in place of the model, and then also take names in `realized`.

    Examples
    --------
    >>> srng = at.random.RandomStream(0)
    >>> z = srng.bernoulli(0.3, size=4, name="z")
    >>> y = srng.normal(2.0 * z, 1, name="y")
    >>> graph = factor_graph(realized={y: [0.1, 2.2, 1.9, -0.3]})
    >>> graph.variable("z").batch_shape, graph.variable("z").size
    ((4,), 2)
    """
    realized = as_mapping(realized, "realized")
    query = Query.of(random_variables, realized, potentials)
    data = [as_data(variable, value) for variable, value in realized.items()]
    data = [x if isinstance(x, Variable) else x.copy() for x in data]
    symbols = [*query.source.free, *(x if isinstance(x, Variable) else constant(x) for x in data)]
    unknown = [v for v in graphs.leaves(symbols) if not isinstance(v, (Constant, SharedVariable))]
    values = input_values(query.source, data, {v: _stand_in(v) for v in unknown})
    guarded = Guarded(query.source, query.specialised(values), values)
    adaptive, layout, arguments = guarded.run(lambda: _lattice(guarded, known=not unknown))

    graph = ModelGraph(query, dict(zip(realized, map(_as_given, data, realized.values()))))
    model = layout.core.model
    guessed = [x for x, symbol in zip(model.inputs, query.source.free) if symbol in unknown]
    graph.adaptive = adaptive or bool(Dependence(guessed)(*(guard for guard, _ in model.guards)))
    _fill(graph, layout, arguments, symbols)
    for name, variable in graph.variables.items():
        graph.variables[name] = replace(variable, origin=query.source.variables.get(name))
    graph.read_version = graph.version
    return graph


def _as_given(data: Any, value: Any) -> Any:
    """`data` in the precision of the `value` that they came from, which tells of their rounding."""
    return data.astype(f"float{bits}") if (bits := bits_of(value)) < FULL else data


def _lattice(guarded: Guarded, known: bool) -> tuple[bool, Layout, list[Any]]:
    """Whether it has particles or windows, its layout, and the values of the layout's inputs."""
    specialised, values, rng = guarded.specialised, guarded.values, np.random.default_rng(0)
    if known:
        specialised.check_inputs(values)
    design, validity = specialised.plan(values, Loopy(), (0, 0))
    validity.check(values, () if known else specialised.model.inputs)
    layout = design.layout(design.first_states(design.discrete, values), _PARTICLES)
    spans = design.spans(design.discrete).values()
    adaptive = bool(design.local) or not all(span.whole for span in spans)
    if adaptive and known:
        # If it is too large, the graph can still be drawn, with its particles on the prior.
        with suppress(TooLarge):
            fitted = Propagated(design, values, Loopy(sweeps=30), rng)
            return adaptive, fitted.layout, fitted.arguments
    return adaptive, layout, first_arguments(layout, values, rng)


def _stand_in(variable: Any) -> np.ndarray:
    if None in variable.type.shape:
        raise ModelError(
            f"A factor graph needs the shape of {variable}. Give it a static one, as in "
            "at.tensor('float64', shape=(3,)), or make it a shared variable."
        )
    return np.ones(variable.type.shape, variable.dtype)


@building()
def _fill(
    graph: FactorGraph, layout: Layout, arguments: Sequence[Any], symbols: Sequence[Any]
) -> None:
    """Add the layout's blocks and tables, with the model's inputs replaced by `symbols`."""
    given = dict(zip(layout.inputs, arguments))
    locals_ = {local.block: local for local in layout.locals}
    renamed: dict[Block, Block] = {}
    for site, blocks in layout.blocks_of.items():
        for position, block in enumerate(blocks):
            name = f"{site.name}[{position}]" if len(blocks) > 1 else site.name
            if local := locals_.get(block):
                points = given[local.centre].T + given[local.spread].T * given[local.nodes]
                graph.add_variable(
                    name, None, block.shape, particles=points.reshape(*block.shape, -1)
                )
            else:
                states = layout.states[site]
                graph.add_variable(
                    name, tuple(states) if states.start else len(states), block.shape
                )
            renamed[block] = graph.variable(name).block

    changes = {variable: constant(value) for variable, value in given.items()}
    for variable, symbol in zip(layout.core.model.inputs, symbols):
        changes[variable] = at.specify_shape(symbol, variable.type.shape) if symbol.ndim else symbol
    values = graphs.replace([table.log_values for table in layout.tables], changes)
    for table, value in zip(layout.tables, values):
        slots = [Slot(renamed[slot.block], slot.entries) for slot in table.slots]
        shape = [1, table.count, *(slot.block.size for slot in slots)]
        value = at.specify_shape(
            value, [1 if s == 1 else n for s, n in zip(value.type.shape, shape)]
        )
        name = ", ".join(dict.fromkeys(slot.block.name for slot in slots)) or "data"
        graph.add_factor(slots, _as_factor(value, table.count, bool(slots)), name=f"f({name})")


def _as_factor(value: Any, count: int, has_slots: bool) -> Any:
    if has_slots:
        return value.dimshuffle(*range(1, value.ndim))
    return value.sum() * (count if value.type.shape[1] == 1 else 1)


def unwrap(model: Sequence[Any], realized: Any, potentials: Any) -> tuple[Any, Any, Any]:
    """The graph or the variables that a call is about, with its data and its potentials."""
    graph, potentials = model[0] if model else None, as_list(potentials)
    if not isinstance(graph, FactorGraph):
        return model, as_mapping(realized, "realized"), potentials
    if len(model) > 1:
        raise ModelError("Give either one FactorGraph or random variables, not both.")
    if not isinstance(graph, ModelGraph):
        return graph, realized, potentials
    if graph.version != graph.read_version:
        if graph.adaptive:
            raise ModelError(
                "This graph was changed after it was read from a model with continuous or "
                "unbounded latents, or with symbolic sizes, so its states cannot be refitted. Use "
                "`potentials` instead."
            )
        return graph, realized, potentials
    source = graph.query.source
    more = {
        source.find(k) if isinstance(k, str) else k: v
        for k, v in dict({} if realized is None else realized).items()
    }
    if not graph.adaptive and any(np.ndim(v) > k.ndim for k, v in more.items()):
        return graph, {source.name_of(k): v for k, v in more.items()}, potentials
    return source.reported, {**graph.realized, **more}, source.potentials + potentials
