import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from aeppl_sigma import Posterior, infer
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.estimates.predictive import Predictive
from aeppl_sigma.inference.results.result import Deferred, Pointwise

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats

from tests.views.helpers import Independent, NormalMarginal

az = pytest.importorskip("arviz")
DATA = np.array([0.3, np.nan, -1.2, 2.0, 0.5, 0.9])
SEEN = DATA[~np.isnan(DATA)]


class NormalMean(Independent):
    """The mean of unit normals, under a flat prior."""

    def __init__(self):
        super().__init__(
            [NormalMarginal("mu", SEEN.mean(), 5**-0.5), NormalMarginal("draw", [0, 1])]
        )

    def pointwise(self, draws, rng):
        mu = draws["mu"][:, None]
        arrays = rng.normal(mu, 1, (len(mu), 6)), stats.norm.logpdf(DATA, mu)
        return {"y": Pointwise(DATA, *(Deferred(x[:1], x.copy) for x in arrays))}


def test_arviz_summarises_checks_and_cross_validates():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    data = Posterior(NormalMean()).to_arviz(seed=0)
    assert data.posterior["draw_"].shape == (4, 500, 2)
    np.testing.assert_array_equal(data.observed_data["y"], SEEN)
    assert az.summary(data).loc["mu", "mean"] == pytest.approx(SEEN.mean(), abs=0.04)
    exact = stats.norm.logpdf(SEEN, (SEEN.sum() - SEEN) / 4, 1.25**0.5).sum()
    if az.__version__.startswith("0."):
        assert az.loo(data).elpd_loo == pytest.approx(exact, abs=0.15)
        assert az.plot_ppc(data, num_pp_samples=5).lines
    else:
        assert az.loo(data).elpd == pytest.approx(exact, abs=0.15)
        assert az.plot_ppc_dist(data, num_samples=5).get_viz("figure").axes[0].lines
    pyplot.close("all")


def test_seeds_and_refusals():
    first, second = (
        Posterior(NormalMean()).to_arviz(10, 2, seed=1).posterior["mu"] for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    with pytest.raises(ModelError, match="draws"):
        Posterior(NormalMean()).to_arviz(0)
    with pytest.raises(TooLarge, match="fewer"):
        Posterior(NormalMean()).to_arviz(10**14)


def regression():
    """Its posterior, and the arrays that the user still holds."""
    srng, x, y = at.random.RandomStream(0), np.linspace(-1, 1, 6), DATA.copy()
    mean = srng.normal(name="slope") * aesara.shared(x, borrow=True)
    realized = {srng.normal(mean, name="y"): y, srng.poisson(2, size=2, name="n"): [1, 4]}
    return infer(realized=realized), x, y


def test_groups_wait_until_they_are_read(monkeypatch):
    (post, x, y), rng = regression(), np.random.default_rng(0)
    with monkeypatch.context() as patch:
        patch.setattr(Predictive, "predicted", later := mock.Mock(wraps=Predictive.predicted))
        data = post.to_arviz(seed=rng)
    az.summary(data), repr(data), repr(data.posterior_predictive)
    assert not later.called
    expected = stats.norm.logpdf(SEEN, data.posterior["slope"].values[..., None] * np.delete(x, 1))
    for held in (x, y, data.posterior["slope"].values, *data.observed_data.values()):
        held[...] = 9
    rng.random()
    np.testing.assert_allclose(data.log_likelihood["y"], expected)
    again = regression()[0].to_arviz(seed=np.random.default_rng(0))
    for name, other in zip("yn", [again.posterior_predictive[name].values for name in "ny"][::-1]):
        np.testing.assert_array_equal(data.posterior_predictive[name], other)
        assert data.posterior_predictive[name].dtype == other.dtype
    assert later.call_count == 2


def test_unread_groups_act_as_arrays(tmp_path):
    post = regression()[0]

    def unread():
        return post.to_arviz(20, 2, seed=0)

    whole = unread().log_likelihood["y"].values
    picked = unread().log_likelihood["y"].isel(chain=1, draw=[3, 1]).T
    np.testing.assert_array_equal(picked, whole[1, [3, 1]].T)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(unread())).log_likelihood["y"], whole)
    twin = copy.deepcopy(data := unread())
    data.log_likelihood["y"][0] = 0
    assert not data.log_likelihood["y"][0].any()
    np.testing.assert_array_equal(twin.log_likelihood["y"], whole)
    pytest.importorskip("h5netcdf"), pytest.importorskip("h5py")
    unread().to_netcdf(path := str(tmp_path / "data.nc"), engine="h5netcdf")
    np.testing.assert_array_equal(az.from_netcdf(path).log_likelihood["y"], whole)


def test_a_later_float_type_leaves_unread_groups_alone():
    srng = at.random.RandomStream(0)
    mean = srng.normal(name="mean")
    y = srng.normal(mean * srng.bernoulli(0.3, size=6), name="y")
    data = infer(realized={y: DATA}, seed=0).to_arviz(20, 2)
    with aesara.config.change_flags(floatX="float32"):
        found = data.log_likelihood["y"].values
    shifted = stats.norm.pdf(SEEN, data.posterior["mean"].values[..., None])
    np.testing.assert_allclose(found, np.log(0.3 * shifted + 0.7 * stats.norm.pdf(SEEN)), 1e-12)


def test_many_keys_are_traced_once(monkeypatch):
    origin = mock.create_autospec(Predictive._origin, side_effect=Predictive._origin)
    monkeypatch.setattr(Predictive, "_origin", origin)
    data = regression()[0].to_arviz(20, 2)
    data.posterior_predictive.load(), data.log_likelihood.load()
    assert origin.call_count == 2


def test_threads_share_one_computation_and_a_failed_one_is_tried_again(monkeypatch):
    calls = []

    def predicted(self, key, seed):
        calls.append(time.sleep(0.05))
        if len(calls) == 1:
            raise ModelError("invalid for some draws")
        return np.ones((40, 2))

    monkeypatch.setattr(Predictive, "predicted", predicted)
    counts = regression()[0].to_arviz(20, 2).posterior_predictive["n"]
    with pytest.raises(ModelError, match="invalid"):
        counts.load()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: counts.values.sum(), range(4))) == [80] * 4
    assert len(calls) == 2
