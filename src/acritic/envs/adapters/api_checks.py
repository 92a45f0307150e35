"""Detecting environments with another API than Gymnasium's, and saying how to convert them."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.wrappers.vector import DictInfoToList

from acritic.envs.wrapper_utils import iter_layers
from acritic.errors import AcriticError

USE_TEAM = (
    "acritic trains one policy. For one that controls all the agents and maximises their summed "
    "reward, use `from acritic.envs.team import Team` and pass "
)


def ensure_gymnasium_api(env: Any) -> Any:
    """Check the API of `env` and its wrappers, without calling them, since it may be hardware.

    Returns:
        The environment to step: `env`, without an outermost `DictInfoToList`.

    Raises:
        AcriticError: If a layer has the API of PettingZoo, Stable-Baselines3's VecEnv or old Gym.
    """
    if type(env) is DictInfoToList:  # it changes only the layout of `info`
        env = env.env
    for layer in iter_layers(env):
        _reject_other_libraries(layer)
        if isinstance(layer, gymnasium.Wrapper):
            _check_inner_reset(layer)
    return env


def _reject_other_libraries(env: Any) -> None:
    if isinstance(env, DictInfoToList):
        raise AcriticError(
            "acritic reads info as a dict. Leave DictInfoToList out, or apply it last."
        )
    if isinstance(env, gymnasium.Env):
        return
    if hasattr(env, "agent_iter"):
        raise AcriticError(
            f"This is a PettingZoo AEC environment, whose agents take turns. {USE_TEAM}"
            "`lambda: Team(pettingzoo.utils.aec_to_parallel(make()))`, where make builds it. "
            "For a game such as chess, write a gymnasium.Env whose step also moves the opponent."
        )
    if hasattr(env, "possible_agents") or hasattr(env, "par_env"):
        wrapper = ", in SuperSuit's vector wrapper" if hasattr(env, "par_env") else ""
        raise AcriticError(
            f"This is a PettingZoo parallel environment{wrapper}. {USE_TEAM}"
            "`lambda: Team(make())`, where make builds the parallel environment."
        )
    if hasattr(env, "step_wait") and not hasattr(env, "single_action_space"):
        raise AcriticError(
            f"{type(env).__name__} is a Stable-Baselines3 VecEnv, whose reset and step differ from "
            "Gymnasium's. acritic vectorises and normalises by itself, so pass a function that "
            "builds one environment: for `make_vec_env(make, n_envs=8)`, write "
            '`acritic.train("ppo", make, envs=8)`.'
        )


def _check_inner_reset(wrapper: gymnasium.Wrapper) -> None:
    """Raise if `wrapper` passes an argument that the wrapped `reset` lacks.

    The wrapper's own signature hides that, and its reset would raise an unexplained TypeError.
    """
    parameters = inspect.signature(wrapper.env.reset).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in _list_forwarded_arguments(type(wrapper).reset):
        if name not in parameters:
            raise AcriticError(
                f"{type(wrapper.env).__name__}.reset takes no {name}, as in the old Gym, but "
                f"{type(wrapper).__name__} passes one. Define it as reset(self, *, seed=None, "
                "options=None), call super().reset(seed=seed), and return obs, {}."
            )


def _list_forwarded_arguments(reset: Callable) -> list[str]:
    """Return the keyword arguments that a wrapper's `reset` is certain to pass on."""
    if reset.__module__.startswith("gymnasium."):
        return ["seed", "options"]
    try:
        source = inspect.getsource(reset)
    except (OSError, TypeError):
        return []
    # The purpose of a user's wrapper may be to drop the seed.
    if re.search(r"\b(except|pop|del)\b|kwargs = ", source) or source.count(".reset(") > 1:
        return []
    return ["seed"] if re.search(r"env\.reset\((\*\*|seed=)", source) else []
