"""The table of JAX primitives that can be translated to NumPy code or to graph operations.

A primitive whose translation depends on its shapes and parameters, such as `dot_general`, has a
rule in `numpy_rules` and in `lowering` instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from acritic.codegen.graph import Node, apply_op, cast_node, clip_node


class ElementwiseRule(NamedTuple):
    """The translations of one elementwise primitive.

    Attributes:
        numpy: A NumPy expression with `{0}`, `{1}`, ... for the operands, or None if there is none.
        decompose: Builds the primitive from graph operations. It is None if the graph has an
            operation of the same name.
    """

    numpy: str | None
    decompose: Callable[..., Node] | None = None


def _decompose_logistic(x: Node) -> Node:
    return apply_op("div", 1, apply_op("add", apply_op("exp", apply_op("neg", x)), 1))


def _decompose_sign(x: Node) -> Node:
    is_positive = cast_node(apply_op("lt", 0, x), x.dtype)
    is_negative = cast_node(apply_op("lt", x, 0), x.dtype)
    return apply_op("sub", is_positive, is_negative)


ELEMENTWISE_RULES = {
    "add": ElementwiseRule("{0} + {1}"),
    "sub": ElementwiseRule("{0} - {1}"),
    "mul": ElementwiseRule("{0} * {1}"),
    "div": ElementwiseRule("{0} / {1}"),
    "pow": ElementwiseRule("{0} ** {1}"),
    "neg": ElementwiseRule("-{0}"),
    "eq": ElementwiseRule("{0} == {1}"),
    "lt": ElementwiseRule("{0} < {1}"),
    "le": ElementwiseRule("{0} <= {1}"),
    "and": ElementwiseRule("{0} & {1}"),
    "or": ElementwiseRule("{0} | {1}"),
    "not": ElementwiseRule("~{0}"),
    "max": ElementwiseRule("np.maximum({0}, {1})"),
    "min": ElementwiseRule("np.minimum({0}, {1})"),
    "abs": ElementwiseRule("np.abs({0})"),
    "floor": ElementwiseRule("np.floor({0})"),
    "exp": ElementwiseRule("np.exp({0})"),
    "log": ElementwiseRule("np.log({0})"),
    "sqrt": ElementwiseRule("np.sqrt({0})"),
    "tanh": ElementwiseRule("np.tanh({0})"),
    "sin": ElementwiseRule("np.sin({0})"),
    "cos": ElementwiseRule("np.cos({0})"),
    "erf": ElementwiseRule("erf({0})"),  # NumPy has no erf, so the generated code must define it
    "ne": ElementwiseRule("{0} != {1}", lambda x, y: apply_op("not", apply_op("eq", x, y))),
    "gt": ElementwiseRule("{0} > {1}", lambda x, y: apply_op("lt", y, x)),
    "ge": ElementwiseRule("{0} >= {1}", lambda x, y: apply_op("le", y, x)),
    "square": ElementwiseRule("np.square({0})", lambda x: apply_op("mul", x, x)),
    "rsqrt": ElementwiseRule("1 / np.sqrt({0})", lambda x: apply_op("div", 1, apply_op("sqrt", x))),
    "log1p": ElementwiseRule("np.log1p({0})", lambda x: apply_op("log", apply_op("add", x, 1))),
    "expm1": ElementwiseRule("np.expm1({0})", lambda x: apply_op("sub", apply_op("exp", x), 1)),
    "erfc": ElementwiseRule(None, lambda x: apply_op("sub", 1, apply_op("erf", x))),
    "logistic": ElementwiseRule("1 / (1 + np.exp(-{0}))", _decompose_logistic),
    "sign": ElementwiseRule("np.sign({0})", _decompose_sign),
    "is_finite": ElementwiseRule(
        "np.isfinite({0})", lambda x: apply_op("lt", apply_op("abs", x), np.inf)
    ),
    "clamp": ElementwiseRule(
        "np.minimum(np.maximum({1}, {0}), {2})", lambda low, x, high: clip_node(x, low, high)
    ),
}

CALL_PRIMITIVES = {
    *("jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call"),
}
IDENTITY_PRIMITIVES = {"copy", "stop_gradient", "name"}
RESHAPE_PRIMITIVES = {"reshape", "squeeze", "broadcast_in_dim"}


def is_pure_reshape(equation: Any) -> bool:
    """Return whether `equation` keeps the elements of its operand, in row-major order."""
    name = equation.primitive.name
    if name not in IDENTITY_PRIMITIVES and name not in RESHAPE_PRIMITIVES:
        return False
    if name == "reshape" and equation.params["dimensions"]:  # it transposes first
        return False
    return equation.invars[0].aval.size == equation.outvars[0].aval.size


def is_row_lookup(equation: Any) -> bool:
    """Return whether the `gather` in `equation` selects whole rows along the first axis."""
    table_shape = equation.invars[0].aval.shape
    is_whole_row = tuple(equation.params["slice_sizes"]) == (1, *table_shape[1:])
    return is_whole_row and equation.params["dimension_numbers"].start_index_map == (0,)
