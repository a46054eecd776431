"""Badly conditioned Gaussian models, against one big normal in high precision."""

import pickle

import aeppl_sigma as sg

import aeppl
import aesara
import aesara.tensor as at
import mpmath
import numpy as np
import pytest
from aeppl.transforms import IntervalTransform
from numpy.testing import assert_allclose
from scipy import stats

from tests.model.closed_forms.harness import Collapsed

T = 8


class Symbolic:
    """What a model below is written with."""

    def __init__(self):
        self.normal, self.chain, self.xp = at.random.RandomStream(0).normal, sg.markov_chain, at


class Precise:
    """The same, for one value of the standard normal noise: all zeros, but a one at `unit`."""

    xp = np

    def __init__(self, unit):
        self.unit, self.count = unit, 0

    def normal(self, mean, sd, size=()):
        shape = np.broadcast_shapes(np.shape(mean), np.shape(sd), size)
        numbers = self.count + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.count += numbers.size
        return mean + sd * np.where(numbers == self.unit, mpmath.mpf(1), mpmath.mpf(0))

    def chain(self, step, start, length):
        several, path = isinstance(start, tuple), [start]
        for _ in range(length):
            path.append(step(*path[-1]) if several else step(path[-1]))
        return tuple(map(np.array, zip(*path[1:]))) if several else np.array(path[1:])


def truth(build, data, digits=80):
    """The log evidence, and the means and sds of all the lookups that `build` gives after y."""
    with mpmath.workdps(digits):
        first = Precise(-1)
        runs = [build(first), *(build(Precise(unit)) for unit in range(first.count))]
        table = np.array([np.concatenate([np.ravel(x) for x in run]) for run in runs])
        mean, loadings = table[0], table[1:] - table[0]
        seen = np.flatnonzero(~np.isnan(data))
        total = 0
        for position, datum in zip(seen, np.ravel(data)[seen]):
            own = loadings[:, position]
            variance, error = own @ own, mpmath.mpf(datum) - mean[position]
            total -= mpmath.log(2 * mpmath.pi * variance) / 2 + error**2 / variance / 2
            gain = own @ loadings / variance
            mean, loadings = mean + gain * error, loadings - np.outer(own, gain)
        sd = np.array([mpmath.sqrt(x @ x) for x in loadings.T])
        return total, mean[np.size(data) :].astype(float), sd[np.size(data) :].astype(float)


def assert_exact(build, data, rtol=1e-6, digits=80, **options):
    y, *lookups = build(Symbolic())
    post = sg.infer(*lookups, realized={y: data}, **options)
    evidence, mean, sd = truth(build, data, digits)
    found = [post[x] for x in lookups]
    assert post.exact
    assert_allclose(post.log_evidence, float(evidence), rtol=rtol, atol=rtol)
    floor = 1e-8 * sd[sd > 1e-30 * sd.max()].min()  # for what the data determine
    assert_allclose(np.concatenate([np.ravel(x.sd) for x in found]), sd, rtol=rtol, atol=floor)
    errors = np.concatenate([np.ravel(x.mean) for x in found]) - mean
    assert np.all(abs(errors) <= 100 * rtol * sd + 1e-13 * abs(mean) + 100 * floor)
    return post, lookups


def groups(s, vague, fine):
    g = np.arange(T) % 3
    m, u = s.normal(0, vague), s.normal(0, vague, size=3)
    return s.normal(m + u[g], fine), m, m + u, u[1] - u[0], m + u.mean()


def crossed(s, vague, fine):
    g, h = np.arange(T) % 5, np.arange(T) // 2
    m, u, v = s.normal(0, vague), s.normal(0, vague, size=5), s.normal(0, vague, size=4)
    fitted = m + u[g] + v[h]
    return s.normal(fitted, fine), fitted, u[1:] - u[:-1], fitted.sum()


def years(s, vague, fine):
    x = 2000.0 + np.arange(T + 1)
    fitted = s.xp.dot(np.stack([x**0, x, x**2], 1), s.normal(0, vague, size=3))
    return s.normal(fitted[:T], fine), fitted, s.normal(fitted[T], fine)


def timestamps(s, vague, fine):
    fitted = s.normal(0, vague) + s.normal(0, vague) * (1.7e9 + 60.0 * np.arange(T))
    return s.normal(fitted, 100 * fine), fitted, fitted[1:] - fitted[:-1]


def level_beside_a_constant(s, vague, fine):
    m, x = s.normal(0, vague), s.chain(lambda x: s.normal(x, fine), s.normal(0, vague), T)
    return s.normal(m + x, fine), x, m + x, x[1:] - x[:-1], x[-1] - x[0], (m + x).sum()


