"""The offline engine, which learns from a dataset without any environment."""

from typing import Any

import jax
import numpy as np
from jax import Array

from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.finite_checks import create_divergence_error
from acritic.engines.learner import LearnerState, init_learner, run_updates, update_actor_average
from acritic.errors import AcriticError
from acritic.storage.migrations import Arrays, Metadata
from acritic.utils import jax_runtime

MAX_UPDATES_PER_SLICE = 100
MAX_PIXELS_PER_SLICE = 2**17


def _init_learner_state(config: StaticConfig, inputs: RunInputs) -> LearnerState:
    return init_learner(config, inputs)[0]


def _run_offline_steps(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, step_count: Array
) -> LearnerState:
    def run_step(_: Array, learner: LearnerState) -> LearnerState:
        learner = run_updates(config, inputs, learner, None, 1)
        return update_actor_average(config, inputs, learner._replace(step=learner.step + 1), 1)

    return jax.lax.fori_loop(0, step_count, run_step, learner)


_jit_init = jax_runtime.jit_with_options(_init_learner_state, static_argnums=0)
_jit_run_steps = jax_runtime.jit_with_options(
    _run_offline_steps, static_argnums=0, donate_argnums=2
)


class OfflineEngine:
    """An `Engine` in which each step is one update from `inputs.dataset`.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs, which must include a dataset.
        device: The device to learn on.
    """

    compiling_rollout_count = 0
    steps_in_flight = 0
    is_between_episodes = True

    def __init__(self, config: StaticConfig, inputs: RunInputs, device: jax_runtime.Device) -> None:
        self.config = config
        self.device = device
        self.inputs = jax.device_put(inputs, device)
        self._learner: LearnerState = _jit_init(config, self.inputs)

    @property
    def step(self) -> int:
        return int(self._learner.step)

    def run_slice(self, target_step: int, stop_at_episode_end: bool = False) -> None:
        limit = self.config.spec.limit_steps_by_pixels(MAX_UPDATES_PER_SLICE, MAX_PIXELS_PER_SLICE)
        step_count = np.int32(min(target_step - self.step, limit))
        self._learner = _jit_run_steps(self.config, self.inputs, self._learner, step_count)
        if not self._learner.is_finite():
            raise create_divergence_error(self._learner.get_metrics())

    def set_total_steps(self, total_steps: int) -> None:
        self.inputs = self.inputs.with_total_steps(total_steps, self.device)

    def call_env_method(self, name: str, arguments: tuple, keywords: dict[str, Any]) -> list[Any]:
        raise AcriticError(
            f"report.call({name!r}) needs an environment, but this run learns only from its data. "
            "Remove the call, or train with an environment."
        )

    def get_learner_state(self) -> LearnerState:
        return self._learner

    def set_learner_state(self, learner: LearnerState) -> None:
        self._learner = jax_runtime.copy_to_device(learner, self.device)

    def get_metrics(self, clear: bool) -> dict[str, float]:
        metrics = {"episodes": 0} | self._learner.get_metrics()
        if clear:
            zeros = jax_runtime.make_zeros_like(self._learner.metric_sums, self.device)
            self._learner = self._learner._replace(metric_sums=zeros)
        return metrics

    def get_snapshot(self) -> tuple[Arrays, Metadata]:
        return {"step": np.array(self.step)}, {}

    def restore_snapshot(self, arrays: Arrays, metadata: Metadata) -> None:
        """Do nothing, since the learner holds all of this engine's state."""

    def restore_episodes(self) -> int:
        return 0
