"""Gradients where the density has a step in a continuous latent."""

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy import integrate, special, stats

srng = at.random.RandomStream(0)
c = at.dscalar("c")
DATA, TIMES = np.array([0.3, 1.2, -0.4, 2.0]), np.arange(4.0)
normal = stats.norm.pdf


def gradient_of(realized, potentials=()):
    value = sg.log_evidence(realized=realized, potentials=potentials, seed=0)
    return aesara.function([c], aesara.grad(value, c), mode=aesara.Mode("py", "fast_compile"))(0.5)


def exact(*densities):
    """The gradient at 0.5 of the log of a product of integrals over x of `density(x, c)`."""

    def log_evidence(c):
        steps = np.r_[TIMES, TIMES - c, c]
        return sum(np.log(integrate.quad(f, -9, 9, (c,), points=steps)[0]) for f in densities)

    return pytest.approx((log_evidence(0.5001) - log_evidence(0.4999)) / 2e-4, abs=0.02)


def test_jumps_that_stay_in_place():
    found = gradient_of({}, [at.switch(srng.normal(c, 1) > 0, 0, -np.inf)])
    assert found == exact(lambda x, c: normal(x, c) * (x > 0))
    found = gradient_of({srng.uniform(0, srng.lognormal(c, 1)): 1.0})
    assert found == exact(lambda x, c: normal(x, c) * np.exp(-x) * (x > 0))
    found = gradient_of({srng.normal(1.0 * (srng.normal(c, 1, size=4) > 0), 0.5): DATA})
    assert found == exact(*(lambda x, c, y=y: normal(x, c) * normal(y, x > 0, 0.5) for y in DATA))
    found = gradient_of({srng.bernoulli(at.switch(c * srng.normal(0, 1) > 0, c, 0.1)): 1})
    assert found == exact(lambda x, c: normal(x) * (c if x > 0 else 0.1))


def test_steps_that_move_without_a_jump_or_without_weight():
    x = srng.normal(0, 1)
    found = gradient_of({srng.normal(at.switch(x + c < TIMES, TIMES - x - c, 0), 1): DATA})
    assert found == exact(lambda x, c: normal(x) * normal(DATA, (TIMES - x - c).clip(0)).prod())
    found = gradient_of({srng.laplace(c * x, 1): 30.0}, [at.switch(x < 20 * c, 0, -np.inf)])
    assert found == exact(lambda x, c: normal(x) * np.exp(c * x))
    x = srng.normal(0, 1, size=4)
    found = gradient_of({srng.normal((x > c) * (x - c), 1): DATA})
    assert found == exact(*(lambda x, c, y=y: normal(x) * normal(y, max(x - c, 0)) for y in DATA))


STEEP = {
    "hinge": (lambda k, x: at.switch(x > c, k * (x - c), 0), lambda t: max(t, 0)),
    "sigmoid": (lambda k, x: at.sigmoid(k * (x - c)), special.expit),
}


@pytest.mark.parametrize("size", [(), (2,)])
@pytest.mark.parametrize("kind", STEEP)
def test_a_steep_step_is_resolved_or_refused(kind, size):
    (symbolic, mean), k = STEEP[kind], aesara.shared(200.0)
    y = srng.normal(symbolic(k, srng.normal(0, 1, size=size)), 1)
    logp = sg.log_evidence(realized={y: np.full(size, 1.2)}, seed=0)
    gradient = aesara.function([c], aesara.grad(logp, c), "FAST_COMPILE")

    def moment(power):
        def f(t):
            return t**power * normal(t) * normal(1.2, mean(200 * (t - 0.5)))

        return integrate.quad(f, -9, 9, points=[0.4, 0.5, 0.53, 0.6])[0]

    assert gradient(0.5) == pytest.approx(-np.prod(size) * moment(1) / moment(0), rel=0.1)
    k.set_value(1e7)
    with pytest.raises(sg.NoDerivative, match="too steep"):
        gradient(0.5)


def test_a_steep_step_that_stays_in_place():
    found = gradient_of({srng.normal(at.sigmoid(1e7 * srng.normal(c, 1)), 0.5): 1.2})
    assert found == exact(lambda x, c: normal(x, c) * normal(1.2, x > 0, 0.5))


def test_jax_gives_nan_for_a_steep_step_that_moves():
    pytest.importorskip("jax")
    k = at.dscalar()
    logp = sg.log_evidence(realized={srng.normal(at.tanh(k * (srng.normal() - c)), 1): 1.2}, seed=0)
    gradient = aesara.function([c, k], aesara.grad(logp, c), "JAX")
    assert gradient(0.5, 2.0) == exact(lambda x, c: normal(x) * normal(1.2, np.tanh(2 * (x - c))))
    assert np.isnan(gradient(0.5, 1e7))


MOVING = {
    "threshold": lambda x: srng.normal(at.switch(x > c, 1, 0), 1),
    "complements": lambda x: srng.normal(2.0 * (x > c) - (x <= c), 1),
    "plate": lambda _: srng.normal(srng.normal(0, 1, size=4) > c, 1),
    "bound of the latent": lambda _: srng.normal(srng.uniform(0, 4 * c) > 1, 1),
    "fine rounding": lambda x: srng.normal(at.floor(100 * (x + c)) / 100, 1),
    "remainder": lambda x: srng.normal((x + c) % 3, 1),
    "scan": lambda x: srng.normal(
        aesara.scan(lambda s: s / 2 + (x > c + s), outputs_info=np.float64(0), n_steps=4)[0], 1
    ),
    "support": lambda x: srng.uniform(0, c * at.exp(x)),
    "truncation": lambda x: sg.truncated(srng.normal(0, 1), lower=c * x),
    "mixture": lambda x: at.switch(srng.bernoulli(0.5), srng.uniform(0, c * x**2), srng.normal()),
}


@pytest.mark.parametrize("kind", MOVING)
def test_a_jump_that_moves_is_refused(kind):
    y = MOVING[kind](srng.normal(0, 1))
    with pytest.raises(sg.NoDerivative, match="jumps"):
        gradient_of({y: np.ones((4,) * y.ndim)})


def test_log_density_keeps_its_value_at_a_jump_that_moves():
    x = srng.normal(0, 1, size=2)
    y = srng.bernoulli(at.switch(x > srng.normal(0, 1, name="c"), 0.9, 0.1))
    target = sg.log_density({y: [1, 1]}, over=[x], seed=0)
    (start,) = target.initial_point
    expected = np.log(normal(start) * (0.1 + 0.8 * stats.norm.sf(start)) ** 2)
    assert target([start]) == pytest.approx(expected, abs=0.03)
    with pytest.raises(sg.NoDerivative, match="jumps"):
        target.value_and_grad([start])
