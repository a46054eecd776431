"""On a device, each loop of the engines that propose and weigh is one program."""

import gc
import pickle

import aeppl_sigma as sg
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.planner import plan
from aeppl_sigma.inference.gaussian.approximation import approximate
from aeppl_sigma.inference.gaussian.chains import Chains
from aeppl_sigma.inference.gaussian.importance import importance_sample
from aeppl_sigma.inference.particles.modes import bfgs
from aeppl_sigma.inference.problem.front_ends import read_problem

import aesara.tensor as at
import numpy as np
import pytest
from aesara.raise_op import Assert
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

from tests.models import moments_on

jax = pytest.importorskip("jax")

DEVICE = Host("jax")
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
pytestmark = pytest.mark.usefixtures("quick_compiler")


def scale_of_counts(y):
    """The posterior mean and sd of the scale in `counts`, and the log evidence."""
    scales = np.linspace(0.005, 3.995, 400)
    terms = stats.poisson.logpmf(y[:, None, None], np.exp(1 + scales[:, None] * NODES))
    log_joint = logsumexp(terms, -1, WEIGHTS / WEIGHTS.sum()).sum(0) + stats.halfnorm.logpdf(scales)
    return *moments_on(scales, log_joint), logsumexp(log_joint) + np.log(0.01)


def counts(size):
    srng = at.random.RandomStream(0)
    scale = srng.halfnormal(0, 1, name="scale")
    return scale, srng.poisson(at.exp(srng.normal(1, scale, size=size)))


def density_of(realized, potentials=(), backend=DEVICE):
    problem = read_problem((), realized, None, potentials)
    return Density(plan(problem, sg.Auto().planning).layout({}), problem.values, backend)


def test_particles_with_local_latents_compile_nothing_for_new_data(count_device):
    scale, y = counts(5)
    for seed, data in enumerate(np.array([[1, 9, 4, 0, 12], [2, 7, 11, 0, 3]])):
        with count_device() as found:
            post = sg.infer(realized={y: data}, seed=seed, device="jax", progress=False)
        mean, sd, log_evidence = scale_of_counts(data)
        assert abs(post[scale].mean - mean) < 4 * post[scale].mcse
        assert abs(post.log_evidence - log_evidence) < 4 * post.log_evidence_se
        assert_allclose(post[scale].sd, sd, rtol=0.05)
    assert not found.compilations and found.launches < 60
    assert pickle.loads(pickle.dumps(post))["scale"].mean == post[scale].mean


def test_a_search_is_one_launch_and_its_data_stay_on_the_device(count_device):
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    x, y = rng.normal(size=(20_000, 4)), rng.laplace(size=20_000)
    realized = {srng.t(4, at.dot(x, srng.laplace(0, 1, size=4)), 1): y}
    density, starts = density_of(realized), rng.normal(size=(8, 4))
    bfgs(density, starts, np.ones(4))
    with count_device() as found:
        points, heights, _ = bfgs(density, starts[:5] + 1, np.ones(4))
    assert found.programs == ["jit(_exact)", "jit(_searched)"] and not found.compilations
    assert found.uploaded_bytes + found.fetched_bytes < x.nbytes / 20
    truth = stats.t(4).logpdf(y - points @ x.T).sum(1) + stats.laplace.logpdf(points).sum(1)
    assert_allclose(heights, truth)
    assert np.ptp(heights) < 0.05


def test_a_search_takes_differences_where_the_gradient_is_nan():
    x = at.random.RandomStream(0).laplace(0, 100, size=4)
    potentials = [at.sqrt(at.maximum(x[0] - 1e3, 0) * x[1] ** 2), -((x - 3) ** 2).sum()]
    points = bfgs(density_of({}, potentials), np.ones((2, 4)), np.ones(4))[0]
    assert_allclose(points, 3, atol=0.1)


def test_a_check_that_fails_inside_a_loop_is_raised():
    x, memo = at.dvector(), Memo()
    doubled = Assert("too far")(2 * x, x[0] < 50)

    def stage(backend, rows):
        program = backend.compile([x], [doubled])
        return backend.iterate(lambda _, old: (program(*old), old[0] < 0), [], [rows], 5)

    assert DEVICE.fetch(DEVICE.run(memo, stage, DEVICE, np.ones(1)))[0] == 32
    with pytest.raises(AssertionError, match="too far"):
        DEVICE.run(memo, stage, DEVICE, np.full(1, 10.0))


def test_gaussian_messages_and_their_chains(count_device):
    from aeppl_sigma.inference.density.stages import _copies

    (_, y), rng = counts(30), np.random.default_rng(0)
    for _ in range(2):
        data = rng.poisson(np.exp(1 + 0.7 * rng.normal(size=30)))
        with count_device() as fit:
            found = approximate(read_problem((), {y: data}, None, ()), DEVICE, rng, 1e9)
            weighted = importance_sample(found, 0.03, 1e9, rng)
            chains = Chains(found, rng)
            chains.warm_up()
        with count_device() as moves:
            draws = list(chains.advance(np.ones(48), np.s_[:1]))
        mean, sd, log_evidence = scale_of_counts(data)
        assert abs(weighted.evidence[0] - log_evidence) < 4 * weighted.evidence[1]
        estimate = next(x for site, x in weighted.estimates.items() if site.name == "scale")
        scales = np.exp(np.concatenate(draws)[..., found.marginal.surrogate.outer])
        assert_allclose([estimate.mean, scales.mean()], mean, atol=0.12 * sd)
        assert_allclose([estimate.sd, scales.std()], sd, rtol=0.08)
    assert not fit.compilations and fit.launches < 60
    assert moves.programs == ["jit(_moves)"] * 3
    held = len(_copies)
    del found, weighted, chains
    gc.collect()
    assert len(_copies) < held
