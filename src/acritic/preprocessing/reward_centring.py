"""Removal of a large constant from the rewards, for the `centre_values` setting."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from acritic.preprocessing.accumulators import get_decay
from acritic.preprocessing.running_mean_std import RunningMeanStd
from acritic.transition import Transition


class RewardCentring(NamedTuple):
    """Makes the critic learn V - b instead of V, for a constant baseline b.

    Each reward is reduced by b(1 - γm), where m is 0 at a termination and 1 otherwise. This is
    potential-based shaping, so the optimal policy is unchanged.

    Attributes:
        baseline: The value b. It is 0 unless the mean reward is large relative to its deviation.
        rewards: The statistics of the raw rewards.
        terminations: The number of terminal steps among those rewards.
    """

    baseline: Array
    rewards: RunningMeanStd
    terminations: Array

    @classmethod
    def create_empty(cls) -> Self:
        """Return the state before any reward, whose baseline is 0."""
        return cls(jnp.float32(0), RunningMeanStd.create_empty(), jnp.float32(0))

    def update(self, rollout: Transition, gamma: float, threshold: float) -> "RewardCentring":
        """Return this state updated from a rollout.

        Args:
            rollout: The new transitions.
            gamma: The discount factor.
            threshold: The number of standard deviations above which a mean reward is large.
        """
        rewards = self.rewards.update(rollout.reward.ravel())
        decay = get_decay(self.rewards.samples, rollout.reward.size)
        terminations = decay * self.terminations + rollout.terminated.sum()
        mean = rewards.mean
        is_large = (jnp.abs(mean) > threshold * rewards.std) & (rewards.std > 0)
        # The baseline is the constant's value if no step terminates, or if every step does.
        # Otherwise it is 0, because the constant is then a survival bonus that affects the policy.
        continuing_value = jnp.where((terminations == 0) & (gamma < 1), mean / (1 - gamma), 0)
        baseline = jnp.where(terminations == rewards.samples, mean, continuing_value)
        return RewardCentring(jnp.where(is_large, baseline, 0), rewards, terminations)

    def centre_rewards(self, transitions: Transition, gamma: float) -> Array:
        """Return the rewards of `transitions`, which may cover several steps, less the baseline."""
        span = 1 if transitions.span is None else transitions.span
        discount = gamma**span * transitions.continues
        return transitions.reward - self.baseline * (1 - discount)
