"""Traverses the supported Gymnasium spaces, and converts them to and from JSON data."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from acritic.errors import AcriticError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

MAX_CATEGORIES = 2**24  # float32 represents every integer up to this
MAX_STORED_SIZE = 2**24  # the number of entries in a space that is read from a file

KeyPath = tuple[Any, ...]


def iter_leaf_spaces(
    space: Space, path: KeyPath = (), parent: Space | None = None, role: str = "observation"
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and the space of each array in `space`, in the order of its keys.

    Args:
        space: An array space, or a nested Dict or Tuple of them.
        path: The keys that lead to `space`.
        parent: The Dict or Tuple that contains `space`.
        role: "observation" or "action", for error messages.

    Raises:
        AcriticError: If a space or a Dict key has an unsupported type.
    """
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            if not isinstance(key, str | int):
                raise AcriticError(f"Dict keys must be strings or integers, not {key!r}.")
            yield from iter_leaf_spaces(child, (*path, key), space, role)
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from iter_leaf_spaces(child, (*path, index), space, role)
    elif isinstance(space, ARRAY_SPACES):
        yield path, space
    else:
        message = (
            f"The {format_path(path, role)} is a {get_type_name(space)} space, which acritic "
            "doesn't support. Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a "
            "Dict or Tuple of them."
        )
        if len(path) == 1 and role != "action":
            message += _suggest_filter_wrapper(parent)
        raise AcriticError(message)


def _suggest_filter_wrapper(space: Any) -> str:
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    supported_types = (*ARRAY_SPACES, spaces.Dict, spaces.Tuple)
    keys = [key for key, child in children if isinstance(child, supported_types)]
    if not keys:
        return ""
    wrapper = f"gymnasium.wrappers.FilterObservation(env, {keys})"
    return f" If the policy can do without it, train on `{wrapper}`."


def unflatten_values(
    space: Space, values: Iterator[Any], map_keys: Callable[[KeyPath], Iterable] = tuple
) -> Any:
    """Arrange one of `values` for each leaf in the nested dicts and tuples of `space`.

    `map_keys` converts the keys of each Dict space to those of the resulting dict.
    """
    if isinstance(space, spaces.Dict):
        children = [unflatten_values(child, values, map_keys) for child in space.spaces.values()]
        return dict(zip(map_keys(tuple(space.spaces)), children, strict=True))
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten_values(child, values, map_keys) for child in space.spaces)
    return next(values)


def format_path(path: KeyPath, role: str = "observation") -> str:
    """Return text such as `observation['arm'][0]`."""
    return role + "".join(f"[{key!r}]" for key in path)


def get_type_name(space: Any) -> str:
    """Return the class name of `space`, with its module unless it is Gymnasium's."""
    space_type = type(space)
    if space_type.__module__.startswith("gymnasium."):
        return space_type.__name__
    return f"{space_type.__module__}.{space_type.__name__}"


def get_categories(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the category count and the first category of each entry of a discrete `space`.

    Raises:
        AcriticError: If the counts add up to more than `MAX_CATEGORIES`.
    """
    if isinstance(space, spaces.Discrete):
        counts, starts = space.n, space.start
    elif isinstance(space, spaces.MultiDiscrete):
        counts, starts = space.nvec, space.start
    else:
        counts, starts = np.full(space.shape or (), 2), np.zeros(space.shape or ())
    if np.sum(counts, dtype=float) > MAX_CATEGORIES:
        raise AcriticError(
            f"{space} has over {MAX_CATEGORIES:,} categories. "
            "For a quantity use a Box, and for a combination a MultiDiscrete."
        )
    return np.ravel(counts).astype(np.int64), np.ravel(starts).astype(np.int64)


def get_flat_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of `space` as vectors."""
    return space.low.ravel(), space.high.ravel()


def serialise_space(space: Space) -> dict[str, Any]:
    """Return `space` as JSON data. Unlike `==` on spaces, comparing results respects key order."""
    if isinstance(space, spaces.Dict):
        items = [[key, serialise_space(child)] for key, child in space.spaces.items()]
        return {"type": "Dict", "items": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [serialise_space(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": [int(side) for side in space.shape]}
    layout = {"shape": list(space.shape or ()), "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Box):
        low, high = map(_serialise_bound, get_flat_bounds(space))
        return {"type": "Box", "low": low, "high": high} | layout
    counts, starts = get_categories(space)
    type_name = "Discrete" if isinstance(space, spaces.Discrete) else "MultiDiscrete"
    return {"type": type_name, "n": counts.tolist(), "start": starts.tolist()} | layout


def _serialise_bound(values: np.ndarray) -> list[Any]:
    """Return a single value if all are equal, as in an image. JSON holds infinity as a string."""
    if (values == values[:1]).all():
        values = values[:1]
    return [value if np.isfinite(float(value)) else str(value) for value in values.tolist()]


def deserialise_space(stored: dict[str, Any]) -> Space:
    """Return the space that `serialise_space` converted to `stored`.

    Raises:
        ValueError: If `stored`, which may be untrusted, is too large or has a non-numeric dtype.
    """
    if _count_entries(stored) > MAX_STORED_SIZE:
        raise ValueError("it describes a space that is too large")
    type_name = stored["type"]
    if type_name == "Dict":
        return spaces.Dict([(key, deserialise_space(child)) for key, child in stored["items"]])
    if type_name == "Tuple":
        return spaces.Tuple([deserialise_space(child) for child in stored["items"]])
    shape = tuple(stored["shape"])
    if type_name == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype: Any = np.dtype(stored["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"a space can't have dtype {dtype}")

    def read_array(name: str) -> np.ndarray:
        return np.resize(np.array(stored[name], dtype), shape)

    if type_name == "Box":
        return spaces.Box(read_array("low"), read_array("high"), shape, dtype)
    if type_name == "MultiDiscrete":
        return spaces.MultiDiscrete(read_array("n"), dtype, start=read_array("start"))
    # In older versions of Gymnasium, Discrete has no dtype parameter.
    dtype_argument = {} if dtype == np.int64 else {"dtype": dtype}
    return spaces.Discrete(stored["n"][0], start=stored["start"][0], **dtype_argument)


def _count_entries(stored: dict[str, Any]) -> float:
    if stored["type"] == "Dict":
        return sum(_count_entries(child) for _, child in stored["items"])
    if stored["type"] == "Tuple":
        return sum(map(_count_entries, stored["items"]))
    return abs(float(np.prod(stored["shape"], dtype=float)))