def start_near_a_vague_mean(s, vague, fine):
    m = s.normal(0, vague)
    x = s.chain(lambda x: s.normal(m + 0.5 * (x - m), fine), s.normal(m, fine), T)
    return s.normal(x, fine), m, x - m, x[2:] - x[:-2]


def smooth_trend(s, vague, fine):
    start = s.normal(0, vague), s.normal(0, vague)
    x, slope = s.chain(lambda x, slope: (x + slope, s.normal(slope, fine)), start, T)
    return s.normal(x, fine), x, x + slope, x[1:] - x[:-1], x.sum(), s.normal(x[-1], fine)


def coupled_within_a_step(s, vague, fine):
    def step(a, b):
        a = s.normal(a, vague)
        return a, s.normal(a, fine)

    a, b = s.chain(step, (s.normal(0, 1), s.normal(0, 1)), T)
    return s.normal(b - a, fine), b - a, a


MODELS = [
    groups,
    crossed,
    years,
    timestamps,
    level_beside_a_constant,
    start_near_a_vague_mean,
    smooth_trend,
    coupled_within_a_step,
]


@pytest.mark.parametrize("model", MODELS)
def test_vague_priors_beside_precise_data(model):
    rng = np.random.default_rng(MODELS.index(model))
    vague, fine = 10 ** rng.uniform(5, 6), 10 ** rng.uniform(-3, -2)
    data = fine * rng.normal(size=T)
    data[rng.integers(2)] = np.nan
    assert_exact(lambda s: model(s, vague, fine), data)


@pytest.mark.parametrize("model", [groups, level_beside_a_constant])
def test_what_rounding_would_decide_is_refused(model):
    y, *_ = model(Symbolic(), 1e20, 1.0)
    with pytest.raises(sg.ModelError, match="Rounding would decide"):
        sg.infer(realized={y: np.arange(T, dtype=float)})


def tiny_weight(s, vague, fine):
    m = s.normal(0, 3)
    a = s.normal(m, 2, size=4)
    b = s.normal(m + (a - m) * fine / vague, fine / vague)
    return s.normal(s.xp.concatenate([a, b]), 1), a


@pytest.mark.parametrize("model", [groups, tiny_weight])
@pytest.mark.parametrize("vague", [3e9, 3e11, 7e12])
def test_results_near_that_limit_are_right_or_refused(model, vague):
    try:
        assert_exact(lambda s: model(s, vague, 1.0), np.sin(1.3 * np.arange(T)), rtol=1e-5)
    except sg.ModelError as error:
        assert vague > 1e10
        assert "Rounding would decide" in str(error)


def test_rounding_is_judged_at_the_inputs_of_each_call():
    vague, data = at.dscalar(), np.sin(np.arange(T))
    y, m, means, *_ = groups(Symbolic(), vague, 1.0)
    u = means.owner.inputs[1]
    evidence = aesara.function([vague], sg.log_evidence(realized={y: data}), "FAST_COMPILE")
    for call in (evidence, lambda x: sg.infer(realized={y: data}, inputs={vague: x})[means].sd):
        for _ in range(2):
            with pytest.raises(sg.ModelError, match="Rounding would decide"):
                call(1e20)
            assert np.isfinite([call(10.0), call(2e12)]).all()
    logp, (value,) = aeppl.joint_logprob(sg.marginalize(y, over=[m, u]))
    with pytest.raises(sg.ModelError, match="Rounding would decide"):
        aesara.function([value, vague], logp, "FAST_COMPILE")(data, 1e20)
    x = Symbolic().normal(0, vague)
    close = at.random.normal(x, 1.0)
    realized = {at.random.normal(close, vague): 0.0}
    assert_allclose(sg.infer(realized=realized, inputs={vague: 1e6})[close - x].sd, 1)
    assert_allclose(sg.infer(realized=realized, inputs={vague: 1e13})[close - x].sd, 1, rtol=1e-4)


@pytest.mark.parametrize("in_jax", [False, True])
def test_a_log_density_that_rounding_decides_is_nan(in_jax):
    s, data = Symbolic(), np.sin(np.arange(T))
    vague = at.random.lognormal(0, 1)
    m, u = s.normal(0, vague), s.normal(0, vague, size=3)
    target = sg.log_density(realized={s.normal(m + u[np.arange(T) % 3], 1): data}, over=[m, u])
    target = pickle.loads(pickle.dumps(target))
    target = pytest.importorskip("jax").jit(target.jax()) if in_jax else target
    assert np.isnan(target(np.log([1e20])))
    for scale in (10.0, 1e11):
        evidence = truth(lambda s, scale=scale: groups(s, scale, 1.0), data)[0]
        expected = float(evidence) + stats.norm.logpdf(np.log(scale))
        assert_allclose(target(np.log([scale])), expected, rtol=1e-7)


