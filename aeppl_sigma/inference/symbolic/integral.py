"""The log evidence as a smooth function of the inputs, on a lattice that the seed fixes."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.errors import ModelError, NotConverged
from aeppl_sigma.inference.density.backends import Arrays, Backend, Host
from aeppl_sigma.inference.density.core import Dependence
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.planner import plan
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.method import Method
from aeppl_sigma.inference.particles.solver import Solver
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.problem.observed import NOTHING_OBSERVED
from aeppl_sigma.inference.symbolic.attempt import Attempt
from aeppl_sigma.inference.validity import Validity
from aeppl_sigma.ops.zeros import one_sided_gradient

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_MAX_REFINEMENT, _MAX_CELLS = 16, 1e9
"""A lattice gets at most so many times its particles, and none more beyond so many cells."""

_CHEAP_CELLS = 3e6
"""Up to this much work, the local particles are refined far below the tolerance."""


class Integral:
    """The evidence of a problem at any inputs, and its gradient in those at the positions `wrt`.

    Nothing here depends on earlier calls, so the same inputs always give the same value.

    Attributes
    ----------
    direct : bool
        Whether the lattice is the same for all inputs, so that one `graph` gives the answer.
    guards : list
        Those of the reading and those of the plan.
    """

    def __init__(
        self, problem: ModelProblem, method: Method, seed: int, wrt: tuple[int, ...]
    ) -> None:
        self.problem, self.method, self.seed, self.wrt = problem, method, seed, wrt
        self.quadrature = method.quadrature
        self.design = design = plan(problem, self.quadrature.planning, validate=False)
        design.check_rounding(problem.values)
        self.validity = Validity.of(design)
        self._first = Windows.around_prior(design, problem.values)
        self.direct = not (moving := design.core.continuous or self._first.cut)
        if moving and design.planning.continuous == "local":
            raise ModelError(
                f"A symbolic evidence under {type(method).__name__} needs finite latents, and "
                f"{moving[0].name!r} is not. Use Auto(), or `infer`."
            )

    @property
    def guards(self) -> list[tuple[TensorVariable, np.ndarray]]:
        return [*self.problem.model.guards, *self.design.model.guards]

    def is_stale(self, values: Sequence[Any]) -> bool:
        """True if these inputs need another reading or another plan."""
        return not self.problem.model.holds_for(values) or self.design.is_stale(values)

    def graph(self) -> list[TensorVariable]:
        """The value and the gradients, if `direct`."""
        layout = self.design.layout(self._first.states)
        if self.design.planning.continuous == "local":
            nothing = NOTHING_OBSERVED._replace(states=constant(NOTHING_OBSERVED.states))
            value = self.method.log_partition(layout.as_tables, nothing)
        else:
            value = layout.elimination.log_partition
        wrt = [self.problem.model.inputs[position] for position in self.wrt]
        value = value.dimshuffle(()) if value.broadcastable[0] else value.sum()
        return [value, *one_sided_gradient(value, wrt)]

    def validity_graph(self, fixed: Collection[int]) -> TensorVariable:
        """Whether the inputs pass the checks and fit the plan, if those at `fixed` did before."""
        model = self.problem.model
        reads = Dependence(v for position, v in enumerate(model.inputs) if position not in fixed)
        conditions = [holds for _, holds in self.validity.screen.exhaustive]
        for guard, expected in self.guards:
            if reads(guard):
                plain = guard.dtype == "bool" and not expected.any()
                conditions.append(~guard if plain else at.eq(guard, constant(expected)))
        # As a count in floating point, it fuses into the loops that compute the densities.
        faults = [at.switch(x, as_float(0), as_float(1)).sum() for x in conditions if reads(x)]
        return at.eq(sum(faults[1:], faults[0]), 0) if faults else constant(True)

    def __call__(self, values: Sequence[Any], backend: Backend) -> Arrays:
        """The value and the gradients. The lattice is enlarged while it shows itself too small."""
        if not isinstance(backend, Host):
            return self._traced(values, backend)
        attempt = self._resolved(values, backend)
        self.validity.check_faults(values, self.validity.faults_on(attempt.density, attempt.rows))
        return attempt.results(self.wrt)

    def _traced(self, values: Sequence[Any], backend: Backend) -> Arrays:
        """A trace cannot enlarge its lattice. It starts with wide windows, and fails with NaN."""
        windows, xp = Windows(self.design, self._first.states), backend.xp
        for _ in range(3):
            windows.widen()
        layout = self.design.layout(windows.states)
        attempt = Attempt(layout, values, backend, self.quadrature, self.seed)
        ends = windows.open_ends(attempt.window_probs(windows.cut) if windows.cut else {})
        faults = [attempt.gap() > self.quadrature.tolerance, attempt.sparse]
        faults += [x for pair in ends.values() for x in pair]
        failed = xp.array(faults).any() & (attempt.value > -np.inf)
        return [xp.where(failed, np.nan, x) for x in attempt.results(self.wrt)]

    def _resolved(self, values: Sequence[Any], backend: Host) -> Attempt:
        windows, local, joint = Windows.around_prior(self.design, values), 1, 1
        while True:
            layout = self.design.layout(windows.states, self.design.planning.particles * local)
            attempt = Attempt(layout, values, backend, self.quadrature, self.seed, joint)
            if windows.grow(layout, attempt.value, partial(attempt.window_probs, windows.cut)):
                continue
            if not attempt.value > -np.inf:
                return attempt
            is_coarse = attempt.gap() > self._allowed_gap(local, layout)
            if not (is_coarse or attempt.sparse):
                return attempt
            factor = local if is_coarse else joint
            if attempt.multimodal or factor >= _MAX_REFINEMENT or layout.cells >= _MAX_CELLS:
                return self._adapted(values, backend)
            local, joint = (2 * local, joint) if is_coarse else (local, 4 * joint)

    def _allowed_gap(self, factor: int, layout: Layout) -> float:
        """Far below the tolerance while that is cheap, as a gradient needs more than a value."""
        tolerance = self.quadrature.tolerance
        if factor >= _MAX_REFINEMENT or layout.cells > _CHEAP_CELLS:
            return tolerance
        entries = sum(local.block.count for local in layout.locals)
        return tolerance * min(max(entries / 10, 1) ** 0.5 / 300, 1)

    def _adapted(self, values: Sequence[Any], backend: Host) -> Attempt:
        """Where one component cannot cover the posterior: the particles that `infer` would find."""
        tolerance = self.quadrature.tolerance
        weighted = Solver(self.design, values, backend, self.seed, tolerance).solve()
        if not weighted.failure:
            particles = weighted.particles if self.design.global_sites else None
            arguments = weighted.layout, values, backend, self.quadrature, self.seed
            attempt = Attempt(*arguments, particles=particles)
            if not attempt.gap() > tolerance:
                return attempt
        names = ", ".join(repr(site.name) for site in self.design.core.continuous[:6])
        raise NotConverged(
            f"The particles of {names} cannot resolve the evidence at these inputs. Sum out fewer "
            "continuous latents, and leave the others to a sampler."
        )
