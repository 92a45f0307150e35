"""Running the trials that Optuna proposes and prunes. Workers don't need Optuna."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import optuna

from acritic.errors import AcriticError
from acritic.runs.progress import Display, ProgressStatus
from acritic.studies.execution.job_factory import JobFactory
from acritic.studies.execution.job_types import Job, JobResult
from acritic.studies.execution.pools import JobPool, run_jobs
from acritic.studies.execution.progress import CombinedProgress
from acritic.studies.scores import RunScore, check_scores_comparable, format_episode_stats
from acritic.studies.seed_sweep import COMPLETED_STATUSES
from acritic.studies.tune.journal import SearchJournal, Trial
from acritic.studies.tune.space import describe_space, round_params
from acritic.utils.formatting import format_count

EVALUATION_COUNT = 5  # a trial is evaluated after each fifth of its steps
MAX_INITIAL_FAILURES = 5  # if this many trials fail and none runs, their settings aren't the cause


@dataclasses.dataclass
class _RunningTrial:
    number: int
    optuna_trial: optuna.Trial
    reported_count: int = 0  # intermediate evaluations
    is_pruned: bool = False

    def report_progress(self, status: ProgressStatus) -> bool:
        """Report any new intermediate evaluation, and return whether to prune the trial now."""
        reached_count = min(EVALUATION_COUNT * status.step // status.total, EVALUATION_COUNT - 1)
        if status.eval_return is None or reached_count <= self.reported_count or self.is_pruned:
            return False
        for evaluation_number in range(self.reported_count + 1, reached_count + 1):
            self.optuna_trial.report(status.eval_return, evaluation_number)
        self.reported_count = reached_count
        self.is_pruned = self.optuna_trial.should_prune()
        return self.is_pruned


def run_trials(
    journal: SearchJournal,
    trial_count: int,
    factory: JobFactory,
    arguments: dict[str, Any],
    pool: JobPool,
    display: Display,
) -> list[int]:
    """Run trials until `journal` has `trial_count` of them.

    Args:
        journal: Proposes the trials' settings, and stores their results.
        trial_count: The total number of trials, including those that `journal` already has.
        factory: Creates the jobs.
        arguments: Arguments of `train` that every trial gets.
        pool: Runs the jobs.
        display: Shows the progress, and is closed afterwards.

    Returns:
        The signals that interrupted the search, if any.

    Raises:
        AcriticError: If the first trials all fail, or their scores aren't comparable.
    """
    prepared_run = factory.prepared_run
    steps = prepared_run.total_steps
    first_seed = prepared_run.options.seed
    done_count = len(journal.trials)
    remaining_count = max(trial_count - done_count, 0)
    header = (
        f"{prepared_run.title}: {format_count(remaining_count, 'trial')} of {steps:,} steps, "
        f"{pool.describe_capacity(remaining_count)}"
    )
    if done_count:
        header += f"; {done_count} done already"
    display.show_message(header)
    for name, description in describe_space(journal.space).items():
        display.show_message(f"  {name}: {description}")

    # With the original sampler seed, a continued search would repeat its first trials.
    journal.study.sampler = optuna.samplers.TPESampler(
        seed=(first_seed + done_count) % 2**32, n_startup_trials=min(10, trial_count // 3 + 1)
    )
    journal.study.pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2)
    # Pruning compares evaluations, so they must be at the same steps in every trial.
    arguments = {"eval_every": max(steps // EVALUATION_COUNT, 1)} | arguments
    progress = CombinedProgress(display, remaining_count, steps)
    running: dict[Job, _RunningTrial] = {}

    def generate_jobs() -> Iterator[Job]:
        first_number = max((trial.number + 1 for trial in journal.trials), default=0)
        for number in range(first_number, first_number + remaining_count):
            optuna_trial = journal.start_trial()
            settings = round_params(optuna_trial.params, journal.space)
            settings["seed"] = first_seed + number
            job = factory.create_job(f"trial {number}", None, **arguments | settings)
            running[job] = _RunningTrial(number, optuna_trial)
            yield job

    def handle_message(job: Job, message: ProgressStatus | str | JobResult) -> None:
        if isinstance(message, JobResult):
            progress.finish_job(job)
            _record_result(journal, running.pop(job), message, display)
            return
        progress.show_job_message(job, message)
        if isinstance(message, ProgressStatus) and running[job].report_progress(message):
            pool.stop_job(job)

    with contextlib.closing(display):
        return run_jobs(pool, generate_jobs(), handle_message)


def select_best_trials(trials: list[Trial], count: int) -> list[Trial]:
    """Return up to `count` complete trials with distinct settings, highest score first."""
    scored_trials = [(-trial.score, trial) for trial in trials if trial.score is not None]
    trials_by_settings: dict[str, Trial] = {}
    for _, trial in sorted(scored_trials, key=lambda pair: pair[0]):
        trials_by_settings.setdefault(repr(trial.settings), trial)
    return list(trials_by_settings.values())[:count]


def _record_result(
    journal: SearchJournal, running: _RunningTrial, result: JobResult, display: Display
) -> None:
    if result.status not in (*COMPLETED_STATUSES, "failed") and not running.is_pruned:
        return  # it was interrupted, and a new trial replaces it when the search continues
    # A pruned trial may complete before it receives the request to stop.
    score = result.score if result.status in COMPLETED_STATUSES else None
    episode_text = ""
    if score is not None and result.evaluation:
        run_score = RunScore.from_evaluation(result.evaluation)
        check_scores_comparable(journal.read_scores() | {f"trial {running.number}": [run_score]})
        running.optuna_trial.set_user_attr("evaluation", list(run_score))
        mean_length, terminated = format_episode_stats([run_score])
        episode_text = f"  (mean length {mean_length}, {terminated} terminated)"
    trial = journal.finish_trial(running.optuna_trial, running.number, score, result.error)
    display.show_message(f"{trial}{episode_text}")
    if trial.error:
        display.show_warning(f"trial {trial.number} failed: {trial.error}")
    failure_count = sum(other.state == "failed" for other in journal.trials)
    if failure_count == len(journal.trials) >= MAX_INITIAL_FAILURES:
        raise AcriticError(
            f"The first {failure_count} trials all failed. Fix the cause, and repeat the command. "
            f"The last error: {trial.error}"
        )
