"""Conversion between pytrees and the flat dicts of named arrays that safetensors stores."""

from typing import Any, TypeVar

import jax
import numpy as np

from acritic.storage.migrations import Arrays

Tree = TypeVar("Tree")


def to_arrays(tree: Any) -> Arrays:
    """Return a NumPy copy of each leaf of `tree`, named by its path, as in "actor.layers.0.bias".

    A PRNG key is stored as its raw data.
    """
    leaves = jax.tree.leaves_with_path(tree)
    return {_format_path(path): np.array(_unwrap_prng_key(leaf)) for path, leaf in leaves}


def from_arrays(template: Tree, arrays: Arrays) -> Tree:
    """Return a pytree with the structure of `template` and the values of `arrays`.

    Args:
        template: A pytree of arrays or `jax.ShapeDtypeStruct`s.
        arrays: The result of `to_arrays`. Entries that `template` lacks are ignored.

    Raises:
        KeyError: If `arrays` lacks a leaf of `template`.
        ValueError: If an array's shape or dtype differs from that of its leaf.
    """

    def restore_leaf(path: tuple, leaf: Any) -> Any:
        array = arrays[_format_path(path)]
        if is_prng_key(leaf):
            key_data = restore_leaf(path, jax.random.key_data(leaf))
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(leaf))
        if (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"{_format_path(path)} is {array.dtype}{list(array.shape)}, "
                f"where {leaf.dtype}{list(leaf.shape)} is expected"
            )
        return array

    return jax.tree.map_with_path(restore_leaf, template)


def stack_shapes(tree: Tree, count: int) -> Tree:
    """Return the `jax.ShapeDtypeStruct`s of `tree` with a new leading axis of length `count`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), tree)


def count_bytes(tree: Any) -> int:
    """Return the total size in bytes of the arrays or `jax.ShapeDtypeStruct`s in `tree`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_prng_key(leaf: Any) -> bool:
    """Return whether `leaf` is an array of typed JAX PRNG keys."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_prng_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_prng_key(leaf) else leaf


def _format_path(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
