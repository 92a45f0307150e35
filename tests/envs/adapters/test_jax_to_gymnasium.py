"""JAX environments behind Gymnasium's interface."""

import copy
import gc
import pickle
import weakref

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from acritic.envs.adapters.jax_to_gymnasium import JaxToGymnasium
from acritic.envs.exact import LinearQuadratic, ShortCorridor
from acritic.envs.jax_env import JaxEnv
from acritic.errors import AcriticError

INCREMENT_ACTION = {"increment": 1, "bonus": [0.0]}


class NestedSpacesEnv(JaxEnv):
    """Has a random reward, and nested spaces with dtypes that JAX doesn't produce."""

    max_steps = 3
    observation_space = spaces.Dict(
        count=spaces.Discrete(9, start=1),
        parts=spaces.Tuple([spaces.Box(0, 1, (2,), np.float64), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Dict(increment=spaces.Discrete(2), bonus=spaces.Box(-1, 1, (1,)))
    trace_count = 0

    def reset(self, key):
        return jnp.int32(1), self.get_obs(1, key)

    def step(self, state, action, key):
        self.trace_count += 1
        state += action["increment"]
        return state, self.get_obs(state, key), action["bonus"][0] + jax.random.uniform(key), False

    def get_obs(self, count, key):
        noise = jax.random.uniform(key, (2,))
        return {"count": count, "parts": (noise, noise > 0.5)}


def collect_rewards(env, seed):
    env.reset(seed=seed)
    return [env.step(INCREMENT_ACTION)[1] for _ in range(3)]


def test_nested_observations_have_the_dtypes_of_their_spaces():
    env = JaxToGymnasium(NestedSpacesEnv())
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    obs = env.step(INCREMENT_ACTION)[0]
    assert obs["count"] == 2 and type(obs["count"]) is np.int64
    assert [part.dtype for part in obs["parts"]] == [np.float64, np.int8]
    assert obs["parts"][0].flags.writeable


def test_seeds_determine_episodes_and_instances_share_one_compilation():
    jax_env = NestedSpacesEnv()
    first, second = JaxToGymnasium(jax_env), JaxToGymnasium(jax_env)
    rewards = collect_rewards(first, seed=1)
    assert rewards == collect_rewards(second, seed=1)
    other_rewards = collect_rewards(first, seed=None) + collect_rewards(second, seed=2)
    assert len(set(rewards + other_rewards)) == 9
    assert jax_env.trace_count == 1
    assert first.action_space is not second.action_space

    reference = weakref.ref(jax_env)
    del jax_env, first, second
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_clone_in_mid_episode_continues_identically(clone):
    env = JaxToGymnasium(LinearQuadratic())
    env.reset(seed=0)
    np.testing.assert_array_equal(clone(env).step([1.0])[0], env.step([1.0])[0])


def test_step_before_reset_and_invalid_actions_raise():
    env = JaxToGymnasium(ShortCorridor())
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(AcriticError, match="action 2 is outside"):
        env.step(2)
    with pytest.raises(AcriticError, match=r"action has shape \(2,\)"):
        env.step([0, 1])
