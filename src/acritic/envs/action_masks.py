"""Reads an action mask that an environment gives in `info` or through a method."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from acritic.errors import AcriticError
from acritic.spaces.masks import MASK_KEY, MASK_METHOD
from acritic.spaces.observations import ObservationCodec


def find_method(env: Any, name: str) -> Callable | None:
    """Return the outermost method called `name` of `env` and the layers that it wraps, or None."""
    while env is not None:
        if callable(method := getattr(env, name, None)):
            return method
        env = getattr(env, "env", None)
    return None


def has_mask_in_info(info: Any) -> bool:
    """Return whether the `info` of a reset or a step holds an action mask."""
    return isinstance(info, Mapping) and info.get(MASK_KEY) is not None


def flatten_with_mask(
    observations: ObservationCodec,
    obs: Any,
    method: Callable | None,
    info: Any,
    terminated: bool = False,
    truncated: bool = False,
) -> np.ndarray:
    """Return the raw observation of `obs` and its action mask.

    No action follows an episode's last observation, so that one may come without a mask. Every
    action then counts as valid.

    Args:
        observations: A codec that takes a separate mask.
        obs: The observation.
        method: The environment's mask method, which takes precedence over `info`, or None.
        info: The `info` that came with `obs`.
        terminated: Whether `obs` is terminal.
        truncated: Whether the episode was truncated at `obs`.

    Raises:
        AcriticError: If the episode continues and there is no mask.
    """
    assert observations.mask
    if not terminated and (method or has_mask_in_info(info)):
        return observations.flatten(obs, method() if method else info[MASK_KEY])
    if terminated or truncated:
        return observations.flatten(obs, np.ones(observations.mask.size, bool))
    raise AcriticError(
        "The policy needs an action mask, and the environment gave none. Put it in "
        f"info[{MASK_KEY!r}] at every reset and step, or define a method {MASK_METHOD}()."
    )
