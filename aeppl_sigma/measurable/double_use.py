"""Refuse a graph that uses a draw both inside a marginal and outside it.

A marginal holds copies of its draws, so aeppl would take each for independent of its original.
"""

from collections.abc import Iterable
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


class SingleUse(GraphRewriter):
    """Checks aeppl's graph, and changes nothing."""

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        # An error in `apply` would only be logged.
        valued = [x.owner.inputs[0] for x in fgraph.outputs if isinstance(maker(x), ValuedVariable)]
        scored = {x.owner: None for x in valued if x.owner}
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

    def apply(self, fgraph: FunctionGraph) -> None:
        pass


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
    """Have aeppl run the check from now on. It passes every graph without a marginal."""
    logprob_rewrites_db.register("aeppl_sigma_single_use", SingleUse(), "basic")
