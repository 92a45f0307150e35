"""Observations that a plain mean and standard deviation would scale badly."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from acritic.preprocessing.normaliser import RunningStatistics
from acritic.spaces.spec import Spec

SPEC = Spec((0,), (), (), (True,))
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(3, 2, 4000)
UNIFORM = RNG.random(4000)


@jax.jit
def fit_and_normalise(rollouts, queries):
    def update_statistics(statistics, obs):
        return statistics.update_observations(SPEC, obs), None

    empty = RunningStatistics.create_empty(SPEC, True, False, robust_scaling=True)
    statistics, _ = jax.lax.scan(update_statistics, empty, rollouts)
    return statistics.compute_features(SPEC, queries)


def normalise_values(samples, queries):
    """Return the features of up to 50 `queries`, with statistics that are fitted to `samples`."""
    padded_queries = np.resize(np.float32(queries), (50, 1))
    features = fit_and_normalise(np.float32(samples).reshape(-1, 40, 1), padded_queries)
    return np.ravel(np.array(features))[: len(queries)]


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
@pytest.mark.parametrize(
    "samples", [NORMAL, UNIFORM, UNIFORM < 0.4], ids=["normal", "uniform", "flag"]
)
def test_a_well_behaved_component_is_standardised(samples, unit):
    expected = (samples[:50] - samples.mean()) / samples.std()
    assert_allclose(normalise_values(unit * samples, unit * samples[:50]), expected, atol=1e-3)


@pytest.mark.parametrize(
    "samples",
    [
        np.where(UNIFORM < 0.001, -9999, NORMAL),
        np.where(UNIFORM < 0.1, -9999, NORMAL),
        np.where(UNIFORM < 0.02, -9999, np.where(UNIFORM > 0.98, 1e9, NORMAL)),
        np.r_[1e30, NORMAL[1:]],
    ],
    ids=["rare", "common", "two sentinels", "first sample"],
)
def test_sentinel_values_do_not_affect_the_scale(samples):
    low, middle, high = normalise_values(samples, [1, 3, 5])
    assert 0.2 < middle - low < 1.1
    assert abs(middle) < 1
    assert high - middle == pytest.approx(middle - low, rel=1e-4)


@pytest.mark.parametrize(
    ("samples", "queries"),
    [
        (np.where(UNIFORM < 0.003, 1 + 4 * np.roll(UNIFORM, 1), 0), [0, 1, 3, 5]),
        (np.exp(1.5 * NORMAL), [9, 90, 900, 9e3]),
        (np.where(UNIFORM < 0.05, NORMAL, 1e-9 * NORMAL), [0, 1, 2, 4]),
    ],
    ids=["rare events", "heavy tail", "mostly tiny noise"],
)
def test_large_values_stay_distinct(samples, queries):
    assert np.diff(normalise_values(samples, queries)).min() > 0.15
