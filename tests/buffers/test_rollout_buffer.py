"""Iteration over a rollout's minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.buffers import create_key

from acritic.buffers.returns import standardised
from acritic.buffers.rollout_buffer import over_minibatches


def run_minibatches(improve, state, data, epochs, batch_size, length=None):
    def run(state, data):
        return over_minibatches(improve, state, data, epochs, batch_size, create_key(), length)

    return jax.tree.map(np.array, jax.jit(run)(state, data))


@pytest.mark.parametrize("size", [12, 14])
def test_each_epoch_uses_distinct_samples_in_a_new_order(size):
    def record_minibatch(state, samples):
        minibatches, count = state
        return (minibatches.at[count].set(samples), count + 1), {}

    state = np.zeros((6, 4), np.int32), 0
    data = np.arange(size).reshape(-1, 2)
    (minibatches, count), _ = run_minibatches(record_minibatch, state, data, 2, 4)
    first_epoch, second_epoch = minibatches.reshape(2, 12)
    assert count == 6
    assert len(set(first_epoch)) == len(set(second_epoch)) == 12
    assert (first_epoch != second_epoch).any()


def test_all_permutations_are_equally_likely():
    def count_permutation(counts, samples):
        return counts.at[samples @ np.array([9, 3, 1])].add(1), {}

    data = np.arange(3).reshape(3, 1)
    counts, _ = run_minibatches(count_permutation, np.zeros(27, np.int32), data, 6000, 3)
    assert_allclose(counts[[5, 7, 11, 15, 19, 21]], 1000, atol=120)  # Four standard deviations.


def test_sequences_are_consecutive_and_cover_every_step():
    def count_steps(counts, indices):
        return counts.at[indices].add(1), {"gap": jnp.abs(jnp.diff(indices, axis=0) - 2).max()}

    data = np.arange(14).reshape(7, 2)
    counts, metrics = run_minibatches(count_steps, np.zeros(14), data, 1, 6, length=3)
    assert (metrics["gap"], counts.min(), counts.sum()) == (0, 1, 18)


def test_a_single_advantage_is_not_standardised_to_zero():
    assert standardised(np.array([[3.0]])) == 3
