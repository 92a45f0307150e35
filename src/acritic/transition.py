"""The transitions that algorithms learn from."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from acritic.types import PyTree


class Transition(NamedTuple):
    """A batch of environment steps. Construct it with keyword arguments.

    All fields have the same leading axes, which the algorithm's `experience` decides. They are JAX
    arrays in an update, and NumPy arrays while the host engine collects them.

    Attributes:
        obs: The observation before the step.
        action: The action as `Algorithm.act` returned it, before clipping to the bounds.
        reward: The reward; from `Replay`, the discounted sum over the `span`.
        next_obs: The observation after the step. At the end of an episode it is the final
            observation, never the first one of the next episode.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether a time limit ended the episode.
        step: The index of the step within its episode, from 0.
        record: The third result of `Algorithm.act`.
        extras: None, or a dict of quantities that are summed like rewards: `cost` and `change`.
        span: From `Replay` only: the number of steps between `obs` and `next_obs`.
        mask: From `Episodes` only: 1 for a real step, and 0 for padding.
    """

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    truncated: Array
    step: Array
    record: PyTree = None
    extras: PyTree = None
    span: PyTree = None
    mask: PyTree = None

    @property
    def continues(self) -> Array:
        """The bootstrap mask m = 1 - terminated, as floats. Truncation leaves it at 1."""
        return 1 - self.terminated.astype(jnp.float32)

    @property
    def ended(self) -> Array:
        """Whether the episode ended, by termination or by truncation."""
        return self.terminated | self.truncated
