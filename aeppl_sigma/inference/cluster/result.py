"""The posterior of a model on chunks. Only lookups of local latents go back to the cluster."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn

from aeppl_sigma.backend.walks import arguments, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.cluster.product import Product
from aeppl_sigma.inference.cluster.sender import Sender
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.continuous import ContinuousMarginal
from aeppl_sigma.inference.estimates.marginals import finite_marginal
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.memory import require_room
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.inference.results.result import Values
from aeppl_sigma.messages import Message
from aeppl_sigma.model.reader.replicate import _all_parents
from aeppl_sigma.model.reader.translate import is_random

import numpy as np
from aesara.tensor.var import TensorVariable

_LOCAL_ROWS = 1024


def refuse(what: str) -> NoReturn:
    """Raise `ModelError` for `what`, which data in memory would allow."""
    raise ModelError(f"{what} is not available on data in Dask arrays. Fit in memory for that.")


class ChunkedResult(WeightedResult):
    """The rows of `fitted`, whose model has the `product` for its data and stand-ins for its rows.

    `bias` is that of local particles, or None without those. `spare` groups have no rows.
    """

    def __init__(
        self, fitted: WeightedResult, product: Product, bias: Any, spare: Any, point: Any
    ) -> None:
        own, extra = fitted.expectations, bias or (0.0, 0.0)
        # Without their proposal, lookups keep to the rows that there are.
        rows = replace(own.weighted, proposal=None, bias=tuple(np.add(own.weighted.bias, extra)))
        super().__init__(fitted.problem, fitted.design, rows, own.backend, own.seed, own.tolerance)
        for name in "failure", "converged", "improper", "rows", "is_annealed":
            setattr(self, name, getattr(fitted, name))
        self.diagnostics = fitted.diagnostics if fitted.is_annealed else self.diagnostics
        self.exact, self._fitted, self._bias = fitted.exact and not bias, fitted, extra[0]
        self._product, self._split, self._spare = product, product.sender.split, spare
        self._point, self._locals = point, dict[Any, Marginal]()

    @cached_property
    def evidence(self) -> tuple[float, float]:
        if self._fitted.is_evidence_pending:
            with self._product.chunks.opened():
                self._fitted.evidence  # noqa: B018  (estimates it)
        return self._fitted.log_evidence, self._fitted.log_evidence_se + self._bias

    def translate(self, key: Any) -> TensorVariable:
        if self._split.behind(key) and key not in self._expressions:
            refuse(f"This use of {self.name_of(key)!r}, which runs along the chunks,")
        return super().translate(key)

    @cached_property
    def _names(self) -> list[str]:
        source = self.problem.source
        names = [x for x in source.random if not self._split.behind(source.find(x))]
        observed = set(map(source.name_of, source.observed))
        return [x for x in names if x not in observed or self.design.core.reads(self.translate(x))]

    def has(self, key: Any) -> bool:
        return self._local(key) is not None or super().has(key)

    def _local(self, key: Any) -> Any:
        """The flat form of `key`, if it is one of the chunks' own unknown variables."""
        source, split = self._split.source, self._split
        flat = next(iter(split.flat(key)), None)
        is_cut = any(flat in plate.axes for plate in (split.rows, *split.groups))
        is_local = is_cut and flat in split.scored and flat in source.uncertain
        return flat if is_local and key not in self._expressions else None

    def marginal(self, key: Any) -> Marginal:
        if (flat := self._local(key)) is None:
            return super().marginal(key)
        if flat not in self._locals:
            name, estimate = self._split.source.name_of(flat), self._gathered(flat)
            quantiles = partial(refuse, f"More than the mean and sd of the local {name!r}")
            self._locals[flat] = (
                ContinuousMarginal(name, estimate, quantiles)
                if estimate.states is None
                else finite_marginal(name, estimate, False)
            )
        return self._locals[flat]

    def message(self, name: str) -> Message:
        return self.marginal(name).message if self._local(name) else super().message(name)

    def roughly(self) -> Any:
        return self._product.using(sample=True)

    def points(self, count: int) -> np.ndarray:
        """Fixed draws of the latents that the chunks are given, or their only value."""
        draws: Any = self.sample(count, np.random.default_rng([self.expectations.seed, 7]))
        return draws[self._point][
            : count if self.design.core.reads(self.translate(self._point)) else 1
        ]

    def _gathered(self, flat: Any) -> Estimate:
        """The estimate of a local variable: each chunk averages its part over the same draws."""
        split, product, name = self._split, self._product, self._split.source.name_of(flat)
        number, plate = next(
            (i, x) for i, x in enumerate([split.rows, *split.groups]) if flat in x.axes
        )
        require_room(
            f"The marginal of {name!r}",
            16 * math.prod(split.shapes[flat]),
            self.design.planning.memory,
        )
        points, place = self.points(_LOCAL_ROWS), split.source.order.index(flat)
        options = {"points": points, "particles": product.particles, "spare": self._spare}
        used, parts = zip(*product.chunks.map(Sender.read, product.sender, place=place, **options))
        if not all(x and np.array_equal(x.states, parts[0].states) for x in parts):
            refuse(f"The marginal of {name!r}, which runs along the chunks,")
        order = np.hstack([x[number - 1] for x in used]).argsort() if number else slice(None)

        def joined(field: str) -> np.ndarray:
            whole = np.concatenate([getattr(x, field) for x in parts], plate.axes[flat])
            return whole[(slice(None),) * plate.axes[flat] + (order,)]

        sd, states = joined("sd"), parts[0].states
        error = np.hypot(
            joined("error"), 0 if self.exact else sd * self.expectations.weighted.worst()[0]
        )
        return Estimate(
            joined("mean"), sd, error, states, None if states is None else joined("probs")
        )

    def predict(self, key: Any, inputs: Any, draws: int | None, rng: np.random.Generator) -> Any:
        split, source = self._split, self._split.source
        given = [x for x in source.free if x in (inputs or ()) or x.name in (inputs or ())]
        reached = self._split.behind(key, _all_parents)
        held = set(postorder(split.terms, arguments))
        for x in reached:
            if x not in split.rows.axes or (is_random(x) and x in held):
                refuse(f"A prediction from the local {source.name_of(x)!r}")
        columns = [x for x in self._split.behind(key) if x.owner is None]
        if reached and not (columns and set(columns) <= set(given)):
            refuse(f"A prediction of {self.name_of(key)!r} without new rows for all its `inputs`")
        return super().predict(key, inputs, draws, rng)

    def mode(self) -> Values:
        refuse("The joint mode of all variables")

    def pointwise(self, draws: Values, rng: np.random.Generator) -> dict[str, Any]:
        return {}

    def by_group(self, draws: Values, by: Any) -> NoReturn:
        refuse("The log-likelihood by group")

    def filtered(self, key: Any) -> NoReturn:
        refuse("`filtered`")

    def tables(self) -> None:
        return None

    @property
    def prior_predictions(self) -> None:  # type: ignore[override]
        return None

    @cached_property
    def plan(self) -> Plan:
        whole, names, lengths = self._fitted.plan, set(self.names), self._product.chunks.lengths
        steps = [
            replace(x, variables=tuple(v for v in x.variables if v in names)) for x in whole.steps
        ]
        steps = [x for x in steps if x.variables]
        own = tuple(
            x for x in self._split.source.random if x not in self.observed_names and self._local(x)
        )
        how = f"a message from each of {len(lengths)} chunks"
        return replace(whole, steps=(Step(own, how, not self._bias), *steps))
