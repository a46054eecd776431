"""Models through JAX agree with the C path, also in their errors, and in another process."""

import subprocess
import sys

import aeppl_sigma as sg
from aeppl_sigma.ops.jax import jax_function

import aesara
import aesara.tensor as at
import cloudpickle
import jax.export
import numpy as np
import pytest
from scipy import stats

from tests.models import EFFECTS, assert_evidence, radon, schools

DEVICES = ["jax", pytest.param("cuda", marks=pytest.mark.gpu)]


def faithful(table):
    srng = at.random.RandomStream(0)
    z = srng.categorical([0.36, 0.64], size=272, name="z")
    return {srng.normal(at.constant([54.6, 80.1])[z], 5.9): table("faithful")["waiting"]}


def faithful_2d(table):
    data, srng = table("faithful"), at.random.RandomStream(0)
    means = at.constant([[2.036, 54.48], [4.29, 79.97]])
    covariances = at.constant([[[0.0692, 0.435], [0.435, 33.7]], [[0.17, 0.94], [0.94, 36.05]]])
    z = srng.categorical([0.356, 0.644], size=272, name="z")
    y = srng.multivariate_normal(means[z], covariances[z])
    return {y: np.c_[data["eruptions"], data["waiting"]]}


def surgical(table):
    data, srng = table("surgical"), at.random.RandomStream(0)
    logits = srng.normal(srng.normal(0, 10), srng.halfnormal(0, 1), size=12)
    return {srng.binomial(data["n"], at.sigmoid(logits)): data["r"]}


MODELS = {
    "schools": lambda table: {schools(True)[0]: EFFECTS},
    "radon": lambda table: {radon(table("radon_mn")): table("radon_mn")["log_radon"]},
    "faithful": faithful,
    "faithful-2d": faithful_2d,
    "surgical": surgical,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_posteriors_agree(name, device, table):
    realized = MODELS[name](table)
    cpu, other = (sg.infer(realized=realized, seed=0, device=d) for d in ("cpu", device))
    assert other.log_evidence == pytest.approx(cpu.log_evidence, abs=1e-8 + cpu.log_evidence_se)
    for key in cpu:
        # For Gaussian messages a device makes its own noise, so the two errors are independent.
        errors = cpu[key].mcse, other[key].mcse
        allowed = 3 * np.hypot(*errors) if name == "surgical" else 2 * errors[0]
        assert np.all(abs(other[key].mean - cpu[key].mean) <= 1e-9 + allowed)
        assert other[key].mean.dtype == np.float64
    assert other.sample(3, seed=0)[cpu.names[-1]].shape == (3, *np.shape(cpu[cpu.names[-1]].mean))


@pytest.mark.parametrize("device", DEVICES)
def test_a_volatility_agrees_with_a_smoother_on_a_grid(device, table):
    # A device makes other draws of this path than the CPU does, so the two cannot be compared.
    returns = 100 * np.diff(np.log(table("gbp_usd")["gbp_per_usd"]))
    srng, sd = at.random.RandomStream(0), 0.178 / np.sqrt(1 - 0.9702**2)
    first = srng.normal(-1.02, sd)
    rest = sg.markov_chain(lambda x: srng.normal(-1.02 + 0.9702 * (x + 1.02), 0.178), first, 749)
    y = srng.normal(0, at.exp(at.concatenate([first[None], rest]) / 2))
    post = sg.infer(realized={y: returns}, seed=0, device=device)

    grid = np.arange(-6, 4, 0.05)
    step = 0.05 * stats.norm.pdf(grid, -1.02 + 0.9702 * (grid[:, None] + 1.02), 0.178)
    beliefs = stats.norm.pdf(returns[:, None], 0, np.exp(grid / 2))
    ahead, log_evidence = [0.05 * stats.norm.pdf(grid, -1.02, sd)], 0
    for belief in beliefs:
        belief *= ahead[-1]
        log_evidence += np.log(belief.sum())
        belief /= belief.sum()
        ahead.append(belief @ step)
    for t in range(748, -1, -1):
        beliefs[t] *= step @ (beliefs[t + 1] / ahead[t + 1])
    assert_evidence(post, log_evidence)
    scores = (post[rest].mean - beliefs[1:] @ grid) / post[rest].mcse
    assert np.mean(scores**2) < 1.5 and abs(scores).max() < 4.5


@pytest.mark.parametrize("device", DEVICES)
def test_errors_are_the_same(device):
    srng, sd = at.random.RandomStream(0), at.dscalar()
    z = srng.bernoulli(0.5)
    with pytest.raises(sg.ModelError, match="'y'"):
        sg.infer(realized={srng.normal(z, sd, name="y"): 0.0}, inputs={sd: -1}, device=device)
    with pytest.raises(sg.ImpossibleEvidence):
        sg.infer(realized={srng.binomial(z, 0.5): 2}, device=device)


def test_the_evidence_and_its_gradient_under_the_jax_linker():
    srng, means, data = at.random.RandomStream(0), at.dvector(), at.dvector()
    z = srng.categorical([0.3, 0.7], size=data.shape[0])
    logp = sg.log_evidence(realized={srng.normal(means[z], 1): data})
    outputs = [logp, aesara.grad(logp, means)]
    c, traced = (aesara.function([means, data], outputs, mode=mode) for mode in (None, "JAX"))
    for values in ([0.3, 2.0], [0.1, -1.0, 4.0]):
        for ours, theirs in zip(
            c([0.0, 2.0], values), traced(np.array([0.0, 2.0]), np.array(values))
        ):
            np.testing.assert_allclose(theirs, ours)


def test_a_posterior_answers_new_questions_in_another_process():
    y, theta = schools(False)
    post = sg.infer(realized={y: EFFECTS}, seed=0)
    program = (
        "import sys, pickle, aeppl_sigma; post, theta = pickle.load(sys.stdin.buffer); "
        "print(post[theta].mean[0], post.sample(2, seed=0)['tau'][1])"
    )
    payload = cloudpickle.dumps((post, theta))
    output = subprocess.check_output([sys.executable, "-c", program], input=payload)
    expected = post[theta].mean[0], post.sample(2, seed=0)["tau"][1]
    np.testing.assert_allclose(np.array(output.split(), float), expected)


@pytest.mark.parametrize("kind", ["sparse Gaussian", "Kalman", "local particles"])
def test_an_evidence_and_its_gradient_lower_for_cuda(kind):
    srng, scale = at.random.RandomStream(0), at.dscalar()
    latent = {
        "sparse Gaussian": lambda: srng.normal(srng.normal(0, 5), scale, size=8),
        "Kalman": lambda: sg.markov_chain(lambda x: srng.normal(x, scale), srng.normal(0, 5), 8),
        "local particles": lambda: srng.t(3, 0, scale, size=8),
    }[kind]()
    logp = sg.log_evidence(realized={srng.normal(latent, 10): EFFECTS}, seed=0)
    function = jax.jit(jax_function([scale], [logp, aesara.grad(logp, scale)]))
    lowered = jax.export.export(function, platforms=["cuda"])(np.array(2.0))
    assert lowered.platforms == ("cuda",) and "callback" not in lowered.mlir_module()
