"""The log evidence as a symbolic scalar."""

from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.inference.discrete import graph_log_evidence
from aeppl_sigma.inference.evidence_op import Evidence, Integrand
from aeppl_sigma.inference.lattice.integral import Integral
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.loopy import loopy_log_evidence
from aeppl_sigma.inference.methods import Loopy, Method, as_method, fixed_seed
from aeppl_sigma.inference.model_graph import unwrap
from aeppl_sigma.inference.query import Query
from aeppl_sigma.model.ir import Model
from aeppl_sigma.model.reader import as_data

from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable


def log_evidence(
    *model: Any,
    realized: Mapping[Any, Any] | None = None,
    potentials: Sequence[Any] = (),
    method: Method | None = None,
    seed: Any = None,
) -> TensorVariable:
    """log p(`realized`), with every latent summed out, as a differentiable scalar.

    It is exact where the model allows. Elsewhere the seed fixes a lattice, which is refitted to the
    inputs at each evaluation. Impossible evidence gives ``-inf``.

    Parameters
    ----------
    *model, realized, potentials, method
        As for `infer`. Values in `realized` may be symbolic, with sizes known only at run time.
    seed : int or Generator
        By default it is drawn once, here.

    Examples
    --------
    >>> import aesara, aesara.tensor as at, numpy as np
    >>> srng, p = at.random.RandomStream(0), at.dscalar("p")
    >>> y = srng.bernoulli(at.switch(srng.bernoulli(p), 0.75, 0.25))
    >>> logp = log_evidence(realized={y: 1})
    >>> value, slope = aesara.function([p], [logp, aesara.grad(logp, p)])(0.5)
    >>> print(f"{np.exp(value):.2f} {slope:.2f}")
    0.50 1.00
    """
    method = as_method(method)
    subject, realized, potentials = unwrap(model, realized, potentials)
    if isinstance(subject, FactorGraph):
        build: Any = loopy_log_evidence if isinstance(method, Loopy) else graph_log_evidence
        return build(subject, realized, method, potentials)
    query = Query.of(subject, realized, potentials)
    data = [as_data(variable, value) for variable, value in realized.items()]
    inputs = [
        *query.source.free,
        *(x if isinstance(x, Variable) else constant(x.copy()) for x in data),
    ]
    integrand = Integrand(query, method, fixed_seed(seed))
    if all(hasattr(x, "data") for x in inputs):
        # With nothing left to learn at run time, a fault in the model can be named at once.
        values = [x.data for x in inputs]
        query.specialised(values).check_inputs(values)
    return Evidence(integrand)(*inputs)


@building()
def evidence_graph(
    model: Model,
    method: Method | None,
    seed: Any,
    wrt: Sequence[Variable] = (),
    suspect: bool = False,
) -> list[TensorVariable]:
    """The log evidence of a model that has been read, and its gradients in some of its inputs.

    Nothing raises: invalid parameters give ``-inf``, and a lattice that fails gives NaN. Those that
    are invalid for only some values of the latents are looked for if the model is `suspect`.
    """
    specialised, method, seed = Specialised(model), as_method(method), fixed_seed(seed)
    positions = tuple(model.inputs.index(variable) for variable in wrt)
    integral = Integral(specialised, specialised.example_inputs, method, seed, positions)
    if integral.direct and not suspect:
        return integral.graph()
    integrand = Integrand(specialised, method, seed, suspect)
    return Evidence(integrand, positions).make_node(*model.inputs).outputs


def without_gradients(value: TensorVariable) -> TensorVariable:
    """The value from `evidence_graph`, computed alone."""
    op = value.owner and value.owner.op
    return Evidence(op.integrand)(*value.owner.inputs) if isinstance(op, Evidence) else value
