"""The contract of `VecEnv`, for each implementation."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support.envs import Counter

from acritic import AcriticError
from acritic.envs.properties import EnvProperties
from acritic.envs.vector.gymnasium_vector import GymnasiumVecEnv
from acritic.envs.vector.subproc import SubprocVecEnv
from acritic.envs.vector.sync import SyncVecEnv
from acritic.spaces.codec import SpaceCodec

CODEC = SpaceCodec.from_env(Counter())
ZERO_ACTIONS = np.zeros((3, 1), np.float32)


@pytest.fixture(scope="module", params=["sync", "subproc", *AutoresetMode])
def vec_env(request):
    """Three counters, whose episodes are truncated after two steps."""
    factory = functools.partial(Counter, 2)
    if request.param == "sync":
        vec_env = SyncVecEnv([factory() for _ in range(3)], CODEC)
    elif request.param == "subproc":
        vec_env = SubprocVecEnv(factory, 3, CODEC, EnvProperties(), worker_count=2)
    else:
        vec_env = GymnasiumVecEnv(SyncVectorEnv([factory] * 3, autoreset_mode=request.param), CODEC)
    with contextlib.closing(vec_env):
        yield vec_env


def test_step_returns_arrays_and_reads_info_only_where_an_episode_ended(vec_env):
    assert vec_env.start_episodes([0, 1, 2]).obs.tolist() == [[0], [0], [0]]
    assert vec_env.step(ZERO_ACTIONS).info == {}
    assert vec_env.reset([1], [None]).obs.tolist() == [[0]]
    result = vec_env.step(ZERO_ACTIONS)
    assert result.next_obs.tolist() == [[2], [1], [2]]
    assert result.reward.tolist() == [2, 1, 2]
    assert result.terminated.tolist() == [False, False, False]
    assert result.truncated.tolist() == [True, False, True]
    assert [array.dtype for array in result[:4]] == [np.float32, np.float64, bool, bool]
    np.testing.assert_array_equal(result.info["count"], [2, np.nan, 2])
    assert [result.get_row_info(row) for row in range(3)] == [{"count": 2}, {}, {"count": 2}]


def test_step_of_some_sub_environments_returns_only_their_rows(vec_env):
    vec_env.start_episodes([0, 1, 2])
    vec_env.step(ZERO_ACTIONS)
    vec_env.reset([2], [None])
    result = vec_env.step(ZERO_ACTIONS[:2], [1, 2], True)
    assert result.next_obs.tolist() == [[2], [1]]
    assert result.truncated.tolist() == [True, False]
    assert result.info["count"].tolist() == [2, 1]


def test_call_returns_a_result_for_each_sub_environment(vec_env):
    vec_env.start_episodes([0, 1, 2])
    vec_env.step(ZERO_ACTIONS)
    vec_env.reset([1], [None])
    assert np.ravel(vec_env.call("observe", (), {})).tolist() == [1, 0, 1]


def test_missing_final_observation_is_replaced_by_the_previous_one():
    class NoFinalObsCounter(Counter):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return None if truncated else obs, reward, terminated, truncated, info

    vec_env = SyncVecEnv([NoFinalObsCounter(2)], CODEC)
    vec_env.start_episodes([0])
    results = map(vec_env.step, itertools.repeat(ZERO_ACTIONS[:1], 2))
    assert [result.next_obs.item() for result in results] == [1, 1]


def test_call_of_a_missing_method_raises():
    with pytest.raises(AcriticError, match="Counter has no method 'set_level'"):
        SyncVecEnv([Counter()], CODEC).call("set_level", (1,), {})
