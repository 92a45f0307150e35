"""Job pools on other machines: a Dask cluster, or any `concurrent.futures` executor."""

import contextlib
import dataclasses
import math
import os
import pickle
import queue
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from acritic.errors import AcriticError, import_extra
from acritic.studies.execution import file_transfer
from acritic.studies.execution.job_types import Job, JobResult, Message
from acritic.studies.execution.remote import ClientChannel, DaskChannel, run_remote_job

if TYPE_CHECKING:
    from distributed import Client
    from distributed.deploy import Cluster

ExecutorLike: TypeAlias = "str | Client | Cluster | Executor | None"
CONNECT_TIMEOUT_SECONDS = 10
THREAD_COUNT_REFRESH_SECONDS = 2


class ExecutorPool:
    """A `JobPool` on an executor, which returns only results: no progress, and no early stop.

    Args:
        executor: The executor, which the pool doesn't shut down.
        job_limit: The maximum number of submitted jobs, or None for the default.
    """

    def __init__(self, executor: "Executor | Client", job_limit: int | None) -> None:
        self.executor = executor
        self.job_limit = job_limit
        self.futures: dict[Job, Any] = {}  # the standard library's, or Dask's
        # A message of None means that the job's future is done.
        self.message_queue: queue.SimpleQueue[tuple[Job, Message | None]] = queue.SimpleQueue()

    @property
    def capacity(self) -> int:
        return self.job_limit or os.cpu_count() or 1

    def describe_capacity(self, run_count: int) -> str:
        return "on the executor"

    def start_job(self, job: Job) -> None:
        run_files = file_transfer.pack_directory(job.path) if job.path else {}
        sources = file_transfer.make_sources_portable(job.payload.sources)
        portable_job = Job(job.name, None, dataclasses.replace(job.payload, sources=sources))
        try:
            future = self._submit_job(job, pickle.dumps((portable_job, run_files)))
        except Exception as error:
            raise _make_cluster_lost_error(error) from error
        self.futures[job] = future
        future.add_done_callback(lambda _: self.message_queue.put((job, None)))

    def stop_job(self, job: Job) -> None:
        self.message_queue.put((job, JobResult("interrupted")))

    def receive_messages(self, timeout: float) -> Iterator[tuple[Job, Message]]:
        try:
            job, message = self.message_queue.get(timeout=timeout)
        except queue.Empty:
            return
        if job not in self.futures:  # the job's result arrived before this message
            return
        if message is None:
            message = _collect_result(job, self.futures.pop(job))
        elif isinstance(message, JobResult):
            self.futures.pop(job).cancel()
        yield job, message

    def close(self) -> None:
        for future in self.futures.values():
            future.cancel()

    def _submit_job(self, job: Job, pickled: bytes) -> Any:
        return self.executor.submit(run_remote_job, pickled, ClientChannel())


class DaskPool(ExecutorPool):
    """A `JobPool` on a Dask cluster. If a worker dies, Dask reassigns its job.

    Args:
        client: The connected client.
        job_limit: The maximum number of submitted jobs, or None to follow the cluster's size.
        owns_client: Whether closing the pool closes `client`.
    """

    executor: "Client"

    def __init__(self, client: "Client", job_limit: int | None, owns_client: bool) -> None:
        super().__init__(client, job_limit)
        self.owns_client = owns_client
        self.topic = f"acritic-{secrets.token_hex(8)}"
        self.jobs_by_key: dict[str, Job] = {}
        self.started_jobs: set[Job] = set()
        self.thread_count = 0
        self.thread_count_time = -math.inf
        client.subscribe_topic(self.topic, self._handle_event)

    @property
    def capacity(self) -> int:
        """One more than the cluster's threads, so that an adaptive cluster sees demand."""
        return self.job_limit or self._count_threads() + 1

    def describe_capacity(self, run_count: int) -> str:
        if thread_count := self._count_threads():
            return f"on a cluster that runs {thread_count} at a time"
        return "waiting for the cluster's first worker"

    def stop_job(self, job: Job) -> None:
        from distributed import Event

        if job in self.started_jobs:
            Event(self.futures[job].key, self.executor).set()
        else:
            super().stop_job(job)

    def close(self) -> None:
        if self.owns_client:
            self.executor.close()
        elif self.executor.status == "running":
            super().close()
            self.executor.unsubscribe_topic(self.topic)

    def _submit_job(self, job: Job, pickled: bytes) -> Any:
        key = f"{self.topic}-{len(self.jobs_by_key)}"
        self.jobs_by_key[key] = job
        return self.executor.submit(run_remote_job, pickled, DaskChannel(self.topic, key), key=key)

    def _count_threads(self) -> int:
        is_stale = time.monotonic() > self.thread_count_time + THREAD_COUNT_REFRESH_SECONDS
        if is_stale and self.executor.status == "running":
            with contextlib.suppress(OSError):  # the jobs' futures report a lost scheduler
                self.thread_count = sum(self.executor.nthreads().values())
            self.thread_count_time = time.monotonic()
        return self.thread_count

    def _handle_event(self, event: tuple[float, tuple[str, str | list]]) -> None:
        _, (key, message) = event
        job = self.jobs_by_key[key]
        self.started_jobs.add(job)
        self.message_queue.put((job, message if isinstance(message, str) else tuple(message)))


def create_cluster_pool(executor: ExecutorLike, job_limit: int | None) -> ExecutorPool:
    """Return a pool that submits at most `job_limit` jobs at a time to `executor`.

    Raises:
        AcriticError: If `executor` has an unsupported type, or its scheduler is unreachable.
    """
    if isinstance(executor, Executor):
        return ExecutorPool(executor, job_limit)
    if hasattr(executor, "subscribe_topic"):
        return DaskPool(cast("Client", executor), job_limit, owns_client=False)
    # Given an empty address, Dask would start a local cluster.
    if not (hasattr(executor, "scheduler_address") or (isinstance(executor, str) and executor)):
        raise AcriticError(
            f"executor={executor!r} is not a cluster. Give a Dask scheduler's address, such as "
            "tcp://HOST:8786, a Dask client or cluster, or a concurrent.futures executor."
        )
    distributed = import_extra("distributed", "cluster", "Running on a cluster")
    try:
        client = distributed.Client(executor, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise AcriticError(
            f"Can't reach a Dask scheduler at {executor}: {error}. "
            "Check the address, and that the scheduler is running."
        ) from error
    return DaskPool(client, job_limit, owns_client=True)


def _collect_result(job: Job, future: Any) -> JobResult:
    """Return the result of the finished `future`, and store the run directory that it sent."""
    try:
        result, run_files = future.result()
    except CancelledError as error:  # the cluster failed, so the run isn't marked as failed
        raise _make_cluster_lost_error(error) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return JobResult("failed", error=f"The worker returned no result. {cause}")
    if job.path and run_files:
        file_transfer.replace_run_directory(job.path, run_files)
    return result


def _make_cluster_lost_error(error: Exception) -> AcriticError:
    cause = str(error).partition("\n")[0].rstrip(".")
    return AcriticError(
        f"The cluster has stopped accepting jobs ({cause}). The runs that it returned are saved. "
        "To continue, use acritic resume, or repeat the tune command."
    )
