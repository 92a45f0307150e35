"""Packing the small leaves of a pytree into one array for each dtype."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from acritic.engines.host.pytree_packing import PytreePacker


def test_packed_tree_round_trips_through_numpy_and_a_compiled_function():
    floats = np.arange(5000, dtype=np.float32)
    tree = {"a": floats[:6].reshape(2, 3), "b": np.int32(2**31 - 1), "c": floats, "d": floats[7]}
    packer = PytreePacker(tree)
    packed = packer.pack_tree(tree, np)
    repacked = jax.jit(lambda arrays: packer.pack_tree(packer.unpack_tree(arrays), jnp))(packed)
    assert [array.size for array in packed] == [7, 1, 5000]
    for name, leaf in packer.unpack_tree(list(map(np.array, repacked))).items():
        assert_array_equal(leaf, tree[name], strict=True)
