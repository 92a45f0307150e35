"""The methods of `Policy`, on weights whose results are known."""

import json
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from support.policies import (
    ACTION_BOX,
    DISCRETE_SPACE,
    MIXED_SPACE,
    OBSERVATION_BOX,
    make_linear_policy,
    make_random_policy,
    sample_observations,
    with_weights,
)

import acritic
from acritic import AcriticError
from acritic.networks.q_networks import GreedyActor


def test_act_normalises_scales_and_clips():
    policy = make_linear_policy(ACTION_BOX, [[1, 0], [0, 1], [0, 0]], 0)
    np.testing.assert_allclose(policy.act([0.5, -0.5, 9]), [1, 0.25], rtol=1e-6)
    np.testing.assert_array_equal(policy.act([7, -7, 0]), np.float32([2, 0.1]))

    statistics = make_random_policy("ppo").weights.statistics
    moments = statistics.readings._replace(
        origin=np.float32([10, 0, 0]), offset=np.float32([1, 0, 0]), std=np.float32([4, 0, 1])
    )
    policy = with_weights(policy, statistics=statistics._replace(readings=moments, scaling=None))
    np.testing.assert_allclose(policy.act([12, 99, 0]), [0.5, 0.4], rtol=1e-6)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (MIXED_SPACE, spaces.MultiDiscrete([[2, 3]], start=[[4, -1]])),
        (spaces.Tuple([spaces.Discrete(3), OBSERVATION_BOX]), spaces.MultiBinary(2)),
        (spaces.Discrete(5, start=1), spaces.Box(-1, 3, (), np.float64)),
        (spaces.Box(0, 255, (8, 8), np.uint8), DISCRETE_SPACE),
    ],
)
def test_act_and_act_batch_agree_and_stay_in_the_space(observation_space, action_space):
    policy = make_random_policy("ppo", observation_space, action_space)
    observations = sample_observations(observation_space, 6)
    actions = [policy.act(obs) for obs in observations]
    assert all(action in action_space and action.dtype == action_space.dtype for action in actions)
    stacked = concatenate(observation_space, observations, create_empty_array(observation_space, 6))
    for batch in observations, stacked:
        assert policy.act_batch(batch).shape == (6, *action_space.shape)
        np.testing.assert_allclose(policy.act_batch(batch), actions, atol=1e-5)
    assert policy.act_batch([]).shape == (0, *action_space.shape)


def test_samples_follow_the_distribution_and_repeat_with_a_seed():
    probabilities = [0.2, 0.5, 0.3]
    policy = make_linear_policy(DISCRETE_SPACE, 0, np.log(probabilities))
    obs = np.zeros((4000, 3))
    np.testing.assert_allclose(policy.probabilities(obs[0]), probabilities, rtol=1e-5)
    policy.reset(seed=0)
    first, second = policy.act_batch(obs, sample=True), policy.act_batch(obs, sample=True)
    np.testing.assert_allclose(np.bincount(first + 1) / 4000, probabilities, atol=0.04)  # 5σ
    policy.reset()
    third = policy.act_batch(obs, sample=True)
    assert (first != second).any() and (first != third).any()
    policy.reset(seed=0)
    np.testing.assert_array_equal(policy.act_batch(obs, sample=True), first)
    with pytest.raises(AcriticError, match="seed must be"):
        policy.reset(seed=-1)


def test_mean_std_and_values_are_in_the_units_of_the_environment():
    policy = make_linear_policy(ACTION_BOX, 0, [0.5, 0])
    np.testing.assert_allclose(policy.mean_and_std([0, 0, 0]), [[1, 0.4], [2, 0.3]], rtol=1e-6)
    statistics = policy.weights.statistics
    returns = statistics.returns._replace(origin=np.float32(3), offset=0.0, std=np.float32(4))
    policy = with_weights(policy, statistics=statistics._replace(returns=returns))
    layer = policy.weights.critic.network.body
    expected = 5 * (np.array([1, 2, 3]) @ layer.weight + layer.bias).item()  # the RMS return is 5
    assert policy.value([1, 2, 3]) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(AcriticError, match="V, not Q"):
        policy.value([1, 2, 3], [0, 0.5])


def test_q_values_of_a_table():
    states = spaces.Discrete(4, start=1)
    policy = make_random_policy("q-learning", states, DISCRETE_SPACE, network="tabular")
    policy = with_weights(policy, actor=GreedyActor(policy.weights.critic))
    row = policy.weights.critic.networks[0].body.rows[2]
    np.testing.assert_allclose(policy.action_values(3), row)
    assert policy.value(3, -1) == pytest.approx(row[0])
    assert policy.value(3) == pytest.approx(row.max())
    assert policy.act(3) == row.argmax() - 1


def test_invalid_observations_are_rejected():
    policy = make_linear_policy(ACTION_BOX, 0, 0)
    for obs, pattern in ([0, np.nan, 0], r"observation\[1\] is nan"), ([0, 0], r"shape \(2,\)"):
        with pytest.raises(AcriticError, match=pattern):
            policy.act(obs)
    with pytest.raises(AcriticError, match="call act"):
        policy.act_batch(1.0)
    with pytest.raises(AcriticError, match=r"first has shape \(1,\), expected \(2,\)"):
        policy.act_batch(np.zeros((2, 3)), first=[True])
    dict_policy = make_random_policy("ppo", MIXED_SPACE)
    with pytest.raises(AcriticError, match="call act"):
        dict_policy.act_batch(sample_observations(MIXED_SPACE)[0])
    with pytest.raises(AcriticError, match="gear"):
        dict_policy.act_batch({"speed": np.zeros((1, 2, 2))})


def test_an_overflow_raises_instead_of_returning_nan():
    policy = make_random_policy("td3", normalise_observations=False, activation="relu")
    large_actor = jax.tree.map(lambda array: 1e9 * array, policy.weights.actor)
    with pytest.raises(AcriticError, match="action is NaN"):
        with_weights(policy, actor=large_actor).act([1e38, -1e38, 1e38])


def test_a_policy_acts_identically_after_pickling_and_loading(tmp_path):
    policy = make_random_policy("sac", MIXED_SPACE)
    observations = sample_observations(MIXED_SPACE, 3)
    policy.save(tmp_path / "policy.safetensors")
    for restored in (
        pickle.loads(pickle.dumps(policy)),
        acritic.load(tmp_path / "policy.safetensors"),
    ):
        assert restored.observation_space == MIXED_SPACE
        np.testing.assert_array_equal(
            restored.act_batch(observations), policy.act_batch(observations)
        )


@pytest.mark.slow
def test_a_saved_policy_acts_identically_in_a_new_process(tmp_path):
    policy = make_random_policy("sac", MIXED_SPACE)
    observations = sample_observations(MIXED_SPACE, 3)
    policy.save(tmp_path / "policy.safetensors")
    script = (
        "import acritic, pickle, sys; policy = acritic.load(sys.argv[1]); "
        "print(policy.act_batch(pickle.load(sys.stdin.buffer)).tolist())"
    )
    command = [sys.executable, "-c", script, tmp_path / "policy.safetensors"]
    stdout = subprocess.check_output(command, input=pickle.dumps(observations))
    np.testing.assert_array_equal(json.loads(stdout), policy.act_batch(observations))
