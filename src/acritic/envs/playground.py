"""MuJoCo Playground's environments as `JaxEnv`s."""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from acritic.envs.jax_env import JaxEnv
from acritic.errors import AcriticError, import_extra, suggest_close_match
from acritic.types import PyTree
from acritic.utils.matmul_precision import require_full_precision

PRIVILEGED_KEY = "privileged_state"  # the part of an observation that is meant for the critic


class PlaygroundState(NamedTuple):
    """The state of a `Playground` environment."""

    env_state: PyTree  # Playground's own
    randomised_leaves: dict[int, Array]  # the episode's physics, by index among the model's leaves


class Playground(JaxEnv):
    """Adapts a MuJoCo Playground environment.

    It takes the environment without Playground's training wrappers, because those reuse initial
    states and discard final observations.

    Args:
        env: The environment, as `mujoco_playground.registry.load` returns it.
        randomiser: A function such as `registry.get_domain_randomizer` returns, which draws the
            physics of each episode.

    Raises:
        AcriticError: If `env` has a training wrapper, or its config enables `vision`.
    """

    def __init__(self, env: Any, randomiser: Callable | None = None) -> None:
        if _has_training_wrapper(env):
            raise AcriticError(
                f"{type(env).__name__} vectorises or resets the environment, which acritic does "
                "itself. Pass the environment as registry.load returns it."
            )
        config = env.unwrapped._config
        if config.get("vision"):
            raise AcriticError(
                "Playground renders `vision` for a fixed batch size, which acritic doesn't "
                "support. Set vision to false."
            )
        self.__name__ = type(env.unwrapped).__name__
        self.env = env
        self.randomiser = randomiser
        self.action_repeat = config.get("action_repeat", 1)
        self.max_steps = math.ceil(config.episode_length / self.action_repeat)
        self.metadata = {"render_fps": 1 / (env.dt * self.action_repeat)}
        self.needs_gpu = config.get("impl") == "warp" and jax.default_backend() == "gpu"
        # Tracing the physics takes seconds, so all compiled functions share these traces.
        self._reset = jax.jit(functools.partial(_reset_env, self))
        self._step = jax.jit(functools.partial(_step_env, self))
        obs = jax.eval_shape(self.reset, jax.random.key(0, impl="threefry2x32"))[1]
        boxes = jax.tree.map(lambda part: spaces.Box(-np.inf, np.inf, part.shape), obs)
        self.observation_space = spaces.Dict(boxes) if isinstance(obs, Mapping) else boxes
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        has_privileged_state = isinstance(obs, Mapping) and PRIVILEGED_KEY in obs
        self.critic_only = (PRIVILEGED_KEY,) if has_privileged_state else ()

    def __reduce__(self) -> tuple:
        return Playground, (self.env, self.randomiser)

    def __copy__(self) -> "Playground":
        return self  # a copy would trace the physics again

    def reset(self, key: Array) -> tuple[PlaygroundState, PyTree]:
        """See `JaxEnv.reset`."""
        # Both settings are part of the trace cache's key, so fixing them lets callers share it.
        with jax.default_device(None), require_full_precision():
            return self._reset(key)

    def step(self, state: PlaygroundState, action: Array, key: Array) -> tuple:
        """See `JaxEnv.step`. `key` is unused, because Playground keeps one in its state."""
        with jax.default_device(None), require_full_precision():
            return self._step(state, action)

    def render(self, state: PlaygroundState) -> np.ndarray:
        """Return an RGB image of `state`."""
        camera = 0 if self.env.mj_model.ncam else None  # a model's first camera tracks its body
        return self.env.render(state.env_state, height=480, width=640, camera=camera)

    def with_physics(self, randomised_leaves: dict[int, Array]) -> Any:
        """Return Playground's environment with these leaves of its model replaced."""
        if not randomised_leaves:
            return self.env
        leaves, treedef = jax.tree.flatten(self.env.mjx_model)
        leaves = [randomised_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
        return _replace_model(self.env, jax.tree.unflatten(treedef, leaves))


def load(name: str, /, randomise: bool = False, **overrides: Any) -> Playground:
    """Build one of MuJoCo Playground's registered environments.

    Args:
        name: Its name in the registry.
        randomise: Whether to draw each episode's physics with its domain randomiser.
        **overrides: Values for its config, with nested keys joined by dots.

    Raises:
        AcriticError: If Playground isn't installed, has no such environment or randomiser, or
            rejects `overrides`.
    """
    with contextlib.redirect_stdout(sys.stderr):  # Playground prints, and stdout may carry JSON
        registry = import_extra("mujoco_playground", "playground", "MuJoCo Playground").registry
        if name not in registry.ALL_ENVS:
            suggestion = suggest_close_match(name, registry.ALL_ENVS)
            raise AcriticError(
                f"MuJoCo Playground has no environment {name!r}.{suggestion} "
                "Choose a name from mujoco_playground.registry.ALL_ENVS."
            )
        randomiser = registry.get_domain_randomizer(name) if randomise else None
        if randomise and randomiser is None:
            raise AcriticError(
                f"MuJoCo Playground has no domain randomisation for {name}. Omit randomise, or "
                "pass acritic.envs.playground.Playground(env, randomiser) with your own function."
            )
        config = registry.get_default_config(name).lock()
        # Unlike Warp's, the JAX back end's state can move between a GPU and a CPU.
        defaults = {"impl": "jax"} if "impl" in config else {}
        try:
            config.update_from_flattened_dict(defaults | overrides)
        except (KeyError, TypeError) as error:
            raise AcriticError(f"Can't build {name}: {error}. Check env_kwargs.") from error
        return Playground(registry.load(name, config), randomiser)


def _reset_env(adapter: Playground, key: Array) -> tuple[PlaygroundState, PyTree]:
    # Playground expects raw key data, and not typed keys.
    reset_key, physics_key = jax.random.key_data(jax.random.split(key))
    randomised_leaves = {}
    if adapter.randomiser:
        # The randomiser returns a batch of models, and each leaf's batch axis or None.
        model, in_axes = adapter.randomiser(adapter.env.mjx_model, physics_key[None])
        in_axes = jax.tree.map(lambda _, axis: -1 if axis is None else axis, model, in_axes)
        pairs = zip(jax.tree.leaves(model), jax.tree.leaves(in_axes), strict=True)
        randomised_leaves = {
            index: leaf.squeeze(axis) for index, (leaf, axis) in enumerate(pairs) if axis >= 0
        }
    env_state = adapter.with_physics(randomised_leaves).reset(reset_key)
    return PlaygroundState(env_state, randomised_leaves), env_state.obs


def _step_env(adapter: Playground, state: PlaygroundState, action: Array) -> tuple:
    env = adapter.with_physics(state.randomised_leaves)

    def step_once(env_state: PyTree, _: None) -> tuple[PyTree, tuple]:
        env_state = env.step(env_state, action)
        return env_state, (env_state.reward, env_state.done > 0)

    env_state, (rewards, dones) = jax.lax.scan(
        step_once, state.env_state, length=adapter.action_repeat
    )
    was_running = jnp.cumsum(dones) - dones == 0
    obs_and_reward = env_state.obs, rewards.sum(where=was_running)
    terminated = dones.any()
    # Playground terminates an episode whose physics has diverged, and returns NaN for that step.
    # The previous observation and a reward of 0 replace it.
    is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(obs_and_reward)]).all()
    obs, reward = jax.tree.map(
        lambda value, fallback: jnp.where(is_finite | ~terminated, value, fallback),
        obs_and_reward,
        (state.env_state.obs, 0.0),
    )
    return state._replace(env_state=env_state), obs, reward, terminated, env_state.metrics


def _replace_model(env: Any, model: Any) -> Any:
    """Return a shallow copy of `env` and of its wrappers, with `model` as the MJX model."""
    env = copy.copy(env)
    if env.unwrapped is env:
        env._mjx_model = model
    else:
        env.env = _replace_model(env.env, model)
    return env


def _has_training_wrapper(env: Any) -> bool:
    """Return whether any wrapper of `env` is Brax's or Playground's own, and not the user's."""
    while env.unwrapped is not env:
        if type(env).__module__.startswith(("brax.", "mujoco_playground.")):
            return True
        env = env.env
    return False
