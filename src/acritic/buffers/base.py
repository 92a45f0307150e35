"""`Experience`, the interface between the engines and the buffers that store transitions."""

from jax import Array

from acritic.clock import Clock
from acritic.transition import Transition
from acritic.types import PyTree


class Experience:
    """Turns the rollouts that an engine collects into the batches of `Algorithm.update`.

    A row is one transition from each parallel environment, with leading axes `[envs]`. A rollout
    is `steps` consecutive rows, with leading axes `[steps, envs]`. Every engine runs this loop:

        storage = experience.init(row, row_count)
        for rollout in rollouts:
            storage, update_count = experience.add(storage, rollout, clock)
            for index in range(update_count):
                batch = experience.batch(storage, rollout, index, gamma, key)
                state, metrics = algorithm.update(state, preprocess(batch), clock, key)

    A subclass sets `steps` and overrides `init`, `add` and `batch`. The base class stores nothing,
    and makes each rollout the batch of one update.

    The methods are traced by JAX, so they must be pure: all mutable data belongs in `storage`, a
    pytree of arrays whose structure, shapes and dtypes never change. Checkpoints save it. The
    transitions are raw. Treat `obs` and `next_obs` as opaque vectors, since the engine normalises
    and encodes them only after `batch`, with the latest statistics.

    Attributes:
        steps: The number of rows in a rollout.
        capacity: The maximum number of stored transitions, or None for all those of the run.
        warmup: The number of environment steps before the first update.
        updates_per_step: The number of updates from stored transitions per environment step, or 0
            if transitions are not replayed.
        max_length: The length at which the engines truncate episodes, or None for no limit other
            than the environment's.
        is_replay_buffer: Whether the storage is a `ReplayBufferState`. Checkpoints save one
            incrementally, and it can be sampled without a rollout.
    """

    steps: int = 1
    capacity: int | None = None
    warmup: int = 0
    updates_per_step: float = 0
    max_length: int | None = None
    is_replay_buffer: bool = False

    def get_row_count(self, total_steps: int, env_count: int) -> int:
        """Return the number of rows to store in a run of `total_steps` steps."""
        if self.capacity is None:
            return total_steps // env_count
        return min(self.capacity, total_steps) // env_count

    def init(self, row: Transition, row_count: int) -> PyTree:
        """Create the empty storage.

        Args:
            row: A row of zeros, which gives each field's shape and dtype.
            row_count: The number of rows to allocate, from `get_row_count`.

        Returns:
            The storage, or None if nothing is stored.
        """
        return None

    def add(self, storage: PyTree, rollout: Transition, clock: Clock) -> tuple[PyTree, Array | int]:
        """Store a rollout.

        Args:
            storage: The result of `init` or of the previous `add`.
            rollout: The new transitions, with leading axes `[steps, envs]`.
            clock: The run's counters. `clock.step` excludes `rollout`.

        Returns:
            The new storage, and the number of updates to run now, which may be 0.
        """
        return storage, 1

    def batch(
        self, storage: PyTree, rollout: Transition, index: Array, gamma: float, key: Array
    ) -> Transition:
        """Return the batch for one of the updates that `add` requested.

        Args:
            storage: The result of the latest `add`.
            rollout: The rollout of the latest `add`.
            index: The update's index among those that `add` requested.
            gamma: The discount factor, for multi-step rewards.
            key: A random key that is unique to this update.

        Returns:
            Raw transitions, with any leading axes that the algorithm expects.
        """
        return rollout

    def relabel_rollout(self, storage: PyTree, rollout: Transition, key: Array) -> Transition:
        """Return the latest rollout with any changes that `batch` makes to goals and rewards.

        The engine computes the normalisation statistics from the result.

        Args:
            storage: The result of the latest `add`.
            rollout: The rollout of the latest `add`.
            key: A random key that is unique to this rollout.
        """
        return rollout

    def add_dataset_samples(
        self, batch: Transition, storage: PyTree, dataset: PyTree, gamma: float, key: Array
    ) -> Transition:
        """Return `batch` with some samples replaced by samples from an offline dataset.

        The base class returns `batch` unchanged, as an on-policy algorithm requires.

        Args:
            batch: The result of `batch`.
            storage: The result of the latest `add`.
            dataset: The `ReplayBufferState` that holds the run's `data` or `teacher` transitions.
            gamma: The discount factor, for multi-step rewards.
            key: A random key that is unique to this update.
        """
        return batch
