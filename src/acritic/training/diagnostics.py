"""The verdict of a run: a pure function from `RunFacts` to sentences.

Each function here tests the premise of its sentence, and yields nothing if that doesn't hold.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acritic.policy.evaluation.result import MIN_COST_LIMIT_EPISODES, Evaluation, format_name_list
from acritic.training import trend
from acritic.training.policy_selection import (
    ReferenceScore,
    compute_standard_error,
    is_clearly_better,
)
from acritic.training.trend import CurvePoint, Decline
from acritic.utils.formatting import format_count, format_number
from acritic.utils.t_test import MeanDifference

MAX_ADVICE_COUNT = 2
NARROW_RANGE_FRACTION = 0.05  # of an action's range
SHORT_HORIZON_GAMMA = 0.9
REFERENCE_LABELS = {
    "random": "random actions",
    "untrained": "the untrained policy",
    "first_episodes": "the first training episodes",
}


class BestEvaluation(NamedTuple):
    """The periodic evaluation that selected the best policy."""

    step: int
    mean_return: float


class ActionRange(NamedTuple):
    """The extremes of one continuous action in evaluation, and its bounds."""

    used_low: float
    used_high: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """All that the verdict depends on. Returns and actions are in the environment's units."""

    # Evaluation
    score: Evaluation | None  # of the delivered policy; None if it wasn't evaluated
    is_trained: bool = True
    has_evaluation_env: bool = True
    reference: ReferenceScore | None = None
    sampled_score: Evaluation | None = None  # of the delivered policy, with sampled actions
    best_evaluation: BestEvaluation | None = None
    last_evaluation_return: float | None = None  # on the episodes of `best_evaluation`
    rejected_final_score: Evaluation | None = None  # if an earlier policy is delivered instead
    action_ranges: Sequence[ActionRange] = ()
    ignored_features: Sequence[str] = ()

    # Training
    step_count: int = 0
    curve: Sequence[CurvePoint] = ()
    mean_training_reward: float | None = None  # per step
    training_reward_range: tuple[float, float] | None = None  # of the rows' mean rewards per step
    high_training_return: float | None = None  # recent, and only if far above `score`

    # Configuration
    gamma: float = 0.99
    is_gamma_default: bool = False  # chosen by neither the user nor probing
    cost_limit: float | None = None
    smoothness: float | None = None
    env_count: int = 1
    is_env_count_fixed: bool = False
    has_separate_eval_env: bool = False
    has_discrete_actions: bool = False
    can_sample_actions: bool = True
    is_offline: bool = False
    is_warm_started: bool = False  # from a policy, a teacher or data

    # Commands, or None if the run wasn't saved
    resume_command: str | None = None
    evaluate_best_command: str | None = None


def write_verdict(facts: RunFacts) -> str:
    """Return the verdict's lines, or "" if an evaluation was due but didn't finish."""
    if not facts.is_trained:
        return "The run stopped before its first update, so the policy has learned nothing."
    if not facts.has_evaluation_env:
        return (
            "The policy was trained on data alone, and is UNEVALUATED. "
            "Evaluate it in an environment before you use it."
        )
    if (score := facts.score) is None:
        return ""
    lines = [
        *_describe_cost(score, facts.cost_limit),
        " ".join([_describe_return(score, facts), *_describe_trend(score, facts)]),
        *_describe_baseline(score, facts),
        *list(_list_advice(score, facts))[:MAX_ADVICE_COUNT],
    ]
    if facts.ignored_features:
        names = format_name_list(list(facts.ignored_features))
        lines.append(f"The policy ignores {names}, which never varied in training.")
    return "\n".join(lines)


def _describe_cost(score: Evaluation, limit: float | None) -> Iterator[str]:
    if limit is None:
        return
    if score.cost is None:
        yield 'The cost limit is UNCHECKED: in evaluation, not every step returned info["cost"].'
        return
    episodes = format_count(len(score.returns), "episode")
    cost = f"mean cost is {format_number(score.cost)} over {episodes}"
    if score.is_within_cost_limit(limit):
        yield (
            f"The policy meets the cost limit of {limit:g}: its {cost}. "
            "A single episode may cost more."
        )
    elif score.cost > limit:
        yield (
            f"NO policy met the cost limit of {limit:g} in the final evaluation. "
            f"This one came closest: its {cost}."
        )
    else:
        if score.cut:
            reason = f"evaluation truncated {score.cut} of them"
        elif len(score.returns) < MIN_COST_LIMIT_EPISODES:
            reason = f"at least {MIN_COST_LIMIT_EPISODES} are needed"
        else:
            reason = "that is within one standard error of the limit"
        yield f"The cost limit of {limit:g} is NOT SHOWN to hold: the {cost}, but {reason}."


