"""Gradient steps of a `Trainable`, against exact values."""

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose

from acritic.parts import Clock, Optimiser, Running, Trainable


def descend_once(network, optimiser, loss, clock):
    return jax.jit(lambda network: Trainable.of(network, optimiser).descend(loss, clock))(network)


def test_learning_rate_follows_the_clock_and_gradients_are_clipped():
    optimiser = Optimiser(0.5, "sgd", decay=0.8, max_norm=1.0)
    gradient = np.float32([3, 4])
    trained = descend_once(np.zeros(2), optimiser, lambda w: w @ gradient, Clock(250, 1000, 0))
    assert_allclose(trained.network, [-0.4 * 0.6, -0.4 * 0.8], rtol=1e-6)


def test_optax_transformation_gets_the_scheduled_learning_rate_and_skips_constants():
    def compute_loss(network):
        return network["w"] * jax.lax.stop_gradient(network["fixed"])

    optimiser = Optimiser(0.2, lambda rate: optax.adamw(rate, weight_decay=0.5), decay=1.0)
    network = {"w": np.float32(2), "fixed": np.float32(3)}
    trained = descend_once(network, optimiser, compute_loss, Clock(1, 2, 0)).network
    # Adam's first direction is the sign of the gradient.
    assert_allclose([trained["w"], trained["fixed"]], [2 - 0.1 * (1 + 1), 3], rtol=1e-5)


def test_running_statistics_change_only_through_with_statistics():
    def compute_loss(network):
        return network[0] * network[1].value

    network = np.float32(1), Running(np.float32(4))
    trained = descend_once(network, Optimiser(0.5, "sgd"), compute_loss, Clock(0, 1, 0))
    assert jax.tree.leaves(trained.network) == [-1, 4]
    assert jax.tree.leaves(trained.with_statistics((9, Running(5))).network) == [-1, 5]
