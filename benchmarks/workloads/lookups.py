"""Each lookup on a new posterior, which should take no longer than the fit or than 0.1 s."""

import time

import numpy as np

from benchmarks.gallery import literature, posteriordb
from benchmarks.gallery.entry import Entry
from benchmarks.gallery.language import columns
from benchmarks.output import duration, show, show_header

QUICK = 0.1

LOOKUPS = {
    "Means and sds": lambda post, model: [(post[x].mean, post[x].sd) for x in model.kept.values()],
    "Quantiles": lambda post, model: [post[x].quantile([0.05, 0.95]) for x in model.kept.values()],
    "Means of the data": lambda post, model: [post[y].mean for y in model.realized],
    "1,000 draws": lambda post, model: [*map(post.sample(1000).__getitem__, model.kept.values())],
    "`summary`": lambda post, model: str(post.summary()),
    "`to_arviz`": lambda post, model: post.to_arviz(),
}
READING = "And reading all its groups"
"""`to_arviz` leaves its predictions and log-likelihood until they are read, as they are here."""


def read_all(post, model):
    data = post.to_arviz()
    return data.posterior_predictive.load(), data.log_likelihood.load()


def trend_and_seasons(m, months=180):
    """A local linear trend and two harmonics, in a simulated monthly series with gaps."""
    rng = np.random.default_rng(0)
    angle = 2 * np.pi * np.arange(months) / 12
    x = columns(np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle))
    trend = 315 + np.cumsum(rng.normal(0.1 + np.cumsum(rng.normal(0, 0.002, months)), 0.15))
    y = rng.normal(trend + x @ [2.5, -1, -0.7, 0.4], 0.2)
    y[rng.random(months) < 0.02] = np.nan

    sd = m.latent("sd", "halfnormal", 0, np.array([0.01, 0.5, 0.5]))
    slope = m.markov_chain(lambda x: m.srng.normal(x, sd[0]), m.srng.normal(0, 1), months)
    level = m.srng.normal(315, 10) + m.xp.cumsum(m.srng.normal(slope, sd[1]))
    seasons = m.xp.dot(x, m.latent("beta", "normal", 0, 5, size=4))
    m.observe("normal", m.keep("level", level) + seasons, sd[2], data=y)


def entries():
    """One for each way in which a posterior is held: closed forms, particles, lattices, chains."""
    gallery = posteriordb.ENTRIES | literature.ENTRIES
    yield Entry("trend_and_seasons", trend_and_seasons, peer="")
    yield from map(gallery.get, ["radon_slopes", "wells", "hmm", "tits", "horseshoe"])


def time_lookups(entry):
    """The seconds of a warm fit, and those of each lookup on a posterior that has had no other.

    All are medians over the same seeds, as a seed that needs more particles slows both.
    """
    from benchmarks.gallery.with_aesara import AesaraModel

    model, lookups = AesaraModel(entry), [*LOOKUPS.values(), read_all]
    post, fits, times = model.infer(0), [], np.empty((len(lookups), 3))
    for row, lookup in zip(times, lookups):
        # The first posterior takes the imports and the building of graphs off the clock.
        lookup(post, model)
        for position in range(len(row)):
            start = time.perf_counter()
            fresh = model.infer(1 + position)
            fitted = time.perf_counter()
            lookup(fresh, model)
            fits.append(fitted - start)
            row[position] = time.perf_counter() - fitted
    return float(np.median(fits)), np.median(times, 1).tolist()


def report(options):
    show_header("Model", "Fit", *LOOKUPS, READING)
    for entry in entries():
        if options.selects(entry.name):
            fit, times = time_lookups(entry)
            cells = [duration(x) + " (missed)" * (x > max(fit, QUICK)) for x in times]
            show(entry.name, duration(fit), *cells)
    return True
