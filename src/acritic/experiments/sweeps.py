"""Grid search over float settings, for tabular actors so small that many runs train together."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from acritic.algorithm import Algorithm
from acritic.engines.compiled.engine import jit_init_engine_state
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.multi_seed.vmapped_state import VmappedRuns
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.experiments.multi_seed import build_engine_inputs, compute_stage_ends
from acritic.utils import jax_runtime

GROUP_SIZE = 32  # Runs are padded to groups of this size, so that all share one compilation.
FIRST_TUNING_SEED = 1_000_000

SettingsGrid = Mapping[str, Sequence[float]]


class GridSearchResult(NamedTuple):
    """The best settings, and the actor tables `[seeds, stages, states, outputs]` that they give."""

    settings: dict[str, float]
    tables: np.ndarray


class GridSearch(NamedTuple):
    """Tunes an algorithm on one set of seeds, and reports its results on another.

    Attributes:
        resolved_env: A JAX environment.
        steps: The number of steps in each run.
        stage_count: The number of evenly spaced steps at which each actor's table is recorded.
        seed_count: The number of reported runs.
        tuning_seed_count: The number of runs for each point of the grid.
    """

    resolved_env: ResolvedEnv
    steps: int
    stage_count: int
    seed_count: int
    tuning_seed_count: int

    def find_best(
        self, algorithm: Algorithm, grid: SettingsGrid, loss_fn: Callable[[np.ndarray], np.ndarray]
    ) -> GridSearchResult:
        """Find the settings with the lowest mean loss, and train them on held-out seeds.

        Args:
            algorithm: An algorithm with a tabular actor.
            grid: The values to try for each float setting.
            loss_fn: Maps tables `[..., states, outputs]` to losses `[...]`.
        """
        combinations = itertools.product(*grid.values())
        points = [dict(zip(grid, values, strict=True)) for values in combinations]
        candidates = [algorithm.replace(**point) for point in points]
        tuning_seeds = FIRST_TUNING_SEED + np.arange(self.tuning_seed_count)
        mean_losses = loss_fn(self.train_tables(candidates, tuning_seeds)).mean((1, 2))
        best_index = np.nan_to_num(mean_losses, nan=np.inf).argmin()
        [tables] = self.train_tables([candidates[best_index]], np.arange(self.seed_count))
        return GridSearchResult(points[best_index], tables)

    def train_tables(self, algorithms: Sequence[Algorithm], seeds: np.ndarray) -> np.ndarray:
        """Train each of `algorithms`, which may differ only in float settings, on each of `seeds`.

        Returns:
            The actors' tables, of shape `[algorithms, seeds, stages, states, outputs]`. A run's
            tables are NaN from the stage in which it diverges.
        """
        configs = set()
        runs = []
        for algorithm in algorithms:
            config, inputs = build_engine_inputs(algorithm, self.resolved_env, self.steps, 0)
            configs.add(config)
            runs += [inputs._replace(seed=np.uint32(seed)) for seed in seeds]
        [config] = configs
        vector_steps = int(runs[0].total_steps) // algorithms[0].envs
        stage_ends = compute_stage_ends(vector_steps, self.stage_count)
        vec_env = JaxVecEnv.from_resolved_env(self.resolved_env)

        groups = []
        for start in range(0, len(runs), GROUP_SIZE):
            group = [runs[(start + offset) % len(runs)] for offset in range(GROUP_SIZE)]
            groups.append(_train_group(config, vec_env, group, stage_ends))
        tables = np.concatenate(groups, dtype=float)[: len(runs)]
        return tables.reshape(len(algorithms), len(seeds), *tables.shape[1:])


def _train_group(
    config: StaticConfig, vec_env: JaxVecEnv, group: list[RunInputs], stage_ends: np.ndarray
) -> np.ndarray:
    """Train the runs of `group` together, and return tables `[runs, stages, states, outputs]`."""
    states = []
    for inputs in group:
        learner, collector = jit_init_engine_state(config, vec_env, inputs)
        states.append((inputs, learner, collector))
    device = jax_runtime.get_cpu_device()
    runs = VmappedRuns(config, vec_env, states, device, batch_equal_settings=True)
    is_active = np.ones(len(group), bool)
    stage_tables = []
    for stage_end in stage_ends.tolist():
        is_stage_done = False
        while is_active.any() and not is_stage_done:
            is_finite = runs.run_slice(stage_end, np.flatnonzero(is_active).tolist())
            # A divergence ends the slice early, so the remaining runs need another one.
            is_stage_done = runs.vector_step == stage_end and is_finite[is_active].all()
            is_active &= is_finite
        tables = np.array(jax.tree.leaves(runs.learners.get_policy_params().actor)[0])
        tables[~is_active] = np.nan
        stage_tables.append(tables)
    return np.stack(stage_tables, axis=1)
