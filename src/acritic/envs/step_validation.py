"""Validating what `reset` and `step` return, and converting it to Python's scalar types."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from acritic.errors import AcriticError
from acritic.utils.array_conversion import to_numeric_array

MAX_INFO_KEYS = 100  # the number of keys of `info` that are logged
PRIORITY_INFO_KEYS = "cost", "is_success", "success"  # `limit_info` never drops these
MAX_INFO_DEPTH = 3  # the levels of nested dicts that are read


def read_reset_obs(result: Any) -> Any:
    """Return the observation in the `result` of a reset.

    Raises:
        AcriticError: If `result` isn't a tuple of an observation and a dict.
    """
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise AcriticError(
            f"The environment's reset returned {result!r:.80}, where Gymnasium expects two "
            "values: observation, info. Return obs, {}."
        )
    return result[0]


def validate_step_result(result: Any) -> tuple:
    """Return the `result` of a step as a tuple.

    Raises:
        AcriticError: If it isn't a sequence of five values.
    """
    if type(result) is tuple and len(result) == 5:  # much faster than the test for a Sequence
        return result
    if isinstance(result, Sequence) and len(result) == 5:
        return tuple(result)
    actual = f"{len(result)} values" if isinstance(result, Sequence) else f"{result!r:.80}"
    raise AcriticError(
        f"The environment's step returned {actual}, where Gymnasium expects 5: observation, "
        "reward, terminated, truncated, info. Return Gym's old `done` as terminated, or as "
        "truncated at a time limit."
    )


def read_reward(reward: Any) -> float:
    """Return `reward`, which may be an array or a tensor with one element, as a float.

    Raises:
        AcriticError: If it isn't exactly one number.
    """
    if isinstance(reward, float):
        return reward
    array = to_numeric_array(reward)
    if array is None or array.size != 1:
        actual = f"is {reward!r:.80}" if array is None else f"has shape {array.shape}"
        raise AcriticError(
            f"The environment's reward {actual}, where one number is expected. Return a float."
        )
    return float(array.item())


def read_flag(value: Any, name: str) -> bool:
    """Return `value`, which may be an array or a tensor with one element, as a bool. None is false.

    Raises:
        AcriticError: If it isn't exactly one number. The message calls it `name`.
    """
    if value is False or value is True:
        return value
    array = to_numeric_array(False if value is None else value)
    if array is None or array.size != 1:
        raise AcriticError(
            f"The environment's {name} is {value!r:.80}, not True or False. Return a single bool."
        )
    return bool(array.item())


def read_info_scalars(info: Any, prefix: str = "") -> dict[str, float]:
    """Return the finite scalars in `info`, with `prefix` and nested keys joined by dots."""
    scalars: dict[str, float] = {}
    if not isinstance(info, Mapping):
        return scalars
    for key, value in info.items():
        if isinstance(value, Mapping):
            if prefix.count(".") < MAX_INFO_DEPTH:
                scalars |= read_info_scalars(value, f"{prefix}{key}.")
        elif math.isfinite(scalar := _to_float(value)):
            scalars[f"{prefix}{key}"] = scalar
    return scalars


def limit_info(scalars: Mapping[str, Any]) -> dict[str, Any]:
    """Keep `MAX_INFO_KEYS` entries, in their order: `PRIORITY_INFO_KEYS`, then the earliest."""
    kept_keys = sorted(scalars, key=lambda key: key not in PRIORITY_INFO_KEYS)[:MAX_INFO_KEYS]
    return {key: value for key, value in scalars.items() if key in kept_keys}


def _to_float(value: Any) -> float:
    """Return NaN unless `value` is a single number. A large tensor is rejected without a copy."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, RuntimeError, ValueError, OverflowError):
        return math.nan
