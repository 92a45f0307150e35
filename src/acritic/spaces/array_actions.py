"""Converts between flat actions and the members of one Box or discrete space."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from acritic.errors import AcriticError
from acritic.spaces.serialisation import get_categories, get_flat_bounds
from acritic.utils.array_conversion import to_numeric_array

MAX_ACTION_SIZE = 2**20
MAX_EXACT_INTEGER = 2.0**53  # in float64
INFINITE_FLOAT_BOUND = 1e30  # a bound of this magnitude stands for no bound


class ArrayActionCodec:
    """The codec of one array space.

    A continuous entry `a` decodes to `centre + radius · a`, clipped to the bounds. A discrete
    entry decodes to `start + index`.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary space.

    Raises:
        AcriticError: If `space` is empty or too large, or its bounds are out of range.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.shape = space.shape or ()
        self.size = math.prod(self.shape)
        self.dtype: np.dtype = np.dtype(space.dtype)
        self.nvec: tuple[int, ...] = ()
        self.bounded: tuple[bool, ...] = ()
        if not 0 < self.size <= MAX_ACTION_SIZE:
            raise AcriticError(
                f"The action space has shape {self.shape}, and must hold from 1 to "
                f"{MAX_ACTION_SIZE:,} numbers."
            )
        if isinstance(space, spaces.Box):
            self._init_scaling(space)
        else:
            counts, self.starts = get_categories(space)
            self.nvec = tuple(counts.tolist())

    def _init_scaling(self, space: spaces.Box) -> None:
        self.is_integer = self.dtype.kind != "f"
        low, high = (bound.astype(np.float64) for bound in get_flat_bounds(space))
        # Users write the limits of a 32-bit or wider dtype to mean that there is no bound.
        infinity = MAX_EXACT_INTEGER if self.is_integer else INFINITE_FLOAT_BOUND
        if (low > infinity).any() or (high < -infinity).any():
            raise AcriticError(
                f"The actions of {space} are too large. Keep within ±{infinity:.0e}."
            )
        if self.is_integer and self.dtype.itemsize == 4:
            infinity = np.iinfo(self.dtype).max
        has_low, has_high = low > -infinity, high < infinity
        is_bounded = has_low & has_high
        self.bounded = tuple(is_bounded.tolist())
        max_value = MAX_EXACT_INTEGER if self.is_integer else float(np.finfo(self.dtype).max)
        self.low, self.high = np.maximum(low, -max_value), np.minimum(high, max_value)
        # With one bound, 0 decodes to one unit inside it, so that few samples are clipped.
        low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
        self.centre = (low + high) / 2
        self.radius = (high - low) / 2
        if self.is_integer:
            # Half a unit more on each side gives every integer an equal part of [-1, 1].
            self.radius += np.where(is_bounded, 0.5, 0)

    def decode(self, action: Any, xp: Any = np) -> Any:
        """Return `[..., size]` flat actions as `[..., *shape]` members of the space, using `xp`."""
        if self.nvec:
            value = action.astype("i4") + self.starts
        else:
            value = self.centre + self.radius * action
            if self.is_integer:
                value = xp.round(value)
            low, high = (self.low, self.high) if xp is np else self._get_float32_bounds()
            value = xp.minimum(xp.maximum(value, low), high)
        # JAX has no 64-bit dtypes by default.
        dtype = self.dtype if xp is np or self.dtype.itemsize < 8 else f"{self.dtype.kind}4"
        return value.astype(dtype).reshape(action.shape[:-1] + self.shape)

    def decode_to_list(self, action: np.ndarray) -> list[Any]:
        """Return `[env_count, size]` flat actions as the argument of each environment's `step`."""
        decoded = self.decode(action)
        if self.shape == () and not self.nvec:  # a member of a Box is an array, even if 0-d
            return [np.array(value) for value in decoded]
        return list(decoded)

    def encode(self, action: Any) -> np.ndarray:
        """Return the flat form of `action`, which is one member of the space.

        Raises:
            AcriticError: If `action` has the wrong size or is an invalid category.
        """
        array = to_numeric_array(action)
        flat = np.ravel(() if array is None else array)
        if flat.size != self.size:
            raise AcriticError(
                f"The action {action!r} is not in {self.space}. "
                "Give one number for each entry of the space."
            )
        if not self.nvec:
            return self.normalise_values(flat)
        index = flat - self.starts
        if not ((index >= 0) & (index < self.nvec) & (index % 1 == 0)).all():
            raise AcriticError(
                f"The action {action!r} is not in {self.space}. "
                "Give an integer within its range for each entry."
            )
        return index.astype(np.int32)

    def normalise_values(self, values: np.ndarray) -> np.ndarray:
        """Return `[..., size]` continuous `values` as float32, with their bounds at ±1."""
        return ((values - self.centre) / np.where(self.radius > 0, self.radius, 1)).astype("f4")

    def _get_float32_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds rounded inwards, since JAX computes in float32."""
        max_value = 2.0**31 - 128 if self.is_integer else float(np.finfo(np.float32).max)
        low, high = (
            np.clip(bound, -max_value, max_value).astype("f4") for bound in (self.low, self.high)
        )
        low = np.where(low < self.low, np.nextafter(low, high), low)
        return low, np.where(high > self.high, np.nextafter(high, low), high)
