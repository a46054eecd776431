"""pandas' objects in models, and the labels of the results."""

import operator
import pickle

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.backend.test_importing import run

pd = pytest.importorskip("pandas")
srng = at.random.RandomStream(0)
rng = np.random.default_rng(0)
DAYS = pd.date_range("2020-01-01", periods=12, name="day")
df = pd.DataFrame(
    {"county": [*"bacbbcaacbab"], "x": rng.normal(size=12), "y": rng.normal(size=12)}, DAYS
)
df["flag"] = df.x > 0


def shrunk(frame):
    """The exact mean of each standard normal effect, under noise of sd 1."""
    groups = frame.y.groupby(frame.county, observed=True)
    return groups.sum() / (groups.count() + 1)


def assert_means(marginal, expected):
    found = marginal.to_pandas()
    assert list(found.columns) == ["mean", "sd", "mcse"] and list(found.index) == list(
        expected.index
    )
    assert_allclose(found["mean"], expected, atol=1e-12)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]
)
def test_operators_on_either_side(name):
    apply, x = getattr(operator, name), at.constant(1.5, dtype="float64")
    columns = [df.x.abs(), df[["x", "y"]].abs(), pd.Series([1, 2], dtype="Int64")]
    for value in [*columns, pd.Categorical([20, 10])]:
        plain = np.asarray(value, float)
        for found, expected in (
            (apply(x, value), apply(1.5, plain)),
            (apply(value, x), apply(plain, 1.5)),
        ):
            assert_allclose(sg.infer(found)[found].mean, expected)


def test_products_take_the_labels_of_the_columns():
    b, table = srng.normal(size=2), df[["x", "flag"]]
    plain = table.to_numpy(float)
    expected = pd.Series(
        np.linalg.solve(plain.T @ plain + np.eye(2), plain.T @ df.y), table.columns
    )
    for mean in table @ b, b @ table.T, table.dot(b), at.dot(table, b), (table * b).sum(1):
        assert_means(sg.infer(realized={srng.normal(mean): df.y})[b], expected)


def test_an_operator_in_place_gives_a_tensor_and_leaves_the_column():
    total = column = pd.Series([1.0, 2.0])
    total += srng.normal(3, 1)
    assert_allclose(sg.infer(total)[total].mean, [4, 5])
    assert column.tolist() == [1, 2]


def test_pandas_may_be_imported_first():
    script = """
import pandas as pd, aeppl_sigma, aesara.tensor as at
table = pd.DataFrame([[1.0, 2.0]])
print((table @ at.dvector()).ndim, (table @ pd.Series([1, 1]))[0])
"""
    assert run(script).split() == ["1", "3.0"]


def test_text_is_an_index_and_names_the_entries():
    for pick in (operator.getitem, at.take, lambda x, i: x[None][..., i][0]):
        z = srng.normal(size=3, name="z")
        post = sg.infer(realized={(y := srng.normal(pick(1.0 * z, df.county))): df.y})
        assert_means(post[z], shrunk(df))
    assert post[y].coords[0].equals(DAYS) and post[at.sort(z)].coords == (None,)
    assert post.summary().index == ["z[a]", "z[b]", "z[c]"]
    assert post.summary()["z[c]", "mean"] == post.summary()["z[2]", "mean"] == post[z["c"]].mean
    assert_means(pickle.loads(pickle.dumps(post))["z"], shrunk(df))


def test_a_categorical_keeps_its_order_and_its_unused_categories():
    for column in df.county, df.county.map({"a": 10, "b": 20, "c": 30}):
        order = [*sorted(set(column), reverse=True), 2 * column.iloc[0]]
        z, index = srng.normal(size=4), pd.Categorical(column, order)
        expected = shrunk(df.assign(county=column)).reindex(order, fill_value=0)
        assert_means(sg.infer(realized={srng.normal(z[index]): df.y})[z], expected)


def test_all_indexes_of_an_axis_share_one_numbering():
    games = pd.DataFrame({"home": ["B", "C"], "away": ["A", "B"]})
    skill, home, away = srng.normal(size=3), at.lvector(), at.lvector()
    expected = pd.Series([-0.625, -0.25, 0.875], [*"ABC"])
    y = srng.normal(skill[home] - skill[away])
    post = sg.infer(realized={y: [1, 2]}, inputs={home: games.home, away: games.away})
    assert_means(post[skill], expected)
    y = srng.normal(skill[games.home] - skill[games.away])
    assert_means(sg.infer(realized={y: [1, 2]})[skill], expected)


