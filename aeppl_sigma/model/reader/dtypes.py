"""Tells narrow dtypes that the user chose from those that Aesara gave to literals.

All values are held in 64 bits. Where a narrow dtype was chosen, they are rounded or wrapped to it.
"""

from collections.abc import Container, Sequence
from contextlib import suppress
from copy import copy

from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import as_float, constant, leaves, replace
from aeppl_sigma.backend.numpy_ops import Narrow
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.model.ir import Examples, Model
from aeppl_sigma.model.laws import Law
from aeppl_sigma.model.laws.links import may_round
from aeppl_sigma.model.laws.patterns import is_integral, literal
from aeppl_sigma.model.reader.builder import Builder, Kind, Tensor, wide
from aeppl_sigma.model.reader.flat import Loop, is_draw
from aeppl_sigma.model.reader.ranges import Ranges, limits_of

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.basic import Join, MakeVector
from aesara.tensor.math import Prod, Sum

_FEW_FLOATS = 32
"""A variable whose prior draws span fewer floats than this is visibly changed by rounding."""
_NUDGE = 2.0**-20


def _is_narrow(x: Variable) -> bool:
    dtype = getattr(x.type, "dtype", None)
    return dtype is not None and dtype != wide(dtype)


class ChosenDtypes(dict[Variable, bool]):
    """For any variable of the user's graph, whether it has a narrow dtype by choice.

    Attributes
    ----------
    undecided
        Variables that have no say in the dtype of what is computed from them.
    """

    undecided: Container[Variable] = ()

    def __missing__(self, x: Variable) -> bool:
        if not _is_narrow(x):
            return False
        for variable in postorder([x], lambda v: filter(_is_narrow, arguments(v)), self):
            self[variable] = self._decide(variable)
        return self[x]

    def enter(self, scan: Apply) -> None:
        """Decide the placeholders of a step, from what they stand for."""
        sources = _stood_for(scan)
        first_step = copy(self)
        first_step.update({inner: self[outer] for inner, (outer, *_) in sources.items()})
        # A state that starts as a literal takes the dtype of whatever the step adds to it.
        first_step.undecided = {
            x for taps in scan.op.taps for x in taps.values() if not first_step[x]
        }
        self.update({x: any(first_step[v] for v in own) for x, own in sources.items()})

    def _decide(self, x: Variable) -> bool:
        op, kind = maker(x), np.dtype(x.dtype).kind
        if kind == "u":
            return True  # no literal is unsigned
        if op is None or is_draw(x):
            # Arrays of float32 only gain precision, but arrays of small integers wrap around.
            return kind == "i" and (literal(x) is None or x.ndim > 0)
        if isinstance(op, Loop):
            self.enter(x.owner)
            return self[op.results[x.index]]
        if isinstance(op, (Sum, Prod)) and kind == "i":
            return True  # by default their dtype is int64
        operands = [v for v in arguments(x)[isinstance(op, Join) :] if _is_narrow(v)]
        if isinstance(op, aes.Cast):  # Aesara itself casts literals to a common dtype
            return not (operands and np.can_cast(operands[0].dtype, x.dtype)) or self[operands[0]]
        operands = [v for v in operands if v not in self.undecided]
        if isinstance(op, aes.ScalarOp) and kind == "f":
            operands = [v for v in operands if literal(v) is None]
        if isinstance(op, (aes.ScalarOp, Join, MakeVector)):
            return bool(operands) and all(self[v] for v in operands)
        return any(self[v] for v in operands if v.dtype == x.dtype)


def _stood_for(scan: Apply) -> dict[Variable, list[Variable]]:
    """For a step's placeholders: a sequence, or the initial and the next value of a state."""
    loop, outer = scan.op, iter(scan.inputs[1:])
    sources = {x: [next(outer)] for x in loop.sequences}
    for taps, update in zip(loop.taps, loop.results):
        sources |= dict.fromkeys(taps.values(), [next(outer), update])
    return sources


