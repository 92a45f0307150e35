"""The buffer of on-policy algorithms, and iteration over its minibatches."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.buffers.base import Experience
from acritic.types import Metrics

State = TypeVar("State")
Data = TypeVar("Data")


@dataclasses.dataclass(frozen=True)
class Rollout(Experience):
    """Runs one update on each rollout, and then discards it.

    A batch has leading axes `[steps, envs]`, and comes from the policy that is being updated.

    Attributes:
        steps: The number of steps that each parallel environment takes in a rollout.
    """

    steps: int = dataclasses.field()  # `field()` removes the base class's default.
    capacity = 0


def over_minibatches(
    improve: Callable[[State, Data], tuple[State, Metrics]],
    state: State,
    data: Data,
    epochs: int,
    batch_size: int,
    key: Array,
    length: int | None = None,
) -> tuple[State, Metrics]:
    """Call `improve` on shuffled minibatches of `data` for several epochs.

    Args:
        improve: A function from a state and a minibatch to the next state and metrics.
        state: The initial state.
        data: A pytree of arrays with leading axes `[steps, envs]`.
        epochs: The number of passes over `data`.
        batch_size: The number of transitions in a minibatch. If it doesn't divide the size of
            `data`, each epoch omits a different remainder.
        key: The random key for shuffling.
        length: The sequence length for a recurrent network. Minibatches then have leading axes
            `[length, sequences]` instead of `[batch_size]`.

    Returns:
        The final state, and each metric's mean over the minibatches.
    """
    step_count, env_count = jax.tree.leaves(data)[0].shape[:2]
    flat_data = jax.tree.map(lambda field: field.reshape(-1, *field.shape[2:]), data)
    if length is None:
        minibatch_indices = _sample_minibatches(step_count * env_count, batch_size, epochs, key)
    else:
        length = min(length, step_count)
        # The sequences are evenly spaced, and overlap if `length` doesn't divide `step_count`.
        start_steps = np.linspace(0, step_count - length, math.ceil(step_count / length))
        start_rows = env_count * start_steps.astype(np.int32)[:, None]
        start_indices = jnp.asarray(start_rows + np.arange(env_count, dtype=np.int32)).ravel()
        sequence_count = max(round(batch_size / length), 1)
        sequences = _sample_minibatches(len(start_indices), sequence_count, epochs, key)
        offsets = env_count * np.arange(length, dtype=np.int32)[:, None]
        minibatch_indices = start_indices[sequences][:, None] + offsets

    def run_minibatch(state: State, indices: Array) -> tuple[State, Metrics]:
        return improve(state, jax.tree.map(lambda field: field[indices], flat_data))

    state, metrics = jax.lax.scan(run_minibatch, state, minibatch_indices)
    return state, jax.tree.map(jnp.mean, metrics)


def _sample_minibatches(size: int, batch_size: int, epochs: int, key: Array) -> Array:
    """Return `[minibatches, batch_size]` indices below `size`, for all epochs in order."""
    batch_size = min(batch_size, size)
    permutations = _sample_permutations(epochs, size, key)
    return permutations[:, : size - size % batch_size].reshape(-1, batch_size)


def _sample_permutations(count: int, size: int, key: Array) -> Array:
    """Return `count` random permutations of `range(size)`."""
    # Each word has random high bits and an index in its low bits. Sorting those words is much
    # faster than an argsort.
    index_mask = jnp.uint32(2 ** (size - 1).bit_length() - 1)
    random_bits = jax.random.bits(key, (count, size), jnp.uint32)
    words = random_bits & ~index_mask | jnp.arange(size, dtype=jnp.uint32)
    return jax.lax.sort(words, is_stable=False) & index_mask
