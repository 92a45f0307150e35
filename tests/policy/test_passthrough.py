"""Controllers and recordings see the environment's own values, and evaluation's cost is linear."""

import csv
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from support.policies import make_random_policy

import acritic
from acritic.cli.main import main
from acritic.engines.host.collector import FinishedEpisode
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.sync import SyncVecEnv
from acritic.policy.controller import Controller
from acritic.policy.evaluation.config import EvaluationConfig
from acritic.policy.evaluation.host_rollouts import evaluate_on_host
from acritic.spaces.codec import SpaceCodec
from acritic.training.demonstrations import collect_demonstrations, evaluate_baseline
from acritic.training.options import RunOptions

NORTHING = 5_400_000.123456  # float32 has a resolution of 0.5 here


class SetpointEnv(gymnasium.Env):
    """The reward is 0 only if the action equals the observation. It reuses its array."""

    observation_space = action_space = spaces.Box(0, 1e7, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.obs = np.array([NORTHING])
        self.step_count = 0
        return self.obs, {}

    def step(self, action):
        reward = -abs(action[0] - self.obs[0])
        self.obs += 0.125
        self.step_count += 1
        return self.obs, reward, False, self.step_count == 3, {}


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: SetpointEnv,
        SetpointEnv,
        lambda: SyncVectorEnv([SetpointEnv] * 2),
        lambda: gymnasium.vector.VectorWrapper(SyncVectorEnv([SetpointEnv] * 2)),
    ],
)
def test_controller_and_baseline_keep_float64_precision(make_env):
    score = acritic.evaluate(np.copy, make_env(), 2, baseline=lambda obs: obs.tolist())
    assert score.returns.tolist() == score.baseline.returns.tolist() == [0, 0]


def test_teacher_and_baseline_of_a_run_get_unrounded_observations():
    observed = set()

    def compute_action(obs):
        observed.add(obs[0])
        return obs.copy()

    collect_demonstrations(compute_action, resolve_env(SetpointEnv), 40)
    assert observed == {NORTHING, NORTHING + 0.125, NORTHING + 0.25}
    options = RunOptions(eval_episodes=1, eval_max_steps=3)
    assert (
        evaluate_baseline(compute_action, resolve_env(SetpointEnv), options, 10).periodic.mean == 0
    )


def test_controller_and_environment_exchange_their_own_objects():
    obs = {"gear": 1, "speed": np.array([0.1]), "label": "outside the space"}
    action = {"gear": 2, "throttle": np.array([0.1])}
    exchanged = []

    class DictEnv(gymnasium.Env):
        observation_space = spaces.Dict(gear=spaces.Discrete(3), speed=spaces.Box(0, 1))
        action_space = spaces.Dict(gear=spaces.Discrete(3), throttle=spaces.Box(0, 1))

        def reset(self, *, seed=None, options=None):
            return obs, {}

        def step(self, action):
            exchanged.append(action)
            return obs, 0.0, True, False, {}

    def compute_action(obs):
        exchanged.append(obs)
        return action

    codec = SpaceCodec.from_env(DictEnv())
    vec_env = SyncVecEnv([DictEnv()], codec)
    evaluate_on_host(Controller(compute_action, codec), vec_env, EvaluationConfig(1, 0, 5))
    assert list(map(id, exchanged)) == [id(obs), id(action)]
    assert vec_env.observations is codec.observations


def test_recording_keeps_float64_precision(tmp_path):
    expected = [NORTHING, NORTHING + 0.125, NORTHING + 0.25]
    acritic.evaluate(lambda obs: obs + 0.1, SetpointEnv, 1, record=tmp_path / "steps.csv")
    rows = read_rows(tmp_path / "steps.csv")
    assert [float(row["action"]) for row in rows] == [value + 0.1 for value in expected]
    assert [float(row["reward"]) for row in rows] == [value - (value + 0.1) for value in expected]

    space = SetpointEnv.observation_space
    policy = make_random_policy("a2c", space, space, envs=2)
    acritic.evaluate(policy, SetpointEnv, 4, record=tmp_path / "steps.csv")
    rows = read_rows(tmp_path / "steps.csv")
    assert [float(row["obs"]) for row in rows] == expected * 4
    assert [float(row["next_obs"]) - 0.125 for row in rows] == expected * 4


class CameraEnv(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (200, 200, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.ones((200, 200, 3), np.uint8), {}

    def step(self, action):
        self.step_count += 1
        return np.ones((200, 200, 3), np.uint8), 1.0, False, self.step_count == 100, {}


@pytest.mark.parametrize(("option", "name"), [("plot", "plot.svg"), ("record", "steps.csv")])
def test_plot_and_recording_retain_no_images(option, name, tmp_path):
    def evaluate(episodes):
        output = {option: tmp_path / name}
        return acritic.evaluate(lambda obs: [0], CameraEnv(), episodes, **output)

    evaluate(1)  # imports Matplotlib
    tracemalloc.start()
    try:
        score = evaluate(3)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * 200 * 200 * 3 / 2  # half of one episode's images
    assert len(score.recording.infos) == {"plot": 100, "record": 300}[option]


def test_each_episode_is_read_a_constant_number_of_times(monkeypatch):
    reads = []
    index = FinishedEpisode._fields.index("length")
    monkeypatch.setattr(
        FinishedEpisode, "length", property(lambda self: reads.append(1) or self[index])
    )
    assert len(acritic.evaluate(np.copy, SetpointEnv(), 200).returns) == 200
    assert len(reads) <= 5 * 200


def test_evaluation_without_probing_takes_no_other_steps(monkeypatch, capsys):
    steps, step = [], SetpointEnv.step
    monkeypatch.setattr(SetpointEnv, "step", lambda *args: steps.append(1) or step(*args))
    acritic.evaluate(np.copy, SetpointEnv, 2, probe=False)
    assert len(steps) == 6
    main(["eval", f"{__file__}:copy_observation", "--env", f"{__file__}:SetpointEnv", "--no-probe"])
    assert "mean return 0 " in capsys.readouterr().out


def copy_observation(obs):
    return obs.copy()
