"""Gives the data of an observed expression to the draws that it is made of."""

import math

from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.backend.walks import maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms.tracing import affine_operands
from aeppl_sigma.model.indexing import READS, copied_inputs
from aeppl_sigma.model.ir import Term
from aeppl_sigma.model.laws import MvNormal, Noiseless, Normal
from aeppl_sigma.model.laws.categorical import PointMass, coincide
from aeppl_sigma.model.laws.transformed import ROUNDING
from aeppl_sigma.model.reader.builder import Kind, Tensor
from aeppl_sigma.model.reader.changes import Changer, inverted
from aeppl_sigma.model.reader.draws import Draws, NoDensity
from aeppl_sigma.model.reader.lookups import Positions
from aeppl_sigma.model.reader.paths import Path, laid_out
from aeppl_sigma.ops.recurrence import Recurrence

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable

_ROUNDING = (*ROUNDING, aes.Trunc, aes.Sgn)


def require_shape(name: str, shape: tuple[int, ...], data: Tensor) -> None:
    if data.type.shape != shape:
        raise ModelError(
            f"{name!r} has the shape {shape}, but its data have the shape {data.type.shape}. "
            "Give the variable the shape of its data, with `size=`."
        )


def observe(
    draws: Draws, name: str, x: Tensor, data: Tensor, known: np.ndarray | None
) -> list[Term]:
    """Let `x` have these data where `known` is true.

    Returns the indicators of the entries that are discrete functions with no law of their own.
    """
    builder, changer, shape = draws.builder, Changer(draws, name), draws.builder.shape(x)
    require_shape(name, shape, data)
    if not builder.size(x) or (known is not None and not known.any()):
        return []

    def straighten(path: Path) -> Path:
        draw, steps = path.draw, [step for step, _, _ in path.steps]
        if draw is None:
            return path
        if (
            draw.known is not None
            and draw.known.ravel()[laid_out(path.positions, path.layout)].any()
        ):
            raise NoDensity(f"it gives a second value to the same draw, {draw.name!r}")
        if not steps or not draw.law.discrete:
            return changer.straighten(path)
        # With an indicator, finite variables keep their own states, and a factor may be zero.
        varying = [step for step in steps if draws.read_by(*step.others)]
        shifts = all(isinstance(step.op, (aes.Add, aes.Sub)) for step in varying)
        if not varying or (shifts and not draws.range_of(draw).finite):
            path = changer.straighten(path)
            if known is None or (path.draw and path.draw.template.support.kind == "integer"):
                return path
        raise NoDensity(f"of its Op `{steps[0].op}`")

    terms, combined = [], np.zeros(shape, bool)
    for origin, path in changer.pieces(x, lambda: 0, straighten):
        own = known if known is None or origin is None else known.reshape(-1)[origin]
        if own is not None and not own.any():
            continue
        if isinstance(path, NoDensity):
            if not _is_discrete(draws, x):
                combined.flat[laid_out(origin, shape)] = True if own is None else own
                if combined.sum() <= _normal_entries(draws, x):
                    continue
                raise ModelError(
                    f"The observed {name!r} has no density that can be derived, because {path}. "
                    "Observe a random variable, a transform, clip or mixture of some, or an affine "
                    "function of at least as many normal draws as it has entries, and move other "
                    "computations into its parameters."
                )
        elif path.draw is not None:
            _give(draws, path, data, origin, own)
            continue
        elif builder.kind(x) <= Kind.INPUT:
            raise ModelError(f"{name!r} is not random, so it cannot be a key of `realized`.")
        elif _repeats_a_density(draws, path.end):
            raise ModelError(
                f"Two keys of `realized`, or two entries of {name!r}, give values to the same "
                "draw, which is continuous, so they have no joint density. Keep one of them, or "
                "mark the others as missing."
            )
        source = (x, origin) if isinstance(path, NoDensity) else (path.end, path.positions)
        entries = draws.lookups.take(source[0], builder.shape(source[0]), source[1])
        terms.append(_indicator(draws, name, entries, draws.lookups.take(data, shape, origin), own))
    if combined.any():
        _observe_combined(draws, name, x, data, combined)
    elif known is None and not terms and x.owner and x not in draws.bindings.targets:
        draws.bind(x, data)
    return terms


