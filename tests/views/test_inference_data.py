from aeppl_sigma import Posterior
from aeppl_sigma.errors import ModelError, TooLarge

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
        return {"y": (DATA, rng.normal(mu, 1, (len(mu), 6)), stats.norm.logpdf(DATA, mu))}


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
