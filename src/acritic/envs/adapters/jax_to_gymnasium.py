"""`JaxToGymnasium`, which gives a JAX environment Gymnasium's interface."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from acritic.envs.jax_env import JaxEnv, get_jax_env_attribute, validate_jax_step_result
from acritic.errors import AcriticError
from acritic.utils.matmul_precision import require_full_precision


class JaxToGymnasium(gymnasium.Env):
    """A Gymnasium environment that steps a `JaxEnv` and applies its time limit.

    It runs on the CPU unless the environment has `needs_gpu`. Instances that wrap the same
    `jax_env` share its compiled functions.

    Args:
        jax_env: The environment. Its `render` and `action_masks` are exposed if it has them.
    """

    def __init__(self, jax_env: JaxEnv) -> None:
        self.jax_env = jax_env
        # A space holds a random generator, which parallel instances must not share.
        self.observation_space = copy.deepcopy(jax_env.observation_space)
        self.action_space = copy.deepcopy(jax_env.action_space)
        self._compiled = _get_compiled_methods(jax_env)
        self._state: Any = None
        self._step_count: int | None = None
        if hasattr(jax_env, "render"):
            self.render_mode = "rgb_array"
            self.metadata = {"render_modes": ["rgb_array"]} | getattr(jax_env, "metadata", {})
        if hasattr(jax_env, "action_masks"):
            self.action_masks = lambda: jax.device_get(self._compiled.action_masks(self._state))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """See `gymnasium.Env.reset`. `options` is ignored."""
        super().reset(seed=seed)
        self._state, obs = self._compiled.reset(self._draw_key_data())
        self._step_count = 0
        return _cast_to_space(self.observation_space, obs, "observation"), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """See `gymnasium.Env.step`.

        Raises:
            AcriticError: If `action` or the observation has the wrong shape, or is outside a
                `Discrete` space.
        """
        if self._step_count is None:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step().")
        action = _cast_to_space(self.action_space, action, "action")
        result = self._compiled.step(self._state, action, self._draw_key_data())
        self._state, obs, reward, terminated, info = result
        self._step_count += 1
        terminated = bool(np.asarray(terminated).item())
        truncated = not terminated and self._step_count >= self.jax_env.max_steps
        return (
            _cast_to_space(self.observation_space, obs, "observation"),
            float(np.asarray(reward).item()),
            terminated,
            truncated,
            jax.device_get(info),
        )

    def render(self) -> Any:
        """Return the JAX environment's image of the current state."""
        return self.jax_env.render(self._state)  # type: ignore[attr-defined]

    def _draw_key_data(self) -> np.ndarray:
        """Draw the 64 bits of a new key from `np_random`, which is cheaper than splitting a key."""
        return self.np_random.bit_generator.random_raw(1).view(np.uint32)


class _CompiledMethods:
    """The jitted methods of one environment, which take a key's raw data in place of the key."""

    def __init__(self, env: Any) -> None:
        self.env = env
        device = jax.devices("gpu" if get_jax_env_attribute(env, "needs_gpu") else "cpu")[0]
        sharding = jax.sharding.make_single_device_sharding(device)

        def reset(key_data: jax.Array) -> tuple:
            return env.reset(_wrap_key_data(key_data))

        def step(state: Any, action: Any, key_data: jax.Array) -> tuple:
            return validate_jax_step_result(env.step(state, action, _wrap_key_data(key_data)))

        self.reset = _jit_with_full_precision(reset, out_shardings=sharding)
        self.step = _jit_with_full_precision(step, out_shardings=sharding)
        self.action_masks = _jit_with_full_precision(lambda state: env.action_masks(state))

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_compiled_methods, (self.env,)


# The key is the environment's id, since it needn't be hashable. An entry keeps its environment
# alive, so the id can't be reused, and it is removed with the last JaxToGymnasium that uses it.
_COMPILED_METHODS = weakref.WeakValueDictionary[int, _CompiledMethods]()


def _get_compiled_methods(env: JaxEnv) -> _CompiledMethods:
    methods = _COMPILED_METHODS.get(id(env))
    return methods or _COMPILED_METHODS.setdefault(id(env), _CompiledMethods(env))


def _wrap_key_data(key_data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def _jit_with_full_precision(function: Callable, **jit_options: Any) -> Callable:
    def call_function(*args: Any) -> Any:
        with require_full_precision():
            return function(*args)

    return jax.jit(call_function, **jit_options)


def _cast_to_space(space: gymnasium.Space, value: Any, role: str) -> Any:
    """Return a NumPy copy of `value` with the structure and dtypes of `space`.

    `role` is "observation" or "action", for error messages.
    """
    if isinstance(space, spaces.Dict):
        return {key: _cast_to_space(part, value[key], role) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        pairs = zip(space, value, strict=True)
        return tuple(_cast_to_space(part, item, role) for part, item in pairs)

    array = np.asarray(value).astype(space.dtype)
    if array.shape != space.shape:
        raise AcriticError(
            f"An {role} has shape {array.shape}, but its space, {space}, needs {space.shape}. "
            "Change one to match the other."
        )
    if isinstance(space, spaces.Discrete):
        # JAX would silently clamp an index that is out of range.
        if not space.start <= int(array) < space.start + space.n:
            raise AcriticError(
                f"The {role} {array} is outside its space, {space}. "
                f"Keep every {role} in that space, or enlarge the space."
            )
        return array[()]
    return array
