"""Collect the facts that a run's verdict depends on."""

from pathlib import Path

import numpy as np

from acritic.networks.q_networks import GreedyActor
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.training.diagnostics import ActionRange, BestEvaluation, RunFacts
from acritic.training.history import TrainingHistory
from acritic.training.messages import format_command
from acritic.training.options import MAX_TOTAL_STEPS
from acritic.training.policy_selection import FinalScores, find_high_training_return
from acritic.training.prepared_run import PreparedRun
from acritic.training.trend import CurvePoint


def collect_run_facts(
    policy: Policy,
    scores: FinalScores | None,
    history: TrainingHistory,
    prepared_run: PreparedRun,
    path: Path | None,
) -> RunFacts:
    """Return the input of `write_verdict`.

    Args:
        policy: The delivered policy.
        scores: The final evaluations, or None if there are none.
        history: The run's history.
        prepared_run: The run.
        path: The run directory, or None if the run isn't saved.
    """
    config, env = prepared_run.config, prepared_run.env
    is_trained = policy.origin["is_trained"]
    if scores is None:
        return RunFacts(score=None, is_trained=is_trained, has_evaluation_env=config.is_evaluated)
    curve = [CurvePoint(int(row["step"]), row["return"]) for row in history.rows if "return" in row]
    rewards = np.divide(history.get_column("return"), history.get_column("length"))
    best_evaluation = BestEvaluation(history.best_step, history.best_return)
    is_gamma_automatic = "gamma" in config.auto_setting_names
    resume_command = evaluate_best_command = None
    if path:
        # A run that stopped early resumes to its own total, so it needs no `steps`.
        is_complete = history.step >= config.total_steps or config.options.has_time_budget
        options = {"steps": min(2 * history.step, MAX_TOTAL_STEPS)} if is_complete else {}
        resume_command = format_command("resume", path, prepared_run, **options)
        evaluate_best_command = format_command("eval", path, prepared_run, best=True)
    return RunFacts(
        score=scores.score,
        is_trained=is_trained,
        reference=scores.reference,
        sampled_score=scores.sampled,
        best_evaluation=best_evaluation if history.best else None,
        last_evaluation_return=history.get_latest("eval_return"),
        rejected_final_score=scores.final if scores.best else None,
        action_ranges=_get_action_ranges(policy, scores.score),
        ignored_features=policy.list_ignored_features(),
        step_count=history.step,
        curve=curve,
        mean_training_reward=float(rewards.mean()) if curve else None,
        training_reward_range=(rewards.min(), rewards.max()) if curve else None,
        high_training_return=find_high_training_return(history, scores.score),
        gamma=config.algorithm.gamma,
        is_gamma_default=is_gamma_automatic and env.properties.effective_horizon is None,
        cost_limit=config.algorithm.cost_limit,
        smoothness=config.algorithm.smoothness,
        env_count=config.algorithm.envs,
        is_env_count_fixed=bool(env.fixed_env_count),
        has_separate_eval_env=prepared_run.eval_env is not None,
        has_discrete_actions=prepared_run.spec.is_discrete,
        can_sample_actions=not isinstance(policy.weights.actor, GreedyActor),
        is_offline=config.is_offline,
        is_warm_started=history.is_warm_started,
        resume_command=resume_command,
        evaluate_best_command=evaluate_best_command,
    )


def _get_action_ranges(policy: Policy, score: Evaluation) -> list[ActionRange]:
    """Return the used range and the bounds of each action, if all are continuous and bounded."""
    if score.extremes is None or policy.spec.nvec or not all(policy.spec.bounded):
        return []
    centre, radius = policy.codec.actions.centre, policy.codec.actions.radius
    used_low, used_high = centre + radius * np.asarray(score.extremes.action_range)
    columns = np.array([used_low, used_high, centre - radius, centre + radius])
    return [ActionRange(*column) for column in columns.T.tolist()]
