"""gymnax's environments as `JaxEnv`s."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jax import Array

from acritic.envs.jax_env import JaxEnv
from acritic.errors import AcriticError, suggest_close_match
from acritic.types import PyTree


class GymnaxEnv(JaxEnv):
    """Calls a gymnax environment's `reset_env` and `step_env`, since its `step` resets by itself.

    Args:
        env: The environment, as `gymnax.make` returns it.
        params: Its parameters; by default `env.default_params`.

    Raises:
        AcriticError: If `env` is one of gymnax's wrappers.
    """

    def __init__(self, env: Any, params: Any = None) -> None:
        if not hasattr(type(env), "step_env"):
            raise AcriticError(
                f"{type(env).__name__} wraps `step`, which resets by itself, and acritic calls "
                "step_env. Pass the environment as gymnax.make returns it, without wrappers."
            )
        self.__name__ = getattr(env, "name", type(env).__name__)
        self.env = env
        self.params = env.default_params if params is None else params
        self.observation_space = _to_gymnasium_space(env.observation_space(self.params))
        self.action_space = _to_gymnasium_space(env.action_space(self.params))
        self.max_steps = int(self.params.max_steps_in_episode)
        self.metadata = {"render_fps": 15}

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        """See `JaxEnv.reset`."""
        obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, state: PyTree, action: PyTree, key: Array) -> tuple:
        """See `JaxEnv.step`."""
        obs, state, reward, terminated, info = self.env.step_env(key, state, action, self.params)
        if not hasattr(self.env, "is_truncated"):
            # In these versions of gymnax, the flag is also set at the time limit.
            terminated &= state.time < self.max_steps
        info = {name: value for name, value in info.items() if name != "discount"}
        return state, obs, reward, terminated, info

    def render(self, state: PyTree) -> np.ndarray:
        """Return an RGBA image of `state`, or raise `AcriticError` if gymnax can't draw it."""
        visualizer = self._visualizer
        is_first_frame = not visualizer.state_seq
        visualizer.state_seq = [jax.device_get(state)]
        if is_first_frame:
            visualizer.init()
        if not (visualizer.ax.has_data() or visualizer.ax.artists):
            raise AcriticError(
                f"gymnax can't draw {self.env.name}, so it can't be recorded. "
                "Score the policy with acritic.evaluate instead."
            )
        visualizer.update(0)
        visualizer.fig.canvas.draw()
        return np.array(visualizer.fig.canvas.buffer_rgba())

    @functools.cached_property
    def _visualizer(self) -> Any:
        from gymnax.visualize import Visualizer

        return Visualizer(self.env, self.params, [])


def load(name: str, /, **kwargs: Any) -> GymnaxEnv:
    """Build one of gymnax's registered environments.

    Args:
        name: Its id.
        **kwargs: Fields of its `params`, and arguments of its class.

    Raises:
        AcriticError: If gymnax isn't installed, or has no environment `name`.
    """
    try:
        import gymnax
    except ModuleNotFoundError as error:
        raise AcriticError(f"{name} needs gymnax ({error}). Run: pip install gymnax") from error
    if name not in gymnax.registered_envs:
        suggestion = suggest_close_match(name, gymnax.registered_envs)
        raise AcriticError(
            f"gymnax has no environment {name!r}.{suggestion} "
            "Choose a name from gymnax.registered_envs."
        )
    field_names = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
    env_kwargs = {key: value for key, value in kwargs.items() if key not in field_names}
    param_overrides = {key: value for key, value in kwargs.items() if key in field_names}
    env, params = gymnax.make(name, **env_kwargs)
    return GymnaxEnv(env, params.replace(**param_overrides))


def _to_gymnasium_space(space: Any) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
        dtype = np.dtype(space.dtype)
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)
    if isinstance(space.spaces, dict):
        return spaces.Dict({key: _to_gymnasium_space(part) for key, part in space.spaces.items()})
    return spaces.Tuple(map(_to_gymnasium_space, space.spaces))
