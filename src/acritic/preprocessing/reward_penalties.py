"""The reward penalties of the `cost_limit` and `smoothness` settings.

Both coefficients are in standard deviations of the environment's reward. They are applied when a
batch is sampled, so replayed transitions use the current values. The cost coefficient is a Lagrange
multiplier λ, which a PI controller adjusts until the mean episode cost is just under the limit
(Stooke et al. 2020).
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from acritic.preprocessing.accumulators import MIN_UPDATE_WEIGHT, get_decay
from acritic.preprocessing.running_mean_std import RunningMeanStd
from acritic.transition import Transition

TARGET_COST_FRACTION = 0.8  # The controller's set point, as a fraction of `cost_limit`.
COST_AVERAGING_FRACTION = 0.02  # The fraction of the run over which the cost is averaged.
# The gains act on log λ. Time is measured in whole runs.
INTEGRAL_GAIN = 20.0
PROPORTIONAL_GAIN = 0.5
INTEGRAL_RANGE = math.log(0.01), math.log(100)


class RewardPenaltyState(NamedTuple):
    """The penalty coefficients, and the state of the cost controller.

    Attributes:
        rewards: The statistics of the rewards before these penalties.
        smoothness: The coefficient of the action change.
        total_cost: The sum of the costs' magnitudes.
        costly_steps: The number of steps with a non-zero cost.
        rate: The recent mean cost per step.
        length: The recent mean episode length, or 0 until an episode has ended.
        integral: The controller's integral term.
        multiplier: The Lagrange multiplier λ, which is the penalty of a step of typical cost.
    """

    rewards: RunningMeanStd
    smoothness: Array
    total_cost: Array
    costly_steps: Array
    rate: Array
    length: Array
    integral: Array
    multiplier: Array

    @classmethod
    def create_empty(cls) -> Self:
        """Return the state before any transition, which penalises nothing."""
        return cls(RunningMeanStd.create_empty(), *jnp.zeros(len(cls._fields) - 1, jnp.float32))

    @property
    def typical_cost(self) -> Array:
        """The mean magnitude of the non-zero costs, or 1 if there were none."""
        mean_cost = self.total_cost / jnp.maximum(self.costly_steps, 1)
        return jnp.where(self.total_cost > 0, mean_cost, 1)

    def update(
        self,
        rollout: Transition,
        run_fraction: Array | float,
        cost_limit: float | None,
        smoothness: float | None,
    ) -> "RewardPenaltyState":
        """Return this state updated from a rollout.

        Args:
            rollout: The new transitions. With a `cost_limit`, their `extras` must have a "cost".
            run_fraction: The rollout's size as a fraction of the run's steps.
            cost_limit: The limit on the mean episode cost, or None.
            smoothness: The coefficient of the action change, or None.
        """
        state = self._replace(
            rewards=self.rewards.update(rollout.reward.ravel()),
            smoothness=jnp.float32(0 if smoothness is None else smoothness),
        )
        if cost_limit is None:
            return state
        run_fraction = jnp.maximum(run_fraction, MIN_UPDATE_WEIGHT)
        lengths = (rollout.step + 1).astype(jnp.float32)
        state = state._update_cost_statistics(rollout, lengths, run_fraction)

        episode_length = jnp.where(state.length > 0, state.length, lengths.max())
        episode_cost = jnp.maximum(state.rate, 0) * episode_length
        target_cost = jnp.maximum(TARGET_COST_FRACTION * cost_limit, 0.01 * state.typical_cost)
        # The error is a log ratio that is 0 at the target, and bounded on both sides.
        error = jnp.minimum(jnp.log((episode_cost / target_cost + 0.2) / 1.2), 2)
        integral = jnp.clip(state.integral + INTEGRAL_GAIN * run_fraction * error, *INTEGRAL_RANGE)
        multiplier = jnp.exp(integral + PROPORTIONAL_GAIN * error)
        return state._replace(integral=integral, multiplier=multiplier)

    def compute_penalty(self, transitions: Transition) -> Array:
        """Return the amount to subtract from each reward for its cost and its action change."""
        extras = transitions.extras or {}
        # A constant reward has no standard deviation, so its magnitude sets the scale.
        scale = jnp.where(self.rewards.std > 0, self.rewards.std, jnp.abs(self.rewards.origin))
        cost_penalty = self.multiplier * extras.get("cost", 0) / self.typical_cost
        change_penalty = self.smoothness * extras.get("change", 0)
        return jnp.where(scale > 0, scale, 1) * (cost_penalty + change_penalty)

    def _update_cost_statistics(
        self, rollout: Transition, lengths: Array, run_fraction: Array
    ) -> "RewardPenaltyState":
        cost = rollout.extras["cost"]
        mean_length = lengths.mean(where=rollout.ended)
        length = jnp.where(self.length > 0, 0.8 * self.length + 0.2 * mean_length, mean_length)
        nonzero_count = (cost != 0).sum(dtype=jnp.float32)
        decay = get_decay(self.costly_steps, nonzero_count)
        # Early in the run, the lower bound makes `rate` the plain mean of all costs so far.
        min_weight = cost.size / self.rewards.samples
        weight = jnp.clip(run_fraction / COST_AVERAGING_FRACTION, min_weight, 1)
        return self._replace(
            total_cost=decay * self.total_cost + jnp.abs(cost).sum(),
            costly_steps=decay * self.costly_steps + nonzero_count,
            rate=self.rate + weight * (cost.mean() - self.rate),
            length=jnp.where(rollout.ended.any(), length, self.length),
        )
