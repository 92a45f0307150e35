"""Clipping of huge negative rewards, for the `cap_penalties` setting.

Beside a huge penalty, a network can't resolve the differences between ordinary rewards. Clipping
only overrates a policy that incurs the penalty. So the best policy under clipping is also the best
without it, provided that it avoids the penalty. While it doesn't, the ceiling rises.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from acritic.preprocessing.accumulators import MIN_UPDATE_WEIGHT, get_decay

HUGE_PENALTY_RATIO = 1000.0  # A penalty is huge above this multiple of an ordinary reward.
CLIPPED_SUM_RATIO = 3.0  # Clipped penalties still sum to this multiple of the other rewards.


class RewardClipping(NamedTuple):
    """The ceiling on a penalty's magnitude, and the statistics that determine it.

    Attributes:
        ceiling: The magnitude that `max_penalty` is clipped to, or 0 if no penalty was huge.
        min_ceiling: A lower bound on `ceiling`, which rises while the policy incurs huge penalties.
        max_penalty: The magnitude of the most negative reward.
        max_reward: The largest reward.
        initial_magnitude: The typical magnitude of a reward before the first update.
        recent_magnitude: The typical magnitude of a recent reward.
        huge_count: The number of huge penalties.
        samples: The number of rewards.
    """

    ceiling: Array
    min_ceiling: Array
    max_penalty: Array
    max_reward: Array
    initial_magnitude: Array
    recent_magnitude: Array
    huge_count: Array
    samples: Array

    @classmethod
    def create_empty(cls) -> Self:
        """Return the state before any reward, which clips nothing."""
        return cls(*jnp.zeros(len(cls._fields), jnp.float32))

    def update(self, rewards: Array, progress: Array, has_updated: Array) -> "RewardClipping":
        """Return this state updated from a rollout.

        Args:
            rewards: The rollout's rewards.
            progress: The fraction of the run that is complete.
            has_updated: Whether the algorithm has run any update.
        """
        # A `huge_count` below 1 would lose the frequency of the huge penalties.
        decay = jnp.where(self.huge_count >= 2, get_decay(self.samples, rewards.size), 1)
        samples = decay * self.samples + rewards.size
        max_reward = jnp.maximum(self.max_reward, rewards.max())
        rollout_penalty = jnp.maximum(-rewards.min(), 0)
        weight = jnp.maximum(rewards.size / samples, MIN_UPDATE_WEIGHT)
        initial_weight = jnp.where(has_updated, 0, weight)
        initial_magnitude = _update_magnitude(self.initial_magnitude, rewards, initial_weight)
        recent_weight = jnp.minimum(10 * weight, 1)
        recent_magnitude = _update_magnitude(self.recent_magnitude, rewards, recent_weight)

        is_huge = rewards < -HUGE_PENALTY_RATIO * jnp.maximum(initial_magnitude, max_reward)
        huge_count = decay * self.huge_count + jnp.sum(is_huge)
        ordinary_magnitude = jnp.maximum(recent_magnitude, max_reward)
        base_ceiling = CLIPPED_SUM_RATIO * ordinary_magnitude * samples / jnp.maximum(huge_count, 1)

        # The policy has the first quarter of the run to learn to avoid the penalties. After that,
        # each one that it incurs raises the ceiling up to fourfold, within a schedule that reaches
        # the penalty's full magnitude at three quarters of the run.
        schedule = jnp.clip(2 * progress - 0.5, 0, 1)
        scheduled_ceiling = base_ceiling * (rollout_penalty / base_ceiling) ** schedule
        must_rise = (rollout_penalty > self.ceiling) & (progress > 0.25)
        raised_ceiling = jnp.where(must_rise, jnp.minimum(4 * self.ceiling, scheduled_ceiling), 0)
        min_ceiling = jnp.maximum(self.min_ceiling, raised_ceiling)
        max_penalty = jnp.maximum(self.max_penalty, rollout_penalty)
        return RewardClipping(
            ceiling=jnp.where(huge_count > 0, jnp.clip(base_ceiling, min_ceiling, max_penalty), 0),
            min_ceiling=min_ceiling,
            max_penalty=max_penalty,
            max_reward=max_reward,
            initial_magnitude=initial_magnitude,
            recent_magnitude=recent_magnitude,
            huge_count=huge_count,
            samples=samples,
        )

    def clip_rewards(self, rewards: Array) -> Array:
        """Return `rewards` with the huge penalties reduced, and the ordinary rewards unchanged."""
        is_active = (self.ceiling > 0) & (self.ceiling < self.max_penalty)
        ordinary_limit = jnp.minimum(10 * self.initial_magnitude, self.ceiling)
        # Huge penalties are scaled in proportion, which preserves their order.
        limit = jnp.maximum(-rewards / self.max_penalty * self.ceiling, ordinary_limit)
        return jnp.where(is_active, jnp.maximum(rewards, -limit), rewards)


def _update_magnitude(magnitude: Array, rewards: Array, weight: Array) -> Array:
    """Update a moving geometric mean of the non-zero magnitudes, giving `rewards` this `weight`."""
    new_magnitude = jnp.exp(jnp.log(jnp.abs(rewards)).mean(where=rewards != 0))
    average = magnitude ** (1 - weight) * new_magnitude**weight
    average = jnp.where(magnitude > 0, average, new_magnitude)
    return jnp.where(new_magnitude > 0, average, magnitude)