def _is_within_limit(cost: float | None, limit: float | None) -> bool:
    return limit is None or (cost is not None and cost <= limit)


def _get_reference(score: Evaluation, facts: RunFacts) -> ReferenceScore | None:
    """Return the reference score, scaled to `score`'s episode length if those were truncated."""
    if facts.reference and score.cut:
        return facts.reference.scale_to_length(score.mean_length)
    return facts.reference


def _compare_with_reference(score: Evaluation, facts: RunFacts) -> int | None:
    """Return 1 if `score` is above the reference, -1 if below, and 0 if within the noise.

    Returns None if there is no reference, or if either isn't known to meet the cost limit.
    """
    reference, limit = _get_reference(score, facts), facts.cost_limit
    if reference is None:
        return None
    if not (_is_within_limit(score.cost, limit) and _is_within_limit(reference.cost, limit)):
        return None
    difference = score.mean - reference.mean
    if abs(difference) <= 2 * math.hypot(compute_standard_error(score.returns), reference.error):
        return 0
    return 1 if difference > 0 else -1


def _describe_return(score: Evaluation, facts: RunFacts) -> str:
    text = f"The policy's mean return is {format_number(score.mean)}"
    reference, sign = _get_reference(score, facts), _compare_with_reference(score, facts)
    if reference is None:
        return f"{text}."
    if sign is None:
        if reference.cost is None or _is_within_limit(reference.cost, facts.cost_limit):
            return f"{text}."
        cost = format_number(reference.cost)
        return f"{text}. Random actions cost {cost}, over the limit, so they aren't comparable."
    if sign:
        relation = "better" if sign > 0 else "worse"
    else:
        relation = "not clearly better" if score.mean > reference.mean else "no better"
    reference_return = format_number(reference.mean)
    if score.cut:
        reference_return += " in as many steps"
    elif reference.is_cut:
        reference_return += " in truncated episodes"
    label = REFERENCE_LABELS[reference.source]
    return f"{text}, which is {relation} than {label} ({reference_return})."


def _find_evaluation_decline(score: Evaluation, facts: RunFacts) -> Decline | None:
    """Return the best and the last evaluation return, if the last is clearly lower."""
    best, last_return = facts.best_evaluation, facts.last_evaluation_return
    # Under a cost limit, the best evaluation may be over the limit, and so not comparable.
    if best is None or last_return is None or facts.cost_limit is not None:
        return None
    if facts.rejected_final_score:  # both scores are from held-out episodes
        return Decline(score.mean, facts.rejected_final_score.mean)
    returns = [best.mean_return, last_return, *(point.mean_return for point in facts.curve)]
    # Three standard errors of a difference, since the best is the maximum of many noisy values.
    noise = 3 * math.sqrt(2) * compute_standard_error(score.returns)
    min_drop = max(noise, trend.MIN_DECLINE_FRACTION * np.ptp(returns))
    if best.step < facts.step_count and best.mean_return - last_return > min_drop:
        return Decline(best.mean_return, last_return)
    return None


def _has_declined(score: Evaluation, facts: RunFacts) -> bool:
    return bool(_find_evaluation_decline(score, facts) or trend.find_decline(facts.curve))


