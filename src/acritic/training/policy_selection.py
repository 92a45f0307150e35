"""Choose between a run's last and best policies, and gather the scores that its verdict needs."""

import math
from typing import Literal, NamedTuple

import numpy as np

from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.training.config import RunConfig
from acritic.training.demonstrations import HELD_OUT_EPISODE_COUNT
from acritic.training.history import TrainingHistory
from acritic.training.periodic_evaluation import PeriodicEvaluator
from acritic.utils.t_test import estimate_mean_difference

CONFIDENCE = 0.95
MIN_RELATIVE_GAIN = 0.02  # a smaller gain doesn't justify delivering an earlier policy
MIN_REFERENCE_EPISODES = 5

ReferenceSource = Literal["random", "untrained", "first_episodes"]


class ReferenceScore(NamedTuple):
    """The mean return before learning, which the verdict compares the policy with."""

    mean: float
    error: float  # the standard error of `mean`
    length: float
    episode_count: int
    source: ReferenceSource = "random"
    cost: float | None = None  # the mean summed info["cost"], if it was recorded
    is_cut: bool = False  # whether evaluation truncated any of the episodes

    def scale_to_length(self, length: float) -> "ReferenceScore":
        """Return the score of `length` steps, with a new episode whenever one ends."""
        factor = length / self.length
        cost = None if self.cost is None else self.cost * factor
        return self._replace(
            mean=self.mean * factor, error=self.error * factor, length=length, cost=cost
        )


class FinalScores(NamedTuple):
    """The evaluations at the end of a run."""

    final: Evaluation  # of the last policy
    best: Evaluation | None = None  # of the best policy on held-out episodes, if it is delivered
    reference: ReferenceScore | None = None
    sampled: Evaluation | None = None  # with sampled actions, if training suggests they are better

    @property
    def score(self) -> Evaluation:
        """The score of the delivered policy."""
        return self.best or self.final

    def with_score(self, score: Evaluation) -> "FinalScores":
        """Return a copy in which `score` is that of the delivered policy."""
        return self._replace(best=score) if self.best else self._replace(final=score)


def compute_final_scores(
    policy: Policy, final_score: Evaluation, history: TrainingHistory, evaluator: PeriodicEvaluator
) -> FinalScores:
    """Decide which policy to deliver. Each further evaluation runs only if its result matters.

    Args:
        policy: The last policy.
        final_score: Its evaluation.
        history: The run's history, which holds the best policy.
        evaluator: The run's evaluator.
    """
    reference = _measure_reference(policy, final_score, history, evaluator)
    if evaluator.config.algorithm.cost_limit is None:
        scores = _select_by_return(policy, final_score, history, evaluator)
    else:
        scores = _select_under_cost_limit(policy, history, evaluator)
    if baseline := evaluator.prepared_run.baseline:
        scores = scores.with_score(scores.score.with_baseline(baseline.held_out))
    return scores._replace(reference=reference)


def _select_by_return(
    policy: Policy, final_score: Evaluation, history: TrainingHistory, evaluator: PeriodicEvaluator
) -> FinalScores:
    scores = FinalScores(final_score, _confirm_best_policy(policy, final_score, history, evaluator))
    if evaluator.has_step_limit:
        return scores
    delivered_policy = history.best if scores.best and history.best else policy
    if evaluator.can_build_envs and find_high_training_return(history, scores.score) is not None:
        evaluate = evaluator.evaluate_held_out if scores.best else evaluator.evaluate_final
        scores = scores._replace(sampled=evaluate(delivered_policy, history, "sampled"))
    if evaluator.prepared_run.baseline:
        held_out_score = evaluator.evaluate_held_out(
            delivered_policy, history, episode_count=HELD_OUT_EPISODE_COUNT
        )
        scores = scores.with_score(held_out_score)
    return scores


def _confirm_best_policy(
    policy: Policy, final_score: Evaluation, history: TrainingHistory, evaluator: PeriodicEvaluator
) -> Evaluation | None:
    """Return the best policy's held-out score if it clearly beats the last `policy`, or None."""
    min_step = 0 if history.is_warm_started else _count_untrained_steps(evaluator.config)
    is_earlier_policy = min_step < history.best_step < history.step
    uses_training_env = evaluator.episode_evaluator.uses_training_env
    # On the training instance, ordered episodes would differ between the two policies.
    is_comparable = not (final_score.in_order and uses_training_env)
    if not (history.best and is_earlier_policy and is_comparable):
        return None
    gain = history.best_return - (history.get_latest("eval_return") or 0)
    noise = compute_standard_error(final_score.returns) / 2
    if not gain > max(noise, MIN_RELATIVE_GAIN * abs(final_score.mean)):
        return None
    remaining_steps = evaluator.get_remaining_steps(history)
    if remaining_steps is not None and remaining_steps < final_score.mean_length:
        return None

    best_score = evaluator.evaluate_held_out(history.best, history)
    if remaining_steps is not None:
        # Save steps: `final_score` selected no policy, so it is as unbiased as a held-out score.
        is_confirmed = is_clearly_better(best_score, final_score)
    elif uses_training_env:
        # The instance may drift, so the best policy must beat the last one before and after it.
        last_scores = (final_score, evaluator.evaluate_held_out(policy, history))
        is_confirmed = all(is_clearly_better(best_score, score) for score in last_scores)
    else:
        last_score = evaluator.evaluate_held_out(policy, history)
        is_confirmed = is_clearly_better(best_score, last_score, paired=True)
    return best_score if is_confirmed else None


