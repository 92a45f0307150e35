"""REINFORCE's default truncation doesn't shorten a long episode."""

import gymnasium
import pytest
from gymnasium import spaces

from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources


class FinalReward(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        is_last = self.time == self.length
        return 0, float(is_last), is_last, False, {}


@pytest.mark.parametrize(("length", "expected"), [(20, 1000), (1500, 3000), (None, 1000)])
def test_max_episode_length_covers_the_probed_episode(length, expected):
    sources = RunSources("reinforce", FinalReward, {"length": length})
    with prepare_run(sources, {"steps": 20_000}) as prepared_run:
        assert prepared_run.algorithm.max_episode_length == expected
