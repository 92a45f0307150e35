"""Recognising the environments of other JAX libraries, by name or as objects.

This module doesn't import JAX. An adapter is imported only when its library's environment is used.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

ADAPTER_MODULES = {
    "mujoco_playground": "acritic.envs.playground",
    "gymnax": "acritic.envs.adapters.gymnax",
}
"""By the prefix of an environment's name: a module with a function `load(name, **kwargs)`."""


def is_library_env_name(env: Any) -> bool:
    """Return whether `env` is a string such as "gymnax:Breakout-MinAtar"."""
    return isinstance(env, str) and ":" in env and env.partition(":")[0] in ADAPTER_MODULES


def get_env_factory(name: str) -> Callable[..., Any]:
    """Return a function that builds the `JaxEnv` for "library:id" from keyword arguments."""
    library, _, env_id = name.partition(":")
    return functools.partial(_import_adapter(library).load, env_id)


def adapt_library_env(env: Any) -> Any:
    """Wrap a library's environment, or the pair that `gymnax.make` returns, in a `JaxEnv`.

    Returns:
        The adapter, or `env` itself if it is anything else.
    """
    instance, *params = env if isinstance(env, tuple) and len(env) == 2 else (env,)
    if isinstance(instance, type):
        return env
    if hasattr(instance, "step_env") and hasattr(instance, "default_params"):
        return _import_adapter("gymnax").GymnaxEnv(instance, *params)
    if hasattr(env, "mjx_model") and hasattr(env, "action_size") and not hasattr(env, "max_steps"):
        return _import_adapter("mujoco_playground").Playground(env)
    return env


def list_wrapped_envs(env: Any) -> list[Any]:
    """Return the object that `env` adapts, which may be of a user's class, or an empty list."""
    return [env.env] if type(env).__module__ in ADAPTER_MODULES.values() else []


def _import_adapter(library: str) -> ModuleType:
    return importlib.import_module(ADAPTER_MODULES[library])