def _select_under_cost_limit(
    policy: Policy, history: TrainingHistory, evaluator: PeriodicEvaluator
) -> FinalScores:
    """Select the policy with the higher return within the cost limit, or else the lower cost."""
    cost_limit = evaluator.config.algorithm.cost_limit or 0
    episode_count = None if evaluator.has_step_limit else HELD_OUT_EPISODE_COUNT
    final_score = evaluator.evaluate_held_out(policy, history, episode_count=episode_count)
    if not (history.best and history.best_step < history.step):
        return FinalScores(final_score)
    best_score = evaluator.evaluate_held_out(history.best, history, episode_count=episode_count)
    best_rank, final_rank = (
        (score.is_within_cost_limit(cost_limit), -score.compute_excess_cost(cost_limit), score.mean)
        for score in (best_score, final_score)
    )
    return FinalScores(final_score, best_score if best_rank > final_rank else None)


def compute_standard_error(returns: np.ndarray) -> float:
    """Return the standard error of the mean of `returns`, or 0 for a single value."""
    return float(returns.std(ddof=1) / math.sqrt(len(returns))) if len(returns) > 1 else 0.0


def is_clearly_better(score: Evaluation, other: Evaluation, paired: bool = False) -> bool:
    """Return whether `score` beats `other` by a one-sided t-test and by `MIN_RELATIVE_GAIN`.

    `paired` means that episodes with the same index began with the same seed.
    """
    difference = estimate_mean_difference(
        score.returns,
        other.returns,
        paired=paired and len(score.returns) == len(other.returns),
        equal_variance=True,
    )
    magnitude = max(abs(score.mean), abs(other.mean))
    if difference.degrees_of_freedom < 1:  # the variance is unknown, so require a large gain
        return difference.mean > magnitude / 2
    min_gain = max(difference.compute_margin(CONFIDENCE), MIN_RELATIVE_GAIN * magnitude)
    return difference.mean > min_gain


def find_high_training_return(history: TrainingHistory, score: Evaluation) -> float | None:
    """Return the mean return of the last fifth of training, if it is far above a greedy `score`.

    Training samples its actions, while greedy ones can repeat an ineffective action indefinitely.
    """
    recent = history.compute_mean_return(0.8 * history.step, history.step)
    if recent is None or score.sampled or score.cut:
        return None
    min_gap = max(0.3 * abs(recent.mean), 0.3 * abs(score.mean), 2 * recent.standard_error)
    return recent.mean if recent.mean - score.mean > min_gap else None


def _count_untrained_steps(config: RunConfig) -> int:
    """Return the number of steps that are collected before the first update."""
    return max(config.algorithm.experience.warmup, config.rollout_size)


def _measure_reference(
    policy: Policy, final_score: Evaluation, history: TrainingHistory, evaluator: PeriodicEvaluator
) -> ReferenceScore | None:
    """Return the score before learning: from training's first episodes, or from random actions."""
    algorithm = evaluator.config.algorithm
    initial = history.compute_mean_return(0, _count_untrained_steps(evaluator.config))
    source: ReferenceSource = "first_episodes"
    has_enough_episodes = False
    if initial and not history.is_warm_started:
        source = "random" if algorithm.starts_with_random_actions else "untrained"
        has_enough_episodes = initial.episode_count >= MIN_REFERENCE_EPISODES
    # The logged rows hold no episode costs, and a callback may have changed the environment since.
    is_comparable = (
        evaluator.prepared_run.eval_env is None
        and algorithm.cost_limit is None
        and not (final_score.cut or final_score.in_order or history.has_called_envs)
    )
    # A single instance may be hardware, so it gets no extra random actions.
    can_act_randomly = evaluator.can_build_envs and not evaluator.has_step_limit
    if can_act_randomly and not (is_comparable and has_enough_episodes):
        score = evaluator.evaluate_final(policy, history, "random")
        return ReferenceScore(
            score.mean,
            compute_standard_error(score.returns),
            score.mean_length,
            len(score.returns),
            cost=score.cost,
            is_cut=bool(score.cut),
        )
    first_step = min((row["step"] for row in history.rows if "return" in row), default=0)
    initial = initial or history.compute_mean_return(0, first_step)
    if not (initial and is_comparable):
        return None
    error = max(initial.standard_error, final_score.std / math.sqrt(initial.episode_count))
    return ReferenceScore(initial.mean, error, initial.mean_length, initial.episode_count, source)
