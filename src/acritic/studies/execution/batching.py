"""Deciding whether a study's runs are vectorised with `vmap`, and in batches of what size."""

import math
from typing import NamedTuple

import cloudpickle
import loky

from acritic.engines.multi_seed.scheduler import is_same_jax_env
from acritic.envs.jax_env import get_jax_env_attribute
from acritic.envs.resolution import resolve_env
from acritic.training.prepared_run import PreparedRun
from acritic.utils import jax_runtime

MAX_BATCH_SIZE = 128  # each run in a batch holds a thread and an open file
MAX_BATCH_BUFFER_BYTES = 2**30
RUNS_PER_GPU_WORKER = 64  # a GPU advances this many runs in about the time of one
# On a CPU, vectorising helps only if an update is mostly overhead, and the batch is long enough
# to make up for its longer compilation.
MAX_CPU_ROLLOUT_STEPS = 128
MIN_CPU_BATCH_SIZE = 4
MIN_CPU_BATCH_STEPS = 1_000_000


class BatchLayout(NamedTuple):
    """How vectorised runs are distributed over worker processes."""

    worker_count: int
    batch_size: int  # runs for each worker at a time
    uses_gpu: bool


def choose_batch_layout(
    prepared_run: PreparedRun, run_count: int, has_callback: bool = False
) -> BatchLayout | None:
    """Choose how to vectorise `run_count` concurrent runs with the settings of `prepared_run`.

    Returns:
        None if the runs can't advance in lockstep, or separate processes are as fast.
    """
    options = prepared_run.options
    if (
        options.engine != "compiled"
        or options.minutes
        or has_callback
        or prepared_run.algorithm.is_user_defined
        or prepared_run.config.saturates_gpu
        or get_jax_env_attribute(prepared_run.env.jax_env, "needs_gpu")
        or prepared_run.spec.goals
    ):
        return None
    core_count = loky.cpu_count()
    uses_gpu = prepared_run.device.platform != "cpu"
    if options.device == "auto" and run_count >= 4 * core_count and jax_runtime.get_gpu_devices():
        uses_gpu = True
    # Each run is evaluated and saved on the CPU, so a large sweep on a GPU has several workers.
    useful_worker_count = math.ceil(run_count / RUNS_PER_GPU_WORKER) if uses_gpu else run_count
    worker_count = min(core_count, useful_worker_count)
    round_count = math.ceil(run_count / (worker_count * _get_max_batch_size(prepared_run)))
    batch_size = math.ceil(run_count / (worker_count * round_count))
    is_faster = uses_gpu or (
        _has_small_updates(prepared_run)
        and batch_size >= MIN_CPU_BATCH_SIZE
        and batch_size * prepared_run.total_steps >= MIN_CPU_BATCH_STEPS
    )
    if is_faster and batch_size > 1 and _is_env_reproducible(prepared_run):
        return BatchLayout(worker_count, batch_size, uses_gpu)
    return None


def _is_env_reproducible(prepared_run: PreparedRun) -> bool:
    """Return whether each run, building its own environment, will get an equal one."""
    env = prepared_run.env
    if env.id:
        return True
    source, kwargs = cloudpickle.loads(cloudpickle.dumps((prepared_run.sources.env, env.kwargs)))
    return is_same_jax_env(env, resolve_env(source, kwargs))


def _has_small_updates(prepared_run: PreparedRun) -> bool:
    """Return whether an update is too small to keep a CPU core busy.

    Minibatches and convolutions already do, and a batch of whole episodes waits for the longest.
    """
    algorithm = prepared_run.algorithm
    return (
        algorithm.experience.steps * algorithm.envs <= MAX_CPU_ROLLOUT_STEPS
        and not prepared_run.spec.convolved_feature_count
        and not algorithm.uses_minibatches
        and not algorithm.experience.max_length
    )


def _get_max_batch_size(prepared_run: PreparedRun) -> int:
    """Return the number of runs whose buffers fit in `MAX_BATCH_BUFFER_BYTES`."""
    spec = prepared_run.spec
    env_count = prepared_run.algorithm.envs
    experience = prepared_run.algorithm.experience
    row_count = experience.get_row_count(prepared_run.total_steps, env_count) + experience.steps
    transition_bytes = 8 * (spec.obs_size + spec.action_size + spec.cell_size + 4)
    run_bytes = row_count * env_count * transition_bytes
    return min(max(MAX_BATCH_BUFFER_BYTES // run_bytes, 1), MAX_BATCH_SIZE)
