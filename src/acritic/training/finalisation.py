"""End a run: score its last policy, build its `Run`, and annotate the error of a failed one."""

import contextlib
from pathlib import Path

from acritic.engines.finite_checks import DivergenceError
from acritic.errors import AcriticError
from acritic.policy.policy import Policy
from acritic.runs.metrics import to_columns
from acritic.storage.files import DirectoryLostError
from acritic.training import messages
from acritic.training.diagnostics import write_verdict
from acritic.training.history import TrainingHistory
from acritic.training.periodic_evaluation import PeriodicEvaluator
from acritic.training.policy_selection import FinalScores, compute_final_scores
from acritic.training.prepared_run import PreparedRun
from acritic.training.result import Run, RunFailure
from acritic.training.run_facts import collect_run_facts


def score_final_policy(
    policy: Policy,
    history: TrainingHistory,
    evaluator: PeriodicEvaluator,
    has_failed: bool,
    timeout_handler: contextlib.AbstractContextManager,
) -> FinalScores | None:
    """Evaluate the last `policy` and, unless the run `has_failed`, compare it with the best.

    Args:
        policy: The policy at the step of the last row of `history`.
        history: The history, to which the evaluations are added.
        evaluator: The run's evaluator.
        has_failed: Whether the run is ending because of an exception.
        timeout_handler: A context that suppresses `EnvCallTimeout`.

    Returns:
        The scores that were completed, or None if there are none.
    """
    config = evaluator.config
    score = evaluator.get_last_valid_score(history)
    final_scores = FinalScores(score) if score else None
    # The training instance may be hardware, so it isn't stepped again after an error.
    if not config.is_evaluated or (has_failed and config.evaluates_on_training_env):
        return final_scores
    try:
        with timeout_handler:
            score = score or evaluator.evaluate_and_record(policy, history, is_last=True)
            has_switched = not has_failed and evaluator.switch_to_training_env_if_changed(history)
            if has_switched or evaluator.needs_separate_final_evaluation:
                score = evaluator.evaluate_final(policy, history)
            final_scores = FinalScores(score)
            if not has_failed:
                final_scores = compute_final_scores(policy, score, history, evaluator)
    except Exception:
        if not has_failed:  # otherwise, the first error is the one to report
            raise
    return final_scores


def build_run(
    prepared_run: PreparedRun,
    final_policy: Policy,
    history: TrainingHistory,
    scores: FinalScores | None,
    *,
    status: str,
    seconds: float,
    path: Path | None,
    has_diverged: bool = False,
) -> Run:
    """Select the policy to deliver, and return the result of the run.

    Args:
        prepared_run: The run.
        final_policy: Its last policy with finite weights.
        history: Its history, including the last evaluations.
        scores: The result of `score_final_policy`.
        status: Why the run ended.
        seconds: The elapsed time.
        path: The run directory, if any.
        has_diverged: Whether training diverged. `final_policy` may then be useless although it is
            finite, so the best policy is delivered.
    """
    best_policy = history.best or final_policy
    delivers_best = bool(scores and scores.best) or (
        has_diverged and best_policy is not final_policy
    )
    policy = best_policy if delivers_best else final_policy
    verdict = ""
    if status != "failed":
        verdict = write_verdict(collect_run_facts(policy, scores, history, prepared_run, path))
    met_cost_limit = None
    if (cost_limit := prepared_run.algorithm.cost_limit) is not None:
        met_cost_limit = bool(scores and scores.score.is_within_cost_limit(cost_limit))
    return Run(
        policy=policy,
        score=scores and scores.score,
        delivered="best" if delivers_best else "final",
        final_policy=final_policy,
        final_score=scores and scores.final,
        best_policy=best_policy,
        verdict=verdict,
        metrics=to_columns(history.rows),
        steps=final_policy.origin["step"],
        extra_steps=history.evaluation_steps + prepared_run.preparation_steps,
        seconds=seconds,
        status=status,
        path=path,
        met_cost_limit=met_cost_limit,
    )


def annotate_error(
    error: BaseException, prepared_run: PreparedRun, step: int, path: Path | None, saved_step: int
) -> None:
    """Add to `error` the `step` at which the run stopped, and the command that resumes it.

    Args:
        error: The exception that ended the run. It gains the attribute `failure`.
        prepared_run: The run.
        step: The step at which the exception was raised.
        path: The run directory, if any.
        saved_step: The step of the checkpoint in `path`.
    """
    failure = RunFailure.from_exception(error, step)
    error.failure = failure  # type: ignore[attr-defined]
    note = failure.step_message
    if path and not isinstance(error, DirectoryLostError):
        has_diverged = isinstance(error, DivergenceError)
        note += " " + messages.format_resume_hint(saved_step, path, prepared_run, has_diverged)
    if isinstance(error, AcriticError):
        error.args = (f"{error}\n{note}",)
    else:
        error.add_note(note)
