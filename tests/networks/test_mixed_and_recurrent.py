"""The distribution of mixed actions and the GRU, against independent computations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support.buffers import create_key

from acritic.networks.distributions import Categorical, Gaussian, MixedDistribution
from acritic.networks.gru import GRU


def create_mixed_distribution(probabilities, mean, std):
    return MixedDistribution(
        Categorical(jnp.log(jnp.array(probabilities)), (2,)),
        Gaussian(jnp.array([mean]), jnp.log(jnp.array([std]))),
    )


def test_mixed_log_prob_entropy_and_kl_are_the_sums_of_the_parts():
    @jax.jit
    def compute_statistics():
        first = create_mixed_distribution([0.2, 0.8], 1.0, 2.0)
        second = create_mixed_distribution([0.5, 0.5], 0.0, 2.0)
        samples = jax.vmap(first.sample)(jax.random.split(create_key(), 4000))
        return first.log_prob(jnp.array([1, 0.3])), first.entropy(), first.kl(second), samples

    log_prob, entropy, kl, samples = map(np.array, compute_statistics())
    normal = stats.norm(1, 2)
    assert log_prob == pytest.approx(math.log(0.8) + normal.logpdf(0.3))
    assert entropy == pytest.approx(stats.entropy([0.2, 0.8]) + normal.entropy())
    assert kl == pytest.approx(stats.entropy([0.2, 0.8], [0.5, 0.5]) + 1 / 8)
    np.testing.assert_allclose([*samples.mean(0), samples[:, 1].std()], [0.8, 1, 2], rtol=0.1)


def test_gru_follows_its_equations_and_restarts_from_the_recorded_state():
    cell = jax.tree.map(np.array, jax.jit(lambda: GRU.of(2, 3, create_key()))())
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4, 1, 2)).astype("f4")
    recorded_states = rng.normal(size=(4, 1, 3)).astype("f4")
    restarts = np.array([False, False, True, False])

    expected = []
    state = recorded_states[0]
    for time in range(4):
        if restarts[time]:
            state = recorded_states[time]
        input_z, input_r, input_h = np.split(np.array(cell.inputs(inputs[time])), 3, -1)
        state_z, state_r, state_h = np.split(state @ cell.recurrence, 3, -1)
        z = special.expit(input_z + state_z)
        r = special.expit(input_r + state_r)
        state = (1 - z) * state + z * np.tanh(input_h + r * state_h)
        expected.append(state)
    actual = jax.jit(GRU.unroll_sequence)(cell, inputs, recorded_states, restarts[:, None, None])
    np.testing.assert_allclose(actual, expected, atol=1e-6)
