"""Running a job on a cluster worker: unpack its files, train, and return the run directory."""

import contextlib
import dataclasses
import multiprocessing
import pickle
import tempfile
import time
from pathlib import Path

from acritic.studies.execution import file_transfer
from acritic.studies.execution.file_transfer import FileContents
from acritic.studies.execution.job_types import Job, JobResult, Message
from acritic.studies.execution.local import LocalPool

HEARTBEAT_SECONDS = 0.5  # between a job's exchanges with the client

# A cluster gives each run one core, and may put several runs on one GPU.
WORKER_VARIABLES = {"LOKY_MAX_CPU_COUNT": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class ClientChannel:
    """A remote job's connection to the client. This base class is for executors that have none."""

    def get_scratch_directory(self) -> str | None:
        """Return the directory for the job's files, or None for the system's temporary one."""
        return None

    def send_message(self, message: Message) -> None:
        """Send progress or a warning to the client."""

    def is_stop_requested(self) -> bool:
        """Return whether the client has asked the job to stop, or has disconnected."""
        return False


class DaskChannel(ClientChannel):
    """Sends the messages of the Dask task `key` as events on `topic`."""

    def __init__(self, topic: str, key: str) -> None:
        self.topic = topic
        self.key = key

    def get_scratch_directory(self) -> str:
        from distributed import get_worker

        return get_worker().local_directory  # Dask cleans this up, even after a crash

    def send_message(self, message: Message) -> None:
        from distributed import get_worker

        get_worker().log_event(self.topic, [self.key, message])

    def is_stop_requested(self) -> bool:
        from distributed import Event, get_worker

        # Dask can't interrupt a running task. It only marks it as cancelled if its client has gone.
        task = get_worker().state.tasks.get(self.key)
        return task is None or task.state == "cancelled" or Event(self.key).is_set()


def run_remote_job(pickled: bytes, channel: ClientChannel) -> tuple[JobResult, FileContents]:
    """Run a job in a new process, where no module of an earlier job is still imported.

    Args:
        pickled: The pickle of the job and of the files of its run directory.
        channel: The connection to the client.

    Returns:
        The job's result, and the files of its run directory after training.
    """
    if channel.is_stop_requested():
        return JobResult("interrupted"), {}
    job, run_files = pickle.loads(pickled)
    with tempfile.TemporaryDirectory(
        prefix="acritic-", dir=channel.get_scratch_directory()
    ) as scratch_directory:
        code_directory = Path(scratch_directory, "code")
        run_directory = Path(scratch_directory, "run")
        file_transfer.unpack_directory(run_files, run_directory)
        sources = file_transfer.unpack_sources(job.payload.sources, code_directory)
        payload = dataclasses.replace(job.payload, sources=sources)
        job = Job(job.name, run_directory if run_files else None, payload, str(code_directory))
        # A Dask worker is a daemon process, which may not have children because they could be
        # orphaned. A `LocalPool`'s workers end with their parent.
        multiprocessing.current_process().daemon = False
        with contextlib.closing(LocalPool([WORKER_VARIABLES])) as pool:
            result = _run_and_forward(job, pool, channel)
        return result, file_transfer.pack_directory(run_directory)


def _run_and_forward(job: Job, pool: LocalPool, channel: ClientChannel) -> JobResult:
    """Run `job`. Forward every warning and evaluation, and other progress once per heartbeat."""
    pool.start_job(job)
    next_heartbeat_time = 0.0
    last_eval_return = None
    while True:
        _, message = next(pool.receive_messages(HEARTBEAT_SECONDS), (job, None))
        is_heartbeat = time.monotonic() > next_heartbeat_time
        if isinstance(message, JobResult):
            return message
        if isinstance(message, str):
            channel.send_message(message)
        elif message:
            eval_return = message[-1]  # the last field of a `ProgressStatus`
            if is_heartbeat or eval_return != last_eval_return:
                last_eval_return = eval_return
                channel.send_message(message)
        if is_heartbeat:
            next_heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS
            if channel.is_stop_requested():
                pool.stop_job(job)
