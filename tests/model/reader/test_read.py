"""Plain models: shapes, guards, checks, gaps, names and translation."""

import pickle

from aeppl_sigma import ModelError
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.model.reader import Source, as_data, read_model

import aesara
import aesara.tensor as at
import numpy as np
import pandas as pd
import pytest
from aesara.compile.builders import OpFromGraph
from aesara.ifelse import ifelse
from aesara.raise_op import Assert
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from tests.model.reader.densities import joint, latents, log_joint, read, value_at, values_of

N = stats.norm.logpdf


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def test_hierarchical_model_with_a_shared_index(srng):
    group = aesara.shared(np.array([1, 2, 2, 1], "int32"))
    tau = srng.halfnormal(0, 1, name="tau")
    alpha = srng.normal(0, tau, size=2, name="alpha")
    y = srng.normal(alpha[group - 1], 0.5, name="y")
    data, a = np.array([0.1, 0.2, -0.4, 1.0]), np.array([0.3, -0.2])
    model = read({y: data}, inputs={})
    expected = stats.halfnorm.logpdf(0.7) + N(a, 0, 0.7).sum() + N(data, a[[0, 1, 1, 0]], 0.5).sum()
    assert_allclose(log_joint(model, {"tau": 0.7, "alpha": a}), expected)
    index = group.get_value()
    assert model.holds_for([index, data + 1])
    assert not model.holds_for([index[::-1] * 0 + 1, data])
    assert not model.holds_for([index, np.array([0.1, np.nan, 0, 0])])
    assert not model.holds_for([index[:3], data[:3]])


def test_data_and_parameters_are_not_built_in(srng):
    scale = at.scalar("scale")
    z = srng.categorical([0.2, 0.8], size=3, name="z")
    y = srng.normal(at.as_tensor([-1.0, 1.0])[z], scale, name="y")
    model = read({z: [0, 1, 1], y: [0.0, 0.0, 0.0]}, inputs={scale: 1.0})
    values = [np.array(2.0), np.array([1.0, 0, 0]), np.array([0.5, 0.1, 0.2])]
    assert model.holds_for(values)
    model.examples.values = dict(zip(model.inputs, values))
    assert_allclose(log_joint(model), np.log(0.032) + N(values[2], [1, -1, -1], 2).sum())


def test_shapes_leave_no_dependence_and_no_generator(srng):
    n = at.lscalar("n")
    x = srng.normal(0, 1, size=n, name="x")
    y = srng.normal(at.zeros_like(x) + x.shape[0], 1, name="y")
    model = read({y: [3.0]}, inputs={n: 1})
    assert not latents(model)
    assert_allclose(log_joint(model), N(3, 1))
    assert all(None not in v.type.shape for v in leaves([joint(model)]) if v.ndim)
    assert model.translate(x).type.shape == (1,)


def test_an_observed_count_can_be_a_size(srng):
    n = srng.poisson(3, name="n")
    y = srng.normal(0, 1, size=n, name="y")
    assert_allclose(
        log_joint(read({n: 2, y: [0, 1]})), stats.poisson.logpmf(2, 3) + N([0, 1]).sum()
    )
    with pytest.raises(ModelError, match="size of 'y' depends on a latent"):
        read({y: [0, 1]})


def test_narrow_literals_are_widened(srng):
    z = srng.bernoulli(0.5, name="z")
    mean = at.cast(z, "int8") * 100 * 100 + at.sqrt(2) + at.as_tensor(100) * 100
    model = read({srng.normal(mean, 1): 20001.0})
    assert_allclose(log_joint(model, {"z": 1}), np.log(0.5) + N(20001, 20000 + 2**0.5), rtol=1e-12)


