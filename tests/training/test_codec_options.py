"""An algorithm's settings determine the history and the goals that its codec provides."""

import numpy as np
import pytest
from gymnasium import spaces

import acritic
from acritic.envs.goal_reward import GoalReward
from acritic.spaces.codec import CodecOptions, SpaceCodec
from acritic.training.codec_options import choose_codec_options, select_goal_reward

ACTION_SPACE = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("name", "value", "default"), [("recurrent", True, 2), ("smoothness", 1, 1)]
)
def test_an_explicit_history_stands_or_is_rejected(name, value, default):
    def get_history(**settings):
        algorithm = acritic.SAC(**{name: value}, **settings)
        return choose_codec_options(algorithm, CodecOptions()).history

    assert (get_history(), get_history(history=3)) == (default, 3)
    with pytest.raises(acritic.AcriticError, match=f"history=0 can't be used: {name} needs"):
        get_history(history=0)


def test_float64_goals_share_an_origin_and_reach_compute_reward_unrounded():
    goal_space = spaces.Box(1e8, 1e8 + 4, (1,), np.float64)
    space = spaces.Dict(achieved_goal=goal_space, desired_goal=goal_space)
    algorithm, plain_codec = acritic.SAC(), SpaceCodec(space, ACTION_SPACE)

    def compute_reward(achieved, desired, info):
        return (achieved - 1e8 - abs(achieved - desired)).sum(-1)

    assert select_goal_reward(algorithm, lambda: GoalReward(plain_codec, compute_reward))
    env_options = CodecOptions(origins=[1e8, 1e8 + 8])
    options = choose_codec_options(algorithm, env_options, plain_codec.goals)
    codec = SpaceCodec(space, ACTION_SPACE, options)
    obs = {"achieved_goal": np.array([1e8 + 1]), "desired_goal": np.array([1e8 + 1.25])}
    flat_obs = codec.observations.flatten(obs)
    assert flat_obs.tolist() == [1, 1.25]
    goal_reward = GoalReward(codec, compute_reward)
    assert goal_reward(flat_obs[None, :1], flat_obs[None, 1:]).tolist() == [0.75]