def test_an_earlier_fit_does_not_change_the_order_of_a_later_one():
    z, part = srng.normal(size=3), df[df.county != "a"]
    first = sg.infer(realized={srng.normal(z[part.county]): part.y})
    assert first[z].coords == (["b", "c", "#2"],)
    assert_means(sg.infer(realized={srng.normal(z[df.county]): df.y})[z], shrunk(df))
    expected = df.county.map(shrunk(part)).fillna(0)
    assert_means(first[z[df.county]], expected)
    assert_means(first[z[df.county.astype("category")]], expected)


def test_text_is_the_data_of_a_categorical_variable():
    p, data = srng.dirichlet(np.ones(3)), df.county.mask(df.index == DAYS[0])
    y = srng.categorical(p, size=12, name="y")
    post = sg.infer(realized={y: data})
    assert_means(post[p], (data.value_counts().sort_index() + 1) / 14)
    assert post[y].categories == [*"abc"] and "b (" in str(post.summary())
    assert_allclose(sg.log_evidence(realized={y: data}).eval(), post.log_evidence)
    more = data.to_list() + ["c"]
    assert_means(post.extend({y: ["c"]})[p], (pd.Series(more).value_counts().sort_index() + 1) / 15)
    with pytest.raises(sg.ModelError, match="3 states, but its data have the 2 labels"):
        sg.infer(realized={y: data.replace("b", "a")})
    with pytest.raises(sg.ModelError, match="2 states, but its data have the 1 labels"):
        sg.infer(realized={srng.bernoulli(0.2, size=1): pd.Series(["yes"])})
    with pytest.raises(sg.ModelError, match="array of numbers"):
        sg.infer(realized={srng.poisson(1, size=12): df.county})


def test_what_comes_after_the_fit_is_numbered_as_the_fit_was():
    county, z, new = at.lvector("county"), srng.normal(size=3), pd.Series(["c", "b"], ["u", "v"])
    y, expected = srng.normal(z[county]), shrunk(df)[new].set_axis(new.index)
    post = sg.infer(realized={y: df.y}, inputs={county: df.county})
    for column in new, new.astype("category"):
        assert_means(post.predict(y, inputs={county: column}), expected)
        assert_means(post[srng.normal(z[column])], expected)
        draws = post.sample(3, seed=0)
        assert_allclose(draws[z[column]], draws[z][:, [2, 1]])
    old, last = df[:11], df[11:]
    start = sg.infer(realized={y: old.y}, inputs={county: old.county})
    longer = start.extend({y: last.y}, {county: last.county})
    assert_means(longer[z], shrunk(df))
    assert longer[y].coords[0].equals(DAYS)
    assert_means(start.update({srng.normal(z[last.county]): last.y})[z], shrunk(df))
    assert_means(
        post.extend({y: [3.0]}, {county: ["aa"]})[z],
        pd.concat([shrunk(df), pd.Series({"aa": 1.5})]),
    )
    with pytest.raises(sg.ModelError, match="'d' is not among the 3"):
        post.predict(y, inputs={county: ["d"]})


def test_text_after_a_fit_by_positions_needs_coords():
    county, z = at.lvector("county"), srng.normal(size=3)
    call = {"realized": {(y := srng.normal(z[county])): [2.0, 4, 6]}, "inputs": {county: [0, 1, 2]}}
    for ask in (lambda post: post.predict(y, {county: ["x"]}), lambda post: post[z[["x"]]]):
        with pytest.raises(sg.ModelError, match="The fit had no labels"):
            ask(sg.infer(**call))
        assert_allclose(ask(sg.infer(**call, coords={z: [*"zyx"]})).mean, [3])


def test_text_may_replace_a_shared_index():
    county, z = aesara.shared(np.arange(3), "county"), srng.normal(size=3)
    post = sg.infer(realized={(y := srng.normal(z[county])): [2.0, 4, 6]}, coords={z: [*"zyx"]})
    assert_allclose(post.predict(y, {"county": pd.Series(["x", "z"])}).mean, [3, 1])


def test_dates_reach_a_chain_and_continue_into_its_forecast():
    level = sg.markov_chain(lambda x: srng.normal(x, 1), 0.0, 14)
    post = sg.infer(realized={srng.normal(level[:12]): df.y})
    assert list(post[level].coords[0]) == list(pd.date_range(DAYS[0], periods=14))
    assert post.summary(level).index[0].endswith("[2020-01-01]")
    walk, _ = aesara.scan(lambda x, last: srng.normal(last + x), [df.x], [np.float64(0)])
    assert_means(sg.infer(walk)[walk], df.x.cumsum())


