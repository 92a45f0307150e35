"""Translate jaxpr equations to NumPy expressions, with `{0}`, `{1}`, ... for the operands."""

import itertools
import math
from typing import Any

from acritic.codegen.primitives import ELEMENTWISE_RULES, is_pure_reshape, is_row_lookup

IDENTITY = "{0}"
SUPPORTED_DTYPES = {"float32", "int32", "bool"}
MAX_MATMUL_MULTIPLICATIONS = 2**18  # above this, XLA is faster, and BLAS starts threads
REDUCTION_UFUNCS = {
    "reduce_sum": "add",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
    "reduce_and": "logical_and",
    "reduce_or": "logical_or",
}


def translate_equation(equation: Any) -> list[str | None]:
    """Return an expression for each result of `equation`, or None where there is no rule."""
    if equation.primitive.name == "split":
        offsets = [0, *itertools.accumulate(map(int, equation.params["sizes"]))]
        leading_axes = ":, " * equation.params["axis"]
        return [
            f"{{0}}[{leading_axes}{start}:{stop}]" for start, stop in itertools.pairwise(offsets)
        ]
    if len(equation.outvars) == 1:
        return [_translate_single_result(equation)]
    return [None] * len(equation.outvars)


def _translate_single_result(equation: Any) -> str | None:
    name, params = equation.primitive.name, equation.params
    x, *others = (variable.aval for variable in equation.invars)
    result = equation.outvars[0].aval
    if not {str(aval.dtype) for aval in (x, *others, result)} <= SUPPORTED_DTYPES:
        return None
    if is_pure_reshape(equation):
        return _format_reshape(x, result.shape)
    all_operands = "".join(f"{{{index}}}, " for index in range(len(equation.invars)))
    has_mixed_dtypes = any(other.dtype != x.dtype for other in others)
    match name:
        case "div" | "pow" if x.dtype != "float32" or has_mixed_dtypes:
            return None  # NumPy's result would have another dtype than JAX's
        case _ if name in ELEMENTWISE_RULES:
            return ELEMENTWISE_RULES[name].numpy
        case "convert_element_type":
            return IDENTITY if x.dtype == result.dtype else f"{{0}}.astype({result.dtype.name!r})"
        case "select_n" if x.dtype == bool and len(others) == 2:
            return "np.where({0}, {2}, {1})"
        case "integer_pow":
            return f"{{0}} ** {params['y']}"
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            expanded = _format_reshape(x, tuple(sizes.get(axis, 1) for axis in range(result.ndim)))
            return f"np.broadcast_to({expanded}, {result.shape})"
        case "transpose":
            return f"{{0}}.transpose({tuple(map(int, params['permutation']))})"
        case "slice" if not params["strides"]:
            limits = zip(params["start_indices"], params["limit_indices"], strict=True)
            return "{0}[" + ", ".join(f"{start}:{stop}" for start, stop in limits) + "]"
        case "concatenate":
            return f"np.concatenate(({all_operands}), {params['dimension']})"
        case "stack" if others:
            return f"np.stack(({all_operands}), {params['axis']})"
        case "stack":
            return _format_reshape(x, result.shape)
        case _ if name in REDUCTION_UFUNCS:
            axes = tuple(map(int, params["axes"]))
            return f"np.{REDUCTION_UFUNCS[name]}.reduce({{0}}, {axes}, {result.dtype.name!r})"
        case "argmax" | "argmin":
            return f"{{0}}.{name}({params['axes'][0]}).astype({result.dtype.name!r})"
        case "dot_general" if not has_mixed_dtypes and x.dtype == result.dtype:
            is_dot = params["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ()))
            is_small = x.size * math.prod(others[0].shape[1:]) <= MAX_MATMUL_MULTIPLICATIONS
            return "{0}.dot({1})" if is_dot and is_small and others[0].ndim <= 2 else None
        case "gather" if is_row_lookup(equation):
            return f"{{0}}.take({{1}}[..., 0], 0, mode='clip').reshape({result.shape})"
    return None


def _format_reshape(aval: Any, shape: tuple[int, ...]) -> str:
    return IDENTITY if aval.shape == shape else f"{{0}}.reshape({shape})"