@pytest.mark.parametrize(
    "written, truth",
    [
        (lambda x: at.logsumexp(x), special.logsumexp),
        (lambda x: at.logsumexp(x[:, None], axis=0, keepdims=True)[0, 0], special.logsumexp),
        (lambda x: at.logaddexp(x[0], x[1]), special.logsumexp),
        (lambda x: at.log(at.sigmoid(-x[0])), lambda x: -x[0]),
        (lambda x: at.log(1 - at.sigmoid(x[0])), lambda x: -x[0]),
        (lambda x: at.log(1 + at.exp(x[0])), lambda x: x[0]),
        (lambda x: at.log(1 / (1 + at.exp(x[0]))), lambda x: -x[0]),
        (lambda x: at.log(at.special.Softmax(0)(x * [1, -1]))[1], lambda x: -x.sum()),
        (lambda x: (at.exp(x) / at.exp(x).sum())[0], lambda x: special.softmax(x)[0]),
    ],
)
@pytest.mark.parametrize("latent", [False, True])
def test_expressions_that_would_overflow(srng, written, truth, latent):
    point = np.array([1000.0, 1001.0])
    x = srng.normal(0, 1, size=2, name="x")
    result = written(x if latent else at.as_tensor(point))
    model = read({}, x, result)
    assert_allclose(value_at(model, model.translate(result), {"x": point}), truth(point))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.repeat(x, np.array([2, 0, 1]), axis=1),
        lambda m, x: m.diag(x[0]) + m.diag(x.T.dot(x)),
        lambda m, x: m.tile(x, (2, 1)).reshape((-1, 2))[::-2, None],
        lambda m, x: m.matmul(x * np.array([[[1]], [[2]]]), x.T),
        lambda m, x: m.matmul(x[0], m.stack([x.T, 2 * x.T])),
        lambda m, x: x[:, np.array([True, False, True])] * x[[1, 0], m.argmax(x[0])],
        lambda m, x: m.roll(x, 1, 1) * m.ones_like(x).sum(0) + m.tril(x).mean(),
    ],
)
def test_operations_agree_with_numpy(srng, function):
    x, point = srng.normal(size=(2, 3), name="x"), np.array([[1.0, 5, 2], [-3, 0.5, 4]])
    model = read({}, x)
    result = model.translate(function(at, x))
    assert result.type.shape == function(np, point).shape
    assert_allclose(value_at(model, result, {"x": point}), function(np, point))


def test_inner_graphs_ifelse_and_assertions(srng):
    a, scale = at.scalar(), at.scalar("scale")
    z = srng.bernoulli(0.3, name="z")
    mean = OpFromGraph([a], [a**2 + 1])(ifelse(z, at.as_tensor(np.float64(2)), np.float64(0)))
    y = srng.normal(mean, Assert("the scale is too small")(scale, scale > 1), name="y")
    model = read({y: 4.0}, inputs={scale: 2.0})
    assert_allclose(
        log_joint(model), np.logaddexp(np.log(0.3) + N(4, 5, 2), np.log(0.7) + N(4, 1, 2))
    )
    with pytest.raises(ModelError, match="too small"):
        model.validate([np.array(0.5), np.array(4.0)])


@pytest.mark.parametrize(
    "value",
    [
        [1, None, 0],
        [True, np.nan, False],
        pd.Series([1, pd.NA, 0], dtype="Int64"),
        pd.Series([True, None, False], dtype="boolean"),
        np.ma.array([1, -99, 0], mask=[0, 1, 0]),
        np.ma.array([1, "filler", 0], mask=[0, 1, 0], dtype=object),
        [1.0, np.ma.masked, 0],
        np.array([1, 5, np.nan, 5, 0], "float32")[::2],
    ],
)
def test_forms_of_data(srng, value):
    data = as_data(srng.poisson(2, size=3), value)
    assert data.dtype == "float64"
    assert_array_equal(data, [1, np.nan, 0])


def test_frames_and_symbolic_data(srng):
    y = srng.poisson(2, size=(1, 2))
    frame = pd.DataFrame({"a": pd.array([None], "Int64"), "b": [2.0]})
    assert_array_equal(as_data(y, frame), [[np.nan, 2]])
    assert as_data(y, at.lmatrix()).dtype == "float64"


@pytest.mark.parametrize(
    "make, data, message",
    [
        (lambda s: s.poisson(2, size=2, name="y"), [1, 2.5], "'y'.*whole"),
        (lambda s: s.poisson(2, size=2, name="y"), [1, 2, 3], "'y' has the shape"),
        (lambda s: s.poisson(2, name="y"), [1, 2, 3], "'y' has 0 axes"),
        (lambda s: s.poisson(2, size=2, name="y"), ["a", "b"], "'y'.*numbers"),
        (lambda s: s.poisson(2, size=(2, 1), name="y"), [[1], []], "'y'.*rectangular"),
        (lambda s: s.normal(0, -1, name="y"), 0, "'y'.*sd"),
        (lambda s: s.categorical([0.5, 0.6], name="y"), 0, "'y'.*sum to 1"),
        (lambda s: s.normal(s.normal(size=2)[[0, 2]]), [0, 0], "from 0 to 2"),
        (lambda s: s.normal(s.permutation(3)[0]), 0, "permutation has no known density"),
        (lambda s: at.as_tensor([1.0]) + at.zeros_like(s.normal()), [1], "not random|same draw"),
    ],
)
def test_invalid_models(srng, make, data, message):
    with pytest.raises(ModelError, match=message):
        read({make(srng): data})


