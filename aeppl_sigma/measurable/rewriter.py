"""Marginalisation inside aeppl's own pipeline."""

from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import constant, float_dtype
from aeppl_sigma.backend.walks import maker, twin
from aeppl_sigma.inference.auto import as_method
from aeppl_sigma.inference.method import Method
from aeppl_sigma.measurable.marginal_op import Marginal, is_random
from aeppl_sigma.measurable.marginals import sum_out
from aeppl_sigma.measurable.rewiring import Closures, rewire, with_draws_merged
from aeppl_sigma.measurable.safeguard import Safeguard, require_own_values
from aeppl_sigma.measurable.structure import Region

from aeppl.abstract import ValuedVariable, valued_variable
from aeppl.logprob import _logprob
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.fg import FunctionGraph
from aesara.graph.rewriting.basic import GraphRewriter
from aesara.tensor.random.basic import LogisticRV, NegBinomialRV, VonMisesRV, WeibullRV
from aesara.tensor.random.op import RandomVariable

# aeppl's densities of these overflow in a tail, or fail at an edge of their domain.
_FRAGILE = (LogisticRV, NegBinomialRV, VonMisesRV, WeibullRV)


def marginal_rewriter(method: Method | None = None, seed: Any = None) -> GraphRewriter:
    """An ``ir_rewriter=`` for aeppl that sums out the latents which were given no value.

    Parameters
    ----------
    method : Auto, Exact or Lattice, optional
        As for `log_evidence`.
    seed : int, optional
        Fixes the lattice of any continuous latent. None is drawn once for each graph.

    Examples
    --------
    >>> import aeppl, aesara.tensor as at, numpy as np
    >>> srng = at.random.RandomStream(0)
    >>> y = srng.bernoulli(0.8 * srng.bernoulli(0.25))
    >>> logp, (value,) = aeppl.joint_logprob(y, ir_rewriter=marginal_rewriter())
    >>> round(float(np.exp(logp.eval({value: 1}))), 6)
    0.2
    """
    as_method(method)
    return MarginalRewriter(method, seed)


class MarginalRewriter(Safeguard):
    """Leaves aeppl only plain scalar distributions of valued parents, and marginals."""

    joins_marginals = True

    def __init__(self, method: Method | None, seed: Any) -> None:
        self.method, self.seed = method, seed

    def apply(self, fgraph: FunctionGraph) -> None:
        require_own_values(fgraph)
        # aeppl binds a variable once as an output and once more for its readers.
        bound = {output.owner.inputs[1]: output.owner.inputs[0] for output in fgraph.outputs}

        def unbound(node: Apply) -> list[Variable] | None:
            if isinstance(node.op, ValuedVariable):
                return [bound[node.inputs[1]]]
            return node.inputs[:1] if isinstance(node.op, Marginal) else None

        plain = rewire(fgraph.outputs, unbound)
        variables = [plain[output] for output in fgraph.outputs]
        opened = with_draws_merged(variables, rewire(variables, Closures(variables)))
        values = {opened.get(x, x): value for x, value in zip(variables, bound)}
        simple = {x.owner for x in values if _suits_aeppl(x)}
        latents = {node for node in toposort(values) if is_random(node) and node not in simple}

        def bind(old: Variable, new: Variable) -> Variable:
            new = _widened(new) if isinstance(maker(new), RandomVariable) else new
            return valued_variable(new, values[old])

        region = Region(list(values), latents)
        results = sum_out(region, self.method, self.seed, variables, [], {}, bind)
        for position, variable in enumerate(values):
            fgraph.change_node_input("output", position, results[variable], import_missing=True)


def _suits_aeppl(variable: Variable) -> bool:
    """Whether aeppl has a density for it that is right, given parameters of full width."""
    op = maker(variable)
    if isinstance(op, _FRAGILE):
        return False
    known = _logprob.dispatch(type(op)) is not _logprob.dispatch(object)
    return isinstance(op, RandomVariable) and known and not (op.ndim_supp or any(op.ndims_params))


def _widened(variable: Variable) -> Variable:
    """A draw without its int8 and float32 literals, in which aeppl's densities overflow."""
    node = variable.owner

    def widen(param: Variable) -> Variable:
        dtype = "int64" if "int" in param.dtype else float_dtype()
        return constant(param.data, dtype) if isinstance(param, Constant) else param.astype(dtype)

    return twin(node, [*node.inputs[:3], *map(widen, node.inputs[3:])]).outputs[variable.index]
