"""A placeholder environment for an offline run, which has spaces but can't be stepped."""

import inspect
from typing import Any

import gymnasium

from acritic.errors import AcriticError
from acritic.user_code.loader import is_file_reference, load_object


class OfflineEnv:
    """Holds `observation_space` and `action_space`. `reset` and `step` raise `AcriticError`."""

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        self.__name__ = "logs"  # run directories record this as the environment's name
        self.observation_space = observation_space
        self.action_space = action_space

    def step(self, *_: Any, **__: Any) -> Any:
        raise AcriticError(
            "This run has only a dataset, and no environment to step. Pass an environment as env."
        )

    reset = step


def create_offline_env(env: Any, data: Any) -> OfflineEnv | None:
    """Return the placeholder for `env`, or None if `env` can be stepped.

    Args:
        env: A pair of spaces, an object or class with both spaces and no `step`, or a
            "file.py:Name" reference to one. If None, the spaces are those of `data`.
        data: The dataset, or a list of datasets of which the first has the spaces.

    Raises:
        AcriticError: If `env` is None and `data` has no spaces.
    """
    source = env
    if env is None:
        source = data[0] if isinstance(data, list | tuple) and data else data
    elif isinstance(env, str) and is_file_reference(env):
        source = load_object(env)
    if _is_pair_of_spaces(source):
        return OfflineEnv(*source)
    source_type = source if inspect.isclass(source) else type(source)
    if getattr(source_type, "step", gymnasium.Env.step) is gymnasium.Env.step:
        if inspect.isclass(source):
            source = source()
        if hasattr(source, "observation_space") and hasattr(source, "action_space"):
            return OfflineEnv(source.observation_space, source.action_space)
    if env is None:
        raise AcriticError("With no environment, pass (observation_space, action_space) as env.")
    return None


def _is_pair_of_spaces(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and all(isinstance(item, gymnasium.Space) for item in value)
