"""Detecting that a directory was deleted or replaced while this process was writing to it.

A file lock can't detect that, because the lock file is deleted with its directory. The writer
therefore stores a random token in the directory, and compares it before each write.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

OWNER_FILE = ".owner"

OwnerTokens = dict[Path, bytes]
"""The expected content of each owned directory's `OWNER_FILE`, by the directory's path."""

_owner_tokens = contextvars.ContextVar[OwnerTokens]("owner_tokens")


def get_owner_tokens() -> OwnerTokens:
    """Return the tokens that are registered in the current context, by absolute path."""
    return _owner_tokens.get({})


@contextlib.contextmanager
def register_owner_tokens(tokens: OwnerTokens) -> Iterator[None]:
    """Make `find_lost_directory` also check `tokens`, within the `with` block.

    A new thread or process starts with no tokens, so pass it the result of `get_owner_tokens`.
    """
    added = {_to_absolute_path(path): token for path, token in tokens.items()}
    previous = _owner_tokens.set(get_owner_tokens() | added)
    try:
        yield
    finally:
        _owner_tokens.reset(previous)


def find_lost_directory(path: Path) -> Path | None:
    """Return a registered ancestor of `path` whose token is missing or different, if any."""
    for directory, token in get_owner_tokens().items():
        if directory in _to_absolute_path(path).parents:
            try:
                if (directory / OWNER_FILE).read_bytes() != token:
                    return directory
            except (FileNotFoundError, NotADirectoryError):
                return directory
    return None


def _to_absolute_path(path: Path) -> Path:
    return Path(os.path.abspath(path))  # unlike Path.absolute, this also collapses ".."
