"""UAI files in the forms that pyAgrum 3.3 and pgmpy 1.1 write."""

import itertools

import aeppl_sigma as sg

import numpy as np
import pytest
from numpy.testing import assert_allclose


def words(values):
    return " ".join(map(str, values))


def text_of(layout, kind, sizes, tables, rng=None):
    """A file of `tables`, which maps scopes to arrays, written entry by entry."""
    scopes, blocks = [], []
    for scope, table in tables.items():
        fastest_first, name, order = scope[::-1], "", ""
        if (layout, kind) == ("pgmpy", "BAYES"):
            fastest_first = scope
        elif (layout, kind) == ("pyagrum", "BAYES"):
            fastest_first, name = scope[-1:] + scope[:-1], f"   # node {scope[-1]}"
        elif layout == "pyagrum":
            fastest_first = rng.permutation(scope).tolist()
            order = f" # {{{', '.join(map(str, fastest_first))}}}"
        slowest_first = fastest_first[::-1]
        entries = [
            table[tuple(states[slowest_first.index(v)] for v in scope)]
            for states in itertools.product(*(range(sizes[v]) for v in slowest_first))
        ]
        scopes.append(words([len(scope), *scope]) + name)
        blocks += [f"{table.size}{order}", words(entries)]
    return "\n".join([kind, str(len(sizes)), words(sizes), str(len(tables)), *scopes, "", *blocks])


def assert_tables(graph, tables):
    for factor, table in zip(graph.factors, tables.values(), strict=True):
        assert_allclose(np.exp(factor.log_values[0]), table)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["BAYES", "MARKOV"])
@pytest.mark.parametrize("layout", ["uai", "pyagrum", "pgmpy"])
def test_random_networks(write, layout, kind, seed):
    rng = np.random.default_rng(seed)
    sizes, tables = rng.integers(2, 3 + seed % 3, 12).tolist(), {}
    for child in range(12):
        parents = rng.permutation(child)[: child % 5].tolist()
        table = rng.dirichlet(np.ones(sizes[child]), [sizes[v] for v in parents])
        tables[(*parents, child)] = table.round(2) if seed == 3 else table
    path = write(text_of(layout, kind, sizes, tables, rng))
    assert_tables(sg.read_network(path, layout), tables)
    if layout == "uai" or (layout, kind) == ("pgmpy", "MARKOV"):
        assert_tables(sg.read_network(path), tables)
    else:
        with pytest.raises(sg.FormatError, match=f"model.uai: .*layout='{layout}'"):
            sg.read_network(path)


@pytest.mark.parametrize("layout", ["pyagrum", "pgmpy"])
def test_no_layout_is_needed_where_the_readings_agree(write, layout):
    tables = {(0,): np.array([0.2, 0.8]), (0, 1): np.array([[0.9, 0.1], [0.1, 0.9]])}
    assert_tables(sg.read_network(write(text_of(layout, "BAYES", [2, 2], tables))), tables)


def test_the_form_of_the_text_decides_where_rows_sum_to_one_either_way(write):
    tables = {(0,): np.array([0.2, 0.3, 0.5]), (0, 1): np.roll(np.eye(3), 1, 1)}
    with pytest.raises(sg.FormatError, match="layout='pgmpy'"):
        sg.read_network(write(text_of("pgmpy", "BAYES", [3, 3], tables)))
    spaced = text_of("uai", "BAYES", [3, 3], tables).replace("\n9\n", "\n\n9\n")
    assert_tables(sg.read_network(write(spaced)), tables)


def test_a_table_that_sums_to_one_in_neither_order_hides_no_mark(write):
    tables = {(0,): np.array([2.0, 8]), (0, 1): np.array([[0.9, 0.1], [0.3, 0.7]])}
    with pytest.raises(sg.FormatError, match="layout='pgmpy'"):
        sg.read_network(write(" ".join(text_of("pgmpy", "BAYES", [2, 2], tables).split())))
    assert_tables(sg.read_network(write(text_of("uai", "BAYES", [2, 2], tables))), tables)


def test_a_layout_that_cannot_be_applied(write):
    path = write("MARKOV 2 2 2 1 2 0 1 4 1 2 3 4")
    for layout, words in [("pyagrum", "needs the comment"), ("agrum", "must be one of")]:
        with pytest.raises(sg.FormatError, match=words):
            sg.read_network(path, layout)