def test_a_stream_keeps_its_dates_and_its_numbering():
    moves, emits = (
        at.as_tensor([[0.9, 0.1], [0.2, 0.8]]),
        at.as_tensor([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7]]),
    )
    state = sg.markov_chain(lambda z: srng.categorical(moves[z]), 0, 4)
    y = srng.categorical(emits[state])
    post = sg.infer(realized={y: df.county[:4]})
    whole = post.extend({y: df.county[4:].map("abc".index).to_numpy()})
    for day in range(4, 12):
        post = post.extend({y: df.county[day : day + 1]})
    assert_allclose(post.log_evidence, whole.log_evidence)
    for marginal in post[state], post.filtered(state), whole[state]:
        assert list(marginal.coords[0]) == list(DAYS)


def test_labels_that_disagree_are_refused():
    b, z, x = srng.normal(), srng.normal(size=3), at.dvector()
    by_county = pd.Series([1.0, 2, 3], [*"cab"])
    faults = {
        "indexes of .* disagree": [
            {"realized": {srng.normal(b * df.x[::-1]): df.y}},
            {"realized": {srng.normal((b * df.x)[:6]): df.y[6:]}},
            {"realized": {srng.normal(b * df.x + b * df.x.shift(1, freq="D")): df.y.to_numpy()}},
            {"realized": {srng.normal(b * x): df.y}, "inputs": {x: df.x.reset_index(drop=True)}},
        ],
        "in different places": [
            {"realized": {srng.normal(z[df.county]): df.y}, "coords": {z: [*"cab"]}},
            {"realized": {srng.normal((z + by_county)[df.county]): df.y}},
        ],
        "as if they were numbers": [{"realized": {srng.normal(b * df.county): df.y}}],
        "2 labels for axis 0": [{"realized": {srng.normal(z): np.ones(3)}, "coords": {z: [1, 2]}}],
    }
    for message, calls in faults.items():
        for call in calls:
            with pytest.raises(sg.ModelError, match=message):
                sg.infer(**call)
    with pytest.raises(sg.ModelError, match="missing entries"):
        z[pd.Series(["a", None])]
    sg.infer(realized={srng.normal(b * part.x): part.y for part in (df[:6], df[6:])})


def test_an_index_that_lacks_a_group_is_refused_where_its_place_matters():
    part, covariate = df[df.county != "a"], np.array([0.0, 5, 10])
    for ordered in (
        lambda z: z + covariate,
        lambda z: z + pd.Series(covariate),
        lambda z: srng.normal(covariate),
        lambda z: z.cumsum(),
        lambda z: at.dot(np.tri(3), z),
        lambda z: at.concatenate([[0.0], z[1:]]),
        lambda z: sg.markov_chain(lambda x: srng.normal(x, 1), 0.0, 3),
    ):
        for column in part.county, part.county.astype("category"):
            with pytest.raises(sg.ModelError, match="'county' labels 2 of the 3 entries"):
                sg.infer(realized={srng.normal(ordered(srng.normal(size=3))[column]): part.y})
    z, county = srng.normal(size=3), at.lvector("county")
    call = {"realized": {srng.normal(z[county]): part.y}, "inputs": {county: part.county}}
    with pytest.raises(sg.ModelError, match="labels 2 of the 3 entries"):
        sg.infer(**call, coords={z: ["Ames", "Bath", "Cole"]})
    whole = pd.Categorical(part.county, [*"abc"])
    post = sg.infer(realized={srng.normal((z + covariate)[whole]): part.y})
    residuals = part.assign(y=part.y - covariate[whole.codes])
    assert_means(post[z], shrunk(residuals).reindex([*"abc"], fill_value=0))


def test_later_text_is_not_numbered_anew_on_a_function_of_the_entries():
    z = srng.normal(size=3)
    post = sg.infer(realized={srng.normal((mixed := at.dot(np.tri(3), z))[df.county]): df.y})
    assert_allclose(post[mixed["c"]].mean, post[z.sum()].mean)
    for key in at.dot(np.tri(3), z)["c"], at.concatenate([mixed, [0.0]])[["a", "aa", "b", "c"]]:
        with pytest.raises(sg.ModelError, match="Categorical"):
            post[key]