class Rounding:
    """Rounds and wraps values to the dtypes that were chosen for them.

    Attributes
    ----------
    laws
        The law of each latent.
    unrounded
        The functions of continuous latents that were left as they are, though they are float32.
    casts
        Those that are casts, each with the entries that its prior spreads over many floats.
    always
        Whether to round all those too.
    """

    def __init__(self, builder: Builder, ranges: Ranges) -> None:
        self.builder, self.ranges, self.chosen = builder, ranges, ChosenDtypes()
        self.laws: dict[Variable, Law] = {}
        self.unrounded: list[Tensor] = []
        self.casts: dict[Tensor, np.ndarray] = {}
        self.always = False
        self._sources: dict[Variable, list[Variable]] = {}

    def enter(self, scan: Apply) -> None:
        """Get ready for the step of a scan."""
        self.chosen.enter(scan)
        self._sources |= _stood_for(scan)

    def __call__(self, old: Variable, x: Tensor) -> Tensor:
        """`x`, which stands for `old`, with only the values that the dtype of `old` has."""
        if not self._applies(old, x) or self.ranges.whole(x).within(*limits_of(old.dtype)):
            return x
        narrow = Narrow(old.dtype)
        return x if maker(x) == narrow else self.builder.elemwise(narrow, x)

    def as_observed(self, old: Variable, x: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """`x`, which stands for `old`, and its data, as they are to be compared."""
        builder = self.builder
        if "float" not in old.dtype or not self._applies(old, x):
            return x, data
        if isinstance(maker(x), Narrow) and is_integral(x.owner.inputs[0]):
            large = builder.elemwise(at.ge, builder.elemwise(at.abs, data), limits_of(old.dtype)[1])
            if not builder.fixed(builder.apply(at.math.Any(), [large])[0], "The data"):
                x = x.owner.inputs[0]  # no other count rounds to these data
        return x, builder.elemwise(Narrow(old.dtype), data)

    def is_continuous(self, old: Variable, x: Variable) -> bool:
        """Whether `x`, which stands for `old`, reads a real-valued latent through floats alone."""

        def parents(v: Variable) -> list[Variable]:
            if isinstance(loop := maker(v), Loop):
                self.enter(v.owner)
                return [loop.results[v.index]]
            return self._sources.get(v) or arguments(v)

        reached = postorder([old], lambda v: parents(v) if is_real(v) else ())
        drawn = any(is_draw(v) and is_real(v) for v in reached)
        reached = postorder([x], lambda v: arguments(v) if is_real(v) else ())
        leaves = (v for v in reached if v.owner is None and is_real(v))
        return drawn and any(self.builder.kind(v) == Kind.LATENT for v in leaves)

    def _applies(self, old: Variable, x: Tensor) -> bool:
        if not self.chosen[old] or old.dtype != "float32" or not self.is_continuous(old, x):
            return self.chosen[old]
        if self.always:
            return True
        # It would lose its density and its closed forms, most often for a change in its 8th digit.
        with np.errstate(all="ignore"):
            draws = np.array([self._prior_draw(x, seed) for seed in range(8)])
            floats = np.ptp(draws, axis=0) / np.spacing(np.float32(abs(draws).max(0)))
        if 0 < np.max(floats, initial=0) < _FEW_FLOATS:
            return True
        self.unrounded.append(x)
        if isinstance(maker(old), aes.Cast) and not may_round(x):  # a link narrows by itself
            self.casts[x] = floats >= _FEW_FLOATS
        return False

    def _prior_draw(self, x: Tensor, seed: int) -> np.ndarray:
        builder, laws, rng = self.builder, self.laws, np.random.default_rng(seed)
        order = postorder([x], lambda v: laws[v].params if v in laws else arguments(v))
        trial = Examples({v: builder.examples.value(v) for v in order if v.owner is None})
        for v in filter(laws.__contains__, order):
            with suppress(ValueError):  # invalid parameters are left to the checks
                params = [trial.value(param) for param in laws[v].params]
                trial.values[v] = np.asarray(laws[v].draw(rng, params, builder.shape(v)), v.dtype)
        return trial.value(x)


def data_resolve_float32(model: Model, values: Sequence[Tensor]) -> Tensor:
    """Whether the data fix one of `values`, or a latent in it, to within a few float32.

    The result reads the inputs alone. Each observed mean is taken to be linear in the value, so
    that it does not matter where the latents are put.
    """
    latents = {site.latent for site in model.sites} - {None}
    information = [as_float(0)]
    for site in model.sites:
        moments = site.law.moments() if site.observed and not site.law.discrete else None
        if moments is None:
            continue
        mean, variance = moments
        if not latents.isdisjoint(leaves([variance])):
            variance = at.switch(site.value.var() > 0, site.value.var(), np.inf)
        for x in {*values, *leaves(values)}.intersection(postorder([mean], arguments)):
            if is_real(x) and not latents.isdisjoint(leaves([x])):
                gain = (replace([mean], {x: x * as_float(1 + _NUDGE)})[0] - mean) / _NUDGE
                counts = at.neq(gain, 0) & constant(True if site.mask is None else site.mask)
                information.append(((gain + site.value - mean) ** 2 / variance * counts).sum())
    resolves = at.stack(information).sum() * as_float(np.finfo("float32").eps) ** 2 > 1 / 64
    return replace([resolves], {x: constant(model.examples.value(x)) for x in latents})[0]
