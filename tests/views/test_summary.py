import subprocess
import sys

from aeppl_sigma import infer
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.results.marginal import FiniteMarginal

import aesara.tensor as at
import numpy as np
import pytest

from tests.views.helpers import NormalMarginal, independent

THETA = np.arange(6.0).reshape(2, 3)
POSTERIOR = independent(
    NormalMarginal("tau", 3.5, 2),
    NormalMarginal("theta", THETA),
    FiniteMarginal("sky", ["sun", "rain"], np.array([0.25, 0.75])),
    NormalMarginal("mean", 9),
    NormalMarginal("nothing", []),
)


def test_printing():
    lines = str(POSTERIOR.summary(["tau", "sky"])).splitlines()
    assert [line.split() for line in lines] == [
        ["mean", "sd", "2.5%", "97.5%", "mcse", "likeliest", "state"],
        ["tau", "3.500", "2.000", "-0.420", "7.420", "0.01"],
        ["sky", "0.750", "0.433", "0.000", "1.000", "0", "rain", "(0.75)"],
    ]
    assert len(str(POSTERIOR.summary()).splitlines()) == 10
    assert str(independent().summary()).split() == list(POSTERIOR.summary().columns)
    assert "1000000.00100" in str(NormalMarginal("narrow", 1e6 + 1e-3, 1e-3).summary())


def test_indexing():
    summary = POSTERIOR.summary(prob=0.5)
    assert summary.shape == (9, 5) and summary.index[:3] == ["tau", "theta[0, 0]", "theta[0, 1]"]
    assert summary["tau", "sd"] == summary["tau"]["sd"] == summary["sd"]["tau"] == 2
    assert summary.loc["theta[1,2]", "75%"] == pytest.approx(5.67449)
    assert summary.loc["mean", "mean"] == summary["mean"][-1] == summary["mean"].max() == 9
    np.testing.assert_array_equal(summary["theta"]["mean"], THETA)
    assert "theta[1, 2]" in summary and "theta[2, 2]" not in summary
    for key in ("rho", ("tau", "median"), 0):
        with pytest.raises(KeyError, match="has no"):
            summary[key]
    with pytest.raises(ModelError, match="probability"):
        POSTERIOR.summary(prob=95)


def test_dataframe():
    pytest.importorskip("pandas")
    frame = POSTERIOR.summary().to_dataframe()
    assert frame.loc["theta[1, 0]", "mean"] == 3 and frame.shape == (9, 5)


def test_long_tables_are_shortened_without_hiding_small_variables():
    posterior = independent(NormalMarginal("x", np.arange(100_000)), NormalMarginal("tau", 1))
    text = str(posterior.summary())
    assert len(text.splitlines()) < 20
    assert all(part in text for part in ("x[99999]", "tau", "of 100,001 rows"))
    many = independent(*(NormalMarginal(f"v{i}", np.zeros(i % 5)) for i in range(500))).summary()
    assert len(str(many).splitlines()) < 95 and many.values.shape == (1000, 5)


def test_without_the_extras_a_summary_prints_and_the_rest_says_what_to_install():
    script = """
import sys
sys.modules.update(pandas=None, matplotlib=None, arviz=None)
from tests.views.helpers import independent, NormalMarginal
posterior = independent(NormalMarginal("tau", 1))
print(posterior.summary(), posterior._repr_html_())
for view in (posterior.plot, posterior.summary().to_dataframe, posterior.to_arviz):
    try:
        view()
    except ImportError as error:
        print(error)
"""
    root = __file__.rpartition("tests")[0]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert "tau" in output
    assert output.count('pip install ".[plot]"') == 2 and 'pip install ".[arviz]"' in output


def test_rows_of_variables_with_one_name_or_none():
    srng = at.random.RandomStream(0)
    x, y, z = srng.bernoulli(0.2, name="x"), srng.bernoulli(0.7, name="x"), srng.bernoulli(0.4)
    post = infer(x, y, z)
    assert [post.summary()[v, "mean"] for v in (x, y, z)] == pytest.approx([0.2, 0.7, 0.4])
    sums = [x + y, x + z]
    summary = post.summary(sums)
    assert [summary[total, "mean"] for total in sums] == pytest.approx([0.9, 0.6])
    assert len(summary) == 2 and y + z not in summary and x not in summary


def test_labels_that_are_tuples_count_by_position():
    marginal = FiniteMarginal("cell", [(5, 7), (8, 9), (1,)], np.array([0.2, 0.3, 0.5]))
    assert marginal.summary()["cell", "mean"] == pytest.approx(1.3)
