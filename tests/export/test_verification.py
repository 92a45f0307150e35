"""The check that runs before an export is written."""

import runpy

import jax
import numpy as np
import pytest
from support.exports import to_deterministic_policy
from support.policies import (
    ACTION_BOX,
    DISCRETE_SPACE,
    OBSERVATION_BOX,
    make_random_policy,
    with_weights,
)

from acritic import AcriticError
from acritic.export import BACKENDS
from acritic.export.sample_inputs import generate_sample_inputs


@pytest.mark.parametrize(
    ("suffix", "actions", "correct_text", "wrong_text"),
    [
        (".py", ACTION_BOX, b"np.tanh", b"1.001 * np.tanh"),
        (".py", DISCRETE_SPACE, b"np.tanh", b"np.sin"),
        (".py", ACTION_BOX, b"10.0,", b"1e6,"),  # this differs only far outside the training data
        (".c", ACTION_BOX, b"copysignf", b"fminf"),
        (".onnx", ACTION_BOX, b"Tanh", b"Atan"),
    ],
)
def test_a_wrong_export_is_detected_and_the_old_file_is_kept(
    suffix, actions, correct_text, wrong_text, tmp_path, monkeypatch
):
    policy = make_random_policy("a2c", OBSERVATION_BOX, actions, activation="tanh")
    content = BACKENDS[suffix].render(to_deterministic_policy(policy))
    wrong_content = content.replace(correct_text, wrong_text)
    monkeypatch.setattr(BACKENDS[suffix], "render", lambda _: wrong_content)
    path = tmp_path / f"policy{suffix}"
    path.write_text("old")
    with pytest.raises(AcriticError, match="differs from the policy"):
        policy.export(path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_exact_ties_select_the_first_action_and_near_ties_are_counted(tmp_path):
    policy = make_random_policy("a2c", OBSERVATION_BOX, DISCRETE_SPACE, width=64, activation="tanh")
    zero_policy = with_weights(policy, actor=jax.tree.map(np.zeros_like, policy.weights.actor))
    for suffix in BACKENDS:
        result = zero_policy.export(tmp_path / f"policy{suffix}")
        assert (result.difference, result.near_ties) == (0, 0)
    assert runpy.run_path(str(tmp_path / "policy.py"))["act"](np.ones(3)) == -1

    def make_logits_almost_equal(array):
        factors = 1 + 1e-7 * np.random.default_rng(0).standard_normal(array.shape)
        return np.float32(array[..., :1] * factors) if array.shape[-1] == 3 else array

    tied_actor = jax.tree.map(make_logits_almost_equal, policy.weights.actor)
    result = with_weights(policy, actor=tied_actor).export(tmp_path / "policy.c")
    assert result.near_ties > 0 and result.difference >= 1
    assert f"differ on {result.near_ties}," in str(result)


@pytest.mark.parametrize(("name", "actions"), [("sac", ACTION_BOX), ("a2c", DISCRETE_SPACE)])
def test_the_reference_actions_equal_those_of_act_batch(name, actions):
    policy = make_random_policy(name, OBSERVATION_BOX, actions)
    deterministic_policy = to_deterministic_policy(policy)
    samples = generate_sample_inputs(deterministic_policy)
    flat_actions = deterministic_policy.compute_outputs(samples.values[0], samples.states)
    np.testing.assert_array_equal(
        policy.codec.actions.decode(flat_actions), policy.act_batch(samples.values[0])
    )


def test_the_samples_cover_the_training_data_and_extreme_outliers():
    policy = make_random_policy("ppo")
    moments = policy.weights.statistics.readings._replace(origin=np.float32([1e4, 0, -50]))
    statistics = policy.weights.statistics._replace(readings=moments, scaling=None)
    policy = with_weights(policy, statistics=statistics)
    [observations] = generate_sample_inputs(to_deterministic_policy(policy)).values
    z_scores = np.abs((observations - moments.origin - moments.offset) / moments.std).max(1)
    assert (z_scores < 5).sum() >= 100 and (z_scores > 1e6).sum() >= 10
