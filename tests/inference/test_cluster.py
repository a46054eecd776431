"""`infer` with a Dask client, against closed forms and against one machine."""

import os
import pickle
import time
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import aeppl_sigma as sg
from aeppl_sigma.inference import sharing

import aesara
import aesara.tensor as at
import cloudpickle
import numpy as np
import pandas as pd
import pytest
from scipy import stats

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

N, CHUNKS = 600, (200, 0, 150, 250)


@contextmanager
def started(workers, processes):
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # Dask sets the limits of its workers' threads there
        distributed.LocalCluster(
            n_workers=workers, threads_per_worker=1, processes=processes, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as own,
    ):
        yield own


@pytest.fixture(scope="module")
def client():
    with started(2, processes=True) as own:
        yield own


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def cut(values, chunks=CHUNKS):
    """`values`, with each array that has all the rows as a Dask array."""
    return {
        key: da.from_array(x, (chunks, *x.shape[1:])) if np.shape(x)[:1] == (sum(chunks),) else x
        for key, x in values.items()
    }


def on_chunks(client, realized, inputs=None, chunks=CHUNKS, **options):
    realized, inputs = cut(realized, chunks), cut(inputs or {}, chunks)
    return sg.infer(realized=realized, inputs=inputs, client=client, seed=0, **options)


def assert_agree(post, other, keys):
    errors = np.hypot(post.log_evidence_se, other.log_evidence_se)
    assert abs(post.log_evidence - other.log_evidence) < 4 * errors + 1e-8
    for key in keys:
        a, b = post[key], other[key]
        assert np.all(abs(a.mean - b.mean) < 4.5 * np.hypot(a.mcse, b.mcse) + 1e-8)
        np.testing.assert_allclose(a.sd, b.sd, rtol=0.1, atol=0.01)


def logistic(rng, srng, rows=N):
    design, x, beta = rng.normal(size=(rows, 3)), at.dmatrix("x"), srng.normal(0, 2, 3, name="beta")
    data = rng.logistic(size=rows) < design @ [1, -1, 0.5]
    return {srng.bernoulli(at.sigmoid(x @ beta), name="y"): data}, {x: design}, [beta, beta[0] > 1]


def linear_with_gaps(rng, srng):
    x, data = rng.normal(size=N), np.where(rng.random(N) < 0.1, np.nan, rng.normal(size=N))
    slope, sd = srng.normal(0, 2), srng.halfnormal(0, 2)
    return {srng.normal(slope * x, sd, size=N): data}, {}, [slope, sd]


def mixture(rng, srng):
    means, z = srng.normal(0, 5, size=2), srng.categorical(srng.dirichlet([1, 1]), size=N)
    data = rng.normal(4 * (rng.random(N) < 0.3))
    return {srng.normal(means[z], 1): data}, {}, [means, at.sort(means), z]


def skewed(rng, srng):
    """A normal law is too far off, and so is a cubic."""
    group, rates = rng.integers(3, size=N), srng.gamma(2, 1, size=3)
    return {srng.poisson(rates[group]): rng.poisson(np.array([0.01, 1, 3])[group])}, {}, [rates]


def normal_groups(rng, srng):
    """In reverse order, with a covariate of their own, and two without rows."""
    group, index = 59 - np.arange(N) // 10, at.lvector()
    slope, tau = srng.normal(0, 1), srng.halfnormal(0, 2)
    effect = srng.normal(slope * rng.normal(size=62), tau, size=62)
    data = rng.normal(rng.normal(size=62)[group])
    return {srng.normal(effect[index], 1): data}, {index: group}, [slope, tau, effect]


def poisson_groups(rng, srng):
    group, mean, tau = np.arange(N) // 10, srng.normal(0, 5), srng.halfnormal(0, 2)
    effect = mean + tau * srng.normal(0, 1, size=60)
    data = rng.poisson(np.exp(rng.normal(0, 0.5, 60)[group]))
    return {srng.poisson(at.exp(effect[group])): data}, {}, [mean, tau, effect]


def groups_in_all_chunks(rng, srng):
    group, effect = rng.integers(20, size=N), srng.normal(0, 1, size=20)
    return {srng.poisson(at.exp(effect[group])): rng.poisson(3, N)}, {}, [effect]