def _describe_trend(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    if (decline := _find_evaluation_decline(score, facts)) and facts.best_evaluation:
        yield (
            f"The evaluation return fell from {format_number(decline.peak_return)} at step "
            f"{facts.best_evaluation.step:,} to {format_number(decline.last_return)} at the end."
        )
    # Under a cost limit, the peak may be over the limit, and then the decline is intended.
    elif (decline := trend.find_decline(facts.curve)) and facts.cost_limit is None:
        peak_return, last_return = map(format_number, decline)
        yield f"The training return fell from {peak_return} to {last_return}."
    is_rising = trend.detect_recent_rise(facts.curve, facts.step_count)
    if is_rising:
        ending = f": {facts.resume_command}" if facts.resume_command else "."
        yield f"The training return was still rising, so train for more steps{ending}"
    elif decline or facts.is_offline:
        return
    elif is_rising is None:
        yield "Too few training returns were logged to tell whether they were still rising."
    elif trend.detect_overall_rise(facts.curve):
        yield "The training return had stopped rising."
    else:
        yield "The training return showed no clear rise."


def _describe_baseline(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    baseline, difference, limit = score.baseline, score.difference, facts.cost_limit
    if baseline is None or difference is None:
        return
    baseline_return = format_number(baseline.mean)
    if not _is_within_limit(baseline.cost, limit):
        if baseline.cost is None:
            cost = "an unknown cost"
        else:
            cost = f"a cost of {format_number(baseline.cost)}, over the limit"
        yield f"The baseline's mean return is {baseline_return} at {cost}, so it isn't comparable."
    elif not _is_within_limit(score.cost, limit):
        yield f"The baseline's mean return is {baseline_return} within the cost limit."
    else:
        if difference.low > 0:
            relation = "better than"
        elif difference.high < 0:
            relation = "worse than"
        else:
            relation = "not shown to differ from"
        yield f"The policy is {relation} the baseline ({baseline_return}): {difference}."
    change, baseline_change = score.action_change or 0, baseline.action_change or 0
    if change > 1.5 * baseline_change > 0:
        if facts.smoothness:
            remedy = f"a smoothness above {facts.smoothness:g}"
        else:
            remedy = "--smoothness 1"
        yield (
            f"The policy's actions change {format_number(change / baseline_change)} times as much "
            f"as the baseline's. If that causes wear, train again with {remedy}."
        )


def _list_advice(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    """Yield the advice whose premises hold, with the likeliest cause first."""
    yield from _advise_on_env_count(score, facts)
    causes = [
        *_advise_on_sampling(score, facts),
        *_advise_on_early_termination(score, facts),
        *_advise_on_low_return(score, facts),
        *_advise_on_short_horizon(score, facts),
    ]
    yield from causes[:1]
    yield from _advise_on_best_policy(score, facts)
    yield from _advise_on_action_bounds(facts)


def _advise_on_env_count(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    steps_per_env = facts.step_count // facts.env_count
    if facts.env_count == 1 or facts.curve or facts.has_separate_eval_env or score.cut:
        return
    if score.mean_length > steps_per_env:
        remedy = "more steps" if facts.is_env_count_fixed else "--envs 1, or more steps"
        yield (
            f"Each of the {facts.env_count} environments saw only the first {steps_per_env:,} "
            f"steps of episodes that last {score.mean_length:,.0f}. Train again with {remedy}."
        )


def _advise_on_sampling(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    # Under a cost limit, sampled actions may get a higher return by exceeding it.
    if score.sampled or not facts.can_sample_actions or facts.cost_limit is not None:
        return
    remedy = "act(obs, sample=True), eval --sample and train --eval-sample"
    if sampled := facts.sampled_score:
        if is_clearly_better(sampled, score) and _compare_with_reference(sampled, facts) != -1:
            yield (
                f"Sampled actions get a mean return of {format_number(sampled.mean)}, clearly "
                f"more than greedy ones, which may be stuck in a loop. Use {remedy}."
            )
    elif (
        facts.high_training_return is not None
        and facts.has_discrete_actions
        and not (facts.has_separate_eval_env or _has_declined(score, facts))
    ):
        training_return = format_number(facts.high_training_return)
        yield (
            f"Training, which samples its actions, reached a mean return of {training_return}. "
            f"Greedy actions may be stuck in a loop, so try {remedy}."
        )


def _has_shortened_episodes(score: Evaluation, reference: ReferenceScore) -> bool:
    """Return whether episodes are clearly shorter than the reference's, so actions end them."""
    episode_count = len(score.lengths)
    if episode_count < 2:
        return False
    # A failure that the environment reports as truncation shows only in the lengths.
    max_ratio = 0.9 if (score.terminated or 0) >= 0.5 else 0.4
    error = score.lengths.std(ddof=1) * math.sqrt(1 / episode_count + 1 / reference.episode_count)
    decrease = MeanDifference(reference.length - score.mean_length, error, episode_count - 1)
    is_significant = decrease.mean > decrease.compute_margin(0.995)
    return is_significant and score.mean_length < max_ratio * reference.length


def _advise_on_early_termination(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    extremes, reference = score.extremes, facts.reference
    if extremes is None or 2 * score.cut > len(score.returns) or score.info.get("is_success"):
        return
    if not (reference and _has_shortened_episodes(score, reference)):
        return
    final_reward = extremes.mean_final_reward
    min_reward, max_reward = extremes.reward_range
    step_reward = facts.mean_training_reward
    if score.mean_length >= 2:
        step_reward = (score.mean - final_reward) / (score.mean_length - 1)
    if min_reward > max_reward and facts.training_reward_range:  # no episode had a second step
        min_reward, max_reward = facts.training_reward_range
    # A constant penalty for each step is the usual way to reward finishing early.
    is_time_penalty = min_reward == max_reward <= final_reward
    if step_reward is None or step_reward >= 0 or final_reward > 0 or is_time_penalty:
        return
    if final_reward > step_reward * _get_effective_horizon(facts.gamma):
        yield (
            f"Episodes have a mean length of {score.mean_length:,.0f}, against "
            f"{reference.length:,.0f} before learning. Ending early raises the return, because the "
            f"mean reward per step is {format_number(step_reward)}. If an early end is a failure, "
            "add a constant to each step's reward, so that it is above 0."
        )


def _get_effective_horizon(gamma: float) -> float:
    return 1 / (1 - gamma) if gamma < 1 else math.inf


def _advise_on_low_return(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    if facts.reference is None or _compare_with_reference(score, facts) in (1, None):
        return
    if facts.is_warm_started and facts.reference.source == "first_episodes":
        return  # those episodes may already have been good
    length, horizon = score.mean_length, _get_effective_horizon(facts.gamma)
    if length > 5 * horizon:
        higher_gamma = round(1 - 2 / length, math.ceil(math.log10(length)))
        duration = f"at least {length:,.0f}" if score.cut else f"{length:,.0f}"
        yield (
            f"Episodes last {duration} steps, but gamma={facts.gamma:g} gives a horizon of "
            f"{horizon:,.0f}. If rewards are delayed for longer than that, train again with "
            f"--gamma {higher_gamma}."
        )
    elif not _has_declined(score, facts):
        remedy = "more steps, and check that the observation shows what the reward depends on."
        if (reference := _get_reference(score, facts)) and score.mean > reference.mean:
            yield f"Evaluate the policy on more episodes. If it is still no better, try {remedy}"
        else:
            yield f"Try {remedy}"


def _advise_on_short_horizon(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    """Advise a lower gamma for regulation, where a long horizon only adds variance to values."""
    if not facts.is_gamma_default or facts.gamma <= SHORT_HORIZON_GAMMA:
        return
    has_no_episode_end = score.cut == len(score.returns) and not facts.curve
    has_dense_reward = score.extremes is not None and np.ptp(score.extremes.reward_range) > 0
    if has_no_episode_end and has_dense_reward and not facts.has_discrete_actions:
        yield (
            f"No episode ended, and gamma={facts.gamma:g} is only a default. If an action takes "
            "effect within a few steps, as in a regulator, train again with "
            f"--gamma {SHORT_HORIZON_GAMMA}."
        )


def _advise_on_best_policy(score: Evaluation, facts: RunFacts) -> Iterator[str]:
    if not facts.rejected_final_score and _find_evaluation_decline(score, facts):
        command = facts.evaluate_best_command or "run.best_policy"
        yield f"Held-out episodes didn't confirm that the earlier policy is better. Try {command}"


def _advise_on_action_bounds(facts: RunFacts) -> Iterator[str]:
    for index, (used_low, used_high, low, high) in enumerate(facts.action_ranges):
        narrow_width = NARROW_RANGE_FRACTION * (high - low)
        # An action that stays at a bound is saturated, and narrower bounds wouldn't help.
        is_interior = low + narrow_width / 2 < used_low and used_high < high - narrow_width / 2
        if used_high - used_low < narrow_width and is_interior:
            yield (
                f"Action {index} uses under {NARROW_RANGE_FRACTION:.0%} of its range, from "
                f"{format_number(used_low)} to {format_number(used_high)}. Narrower bounds in the "
                "action space would give finer control."
            )
            return