def test_an_evidence_that_rounding_decides_is_nan_under_jax():
    pytest.importorskip("jax")
    vague, data = at.dscalar(), np.sin(np.arange(T))
    y, *_ = level_beside_a_constant(Symbolic(), vague, 1.0)
    evidence = aesara.function([vague], sg.log_evidence(realized={y: data}), "JAX")
    for scale in (10.0, 1e11, 1e15, 1e20):
        expected = float(truth(lambda s, x=scale: level_beside_a_constant(s, x, 1.0), data)[0])
        found = evidence(scale)
        assert abs(found - expected) < 1e-4 or (scale > 1e11 and np.isnan(found))


def test_a_harmless_fine_scale_does_not_vouch_for_another():
    sd, mean, design = at.dvector(), at.dscalar(), np.cos(np.arange(8)).reshape(4, 2)
    u = at.random.multivariate_normal(mean + np.zeros(2), sd[:, None] * sd * (np.eye(2) + 1))
    evidence = sg.log_evidence(realized={at.random.normal(at.dot(design, u), 1): np.ones(4)})
    evidence = aesara.function([sd, mean], evidence, "FAST_COMPILE")
    assert np.isfinite([evidence([1e-18, 1], 1), evidence([1, 1e-18], 0)]).all()
    with pytest.raises(sg.ModelError, match="Rounding would decide"):
        evidence([1, 1e-18], 1)


def test_rounding_is_judged_at_given_latents():
    y, *_ = groups(Symbolic(), 1e8, at.random.halfnormal(0, 1))
    found = Collapsed({y: 1e-12 * np.sin(np.arange(T))})
    (conditional,), (noise,) = found.conditionals, found.result.sites
    values = [found.values[x] for x in found.model.inputs]
    conditional.rounding(values)
    with pytest.raises(sg.ModelError, match="Rounding would decide"):
        conditional.rounding(values, latents={noise.latent: np.array(1e-12)})


@pytest.mark.parametrize("model", [years, smooth_trend])
def test_flat_priors_on_what_the_data_determine(model):
    assert_exact(lambda s: model(s, 1e30, 1.0), np.sin(np.arange(T)), digits=200)


def test_filtered_sums_under_a_vague_start():
    y, _, total, *_ = level_beside_a_constant(Symbolic(), 1e6, 1e-3)
    filtered = sg.infer(realized={y: np.zeros(T)}).filtered(total)
    assert_allclose(filtered.sd[:3], 1e-3 * np.sqrt([1, 2 / 3, 5 / 8]), rtol=1e-8)


def test_vague_states_do_not_hide_that_a_filter_has_yet_to_settle():
    s, steps = Symbolic(), 20_000
    total = s.normal(0, 1e6) + s.chain(lambda x: s.normal(x, 1e-9), s.normal(0, 1e6), steps)
    post = sg.infer(realized={s.normal(total, 1e-3): np.zeros(steps)})
    assert_allclose(post[total].sd[-1], 1e-3 / np.sqrt(steps), rtol=1e-3)


def test_a_group_mean_with_its_noise_on_particles():
    s, data = Symbolic(), 1e-3 * np.sin(np.arange(T))
    found = []
    for vague in (1.0, 1e7):
        y, _, means, *_ = groups(s, vague, 1e-3 * at.exp(s.normal(0, 0.3)))
        post = sg.infer(realized={y: data}, seed=0)
        found.append([post[means].sd, *post[means].quantile([0.1, 0.9])])
        assert_allclose(post.sample(2000, seed=0)[means].std(0), post[means].sd, rtol=0.1)
    assert_allclose(*found, atol=2e-5)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("model", [groups, smooth_trend])
@pytest.mark.parametrize("unit", [1e-200, 1e-148, 1e150, 1e200])
def test_extreme_units_are_right_or_refused(model, unit):
    def check():
        assert_exact(lambda s: model(s, 3 * unit, unit), unit * np.sin(np.arange(T)))

    if 1e-200 < unit < 1e200:
        check()
    else:
        with pytest.raises(sg.ModelError, match="range of floating point"):
            check()


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_extreme_coefficients_of_a_lookup():
    s = Symbolic()
    x, weight = s.normal(0, 1), at.dscalar()
    local = s.normal(at.random.bernoulli(0.5, size=20), 1)
    questions = [
        (weight * x, {s.normal(weight * x, 1): 3.0}, {weight: 1e200}),
        (1e200 * x, {s.normal(x, 1): 3.0}, {}),
        (1e-200 * x, {s.normal(x, 1): 3.0}, {}),
        (1e-200 * x, {}, {}),
        (1e-200 * local, {s.normal(local, 1): np.ones(20)}, {}),
    ]
    for lookup, realized, inputs in questions:
        with pytest.raises(sg.ModelError, match="range of floating point"):
            sg.infer(lookup, realized=realized, inputs=inputs)[lookup]


