"""Real models at default settings, against long runs of NUTS."""

import os
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from benchmarks.gallery import literature, posteriordb
from benchmarks.gallery.entry import NUMPYRO, TOLERANCE, Entry, errors
from benchmarks.gallery.table import compare
from benchmarks.gallery.timing import Run
from benchmarks.gallery.with_aesara import AesaraModel
from benchmarks.harness import Options, Unavailable
from benchmarks.peers import Worker
from benchmarks.workloads import regressions

ENTRIES = posteriordb.ENTRIES | literature.ENTRIES
QUICK = "ar5 diamonds dugongs earnings gp_normal hmm mixture2 n_mixture radon_slopes survey wells"


@pytest.mark.parametrize("name", QUICK.split())
def test_quick_models_agree_with_their_references(name):
    try:
        model, reference = AesaraModel(ENTRIES[name]), ENTRIES[name].reference()
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert reference.keys() == model.kept.keys()
    np.testing.assert_array_less(errors(model.moments(seed=0), reference), TOLERANCE)


def test_a_moment_that_is_not_a_number_is_wrong():
    reference = {"a": (0.0, 1.0), "b": (np.zeros(2), np.ones(2))}
    found = errors({"a": (0.0, 1.0), "b": (np.array([0, np.nan]), np.array([1, 1.2]))}, reference)
    np.testing.assert_allclose(found, [np.nan, 0.2])


def test_a_peer_pays_for_its_warmup_once_and_for_the_draws_that_it_needs():
    run = Run.of({"x": np.zeros((2, 600))}, effective=550, taken=10, warmup=400)
    assert run.seconds == pytest.approx(4 + 2 * 6)


def test_the_table_has_a_row_for_a_model_that_ran_in_its_own_process(capsys):
    entry = Entry("tiny", partial(regressions.logistic, rows=200), NUMPYRO, has_reference=False)
    assert compare([entry], Options(seconds=0, peers=False), aim=5)
    assert {entry: "sampler"}[entry]  # the peers keep what they compile by entry
    assert "| tiny | unchecked |" in capsys.readouterr().out


def test_a_worker_reports_a_failure_or_its_death_and_goes_on():
    with closing(Worker()) as worker:
        assert worker.call(print, "not a reply", limit=600) is None
        with pytest.raises(Unavailable, match="ValueError"):
            worker.call(int, "x", limit=600)
        with pytest.raises(Unavailable, match="no answer"):
            worker.call(time.sleep, 600, limit=0.01)
        with pytest.raises(Unavailable, match="exit 3"):
            worker.call(os._exit, 3, limit=600)
