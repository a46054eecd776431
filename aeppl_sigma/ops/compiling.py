"""Turn one of our graphs into a function, without Aesara's rewrites or linkers."""

import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import Evaluator, toposort
from aeppl_sigma.backend.native import build_together, compiling
from aeppl_sigma.errors import ModelError
from aeppl_sigma.ops.fusion.rewrite import fuse
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
from aesara.compile.mode import optdb
from aesara.graph.basic import Variable
from aesara.graph.fg import FunctionGraph
from aesara.graph.rewriting.basic import graph_rewriter


def check_device(device: str) -> None:
    """Raise `ModelError` unless graphs can be run on `device`."""
    if device == "cpu":
        return
    if not isinstance(device, str) or not re.fullmatch(r"jax|cuda(:[0-9]{1,6})?", device):
        raise ModelError(f"Expected the device 'cpu', 'jax', 'cuda' or 'cuda:N', got {device!r}.")
    if importlib.util.find_spec("jax") is None:
        extra = device.partition(":")[0]
        raise ModelError(
            f'The device {device!r} needs JAX. Run `pip install ".[{extra}]"` in a clone of '
            "aeppl_sigma, or use device='cpu'."
        )
    from aeppl_sigma.ops.jax.devices import find_device

    find_device(device)


def when_read(result: Any) -> Any:
    """A result of ``fetch=False`` as an array. A large one leaves its device only when read."""
    if isinstance(result, np.ndarray | np.generic):
        return result
    from aeppl_sigma.ops.jax.devices import SMALL_SIZE, Unfetched

    return Unfetched(result) if result.size > SMALL_SIZE else np.asarray(result)


def compile_graph(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    device: str = "cpu",
    wait: bool = True,
    fetch: bool = True,
) -> Callable[..., list[Any]]:
    """The function from the values of `inputs` to a list of the values of `outputs`.

    Arguments must be arrays of their variables' dtypes. Results may be views of the arguments or
    of constants. Shared variables are read at each call. The function can be pickled.

    Parameters
    ----------
    device : str
        "cpu" for the native kernels; "jax", "cuda" or "cuda:N" for JAX.
    wait : bool
        If False, an Op whose kernel is not yet built runs on NumPy, and no compiler is started.
    fetch : bool
        If False, results stay on the device, where the next call can take them as arguments.

    Examples
    --------
    >>> import aesara.tensor as at, numpy as np
    >>> x = at.dvector()
    >>> compile_graph([x], [at.sqrt(x).sum()])(np.array([9.0, 16.0]))
    [array(7.)]
    """
    check_device(device)
    with building():
        fused = fuse(inputs, outputs)
        if device == "cpu":
            with compiling(wait):
                ops = (node.op for node in toposort(fused, set(inputs)))
                build_together(op.source for op in ops if isinstance(op, KernelOp) and op.source)
                return Evaluator(inputs, fused)
    from aeppl_sigma.ops.jax.devices import DeviceFunction

    return DeviceFunction(inputs, fused, device, fetch)


@graph_rewriter
def _prepare_jax(fgraph: FunctionGraph) -> None:
    """Runs in JAX mode alone, so that JAX is imported only for those who ask for it."""
    from aeppl_sigma.ops.jax.linking import prepare_for_linker

    prepare_for_linker(fgraph)


optdb.register("aeppl_sigma_jax", _prepare_jax, "jax", position=0.005)
