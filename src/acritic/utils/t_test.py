"""Student's t statistics for the difference between two sample means."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special


class MeanDifference(NamedTuple):
    """An estimate of the difference between two means, with its sampling distribution."""

    mean: float
    standard_error: float
    degrees_of_freedom: int  # 0 if the samples are too small to estimate a variance

    def compute_margin(self, quantile: float) -> float:
        """Return the sampling error that is exceeded with probability `1 - quantile`.

        Args:
            quantile: 0.975 for the half-width of a two-sided 95% interval, or 0.95 for the
                threshold that `mean` must exceed in a one-sided test at the 5% level.

        Returns:
            The margin, which is infinite if `degrees_of_freedom` is 0.
        """
        if self.degrees_of_freedom < 1:
            return math.inf
        return float(special.stdtrit(self.degrees_of_freedom, quantile)) * self.standard_error


def estimate_mean_difference(
    first: np.ndarray, second: np.ndarray, *, paired: bool = False, equal_variance: bool = False
) -> MeanDifference:
    """Estimate the mean of `first` minus the mean of `second`.

    Args:
        first: A non-empty one-dimensional sample.
        second: Another such sample.
        paired: Whether equal indices form pairs, such as episodes with the same seed. Values
            without a partner are ignored.
        equal_variance: Whether to pool the variances of unpaired samples. Otherwise the result
            has Welch's standard error and, conservatively, the smaller sample's degrees of freedom.

    Returns:
        The difference, its standard error and the degrees of freedom.
    """
    if paired:
        pair_count = min(len(first), len(second))
        samples = [first[:pair_count] - second[:pair_count]]
    else:
        samples = [first, -second]
    mean = sum(float(sample.mean()) for sample in samples)
    if equal_variance:
        degrees_of_freedom = sum(len(sample) - 1 for sample in samples)
    else:
        degrees_of_freedom = min(len(sample) - 1 for sample in samples)
    if degrees_of_freedom < 1:
        return MeanDifference(mean, math.inf, 0)
    if equal_variance:
        pooled_variance = sum(len(sample) * sample.var() for sample in samples) / degrees_of_freedom
        variance = pooled_variance * sum(1 / len(sample) for sample in samples)
    else:
        variance = sum(sample.var(ddof=1) / len(sample) for sample in samples)
    return MeanDifference(mean, math.sqrt(variance), degrees_of_freedom)
