"""Statistics over seeds (Agarwal et al. 2021, arXiv 2108.13264), adjusted for small samples."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

ALPHA = 0.05  # the significance level
# An interval from n scores lies within their range, which misses the median with probability
# 2^(1-n). That exceeds 10% for fewer than five scores.
MIN_INTERVAL_SEEDS = 5
BOOTSTRAP_RESAMPLES = 10_000
MAX_EXACT_TEST_RUNS = 60  # above this, the Mann-Whitney test uses the normal approximation

Strata = Sequence[np.ndarray]
"""For each task, an array whose last axis holds one score for each seed."""


def compute_iqm(scores: ArrayLike) -> np.ndarray:
    """Return the interquartile mean of `scores` along the last axis: the 25% trimmed mean."""
    ordered = np.sort(scores, axis=-1)
    trim_count = ordered.shape[-1] // 4
    return ordered[..., trim_count : ordered.shape[-1] - trim_count].mean(-1)


def compute_pooled_iqm(strata: Strata) -> np.ndarray:
    """Return the IQM of all scores in `strata`, with equal weight for each task."""
    counts = [scores.shape[-1] for scores in strata]
    pooled = np.concatenate(strata, axis=-1)
    if len(set(counts)) == 1:
        return compute_iqm(pooled)
    order = np.argsort(pooled, axis=-1)
    weights = np.repeat([1 / (count * len(counts)) for count in counts], counts)[order]
    # Each score keeps the part of its weight that lies between the quartiles.
    inner_weights = np.diff(np.clip(weights.cumsum(-1), 0.25, 0.75), prepend=0.25)
    return 2 * (inner_weights * np.take_along_axis(pooled, order, -1)).sum(-1)


def bootstrap_iqm_interval(
    strata: Strata, resamples: int = BOOTSTRAP_RESAMPLES
) -> np.ndarray | None:
    """Return a 95% confidence interval for `compute_pooled_iqm(strata)`.

    Seeds are resampled within each task. The plain percentile interval is too narrow for small
    samples, so this is the expanded percentile interval of Hesterberg 2015 (arXiv 1411.5279).

    Returns:
        The lower and upper bounds, or None if a task has fewer than `MIN_INTERVAL_SEEDS` scores.
    """
    counts = [scores.shape[-1] for scores in strata]
    seed_count = min(counts)
    if seed_count < MIN_INTERVAL_SEEDS:
        return None
    generator = np.random.default_rng(0)  # the same runs always give the same report
    resampled = [
        scores[..., generator.integers(count, size=(resamples, count))]
        for scores, count in zip(strata, counts, strict=True)
    ]
    t_quantile = special.stdtrit(sum(count - 1 for count in counts), ALPHA / 2)
    tail = special.ndtr(math.sqrt(seed_count / (seed_count - 1)) * t_quantile)
    return np.quantile(compute_pooled_iqm(resampled), [tail, 1 - tail], axis=-1)


def compute_improvement_probability(first: Strata, second: Strata) -> float:
    """Return the probability that a run of `first` beats one of `second` on a random task.

    A tie counts as half a win.
    """
    pairs = zip(first, second, strict=True)
    return float(np.mean([_count_wins(x, y) / (len(x) * len(y)) for x, y in pairs]))


def compute_p_value(first: Strata, second: Strata) -> float:
    """Return the p-value of a two-sided Mann-Whitney test that permutes labels within each task."""
    pairs = list(zip(first, second, strict=True))
    ranks_by_task = [_compute_doubled_ranks(np.concatenate(pair)) for pair in pairs]
    sizes = [len(scores) for scores in first]
    # The doubled rank sum of `first`, minus its expectation under the null hypothesis.
    deviation = sum(2 * _count_wins(x, y) - len(x) * len(y) for x, y in pairs)
    # With unequal seed counts, the rank sum can contradict the probability of improvement.
    if deviation * (compute_improvement_probability(first, second) - 0.5) <= 0:
        return 1.0
    tasks = list(zip(ranks_by_task, sizes, strict=True))
    if max(map(len, ranks_by_task)) > MAX_EXACT_TEST_RUNS:
        variance = sum(ranks.var(ddof=1) * size * (1 - size / len(ranks)) for ranks, size in tasks)
        return float(2 * special.ndtr(-(abs(deviation) - 1) / math.sqrt(variance)))
    distributions = map(_compute_rank_sum_distribution, ranks_by_task, sizes)
    probabilities = functools.reduce(np.convolve, distributions)
    expected_sum = sum(size * (len(ranks) + 1) for ranks, size in tasks)
    is_as_extreme = abs(np.arange(len(probabilities)) - expected_sum) >= abs(deviation)
    return min(float(probabilities[is_as_extreme].sum()), 1.0)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()


def get_min_seed_count(pair_count: int, task_count: int = 1) -> int:
    """Return the seeds per method below which no difference can be significant.

    Args:
        pair_count: The number of pairs of methods that are tested.
        task_count: The number of tasks in each test.
    """
    seed_count = 1
    while 2 * pair_count / math.comb(2 * seed_count, seed_count) ** task_count >= ALPHA:
        seed_count += 1
    return seed_count


def _count_wins(first: np.ndarray, second: np.ndarray) -> float:
    return float((first[:, None] > second).sum() + (first[:, None] == second).sum() / 2)


def _compute_doubled_ranks(scores: np.ndarray) -> np.ndarray:
    """Return twice the rank of each score, so that the mean rank of tied scores is an integer."""
    ordered = np.sort(scores)
    return np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right") + 1


def _compute_rank_sum_distribution(ranks: np.ndarray, size: int) -> np.ndarray:
    """Return the probability of each sum of `size` of the `ranks`, drawn without replacement."""
    subset_counts = np.zeros((size + 1, ranks.sum() + 1))  # indexed by subset size and sum
    subset_counts[0, 0] = 1
    for rank in ranks:
        subset_counts[1:, rank:] += subset_counts[:-1, :-rank].copy()
    return subset_counts[size] / subset_counts[size].sum()
