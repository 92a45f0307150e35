"""Automatic settings, and what algorithms declare to the training code."""

import numpy as np
import pytest
from gymnasium import spaces

from acritic import A2C, DPG, DQN, PPO, SAC, AcriticError, Algorithm, QLearning, Reinforce, setting
from acritic.settings import AUTO
from acritic.spaces.codec import SpaceCodec

SPEC = SpaceCodec(spaces.Box(-1, 1), spaces.Box(-1, 1)).build_spec()


@pytest.mark.parametrize(
    ("name", "default", "declaring_algorithm", "declared"),
    [
        ("requested_hindsight", False, SAC(), AUTO),
        ("starts_with_random_actions", False, DQN(), True),
        ("needs_episode_length", False, Reinforce(), True),
        ("has_large_networks", False, PPO(width=256), True),
        ("uses_minibatches", False, PPO(), True),
        ("supports_offline_learning", False, SAC(), True),
        ("supports_background_learning", False, DQN(), True),
        ("recurrent_state_size", 0, SAC(recurrent=True, cell_size=5), 5),
    ],
)
def test_declaration(name, default, declaring_algorithm, declared):
    assert getattr(Algorithm(), name) == getattr(A2C(width=64), name) == default
    assert getattr(declaring_algorithm, name) == declared


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (PPO(), 4096),
        (PPO(batch_size=64), 0),
        (A2C(rollout_steps=5), 0),
        (SAC(), 1024),
        (SAC(replay_capacity=5000), 50),
        (SAC(updates_per_step=1), 0),
        (QLearning(), 0),
    ],
)
def test_gpu_env_limit(algorithm, expected):
    assert algorithm.get_gpu_env_limit(max_episode_steps=100) == expected


def test_dataset_defaults_apply_to_the_settings_that_a_custom_algorithm_has():
    class Custom(Algorithm):
        warmup: int = setting(100, "Steps before the first update.")

    assert Custom().supports_offline_learning
    assert Custom().with_dataset_defaults(is_offline=True, has_initial_policy=False).warmup == 0
    with pytest.raises(AcriticError, match="warmup=5"):
        Custom(warmup=5).with_dataset_defaults(is_offline=True, has_initial_policy=False)


def test_open_ended_defaults_keep_an_explicit_decay():
    assert PPO().with_open_ended_defaults().learning_rate_decay == 0.9
    assert PPO(learning_rate_decay=1).with_open_ended_defaults().learning_rate_decay == 1


def test_learning_rates_omit_an_unset_critic_rate():
    assert PPO().learning_rates == {"learning_rate": 1e-3}
    assert DPG().learning_rates == {"learning_rate": 3e-4, "critic_learning_rate": 3e-3}


def test_compatible_critic_rejects_preserve_values():
    with pytest.raises(AcriticError, match="preserve_values can't rescale"):
        DPG(compatible_critic=True, preserve_values=True).resolve_auto_settings(SPEC, 100)


@pytest.mark.parametrize(("algorithm_class", "max_frames"), [(PPO, 10_000), (SAC, 2_500)])
def test_learning_from_a_rollout_of_large_images_is_short(algorithm_class, max_frames):
    """A run responds to a signal only between rollouts."""
    spec = SpaceCodec(spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Box(-1, 1)).build_spec()
    algorithm = algorithm_class().resolve_auto_settings(spec, 100_000)
    if algorithm_class is PPO:
        passes = algorithm.epochs
    else:
        passes = algorithm.batch_size * algorithm.updates_per_step
    assert algorithm.experience.steps * algorithm.envs * passes <= max_frames
