"""The compiled engine, which runs a JAX environment, storage and learning in one XLA loop."""

import operator
import time
from typing import Any

import jax
import numpy as np

from acritic.engines.base import TIME_SLICE_SECONDS
from acritic.engines.compiled.loop import (
    CollectorState,
    collect_and_learn,
    init_engine_state,
    map_metric_sums,
)
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.final_info import get_info_metrics
from acritic.engines.finite_checks import (
    NonFiniteError,
    check_step_finite,
    create_divergence_error,
    create_missing_cost_error,
)
from acritic.engines.learner import LearnerState
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.errors import AcriticError
from acritic.storage import pytrees
from acritic.storage.migrations import Arrays, Metadata
from acritic.types import PyTree
from acritic.utils import jax_runtime

MAX_SLICE_GROWTH = 8  # A slice has at most this many times the steps of the previous one.

jit_init_engine_state = jax_runtime.jit_with_options(init_engine_state, static_argnums=(0, 1))
_jit_collect_and_learn = jax_runtime.jit_with_options(
    collect_and_learn, static_argnums=(0, 1), donate_argnums=(3, 4)
)


class SliceTimer:
    """Chooses how many vector steps fit in a time slice, since compiled code can't read a clock.

    Args:
        config: The run's static config.
        rollout_steps: The number of vector steps in a rollout.
        seconds: The target duration of a slice.
    """

    def __init__(self, config: StaticConfig, rollout_steps: int, seconds: float) -> None:
        # With images, learning is far slower than acting. A speed that was measured while acting
        # would then give a very long slice, so a slice is limited to one rollout.
        self._max_steps = rollout_steps if config.spec.convolved_feature_count else 2**30
        self._seconds = seconds
        self._slice_steps = 1
        self._start_time = 0.0

    def start_slice(self, vector_step: int, target_vector_step: int) -> np.int32:
        """Start timing a slice from `vector_step`, and return the vector step that ends it."""
        self._start_time = time.perf_counter()
        return np.int32(min(target_vector_step, vector_step + self._slice_steps))

    def finish_slice(self, completed_steps: int) -> None:
        """Set the next slice's length from the speed of this one's `completed_steps`."""
        steps_per_second = completed_steps / (time.perf_counter() - self._start_time)
        limit = min(MAX_SLICE_GROWTH * self._slice_steps, self._max_steps)
        self._slice_steps = max(1, int(min(steps_per_second * self._seconds, limit)))


