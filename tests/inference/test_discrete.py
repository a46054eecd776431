import gc
import io
import itertools
import weakref

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.inference.exact import strategies, sums

import aesara
import aesara.tensor as at
import cloudpickle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.networks import grid_edges, random_case

ALARM = np.array([[0.95, 0.05], [0.3, 0.7], [0.0, 1.0]])


def house(alarm=None):
    """The weights are P(weather) P(alarm | weather) P(call | alarm)."""
    g = sg.FactorGraph()
    g.add_variable("weather", ["calm", "windy", "storm"])
    g.add_variable("alarm", ["TRUE", "FALSE"])
    g.add_variable("call", [10, 0])
    g.add_factor(["weather"], np.log([0.5, 0.3, 0.2]))
    with np.errstate(divide="ignore"):
        g.add_factor(["weather", "alarm"], np.log(ALARM) if alarm is None else at.log(alarm))
    g.add_factor(["alarm", "call"], np.log([[0.9, 0.1], [0.2, 0.8]]))
    return g


JOINT = np.einsum("w,wa,ac->wac", [0.5, 0.3, 0.2], ALARM, [[0.9, 0.1], [0.2, 0.8]])


def graph_of(case, plates):
    """The case as named variables, or as one plate for each number of states."""
    g, places = sg.FactorGraph(), []
    for v, size in enumerate(case.sizes):
        if not plates:
            g.add_variable(f"v{v}", size)
        elif size not in case.sizes[:v]:
            g.add_variable(f"s{size}", size, (case.sizes.count(size),))
        places.append((f"s{size}", case.sizes[:v].count(size)) if plates else (f"v{v}",))
    for group, position, scope in case.factors():
        g.add_factor([places[v] for v in scope], case.tables[group][0, position])
    realized = {}
    for v, states in zip(case.columns, case.evidence.T):
        name, *index = places[v]
        values = realized.setdefault(
            name, np.full((case.rows, *g.variable(name).batch_shape), np.nan)
        )
        values[(slice(None), *index)] = np.where(states < 0, np.nan, states)
    return g, places, realized


