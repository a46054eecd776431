"""A factor graph built by hand, from a file, or from a model."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import validation
from aeppl_sigma.graph.conditionals import Conditional, FitReport, read_conditionals
from aeppl_sigma.graph.continuous import family_variable, node_for
from aeppl_sigma.graph.links import Nodes
from aeppl_sigma.graph.nodes import FactorNode
from aeppl_sigma.graph.records import Factor, GraphVariable, find_variable
from aeppl_sigma.graph.tables import Block, Slot, Table

import numpy as np

if TYPE_CHECKING:
    import networkx as nx


class FactorGraph:
    """Variables, and the factors whose product is their unnormalised joint distribution.

    Attributes
    ----------
    variables : dict of str to GraphVariable
        Each with `states` and `batch_shape`, in the order they were added.
    factors : list of Factor
        Each with `scope` and `log_values`.
    version : int
        Grows with every change, so that a cached plan can tell that it is stale.
    fit_report : FitReport or None
        If `fit` made the graph: `converged`, `iterations`, and the `log_likelihood` of the cases.

    Examples
    --------
    >>> import numpy as np
    >>> g = FactorGraph()
    >>> g.add_variable("pixel", states=2, batch_shape=(4,))
    >>> g.add_factor(["pixel"], np.log([0.8, 0.2]))
    >>> g.add_factor([("pixel", [0, 1, 2]), ("pixel", [1, 2, 3])], np.eye(2))
    >>> g
    FactorGraph(4 variables, 7 factors)
    """

    fit_report: FitReport | None = None

    def __init__(self) -> None:
        self.variables: dict[str, GraphVariable] = {}
        self.factors: list[Factor] = []
        self.version = 0
        self._nodes = Nodes(self.variables)
        self._conditionals: tuple[int, dict[str, Conditional]] = (0, {})

    def __repr__(self) -> str:
        variables = sum(variable.block.count for variable in self.variables.values())
        factors = sum(factor.count for factor in self.factors)
        return f"FactorGraph({variables} variables, {factors} factors)"

    def _repr_svg_(self) -> str:
        from aeppl_sigma.views.drawing import graph_svg
        from aeppl_sigma.views.networks import network_svg, parents_in

        parents = parents_in(self.variables, self.factors)
        return graph_svg(self) if parents is None else network_svg(self.variables, parents)

    def _repr_html_(self) -> str:
        from aeppl_sigma.views.text import untypeset

        return untypeset(self._repr_svg_())

    def variable(self, name: Any) -> GraphVariable:
        """The variable called `name`, or a `ModelError` that offers the nearest name."""
        return find_variable(self.variables, name)

    def add_variable(
        self,
        name: str,
        states: int | Sequence[Any] | None = None,
        batch_shape: int | Sequence[int] = (),
        *,
        family: str | None = None,
        particles: Any = None,
        log_densities: Any = None,
        event_shape: Sequence[int] = (),
    ) -> None:
        """Add a variable, or a plate of like variables.

        Parameters
        ----------
        name : str
        states : int or sequence
            The number of states, or their labels.
        batch_shape : tuple of int
            The shape of the plate.
        family : str, optional
            In place of `states`, the family of a continuous variable's messages under `EP` and
            `VMP`, such as ``"normal"``, ``"gamma"``, ``"beta"`` or ``"dirichlet"``.
        particles : array, optional
            In place of `states`, the values of a continuous variable: ``(K, *event_shape)``, or
            ``(*batch_shape, K, *event_shape)`` where each entry has its own.
        log_densities : array, optional
            The log density P that the particles were drawn from, ``(K,)`` or
            ``(*batch_shape, K)``. The graph then gains the factor 1 / (K P), which turns sums over
            the particles into estimates of integrals.
        event_shape : tuple of int
            The shape of one particle, or of one value of a `family`.
        """
        if not isinstance(name, str):
            raise ModelError(f"A variable's name must be a string, not {name!r}.")
        if name in self.variables:
            raise ModelError(f"The graph already has a variable {name!r}. Choose another name.")
        name, shape = str(name), validation.checked_shape(name, batch_shape)
        if family is not None:
            if any(x is not None for x in (states, particles, log_densities)):
                raise ModelError(f"Give {name!r} a family, states or particles, not several.")
            event = validation.checked_shape(name, event_shape)
            variable = family_variable(name, family, shape, event)
        elif particles is None and log_densities is None:
            labels = validation.checked_states(name, states)
            variable = GraphVariable(labels, validation.whole_slot(Block(name, shape, len(labels))))
        elif states is None:
            event = validation.checked_shape(name, event_shape)
            variable = validation.particle_variable(name, shape, particles, log_densities, event)
        else:
            raise ModelError(f"Give {name!r} either states or particles, not both.")
        self.variables[name] = variable
        self.version += 1
        if variable.log_densities is not None:
            weights = -variable.log_densities - math.log(variable.size)
            self.add_factor([name], weights, name=f"weights of {name}")

    def add_factor(
        self,
        scope: Sequence[Any],
        log_values: Any,
        *,
        name: str | None = None,
        child: str | None = None,
    ) -> None:
        """Add a factor, or a batch of like factors.

        Parameters
        ----------
        scope : sequence
            For each axis of the table, a variable's name or ``(name, index)``. An index picks
            entries of a plate by NumPy's rules, and a bare name picks them all. What the
            positions pick is broadcast together, to the batch shape of the factors. A factor that
            has one entry in two positions takes the diagonal of its table.
        log_values : array, tensor, FactorNode, function or Message
            The batch shape plus the number of states at each position; or, without the batch
            shape, one table that all share. ``-inf`` is a weight of zero. Arrays are copied.
            A `FactorNode` brings its own rule for messages in place of a table. Where the scope
            has a continuous `family`, give that; or a function from the values at the positions to
            a tensor of log densities; or a fixed `Message`, such as a prior.
        name : str, optional
            A name for errors and drawings.
        child : str, optional
            Declares the table a conditional distribution of this variable, over whose states it
            sums to 1. Exact inference may then skip it where nothing depends on the child.
        """
        node = validation.checked_node(log_values) if isinstance(log_values, FactorNode) else None
        if name is None:
            name = f"f{len(self.factors)}" if node is None else str(node.name)
        slots, batch = self._read_scope(name, scope)
        if any(self.variables[slot.block.name].family for slot in slots):
            node = node_for(name, log_values, [self.variables[s.block.name] for s in slots], batch)
        sizes = tuple([slot.block.size for slot in slots])
        values = None if node else validation.checked_log_values(name, log_values, batch, sizes)
        factor = Factor(name, slots, math.prod(batch), values, child, node)
        names = factor.scope
        if child is not None and child not in names:
            raise ModelError(f"The child {child!r} of factor {name!r} is not in its scope {names}.")
        parts = [factor] if len(set(names)) == len(names) else validation.with_diagonals(factor)
        if node is not None:
            self._nodes.of_factor(factor)
        self.factors += parts
        self.version += 1

    def _read_scope(self, name: str, scope: Any) -> tuple[tuple[Slot, ...], tuple[int, ...]]:
        """The slots that `scope` picks, and the batch shape of the factors."""
        if not isinstance(scope, (list, tuple)):
            raise ModelError(
                f"The scope of factor {name!r} must be a list of names and (name, index) pairs, "
                f"not {scope!r}."
            )
        if all(isinstance(item, str) for item in scope):
            slots = tuple([self.variable(item).whole for item in scope])
            if not any(slot.block.shape for slot in slots):
                return slots, ()
        chosen, entries = zip(*(validation.read_position(self.variables, item) for item in scope))
        return validation.aligned_slots(name, [variable.block for variable in chosen], entries)

    def conditionals(self) -> dict[str, Conditional]:
        """Each variable's `parents` and table, with parents before their children.

        Raises `ModelError`, with the reason, unless the graph is a Bayesian network.
        """
        if self._conditionals[0] != self.version:
            self._conditionals = self.version, read_conditionals(self.variables, self.factors)
        return dict(self._conditionals[1])

    def table(self, name: str) -> np.ndarray:
        """A copy of a variable's conditional table: an axis for each parent, then its own.

        The parents are in the order of the factor's scope: ``conditionals()[name].parents``.
        """
        return self.conditionals()[self.variable(name).name].probs()

    def with_table(self, name: str, probs: Any) -> "FactorGraph":
        """A new network in which `probs`, in the shape of `table`, is the table of `name`.

        A row that sums to within 0.01 of 1 is renormalised, and any other is refused.

        Examples
        --------
        >>> g = FactorGraph()
        >>> g.add_variable("rain", ["no", "yes"])
        >>> g.add_factor(["rain"], np.log([0.8, 0.2]), child="rain")
        >>> g.with_table("rain", [0.5, 0.5]).table("rain"), g.table("rain")
        (array([0.5, 0.5]), array([0.8, 0.2]))
        """
        conditional = self.conditionals()[self.variable(name).name]
        if hasattr(probs, "iloc") or hasattr(probs, "indexes"):
            raise ModelError(
                f"The table of {name!r} is read by position, so give a plain array with an axis "
                f"for each of {(*conditional.parents, name)}, in the order of their states."
            )
        return self.with_factors([conditional.with_probs(probs)])

    def fit(
        self,
        frame: Any,
        prior: float = 1.0,
        *,
        tolerance: float = 1e-8,
        iterations: int = 10_000,
        seed: Any = 0,
        device: str = "cpu",
        progress: bool = True,
    ) -> "FactorGraph":
        """A new network with its tables learned: the counts, plus `prior` in each cell.

        Where cells or whole variables are missing, EM finds the expected counts. The result has a
        `fit_report`.

        Parameters
        ----------
        frame : DataFrame or mapping
            A row for each case, read as `realized` is. A variable without a column is hidden.
        prior : float
            The pseudo-count of a Dirichlet prior. 0 gives the maximum of the likelihood.
        tolerance : float
            EM stops once a step moves the tables by less than so many nats, over all cases.
        iterations : int
            The most steps of EM from any one start.
        seed : int or Generator
            For the noise that breaks the symmetry of hidden states.
        device : str
            Where EM runs, as for `infer`.
        progress : bool
            Whether work of over two seconds shows a bar.

        Raises
        ------
        ModelError, NotConverged, TooLarge

        Examples
        --------
        >>> g = FactorGraph()
        >>> g.add_variable("rain", ["no", "yes"])
        >>> g.add_factor(["rain"], np.log([0.5, 0.5]), child="rain")
        >>> g.fit({"rain": ["no", "no", None, "no"]}).table("rain").round(3)
        array([0.8, 0.2])
        """
        from aeppl_sigma.inference.learning import fit

        with Progress("fit", enabled=progress):
            return fit(self, frame, prior, tolerance, iterations, seed, device)

    def with_factors(self, factors: Iterable[Factor]) -> "FactorGraph":
        """A new network, in which each of `factors` replaces the table of its `child`."""
        conditionals, graph = self.conditionals(), FactorGraph()
        new = {conditionals[str(factor.child)].factor: factor for factor in factors}
        graph.variables.update(self.variables)
        graph.factors = [new.get(factor, factor) for factor in self.factors]
        graph.version = 1
        return graph

    def tables(self) -> tuple[dict[str, Block], list[Table]]:
        """The graph as the engine sees it: its blocks by name, and a table for each factor."""
        blocks = {name: variable.block for name, variable in self.variables.items()}
        return blocks, [factor.table() for factor in self.factors]

    def to_networkx(self) -> "nx.DiGraph":
        """The `VariableNode`s and `FactorNode`s, with a `LinkData` under ``"data"`` on each edge.

        Like factors share one node, and one link each way to each variable. Every call gives the
        same nodes and links, which keep what `compute` has written. `infer` leaves them alone.
        """
        return self._nodes.to_networkx(self.factors)
