"""A model of the gallery with its data, and how an answer is compared with its reference."""

import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import data_dir
from benchmarks.gallery.language import Language
from benchmarks.harness import Unavailable

Moments = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""The posterior means and sds of each compared variable."""

TOLERANCE = 0.15
"""How far a right answer may be from the reference: in sds for a mean, and relatively for an sd."""

OWN_REFERENCES = Path(__file__).with_name("references")

NUMPYRO, DIAGONAL, LOW_RANK = PEERS = ("NumPyro", "nutpie diag", "nutpie low_rank")


@dataclass(frozen=True)
class Entry:
    """One row of the table.

    Attributes
    ----------
    model
        A module-level function, as it is pickled. It reads or simulates its own data.
    peer : str
        The fastest of the `PEERS` on it.
    has_reference : bool
        Without one, our answer is checked against the peer's.
    shortening : int
        By this a slow peer's warm-up and draws are divided. It suits only a posterior to which NUTS
        adapts at once, and then favours the peer, which is charged for the shorter warm-up.
    method : str
        The name of ours.
    options : dict
        Its arguments.
    """

    name: str
    model: Callable[[Language], None]
    peer: str
    has_reference: bool = True
    shortening: int = 1
    method: str = "Auto"
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    def reference(self) -> Moments:
        """The moments from a long run of NUTS."""
        path = OWN_REFERENCES / f"{self.name}.json"
        if not path.exists():
            path = _public_file(f"reference/{self.name}.json")
        moments = json.loads(path.read_text())["moments"]
        return {name: (np.array(x["mean"]), np.array(x["sd"])) for name, x in moments.items()}


class Collection(dict[str, Entry]):
    """Entries by name."""

    def add(self, peer: str) -> Callable[[Any], Any]:
        """A decorator that enters a model under its function's name."""

        def enter(model):
            self[model.__name__] = Entry(model.__name__, model, peer)
            return model

        return enter


def errors(moments: Moments, reference: Moments) -> tuple[float, float]:
    """The worst error of a mean, in sds, and the worst relative error of an sd."""
    means, sds = [], []
    for name, (mean, sd) in reference.items():
        means.append(np.max(abs(moments[name][0] - mean) / sd))
        sds.append(np.max(abs(moments[name][1] / sd - 1)))
    return float(np.max(means)), float(np.max(sds))


def read_posteriordb(name: str) -> dict[str, Any]:
    """A data set of posteriordb, with arrays for its lists."""
    with zipfile.ZipFile(_public_file(f"data/{name}.json.zip")) as archive:
        fields = json.loads(archive.read(f"{name}.json"))
    return {key: np.array(x) if isinstance(x, list) else x for key, x in fields.items()}


def _public_file(name: str) -> Path:
    path = data_dir().resolve().parent / "gallery" / name
    if not path.exists():
        raise Unavailable(f"there is no gallery/{name} beside the folder of public data")
    return path
