"""The rule of a factor with a density: match the moments of its *tilted* law, by quadrature.

That law is the factor times its cavities. The nodes of each event follow the moments that were
last found for it, and double in number until more of them change nothing.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from aeppl_sigma.errors import ImpossibleEvidence
from aeppl_sigma.inference.density.loops import arrays, choose, repeat, require, when, xp
from aeppl_sigma.inference.ep.events import Events, refusal
from aeppl_sigma.inference.ep.field import Field
from aeppl_sigma.inference.ep.ports import MOST_AXES, TOO_MANY, link
from aeppl_sigma.inference.ep.predictors import JointPredictors, inverse_of
from aeppl_sigma.inference.ep.variables import Port
from aeppl_sigma.inference.memory import require_room
from aeppl_sigma.inference.moments import FAR, NormalLaws
from aeppl_sigma.ops.loopy import without_own

import numpy as np
from scipy import special

_MOST_STATES = 4096

_CHEAP_CELLS, _MOST_CELLS, _MOST_NODES = 2e4, 1e7, 256
"""The nodes of all events together, at first and at most; and the most along one axis."""

_ZOOMS, _MISS = 24, 0.01
"""How often in one sweep the nodes may move to find the tilted laws, and how far off they stay."""

_FINE, _COARSE = 1e-3, 0.05
"""What twice the nodes may change in a message: so that none are added, or where none can be."""

_TROUBLES = (
    None,
    "the product of its density and its messages has no moments in reach",
    "it is zero for all values that were tried, so the data may be impossible",
    "it is zero for values that a variational belief cannot rule out",
)

_hermite, _legendre = cache(special.roots_hermitenorm), cache(special.roots_legendre)


class Tilted:
    """The factors of some `events`, linked to the variables that they read.

    Attributes
    ----------
    log_scale
        The log of what the messages must be multiplied by, to integrate as the factors do.
    error
        What finer quadrature changed in its messages, when it was last checked.
    """

    moving = "log_scale", "error", "_around", "_trouble"
    log_scale, error, _trouble = np.nan, 0.0, 0
    _joint: JointPredictors | None = None
    _variational = _is_normal = _is_rough = is_coarse = _is_final = False

    def __init__(
        self, events: Events, values: Sequence[Any], field: Field, sources: Mapping[Any, Any]
    ) -> None:
        self.name, self._events, self._values, self._field = events.name, events, values, field
        self.ports, self._columns = link(events, field, sources)
        self._edges: list[int] = []
        kinds = [port.variables for port in self.ports]
        self._widths = [0 if x.family.kind.discrete else _width(self.name, x) for x in kinds]
        sizes = [1 if width else x.size for width, x in zip(self._widths, kinds)]
        self._dimension = axes = sum(self._widths)
        if axes > MOST_AXES or math.prod(sizes) > _MOST_STATES:
            raise refusal(self.name, TOO_MANY)
        self._predictors = [i for i, x in enumerate(kinds) if x is field]
        if len(self._predictors) > 1 and not self._variational:
            self._joint = JointPredictors(field, [self.ports[i] for i in self._predictors])
        self.products = self._joint.products if self._joint else []
        self._probe = np.multiply.outer([[0.3], [-0.3]], np.ones(axes))
        self._states = np.array(list(np.ndindex(*sizes)))
        cheap = (_CHEAP_CELLS / events.count / len(self._states)) ** (1 / max(axes, 1))
        self._nodes = 2 * int(np.clip(cheap, 8 if axes < 2 else 6, 64) / 2)
        self.cells = self._cells(self._nodes)
        require_room(
            f"The quadrature of {self.name!r}", self.cells * (20 + sum(map(len, self._columns)))
        )

    @property
    def trouble(self) -> str | None:
        """Why some of the last messages could not be found, if so."""
        if not self.is_coarse:
            return _TROUBLES[self._trouble]
        return (
            f"{self._nodes} nodes for each unknown, the most that fit, do not settle its moments. "
            "Its density may have several peaks or a narrow ridge, or a jump that is no threshold "
            "on a linear predictor, as at an unknown bound"
        )

    def steepness(self, port: Port) -> np.ndarray:
        """The least nonzero square of a multiple of the port's predictor that the density reads."""
        own = [x.scale**2 for atom in self._columns for x in atom if self.ports[x.port] is port]
        return np.nan_to_num(np.min(own, 0, where=np.greater(own, 0), initial=np.inf), posinf=0)

    def _cells(self, nodes: int) -> float:
        return self._events.count * len(self._states) * float(nodes) ** self._dimension

    def _start(self) -> NormalLaws:
        """Laws about the beliefs, but no wider than a density could be evaluated on."""
        centre = xp.zeros((self._events.count, self._dimension))
        spread = xp.ones_like(centre)
        for i, axis in zip(self._predictors, self._normal_axes):
            links, column = self.ports[i].links, (slice(None), axis)
            centre = arrays.put(centre, column, self._field.mean[links])
            spread = arrays.put(
                spread,
                column,
                xp.sqrt(self._field.variance[links].clip(0, np.inf if self._is_rough else 9)),
            )
        return NormalLaws(centre, spread[..., None] * np.eye(self._dimension))

    def _cavities(self) -> list[Any]:
        if self._joint:
            self._joint.hear()
        return [port.variables.made_proper(port, self._variational) for port in self.ports]

    def prepare(self) -> None:
        """Put last a predictor in which the density jumps or is normal: it gets its own rule."""
        if not self._field.has_products and any(map(self._field.share_latents, self.products)):
            raise refusal(self.name, "its predictors share latents, in too large a field")
        cavities, probe, jumps, crossed = self._cavities(), self._probe, {}, {}
        for last in self._predictors:
            jumps[last], crossed[last] = self._breaks(last, cavities)
        if edges := sorted(set().union(*jumps.values())):
            able = [
                last
                for last, own in jumps.items()
                if own and crossed[last][edges].any((1, 2)).all()
            ]
            if not able:
                raise refusal(self.name, "one of its terms has thresholds on several predictors")
            self._edges = jumps[able[0]]
            return self._order(able[0])
        if not self._variational and len(self._states) == 1 < self._dimension:
            ladder = np.array([-40, -3, 0, 0.5, 2, 50.0])
            for last in self._predictors:
                self._order(last)
                free = self._free(_with_last(probe[:1], ladder[:, None, None]))
                (logs,) = self._weigh(free, cavities)[1]
                fitted = np.vander(ladder, 3) @ np.linalg.pinv(np.vander(ladder, 3)) @ logs
                self._is_normal = bool((abs(fitted - logs) <= 1e-9 * abs(logs).max(0)).all())
                if self._is_normal:
                    return
        if not self._predictors:
            self._order(0)

    def is_log_concave(self) -> bool:
        """Whether it is so in its one predictor, on a ladder that reaches far past the belief."""
        (centre, root), rungs = self._around, 2.0 ** np.arange(10)[:, None, None]
        unit = np.maximum(root[:, 0], (abs(centre) + 1) / 64)
        free = centre + unit * np.concatenate([-rungs[::-1], [[[0]]], rungs])
        (logs,) = self._weigh(free, self._cavities())[1]
        slopes = np.diff(logs, axis=0) / np.diff(free[..., 0], axis=0)
        rounding = 1e-6 * (abs(slopes).clip(max=1e9) + 1 / unit.T)
        return not (slopes - np.fmin.accumulate(slopes) > rounding).any()

    def _breaks(self, last: int, cavities: Sequence[Any]) -> tuple[list[int], np.ndarray]:
        """The distinct roots along this axis at which the density jumps; and which roots exist.

        Once it `_is_rough`, a bend counts too if it is much narrower than the law.
        """
        self._order(last)
        found, roots = list[int](), self._roots(self._probe, cavities)
        steps = np.array([-1, 1, 0])[:, None, None] * (0.05 if self._is_rough else 1e-6)
        for number, root in enumerate(roots):
            if not any(np.allclose(root, roots[other], equal_nan=True) for other in found):
                sides = _with_last(self._probe, np.nan_to_num(root, posinf=0, neginf=0) + steps)
                below, above, on = np.split(self._weigh(self._free(sides), cavities)[1], 3, 1)
                bends = (abs(below + above - 2 * on) > 0.01) & (abs(root) < 6)
                breaks = bends if self._is_rough else abs(above - below) > 1e-3
                found += [number] * bool(breaks.any())
        return found, np.isfinite(roots)

    def _order(self, last: int) -> None:
        """Give each port its axes, with those of one `last`, and start the nodes."""
        ends = np.roll(np.cumsum(np.roll(self._widths, -last - 1)), last + 1)
        self._axes = [slice(end - width, end) for end, width in zip(ends, self._widths)]
        self._normal_axes = np.array([self._axes[i].start for i in self._predictors], int)
        self._around = self._start()

    def _free(self, white: np.ndarray) -> np.ndarray:
        free, root = self._around.centre[None], self._around.root
        for axis in range(self._dimension):
            free = free + root[..., axis] * white[..., axis, None]
        return free

    def _roots(self, white: np.ndarray, cavities: Sequence[np.ndarray]) -> np.ndarray:
        """``(gaps, K, events)``: where on the last axis each affine gap, or atom, is zero."""
        free = self._free(_with_last(white, np.arange(2.0)[:, None, None]))
        atoms = self._arguments(free, cavities)[1]
        gaps = self._events.gaps(*self._values, *atoms) + atoms * self._is_rough
        shape = len(self._states), 2, len(white), self._events.count, -1
        gaps = [x.reshape(shape) for x in gaps if len(x) > 1] or [np.zeros((*shape[:-1], 0))]
        first, second = (
            xp.concatenate(gaps, -1).transpose(1, 0, 4, 2, 3).reshape(2, -1, *shape[2:4])
        )
        return first / (first - second)

    def _grid(self, count: int, cavities: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Whitened nodes ``(K, events or 1, axes)``, and the logs of their volumes."""
        (x, weights), outer = (
            _hermite(count),
            self._dimension - bool(self._edges or self._is_normal),
        )
        index = np.indices([count] * outer).reshape(outer, count**outer).T
        white = np.pad(x[index], ((0, 0), (0, self._dimension - outer)))[:, None]
        volumes = (np.log(weights) + x * x / 2)[index].sum(1, keepdims=True)
        if self._edges:  # a Legendre rule between the jumps, with its nodes spread out in the tails
            roots = xp.nan_to_num(self._roots(white, cavities)[np.array(self._edges)], nan=np.inf)
            end = max(3, math.log(count))
            cuts = xp.sort(xp.arcsinh(roots / 2).clip(-end, end), 0)
            cuts = xp.pad(cuts, ((1, 1), (0, 0), (0, 0)), constant_values=(-end, end))
            x, weights = (y[:, None, None, None] for y in _legendre(count + 8))
            half = xp.diff(cuts, axis=0) / 2
            t = _merged(cuts[:-1] + half * (x + 1))
            last, own = 2 * xp.sinh(t), xp.log(2 * xp.cosh(t) * _merged(half * weights))
        elif self._is_normal:  # two nodes are exact, however narrow a scale makes the law
            steps = np.array([-1, 0, 1.0])[:, None, None]
            _, density, heard = self._weigh(self._free(_with_last(white, steps)), cavities)
            low, middle, high = (density + heard).reshape(3, len(white), -1)
            variance = 1 / (2 * middle - low - high)
            last = xp.nan_to_num((high - low) / 2 * variance + steps[::2] * xp.sqrt(variance))
            own = xp.stack([xp.log(variance * np.pi * np.e / 2) / 2] * 2)
        else:
            return white, volumes
        return _with_last(white, last), _merged(own + volumes)

    def _arguments(
        self, free: np.ndarray, cavities: Sequence[np.ndarray]
    ) -> tuple[list, list, Any]:
        """Each port's values; those of the atoms; and the log density of the cavities."""
        shape, values, heard = (len(self._states), *free.shape[:2]), [], 0
        for port, cavity, axes, states in zip(self.ports, cavities, self._axes, self._states.T):
            is_finite = axes.start == axes.stop
            own = states[:, None, None] if is_finite else free[..., axes]
            if self._joint and port.variables is self._field:
                values.append(own[None])
                continue
            value, log_weight = port.variables.weigh(port, cavity, own)
            values.append(value[:, None] if is_finite else value[None])
            heard = heard + (log_weight[:, None] if is_finite else log_weight)
        if self._joint:
            heard = heard + self._joint.weigh(free[..., self._normal_axes])
        arguments = []
        for (*_, x), columns in zip(self._events.atoms, self._columns):
            argument = xp.empty((*shape, len(columns)), x.dtype)
            for i, (position, coordinate, scale, shift) in enumerate(columns):
                value = values[position]
                index = (np.arange(shape[2]), coordinate) if value.shape[3] > 1 else (0,)
                entry = scale * value[(..., *index)] + shift
                argument = arrays.put(argument, (..., i), entry.astype(x.dtype, copy=False))
            arguments.append(argument.reshape(-1, *x.type.shape))
        return values, arguments, heard

    def _weigh(self, free: np.ndarray, cavities: Sequence[np.ndarray]) -> tuple[list, Any, Any]:
        """Each port's values; the log density ``(states, K, events)``; and that of the cavities."""
        values, arguments, heard = self._arguments(free, cavities)
        (found,) = self._events.density(*self._values, *arguments)
        return values, found.reshape(-1, *free.shape[:2]), heard

    def messages(self, nodes: int | None = None) -> list[Any]:
        """What it sends to each port. An event whose law was not found repeats its last message."""
        cavities = self._cavities()

        def zoom(count: Any, was_found: Any, *_: Any) -> tuple[Any, ...]:
            root, (white, volumes) = self._around.root, self._grid(nodes or self._nodes, cavities)
            values, density, heard = self._weigh(self._free(white), cavities)
            logs = heard + volumes + (xp.zeros_like(density) if self._variational else density)
            logs = xp.where(logs < np.inf, logs, -np.inf)
            top = logs.max((0, 1))
            weights = xp.exp(logs - xp.where(top > -np.inf, top, 0))
            total = weights.sum((0, 1))
            weights /= xp.maximum(total, 1)
            self._around, miss = self._around.zoomed(arrays, white, weights.sum(0))
            self.log_scale = (top + xp.log(total)).sum() + xp.log(root.diagonal(0, 1, 2)).sum()
            # What nodes off their law get wrong adds up over all events that read one variable.
            is_found, is_close = miss < FAR, (miss ** (self._nodes / 2)).sum() < _MISS
            goes_on = ~(is_found.all() & (was_found.all() | is_close)) & (count < _ZOOMS)
            return goes_on, count + 1, is_found, total.all(), values, weights, density

        none_found = np.zeros(self._events.count, bool)
        _, is_found, has_mass, *found = repeat(zoom, 1, none_found, None, None, None, None)
        error = ImpossibleEvidence(f"The factor {self.name!r} leaves no possible state.")
        require(has_mass | (self._dimension > 0), error)
        self._trouble = 0
        sent = self._project(*found)
        for x in sent:
            is_found &= (x < np.inf).all(1) & (x > -np.inf).any(1)

        def restart() -> None:
            pairs = zip(self._around, self._start())
            self._around = NormalLaws(*(xp.where(is_found, x.T, y.T).T for x, y in pairs))
            self._trouble = choose(self._trouble > 0, self._trouble, choose(has_mass, 1, 2))

        when(~is_found.all(), restart)
        ports = self.ports + self.products
        return [xp.where(is_found[:, None], x, port.memory) for x, port in zip(sent, ports)]

    def _project(self, values: list, weights: np.ndarray, density: np.ndarray) -> list[np.ndarray]:
        joint, products = {}, list[np.ndarray]()
        if self._joint:
            centre, root = (x[:, self._normal_axes] for x in self._around)
            own, products = self._joint.messages(centre, root @ root.swapaxes(1, 2))
            joint = dict(zip(self._predictors, own))
        each = enumerate(values)
        return [
            joint[i] if i in joint else self._message(i, x, weights) for i, x in each
        ] + products

    def _message(self, position: int, value: np.ndarray, weights: np.ndarray) -> np.ndarray:
        port, axes = self.ports[position], self._axes[position]
        if axes.start == axes.stop:
            is_state = self._states[:, position, None] == np.arange(port.variables.size)
            tilted = xp.log(weights.sum(1).T @ is_state)
            return without_own(xp, tilted, port.cavity)
        if isinstance(port.variables, Field):
            mean, variance = self._around.centre[:, axes], (self._around.root[:, axes] ** 2).sum(-1)
        else:
            own = weights.sum(0)[..., None]
            mean = (own * value[0]).sum(0)
            variance = (own * (value[0] - mean) ** 2).sum(0)
        return port.variables.rules.project(mean, variance, port.cavity)[0]

    @property
    def _finer(self) -> int:
        can_double = self._dimension < 3 and self._cells(2 * self._nodes) < _MOST_CELLS / 2
        return self._nodes + (self._nodes if can_double else 2 + self._nodes // 8 * 2)

    def check(self, sent: list[Any]) -> Any:
        """Whether more nodes would change what it has just `sent`."""
        if self._dimension and not self._is_final:
            self.error = _difference(self.ports + self.products, sent, self.messages(self._finer))
        return self.error >= _FINE

    def refine(self) -> None:
        """If the `check` failed, split the nodes where the density bends sharply, or add more."""
        error, self.error = self.error, 0.0
        if not error >= _FINE:
            return
        for last in self._predictors if not (self._edges or self._is_normal) else ():
            self._is_rough = True
            if edges := self._breaks(last, self._cavities())[0]:
                self._edges = edges
                return
        self._nodes = nodes = self._finer
        self.cells, room = self._cells(nodes), max(_MOST_CELLS, 64 * self._events.count)
        self._is_final = 2 * nodes > _MOST_NODES or self._cells(2 * nodes) > room
        self.is_coarse = self._is_final and error > _COARSE


class Expected(Tilted):
    """The variational rule: the log density's mean under the beliefs about the other ports.

    That is projected on the statistics of the port's family, exactly so if it is conjugate.
    """

    _variational = True

    def _project(self, values: list, weights: np.ndarray, density: np.ndarray) -> list[np.ndarray]:
        density, sent = xp.where(weights > 0, density, 0), []
        self.log_scale = (weights * density).sum()
        for port, value in zip(self.ports, values):
            (own,) = port.variables.rules.statistics(value)
            own = xp.broadcast_to(own, (*weights.shape, own.shape[-1]))
            mean = xp.einsum("ske,skep->ep", weights, own)
            heard = xp.where(mean != 0, mean * port.memory, 0).sum()
            self.log_scale += port.variables.level(port) - heard
            if port.variables.family.kind.discrete:
                totals = xp.einsum("ske,skep->ep", xp.nan_to_num(weights * density), own)
                sent.append(xp.where(mean > 0, totals / mean, port.memory))
                continue
            covariance = xp.einsum("ske,skep,skeq->epq", weights, own - mean, own - mean)
            slopes = xp.einsum("ske,skep->ep", weights * density, own - mean)
            sent.append((inverse_of(covariance) @ slopes[..., None])[..., 0])
        self._trouble = choose(xp.isfinite(density).all(), 0, 3)
        return sent


def _merged(x: Any) -> Any:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _with_last(white: Any, last: Any) -> Any:
    """The nodes `white`, once for each of the values ``(J, K, events)`` on their last axis."""
    nodes = xp.broadcast_to(white, np.broadcast_shapes(white.shape, (*last.shape, 1))).copy()
    return _merged(arrays.put(nodes, (..., -1), last))


def _difference(ports: Sequence[Port], first: list, second: list) -> Any:
    """That of two sets of messages: the largest, or their total as a share of the messages'."""
    both = {own: xp.zeros((2, *own.memory.shape)) for own, _ in ports}
    for (own, links), x, y in zip(ports, first, second):
        both[own] = arrays.put(both[own], (slice(None), links), xp.stack([x - y, y]))
    units = ([abs(own.in_units(x)) for x in pair] for own, pair in both.items())
    return xp.array([[x.max(), x.sum() / (1 + size.sum())] for x, size in units]).max()


def _width(name: str, variables: Any) -> int:
    if variables.rules.place is None:
        raise refusal(name, f"a {variables.family.name} variable takes messages and rules only")
    return variables.family.event_size(variables.size) - variables.family.kind.event_ndim
