"""The `JobPool` interface, the choice of a pool, and the loop that runs jobs in it."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Protocol

import jax
import loky

from acritic.runs.progress import ProgressStatus
from acritic.studies.execution.batching import BatchLayout
from acritic.studies.execution.cluster import ExecutorLike, create_cluster_pool
from acritic.studies.execution.job_types import Job, JobResult, Message
from acritic.studies.execution.local import LocalPool
from acritic.training.signals import defer_signals

SIGNAL_POLL_SECONDS = 0.2


class JobPool(Protocol):
    """Runs jobs concurrently. One thread calls all its methods."""

    @property
    def capacity(self) -> int:
        """The number of jobs that the caller may have in progress. It can change over time."""

    def describe_capacity(self, run_count: int) -> str:
        """Return a phrase for the user about how `run_count` runs would run, as "2 at a time"."""

    def start_job(self, job: Job) -> None:
        """Submit `job`, without waiting for it to start."""

    def stop_job(self, job: Job) -> None:
        """Ask a submitted job to save a checkpoint and end. Its `JobResult` still arrives."""

    def receive_messages(self, timeout: float) -> Iterator[tuple[Job, Message]]:
        """Wait up to `timeout` seconds, and yield available messages with their jobs.

        Each job's last message is its only `JobResult`, even if its process crashed.
        """

    def close(self) -> None:
        """Release the workers, and abandon any job in progress."""


def open_pool(
    executor: ExecutorLike,
    job_limit: int | None,
    run_count: int,
    uses_gpu: bool,
    layout: BatchLayout | None = None,
) -> contextlib.AbstractContextManager[JobPool]:
    """Return a context manager that provides a pool, and closes it on exit.

    Args:
        executor: The cluster, or None for local processes.
        job_limit: The maximum number of concurrent jobs, or None for one per core or GPU.
        run_count: The largest number of runs that can be in progress at once.
        uses_gpu: Whether a local run that isn't vectorised uses a GPU.
        layout: How to vectorise runs. It applies only without `executor` and `job_limit`.
    """
    if executor is not None:
        return contextlib.closing(create_cluster_pool(executor, job_limit))
    if job_limit is None and layout:
        variables = _get_worker_variables(
            layout.worker_count, run_count, layout.uses_gpu, uses_all_gpus=True
        )
        return contextlib.closing(LocalPool(variables, layout.batch_size))
    return contextlib.closing(LocalPool(_get_worker_variables(job_limit, run_count, uses_gpu)))


def run_jobs(
    pool: JobPool,
    jobs: Iterator[Job],
    handle_message: Callable[[Job, ProgressStatus | str | JobResult], None],
) -> list[int]:
    """Run `jobs` in `pool`. After Ctrl-C or SIGTERM, start no more and let the running ones save.

    Args:
        pool: The pool.
        jobs: The jobs. The next one is requested only when `pool` has capacity for it.
        handle_message: Called with each job's progress, warnings and result.

    Returns:
        The numbers of the signals that were received.
    """
    running: set[Job] = set()
    stopped: set[Job] = set()
    with defer_signals() as signals:
        while True:
            while not signals and len(running) < pool.capacity and (job := next(jobs, None)):
                pool.start_job(job)
                running.add(job)
            if not running:
                return signals
            if signals:
                for job in running - stopped:
                    pool.stop_job(job)
                    stopped.add(job)
            for job, message in pool.receive_messages(SIGNAL_POLL_SECONDS):
                if isinstance(message, JobResult):
                    running.remove(job)
                if isinstance(message, tuple):
                    message = ProgressStatus(*message)
                handle_message(job, message)


def raise_for_signals(signals: list[int], interrupt: KeyboardInterrupt) -> None:
    """Raise `SystemExit` if `signals` includes SIGTERM, or `interrupt` if it has any other."""
    if signal.SIGTERM in signals:
        raise SystemExit(128 + signal.SIGTERM)
    if signals:
        raise interrupt


def _get_worker_variables(
    job_limit: int | None, run_count: int, uses_gpu: bool, uses_all_gpus: bool = False
) -> list[dict[str, str]]:
    """Return each worker's environment variables, which assign its cores and GPUs.

    With `uses_all_gpus`, each worker gets several GPUs if there are more GPUs than workers.

    XLA's thread count is not limited. With fewer threads it would sum large batches in another
    order, and a seed would no longer equal the same run from `train`.
    """
    core_count = loky.cpu_count()
    gpu_ids = _list_gpu_ids() if uses_gpu else []
    worker_count = min(job_limit or len(gpu_ids) or core_count, run_count)
    # This is the core count that workers="auto" sees within each run.
    variables = {"LOKY_MAX_CPU_COUNT": str(max(core_count // worker_count, 1))}
    if cache_directory := jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        min_seconds = jax.config.jax_persistent_cache_min_compile_time_secs  # type: ignore[attr-defined]
        variables["JAX_COMPILATION_CACHE_DIR"] = cache_directory
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = str(min_seconds)
    if not uses_gpu:
        return [variables | {"JAX_PLATFORMS": "cpu"}] * worker_count
    # Otherwise the first worker would reserve most of the GPU's memory.
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    stride = worker_count if uses_all_gpus else len(gpu_ids)
    return [
        variables | {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids[index % len(gpu_ids) :: stride])}
        for index in range(worker_count)
    ]


def _list_gpu_ids() -> list[str]:
    all_ids = ",".join(map(str, range(jax.local_device_count())))
    return os.environ.get("CUDA_VISIBLE_DEVICES", all_ids).split(",")