def test_data_whose_noise_is_below_their_rounding():
    s, data = Symbolic(), np.sin(np.arange(T))
    x = s.chain(lambda x: s.normal(x, 0.3), s.normal(0, 100), T)
    assert_allclose(sg.infer(realized={s.normal(x, 1e-20): data})[x].mean, data, atol=1e-14)


def test_a_symbolic_evidence_out_of_range_is_refused():
    s, sd = Symbolic(), at.dscalar()
    y = s.normal(s.chain(lambda x: s.normal(x, sd), s.normal(0, sd), 3), sd)
    evidence = aesara.function([sd], sg.log_evidence(realized={y: np.zeros(3)}), "FAST_COMPILE")
    assert_allclose(evidence(1e-100) - evidence(1), 300 * np.log(10))
    with pytest.raises(sg.ModelError, match="range of floating point"):
        evidence(1e-200)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_log_density_out_of_range_is_refused():
    s = Symbolic()
    start = s.normal(0, 1e-200)
    x = s.chain(lambda x: s.normal(x, 1e-200), start, 3)
    logp, (value,) = aeppl.joint_logprob(sg.marginalize(s.normal(x, 1e-200), over=[start, x]))
    with pytest.raises(sg.ModelError, match="range of floating point"):
        aesara.function([value], logp, "FAST_COMPILE")(np.zeros(3))


def test_the_gradient_in_a_tiny_scale():
    s, log_tau = Symbolic(), at.dscalar()
    sigma, data = np.array([15.0, 10, 16, 11]), np.array([28.0, 8, -3, 7])
    y = s.normal(s.normal(s.normal(0, 5), at.exp(log_tau), size=4), sigma)
    gradient = aesara.grad(sg.log_evidence(realized={y: data}), log_tau)
    gradient = aesara.function([log_tau], gradient, "FAST_COMPILE")
    for tau in (1e-2, 1e-5, 1e-8, 1e-30, 1e-100):
        precision = np.linalg.inv(25 + np.diag(sigma**2 + tau**2))
        expected = tau**2 * (np.sum((precision @ data) ** 2) - np.trace(precision))
        assert_allclose(gradient(np.log(tau)), expected, rtol=1e-9)


def precise_gradient(covariance, data, point):
    """The gradient of the log density of N(0, covariance(point)) at `data`."""

    def log_density(*point):
        cov, y = mpmath.matrix(covariance(np.array(point)).tolist()), mpmath.matrix(data)
        return -(mpmath.log(mpmath.det(cov)) + (y.T * mpmath.lu_solve(cov, y))[0]) / 2

    with mpmath.workdps(80):
        point, orders = [*map(mpmath.mpf, point)], np.eye(len(point), dtype=int).tolist()
        return [float(mpmath.diff(log_density, point, order)) for order in orders]


GROUP, KIND = np.arange(T) // 2, np.array([0, 1, 0, 1])
SAME = GROUP[:, None] == GROUP


def vector_of_scales(tau):
    u = at.random.normal(at.random.normal(0, 3), tau[KIND], size=4)
    return u[GROUP], lambda t: 9 + SAME * t[KIND][GROUP] ** 2


def nested_scales(tau):
    u = at.random.normal(at.random.normal(0, 3), tau[1], size=4)
    return at.random.normal(
        u[GROUP], tau[0]
    ), lambda t: 9 + SAME * t[1] ** 2 + np.eye(T) * t[0] ** 2


def scales_of_a_covariance(tau):
    def covariance(t):
        return t[:, None] * t * np.array([[1, 0.6], [0.6, 1]])

    u = at.random.multivariate_normal(at.random.normal(0, 3) + np.zeros(2), covariance(tau), size=4)
    return u.flatten(), lambda t: 9 + np.kron(np.eye(4), covariance(t))


@pytest.mark.parametrize("model", [vector_of_scales, nested_scales, scales_of_a_covariance])
def test_the_gradient_in_several_tiny_scales(model):
    tau, data = at.tensor("float64", shape=(2,)), np.sin(np.arange(T))
    mean, covariance = model(tau)
    gradient = aesara.grad(sg.log_evidence(realized={at.random.normal(mean, 1): data}), tau)
    gradient = aesara.function([tau], gradient, "FAST_COMPILE")
    for point in ([0.5, 2], [1e-12, 2], [2, 1e-7], [1e-20, 1e-9]):
        expected = precise_gradient(lambda t: covariance(t) + np.eye(T), data, point)
        assert_allclose(gradient(point), expected, rtol=1e-8)


