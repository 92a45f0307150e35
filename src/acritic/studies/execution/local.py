"""A job pool of worker processes on this machine."""

import contextlib
import functools
import math
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np

from acritic.studies.execution.job_types import Job, JobResult, Message
from acritic.utils.process_pool import ProcessPool, WorkerExit

SIGKILL_EXIT_CODE = -9  # Windows has no `signal.SIGKILL`

WorkerReply = tuple[int, Message]
"""The index of a job in its batch, and its message."""
JobBatch = list[tuple[Job, threading.Event]]
"""Each job of a batch, with the event that stops it."""


class LocalPool:
    """A `JobPool` whose workers start on demand, and are reused with their compiled functions.

    A worker receives either a list of jobs to run, or the index of a running job to stop.

    Args:
        worker_variables: The environment variables of each worker.
        batch_size: The maximum number of jobs that a worker vectorises.
    """

    def __init__(self, worker_variables: list[dict[str, str]], batch_size: int = 1) -> None:
        self.worker_variables = worker_variables
        self.batch_size = batch_size
        self.capacity = len(worker_variables) * batch_size
        self.workers: ProcessPool[WorkerReply] = ProcessPool(_run_worker)
        self.jobs_by_worker: dict[int, list[Job]] = {}
        self.queued_jobs: list[Job] = []
        # A result frees capacity, so it is held back until its whole batch has ended.
        self.results: dict[Job, JobResult] = {}

    def describe_capacity(self, run_count: int) -> str:
        text = f"{min(run_count, self.capacity)} at a time"
        batch_size = min(math.ceil(run_count / len(self.worker_variables)), self.batch_size)
        if batch_size > 1:
            text += f", vectorised in batches of {batch_size}"
        return text

    def start_job(self, job: Job) -> None:
        self.queued_jobs.append(job)

    def stop_job(self, job: Job) -> None:
        self._dispatch_jobs()
        for worker, jobs in self.jobs_by_worker.items():
            if job in jobs:
                self.workers.send(worker, jobs.index(job))

    def receive_messages(self, timeout: float) -> Iterator[tuple[Job, Message]]:
        self._dispatch_jobs()
        for worker in self.workers.wait_for_replies(self.jobs_by_worker, timeout):
            jobs = self.jobs_by_worker[worker]
            reply = self.workers.receive(worker)
            if isinstance(reply, WorkerExit):
                self.results = dict.fromkeys(jobs, _make_exit_result(reply)) | self.results
            else:
                index, message = reply
                if isinstance(message, JobResult):
                    self.results[jobs[index]] = message
                else:
                    yield jobs[index], message
            if all(job in self.results for job in jobs):
                del self.jobs_by_worker[worker]
                yield from [(job, self.results.pop(job)) for job in jobs]

    def close(self) -> None:
        self.workers.close()

    def _dispatch_jobs(self) -> None:
        """Divide the queued jobs evenly among the idle workers."""
        workers = range(len(self.worker_variables))
        idle_workers = [worker for worker in workers if worker not in self.jobs_by_worker]
        while idle_workers and self.queued_jobs:
            size = min(math.ceil(len(self.queued_jobs) / len(idle_workers)), self.batch_size)
            worker = idle_workers.pop(0)
            self.jobs_by_worker[worker] = self.queued_jobs[:size]
            del self.queued_jobs[:size]
            self.workers.start(worker, self.worker_variables[worker])
            self.workers.send(worker, self.jobs_by_worker[worker])


def _make_exit_result(worker_exit: WorkerExit) -> JobResult:
    if worker_exit.code == -signal.SIGTERM:
        return JobResult("interrupted")
    message = f"The worker process ended with exit code {worker_exit.code}."
    if worker_exit.code == SIGKILL_EXIT_CODE:
        message += " If memory ran out, lower jobs, the number of concurrent runs."
    return JobResult("failed", error=message)


def _run_worker(pipe: Connection) -> None:
    """The main function of a worker process: run each batch that arrives on `pipe`."""
    batches = queue.SimpleQueue[JobBatch]()
    threading.Thread(target=_receive_commands, args=(pipe, batches), daemon=True).start()
    # Import JAX only after the reader has started, or a parent that sends a large job would block.
    from acritic.engines.multi_seed.scheduler import BatchScheduler
    from acritic.studies.execution.job import execute_job

    def run_job(index: int, job: Job, stop_event: threading.Event) -> None:
        send = functools.partial(_send_message, pipe, index)
        result = execute_job(job, send, stop_event)
        sys.stdout.flush()
        send(result)

    while True:
        calls = [
            functools.partial(run_job, index, job, stop_event)
            for index, (job, stop_event) in enumerate(batches.get())
        ]
        if len(calls) > 1:
            BatchScheduler().run_all(calls)
        else:  # a single job runs on the main thread, which receives signals
            calls[0]()


def _send_message(pipe: Connection, index: int, message: Message) -> None:
    if isinstance(message, tuple):  # convert NumPy scalars, which Dask can't serialise
        message = tuple(np.asarray(field).item() for field in message)
    with contextlib.suppress(OSError):  # `_receive_commands` is about to end the process
        pipe.send((index, message))


def _receive_commands(pipe: Connection, batches: queue.SimpleQueue[JobBatch]) -> None:
    batch: JobBatch = []
    try:
        while True:
            command = pipe.recv()
            if isinstance(command, int):
                _, stop_event = batch[command]
                stop_event.set()
            else:
                batch = [(job, threading.Event()) for job in command]
                batches.put(batch)
    finally:
        os._exit(1)  # exit as soon as the pipe closes, so that no run directory stays locked
