"""Each row of the primitive table computes what the JAX primitive of that name does."""

import jax
import numpy as np
from jax import lax
from scipy.special import erf

from acritic.codegen.graph import ELEMENTWISE_OPS
from acritic.codegen.primitives import ELEMENTWISE_RULES

X, Y = np.float32([0.25, 1.5, 2]), np.float32([3, 1.5, -1])
FLAGS = np.array([True, True, False]), np.array([True, False, False])
OPERANDS = {
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "max", "min"], (X, Y)),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], (X, Y)),
    **dict.fromkeys(["abs", "sign", "floor", "neg"], (Y,)),
    **dict.fromkeys(["and", "or"], FLAGS),
    "not": FLAGS[:1],
    "clamp": (X, Y, X + 1),
    "is_finite": (np.float32([1, np.inf, np.nan]),),
}


def get_lax_function(name):
    return getattr(lax, f"bitwise_{name}" if name in ("and", "or", "not") else name)


def test_numpy_expressions_agree_with_jax():
    operands = {name: OPERANDS.get(name, (X,)) for name in ELEMENTWISE_RULES}

    def apply_primitives(operands):
        return {name: get_lax_function(name)(*arrays) for name, arrays in operands.items()}

    expected = jax.jit(apply_primitives)(operands)
    for name, rule in ELEMENTWISE_RULES.items():
        if rule.numpy:
            expression = rule.numpy.format("x[0]", "x[1]", "x[2]")
            actual = eval(expression, {"np": np, "erf": erf, "x": operands[name]})
            assert actual.dtype == expected[name].dtype, name
            np.testing.assert_allclose(actual, expected[name], rtol=1e-5, err_msg=name)


def test_each_primitive_is_either_a_graph_operation_or_decomposed():
    for name, rule in ELEMENTWISE_RULES.items():
        assert (name in ELEMENTWISE_OPS) == (rule.decompose is None), name
