"""Classify a learning curve: whether it is still rising, and whether it fell from a peak."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_RISE_FRACTION = 0.05  # of the curve's range
MIN_DECLINE_FRACTION = 0.1


class CurvePoint(NamedTuple):
    """The mean return of the training episodes that ended in one logged row."""

    step: int
    mean_return: float


class Decline(NamedTuple):
    peak_return: float
    last_return: float


def detect_recent_rise(curve: Sequence[CurvePoint], step_count: int) -> bool | None:
    """Return whether the last quarter or tenth of `step_count` steps beats the third quarter.

    Returns None if the third or the last quarter has fewer than two points.
    """
    fractions = np.array([point.step for point in curve]) / max(step_count, 1)
    returns = np.array([point.mean_return for point in curve])
    earlier = returns[(fractions > 0.5) & (fractions <= 0.75)]
    last_quarter, last_tenth = returns[fractions > 0.75], returns[fractions > 0.9]
    if min(len(earlier), len(last_quarter)) < 2:
        return None
    noise = _estimate_noise(returns[fractions > 0.5])
    for recent in (last_quarter, last_tenth):
        if len(recent):
            error = noise * math.sqrt(1 / len(earlier) + 1 / len(recent))
            if recent.mean() - earlier.mean() > max(2 * error, MIN_RISE_FRACTION * np.ptp(returns)):
                return True
    return False


def detect_overall_rise(curve: Sequence[CurvePoint]) -> bool:
    """Return whether the last quarter of the points clearly beats the first point."""
    returns = np.array([point.mean_return for point in curve])
    recent = returns[-max(len(returns) // 4, 1) :]
    return bool(recent.mean() - returns[0] > 2 * _estimate_noise(returns))


def find_decline(curve: Sequence[CurvePoint]) -> Decline | None:
    """Return the peak and the last value of a moving average, if the last is clearly lower."""
    returns = np.array([point.mean_return for point in curve])
    if len(returns) < 4:
        return None
    noise, min_drop = _estimate_noise(returns), MIN_DECLINE_FRACTION * np.ptp(returns)
    for window_size in sorted({1, max(len(returns) // 10, 1), len(returns) // 4}):
        means = np.convolve(returns, np.ones(window_size) / window_size, "valid")
        # Four standard errors, since the peak is the maximum of many noisy values.
        if means.max() - means[-1] > max(4 * noise * math.sqrt(2 / window_size), min_drop):
            return Decline(float(means.max()), float(means[-1]))
    return None


def _estimate_noise(returns: np.ndarray) -> float:
    """Return one point's standard deviation, from successive differences so a trend adds little."""
    return math.sqrt(np.mean(np.diff(returns) ** 2) / 2)
