"""Refuses a Gaussian result that moves when the noise changes imperceptibly.

That takes scales far apart, and a combination of latents that the data leave open.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms.tensors import Tensor

import numpy as np
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import Reshape, SpecifyShape

# Rounding adds about the square of 1e-16 times the ratio of the widest scale to the finest. Beyond
# a few data, that ratio counts once for each.
_SAFE_RATIO = 1e12
_FEW_DATA = 30
_TOLERANCE = 1e-5
_NUDGES = (1e-11, -2e-11, 3e-11, -5e-11)


class RoundingCheck:
    """For the results of a `GaussianConditional`, at typical values of the other latents."""

    def __init__(self, conditional: Any) -> None:
        self._conditional, self._model = conditional, conditional.tracer.structure.model
        self._results: dict[Tensor | None, Callable[[Any], Tensor]] = {}
        self._passed: set[tuple] = set()
        equations, inputs = conditional.equations, set(self._model.inputs)
        sds = dict.fromkeys(_bare(equation.sds()) for equation in equations)
        weights = dict.fromkeys(_bare(p.weights) for e in equations for p in e.mean.pieces)
        varying = [x for x in sds | weights if not inputs.isdisjoint(graphs.leaves([x]))]
        fixed = (map(self._model.examples.value, each.keys() - varying) for each in (sds, weights))
        self._fixed = _extremes(next(fixed), next(fixed), math.inf, 0, 1)
        count = sum(equation.mask.size for equation in equations if equation.site.observed)
        self._safe_ratio = _SAFE_RATIO / max(1, count / _FEW_DATA)
        self._varying, self._n_sds = self._function(varying), len(sds.keys() & varying)

    def watch(self, result_of: Callable[[Any], Tensor], variance: Tensor | None = None) -> None:
        """Add ``result_of(conditional)``, which is the log density or else this `variance`."""
        self._results[variance] = result_of
        if not self._varying.outputs:  # then once is enough
            self._require(variance, [self._model.examples.value(x) for x in self._model.inputs])

    def __call__(self, values: Sequence[Any], lookup: Sequence[Tensor]) -> None:
        """Check the variances that `lookup` reads, or without one the log density."""
        if self._varying.outputs and not lookup:
            self._require(None, values)
        elif self._varying.outputs and self._passed:  # else the log density found the scales safe
            for variance in self._results.keys() & graphs.leaves(lookup, self._results):
                self._require(variance, values)

    def _require(self, variance: Tensor | None, values: Sequence[Any]) -> None:
        arrays = self._varying(*values)
        finest, widest, gain = _extremes(arrays[: self._n_sds], arrays[self._n_sds :], *self._fixed)
        if not float(widest) * gain > self._safe_ratio * float(finest):
            return
        sizes = [finest, *(abs(x).max(initial=0) for x in arrays)]
        if (octaves := (variance, *np.frexp(sizes)[1])) in self._passed:
            return
        results = [self._results[variance](each) for each in (self._conditional, *self._nudged)]
        data = [equation.value.offset for equation in self._conditional.equations]
        found = self._function([*results, *data])(*values)
        with np.errstate(all="ignore"):
            own = np.array(found[: len(results)])
            allowed = _TOLERANCE + 1e-7 * abs(own[0])
            if variance is not None:  # what the data's own last digits hide does not count
                hidden = max(abs(x).max(initial=0) for x in found[len(results) :]) / _SAFE_RATIO
                own = np.sqrt(own)
                allowed = _TOLERANCE * (own[0] + finest) + hidden
            moves = np.any(abs(own - own[0]) > allowed)
        if moves:
            names = ", ".join(repr(site.name) for site in self._conditional.sites[:6])
            raise ModelError(
                f"Rounding would decide this result: the priors of {names} are more than "
                f"{self._safe_ratio:.0g} times as wide as the finest noise, and the data leave a "
                "combination of them open. Narrow the priors, or drop a redundant latent."
            )
        self._passed.add(octaves)

    @cached_property
    def _nudged(self) -> list[Any]:
        own = self._conditional
        return [own.with_equations([e.scaled(1 + x) for e in own.equations]) for x in _NUDGES]

    def _function(self, outputs: list[Tensor]) -> Evaluator:
        latents = self._conditional.tracer.structure.bit.keys() & graphs.leaves(outputs)
        typical = {x: graphs.constant(self._model.examples.value(x), x.dtype) for x in latents}
        return Evaluator(self._model.inputs, graphs.replace(outputs, typical))


def _bare(x: Tensor) -> Tensor:
    """Without the changes of shape, which every call would pay for."""
    while x.owner and isinstance(x.owner.op, (DimShuffle, Reshape, SpecifyShape)):
        x = x.owner.inputs[0]
    return x


def _extremes(
    sds: Any, weights: Any, finest: float, widest: float, gain: float
) -> tuple[float, float, float]:
    """The least positive sd, the largest, and the largest weight, from these starting values."""
    for x in sds:
        ends = [x.item()] if x.size == 1 else [x[x > 0].min(initial=finest), x.max(initial=widest)]
        finest, widest = min(finest, ends[0] or finest), max(widest, ends[-1])
    for x in weights:
        gain = max(gain, abs(x.item()) if x.size == 1 else float(abs(x).max(initial=0)))
    return finest, widest, gain
