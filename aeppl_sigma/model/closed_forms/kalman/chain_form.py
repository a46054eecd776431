"""Sorting the equations of a Gaussian part into a chain's start, its moves and its data."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.kalman.timeline import (
    STATIC,
    Alignment,
    Block,
    NotAChain,
    StateSlots,
    Timeline,
)
from aeppl_sigma.model.closed_forms.tracing import Tracer

import numpy as np


@dataclass(frozen=True, eq=False)
class Timed(Block):
    """An equation with time as its first axis, which starts at time `first`."""

    equation: Equation
    first: int


class ChainForm:
    """Equations as a state-space model, given those that are `moving`. It may raise `NotAChain`.

    Step 0 holds the initial states and the static latents, and step t + 1 the states of time t.

    Attributes
    ----------
    gaps
        The columns in the gaps of the data. A mask takes their place.
    """

    def __init__(
        self, tracer: Tracer, equations: Sequence[Equation], moving: Sequence[Equation]
    ) -> None:
        own = {e: tracer.columns[e.site.latent] for e in equations if _is_unknown(e, tracer)}
        self.timeline = timeline = Timeline(tracer.n, [own[equation] for equation in moving])
        self.steps = timeline.length + 1
        self.moves = [self._timed(e, Alignment(0, 0), timeline.series[own[e][0]]) for e in moving]
        self.starts = [
            self._timed(e, Alignment(None, STATIC), timeline.series[own[e]])
            for e in own
            if e not in moving
        ]
        observed = [equation for equation in equations if equation not in own]
        self.gaps = _columns([equation.value for equation in observed])
        if len(self.gaps) and np.isin(self.gaps, _columns([e.mean for e in equations])).any():
            raise NotAChain
        self.data: list[Timed] = []
        taken = timeline.n_series
        for equation in observed:
            timed = self._timed(_masked(equation), timeline.align(equation.mean))
            self.data.append(replace(timed, nodes=taken + timed.nodes))
            taken += len(self.data[-1].nodes)
        self.state = StateSlots(timeline, self.moves, self.starts, self.data)

    def _timed(self, equation: Equation, along: Alignment, nodes: Any = None) -> Timed:
        shape = equation.value.shape
        event = shape[-1:] if equation.is_vector else ()
        if event and along.axis == len(shape) - 1:
            raise NotAChain
        equation = replace(
            equation,
            value=along.affine(equation.value),
            mean=along.affine(equation.mean),
            noise=along.affine(Affine.known(equation.noise).broadcast(shape + event)).offset,
            mask=along.array(equation.mask, False),
        )
        nodes = tn.numbers(equation.value.shape[1:]) if nodes is None else nodes
        readings = self.timeline.readings(equation.mean, along.first)
        return Timed(np.ravel(nodes), readings, math.prod(event), equation, along.first)

    def positions(self, columns: np.ndarray) -> np.ndarray:
        """The flat position of each column among the states of all sequences and steps."""
        sequences, slots = np.divmod(self.state.homes[columns], self.state.d)
        return (sequences * self.steps + self.timeline.times[columns] + 1) * self.state.d + slots


def chain_form(tracer: Tracer, equations: Sequence[Equation]) -> ChainForm | None:
    """The equations as a state-space model, if they are one."""
    unknown = [equation for equation in equations if _is_unknown(equation, tracer)]
    chains = [equation for equation in unknown if equation.site.time_axis == 0]
    plates = [equation for equation in unknown if equation.value.ndim > equation.is_vector]
    if not chains and any(equation.is_constraint for equation in equations):
        # Independent noise is a series too, if data read it at fixed lags, as in a moving average.
        longest = max((equation.value.shape[0] for equation in plates), default=0)
        chains = [equation for equation in plates if equation.value.shape[0] == longest]
    lengths = {equation.value.shape[0] for equation in chains}
    if len(lengths) != 1 or tracer.log_jacobian or len(unknown) == len(equations):
        return None
    # A latent as long as the chain is a series too, unless that length is a coincidence.
    aligned = [equation for equation in plates if equation.value.shape[0] in lengths]
    for moving in [chains] if aligned == chains else [aligned, chains]:
        with suppress(NotAChain):
            return ChainForm(tracer, equations, moving)
    return None


def _is_unknown(equation: Equation, tracer: Tracer) -> bool:
    return equation.site.latent in tracer.columns and not equation.site.observed


def _columns(expressions: Sequence[Affine]) -> np.ndarray:
    return np.concatenate([x.columns() for x in expressions])


def _masked(equation: Equation) -> Equation:
    """The equation with a mask in place of the unknowns in the gaps of its data."""
    if not equation.value.pieces:
        return equation
    if not equation.site.observed:
        raise NotAChain
    gaps = (equation.value.merged().columns != ABSENT).any(-1)
    return replace(equation, value=replace(equation.value, pieces=()), mask=equation.mask & ~gaps)
