"""Refuses a Gaussian result that moves when the noise changes imperceptibly.

That takes scales far apart, and a combination of latents that the data leave open, or that only a
tiny coefficient ties to them.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import Evaluator, toposort
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.backend.walks import twin
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms.tensors import Tensor, shape_of
from aeppl_sigma.ops import log_contract
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.mvnormal import Congruence

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import Reshape, SpecifyShape

# Rounding adds up to 1e-16 times the ratio of the widest scale to the finest. With many data, the
# square of that counts once for each.
_SAFE_RATIO = 1e10
_SAFE_RATIO_TIMES_DATA = 3e13
_SAFE_VARIANCE_RATIO = 1e18  # within one covariance, for its gradient
_TOLERANCE = 1e-5
_NUDGES = 1 + np.array([0, 1e-11, -2e-11, 3e-11, -5e-11])


class RoundingCheck:
    """Watches the results of a `GaussianConditional`, and raises if rounding decides them."""

    def __init__(self, conditional: Any) -> None:
        structure, equations = conditional.tracer.structure, conditional.equations
        self._inputs, value = list(structure.model.inputs), structure.model.examples.value
        self._typical = {x: value(x) for x in structure.bit if x not in conditional.tracer.columns}
        self._names = ", ".join(repr(site.name) for site in conditional.sites[:6])
        self._data = [equation.value.offset for equation in equations]
        self._results: dict[Tensor | None, Sequence[Tensor]] = {}
        self._functions: dict[Tensor | None, Evaluator] = {}
        self._passed: set[tuple] = set()
        sds = dict.fromkeys(_bare(equation.sds()) for equation in equations)
        weights = dict.fromkeys(_bare(p.weights) for e in equations for p in e.mean.pieces)
        weights[conditional.condition] = None
        scales = sds | weights
        self._reads_inputs = not set(self._inputs).isdisjoint(graphs.leaves(list(scales)))
        self._examples = [] if self._reads_inputs else list(map(value, self._inputs))
        arguments = {*self._inputs, *self._typical}
        varying = [x for x in scales if not arguments.isdisjoint(graphs.leaves([x]))]
        fixed = ([value(x) for x in each if x not in varying] for each in (sds, weights))
        self._fixed = _extremes(next(fixed), next(fixed), math.inf, 0, 1)
        count = sum(equation.mask.size for equation in equations if equation.site.observed)
        self._safe_ratio = min(_SAFE_RATIO, _SAFE_RATIO_TIMES_DATA / max(count, 1))
        self._varying = Evaluator([*self._inputs, *self._typical], varying)
        self._n_sds = len(sds.keys() & varying)

    def watch(self, results: Sequence[Tensor], variance: Tensor | None = None) -> None:
        """Add `results`, which are the log density or else the moments with this `variance`."""
        self._results[variance] = results
        if not self._reads_inputs:  # then once is enough, for typical latents
            self.require(variance, [*self._examples, *self._typical.values()])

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
            self.require(None, values)
        elif self._passed:  # else the log density found the scales safe
            for variance in self._results.keys() & graphs.leaves(lookup, self._results):
                self.require(variance, values)

    def holds(self) -> list[Tensor]:
        """Whether the log density passes, as a function of the inputs, if it depends on them."""
        if not self._reads_inputs:
            return []
        typical = {x: graphs.constant(value, x.dtype) for x, value in self._typical.items()}
        scales = graphs.replace(self._varying.outputs, typical)
        sds, weights = scales[: self._n_sds], scales[self._n_sds :]
        finest, widest, gain = self._fixed
        finest = -_largest([at.switch(x > 0, -x, graphs.as_float(-np.inf)) for x in sds], -finest)
        widest = _largest(sds, widest) * _largest(list(map(abs, weights)), gain)
        is_extreme = widest > graphs.as_float(self._safe_ratio) * finest
        return [SurvivesRounding(self)(is_extreme, *self._inputs, *typical.values())]

    def gradient_risks(self) -> list[Tensor]:
        """For each covariance with a gradient, whether it correlates scales that lie far apart."""
        typical = {x: graphs.constant(value, x.dtype) for x, value in self._typical.items()}
        nodes, risks = toposort(self._results[None]), []
        covariances = [node.inputs[0] for node in nodes if isinstance(node.op, Congruence)]
        for cov in graphs.replace(covariances, typical):
            variances = (cov * np.eye(shape_of(cov)[-1], dtype=cov.dtype)).sum(-1, keepdims=True)
            is_far = variances > graphs.as_float(_SAFE_VARIANCE_RATIO) * variances.swapaxes(-2, -1)
            risks.append((is_far & at.neq(cov, 0)).any())
        return risks

    def nudged(self, variance: Tensor | None) -> tuple[list[Variable], list[Variable]]:
        """The graph of the results, whose first input multiplies the noise of each Gaussian Op."""
        factor, new = graphs.placeholder(()), dict[Variable, Variable]()
        for node in toposort(self._results[variance]):
            inputs = [new.get(x, x) for x in node.inputs]
            for position in getattr(node.op, "noise_inputs", ()):
                inputs[position] = inputs[position] * factor
            if inputs != node.inputs:
                new.update(zip(node.outputs, twin(node, inputs).outputs))
        results = [new.get(x, x) for x in self._results[variance]]
        return [factor, *self._inputs, *self._typical], results

    def require(self, variance: Tensor | None, values: Sequence[Any]) -> None:
        """Check the results that `watch` got with `variance`, at these inputs and latents."""
        arrays = self._varying(*values)
        finest, widest, gain = _extremes(arrays[: self._n_sds], arrays[self._n_sds :], *self._fixed)
        if not float(widest) * gain > self._safe_ratio * float(finest):
            return
        sizes = [finest, *(abs(x).max(initial=0) for x in arrays)]
        # It also matters which entries are the fine ones, and how large a mean is, if not zero.
        pattern = hash(tuple(((np.frexp(x)[1] + 4) // 8).tobytes() for x in arrays))
        zeros = map(np.count_nonzero, values)
        means = np.frexp([float(np.abs(x).max(initial=0)) for x in values])[1] // 4
        if (octaves := (variance, pattern, *zeros, *means, *np.frexp(sizes)[1])) in self._passed:
            return
        if self._moves(variance, values, finest):
            raise ModelError(
                f"Rounding would decide this result: the priors of {self._names} are more than "
                f"{self._safe_ratio:.0g} times as wide as the finest noise, and the data leave a "
                "combination of them open, or nearly so. Narrow the priors, drop a redundant "
                "latent, or widen the finest noise."
            )
        self._passed.add(octaves)

    def _moves(self, variance: Tensor | None, values: Sequence[Any], finest: float) -> bool:
        if variance not in self._functions:
            inputs, results = self.nudged(variance)
            self._functions[variance] = Evaluator(inputs, [*results, *self._data])
        factors = _NUDGES.astype(graphs.float_dtype())
        first, *others = zip(*(self._functions[variance](x, *values) for x in factors))
        with np.errstate(all="ignore"):
            if variance is None:
                return bool(_differ(np.array(first)))
            # What the data's own last digits hide does not count.
            hidden = 1e-12 * max(abs(x[0]).max(initial=0) for x in others[1:])
            own = np.stack([first, np.sqrt(others[0])], 1)
            allowed = _TOLERANCE * (own[0, 1] + finest) + 1e-12 * abs(own[0]) + hidden
            return bool(np.any(abs(own - own[0]) > allowed))


class SurvivesRounding(KernelOp):
    """Whether a log density passes `check`, from whether its scales are extreme and its inputs."""

    __props__ = ("check",)

    def __init__(self, check: RoundingCheck) -> None:
        self.check = check

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [at.scalar(dtype="bool")])

    def numpy_form(self, node: Apply) -> NodeFunction:
        def survives(is_extreme: Any, *values: Any) -> Any:
            if is_extreme:
                try:
                    self.check.require(None, values)
                except ModelError:
                    return np.False_
            return np.True_

        return survives

    fastest_form = numpy_form

    def jax_form(self, node: Apply) -> NodeFunction:
        """JAX rounds in its own way, so it repeats the test on its own results."""
        from aeppl_sigma.ops.arrays_jax import if_needed
        from aeppl_sigma.ops.jax.tracing import pure_function

        import jax

        log_density = pure_function(*self.check.nudged(None))

        def agree(*values: Any) -> Any:
            return ~_differ(jax.lax.map(lambda factor: log_density(factor, *values)[0], _NUDGES))

        return lambda is_extreme, *values: if_needed(is_extreme, agree, values, True)


def _differ(log_densities: Any) -> Any:
    first = log_densities[0]
    return (abs(log_densities - first) > _TOLERANCE + 1e-7 * abs(first)).any()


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
