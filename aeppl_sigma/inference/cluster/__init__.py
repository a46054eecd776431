"""`infer` on a Dask cluster.

For data in chunks, `separation` proves on an `outline` of the model that it can be `split`. Each
chunk's `sender` gives a message, whose `product` is a potential of the global latents. `fit` solves
that model, by `newton` where it can. For data in memory, see `networks` and `inference.sharing`.
"""

import sys
from collections.abc import Mapping
from typing import Any

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.auto import Auto
from aeppl_sigma.inference.cluster.chunks import is_chunked
from aeppl_sigma.inference.cluster.networks import solve_rows
from aeppl_sigma.inference.exact import Exact
from aeppl_sigma.inference.method import require
from aeppl_sigma.inference.online.call import Call
from aeppl_sigma.inference.problem import TableProblem
from aeppl_sigma.inference.sharing import Workers


def has_chunks(client: Any, *arguments: Any) -> bool:
    """Whether any of these `arguments` of `infer` holds Dask's data. It checks the `client`."""
    if client is not None:
        is_running = hasattr(client, "submit") and getattr(client, "status", "") == "running"
        expected = "a running `dask.distributed.Client` that is not asynchronous"
        require(is_running and not client.asynchronous, "client", expected, client)
    if "dask" not in sys.modules:
        return False
    values = (x for own in arguments for x in (own.values() if isinstance(own, Mapping) else [own]))
    if (found := any(map(is_chunked, values))) and client is None:
        raise ModelError(
            "Data in Dask arrays need a `dask.distributed.Client`, as in `infer(..., "
            "client=client)`. If they fit in memory, you may `compute()` them instead."
        )
    return found


def share_out(call: Call, client: Any) -> None:
    """Solve a `call` on data in memory, with the workers' help."""
    problem, method = call.base, call.method
    with (workers := Workers(client)).sharing(call.options.device):
        has_rows = isinstance(problem, TableProblem) and len(problem.observed.states) > 1
        if has_rows and type(method) in (Auto, Exact) and not problem.tables.has_families:
            call.result = solve_rows(problem, method.memory, call.options, workers)
        else:
            call.result  # noqa: B018  (solves it)
