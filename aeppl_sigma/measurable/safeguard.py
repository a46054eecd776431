"""What aeppl does first with a graph that holds a marginal. Other graphs are left as they are."""

from collections.abc import Collection, Iterable
from functools import cache

from aeppl_sigma.errors import ModelError
from aeppl_sigma.measurable.marginal_op import Marginal, label, summed_out_of
from aeppl_sigma.measurable.structure import data_inputs
from aeppl_sigma.model.reader.walks import is_rng, maker, postorder

from aeppl.abstract import ValuedVariable
from aeppl.rewriting import logprob_rewrites_db
from aesara.graph.basic import Apply, Variable
from aesara.graph.fg import FunctionGraph
from aesara.graph.rewriting.basic import GraphRewriter
from aesara.tensor.random.op import RandomVariable


class Safeguard(GraphRewriter):
    """Refuses a draw that is both inside a marginal and outside, and shields the user's graph."""

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        # An error in `apply` would only be logged.
        if _has_marginal(fgraph):
            require_own_values(fgraph)
            _require_single_use({x.owner.inputs[0].owner: None for x in fgraph.outputs})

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


def _require_single_use(scored: Collection[Apply]) -> None:
    """A marginal holds copies of its draws, which aeppl would take for independent ones."""
    outside = postorder(scored, _parents)
    users = {rng: node for node in outside for rng in filter(is_rng, node.inputs)}
    for marginal in (node for node in outside if isinstance(node.op, Marginal)):
        named = _generators(marginal.op.siblings.named)
        for rng in _generators(summed_out_of(marginal.outputs[0])):
            node = users.get(rng)
            # What the caller named is replaced knowingly, and may be scored on its own.
            if node and not (
                rng in named and node in scored and isinstance(node.op, RandomVariable)
            ):
                raise _used_twice(marginal, node)


def _parents(node: Apply) -> list[Apply]:
    inputs = node.inputs[1:] if isinstance(node.op, Marginal) else data_inputs(node)
    return [x.owner for x in inputs if x.owner and not isinstance(maker(x), ValuedVariable)]


def _generators(variables: Iterable[Variable]) -> list[Variable]:
    """aeppl clones the variables, but not these."""
    return [rng for x in variables if x.owner for rng in filter(is_rng, x.owner.inputs)]


def _used_twice(marginal: Apply, node: Apply) -> ModelError:
    return ModelError(
        f"The marginal of {label(marginal)} holds {label(node)}, which this graph also uses "
        "outside it. Pass what depends on that to the same `marginalize`, and score the results. "
        "If it is to have a value of its own, pass it too."
    )


@cache
def guard_aeppl() -> None:
    """Have aeppl run the safeguard from now on."""
    logprob_rewrites_db.register("aeppl_sigma_safeguard", Safeguard(), "basic", position=-1)
