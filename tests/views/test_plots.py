from aeppl_sigma.messages import Message
from aeppl_sigma.views.plots import density_curve

import numpy as np
import pytest
from scipy import stats

from tests.messages.helpers import weighted
from tests.views.helpers import HOSTILE, NormalMarginal, finite, independent

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_states_are_bars_and_names_are_not_mathematics():
    marginal = finite(HOSTILE, ["$\\a$", "b"])
    ax = marginal.plot()
    ax.figure.canvas.draw()
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], marginal.probs)


def test_particles_are_a_density():
    x, y = NormalMarginal("x", 3, 2).plot().lines[0].get_data()
    np.testing.assert_allclose(y, stats.norm.pdf(x, 3, 2), atol=0.012)


def test_a_density_keeps_distant_modes_apart_and_stays_inside_a_bound():
    levels = (np.arange(2000) + 0.5) / 2000
    values = np.concatenate([stats.norm.ppf(levels, mean) for mean in (-20, 20)])
    x, y = density_curve(values, np.full(4000, 1 / 4000))
    np.testing.assert_allclose(y, stats.norm.pdf(abs(x), 20) / 2, atol=0.015)
    x, y = density_curve(stats.expon.ppf(levels), np.full(2000, 1 / 2000))
    assert x.min() > 0 and y[0] > 0.85
    assert density_curve(np.array([1.0, 2.0]), np.array([1.0, 0.0])) is None


def test_time_is_a_band_or_a_heat_map():
    level = NormalMarginal("level", np.arange(40.0).reshape(2, 20), time_axis=1)
    np.testing.assert_allclose([line.get_ydata() for line in level.plot().lines], level.mean)
    regime = finite("regime", range(3), (50,), time_axis=0)
    np.testing.assert_allclose(regime.plot().images[0].get_array(), regime.probs.T)


def test_long_series_are_pooled():
    (line,) = NormalMarginal("x", np.ones(100_001), time_axis=0).plot().lines
    assert len(line.get_ydata()) <= 4000 and (line.get_ydata() == 1).all()


def test_a_posterior_has_a_bounded_number_of_panels_and_its_residuals():
    shapes = [(), (0,), (1, 1), (8,), (2, 3, 2), (9, 9), (100,)] * 2
    posterior = independent(*(NormalMarginal(f"v{i}", np.ones(s)) for i, s in enumerate(shapes)))
    posterior._result.residuals = np.array([np.inf, 1, 0.1, 0])
    titles = [ax.get_title() for ax in posterior.plot().axes if ax.get_title()]
    assert len(titles) == 12 and titles[-1] == "residual"
    assert [ax.get_title() for ax in posterior.plot("v13").axes] == ["v13"]


def test_messages():
    heights = [bar.get_height() for bar in weighted([[1, 3]]).plot().patches]
    np.testing.assert_allclose(heights, [0.25, 0.75])
    lines = Message.from_family("normal", np.arange(10), 1).plot().lines
    peaks = [line.get_xdata()[line.get_ydata().argmax()] for line in lines]
    np.testing.assert_allclose(peaks, range(6), atol=0.3)
