"""Lower a JAX function to a `graph`, so that any network of supported primitives can be exported.

During interpretation, a value is a `Node` if it depends on an input, and an array otherwise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from acritic.codegen.graph import (
    BOOL,
    INT,
    ConvolutionShape,
    MatmulShape,
    Node,
    apply_op,
    cast_node,
    clip_node,
    concatenate_nodes,
    make_constant,
    sort_topologically,
    take_elements,
    transpose_node,
)
from acritic.codegen.interpreter import evaluate_equation, interpret_jaxpr
from acritic.codegen.primitives import (
    ELEMENTWISE_RULES,
    RESHAPE_PRIMITIVES,
    is_pure_reshape,
    is_row_lookup,
)
from acritic.errors import AcriticError
from acritic.utils import jax_runtime

DATA_MOVEMENT_PRIMITIVES = RESHAPE_PRIMITIVES | {
    *("transpose", "slice", "rev", "split", "tile", "pad", "concatenate", "stack", "unstack"),
}
INDEXING_PRIMITIVES = {"gather", "dynamic_slice"}
SUPPORTED_DTYPES = {"bool", "int32", "int64", "float32", "float64"}


class _UnsupportedError(Exception):
    """The graph can't express a primitive. The message names the primitive, or its use."""


def lower_function(function: Callable, weights: Any, *inputs: Node) -> list[Node]:
    """Build the graph of `function(weights, *arrays)`, folding all that no input affects.

    Args:
        function: A traceable function. Each of its arrays has the shape `[1, node.size]`.
        weights: A pytree of arrays, which become constants.
        *inputs: The node for each array.

    Returns:
        A node for each leaf of the function's result.

    Raises:
        AcriticError: The result depends on a primitive that the graph can't express.
    """
    shapes = [jax.ShapeDtypeStruct((1, node.size), node.dtype) for node in inputs]
    with jax.default_device(jax_runtime.get_cpu_device()):
        jaxpr = jax.make_jaxpr(function)(weights, *shapes)
        values = interpret_jaxpr(jaxpr, [*jax.tree.leaves(weights), *inputs], _apply_equation)
    outputs = list(map(_to_node, values, jaxpr.out_avals))
    nodes = sort_topologically(*outputs)
    if unsupported := sorted({node.attribute for node in nodes if node.op == "unsupported"}):
        raise AcriticError(
            f"The policy's network uses JAX's {' and '.join(unsupported)}, which can't be "
            "exported. Build it from linear layers, elementwise functions and normalisation, or "
            "deploy it with acritic.load."
        )
    return outputs


def _apply_equation(equation: Any, operands: list[Any]) -> list[Any]:
    """Lower `equation`, and convert constant results to arrays so that JAX can fold their uses."""
    results = _lower_equation(equation, operands)
    for index, (result, variable) in enumerate(zip(results, equation.outvars, strict=True)):
        if isinstance(result, Node) and result.is_constant:
            aval = variable.aval
            results[index] = result.attribute.astype(aval.dtype).reshape(aval.shape)
    return results


