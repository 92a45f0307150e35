"""Functions that look through the wrappers of an environment."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorWrapper


def iter_layers(env: Any) -> Iterator[Any]:
    """Yield `env` and each layer that it wraps, including a `SyncVectorEnv`'s sub-environments."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from iter_layers(env.env)
    if isinstance(env, SyncVectorEnv):
        for sub_env in env.envs:
            yield from iter_layers(sub_env)


def unwrap_env(env: Any) -> Any:
    """Return the innermost environment of `env`, which need not derive from `gymnasium.Env`."""
    return getattr(env, "unwrapped", env)


def close_env(env: Any) -> None:
    """Call `env.close()` if it has that method."""
    if hasattr(env, "close"):
        env.close()


def get_env_name(env: Any) -> str:
    """Return the registered id of `env`, or else the name of the instance's class or factory."""
    spec = getattr(env, "spec", None)
    if isinstance(spec, EnvSpec):
        return spec.id
    env = unwrap_env(env)
    return getattr(env, "__name__", type(env).__name__)


def find_time_limit(env: Any) -> int | None:
    """Return the steps after which a `TimeLimit` wrapper truncates every episode, or None."""
    unwrapped = unwrap_env(env)
    if isinstance(unwrapped, SyncVectorEnv):
        sub_env_limits = [find_time_limit(sub_env) or 0 for sub_env in unwrapped.envs]
        return max(sub_env_limits) if all(sub_env_limits) else None
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)
