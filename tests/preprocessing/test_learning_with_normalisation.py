"""Learning a known policy from badly scaled observations and rewards."""

import runpy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

import acritic

pytestmark = pytest.mark.slow
OPTIONS = {"progress": False, "eval_every": 0, "eval_episodes": 2}


class OffsetRewardEnv(acritic.JaxEnv):
    """The best action is half the observation. Every reward includes a constant of 1,000."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))
    max_steps = 20
    fast_keys = True

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return x, x

    def step(self, x, action, key):
        return *self.reset(key), 1000 - jnp.square(action - x / 2), False


class CliffEnv(OffsetRewardEnv):
    """Instead of the constant, an action above 0.9 has a penalty of a million."""

    def step(self, x, action, key):
        return *self.reset(key), -jnp.square(action - x / 2) - 1e6 * (action > 0.9), False


class TimestampEnv(gymnasium.Env):
    """The best action is half of a small offset from 1.7e9, where float32 has a spacing of 128."""

    observation_space = Dict(gear=Discrete(2), time=Box(-np.inf, np.inf, (2,), np.float64))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return {"gear": 0, "time": np.array([self.x**2, 1.7e9 + self.x])}, {}

    def step(self, action):
        reward = -((action[0] - self.x / 2) ** 2)
        return self.reset()[0], reward, True, False, {}


def test_a_reward_offset_changes_the_values_but_not_the_policy():
    policy = acritic.train(
        "sac", OffsetRewardEnv, 4000, gamma=0.9, width=32, **OPTIONS
    ).final_policy
    assert_allclose([policy.act([x])[0] for x in (-0.8, 0.8)], [-0.4, 0.4], atol=0.1)
    assert policy.value([0.0]) == pytest.approx(10_000, abs=2)


def test_an_avoidable_huge_penalty_does_not_prevent_learning():
    policy = acritic.train("sac", CliffEnv, 4000, gamma=0.9, width=32, **OPTIONS).final_policy
    assert_allclose([policy.act([x])[0] for x in (-0.8, 0.8)], [-0.4, 0.4], atol=0.2)


def test_a_small_change_of_a_large_component_reaches_the_policy_and_its_exports(tmp_path):
    acritic.train("ppo", TimestampEnv, 1000, width=16, out=tmp_path / "run", **OPTIONS)
    acritic.resume(tmp_path / "run", env=TimestampEnv, steps=6000, progress=False)
    policy = acritic.load(tmp_path / "run")
    assert policy.codec.observations.origins == [0, 0, 1.7e9]
    observations = [{"gear": 0, "time": np.array([0.64, 1.7e9 + x])} for x in (-0.8, 0.8)]
    assert_allclose(policy.act_batch(observations)[:, 0], [-0.4, 0.4], atol=0.1)
    assert acritic.evaluate(policy, TimestampEnv).mean > -0.01

    for suffix in "onnx", "py", "c":
        assert policy.export(tmp_path / f"policy.{suffix}").difference < 1e-4
    exported_act = runpy.run_path(tmp_path / "policy.py")["act"]
    assert_allclose([exported_act(obs)[0] for obs in observations], [-0.4, 0.4], atol=0.1)
    assert "1.3e+02" in (tmp_path / "policy.c").read_text()  # The warning gives float32's spacing.
