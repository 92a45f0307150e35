"""Finds the files that an environment writes, by comparing directory listings."""

import contextlib
import io
import itertools
import os
import pathlib
import re
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any

from acritic.envs.introspection import has_type, walk_attributes
from acritic.envs.wrapper_utils import unwrap_env
from acritic.storage.directory_ownership import OWNER_FILE

MAX_ENTRIES = 2000  # listed under each path
MAX_PATH_LENGTH = 1000
MAX_DEPTH = 4  # directory levels, as in results/experiment/episode_7/trace.csv

FileListing = dict[str, tuple[int, int]]  # each file's modification time and size
FileWrites = dict[str, bool]  # for each changed file, whether it was rewritten rather than extended


def find_paths(env: Any) -> set[str]:
    """Return the existing files and directories that `env`'s attributes and closures name."""
    env_type = type(unwrap_env(env))
    values = [attribute.value for _, attribute in walk_attributes(env, env_type.__module__)]
    for method in (item for base in env_type.__mro__ for item in vars(base).values()):
        if has_type(method, types.FunctionType):
            for cell in method.__closure__ or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    values.append(cell.cell_contents)
    paths: set[str] = set()
    for value in values:
        if type(value) in (str, pathlib.PosixPath, pathlib.WindowsPath):
            text = str(value)
            if 1 < len(text) < MAX_PATH_LENGTH:
                # A prefix or a template, such as "out/run_{}.csv", names its directory.
                candidates = filter(os.path.exists, [text, os.path.dirname(text)])
                paths.update(map(os.path.abspath, itertools.islice(candidates, 1)))
    return paths


def find_output_streams(env: Any) -> dict[str, Any]:
    """Return the open file objects in `env`'s attributes that truncated a file, by its path."""
    streams = {}
    for _, attribute in walk_attributes(env):
        value = attribute.value
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.FileIO):
            with contextlib.suppress(AttributeError, ValueError):  # in memory, or detached
                is_named = isinstance(value.name, str | os.PathLike) and os.path.isfile(value.name)
                if is_named and "w" in value.mode and not value.closed:
                    streams[os.path.abspath(value.name)] = value
    return streams


class FileWatcher:
    """Detects writes to files under the paths that the attributes of `env` name.

    Args:
        env: The environment.
        is_user_code: Whether to watch the temporary, working and source directories too.
    """

    def __init__(self, env: Any, is_user_code: bool) -> None:
        self.env = env
        self.depths: dict[str, int] = {}  # the directory levels to list under each path
        if is_user_code:
            self.depths = {tempfile.gettempdir(): 1, os.getcwd(): MAX_DEPTH}
            module = sys.modules.get(type(unwrap_env(env)).__module__)
            if source := module and vars(module).get("__file__"):
                self.depths[os.path.dirname(os.path.abspath(source))] = MAX_DEPTH

    @contextlib.contextmanager
    def record_writes(self) -> Iterator[FileWrites]:
        """Yield a dict, which is filled with the writes of the `with` body when that ends."""
        self.depths |= dict.fromkeys(find_paths(self.env), MAX_DEPTH)
        before = self.list_files()
        writes: FileWrites = {}
        yield writes
        for path, (modified, size) in self.list_files().items():
            if before.get(path) != (modified, size):
                writes[path] = path in before and size <= before[path][1]

    def list_files(self) -> FileListing:
        """Return the modification time and the size of each watched file."""
        listing = {}
        for root, depth in self.depths.items():
            for path in itertools.islice(_walk_files(root, depth), MAX_ENTRIES):
                with contextlib.suppress(OSError):  # it has just been removed
                    status = os.stat(path)
                    listing[path] = status.st_mtime_ns, status.st_size
        return listing


def find_numbered_files(first: FileWrites, second: FileWrites) -> list[str]:
    """Return the new files in `second` whose names differ from one in `first` only in a number."""
    patterns = {get_name_pattern(path) for path in first.keys() - second.keys()}
    new_paths = second.keys() - first.keys()
    return sorted(path for path in new_paths if get_name_pattern(path) in patterns)


def get_name_pattern(path: str) -> str:
    """Return `path` with each number replaced by 0, which is equal for a series of files."""
    return re.sub(r"\d+", "0", path)


def _walk_files(root: str, depth: int) -> Iterator[str]:
    """Yield paths breadth first, except in hidden directories, caches and active runs."""
    if os.path.isfile(root):
        yield root
    directories = [root]
    for _ in range(depth):
        parents, directories = directories, []
        for parent in parents[:100]:
            with contextlib.suppress(OSError), os.scandir(parent) as entries:
                if os.path.exists(os.path.join(parent, OWNER_FILE)):
                    continue
                for entry in itertools.islice(entries, MAX_ENTRIES):
                    if not entry.is_dir():
                        yield entry.path
                    elif not entry.name.startswith((".", "__")):
                        directories.append(entry.path)