DESIGN, FAR = np.cos(np.arange(8)).reshape(4, 2), np.array([1, 1e-18])


def correlated(sds):
    return sds[:, None] * sds * np.array([[1, 0.6], [0.6, 1]])


def as_a_vector(sds, mean=(0.0, 0.0)):
    u = at.random.multivariate_normal(mean, correlated(sds))
    return at.random.normal(at.dot(DESIGN, u), 1), [u]


def as_two_scalars(sds):
    u = at.random.normal(0, sds[0])
    v = at.random.normal(0.6 * sds[1] / sds[0] * u, 0.8 * sds[1])
    return at.random.normal(DESIGN[:, 0] * u + DESIGN[:, 1] * v, 1), [u, v]


def evidence_of(y, _):
    return sg.log_evidence(realized={y: np.sin(np.arange(4))})


def gradient_in_sds(point):
    def covariance(sds):
        return DESIGN @ correlated(sds) @ DESIGN.T + np.eye(4)

    return precise_gradient(covariance, np.sin(np.arange(4)), point)


@pytest.mark.parametrize("model", [as_a_vector, as_two_scalars])
def test_a_gradient_in_a_correlated_scale_that_rounding_decides_is_refused(model):
    def marginal(sds):
        y, latents = model(sds)
        realized = {sg.marginalize(y, over=latents): at.constant(np.sin(np.arange(4)))}
        return aeppl.joint_logprob(realized=realized)[0]

    x = at.dvector()
    for evidence in (lambda sds: evidence_of(*model(sds)), lambda sds: marginal(abs(sds))):
        gradient = aesara.function([x], aesara.grad(evidence(x), x), "FAST_COMPILE")
        assert_allclose(gradient([1, 1e-10]), gradient_in_sds([1, 1e-10]), rtol=1e-4)
        with pytest.raises(sg.ModelError, match="Rounding would decide this gradient"):
            gradient(FAR)
        assert np.isfinite(aesara.function([x], evidence(x), "FAST_COMPILE")(FAR))
        in_logs = aesara.function([x], aesara.grad(evidence(at.exp(x)), x), "FAST_COMPILE")
        assert_allclose(in_logs(np.log(FAR)), FAR * gradient_in_sds(FAR), atol=1e-14)


def test_only_a_gradient_in_the_log_of_a_computed_scale_is_excused():
    x, a, b = at.dvectors(3)
    evidence = evidence_of(*as_a_vector(x))

    def gradient(sds, wrt, *point):
        graph = aesara.grad(evidence.owner.op(sds, *evidence.owner.inputs[1:]), wrt)
        return aesara.function([a, b], graph, "FAST_COMPILE", on_unused_input="ignore")(*point)

    logs, exp = np.log(FAR), at.exp(a)
    below_two = IntervalTransform(lambda: (0.0, 2.0)).backward(a)
    for sds, point, step in ((exp, logs, FAR), (below_two, -np.log(2 / FAR - 1), FAR - FAR**2 / 2)):
        assert_allclose(gradient(sds, a, point, FAR), step * gradient_in_sds(FAR), atol=1e-14)
    for sds, wrt, *point in (
        (exp + b, b, logs - np.log(2), FAR / 2),
        (exp * b, b, np.zeros(2), FAR),
        (exp - 1, a, np.log1p([1, 1e-15]), FAR),
        (exp, exp, logs, FAR),
    ):
        with pytest.raises(sg.ModelError, match="Rounding would decide this gradient"):
            gradient(sds, wrt, *point)


@pytest.mark.parametrize("by_jax", [False, True])
def test_a_gradient_that_rounding_decides_is_nan_under_jax(by_jax):
    jax, x = pytest.importorskip("jax"), at.dvector()
    evidence = evidence_of(*as_a_vector(x))
    value = aesara.function([x], evidence, "JAX").vm.jit_fn
    gradient = aesara.function([x], aesara.grad(evidence, x), "JAX")
    if by_jax:
        gradient = jax.jit(jax.grad(lambda x: value(x)[0]))
    for point in (np.array([1, 1e-10]), FAR[::-1]):
        assert_allclose(gradient(point), gradient_in_sds(point), rtol=1e-4)
    assert np.isnan(gradient(FAR)).all()


