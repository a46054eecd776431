"""What aeppl does first with a graph that holds a marginal. Other graphs are left as they are."""

from collections.abc import Collection
from functools import cache

from aeppl_sigma.backend.walks import postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.measurable.marginal_op import Marginal, label, summed_out_of, unvalued
from aeppl_sigma.measurable.structure import data_inputs, generators

from aeppl.abstract import ValuedVariable
from aeppl.rewriting import logprob_rewrites_db
from aesara.graph.basic import Apply, Variable
from aesara.graph.fg import FunctionGraph
from aesara.graph.rewriting.basic import GraphRewriter


class Safeguard(GraphRewriter):
    """Refuses a draw that is both inside a marginal and outside, and shields the user's graph."""

    joins_marginals = False

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        # An error in `apply` would only be logged.
        if _has_marginal(fgraph):
            require_own_values(fgraph)
            scored = [x.owner.inputs[0].owner for x in fgraph.outputs]
            _require_single_use(scored, self.joins_marginals)

    def apply(self, fgraph: FunctionGraph) -> None:
        if not _has_marginal(fgraph):
            return
        # The readers of a valued variable need only its value. aeppl hands them the user's own
        # nodes too, which its rewrites then change in place, and puts a scan's initial state
        # in front of the value.
        for node in fgraph.toposort():
            if isinstance(node.op, ValuedVariable) and node.outputs[0] not in fgraph.outputs:
                fgraph.replace(node.outputs[0], node.inputs[1], reason="Safeguard")


def _has_marginal(fgraph: FunctionGraph) -> bool:
    return any(isinstance(node.op, Marginal) for node in fgraph.apply_nodes)


def require_own_values(fgraph: FunctionGraph) -> None:
    """aeppl tells variables apart by their values, and would drop a term."""
    if len({x.owner.inputs[1] for x in fgraph.outputs}) < len(fgraph.outputs):
        raise ModelError(
            "Two variables in `realized` have the same constant as their value, and aeppl would "
            "score only one of them. Call `at.as_tensor` on the data once for each."
        )


def _require_single_use(scored: Collection[Apply], joins_marginals: bool) -> None:
    """A marginal holds copies of its draws, which aeppl would take for independent ones."""
    outside = postorder(scored, _parents)
    users = {rng: node for node in outside for rng in generators(node)}
    holders: dict[Variable, Apply] = {}
    for marginal in (node for node in outside if isinstance(node.op, Marginal)):
        for draw in summed_out_of(marginal.outputs[0]):
            for rng in generators(draw.owner):
                if rng in users:
                    raise ModelError(
                        f"The marginal of {label(marginal)} holds {label(users[rng])}, which this "
                        "graph also uses outside it. Pass what depends on that to the same "
                        "`marginalize`, and score the results. If it is to have a value of its "
                        "own, pass it too, and leave it out of `over`."
                    )
                other = holders.setdefault(rng, marginal)
                if other.op.siblings is not marginal.op.siblings and not joins_marginals:
                    raise ModelError(
                        f"The marginals of {label(other)} and {label(marginal)} come from separate "
                        f"calls that both hold {label(draw.owner)}, so they are not independent. "
                        "Pass the two to one `marginalize`, and score its results."
                    )


def _parents(node: Apply) -> list[Apply]:
    return unvalued(node.inputs[1:] if isinstance(node.op, Marginal) else data_inputs(node))


@cache
def guard_aeppl() -> None:
    """Have aeppl run the safeguard from now on."""
    logprob_rewrites_db.register("aeppl_sigma_safeguard", Safeguard(), "basic", position=-1)
