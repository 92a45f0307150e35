"""The intermediate representation of an export: a graph of operations that every backend supports.

Each node is a flat vector, computed for one observation. Because nodes have no shapes, every
reshape, transpose, slice and broadcast is the single operation `take`.

    op               inputs          attribute
    input            none            the index of one of the policy's inputs
    constant         none            the values
    take             x               the indices of the elements to read
    concat           the parts       none
    matmul           x, y            a `MatmulShape`
    convolve         image, kernel   a `ConvolutionShape`
    lookup_row       table, index    none; the table is a constant
    REDUCTION_OPS    x               the length of each consecutive segment that is reduced
    ELEMENTWISE_OPS  the operands    none; an operand of size 1 is broadcast

The functions that build nodes fold constants and drop operations that have no effect.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)

REDUCTION_OPS = {"reduce_sum", "reduce_max", "argmax"}
PREDICATE_OPS = {"eq", "lt", "le", "and", "or", "not"}
ELEMENTWISE_OPS = PREDICATE_OPS | {
    *("add", "sub", "mul", "div", "pow", "max", "min", "neg", "abs", "floor", "round"),
    *("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "select", "cast"),
}
_RIGHT_IDENTITIES = {"add": [0], "sub": [0], "mul": [1], "div": [1]}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation, whose result is a vector of `size` elements. Nodes compare by identity."""

    op: str
    inputs: tuple["Node", ...]
    size: int
    dtype: np.dtype
    attribute: Any = None

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def contiguous_range(self) -> range | None:
        """The indices of a `take` as a range, or None if they are not consecutive."""
        start = int(self.attribute[0])
        is_contiguous = np.array_equal(self.attribute, np.arange(start, start + self.size))
        return range(start, start + self.size) if is_contiguous else None


class MatmulShape(NamedTuple):
    """The sizes in the product `[batch, rows, inner] @ [batch, inner, columns]`."""

    batch: int
    rows: int
    inner: int
    columns: int

    @property
    def is_vector_product(self) -> bool:
        """Whether the left operand is one vector, as in a linear layer."""
        return self.batch == self.rows == 1


class ConvolutionShape(NamedTuple):
    """The geometry of a two-dimensional convolution."""

    image: tuple[int, int, int]  # height, width, channels
    kernel: tuple[int, int, int, int]  # height, width, channels, filters
    strides: tuple[int, int]
    padding: tuple[tuple[int, int], ...]  # (top, bottom), (left, right)


def make_input(index: int, size: int, dtype: np.dtype) -> Node:
    """Return a node that reads the policy's input number `index`."""
    return Node("input", (), size, dtype, index)


def make_constant(values: Any, dtype: Any = None) -> Node:
    """Return a node that holds `values`, flattened in row-major order."""
    flat = np.asarray(values, dtype).ravel()
    return Node("constant", (), flat.size, flat.dtype, flat)


def take_elements(node: Node, indices: Any) -> Node:
    """Return the elements of `node` at `indices`."""
    indices = np.asarray(indices, INT).ravel()
    if indices.size == 0:
        return make_constant([], node.dtype)
    if np.array_equal(indices, np.arange(node.size)):
        return node
    if node.is_constant:
        return make_constant(node.attribute[indices])
    if node.op == "take":
        return take_elements(node.inputs[0], node.attribute[indices])
    if node.op == "concat":
        # Reading from the parts directly drops any part that `indices` doesn't use.
        starts = np.cumsum([0, *(part.size for part in node.inputs)])
        part_indices = np.searchsorted(starts, indices, "right") - 1
        if (np.diff(part_indices) >= 0).all():
            parts = [
                take_elements(part, indices[part_indices == index] - starts[index])
                for index, part in enumerate(node.inputs)
            ]
            return concatenate_nodes(parts)
    return Node("take", (node,), indices.size, node.dtype, indices)


def transpose_node(node: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """Return `node.reshape(shape).transpose(axes)`, flattened."""
    return take_elements(node, np.arange(node.size).reshape(shape).transpose(axes))


def concatenate_nodes(parts: Sequence[Node]) -> Node:
    """Return the concatenation of one or more nodes of the same dtype."""
    parts = [part for part in parts if part.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(part.is_constant for part in parts):
        return make_constant(np.concatenate([part.attribute for part in parts]))
    return Node("concat", tuple(parts), sum(part.size for part in parts), parts[0].dtype)


def apply_op(op: str, *operands: Any, dtype: np.dtype | None = None) -> Node:
    """Apply an elementwise operation.

    Args:
        op: One of `ELEMENTWISE_OPS`.
        *operands: Nodes, numbers or arrays. The last node's dtype is given to those that are not
            nodes, so there must be at least one node.
        dtype: The result's dtype. The default is bool for a predicate, and else the last node's.

    Returns:
        A node with the size of the largest operand.
    """
    operand_dtype = [each for each in operands if isinstance(each, Node)][-1].dtype
    nodes = [x if isinstance(x, Node) else make_constant(x, operand_dtype) for x in operands]
    size = max(node.size for node in nodes)
    inputs = tuple(map(_reduce_to_scalar_if_uniform, nodes))
    if op == "select" and inputs[0].is_constant and inputs[0].size == 1:
        result = inputs[1] if inputs[0].attribute[0] else inputs[2]
    elif inputs[-1].is_constant and inputs[-1].attribute.tolist() == _RIGHT_IDENTITIES.get(op):
        result = inputs[0]
    else:
        if dtype is None:
            dtype = BOOL if op in PREDICATE_OPS else operand_dtype
        result = Node(op, inputs, max(node.size for node in inputs), dtype)
    return result if result.size == size else take_elements(result, np.zeros(size))


def cast_node(node: Node, dtype: np.dtype) -> Node:
    """Return `node` converted to `dtype`."""
    if node.is_constant:
        return make_constant(node.attribute.astype(dtype))
    return node if node.dtype == dtype else apply_op("cast", node, dtype=dtype)


def clip_node(node: Node, low: Any, high: Any) -> Node:
    """Return `node` clipped to the interval from `low` to `high`."""
    return apply_op("min", apply_op("max", node, low), high)


def _reduce_to_scalar_if_uniform(node: Node) -> Node:
    is_uniform = node.op in ("constant", "take") and (node.attribute == node.attribute[0]).all()
    return take_elements(node, [0]) if is_uniform else node


def sort_topologically(*outputs: Node) -> list[Node]:
    """Return the nodes that `outputs` depend on, themselves included, each after its inputs."""
    ordered: dict[Node, None] = {}
    stack = list(reversed(outputs))
    while stack:
        unvisited = [node for node in stack[-1].inputs if node not in ordered]
        if unvisited:
            stack.extend(reversed(unvisited))
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def count_uses(nodes: Sequence[Node]) -> Counter[Node]:
    """Return how often each node is an input of one of `nodes`."""
    return Counter(operand for node in nodes for operand in node.inputs)
