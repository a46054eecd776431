"""The fused lattice on a CUDA device, beside hand-written JAX and PyTorch and our own C path."""

import os
from functools import partial

from benchmarks.harness import Case, Unavailable
from benchmarks.workloads import _messages, lattice

DEVICE = "cuda"

# Or JAX would take most of the memory, which the peers need too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def ours(device, family, variants):
    inputs, weight = lattice.graph(family, len(variants[0][0]))
    from aeppl_sigma.ops import compile_graph

    function = compile_graph(inputs, [weight], device)
    return _messages.cycling(lambda *values: function(*values)[0], variants)


def with_jax(family, variants):
    import jax

    if jax.default_backend() != "gpu":
        raise Unavailable("the peers' JAX has no CUDA support")
    run = lattice.with_jax(family, variants)
    return lambda i: jax.device_get(run(i))


def with_torch(family, variants):
    import torch
    from torch.distributions import Normal, StudentT

    law = Normal if family == "normal" else partial(StudentT, lattice.DEGREES)

    @torch.compile
    def weight(x, first, y, second, scale):
        target = law(lattice.SLOPE * x[:, None], scale, validate_args=False).log_prob(y[None, :])
        return torch.softmax(torch.logsumexp(target[None] - second, -1) - first, -1)

    resident = [[torch.as_tensor(x, device=DEVICE) for x in values] for values in variants]
    return _messages.cycling(lambda *values: weight(*values).cpu().numpy(), resident)


def cases():
    from aeppl_sigma.errors import ModelError
    from aeppl_sigma.ops import check_device

    try:
        check_device(DEVICE)
    except ModelError:
        raise Unavailable("JAX is missing, or finds no CUDA device") from None
    for family in ("normal", "Student-t"):
        for size in (1024, 4096, 16384):
            yield Case(
                f"{family}, K = {size}",
                lattice.problem(size),
                partial(ours, DEVICE, family),
                {
                    "jax.jit": partial(with_jax, family),
                    "torch.compile": partial(with_torch, family),
                },
                target=2,
                also={"our C path": partial(ours, "cpu", family)},
            )