def test_the_mean_of_a_fine_correlated_latent_is_judged_at_each_call():
    mean = at.dvector()
    evidence = evidence_of(*as_a_vector(FAR, mean))
    value = aesara.function([mean], evidence, "FAST_COMPILE")
    covariance = DESIGN @ correlated(FAR) @ DESIGN.T + np.eye(4)
    for harmless in ([0, 0], [300, 1e-20]):
        expected = stats.multivariate_normal(DESIGN @ harmless, covariance)
        assert_allclose(value(harmless), expected.logpdf(np.sin(np.arange(4))))
    with pytest.raises(sg.ModelError, match="Rounding would decide this result"):
        value([300, 0.3])
    with pytest.raises(sg.ModelError, match="Rounding would decide this gradient"):
        aesara.function([mean], aesara.grad(evidence, mean), "FAST_COMPILE")([0, 0])
    sds, mean = at.random.lognormal(size=2, name="sds"), at.random.laplace(0, 1, size=2)
    y, latents = as_a_vector(sds, mean)
    target = sg.log_density(realized={y: np.sin(np.arange(4))}, over=latents)
    point = np.zeros(4)
    point[target.slices["sds"]] = np.log(FAR)
    assert np.isfinite(target(point))
    assert np.isnan(target.value_and_grad(point)[0])


def test_the_gradient_in_a_tiny_factor_of_a_latent_scale():
    s, factor, data = Symbolic(), at.dscalar(), np.sin(np.arange(T))
    u = s.normal(s.normal(0, 3), factor * (1 + at.random.bernoulli(0.5)), size=4)
    evidence = sg.log_evidence(realized={s.normal(u[GROUP], 1): data})
    gradient = aesara.function([factor], aesara.grad(evidence, factor), "FAST_COMPILE")
    expected = precise_gradient(lambda t: 9 + 2.5 * SAME * t[0] ** 2 + np.eye(T), data, [1e-12])
    assert_allclose(gradient(1e-12), expected, rtol=1e-8)


def test_slopes_that_vanish_beside_a_plate_of_latents():
    s, slope = Symbolic(), at.dscalar()
    x = s.normal(at.random.bernoulli(0.5, size=20), 1)
    evidence = sg.log_evidence(realized={s.normal(slope * x, 1): np.ones(20)})
    both = aesara.function([slope], [evidence, aesara.grad(evidence, slope)], "FAST_COMPILE")
    for value in (0, 1e-12, 1e-100, 1e-160):
        assert_allclose(both(value), [20 * stats.norm.logpdf(1), 10])
    for centre in (0, 400, 1e9):  # on both sides of the change of expansion
        x = s.normal(centre + at.random.bernoulli(0.5, size=20), 1)
        post = sg.infer(realized={s.normal(3 * x, 1): np.full(20, 3 * centre + 1.5)})
        assert_allclose(post.log_evidence, 20 * stats.norm(0, 10**0.5).logpdf(1.5), rtol=1e-6)
        assert_allclose([post[x].mean[0] - centre, post[x].sd[0]], [0.5, 0.1025**0.5], rtol=1e-6)


def test_large_groups_under_vague_priors():
    s, group = Symbolic(), np.arange(30_000) % 3
    m, u = s.normal(0, 1e11), s.normal(0, 1e11, size=3)
    post = sg.infer(realized={s.normal(m + u[group], 0.7): np.sin(np.arange(30_000))})
    assert_allclose([post[m].sd, post[m + u[0]].sd], [5e10, 0.007], rtol=1e-4)
    assert abs(post[m].mean) < 1e-5 * post[m].sd


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_flat_prior_is_not_blamed_for_impossible_data():
    s = Symbolic()
    with pytest.raises(sg.ImpossibleEvidence):
        sg.infer(realized={s.normal(s.normal(0, 1e100), 1): 1.0, at.random.poisson(0.0): 2})


def test_small_spreads_far_from_zero():
    srng = at.random.RandomStream(0)
    x, z = srng.normal(0, 1e-3), srng.bernoulli(0.1)
    post = sg.infer(x, z, realized={})
    assert_allclose(post[1e12 + x].sd, 1e-3)
    assert_allclose([post[10**15 + z].sd, post[10**15 + z].mean - 1e15], [0.3, 0.125])


def test_variances_of_concentrated_laws():
    srng = at.random.RandomStream(0)
    laws = srng.weibull(1e9), srng.gengamma(1e14, 1, 1), srng.truncexpon(1e-9, 0, 1)
    weights = srng.dirichlet([0.3, 0.3])
    post = sg.infer(*laws, realized={srng.multinomial(10**15, weights): [10**15, 0]})
    assert_allclose([post[x].sd for x in laws], [np.pi / 6**0.5 / 1e9, 1e7, 1e-9 / 12**0.5])
    assert_allclose(post[weights].sd, 0.3**0.5 / 1e15)


def moving_average(s, theta, lag=1):
    e = s.normal(0, 1.5, size=(T + lag,))
    return s.normal(1, 10) + e[lag:] + theta * e[:-lag], e, e[1:] - e[:-1], e.sum()


