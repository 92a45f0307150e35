"""Validates and flattens the user's action masks, and enforces them outside the networks."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from acritic.errors import AcriticError
from acritic.spaces import mask_ops
from acritic.spaces.actions import ActionCodec
from acritic.spaces.serialisation import get_categories, iter_leaf_spaces
from acritic.utils.array_conversion import to_numeric_array

MASK_KEY = "action_mask"  # in a Dict observation or in `info`
MASK_METHOD = "action_masks"

MaskSource = Literal["key", "apart"]
"""Where a mask comes from: "key" is a key of the observation. "apart" is anywhere else: `info`,
the mask method, the `mask` argument of `act`, or separate columns of a dataset."""


class MaskCodec:
    """Reads and writes the action mask within raw observations, where 0 means valid.

    `acritic.preprocessing.features` gives the reason for this layout.

    Args:
        actions: The codec of the action space.
        components: The indices of the observation components that hold the mask.
        has_images: Whether raw observations are bytes, with four for each component.
    """

    def __init__(self, actions: ActionCodec, components: range, has_images: bool) -> None:
        self.actions = actions
        self.nvec = actions.nvec
        self.size = sum(actions.nvec)
        self.components = components
        item_size = 4 if has_images else 1
        self.columns = slice(item_size * components.start, item_size * components.stop)

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """Return the `[..., size]` boolean mask of `raw` observations, where true means valid."""
        return np.ascontiguousarray(raw[..., self.columns]).view(np.float32) == 0

    def replace_mask(self, raw: np.ndarray, mask: Any) -> np.ndarray:
        """Return a copy of the `raw` observation that holds `mask`, in any form that users give."""
        components = 1 - flatten_mask(mask, self.actions).astype(np.float32)
        raw = raw.copy()
        raw[..., self.columns] = components.view(raw.dtype)
        return raw

    def check_has_valid_action(self, raw: np.ndarray) -> None:
        """Raise `AcriticError` if the mask in `raw` leaves a discrete action no valid value."""
        has_valid = mask_ops.has_valid_action(self.decode(raw), self.nvec)
        if not has_valid.all():
            entry = f" for entry {np.argwhere(~has_valid)[0, -1]}" if len(self.nvec) > 1 else ""
            raise AcriticError(
                f"The action mask allows no action{entry}. Allow one that does nothing, or end "
                "the episode there."
            )

    def check_action_valid(self, raw: np.ndarray, action: np.ndarray) -> None:
        """Raise `AcriticError` if the mask in `raw` forbids the flat `action`."""
        if not mask_ops.is_action_valid(self.decode(raw), self.nvec, action).all():
            self.check_has_valid_action(raw)
            raise AcriticError(
                "The algorithm chose an action that the mask forbids. Sample it from the actor's "
                "distribution, or read the mask at `spec.mask_features`."
            )

    def resample_invalid_actions(
        self, raw: np.ndarray, action: np.ndarray, generator: np.random.Generator
    ) -> Any:
        """Return `action` with each entry that `raw`'s mask forbids drawn uniformly again."""
        valid = self.decode(raw)
        noise = 1 + generator.random(valid.shape)
        return mask_ops.resample_invalid_actions(valid, self.nvec, action, noise)


def flatten_mask(mask: Any, actions: ActionCodec) -> np.ndarray:
    """Return `mask` as a vector of 0 and 1, with an entry for each value of each discrete action.

    Args:
        mask: One array, or a tuple or dict with an array for each part of the action.
        actions: The codec of the action space.

    Raises:
        AcriticError: If `mask` has the wrong size, or values other than 0 and 1.
    """

    def convert_part(part: Any) -> np.ndarray:
        array = to_numeric_array(part)
        if array is None:
            raise AcriticError(f"The action mask must be booleans, or 0 and 1, not {mask!r:.80}.")
        return array

    flat = concatenate_mask(mask, actions, convert_part, np)
    if ((flat != 0) & (flat != 1)).any():
        raise AcriticError(f"The action mask must be 1 for valid and 0 for invalid, but is {flat}.")
    return flat


def concatenate_mask(mask: Any, actions: ActionCodec, to_array: Callable, xp: Any) -> Any:
    """Concatenate the parts of `mask` in the order of the action space, whatever its key order.

    Args:
        mask: One array, or a tuple or dict with an array for each part of the action.
        actions: The codec of the action space.
        to_array: Converts one part to an array of `xp`.
        xp: `numpy` or `jax.numpy`.

    Raises:
        AcriticError: If a part has the wrong size.
    """

    def iter_arrays(value: Any, space: Any, expected_size: int) -> Iterator[Any]:
        parts = _split_mask(value, space)
        if parts is None:
            array = xp.ravel(to_array(value))
            check_mask_size(array.size, expected_size, actions)
            yield array
            return
        for part, part_space, part_size in parts:
            if part_size:  # a continuous action has no mask
                yield from iter_arrays(part, part_space, part_size)

    return xp.concatenate(list(iter_arrays(mask, actions.space, sum(actions.nvec))))


def _split_mask(mask: Any, space: Any) -> list[tuple[Any, Any, int]] | None:
    """Return the value, space and size of each part of `mask`, or None if it is one array."""
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        return [
            (mask.get(key, ()), child, count_mask_entries(child)) for key, child in space.items()
        ]
    is_nested = isinstance(mask, list | tuple) and any(
        part is None or isinstance(part, list | tuple | Mapping) or np.ndim(part) for part in mask
    )
    if is_nested and isinstance(space, spaces.Tuple) and len(mask) == len(space):
        pairs = zip(mask, space, strict=True)
        return [(part, child, count_mask_entries(child)) for part, child in pairs]
    if is_nested and isinstance(space, spaces.MultiDiscrete) and space.shape == (len(mask),):
        return [(part, None, count) for part, count in zip(mask, space.nvec, strict=True)]
    return None


def count_mask_entries(space: Space) -> int:
    """Return the total number of values of the discrete actions in `space`."""
    return sum(
        int(get_categories(leaf_space)[0].sum())
        for _, leaf_space in iter_leaf_spaces(space)
        if not isinstance(leaf_space, spaces.Box)
    )


def check_mask_size(size: int, expected_size: int, actions: ActionCodec) -> None:
    """Raise `AcriticError` unless a mask of `actions`, or a part of one, has `expected_size`."""
    if size == expected_size:
        return
    message = (
        f"The action mask, or a part of it, has {size:,} entries, and {actions.space} needs "
        f"one for each value: {expected_size:,}."
    )
    if any(isinstance(part.codec.space, spaces.MultiBinary) for part in actions.parts):
        message += " A binary action has two: off, then on."
    raise AcriticError(
        f"{message} If it is not a mask of these actions, set action_masks to false."
    )


def check_mask_space(space: Space, actions: ActionCodec) -> None:
    """Raise `AcriticError` unless `space`, the observation's mask key, fits `actions`."""
    leaves = list(iter_leaf_spaces(space))
    size = sum(math.prod(leaf_space.shape) for _, leaf_space in leaves)
    check_mask_size(size, sum(actions.nvec), actions)
    if isinstance(space, spaces.Dict):
        action_keys = [part.path[:1] for part in actions.parts if part.codec.nvec]
        if [path[:1] for path, _ in leaves] != action_keys:
            raise AcriticError(
                f"The keys of {MASK_KEY} must be those of the discrete actions, in order."
            )