def test_two_keys_for_one_draw(srng):
    x = srng.normal(size=2, name="x")
    for other, value in [(at.exp(x), [1, 1]), (x[0], 0), (x.copy(), [0, 0])]:
        with pytest.raises(ModelError, match="same draw"):
            read({x: [0, 0], other: value})
    assert_allclose(log_joint(read({x[0]: 0.5, x[1]: 2.0})), N([0.5, 2]).sum())


def test_gaps_are_masked_and_have_a_site_of_their_own(srng):
    x = srng.normal([1.0, 2.0, 3.0], 1, name="x")
    alone = read({x: [0.5, None, 2.0]})
    assert [site.name for site in alone.sites] == ["x", "x (missing)"]
    assert_allclose(log_joint(alone), N([0.5, 2], [1, 3]).sum())
    assert_allclose(value_at(alone, alone.translate(x), {"x (missing)": [7]}), [0.5, 7, 2])
    parent = read({x: [0.5, None, 2.0], srng.normal(x.sum(), 1): 4.0})
    expected = N([0.5, 7, 2], [1, 2, 3]).sum() + N(4, 9.5)
    assert_allclose(log_joint(parent, {"x (missing)": [7]}), expected)
    assert not read({x: [None] * 3}).sites[0].observed


def test_partly_missing_vectors(srng):
    cov = np.array([[1, 0.5], [0.5, 2]])
    y = srng.multivariate_normal([0, 1], cov, size=2, name="y")
    logpdf = stats.multivariate_normal([0, 1], cov).logpdf
    assert_allclose(log_joint(read({y: [[1, 2], [None, None]]})), logpdf([1, 2]))
    model = read({y: [[1, 2], [None, 3]]})
    assert_allclose(log_joint(model, {"y": [0.3]}), logpdf([[1, 2], [0.3, 3]]).sum())


def test_names(srng):
    a, b = srng.normal(name="x"), srng.normal(name="x")
    c, d = srng.normal(name="x_1"), srng.normal()
    total = a + b + c + d
    total.name = "total"
    source = Source(observed=[srng.normal(total)])
    assert source.random == ["x", "x_2", "x_1", "normal_0", "normal_1"]
    assert [source.find(name) for name in ("x", "x_2", "total")] == [a, b, total]
    assert source.name_of(d) == "normal_0"
    with pytest.raises(ModelError, match="Did you mean 'total'"):
        source.find("totl")


def test_what_is_no_variable_is_described_briefly(srng):
    with pytest.raises(ModelError, match=r"^.{,200}Pass data as `realized=`"):
        Source([{srng.normal(size=999): np.zeros(999)}])
    assert Source(observed=[at.minimum(srng.normal(), 1)]).random == ["normal_0", "minimum_0"]


def test_translation_of_new_expressions(srng):
    x = srng.normal(size=3, name="x")
    model = read({srng.normal(x): np.zeros(3)})
    weights = aesara.shared(np.array([1.0, 0, 2]))
    total = at.exp(x).dot(weights) + x[::-1][0]
    expression = model.translate(total)
    weights.set_value(np.ones(3))
    assert_allclose(value_at(model, expression, {"x": [0, 0, 1]}), 2 + 2 * np.e)
    assert_allclose(value_at(model, model.translate(total), {"x": [0, 0, 1]}), 3 + np.e)
    with pytest.raises(ModelError, match="'other' is not part of the model"):
        model.translate(x + srng.normal(name="other"))
    with pytest.raises(ModelError, match="no input"):
        model.translate(x + at.scalar("w"))


def test_given_variables_are_inputs(srng):
    mu = srng.normal(at.scalar("unused"), 1, name="mu")
    model = read({srng.normal(mu, 2): 1.0}, given=[mu], inputs={mu: 3.0})
    assert len(model.inputs) == 2
    assert_allclose(log_joint(model), N(1, 3, 2))


def test_a_latent_choice_among_floats(srng):
    c = srng.choice(np.array([0.5, 2.5]), size=1, name="c")
    model = read({srng.normal(c, 1): [1.0]})
    assert_allclose(log_joint(model), special.logsumexp(N(1, [0.5, 2.5]) + np.log(0.5)))


def test_deep_models_are_read_and_pickled_without_recursion(srng):
    x = srng.normal(name="x")
    total = x
    for _ in range(1500):
        total = total + 1
    y = srng.normal(total, 1, name="y")
    before = [(node, list(node.inputs)) for node in toposort([y])]
    source = pickle.loads(pickle.dumps(Source(observed=[y])))
    model = pickle.loads(pickle.dumps(read_model(source, [np.array(1500.0)])))
    assert_allclose(log_joint(model, {"x": 1}), 2 * N(1))
    assert_allclose(value_at(model, model.translate("x"), {"x": 1}), 1)
    assert before == [(node, node.inputs) for node in toposort([y])]
    assert len(values_of(model)) == 1