def seasonal(s, theta):
    return moving_average(s, theta, lag=20)


def arma(s, theta):
    def step(y, e):
        shock = s.normal(0, 1)
        return 0.7 * y + theta * e + shock, shock

    return s.chain(step, (s.normal(0, 1), s.normal(0, 1)), T)


def differences(s, theta):
    x = s.normal(theta, np.linspace(1, 2, T + 2))
    return s.xp.diff(x, 2), x


def totals(s, theta):
    x = s.normal(s.normal(0, 1e3), 1, size=(T, 3))
    return theta * x.sum(1), x


def wide_matrix(s, theta):
    x = s.normal(1, 2, size=(20,))
    return s.xp.dot(1e-9 * np.random.default_rng(0).normal(theta, 1, (T, 20)), x), x


def means_of_a_chain(s, theta):
    x = s.chain(lambda x: s.normal(theta / 3 * x, 1), s.normal(0, 1), 2 * T)
    return x.reshape((T, 2)).mean(1), x


FUNCTIONS = [moving_average, seasonal, arma, differences, totals, wide_matrix, means_of_a_chain]


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("model", FUNCTIONS)
def test_observed_affine_functions(model, gaps):
    rng = np.random.default_rng([FUNCTIONS.index(model), gaps])
    theta, data = rng.choice([-1, 1]) * rng.uniform(0.3, 2), rng.normal(size=T)
    data[[2, 5]] = np.nan if gaps else 0
    assert_exact(lambda s: model(s, theta), data * (1e-9 if model is wide_matrix else 1))


@pytest.mark.parametrize("weight", [2.0**-26, 2.0**-45])
def test_observed_functions_that_barely_differ(weight):
    srng, factor = at.random.RandomStream(0), at.dscalar()
    x, z = srng.normal(0, 1, size=3), srng.bernoulli(0.5)
    y = at.stack([x[0] + x[1], x[0] + x[1] + at.switch(z, factor, 1) * x[2]])
    post = sg.infer(realized={y: [0, weight]}, inputs={factor: weight})
    density = stats.norm.pdf(weight, 0, [weight, 1]).mean() * stats.norm.pdf(0, 0, 2**0.5)
    assert_allclose(post.log_evidence, np.log(density), rtol=1e-9)


def test_a_moving_average_of_many_unknown_coefficients():
    srng, data = at.random.RandomStream(0), np.sin(np.arange(6))
    theta, e = srng.normal(0.3, 1e-3, size=9), srng.normal(0, 1, size=15)
    y = e[9:] + sum(theta[lag] * e[lag : lag + 6] for lag in range(9))
    weights = np.array([np.roll([0.3] * 9 + [1] + [0] * 5, shift) for shift in range(6)])
    expected = stats.multivariate_normal(cov=weights @ weights.T).logpdf(data)
    assert_allclose(sg.infer(realized={y: data}, seed=0).log_evidence, expected, atol=0.01)


def test_a_state_that_the_data_come_to_determine():
    y, _ = arma(Symbolic(), 1e-40)  # the sd of the shocks passes through the subnormal numbers
    assert np.isfinite(sg.infer(realized={y: np.ones(T)}).log_evidence)


def test_affine_functions_without_a_density_are_refused():
    srng, a = at.random.RandomStream(0), at.dscalar()
    x = srng.normal(0, 1, size=3)
    with pytest.raises(sg.ModelError, match="density"):
        sg.infer(realized={(srng.binomial(2, 0.5) * x).sum(): 0.0})
    with pytest.raises(sg.ModelError, match="rank-deficient"):
        sg.infer(realized={x - x.mean(): [1.0, 0, -1]})
    y = at.stack([x[0] + x[1], x[0] + (srng.categorical([0.25] * 4) - 1) * x[1]])
    with pytest.raises(sg.ModelError, match="rank-deficient"):
        sg.infer(realized={y: [1.0, 1]})
    y = at.stack([x.sum(), x[0] + x[1] + a * x[2]])
    sg.infer(realized={y: [1.0, 1]}, inputs={a: 2.0})
    with pytest.raises(sg.ModelError, match="rank-deficient"):
        sg.infer(realized={y: [1.0, 1]}, inputs={a: 1.0})
    with pytest.raises(sg.ModelError, match="use no closed forms"):
        sg.infer(realized={x.sum(): 1.0}, method=sg.Lattice())
    with pytest.raises(sg.ModelError, match="the poisson variable 'count' reads"):
        sg.infer(realized={x.sum(): 1.0, srng.poisson(at.exp(x[0]), name="count"): 2})


