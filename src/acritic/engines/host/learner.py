"""The learner for a Python loop, which acts one step at a time and learns from whole rollouts."""

from concurrent.futures import Future

import jax
import numpy as np
from jax import Array

from acritic.buffers.replay_buffer import HindsightMonitor
from acritic.codegen.numpy_runtime import NumpyFunction
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.finite_checks import DivergenceError, create_divergence_error
from acritic.engines.host.functions import build_host_functions, jit_init_learner
from acritic.engines.learner import LearnerState
from acritic.spaces.observations import is_all_finite
from acritic.storage import pytrees
from acritic.storage.migrations import Arrays
from acritic.transition import Transition
from acritic.types import PyTree
from acritic.utils import jax_runtime

MAX_PENDING_ROLLOUTS = 10  # A background learner that is further behind skips updates.


class HostLearner:
    """Holds a learner's state, and runs its compiled functions for `HostEngine` and `Agent`.

    If the algorithm has a `policy_lag`, a thread learns from rollout k while the caller collects
    rollout k+1 with the weights from after rollout k-1. That lag is fixed, so timing doesn't affect
    the result.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs.
        device: The device to learn on.

    Attributes:
        actor_arrays: The weights to pass to `act`. Learning replaces the list.
        initial_memory: The memory for the first call of `act`.
        empty_transition: A row of zeros with the shapes and dtypes to collect.
        rollout_size: The number of environment steps in a rollout.
        max_episode_steps: The length at which the caller must truncate episodes, or None.
        numpy_actor: The NumPy form of `act`, or None if `act` must run in JAX.
        hindsight_monitor: An optional monitor that is checked after each rollout.

    Raises:
        AcriticError: If the learner doesn't fit in the device's memory.
    """

    hindsight_monitor: HindsightMonitor | None = None

    def __init__(self, config: StaticConfig, inputs: RunInputs, device: jax_runtime.Device) -> None:
        self.device = device
        self.inputs = jax.device_put(inputs, device)
        jax_runtime.require_memory(jit_init_learner.eval_shape(config, self.inputs), device)
        self.functions = build_host_functions(config)
        learner, self.initial_memory, row = jit_init_learner(config, self.inputs)
        self.empty_transition: Transition = jax.tree.map(np.asarray, row)
        self.set_learner_state(learner)

        algorithm = config.build_algorithm(inputs)
        rollout_steps = algorithm.experience.steps
        self.env_count = algorithm.envs
        self.rollout_size = rollout_steps * algorithm.envs
        self.max_episode_steps = algorithm.experience.max_length
        self._executor = jax_runtime.create_thread_executor() if algorithm.policy_lag else None
        self._pending_learning: Future | None = None

        staged = self.functions.staged
        self.numpy_actor = NumpyFunction(staged.source) if staged else None
        self._prepared_arrays: list[Array] = []
        self._prepared_step = 0
        self._returns_only_actions = not jax.tree.leaves((self.initial_memory, row.record))

        rollout = jax.tree.map(
            lambda field: np.broadcast_to(field, (rollout_steps, *field.shape)),
            self.empty_transition,
        )
        jax_runtime.compile_ahead_of_time(
            self.functions.learn, device, self._arrays, self._storage, self.inputs, rollout
        )

    def act(
        self, actor_arrays: list[Array], memory: PyTree, obs: PyTree, is_first: PyTree, step: int
    ) -> tuple[np.ndarray, PyTree, PyTree]:
        """Run `learner.act` as a `Behaviour` whose weights are `self.actor_arrays`.

        Raises:
            DivergenceError: If an action is NaN or infinite.
        """
        if staged := self.functions.staged:
            actor, index = self.prepare_numpy_actor(actor_arrays, step)
            if self._returns_only_actions:  # This fast path avoids all pytree operations.
                [action] = actor.step(index, obs, is_first)
                record = None
            else:
                memory_leaves = map(np.asarray, jax.tree.leaves(memory))
                outputs = actor.step(index, *memory_leaves, obs, is_first)
                action, memory, record = staged.output_structure.unflatten(outputs)
        else:
            if not self.functions.reads_is_first:
                is_first = None  # Each array argument costs time.
            action, memory, record = self.functions.act(
                actor_arrays, self._acting_inputs, memory, obs, is_first, step
            )
            action = np.array(action)  # A view would keep a JAX buffer alive.
        if not is_all_finite(action):
            raise self.create_divergence_error()
        return action, memory, record

    def prepare_numpy_actor(
        self, actor_arrays: list[Array], step: int
    ) -> tuple[NumpyFunction, int]:
        """Load the weights and random draws for the window that contains `step`, if necessary.

        Returns:
            `numpy_actor`, and the index of `step` within the window.
        """
        assert self.numpy_actor and self.functions.staged
        index = step // self.env_count % self.functions.window_steps
        start_step = step - index * self.env_count
        if actor_arrays is not self._prepared_arrays or start_step != self._prepared_step:
            constants = self.functions.staged.compute_constants(
                actor_arrays, self._acting_inputs, np.int32(start_step)
            )
            self.numpy_actor.load_constants(constants)
            self._prepared_arrays = actor_arrays
            self._prepared_step = start_step
        return self.numpy_actor, index

    def learn_from_rollout(self, rollout: Transition) -> None:
        """Learn from a `[steps, envs]` rollout, and update `actor_arrays`.

        Raises:
            DivergenceError: If a metric is not finite. With a policy lag, a later call raises it.
        """
        if self._executor is None:
            self._run_learn_function(rollout)
            self.actor_arrays = [self._arrays[index] for index in self.functions.actor_indices]
        else:
            self._wait_for_learning()
            self.actor_arrays = self._copy_actor_arrays()
            self._pending_learning = self._executor.submit(self._run_learn_function, rollout)

    def get_learner_state(self) -> LearnerState:
        """Wait for any learning in progress, and return the learner's state."""
        self._wait_for_learning()
        return self._unpack_state(self._arrays)._replace(storage=self._storage)

    def set_learner_state(self, learner: LearnerState) -> None:
        """Replace the learner's state, and act with its weights from now on."""
        self._store_state(learner)
        self.actor_arrays = self._copy_actor_arrays()

    def get_metrics(self, clear: bool) -> dict[str, float]:
        """Return the mean of each update metric, and reset the sums if `clear` is true."""
        learner = self.get_learner_state()
        if clear:
            zeros = jax.tree.map(np.zeros_like, learner.metric_sums)
            self._store_state(learner._replace(metric_sums=zeros))
        return learner.get_metrics()

    def create_divergence_error(self) -> DivergenceError:
        """Return the error for a non-finite action, which names any non-finite metrics."""
        return create_divergence_error(self.get_learner_state().get_metrics())

    def get_snapshot(self) -> Arrays:
        """Return `actor_arrays`, which lag behind the learner's state with a policy lag."""
        return pytrees.to_arrays(self._get_actor_tree())

    def restore_snapshot(self, arrays: Arrays) -> None:
        """Restore `actor_arrays`. Call `set_learner_state` first, to supply any missing arrays."""
        tree = pytrees.from_arrays(self._get_actor_tree(), self.get_snapshot() | arrays)
        packed = self.functions.packer.pack_tree(tree["acting"], np)
        actor_arrays = [packed[index] for index in self.functions.actor_indices]
        self.actor_arrays = jax_runtime.copy_to_device(actor_arrays, self.device)

    def close(self) -> None:
        """Wait for the learning thread, if there is one, and stop it."""
        if self._executor:
            self._executor.shutdown()

    @property
    def _acting_inputs(self) -> RunInputs:
        return self.inputs._replace(dataset=None) if self.inputs.dataset else self.inputs

    def _get_actor_tree(self) -> dict[str, LearnerState]:
        """Unpack `actor_arrays`, so that checkpoints name them by path instead of by position."""
        arrays_by_index = dict(zip(self.functions.actor_indices, self.actor_arrays, strict=True))
        arrays = [arrays_by_index.get(index) for index in range(len(self._arrays))]
        return {"acting": self._unpack_state(arrays)}

    def _store_state(self, learner: LearnerState) -> None:
        arrays = self.functions.packer.pack_tree(learner._replace(storage=None), np)
        self._arrays = jax_runtime.copy_to_device(arrays, self.device)
        self._storage = jax_runtime.copy_to_device(learner.storage, self.device)

    def _unpack_state(self, arrays: list[PyTree]) -> LearnerState:
        vector, *separate_arrays = arrays
        return self.functions.packer.unpack_tree([np.array(vector), *separate_arrays])

    def _copy_actor_arrays(self) -> list[Array]:
        """Copy the arrays that `act` reads, since learning overwrites the originals."""
        arrays = [np.array(self._arrays[index]) for index in self.functions.actor_indices]
        return jax_runtime.copy_to_device(arrays, self.device)

    def _run_learn_function(self, rollout: Transition, inputs: RunInputs | None = None) -> None:
        self._arrays, self._storage, is_finite = self.functions.learn(
            self._arrays, self._storage, inputs or self.inputs, rollout
        )
        if not np.asarray(is_finite):
            raise create_divergence_error(self._unpack_state(self._arrays).get_metrics())
        if self.hindsight_monitor:
            self.hindsight_monitor.check_storage(self._storage)

    def _wait_for_learning(self) -> None:
        if self._pending_learning is not None:
            self._pending_learning.result()
            self._pending_learning = None


