"""Parameters that depend on latents must be valid wherever the prior can put those."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.lattice.core import is_discrete, shape_of
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.states import bind_states
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.laws.base import Check
from aeppl_sigma.model.lifting import Entangled, Lifter
from aeppl_sigma.ops import compile_graph

import aesara.scalar as aes
import numpy as np
from aesara.tensor.var import TensorVariable

_PRIOR_DRAWS = 256
_PRIOR_CELLS = 1e6
_UNDERFLOWING = (aes.Exp, aes.Sigmoid, aes.Softplus)


class Validity:
    """The checks of a model, as far as closed forms have not relaxed them.

    Those that read only inputs and finite latents are evaluated at every state. The others are
    tried on draws from the prior.
    """

    def __init__(self, design: Design) -> None:
        core = self._core = design.core
        lifter = Lifter(core.model, 1e7)
        self.exhaustive: list[tuple[str, Check, TensorVariable]] = []
        self._sampled: list[tuple[str, Check]] = []
        bound: set[Any] = set()
        for name, check in core.reduced.checks:
            parents = [core.site_of[latent] for latent in core.reads(check.holds)]
            # A support that moves with other latents has states that never occur together.
            fixed = all(is_discrete(site) and not self._moves(site) for site in parents)
            states = {s: span.whole for s, span in design.spans(parents).items()} if fixed else {}
            try:
                if fixed and all(states.values()):
                    for site in states.keys() - bound:
                        bind_states(lifter, site, states[site])
                    bound.update(states)
                    self.exhaustive.append((name, check, lifter(check.holds).value))
                    continue
            except Entangled:
                pass
            if not check.singular:
                self._sampled.append((name, check))

    def _moves(self, site: Any) -> bool:
        support = site.law.support()
        return bool(self._core.reads(*(x for x in (support.lower, support.upper) if x is not None)))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_evaluate"}

    @cached_property
    def _evaluate(self) -> Any:
        return compile_graph(self._core.model.inputs, [holds for *_, holds in self.exhaustive])

    def check_states(self, values: Sequence[Any]) -> None:
        """Raise `ModelError` for the first exhaustive check that fails."""
        for (name, check, _), holds in zip(self.exhaustive, self._evaluate(*values)):
            if np.count_nonzero(holds) < holds.size:
                # The model's own message can say where an input is at fault.
                replace(self._core.model, checks=[(name, check)]).validate(values)
                raise ModelError(f"Invalid value for {name!r}: {check.demand}, in every state.")

    def check_prior(self, forward: Forward, values: Sequence[Any]) -> None:
        """Raise `ModelError` if a draw from the prior fails one of the other checks."""
        if not self._sampled:
            return
        conditions = [check.holds for _, check in self._sampled]
        entries = sum(math.prod(shape_of(site)) for site in self._core.ancestors(*conditions))
        count = int(np.clip(_PRIOR_CELLS / max(entries, 1), 1, _PRIOR_DRAWS))
        draws = forward.draw(values, {}, count, np.random.default_rng(0), wanted=conditions)
        for (name, check), holds in zip(self._sampled, forward.evaluate(values, draws, conditions)):
            if not holds.all() and self._fails_in_earnest(forward, values, draws, check, holds):
                raise ModelError(
                    f"Invalid value for {name!r}: {check.demand}, but the latents that it depends "
                    "on can break that. Give them priors that keep it, or transform them."
                )

    def _fails_in_earnest(
        self, forward: Forward, values: Sequence[Any], draws: Any, check: Check, holds: np.ndarray
    ) -> bool:
        """Whether a draw fails in which nothing overflowed or underflowed, as in vague priors."""
        latents = self._core.reads(check.holds)
        steps = [x for node in toposort([check.holds]) for x in node.outputs if self._core.reads(x)]
        floats = [x for x in [*latents, *steps] if "float" in getattr(x.type, "dtype", "")]
        failed = ~holds.reshape(len(holds), -1).all(1)
        for variable, array in zip(floats, forward.evaluate(values, draws, floats)):
            extreme = np.abs(array) > 1e30
            if variable in latents:
                extreme |= np.isnan(array) | (np.abs(array) < 1e-30)
            elif isinstance(getattr(variable.owner.op, "scalar_op", None), _UNDERFLOWING):
                extreme |= np.abs(array) < 1e-30
            failed = failed & ~extreme.reshape(len(array), -1).any(1)
        return bool(failed.any())
