"""Optional methods by which a network declares its structure to the code that trains it.

A module opts in by defining the method on its class, wherever it sits in an actor or a critic.
The outermost module that defines a method answers for everything inside it.

    mark_hidden_matrices(self)              which arrays the "whitened" optimiser whitens
    with_scaled_outputs(self, factor)       how PopArt multiplies the outputs by `factor`
    with_zero_input_weights(self, unused)   how `start_from` disconnects the `unused` inputs

`acritic.networks.layers.MLP` defines all three, and documents their arguments and results.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from acritic.types import PyTree


def find_hidden_matrices(tree: PyTree) -> list[bool]:
    """Return, for each leaf of `tree`, whether it is a matrix to whiten.

    In a module without `mark_hidden_matrices`, the square matrices count as hidden.
    """
    return jax.tree.leaves(_map_hook(tree, "mark_hidden_matrices", default_fn=is_square_matrix))


def scale_network_outputs(tree: PyTree, factor: Array) -> PyTree:
    """Return `tree` with the outputs of each module that supports it multiplied by `factor`."""
    return _map_hook(tree, "with_scaled_outputs", factor)


def zero_input_weights(tree: PyTree, unused: np.ndarray) -> PyTree:
    """Return `tree` with no weights from the `unused` features, in each module that supports it.

    Args:
        tree: Any pytree that contains networks.
        unused: A boolean for each observation feature, true for those to disconnect.
    """
    return _map_hook(tree, "with_zero_input_weights", unused)


def is_square_matrix(array: Array) -> bool:
    """Return whether `array` is a square matrix larger than 1×1."""
    return array.ndim == 2 and array.shape[0] == array.shape[1] > 1


def _map_hook(
    tree: PyTree, method_name: str, *arguments: PyTree, default_fn: Callable = lambda leaf: leaf
) -> PyTree:
    """Call `method_name` on each outermost node that has it, and `default_fn` on other leaves."""

    def has_hook(node: PyTree) -> bool:
        # Look at the class, because a `PartitionedModule` instance forwards unknown attributes.
        return hasattr(type(node), method_name)

    def call_hook(node: PyTree) -> PyTree:
        return getattr(node, method_name)(*arguments) if has_hook(node) else default_fn(node)

    return jax.tree.map(call_hook, tree, is_leaf=has_hook)
