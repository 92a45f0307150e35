"""Networks declare their hidden matrices, their output layer and their input weights."""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from acritic.networks.layers import MLP, Linear
from acritic.optim.hooks import find_hidden_matrices, scale_network_outputs, zero_input_weights
from acritic.optim.whitening import scale_by_whitening


def make_mlp(*sizes):
    rng = np.random.default_rng(0)
    layers = tuple(
        Linear(rng.standard_normal(shape, np.float32), rng.standard_normal(shape[1], np.float32))
        for shape in itertools.pairwise(sizes)
    )
    return MLP(layers, "tanh", False)


class Undeclared(eqx.Module):
    weight: np.ndarray


class Declared(Undeclared):
    def mark_hidden_matrices(self):
        return Declared(True)

    def with_scaled_outputs(self, factor):
        return Declared(factor * self.weight)

    def with_zero_input_weights(self, unused):
        return Declared(np.where(unused[:, None], 0, self.weight))


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((3, 4, 4, 2), [False, True, False]),
        ((3, 8, 4, 2), [False, True, False]),
        ((4, 4, 4, 4), [True, True, True]),  # the layout of stored optimiser states
        ((3, 1, 1, 1), [False, False, False]),
    ],
)
def test_mlp_marks_inner_and_square_weights_as_hidden(sizes, expected):
    marks = find_hidden_matrices(make_mlp(*sizes))
    assert marks[::2] == expected
    assert not any(marks[1::2])


def test_module_without_a_declaration_has_its_square_matrices_whitened():
    tree = [Undeclared(np.ones((2, 2))), Undeclared(np.ones((2, 3))), Declared(np.ones((2, 3)))]
    assert find_hidden_matrices(tree) == [True, False, True]


@pytest.mark.parametrize("shape", [(3, 6), (6, 3)])
def test_declared_rectangular_matrix_gets_an_update_with_equal_singular_values(shape):
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32)
    gradient = [Declared(matrix), np.ones(1, np.float32)]
    transformation = scale_by_whitening()
    updates = jax.jit(lambda x: transformation.update(x, transformation.init(x))[0])(gradient)
    singular_values = np.linalg.svd(updates[0].weight, compute_uv=False)
    # Three equal singular values s give a root mean square of s·√(3/18), which must be 0.2.
    assert_allclose(singular_values, 0.2 * np.sqrt(6), rtol=1e-2)


def test_only_declaring_modules_are_rescaled():
    mlp, x = make_mlp(3, 4, 2), np.ones(3, np.float32)
    scaled = scale_network_outputs([mlp, Declared(np.ones(1)), Undeclared(np.ones(1))], 2.0)
    assert_allclose(scaled[0](x), 2 * mlp(x), rtol=1e-6)
    assert jax.tree.leaves(scaled[1:]) == [2, 1]


def test_only_declaring_modules_lose_their_input_weights():
    tree = [Declared(np.ones((2, 1))), Undeclared(np.ones((2, 1)))]
    zeroed = zero_input_weights(tree, np.array([False, True]))
    assert_array_equal(np.hstack(jax.tree.leaves(zeroed)), [[1, 1], [0, 1]])
