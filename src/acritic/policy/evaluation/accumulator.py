"""Accumulating the steps of evaluation episodes into an `Evaluation`.

`create_totals` and `accumulate_steps` are pure functions of arrays, whose argument `xp` is `numpy`
on the host and `jax.numpy` in a compiled loop. They handle one round of episodes, which all start
together, each in its own sub-environment.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from acritic.engines.final_info import InfoTotals, add_final_info, compute_info_means
from acritic.policy.evaluation.result import EpisodeExtremes, Evaluation
from acritic.spaces.spec import Spec

ArrayLike = Any  # a NumPy array or a JAX array


class EvaluationSteps(NamedTuple):
    """Consecutive steps of a round. Every array has the leading axes [steps, episodes]."""

    is_active: ArrayLike  # false once the episode has ended; the other fields are then ignored
    components: ArrayLike  # the observation's numeric components, before the step
    action: ArrayLike
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike  # by the environment, and not by the evaluation's own limit
    info: dict[str, ArrayLike]  # a value that isn't finite means that the step omitted the key


class InfoStatistics(NamedTuple):
    """One key of `info` in each episode. Every array has the shape [episodes]."""

    last: ArrayLike  # NaN if the latest step omitted the key
    total: ArrayLike
    maximum: ArrayLike
    step_count: ArrayLike  # the steps that gave the key


class EvaluationTotals(NamedTuple):
    """A round so far. A range has the shape [2, ...], and the rest the leading axis [episodes]."""

    returns: ArrayLike
    lengths: ArrayLike
    terminated: ArrayLike
    has_ended: ArrayLike  # terminated or truncated by the environment
    last_reward: ArrayLike
    last_action: ArrayLike
    action_change: ArrayLike  # the sum of `compute_action_change` over the steps
    info: dict[str, InfoStatistics]
    reward_range: ArrayLike  # over the steps that ended no episode
    action_range: ArrayLike
    component_range: ArrayLike


def create_totals(
    spec: Spec, episode_count: int, dtype: Any, info_keys: Iterable[str] = (), xp: Any = np
) -> EvaluationTotals:
    """Return the totals of a round before its first step.

    Args:
        spec: The policy's spaces.
        episode_count: The number of episodes in the round.
        dtype: The floating-point type in which rewards and `info` are summed.
        info_keys: The keys of `info`. A compiled loop needs them in advance; NumPy doesn't.
        xp: `numpy` or `jax.numpy`.
    """
    zeros = xp.zeros(episode_count, dtype)
    empty_range = xp.array([np.inf, -np.inf], np.float32)
    return EvaluationTotals(
        returns=zeros,
        lengths=xp.zeros(episode_count, np.int32),
        terminated=xp.zeros(episode_count, bool),
        has_ended=xp.zeros(episode_count, bool),
        last_reward=zeros,
        last_action=xp.zeros((episode_count, spec.action_size), np.float32),
        action_change=zeros,
        info=dict.fromkeys(info_keys, _create_info_statistics(zeros)),
        reward_range=empty_range.astype(dtype),
        action_range=empty_range[:, None].repeat(spec.action_size, axis=1),
        component_range=empty_range[:, None].repeat(len(spec.category_counts), axis=1),
    )


def accumulate_steps(
    totals: EvaluationTotals, steps: EvaluationSteps, spec: Spec, xp: Any = np
) -> EvaluationTotals:
    """Return `totals` with `steps` added. `steps.info` must have every key of `totals.info`."""
    is_active = steps.is_active
    is_latest = is_active & ~xp.concatenate([is_active[1:], xp.zeros_like(is_active[:1])])
    is_final = is_active & (steps.terminated | steps.truncated)

    def add_values(total: ArrayLike, values: ArrayLike, mask: ArrayLike) -> ArrayLike:
        # Adding in step order makes the rounding independent of how the steps are batched.
        return functools.reduce(operator.add, xp.where(mask, values, 0), total)

    def select_latest(previous: ArrayLike, values: ArrayLike) -> ArrayLike:
        return xp.where(is_active[0], xp.where(is_latest, values, 0).sum(0), previous)

    def extend_range(bounds: ArrayLike, values: ArrayLike, mask: ArrayLike) -> ArrayLike:
        low = xp.minimum(bounds[0], xp.where(mask, values, np.inf).min((0, 1)))
        high = xp.maximum(bounds[1], xp.where(mask, values, -np.inf).max((0, 1)))
        return xp.stack([low, high]).astype(bounds.dtype)

    info = {}
    for key, values in steps.info.items():
        previous = totals.info.get(key) or _create_info_statistics(xp.zeros_like(totals.returns))
        is_given = is_active & xp.isfinite(values)
        info[key] = InfoStatistics(
            last=select_latest(previous.last, xp.where(is_given, values, np.nan)),
            total=add_values(previous.total, values, is_given),
            maximum=xp.maximum(previous.maximum, xp.where(is_given, values, -np.inf).max(0)),
            step_count=previous.step_count + is_given.sum(0, dtype=np.int32),
        )

    action = steps.action.astype(np.float32)
    action_change = totals.action_change
    if any(spec.bounded):
        previous_action = xp.concatenate([totals.last_action[None], action[:-1]])
        changes = compute_action_change(spec, previous_action, action, xp)
        has_previous_action = totals.lengths + xp.arange(len(action))[:, None] > 0
        action_change = add_values(action_change, changes, is_active & has_previous_action)
    is_active_column = is_active[..., None]
    return EvaluationTotals(
        returns=add_values(totals.returns, steps.reward, is_active),
        lengths=totals.lengths + is_active.sum(0, dtype=np.int32),
        terminated=totals.terminated | (is_active & steps.terminated).any(0),
        has_ended=totals.has_ended | is_final.any(0),
        last_reward=select_latest(totals.last_reward, steps.reward),
        last_action=action[-1],
        action_change=action_change,
        info=info,
        reward_range=extend_range(totals.reward_range, steps.reward, is_active & ~is_final),
        action_range=extend_range(totals.action_range, action, is_active_column),
        component_range=extend_range(totals.component_range, steps.components, is_active_column),
    )


def summarise_rounds(
    rounds: Sequence[EvaluationTotals],
    spec: Spec,
    is_sampled: bool,
    list_ignored_features: Callable[[np.ndarray], list[str]],
) -> Evaluation:
    """Return the `Evaluation` of finished rounds. An episode that hasn't ended counts as cut.

    Args:
        rounds: The totals of each round, as NumPy arrays.
        spec: The policy's spaces.
        is_sampled: Whether the actions were sampled.
        list_ignored_features: Maps the range of the observation's components to the names of those
            that vary although the policy ignores them.
    """

    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([getattr(totals, name) for totals in rounds])

    def merge_ranges(name: str) -> np.ndarray:
        ranges = np.array([getattr(totals, name) for totals in rounds])
        return np.array([ranges[:, 0].min(0), ranges[:, 1].max(0)])

    lengths = concatenate_field("lengths").astype(int)
    has_ended = concatenate_field("has_ended")
    episode_count = len(lengths)

    info = _concatenate_info(rounds)
    final_info_totals: InfoTotals = {}
    for key, statistics in info.items():
        for value in statistics.last[np.isfinite(statistics.last)].tolist():
            add_final_info(final_info_totals, {key: value})
    info_means, info_counts = compute_info_means(final_info_totals, episode_count)
    has_costs = "cost" in info and np.array_equal(info["cost"].step_count, lengths)

    action_change = None
    total_change = concatenate_field("action_change").sum()
    pair_count = np.sum(lengths - 1)
    # A NaN observation makes the actions NaN, which a run's JSON files can't store.
    if any(spec.bounded) and pair_count and np.isfinite(total_change):
        action_change = float(total_change / pair_count)
    final_rewards = concatenate_field("last_reward")[has_ended].tolist()
    return Evaluation(
        returns=concatenate_field("returns").astype(float),
        lengths=lengths,
        cut=int(np.sum(~has_ended)),
        sampled=is_sampled,
        terminated=float(concatenate_field("terminated").mean()),
        info=info_means,
        info_count=info_counts,
        info_sum={key: float(statistics.total.mean()) for key, statistics in info.items()},
        info_max={key: float(statistics.maximum.max()) for key, statistics in info.items()},
        costs=info["cost"].total.astype(float) if has_costs else None,
        action_change=action_change,
        ignored=list_ignored_features(merge_ranges("component_range")),
        extremes=EpisodeExtremes(
            mean_final_reward=float(np.mean(final_rewards or 0)),
            reward_range=merge_ranges("reward_range"),
            action_range=merge_ranges("action_range"),
        ),
    )


def compute_action_change(spec: Spec, action: Any, next_action: Any, xp: Any = np) -> Any:
    """Return the mean distance between two encoded actions, as a fraction of each entry's range.

    Only bounded continuous entries count, since the others have no distance or no range. `spec`
    must have at least one.
    """
    entries = len(spec.nvec) + np.flatnonzero(spec.bounded)
    distance = xp.abs(spec.clip_action(next_action, xp) - spec.clip_action(action, xp))
    return distance[..., entries].mean(-1) / 2


def _create_info_statistics(zeros: ArrayLike) -> InfoStatistics:
    return InfoStatistics(zeros + np.nan, zeros, zeros - np.inf, zeros.astype(np.int32))


def _concatenate_info(rounds: Sequence[EvaluationTotals]) -> dict[str, InfoStatistics]:
    """Return the statistics of all episodes, for each key that at least one step gave."""
    info = {}
    for key in dict.fromkeys(key for totals in rounds for key in totals.info):
        parts = [
            totals.info.get(key) or _create_info_statistics(np.zeros_like(totals.returns))
            for totals in rounds
        ]
        statistics = InfoStatistics(*map(np.concatenate, zip(*parts, strict=True)))
        if statistics.step_count.any():
            info[key] = statistics
    return info
