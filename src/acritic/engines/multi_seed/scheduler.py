"""Cooperative scheduling of many runs, so that compatible ones train together under `vmap`.

Each run is an ordinary call of `train` on its own thread, with its own evaluation and directory.
Only one thread executes at a time. A run blocks when its engine needs to advance. Once all runs are
blocked, the last one advances every engine, and then the runs continue in turn.
"""

import collections
import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np

from acritic.engines.compiled.engine import CompiledEngine
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.learner import LearnerState
from acritic.engines.multi_seed.vmapped_state import VmappedRuns
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.errors import AcriticError
from acritic.storage.migrations import Arrays, Metadata
from acritic.types import PyTree
from acritic.utils import jax_runtime

Result = TypeVar("Result")

current_scheduler = contextvars.ContextVar["BatchScheduler | None"]("scheduler", default=None)
"""The scheduler that runs this thread, or None in an ordinary run."""


def get_active_run_count() -> int:
    """Return the number of runs that wait while the current one works, including itself."""
    scheduler = current_scheduler.get()
    return scheduler.active_run_count if scheduler else 1


class BatchScheduler:
    """Executes runs on cooperating threads, and advances their `BatchedEngine`s together."""

    def __init__(self) -> None:
        self.active_run_count = 0
        self._condition = threading.Condition()  # The executing run holds its lock.
        self._requested_steps: dict[BatchedEngine, int] = {}  # The blocked engines' targets.
        self._distinct_envs: list[ResolvedEnv] = []

    def run_all(self, runs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call each of `runs` on its own thread, and return their results in order."""

        def run_with_lock(run: Callable[[], Result]) -> Result:
            current_scheduler.set(self)
            with self._condition:
                try:
                    return run()
                finally:
                    self.active_run_count -= 1
                    self._condition.notify_all()

        self.active_run_count = len(runs)
        with ThreadPoolExecutor(len(runs)) as executor:
            return list(executor.map(run_with_lock, runs))

    def register_env(self, resolved_env: ResolvedEnv) -> ResolvedEnv:
        """Return `resolved_env` with the compilation key of any equal environment seen before.

        Each run builds its own instance of a user's environment, and only runs with one key can
        share a compiled function.
        """
        for known_env in self._distinct_envs:
            has_same_codec = known_env.codec.to_dict() == resolved_env.codec.to_dict()
            if has_same_codec and is_same_jax_env(known_env, resolved_env):
                return dataclasses.replace(resolved_env, compilation_key=known_env.compilation_key)
        self._distinct_envs.append(resolved_env)
        return resolved_env

    def wait_for_slice(self, engine: "BatchedEngine", target_vector_step: int) -> None:
        """Block until `engine` has run one slice towards `target_vector_step`."""
        self._requested_steps[engine] = target_vector_step
        while engine in self._requested_steps:
            if len(self._requested_steps) < self.active_run_count:
                self._condition.wait()
            else:
                self._advance_all_engines()
                self._condition.notify_all()

    def _advance_all_engines(self) -> None:
        self._group_new_engines()
        groups = collections.defaultdict(list)
        for engine in self._requested_steps:
            groups[engine.vmapped_runs or engine].append(engine)
        with ThreadPoolExecutor(len(_list_devices())) as executor:
            released_groups = list(executor.map(self._advance_group, groups.values()))
        for released_engines in released_groups:
            for engine in released_engines:
                del self._requested_steps[engine]

    def _group_new_engines(self) -> None:
        """Stack the compatible engines that haven't run yet, spreading them over the devices."""
        engines_by_key = collections.defaultdict(list)
        for engine in self._requested_steps:
            if engine.is_new:
                engines_by_key[engine.compatibility_key].append(engine)
                engine.is_new = False
        for engines in engines_by_key.values():
            if len(engines) == 1:
                continue
            devices = _list_devices()[: len(engines)]
            for index, device in enumerate(devices):
                # If the stacked states don't fit in memory, the engines run separately.
                with contextlib.suppress(AcriticError, jax.errors.JaxRuntimeError):
                    _stack_engines(engines[index :: len(devices)], device)

    def _advance_group(self, engines: "list[BatchedEngine]") -> "list[BatchedEngine]":
        """Run one slice towards the lowest target of `engines`, and return those to release.

        If any run is non-finite, only those are released, because they stopped the shared loop and
        the others may have a rollout left to learn from.
        """
        target = min(self._requested_steps[engine] for engine in engines)
        vmapped_runs = engines[0].vmapped_runs
        try:
            if vmapped_runs is None:
                engines[0].run_unbatched(target)
                return engines
            active_runs = [engine.run_index for engine in engines]
            cleared_runs = [engine.run_index for engine in engines if engine.has_cleared_metrics]
            is_finite = vmapped_runs.run_slice(target, active_runs, cleared_runs)
            for engine in engines:
                engine.load_summary(bool(is_finite[engine.run_index]))
        except Exception as error:
            for engine in engines:
                engine.error = error
            return engines
        return [engine for engine in engines if not engine.is_finite] or engines


class BatchedEngine(CompiledEngine):
    """A `CompiledEngine` whose slices are run by a `BatchScheduler`.

    Once it is part of a `VmappedRuns`, it holds only its small arrays, and fetches the others when
    they are needed.

    Args:
        scheduler: The scheduler of this run's thread.
        dataset_key: A value that is equal for runs with the same dataset.
        config: The run's static config.
        inputs: The run's traced inputs.
        vec_env: The environments.
        device: The device to use if this run isn't batched.
    """

    def __init__(
        self,
        scheduler: BatchScheduler,
        dataset_key: Hashable,
        config: StaticConfig,
        inputs: RunInputs,
        vec_env: JaxVecEnv,
        device: jax_runtime.Device,
    ) -> None:
        super().__init__(config, inputs, vec_env, device)
        self._scheduler = scheduler
        self._dataset_key = dataset_key
        self.vmapped_runs: VmappedRuns | None = None
        self.run_index = 0
        self.error: Exception | None = None
        self.is_new = True
        self.is_finite = True
        self.has_cleared_metrics = False

    @property
    def compatibility_key(self) -> Hashable:
        """A value that is equal for engines that can train together."""
        return self.config, self.vec_env, self._dataset_key, self.step, self.device

    def compile_ahead(self) -> None:
        """Do nothing, since the function to compile depends on the other runs."""

    def get_learner_state(self) -> LearnerState:
        if self.vmapped_runs is None:
            return self._learner
        return self._learner._replace(storage=self.vmapped_runs.get_storage(self.run_index))

    def get_snapshot(self) -> tuple[Arrays, Metadata]:
        self._fetch_collector_state()
        return super().get_snapshot()

    def run_unbatched(self, target_vector_step: int) -> None:
        """Run one slice of this engine alone."""
        with jax.default_device(self.device):
            self.is_finite = super()._run_loop(target_vector_step)

    def load_summary(self, is_finite: bool) -> None:
        """Take this run's step and small arrays from `vmapped_runs`, after a slice."""
        assert self.vmapped_runs
        self._learner, self.collector_state = self.vmapped_runs.get_summary(self.run_index)
        self.step = self.vmapped_runs.vector_step * self.env_count
        self.is_finite = is_finite
        self.has_cleared_metrics = False

    def _run_loop(self, target_vector_step: int) -> bool:
        self._scheduler.wait_for_slice(self, target_vector_step)
        if self.error:
            raise AcriticError(
                f"The compiled function that trains several seeds together failed: {self.error}\n"
                "To train each seed separately, set jobs."
            ) from self.error
        return self.is_finite

    def _clear_sums(self, sums: PyTree) -> PyTree:
        # The next slice clears the stacked sums on the device.
        self.has_cleared_metrics = True
        return np.zeros_like(sums) if self.vmapped_runs else super()._clear_sums(sums)

    def _diagnose_non_finite(self) -> AcriticError:
        self._fetch_collector_state()
        return super()._diagnose_non_finite()

    def _fetch_collector_state(self) -> None:
        if self.vmapped_runs:
            unroll_state, rollout = self.vmapped_runs.get_unroll_state_and_rollout(self.run_index)
            self.collector_state = self.collector_state._replace(
                unroll_state=unroll_state, rollout=rollout
            )


def is_same_jax_env(first: ResolvedEnv, second: ResolvedEnv) -> bool:
    """Return whether two JAX environments have the same class and equal attributes."""
    if type(first.jax_env) is not type(second.jax_env):
        return False
    try:
        return bool(eqx.tree_equal(vars(first.jax_env), vars(second.jax_env)))
    except (ValueError, TypeError):  # An attribute can't be compared.
        return False


def _list_devices() -> list[jax_runtime.Device]:
    """Return the visible GPUs, which the job pool restricts to this worker's, or else the CPUs."""
    return jax_runtime.get_gpu_devices() or jax.local_devices(backend="cpu")


def _stack_engines(engines: list[BatchedEngine], device: jax_runtime.Device) -> None:
    runs = [
        (engine.inputs, engine.get_learner_state(), engine.collector_state) for engine in engines
    ]
    vmapped_runs = VmappedRuns(engines[0].config, engines[0].vec_env, runs, device)
    for run_index, engine in enumerate(engines):
        engine.vmapped_runs = vmapped_runs
        engine.run_index = run_index
        engine.load_summary(is_finite=True)
