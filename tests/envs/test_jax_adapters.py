"""Environments of gymnax and MuJoCo Playground on the compiled engine.

The libraries' own environments are tested where they are installed. The other tests use small
fakes with the same interfaces.
"""

import dataclasses
import sys
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.jax_envs import collect_zero_action_rollout
from support.structured_envs import QUICK_COMPILE_SETTINGS
from support.training import (  # noqa: F401
    assert_same_directory,
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

import acritic
from acritic.envs import playground
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources


def test_a_jax_port_is_used_only_for_the_unmodified_env():
    assert resolve_env("Pendulum-v1").has_jax_port
    assert not resolve_env("Pendulum-v1", {"g": 5.0}).has_jax_port


class GymnaxState(NamedTuple):
    time: int


class FakeGymnaxEnv:
    """Has gymnax's older interface, in which `done` also covers the time limit."""

    default_params = SimpleNamespace(max_steps_in_episode=5, terminal_time=9)

    def observation_space(self, params):
        return SimpleNamespace(low=0, high=9, shape=(1,), dtype=jnp.float32)

    def action_space(self, params):
        return SimpleNamespace(low=-1, high=1, shape=(1,), dtype=jnp.float32)

    def reset_env(self, key, params):
        return jnp.zeros(1), GymnaxState(0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        done = (time >= params.max_steps_in_episode) | (time == params.terminal_time)
        return jnp.ones(1) * time, GymnaxState(time), 1.0, done, {"discount": 1.0}


@pytest.mark.parametrize(
    ("env", "length", "termination_count"),
    [
        (FakeGymnaxEnv, 5, 0),
        ((FakeGymnaxEnv(), SimpleNamespace(max_steps_in_episode=5, terminal_time=3)), 3, 2),
    ],
)
def test_a_gymnax_time_limit_is_not_a_termination(env, length, termination_count):
    rollout = collect_zero_action_rollout(env, 1, 2 * length)
    assert_array_equal(rollout.next_obs.ravel(), 2 * [*range(1, length + 1)])
    assert rollout.terminated.sum() == termination_count
    assert rollout.ended.sum() == 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class FakePlaygroundState:
    obs: dict
    reward: float
    done: float
    metrics: dict


class FakeConfig(dict):
    __getattr__ = dict.get


class FakePlaygroundEnv:
    """Has Playground's interface. Its height falls by its mass, and becomes NaN below -10."""

    action_size = 1
    dt = 0.1
    mjx_model = property(lambda self: self._mjx_model)
    unwrapped = property(lambda self: self)

    def __init__(self, **config):
        self._config = FakeConfig({"episode_length": 4} | config)
        self._mjx_model = {"friction": jnp.ones(3), "mass": jnp.ones(1)}

    def create_state(self, height):
        height = jnp.where(height < -10, jnp.nan, height)
        obs = {"state": height, "privileged_state": self.mjx_model["mass"]}
        done = 1.0 * jnp.isnan(height[0])
        return FakePlaygroundState(obs, height[0], done, {"reward/height": height[0]})

    def reset(self, rng):
        return self.create_state(jnp.zeros(1))

    def step(self, state, action):
        return self.create_state(state.obs["state"] - self.mjx_model["mass"])


def test_playground_privileged_state_is_critic_only_and_metrics_are_logged(tmp_path):
    run = train(FakePlaygroundEnv(), out=tmp_path, **QUICK_COMPILE_SETTINGS)
    assert run.policy.spec.private
    assert run.policy.act({"state": [0.0]}).shape == (1,)
    assert run.score.info_sum == {"reward/height": -10}
    assert run.score.mean == -10
    assert "info_reward/height" in run.metrics
    run.policy.export(tmp_path / "policy.py")
    with prepare_run(RunSources("ppo", FakePlaygroundEnv), {"critic_only": None}) as prepared:
        assert not prepared.spec.private


@pytest.mark.parametrize(("defaults", "expected"), [({"impl": "warp"}, "jax"), ({}, None)])
def test_playground_load_overrides_impl_only_if_the_config_has_it(defaults, expected, monkeypatch):
    class LockedConfig(dict):
        def lock(self):
            return self

        def update_from_flattened_dict(self, overrides):
            if unknown := overrides.keys() - self.keys():
                raise KeyError(unknown)
            self.update(overrides)

    registry = SimpleNamespace(
        ALL_ENVS=["Falling"],
        get_default_config=lambda name: LockedConfig(defaults),
        load=lambda name, config: FakePlaygroundEnv(**config),
    )
    monkeypatch.setitem(sys.modules, "mujoco_playground", SimpleNamespace(registry=registry))
    assert playground.load("Falling").env._config.get("impl") == expected


def test_playground_repeats_actions_and_unstable_physics_only_ends_the_episode():
    env = FakePlaygroundEnv(episode_length=99, action_repeat=4)
    rollout = collect_zero_action_rollout(env, 1, 4)
    assert_array_equal(rollout.reward.ravel(), [-10, -26, 0, -10])
    assert_array_equal(rollout.terminated.ravel(), [False, False, True, False])
    assert np.isfinite(rollout.next_obs).all()


def test_each_episode_keeps_its_randomised_physics():
    def randomise_mass(model, keys):
        mass = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=2))(keys)
        return model | {"mass": mass}, {"friction": None, "mass": 0}

    env = playground.Playground(FakePlaygroundEnv(), randomise_mass)
    rollout = collect_zero_action_rollout(env, 2, 8)
    mass, height = rollout.next_obs[..., 0], rollout.next_obs[..., 1]
    assert_allclose(height, -mass * (rollout.step + 1), rtol=1e-5)
    assert len(np.unique(mass)) == 4


def test_every_gymnax_env_matches_its_spaces():
    names = set(pytest.importorskip("gymnax").registered_envs)
    for name in sorted(names - {"MNISTBandit-bsuite"}):  # That one downloads its images.
        vec_env = JaxVecEnv.from_resolved_env(resolve_env(f"gymnax:{name}"))
        assert isinstance(vec_env.info_keys, list), name
    with pytest.raises(acritic.AcriticError, match="Did you mean 'Breakout-MinAtar'"):
        resolve_env("gymnax:Breakout")


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("gymnax:Catch-bsuite", {"max_steps_in_episode": 7}),
        ("mujoco_playground:CartpoleSwingup", {"episode_length": 7}),
    ],
)
def test_a_named_env_resumes_and_evaluates_from_the_run_directory(name, kwargs, tmp_path):
    pytest.importorskip(name.partition(":")[0])
    train(name, out=tmp_path / "whole", env_kwargs=kwargs)
    train(name, out=tmp_path / "resumed", env_kwargs=kwargs, callback=create_stop_callback(74))
    resume(tmp_path / "resumed", None)
    assert_same_directory(tmp_path / "resumed", tmp_path / "whole")
    assert acritic.evaluate(tmp_path / "resumed", episodes=2).mean_length == 7
