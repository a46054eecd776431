"""Rewrite the reference of `mixture5`, by Gibbs sampling with its labels.

The sd of its lowest mean rests on rare states in which a component is empty. They take far more
draws than NUTS can afford. A run that is shorter than the default only prints its moments.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import islice

import numpy as np

from benchmarks.gallery.entry import OWN_REFERENCES, read_posteriordb

CHAINS, SWEEPS, WARM_UP, THINNING = 16, 1_250_000, 2000, 40
PRIOR_SD, WIDEST = 10, 10


def sweeps(y: np.ndarray, start: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The means ``(components, chains)`` after each sweep of chains that run in step."""
    means = np.repeat(start[:, None], CHAINS, 1)
    sds, weights, single = np.full(means.shape, 2.0), np.ones(means.shape), np.float32
    powers = np.vander(y, 3, increasing=True)
    while True:
        scores = (single(y) - single(means[..., None])) / single(sds[..., None])
        odds = single(weights / sds)[..., None] * np.exp(-0.5 * np.minimum(scores**2, 140))
        for k in range(1, len(odds)):
            odds[k] += odds[k - 1]
        is_up_to = rng.random(odds.shape[1:], single) * odds[-1] <= odds
        counts, sums, squares = np.diff(is_up_to @ powers, axis=0, prepend=0).transpose(2, 0, 1)
        squares = np.maximum(squares - 2 * means * sums + counts * means**2, 0)

        # Two Metropolis steps: from the law without the prior's bound if it exists, and the prior.
        new = np.sqrt(squares / rng.chisquare(np.maximum(counts - 1, 1)))
        sds = np.where((counts > 1) & (new < WIDEST), new, sds)
        new = rng.uniform(0, WIDEST, sds.shape)
        loss = counts * np.log(new / sds) + squares / 2 * (new**-2 - sds**-2)
        sds = np.where(loss < rng.exponential(size=sds.shape), new, sds)

        precisions = counts / sds**2 + PRIOR_SD**-2
        means = rng.normal(sums / sds**2 / precisions, precisions**-0.5)
        weights = rng.gamma(counts + 1)
        yield means


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--sweeps", type=int, default=SWEEPS, help=f"of each of {CHAINS} chains")
    length, data = parser.parse_args().sweeps, read_posteriordb("normal_5")
    states = sweeps(data["y"], np.sort(data["mus"]).astype(float), np.random.default_rng(0))
    draws = np.sort(list(islice(states, WARM_UP, WARM_UP + length, THINNING)), 1)
    moments = {"mean": draws.mean((0, 2)), "sd": draws.std((0, 2))}
    errors = {"mean": draws.mean(0), "sd": draws.var(0) / (2 * moments["sd"][:, None])}
    for name, own in errors.items():
        print(name, moments[name].round(3), "±", (own.std(1, ddof=1) / CHAINS**0.5).round(3))
    if length >= SWEEPS:
        reference = {
            "source": f"Gibbs sampler of the labels, {length * CHAINS / 1e6:.0f} million sweeps",
            "draws": len(draws) * CHAINS,
            "moments": {"sorted_mu": {name: x.round(3).tolist() for name, x in moments.items()}},
        }
        text = json.dumps(reference, separators=(",", ":"))
        (OWN_REFERENCES / "mixture5.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
