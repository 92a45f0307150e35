"""Atomic writes, and reading and writing acritic's JSON and safetensors files.

Both formats hold only data, so opening a file never runs code. Every file carries a format
version, and the readers migrate its content to the current one.
"""

import contextlib
import csv
import errno
import json
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import safetensors
import safetensors.numpy

from acritic.errors import AcriticError
from acritic.storage.directory_ownership import find_lost_directory
from acritic.storage.migrations import FORMAT_VERSION, Arrays, Metadata, migrate_to_current_format

MAX_JSON_BYTES = 16 * 2**20
RETRY_TIMEOUT_SECONDS = 10.0  # how long to wait for another program to close a file
RETRY_INTERVAL_SECONDS = 0.05
# What a file system returns for an operation that it lacks. 524 is NFS's ENOTSUPP.
UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}
RESTORE_ADVICE = "Restore it from a backup."


class WriteError(AcriticError):
    """A file could not be written. Any earlier version of it is intact."""


class WriteDeniedError(WriteError):
    """Permission was denied, which on Windows can mean that another program has the file open."""


class DirectoryLostError(WriteError):
    """The directory that this process was writing to was deleted, moved or replaced."""


@contextlib.contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block succeeds.

    Args:
        path: The file to create or replace.
        durable: Whether to flush the file and its directory to disk. Pass False for a file that
            can be regenerated, which also waits only briefly for another program to close `path`.

    Raises:
        WriteError: As `guard_write` does.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    timeout = RETRY_TIMEOUT_SECONDS if durable else RETRY_TIMEOUT_SECONDS / 100
    with guard_write(path):
        retry_on_permission_error(lambda: temporary_path.unlink(missing_ok=True), timeout)
        try:
            yield temporary_path
            if durable:
                flush_to_disk(temporary_path)
            check_ownership(path)  # the directory may have been replaced during the write
            retry_on_permission_error(lambda: temporary_path.replace(path), timeout)
        finally:
            delete_file(temporary_path)
        if durable:
            flush_to_disk(path.parent)


@contextlib.contextmanager
def guard_write(path: Path) -> Iterator[None]:
    """Check that this process may still write `path`, and convert an `OSError` in the block.

    Every change to a run's files must happen within this context manager.

    Raises:
        DirectoryLostError: If a directory above `path` is no longer the one that was locked.
        WriteDeniedError: If the block raises `PermissionError`.
        WriteError: If the block raises any other `OSError`.
    """
    try:
        check_ownership(path)
        yield
    except OSError as error:
        message = f"Can't write {path}: {error.strerror or error}."
        if not isinstance(error, PermissionError):
            raise WriteError(f"{message} Check the path and the free disk space.") from error
        if os.path.isfile(path):
            message += " If another program has it open, close it."
        else:
            message += " Check the permissions of its directory."
        raise WriteDeniedError(message) from error


@contextlib.contextmanager
def warn_if_write_denied() -> Iterator[None]:
    """Turn `WriteDeniedError` into a warning, for a file that is never needed to resume a run.

    On Windows, a spreadsheet or an image viewer may keep such a file locked for hours.
    """
    try:
        yield
    except WriteDeniedError as error:
        warnings.warn(f"{error} It stays out of date until its next write.", stacklevel=1)


def check_ownership(path: Path) -> None:
    """Raise `DirectoryLostError` if a locked directory above `path` was deleted or replaced."""
    if directory := find_lost_directory(path):
        raise DirectoryLostError(
            f"{directory} was deleted, moved or taken over while this process was writing it, "
            "so nothing more is saved there. "
            "Start a new run, or resume this one at its new path if it was moved."
        )


def retry_on_permission_error(
    operation: Callable[[], object], timeout: float = RETRY_TIMEOUT_SECONDS
) -> None:
    """Call `operation` until it raises no `PermissionError`, for up to `timeout` seconds.

    Windows can't rename or delete a file while a reader or a virus scanner has it open.
    """
    for _ in range(round(timeout / RETRY_INTERVAL_SECONDS)):
        with contextlib.suppress(PermissionError):
            operation()
            return
        time.sleep(RETRY_INTERVAL_SECONDS)
    operation()


