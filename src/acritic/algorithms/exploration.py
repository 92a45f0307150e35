"""Exploration state and schedules that several algorithms share."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from acritic.clock import Clock
from acritic.settings import Settings, setting

MAX_NOVEL_STEP_FRACTION = 0.05  # of each environment's steps


class VisitCounts(NamedTuple):
    """Pseudo-counts that trigger a random action in states with a rarely seen feature.

    If a rare event is always followed by the same action, no critic can learn a better one.

    Attributes:
        counts: `[envs, features]` numbers of steps at which each feature was large.
        tried: `[envs, 1]` numbers of steps at which a novel state got a random action.
    """

    counts: Array
    tried: Array

    def update(self, obs: Array, threshold: Array, steps: Array) -> tuple[Array, Self]:
        """Count one observation of each environment.

        Args:
            obs: `[envs, obs_size]` normalised features. One of magnitude 0.5 or more counts fully.
            threshold: The count below which a large feature makes a state novel.
            steps: The number of steps that each environment has taken.

        Returns:
            `[envs, 1]` booleans that are true where to act at random, and the new counts.
        """
        activation = jnp.minimum(jnp.square(2 * obs[..., : self.counts.shape[-1]]), 1)
        is_novel = (self.counts < threshold * activation).any(-1, keepdims=True)
        is_novel &= self.tried < MAX_NOVEL_STEP_FRACTION * steps
        return is_novel, self._replace(counts=self.counts + activation, tried=self.tried + is_novel)


class EpsilonGreedyMixin(Settings):
    """The settings and the linear schedule of ε-greedy exploration."""

    epsilon: float = setting(0.05, "Final probability ε of a random action.", low=0, high=1)
    epsilon_decay: float = setting(
        0.2, "Fraction of the run over which ε decays from 1 to epsilon.", low=0, high=1
    )

    def get_epsilon(self, clock: Clock) -> Array:
        """Return the probability of a random action at `clock`."""
        is_decaying = clock.progress < self.epsilon_decay
        remaining = jnp.where(is_decaying, 1 - clock.progress / self.epsilon_decay, 0)
        return self.epsilon + (1 - self.epsilon) * remaining
