"""What importing the package does to the process."""

import os
import subprocess
import sys

SCRIPT = """
import gc, os, sys
flags, frozen = os.environ.get("AESARA_FLAGS"), gc.get_freeze_count()
import aeppl_sigma, aesara
assert gc.isenabled() and gc.get_freeze_count() == frozen
assert os.environ.get("AESARA_FLAGS") == flags
assert not {"jax", "tqdm", "matplotlib", "pandas", "networkx"} & set(sys.modules)
print(aesara.config.blas__ldflags)
"""


def test_import_is_light_and_keeps_the_users_settings(tmp_path):
    (tmp_path / "aesararc").write_text("[blas]\nldflags = -lm\n")
    environment = os.environ | {"AESARARC": str(tmp_path / "aesararc")}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert (run.stdout.strip(), run.stderr) == (b"-lm", b"")


UNRELATED = """
import aeppl, aesara, aesara.tensor as at

def rewritten():
    x = at.matrix("x")
    y = at.random.RandomStream(0).normal(at.logsumexp(x * x, 1), 2.0, name="y")
    logp, (value,) = aeppl.joint_logprob(y)
    function = aesara.function([x, value], [logp, aesara.grad(logp, x)])
    return aesara.dprint(function, file="str"), str(function([[1.0, 2.0]], [0.5]))

before = rewritten()
import aeppl_sigma
assert rewritten() == before
"""


def test_import_changes_nothing_for_graphs_without_our_ops():
    flags = os.environ.get("AESARA_FLAGS", "") + ",blas__ldflags=,cxx="
    script = "import setuptools" + UNRELATED  # on Python 3.12 it provides Aesara's distutils
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"AESARA_FLAGS": flags}, check=True
    )
