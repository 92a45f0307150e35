"""The column names of a dataset, derived from the observation and action spaces."""

import math
import re
import unicodedata
from typing import NamedTuple

from acritic.spaces.codec import SpaceCodec
from acritic.spaces.serialisation import KeyPath

_RESERVED_NAME = re.compile(
    r"(action|mask|next|info).*|reward|terminated|truncated|cost|episode|step|time"
)


class Field(NamedTuple):
    """One array of a transition."""

    root: str  # obs, next_obs, mask, next_mask, action, or the name of a scalar such as reward
    path: KeyPath = ()
    shape: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """`root.path`. A Dict observation's key has no `obs.` prefix unless it is reserved."""
        root = self.root.removeprefix("next_")
        key = ".".join(map(str, self.path))
        if (
            root == "obs"
            and key[:1].isalpha()
            and not _RESERVED_NAME.fullmatch(normalise_name(key))
        ):
            return key if root == self.root else f"next_{key}"
        return self.qualified_name

    @property
    def qualified_name(self) -> str:
        return ".".join(map(str, (self.root, *self.path)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> list[str]:
        name = self.name
        return [name] if self.size == 1 else [f"{name}_{index}" for index in range(self.size)]


def normalise_name(name: str) -> str:
    """Remove case, spaces and punctuation, so that `Obs [0]` matches `obs_0`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def list_observation_fields(codec: SpaceCodec, prefix: str = "") -> list[Field]:
    """Return a field for each observation leaf, with `prefix` before its root."""
    leaves = codec.observations.leaves
    return [Field(prefix + leaf.root, leaf.path, leaf.space.shape) for leaf in leaves if leaf.root]


def list_action_fields(codec: SpaceCodec) -> list[Field]:
    """Return a field for each action leaf."""
    return [Field("action", path, codec.shape) for path, codec, _ in codec.actions.parts]
