"""The buffer of Monte Carlo algorithms, which learn from complete episodes."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from acritic.buffers.base import Experience
from acritic.clock import Clock
from acritic.transition import Transition


@dataclasses.dataclass(frozen=True)
class Episodes(Experience):
    """Runs one update for each episode, as soon as that episode ends.

    A batch is one episode with leading axes `[max_length]`. It is padded by repeating its last
    transition, and `batch.mask` is 0 on the padding.

    Attributes:
        max_length: The length at which the engines truncate an episode, like any time limit.
    """

    max_length: int = dataclasses.field()  # `field()` removes the base class's default.
    capacity = 0

    def init(self, row: Transition, row_count: int) -> Transition:
        """Return zeros of shape `[max_length, envs]`, for each environment's current episode."""
        return jax.tree.map(lambda x: jnp.zeros((self.max_length, *x.shape), x.dtype), row)

    def add(
        self, storage: Transition, rollout: Transition, clock: Clock
    ) -> tuple[Transition, Array]:
        """Store the rollout's single row, and request one update for each episode that it ends."""
        indices = rollout.step[0], jnp.arange(rollout.step.shape[1])
        storage = jax.tree.map(lambda old, new: old.at[indices].set(new[0]), storage, rollout)
        return storage, rollout.ended.sum(dtype=jnp.int32)

    def batch(
        self, storage: Transition, rollout: Transition, index: Array, gamma: float, key: Array
    ) -> Transition:
        """Return the `index`-th of the episodes that `rollout` ends."""
        env_index = jnp.argmax(jnp.cumsum(rollout.ended[0]) > index)
        steps = jnp.arange(self.max_length)
        last_step = rollout.step[0, env_index]
        episode = jax.tree.map(lambda x: x[jnp.minimum(steps, last_step), env_index], storage)
        return episode._replace(mask=(steps <= last_step).astype(jnp.float32))