def panel(rng, srng):
    step = srng.halfnormal(0, 1)

    def advance(x):
        x = srng.normal(x, step)
        return x, srng.normal(x, 1)

    (level, y), _ = aesara.scan(advance, outputs_info=[srng.normal(0, 1, size=N), None], n_steps=4)
    data = rng.normal(rng.normal(0, 0.5, (N, 4)).cumsum(1))
    return {y.T: data}, {}, [step, level]


def hidden_markov_panel(rng, srng):
    p = srng.beta(2, 2)
    z = sg.markov_chain(lambda x: srng.bernoulli(at.switch(x, 1 - p, p)), np.zeros(N, int), 4)
    data = rng.normal(2 * ((rng.random((N, 4)) < 0.2).cumsum(1) % 2))
    return {srng.normal(2 * z.T, 1): data}, {}, [p, z]


def two_signs(rng, srng):
    """The signal is too weak for a sample of the rows to show both modes."""
    root = srng.normal(0, 1)
    return {srng.normal(root**2, 1, size=N): rng.normal(0.15, 1, N)}, {}, [root, abs(root)]


MODELS = [logistic, linear_with_gaps, mixture, normal_groups, poisson_groups]
MODELS += [skewed, groups_in_all_chunks, panel, hidden_markov_panel, two_signs]


@pytest.mark.parametrize("model", MODELS)
def test_chunks_agree_with_one_machine(client, model, rng, srng):
    realized, inputs, keys = model(rng, srng)
    alone = sg.infer(realized=realized, inputs=inputs, seed=1)
    assert_agree(on_chunks(client, realized, inputs), alone, keys)


def test_chains_on_chunks_match_the_closed_form(rng, srng):
    rate, data = srng.gamma(30, 10), rng.poisson(0.5, 40)
    with started(1, processes=False) as own:
        realized = {srng.poisson(rate, size=40): data}
        found = on_chunks(own, realized, chunks=(25, 15), method=sg.Sampler(0.1))[rate]
    assert abs(found.mean - (30 + data.sum()) / 50) < 4 * found.mcse


def test_priors_potentials_and_other_data_count_once(client, rng, srng):
    x, mean, data, more = at.dvector(), srng.normal(1, 0.1), rng.normal(size=N), rng.normal(size=N)
    realized = {srng.normal(mean, 1, size=N): data, srng.normal(mean, 0.1): 0.5}
    potentials = [-((x - mean) ** 2).sum() / 2 - 50 * mean**2]
    post = on_chunks(client, realized, {x: more}, potentials=potentials)

    grid = np.linspace(-1, 1, 4001)[:, None]
    logs = (stats.norm.logpdf(data, grid) - (more - grid) ** 2 / 2).sum(1)
    logs += (stats.norm.logpdf(grid, 1, 0.1) + stats.norm.logpdf(0.5, grid, 0.1) - 50 * grid**2)[
        :, 0
    ]
    evidence = np.logaddexp.reduce(logs) + np.log(0.0005)
    assert abs(post.log_evidence - evidence) < 3 * post.log_evidence_se
    assert abs(post[mean].mean - np.exp(logs - evidence) @ grid * 0.0005) < 3 * post[mean].mcse


def test_a_global_output_of_a_loop_along_the_rows_counts_once(client, rng, srng):
    x, k = at.dvector(), srng.bernoulli(0.5)
    (rows, own), _ = aesara.scan(
        lambda a, b: (a / 2 + b, b / 2), outputs_info=[x, k.astype(x.dtype)], n_steps=2
    )
    values, data = rng.normal(size=(2, N))
    post = on_chunks(client, {srng.normal(rows[-1], 9): data}, {x: values}, potentials=[own])
    logs = [stats.norm.logpdf(data, values / 4 + i, 9).sum() + 0.75 * i for i in (0, 1)]
    assert post.log_evidence == pytest.approx(np.logaddexp(*logs) - np.log(2), abs=1e-6)


def test_a_table_of_global_latents_may_be_read_in_any_chunk(client, rng, srng):
    k, index = srng.bernoulli(0.5), np.arange(N) // 20
    realized = {srng.normal((k * rng.normal(0, 0.1, 30))[index], 1): rng.normal(size=N)}
    assert_agree(on_chunks(client, realized), sg.infer(realized=realized), [k])


def test_finite_latents_stay_exact(client, rng, srng):
    k, z = srng.categorical([0.2, 0.3, 0.5]), srng.bernoulli(0.3, size=N)
    realized = {srng.normal(at.as_tensor([0, 0.1, 0.2])[k] * z, 1): rng.normal(size=N)}
    post = on_chunks(client, realized, method=sg.Exact())
    assert post.exact
    assert_agree(post, sg.infer(realized=realized), [k, z])


