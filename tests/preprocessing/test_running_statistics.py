"""Observation, pixel and reward statistics against exact values."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from acritic.clock import Clock
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.pixel_scaling import PixelScaling
from acritic.preprocessing.running_mean_std import RunningMeanStd
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.spec import Spec
from acritic.transition import Transition


@jax.jit
def accumulate_moments(batches):
    initial = RunningMeanStd.create_empty(1)
    return jax.lax.scan(lambda moments, batch: (moments.update(batch), None), initial, batches)[0]


@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-25, 0), (1e25, 0), (1, 101_325)])
def test_running_mean_and_std_match_numpy_in_any_units(unit, shift):
    drift = np.linspace(0, 3, 2000)[:, None, None]
    noise = np.random.default_rng(0).normal(size=(2000, 2, 1))
    data = np.float32(shift + unit * (drift + noise))
    moments = jax.device_get(accumulate_moments(data))
    exact = data.astype(float)
    mean = float(moments.origin[0]) + float(moments.offset[0])
    assert_allclose([mean - shift, moments.std[0]], [exact.mean() - shift, exact.std()], rtol=1e-3)


def test_features_are_standardised_or_one_hot_and_a_constant_maps_to_zero():
    spec = Spec((0, 0, 3), (), (2,), ())

    @jax.jit
    def compute_features(seen, query):
        statistics = RunningStatistics.create_empty(spec, True, False)
        return statistics.update_observations(spec, seen).compute_features(spec, query)

    seen = np.float32([[1000.1, 1, 0], [1000.1, 5, 2], [1000.1, 3, 2], [1000.1, 3, 1]])
    features = compute_features(seen, np.float32([[1000.1, 5, 1], [7, 1e9, 0]]))
    assert_allclose(features, [[0, np.sqrt(2), 0, 1, 0], [0, 10, 1, 0, 0]], atol=1e-6)


def test_reward_scale_is_the_root_mean_square_of_the_discounted_return():
    @jax.jit
    def compute_scales(running_return, rollout):
        empty = RunningStatistics(None, RunningMeanStd.create_empty())
        updated, running_return = empty.update_rewards(running_return, rollout, 0.5, Clock(0, 1, 0))
        return empty.reward_scale, updated.reward_scale, running_return[0]

    reward, step = np.float32([[4], [4], [2]]), np.int32([[0], [1], [0]])
    rollout = Transition(None, None, reward, None, None, None, step)
    expected = [1, np.sqrt((16 + 36 + 4) / 3), 2]
    assert_allclose(compute_scales(np.float32([100]), rollout), expected, rtol=1e-6)


def test_image_channel_is_scaled_by_the_contrast_of_what_changes():
    spec = SpaceCodec(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2)).build_spec()

    @jax.jit
    def scale_image(seen, image):
        scaling = PixelScaling.create_empty(spec).update(spec, seen.reshape(2, -1))
        return scaling.scale_pixels(image.ravel()).reshape(8, 8, 3)

    images = np.zeros((2, 8, 8, 3), np.uint8)
    images[:, 0, :, 0] = 255  # a bright, constant row
    images[0, 4, 4, 0] = 2  # a faint label
    images[..., 1] = 100
    images[0, 5, 5, 1] = 200
    expected = np.zeros((8, 8, 3))
    expected[4, 4, 0] = expected[5, 5, 1] = 0.5
    assert_allclose(scale_image(images, images[0]), expected, atol=1e-6)

    changed = images[0].copy()
    changed[1, 1, 2] = 51  # in a channel that has been constant
    assert np.array(scale_image(images, changed))[1, 1, 2] == pytest.approx(0.2)