@pytest.mark.parametrize(("centred", "mode"), [(False, "fast_compile"), (True, "JAX")])
def test_the_gradient_in_a_variance_component_near_zero(centred, mode):
    normal, variances = Symbolic().normal, at.dvector()
    groups, data = np.arange(40) % 8, np.random.default_rng(0).normal(size=40)
    mean, (between, within) = normal(0, 10), (at.sqrt(variances[i]) for i in (0, 1))
    effects = normal(mean, between, size=8) if centred else mean + normal(0, between, size=8)
    value = sg.log_evidence(realized={normal(effects[groups], within): data})
    if mode == "JAX":
        pytest.importorskip("jax")
    else:
        mode = aesara.Mode("py", mode)
    gradient = aesara.function([variances], aesara.grad(value, variances), mode=mode)

    parts = np.array([groups[:, None] == groups, np.eye(40)])
    # The second variance is near its peak, where its derivative is small for another reason.
    for point in ([small, data.var(ddof=1)] for small in (1, 1e-8, 1e-14, 1e-40)):
        precision = np.linalg.inv(100 + np.tensordot(point, parts, 1))
        score = np.outer(precision @ data, precision @ data) - precision
        assert_allclose(gradient(point), (score * parts).sum((1, 2)) / 2, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("drift", [0, 1e-4])
def test_a_chain_that_explodes_in_a_gap_is_right_or_refused(drift):
    srng, rate, times = at.random.RandomStream(0), at.dscalar(), np.arange(60)
    rates = rate * (1 + drift * times)
    if drift:
        x, _ = aesara.scan(lambda a, x: srng.normal(a * x, 1.0), rates, srng.normal(0.0, 1.0))
    else:
        x = sg.markov_chain(lambda x: srng.normal(rate * x, 1.0), srng.normal(0.0, 1.0), 60)
    data = np.ma.array(3 + np.sin(times), mask=(times > 4) & (times < 55))
    realized, mean, variance, expected = {srng.normal(x, 1.0): data}, 0, 1, 0
    for a, datum in zip(rates.eval({rate: 1.4}), data):
        mean, variance = a * mean, a**2 * variance + 1
        if datum is not np.ma.masked:
            expected += stats.norm(mean, np.sqrt(variance + 1)).logpdf(datum)
            mean, variance = (mean + variance * datum) / (variance + 1), variance / (variance + 1)
    assert_allclose(sg.infer(realized=realized, inputs={rate: 1.4}).log_evidence, expected)
    with pytest.raises(sg.ModelError, match="grows more than"):
        sg.infer(realized=realized, inputs={rate: 3.0})
    evidence = sg.log_evidence(realized=realized)
    with pytest.raises(sg.ModelError, match="grows more than"):
        aesara.function([rate], evidence, "FAST_COMPILE")(3.0)


def test_a_prior_on_explosive_rates_is_no_fault_if_the_data_rule_them_out():
    srng, times = at.random.RandomStream(0), np.arange(70)
    rate = srng.normal(4.0, 2.0)
    x = sg.markov_chain(lambda x: srng.normal(rate * x, 1.0), srng.normal(0.0, 1.0), 70)
    data = np.ma.array(np.sin(times), mask=(times > 9) & (times < 60))
    assert 0 < sg.infer(realized={srng.normal(x, 1.0): data}, seed=0)[rate].mean < 1


def test_a_state_that_explodes_in_a_gap_of_its_own_column_is_refused():
    srng, times = at.random.RandomStream(0), np.arange(60)
    moves, start = np.array([[3.0, 0.1], [0.0, 0.5]]), srng.normal(0.0, 1.0, size=2)
    x = sg.markov_chain(lambda x: srng.normal(at.dot(moves, x), 1.0), start, 60)
    data = np.stack([np.where((times > 4) & (times < 55), np.nan, 3.0), np.sin(times)], 1)
    with pytest.raises(sg.ModelError, match="grows more than"):
        sg.infer(realized={srng.normal(x, 1.0): data})


def test_a_chain_that_explodes_in_a_gap_other_than_the_longest_is_refused():
    srng, times, rate = at.random.RandomStream(0), np.arange(140), at.dscalar()
    rates = at.switch(times < 60, rate, 0.9)
    x, _ = aesara.scan(lambda a, x: srng.normal(a * x, 1.0), rates, srng.normal(0.0, 1.0))
    realized = {srng.normal(x, 1.0): np.where(np.isin(times, [0, 4, 55, 62, 125, 139]), 3, np.nan)}
    assert np.isfinite(sg.infer(realized=realized, inputs={rate: 1.6}).log_evidence)
    with pytest.raises(sg.ModelError, match="grows more than"):
        sg.infer(realized=realized, inputs={rate: 1.7})
