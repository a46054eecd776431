"""The loops of EP and VMP on a device, and the Op that solves their normal laws."""

import pickle
import tracemalloc

import aeppl_sigma as sg
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.loops import repeat, require, when, xp
from aeppl_sigma.inference.ep import solvers

import aesara.tensor as at
import numpy as np
import pytest
from scipy import sparse


def ratings(rng):
    srng = at.random.RandomStream(0)
    skill, pairs = srng.normal(0, spread := at.dscalar(), size=6), np.triu_indices(6, 1)
    won = srng.bernoulli(at.sigmoid(skill[pairs[0]] - skill[pairs[1]]))
    return skill, {"realized": {won: rng.random(15) < 0.7}, "inputs": {spread: 1 + rng.random()}}


def mixture(rng):
    srng = at.random.RandomStream(0)
    centre, label = srng.normal(0, 10, size=2), srng.bernoulli(0.5, size=30)
    y = srng.normal(centre[label], srng.gamma(2, 2) ** -0.5)
    return centre, {"realized": {y: rng.normal(np.arange(30) % 2 * 4)}}


@pytest.mark.parametrize(("model", "method"), [(ratings, sg.EP), (mixture, sg.VMP)])
def test_all_sweeps_are_one_program_for_any_values(model, method, count_device):
    transfers = set()
    for seed in range(2):
        x, posed = model(np.random.default_rng(seed))
        with count_device() as counts:
            post = sg.infer(**posed, method=method(), seed=seed, device="jax")
        assert (counts.compilations, counts.launches) == (not seed, 1)
        transfers.add((counts.uploads, counts.fetches))
        expected = sg.infer(**posed, method=method(), seed=seed)
        assert np.isclose(pickle.loads(pickle.dumps(post)).log_evidence, expected.log_evidence)
        np.testing.assert_allclose(np.sort(post[x].mean), np.sort(expected[x].mean), atol=1e-4)
        np.testing.assert_allclose(np.sort(post[x].sd), np.sort(expected[x].sd), atol=1e-4)
    assert len(transfers) == 1 and len(post.residuals) > 3


class Counter:
    moving, total = ("total",), 0

    def add_odd_numbers(self, limit):
        def add(n):
            self.total = self.total + n
            return n

        def step(n, _):
            require(self.total < 50, ValueError("too much"))
            return n + 1 < limit, n + 1, when(n % 2 == 1, lambda: add(n), 0) * xp.ones(2)

        return repeat(step, 0, None)


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_loops_change_attributes_and_raise_errors(device):
    if device == "jax":
        pytest.importorskip("jax")
    counter = Counter()
    n, last = Host(device).run_on([counter], lambda: counter.add_odd_numbers(6))
    assert (n, last.tolist(), counter.total) == (6, [5, 5], 9)
    with pytest.raises(ValueError, match="too much"):
        Host(device).run_on([counter], lambda: counter.add_odd_numbers(np.inf))


def test_programs_that_read_other_arguments_are_not_confused():
    pytest.importorskip("jax")
    counters = Counter(), Counter()
    counters[1].total = 5
    found = [Host("jax").run_on(counters, lambda own=own: own.total + 1) for own in counters]
    assert found == [1, 6]


@pytest.mark.parametrize("seed", range(6))
def test_random_sparse_laws_match_dense_algebra(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(20, 400))
    reads = sparse.random(size, size, 2.5 / size, random_state=seed).toarray()
    reads[:, : seed % 3] = rng.normal(size=(size, seed % 3)) / 3  # columns that all rows read
    rows, others = np.vstack([np.eye(size), reads]), np.roll(reads, 1, 1)
    precisions, shifts = (
        np.r_[np.full(size, 3), rng.uniform(-0.1, 2, size)],
        rng.normal(size=2 * size),
    )
    covariance, solver = (
        np.linalg.inv(rows.T * precisions @ rows),
        solvers.Joint(sparse.csr_matrix(rows), 1e9),
    )
    law = solver.solve(precisions, shifts)
    np.testing.assert_allclose(law.mean, covariance @ (shifts @ rows), atol=1e-10)
    np.testing.assert_allclose(law.variances, (rows @ covariance * rows).sum(1), atol=1e-10)
    assert np.isclose(law.log_determinant, -np.linalg.slogdet(covariance)[1])
    monkeypatch.setattr(solvers, "_ROWS_AT_ONCE", 100)
    found = solver.variances_of(law, sparse.csr_matrix(others))
    np.testing.assert_allclose(found, (others @ covariance * others).sum(1), atol=1e-10)
    with np.errstate(all="ignore"):
        assert np.isnan(solver.solve(-precisions, shifts).log_determinant)


@pytest.mark.parametrize(("count", "share"), [(30, 1), (2000, 0.1)])
def test_long_rows_stay_joint_in_the_memory_of_their_dense_form(count, share):
    reads = sparse.random(count, 400, share, random_state=0)
    rows = sparse.vstack([sparse.identity(400), reads], "csr")
    tracemalloc.start()
    solver = solvers.joint_solver(rows, 40 * 400**2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    law = solver.solve(np.ones(count + 400), np.ones(count + 400))
    np.testing.assert_allclose(law.diagonal, np.linalg.inv((rows.T @ rows).toarray()).diagonal())
    assert peak < 100 * 400 * (count + 400)


def test_a_small_machine_does_not_change_the_answer(monkeypatch):
    monkeypatch.setattr(solvers, "memory_limit", lambda memory: memory or 100)
    _, posed = ratings(np.random.default_rng(0))
    with pytest.raises(sg.TooLarge, match="independent normals"):
        sg.infer(**posed, method=sg.EP())
    assert "independent normals" in str(sg.infer(**posed, method=sg.EP(memory=100)).plan)