@pytest.mark.parametrize("plates", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_every_query_matches_enumeration(seed, plates):
    case = random_case(seed + 100, n_variables=6, rows=3, zeros=0.02)
    case.tables = [table[:1] for table in case.tables]
    case.columns, case.evidence = [5, 0], np.array([[0, 0], [case.sizes[5] - 1, -1], [0, -1]])
    g, places, realized = graph_of(case, plates)
    assert_allclose(value_of(sg.log_evidence(g, realized=realized)), case.log_partition())
    if (case.log_partition() == -np.inf).any():
        with pytest.raises(sg.ImpossibleEvidence):
            sg.infer(g, realized=realized)
        return
    post = sg.infer(g, realized=realized)
    assert_allclose(post.log_evidence, case.log_partition())
    mode, draws = post.mode(), post.sample(2000, seed=0)
    for v, (name, *index) in enumerate(places):
        expected = case.summed_to([v])
        assert_allclose(post[name].probs[(slice(None), *index)], expected, atol=1e-12)
        drawn = draws[name][(..., *index)]
        assert_allclose((drawn[..., None] == range(case.sizes[v])).mean(0), expected, atol=0.05)
    best = [mode[name][(slice(None), *index)] for name, *index in places]
    joint = case.log_joint()
    assert_allclose(joint[(range(3), *best)], joint.reshape(3, -1).max(1))
    chosen = [places[v] for v in (4, 5, 1)]
    assert_allclose(post.joint(*chosen), case.summed_to([4, 5, 1]), atol=1e-12)


def test_any_sequence_of_patterns_gives_the_right_answers():
    g = house()
    for weather, alarm in itertools.product([None, 0, 1], [None, 0, 1]):
        realized = {k: v for k, v in [("weather", weather), ("alarm", alarm)] if v is not None}
        post = sg.infer(g, realized=realized)
        weights = JOINT[slice(None) if weather is None else [weather]]
        weights = weights[:, slice(None) if alarm is None else [alarm]].sum((0, 1))
        assert post.log_evidence == pytest.approx(np.log(weights.sum()))
        assert_allclose(post["call"].probs, weights / weights.sum())
        assert post.exact and "call" in repr(post.plan)


@pytest.mark.parametrize(
    "name, value, state",
    [
        *[("weather", x, 1) for x in ["windy", 1, 1.0, np.int8(1), np.str_("windy"), np.array(1)]],
        *[("alarm", x, 0) for x in ["TRUE", True, np.True_, 0]],
        ("alarm", 1, 1),
        ("alarm", aesara.shared(1), 1),
        ("call", 10, 0),
        ("call", 0, 1),
        ("call", "10", 0),
        *[("call", x, None) for x in [None, np.nan, np.ma.masked, pd.NA, "", " "]],
    ],
)
def test_ways_to_name_a_state(name, value, state):
    probs = sg.infer(house(), realized={name: value})[name].probs
    assert_allclose(probs, JOINT.sum((0, 1)) if state is None else np.eye(len(probs))[state])


@pytest.mark.parametrize(
    "column",
    [
        ["FALSE", None, "TRUE"],
        [False, np.nan, True],
        ["FALSE", "", "TRUE"],
        (1, np.nan, "TRUE"),
        np.array([1, np.nan, 0], np.float32),
        np.ma.array([1, 99, 0], mask=[0, 1, 0]),
        pd.Series([False, None, True], dtype="boolean", index=[7, 3, 5]),
        pd.Series(["FALSE", None, "TRUE"], dtype="category"),
        pd.Series(["FALSE", None, "TRUE"], dtype="string"),
    ],
)
def test_ways_to_write_a_column(column):
    p = JOINT[..., 0].sum(0)
    as_dict = {"alarm": column, "call": 10}
    for realized in [as_dict, *([pd.DataFrame(as_dict)] if isinstance(column, pd.Series) else [])]:
        post = sg.infer(house(), realized=realized)
        assert_allclose(np.exp(post.log_evidence), [p[1], p.sum(), p[0]])


def states_seen(labels, realized):
    """The state that each row observes, or -1."""
    g = sg.FactorGraph()
    g.add_variable("x", labels.split())
    probs = sg.infer(g, realized=realized)["x"].probs
    return np.where(probs.max(-1) == 1, probs.argmax(-1), -1).tolist()


def csv(cells, **options):
    lines = io.StringIO("\n".join(["x", *cells.split(",")]) + "\n")
    return pd.read_csv(lines, skip_blank_lines=False, **options)


@pytest.mark.parametrize(
    "labels, realized, expected",
    [
        ("1 2 3", csv("1,3,,2"), [0, 2, -1, 1]),
        ("1 2 3", csv("3,1").astype("category"), [2, 0]),
        ("1 2 3", csv("3,1").iloc[0], 2),
        ("1 2 3", csv("0,2,1"), [0, 2, 1]),
        ("1 2 3", csv("1,2", dtype=str), [0, 1]),
        ("1 2 3", {"x": np.array([1, 2])}, [1, 2]),
        ("1 2 3", {"x": 1}, 1),
        ("0 1 2+", csv("1,0"), [1, 0]),
        ("0.5 01 1e3", csv("1e3,0.5,01"), [2, 0, 1]),
        ("1 0", csv("True,,False"), [0, -1, 1]),
        ("no yes", csv("1,,0", dtype="Int64"), [1, -1, 0]),
        ("yes no maybe", csv("0,2,1"), [0, 2, 1]),
        ("yes no", {"x": csv("1,0")["x"].to_numpy()}, [1, 0]),
        ("yes no", csv("1,0").astype(bool), [0, 1]),
        ("T C A G", csv("1,0"), [1, 0]),
        ("NA EU", csv("NA,EU").fillna("NA"), [0, 1]),
        ("NA EU", csv("NA,EU").fillna(""), [-1, 1]),
        ("NA EU", csv("0,,1"), [0, -1, 1]),
        ("None Mild", csv("None,,Mild", keep_default_na=False, na_values=[""]), [0, -1, 1]),
    ],
)
def test_labels_that_pandas_converts(labels, realized, expected):
    assert states_seen(labels, realized) == expected


@pytest.mark.parametrize(
    "labels, realized",
    [
        ("1 2 3", csv("1,2,,2")),
        ("1 2 3", csv("1,3").iloc[0]),
        ("1 0", csv("0,1")),
        ("1 0", {"x": csv("0,1")["x"]}),
        ("1.1 1.10", csv("1.10")),
    ],
)
def test_a_column_that_may_hold_labels_or_indices_is_refused(labels, realized):
    with pytest.raises(sg.ModelError, match="'x'.*a label or an index.*dtype=str"):
        states_seen(labels, realized)


@pytest.mark.parametrize("labels", ["True False", "YES NO", "yes no maybe", "Y N", "on off"])
def test_ones_and_zeros_are_refused_where_the_first_state_is_true(labels):
    frame = csv("1,0,1")
    for realized in [frame, frame.iloc[1], {"x": frame["x"]}, csv("1,,1"), frame.astype("Int8")]:
        with pytest.raises(sg.ModelError, match="'x', 1 may stand for"):
            states_seen(labels, realized)


@pytest.mark.parametrize(
    "labels, realized",
    [
        ("NA EU", csv("NA,EU")),
        ("NA EU", csv("NA,EU").iloc[0]),
        ("NA EU", csv("NA,NA")),
        ("null some", csv("null,some", dtype="string")),
        ("N/A 1 2", csv("N/A,1,2", dtype="category")),
        ("N/A 1 2", csv("N/A,1,2")),
    ],
)
def test_a_label_that_pandas_may_have_lost_is_refused(labels, realized):
    with pytest.raises(sg.ModelError, match=f"never the state '{labels.split()[0]}'.*fillna"):
        states_seen(labels, realized)


@pytest.mark.parametrize("call", [sg.infer, sg.log_evidence])
@pytest.mark.parametrize("method", [None, sg.Loopy()])
@pytest.mark.parametrize("index", ["qp", "pr"])
def test_series_with_different_indexes_are_not_paired(call, method, index):
    columns = {"alarm": pd.Series([True, False], [*"pq"]), "call": pd.Series([10, 0], [*index])}
    with pytest.raises(sg.ModelError, match="'alarm' and 'call' have different indexes"):
        call(house(), realized=columns, method=method)


def test_pandas_values_of_plates():
    g = sg.FactorGraph()
    for name in "ab":
        g.add_variable(name, ["yes", "no"], batch_shape=(2,))
    a = pd.Series(["yes", "no"], ["p", "q"])
    post = sg.infer(g, realized={"a": a, "b": pd.Series(["no", "yes"], ["u", "v"])})
    assert_allclose(post["b"].probs[:, 0], [0, 1])
    for b, words in [(a[::-1], "different orders"), (pd.DataFrame([[0, 1]]), "stand for")]:
        with pytest.raises(sg.ModelError, match=words):
            sg.infer(g, realized={"a": a, "b": b})


@pytest.mark.parametrize("method", [None, sg.Loopy()])
@pytest.mark.parametrize("potentials", [at.constant(-1.5), np.array([-1.0, -0.5]), -1.5])
def test_one_potential_needs_no_list(method, potentials):
    options = {"potentials": potentials, "method": method}
    assert sg.infer(house(), **options).log_evidence == pytest.approx(-1.5)
    assert value_of(sg.log_evidence(house(), **options)) == pytest.approx(-1.5)


@pytest.mark.parametrize("rows", [0, 1, 100])
def test_every_result_has_the_rows(rows):
    post = sg.infer(house(), realized=pd.DataFrame({"call": [10] * rows, "alarm": [None] * rows}))
    assert (
        post.log_evidence.shape == post["call"].mean.shape == post.mode()["call"].shape == (rows,)
    )
    assert post["weather"].probs.shape == (rows, 3)
    assert post.joint("alarm", "weather").shape == (rows, 2, 3)
    assert_array_equal(post.sample(4)["call"], np.full((4, rows), 10))


@pytest.mark.parametrize(
    "realized, words",
    [
        ({"wether": 0}, "Did you mean 'weather'"),
        ({"weather": "Stormy"}, "Did you mean 'storm'"),
        ({"weather": ["calm", "calm", "wind"]}, "position 2.*Did you mean 'windy'"),
        *[({"weather": x}, "no state") for x in [3, -1, 0.5, np.inf, True, 10**30]],
        ({"call": 1}, "no state 1"),
        ({"weather": [0, 1], "alarm": [0]}, "equally long"),
        ({"weather": [[0, 1]]}, "shape"),
        ({"weather": [[0, 1], [0]]}, "rectangular"),
        (pd.DataFrame([[True, False]], columns=["alarm", "alarm"]), "two columns"),
        (["weather"], "maps names"),
    ],
)
def test_bad_evidence_is_named(realized, words):
    with pytest.raises(sg.ModelError, match=words):
        sg.infer(house(), realized=realized)


def test_impossible_evidence():
    with pytest.raises(sg.ImpossibleEvidence, match="weather, alarm"):
        sg.infer(house(), realized={"weather": "storm", "alarm": "TRUE"})
    frame = pd.DataFrame({"weather": [0, 1, 2, 0], "alarm": True}, index=[9, 8, 7, 6])
    with pytest.raises(sg.ImpossibleEvidence, match="row 2"):
        sg.infer(house(), realized=frame)
    assert_array_equal(np.isinf(value_of(sg.log_evidence(house(), realized=frame))), [0, 0, 1, 0])


def test_the_joint_mode_is_not_the_marginal_modes():
    g = sg.FactorGraph()
    g.add_variable("a", 2)
    g.add_variable("b", 2)
    g.add_factor(["a", "b"], [[-np.inf, np.log(3)], np.log([2, 2])])
    assert dict(sg.infer(g).mode()) == {"a": 0, "b": 1}


def test_symbolic_tables_are_learned_even_at_zeros():
    table, calls = at.dmatrix("table"), aesara.shared(np.array([10.0, np.nan, 0.0]))
    total = sg.log_evidence(house(table), realized={"call": calls, "weather": "storm"}).sum()
    function = aesara.function([table], [total, aesara.grad(total, table)], mode="FAST_COMPILE")
    value, gradient = function(ALARM)
    assert value == pytest.approx(np.log(0.2**3 * 0.2 * 0.8))
    assert_allclose(gradient, [[0, 0], [0, 0], [0.9 / 0.2 + 1 + 0.1 / 0.8, 3]])
    calls.set_value(np.array([3.0]))
    with pytest.raises(sg.ModelError, match="call"):
        function(ALARM)


def test_plans_are_kept_and_answers_are_not(monkeypatch):
    table = aesara.shared(ALARM.copy())
    g = house(table)
    first = sg.infer(g, realized={"call": 10})
    with monkeypatch.context() as patch:
        patch.setattr(sums, "plan_sum", None)
        table.set_value(np.full((3, 2), 0.5))
        assert_allclose(sg.infer(g, realized={"call": 0})["weather"].probs, [0.5, 0.3, 0.2])
    g.add_factor(["weather"], [0, -np.inf, -np.inf])
    assert_allclose(sg.infer(g, realized={"call": 0})["weather"].probs, [1, 0, 0])
    for post in (first, cloudpickle.loads(cloudpickle.dumps(first))):
        assert_allclose(post.joint("weather", "alarm"), JOINT[..., 0] / JOINT[..., 0].sum())
        assert_array_equal(post.sample(20, seed=1)["weather"], first.sample(20, seed=1)["weather"])
    alive = weakref.ref(g)
    del g
    gc.collect()
    assert alive() is None


def test_inputs_and_potentials():
    table = at.dmatrix("table")
    post = sg.infer(house(table), inputs={table: ALARM.tolist()}, potentials=[table[0]])
    assert post.log_evidence == pytest.approx(1)
    with pytest.raises(sg.ModelError, match="table"):
        sg.infer(house(table))
    with pytest.raises(sg.ModelError, match="NaN"):
        sg.infer(house(table), inputs={table: -ALARM})


def test_hundreds_of_observations_do_not_underflow():
    g, n = sg.FactorGraph(), 600
    g.add_variable("cause", 2)
    for i in range(n):
        g.add_variable(f"x{i}", 2)
        g.add_factor(["cause", f"x{i}"], np.log([[0.99, 0.01], [0.01, 0.99]]))
    post = sg.infer(g, realized={f"x{i}": int(i >= n / 2) for i in range(n)})
    assert post.log_evidence == pytest.approx(np.log(2) + n / 2 * np.log(0.99 * 0.01))
    assert_allclose(post["cause"].probs, 0.5)


def test_children_that_tie_all_causes_together_are_answered_apart():
    g, n = sg.FactorGraph(), 18
    either = np.log([[[0.9, 0.1], [0.2, 0.8]], [[0.2, 0.8], [0.2, 0.8]]])
    for i in range(n):
        g.add_variable(f"c{i}", 2)
        g.add_factor([f"c{i}"], np.log([0.5, 0.5]))
        for j in range(i):
            g.add_variable(f"e{j},{i}", 2)
            g.add_factor([f"c{j}", f"c{i}", f"e{j},{i}"], either)
    options = {"realized": {"e0,1": 0}, "method": sg.Exact(memory=200_000)}
    post = sg.infer(g, **options)
    assert post.log_evidence == pytest.approx(np.log(1.5 / 4))
    assert value_of(sg.log_evidence(g, **options)) == pytest.approx(np.log(1.5 / 4))
    neither = 1.1 / 1.5 / 2
    assert post["e0,5"].probs[0] == pytest.approx(0.9 * neither + 0.2 * (1 - neither))
    assert_allclose(post.joint("c1", "c0"), np.array([[0.9, 0.2], [0.2, 0.2]]) / 1.5)
    with pytest.raises(sg.TooLarge):
        post.mode()


def test_parts_and_batches_of_rows_change_no_answer(monkeypatch):
    def network():
        g, rng = sg.FactorGraph(), np.random.default_rng(0)
        for i in range(50):
            parents = [f"v{j}" for j in rng.permutation(min(i, 20))[: 0 if i < 20 else 4]]
            g.add_variable(f"v{i}", 2)
            g.add_factor([*parents, f"v{i}"], np.log(rng.dirichlet([1, 1], [2] * len(parents))))
        return g

    realized = {"v20": [0, 1, None] * 2, "v3": 1}
    whole = sg.infer(network(), realized=realized)
    for name in ("_DEAR", "_TINY", "_CELLS_TO_PLAN_A_VARIABLE", "_CELLS_BETWEEN_REPORTS"):
        monkeypatch.setattr(strategies, name, 1)
    parts = sg.infer(network(), realized=realized)
    assert parts.plan.cells < whole.plan.cells / 2
    assert_allclose(parts.log_evidence, whole.log_evidence)
    for name in whole:
        assert_allclose(parts[name].probs, whole[name].probs)


def test_observed_entries_cut_a_grid_that_is_too_wide():
    g, edges = sg.FactorGraph(), grid_edges(20, 20)
    g.add_variable("x", 2, (20, 20))
    g.add_factor([("x", *divmod(end, 20)) for end in edges.T], np.eye(2))
    method = sg.Exact(memory=10**6)
    with pytest.raises(sg.TooLarge):
        sg.infer(g, method=method)
    seen = np.where(np.indices((20, 20)).sum(0) % 2, np.nan, 1)
    post = sg.infer(g, realized={"x": seen}, method=method)
    assert post["x"].mean[5, 6] == pytest.approx(1 / (1 + np.exp(-4)))


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_a_long_chain_by_hand_with_an_observed_plate(device):
    if device == "jax":
        pytest.importorskip("jax")
    n, move, emit = 300, np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([[0.8, 0.2], [0.4, 0.6]])
    seen = np.random.default_rng(0).integers(2, size=n)
    g = sg.FactorGraph()
    g.add_variable("z", 2, (n,))
    g.add_variable("y", ["a", "b"], (n,))
    g.add_factor([("z", np.arange(n - 1)), ("z", np.arange(1, n))], np.log(move))
    g.add_factor(["z", "y"], np.log(emit))
    post = sg.infer(g, realized={"y": np.array(["a", "b"])[seen]}, device=device)
    weights = emit[:, seen[0]]
    for y in seen[1:]:
        weights = weights @ move * emit[:, y]
    assert post.log_evidence == pytest.approx(np.log(weights.sum()))
    assert_allclose(post["z"].probs[-1], weights / weights.sum())
    assert_array_equal(post["y"].mean, seen)
    assert_array_equal(post.sample(2)["y"], [seen, seen])
    assert "forward-backward" in repr(post.plan)


def test_rows_with_gaps_on_jax():
    pytest.importorskip("jax")
    realized = {"call": [10, 0], "weather": [None, "windy"]}
    found, expected = [sg.infer(house(), realized=realized, device=d) for d in ("jax", "cpu")]
    assert_allclose(found["alarm"].probs, expected["alarm"].probs)
    assert dict(found.mode())["weather"].tolist() == expected.mode()["weather"].tolist()
    with pytest.raises(sg.ModelError, match="device"):
        sg.infer(house(), device="abacus")


def test_particles_give_an_estimate_that_is_not_called_exact():
    g, points = sg.FactorGraph(), np.linspace(-8, 8, 401)
    g.add_variable("x", particles=points, log_densities=np.full(401, -np.log(16.04)))
    g.add_factor(["x"], -0.5 * (points - 1) ** 2)
    post = sg.infer(g)
    assert not post.exact and post.log_evidence == pytest.approx(0.5 * np.log(2 * np.pi))
    assert_allclose([post["x"].mean, post["x"].sd, post["x"].quantile(0.5)], 1, atol=1e-6)
    assert post.sample(4000, seed=0)["x"].mean() == pytest.approx(1, abs=0.06)


def test_results_past_the_memory_are_refused():
    post = sg.infer(house(), method=sg.Exact(memory=10**5))
    with pytest.raises(sg.TooLarge):
        post.sample(10**5)
    with pytest.raises(sg.TooLarge):
        sg.infer(house(), realized={"call": [0] * 10**4}, method=sg.Exact(memory=10**5))
