"""Migrations from each stored format to the next, so that other code reads only the current one.

The module `format_N` converts a file of format N - 1. It sees only that file's metadata and
arrays, and imports no other part of acritic, so later changes can't alter its result.
"""

from collections.abc import Callable

from acritic.storage.migrations import format_2, format_3
from acritic.storage.migrations.types import Arrays, Metadata

__all__ = ["FORMAT_VERSION", "Arrays", "Metadata", "migrate_to_current_format"]

MIGRATIONS: list[Callable[[Metadata, Arrays], tuple[Metadata, Arrays]]] = [
    format_2.migrate_file,
    format_3.migrate_file,
]
FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate_to_current_format(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    """Apply every migration that is newer than the file's format, in order.

    Args:
        metadata: The content of a JSON file, or the metadata of a safetensors file.
        arrays: The arrays of a safetensors file, or an empty dict for a JSON file.

    Returns:
        The metadata and arrays in format `FORMAT_VERSION`.

    Raises:
        ValueError: If `metadata["format"]` is not a known format.
    """
    if metadata["format"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"there is no format {metadata['format']}")
    for migrate_file in MIGRATIONS[metadata["format"] - 1 :]:
        metadata, arrays = migrate_file(metadata, arrays)
    return metadata | {"format": FORMAT_VERSION}, arrays
