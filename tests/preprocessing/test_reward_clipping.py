"""Clipping of huge negative rewards."""

import jax
import numpy as np
import pytest

from acritic.preprocessing.reward_clipping import RewardClipping

ORDINARY_ROLLOUT = [-1] * 100
CRASH_ROLLOUT = [-1] * 99 + [-1e5]


@jax.jit
def scan_rollouts(rollouts):
    def update_clipping(clipping, inputs):
        rewards, index = inputs
        clipping = clipping.update(rewards, index / len(rollouts), index > 0)
        return clipping, -clipping.clip_rewards(-1e5)

    inputs = rollouts, np.arange(len(rollouts))
    return jax.lax.scan(update_clipping, RewardClipping.create_empty(), inputs)[1]


def compute_clipped_magnitudes(rollouts):
    """Return the magnitude to which a reward of -100,000 is clipped after each rollout."""
    return scan_rollouts(np.float32(rollouts)).tolist()


def test_nothing_is_clipped_without_a_relatively_huge_penalty():
    assert set(compute_clipped_magnitudes([ORDINARY_ROLLOUT, [-1] * 99 + [-900]] * 10)) == {1e5}
    assert set(compute_clipped_magnitudes([[-1] * 98 + [500, -1e5]] * 20)) == {1e5}


def test_a_huge_penalty_is_clipped_only_while_it_is_avoided():
    # At 1 in 100 samples, and later at 1 in 2,000, it still sums to 3 times the other rewards.
    avoided = compute_clipped_magnitudes([CRASH_ROLLOUT] + [ORDINARY_ROLLOUT] * 19)
    assert avoided[0] == pytest.approx(300 * 1e5**0.01, rel=1e-4)
    assert avoided[-1] == pytest.approx(6000, rel=1e-3)
    persistent = compute_clipped_magnitudes([CRASH_ROLLOUT] * 20)
    assert persistent[5] == pytest.approx(avoided[0], rel=1e-4)
    assert set(persistent[16:]) == {1e5}


def test_clipping_preserves_ordinary_rewards_and_the_ratio_of_huge_ones():
    @jax.jit
    def clip_after_rollout(rollout, rewards):
        return RewardClipping.create_empty().update(rollout, 0.0, False).clip_rewards(rewards)

    rollout = np.float32([-1] * 999 + [-1e6])
    ordinary, smaller, larger = clip_after_rollout(rollout, np.float32([-2, -1e5, -1e6])).tolist()
    assert ordinary == -2
    assert larger == pytest.approx(10 * smaller)
    assert larger > -1e4
