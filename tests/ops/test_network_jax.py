from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.network import Network

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.networks import grid_edges, random_case

jax = pytest.importorskip("jax")
export = pytest.importorskip("jax.export")

from aeppl_sigma.ops.jax import jax_function  # noqa: E402
from aeppl_sigma.ops.network import jax_solver, jax_waves  # noqa: E402


@pytest.mark.parametrize(
    "options, wave",
    [({"seed": 30, "rows": 3}, 8), ({"seed": 7, "spread": 400.0}, 4096)],
)
def test_every_query_agrees_with_the_native_form(options, wave, monkeypatch):
    monkeypatch.setattr(jax_waves, "WAVE", wave)
    monkeypatch.setattr(jax_solver, "_CELLS_AT_ONCE", wave * 1200)
    case = random_case(**options, zeros=0.05)
    net = Network(case.sizes, case.groups, 1e9, case.columns, case.optional)
    tables = [placeholder(table.shape) for table in case.tables]
    evidence = placeholder(case.evidence.shape, "int64")
    rng = np.random.default_rng(0)
    draws = rng.integers(case.rows, size=50), rng.random((50, len(case.sizes)))
    logs = [at.log(tables[0]), *tables[1:]]
    total = net.log_partition(logs, evidence)
    outputs = [
        *aesara.grad(total @ np.arange(1.0, case.rows + 1), tables),
        *net.marginals(logs, evidence),
        *net.table_beliefs(logs, [0, 1], evidence),
        net.mode(logs, evidence)[0],
        net.draw(logs, *draws, evidence),
    ]
    values = [case.evidence, np.exp(case.tables[0] / options.get("spread", 1)), *case.tables[1:]]
    functions = [compile_graph([evidence, *tables], outputs, device) for device in ("jax", "cpu")]
    found, expected = [function(*values) for function in functions]
    for x, y in zip(found, expected):
        assert_allclose(x, y, atol=1e-9)


def lowered_chain(length):
    net = Network([3] * length, [grid_edges(1, length)], 1e9)
    table = placeholder((1, 1, 3, 3))
    function = jax.jit(jax_function([table], [*net.marginals([table]), *net.mode([table])]))
    return export.export(function, platforms=["cuda"])(np.zeros((1, 1, 3, 3))).mlir_module()


def test_it_lowers_for_cuda_to_a_program_that_does_not_grow():
    short, long = lowered_chain(10), lowered_chain(200)
    assert "callback" not in long
    assert long.count("stablehlo.") < 1.1 * short.count("stablehlo.")
