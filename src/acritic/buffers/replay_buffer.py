"""The buffer of off-policy algorithms: raw transitions, sampled as n-step batches.

A transition is addressed by the age of its row, where 0 is the newest row, and by its environment
index. The next transition of the same environment is therefore at `age - 1`.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.buffers.base import Experience
from acritic.buffers.frame_buffer import FrameBuffer
from acritic.buffers.hindsight import CANDIDATE_COUNT, Hindsight, HindsightState
from acritic.clock import Clock
from acritic.errors import AcriticError
from acritic.transition import Transition
from acritic.types import PyTree


class ReplayBufferState(NamedTuple):
    """A circular buffer of transitions.

    Attributes:
        rows: The transitions, with leading axes `[row_capacity, envs]`. The run's t-th row is at
            index `t % row_capacity`.
        write_count: The number of rows inserted since the run began.
        pending_update_fraction: The fraction of an update that carries over to the next rollout.
        frames: The storage of large observations. If it is set, `rows` holds their frame IDs.
        hindsight: The state of hindsight experience replay, if the run uses it.
    """

    rows: Transition
    write_count: Array
    pending_update_fraction: Array
    frames: FrameBuffer | None = None
    hindsight: HindsightState | None = None

    @property
    def row_capacity(self) -> int:
        """The number of allocated rows."""
        return len(self.rows.reward)

    @property
    def env_count(self) -> int:
        """The number of transitions in a row."""
        return self.rows.reward.shape[1]

    @property
    def size(self) -> Array:
        """The number of readable rows. Very short episodes fill `frames` before `rows` is full."""
        if self.frames:
            return self.frames.row_count
        return jnp.minimum(self.write_count, self.row_capacity)

    def insert_rows(self, rollout: Transition, row_count: Array | int) -> "ReplayBufferState":
        """Return this buffer with the first `row_count` rows of `rollout` inserted."""
        offsets = jnp.arange(len(rollout.reward))
        is_valid = offsets < row_count
        frames = self.frames
        if frames:
            frames, rollout = frames.insert_frames(rollout, is_valid)
        # `row_capacity` is out of bounds, so the scatter drops the padding rows.
        indices = (self.write_count + offsets) % self.row_capacity
        indices = jnp.where(is_valid, indices, self.row_capacity)
        rows = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop"), self.rows, rollout
        )
        write_count = self.write_count + row_count
        if frames:
            # Each new row overwrites at most two frames, and so invalidates at most two rows.
            frames = frames.drop_overwritten_rows(rows.obs, write_count, 2 * len(offsets))
        return self._replace(rows=rows, write_count=write_count, frames=frames)

    def get_transitions(self, age: Array, env_index: Array) -> Transition:
        """Return the transitions at `age` and `env_index`, which are arrays of one shape."""
        return self.with_frames(self._gather_fields(self.rows, age, env_index), env_index)

    def with_frames(self, transitions: Transition, env_index: Array) -> Transition:
        """Return `transitions`, which were read from `rows`, with observations for frame IDs."""
        if not self.frames:
            return transitions
        return transitions._replace(
            obs=self.frames.get_frames(transitions.obs, env_index),
            next_obs=self.frames.get_frames(transitions.next_obs, env_index),
        )

    def is_same_episode(self, age: Array, env_index: Array, offset: Array | int) -> Array:
        """Return whether the transition `offset` steps later exists and is in the same episode.

        This compares episode step counts instead of end flags, so it also detects an episode that
        was restarted when the run resumed.
        """
        step = self._gather_fields(self.rows.step, age, env_index)
        later_step = self._gather_fields(self.rows.step, age - offset, env_index)
        return (offset <= age) & (later_step == step + offset)

    def count_remaining_steps(self, age: Array, env_index: Array, max_episode_steps: int) -> Array:
        """Return how many later transitions of the same episode are stored, by binary search."""
        count = jnp.zeros_like(age)
        for power in reversed(range(max_episode_steps.bit_length())):
            candidate = count + 2**power
            count = jnp.where(self.is_same_episode(age, env_index, candidate), candidate, count)
        return count

    def _gather_fields(self, fields: PyTree, age: Array, env_index: Array) -> PyTree:
        indices = (self.write_count - 1 - age) % self.row_capacity, env_index
        return jax.tree.map(lambda field: field.at[indices].get(mode="promise_in_bounds"), fields)


@dataclasses.dataclass(frozen=True)
class Replay(Experience):
    """Stores the latest transitions, and samples n-step batches from them.

    A batch has leading axes `[batch_size]`. Each sample covers `batch.span` steps: `n_step`, or
    fewer at the end of an episode or of the stored data. Its `reward` and `extras` are discounted
    sums over those steps, and its `next_obs`, `terminated` and `truncated` are the last step's.

    Attributes:
        capacity: The maximum number of stored transitions.
        batch_size: The number of transitions in a batch.
        steps: The number of steps that each parallel environment takes between rounds of updates.
        updates_per_step: The number of updates per environment step after the warm-up.
        warmup: The number of environment steps before the first update.
        n_step: The maximum number of steps that a sample covers.
        prefer_recent: Whether a row's sampling probability decreases linearly with its age.
        length: The sequence length for a recurrent network. A batch then has leading axes
            `[length, batch_size // length]`.
        hindsight: The goal relabelling to apply. The engine sets it for goal environments.
    """

    capacity: int = dataclasses.field()  # `field()` removes the base class's default.
    batch_size: int
    steps: int = 1
    updates_per_step: float = 1.0
    warmup: int = 0
    n_step: int = 1
    prefer_recent: bool = False
    length: int | None = None
    hindsight: Hindsight | None = None
    is_replay_buffer = True

    def init(self, row: Transition, row_count: int) -> ReplayBufferState:
        """Return an empty buffer of at most `row_count` rows that holds at least one rollout."""
        row_capacity = max(min(self.capacity // len(row.reward), row_count), self.steps)
        rows = jax.tree.map(lambda x: jnp.zeros((row_capacity, *x.shape), x.dtype), row)
        frames = FrameBuffer.try_create(row.obs, row_capacity, self.steps)
        if frames:
            frame_ids = jnp.zeros(rows.reward.shape, jnp.int32)
            rows = rows._replace(obs=frame_ids, next_obs=frame_ids)
        hindsight = self.hindsight.create_state() if self.hindsight else None
        return ReplayBufferState(rows, jnp.int32(0), jnp.float32(0), frames, hindsight)

    def add(
        self, storage: ReplayBufferState, rollout: Transition, clock: Clock
    ) -> tuple[ReplayBufferState, Array]:
        """Store `rollout`, and request `updates_per_step` updates per step after the warm-up."""
        storage = self.verify_hindsight(storage, rollout)
        step_count = rollout.reward.size
        steps_after_warmup = jnp.clip(clock.step + step_count - self.warmup, 0, step_count)
        pending = storage.pending_update_fraction + self.updates_per_step * steps_after_warmup
        update_count = jnp.floor(pending)
        storage = storage.insert_rows(rollout, self.steps)
        storage = storage._replace(pending_update_fraction=pending - update_count)
        return storage, update_count.astype(jnp.int32)

    def batch(
        self,
        storage: ReplayBufferState,
        rollout: Transition,
        index: Array,
        gamma: float,
        key: Array,
    ) -> Transition:
        """Sample an n-step batch from `storage`. `rollout` and `index` are unused."""
        return self._sample_batch(storage, gamma, key)

    def add_dataset_samples(
        self,
        batch: Transition,
        storage: ReplayBufferState,
        dataset: ReplayBufferState,
        gamma: float,
        key: Array,
    ) -> Transition:
        """Replace part of `batch` with samples from the offline `dataset` (Ball et al. 2023).

        The offline fraction is min(0.5, 3 · offline_size / (offline_size + online_size)), or 1
        while `storage` is empty.

        Raises:
            AcriticError: If `batch` has a `record`, which the dataset can't supply.
        """
        if batch.record is not None:
            raise AcriticError(
                "The algorithm's act returns a `record`, which transitions from data or a teacher "
                "don't have, so they can't be replayed. Return None as the record, or train "
                "without data and teacher."
            )
        uniform_replay = dataclasses.replace(self, prefer_recent=False)
        dataset = dataset._replace(hindsight=storage.hindsight)
        offline_batch = uniform_replay._sample_batch(dataset, gamma, key)._replace(record=None)
        online_size = storage.size.astype(jnp.float32) * storage.env_count
        fraction = jnp.minimum(3 * dataset.size / (dataset.size + online_size), 0.5)
        fraction = jnp.where(online_size > 0, fraction, 1)
        is_offline = jnp.arange(len(batch.reward)) < fraction * len(batch.reward)

        def select_samples(offline: Array, online: Array) -> Array:
            # Transposing makes `is_offline` broadcast along the first axis.
            return jnp.where(is_offline, offline.T, online.T).T

        return jax.tree.map(select_samples, offline_batch, batch)

    def relabel_rollout(
        self, storage: ReplayBufferState, rollout: Transition, key: Array
    ) -> Transition:
        """Return the latest `rollout`, with hindsight goals and rewards if the run uses them."""
        if not self.hindsight:
            return rollout
        row_index, env_index = jnp.indices(rollout.reward.shape, jnp.int32)
        future_key, relabel_key = jax.random.split(key)
        future_obs = self._sample_future_obs(storage, row_index[::-1], env_index, future_key)
        return self._relabel_steps(storage, [rollout], future_obs, relabel_key)[0]

    def verify_hindsight(
        self, storage: ReplayBufferState, transitions: Transition
    ) -> ReplayBufferState:
        """Return `storage` with its hindsight state updated from the real `transitions`."""
        if not (self.hindsight and storage.hindsight):
            return storage
        hindsight_state = self.hindsight.update_state(storage.hindsight, transitions)
        return storage._replace(hindsight=hindsight_state)

    def _sample_batch(self, storage: ReplayBufferState, gamma: float, key: Array) -> Transition:
        count = max(self.batch_size // (self.length or 1), 1)
        if self.hindsight:
            goal_key, relabel_key = jax.random.split(key)
            age, env_index, future_obs = self._sample_indices_and_goals(storage, count, goal_key)
        else:
            age, env_index = self._sample_indices(storage, count, key)
        steps = [storage.get_transitions(age - offset, env_index) for offset in range(self.n_step)]
        if self.hindsight:
            steps = self._relabel_steps(storage, steps, future_obs, relabel_key)

        sums = steps[0].reward, steps[0].extras
        span = jnp.ones_like(age)
        is_ongoing = ~steps[0].ended
        for offset, step in enumerate(steps[1:], start=1):
            is_ongoing &= storage.is_same_episode(age, env_index, offset)
            discount = jnp.where(is_ongoing, gamma**offset, 0)
            sums = _add_scaled(sums, discount, (step.reward, step.extras))
            span += is_ongoing
            is_ongoing &= ~step.ended

        if self.hindsight:  # The relabelled steps differ from the stored ones.
            last_step = jax.tree.map(lambda *fields: _select_per_sample(span - 1, fields), *steps)
        else:
            last_step = storage.get_transitions(age - (span - 1), env_index)
        reward, extras = sums
        return steps[0]._replace(
            reward=reward,
            extras=extras,
            span=span,
            next_obs=last_step.next_obs,
            terminated=last_step.terminated,
            truncated=last_step.truncated,
        )

    def _sample_indices(
        self, storage: ReplayBufferState, count: int, key: Array
    ) -> tuple[Array, Array]:
        """Return the ages and environment indices of `count` transitions or sequences."""
        # A sequence may extend past either end of the data and is then shifted inside, so that
        # the steps near the ends are not undersampled.
        position_count = (storage.size + (self.length or 1) - 1) * storage.env_count
        # The minimum of two uniform draws has a linearly decreasing density.
        draw_count = 2 if self.prefer_recent else 1
        draws = jax.random.randint(key, (draw_count, count), 0, position_count, jnp.int32)
        position = draws.min(0)
        age = position // storage.env_count
        env_index = position % storage.env_count
        if self.length:
            start_age = jnp.minimum(jnp.maximum(age, self.length - 1), storage.size - 1)
            age = jnp.maximum(start_age - jnp.arange(self.length)[:, None], 0)
            env_index = jnp.broadcast_to(env_index, age.shape)
        return age, env_index

    def _sample_indices_and_goals(
        self, storage: ReplayBufferState, count: int, key: Array
    ) -> tuple[Array, Array, Array]:
        """Return ages, environment indices, and a future observation from each one's episode."""
        assert self.hindsight and storage.hindsight
        index_key, future_key, candidate_key = jax.random.split(key, 3)
        # A sequence must keep all its steps, and images are expensive to gather.
        uses_candidates = not (self.length or self.hindsight.spec.image_shapes)
        draw_count = CANDIDATE_COUNT * count if uses_candidates else count
        age, env_index = self._sample_indices(storage, draw_count, index_key)
        future_obs = self._sample_future_obs(storage, age, env_index, future_key)
        if not uses_candidates:
            return age, env_index, future_obs

        age, env_index, future_obs = (
            array.reshape(CANDIDATE_COUNT, count, *array.shape[1:])
            for array in (age, env_index, future_obs)
        )
        obs = storage.get_transitions(age, env_index).obs
        choice = self.hindsight.choose_candidates(storage.hindsight, obs, future_obs, candidate_key)
        indices = choice, jnp.arange(count)
        return age[indices], env_index[indices], future_obs[indices]

    def _sample_future_obs(
        self, storage: ReplayBufferState, age: Array, env_index: Array, key: Array
    ) -> Array:
        """Return the `next_obs` of each transition, or of a random later one in its episode."""
        assert self.hindsight
        max_episode_steps = self.hindsight.spec.max_episode_steps or storage.row_capacity
        remaining_steps = storage.count_remaining_steps(age, env_index, max_episode_steps)
        offset = jax.random.randint(key, age.shape, 0, remaining_steps + 1, jnp.int32)
        return storage.get_transitions(age - offset, env_index).next_obs

    def _relabel_steps(
        self, storage: ReplayBufferState, steps: list[Transition], future_obs: Array, key: Array
    ) -> list[Transition]:
        """Give all consecutive `steps` of a sample the same goal, which `future_obs` achieved."""
        assert self.hindsight and storage.hindsight
        stacked = jax.tree.map(lambda *fields: jnp.stack(fields), *steps)
        stacked = self.hindsight.relabel_steps(storage.hindsight, stacked, future_obs, key)
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(steps))]


class HindsightMonitor:
    """Calls `warn` once, when `compute_reward` has failed to reproduce a real reward."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.has_warned = False

    def check_storage(self, storage: PyTree) -> None:
        """Warn if `storage`, which may belong to any `Experience`, has recorded a mismatch."""
        if self.has_warned or not (isinstance(storage, ReplayBufferState) and storage.hindsight):
            return
        if message := storage.hindsight.describe_mismatch():
            self.has_warned = True
            self.warn(message)


def _add_scaled(totals: PyTree, scale: Array, terms: PyTree) -> PyTree:
    return jax.tree.map(lambda total, term: total + scale * term, totals, terms)


def _select_per_sample(index: Array, arrays: tuple[Array, ...]) -> Array:
    """Return each sample from `arrays[index]`, where `index` has the arrays' leading axes."""
    return jax.lax.select_n(jnp.broadcast_to(index.T, arrays[0].T.shape).T, *arrays)
