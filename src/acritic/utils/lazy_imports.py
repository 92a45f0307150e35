"""Importing a package's submodules on first attribute access."""

import importlib
import importlib.util
from types import ModuleType


def import_submodule(package_name: str, name: str) -> ModuleType:
    """Import `package_name.name`, for use as a package's `__getattr__`.

    Raises:
        AttributeError: If `name` is private, or the package has no such submodule.
    """
    module_name = f"{package_name}.{name}"
    if name.startswith("_") or not name.isidentifier() or not importlib.util.find_spec(module_name):
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
    return importlib.import_module(module_name)
