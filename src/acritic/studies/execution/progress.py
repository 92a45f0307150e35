"""One progress display for many runs."""

import time
from statistics import fmean

from acritic.runs.progress import Display, ProgressStatus
from acritic.studies.execution.job_types import Job

# An update reads the status of every running job, so many jobs lower the update rate.
UPDATE_SECONDS_PER_JOB = 1e-4


class CombinedProgress:
    """Shows runs as one: the sum of their steps and speeds, and the mean of their returns.

    Args:
        display: Where to show the progress.
        run_count: The number of runs.
        steps_per_run: The number of steps in each run.
    """

    def __init__(self, display: Display, run_count: int, steps_per_run: int) -> None:
        self.display = display
        self.steps_per_run = steps_per_run
        self.total_steps = run_count * steps_per_run
        self.finished_count = 0
        self.last_update_time = 0.0
        self.statuses: dict[Job, ProgressStatus] = {}  # of the running jobs
        self.shown_warnings: set[str] = set()

    def show_job_message(self, job: Job, message: ProgressStatus | str) -> None:
        """Show the progress of `job`, or its warning unless another job gave the same one."""
        if isinstance(message, ProgressStatus):
            self.statuses[job] = message
            self._update_display()
        elif message not in self.shown_warnings:
            self.shown_warnings.add(message)
            self.display.show_warning(f"{job.name}: {message}")

    def finish_job(self, job: Job) -> None:
        """Count all the steps of `job` as done."""
        self.statuses.pop(job, None)
        self.finished_count += 1

    def _update_display(self) -> None:
        statuses = self.statuses.values()
        if time.monotonic() < self.last_update_time + len(statuses) * UPDATE_SECONDS_PER_JOB:
            return
        self.last_update_time = time.monotonic()
        step = self.finished_count * self.steps_per_run + sum(status.step for status in statuses)
        self.display.update(
            ProgressStatus(
                min(step, self.total_steps),
                self.total_steps,
                sum(status.speed for status in statuses),
                _average_known([status.train_return for status in statuses]),
                _average_known([status.eval_return for status in statuses]),
            )
        )


def _average_known(values: list[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None
