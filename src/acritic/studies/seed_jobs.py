"""Training the seeds of sweeps in a job pool, and reading their results."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from acritic.algorithm import Algorithm
from acritic.errors import AcriticError
from acritic.policy.evaluation.result import Evaluation
from acritic.runs import directory
from acritic.runs.loading import read_policy
from acritic.runs.metrics import to_columns
from acritic.runs.progress import Display, ProgressStatus
from acritic.storage import files
from acritic.storage.migrations import Metadata
from acritic.studies.execution.job_factory import JobFactory
from acritic.studies.execution.job_types import Job, JobResult
from acritic.studies.execution.pools import JobPool, run_jobs
from acritic.studies.execution.progress import CombinedProgress
from acritic.studies.seed_sweep import EARLY_STOP_STATUSES, SeedSweep, check_directory_unused
from acritic.training.result import Run, create_unscored_result
from acritic.utils.formatting import format_number


@dataclasses.dataclass(frozen=True)
class SeedRun(Run):
    """The `Run` of one seed of a sweep. Its policies are None if it ended before saving any."""

    seed: int
    error: str | None  # the cause, if `status` is "failed"
    record: Metadata = dataclasses.field(repr=False)  # the content of its `run.json`


class SeedJob(NamedTuple):
    """One seed to train."""

    name: str  # for messages, and unique within a call of `train_seeds`
    sweep: SeedSweep
    seed: int
    factory: JobFactory
    overrides: Mapping[str, Any] = {}  # keyword arguments for `resume`


def create_sweep(path: Path, seeds: Sequence[int], factory: JobFactory) -> SeedSweep:
    """Write a new sweep of `factory`'s runs to `path`, which the caller has created and locked."""
    check_directory_unused(path)
    prepared_run = factory.prepared_run
    for name, content in prepared_run.input_files.items():
        content.save(path / name)
    sweep = SeedSweep(path, list(seeds), factory.metadata, prepared_run.config.auto_setting_names)
    sweep.write_manifest()
    return sweep


def train_seeds(
    seed_jobs: Sequence[SeedJob], pool: JobPool, display: Display
) -> tuple[dict[str, str], list[int]]:
    """Run `seed_jobs` in `pool`, show their progress on `display`, and close it.

    Returns:
        The error of each failed job by name, and the signals that interrupted the other jobs.
    """
    steps = max((seed_job.factory.prepared_run.total_steps for seed_job in seed_jobs), default=0)
    progress = CombinedProgress(display, len(seed_jobs), steps)
    seed_jobs_by_name = {seed_job.name: seed_job for seed_job in seed_jobs}
    errors: dict[str, str] = {}

    def generate_jobs() -> Iterator[Job]:
        for name, sweep, seed, factory, overrides in seed_jobs:
            yield factory.create_job(name, sweep.get_seed_directory(seed), **overrides)

    def handle_message(job: Job, message: ProgressStatus | str | JobResult) -> None:
        if not isinstance(message, JobResult):
            progress.show_job_message(job, message)
            return
        progress.finish_job(job)
        if message.error is not None:
            seed_job = seed_jobs_by_name[job.name]
            seed_job.sweep.mark_failed(seed_job.seed, message.error)
            if message.error in errors.values():
                display.show_warning(f"{job.name} failed with the same error.")
            else:
                display.show_warning(f"{job.name} failed: {message.error}")
            errors[job.name] = message.error
        elif message.score is not None:
            text = f"{job.name}: return {format_number(message.score)}"
            if message.status in EARLY_STOP_STATUSES:
                text += f", ended by {message.status}"
            display.show_message(text)

    with contextlib.closing(display):
        return errors, run_jobs(pool, generate_jobs(), handle_message)


def read_seed_run(
    sweep: SeedSweep, seed: int, algorithm: Algorithm | None, error: str | None
) -> SeedRun:
    """Load the result of one seed from its directory.

    Args:
        sweep: The sweep that the seed belongs to.
        seed: The seed.
        algorithm: The user-defined algorithm, if loading the policies needs one.
        error: The error that the seed's job has just reported, if any.

    Raises:
        AcriticError: If the files of a seed that hasn't failed are damaged.
    """
    path = sweep.get_seed_directory(seed)
    result = create_unscored_result("unfinished") | sweep.read_seed_result(seed)
    status = "failed" if error else result["status"]
    metadata = sweep.metadata | {"options": {"seed": seed}}
    policies: dict[str, Any] = dict.fromkeys(("final", "best"))
    scores: dict[str, Any] = dict.fromkeys(("score", "final_score"))
    rows = []
    try:
        metadata = sweep.read_seed_metadata(seed)
        if (path / directory.BEST_POLICY_FILE).exists():
            policies = {
                "final": read_policy(path / directory.POLICY_FILE, algorithm),
                "best": read_policy(path / directory.BEST_POLICY_FILE, algorithm),
            }
            rows = sweep.read_seed_metrics(seed)
        with files.guard_read(path / directory.RECORD_FILE):
            scores = {key: result[key] and Evaluation.from_dict(result[key]) for key in scores}
    except AcriticError:
        if status != "failed":  # damaged files may be the reason why the seed failed
            raise
    return SeedRun(
        policy=policies["best" if result["delivered"] == "best" else "final"],
        final_policy=policies["final"],
        best_policy=policies["best"],
        metrics=to_columns(rows),
        **scores,
        **{key: result[key] for key in ("delivered", "verdict", "steps", "extra_steps", "seconds")},
        status=status,
        met_cost_limit=result.get("met_cost_limit"),
        path=path,
        seed=seed,
        error=error or result.get("error"),
        record=metadata,
    )
