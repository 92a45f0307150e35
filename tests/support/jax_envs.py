"""Small JAX environments, and a way to collect their transitions without a learner."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import acritic
from acritic.clock import RandomStream
from acritic.engines.compiled.unroll import Unroller
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv

ROLLOUT_SEED = 3


class CountdownEnv(acritic.JaxEnv):
    """Observes the number that `reset` sampled, and the remaining steps. Its state holds a key."""

    observation_space = Box(0, 9, (2,))
    action_space = Box(-1, 1, (1,))
    max_steps = 6

    def reset(self, key):
        sample = jax.random.uniform(key)
        obs = jnp.array([sample, 3 + jnp.floor(6 * sample)])
        return (obs, key), obs

    def step(self, state, action, key):
        (sample, remaining), state_key = state
        obs = jnp.array([sample, remaining - 1])
        state_key = jax.random.fold_in(state_key, 1)
        reward = jax.random.uniform(state_key) - action[0] ** 2
        info = {"cost": 2.0, "left": {"steps": obs[1]}, "array": obs, "word": "a", "key": state_key}
        return (obs, state_key), obs, reward, obs[1] == 0, info

    def render(self, state):
        return np.full((16, 16, 3), 20 * state[0][1], np.uint8)


class SlopeEnv(acritic.JaxEnv):
    """A deterministic environment whose episodes can terminate or be truncated.

    The last observation component is the constant `load`.
    """

    observation_space = Box(-9, 9, (3,))
    action_space = Box(-1, 3, (1,))
    max_steps = 7
    fast_keys = True
    cheap_reset = True

    def __init__(self, load=1.0, reward_scale=1.0):
        self.load = load
        self.reward_scale = reward_scale

    def reset(self, key):
        state = jnp.array([0.0, 1.0])
        return state, jnp.append(state, self.load)

    def step(self, state, action, key):
        state = jnp.array([state[0] + 0.2 * action[0], 0.9 * state[1] - 0.1 * action[0]])
        reward = -self.reward_scale * jnp.sum(state**2)
        return state, jnp.append(state, self.load), reward, state[0] > 1.2


@pytest.fixture(autouse=True)
def share_compiled_functions(monkeypatch):
    """Let runs on equal environments share compiled functions, as runs on a built-in one do.

    Otherwise each run on a custom environment is traced again, in case its code has changed.
    """
    create_vec_env = JaxVecEnv.from_resolved_env

    def create_shared_vec_env(resolved_env):
        env = resolved_env.jax_env
        key = type(env), repr(vars(env)), repr(resolved_env.codec.to_dict())
        return create_vec_env(dataclasses.replace(resolved_env, compilation_key=key))

    monkeypatch.setattr(JaxVecEnv, "from_resolved_env", create_shared_vec_env)


def collect_zero_action_rollout(env, env_count, step_count):
    """Return `[step_count, env_count]` NumPy transitions of `env`, with automatic resets."""
    resolved_env = resolve_env(env)
    actions = np.zeros((env_count, resolved_env.codec.build_spec().action_size), np.float32)
    unroller = Unroller(
        JaxVecEnv.from_resolved_env(resolved_env),
        lambda *_: (jnp.asarray(actions), None, None),
        np.uint32(ROLLOUT_SEED),
        RandomStream.ENVIRONMENT,
        resolved_env.max_episode_steps,
        auto_reset=True,
    )

    def collect_rollout():
        state = unroller.init_state(env_count)
        return jax.lax.scan(lambda x, _: unroller.step_envs(None, x), state, length=step_count)[1]

    return jax.tree.map(np.array, jax.jit(collect_rollout)())
