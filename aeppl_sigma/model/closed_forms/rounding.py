"""Refuses a Gaussian result that moves when the noise changes imperceptibly.

That takes scales far apart, and a combination of latents that the data leave open, or that only a
tiny coefficient ties to them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms.tensors import Tensor

import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import Reshape, SpecifyShape

# Rounding adds up to 1e-16 times the ratio of the widest scale to the finest. With many data, the
# square of that counts once for each.
_SAFE_RATIO = 1e10
_SAFE_RATIO_TIMES_DATA = 3e13
_TOLERANCE = 1e-5
_NUDGES = (1e-11, -2e-11, 3e-11, -5e-11)

Results = Callable[[Any], Sequence[Tensor]]
"""From a `GaussianConditional` to its log density alone, or to a mean and a variance."""


class RoundingCheck:
    """Watches the results of a `GaussianConditional`, and raises if rounding decides them."""

    def __init__(self, conditional: Any) -> None:
        self._conditional, structure = conditional, conditional.tracer.structure
        self._model, equations = structure.model, conditional.equations
        value = self._model.examples.value
        self._typical = {x: value(x) for x in structure.bit if x not in conditional.tracer.columns}
        self._results: dict[Tensor | None, Results] = {}
        self._functions: dict[Tensor | None, Evaluator] = {}
        self._passed: set[tuple] = set()
        sds = dict.fromkeys(_bare(equation.sds()) for equation in equations)
        weights = dict.fromkeys(_bare(p.weights) for e in equations for p in e.mean.pieces)
        weights[conditional.condition] = None
        scales = sds | weights
        self._reads_inputs = not set(self._model.inputs).isdisjoint(graphs.leaves(list(scales)))
        arguments = {*self._model.inputs, *self._typical}
        varying = [x for x in scales if not arguments.isdisjoint(graphs.leaves([x]))]
        fixed = ([value(x) for x in each if x not in varying] for each in (sds, weights))
        self._fixed = _extremes(next(fixed), next(fixed), math.inf, 0, 1)
        count = sum(equation.mask.size for equation in equations if equation.site.observed)
        self._safe_ratio = min(_SAFE_RATIO, _SAFE_RATIO_TIMES_DATA / max(count, 1))
        self._varying, self._n_sds = self._function(varying), len(sds.keys() & varying)

    def watch(self, results: Results, variance: Tensor | None = None) -> None:
        """Add `results`, which are the log density or else the moments with this `variance`."""
        self._results[variance] = results
        if not self._reads_inputs:  # then once is enough, for typical latents
            values = map(self._model.examples.value, self._model.inputs)
            self._require(variance, [*values, *self._typical.values()])

    def __call__(
        self,
        values: Sequence[Any],
        lookup: Sequence[Tensor],
        latents: Mapping[Variable, Any] | None,
    ) -> None:
        """Check the moments that `lookup` reads, or without one the log density."""
        if not (self._reads_inputs or latents):
            return
        values = [*values, *((latents or {}).get(*pair) for pair in self._typical.items())]
        if not lookup:
            self._require(None, values)
        elif self._passed:  # else the log density found the scales safe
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
        if self._moves(variance, values, finest):
            names = ", ".join(repr(site.name) for site in self._conditional.sites[:6])
            raise ModelError(
                f"Rounding would decide this result: the priors of {names} are more than "
                f"{self._safe_ratio:.0g} times as wide as the finest noise, and the data leave a "
                "combination of them open, or nearly so. Narrow the priors, drop a redundant "
                "latent, or widen the finest noise."
            )
        self._passed.add(octaves)

    def _moves(self, variance: Tensor | None, values: Sequence[Any], finest: float) -> bool:
        data = [equation.value.offset for equation in self._conditional.equations]
        if variance not in self._functions:
            results = [x for each in self._nudged for x in self._results[variance](each)]
            self._functions[variance] = self._function([*data, *results])
        found = self._functions[variance](*values)
        results = found[len(data) :]
        with np.errstate(all="ignore"):
            if variance is None:
                own, allowed = np.array(results), _TOLERANCE + 1e-7 * abs(results[0])
            else:  # what the data's own last digits hide does not count
                hidden = 1e-12 * max(abs(x).max(initial=0) for x in found[: len(data)])
                own = np.stack([results[::2], np.sqrt(results[1::2])], 1)
                allowed = _TOLERANCE * (own[0, 1] + finest) + 1e-12 * abs(own[0]) + hidden
            return bool(np.any(abs(own - own[0]) > allowed))

    @cached_property
    def _nudged(self) -> list[Any]:
        own = self._conditional
        return [
            own,
            *(own.with_equations([e.scaled(1 + x) for e in own.equations]) for x in _NUDGES),
        ]

    def _function(self, outputs: list[Tensor]) -> Evaluator:
        return Evaluator([*self._model.inputs, *self._typical], outputs)


def _bare(x: Tensor) -> Tensor:
    """`x` before its changes of shape, which every call would pay for."""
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
