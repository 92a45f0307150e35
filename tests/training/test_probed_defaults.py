"""Defaults that depend on the device, and on what probing measures of the environment."""

import time
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from support.envs import Walk
from support.jax_envs import CountdownEnv

import acritic
from acritic.training.messages import list_findings
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources
from acritic.utils import jax_runtime


class ExpensiveEnv(CountdownEnv):
    max_steps = 1000

    def step(self, state, action, key):
        for _ in range(2000):
            action = jax.lax.neg(action)
        return super().step(state, action, key)


class SlowEnv(Walk):
    def __init__(self, step_seconds):
        super().__init__()
        self.step_seconds = step_seconds

    def step(self, action):
        time.sleep(self.step_seconds)
        return super().step(action)


class DelayedLevelEnv(gymnasium.Env):
    """An action raises a level after `delay` steps. The level loses `decay` of itself per step."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(0, 1, (1,))

    def __init__(self, decay, gain=1.0, cost=0.0, delay=0):
        self.decay = decay
        self.gain = gain
        self.cost = cost
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = 0.0
        self.time = 0
        self.pending_actions = [0.0] * self.delay
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.pending_actions.append(float(action[0]))
        self.level = (1 - self.decay) * self.level + self.pending_actions.pop(0)
        self.time += 1
        reward = self.gain * self.level - self.cost * action[0] + self.np_random.normal()
        return np.float32([self.level]), reward, False, self.time == 1500, {}


EXPENSIVE = ExpensiveEnv()


def resolve_settings(algorithm, env, env_kwargs=None, **settings):
    with prepare_run(RunSources(algorithm, env, env_kwargs), settings) as prepared:
        return prepared.algorithm.to_dict() | {"device": prepared.device.platform}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "expected"),
    [
        (
            "ppo",
            EXPENSIVE,
            {"steps": 30e6},
            {"envs": 2048, "rollout_steps": 32, "batch_size": 4096},
        ),
        ("ppo", EXPENSIVE, {"minutes": 1.5}, {"envs": 2048, "width": 128, "device": "gpu"}),
        ("sac", EXPENSIVE, {"steps": 5e6}, {"envs": 256, "batch_size": 1024, "width": 256}),
        ("sac", EXPENSIVE, {"steps": 5e6}, {"updates_per_step": 8 / 256, "collect_steps": 1}),
        ("ppo", EXPENSIVE, {"steps": 1e6}, {"envs": 64, "device": "gpu"}),
        ("ppo", CountdownEnv, {"steps": 1e6}, {"envs": 8, "batch_size": 250, "device": "cpu"}),
        ("ppo", EXPENSIVE, {"steps": 30e6, "device": "cpu"}, {"envs": 8, "width": 64}),
        ("ppo", EXPENSIVE, {"steps": 1e8, "envs": 4096, "device": "cpu"}, {"batch_size": 8192}),
        ("ppo", EXPENSIVE, {"steps": 30e6, "rollout_steps": 2048}, {"envs": 8, "batch_size": 250}),
        ("sac", EXPENSIVE, {"steps": 20e6, "replay_capacity": 100_000}, {"envs": 64}),
        ("dpg", EXPENSIVE, {"steps": 30e6}, {"envs": acritic.DPG().envs}),
    ],
)
def test_defaults_follow_the_gpu_and_the_step_cost(algorithm, env, settings, expected, monkeypatch):
    monkeypatch.setattr(jax_runtime, "get_gpu_devices", lambda: [SimpleNamespace(platform="gpu")])
    assert resolve_settings(algorithm, env, **settings).items() >= expected.items()


def test_without_a_gpu_a_long_run_keeps_few_envs():
    expected = 2048 if jax_runtime.get_gpu_devices() else 8
    assert resolve_settings("ppo", EXPENSIVE, steps=30e6)["envs"] == expected


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"decay": 1}, 0.9),
        ({"decay": 0.5}, 1 - 1 / 30),  # 0.5 ** 6 is the last power above 1%.
        ({"decay": 1, "delay": 60}, 0.99),
        ({"decay": 0.001, "gain": 0.004, "cost": 1}, 0.999),
        ({"decay": 0.001, "gain": 0.1, "cost": 1}, 0.99),  # The effect lasts, but soon repays.
        ({"decay": 1, "gain": 1.5, "cost": 1, "delay": 100}, 0.999),
    ],
)
def test_gamma_follows_the_effective_horizon(kwargs, expected):
    settings = resolve_settings("ppo", DelayedLevelEnv, kwargs, steps=30_000)
    assert settings["gamma"] == pytest.approx(expected, abs=1e-4)
    assert settings["gae_lambda"] == pytest.approx(1 - 5 * (1 - expected), abs=1e-3)


def test_the_warmup_fits_the_time_budget():
    settings = resolve_settings("sac", SlowEnv, {"step_seconds": 0.005}, steps=1e6, minutes=0.1)
    assert settings["warmup"] <= 240  # A tenth of the steps of two environments in 6 seconds.
    assert settings["updates_per_step"] == 1


@pytest.mark.parametrize("preset", [None, "sample-efficient"])
def test_the_sample_efficient_preset_is_suggested_for_a_slow_env(preset):
    sources = RunSources("sac", SlowEnv, {"step_seconds": 0.002})
    with prepare_run(sources, {"steps": 200}, preset) as prepared:
        assert (prepared.algorithm.updates_per_step > 1) == bool(preset)
        assert ("sample-efficient" in " ".join(list_findings(prepared))) != bool(preset)


def test_ppo_rejects_the_sample_efficient_preset():
    with pytest.raises(acritic.AcriticError, match=r"sample-efficient.*sac.*PPO"):
        acritic.train("ppo", Walk, preset="sample-efficient")
