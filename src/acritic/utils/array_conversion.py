"""Converting the numeric values that environments and users pass in to NumPy arrays."""

import contextlib
from typing import Any

import numpy as np


def to_numeric_array(value: Any) -> np.ndarray | None:
    """Return `value` as a boolean, integer or float array, or None if it is not numeric.

    Besides what `np.asarray` accepts, `value` may be a tensor that has gradients or is on a GPU,
    a table's row of mixed numeric types, or a list that mixes scalars and one-element arrays.
    """
    with contextlib.suppress(TypeError, RuntimeError, ValueError):
        array = np.asarray(value)
        if array.dtype.kind not in "OV":
            return array if array.dtype.kind in "biuf" else None
        value = array
    # np.asarray raises for those tensors, and gives an object array for a table's row. Both have
    # `tolist`, so convert them one element at a time.
    if hasattr(value, "tolist"):
        value = value.tolist()
    with contextlib.suppress(TypeError, RuntimeError, ValueError):
        if not isinstance(value, list | tuple):
            return np.array(float(value))
        items = [item for item in map(to_numeric_array, value) if item is not None]
        if len(items) == len(value):
            is_ragged = len({item.shape for item in items}) > 1
            return np.array([item.item() for item in items] if is_ragged else items)
    return None