def delete_file(path: Path) -> None:
    """Delete `path` if it exists. A file that another program has open is skipped."""
    with contextlib.suppress(WriteDeniedError), guard_write(path):
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on the file or directory `path`, where the system supports that.

    Windows can't open a directory, and many network mounts can't flush one. Other errors, such as
    those of a failing disk, are raised.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in {*UNSUPPORTED_ERRNOS, errno.EACCES, errno.EPERM, errno.EBADF}:
            raise


@contextlib.contextmanager
def guard_read(path: Path) -> Iterator[None]:
    """Convert an error from parsing or interpreting `path` into an `AcriticError` that names it.

    To reject invalid content, raise `ValueError` in the block. Its text becomes the cause.
    """
    try:
        yield
    except (
        OSError,
        csv.Error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        AssertionError,
        ArithmeticError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise AcriticError(f"{path} is damaged ({cause}). {RESTORE_ADVICE}") from error


def write_json(path: Path, content: Metadata) -> None:
    """Write `content` and the format version to `path`, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_json(content))


def encode_json(content: Metadata) -> bytes:
    """Return `content` and the format version as indented JSON. NaN raises `ValueError`."""
    text = json.dumps({"format": FORMAT_VERSION} | content, indent=2, allow_nan=False)
    return (text + "\n").encode()


def read_json(path: Path) -> Metadata:
    """Return the content of a file from `write_json`, migrated to the current format.

    Raises:
        AcriticError: If the file is missing, too large, damaged or of a newer format.
    """
    check_size(path, MAX_JSON_BYTES)
    with guard_read(path):
        content = json.loads(path.read_bytes())
        _check_format_version(path, content)
        return migrate_to_current_format(content, {})[0]


def write_arrays(path: Path, arrays: Arrays, metadata: Metadata) -> None:
    """Write `arrays`, `metadata` and their checksum to the safetensors file `path`, atomically."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": FORMAT_VERSION} | metadata
    # safetensors writes header keys in arbitrary order. With one key, equal content gives
    # identical files.
    header = {"acritic": json.dumps(metadata | {"crc32": _compute_checksum(arrays, metadata)})}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, header))


def read_arrays(path: Path) -> tuple[Arrays, Metadata]:
    """Return the arrays and metadata of a file from `write_arrays`, in the current format.

    Raises:
        AcriticError: If the file is missing, larger than the available memory, damaged or of a
            newer format.
    """
    check_size(path, psutil.virtual_memory().available)
    with guard_read(path), safetensors.safe_open(path, "numpy") as file:
        metadata = json.loads((file.metadata() or {})["acritic"])
        _check_format_version(path, metadata)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata.pop("crc32") != _compute_checksum(arrays, metadata):
            raise ValueError("its checksum is wrong")
        metadata, arrays = migrate_to_current_format(metadata, arrays)
        return arrays, metadata


def check_size(path: Path, max_bytes: int) -> None:
    """Raise `AcriticError` unless `path` is a regular file of at most `max_bytes` bytes."""
    if not path.is_file():
        raise AcriticError(f"{path} is missing. Check the path, or restore the file from a backup.")
    if (size := path.stat().st_size) > max_bytes:
        raise AcriticError(
            f"{path} is too large to read: it has {size:,} bytes, and the limit is "
            f"{max_bytes:,}. Check that it is the intended file, and that enough memory is free."
        )


def _compute_checksum(arrays: Arrays, metadata: Metadata) -> str:
    checksum = zlib.crc32(json.dumps(metadata).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(arrays[name].data, checksum)
    return f"{checksum:08x}"


def _check_format_version(path: Path, content: Metadata) -> None:
    if content["format"] > FORMAT_VERSION:
        raise AcriticError(
            f"{path} has format {content['format']}, and this version of acritic reads formats up "
            f"to {FORMAT_VERSION}. Upgrade acritic."
        )
