"""Episode resets for a JAX environment whose `reset` is expensive.

Under `vmap`, resetting one environment costs as much as resetting all of them. So initial states
are computed a batch at a time into a pool, from which each finished episode takes the next one.

The run's n-th episode always starts from the n-th key. The pool is therefore only a cache: when it
is refilled doesn't affect the run, and checkpoints omit it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.clock import RandomStream
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.types import PyTree


class ResetPool(NamedTuple):
    """The initial states of `env_count` consecutive episodes.

    Attributes:
        states_and_obs: The result of `JaxVecEnv.reset` for those episodes.
        end_episode: The index of the first episode after them.
    """

    states_and_obs: tuple[PyTree, Array]
    end_episode: Array


class ResetState(NamedTuple):
    """The state of pooled resets.

    Attributes:
        needs_reset: Whether each environment starts a new episode before its next step.
        episode_count: The number of episodes started so far, over all environments.
        pool: The cached initial states.
    """

    needs_reset: Array
    episode_count: Array
    pool: ResetPool


def init_reset_state(vec_env: JaxVecEnv, seed: Array, env_count: int) -> ResetState:
    """Return a state with an empty pool, in which every environment needs a reset.

    Only the training loop then has to compile `reset`, and not the initialisation too.
    """
    shapes = jax.eval_shape(
        lambda: vec_env.reset(vec_env.derive_keys(seed, RandomStream.RESET, 0, env_count))
    )
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return ResetState(jnp.ones(env_count, bool), jnp.int32(0), ResetPool(zeros, jnp.int32(0)))


def reset_from_pool(
    vec_env: JaxVecEnv,
    seed: Array,
    reset_state: ResetState,
    states_and_obs: tuple[PyTree, Array],
    is_true_in_any_run: Callable[[Array], Array],
) -> tuple[ResetState, tuple[PyTree, Array]]:
    """Start a new episode in each environment that needs one.

    Args:
        vec_env: The environments.
        seed: The run's seed.
        reset_state: The state of the pool.
        states_and_obs: The current states and observations.
        is_true_in_any_run: Returns whether a condition holds in any of the vmapped runs.
            Branching on that result keeps each `cond` a real branch under `vmap`.

    Returns:
        The new `reset_state` and `states_and_obs`.
    """
    needs_reset, episode_count, pool = reset_state
    env_count = len(needs_reset)
    episode_indices = episode_count + jnp.cumsum(needs_reset, dtype=jnp.int32) - 1

    def fill_pool() -> ResetPool:
        episodes = episode_count + jnp.arange(env_count, dtype=jnp.int32)
        keys = jax.vmap(lambda index: vec_env.derive_key(seed, RandomStream.RESET, index))(episodes)
        return ResetPool(vec_env.reset(keys), episode_count + env_count)

    def start_episodes() -> tuple[ResetPool, PyTree]:
        is_exhausted = is_true_in_any_run(episode_indices[-1] >= pool.end_episode)
        new_pool = jax.lax.cond(is_exhausted, fill_pool, lambda: pool)
        pool_indices = jnp.maximum(episode_indices - (new_pool.end_episode - env_count), 0)

        def reset_leaf(is_shared: bool, initial: Array, current: Array) -> Array:
            if is_shared:
                return jnp.where(needs_reset.all(), initial, current)
            return select_by_env(needs_reset, initial[pool_indices], current)

        is_shared = _find_shared_leaves(states_and_obs)
        return new_pool, jax.tree.map(
            reset_leaf, is_shared, new_pool.states_and_obs, states_and_obs
        )

    pool, states_and_obs = jax.lax.cond(
        is_true_in_any_run(needs_reset.any()), start_episodes, lambda: (pool, states_and_obs)
    )
    return ResetState(jnp.zeros_like(needs_reset), episode_indices[-1] + 1, pool), states_and_obs


def select_by_env(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Select between two arrays along their first axis, by a `condition` of shape `[envs]`."""
    return jnp.where(condition.reshape(-1, *[1] * (if_false.ndim - 1)), if_true, if_false)


def _find_shared_leaves(states: PyTree) -> PyTree:
    """Return whether each leaf has no environment axis, like MuJoCo Warp's list of contacts."""
    ranks = []
    jax.eval_shape(jax.vmap(lambda state: ranks.append(jax.tree.map(jnp.ndim, state))), states)
    return jax.tree.map(lambda rank, leaf: rank == leaf.ndim, ranks[0], states)
