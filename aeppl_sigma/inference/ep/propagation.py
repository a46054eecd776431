"""Sweeps in which all factors send new messages at once."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.approximate.result import Link, Report
from aeppl_sigma.inference.approximate.sweeps import Sweeping, Sweeps
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.loops import advance, arrays, choose, repeat, when, xp
from aeppl_sigma.inference.ep.events import refusal
from aeppl_sigma.inference.ep.field import Field
from aeppl_sigma.inference.ep.solvers import Joint
from aeppl_sigma.inference.ep.tilted import Tilted
from aeppl_sigma.inference.ep.variables import Plate, Port
from aeppl_sigma.messages import Message
from aeppl_sigma.messages.message import natural_message
from aeppl_sigma.ops.loopy import without_own

import numpy as np

_ROUND, _PROGRESS, _MOST_SWEEPS = 100, 0.9, 100_000
"""A run gives up when so many undamped sweeps leave more than this share of the residual."""

_HISTORY, _NEAR = 6, 0.5
"""Below this residual, a step is extrapolated from so many before it (Anderson's mixing)."""

_SETTLED, _REFINE_EVERY = 1e-3, 25
"""The quadrature is checked when the residual first falls this far, and after so many sweeps."""

_OVERSHOOT = 3
"""A step is shortened if the slope at its end would lose more log density than this over it."""

_TRUST = 2
"""The most that one step may change the log or the logit of a bounded latent."""

FIELD = "linear predictors"


class Propagation:
    """The state of one run. A factor is anything with the attributes and `messages` of `Tilted`.

    Parameters
    ----------
    bounded
        The unknowns of the field that are logs or logits.
    variational
        Whether the factors send variational messages. Then no step may lower the bound.
    """

    moving = "_sent", "_history", "_length", "_best", "_share", "_residuals", "_count", "_checked"

    def __init__(
        self,
        method: Sweeping,
        field: Field,
        plates: Iterable[Plate],
        factors: Sequence[Any],
        bounded: Sequence[int] = (),
        variational: bool = False,
    ) -> None:
        self.field, self.variables, self.factors = field, [field, *plates], factors
        self._method, self._bounded, self._variational = method, np.array(bounded, int), variational
        self._quadratures = [factor for factor in factors if isinstance(factor, Tilted)]
        self._most = _MOST_SWEEPS if method.sweeps is None else method.sweeps
        self._residuals, self._count = np.zeros(self._most + 1), 0
        self._best, self._share, self._checked = np.inf, 1.0, np.False_

    def run(self, device: str, beliefs: Any, log_constant: float, is_warm: bool = False) -> Report:
        """Sweep to the end. `beliefs` gives the message of each normal latent, by name.

        A start that `is_warm` is refused if the posterior may have other modes than its own.
        """
        method, name = self._method, type(self._method).__name__
        with np.errstate(all="ignore"), Progress("sweeps", method.sweeps) as self._progress:
            if not self._store([each.memory for each in self.variables]):
                raise ModelError("The normal variables have no proper law. Give each a prior.")
            for factor in self._quadratures:
                factor.prepare()
                if is_warm and not factor.is_log_concave():
                    raise refusal(factor.name, "old messages could hold it at an old mode")
            holders, is_due = [self, *self.variables, *self.factors], False
            # More nodes change the shapes of a program, so they begin a new stage.
            while is_due := Host(device).run_on(holders, partial(self._stage, np.bool_(is_due))):
                for factor in self._quadratures:
                    factor.refine()
                    if factor.is_coarse and method.sweeps is None:
                        raise refusal(factor.name, str(factor.trouble), name)
        residuals, failure = self._residuals[: self._count].copy(), None
        converged = bool(len(residuals) and residuals[-1] <= method.epsilon)
        if not converged and method.sweeps is None:
            failure = (
                f"{name} did not converge. After {len(residuals)} sweeps a link still changes by "
                f"{residuals[-1]:.3g}, above epsilon={method.epsilon:g}, and the change has "
                f"stopped falling. Try more damping than {method.damping:g} or Auto(), or accept "
                f"a fixed number with {name}(sweeps=n)."
            )
        for factor in (factor for factor in self.factors if factor.trouble):
            if method.sweeps is None and not failure:
                raise refusal(factor.name, factor.trouble, name)
            converged = False
            failure = failure and f"{failure} As for {factor.name!r}, {factor.trouble}."
        cells = sum(factor.cells for factor in self.factors)
        ports = [(factor.name, list(map(_frozen, factor.ports))) for factor in self.factors]
        sweeps = Sweeps(residuals, method.epsilon, converged, failure)
        log_evidence = log_constant + float(self._log_evidence())
        return Report(sweeps, log_evidence, partial(_links, ports, beliefs), cells, 48 * cells)

    def _stage(self, is_due: Any) -> Any:
        """Sweep until the end, or until a quadrature needs more nodes: then True.

        If it `is_due`, they are checked first.
        """
        size = sum(each.memory.size for each in self.variables)
        self._sent, self._length = self._targets(), 0
        self._history = xp.zeros((_HISTORY, size)), xp.zeros((_HISTORY, size))

        def turn(is_due: Any, is_open: Any) -> tuple[Any, ...]:
            is_coarse = when(is_due, self._check, np.False_)
            is_due, is_open = when(is_open & ~is_coarse, self._sweep, (is_coarse, np.False_))
            return ~is_coarse & (is_due | is_open), is_due, is_open

        return repeat(turn, is_due, xp.less(self._count, self._most))[0]

    def _check(self) -> Any:
        """Whether more nodes would change a message. Then the last sweep does not end the run."""
        sent, is_coarse = dict(zip(self.variables, self._sent)), np.False_
        for factor in self._quadratures:
            ports = factor.ports + factor.products
            is_coarse |= factor.check([sent[own][links] for own, links in ports])
        last = xp.maximum(self._residuals[self._count - 1], is_coarse * 2 * self._method.epsilon)
        self._residuals = arrays.put(self._residuals, self._count - 1, last)
        return is_coarse

    def _log_evidence(self) -> Any:
        return sum(x.log_partition for x in self.variables) + sum(x.log_scale for x in self.factors)

    def _targets(self) -> list[Any]:
        targets = {each: xp.empty_like(each.memory) for each in self.variables}
        for factor in self.factors:
            for (own, links), message in zip([*factor.ports, *factor.products], factor.messages()):
                targets[own] = arrays.put(targets[own], links, message)
        return list(targets.values())

    def _store(self, memories: Sequence[Any]) -> Any:
        """Write the links. False if the beliefs would be improper."""
        for each, memory in zip(self.variables, memories):
            each.memory = memory
        return xp.array([each.multiply() for each in self.variables]).all()

    def _in_units(self, news: Sequence[Any], olds: Sequence[Any]) -> Any:
        changes = (xp.where(new == old, 0, new - old) for new, old in zip(news, olds))
        return _flat([each.in_units(change) for each, change in zip(self.variables, changes)])

    def _sweep(self) -> tuple[Any, Any]:
        """Take a step. Gives whether the quadratures are due for a check, and whether to go on."""
        method, before = self._method, [each.beliefs for each in self.variables]
        changes = self._in_units(self._sent, [each.memory for each in self.variables])
        share = choose(self._count > 0, xp.minimum(4 * self._share, 1 - method.damping), 1.0)
        has_moved = self._step(changes, share)
        # Many weak messages may each change little, and yet together move a belief.
        moved = self._in_units([each.beliefs for each in self.variables], before)
        residual = choose(has_moved, xp.maximum(_largest(changes), _largest(moved)), np.nan)
        reach = 1 + _largest(self.field.mean / xp.sqrt(self.field.variance))
        rounding = xp.minimum(reach * max(1e-11, 300 * np.finfo(float_dtype()).eps), _SETTLED)
        residual = choose(residual < rounding, xp.minimum(residual, method.epsilon), residual)
        self._residuals = arrays.put(self._residuals, self._count, residual)
        self._count = count = xp.add(self._count, 1)
        advance(self._progress)
        is_due = (residual <= max(_SETTLED, method.epsilon)) & ~self._checked
        self._checked |= is_due
        is_due |= (count % _REFINE_EVERY == 0) & (residual < _NEAR)
        is_open, length = count < self._most, int(_ROUND / (1 - method.damping))
        if method.sweeps is None:
            is_open &= residual > method.epsilon
        if method.sweeps is None and 2 * length <= self._most:

            def has_stalled() -> Any:
                recent = arrays.slice(self._residuals, 0, count - 2 * length, 2 * length)
                before, now = xp.median(recent.reshape(2, -1), 1)
                return ~(now < _PROGRESS * before)

            is_open &= ~when((count % length == 0) & (count > length), has_stalled, np.False_)
        return is_due, is_open

    def _step(self, changes: Any, share: Any) -> Any:
        """Move the links by up to this `share` of the way to the new messages, and get newer ones.

        False if even the shortest step leaves no proper belief.
        """
        field, targets, olds = self.field, self._sent, [each.memory for each in self.variables]
        mean, slope, logs = field.mean, self._slope(), field.solution.mean[self._bounded]
        residual, bound = _largest(changes), self._log_evidence()

        def damped(share: Any) -> list[Any]:
            mixed = [(1 - share) * y + share * x for x, y in zip(targets, olds)]
            return choose(share == 1, targets, choose(share == 0, olds, mixed))

        def is_short_enough() -> Any:
            self._sent, shift = self._targets(), field.mean - mean
            overshoots = self._slope() @ shift < -xp.maximum(abs(slope @ shift) / 2, _OVERSHOOT)
            if self._variational and isinstance(field.solver, Joint):
                # Near the fixed point, a plain step changes the bound by less than quadrature errs.
                must_rise = (self._length > 1) | (residual > 10 * _SETTLED)
                overshoots |= must_rise & (self._log_evidence() < bound - 1e-12 * abs(bound))
            return ~overshoots

        def attempt(share: Any) -> tuple[Any, Any]:
            is_mixed, is_last = self._length > 1, xp.less_equal(share, 1e-9)
            is_proper = self._store(when(is_mixed, partial(self._mixed, changes), damped(share)))
            is_far = _largest(field.solution.mean[self._bounded] - logs) > _TRUST
            is_taken = when(is_proper & (~is_far | is_last), is_short_enough, np.False_)
            is_taken |= is_proper & is_last | (share == 0)
            self._length = choose(is_taken, self._length, 0)
            shorter = choose(share > 3e-12, share / 3, 0.0)
            return ~is_taken, choose(is_taken | is_mixed, share, shorter)

        is_near = (residual > 0) & (residual < xp.minimum(_NEAR, 4 * self._best))
        length, new = choose(is_near, self._length, 0), _flat(damped(xp.minimum(2 * share, 1)))
        pairs = zip(self._history, (changes, new))
        self._history = tuple(arrays.put(x, length % _HISTORY, y) for x, y in pairs)
        self._length = length + 1
        self._best = choose(length == 0, residual, xp.minimum(residual, self._best))
        (share,) = repeat(attempt, share)
        self._share = choose(share > 0, share, self._share)
        return share > 0

    def _slope(self) -> Any:
        """What the new messages add to the slope of the log density, at each predictor's mean."""
        return self.field.gradient(self._sent[0] - self.field.memory)

    def _mixed(self, latest: Any) -> list[Any]:
        """The mixture of the last steps whose residuals cancel best."""
        (changes, steps), is_kept = self._history, (np.arange(_HISTORY) < self._length)[:, None]
        gaps, last = xp.where(is_kept, changes - latest, 0), steps[(self._length - 1) % _HISTORY]
        weights = xp.linalg.pinv(gaps @ gaps.T, 1e-12, hermitian=True) @ (gaps @ latest)
        mixed = last - weights @ xp.where(is_kept & xp.isfinite(moves := steps - last), moves, 0)
        ends = np.cumsum([each.memory.size for each in self.variables])
        return [x.reshape(v.memory.shape) for x, v in zip(xp.split(mixed, ends), self.variables)]


def _largest(x: Any) -> Any:
    return abs(x).max(initial=0)


def _flat(parts: Sequence[Any]) -> Any:
    return xp.concatenate([x.ravel() for x in parts])


def _frozen(port: Port) -> tuple[Any, ...]:
    """The name of the plate or None; its family; what it is sent; its belief; the entries read."""
    own = port.variables
    if isinstance(own, Field):
        return None, "normal", port.memory, port.belief, None
    assert isinstance(own, Plate)
    return own.name, own.family.name, port.memory, own.totals, own.entries[port.links]


def _links(factors: Sequence[tuple[str, list]], beliefs: Any) -> Iterator[Link]:
    """Each predictor is a variable, between its factor and one factor for all normal densities."""
    for name, belief in beliefs().items():
        yield Link(name, FIELD, belief, Message.identity())
    for factor, ports in factors:
        shared: dict[str, Any] = {}
        for position, (name, family, sent, belief, entries) in enumerate(ports):
            if name is None:
                name = f"predictor {position + 1} of {factor}"
                yield Link(
                    name, FIELD, *(natural_message(family, x) for x in (belief - sent, sent))
                )
            else:
                sent = arrays.sum_at(len(belief), entries, sent)
            shared[name] = family, sent + shared.get(name, (0, 0))[1], belief
        for name, (family, sent, belief) in shared.items():
            with np.errstate(invalid="ignore"):
                both = sent, without_own(np, belief, sent)
            yield Link(name, factor, *(natural_message(family, x) for x in both))
