"""Reading a vector environment's batched results, in whatever types it returns them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from acritic.errors import AcriticError
from acritic.utils.array_conversion import to_numeric_array

# Gymnasium's key since 1.0, its earlier key, and Stable-Baselines3's.
FINAL_OBS_KEYS = "final_obs", "final_observation", "terminal_observation"


def read_batch(values: Any, env_count: int, name: str) -> np.ndarray:
    """Return `values`, which hold one number for each sub-environment, with shape [env_count]."""
    array = to_numeric_array(values)
    if array is None or array.size != env_count:
        actual = f"is {values!r:.80}" if array is None else f"has shape {array.shape}"
        raise AcriticError(
            f"The vector environment's {name} {actual}, where one number is expected for each "
            f"of its {env_count} sub-environments. "
            f"Return an array of shape ({env_count},)."
        )
    return array.reshape(env_count)


def read_flags(flags: Any, env_count: int, name: str) -> np.ndarray:
    """Return a boolean copy of `flags`. A single flag applies to every sub-environment."""
    if flags is None or isinstance(flags, bool | np.bool_):
        return np.full(env_count, bool(flags))
    return read_batch(flags, env_count, name).astype(bool)


def select_info(info: Mapping[str, Any], index: int, env_count: int) -> dict[str, Any]:
    """Return one sub-environment's `info`. `info["_key"]` marks those that gave `key`."""
    entry = {}
    for key, values in info.items():
        if str(key).startswith("_") or key in FINAL_OBS_KEYS or not _is_given(info, key, index):
            continue
        if isinstance(values, Mapping):
            entry[key] = select_info(values, index, env_count)
        elif _get_length(values) == env_count:
            entry[key] = values[index]
    return entry


def select_final_info(info: Mapping[str, Any], index: int, ended: np.ndarray) -> dict[str, Any]:
    """Return the `info` of an episode's last step, under same-step autoreset."""
    final_info = info.get("final_info")
    if final_info is None:
        return select_info(info, index, len(ended))
    if isinstance(final_info, Mapping):
        return select_info(final_info, index, len(ended))
    return dict(_select_row(final_info, index, ended, "final_info") or {})


def select_final_obs(info: Mapping[str, Any], space: Space, index: int, ended: np.ndarray) -> Any:
    """Return the last observation of sub-environment `index` from `info`, or None if absent."""
    for key in FINAL_OBS_KEYS:
        if info.get(key) is not None and _is_given(info, key, index):
            return _select_obs(info[key], space, index, ended, key)
    return None


def _select_obs(batch: Any, space: Any, index: int, ended: np.ndarray, name: str) -> Any:
    """Return one observation from `batch`, a sequence of them or a batched observation."""
    if isinstance(batch, Mapping) and isinstance(space, spaces.Dict):
        return {
            key: _select_obs(batch[key], part, index, ended, name)
            for key, part in space.items()
            if key in batch
        }
    is_tuple_layout = isinstance(space, spaces.Tuple) and (
        isinstance(batch, tuple)
        or (isinstance(batch, list) and len(batch) not in (len(ended), ended.sum()))
    )
    if is_tuple_layout and len(batch) == len(space):
        pairs = zip(batch, space, strict=True)
        return tuple(_select_obs(values, part, index, ended, name) for values, part in pairs)
    return _select_row(batch, index, ended, name)


def _select_row(rows: Any, index: int, ended: np.ndarray, name: str) -> Any:
    """Return one entry of `rows`, which covers all sub-environments or only those that `ended`."""
    if _get_length(rows) == len(ended):
        return rows[index]
    if _get_length(rows) == ended.sum():
        return rows[int(ended[:index].sum())]
    raise AcriticError(
        f"The vector environment's info[{name!r}] is {rows!r:.80}, where one entry is expected "
        f"for each of its {len(ended)} sub-environments. "
        "Return a sequence of that length."
    )


def _is_given(info: Mapping[str, Any], key: str, index: int) -> bool:
    return f"_{key}" not in info or bool(info[f"_{key}"][index])


def _get_length(values: Any) -> int | None:
    ndim = getattr(values, "ndim", 0)
    is_sequence = isinstance(values, tuple | list) or ndim > 0
    return len(values) if is_sequence else None
