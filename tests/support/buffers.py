"""Hand-made transitions for buffer tests, and compiled calls that fill and sample a buffer."""

import jax
import jax.numpy as jnp
import numpy as np

from acritic.clock import Clock, RandomStream, derive_key
from acritic.transition import Transition


def create_key():
    """Return a fixed key of the generator that compiles fastest. Call it inside `jax.jit`."""
    return derive_key(0, RandomStream.UPDATE)


def create_labelled_rows(row_count):
    """Return `[row_count, 2]` transitions whose observation and reward are 1000 · env + time.

    Environment 0 is truncated every 4 steps, and environment 1 terminates every 3 steps.
    """
    time = np.arange(row_count)[:, None]
    label = np.float32(time + np.array([0, 1000]))
    step = np.int32(time % [4, 3])
    ended = step == [3, 2]
    return Transition(
        obs=label[..., None],
        action=label[..., None],
        reward=label,
        next_obs=label[..., None] + 0.5,
        terminated=ended & [False, True],
        truncated=ended & [True, False],
        step=step,
    )


def fill_buffer(experience, rows, rollout_count=None):
    """Add `rows` in rollouts. Return the storage, the last rollout and each update count."""
    rollouts = jax.tree.map(lambda x: x.reshape(-1, experience.steps, *x.shape[1:]), rows)
    rollouts = jax.tree.map(lambda x: x[:rollout_count], rollouts)
    start_steps = np.arange(len(rollouts.reward), dtype=np.int32) * rollouts.reward[0].size

    def add_rollout(storage, inputs):
        rollout, step = inputs
        storage, update_count = experience.add(storage, rollout, Clock(step, 1000, 0))
        return storage, jnp.asarray(update_count)

    def add_rollouts():
        storage = experience.init(jax.tree.map(lambda x: x[0], rows), len(rows.reward))
        return jax.lax.scan(add_rollout, storage, (rollouts, start_steps))

    storage, update_counts = jax.jit(add_rollouts)()
    return storage, jax.tree.map(lambda x: x[-1], rollouts), update_counts.tolist()


def sample_batch(experience, rows, gamma=1.0, rollout_count=None):
    """Fill a buffer with `rows`, and return its first batch as NumPy arrays."""
    storage, rollout, _ = fill_buffer(experience, rows, rollout_count)
    sample = jax.jit(lambda *state: experience.batch(*state, 0, gamma, create_key()))
    return jax.tree.map(np.array, sample(storage, rollout))
