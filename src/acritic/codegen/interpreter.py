"""The jaxpr interpreter that `partial_eval` and `lowering` share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from acritic.codegen.primitives import CALL_PRIMITIVES


def interpret_jaxpr(
    jaxpr: Any,
    arguments: Sequence[Any],
    apply_equation: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    wrap_constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Evaluate `jaxpr` on values of any type, and inline the functions that it calls.

    Args:
        jaxpr: An open or closed jaxpr.
        arguments: A value for each of its input variables.
        apply_equation: Returns an equation's results, given the equation and its operands. It is
            not called for an equation without results, such as a debug print or an assertion.
        wrap_constant: Converts a literal or a captured array to the type of the other values.

    Returns:
        A value for each output variable of `jaxpr`.
    """
    constants = [wrap_constant(value) for value in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read_atom(atom: Any) -> Any:
        dtype = getattr(atom.aval, "dtype", None)
        if isinstance(atom, Literal):
            return wrap_constant(np.asarray(atom.val, dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        if not equation.outvars:
            continue
        operands = [read_atom(atom) for atom in equation.invars]
        results: Sequence[Any]
        if equation.primitive.name in CALL_PRIMITIVES:
            callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = interpret_jaxpr(callee, operands, apply_equation, wrap_constant)
        else:
            results = apply_equation(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def evaluate_equation(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply the primitive of `equation` to `operands` in JAX, and return its results as a list."""
    results = equation.primitive.bind(*operands, **equation.params)
    return list(results) if equation.primitive.multiple_results else [results]
