"""Packing of a pytree into few arrays, since each argument of a jitted call costs about 1 µs."""

import itertools
from types import ModuleType

import jax
import numpy as np

from acritic.types import PyTree

MAX_PACKED_LEAF_SIZE = 4096  # Copying a leaf with more elements costs more than passing it.


class PytreePacker:
    """Packs a pytree as one vector of its small float32 leaves, followed by each other leaf.

    Args:
        shapes: A pytree with the structure, shapes and dtypes of the trees to pack.
    """

    def __init__(self, shapes: PyTree) -> None:
        self._shapes = jax.tree.leaves(shapes)
        self._treedef: PyTree = jax.tree.structure(shapes)
        self._packed_indices: list[int] = []
        self._separate_indices: list[int] = []
        for index, leaf in enumerate(self._shapes):
            if leaf.dtype == np.float32 and leaf.size <= MAX_PACKED_LEAF_SIZE:
                self._packed_indices.append(index)
            else:
                self._separate_indices.append(index)
        sizes = (self._shapes[index].size for index in self._packed_indices)
        self._bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

    def pack_tree(self, tree: PyTree, xp: ModuleType) -> list[PyTree]:
        """Pack `tree` with `xp`, which is `numpy` or `jax.numpy`. A separate leaf may be None."""
        leaves = self._treedef.flatten_up_to(tree)
        vector = xp.concatenate([xp.asarray(leaves[i]).ravel() for i in self._packed_indices])
        return [vector, *(leaves[i] for i in self._separate_indices)]

    def unpack_tree(self, arrays: list[PyTree]) -> PyTree:
        """Return the tree that `pack_tree` packed into `arrays`."""
        vector, *separate_leaves = arrays
        leaves = dict(zip(self._separate_indices, separate_leaves, strict=True))
        for index, (start, stop) in zip(self._packed_indices, self._bounds, strict=True):
            leaves[index] = vector[start:stop].reshape(self._shapes[index].shape)
        return jax.tree.unflatten(self._treedef, [leaves[index] for index in range(len(leaves))])
