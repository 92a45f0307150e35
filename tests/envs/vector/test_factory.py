"""When `workers="auto"` starts worker processes."""

import importlib
import time

import loky
from support.envs import Walk

from acritic.envs.probing.inspection import probe_env
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.factory import choose_worker_count, try_start_workers


def test_slow_environment_gets_workers_unless_the_run_is_short():
    class SlowEnv(Walk):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    from_class = probe_env(resolve_env(SlowEnv), 1)
    from_instance = probe_env(resolve_env(SlowEnv()), 1)
    assert choose_worker_count(from_class, env_count=4, steps=10**5) == 4
    assert choose_worker_count(from_class, env_count=4, steps=1) == 0
    assert choose_worker_count(from_instance, env_count=1, steps=10**5) == 0


def test_fast_environment_gets_workers_in_a_long_run_unless_it_has_side_effects(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    positions = []

    class LoggingEnv(Walk):
        def step(self, action):
            positions.append(self.x)
            return super().step(action)

    for env_class, expected in (Walk, [0, 2]), (LoggingEnv, [0, 0]):
        env = probe_env(resolve_env(env_class), 1000)
        counts = [choose_worker_count(env, 8, steps, workers_act=True) for steps in (1e4, 1e6)]
        assert counts == expected


def test_workers_are_not_started_if_a_script_has_changed_a_module_variable(tmp_path, monkeypatch):
    (tmp_path / "tuned_plant.py").write_text(
        "import gymnasium\nG = 10\ndef make():\n    return gymnasium.make('Pendulum-v1', g=G)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("tuned_plant")
    resolved_env = resolve_env(module.make)
    try_start_workers(resolved_env, 1, 1).close()
    module.G = 1
    assert try_start_workers(resolved_env, 1, 1) is None
