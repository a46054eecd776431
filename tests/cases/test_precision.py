"""Data and limits in float32 or float16."""

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

pd = pytest.importorskip("pandas")
srng = at.random.RandomStream(0)

# For a limit c: the key, its data, and their density when the scale is s.
AT_LIMITS = {
    "minimum": lambda s, c: (
        at.minimum(srng.exponential(s, size=3), c),
        lambda c: [0.25, c, np.nan],
        lambda s, c: stats.expon.pdf(0.25, 0, s) * stats.expon.sf(c, 0, s),
    ),
    "clip": lambda s, c: (
        at.clip(srng.normal(0, s, size=2), -c, c)[::-1],
        lambda c: [-c, c],
        lambda s, c: stats.norm.sf(c, 0, s) ** 2,
    ),
    "inflated": lambda s, c: (
        at.switch(srng.bernoulli(0.25, size=2), c, srng.normal(0, s, size=2)),
        lambda c: [c, 0],
        lambda s, c: 0.25 * 0.75 * stats.norm.pdf(0, 0, s),
    ),
    "limit by state": lambda s, c: (
        at.maximum(srng.normal(0, s, size=1), at.stack([c, 2 * c])[srng.bernoulli(0.25)]),
        lambda c: [c],
        lambda s, c: 0.75 * stats.norm.cdf(c, 0, s),
    ),
    "bound": lambda s, c: (
        srng.uniform(-c, c, size=2),
        lambda c: [c, -c],
        lambda s, c: 0.25 / c**2,
    ),
    "listed": lambda s, c: (
        at.stack([c, 2 * c])[srng.bernoulli(s / 4, size=2)],
        lambda c: [c, 2 * c],
        lambda s, c: s / 4 * (1 - s / 4),
    ),
}


@pytest.mark.parametrize("narrow", ["data", "limit", "input"])
@pytest.mark.parametrize("case", AT_LIMITS)
def test_narrow_floats_at_a_limit(case, narrow):
    rng = np.random.default_rng([len(case), len(narrow)])
    s, c = at.dscalar("s"), at.dscalar("c")
    for dtype, limit in zip([np.float32, np.float16], rng.uniform(0.5, 2, 2)):
        given = {"data": np.array(limit), "limit": np.array(limit, dtype), "input": c}[narrow]
        key, data, density = AT_LIMITS[case](s, at.as_tensor(given))
        realized = {key: np.array(data(limit), dtype if narrow == "data" else float)}
        post = sg.infer(realized=realized, inputs={s: 1.5, c: dtype(limit)})
        limit = limit if narrow == "data" else float(dtype(limit))
        assert_allclose(post.log_evidence, np.log(density(1.5, limit)), rtol=1e-6)


@pytest.mark.parametrize("case", ["minimum", "clip", "inflated", "limit by state"])
def test_floats_that_were_widened(case):
    c = at.dscalar("c")
    key, data, density = AT_LIMITS[case](1.5, c)
    for meant in 0.3, 0.7, 1234.567:
        rounded = float(np.float32(meant))
        for limit, datum in (meant, rounded), (rounded, meant):
            post = sg.infer(realized={key: data(datum)}, inputs={c: limit})
            expected = sg.infer(realized={key: data(limit)}, inputs={c: limit})
            assert post.log_evidence == expected.log_evidence
    post = sg.infer(realized={key: data(float(np.float32(0.7)))}, inputs={c: 0.7})
    assert_allclose(post.log_evidence, np.log(density(1.5, 0.7)))


def test_narrow_data_on_a_grid_or_through_a_transform():
    realized = {
        0.1 * srng.poisson(3, size=2): [np.float32(0.1) * k for k in np.float32([3, 9])],
        at.round(10 * srng.normal(size=1)) / 10: aesara.shared(np.float32([0.7])),
        srng.choice(np.array([0.1, 0.7]), size=2): np.float16([0.7, 0.1]),
        at.exp(at.minimum(srng.normal(size=1), 0.7)): pd.Series([np.exp(0.7)], dtype="Float32"),
    }
    normal = stats.norm()
    expected = stats.poisson.pmf([3, 9], 3).prod() * np.diff(normal.cdf([0.65, 0.75]))[0]
    expected = np.log(expected * normal.sf(0.7) / 4)
    assert_allclose(sg.infer(realized=realized).log_evidence, expected)


def test_other_ways_in():
    z, symbol = srng.bernoulli(0.5), at.dvector("data")
    key, data = at.minimum(srng.normal(z, size=1), 0.7), np.float32([0.7])
    found = [
        sg.infer(sg.factor_graph(realized={key: data})).log_evidence,
        sg.infer(realized={key: symbol}, inputs={"data": data}).log_evidence,
        sg.log_density({key: data}, over=z)([]),
        sg.log_evidence(realized={key: data}).eval(),
    ]
    assert_allclose(found, np.log(stats.norm.sf(0.7, [0, 1]).mean()))


def test_data_beside_a_limit_stay_uncensored():
    beside = np.nextafter(np.float32(0.7), np.float32(0)), np.float16(0.6997), 0.5 - 1e-9
    for datum, limit in zip([*beside, 0.7 - 1e-9, 1e6], [0.7, 0.7, 0.5, 0.7, 1e6 + 0.01]):
        key = at.minimum(np.float16(0) + srng.normal(), limit)
        found = sg.infer(realized={key: datum}).log_evidence
        assert_allclose(found, stats.norm.logpdf(float(datum)), rtol=1e-12)


def test_the_value_behind_a_censored_float32():
    x = srng.exponential(1.0, size=2)
    realized = {at.minimum(x, 0.7): np.float32([0.25, 0.7])}
    assert_allclose(sg.infer(realized=realized, seed=0)[x].mean, [0.25, 1.7], rtol=0.05)
