"""Observed values in all the forms that people have them, as float arrays with NaN in the gaps."""

from typing import Any

from aeppl_sigma.backend.gaps import is_gap, parts_of
from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.errors import ModelError

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.type import TensorType


def as_data(variable: Variable, value: Any) -> Any:
    """The observed `value` of `variable`, as floats with NaN where an entry is missing.

    Parameters
    ----------
    value
        A number, an array, a masked array, nested lists, a Series or a DataFrame, in which NaN,
        None, ``pd.NA`` and masked entries are missing. Or a shared or symbolic variable.

    Returns
    -------
    ndarray or TensorVariable
        A tensor if `value` is shared or symbolic. An array may be `value` itself.

    Examples
    --------
    >>> as_data(at.random.poisson(2, size=3), [1, None, True])
    array([ 1., nan,  1.])
    """
    if not isinstance(getattr(variable, "type", None), TensorType):
        raise ModelError(
            f"The keys of `realized` must be the model's random variables, but one is {variable!r}."
        )
    if isinstance(value, Constant):
        value = value.data
    if isinstance(value, Variable):
        data = as_float(at.as_tensor_variable(value))
    else:
        try:
            data = as_floats(value)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The data of {_label(variable)} must be a rectangular array of numbers, with NaN "
                f"or None in the gaps: {error}."
            ) from error
    if data.ndim != variable.ndim:
        raise ModelError(
            f"{_label(variable)} has {variable.ndim} axes, but its data have {data.ndim}. "
            "Give the variable the shape of its data, with `size=`."
        )
    return data


def _label(variable: Variable) -> str:
    return repr(variable.name) if variable.name else "an unnamed variable"


def as_floats(value: Any, dtype: Any = None) -> np.ndarray:
    """`value` as an array, with NaN for None, ``pd.NA`` and masked entries."""
    dtype = dtype or float_dtype()
    if isinstance(value, np.ma.MaskedArray):
        data, known = np.full(value.shape, np.nan, dtype), ~np.ma.getmaskarray(value)
        data[known] = as_floats(value.data[known], dtype)
        return data
    if isinstance(value, (list, tuple)) and any(map(np.ma.isMaskedArray, parts_of(value))):
        return np.array([as_floats(item, dtype) for item in value])
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array.astype(dtype, copy=False)
    if array.dtype != object:
        raise TypeError(f"got the dtype {array.dtype}")
    if any(isinstance(item, (str, bytes)) for item in array.flat):
        raise TypeError("got text")
    entries = [np.nan if is_gap(item) else float(item) for item in array.flat]
    return np.array(entries, dtype).reshape(array.shape)
