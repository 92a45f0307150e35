"""The run directory: its file names, creating and locking it, and reading its `run.json`."""

import contextlib
import dataclasses
import errno
import functools
import importlib.metadata
import os
import platform
import secrets
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from acritic.errors import AcriticError
from acritic.storage import files
from acritic.storage.directory_ownership import OWNER_FILE, register_owner_tokens
from acritic.storage.migrations import Metadata

RECORD_FILE = "run.json"  # the run record: its configuration and its result
AGENT_FILE = "agent.json"  # replaces RECORD_FILE in the directory of an Agent
METRICS_FILE = "metrics.csv"
CURVE_FILE = "curve.png"
POLICY_FILE = "policy.safetensors"
BEST_POLICY_FILE = "best.safetensors"
START_POLICY_FILE = "start.safetensors"
DATASET_FILE = "data.safetensors"
CHECKPOINT_DIRECTORY = "checkpoint"
TENSORBOARD_DIRECTORY = "tensorboard"
LOCK_FILE = ".lock"


class DirectoryInUseError(AcriticError):
    """The directory already holds files, or another process is writing to it."""


@dataclasses.dataclass(frozen=True)
class NumberedPath:
    """The path `parent/name-N`, where N is the first number that is unused when it is accessed.

    `create_run_directory` tries the next number if another process takes one first, so runs that
    start at the same time get different directories.
    """

    parent: Path
    name: str

    def __fspath__(self) -> str:
        return str(find_unused_path(self.parent, self.name))


def check_unused(path: Path) -> None:
    """Check that a new run can be written to `path`. Call this before doing any work.

    Raises:
        DirectoryInUseError: If `path` holds a run, or any file that is not hidden.
        AcriticError: If `path`, or its nearest existing ancestor, is not a writable directory.
    """
    with files.guard_write(path):
        if (path / RECORD_FILE).exists():
            raise DirectoryInUseError(
                f"{path} already holds a run, which is never overwritten. Choose another "
                f"directory, or continue that run: acritic resume {shlex.quote(str(path))}"
            )
        if path.is_dir() and any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise DirectoryInUseError(f"{path} is not empty. Choose a new directory for the run.")
        ancestor = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise AcriticError(
            f"Can't write a run to {path}: {ancestor} is not a writable directory. "
            "Choose another output directory."
        )


def find_unused_path(parent: Path, name: str) -> Path:
    """Return the first of `parent/name-1`, `parent/name-2` and so on that doesn't exist.

    Characters of `name` other than letters, digits and "-_." are replaced with "-".
    """
    stem = "".join(char if char.isalnum() or char in "-_." else "-" for char in name)
    number = 1
    while os.path.lexists(parent / f"{stem}-{number}"):
        number += 1
    return parent / f"{stem}-{number}"


@contextlib.contextmanager
def create_run_directory(
    out: Path | NumberedPath, record: Metadata, contents: Mapping[str, Any] | None = None
) -> Iterator[Path]:
    """Create a run directory that can be resumed at once, and lock it for the `with` block.

    Args:
        out: The directory to create. It may exist if it is empty.
        record: The content of `run.json`.
        contents: Objects with a `save(path)` method, by the name of the file to save each as.

    Yields:
        The path of the directory.

    Raises:
        AcriticError: As `check_unused` and `lock_directory` do.
    """
    with contextlib.ExitStack() as stack:
        while True:
            path = Path(out)
            try:
                stack.enter_context(_create_and_lock(path, record, contents or {}))
                break
            except DirectoryInUseError:
                if not isinstance(out, NumberedPath):
                    raise
        yield path


@contextlib.contextmanager
def _create_and_lock(path: Path, record: Metadata, contents: Mapping[str, Any]) -> Iterator[None]:
    def write_contents(directory: Path) -> None:
        for name, content in contents.items():
            content.save(directory / name)
        files.write_json(directory / RECORD_FILE, record)

    check_unused(path)
    if path.exists():
        with lock_directory(path):
            check_unused(path)  # another process may have filled it before the lock was acquired
            write_contents(path)
            yield
        return
    # Fill a temporary directory and rename it, so that `path` never exists without its files.
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        temporary_path.mkdir(parents=True)
        write_contents(temporary_path)
        files.retry_on_permission_error(lambda: temporary_path.rename(path))
        files.flush_to_disk(path.parent)
    except OSError as error:
        check_unused(path)  # raises DirectoryInUseError if another process created `path` first
        raise AcriticError(
            f"Can't write a run to {path}: {error.strerror}. Choose another output directory."
        ) from error
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
    with lock_directory(path):
        yield


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Make this process the only writer of the directory `path`, for the `with` block.

    If the directory is deleted or replaced meanwhile, every later write below `path` raises
    `DirectoryLostError`.

    Raises:
        DirectoryInUseError: If another process holds the lock.
        WriteError: If the lock file can't be written.
    """
    token = secrets.token_hex(16).encode()
    owner_path = path / OWNER_FILE

    def delete_owner_file() -> None:
        with contextlib.suppress(files.WriteError):  # another process may own `path` by now
            files.delete_file(owner_path)

    with contextlib.ExitStack() as stack:
        with files.guard_write(path):
            stack.callback(_acquire_lock(path).release)
            owner_path.unlink(missing_ok=True)
            owner_path.write_bytes(token)
        stack.enter_context(register_owner_tokens({path: token}))
        stack.callback(delete_owner_file)
        yield


def _acquire_lock(path: Path) -> filelock.BaseFileLock:
    """Acquire the operating system's lock, which it releases if the process dies.

    On a file system without such locks, the existence of a file serves as the lock.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path / LOCK_FILE)
    try:
        try:
            lock.acquire(blocking=False)
        except OSError as error:
            if error.errno not in {*files.UNSUPPORTED_ERRNOS, errno.ENOLCK}:
                raise
            # The failed attempt has created LOCK_FILE, so the soft lock needs another name.
            lock = filelock.SoftFileLock(path / f"{LOCK_FILE}-soft")
            lock.acquire(blocking=False)
    except filelock.Timeout:
        raise DirectoryInUseError(
            f"Another process is writing {path}. Wait for it, or stop it. "
            f"If there is none, delete {lock.lock_file}"
        ) from None
    return lock


def read_record(path: Path) -> Metadata:
    """Return the content of `run.json` in the run directory `path`, in the current format.

    Raises:
        AcriticError: If `path` is not a run directory, or its `run.json` is damaged.
    """
    if not os.path.exists(path / RECORD_FILE):
        if not os.path.exists(path):
            raise AcriticError(f"There is no directory {path}. Pass the directory of a run.")
        nested_records = sorted(path.glob(f"*/{RECORD_FILE}"))
        hint = " Pass the directory that train wrote."
        if nested_records:
            hint = f" Did you mean {nested_records[0].parent}?"
        raise AcriticError(f"{path} is not a run directory: it has no {RECORD_FILE}.{hint}")
    record = files.read_json(path / RECORD_FILE)
    with files.guard_read(path / RECORD_FILE):
        for key in ("algorithm", "env", "spaces", "options", "versions"):
            if not isinstance(record[key], dict):
                raise ValueError(f"{key} is not a JSON object")
        record["env"] = {key: record["env"][key] for key in ("name", "id", "kwargs")}
    return record


@functools.cache
def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect a run's results, by name."""
    packages = ("acritic", "jax", "jaxlib", "equinox", "optax", "gymnasium", "numpy")
    versions = {name: importlib.metadata.version(name) for name in packages}
    return versions | {"python": platform.python_version()}
