"""Converts between an algorithm's flat actions and the members of an action space."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from acritic.errors import AcriticError
from acritic.spaces.array_actions import ArrayActionCodec
from acritic.spaces.serialisation import KeyPath, iter_leaf_spaces, unflatten_values


class ActionPart(NamedTuple):
    """One array of an action space."""

    path: KeyPath  # the keys that lead to it in a Dict or Tuple space
    codec: ArrayActionCodec
    columns: slice  # its entries in a flat action


class ActionCodec:
    """The codec of an action space. A flat action has the discrete entries, then the continuous.

    Args:
        space: The action space of a single environment.

    Attributes:
        parts: The arrays of the space, in the order of its keys.
        is_nested: Whether the space is a Dict or a Tuple.
        nvec: The number of values of each discrete entry.
        bounded: For each continuous entry, whether both of its bounds are finite.
        centre: For each continuous entry, the value that 0 decodes to.
        radius: For each continuous entry, the scale of decoding.
        dtype: The dtype of a flat action.

    Raises:
        AcriticError: If `space` is unsupported, empty or too large.
    """

    def __init__(self, space: Space) -> None:
        codecs = {
            path: ArrayActionCodec(leaf_space)
            for path, leaf_space in iter_leaf_spaces(space, role="action")
        }
        if not codecs:
            raise AcriticError(
                f"The action space, {space}, holds no numbers. Give it at least one."
            )
        self.space = space
        self.is_nested = () not in codecs
        self.nvec = tuple(count for codec in codecs.values() for count in codec.nvec)
        self.bounded = tuple(flag for codec in codecs.values() for flag in codec.bounded)
        self.dtype = np.float32 if self.bounded else np.int32

        self.parts: list[ActionPart] = []
        next_column = {"discrete": 0, "continuous": len(self.nvec)}
        for path, codec in codecs.items():
            kind = "discrete" if codec.nvec else "continuous"
            start = next_column[kind]
            next_column[kind] += codec.size
            self.parts.append(ActionPart(path, codec, slice(start, start + codec.size)))

        continuous_codecs = [codec for codec in codecs.values() if codec.bounded]
        self.centre = np.concatenate([[], *(codec.centre for codec in continuous_codecs)])
        self.radius = np.concatenate([[], *(codec.radius for codec in continuous_codecs)])

    def decode(self, action: Any, xp: Any = np) -> Any:
        """Return `[..., size]` flat actions as one batched member of the space, using `xp`."""
        return self.nest_values(
            [codec.decode(action[..., columns], xp) for _, codec, columns in self.parts]
        )

    def decode_to_list(self, action: np.ndarray) -> list[Any]:
        """Return `[env_count, size]` flat actions as the argument of each environment's `step`."""
        if not self.is_nested:
            return self.parts[0].codec.decode_to_list(action)
        by_part = (codec.decode_to_list(action[:, columns]) for _, codec, columns in self.parts)
        return [self.nest_values(values) for values in zip(*by_part, strict=True)]

    def nest_values(self, values: Any, map_keys: Callable[[KeyPath], Iterable] = tuple) -> Any:
        """Arrange one of `values` for each part in the dicts and tuples of the space.

        `map_keys` converts the keys of each Dict space to those of the resulting dict.
        """
        return unflatten_values(self.space, iter(values), map_keys)

    def sample_uniform(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Return `[count, size]` flat actions that `generator` draws uniformly."""
        discrete = generator.integers(self.nvec or 1, size=(count, len(self.nvec)), dtype=np.int32)
        continuous = generator.uniform(-1, 1, (count, len(self.bounded)))
        return np.hstack([discrete, continuous]).astype(self.dtype)

    def encode(self, action: Any) -> np.ndarray:
        """Return the flat form of `action`, which is one member of the space.

        Raises:
            AcriticError: If `action` lacks a part, has the wrong size or is an invalid category.
        """
        flat = np.zeros(len(self.nvec) + len(self.bounded), self.dtype)
        for path, codec, columns in self.parts:
            value = action
            try:
                for key in path:
                    value = value[key]
            except (LookupError, TypeError):
                raise AcriticError(
                    f"The action {action!r} is not in {self.space}. "
                    "Give a dict with every key for a Dict space, and a tuple for a Tuple."
                ) from None
            flat[columns] = codec.encode(value)
        return flat