def _lower_equation(equation: Any, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    input_avals = [variable.aval for variable in equation.invars]
    output_avals = [variable.aval for variable in equation.outvars]
    if name == "cond" and None in (platforms := equation.params.get("branches_platforms", ())):
        default_branch = equation.params["branches"][platforms.index(None)]
        return interpret_jaxpr(default_branch, operands[1:], _apply_equation)
    if name == "platform_index":
        return [np.int32(0)]
    if is_pure_reshape(equation):
        x = operands[0]
        return [x if isinstance(x, Node) else x.reshape(output_avals[0].shape)]
    node_operands = tuple(operand for operand in operands if isinstance(operand, Node))
    if not node_operands:
        return _evaluate_to_numpy(equation, operands)
    try:
        for aval in *input_avals, *output_avals:
            if str(aval.dtype) not in SUPPORTED_DTYPES:
                raise _UnsupportedError(f"dtype {aval.dtype}")
        nodes = list(map(_to_node, operands, input_avals))
        if name in DATA_MOVEMENT_PRIMITIVES:
            return _lower_data_movement(equation, nodes)
        if name in INDEXING_PRIMITIVES and all(node.is_constant for node in nodes[1:]):
            return _lower_data_movement(equation, nodes[:1], *operands[1:])
        return [_lower_computation(equation, nodes)]
    except _UnsupportedError as error:
        # `lower_function` raises only if an output depends on this node. The greedy action doesn't
        # depend on the standard deviation, for example, so that may use any primitive.
        return [
            Node("unsupported", node_operands, aval.size, _get_node_dtype(aval), str(error))
            for aval in output_avals
        ]


def _lower_computation(equation: Any, nodes: list[Node]) -> Node:
    name, params = equation.primitive.name, equation.params
    shapes = [variable.aval.shape for variable in equation.invars]
    result = equation.outvars[0].aval
    x = nodes[0]
    if x.dtype == INT and name in ("div", "pow", "and", "or", "not"):
        raise _UnsupportedError(f"{name} on integers")
    match name:
        case _ if name in ELEMENTWISE_RULES:
            # JAX's elementwise primitives broadcast axes of length 1.
            operands = [
                take_elements(
                    node, np.broadcast_to(np.arange(node.size).reshape(shape), result.shape)
                )
                for node, shape in zip(nodes, shapes, strict=True)
            ]
            decompose = ELEMENTWISE_RULES[name].decompose
            return decompose(*operands) if decompose else apply_op(name, *operands)
        case "convert_element_type":
            return cast_node(x, _get_node_dtype(result))
        case "select_n" if x.dtype == BOOL and len(nodes) == 3:
            return apply_op("select", x, nodes[2], nodes[1])
        case "integer_pow" if params["y"] != 0:
            power = functools.reduce(functools.partial(apply_op, "mul"), [x] * abs(params["y"]))
            return power if params["y"] > 0 else apply_op("div", 1, power)
        case "reduce_sum" | "reduce_max" | "reduce_min" | "argmax" | "argmin" if x.dtype != BOOL:
            return _lower_reduction(name, x, shapes[0], params["axes"], result.size)
        case "dot_general":
            nodes = [cast_node(node, _get_node_dtype(result)) for node in nodes]
            return _lower_dot_general(nodes, shapes, params["dimension_numbers"])
        case "gather" if x.is_constant and nodes[1].size == 1 and is_row_lookup(equation):
            row_index = clip_node(nodes[1], 0, shapes[0][0] - 1)
            return Node("lookup_row", (x, row_index), result.size, x.dtype)
        case "conv_general_dilated" if nodes[1].is_constant and _is_plain_convolution(equation):
            padding = tuple((int(before), int(after)) for before, after in params["padding"])
            geometry = ConvolutionShape(shapes[0][1:], shapes[1], params["window_strides"], padding)
            return Node("convolve", tuple(nodes), result.size, x.dtype, geometry)
    raise _UnsupportedError(name)


def _lower_data_movement(equation: Any, nodes: list[Node], *index_operands: Any) -> list[Node]:
    """Lower a primitive that only rearranges `nodes`, by applying it to their elements' indices."""
    ends = np.cumsum([node.size for node in nodes])
    element_indices = [
        np.arange(end - node.size, end, dtype=np.int32).reshape(variable.aval.shape)
        for node, end, variable in zip(nodes, ends, equation.invars, strict=False)
    ]
    if equation.params.get("fill_value") is not None:
        equation = equation.replace(params=equation.params | {"fill_value": -1})
    results = _evaluate_to_numpy(equation, [*element_indices, *index_operands])
    if any((indices < 0).any() for indices in results):
        raise _UnsupportedError(f"{equation.primitive.name} out of bounds")
    return [take_elements(concatenate_nodes(nodes), indices) for indices in results]


def _lower_reduction(name: str, x: Node, shape: tuple, axes: tuple, result_size: int) -> Node:
    """Move `axes` last and reduce each segment. A minimum is the negated maximum of `-x`."""
    segments = transpose_node(x, shape, [*_list_other_axes(shape, axes), *axes])
    segment_length = x.size // result_size
    if name in ("reduce_min", "argmin"):
        segments = apply_op("neg", segments)
    if name in ("argmax", "argmin"):
        return Node("argmax", (segments,), result_size, INT, segment_length)
    op = "reduce_sum" if name == "reduce_sum" else "reduce_max"
    result = Node(op, (segments,), result_size, x.dtype, segment_length)
    return apply_op("neg", result) if name == "reduce_min" else result


class _DotOperand(NamedTuple):
    node: Node
    shape: tuple[int, ...]
    contracted_axes: Sequence[int]
    batch_axes: Sequence[int]

    @property
    def free_axes(self) -> list[int]:
        return _list_other_axes(self.shape, [*self.batch_axes, *self.contracted_axes])


def _lower_dot_general(nodes: list[Node], shapes: list[tuple], dimension_numbers: Any) -> Node:
    left, right = map(_DotOperand, nodes, shapes, *dimension_numbers)
    is_swapped = left.node.is_constant  # inference runtimes expect the weights on the right
    if is_swapped:
        left, right = right, left
    left_axes = left.batch_axes, left.free_axes, left.contracted_axes
    right_axes = right.batch_axes, right.contracted_axes, right.free_axes
    x = transpose_node(left.node, left.shape, [axis for axes in left_axes for axis in axes])
    y = transpose_node(right.node, right.shape, [axis for axes in right_axes for axis in axes])
    batch, rows, inner = (math.prod(left.shape[axis] for axis in axes) for axes in left_axes)
    shape = MatmulShape(batch, rows, inner, columns=y.size // (batch * inner))
    if shape.is_vector_product and y.is_constant:
        # Drop the weights of inputs that are always zero, such as the critic-only features.
        used = np.flatnonzero(~_find_constant_zeros(x))
        if 0 < len(used) < inner:
            x = take_elements(x, used)
            y = make_constant(y.attribute.reshape(inner, -1)[used])
            shape = shape._replace(inner=len(used))
    product = Node("matmul", (x, y), batch * rows * shape.columns, x.dtype, shape)
    if is_swapped:
        return transpose_node(product, (batch, rows, shape.columns), (0, 2, 1))
    return product


def _find_constant_zeros(node: Node) -> np.ndarray:
    """Return a Boolean mask of the elements of `node` that are zero for every input."""
    if node.op == "concat":
        return np.concatenate([_find_constant_zeros(part) for part in node.inputs])
    return node.attribute == 0 if node.is_constant else np.zeros(node.size, bool)


def _is_plain_convolution(equation: Any) -> bool:
    """Return whether it convolves one channels-last image, without cropping, dilation or groups."""
    params = equation.params
    layout = tuple(map(tuple, params["dimension_numbers"]))
    is_channels_last = layout == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    batch_size = equation.invars[0].aval.shape[0]
    dilations = *params["lhs_dilation"], *params["rhs_dilation"]
    factors = {batch_size, params["feature_group_count"], *dilations}
    return is_channels_last and factors == {1} and np.min(params["padding"]) >= 0


def _evaluate_to_numpy(equation: Any, operands: list[Any]) -> list[Any]:
    results = evaluate_equation(equation, operands)
    return [np.asarray(x) if str(x.dtype) in SUPPORTED_DTYPES else x for x in results]


def _list_other_axes(shape: tuple, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def _to_node(value: Any, aval: Any) -> Node:
    return value if isinstance(value, Node) else make_constant(value, _get_node_dtype(aval))


def _get_node_dtype(aval: Any) -> np.dtype:
    """Return the dtype of `aval` in the graph, where every integer is an int64."""
    return INT if str(aval.dtype) == "int32" else aval.dtype