def _give(
    draws: Draws, path: Path, data: Tensor, origin: Positions, known: np.ndarray | None
) -> None:
    """Hand over the data at `origin`, in the layout of the draw."""
    assert path.draw is not None
    if path.positions is not None:
        source, listed = inverted(path.positions, path.draw.shape)
        known = listed if known is None else listed & known.reshape(-1)[source]
        origin = laid_out(origin, path.layout).reshape(-1)[source]
    data = draws.lookups.take(data, draws.builder.shape(data), origin)
    draws.observe(path.draw, draws.builder.broadcast(data, path.draw.shape), known)


def _normal_entries(draws: Draws, x: Tensor) -> int:
    """The number of entries of the unknown normal draws in which `x` is affine."""
    affine = draws.read_by(x) & draws.open
    for v in postorder([x], draws.bindings.parents):
        if v in draws.bindings.targets or v.owner is None or isinstance(v.owner.op, Recurrence):
            continue
        positions, jointly = affine_operands(v.owner)
        if isinstance(maker(v), (aes.Switch, *READS)):
            chosen_by = [u for i, u in enumerate(v.owner.inputs) if i not in copied_inputs(v)]
            positions = () if draws.read_by(*chosen_by) else positions  # that makes a mixture
        seen = 0
        for position, mask in enumerate(map(draws.read_by, v.owner.inputs)):
            affine &= ~(mask if position not in positions else 0 if jointly else mask & seen)
            seen |= mask
    normal = (d for d in draws.members(affine) if isinstance(d.law, (Normal, MvNormal)))
    return sum(math.prod(draw.shape) for draw in normal)


def _observe_combined(draws: Draws, name: str, x: Tensor, data: Tensor, known: np.ndarray) -> None:
    """Give data to entries of `x` that combine normal draws, for a closed form to account for."""
    builder, x = draws.builder, draws.bindings.follow(x)
    shape, mean = builder.shape(x), x
    if len(x.owner.outputs) == 1:  # what else reads `x` can then read the data
        (mean,) = builder.node(x.owner.op, x.owner.inputs, [(x.dtype, shape)])
        draws.bind(x, data if known.all() else builder.switch(known, data, mean))
    draws.observe(draws.add(name, Noiseless(mean, 0), shape), data, known)


def _real_ancestors(draws: Draws, x: Tensor) -> list[Variable]:
    """What `x` is computed from, as far back as no step makes its values countable."""

    def parents(v: Variable) -> list[Variable]:
        if "float" not in getattr(v, "dtype", "") or isinstance(maker(v), _ROUNDING):
            return []
        return draws.bindings.parents(v)

    return postorder([x], parents)


def _is_discrete(draws: Draws, x: Tensor) -> bool:
    """Whether `x` has countably many values, given the data so far."""
    reached = map(draws.by_variable.get, _real_ancestors(draws, x))
    return not any(draw and draw.bit & draws.continuous & draws.open for draw in reached)


def _repeats_a_density(draws: Draws, x: Tensor) -> bool:
    """Whether `x` varies continuously with the data of a continuous draw."""
    data = (draw.data for draw in draws.members(draws.continuous) if draw.data is not None)
    measured = {leaf for leaf in leaves(data) if draws.builder.kind(leaf) == Kind.DATA}
    return not measured.isdisjoint(_real_ancestors(draws, x))


def _indicator(draws: Draws, name: str, x: Tensor, data: Tensor, known: np.ndarray | None) -> Term:
    builder = draws.builder
    x = builder.cast(x, data.dtype)
    matches = draws.specialiser.adopt(coincide(draws.snapped(PointMass(x), data), x))
    if known is not None:
        matches = builder.elemwise(at.or_, matches, ~known)
    return Term(name, builder.switch(matches, 0.0, -np.inf))
