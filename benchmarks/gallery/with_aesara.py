"""A model as the ordinary Aesara graph that a user would write, and our time on it."""

import os
import resource
import statistics
import sys
import time
from pathlib import Path

import aeppl_sigma as sg

import aesara
import aesara.tensor as at

from benchmarks.gallery.entry import Entry, Moments
from benchmarks.gallery.language import Language
from benchmarks.gallery.timing import Fit, seeds_within


class AesaraModel(Language):
    """Holds the `realized` and `potentials` for `infer`."""

    xp, by_hand = at, False
    sigmoid, markov_chain = staticmethod(at.sigmoid), staticmethod(sg.markov_chain)

    def __init__(self, entry: Entry, device: str = "cpu"):
        super().__init__()
        self.srng, self.realized, self.potentials = at.random.RandomStream(0), {}, []
        self.method, self.device = getattr(sg, entry.method)(**entry.options), device
        entry.model(self)

    def latent(self, name, law, *parameters, size=None, start=None):
        if law == "half_t":
            df, scale = parameters
            return self.keep(name, sg.truncated(self.srng.t(df, 0, scale, size=size), lower=0))
        if law == "positive_normal":
            return self.keep(name, sg.truncated(self.srng.normal(*parameters, size=size), lower=0))
        return self.keep(name, getattr(self.srng, law)(*parameters, size=size, name=name))

    def effects(self, name, loc, scale, size):
        return self.latent(name, "normal", loc, scale, size=size)

    def correlated(self, name, mean, covariance, shape):
        return self.latent(name, "multivariate_normal", mean, covariance, size=shape[:-1] or None)

    def observe(self, law, *parameters, data, size=None):
        self.realized[getattr(self.srng, law)(*parameters, size=size)] = data

    def logistic(self, logit, data):
        self.observe("bernoulli", at.sigmoid(logit), data=data)

    def potential(self, term):
        self.potentials.append(term)

    def loop(self, step, sequence, first):
        return aesara.scan(step, [at.as_tensor(sequence)], [at.as_tensor(first)])[0]

    def mixture(self, weights, law, *parameters, data):
        labels = self.srng.categorical(weights, size=len(data))
        self.observe(law, *[at.as_tensor(x)[labels] for x in parameters], data=data)

    def hidden_chain(self, moves, law, *parameters, data):
        first = self.srng.categorical([0.5, 0.5])
        rest = sg.markov_chain(lambda z: self.srng.categorical(moves[z]), first, len(data) - 1)
        labels = at.concatenate([first[None], rest])
        self.observe(law, *[at.as_tensor(x)[labels] for x in parameters], data=data)

    def infer(self, seed: int) -> sg.Posterior:
        """The posterior at default settings."""
        terms = {"realized": self.realized, "potentials": self.potentials}
        return sg.infer(**terms, method=self.method, seed=seed, device=self.device, progress=False)

    def moments(self, seed: int) -> Moments:
        """Infers, and looks up all that is compared."""
        post = self.infer(seed)
        return {name: (post[x].mean, post[x].sd) for name, x in self.kept.items()}


def fit(entry: Entry, seconds: float, device: str = "cpu") -> Fit:
    """Times a first call, and then warm ones with other seeds for about `seconds`."""
    model, answers = AesaraModel(entry, device), []

    def timed(seed):
        start = time.perf_counter()
        answers.append(model.moments(seed))
        return time.perf_counter() - start

    first = timed(0)
    warm = statistics.median(map(timed, seeds_within(seconds)))
    return Fit(answers, first, warm, _peak_bytes(), built_kernels=os.times().children_user > 0.5)


def _peak_bytes() -> int:
    # On Linux, getrusage also counts the memory of the process that started this one.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
