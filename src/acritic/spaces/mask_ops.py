"""Array operations on action masks, for NumPy or JAX.

In every function, `nvec` is the number of values of each discrete action, `valid` is a boolean
mask of shape `[..., sum(nvec)]`, and `xp` is `numpy` or `jax.numpy`.
"""

import itertools
from typing import Any

import numpy as np

INVALID_LOGIT = -1e30
"""The logit or Q-value of an invalid action. With -∞, entropy and KL would compute 0 · ∞."""


def get_offsets(nvec: tuple[int, ...]) -> np.ndarray:
    """Return the index in a mask at which the values of each action begin."""
    return np.cumsum((0, *nvec[:-1]), dtype=np.int32)


def split_by_action(values: Any, nvec: tuple[int, ...]) -> list[Any]:
    """Split the last axis of `values` into one array for each discrete action."""
    limits = itertools.pairwise([0, *itertools.accumulate(nvec)])
    return [values[..., start:stop] for start, stop in limits]


def has_valid_action(valid: Any, nvec: tuple[int, ...], xp: Any = np) -> Any:
    """Return `[..., len(nvec)]` booleans: whether each action has at least one valid value."""
    return xp.stack([part.any(-1) for part in split_by_action(valid, nvec)], -1)


def is_action_valid(valid: Any, nvec: tuple[int, ...], action: Any, xp: Any = np) -> Any:
    """Return `[..., len(nvec)]` booleans: whether each discrete entry of `action` is valid."""
    indices = action[..., : len(nvec)].astype(np.int32) + get_offsets(nvec)
    return xp.take_along_axis(valid, indices, -1)


def resample_invalid_actions(
    valid: Any, nvec: tuple[int, ...], action: Any, noise: Any, xp: Any = np
) -> Any:
    """Return `action` with each invalid entry replaced by the valid value of largest `noise`.

    `noise` is positive, and has the shape of `valid`.
    """
    sampled = xp.stack([part.argmax(-1) for part in split_by_action(valid * noise, nvec)], -1)
    is_valid = is_action_valid(valid, nvec, action, xp)
    discrete = xp.where(is_valid, action[..., : len(nvec)], sampled)
    return xp.concatenate([discrete.astype(action.dtype), action[..., len(nvec) :]], -1)
