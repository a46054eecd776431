"""From an Op to its law."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.shapes import length
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.laws.base import Law
from aeppl_sigma.model.laws.categorical import Categorical, Choice, PointMass
from aeppl_sigma.model.laws.family import FAMILIES
from aeppl_sigma.model.laws.foreign import Foreign
from aeppl_sigma.model.laws.patterns import is_scalar

import aesara.tensor as at
import numpy as np
from aeppl.dists import DiracDelta
from aeppl.logprob import _logprob
from aesara.graph.basic import Constant
from aesara.tensor.random.basic import ChoiceRV
from aesara.tensor.random.op import RandomVariable
from aesara.tensor.type_other import NoneTypeT


@singledispatch
def law_of(op: Any, params: Sequence[Any]) -> Law:
    """The law of what `op` draws.

    Parameters
    ----------
    op : RandomVariable or DiracDelta
    params : sequence of TensorVariable
        Its inputs after the generator, the size and the dtype.

    Examples
    --------
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> law = law_of(at.random.bernoulli, [0.25])
    >>> float(np.exp(value_of(law.log_density(0))))
    0.75
    """
    if isinstance(op, RandomVariable):
        for kind in type(op).__mro__:
            if kind in FAMILIES:
                return FAMILIES[kind](*params)
            # aeppl's transformed subclasses score another value, but draw what their parent does.
            if kind in _logprob.registry and kind is not object and "transform" not in vars(kind):
                return Foreign(op, *params)
    raise ModelError(
        f"{getattr(op, 'name', None) or op} has no known density. Build the variable from other "
        "distributions, or register one with `aeppl.logprob._logprob`."
    )


@law_of.register
def _dirac_delta(op: DiracDelta, params: Sequence[Any]) -> Law:
    return PointMass(*params)


@law_of.register
def _choice(op: ChoiceRV, params: Sequence[Any]) -> Law:
    states, p, replace = params
    if states.ndim != 1 or not is_scalar(replace, True):
        raise ModelError(
            "`choice` has a density only with replacement, from a vector. "
            "Index the array with a categorical variable instead."
        )
    if isinstance(p.type, NoneTypeT):
        p = at.ones_like(as_float(states)) / as_float(length(states, -1))
    if isinstance(states, Constant) and np.array_equal(states.data, np.arange(len(states.data))):
        return Categorical(p)
    return Choice(states, p)
