"""Refuses a Gaussian result that moves when the noise changes imperceptibly.

That takes scales far apart, and a combination of latents that the data leave open, or that only a
tiny coefficient ties to them.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import Evaluator, toposort
from aeppl_sigma.backend.gradients import NoDerivative, gradient
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.backend.walks import twin
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.ops import log_contract
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import Reshape, SpecifyShape

# Rounding adds up to 1e-16 times the ratio of the widest scale to the finest. With many data, the
# square of that counts once for each.
_SAFE_RATIO = 1e10
_SAFE_RATIO_TIMES_DATA = 3e13
_MOST_GROWTH = 1e11  # the datum after a gap cancels that growth, with an error that no nudge moves
_TOLERANCE = 1e-5
_CLEAR = 0.01  # a result within this share of its tolerance vouches for similar inputs
_NUDGES = 1 + np.array([0, 1e-11, -2e-11, 3e-11, -5e-11])
_LAST_DIGITS = 1 + np.array([0, 3, -5, 11, -17]) * np.finfo(float).eps  # a gradient may be near 0


class Gradients(NamedTuple):
    """The gradients in the inputs at `positions`. Of those `in_logs`, only the one in the log."""

    positions: tuple[int, ...]
    in_logs: frozenset[int] = frozenset()


NO_GRADIENTS = Gradients(())
Subject = Tensor | Gradients
"""What is checked: the moments with this variance, or the log density and these gradients."""


class RoundingCheck:
    """Watches the results of a `GaussianConditional`, and raises if rounding decides them."""

    def __init__(self, conditional: Any) -> None:
        structure, equations = conditional.tracer.structure, conditional.equations
        self._inputs, value = list(structure.model.inputs), structure.model.examples.value
        self._typical = {x: value(x) for x in structure.bit if x not in conditional.tracer.columns}
        self._names = ", ".join(repr(site.name) for site in conditional.sites[:6])
        self._data = [equation.value.offset for equation in equations]
        self._results: dict[Tensor | None, Sequence[Tensor]] = {}
        self._functions: dict[Subject, Evaluator] = {}
        self._passed: set[tuple] = set()
        sds = dict.fromkeys(_bare(equation.sds()) for equation in equations)
        weights = dict.fromkeys(_bare(p.weights) for e in equations for p in e.mean.pieces)
        weights[conditional.condition] = None
        scales = sds | weights
        arguments = {*self._inputs, *self._typical}
        varying = [x for x in scales if not arguments.isdisjoint(graphs.leaves([x]))]
        fixed = ([value(x) for x in each if x not in varying] for each in (sds, weights))
        self._fixed = _extremes(next(fixed), next(fixed), math.inf, 0, 1)
        count = sum(equation.mask.size for equation in equations if equation.site.observed)
        self._safe_ratio = min(_SAFE_RATIO, _SAFE_RATIO_TIMES_DATA / max(count, 1))
        self._varying = Evaluator([*self._inputs, *self._typical], varying)
        self._n_sds = len(sds.keys() & varying)
        # With fixed scales that lie far apart, the means and the data still decide.
        self._is_needed = not set(self._inputs).isdisjoint(graphs.leaves(varying))
        self._is_needed |= self._are_far_apart(list(map(value, varying)))
        self._is_tame = None
        if conditional.growth:
            most = graphs.as_float(_MOST_GROWTH)
            is_tame = at.all(at.stack([at.all(abs(x) < most) for x in conditional.growth]))
            self._is_tame = Evaluator([*self._inputs, *self._typical], [is_tame])
            # A latent's typical value may be explosive although the posterior is not.
            self._reads_latents = not self._typical.keys().isdisjoint(graphs.leaves([is_tame]))

    def watch(self, results: Sequence[Tensor], variance: Tensor | None = None) -> None:
        """Add `results`, which are the log density or else the moments with this `variance`."""
        self._results[variance] = results

    def __call__(
        self,
        values: Sequence[Any],
        lookup: Sequence[Tensor] = (),
        latents: Mapping[Variable, Any] | None = None,
        gradients: Gradients = NO_GRADIENTS,
    ) -> None:
        """Check the moments that `lookup` reads, or without one the log density and `gradients`."""
        if not (self._is_needed or latents or self._is_tame):
            return
        values = [*values, *((latents or {}).get(*pair) for pair in self._typical.items())]
        if self._is_tame and (latents or not self._reads_latents) and not self._is_tame(*values)[0]:
            raise ModelError(
                f"Rounding would decide this result: the chain of {self._names} grows more than "
                f"{_MOST_GROWTH:.0g}-fold in a gap of its data. Split the series at that gap."
            )
        if not lookup:
            self.require(gradients, values)
        elif self._functions:  # else the log density found the scales safe
            for variance in self._results.keys() & graphs.leaves(lookup, self._results):
                self.require(variance, values)

    def holds(self, gradients: Gradients) -> list[Tensor]:
        """A vector of whether the log density and each of `gradients` pass, if they may fail."""
        if not self._is_needed:
            return []
        typical = {x: graphs.constant(value, x.dtype) for x, value in self._typical.items()}
        scales = graphs.replace(self._varying.outputs, typical)
        sds, weights = scales[: self._n_sds], scales[self._n_sds :]
        finest, widest, gain = self._fixed
        finest = -_largest([at.switch(x > 0, -x, graphs.as_float(-np.inf)) for x in sds], -finest)
        widest = _largest(sds, widest) * _largest(list(map(abs, weights)), gain)
        is_extreme = widest > graphs.as_float(self._safe_ratio) * finest
        holds = SurvivesRounding(self, gradients)(is_extreme, *self._inputs, *typical.values())
        if self._is_tame and not self._reads_latents:
            holds &= self._is_tame.outputs[0]
        return [holds]

    def _gradients(self, gradients: Gradients) -> list[Tensor]:
        """Each gradient, times the step in its input over which an error would count."""
        (total,), results = self._results[None], []
        size = at.minimum(_largest(list(map(abs, self._data)), 1), graphs.as_float(1e8))
        for position in gradients.positions:
            x, own = self._inputs[position], graphs.as_float(0)
            with suppress(NoDerivative, NotImplementedError):
                own = gradient(total, [x])[0] * (x if position in gradients.in_logs else size)
            results.append(own)
        return [total, *results]

    def nudged(self, subject: Subject) -> tuple[list[Variable], list[Variable]]:
        """The graph of the results, whose first input multiplies the noise of each Gaussian Op."""
        old = self._gradients(subject) if isinstance(subject, Gradients) else self._results[subject]
        factor, new = graphs.placeholder(()), dict[Variable, Variable]()
        for node in toposort(old):
            inputs = [new.get(x, x) for x in node.inputs]
            for position in getattr(node.op, "noise_inputs", ()):
                inputs[position] = inputs[position] * factor
            if inputs != node.inputs:
                new.update(zip(node.outputs, twin(node, inputs).outputs))
        return [factor, *self._inputs, *self._typical], [new.get(x, x) for x in old]

    def _extremes(self, scales: Sequence[Any]) -> tuple[float, float, float]:
        return _extremes(scales[: self._n_sds], scales[self._n_sds :], *self._fixed)

    def _are_far_apart(self, scales: Sequence[Any]) -> bool:
        finest, widest, gain = self._extremes(scales)
        return float(widest) * gain > self._safe_ratio * float(finest)

    def require(self, subject: Subject, values: Sequence[Any]) -> None:
        """Raise `ModelError` if rounding decides `subject` at these inputs and latents."""
        if not self._are_far_apart(scales := self._varying(*values)):
            return
        finest = self._extremes(scales)[0]
        # It matters which entries are the fine ones, and which means are large beside them.
        means = (np.maximum(np.abs(x), 1e-3 * self._safe_ratio * float(finest)) for x in values)
        pattern = hash(tuple(((np.frexp(x)[1] + 2) // 4).tobytes() for x in (*scales, *means)))
        key = pattern, *map(np.count_nonzero, values)
        for each in dict.fromkeys([NO_GRADIENTS if _has_gradients(subject) else subject, subject]):
            if (each, key) in self._passed:
                continue
            if (excess := self._excess(each, values, finest)) > 1:
                raise self._refusal(each)
            if excess < _CLEAR:
                self._passed.add((each, key))

    def _refusal(self, subject: Subject) -> ModelError:
        if _has_gradients(subject):
            return ModelError(
                f"Rounding would decide this gradient: one of {self._names} follows another whose "
                f"sd is over {self._safe_ratio:.0g} times its own. Write them as sds times "
                "standard normals, or take the gradient in the log of the small sd."
            )
        return ModelError(
            f"Rounding would decide this result: the priors of {self._names} are more than "
            f"{self._safe_ratio:.0g} times as wide as the finest noise, and the data leave a "
            "combination of them open, or nearly so. Narrow the priors, drop a redundant "
            "latent, or widen the finest noise."
        )

    def _excess(self, subject: Subject, values: Sequence[Any], finest: float) -> float:
        """How far the nudges move `subject`, in units of its tolerance."""
        if subject not in self._functions:
            inputs, results = self.nudged(subject)
            self._functions[subject] = Evaluator(inputs, [*results, *self._data])
        factors = _nudges(subject).astype(graphs.float_dtype())
        with np.errstate(all="ignore"):
            runs = list(
                map(np.array, zip(*(self._functions[subject](x, *values) for x in factors)))
            )
            results, data = runs[: -len(self._data)], runs[-len(self._data) :]
            if not isinstance(subject, Variable):
                return max(_excess_of(np, results))
            # What the data's own last digits hide does not count.
            hidden = 1e-12 * max(abs(x).max(initial=0) for x in data)
            own = np.stack([results[0], np.sqrt(results[1])], 1)
            allowed = _TOLERANCE * (own[0, 1] + finest) + 1e-12 * abs(own[0]) + hidden
            return np.nan_to_num(abs(own - own[0]) / allowed).max(initial=0)


class SurvivesRounding(KernelOp):
    """The vector of `RoundingCheck.holds`, from whether the scales are extreme, and the inputs."""

    __props__ = ("check", "gradients")

    def __init__(self, check: RoundingCheck, gradients: Gradients) -> None:
        self.check, self.gradients = check, gradients
        self.size = 1 + len(gradients.positions)

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [graphs.placeholder([self.size], "bool")])

    def numpy_form(self, node: Apply) -> NodeFunction:
        def survives(is_extreme: Any, *values: Any) -> Any:
            with suppress(ModelError):
                if is_extreme:
                    self.check.require(self.gradients, values)
                return np.ones(self.size, bool)
            return np.zeros(self.size, bool)

        return survives

    fastest_form = numpy_form

    def jax_form(self, node: Apply) -> NodeFunction:
        """JAX rounds in its own way, so it repeats the test on its own results."""
        from aeppl_sigma.ops.arrays_jax import if_needed
        from aeppl_sigma.ops.jax.tracing import pure_function

        import jax
        import jax.numpy as jnp

        results, nudges = pure_function(*self.check.nudged(self.gradients)), _nudges(self.gradients)

        def agree(*values: Any) -> Any:
            runs = jax.lax.map(lambda factor: results(factor, *values), nudges)
            return jnp.array(_excess_of(jnp, runs)) <= 1

        return lambda is_extreme, *x: if_needed(is_extreme, agree, x, np.ones(self.size, bool))


def _has_gradients(subject: Subject) -> bool:
    return isinstance(subject, Gradients) and bool(subject.positions)


def _nudges(subject: Subject) -> np.ndarray:
    return _LAST_DIGITS if _has_gradients(subject) else _NUDGES


def _excess_of(xp: Any, runs: Sequence[Any]) -> list[Any]:
    """How far the log density and each gradient vary along their first axes, in tolerances."""
    # What the log density's own last digits hide does not count, as where a sampler strays far.
    least = _TOLERANCE + 1e-13 * abs(runs[0][0])
    allowed = [least + (5e-5 if i else 1e-7) * abs(x[0]) for i, x in enumerate(runs)]
    return [xp.nan_to_num(abs(x - x[0]) / y).max(initial=0) for x, y in zip(runs, allowed)]


def _largest(tensors: Sequence[Tensor], least: float) -> Tensor:
    peaks = [log_contract([x], range(x.ndim), "max") for x in tensors]
    return reduce(at.maximum, peaks, graphs.as_float(least))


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
