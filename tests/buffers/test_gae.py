"""Generalised advantage estimation at the ends of episodes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from acritic.buffers.returns import gae


def compute_advantages(reward, terminated=(), truncated=()):
    """Return GAE with γ = λ = 0.5 for four steps, given the indices at which episodes end."""
    value = np.float32([1, 2, 3, 4])
    next_value = np.float32([2, 10, 4, 6])
    flags = np.isin(range(4), terminated), np.isin(range(4), truncated)
    return jax.jit(gae)(np.float32(reward), value, next_value, *flags, 0.5, 0.5)


def test_truncation_bootstraps_and_stops_the_recursion():
    # δ = 1, 4, 0, 0
    assert_allclose(compute_advantages([1, 1, 1, 1], truncated=[1]), [2, 4, 0, 0])
    assert_allclose(compute_advantages([1, 1, 9, 5], truncated=[1, 3]), [2, 4, 9, 4])


def test_termination_takes_precedence_over_truncation():
    advantages = compute_advantages([1, 1, 9, 5], terminated=[1], truncated=[1])
    assert_allclose(advantages, [0.75, -1, 9, 4])


def test_shapes_that_would_broadcast_are_rejected():
    zeros, flags = np.zeros(3), np.zeros(3, bool)
    with pytest.raises(ValueError, match="shape"):
        gae(zeros, zeros[:, None], zeros, flags, flags, 0.9, 0.9)
