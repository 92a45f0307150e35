"""The collector in front of a natively batched `VecEnv`, and the replay of its actions."""

import sys

import numpy as np
import pytest
from gymnasium.spaces import Box
from support.envs import Walk

from acritic.engines.host.collector import Collector
from acritic.engines.host.episode_restore import replay_episodes
from acritic.envs.properties import EnvProperties
from acritic.envs.vector.base import ResetResult, StepResult
from acritic.envs.vector.sync import SyncVecEnv
from acritic.spaces.codec import SpaceCodec

BOX = Box(-1, 1, (1,))


class BatchedCounter:
    """Observes its step count, which is also the reward and the cost. Episodes have 5 steps."""

    def __init__(self, env_count):
        self.env_count = env_count
        self.counts = np.zeros(env_count)

    def start_episodes(self, seeds, hooks=None):
        return self.reset(range(len(seeds)), seeds)

    def reset(self, indices, seeds):
        self.counts[indices] = 0
        return ResetResult(np.zeros((len(indices), 1), np.float32))

    def step(self, actions, indices=None, with_info=False, hooks=None):
        self.counts += 1
        counts = self.counts.copy()
        next_obs = counts[:, None].astype(np.float32)
        return StepResult(next_obs, counts, counts == 5, counts < 0, {"cost": counts})


def make_collector(env_count):
    def act(weights, memory, obs, is_first, step):
        return np.zeros_like(obs), None, None

    vec_env = BatchedCounter(env_count)
    codec = SpaceCodec(BOX, BOX)
    return Collector(act, None, codec, vec_env, lambda *_: None, None, with_costs=True)


def count_executed_lines(function):
    line_count = 0

    def trace_line(frame, event, arg):
        nonlocal line_count
        line_count += event == "line"
        return trace_line

    previous_trace = sys.gettrace()
    sys.settrace(trace_line)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


def test_rollout_has_the_transitions_costs_and_episodes():
    collector = make_collector(1000)
    rollout = collector.collect_rollout(None, 7 * 1000, lambda: False)
    assert rollout.obs.shape == (7, 1000, 1)
    assert (rollout.obs[..., 0].T == [0, 1, 2, 3, 4, 0, 1]).all()
    assert (rollout.next_obs == rollout.obs + 1).all()
    assert (rollout.extras["cost"] == rollout.reward).all()
    assert collector.finished_episodes == [
        (index, 15, 5, True, False, {"cost": 5}) for index in range(1000)
    ]


def test_step_runs_no_python_loop_over_the_sub_environments():
    def count_lines_in_step(env_count):
        collector = make_collector(env_count)
        collector.collect_steps(None, env_count)  # includes the first reset
        return count_executed_lines(lambda: collector.collect_steps(None, env_count))

    assert count_lines_in_step(4096) == count_lines_in_step(2)


@pytest.mark.parametrize("from_run_start", [False, True])
def test_replay_restores_only_sub_environments_with_the_same_dynamics(from_run_start):
    codec = SpaceCodec.from_env(Walk())
    rng = np.random.default_rng(0)

    def act(*_):
        return rng.uniform(-1, 1, (2, 1)).astype(np.float32), None, None

    def get_seed(env_index, episode_number):
        return env_index if episode_number == 0 else None

    vec_env = SyncVecEnv([Walk(), Walk()], codec, EnvProperties())
    collector = Collector(act, None, codec, vec_env, get_seed, None, max_recent_actions=100)
    collector.collect_rollout(None, 60, lambda: False)
    collector.vec_env = SyncVecEnv([Walk(), Walk(drift=0.01)], codec, EnvProperties())
    assert replay_episodes(collector, from_run_start).tolist() == [True, False]
