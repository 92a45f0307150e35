"""Pruning JAX's persistent compilation cache, whose entries JAX never replaces or removes."""

import contextlib
from pathlib import Path

from acritic.storage import files

MAX_CACHE_BYTES = 2**29
# Lists the entries that are known to be intact, so that each is decompressed only once.
VERIFIED_LIST_FILE = ".checked"


def prune_cache(directory: Path) -> None:
    """Delete truncated entries, and the least recently used ones beyond `MAX_CACHE_BYTES`.

    File system errors are ignored, because another process may be pruning the same `directory`,
    and incomplete pruning changes no result.
    """
    with contextlib.suppress(OSError, files.WriteError):
        list_path = directory / VERIFIED_LIST_FILE
        verified = set(list_path.read_bytes().splitlines() if list_path.exists() else ())
        entries = {path: path.stat() for path in directory.glob("*-cache")}
        kept = set()
        total_bytes = 0
        for path, stat in sorted(entries.items(), key=lambda entry: -entry[1].st_atime):
            signature = f"{path.name} {stat.st_size} {stat.st_mtime_ns}".encode()
            total_bytes += stat.st_size
            if total_bytes <= MAX_CACHE_BYTES and (signature in verified or _is_intact(path)):
                kept.add(signature)
            else:
                files.delete_file(path)
        if kept != verified:
            with files.write_atomically(list_path, durable=False) as temporary_path:
                temporary_path.write_bytes(b"\n".join(kept))


def _is_intact(entry: Path) -> bool:
    try:
        # Only this private function knows the compression format. If a later JAX moves it,
        # entries are kept unchecked, and JAX itself skips a truncated one with a warning.
        from jax._src.compilation_cache import decompress_executable
    except ImportError:
        return True
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # each compression library raises its own exception types
        return False
