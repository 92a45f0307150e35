"""The loop of acting and stepping in JAX, for training, evaluation and experiments."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from acritic.clock import RandomStream
from acritic.engines.compiled.reset_pool import (
    ResetState,
    init_reset_state,
    reset_from_pool,
    select_by_env,
)
from acritic.envs.jax_env import get_jax_env_attribute
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.preprocessing.features import get_action_mask
from acritic.spaces.mask_ops import is_action_valid
from acritic.transition import Transition
from acritic.types import Behaviour, PyTree

Accumulator = TypeVar("Accumulator")


class UnrollState(NamedTuple):
    """The state of the parallel environments between two steps.

    Attributes:
        env_states: Each environment's state.
        obs: Each environment's raw observation.
        step: The number of steps in each environment's current episode.
        episode_return: The sum of that episode's rewards so far.
        memory: The behaviour's memory.
        vector_step: The number of steps that each environment has taken in total.
        reset_state: The state of pooled resets, or None if they aren't used.
    """

    env_states: PyTree
    obs: Array
    step: Array
    episode_return: Array
    memory: PyTree
    vector_step: Array
    reset_state: ResetState | None = None


class Unroller(NamedTuple):
    """Steps parallel JAX environments with the actions of a behaviour. Its methods are traceable.

    The `extras` of each resulting transition are the scalars in its step's `info`.

    Attributes:
        vec_env: The environments.
        behaviour: Chooses the actions. Its counter is `vector_step`.
        seed: The seed from which the environments' keys are derived.
        stream: The random stream of those keys.
        max_episode_steps: The length at which an episode is truncated.
        auto_reset: Whether a new episode starts when one ends. Otherwise the environment keeps
            stepping past the end, and the caller must ignore those transitions.
        is_true_in_any_run: The argument of that name to `reset_from_pool`.
    """

    vec_env: JaxVecEnv
    behaviour: Behaviour
    seed: Array
    stream: RandomStream
    max_episode_steps: Array | int
    auto_reset: bool = False
    is_true_in_any_run: Callable[[Array], Array] = jnp.any

    def init_state(
        self, env_count: int, memory: PyTree = None, counter: Array | int = 0
    ) -> UnrollState:
        """Return the state at the start of `env_count` episodes.

        Args:
            env_count: The number of parallel environments.
            memory: The behaviour's initial memory.
            counter: The position in `stream` of the keys for the initial resets.
        """
        reset_state = None
        if self.auto_reset and not get_jax_env_attribute(self.vec_env.env, "cheap_reset"):
            reset_state = init_reset_state(self.vec_env, self.seed, env_count)
            env_states, obs = reset_state.pool.states_and_obs  # The first step replaces these.
        else:
            env_states, obs = self.vec_env.reset(self.get_keys(counter, env_count))
        return UnrollState(
            env_states=env_states,
            obs=obs,
            step=jnp.zeros(env_count, jnp.int32),
            episode_return=jnp.zeros(env_count, jnp.float32),
            memory=memory,
            vector_step=jnp.int32(0),
            reset_state=reset_state,
        )

    def get_keys(self, counter: Array | int, key_count: int) -> Array:
        """Return `key_count` random keys for the position `counter` in this unroller's stream."""
        return self.vec_env.derive_keys(self.seed, self.stream, counter, key_count)

    def fold_steps(
        self,
        params: PyTree,
        state: UnrollState,
        accumulator: Accumulator,
        accumulate: Callable[[Accumulator, UnrollState, Transition], Accumulator],
        should_continue: Callable[[UnrollState, Accumulator], Array],
    ) -> tuple[UnrollState, Accumulator]:
        """Step the environments in a while loop, and reduce the transitions to one value.

        Args:
            params: The behaviour's first argument.
            state: The initial state.
            accumulator: The initial value of the reduction.
            accumulate: Maps the accumulator, the state before a step, and that step's transitions
                to the next accumulator.
            should_continue: Returns whether to take another step.

        Returns:
            The final state and accumulator.
        """

        def run_step(carry: tuple[UnrollState, Accumulator]) -> tuple[UnrollState, Accumulator]:
            state, accumulator = carry
            next_state, row = self.step_envs(params, state)
            return next_state, accumulate(accumulator, state, row)

        return jax.lax.while_loop(
            lambda carry: should_continue(*carry), run_step, (state, accumulator)
        )

    def collect_rollout(self, params: PyTree, state: UnrollState) -> Transition:
        """Return the next `max_episode_steps` rows, acting with the behaviour's `params`."""
        _, rollout = jax.lax.scan(
            lambda state, _: self.step_envs(params, state),
            state,
            length=int(self.max_episode_steps),
        )
        return rollout

    def step_envs(self, params: PyTree, state: UnrollState) -> tuple[UnrollState, Transition]:
        """Take one step in each environment, and return the next state and the transitions."""
        env_states, obs, step, episode_return, memory, vector_step, reset_state = state
        env_count = len(step)
        if reset_state:
            reset_state, (env_states, obs) = reset_from_pool(
                self.vec_env, self.seed, reset_state, (env_states, obs), self.is_true_in_any_run
            )

        action, memory, record = self.behaviour(params, memory, obs, step == 0, vector_step)
        keys = self.get_keys(vector_step + 1, 2 * env_count if self.auto_reset else env_count)
        env_states, next_obs, reward, terminated, info = self.vec_env.step(
            env_states, action, keys[:env_count]
        )
        spec = self.vec_env.codec.build_spec()
        if spec.mask_components:
            # Compiled code can't raise, so an invalid action gets a NaN reward that stops the loop.
            is_valid = is_action_valid(get_action_mask(spec, obs), spec.nvec, action, jnp).all(-1)
            reward = jnp.where(is_valid, reward, jnp.nan)
        row = Transition(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=step + 1 >= self.max_episode_steps,
            step=step,
            record=record,
            extras=info or None,
        )

        step = step + 1
        episode_return = episode_return + reward
        if self.auto_reset:
            step = jnp.where(row.ended, 0, step)
            episode_return = jnp.where(row.ended, 0, episode_return)
        if reset_state:
            reset_state = reset_state._replace(needs_reset=row.ended)
        elif self.auto_reset:
            env_states, next_obs = jax.tree.map(
                functools.partial(select_by_env, row.ended),
                self.vec_env.reset(keys[env_count:]),
                (env_states, next_obs),
            )
        next_state = UnrollState(
            env_states, next_obs, step, episode_return, memory, vector_step + 1, reset_state
        )
        return next_state, row
