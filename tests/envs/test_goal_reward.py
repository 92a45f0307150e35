"""The checks of `compute_reward` before training, and its isolation from the environment."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from acritic import AcriticError
from acritic.envs.goal_reward import GoalReward
from acritic.envs.resolution import resolve_env


class Line(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(-np.inf, np.inf, (1,)),
        desired_goal=spaces.Box(-np.inf, np.inf, (1,)),
    )

    def __init__(self):
        self.threshold, self.position, self.goal = 5.0, np.zeros(1), np.ones(1)
        self.distances = {"all": []}
        self.generator = np.random.default_rng(0)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (abs(achieved_goal - desired_goal).sum(-1) > self.threshold)


class ReadsPosition(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(self.position, desired_goal, info)


class ReadsGoal(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, self.goal, info)


class AssignsGoal(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        self.goal = desired_goal
        return super().compute_reward(achieved_goal, desired_goal, info)


class MutatesArray(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        self.position[:] = achieved_goal[-1]
        return super().compute_reward(achieved_goal, desired_goal, info)


class AppendsToList(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        self.distances["all"].append(0)
        return super().compute_reward(achieved_goal, desired_goal, info)


class Noisy(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) + self.generator.normal()


class ProgressReward:
    previous = 0.0

    def __call__(self, distance):
        progress, self.previous = self.previous - distance, distance
        return progress


class Delegating(Line):
    def __init__(self):
        super().__init__()
        self.progress = ProgressReward()

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.progress(abs(achieved_goal - desired_goal).sum(-1))


class CatchesKeyError(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        try:
            return info["reward"]
        except KeyError:
            return super().compute_reward(achieved_goal, desired_goal, info)


def get_state(env):
    state = vars(env) | {"generator": env.generator.bit_generator.state}
    return copy.deepcopy(state | {"progress": vars(state.get("progress", ProgressReward()))})


@pytest.mark.parametrize(
    ("env_class", "cause"),
    [
        (ReadsPosition, "doesn't depend on both achieved_goal and desired_goal"),
        (ReadsGoal, "doesn't depend on both achieved_goal and desired_goal"),
        (AssignsGoal, "modifies the attribute goal"),
        (MutatesArray, "modifies the attribute position"),
        (AppendsToList, "modifies the attribute distances"),
        (Noisy, "different rewards for the same goals"),
        (Delegating, "modifies the attribute previous"),
        (CatchesKeyError, "reads its info"),
    ],
)
def test_an_impure_compute_reward_is_rejected_and_leaves_the_environment_unchanged(
    env_class, cause
):
    env = env_class()
    expected = get_state(env)
    with pytest.raises(AcriticError, match=cause):
        GoalReward.from_resolved_env(resolve_env(env)).check_auto_hindsight()
    np.testing.assert_equal(get_state(env), expected)


def make_frozen_normaliser(env):
    env = wrappers.NormalizeReward(env)
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (make_frozen_normaliser, "NormalizeReward"),
        (lambda env: wrappers.RepeatAction(env, 4), "RepeatAction"),
        (lambda env: wrappers.ClipReward(env, -0.5, 0.5), "ClipReward"),
    ],
)
def test_a_wrapper_that_changes_rewards_is_named(wrap, name):
    with pytest.raises(AcriticError, match=name):
        GoalReward.from_resolved_env(
            resolve_env(wrappers.TimeLimit(wrap(Line()), 5))
        ).check_auto_hindsight()


def test_a_pure_method_works_through_properties_helpers_and_transparent_wrappers():
    closed = []

    class Configured(Line):
        def __init__(self):
            super().__init__()
            self.helper, self.indices = Line(), [0]

        def __del__(self):
            closed.append(self)

        @property
        def scale(self):
            return self.unwrapped.threshold * self.weight

        @functools.cached_property
        def weight(self):
            return 2

        def compute_reward(self, achieved_goal, desired_goal, info):
            achieved_goal = achieved_goal[..., self.indices]
            return self.scale * self.helper.compute_reward(achieved_goal, desired_goal, info)

    env = wrappers.TimeLimit(wrappers.ClipAction(wrappers.StickyAction(Configured(), 0.1)), 5)
    vector_env = gymnasium.vector.SyncVectorEnv([lambda: wrappers.RecordEpisodeStatistics(env)])
    reward = GoalReward.from_resolved_env(resolve_env(vector_env)).check_auto_hindsight()
    assert reward.takes_batches
    assert reward(np.float32([[0], [9]]), np.float32([[1], [1]])).tolist() == [0, -10]
    del reward
    assert closed == [] and "weight" not in vars(env.unwrapped)
