"""Evaluation of a policy on the host, in an environment whose returns are known."""

import gymnasium
import numpy as np
import pytest
from support.policies import ACTION_BOX, OBSERVATION_BOX, make_linear_policy

from acritic.envs.vector.sync import SyncVecEnv
from acritic.policy.evaluation.config import EvaluationConfig, compute_eval_env_count
from acritic.policy.evaluation.host_rollouts import evaluate_on_host


class CountdownEnv(gymnasium.Env):
    """An episode has 1 to 9 steps, depending on its seed. The reward is `action[0]`."""

    observation_space = OBSERVATION_BOX
    action_space = ACTION_BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.steps_left = int(self.np_random.integers(1, 10))
        return np.float32([self.steps_left, 0, 0]), {}

    def step(self, action):
        assert self.steps_left > 0
        self.steps_left -= 1
        obs = np.float32([self.steps_left, 0, 0])
        return obs, float(action[0]), self.steps_left == 0, False, {"length": self.length}


def run_evaluation(env_count, seed=0, max_steps=100, action_mode="greedy"):
    policy = make_linear_policy(ACTION_BOX, [[0.1, 0], [0, 0], [0, 0]], 0)
    vec_env = SyncVecEnv([CountdownEnv() for _ in range(env_count)], policy.codec)
    return evaluate_on_host(policy, vec_env, EvaluationConfig(7, seed, max_steps, action_mode))


def test_episodes_are_complete_and_do_not_depend_on_the_other_sub_environments():
    single, parallel = run_evaluation(1), run_evaluation(3)
    assert len(set(single.lengths)) > 2 and single.cut == parallel.cut == 0
    np.testing.assert_array_equal(parallel.lengths[::3], single.lengths[:3])
    for result in single, parallel:  # an episode of n steps returns 0.2 · (n + ... + 1)
        n = result.lengths
        np.testing.assert_allclose(result.returns, 0.1 * n * (n + 1), rtol=1e-6)
    assert parallel.info == {"length": pytest.approx(parallel.lengths.mean())}
    assert (run_evaluation(1, seed=1).lengths != single.lengths).any()


def test_the_env_count_is_the_smallest_that_needs_no_extra_round():
    assert [compute_eval_env_count(episodes, 8) for episodes in (10, 3, 16)] == [5, 3, 8]


def test_the_result_reports_truncation_and_sampling():
    complete, truncated = run_evaluation(3), run_evaluation(3, max_steps=4)
    np.testing.assert_array_equal(truncated.lengths, np.minimum(complete.lengths, 4))
    assert truncated.cut == (complete.lengths > 4).sum() > 0
    assert f"{truncated.cut} didn't end" in str(truncated) and "greedy" in str(truncated)
    sampled = run_evaluation(3, action_mode="sampled")
    assert "sampled" in str(sampled) and (sampled.returns != complete.returns).all()
    assert run_evaluation(3, action_mode="sampled").to_dict() == sampled.to_dict()