TIES = {
    "mean": lambda x, srng: x - x.mean(),
    "running sum": lambda x, srng: x.cumsum(),
    "length": lambda x, srng: x / x.shape[0],
    "test of the length": lambda x, srng: x * (x.size > 500),
    "lag": lambda x, srng: at.concatenate([at.zeros(1), x[:-1]]),
    "reversal": lambda x, srng: x[::-1],
    "first row": lambda x, srng: x - x[0],
    "row number": lambda x, srng: x + at.arange(N),
    "row number by an index": lambda x, srng: (lambda i: x[i] + i[i])(at.arange(x.shape[0])),
    "softmax": lambda x, srng: at.special.softmax(x, axis=0),
    "sort": lambda x, srng: at.sort(x),
    "mask": lambda x, srng: x * x[x > 0].sum(),
    "pairs": lambda x, srng: (x[:, None] * x).sum(1),
    "lookup": lambda x, srng: x[(x > 0).astype(int)],
    "random walk": lambda x, srng: x + srng.normal(0, 1, size=N).cumsum(),
    "chain": lambda x, srng: x + sg.markov_chain(lambda z: srng.normal(z, 1), 0.0, N),
    "mean in a step": lambda x, srng: sg.markov_chain(lambda z: srng.normal(z.mean() + z), x, 2)[1],
    "shared shock": lambda x, srng: sg.markov_chain(lambda z: z + srng.normal(0, 1), x, 2)[1],
    "correlation": lambda x, srng: x + srng.multivariate_normal(np.zeros(N), np.eye(N) + 1),
    "group in two chunks": lambda x, srng: x + srng.normal(0, 1, size=30)[np.arange(N) // 20],
}


@pytest.mark.parametrize("tie", TIES)
def test_ties_between_chunks_are_refused(client, tie, rng, srng):
    x = at.dvector("x")
    y = srng.normal(srng.normal(0, 1) * TIES[tie](x, srng), 1)
    with pytest.raises(sg.ModelError, match="ties the chunks together"):
        on_chunks(client, {y: rng.normal(size=N)}, {x: rng.normal(size=N)})


def test_row_numbers_as_a_potential_are_refused(client, rng, srng):
    x, data = at.dvector(), rng.normal(size=N)
    rows = at.arange(x.shape[0])
    with pytest.raises(sg.ModelError, match="counts the rows"):
        on_chunks(client, {srng.normal(x[rows], 1): data}, {x: data}, potentials=[rows])


def test_work_within_a_row_is_no_tie(client, rng, srng):
    x, slope = at.dmatrix(), srng.normal(0, 1)
    rows = at.arange(x.shape[0])
    parts = [x.mean(1), x.cumsum(1)[:, 1], at.special.softmax(x, axis=1)[:, 0], at.ones(N)]
    parts += [x[rows, (x[:, 0] > 0).astype(int)], x[:, 0] / x.shape[1]]
    realized = {srng.normal(slope * at.stack(parts, 1).sum(1), 1): rng.normal(size=N)}
    inputs = {x: rng.normal(size=(N, 3))}
    alone = sg.infer(realized=realized, inputs=inputs)
    assert_agree(on_chunks(client, realized, inputs), alone, [slope])


def test_bad_arguments_are_named(client, rng, srng):
    x, p = at.dvector("x"), srng.beta(1, 1, name="p")
    y, ones = srng.bernoulli(p * x, name="y"), np.ones(N)
    realized, inputs = cut({y: ones}), cut({x: ones})
    for text, changes in {
        "need a `dask.distributed.Client`": {"client": None},
        "`client` must be a running": {"client": "localhost"},
        "same rows": {"inputs": {x: da.ones(N + 1)}},
        "has 1 axes": {"inputs": {x: da.ones((N, 2))}},
        "no symbolic input": {"inputs": {"z": da.ones(N)}},
        "has the shape": {"inputs": {x: np.ones(7)}},
        "Loopy": {"method": sg.Loopy()},
        "'p' is continuous": {"method": sg.Exact()},
        "`do`": {"do": {p: 0.5}},
        "'y'.* in chunk 2": {"inputs": cut({x: np.where(np.arange(N) == N - 1, np.nan, 1)})},
    }.items():
        with pytest.raises(sg.ModelError, match=text):
            sg.infer(**{"realized": realized, "inputs": inputs, "client": client} | changes)
    with pytest.raises(sg.ImpossibleEvidence, match="'y'.* in chunk 2"):
        on_chunks(client, {y: np.r_[ones[1:], 2]}, {x: ones})


def test_chunks_that_change_between_passes_are_refused(client, srng):
    data = da.ones(N, chunks=200).map_blocks(lambda x: np.random.default_rng().normal(x))
    with pytest.raises(sg.ModelError, match="persist"):
        sg.infer(realized={srng.normal(srng.normal(0, 1), 1, size=N): data}, client=client)


def test_parquet_files_of_unknown_lengths(client, rng, srng, tmp_path):
    pytest.importorskip("pyarrow")
    dd = pytest.importorskip("dask.dataframe")
    realized, inputs, keys = logistic(rng, srng)
    ((y, data),), ((x, design),) = realized.items(), inputs.items()
    frame = pd.DataFrame(design, columns=list("abc")).assign(y=data)
    for i, rows in enumerate(np.split(np.arange(N), [100, 130, 300, 450, 460])):
        frame.iloc[rows].to_parquet(tmp_path / f"{i}.parquet")
    table = dd.read_parquet(tmp_path)
    lazy = table[list("abc")].to_dask_array()
    post = sg.infer(realized={y: table.y}, inputs={x: lazy}, client=client, seed=0)
    assert np.isnan(lazy.shape[0])
    assert_agree(post, sg.infer(realized=realized, inputs=inputs, seed=1), keys)


def test_arrays_that_are_on_the_cluster_already(client, rng, srng):
    realized, inputs, keys = logistic(rng, srng)
    kept = {x: client.persist(da.from_array(design, (70, 2))) for x, design in inputs.items()}
    post = sg.infer(realized=cut(realized), inputs=kept, client=client, seed=0)
    assert_agree(post, sg.infer(realized=realized, inputs=inputs, seed=1), keys)


def test_the_client_never_holds_the_rows_and_none_travel(client, srng):
    def moved():
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    rows, random = 2_000_000, da.random.default_rng(0)
    covariate = random.normal(size=rows, chunks=250_000)
    data = 2 * covariate + random.normal(size=rows, chunks=250_000)
    x, slope = at.dvector(), srng.normal(0, 5, name="slope")
    y, before = srng.normal(slope * x, 1, size=rows), moved()
    tracemalloc.start()
    post = sg.infer(realized={y: data}, inputs={x: covariate}, client=client, seed=0)
    assert "slope" in repr(post.summary())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * rows and moved() - before < rows / 2
    assert abs(post[slope].mean - 2) < 4 * rows**-0.5
    assert post[slope].sd == pytest.approx(rows**-0.5, rel=0.03)


def test_lookups_and_predictions(client, rng, srng):
    realized, inputs, (beta, _) = logistic(rng, srng)
    (y,), (x,) = realized, inputs
    post = on_chunks(client, realized, inputs, coords={beta: list("abc")})
    alone = sg.infer(realized=realized, inputs=inputs, seed=1)
    assert post.names == ["beta"] and "3 chunks" in repr(post.plan)
    for rows in 2, 11:
        new = {x: rng.normal(size=(rows, 3))}
        np.testing.assert_allclose(post.predict(y, new).mean, alone.predict(y, new).mean, atol=0.01)
    assert list(post[beta].to_pandas().index) == list("abc")
    assert len(np.unique(post.sample(1000, 0)[beta][:, 0])) > 900
    assert post[srng.normal(beta[0], 1)].sd == pytest.approx(1, abs=0.05)
    assert pickle.loads(pickle.dumps(post))[beta.name].mean.tolist() == post[beta].mean.tolist()
    assert set(post.to_arviz().posterior) == {"beta"}
    for refused in (
        lambda: post[y],
        lambda: post[(x @ beta).sum()],
        lambda: post[srng.normal(x @ beta, 1)],
        lambda: post.sample(3)[y],
        lambda: post.predict(y),
        lambda: post.filtered(beta),
        lambda: post.to_arviz(by=np.zeros(N)),
        lambda: post.extend({y: [1]}, {x: np.ones((1, 3))}),
    ):
        with pytest.raises(sg.ModelError, match="Dask arrays"):
            refused()


def test_local_latents_give_only_their_marginals(client, rng, srng):
    realized, inputs, (*_, effect) = normal_groups(rng, srng)
    post = on_chunks(client, realized, inputs)
    for refused in (
        lambda: post[effect].quantile(0.5),
        lambda: post.sample(3)[effect],
        lambda: post.predict(*realized, dict.fromkeys(inputs, [0, 1])),
    ):
        with pytest.raises(sg.ModelError, match="Dask arrays"):
            refused()


def test_the_answer_is_the_same_on_one_worker_and_outlives_it(client, rng, srng):
    realized, inputs, (*_, tau, effect) = normal_groups(rng, srng)
    with started(1, processes=False) as single:
        post = on_chunks(single, realized, inputs)
    np.testing.assert_allclose(
        post[tau].mean, on_chunks(client, realized, inputs)[tau].mean, rtol=1e-9
    )
    assert post.summary() and post.sample(10)[tau].shape == (10,)
    with pytest.raises(sg.ModelError, match="client is gone"):
        post[effect]


def test_nothing_is_left_on_the_cluster(client, rng, srng):
    def tasks():
        return client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))

    realized, inputs, (*_, effect) = normal_groups(rng, srng)
    others, post = tasks(), on_chunks(client, realized, inputs)
    assert post[effect].mean.shape == (62,)
    deadline = time.monotonic() + 60  # the scheduler hears of a release some time after it
    while left := tasks() - others:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def test_rows_from_the_client_travel_once(client, rng, srng, monkeypatch):
    sizes, submit = [], client.submit

    def measured(*arguments, **options):
        sizes.append(len(cloudpickle.dumps(arguments[:1])))
        return submit(*arguments, **options)

    monkeypatch.setattr(client, "submit", measured)
    data, k = 2 * da.from_array(rng.normal(size=40_000), 20_000), srng.bernoulli(0.5)
    assert sg.infer(realized={srng.normal(0, 1 + k, size=40_000): data}, client=client)[k].mean == 1
    assert max(sizes) < 20_000


