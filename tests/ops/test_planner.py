import itertools
import math

from aeppl_sigma import TooLarge
from aeppl_sigma.ops.planner import ordering, plan
from aeppl_sigma.ops.planner.triangulation import Triangulation

import numpy as np
import pytest

from tests.networks import grid_edges, random_case


@pytest.mark.parametrize("weighted", [False, True])
def test_incremental_scores_equal_their_definitions(weighted):
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 6, 30).tolist()
    scopes = [rng.permutation(30)[:3].tolist() for _ in range(30)]
    graph = Triangulation(ordering.neighbours_of(range(30), scopes), sizes, weighted)

    def score(_):
        for v, around in graph.neighbours.items():
            pairs = itertools.combinations(around, 2)
            apart = [sizes[a] * sizes[b] for a, b in pairs if a not in graph.neighbours[b]]
            assert graph.fill[v] == (sum(apart) if weighted else len(apart))
            assert 2 ** graph.bits[v] == pytest.approx(math.prod(sizes[u] for u in {v, *around}))
        return rng.random(), 0

    assert graph.run(score, math.inf)
    assert sorted(graph.order) == list(range(30))


def test_a_result_keeps_its_slot_until_it_is_used():
    for seed in range(30):
        case = random_case(seed, n_variables=25, n_groups=30, arity=3)
        schedule = plan(case.sizes, case.groups, 1e9)
        live = {}
        for step, operands in enumerate(schedule.steps):
            start = schedule.slots[step]
            cells = range(start, start + schedule.volumes[schedule.n_leaves + step])
            assert cells.stop <= schedule.stack
            assert all(cells.stop <= x.start or x.stop <= cells.start for x in live.values())
            live = {t: x for t, x in live.items() if t not in operands}
            live[schedule.n_leaves + step] = cells
        assert sorted(itertools.chain(*schedule.steps)) == list(range(len(schedule.scopes) - 1))


def test_a_shuffled_grid_is_swept():
    edges = np.random.default_rng(0).permutation(256)[grid_edges(16, 16)]
    schedule = plan([2] * 256, [edges], 1e9)
    assert max(schedule.volumes) <= 2**17
    assert plan([2] * 256, [edges], 1e9).steps == schedule.steps


def test_a_hub_and_a_long_chain_cost_in_proportion_to_their_size():
    n = 10_000
    spokes = np.stack([np.zeros(n - 1, int), np.arange(1, n)], 1)
    assert plan([2] * n, [spokes, grid_edges(1, n)[1:]], 1e9).cells < 20 * n


def test_hopeless_graphs_are_refused_without_a_full_search(monkeypatch):
    searched = []
    original = Triangulation.__init__

    def counted(self, neighbours, *rest):
        searched.append(len(neighbours))
        original(self, neighbours, *rest)

    monkeypatch.setattr(Triangulation, "__init__", counted)
    crossed = np.indices((300, 300)).reshape(2, -1).T + [0, 300]
    with pytest.raises(TooLarge, match="Loopy"):
        plan([2] * 600, [crossed], 1e10)
    assert not searched
    with pytest.raises(TooLarge):
        plan([2] * 300**2, [grid_edges(300, 300)], 1e10)
    assert max(searched) < 5000


def test_memory_is_a_limit():
    needed = plan([4] * 25, [grid_edges(5, 5)], 1e9).memory
    with pytest.raises(TooLarge, match="bytes"):
        plan([4] * 25, [grid_edges(5, 5)], needed - 1)
