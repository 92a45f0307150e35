"""Float32 accumulators after more than 2²⁴ samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.pixel_scaling import PixelScaling
from acritic.preprocessing.reward_clipping import RewardClipping
from acritic.preprocessing.reward_penalties import RewardPenaltyState
from acritic.preprocessing.running_mean_std import RunningMeanStd
from acritic.runs.metrics import compute_log_steps
from acritic.spaces.spec import Spec
from acritic.transition import Transition

SPEC = Spec((0,), (), (), (True,))


def repeat_update(create_state, update_state, count):
    """Apply `update_state(index, state)` `count` times to `create_state()`, in one jit."""
    state = jax.jit(lambda: jax.lax.fori_loop(0, count, update_state, create_state()))()
    return jax.tree.map(np.array, state)


@pytest.mark.parametrize(("rollout_size", "rollout_count"), [(2**14, 2**13), (4, 2**24)])
def test_histogram_keeps_counting(rollout_size, rollout_count):
    """Half of the distances from the origin are 1, and half are 0."""
    obs = np.resize(np.float32([0, 1, 1, 0]), (rollout_size, 1))

    def create_statistics():
        empty = RunningStatistics.create_empty(SPEC, True, False, robust_scaling=True)
        first = empty.update_observations(SPEC, obs)
        return first._replace(
            readings=first.readings._replace(samples=jnp.float32(rollout_size * rollout_count)),
            scaling=first.scaling._replace(counts=first.scaling.counts * rollout_count),
        )

    statistics = repeat_update(
        create_statistics, lambda _, x: x.update_observations(SPEC, obs), 100
    )
    assert statistics.readings.samples / rollout_size <= 2**20
    assert statistics.scaling.counts.sum() / statistics.readings.samples == 0.5
    assert_allclose(statistics.scaling.scale, 0.5, rtol=1e-4)


def test_mean_and_std_stay_accurate():
    samples = np.random.default_rng(0).normal(3, 2, (997, 1)).astype(np.float32)
    origin = samples[0, 0]
    moments = repeat_update(
        lambda: RunningMeanStd(np.float32(2**24), origin, samples.mean() - origin, samples.std()),
        lambda index, moments: moments.update(jnp.asarray(samples)[index % 997]),
        2**22,
    )
    assert_allclose(moments.mean, samples.mean(), atol=0.02 * samples.std())
    assert_allclose(moments.std, samples.std(), rtol=0.02)


def test_huge_penalty_frequency_stays_accurate():
    def create_clipping():
        clipping = RewardClipping.create_empty().update(jnp.array([-1.0]), 0.0, False)
        return clipping._replace(samples=jnp.float32(2**24), huge_count=jnp.float32(2**20))

    def update_clipping(index, clipping):
        reward = jnp.where(index % 16 == 15, -1e6, -1.0)
        return clipping.update(reward[None], 0.1, True)

    clipping = repeat_update(create_clipping, update_clipping, 2**21)
    assert_allclose(clipping.samples / clipping.huge_count, 16, rtol=0.01)


def test_cost_controller_keeps_working_in_a_run_of_2_to_the_31_steps():
    def create_state():
        return RewardPenaltyState.create_empty()._replace(
            rewards=RunningMeanStd.create_empty()._replace(samples=jnp.float32(2**24)),
            total_cost=jnp.float32(0.3 * 2**24),
            costly_steps=jnp.float32(2**24),
            rate=jnp.float32(0.3),
            integral=jnp.float32(2),
        )

    def update_state(_, state):
        zeros = jnp.zeros((1, 1))
        rollout = Transition(zeros, zeros, zeros, zeros, zeros == 0, zeros > 0, jnp.int32(zeros))
        return state.update(rollout._replace(extras={"cost": zeros + 0.3}), 2**-31, 0.1, None)

    state = repeat_update(create_state, update_state, 2**20)
    assert_allclose(state.typical_cost, 0.3, rtol=0.05)
    assert state.integral > 2  # The cost is three times the limit.


def test_metric_sums_are_cleared_before_they_saturate():
    steps = compute_log_steps(2**31 - 2**24, 1)
    assert steps[-1] == 2**31 - 2**24
    assert np.diff(steps, prepend=0).max() <= 2**20


def test_pixel_mean_does_not_drift():
    spec = Spec((), ((1, 1, 1),), (), (True,))

    def create_scaling():
        empty = PixelScaling.create_empty(spec)
        return empty._replace(samples=jnp.float32(2**24), mean=jnp.full(1, 180.0, jnp.float32))

    def update_scaling(index, scaling):
        return scaling.update(spec, jnp.where(index % 10 == 0, 0, 200).reshape(1, 1))

    assert_allclose(repeat_update(create_scaling, update_scaling, 2**21).mean, 180, atol=1)
