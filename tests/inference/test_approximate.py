"""Lookups on a posterior that is given as a message for each latent."""

import pickle
from dataclasses import dataclass
from functools import partial

import aeppl_sigma as sg
from aeppl_sigma.inference.approximate.beliefs import Independent
from aeppl_sigma.inference.approximate.result import ApproximateResult, Link, Report
from aeppl_sigma.inference.approximate.sweeps import Sweeping, Sweeps

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats

MESSAGES = {
    "m": ("normal", [1.0, 2.0], [0.5, 0.25]),
    "t": ("gamma", 30.0, 10.0),
    "w": ("dirichlet", [2.0, 6.0]),
    "z": ("categorical", [[0.1, 0.9], [0.7, 0.3], [0.5, 0.5]]),
}


@dataclass(frozen=True)
class Given(Sweeping):
    def solve(self, problem, options):
        sites = {site.name: site for site in problem.model.sites}
        found = {name: sg.Message.from_family(*own) for name, own in MESSAGES.items()}
        beliefs = [Independent(sites[name], own, "by hand") for name, own in found.items()]
        links = [Link(name, "all", own, sg.Message.identity()) for name, own in found.items()]
        report = Report(Sweeps(np.zeros(1), self.epsilon, True), -3.0, partial(list, links))
        return ApproximateResult(problem, beliefs, report, options.seed)


def test_every_lookup_follows_from_the_messages():
    srng = at.random.RandomStream(0)
    m, t = srng.normal(0, 1, size=2, name="m"), srng.gamma(2, 1, name="t")
    z = srng.categorical(srng.dirichlet([1, 1], name="w"), size=3, name="z")
    y, new = srng.normal(m[z], t**-0.5, name="y"), srng.normal(m[0], 2, name="new")
    post = sg.infer(new, realized={y: [0.1, 2.0, 1.0]}, method=Given(), seed=0)
    assert post.log_evidence == -3 and np.isnan(post.log_evidence_se) and not post.exact
    assert np.allclose(post[m].sd, [0.5, 0.25]) and np.isnan(post[m].mcse).all()
    assert np.allclose(post[z].probs, MESSAGES["z"][1])
    assert np.allclose(post["w"].mean, [0.25, 0.75])
    assert np.isclose(post[t].quantile(0.1), stats.gamma(30, scale=0.1).ppf(0.1))
    assert np.isclose(post[new].sd, np.hypot(0.5, 2))
    assert np.allclose(post[m[z]].mean, [1.9, 1.3, 1.5], atol=0.02)
    assert np.isclose(post[m[0] > 1.5].mean, stats.norm.sf(1))
    assert np.allclose(post.joint(z[0], z[1]), np.outer([0.1, 0.9], [0.7, 0.3]), atol=0.02)
    assert post.sample(5)[new].shape == (5,) and "approximate" in repr(post.plan)
    assert "new" in repr(post.summary()) and len(post.to_networkx().edges) == 8
    assert np.allclose(pickle.loads(pickle.dumps(post))["m"].mean, [1, 2])
    pytest.importorskip("arviz")
    assert post.to_arviz(10, 2).log_likelihood["y"].shape == (2, 10, 3)
