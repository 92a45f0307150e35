"""The statistics of `compare`, against SciPy and exact enumeration."""

import itertools

import numpy as np
import pytest
from scipy import stats

from acritic.studies.compare import statistics


@pytest.mark.parametrize("n", range(1, 14))
def test_iqm_equals_scipy_trimmed_mean(n):
    scores = np.random.default_rng(n).normal(size=(3, n))
    assert statistics.compute_iqm(scores) == pytest.approx(stats.trim_mean(scores, 0.25, axis=1))


def test_pooled_iqm_weights_tasks_equally():
    few, many = np.random.default_rng(0).normal(size=4), np.random.default_rng(1).normal(size=12)
    expected = stats.trim_mean(np.concatenate([few, few, few, many]), 0.25)
    assert statistics.compute_pooled_iqm([few, many]) == pytest.approx(expected)


def test_interval_equals_scipy_bootstrap_at_the_expanded_level():
    generator = np.random.default_rng(0)
    strata = [generator.normal(0, 1, 8), generator.normal(1.5, 2, 8)]
    level = 1 - 2 * stats.norm.cdf(np.sqrt(8 / 7) * stats.t.ppf(0.025, 14))
    expected = stats.bootstrap(
        strata,
        lambda x, y, axis: stats.trim_mean(np.concatenate([x, y], axis), 0.25, axis),
        n_resamples=100_000,
        confidence_level=level,
        method="percentile",
        rng=1,
    ).confidence_interval
    assert statistics.bootstrap_iqm_interval(strata, 100_000) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("n", "min_coverage"), [(5, 0.90), (10, 0.93)])
def test_interval_covers_the_true_iqm(n, min_coverage):
    scores = np.random.default_rng(0).normal(size=(1000, n))
    low, high = statistics.bootstrap_iqm_interval([scores], resamples=1000)
    assert min_coverage < np.mean((low < 0) & (high > 0)) < 0.985


def test_too_few_seeds_give_no_interval():
    assert statistics.bootstrap_iqm_interval([np.arange(4.0)]) is None
    assert statistics.bootstrap_iqm_interval([np.arange(9.0), np.arange(4.0)]) is None


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 3), (4, 7), (10, 10), (50, 40)])
def test_improvement_and_p_value_equal_scipy_mann_whitney(n, m):
    generator = np.random.default_rng(n)
    x, y = generator.normal(0.7, 1, n), generator.normal(0, 1, m)
    if n + m > 60:
        x, y = x.round(), y.round()
    expected = stats.mannwhitneyu(x, y, method="exact" if n + m <= 60 else "asymptotic")
    assert statistics.compute_improvement_probability([x], [y]) == pytest.approx(
        expected.statistic / (n * m)
    )
    assert statistics.compute_p_value([x], [y]) == pytest.approx(expected.pvalue)


def test_p_value_with_ties_and_two_tasks_equals_exact_enumeration():
    first = [np.array([500.0, 500, 420]), np.array([3.0, 2, 2])]
    second = [np.array([500.0, 300, -np.inf]), np.array([2.0, 1, 0])]
    sums = []
    for x, y in zip(first, second, strict=True):
        ranks = stats.rankdata([*x, *y]) - 3.5
        sums.append([sum(subset) for subset in itertools.combinations(ranks, 3)])
    totals = np.abs(np.add.outer(*sums))
    assert statistics.compute_p_value(first, second) == pytest.approx(
        np.mean(totals >= totals[0, 0])
    )


def test_holm_correction():
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.5]
    )


@pytest.mark.parametrize("pair_count", [1, 6, 66])
def test_min_seed_count_is_the_first_that_can_be_significant(pair_count):
    def get_lowest_p_value(n):
        return pair_count * statistics.compute_p_value([np.arange(n) + n], [np.arange(n)])

    min_count = statistics.get_min_seed_count(pair_count)
    assert get_lowest_p_value(min_count) < 0.05 <= get_lowest_p_value(min_count - 1)
