"""Building kernels, and what the common headers promise."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aeppl_sigma.backend import native
from aeppl_sigma.backend.resources import thread_count

import aesara
import numpy as np
import pytest

PROBE = Path(__file__).with_name("probe.cpp")
LOAD = f"""
import os, signal, numpy as np
from aeppl_sigma.backend.native import load_kernel
kernel = load_kernel({str(PROBE)!r})
def works():
    return np.allclose(kernel.apply(0, np.zeros(9999)), 1)
"""

needs_compiler = pytest.mark.skipif(not aesara.config.cxx, reason="no compiler")


def start(script, cache, flags="", **environment):
    environment = os.environ | {"AESARA_FLAGS": f"base_compiledir={cache},{flags}"} | environment
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def assert_succeeds_silently(process):
    assert process.communicate(timeout=120)[1] == "" and process.returncode == 0


@pytest.fixture(params=["", "-mno-avx512f"])
def probe(request):
    if request.param and "avx512f" not in native._processor():
        pytest.skip("this machine's own build is the portable one")
    with aesara.config.change_flags(gcc__cxxflags=request.param):
        return native.load_kernel(PROBE) or pytest.skip("no compiler")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("which", "function"), list(enumerate([np.exp, np.log, np.log1p])))
def test_exp_and_log_are_within_two_ulp_and_right_at_the_edges(probe, which, function, dtype):
    rng = np.random.default_rng(0)
    ranges = [rng.uniform(-limit, limit, 5000) for limit in (1e-9, 2, 110, 760)]
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, -1, 1, 1e-42, 5e-324]
    with np.errstate(all="ignore"):
        x = np.concatenate([*ranges, np.exp(rng.uniform(-745, 709, 5000)), edges]).astype(dtype)
        exact = function(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
    found, finite = probe.apply(which, x), np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (abs(found[finite] - exact[finite]) <= 2 * np.spacing(abs(rounded[finite]))).all()


def test_python_threads_may_call_at_once(probe):
    arrays = np.random.default_rng(0).normal(size=(40, 20_000))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: probe.apply(0, x), arrays))
    np.testing.assert_allclose(found, np.exp(arrays), rtol=1e-15)


def test_a_failed_allocation_in_a_task_is_a_memory_error(probe):
    with pytest.raises(MemoryError):
        probe.exhaust()
    assert probe.apply(0, np.zeros(1)) == 1


@needs_compiler
def test_processes_share_a_cache_and_survive_forks_and_interrupts(tmp_path):
    forks = """
assert works()
for _ in range(3):
    if not (child := os.fork()):
        os._exit(not works())
    assert os.waitpid(child, 0)[1] == 0 and works()
"""
    interrupted = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.05)
try:
    kernel.spin()
except KeyboardInterrupt:
    assert works()
"""
    processes = [
        start(LOAD + forks, tmp_path, PYTHONWARNINGS="ignore::DeprecationWarning"),
        start(LOAD + interrupted, tmp_path),
        start(LOAD + "assert works() and kernel.workers() == 1", tmp_path, OMP_NUM_THREADS="1"),
    ]
    for process in processes:
        assert_succeeds_silently(process)
    assert [path.suffix for path in tmp_path.glob("*/aeppl_sigma_*")] == [".so"]


@needs_compiler
def test_a_process_killed_while_it_compiles_leaves_a_working_cache(tmp_path):
    process = start(LOAD + "kernel.spin()", tmp_path)
    while not any(tmp_path.glob("*/aeppl_sigma_*")) and process.poll() is None:
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert_succeeds_silently(start(LOAD + "assert works()", tmp_path))


def test_without_a_compiler_answers_are_right_and_nothing_is_said(tmp_path):
    script = """
from aeppl_sigma.ops import log_contract
import aesara, aesara.tensor as at
assert kernel is None
x = at.vector()
total = log_contract([-(x[:, None] - x) ** 2], [0, 1])
assert np.isclose(aesara.function([x], total)([0.0, 1.0]), np.log(2 + 2 / np.e))
"""
    assert_succeeds_silently(start(LOAD + script, tmp_path, PATH=str(tmp_path)))


@pytest.mark.parametrize("compiler", ["", "no-such-compiler"])
def test_a_compiler_that_is_turned_off_or_missing(compiler):
    with aesara.config.change_flags(cxx=compiler):
        assert native.load_kernel(PROBE) is None


@needs_compiler
@pytest.mark.parametrize(
    "code", ["#error not_today", "extern int not_today; [[gnu::used]] int* x = &not_today;"]
)
def test_no_waiting_when_asked_and_a_warning_when_the_build_fails(tmp_path, code):
    source = tmp_path / "broken.cpp"
    source.write_text(code)
    with native.compiling(False):
        assert native.load_kernel(source) is None
    with pytest.warns(RuntimeWarning, match="not_today"):
        assert native.load_kernel(source) is None


@needs_compiler
@pytest.mark.skipif(thread_count() < 2, reason="one thread")
def test_threadpoolctl_limits_kernels_that_are_loaded_in_its_block():
    script = f"""
import aeppl_sigma, os, threadpoolctl
def threads():
    return set(os.listdir("/proc/self/task"))
with threadpoolctl.threadpool_limits(1):
    before = threads()
    exec({LOAD!r})
    assert works() and not threads() - before
assert works() and threads() - before
"""
    assert_succeeds_silently(start(script, aesara.config.base_compiledir))


ANSWER = """
import aesara, aesara.tensor as at
x = at.dscalar()
assert aesara.function([x], x)(2) == 2
"""
NOEXEC = """
import os, types
os.statvfs = lambda path: types.SimpleNamespace(f_flag=os.ST_NOEXEC)
"""


@needs_compiler
@pytest.mark.parametrize("fault", ["unwritable", "noexec everywhere"])
def test_an_unusable_cache_gives_one_notice(tmp_path, fault):
    (tmp_path / "file").touch()
    (temporary := tmp_path / "temporary").mkdir()
    if fault == "unwritable":
        script, flags = LOAD + "assert works()", f"compiledir={tmp_path}/file/cache"
    else:
        script, flags = NOEXEC + LOAD + "assert kernel is None" + ANSWER, ""
    process = start(script, tmp_path, flags, TMPDIR=str(temporary))
    (notice,) = process.communicate(timeout=120)[1].splitlines()
    assert process.returncode == 0 and f"the compile cache {tmp_path}" in notice
    assert not any(temporary.iterdir())
