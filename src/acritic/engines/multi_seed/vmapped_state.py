"""Several runs of the compiled engine's loop, stacked and trained together under `vmap`.

Every array is stored with a leading run axis. But an array that is equal in all runs, such as the
step counter, is passed into the loop unbatched. A loop or a branch that depends only on unbatched
arrays stays a real loop or branch. Otherwise `vmap` runs every branch and selects between their
results, which copies the whole replay buffer at each update.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.engines.compiled.engine import SliceTimer
from acritic.engines.compiled.loop import CollectorState, collect_and_learn, map_metric_sums
from acritic.engines.compiled.unroll import UnrollState
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.learner import LearnerState
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.storage import pytrees
from acritic.transition import Transition
from acritic.types import PyTree
from acritic.utils import jax_runtime
from acritic.utils.matmul_precision import prefer_full_precision

RUN_AXIS = "runs"
# This is longer than a single run's slice, because every run has host work between two slices.
VMAPPED_SLICE_SECONDS = 1.0

LeafFlags = tuple[bool, ...]
"""One flag for each leaf of `(inputs, learner, collector)`."""


class VmappedRuns:
    """Trains runs that share a static config and a vector step in one compiled function.

    Args:
        config: The runs' static config.
        vec_env: The runs' environments.
        runs: Each run's inputs and state. All must have the same dataset.
        device: The device to train on.
        batch_equal_settings: Whether to batch settings and seeds even if they are equal in all
            `runs`. Groups of runs that differ in other settings then share one compilation.

    Attributes:
        vector_step: The number of steps that each environment of each run has taken.
        is_batched: Whether each leaf is batched inside the loop.
        learners: The stacked states of the learners.
        collectors: The stacked states of the collectors.

    Raises:
        AcriticError: If the stacked states don't fit in the device's memory.
    """

    def __init__(
        self,
        config: StaticConfig,
        vec_env: JaxVecEnv,
        runs: Sequence[tuple[RunInputs, LearnerState, CollectorState]],
        device: jax_runtime.Device,
        batch_equal_settings: bool = False,
    ) -> None:
        self.config = config
        self.vec_env = vec_env
        self.run_count = len(runs)
        first_inputs, *first_state = runs[0]
        self._dataset = jax_runtime.copy_to_device(first_inputs.dataset, device)
        jax_runtime.require_memory(pytrees.stack_shapes(first_state, self.run_count), device)

        trees = [(_split_settings(inputs), *state) for inputs, *state in runs]
        stacked = jax.tree.map(_stack_leaves, *trees)
        self.inputs, self.learners, self.collectors = jax.device_put(stacked, device)

        def is_initially_batched(leaf: np.ndarray) -> bool:
            is_counter = leaf.dtype == np.int32
            if leaf.ndim > 1 or (batch_equal_settings and not is_counter):
                return True
            return bool((leaf != leaf[0]).any())

        initial_flags = tuple(map(is_initially_batched, jax.tree.leaves(stacked)))
        shapes, treedef = jax.tree.flatten(jax.eval_shape(self._get_loop_arrays))
        self.is_batched = _propagate_batching(config, vec_env, initial_flags, treedef, *shapes)
        rollout_steps = self.collectors.rollout.reward.shape[1]
        self._timer = SliceTimer(config, rollout_steps, VMAPPED_SLICE_SECONDS)
        self._fetch_summaries()

    def run_slice(
        self, target_vector_step: int, active_runs: Sequence[int], cleared_runs: Sequence[int] = ()
    ) -> np.ndarray:
        """Train all runs towards `target_vector_step`, for about `VMAPPED_SLICE_SECONDS` at most.

        Args:
            target_vector_step: The vector step at which to stop.
            active_runs: The indices of the runs that still matter. A non-finite value in one of
                them ends the slice for all. The other runs are computed too, but are ignored.
            cleared_runs: The indices of the runs whose metric sums are reset first.

        Returns:
            Whether each run's values are all finite.
        """
        is_active = np.isin(range(self.run_count), active_runs)
        is_cleared = np.isin(range(self.run_count), cleared_runs)
        start = self.vector_step
        stop = self._timer.start_slice(start, target_vector_step)
        static_arguments = self.config, self.vec_env, self.is_batched
        self.learners, self.collectors, is_finite = _jit_run_all(
            *static_arguments, *self._get_loop_arrays(), stop, is_active, is_cleared
        )
        self._fetch_summaries()
        self._timer.finish_slice(self.vector_step - start)
        return np.array(is_finite)

    def get_summary(self, run_index: int) -> tuple[LearnerState, CollectorState]:
        """Return a run's state in NumPy, without its `storage`, `unroll_state` and `rollout`."""
        leaves = [leaf[run_index, ...] for leaf in self._summary_leaves]
        return jax.tree.unflatten(self._summary_treedef, leaves)

    def get_storage(self, run_index: int) -> PyTree:
        """Return a copy of a run's `LearnerState.storage`."""
        return self.learners.storage and _jit_take_run(self.learners.storage, run_index)

    def get_unroll_state_and_rollout(self, run_index: int) -> tuple[UnrollState, Transition]:
        """Return a copy of the fields of a run's `CollectorState` that `get_summary` omits."""
        return _jit_take_run((self.collectors.unroll_state, self.collectors.rollout), run_index)

    def _get_loop_arrays(self) -> tuple:
        return self._dataset, self.inputs, (self.learners, self.collectors)

    def _fetch_summaries(self) -> None:
        """Copy the small arrays of all runs to the host in one transfer."""
        learners = self.learners._replace(storage=None)
        collectors = self.collectors._replace(unroll_state=None, rollout=None)
        leaves, self._summary_treedef = jax.tree.flatten((learners, collectors))
        self._summary_leaves = [np.array(leaf) for leaf in jax.device_get(leaves)]
        self.vector_step = int(np.array(self.collectors.unroll_state.vector_step)[0])


