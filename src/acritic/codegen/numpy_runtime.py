"""Run the NumPy part of a staged function. Workers import this module without importing JAX."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class ConstantSlot(NamedTuple):
    """A global array of the generated code, whose values JAX computes."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class NumpySource(NamedTuple):
    """The generated code of a staged function. It is hashable and can be pickled.

    Attributes:
        text: Defines `step(t, *arrays)`, where `t` indexes the steps whose constants are loaded.
        slots: The constants that `text` reads, in the order in which they are packed.
    """

    text: str
    slots: tuple[ConstantSlot, ...]


class NumpyFunction:
    """An executable `NumpySource`, with its own storage for the constants.

    Attributes:
        step: The generated function. Call `load_constants` before it.
        packed_constants: One flat array for each dtype name. The constants are views of these.
    """

    def __init__(self, source: NumpySource) -> None:
        self.source = source
        namespace = dict[str, Any](vars(np))
        if "erf(" in source.text:
            from scipy.special import erf

            namespace["erf"] = erf
        self.packed_constants: dict[str, np.ndarray] = {}
        for dtype in {slot.dtype for slot in source.slots}:
            slots = [slot for slot in source.slots if slot.dtype == dtype]
            ends = np.cumsum([math.prod(slot.shape) for slot in slots])
            packed = self.packed_constants[dtype] = np.zeros(ends[-1], dtype)
            for slot, view in zip(slots, np.split(packed, ends[:-1]), strict=True):
                namespace[slot.name] = view.reshape(slot.shape)
        exec(source.text, namespace)
        # JAX reports no floating-point errors, so NumPy must not either.
        self.step: Callable = np.errstate(all="ignore")(namespace["step"])

    def load_constants(self, packed_constants: Mapping[str, Any]) -> None:
        """Copy in the result of `StagedFunction.compute_constants`."""
        for dtype, values in packed_constants.items():
            self.packed_constants[dtype][:] = values
