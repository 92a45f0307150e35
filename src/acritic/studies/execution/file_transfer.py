"""Sending run directories and the user's modules between machines that share no filesystem."""

import os
import shutil
import sys
from pathlib import Path

from acritic.errors import AcriticError
from acritic.runs.directory import lock_directory
from acritic.storage import files
from acritic.user_code.module_snapshot import FILE_MODULE_PREFIX, ModuleSnapshot

FileContents = dict[str, bytes]
"""Contents by relative path."""


def pack_directory(root: Path) -> FileContents:
    """Read every regular file under `root`, except hidden ones.

    Symbolic links are skipped, so that an untrusted run directory can't send other files.
    """
    paths = (Path(parent, name) for parent, _, names in os.walk(root) for name in names)
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and not path.is_symlink() and not path.name.startswith(".")
    }


def unpack_directory(contents: FileContents, root: Path) -> None:
    """Write `contents` under `root`.

    Raises:
        AcriticError: If a path would lead outside `root`.
    """
    for name, content in contents.items():
        path = root / name
        if not path.resolve().is_relative_to(root.resolve()):
            raise AcriticError(
                f"A worker sent the file {name!r}, which is outside its run directory. "
                "Check who can access the cluster."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def replace_run_directory(path: Path, contents: FileContents) -> None:
    """Replace the run directory `path` by `contents`, without ever mixing old and new files."""
    new_path = path.with_name(f".{path.name}.new")
    old_path = path.with_name(f".{path.name}.old")
    with files.guard_write(path):
        for stale_path in (new_path, old_path):
            shutil.rmtree(stale_path, ignore_errors=True)
        unpack_directory(contents, new_path)
        with lock_directory(path):  # raises if another process is training this run
            pass
        files.retry_on_permission_error(lambda: path.rename(old_path))
        files.retry_on_permission_error(lambda: new_path.rename(path))
        shutil.rmtree(old_path, ignore_errors=True)  # NFS and Windows can't delete an open file


def make_sources_portable(sources: ModuleSnapshot) -> ModuleSnapshot:
    """Return `sources` with relative paths for the modules to send, and empty paths for the rest.

    The modules to send are the files given as `file.py:Name`, and those imported from their
    directories, the script's directory or the working directory. Workers must have the rest.
    """
    referenced_files = {
        name: Path(source.path)
        for name, source in sources.items()
        if name.startswith(FILE_MODULE_PREFIX)
    }
    roots = {Path.cwd().resolve(), Path(sys.path[0]).resolve()}
    roots |= {path.parent for path in referenced_files.values()}
    relative_paths = {name: f"{name}/{path.name}" for name, path in referenced_files.items()}
    for name, source in sources.items():
        stem = name.replace(".", "/")
        parts = Path(source.path).parts
        for candidate in (f"{stem}.py", f"{stem}/__init__.py"):
            depth = candidate.count("/") + 1
            if "/".join(parts[-depth:]) == candidate and Path(*parts[:-depth]).resolve() in roots:
                relative_paths[name] = candidate
    return {
        name: source._replace(path=relative_paths.get(name, "")) for name, source in sources.items()
    }


def unpack_sources(sources: ModuleSnapshot, root: Path) -> ModuleSnapshot:
    """Write the result of `make_sources_portable` under `root`, and return it with those paths."""
    unpack_directory({source.path: source.text for source in sources.values() if source.path}, root)
    return {
        name: source._replace(path=str(root / source.path)) if source.path else source
        for name, source in sources.items()
    }
