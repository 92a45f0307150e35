"""Importing an object from a file reference of the form `path/to/file.py:Name`."""

from pathlib import Path
from typing import Any

from acritic.errors import AcriticError, suggest_close_match
from acritic.user_code import module_snapshot


def is_file_reference(name: str) -> bool:
    """Return whether `name` refers to a Python file, with or without `:Name`."""
    return name.endswith(".py") or name.rpartition(":")[0].endswith(".py")


def resolve_file_reference(name: str) -> str:
    """Return the reference `name` with an absolute path, valid in any working directory.

    Raises:
        AcriticError: If `name` lacks `:Name`, or its file doesn't exist.
    """
    if name.endswith(".py"):
        raise AcriticError(f"{name} names a file but no class or function. Write {name}:Name")
    file_path, _, attribute = name.rpartition(":")
    if module_snapshot.is_file_pinned(file_path):  # the file may exist only on another machine
        return name
    path = Path(file_path).expanduser()
    if not path.is_file():
        raise AcriticError(
            f"There is no file {file_path}. Give a path that is absolute or relative to the "
            f"working directory, {Path.cwd()}."
        )
    return f"{path.resolve()}:{attribute}"


def load_object(name: str) -> Any:
    """Import the file of the reference `name`, and return the object that it names.

    This executes the file, so `name` must come from the user and never from a stored run.

    Raises:
        AcriticError: If the file doesn't exist, or doesn't define the object.
    """
    file_path, _, attribute = resolve_file_reference(name).rpartition(":")
    module = module_snapshot.import_file(file_path)
    if not hasattr(module, attribute):
        hint = suggest_close_match(attribute, vars(module))
        hint = hint or " Give a name that is defined at the top level of that file."
        raise AcriticError(f"{Path(file_path).name} defines no {attribute!r}.{hint}")
    return getattr(module, attribute)
