"""Executing a job in a worker process."""

import functools
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from acritic import api, registry
from acritic.envs.redaction import redact_message
from acritic.runs.identity import inherit_fingerprints
from acritic.runs.progress import Display, ProgressStatus
from acritic.storage.directory_ownership import register_owner_tokens
from acritic.studies.execution.job_types import Job, JobResult, Message
from acritic.training.result import Run, RunFailure
from acritic.utils.jax_runtime import configure_dedicated_process


class JobSpec(NamedTuple):
    """A call of `train` or `resume`, with the state of the calling process that affects it."""

    arguments: dict[str, Any]
    object_settings: dict[str, Any]  # the algorithm's settings that `run.json` can't store
    jax_config: dict[str, Any]
    fingerprints: Mapping[str, str]  # of the caller's environments, by role
    private_strings: set[str]  # to redact from error messages


class ForwardingDisplay(Display):
    """Sends a run's progress and warnings to the study, and relays its request to stop."""

    def __init__(self, send: Callable[[Message], None], stop_event: threading.Event) -> None:
        self.send = send
        self.stop_event = stop_event

    def show_warning(self, text: str) -> None:
        self.send(text)

    def update(self, status: ProgressStatus) -> None:
        self.send(tuple(status))

    def is_stop_requested(self) -> bool:
        return self.stop_event.is_set()


def execute_job(
    job: Job, send: Callable[[Message], None], stop_event: threading.Event
) -> JobResult:
    """Train the run of `job` in this process.

    Args:
        job: The job.
        send: Receives progress and warnings.
        stop_event: When it is set, the run saves a checkpoint and stops.

    Returns:
        The result. An exception from the run becomes a result with the status "failed".
    """
    if stop_event.is_set():
        return JobResult("interrupted")
    private_strings: set[str] = set()
    try:
        if job.import_directory:
            sys.path.insert(0, job.import_directory)
        spec: JobSpec = job.payload.load_object()
        private_strings = spec.private_strings
        with register_owner_tokens(job.owner_tokens), inherit_fingerprints(spec.fingerprints):
            run = _train_run(job, spec, ForwardingDisplay(send, stop_event))
    except KeyboardInterrupt:
        return JobResult("interrupted")
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            return JobResult("interrupted")
        message = str(getattr(error, "failure", RunFailure.from_exception(error)))
        return JobResult("failed", error=redact_message(message, private_strings))
    if run.final_score is None:
        return JobResult(run.status)
    return JobResult(run.status, run.final_score.mean, evaluation=run.final_score.to_dict())


def _train_run(job: Job, spec: JobSpec, display: Display) -> Run:
    _configure_jax(**spec.jax_config)
    arguments: dict[str, Any] = spec.arguments | {"progress": display}
    if spec.object_settings:
        arguments["algorithm"] = registry.create_algorithm(
            arguments["algorithm"], None, spec.object_settings
        )
    return api.resume(job.path, **arguments) if job.path else api.train(**arguments)


@functools.cache
def _configure_jax(**config: Any) -> None:
    for name, value in config.items():
        jax.config.update(name, value)
    configure_dedicated_process()
