"""The source of the user's modules as this process loaded them, for workers to import.

A worker that starts after the user has edited a file must still run the original version, and a
cluster worker doesn't have the file at all. So the source text is sent, and an import hook loads
it. `cloudpickle.register_pickle_by_value` can't replace this: it fails on a module-level lock or
native handle, and an import inside a function would still read the edited file.
"""

import contextlib
import importlib.util
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

FILE_MODULE_PREFIX = "_acritic_user_"  # starts the module name of a file given as file.py:Name
STANDARD_LIBRARY_DIRECTORY = os.path.join(sysconfig.get_path("stdlib"), "")


class ModuleSource(NamedTuple):
    """The source file of one user module."""

    path: str  # empty if a worker should import its own installed version
    text: bytes
    package: str  # for resolving relative imports


ModuleSnapshot = dict[str, ModuleSource]
"""Sources by module name."""

# Each entry keeps the module's spec, which is replaced when the module is imported again.
_recorded_sources: dict[str, tuple[object, ModuleSource]] = {}
_pinned_sources: ModuleSnapshot = {}


def find_module_source(name: str) -> ModuleSource | None:
    """Return the source of the module `name` as it was first read, without importing it.

    Returns:
        None if the module doesn't exist, has no source file, or is part of an installed package.
    """
    if name in _pinned_sources:
        return _pinned_sources[name]
    if name in sys.modules:
        variables = getattr(sys.modules[name], "__dict__", {})
        spec = variables.get("__spec__") or sys.modules[name]  # a script has no spec
        path = variables.get("__file__")
        package = variables.get("__package__")
    else:
        spec = _find_spec(name)
        path = spec and spec.origin
        package = spec and spec.parent
    if name not in _recorded_sources or _recorded_sources[name][0] is not spec:
        _recorded_sources.pop(name, None)
        if isinstance(path, str) and _is_user_file(name, path):
            with contextlib.suppress(OSError):  # a notebook cell has a path but no file
                source = ModuleSource(path, Path(path).read_bytes(), package or "")
                _recorded_sources[name] = spec, source
    return _recorded_sources[name][1] if name in _recorded_sources else None


def take_snapshot() -> ModuleSnapshot:
    """Return every user module that has been imported, or passed to `find_module_source`."""
    for name in list(sys.modules):
        find_module_source(name)
    return {name: source for name, (_, source) in _recorded_sources.items()} | _pinned_sources


def pin_sources(sources: ModuleSnapshot) -> None:
    """Make every later import of the modules in `sources` use that text instead of their files."""
    _pinned_sources.update(sources)
    if _PinnedSourceFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PinnedSourceFinder)


@contextlib.contextmanager
def pin_sources_temporarily(sources: ModuleSnapshot) -> Iterator[None]:
    """Apply `pin_sources` within the context, and remove the import hook afterwards."""
    pin_sources(sources)
    try:
        yield
    finally:
        _pinned_sources.clear()
        with contextlib.suppress(ValueError):  # another thread's context has removed it
            sys.meta_path.remove(_PinnedSourceFinder)


def is_file_pinned(file_path: str) -> bool:
    """Return whether `import_file` would use pinned text for the absolute path `file_path`."""
    return _get_module_name(file_path) in _pinned_sources


def import_file(file_path: str) -> ModuleType:
    """Import the file at the absolute path `file_path`, and return its module.

    The file is executed again if its text has changed since the last call, unless it is pinned.
    """
    name = _get_module_name(file_path)
    if is_file_pinned(file_path):
        return importlib.import_module(name)
    source = ModuleSource(file_path, Path(file_path).read_bytes(), "")
    if name not in sys.modules or find_module_source(name) != source:
        directory = os.path.dirname(file_path)
        if directory not in sys.path:  # like a script, the file can import its siblings
            sys.path.append(directory)
        loader = _TextLoader(name, source)
        spec = loader.create_spec()
        _recorded_sources[name] = spec, source
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _get_module_name(file_path: str) -> str:
    return f"{FILE_MODULE_PREFIX}{zlib.crc32(os.fsencode(file_path)):08x}"


def _is_user_file(module_name: str, path: str) -> bool:
    return (
        path.endswith(".py")
        and module_name.partition(".")[0] != "acritic"
        and not path.startswith(STANDARD_LIBRARY_DIRECTORY)
        and not re.search(r"[/\\](site|dist)-packages[/\\]", path)
    )


def _find_spec(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but without importing the parent packages of `name`."""
    parent_name, _, child_name = name.rpartition(".")
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not parent_name:
        return importlib.util.find_spec(name)
    search_paths = getattr(_find_spec(parent_name), "submodule_search_locations", None)
    if spec := PathFinder.find_spec(child_name, list(search_paths or ())):
        spec.name = name
    return spec


class _TextLoader(SourceFileLoader):
    """Executes `source.text`, while `__file__` remains `source.path`."""

    def __init__(self, name: str, source: ModuleSource) -> None:
        super().__init__(name, source.path)
        self.text = source.text

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.text, self.path)

    def create_spec(self) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(self.name, self.path, loader=self)
        assert spec
        return spec


class _PinnedSourceFinder:
    """The entry of `sys.meta_path` that serves pinned modules."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None, /) -> ModuleSpec | None:
        source = _pinned_sources.get(name)
        return _TextLoader(name, source).create_spec() if source and source.path else None
