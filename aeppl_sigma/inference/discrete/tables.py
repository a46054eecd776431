"""The present values of a factor graph's tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import evaluate, leaf_value
from aeppl_sigma.backend.gaps import require_no_gaps
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import Factor
from aeppl_sigma.graph.validation import check_log_values

import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.tensor.random.type import RandomType
from aesara.tensor.type import TensorType


def _as_value_of(variable: Variable, value: Any) -> np.ndarray:
    require_no_gaps(variable, value)
    try:
        inexact = variable.dtype.startswith("float")
        return variable.type.filter(np.asarray(value), allow_downcast=inexact)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The input {variable} needs a value of type {variable.type}.") from error


def values_at(tensors: Sequence[Variable], inputs: Mapping | None) -> list[np.ndarray]:
    """Evaluate `tensors`, given a value for each free input, by variable or by name."""
    inputs = inputs or {}
    known = {}
    for leaf in leaves(tensors, inputs):
        key = leaf if leaf in inputs else leaf.name
        if key in inputs:
            known[leaf] = _as_value_of(leaf, inputs[key])
        elif isinstance(leaf.type, RandomType):
            raise ModelError(
                "A table of the factor graph depends on a random variable. Give it a value in "
                "`inputs=`, or use `log_evidence` as a potential of the model that it belongs to."
            )
        elif not isinstance(leaf, (Constant, SharedVariable)):
            raise ModelError(f"The input {leaf} has no value. Give one in `inputs=`.")
        elif leaf not in tensors and isinstance(leaf.type, TensorType):
            require_no_gaps(leaf, leaf_value(leaf))
    return [np.asarray(value) for value in evaluate(tensors, known)]


def factor_values(factors: Sequence[Factor], inputs: Mapping | None) -> list[Any]:
    """For each factor, its checked log values ``(count or 1, *sizes)``, or None if it has none."""
    values: list[Any] = [factor.log_values for factor in factors]
    symbolic = [i for i, x in enumerate(values) if isinstance(x, Variable)]
    for i, array in zip(symbolic, values_at([values[i] for i in symbolic], inputs)):
        check_log_values(factors[i].name, array)
        sizes = [slot.block.size for slot in factors[i].slots]
        # A copy, so that a later change to a shared variable leaves old posteriors alone.
        values[i] = np.array(np.broadcast_to(array, (len(array), *sizes)), float, order="C")
    return values
