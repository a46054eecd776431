"""The models, each with seeded synthetic data."""

from functools import partial

import numpy as np
from scipy.special import expit

from benchmarks.calibration.language import Problem


def hospitals(m, groups=12):
    """Deaths among the operations of each hospital, with a normal logit."""
    rng = np.random.default_rng(1)
    operations = rng.integers(40, 400, groups)
    deaths = rng.binomial(operations, expit(rng.normal(-2.5, 0.4, groups)))
    mu, tau = m.latent("mu", "normal", 0, 10), m.latent("tau", "halfnormal", 0, 1)
    m.observe("binomial", operations, m.sigmoid(m.effects("b", mu, tau, groups)), data=deaths)


def growth(m, animals=30):
    """A straight line of weight against age for each animal, under vague priors."""
    rng = np.random.default_rng(2)
    animal, age = np.repeat(np.arange(animals), 5), np.tile(7.0 * np.arange(-2, 3), animals)
    lines = rng.normal([240, 6], [14, 0.5], (animals, 2))[animal]
    weight = rng.normal(lines[:, 0] + lines[:, 1] * age, 6)
    mu_a, mu_b = (m.latent(name, "normal", 0, 1000) for name in ("mu_a", "mu_b"))
    sd_a, sd_b, sd = (m.latent(name, "halfcauchy", 0, 10) for name in ("sd_a", "sd_b", "sd"))
    a = m.latent("a", "normal", mu_a, sd_a, size=animals)
    b = m.latent("b", "normal", mu_b, sd_b, size=animals)
    m.observe("normal", a[animal] + b[animal] * age, sd, data=weight)


def ordered_mixture(m):
    rng = np.random.default_rng(3)
    y = rng.normal(np.where(rng.random(100) < 0.35, -1, 2), 1)
    low, gap = m.latent("low", "normal", 0, 5), m.latent("gap", "halfnormal", 0, 5)
    sd, w = m.latent("sd", "halfnormal", 0, 2), m.latent("w", "dirichlet", np.full(2, 2.0))
    m.observe("normal", m.xp.stack([low, low + gap])[m.labels(w, len(y))], sd, data=y)


def exchangeable_mixture(m, components=2):
    rng = np.random.default_rng(4)
    centres = 5 * (np.arange(components) - (components - 1) / 2)
    y = rng.normal(rng.choice(centres, 40 * components), 1)
    mu = m.latent("mu", "normal", 0, 10, size=components)
    sd = m.latent("sd", "lognormal", 0, 0.5, size=components)
    z = m.labels(m.latent("w", "dirichlet", np.full(components, 5.0)), len(y))
    m.observe("normal", mu[z], sd[z], data=y)


def funnel(m):
    """Neal's funnel, seen through so much heavy-tailed noise that its neck remains."""
    y = np.random.default_rng(5).standard_t(4, 9) * 1.3
    v = m.latent("v", "normal", 0, 3)
    m.observe("t", 4, m.effects("x", 0, m.xp.exp(v / 2), len(y)), 1, data=y)


def two_modes(m):
    """Two modes of unequal mass and width."""
    x, shift = m.latent("x", "normal", 0.5, 2), m.latent("shift", "logistic", 0, 0.4)
    m.observe("normal", x**2 + shift * x, 0.5, data=np.array([4.2, 3.6, 4.4]))


def vague_prior(m):
    y = np.random.default_rng(6).logistic(350, 0.1, 2000)
    mu, scale = m.latent("mu", "normal", 0, 1000), m.latent("scale", "halfcauchy", 0, 100)
    m.observe("logistic", mu, scale, data=y)


def heavy_tails(m):
    """Cauchy data with outliers, under Cauchy priors."""
    y = np.array([-14.0, -1.1, -0.3, 0.4, 0.9, 2.7, 3.1, 41.0])
    loc, scale = m.latent("loc", "cauchy", 0, 5), m.latent("scale", "halfcauchy", 0, 2)
    m.observe("cauchy", loc, scale, data=y)


def boundary(m):
    """Fewer counts than the background alone should give, so the signal is pressed against 0."""
    signal = m.latent("signal", "uniform", 0, 20)
    background = m.latent("background", "gamma", 60, 10)
    m.observe("poisson", signal + background, data=np.array([3, 5, 2, 4, 4, 6, 1, 3]))


def collinear(m):
    """A Poisson regression with Laplace priors on five predictors of correlation 0.99."""
    rng = np.random.default_rng(7)
    x = rng.normal(size=(60, 1)) + 0.1 * rng.normal(size=(60, 5))
    y = rng.poisson(np.exp(0.5 + x @ [0.8, -0.4, 0, 0, 0.3]))
    a, beta = m.latent("a", "normal", 0, 5), m.latent("beta", "laplace", 0, 1, size=5)
    m.observe("poisson", m.xp.exp(a + m.xp.dot(x, beta)), data=y)


def saturation(m):
    """A curve whose two coefficients lie along a bent ridge."""
    dose = np.linspace(0.2, 2, 10)
    y = np.random.default_rng(8).normal(4 * dose / (2 + dose), 0.25)
    top, half = m.latent("top", "lognormal", 1, 1), m.latent("half", "lognormal", 0, 1)
    m.observe("normal", top * dose / (half + dose), 0.25, data=y)


