"""Properties that both engines share: equal results, determinism, compilation and warm starts."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal
from support.jax_envs import SlopeEnv, share_compiled_functions  # noqa: F401
from support.structured_envs import QUICK_COMPILE_SETTINGS
from support.training import disable_curve_drawing, flatten_weights, has_same_weights, train  # noqa: F401

import acritic

OPTIONS = {"progress": False, "eval_every": 0, "eval_episodes": 2}
ENGINES = ["host", "compiled"]
ENV = SlopeEnv()
# No other test module uses this width, so each algorithm is first traced here.
SMALL = {"envs": 2, "width": 7, "depth": 1}
PPO = acritic.PPO(rollout_steps=10, batch_size=10, epochs=2, **SMALL, **QUICK_COMPILE_SETTINGS)
TD3 = acritic.TD3(
    collect_steps=5, warmup=20, overlap=False, n_step=2, **SMALL, **QUICK_COMPILE_SETTINGS
)


def train_slope(algorithm, engine, steps=80, env=ENV, **settings):
    return acritic.train(algorithm, env, steps, engine=engine, **OPTIONS | settings)


def test_update_is_traced_once_for_all_float_settings_and_seeds(monkeypatch):
    traces = []
    update = acritic.PPO.update
    monkeypatch.setattr(acritic.PPO, "update", lambda *args: traces.append(1) or update(*args))
    for engine in ENGINES:
        traces.clear()
        weights = flatten_weights(train_slope(PPO, engine))
        first_trace_count = len(traces)
        assert first_trace_count <= 1  # An earlier run may have traced it.
        for change in {"gamma": 0.5}, {"learning_rate": 0.1}, {"entropy_bonus": 0.5}, {"seed": 1}:
            assert (flatten_weights(train_slope(PPO, engine, **change)) != weights).any()
        assert len(traces) == first_trace_count


@pytest.mark.parametrize("algorithm", [PPO, TD3], ids=["ppo", "td3"])
def test_engines_give_equal_results(algorithm):
    host, compiled = (train_slope(algorithm, engine) for engine in ENGINES)
    assert_allclose(flatten_weights(host), flatten_weights(compiled), atol=2e-4)
    assert host.metrics.keys() == compiled.metrics.keys()
    for name in host.metrics.keys() - {"seconds"}:
        assert_allclose(host.metrics[name], compiled.metrics[name], rtol=1e-3, atol=1e-4)
    assert np.nanmin(host.metrics["length"]) < 7 == np.nanmax(host.metrics["length"])


@pytest.mark.parametrize("engine", ENGINES)
def test_the_seed_determines_a_run_and_evaluation_does_not_affect_it(engine):
    run = functools.partial(train_slope, TD3, engine, 400)
    expected = flatten_weights(run())
    evaluated = run(eval_every=60)
    assert np.isfinite(evaluated.metrics["eval_return"]).sum() == 7
    assert_array_equal(flatten_weights(evaluated), expected)
    assert (flatten_weights(run(seed=1)) != expected)[expected != 0].mean() > 0.9


def test_start_from_handles_a_changed_constant_and_another_reward_scale():
    source = train_slope(PPO, "host", 400).policy
    env = SlopeEnv(load=1.001, reward_scale=1e-3)
    policy = train_slope(PPO, "host", env=env, start_from=source, learning_rate=0).policy
    assert_allclose(policy.act([0.3, 0.8, 1.001]), source.act([0.3, 0.8, 1.0]), atol=0.01)
    ratio = policy.weights.statistics.reward_scale / source.weights.statistics.reward_scale
    assert 3e-4 < ratio < 3e-3


def test_a_schedule_follows_the_global_step_through_ten_interruptions(tmp_path, monkeypatch):
    def log_learning_rate(self, state, batch, clock, key):
        return state, {"rate": state.actor.optimiser.get_learning_rate(clock)}

    def stop_every_40_steps(report):
        if report.step % 40 == 0:
            report.stop()

    # Unlike a subclass, a patched built-in class isn't compiled again at each resume.
    monkeypatch.setattr(acritic.A2C, "update", log_learning_rate)
    algorithm = acritic.A2C(rollout_steps=5, learning_rate=1.0, **SMALL, **QUICK_COMPILE_SETTINGS)
    runs = [train_slope(algorithm, "compiled", 400, out=tmp_path, callback=stop_every_40_steps)]
    while runs[-1].status != "finished":
        runs.append(acritic.resume(tmp_path, ENV, callback=stop_every_40_steps, progress=False))
    assert len(runs) == 10
    assert_allclose(runs[-1].metrics["rate"], 1 - np.arange(40) / 40, atol=1e-6)


class KnownValueEnv(acritic.JaxEnv):
    """Has two kinds of episode, which the observation identifies, and actions in [2, 10].

    Kind 0 has a reward of 1 per step and is truncated: V = 10 at γ = 0.9, but 3.6 on average if the
    truncation were treated as a termination. Kind 1 has a reward of 4 - (a - 3)² / 4 and
    terminates: V = 4 at a = 3.
    """

    observation_space = Box(0, 1, (1,))
    action_space = Box(2, 10, (1,))
    max_steps = 5
    fast_keys = True

    def reset(self, key):
        kind = jax.random.bernoulli(key, 0.8, (1,)).astype(jnp.float32)
        return kind, kind

    def step(self, kind, action, key):
        return kind, kind, jnp.where(kind == 0, 1, 4 - (action - 3) ** 2 / 4), kind == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "settings"),
    [
        ("a2c", 100_000, {}),
        ("ppo", 60_000, {"rollout_steps": 64}),
        ("ddpg", 8_000, {"n_step": 3}),
        ("td3", 8_000, {"smoothing_std": 0.02}),
        ("sac", 8_000, {"alpha": 1e-4, "learn_alpha": False}),
    ],
)
def test_learning_reaches_the_known_values_and_best_action(name, steps, settings):
    run = acritic.train(name, KnownValueEnv, steps, gamma=0.9, width=32, **OPTIONS, **settings)
    assert_allclose(run.policy.value(np.float32([0])), 10, atol=0.3)
    assert_allclose(run.policy.value(np.float32([1])), 4, atol=0.3)
    assert_allclose(run.policy.act(np.float32([1])), 3, atol=0.4)


ASYNC_DISPATCH_SCRIPT = """
import sys, jax, acritic
from support.training import train
assert jax.config.read("jax_cpu_enable_async_dispatch")
for engine in ("host", "compiled"):
    train("Pendulum-v1", 400, "sac", engine=engine).policy.save(f"{sys.argv[1]}/{engine}")
"""


@pytest.mark.slow
def test_asynchronous_dispatch_gives_the_same_runs(tmp_path, pytestconfig):
    command = [sys.executable, "-c", ASYNC_DISPATCH_SCRIPT, tmp_path]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath / "tests")
    for engine in ENGINES:
        expected = train("Pendulum-v1", 400, "sac", engine=engine).policy
        assert has_same_weights(acritic.load(tmp_path / engine), expected)
