"""Removal of a large constant from the rewards."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from acritic.clock import Clock
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.spaces.spec import Spec
from acritic.transition import Transition

SPEC = Spec((0,), (), (), (True,))
GAMMA = 0.9


def build_rollout(rewards, terminated):
    obs = np.zeros((2, 1, 1), np.float32)
    return Transition(
        obs=obs,
        action=obs,
        reward=np.float32(rewards)[:, None],
        next_obs=obs,
        terminated=np.array(terminated)[:, None],
        truncated=np.zeros((2, 1), bool),
        step=np.zeros((2, 1), np.int32),
    )


@jax.jit
def update_statistics(statistics, rollout, update_count):
    clock = Clock(0, 1, update_count)
    return statistics.update_rewards(np.zeros(1, np.float32), rollout, GAMMA, clock)[0]


def fit_statistics(rollout):
    empty = RunningStatistics.create_empty(SPEC, False, True, centre_values=True)
    return update_statistics(empty, rollout, 0)


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        pytest.param([99, 101], [False, False], 1000, id="continuing"),
        pytest.param([99, 101], [True, True], 100, id="one-step episodes"),
        pytest.param([99, 101], [False, True], 0, id="survival bonus"),
        pytest.param([-1, 3], [False, False], 0, id="small mean"),
    ],
)
def test_baseline_is_an_irrelevant_large_constant_and_is_frozen(rewards, terminated, expected):
    rollout = build_rollout(rewards, terminated)
    statistics = fit_statistics(rollout)
    assert statistics.centring.baseline == pytest.approx(expected)
    later = update_statistics(statistics, rollout._replace(reward=10 * rollout.reward), 1)
    assert later.centring == statistics.centring


def test_centring_shifts_terminal_and_n_step_targets_equally():
    statistics = fit_statistics(build_rollout([99, 101], [False, False]))
    batch = build_rollout([99, 101], [True, False])._replace(span=np.array([[1], [3]]))
    next_value = 0.25

    @jax.jit
    def compute_raw_values(statistics):
        reward = statistics.preprocess_batch(SPEC, batch, GAMMA).reward.ravel()
        target = reward + np.array([0, GAMMA**3]) * next_value
        return statistics.denormalise_value(target), statistics.denormalise_value(next_value)

    target, raw_next_value = compute_raw_values(statistics)
    assert_allclose(target, [99, 101 + GAMMA**3 * float(raw_next_value)], rtol=1e-5)
