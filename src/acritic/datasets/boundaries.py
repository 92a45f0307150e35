"""Find the episode ends and the gaps between consecutive rows."""

from typing import NamedTuple

import numpy as np

from acritic.datasets.rows import Rows

INTERVAL_TOLERANCE = 1 / 3  # a larger relative deviation from the sampling interval is a gap


class Boundaries(NamedTuple):
    """Each array has an element for each pair of consecutive rows."""

    is_episode_end: np.ndarray
    is_gap: np.ndarray  # within an episode, the second row isn't the successor of the first
    is_repeat: np.ndarray  # within an episode, both rows have the same step, or else time
    interval: float  # the sampling interval, or 0 if it is unknown

    @property
    def is_linked(self) -> np.ndarray:
        return ~(self.is_episode_end | self.is_gap)


def find_boundaries(rows: Rows, interval: float | None = None) -> Boundaries:
    """Classify each pair of consecutive `rows`. `interval` defaults to the median interval."""
    is_end = (rows.terminated | rows.truncated)[:-1] | rows.is_episode_start[1:]
    is_gap = np.zeros_like(is_end)
    if rows.episode is not None:
        is_end |= rows.episode[1:] != rows.episode[:-1]
    if rows.step is not None:
        is_end |= rows.step[1:] == rows.step.min()
        is_gap |= np.diff(rows.step) != 1
    if rows.time is not None and not is_end.all():
        intervals = np.diff(rows.time)
        if interval is None:
            interval = float(np.median(intervals[~is_end]))
        if interval != 0:  # otherwise the clock is coarser than the steps
            is_gap |= ~is_regular(intervals, interval)
    is_repeat = np.zeros_like(is_end)
    if (key := get_order_key(rows)) is not None:
        is_repeat = (np.diff(key) == 0) & ~is_end
    if rows.next_obs is not None:
        is_gap |= (rows.next_obs[:-1] != rows.obs[1:]).any(1)
    else:  # either of two repeated rows could be the true neighbour of the rows around them
        is_gap |= is_repeat
        is_gap[1:] |= is_repeat[:-1]
        is_gap[:-1] |= is_repeat[1:]
    return Boundaries(is_end, is_gap & ~is_end, is_repeat, interval or 0)


def is_regular(intervals: np.ndarray, expected: float) -> np.ndarray:
    """Mark the `intervals` that are close to `expected`. None is if `expected` is negative."""
    return np.abs(intervals - expected) <= expected * INTERVAL_TOLERANCE


def get_order_key(rows: Rows) -> np.ndarray | None:
    return rows.time if rows.step is None else rows.step
