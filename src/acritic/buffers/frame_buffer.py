"""Deduplicated storage of large observations, such as images, for the replay buffer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from acritic.transition import Transition

MIN_FRAME_BYTES = 2048  # Smaller observations are stored in the replay buffer's rows.
SPARE_BYTES = 2**26  # The minimum space for the initial frames of episodes.


class FrameBuffer(NamedTuple):
    """A circular buffer that stores each observation once, which nearly halves replay memory.

    A transition's `obs` is the previous transition's `next_obs`, except at an episode's start. So
    most transitions use one slot, and an episode's first transition uses two. The replay buffer's
    rows hold frame IDs instead of observations, where an environment's n-th frame has the ID n.

    Attributes:
        observations: The frames, of shape `[slots, envs, size]`. ID n is in slot `n % slots`.
        write_counts: The number of frames that each environment has written since the run began.
        row_count: The number of newest replay rows whose frames have not been overwritten.
    """

    observations: Array
    write_counts: Array
    row_count: Array

    @classmethod
    def try_create(cls, obs: Array, row_capacity: int, rollout_steps: int) -> "FrameBuffer | None":
        """Create a buffer that holds `row_capacity` rows if episodes have at least 8 steps.

        Args:
            obs: One row of observations, of shape `[envs, size]`.
            row_capacity: The number of rows in the replay buffer.
            rollout_steps: The number of rows that are inserted at a time.

        Returns:
            The empty buffer, or None if it would save little memory.
        """
        row_bytes = obs.size * obs.dtype.itemsize
        spare_slots = max(row_capacity // 8, SPARE_BYTES // row_bytes, rollout_steps)
        if spare_slots >= row_capacity or row_bytes < MIN_FRAME_BYTES * len(obs):
            return None
        observations = jnp.zeros((row_capacity + spare_slots, *obs.shape), obs.dtype)
        return cls(observations, jnp.zeros(len(obs), jnp.int32), jnp.int32(0))

    def insert_frames(
        self, rollout: Transition, is_valid: Array
    ) -> tuple["FrameBuffer", Transition]:
        """Store the observations of `rollout`.

        Args:
            rollout: Transitions with leading axes `[steps, envs]`.
            is_valid: For each row, whether to store it. The other rows are padding.

        Returns:
            The new buffer, and `rollout` with frame IDs as its `obs` and `next_obs`.
        """
        slot_count = len(self.observations)
        env_indices = jnp.arange(len(self.write_counts))
        newest_frames = self.get_frames(self.write_counts - 1, env_indices)
        previous_frames = jnp.concatenate([newest_frames[None], rollout.next_obs[:-1]])
        writes_next_obs = is_valid[:, None]
        writes_obs = (rollout.obs != previous_frames).any(-1) & writes_next_obs
        new_frame_counts = writes_obs.astype("int32") + writes_next_obs
        write_counts = self.write_counts + jnp.cumsum(new_frame_counts, 0, "int32")
        obs_ids = write_counts - 2
        next_obs_ids = write_counts - 1

        observations = self.observations
        for frames, frame_ids, is_written in (
            (rollout.obs, obs_ids, writes_obs),
            (rollout.next_obs, next_obs_ids, writes_next_obs),
        ):
            # `slot_count` is out of bounds, so the scatter drops those frames.
            slots = jnp.where(is_written, frame_ids % slot_count, slot_count)
            observations = observations.at[slots, env_indices].set(frames, mode="drop")
        row_count = self.row_count + is_valid.sum(dtype="int32")
        buffer = FrameBuffer(observations, write_counts[-1], row_count)
        return buffer, rollout._replace(obs=obs_ids, next_obs=next_obs_ids)

    def get_frames(self, frame_ids: Array, env_indices: Array) -> Array:
        """Return the observations with `frame_ids` from the environments at `env_indices`."""
        return self.observations[frame_ids % len(self.observations), env_indices]

    def drop_overwritten_rows(
        self, obs_ids: Array, row_write_count: Array, max_dropped_rows: int
    ) -> "FrameBuffer":
        """Return this buffer with a `row_count` that excludes rows whose frames are overwritten.

        Args:
            obs_ids: The `obs` field of all the replay buffer's rows.
            row_write_count: The replay buffer's `write_count`.
            max_dropped_rows: The number of oldest rows to check.
        """
        row_count = jnp.minimum(self.row_count, len(obs_ids))
        offsets = jnp.arange(max_dropped_rows)
        oldest_ids = obs_ids[(row_write_count - row_count + offsets) % len(obs_ids)]
        min_stored_ids = self.write_counts - len(self.observations)
        is_overwritten = (oldest_ids < min_stored_ids).any(1) & (offsets < row_count)
        return self._replace(row_count=row_count - is_overwritten.sum(dtype="int32"))
