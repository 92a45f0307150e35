"""An offline dataset: transitions that are encoded as an engine would have collected them.

The functions import the readers on demand, so that only a run with `data` loads pandas.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from acritic.spaces.codec import MaskSource, SpaceCodec
from acritic.storage import files, pytrees
from acritic.transition import Transition


class OfflineDataset(NamedTuple):
    """Transitions that were collected before the run, from the user's data or from a teacher.

    Attributes:
        transitions: Arrays of shape `[count, ...]`, in order. `record` is the action to imitate.
        summary: A description for the user of what was read.
        has_gaps: Whether steps are missing within an episode.
    """

    transitions: Transition
    summary: str = ""
    has_gaps: bool = False

    @property
    def digest(self) -> str:
        """A checksum of `transitions`, which is stored in run.json."""
        arrays = jax.tree.leaves(self.transitions)
        checksums = [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]
        return f"{zlib.crc32(str(checksums).encode()):08x}"

    def concatenate(self, other: "OfflineDataset") -> "OfflineDataset":
        """Return this dataset's transitions followed by those of `other`."""
        transitions = jax.tree.map(
            lambda *arrays: np.concatenate(arrays), self.transitions, other.transitions
        )
        return OfflineDataset(transitions, f"{self.summary} {other.summary}", self.has_gaps)

    def save(self, path: Path) -> None:
        """Write `transitions` to the safetensors file `path`."""
        files.write_arrays(path, pytrees.to_arrays(self.transitions), {})

    @classmethod
    def load(cls, path: Path, digest: str) -> Self:
        """Load the dataset that `save` wrote to `path`.

        Raises:
            AcriticError: The file can't be read, or its checksum is not `digest`.
        """
        arrays: dict[str, Any] = files.read_arrays(path)[0]
        with files.guard_read(path):
            cost = arrays.pop("extras.cost", None)
            dataset = cls(Transition(**arrays, extras=None if cost is None else {"cost": cost}))
            if dataset.digest != digest:
                raise ValueError("it isn't the data that the run began with")
        return dataset


def find_mask_source(
    data: Any, codec: SpaceCodec, data_columns: Mapping[str, Any] | None = None
) -> MaskSource | None:
    """Return the value of `CodecOptions.mask` for `data`, judging by its header alone.

    The arguments are those of `read_dataset`.
    """

    def has_mask_columns() -> bool:
        from acritic.datasets import matching, readers

        schema = matching.Schema(codec.with_options(mask="apart"), data_columns)
        mask_field = schema.observations[-1]
        tables = readers.read_tables(data, schema, header_only=True)
        return any(mask_field in matching.match_columns(table, schema)[0] for table in tables)

    return codec.choose_mask_source(has_mask_columns)


def read_dataset(
    data: Any, codec: SpaceCodec, data_columns: Mapping[str, Any] | None = None
) -> OfflineDataset:
    """Read a dataset in which each row has an observation, the action taken and its reward.

    Args:
        data: A CSV, Excel or Parquet file, a DataFrame, a mapping of arrays, a Minari dataset,
            or a list of these.
        codec: The spaces that the values are validated against and encoded for.
        data_columns: The column, or list of columns, of each field whose name differs. The key
            "ignore" lists columns to leave unused, and "time_format" is a strptime format.

    Returns:
        The transitions, in chronological order and episode by episode.

    Raises:
        AcriticError: A value is invalid, or the meaning or order of the data is ambiguous.
    """
    from acritic.datasets import matching, readers, transitions

    schema = matching.Schema(codec, data_columns)
    tables = readers.read_tables(data, schema)
    return OfflineDataset(*transitions.build_transitions(tables, schema))
