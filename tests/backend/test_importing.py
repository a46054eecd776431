"""What importing the package does to the process, and to its workers."""

import os
import pickle
import subprocess
import sys

import aeppl_sigma as sg

import aesara.tensor as at
import pytest


def run(script, given=b"", **variables):
    """What a new process prints. It must succeed, with nothing on its standard error."""
    command = [sys.executable, "-W", "error", "-c", script]
    done = subprocess.run(command, input=given, env=os.environ | variables, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode().strip()


LIGHT = """
import gc, os, sys, numpy
sys.excepthook = print
def state():
    process = gc.isenabled(), gc.get_freeze_count(), sys.excepthook
    return process, dict(os.environ), list(sys.path), hasattr(numpy, "obj2sctype")
before = state()
import aeppl_sigma, aesara
assert state() == before
heavy = {"jax", "tqdm", "matplotlib", "pandas", "networkx", "setuptools"}
assert not heavy & {name.partition(".")[0] for name in sys.modules}
print(aesara.config.blas__ldflags)
"""


def test_import_is_light_and_keeps_the_users_settings(tmp_path):
    (tmp_path / "aesararc").write_text("[blas]\nldflags = -lm\n")
    assert run(LIGHT, AESARARC=str(tmp_path / "aesararc")) == "-lm"


def test_the_warning_filters_of_numpy_and_scipy_are_kept():
    script = "import {}, scipy.stats, warnings; print(sorted(map(str, warnings.filters)))"
    assert run(script.format("aeppl_sigma")) == run(script.format("scipy.sparse"))


UNRELATED = """
import sys, types
# Only the workarounds come first, and none of our Ops or rewrites.
package = sys.modules["aeppl_sigma"] = types.ModuleType("aeppl_sigma")
package.__path__ = {path}
import aeppl_sigma.backend, aeppl, aesara, aesara.tensor as at

def rewritten():
    x = at.matrix("x")
    y = at.random.RandomStream(0).normal(at.logsumexp(x * x, 1), 2.0, name="y")
    logp, (value,) = aeppl.joint_logprob(y)
    function = aesara.function([x, value], [logp, aesara.grad(logp, x)])
    return aesara.dprint(function, file="str"), str(function([[1.0, 2.0]], [0.5]))

before = rewritten()
del sys.modules["aeppl_sigma"]
import aeppl_sigma
assert aeppl_sigma.infer and rewritten() == before
"""


def test_import_changes_nothing_for_graphs_without_our_ops():
    flags = os.environ.get("AESARA_FLAGS", "") + ",cxx="
    run(UNRELATED.format(path=list(sg.__path__)), AESARA_FLAGS=flags)


def test_a_worker_may_unpickle_a_variable_before_it_imports_anything():
    x = at.random.RandomStream(0).bernoulli(0.1)
    script = """
import pickle, sys
assert "numpy" not in sys.modules
x = pickle.load(sys.stdin.buffer)
import aeppl_sigma
print(aeppl_sigma.infer(x, progress=False)[x].mean)
"""
    assert float(run(script, pickle.dumps(x))) == pytest.approx(0.1)


def test_aeppl_may_be_imported_first():
    script = "import aeppl, aesara; print(aeppl.joint_logprob.__name__, aesara.__spec__.name)"
    assert run(script) == "joint_logprob aesara"


def test_aesaras_extensions_leave_their_names_to_pytensor():
    script = """
import sys
sys.modules["lazylinker_ext"] = theirs = object()
import aeppl_sigma, aesara, aesara.tensor as at
x = at.dscalar()
assert aesara.function([x], x)(2) == 2
assert sys.modules["lazylinker_ext"] is theirs
print([name for name in sys.modules if "lazylinker_ext" in name])
"""
    assert run(script) == "['lazylinker_ext']"


def test_a_device_leaves_the_precision_of_jax_alone():
    pytest.importorskip("jax")
    script = """
import aeppl_sigma as sg, aesara.tensor as at, jax
x = at.random.RandomStream(0).bernoulli(0.1)
mean = sg.infer(x, device="jax")[x].mean
print(abs(mean - 0.1) < 1e-15, jax.numpy.ones(1).dtype)
"""
    assert run(script, JAX_ENABLE_X64="0") == "True float32"


def test_random_variables_keep_their_static_shapes():
    sizes = {None: (), 1: (1,), (4, 0): (4, 0), (at.lscalar(), 3): (None, 3)}
    for size, shape in sizes.items():
        assert at.random.normal(size=size).type.shape == shape
        assert at.random.dirichlet([1.0, 1.0], size=size).type.shape == (*shape, 2)
