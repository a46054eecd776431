"""The posterior of a model or of a factor graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.inference.auto import as_method
from aeppl_sigma.inference.cluster import has_chunks, share_out
from aeppl_sigma.inference.cluster.fit import fit_chunks
from aeppl_sigma.inference.conditions import without_conditions
from aeppl_sigma.inference.method import Method, Options
from aeppl_sigma.inference.online.call import Call
from aeppl_sigma.inference.posterior import Posterior
from aeppl_sigma.inference.problem.front_ends import in_aesara, read_problem
from aeppl_sigma.ops import check_device


def infer(
    *model: Any,
    realized: Any = None,
    do: Any = None,
    inputs: Mapping[Any, Any] | None = None,
    potentials: Sequence[Any] = (),
    coords: Mapping[Any, Any] | None = None,
    method: Method | None = None,
    seed: Any = None,
    device: str = "cpu",
    client: Any = None,
    progress: bool = True,
) -> Posterior:
    """The posterior of a model, given data.

    Parameters
    ----------
    *model
        One `FactorGraph`; or further random variables to report, such as predictions; or nothing.
        Or a `pymc.Model`, which brings its data, potentials and coords.
        The random ancestors of `realized` are always included.
    realized : mapping or DataFrame
        From a random variable, or a name in a `FactorGraph`, to its value. NaN and masked entries
        are missing. For a network, columns of equal length make one query for each row. A
        value may be a `likelihood`.
    do : mapping
        Interventions: each of these variables is set to its value, and cut off from its parents.
    inputs : mapping
        The values of the model's symbolic inputs, by variable or by name.
    potentials : sequence of tensors
        Further log terms. Each is summed over its entries.
    coords : mapping
        From a variable or its name to the labels of its entries; for several axes, a tuple of
        labels or None for each. Without it, an axis takes the categories that index it, or the
        index of the Series observed on it.
    method : Auto, Exact, Lattice, Sampler or Loopy
        By default ``Auto()``.
    seed : int or Generator
        The same seed gives the same result.
    device : str
        ``"cpu"`` for the C kernels, ``"cuda"`` or ``"cuda:N"``, or ``"jax"`` for JAX's default.
    client : dask.distributed.Client, optional
        Its workers share the work. Data in `realized` and `inputs` may then be Dask arrays,
        chunked along the leading axis, which stay on the workers.
    progress : bool
        Whether work of over two seconds shows a bar, here and in the posterior's lookups.

    Raises
    ------
    ModelError, ImpossibleEvidence, TooLarge, NotConverged

    Examples
    --------
    >>> import aesara.tensor as at
    >>> srng = at.random.RandomStream(0)
    >>> ill = srng.bernoulli(0.1, name="ill")
    >>> test = srng.bernoulli(at.switch(ill, 0.9, 0.2), name="test")
    >>> infer(realized={test: 1})[ill].probs.round(3)
    array([0.667, 0.333])
    """
    method = as_method(method)
    check_device(device)
    options, is_chunked = Options(seed, device), has_chunks(client, realized, inputs)
    with Progress("infer", enabled=progress):
        if is_chunked:
            arguments = model, realized, inputs, potentials, coords, do
            return Posterior.of(fit_chunks(*arguments, method, options, client), progress)
        if not model or type(model[0]) is not FactorGraph:
            converted = in_aesara(model, realized, potentials, coords, inputs=inputs, do=do)
            model, realized, potentials, coords, inputs, do = converted
            posed = without_conditions(model, realized, inputs, potentials, do)
            model, realized, inputs, potentials, do = posed
        problem = read_problem(model, realized, inputs, potentials, coords, do)
        call = Call(problem, method, options)
        if client is not None:
            share_out(call, client)
        return Posterior.of(call, progress)
