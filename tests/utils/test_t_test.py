"""The t statistics equal SciPy's."""

import math

import numpy as np
import pytest
from scipy import stats

from acritic.utils.t_test import estimate_mean_difference

FIRST = np.array([3.0, 5.0, 4.0, 9.0, 7.0])
SECOND = np.array([1.0, 4.5, 2.0, 3.0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"paired": True}, stats.ttest_rel(FIRST[:4], SECOND)),
        ({"paired": True, "equal_variance": True}, stats.ttest_rel(FIRST[:4], SECOND)),
        ({"equal_variance": True}, stats.ttest_ind(FIRST, SECOND)),
    ],
)
def test_interval_equals_scipy(options, expected):
    difference = estimate_mean_difference(FIRST, SECOND, **options)
    margin = difference.compute_margin(0.975)
    interval = difference.mean - margin, difference.mean + margin
    assert interval == pytest.approx(tuple(expected.confidence_interval(0.95)))


def test_unequal_variances_use_welch_statistic_and_the_smaller_sample():
    difference = estimate_mean_difference(FIRST, SECOND)
    expected = stats.ttest_ind(FIRST, SECOND, equal_var=False).statistic
    assert difference.mean / difference.standard_error == pytest.approx(expected)
    assert difference.degrees_of_freedom == 3


def test_single_values_have_an_infinite_margin():
    difference = estimate_mean_difference(FIRST[:1], SECOND[:1], equal_variance=True)
    assert (difference.mean, difference.compute_margin(0.95)) == (2, math.inf)
