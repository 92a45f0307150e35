"""Finds the spec, factory or file that a string names as an environment."""

import importlib
import os
import sys
import types
from typing import Any

import gymnasium

from acritic.envs.adapters.registry import get_env_factory, is_library_env_name
from acritic.envs.registration import register_envs
from acritic.errors import AcriticError, suggest_close_match
from acritic.user_code.loader import is_file_reference, resolve_file_reference


def find_env_source(name: str) -> Any:
    """Return what builds the environment that `name` refers to.

    Args:
        name: A Gymnasium id, "module:Id", "module:Name", "file.py:Name" or "library:name".

    Returns:
        An `EnvSpec`, a factory, a module's attribute, or an absolute "file.py:Name" reference.

    Raises:
        AcriticError: If the module or the id doesn't exist.
    """
    register_envs()
    if is_library_env_name(name):
        return get_env_factory(name)
    if is_file_reference(name):
        return resolve_file_reference(name)
    module_name, _, env_id = name.rpartition(":")
    if module_name:
        module = _import_module(module_name)  # which may register env_id
        if env_id not in gymnasium.registry and hasattr(module, env_id):
            return getattr(module, env_id)
    if env_id not in gymnasium.registry:
        versions = [known for known in gymnasium.registry if known.startswith(env_id[:-1])]
        hint = suggest_close_match(env_id, sorted(versions)[-1:] or gymnasium.registry)
        raise AcriticError(
            f"Gymnasium has no environment {env_id!r}.{hint} "
            "For one of your own, write path/to/file.py:Name."
        )
    return gymnasium.registry[env_id]


def _import_module(module_name: str) -> types.ModuleType:
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise AcriticError(
            f"There is no module {module_name!r}. For a file, write path/to/file.py:Name."
        ) from error
