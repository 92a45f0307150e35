"""The objects that pass between a study and its workers."""

import dataclasses
from pathlib import Path

from acritic.envs.worker_payload import WorkerPayload
from acritic.storage.directory_ownership import OwnerTokens, get_owner_tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One training run for a worker. Jobs compare and hash by identity."""

    name: str
    path: Path | None  # the run directory to resume, or None for a run that is only scored
    payload: WorkerPayload  # holds a `JobSpec`
    import_directory: str | None = None  # where a cluster worker has unpacked the user's modules
    # With these, the worker detects that the study's directory was deleted or replaced.
    owner_tokens: OwnerTokens = dataclasses.field(default_factory=get_owner_tokens)


@dataclasses.dataclass(frozen=True)
class JobResult:
    """How a job ended."""

    status: str  # as in `Run`
    score: float | None = None  # the mean return of the final policy
    error: str | None = None
    evaluation: dict | None = None  # the evaluation behind `score`, as `run.json` stores it


Message = tuple | str | JobResult
"""What a job sends: the fields of a `ProgressStatus`, a warning, or its result."""
