"""The JAX ports of the classic control environments, compared with Gymnasium's originals."""

import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.registration import WrapperSpec

from acritic.envs.classic_control import JAX_PORTS, find_jax_port

# Wide enough to reach every termination, wall and speed limit.
STATE_RANGES = {
    "CartPole-v1": ([-2.6, -3, -0.25, -3], [2.6, 3, 0.25, 3]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12.5, -28], [np.pi, np.pi, 12.5, 28]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
RESET_RANGES = {
    "CartPole-v1": ([-0.05] * 4, [0.05] * 4),
    "Pendulum-v1": ([-np.pi, -1], [np.pi, 1]),
    "Acrobot-v1": ([-0.1] * 4, [0.1] * 4),
    "MountainCar-v0": ([-0.6, 0], [-0.4, 0]),
    "MountainCarContinuous-v0": ([-0.6, 0], [-0.4, 0]),
}
for_each_port = pytest.mark.parametrize("env_id", JAX_PORTS)


def sample_actions(space, count, rng):
    if isinstance(space, gymnasium.spaces.Discrete):
        return rng.integers(space.n, size=count)
    return rng.uniform(2 * space.low, 2 * space.high, (count, 1)).astype(np.float32)


@for_each_port
def test_spaces_and_time_limit_match_gymnasium(env_id):
    port, original = find_jax_port(env_id), gymnasium.make(env_id)
    assert port.observation_space == original.observation_space
    assert port.action_space == original.action_space
    assert port.max_steps == original.spec.max_episode_steps


@for_each_port
def test_step_from_random_states_matches_gymnasium(env_id):
    port, original = find_jax_port(env_id), gymnasium.make(env_id).unwrapped
    rng = np.random.default_rng(0)
    low, high = STATE_RANGES[env_id]
    states = rng.uniform(low, high, (2000, len(low))).astype(np.float32)
    actions = sample_actions(port.action_space, len(states), rng)

    expected = []
    for state, action in zip(states, actions, strict=True):
        original.reset()
        original.state = state.astype(np.float64)
        expected.append(original.step(action)[:3])
    expected_obs, expected_rewards, expected_terminations = map(
        np.array, zip(*expected, strict=True)
    )
    step = jax.jit(jax.vmap(port.step, in_axes=(0, 0, None)))
    _, obs, rewards, terminations = step(states, actions, jax.random.key(0))

    assert (obs.dtype, rewards.dtype, terminations.dtype) == (np.float32, np.float32, bool)
    # At the acrobot's top speeds one step magnifies float32 rounding a thousandfold.
    tolerance = 5e-3 if env_id == "Acrobot-v1" else 2e-6
    np.testing.assert_allclose(obs, expected_obs, atol=tolerance)
    assert np.median(np.abs(obs - expected_obs)) < 2e-6
    np.testing.assert_allclose(rewards, expected_rewards, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(terminations, expected_terminations)

    space = port.observation_space
    assert all(space.contains(row) for row in np.asarray(obs))
    # The sampled states include the terminations and the limits.
    assert expected_terminations.any() or env_id == "Pendulum-v1"
    if env_id != "CartPole-v1":
        assert (
            expected_obs[:, -1].max() == space.high[-1]
            and expected_obs[:, -1].min() == space.low[-1]
        )
    if env_id.startswith("MountainCar"):
        assert (expected_obs == [space.low[0], 0]).all(axis=1).any()
        assert expected_obs[:, 0].max() == space.high[0]


@for_each_port
def test_trajectory_matches_gymnasium(env_id):
    port, original = find_jax_port(env_id), gymnasium.make(env_id)
    original.reset(seed=0)
    state = np.float32(original.unwrapped.state)
    step, key = jax.jit(port.step), jax.random.key(0)
    for action in sample_actions(port.action_space, 100, np.random.default_rng(0)):
        state, obs, reward, terminated = step(state, action, key)
        expected_obs, expected_reward, expected_terminated, _, _ = original.step(action)
        np.testing.assert_allclose(obs, expected_obs, atol=1e-3)
        assert float(reward) == pytest.approx(expected_reward, abs=1e-3)
        assert bool(terminated) == expected_terminated
        if expected_terminated:
            break


@for_each_port
def test_initial_state_distribution_matches_gymnasium(env_id):
    port, original = find_jax_port(env_id), gymnasium.make(env_id).unwrapped
    states, obs = jax.jit(jax.vmap(port.reset))(jax.random.split(jax.random.key(0), 1000))
    original.reset(seed=0)
    expected_obs, expected_states = zip(
        *[(original.reset()[0], original.state) for _ in range(1000)], strict=True
    )

    low, high = np.array(RESET_RANGES[env_id])
    for sample in (states, expected_states):
        quantiles = np.quantile(sample, [0, 0.5, 1], axis=0)
        tolerance = np.outer([0.01, 0.06, 0.01], high - low)
        assert (np.abs(quantiles - [low, (low + high) / 2, high]) <= tolerance).all()
    assert obs.dtype == np.float32
    np.testing.assert_allclose(np.std(obs, axis=0), np.std(expected_obs, axis=0), rtol=0.15)
    np.testing.assert_allclose(np.mean(obs, axis=0), np.mean(expected_obs, axis=0), atol=0.1)


@pytest.mark.parametrize(
    "change",
    [
        {"entry_point": "my_envs:CartPoleEnv"},
        {"max_episode_steps": 200},
        {"kwargs": {"sutton_barto_reward": True}},
        {"additional_wrappers": (WrapperSpec("Mine", "my_envs:Mine", {}),)},
    ],
)
def test_modified_registration_has_no_port(change, monkeypatch):
    modified = dataclasses.replace(gymnasium.spec("CartPole-v1"), **change)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", modified)
    assert find_jax_port("CartPole-v1") is None


def test_other_and_unregistered_ids_have_no_port(monkeypatch):
    monkeypatch.delitem(gymnasium.registry, "Pendulum-v1")
    assert [find_jax_port(name) for name in ("Pendulum-v1", "CartPole-v0", "Nothing-v0")] == [
        None
    ] * 3
