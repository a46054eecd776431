"""How the posterior of an Aesara model finds its variables, in a reading that holds for it."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.errors import ModelError, SigmaError
from aeppl_sigma.inference.lattice.core import Core
from aeppl_sigma.inference.lattice.draws import Draws
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.posterior import Posterior, Values, require_room_for_draws
from aeppl_sigma.model.reader import Source, read_model

import numpy as np
from aesara.tensor.var import TensorVariable

T = TypeVar("T")

_SPARE_STEPS = 8
"""By how many entries a function of a chain may be longer or shorter, and still run in time."""


class Guarded:
    """A reading of `source` that holds for `values`.

    Calls with inputs of the same shapes share one reading. Whatever is planned on it later fixes
    sizes and indices at the values of the first of those calls, which need not be these.
    """

    def __init__(self, source: Source, specialised: Specialised, values: Sequence[Any]) -> None:
        self.source, self.specialised, self.values = source, specialised, values
        self._checked = len(specialised.model.guards)
        self._translated: dict[Any, TensorVariable] = {}

    def translate(self, key: Any) -> TensorVariable:
        """As `Model.translate`, but the same each time, even if an array in `key` has changed."""
        if key not in self._translated:
            self._translated[key] = self.specialised.model.translate(key)
        return self._translated[key]

    def run(self, ask: Callable[[], T]) -> T:
        """What `ask` gives; on a reading of these values alone, if the shared one stops holding."""
        try:
            result = ask()
        except (SigmaError, IndexError):
            if self._holds():
                raise
        else:
            if self._holds():
                return result
        with building():
            self.specialised = Specialised(read_model(self.source, self.values))
        self._checked, self._translated = 0, {}
        return ask()

    def _holds(self) -> bool:
        model = self.specialised.model
        if len(model.guards) != self._checked and not model.holds_for(self.values):
            return False
        self._checked = len(model.guards)
        return True


class SourcePosterior(Posterior):
    """What the posteriors of Aesara models share: names, and expressions for them."""

    guarded: Guarded
    core: Core

    @property
    def names(self) -> list[str]:  # type: ignore[override]
        return list(self._names)

    @cached_property
    def _names(self) -> list[str]:
        """The random and the reported variables.

        Fully observed ones are left out, and so are the unnamed parts of an observed variable,
        such as a mixture's components.
        """
        source = self.guarded.source
        observed = {source.name_of(variable) for variable in source.observed}
        exposed = source.unnamed and source.unnamed & source.exposed(surely=False)
        parts = {source.names[variable] for variable in exposed}
        parts -= {source.name_of(variable) for variable in source.reported}
        data = set(self.core.model.inputs[len(source.free) :])

        def is_listed(name: str) -> bool:
            if name in observed:
                return bool(self.core.reads(self._translate(name)))
            return name not in parts or data.isdisjoint(leaves([self._translate(name)]))

        return list(filter(is_listed, source.random))

    def _translate(self, key: Any) -> TensorVariable:
        if not isinstance(key, (str, TensorVariable)):
            raise ModelError(f"A posterior is indexed by a variable or a name, not by {key!r}.")
        return self.guarded.translate(key)

    def _name(self, key: Any) -> str:
        return key if isinstance(key, str) else self.guarded.source.name_of(key)

    def _time_axis(self, expression: TensorVariable) -> int | None:
        """That of a chain of which `expression` has one value for each step, give or take a few."""
        shape = self.core.model.examples.shape(expression)
        for latent in self.core.reads(expression):
            axis = self.core.site_of[latent].time_axis
            if axis is None or axis >= len(shape):
                continue
            if abs(shape[axis] - latent.type.shape[axis]) < _SPARE_STEPS:
                return axis
        return None


class JointValues(Values):
    """Any expression at joint draws of the latents; without a `count`, at the only one."""

    def __init__(self, posterior: SourcePosterior, draws: Draws, count: int | None) -> None:
        names = posterior.names
        if count is None:
            reads = posterior.core.reads
            names = [name for name in names if reads(posterior._translate(name)) <= draws.keys()]
        super().__init__(names, self._evaluate)
        self._posterior, self.count = posterior, count
        # By position, which another reading of the same inputs keeps.
        self._by_site = [draws.get(site.latent) for site in posterior.core.model.sites]

    @property
    def latents(self) -> Draws:
        """The draws, for the current reading."""
        sites = self._posterior.guarded.specialised.model.sites
        return {site.latent: x for site, x in zip(sites, self._by_site) if x is not None}

    def _evaluate(self, key: Any) -> np.ndarray:
        posterior = self._posterior
        expression = posterior.guarded.run(lambda: posterior._translate(key))
        guarded, draws = posterior.guarded, self.latents
        if absent := posterior.core.reads(expression) - draws.keys():
            name = posterior.core.site_of[next(iter(absent))].name
            raise ModelError(f"{name!r} is continuous, so it has no value in a joint mode.")
        count, shape = self.count or 1, posterior.core.model.examples.shape(expression)
        if expression in draws:
            found = draws[expression]
        else:
            require_room_for_draws(count, math.prod(shape))
            (found,) = guarded.specialised.forward.evaluate(guarded.values, draws, [expression])
        if self.count is None:
            return found.copy()[0]
        return np.broadcast_to(found, (self.count, *shape)).copy()
