"""Models on the data of posteriordb, https://github.com/stan-dev/posteriordb.

Its data sets and reference posteriors are the work of the Stan developers and of their sources,
under the BSD 3-clause licence, and are not in this repository. The models follow its programs,
with wide proper priors in place of flat ones.
"""

import numpy as np

from benchmarks.gallery.entry import DIAGONAL, LOW_RANK, NUMPYRO, Collection, read_posteriordb
from benchmarks.gallery.language import columns

ENTRIES = Collection()


@ENTRIES.add(LOW_RANK)
def ar5(m):
    """An autoregression of order five."""
    y = read_posteriordb("arK")["y"]
    lags = columns(*[y[5 - k : -k] for k in range(1, 6)])
    alpha, beta = m.latent("alpha", "normal", 0, 10), m.latent("beta", "normal", 0, 10, size=5)
    sigma = m.latent("sigma", "halfcauchy", 0, 2.5)
    m.observe("normal", alpha + m.xp.dot(lags, beta), sigma, data=y[5:])


@ENTRIES.add(NUMPYRO)
def garch(m):
    """GARCH(1, 1)."""
    y = read_posteriordb("garch")["y"]
    mu, a0 = m.latent("mu", "normal", 0, 1e3), m.latent("alpha0", "uniform", 0, 100)
    simplex = m.latent("_simplex", "dirichlet", np.ones(3))
    a1, b1 = m.keep("alpha1", simplex[0]), m.keep("beta1", simplex[1])
    rest = m.loop(lambda before, v: a0 + a1 * (before - mu) ** 2 + b1 * v, y[:-1], np.float64(0.25))
    m.observe("normal", mu, m.xp.sqrt(m.xp.concatenate([np.array([0.25]), rest])), data=y)


@ENTRIES.add(LOW_RANK)
def diamonds(m):
    """A linear regression of 5,000 prices on 24 correlated predictors."""
    data = read_posteriordb("diamonds")
    x = data["X"][:, 1:] - data["X"][:, 1:].mean(0)
    intercept, b = m.latent("Intercept", "t", 3, 8, 10), m.latent("b", "normal", 0, 1, size=24)
    sigma = m.latent("sigma", "half_t", 3, 10)
    m.observe("normal", intercept + m.xp.dot(x, b), sigma, data=data["Y"])


@ENTRIES.add(LOW_RANK)
def earnings(m):
    """A badly scaled linear regression."""
    data = read_posteriordb("earnings")
    mean = m.xp.dot(columns(1, data["height"]), m.latent("beta", "normal", 0, 1e7, size=2))
    m.observe("normal", mean, m.latent("sigma", "uniform", 0, 1e6), data=data["earn"].astype(float))


@ENTRIES.add(LOW_RANK)
def gp_normal(m):
    """A Gaussian process under normal noise, with a kernel of unknown scales."""
    data = read_posteriordb("gp_pois_regr")
    squares = ((data["x"][:, None] - data["x"]) ** 2).astype(float)
    alpha, rho = m.latent("alpha", "halfnormal", 0, 2), m.latent("rho", "gamma", 25, 4)
    kernel = alpha**2 * m.xp.exp(-squares / (2 * rho**2))
    covariance = kernel + m.latent("sigma", "halfnormal", 0, 1) * np.eye(11)
    m.observe("multivariate_normal", np.zeros(11), covariance, data=data["y"])


@ENTRIES.add(NUMPYRO)
def hmm(m):
    """A hidden Markov model with two states."""
    moves = m.xp.stack([m.latent(name, "dirichlet", np.ones(2)) for name in ("theta1", "theta2")])
    mu = m.latent("mu", "normal", np.array([3.0, 10.0]), 1, start=[3.0, 10.0])
    m.require(mu[0] < mu[1])
    m.hidden_chain(moves, "normal", mu, np.ones(2), data=read_posteriordb("hmm_example")["y"])


@ENTRIES.add(LOW_RANK)
def mixture2(m):
    """A mixture of two normals, in order."""
    y = read_posteriordb("low_dim_gauss_mix")["y"]
    mu = m.latent("mu", "normal", 0, 2, size=2, start=[-2.0, 2.0])
    m.require(mu[0] < mu[1])
    theta, sigma = m.latent("theta", "beta", 5, 5), m.latent("sigma", "halfnormal", 0, 2, size=2)
    m.mixture(m.xp.stack([theta, 1 - theta]), "normal", mu, sigma, data=y)