def _split_settings(inputs: RunInputs) -> RunInputs:
    """Make each setting its own leaf, so that it can be batched alone, and drop the dataset."""
    float_settings: PyTree = list(np.array(inputs.float_settings))
    return inputs._replace(float_settings=float_settings, dataset=None)


def _stack_leaves(*leaves: PyTree) -> PyTree:
    return jnp.stack(leaves) if pytrees.is_prng_key(leaves[0]) else np.stack(leaves)


def _take_run(stacked: PyTree, run_index: Array) -> PyTree:
    return jax.tree.map(operator.itemgetter(run_index), stacked)


# The jit lets `_propagate_batching` and `_jit_run_all` share one trace of the loop.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_one(
    config: StaticConfig,
    vec_env: JaxVecEnv,
    inputs: RunInputs,
    state: tuple[LearnerState, CollectorState],
    target_vector_step: Array,
    is_active: Array,
    is_cleared: Array,
) -> tuple[LearnerState, CollectorState, Array]:
    def is_true_in_any_run(condition: Array) -> Array:
        return jax.lax.pmax((condition & is_active).astype(jnp.int32), RUN_AXIS) > 0

    learner, collector = map_metric_sums(lambda sums: jnp.where(is_cleared, 0, sums), *state)
    return collect_and_learn(
        config, vec_env, inputs, learner, collector, target_vector_step, is_true_in_any_run
    )


def _run_all(
    config: StaticConfig,
    vec_env: JaxVecEnv,
    is_batched: LeafFlags,
    dataset: PyTree,
    inputs: RunInputs,
    state: tuple[LearnerState, CollectorState],
    target_vector_step: Array,
    is_active: Array,
    is_cleared: Array,
    inspect_result: Callable[[PyTree], PyTree] = lambda result: result,
) -> tuple[LearnerState, CollectorState, Array]:
    """Apply `_run_one` to the stacked runs, taking each unbatched leaf from the first run."""
    stacked_leaves, treedef = jax.tree.flatten((inputs, state))
    shared_leaves = [leaf[0] for leaf in stacked_leaves]

    def run_with_leaves(run_leaves: list[Array], is_active: Array, is_cleared: Array) -> PyTree:
        leaves = [
            run_leaf if is_leaf_batched else shared_leaf
            for run_leaf, shared_leaf, is_leaf_batched in zip(
                run_leaves, shared_leaves, is_batched, strict=True
            )
        ]
        inputs, state = jax.tree.unflatten(treedef, leaves)
        inputs = inputs._replace(dataset=dataset)
        return inspect_result(
            _run_one(config, vec_env, inputs, state, target_vector_step, is_active, is_cleared)
        )

    return jax.vmap(run_with_leaves, axis_name=RUN_AXIS)(stacked_leaves, is_active, is_cleared)


_jit_take_run = jax_runtime.jit_with_options(_take_run)
_jit_run_all = jax_runtime.jit_with_options(_run_all, static_argnums=(0, 1, 2), donate_argnums=5)


@functools.lru_cache(maxsize=16)
def _propagate_batching(
    config: StaticConfig,
    vec_env: JaxVecEnv,
    initial_flags: LeafFlags,
    treedef: PyTree,
    *shapes: PyTree,
) -> LeafFlags:
    """Extend `initial_flags` to the leaves that are equal now, but will differ during training.

    `vmap` infers which results are batched, and a custom batching rule reads that from it.
    """
    state_flags: list[bool] = []
    record_batching = jax.custom_batching.custom_vmap(lambda result: result)

    @record_batching.def_vmap
    def apply_batching_rule(_: int, argument_flags: list, result: PyTree) -> PyTree:
        [result_flags] = argument_flags
        learner_flags, collector_flags, _ = result_flags
        state_flags.extend(jax.tree.leaves((learner_flags, collector_flags)))
        return result, result_flags

    dataset, inputs, state = jax.tree.unflatten(treedef, shapes)
    run_mask = np.zeros(len(inputs.seed), bool)
    run_all = functools.partial(
        _run_all, config, vec_env, initial_flags, inspect_result=record_batching
    )
    # The precision is part of JAX's cache key, and so must be the same as in `_jit_run_all`.
    with prefer_full_precision():
        jax.eval_shape(run_all, dataset, inputs, state, np.int32(0), run_mask, run_mask)
    input_flags = [False] * (len(initial_flags) - len(state_flags))
    return tuple(map(operator.or_, initial_flags, input_flags + state_flags))