def test_coords_name_the_entries_that_no_row_holds():
    z, part = srng.normal([0, 0, 3, 4]), df[df.county != "c"]
    post = sg.infer(realized={srng.normal(z[part.county]): part.y}, coords={z: [*"abcd"]})
    assert_allclose(post[z["d"]].mean, 4)
    with pytest.raises(sg.ModelError, match="no entry for 'e'"):
        post[z["e"]]


def test_numbers_that_could_be_labels_or_positions_are_refused():
    z, county, ids = srng.normal(size=3), at.lvector(), df.county.map({"a": 1, "b": 2, "c": 3})
    y, new = srng.normal(z[county]), pd.Series([1])
    post = sg.infer(realized={y: df.y}, inputs={county: ids.astype("category")})
    for ask in (lambda x: post.predict(y, {county: x}), lambda x: post[z[x]]):
        assert_allclose(ask(new.astype("category")).mean, shrunk(df)["a"])
        assert_allclose(ask(new.to_numpy()).mean, shrunk(df)["b"])
        with pytest.raises(sg.ModelError, match="could be positions"):
            ask(new)


def test_labels_pass_through_a_reshape_that_keeps_the_axis():
    z = srng.normal(size=3)
    y = srng.normal(z.reshape((3, 1))[df.county].ravel())
    assert_means(sg.infer(realized={y: df.y})[z], shrunk(df))
    with pytest.raises(sg.ModelError, match="disagree"):
        sg.infer(realized={y: df.y[::-1]})


def test_pandas_gives_way_to_aesara_alone():
    class Other(np.ndarray):
        dimshuffle, __pandas_priority__ = None, 0

    assert pd.Series([1, 2]) @ np.array([3, 4]).view(Other) == 11


def test_a_model_owns_its_columns():
    b, column = srng.normal(), pd.Series([1.0, 2.0])
    mean = b + column
    column.iloc[0] = 9
    assert_allclose(sg.infer(mean)[mean].mean, [1, 2])
    z = srng.normal(size=3)
    post = sg.infer(realized={srng.normal(z[df.county]): df.y})
    post[z].coords[0].reverse()
    assert_means(post[z], shrunk(df))


@pytest.mark.parametrize("seed", range(40))
def test_labels_follow_their_entries(seed):
    """Each entry's mean spells its position, so a label can be checked against what it is on."""
    rng, shape = np.random.default_rng(seed), (3, 3, 3)
    x = result = srng.normal(np.tensordot([100.0, 10, 1], np.indices(shape), 1))
    for _ in range(3):
        choices = [slice(None)] * 4 + [
            slice(2),
            slice(1, None),
            slice(None, None, -1),
            0,
            np.array([0, 0]),
        ]
        index = [choices[i] for i in rng.integers(len(choices), size=min(result.ndim, 2))]
        index.insert(rng.integers(len(index) + 1), None if rng.random() < 0.3 else Ellipsis)
        if 1 not in np.shape(sg.infer(result)[result].mean):
            result = (
                result[tuple(index)].transpose() if rng.random() < 0.5 else result[tuple(index)]
            )
    post = sg.infer(x, coords={x: tuple([(axis, i) for i in range(3)] for axis in range(3))})
    for position, labels in enumerate(post[result].coords):
        for part, (axis, i) in zip(np.moveaxis(post[result].mean, position, 0), labels or ()):
            assert (np.rint(part) // 10 ** (2 - axis) % 10 == i).all()


def test_a_graph_takes_coords_and_the_index_of_its_rows():
    graph = sg.FactorGraph()
    graph.add_variable("a", ["no", "yes"])
    graph.add_variable("b", 2, batch_shape=(2,))
    cases = pd.DataFrame({"a": ["yes", "no"]}, ["ann", "bob"])
    post = sg.infer(graph, realized=cases, coords={"b": ["left", "right"]})
    assert_means(post["a"], pd.Series([1, 0], cases.index))
    assert post["b"].to_pandas().index[1] == ("ann", "right")


def test_arviz_takes_the_labels():
    pytest.importorskip("arviz")
    z, w = srng.normal(size=3, name="county"), srng.normal(size=(2, 3), name="w")
    realized = {srng.normal((z + w.sum(0))[df.county], name="y"): df.y.mask(df.flag)}
    data = sg.infer(realized=realized, coords={w: ([7, 5], None)}).to_arviz(draws=5, seed=0)
    assert data.posterior["w"].sel(w_label=5, county_="c").dims == ("chain", "draw")
    assert list(data.log_likelihood["y"].indexes["day"]) == list(DAYS[~df.flag])
    assert_allclose(sg.recover(2 * w, realized=realized, draws=data), 2 * data.posterior["w"])