@ENTRIES.add(DIAGONAL)
def mixture5(m):
    """A mixture of five exchangeable normals."""
    data = read_posteriordb("normal_5")
    mu = m.latent("_mu", "normal", 0, 10, size=5, start=np.sort(data["mus"]))
    m.keep("sorted_mu", m.xp.sort(mu))
    sigma = m.latent("_sigma", "uniform", 0, 10, size=5, start=np.ones(5))
    m.mixture(m.latent("_theta", "dirichlet", np.ones(5)), "normal", mu, sigma, data=data["y"])


@ENTRIES.add(NUMPYRO)
def lynx_hare(m):
    """The Lotka-Volterra equations of the log populations, by Runge-Kutta steps."""
    data = read_posteriordb("hudson_lynx_hare")
    prior = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])
    theta = m.latent("theta", "positive_normal", *prior, start=[0.5, 0.03, 0.8, 0.03])
    start = m.latent("z_init", "lognormal", np.log(10), 1, size=2, start=[30.0, 5.0])
    sigma = m.latent("sigma", "lognormal", -1, 1, size=2)

    def derivative(z):
        hares, lynxes = m.xp.exp(z[0]), m.xp.exp(z[1])
        return m.xp.stack([theta[0] - theta[1] * lynxes, theta[3] * hares - theta[2]])

    def runge_kutta(h, z):
        a = derivative(z)
        b = derivative(z + h / 2 * a)
        c = derivative(z + h / 2 * b)
        return z + h / 6 * (a + 2 * b + 2 * c + derivative(z + h * c))

    path = m.loop(runge_kutta, np.full(80, 0.25), m.xp.log(start))
    m.observe("lognormal", m.xp.log(start), sigma, data=data["y_init"].astype(float))
    m.observe("lognormal", path[3::4], sigma, data=data["y"])


@ENTRIES.add(DIAGONAL)
def peregrines(m):
    """Overdispersed yearly counts around a cubic trend."""
    data = read_posteriordb("GLMM_Poisson_data")
    x = columns(data["year"], data["year"] ** 2, data["year"] ** 3)
    alpha = m.latent("alpha", "uniform", -20, 20)
    trend = alpha + m.xp.dot(x, m.latent("beta", "uniform", -10, 10, size=3))
    eps = m.effects("eps", 0, m.latent("sigma", "uniform", 0, 5), 40)
    m.observe("poisson", m.xp.exp(trend + eps), data=data["C"])


@ENTRIES.add(DIAGONAL)
def tits(m):
    """Counts with an effect for each of 235 sites."""
    data = read_posteriordb("GLMM_data")
    mu, sd = m.latent("mu", "normal", 0, 10), m.latent("sd", "uniform", 0, 5)
    alpha = m.latent("alpha", "normal", mu, sd, size=235)
    m.observe("poisson", m.xp.exp(alpha[data["obssite"] - 1]), data=data["obs"])


@ENTRIES.add(DIAGONAL)
def capture_h(m):
    """Capture and recapture of unlike animals. Each row is a real one with probability omega."""
    y = read_posteriordb("Mh_data")["y"][:, None]
    mean_p = m.latent("mean_p", "uniform", 0, 1)
    eps = m.effects("_eps", 0, m.latent("sigma", "uniform", 0, 5), 385)
    p = m.sigmoid(m.xp.log(mean_p / (1 - mean_p)) + eps)[:, None]
    omega = m.latent("omega", "uniform", 0, 1)
    if m.by_hand:
        real = m.log_density("binomial", 5, p, data=y).sum(-1) + m.xp.log(omega)
        m.potential(m.xp.where(y.any(-1), real, m.xp.logaddexp(real, m.xp.log1p(-omega))).sum())
    else:
        m.observe("binomial", 5, m.srng.bernoulli(omega, size=len(y))[:, None] * p, data=y)


@ENTRIES.add(LOW_RANK)
def dugongs(m):
    """A nonlinear growth curve."""
    data = read_posteriordb("dugongs_data")
    alpha, beta = m.latent("alpha", "normal", 0, 10), m.latent("beta", "normal", 0, 10)
    mean = alpha - beta * m.latent("lambda", "uniform", 0.5, 1) ** data["x"]
    tau = m.latent("tau", "gamma", 1e-3, 1e-3, start=100.0)
    m.observe("normal", mean, tau**-0.5, data=data["Y"])


@ENTRIES.add(NUMPYRO)
def wells(m):
    """A logistic regression with interactions."""
    data = read_posteriordb("wells_data")
    units = {"dist": 100, "arsenic": 1, "educ": 4}
    a, b, c = [(data[name] - data[name].mean()) / unit for name, unit in units.items()]
    x = columns(1, a, b, c, a * b, a * c, b * c)
    m.logistic(m.xp.dot(x, m.latent("beta", "normal", 0, 100, size=7)), data["switched"])


