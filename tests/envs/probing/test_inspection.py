"""Probing leaves the user's objects unmodified, and is reproducible. No test here trains."""

import builtins
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import probed_envs as envs
from support.probed_envs import ScenarioEnv
from support.probing import prepare_ppo_run, probe_properties

import acritic
from acritic import env_checker, evaluation_api
from acritic.envs import properties as properties_module


@pytest.fixture
def shorten_probing(monkeypatch):
    monkeypatch.setattr(env_checker, "MAX_ROLLOUT_STEPS", 40)
    monkeypatch.setattr(env_checker, "PROBED_RUN_STEPS", 4000)
    monkeypatch.setattr(evaluation_api, "PROBED_RUN_STEPS", 4000)


def make_recording_env(base):
    """Return a subclass that logs each access to it from outside its own methods."""
    violations, depth = [], [0]

    def track(method):
        def call(*arguments, **keywords):
            depth[0] += 1
            try:
                assert builtins.open is original_open
                return method(*arguments, **keywords)
            finally:
                depth[0] -= 1
                last_states[id(arguments[0])] = describe_state(arguments[0])

        def check_and_call(self, *arguments, **keywords):
            # This catches writes to __dict__ and to a generator, which bypass __setattr__.
            expected = last_states.get(id(self))
            if expected and not depth[0] and method.__name__ != "__init__":
                violations.extend(describe_state(self).items() - expected.items())
            return call(self, *arguments, **keywords)

        return check_and_call

    def describe_state(env):
        return {
            name: repr(value.bit_generator.state if name == "_np_random" else value)
            for name, value in vars(env).items()
            if isinstance(value, int | float | list | np.ndarray | np.random.Generator)
        }

    class Recording(base):
        __init__, reset, step = track(base.__init__), track(base.reset), track(base.step)
        close = track(base.close)

        def __setattr__(self, name, value):
            if not depth[0]:
                violations.append(name)
            super().__setattr__(name, value)

        def __delattr__(self, name):
            violations.append(name)

        @property
        def measurement(self):
            violations.append("a property was read")

    original_open, last_states = builtins.open, {}
    return Recording, violations


@pytest.mark.parametrize(
    "base", [ScenarioEnv, envs.Curriculum, envs.RunningMaximum, envs.SeededInConstructor]
)
def test_nothing_is_assigned_to_the_environment(base, shorten_probing):
    env, violations = make_recording_env(base)
    prepare_ppo_run(env, steps=2000)
    acritic.evaluate(lambda obs: np.zeros(1), env, episodes=2)
    acritic.check(env)
    assert violations == []
    assert (sys.gettrace(), sys.getprofile()) == (None, None) or "coverage" in sys.modules


def test_reading_attributes_runs_no_user_code():
    calls = []

    class Proxy:
        def __getattribute__(self, name):
            calls.append(name)

    class Table(dict):
        def __getitem__(self, key):
            calls.append(key)

        def __len__(self):
            return calls.append("length") or 0

    class Remote(ScenarioEnv):
        def __init__(self):
            self.proxy, self.table = Proxy(), Table(gain=1)

    assert probe_properties(Remote).instance_relation == "independent"
    assert calls == []


def test_no_probe_builds_one_instance_and_steps_none():
    calls = []

    class Logging(ScenarioEnv):
        def __init__(self):
            calls.append("build")

        def sample_scenario(self, seed):
            return calls.append("reset") or 0

    assert prepare_ppo_run(Logging, probe=False).algorithm.envs == 8
    assert calls == ["build", "reset"]  # which is the run's own first


class Lag(gymnasium.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = 0.0, 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.time = 0.5 * self.x + 0.5 * float(action[0]), self.time + 1
        return np.float32([self.x]), -abs(self.x - 0.3), False, self.time == 3000, {}


def test_no_default_depends_on_the_step_time(monkeypatch):
    prepared_runs = []
    for threshold in 1e9, 0:  # every step counts as fast, and then as slow
        monkeypatch.setattr(properties_module, "SLOW_STEP_SECONDS", threshold)
        prepared_runs.append(prepare_ppo_run(Lag))
    fast, slow = prepared_runs
    assert (fast.algorithm, fast.options) == (slow.algorithm, slow.options)
    assert fast.env.properties.steps == slow.env.properties.steps
    assert (fast.algorithm.envs, fast.algorithm.gamma < 0.99) == (3, True)
