"""Equinox modules as pytrees of arrays alone.

An ordinary module has functions and Python scalars among its leaves, such as the activation of an
`eqx.nn.MLP`. Those can't be differentiated, carried through a loop or stored.
"""

from collections.abc import Callable
from numbers import Number
from typing import Any, Self

import equinox as eqx
import jax

from acritic.errors import AcriticError
from acritic.types import PyTree


class PartitionedModule(eqx.Module):
    """A proxy for a module whose non-array leaves are static. It forwards calls and attributes."""

    weights: PyTree
    static_leaves: tuple = eqx.field(static=True)

    @classmethod
    def from_module(cls, module: PyTree) -> Self:
        """Return the proxy for `module`, whose arrays become `weights`."""
        weights, static = eqx.partition(module, eqx.is_array)
        return cls(weights, tuple(jax.tree.leaves(static, is_leaf=_is_none)))

    def combine_leaves(self) -> PyTree:
        """Return the original module, with the current `weights`."""
        # The treedef is recomputed, because those of Equinox modules don't survive pickling.
        structure = jax.tree.structure(self.weights, is_leaf=_is_none)
        return eqx.combine(self.weights, jax.tree.unflatten(structure, self.static_leaves))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.combine_leaves()(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        # Pickling and unflattening look up attributes before the fields are set.
        if name.startswith("__") or "static_leaves" not in vars(self):
            raise AttributeError(name)
        return getattr(self.combine_leaves(), name)


def partition_modules(tree: PyTree, is_dynamic: Callable[[Any], bool] = eqx.is_array) -> PyTree:
    """Replace each innermost module that has a static leaf with a `PartitionedModule`.

    A leaf is static if `is_dynamic(leaf)` is false. All other nodes of `tree` keep their types.
    """

    def partition_module(node: PyTree) -> PyTree:
        if not _is_module(node):
            return node
        children, structure = eqx.tree_flatten_one_level(node)
        module = jax.tree.unflatten(structure, partition_modules(children, is_dynamic))
        if all(map(is_dynamic, jax.tree.leaves(module))):
            return module
        return PartitionedModule.from_module(module)

    return jax.tree.map(partition_module, tree, is_leaf=_is_module)


def partition_network(network: PyTree) -> PyTree:
    """Return `network` with only differentiable leaves, partitioning its modules if necessary.

    If all its leaves are arrays or Python floats, it is returned unchanged, and the floats are
    trained and stored. Otherwise every leaf that isn't an array becomes a constant.
    """
    if all(eqx.is_array(leaf) or isinstance(leaf, float) for leaf in jax.tree.leaves(network)):
        return network
    return partition_modules(network)


def partition_state(state: PyTree) -> PyTree:
    """Like `partition_modules`, except that Python numbers stay dynamic, as a counter must."""
    return partition_modules(state, lambda leaf: eqx.is_array(leaf) or isinstance(leaf, Number))


def check_differentiable(network: PyTree) -> None:
    """Raise an `AcriticError` that names the first leaf of `network` that isn't a float."""
    for path, leaf in jax.tree.leaves_with_path(network):
        if not (eqx.is_inexact_array(leaf) or isinstance(leaf, float)):
            name = jax.tree_util.keystr(path)
            type_name = leaf.dtype if eqx.is_array(leaf) else type(leaf).__name__
            raise AcriticError(
                f"A network's arrays must all be floats, but network{name} has type {type_name}. "
                "Keep integers and functions as Python values in the fields of an eqx.Module."
            )


def _is_module(node: PyTree) -> bool:
    return isinstance(node, eqx.Module)


def _is_none(node: PyTree) -> bool:
    return node is None