@ENTRIES.add(LOW_RANK)
def seeds(m):
    """Germination on 21 plates, each with an effect."""
    data = read_posteriordb("seeds_data")
    x = columns(1, data["x1"], data["x2"], data["x1"] * data["x2"])
    fixed = m.xp.dot(x, m.latent("alpha", "normal", 0, 1e3, size=4))
    sigma = m.keep("sigma", m.latent("_tau", "gamma", 1e-3, 1e-3, start=10.0) ** -0.5)
    p = m.sigmoid(fixed + m.effects("b", 0, sigma, 21))
    m.observe("binomial", data["N"], p, data=data["n"])


@ENTRIES.add(DIAGONAL)
def election(m):
    """A logistic regression of 11,566 answers, with five crossed and nested effects."""
    data = read_posteriordb("election88")
    black, female = data["black"], data["female"]
    x = columns(1, black, female, data["v_prev_full"], female * black)
    logit = m.xp.dot(x, m.latent("beta", "normal", 0, 5, size=5))
    for name in ("age", "edu", "age_edu", "state", "region_full"):
        sd = m.latent(f"sd_{name}", "halfnormal", 0, 1)
        logit = logit + m.effects(name, 0, sd, data[f"n_{name}"])[data[name] - 1]
    m.logistic(logit, data["y"])


@ENTRIES.add(NUMPYRO)
def irt(m):
    """Item response with a difficulty and a discrimination for each item."""
    theta = m.effects("theta", 0, m.latent("sigma_theta", "halfcauchy", 0, 2), 100)
    log_a = m.effects("log_a", 0, m.latent("sigma_a", "halfcauchy", 0, 2), 20)
    mu_b, sigma_b = m.latent("mu_b", "normal", 0, 5), m.latent("sigma_b", "halfcauchy", 0, 2)
    b = m.effects("b", mu_b, sigma_b, 20)
    m.logistic(m.xp.exp(log_a)[:, None] * (theta - b[:, None]), read_posteriordb("irt_2pl")["y"])


@ENTRIES.add(NUMPYRO)
def lsat(m):
    """A Rasch model of 1,000 students' answers to five questions."""
    data = read_posteriordb("lsat_data")
    answers = np.repeat(data["response"], np.diff(data["culm"], prepend=0), axis=0)
    ability = m.latent("beta", "halfnormal", 0, 100) * m.latent("theta", "normal", 0, 1, size=1000)
    m.logistic(ability[:, None] - m.latent("alpha", "normal", 0, 100, size=5), answers)


@ENTRIES.add(DIAGONAL)
def butterflies(m):
    """Occupancy by an unknown number of species, with correlated presence and detection."""
    x = np.vstack([read_posteriordb("butterfly")["X"], np.zeros((22, 20), int)])
    u, v = (m.latent(name, "normal", 0, 1, size=50) for name in ("_u", "_v"))
    scale = m.latent("sigma", "halfcauchy", 0, 2.5, size=2)
    rho = m.keep("rho", 2 * m.latent("_rho", "beta", 2, 2) - 1)
    psi = m.sigmoid(m.latent("alpha", "cauchy", 0, 2.5) + scale[0] * u)[:, None]
    detection = scale[1] * (rho * u + m.xp.sqrt(1 - rho**2) * v)
    p = m.sigmoid(m.latent("beta", "cauchy", 0, 2.5) + detection)[:, None]
    omega = m.latent("omega", "beta", 2, 2)
    if m.by_hand:
        present = m.xp.log(psi) + m.log_density("binomial", 18, p, data=x)
        sites = m.xp.where(x > 0, present, m.xp.logaddexp(present, m.xp.log1p(-psi)))
        real = m.xp.log(omega) + sites.sum(1)
        m.potential(m.xp.where(x.any(1), real, m.xp.logaddexp(real, m.xp.log1p(-omega))).sum())
    else:
        present = m.srng.bernoulli(m.srng.bernoulli(omega, size=50)[:, None] * psi, size=(50, 20))
        m.observe("binomial", 18, present * p, data=x)


