"""The features of a history, and a policy's handling of its history."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from support.policies import make_random_policy, sample_observations
from support.structured_envs import compile_c_policy

from acritic import AcriticError
from acritic.preprocessing.features import unpack_observation
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.observation_history import HistoryState
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.codec import SpaceCodec


def compute_episode_features(codec, observations, actions):
    """Return the unnormalised features at each step of an episode."""
    spec = codec.build_spec()
    params = PolicyParams(None, None, RunningStatistics(None, None))

    @jax.jit
    def run_step(history, raw_obs, action):
        features = params.statistics.compute_features(spec, history.append_to_observation(raw_obs))
        unpacked_obs = unpack_observation(spec, raw_obs)
        return params.apply_with_history(spec, history, unpacked_obs, lambda _: [action])[
            1
        ], features

    history = HistoryState.create_empty(spec, 1, None)
    rows = []
    for obs, action in zip(observations, actions, strict=True):
        history, features = run_step(
            history, codec.observations.flatten(obs)[None], np.float32([action])
        )
        rows.append(features)
    features = np.concatenate(rows)
    assert features.shape[1] == spec.obs_size
    return features


def test_features_hold_the_last_observations_their_change_and_the_clipped_actions():
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
    codec = SpaceCodec(spaces.Box(0, 99, (1,)), action_space).with_options(history=2)
    features = compute_episode_features(codec, [[10], [13], [20]], [[1, 0.5], [0, 7], [0, 0]])
    # The observation, its change and the previous one; then two actions of three features each.
    assert features.tolist() == [
        [10, 0, 10, 0, 0, 0, 0, 0, 0],
        [13, 3, 10, 0, 1, 0.5, 0, 0, 0],
        [20, 7, 13, 1, 0, 1, 0, 1, 0.5],
    ]


def test_earlier_images_become_channels():
    codec = SpaceCodec(spaces.Box(0, 255, (8, 8, 2), np.uint8), spaces.Discrete(2))
    frames = np.random.default_rng(0).integers(256, size=(2, 8, 8, 2), dtype=np.uint8)
    features = compute_episode_features(codec.with_options(history=2), frames, [[0], [0]])
    expected = np.dstack(frames[::-1]) / 255
    np.testing.assert_allclose(features[1, 4:].reshape(8, 8, 4), expected, rtol=1e-6)


def test_history_hides_the_desired_goal_that_hindsight_may_replace():
    line = spaces.Box(-99, 99, (1,))
    goals = spaces.Dict(achieved_goal=line, desired_goal=line)
    policy = make_random_policy(
        "sac", goals, line, codec_options={"hindsight": True}, recurrent=True, cell_size=4
    )
    assert policy.spec.goals

    def act_after(position, goal):
        policy.reset()
        policy.act({"achieved_goal": [position], "desired_goal": [goal]})
        policy._history.vector[:, 3:5] = 0  # Erase the action, which depends on the goal.
        return policy.act({"achieved_goal": [0], "desired_goal": [1]})

    assert act_after(1, 1) == act_after(1, 2) != act_after(2, 1)


@pytest.fixture(scope="module")
def policy():
    return make_random_policy("td3", recurrent=True, cell_size=4, sequence_length=3)


def act_on_episode(policy, *observations):
    """Return the last action of an episode with these observations."""
    policy.reset()
    return [policy.act(obs) for obs in observations][-1]


def test_a_policy_keeps_a_history_for_each_batch_row_until_reset(policy):
    a, b, c = sample_observations(policy.observation_space, 3)
    without_history = act_on_episode(policy, c)
    with_history = act_on_episode(policy, a, c)
    assert np.abs(without_history - with_history).max() > 1e-3
    np.testing.assert_array_equal(policy.mean_and_std(b)[0], policy.mean_and_std(b)[0])
    with pytest.raises(AcriticError, match="Call reset"):
        policy.act_batch([a, b])

    policy.reset()
    policy.act_batch([a, b])
    actions = policy.act_batch([c, c], first=[False, True])
    np.testing.assert_allclose(actions, [with_history, without_history], atol=1e-5)
    with pytest.raises(AcriticError, match="only its actor's memory"):
        policy.value(a)


def test_the_c_export_uses_the_callers_state_and_keeps_it_on_invalid_input(policy, tmp_path):
    c_act, state_size = compile_c_policy(policy, tmp_path)
    a, b = sample_observations(policy.observation_space, 2)
    action = np.zeros(2, "f4")
    state, other_state = np.zeros((2, state_size), "f4")
    c_act(a, state, action)
    c_act(b, other_state, action)
    c_act(a * np.nan, state, action)
    c_act(b, state, action)
    np.testing.assert_allclose(action, act_on_episode(policy, a, b), atol=1e-5)


def test_a_history_of_images_exports(tmp_path):
    space = spaces.Dict(view=spaces.Box(0, 255, (8, 8, 1), np.uint8), gear=spaces.Discrete(3))
    policy = make_random_policy("a2c", space, history=2)
    for name in "policy.py", "policy.onnx":
        assert policy.export(tmp_path / name).difference < 1e-4
