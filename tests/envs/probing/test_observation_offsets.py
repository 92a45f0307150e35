"""A component with a large offset and a small variation keeps its precision without probing."""

import runpy
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from support.training import disable_curve_drawing  # noqa: F401

import acritic
from acritic.envs.probing.observation_offsets import (
    PrecisionMonitor,
    find_initial_origins,
    may_need_origins,
)
from acritic.spaces.observations import ObservationCodec

OFFSET = 1.7e9  # float32's resolution is 128 here


UNBOUNDED = Box(-np.inf, np.inf, (2,), np.float64)


class Timestamp(gymnasium.Env):
    """The reward is 1 for the action that tells whether the timestamp is past `OFFSET` + 30."""

    observation_space, action_space = Box(0, 2e9, (1,), np.float64), Discrete(2)

    def __init__(self):
        self.reset_count = self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reset_count += 1
        return self.draw_obs(), {}

    def draw_obs(self):
        self.seconds = self.np_random.uniform(0, 60)
        return np.array([OFFSET + self.seconds])

    def step(self, action):
        reward, self.step_count = float(action == (self.seconds > 30)), self.step_count + 1
        return self.draw_obs(), reward, False, self.step_count % 20 == 0, {}


def assert_reads_seconds(act):
    assert [int(act(np.array([OFFSET + seconds]))) for seconds in (5, 15, 45, 55)] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (UNBOUNDED, np.array([OFFSET + 1.5, 20.3]), [OFFSET, 0]),
        (UNBOUNDED, [-101325.001, 0.0], [-101325, 0]),
        (Box(0, 2e9, (1,)), np.array([OFFSET]), [OFFSET]),
        (Box(0, 2**62, (1,), np.int64), np.array([2**40 + 3]), [2**40]),
        (Box(47.49, 47.51, (1,), np.float64), np.array([47.5000001]), [47.5]),
        (Dict(a=Discrete(5000), b=UNBOUNDED), {"a": 4000, "b": [0.1, OFFSET]}, [0, 0, OFFSET]),
        (UNBOUNDED, np.array([1.25, 20.3]), None),
        (UNBOUNDED, np.float32([OFFSET, 0]), None),
        (UNBOUNDED, np.array([np.nan, 1e300]), None),
    ],
)
def test_origins_from_one_observation(space, obs, expected):
    codec = ObservationCodec(space)
    assert may_need_origins(codec)
    assert find_initial_origins(codec, obs) == expected


def test_origins_from_the_spread_between_sub_environments():
    env = gymnasium.vector.VectorEnv()
    env.observation_space = gymnasium.vector.utils.batch_space(UNBOUNDED, 2)
    batch = np.array([[47.5000001, 1.2501], [47.5000005, 1.2502]])
    assert find_initial_origins(ObservationCodec(UNBOUNDED), batch, env) == [47.5, 0]


def test_small_float32_space_needs_no_origins():
    assert not may_need_origins(ObservationCodec(Dict(a=Box(-8, 8, (3,)), b=Discrete(5000))))


@pytest.mark.parametrize(
    ("origins", "spread", "warning_count"),
    [(None, 1e-6, 1), ([0, 47.5], 1e-6, 0), (None, 1e-2, 0), (None, 1e-13, 0)],
)
def test_monitor_warns_once_of_a_rounded_component(origins, spread, warning_count):
    codec = ObservationCodec(UNBOUNDED, origins)
    monitor = PrecisionMonitor(codec)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for value in np.linspace(0, 1, 500):
            obs = np.array([value, 47.5 + spread * value])
            np.testing.assert_array_equal(monitor.flatten(obs), codec.flatten(obs))
    assert ["observation[1] varies" in str(item.message) for item in caught] == [
        True
    ] * warning_count


@pytest.mark.slow
def test_agent_learns_saves_and_exports_a_component_with_a_large_offset(tmp_path):
    env = Timestamp()
    algorithm = acritic.A2C(gamma=0.5, width=8, learning_rate=0.03)
    agent = acritic.Agent(algorithm, env.observation_space, env.action_space, steps=1000)
    obs, _ = env.reset(seed=0)
    for _ in range(1000):
        obs, *result, _ = env.step(agent.act(obs))
        agent.observe(obs, *result)
    agent.save(tmp_path / "agent")
    policy = acritic.Agent.load(tmp_path / "agent").policy
    assert_reads_seconds(policy.act)
    policy.export(tmp_path / "policy.py")
    assert_reads_seconds(runpy.run_path(str(tmp_path / "policy.py"))["act"])


def make_vector_env():
    return VectorWrapper(SyncVectorEnv([Timestamp] * 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "options"),
    [(Timestamp, {}), (make_vector_env, {}), (lambda: Timestamp, {"probe": False})],
    ids=["instance", "vector", "no probing"],
)
@pytest.mark.filterwarnings("ignore:The episodes in progress")
def test_run_learns_and_resumes_with_a_large_offset(make_env, options, tmp_path):
    algorithm = acritic.A2C(gamma=0.5, width=8, learning_rate=0.03)
    path = tmp_path / "run"
    acritic.train(algorithm, make_env(), 1000, out=path, progress=False, **options)
    run = acritic.resume(path, make_env(), steps=2000, progress=False)
    assert run.policy.codec.options.origins == [OFFSET]
    assert_reads_seconds(acritic.load(path, final=True).act)


@pytest.mark.slow  # it shares the compiled functions of the tests above
def test_instance_is_stepped_only_by_the_run():
    env = Timestamp()
    algorithm = acritic.A2C(gamma=0.5, width=8, learning_rate=0.03)
    run = acritic.train(algorithm, env, 50, eval_env=Timestamp, progress=False)
    assert (env.step_count, env.reset_count) == (run.steps, 1 + run.steps // 20)