@pytest.fixture
def shared(monkeypatch):
    """The functions that were given to the workers."""
    calls, run = [], sharing.Workers.map
    monkeypatch.setattr(sharing.Workers, "map", lambda *x: calls.append(x[1]) or run(*x))
    return calls


def test_workers_share_out_particles(client, shared, rng, srng):
    realized, inputs, keys = logistic(rng, srng, 2000)
    post, alone = (
        sg.infer(realized=realized, inputs=inputs, seed=0, client=x) for x in (client, None)
    )
    assert shared
    np.testing.assert_allclose(post[keys[0]].mean, alone[keys[0]].mean, rtol=1e-9)


def test_workers_share_out_chains(client, shared, rng, srng, monkeypatch):
    realized, inputs, keys = logistic(rng, srng)
    options = {"realized": realized, "inputs": inputs, "seed": 0}
    monkeypatch.setattr(sharing, "_LEAST_WORK", 6e4)
    monkeypatch.setattr(sharing, "PIECES", 2)
    post = sg.infer(**options, client=client, method=sg.Sampler(0.1))
    assert len(shared) > 20
    assert_agree(post, sg.infer(**options), keys[:1])


def test_workers_share_out_rows_of_evidence(client, shared, rng):
    graph = sg.FactorGraph()
    for name in "abc":
        graph.add_variable(name, 2)
    for scope in "ab", "bc":
        graph.add_factor(list(scope), rng.random((2, 2)))
    evidence = {"a": rng.integers(2, size=50), "c": sg.likelihood(rng.random((50, 2)))}
    post, alone = (sg.infer(graph, realized=evidence, client=x) for x in (client, None))
    assert shared
    np.testing.assert_allclose(post["b"].probs, alone["b"].probs)
    np.testing.assert_allclose(post.log_evidence, alone.log_evidence)
    np.testing.assert_array_equal(post.mode()["b"], alone.mode()["b"])


def test_a_killed_worker_costs_only_time(client, rng, srng, tmp_path):
    def dies_once(block, block_id=None):
        if block_id == (0,):
            with open(tmp_path / "passes", "a") as passes:
                passes.write("x")
            if (tmp_path / "passes").stat().st_size == 3:
                os._exit(1)
        return block

    realized, inputs, (beta, _) = logistic(rng, srng)
    fragile = {
        y: x.map_blocks(dies_once, dtype=bool, meta=x._meta) for y, x in cut(realized).items()
    }
    post = sg.infer(realized=fragile, inputs=cut(inputs), client=client, seed=0)
    assert (tmp_path / "passes").stat().st_size > 3
    assert post[beta].mean.tolist() == on_chunks(client, realized, inputs)[beta].mean.tolist()