class BackgroundLearner(HostLearner):
    """A learner whose caller never waits. It acts with the latest weights, so timing affects a run.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs.
        device: The device to learn on.
        idle_inputs: Inputs with a negligible `updates_per_step`. With them, a learner that has
            fallen behind stores a rollout without running updates.
    """

    def __init__(
        self,
        config: StaticConfig,
        inputs: RunInputs,
        device: jax_runtime.Device,
        idle_inputs: RunInputs,
    ) -> None:
        super().__init__(config, inputs, device)
        self._idle_inputs = jax.device_put(idle_inputs, device)
        self._submitted_count = 0
        self._executor = self._executor or jax_runtime.create_thread_executor()

    def learn_from_rollout(self, rollout: Transition) -> None:
        """Queue `rollout` for the learning thread, and return at once."""
        assert self._executor
        if self._pending_learning and self._pending_learning.done():
            self._wait_for_learning()  # This raises any exception from the thread.
        self._submitted_count += 1
        self._pending_learning = self._executor.submit(
            self._learn_in_background, rollout, self._submitted_count
        )

    def _learn_in_background(self, rollout: Transition, rollout_number: int) -> None:
        is_behind = self._submitted_count - rollout_number > MAX_PENDING_ROLLOUTS
        self._run_learn_function(rollout, self._idle_inputs if is_behind else None)
        self.actor_arrays = self._copy_actor_arrays()