def poisson_glmm(m, groups=15):
    rng = np.random.default_rng(9)
    group, x = np.repeat(np.arange(groups), 4), rng.normal(size=4 * groups)
    y = rng.poisson(np.exp(rng.normal(0.7, 0.5, groups)[group] + 0.4 * x))
    mu, beta = m.latent("mu", "normal", 0, 5), m.latent("beta", "normal", 0, 2)
    a = m.effects("a", mu, m.latent("tau", "halfnormal", 0, 1), groups)
    m.observe("poisson", m.xp.exp(a[group] + beta * x), data=y)


def count_series(m, length=20):
    """Poisson counts around an autoregression of unknown persistence and noise."""
    rng = np.random.default_rng(10)
    y = rng.poisson(np.exp(1.2 + np.sin(np.arange(length) / 2) + rng.normal(0, 0.2, length)))
    phi, sd = m.latent("phi", "beta", 4, 2), m.latent("sd", "gamma", 4, 8)
    x = m.chain("x", lambda previous: phi * previous, sd, length)
    m.observe("poisson", m.xp.exp(1.2 + x), data=y)


def logistic(m, coefficients=15, groups=8, rows=200):
    """A logistic regression, with a random intercept unless there are no `groups`."""
    rng = np.random.default_rng(11)
    x, group = rng.normal(size=(rows, coefficients)), np.arange(rows) % max(groups, 1)
    logits = x @ rng.normal(0, 1.5 / coefficients**0.5, coefficients)
    fitted = m.xp.dot(x, m.latent("beta", "normal", 0, 1, size=coefficients))
    if groups:
        logits += rng.normal(0, 0.8, groups)[group]
        fitted += m.effects("a", 0, m.latent("tau", "halfnormal", 0, 1), groups)[group]
    m.observe("bernoulli", m.sigmoid(fitted), data=rng.binomial(1, expit(logits)))


def crossed(m, levels):
    """Counts with an effect for each row and each column of a full square table."""
    rng = np.random.default_rng(12)
    row, column = np.divmod(np.arange(levels**2), levels)
    effects = rng.normal(0, 0.5, (2, levels))
    y = rng.poisson(np.exp(1 + effects[0, row] + effects[1, column]))
    a = m.effects("a", 0, m.latent("sd_a", "halfnormal", 0, 1), levels)
    b = m.effects("b", 0, m.latent("sd_b", "halfnormal", 0, 1), levels)
    m.observe("poisson", m.xp.exp(m.latent("mu", "normal", 0, 2) + a[row] + b[column]), data=y)


def random_slopes(m, effects, groups=12):
    """A logistic regression in which each group has its own coefficients."""
    rng = np.random.default_rng(13)
    group, x = np.repeat(np.arange(groups), 15), rng.normal(size=(effects, 15 * groups))
    x[0] = 1
    y = rng.binomial(1, expit((rng.normal(0.3, 0.7, (effects, groups))[:, group] * x).sum(0)))
    logits = 0
    for i in range(effects):
        mu, tau = m.latent(f"mu{i}", "normal", 0, 2), m.latent(f"tau{i}", "halfnormal", 0, 1)
        logits += m.effects(f"b{i}", mu, tau, groups)[group] * x[i]
    m.observe("bernoulli", m.sigmoid(logits), data=y)


def raters(m, item, rater, rating):
    """Dawid and Skene's model: each rater has an unknown confusion matrix."""
    classes, items = rating.max() + 1, int(item.max()) + 1
    prior = np.tile(1 + 4 * np.eye(classes), (rater.max() + 1, 1, 1))
    confusion = m.latent("confusion", "dirichlet", prior)
    z = m.labels(m.latent("prevalence", "dirichlet", np.full(classes, 3.0)), items)
    m.observe("categorical", confusion[rater, z[..., item]], data=rating, unit=item)


def mixture_of(name, components):
    model = partial(exchangeable_mixture, components=components)
    return Problem(name, model, exchangeable=("mu", "sd", "w"))


PROBLEMS = [
    Problem("hospitals (surgical-like)", hospitals, {"mu": (-3.3, -1.5), "tau": (0, 1.8)}),
    Problem("growth curves (rats-like)", growth),
    Problem("ordered mixture", ordered_mixture),
    mixture_of("exchangeable mixture", 2),
    Problem("funnel", funnel, {"v": (-18, 6)}),
    Problem("two modes", two_modes, {"x": (-8, 8), "shift": (-7, 7)}),
    Problem("vague prior", vague_prior, {"mu": (349.97, 350.03), "scale": (0.085, 0.115)}),
    Problem("heavy tails", heavy_tails, {"loc": (-30, 30), "scale": (0, 60)}),
    Problem("boundary", boundary, {"signal": (0, 5), "background": (2, 9)}),
    Problem("collinear coefficients", collinear),
    Problem("bent ridge", saturation, {"top": (1, 80), "half": (0, 70)}),
    Problem("Poisson GLMM", poisson_glmm),
    Problem("count series", count_series),
    Problem("logistic, random intercept", logistic),
]