class CompiledEngine:
    """The `Engine` for JAX environments. Each slice is one call of `collect_and_learn`.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs.
        vec_env: The environments.
        device: The device that runs the whole loop.

    Raises:
        AcriticError: If the run's state doesn't fit in the device's memory.
    """

    compiling_rollout_count = 0
    steps_in_flight = 0
    is_between_episodes = True  # Evaluation has its own environment states.

    def __init__(
        self,
        config: StaticConfig,
        inputs: RunInputs,
        vec_env: JaxVecEnv,
        device: jax_runtime.Device,
    ) -> None:
        self.config = config
        self.vec_env = vec_env
        self.device = device
        self.inputs = jax.device_put(inputs, device)
        shapes = jit_init_engine_state.eval_shape(config, vec_env, self.inputs)
        jax_runtime.require_memory(shapes, device)
        self._learner, self.collector_state = jit_init_engine_state(config, vec_env, self.inputs)
        rollout_steps, self.env_count = self.collector_state.rollout.reward.shape
        self.step = 0
        self._timer = SliceTimer(config, rollout_steps, TIME_SLICE_SECONDS)

    def compile_ahead(self) -> None:
        """Compile the training loop now, and check that its temporary arrays fit in memory."""
        jax_runtime.compile_ahead_of_time(
            _jit_collect_and_learn, self.device, *self._get_loop_arguments(), np.int32(0)
        )

    def run_slice(self, target_step: int, stop_at_episode_end: bool = False) -> None:
        if not self._run_loop(target_step // self.env_count):
            raise self._diagnose_non_finite()

    def set_total_steps(self, total_steps: int) -> None:
        self.inputs = self.inputs.with_total_steps(total_steps, self.device)

    def call_env_method(self, name: str, arguments: tuple, keywords: dict[str, Any]) -> list[Any]:
        raise AcriticError(
            f"report.call({name!r}) needs Python environments, which the compiled engine doesn't "
            'have. For a Gymnasium environment, set engine="host". In a JaxEnv, keep the values '
            "that change in the environment's state."
        )

    def get_learner_state(self) -> LearnerState:
        return self._learner

    def set_learner_state(self, learner: LearnerState) -> None:
        self._learner = jax_runtime.copy_to_device(learner, self.device)

    def get_metrics(self, clear: bool) -> dict[str, float]:
        collector = self.collector_state
        count, total_return, total_length = np.array(collector.episode_sums, float).sum(1).tolist()
        metrics: dict[str, float] = {"episodes": int(count)}
        if count:
            metrics |= {"return": total_return / count, "length": total_length / count}
        info_totals = {}
        for key, sums in collector.info_sums.items():
            value_count, total = np.array(sums, float).sum(1).tolist()
            nonbinary_count = np.array(collector.nonbinary_counts[key], float).sum()
            info_totals[key] = total, value_count, nonbinary_count
        metrics |= get_info_metrics(info_totals, int(count)) | self._learner.get_metrics()
        if clear:
            self._learner, self.collector_state = map_metric_sums(
                self._clear_sums, self._learner, collector
            )
        return metrics

    def get_snapshot(self) -> tuple[Arrays, Metadata]:
        return pytrees.to_arrays(_with_reset_pool(self.collector_state, None)), {}

    def restore_snapshot(self, arrays: Arrays, metadata: Metadata) -> None:
        reset_state = self.collector_state.unroll_state.reset_state
        template = _with_reset_pool(self.collector_state, None)
        # The environment's `info` may have gained a key since the checkpoint. Its sums start at 0.
        defaults = pytrees.to_arrays(
            {"info_sums": template.info_sums, "nonbinary_counts": template.nonbinary_counts}
        )
        collector = pytrees.from_arrays(template, defaults | arrays)
        collector = jax_runtime.copy_to_device(collector, self.device)
        self.collector_state = _with_reset_pool(collector, reset_state and reset_state.pool)
        self.step = int(collector.unroll_state.vector_step) * self.env_count

    def restore_episodes(self) -> int:
        return 0  # The snapshot contains the environments' states.

    def _get_loop_arguments(self) -> tuple:
        return self.config, self.vec_env, self.inputs, self._learner, self.collector_state

    def _run_loop(self, target_vector_step: int) -> bool:
        """Run one slice towards `target_vector_step`, and return whether all values are finite."""
        start = self.step // self.env_count
        stop = self._timer.start_slice(start, target_vector_step)
        self._learner, self.collector_state, is_finite = _jit_collect_and_learn(
            *self._get_loop_arguments(), stop
        )
        vector_step = int(self.collector_state.unroll_state.vector_step)
        self.step = vector_step * self.env_count
        self._timer.finish_slice(vector_step - start)
        return bool(is_finite)

    def _clear_sums(self, sums: PyTree) -> PyTree:
        return jax_runtime.make_zeros_like(sums, self.device)

    def _diagnose_non_finite(self) -> AcriticError:
        """Return the error for the rollout's first non-finite value, and rewind `step` to it."""
        rollout = jax.tree.map(np.asarray, self.collector_state.rollout)
        rollout_steps = len(rollout.reward)
        end = self.step // self.env_count
        start = (end - 1) // rollout_steps * rollout_steps
        observation_codec = self.vec_env.codec.observations
        for vector_step in range(start, end):
            row = jax.tree.map(operator.itemgetter(vector_step - start), rollout)
            self.step = (vector_step + 1) * self.env_count
            try:
                observation_codec.check_finite(row.obs)
                if not np.isfinite(row.action).all():
                    break
                if observation_codec.mask:
                    observation_codec.mask.check_action_valid(row.obs, row.action)
                check_step_finite(observation_codec, row.next_obs, row.reward)
            except AcriticError as error:
                return NonFiniteError(str(error))
            if row.extras and not np.isfinite(row.extras["cost"]).all():
                return NonFiniteError(str(create_missing_cost_error()))
        return create_divergence_error(self._learner.get_metrics())


def _with_reset_pool(collector: CollectorState, pool: PyTree) -> CollectorState:
    """Return `collector` with its reset pool replaced, if it has one."""
    unroll_state = collector.unroll_state
    if unroll_state.reset_state is None:
        return collector
    reset_state = unroll_state.reset_state._replace(pool=pool)
    return collector._replace(unroll_state=unroll_state._replace(reset_state=reset_state))
