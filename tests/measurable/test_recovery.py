import pickle

import aeppl_sigma as sg

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats

from tests.measurable.helpers import DATA, WEIGHTS

MEANS = np.array([[0.0, 2.0], [3.0, -1.0]])
DRAWS = {"means": np.repeat(MEANS[:, None], 3000, 1), "sd": np.full((2, 3000), 1.5)}


def test_each_chain_gets_its_own_posterior_and_forecast(srng, mixture):
    forecast = srng.normal(mixture.means[mixture.z], 0.01, name="forecast")
    result = sg.recover(mixture.z, forecast, realized={mixture.y: DATA}, draws=DRAWS, seed=0)
    z, predicted = result
    assert z.shape == (2, 3000, 4) and result[mixture.z] is z and result["forecast"] is predicted
    joint = WEIGHTS * stats.norm(MEANS[:, None], 1.5).pdf(DATA[:, None])
    np.testing.assert_allclose(z.mean(1), joint[..., 1] / joint.sum(-1), atol=0.035)
    np.testing.assert_allclose(predicted, np.take_along_axis(DRAWS["means"], z, -1), atol=0.06)


def test_draws_by_name_by_variable_and_from_arviz_agree(mixture):
    arviz = pytest.importorskip("arviz")
    groups = {"posterior": {**DRAWS, "unrelated": DRAWS["sd"]}}
    forms = [
        DRAWS,
        {mixture.means: DRAWS["means"], mixture.sd: DRAWS["sd"].tolist()},
        arviz.from_dict(**groups)
        if arviz.__version__.startswith("0.")
        else arviz.from_dict(groups),
    ]
    first, *others = (
        sg.recover(mixture.z, realized={mixture.y: DATA}, draws=form, seed=1) for form in forms
    )
    assert type(first.mean()) is np.float64 and first["z"].shape == first.shape
    assert all(np.array_equal(first, other) for other in others)


def test_a_drawn_parameter_is_evidence_for_its_summed_out_parent(srng):
    z = srng.categorical(WEIGHTS)
    theta = srng.normal(at.as_tensor([0.0, 1.0])[z], name="theta")
    found = sg.recover(
        z, realized={srng.normal(theta): 0.0}, draws={theta: np.full(4000, -1.0)}, seed=0
    )
    joint = WEIGHTS * stats.norm([0, 1]).pdf(-1)
    assert found.mean() == pytest.approx(joint[1] / joint.sum(), abs=0.03)


@pytest.mark.parametrize("chained", [False, True])
def test_the_original_latent_is_found_behind_a_marginal(srng, chained):
    p = srng.beta(1, 1, name="p")
    z = sg.markov_chain(lambda z: srng.bernoulli(p * z + 0.5 * (1 - z)), 0, 4)
    z = z if chained else srng.bernoulli(p, size=4)
    realized = {sg.marginalize(srng.normal(z, 0.01), over=z): [1, 0, 0, 1]}
    found = sg.recover(z, realized=realized, draws={p: np.full(20, 0.5)})
    assert np.all(found == [1, 0, 0, 1])
    assert sg.infer(realized=realized, seed=0)[z].mean == pytest.approx([1, 0, 0, 1])


def test_misuse(mixture):
    for draws, message in [
        ({"mean": DRAWS["means"]}, "means"),
        ({"means": MEANS, "sd": np.ones(3)}, "same leading axes"),
        ([1, 2], "must map"),
    ]:
        with pytest.raises(sg.ModelError, match=message):
            sg.recover(mixture.z, realized={mixture.y: DATA}, draws=draws)


def test_draws_of_another_model_are_not_ignored(srng, mixture):
    def recover(draws):
        return sg.recover(mixture.z, realized={mixture.y: DATA}, draws=draws, seed=0)

    means = {mixture.means: MEANS}
    for draws, key in [(means, mixture.sd.clone()), (means, srng.normal(name="sd"))]:
        with pytest.raises(sg.ModelError, match="not part of this model"):
            recover({**draws, key: [1, 1]})
    with pytest.raises(sg.ModelError, match="not part of this model"):
        recover({srng.normal(): [1, 1]})
    draws = {**means, mixture.sd: [1, 1]}
    assert np.array_equal(recover({**draws, srng.normal(): [0, 0]}), recover(draws))


def test_draws_on_a_boundary_and_pickled_results(srng):
    weight = srng.beta(2, 2, name="weight")
    z = srng.bernoulli(weight, size=4, name="z")
    realized = {srng.normal(z): DATA}
    for variables in ([z], [z, weight]):
        found = sg.recover(*variables, realized=realized, draws={weight: [0, 1]})
        assert pickle.loads(pickle.dumps(found))["z"].tolist() == [[0] * 4, [1] * 4]
    for draws, message in [([], "no parameter draws"), ([0.5, 1.5], "between 0 and 1")]:
        with pytest.raises(sg.ModelError, match=message):
            sg.recover(z, realized=realized, draws={weight: draws})


def test_a_variable_that_arviz_overwrites_is_not_summed_out(srng):
    xarray = pytest.importorskip("xarray")
    mean, sample = srng.normal(name="mean"), srng.normal(name="sample")
    extracted = xarray.Dataset({"mean": ("sample", [0.0, 1.0])})
    with pytest.raises(sg.ModelError, match="named 'sample'"):
        sg.recover(sample, realized={srng.normal(mean + sample): 1.0}, draws=extracted)