@ENTRIES.add(DIAGONAL)
def horseshoe(m, size=300):
    """A logistic regression of 54 rows on 300 predictors, under a regularised horseshoe."""
    data = read_posteriordb("ovarian")
    tau = m.latent("_tau", "halfcauchy", 0, 0.005)
    local = m.latent("_local", "halfcauchy", 0, 1, size=size)
    scale = 2 * tau * local / m.xp.sqrt(4 + (tau * local) ** 2)
    m.keep("log_tau", m.xp.log(tau))
    intercept, x = m.latent("intercept", "normal", 0, 5), data["x"][:, :size]
    z = m.latent("_z", "normal", 0, 1, size=size)
    m.logistic(m.keep("logit", intercept + m.xp.dot(x, scale * z)), data["y"])


@ENTRIES.add(DIAGONAL)
def radon_slopes(m):
    """A linear regression with an intercept and a slope for each of 386 counties."""
    data = read_posteriordb("radon_all")

    def of_each_house(name):
        mu = m.latent(f"mu_{name}", "normal", 0, 10)
        sigma = m.latent(f"sigma_{name}", "halfnormal", 0, 1)
        return m.effects(name, mu, sigma, 386)[data["county_idx"] - 1]

    mean = of_each_house("alpha") + of_each_house("beta") * data["floor_measure"]
    m.observe("normal", mean, m.latent("sigma_y", "halfnormal", 0, 1), data=data["log_radon"])


@ENTRIES.add(DIAGONAL)
def disease_map(m, size=1921):
    """Counts in 1,921 tracts, with a spatial field as a potential and independent effects."""
    data = read_posteriordb("traffic_accident_nyc")
    sigma, rho = m.latent("sigma", "halfnormal", 0, 1), m.latent("rho", "beta", 0.5, 0.5)
    theta = m.latent("_theta", "normal", 0, 1, size=size)
    phi = m.latent("_phi", "normal", 0, 10, size=size)
    # A smaller map wraps its borders around, so that no tract is left without neighbours.
    first, second = ((data[name][: 3 * size] - 1) % size for name in ("node1", "node2"))
    differences = phi[first] - phi[second]
    m.potential(-0.5 * (differences**2).sum() - 0.5 * (phi.sum() / (size / 1000)) ** 2)
    field = m.xp.sqrt(1 - rho) * theta + m.xp.sqrt(rho / data["scaling_factor"]) * phi
    log_risk = m.keep("log_risk", m.latent("beta0", "normal", 0, 1) + sigma * field)
    m.observe("poisson", data["E"][:size] * m.xp.exp(log_risk), data=data["y"][:size])


@ENTRIES.add(DIAGONAL)
def drivers(m):
    """A local level with seasons and two regressors."""
    data = read_posteriordb("uk_drivers")
    sigma, first = (
        m.latent("sigma", "halfnormal", 0, 0.5, size=2),
        m.latent("first", "normal", 7, 3),
    )
    level = first + sigma[0] * m.xp.cumsum(m.latent("_steps", "normal", 0, 1, size=192))
    month = m.latent("month", "normal", 0, 0.3, size=12)[np.arange(192) % 12]
    effect = m.xp.dot(columns(data["x"], data["w"]), m.latent("beta", "normal", 0, 10, size=2))
    m.observe("normal", m.keep("level", level) + month + effect, sigma[1], data=data["y"])


@ENTRIES.add(NUMPYRO)
def splines(m):
    """A penalised spline for the mean, and another for the log sd."""
    data = read_posteriordb("mcycle_splines")

    def curve(name, intercept, linear, basis):
        sd = m.latent(f"sd_{name}", "halfnormal", 0, 36)
        weights = sd * m.latent(f"_z_{name}", "normal", 0, 1, size=38)
        line = intercept + linear[:, 0] * m.latent(f"_b_{name}", "normal", 0, 100)
        return m.keep(name, line + m.xp.dot(basis, weights))

    mean = curve("mean", m.latent("_a", "normal", -13, 36), data["Xs"], data["Zs_1_1"])
    log_sd = curve(
        "log_sd", m.latent("_c", "normal", 0, 10), data["Xs_sigma"], data["Zs_sigma_1_1"]
    )
    m.observe("normal", mean, m.xp.exp(log_sd), data=data["Y"])


@ENTRIES.add(LOW_RANK)
def survey(m):
    """A binomial with an unknown rate and an unknown number of trials."""
    k, theta = read_posteriordb("Survey_data")["k"], m.latent("theta", "uniform", 0, 1)
    if m.by_hand:
        trials = np.arange(k.max(), 501)[:, None]
        m.potential(m.logsumexp(m.log_density("binomial", trials, theta, data=k).sum(1), 0))
    else:
        m.observe("binomial", m.srng.integers(1, 501), theta, size=5, data=k)
