"""`JaxEnv`, the interface of an environment that the compiled engine can run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.envs.step_validation import limit_info
from acritic.errors import AcriticError
from acritic.storage.pytrees import is_prng_key

_NUMERIC_TYPES = Array, np.ndarray, np.number, np.bool_, int, float


class JaxEnv(ABC):
    """A single environment, written as pure functions of a state that JAX can trace.

    acritic vectorises it, resets it and applies the time limit. Observations and actions are
    members of the Gymnasium spaces, as JAX arrays. The state is any pytree of arrays and PRNG keys,
    whose structure, shapes and kinds of dtype never change.

    A subclass may also define these methods:

    - `action_masks(state)` returns a boolean array that marks the valid discrete actions.
    - `compute_reward(achieved_goal, desired_goal, info)` enables hindsight relabelling.
    - `render(state)` returns an RGB image as a uint8 array, for videos. It isn't traced.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_steps: int
    """Episodes are truncated after this many steps."""
    fast_keys: bool = False
    """Whether keys may use acritic's own PRNG, which is faster on a CPU but doesn't support
    `jax.random.poisson`."""
    cheap_reset: bool = False
    """Whether a reset is so cheap that computing one at every step is faster than keeping a pool of
    initial states."""
    critic_only: tuple[str, ...] = ()
    """The keys of a `Dict` observation that only the critic reads, unless the run names others."""
    needs_gpu: bool = False
    """Whether the environment can't run on a CPU."""

    @abstractmethod
    def reset(self, key: Array) -> tuple[Any, Any]:
        """Start an episode.

        Args:
            key: The PRNG key for all of the reset's randomness.

        Returns:
            The initial state and its observation.
        """

    @abstractmethod
    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, ...]:
        """Take one step. It must neither reset the environment nor apply `max_steps`.

        It may be called again after a terminal state, and that result is ignored.

        Args:
            state: The state that `reset` or the previous step returned.
            action: A member of `action_space`.
            key: The PRNG key for all of the step's randomness.

        Returns:
            The next state, its observation, the scalar reward and whether the state is terminal.
            A fifth value may be an `info` dict with the same keys at every step. Its scalars are
            logged, and NaN means that the step omits that key.
        """


def get_jax_env_attribute(env: Any, name: str) -> Any:
    """Return an optional attribute of `JaxEnv`, or its default if `env` doesn't inherit it."""
    return getattr(env, name, getattr(JaxEnv, name))


def validate_jax_step_result(result: Any) -> tuple:
    """Return the `result` of `JaxEnv.step` as five values, with only the scalars of its `info`.

    Raises:
        AcriticError: If `result` isn't a tuple of four values, or of four values and a dict.
    """
    if isinstance(result, tuple) and len(result) == 4:
        return *result, {}
    if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
        raise AcriticError(
            "A JAX environment's step must return state, obs, reward, terminated, and optionally "
            "a dict of info."
        )
    return *result[:4], limit_info(_read_traced_scalars(result[4]))


def _read_traced_scalars(info: Mapping, prefix: str = "") -> dict[str, Array]:
    """Return the scalars in `info` as float32, with nested keys joined by dots."""
    scalars: dict[str, Array] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            scalars |= _read_traced_scalars(value, f"{prefix}{key}.")
        elif isinstance(value, _NUMERIC_TYPES) and jnp.size(value) == 1 and not is_prng_key(value):
            scalars[f"{prefix}{key}"] = jnp.float32(value).reshape(())
    return scalars
