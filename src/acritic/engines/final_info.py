"""Means of the numbers in each episode's final `info`, where some episodes may omit a key."""

from collections.abc import Collection, Mapping, Sequence

from acritic.envs.step_validation import MAX_INFO_KEYS

ALWAYS_LOGGED = frozenset({"cost", "is_success"})  # exempt from MOST_INFO_KEYS

InfoTotals = dict[str, list[float]]
"""By key: the sum of its values, their count, and the count of those that are neither 0 nor 1."""


def is_logged(key: str, logged_keys: Collection[str]) -> bool:
    """Return whether `key` of `info` is logged, given the `logged_keys` so far."""
    return key in logged_keys or len(logged_keys) < MAX_INFO_KEYS or key in ALWAYS_LOGGED


def add_final_info(totals: InfoTotals, info: Mapping[str, float]) -> None:
    """Add one episode's final `info` to `totals`, in place."""
    for key, value in info.items():
        if is_logged(key, totals):
            total, count, nonbinary_count = totals.get(key, (0.0, 0, 0))
            totals[key] = [total + float(value), count + 1, nonbinary_count + (value not in (0, 1))]


def compute_info_means(
    totals: Mapping[str, Sequence[float]], episode_count: int
) -> tuple[dict[str, float], dict[str, int]]:
    """Return each key's mean, and the episode count of the means that omit some episodes.

    A key whose values are all 0 or 1 is a flag, which is false in an episode that omits it. Any
    other key has no default, so its mean is over the episodes that gave it.
    """
    means, counts = {}, {}
    for key, (total, count, nonbinary_count) in totals.items():
        if not count:
            continue
        means[key] = total / (count if nonbinary_count else episode_count)
        if nonbinary_count and count < episode_count:
            counts[key] = int(count)
    return means, counts


def get_info_metrics(totals: Mapping[str, Sequence[float]], episode_count: int) -> dict[str, float]:
    """Return the `info_NAME` and `count_NAME` columns of a row of training metrics."""
    means, counts = compute_info_means(totals, episode_count)
    metrics = {f"info_{key}": mean for key, mean in means.items()}
    return metrics | {f"count_{key}": count for key, count in counts.items()}
