"""On a device, each loop of the engines that propose and weigh is one program."""

import gc
import pickle

import aeppl_sigma as sg
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.automorphisms import find_symmetry
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.planner import plan
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import weigh
from aeppl_sigma.inference.gaussian.approximation import _Hypercubes, approximate
from aeppl_sigma.inference.gaussian.chains import Chains
from aeppl_sigma.inference.gaussian.importance import importance_sample
from aeppl_sigma.inference.particles.adaptive import AdaptiveSampler
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.folded import Folded, Labelling
from aeppl_sigma.inference.particles.modes import Mode, bfgs
from aeppl_sigma.inference.particles.proposal import Mixture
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


def test_an_adaptation_is_one_launch_for_any_rounds_and_as_good_as_the_hosts(count_device):
    """On a parabola, whose two arms fold onto each other."""
    srng, grid = at.random.RandomStream(0), np.linspace(-6, 6, 2001)
    x = srng.normal(0, 1, size=2)
    realized = {srng.normal(x[1] - x[0] ** 2, 0.1): 0.0}
    host, device = density_of(realized, backend=Host()), density_of(realized)
    labelling = Labelling(find_symmetry(host), (np.ones(2), np.ones(2)))
    log_joint = stats.norm.logpdf(grid) + stats.norm.logpdf(grid**2, 0, np.hypot(1, 0.1))

    def adapted(density, rounds, components):
        rng = np.random.default_rng(rounds)
        modes = [Mode(rng.random(2), np.eye(2), 0.0) for _ in range(components)]
        first = Folded.of(Mixture.around(modes, *host.prior()), labelling)
        rows = JointParticles.of(*first.draw(32 * components, 8, rng), 8, rng)
        sampler, weighted = AdaptiveSampler(density, Budget(0.03), rng), weigh(host, rows, first)
        with count_device() as counts:
            best = sampler._adapt(weighted, rounds, first)
        assert best.shares.min() > 0 and best.fixed in (2, 2 + components * (components > 1))
        found = weigh(host, JointParticles.of(*best.draw(1024, 8, rng), 8, rng))
        error = found.evidence[0] - logsumexp(log_joint, b=0.006)
        assert abs(error) < 4 / found.effective_size**0.5
        return found.effective_size, counts

    adapted(device, 1, 1)
    (poor, short), (good, long) = adapted(device, 1, 2), adapted(device, 12, 3)
    assert short == long and long.programs == ["jit(_adapted)"] and not long.compilations
    assert good > 1.5 * poor and good > 0.6 * adapted(host, 12, 3)[0]


def test_a_device_makes_latin_hypercubes_with_unrelated_coordinates():
    cubes = _Hypercubes((75, 4, 200), 2, np.random.default_rng(0), is_staged=True)
    found = DEVICE.fetch(DEVICE.run(Memo(), _Hypercubes.__getitem__, cubes, np.arange(150)))
    for cube in found.reshape(2, 300, 200):
        assert_allclose(np.diff(np.sort(cube, 0), axis=0), 1 / 300)
        correlations = np.corrcoef(cube.T)[np.triu_indices(200, 1)]
        assert 0.9 < correlations.std() * 300**0.5 < 1.1 and abs(correlations).max() < 0.35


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


def test_products_in_float32_ask_a_gpu_for_all_their_digits():
    from aeppl_sigma.ops.jax.devices import enable_x64, jit_on
    from aeppl_sigma.ops.jax.tracing import pure_function

    x, value, texts = at.fmatrix(), np.ones((40, 40), "float32"), []

    def record(function):
        texts.append(str(jax.make_jaxpr(function)(value)))

    jit_on("jax", lambda: record(lambda y: y @ y))()
    DEVICE.run(Memo(), lambda: record(lambda y: y @ y))
    with enable_x64(True):
        record(pure_function([x], [x @ x]))
    assert all("HIGHEST" in text for text in texts)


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
            with count_device() as weighing:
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
    points = weighted.particles.points
    assert weighing.uploaded_bytes < points.nbytes / 2
    for rows, block in DEVICE.fetch(list(weighted.particles.resident.values())):
        is_own = np.diff(rows, prepend=-1) > 0
        assert np.array_equal(block.reshape(len(rows), -1)[is_own], points[rows[is_own]])
    assert not pickle.loads(pickle.dumps(weighted.particles)).resident
    assert moves.programs == ["jit(_moves)"] * 3
    held = len(_copies)
    del found, weighted, chains
    gc.collect()
    assert len(_copies) < held
