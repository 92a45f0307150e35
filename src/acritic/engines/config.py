"""A run's configuration, split into the static and the traced arguments of compiled functions."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from acritic.algorithm import Algorithm
from acritic.buffers.base import Experience
from acritic.buffers.hindsight import GoalRewardFn, Hindsight
from acritic.buffers.replay_buffer import ReplayBufferState
from acritic.spaces.spec import Spec
from acritic.types import PyTree
from acritic.utils.jax_runtime import Device

MIN_REPLAY_FLOATS = 2**20  # Short runs round their replay buffer up to about this size.


class RunInputs(NamedTuple):
    """The traced arguments, which can differ between runs without recompilation.

    Attributes:
        float_settings: The algorithm's traced settings, in the order of its pytree leaves.
        seed: The run's seed, from which every random key is derived.
        total_steps: The step at which schedules end.
        dataset: The transitions from `data` or `teacher`, whose `record` is the action to imitate.
    """

    float_settings: Array
    seed: Array
    total_steps: Array
    dataset: ReplayBufferState | None = None

    def with_total_steps(self, total_steps: int, device: Device) -> "RunInputs":
        """Return these inputs with another `total_steps`, which is stored on `device`."""
        return self._replace(total_steps=jax.device_put(np.int32(total_steps), device))


class StaticConfig(NamedTuple):
    """The hashable static argument. Runs with equal configs share their compiled functions.

    Attributes:
        algorithm_treedef: The algorithm's class and static settings.
        spec: The environment's spec.
        row_count: The number of rows that the algorithm's `Experience` allocates.
        code_key: None for built-in code, and a unique object for each run of a user's code. Such
            code may read any global while it is traced, so its runs can't share functions.
        hindsight: The goal relabelling, if the run uses it.
    """

    algorithm_treedef: PyTree
    spec: Spec
    row_count: int
    code_key: Hashable
    hindsight: Hindsight | None = None

    def build_algorithm(self, inputs: RunInputs) -> Algorithm:
        """Return the algorithm, with the possibly traced float settings of `inputs`."""
        return jax.tree.unflatten(self.algorithm_treedef, list(inputs.float_settings))

    def build_experience(self, inputs: RunInputs) -> Experience:
        """Return the algorithm's `Experience`, with this run's `hindsight`."""
        experience: PyTree = self.build_algorithm(inputs).experience
        if self.hindsight is None:
            return experience
        return dataclasses.replace(experience, hindsight=self.hindsight)


def split_config(
    algorithm: Algorithm,
    spec: Spec,
    total_steps: int,
    seed: int,
    goal_reward: GoalRewardFn | None = None,
) -> tuple[StaticConfig, RunInputs]:
    """Split a run's configuration into its static and traced parts.

    Args:
        algorithm: The algorithm, with every automatic setting resolved.
        spec: The environment's spec.
        total_steps: The maximum number of steps in the run.
        seed: The run's seed.
        goal_reward: The environment's `compute_reward`, if the run uses hindsight.

    Returns:
        The static config, and the inputs without a dataset.
    """
    float_settings, algorithm_treedef = jax.tree.flatten(algorithm)
    hindsight = None
    if goal_reward:
        hindsight = Hindsight(spec, goal_reward, "hindsight" in algorithm.explicit_names)
    config = StaticConfig(
        algorithm_treedef=algorithm_treedef,
        spec=spec,
        row_count=_choose_row_count(algorithm, spec, total_steps),
        code_key=object() if algorithm.is_user_defined else None,
        hindsight=hindsight,
    )
    inputs = RunInputs(np.array(float_settings, np.float32), np.uint32(seed), np.int32(total_steps))
    return config, inputs


def _choose_row_count(algorithm: Algorithm, spec: Spec, total_steps: int) -> int:
    """Round a replay buffer up to a power of 2, so that similar budgets share compiled code."""
    experience = algorithm.experience
    if experience.is_replay_buffer and not spec.image_shapes:
        floats_per_step = len(spec.category_counts) * max(spec.history, 1) + 3 * spec.cell_size + 8
        min_steps = MIN_REPLAY_FLOATS // floats_per_step
        total_steps = 2 ** (max(total_steps, min_steps) - 1).bit_length()
    return experience.get_row_count(total_steps, algorithm.envs)
