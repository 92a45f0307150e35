"""Split a JAX function so that the part which depends on the observation runs in NumPy.

A call into JAX takes longer than a small network's arithmetic. So JAX precomputes, for many steps
at once, every value that depends only on the weights or on the step number, such as random draws.
The rest of the jaxpr is translated to NumPy code, so no network is implemented twice.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.codegen.interpreter import evaluate_equation, interpret_jaxpr
from acritic.codegen.numpy_rules import IDENTITY, translate_equation
from acritic.codegen.numpy_runtime import ConstantSlot, NumpySource
from acritic.codegen.primitives import ELEMENTWISE_RULES
from acritic.types import PyTree

# NumPy is faster on operands of equal shape, so constants are broadcast in advance up to this size.
MAX_BROADCAST_SIZE = 2048


class StagedFunction(NamedTuple):
    """The two parts of a function that `stage_function` has split.

    Attributes:
        compute_constants: The JAX part. It takes the weights and a vector of step numbers, and
            returns the argument of `NumpyFunction.load_constants`.
        source: The NumPy part, which returns the leaves of the function's result.
        output_structure: The tree definition of that result.
    """

    compute_constants: Callable[..., dict[str, Array]]
    source: NumpySource
    output_structure: PyTree


@dataclasses.dataclass(eq=False)
class _KnownValue:
    """A value that JAX precomputes."""

    array: Any
    depends_on_step: bool = False


@dataclasses.dataclass(eq=False)
class _UnknownValue:
    """A value that NumPy computes, or without `operands`, a parameter of the generated function."""

    expression: str | None  # None if the primitive has no NumPy rule
    operands: Sequence["_KnownValue | _UnknownValue"] = ()


_Value = _KnownValue | _UnknownValue


class _UntranslatableError(Exception):
    """The function's result depends on a value that the generated code can't compute."""


def stage_function(
    function: Callable, weights: PyTree, step_count: int, *arguments: PyTree
) -> StagedFunction | None:
    """Split `function(weights, step, *arguments)` into a JAX part and a NumPy part.

    Args:
        function: A traceable function, in which `step` is an int32 scalar.
        weights: A pytree with the shapes of the weights.
        step_count: The number of steps whose constants are computed in one call.
        *arguments: Pytrees with the shapes of the arguments that change at every step.

    Returns:
        The two parts, or None if NumPy lacks a required primitive or would be slower than JAX.
    """
    step_shape = jax.ShapeDtypeStruct((), np.int32)
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(weights, step_shape, *arguments)
    parameters = [f"x{index}" for index in range(len(jax.tree.leaves(arguments)))]
    sources: list[NumpySource] = []

    def trace_constants(weights: PyTree, step: Array, depends_on_step: bool) -> list[Array]:
        """Append the generated code to `sources`, and return one kind of its constants."""
        inputs: list[_Value] = [_KnownValue(leaf) for leaf in jax.tree.leaves(weights)]
        inputs.append(_KnownValue(step, depends_on_step=True))
        inputs += map(_UnknownValue, parameters)
        outputs = interpret_jaxpr(jaxpr, inputs, _apply_equation, _KnownValue)
        builder = _SourceBuilder()
        result_names = [builder.emit_value(output) for output in outputs]
        sources.append(builder.build_source(parameters, result_names, step_count))
        return [each.array for each in builder.constants if each.depends_on_step == depends_on_step]

    def compute_constants(weights: PyTree, steps: Array) -> dict[str, Array]:
        per_step = jax.vmap(lambda step: trace_constants(weights, step, True))(steps)
        shared = trace_constants(weights, steps[0], False)
        by_dtype: dict[str, list[Array]] = {}
        for array in shared + per_step:
            by_dtype.setdefault(array.dtype.name, []).append(jnp.ravel(array))
        return {dtype: jnp.concatenate(arrays) for dtype, arrays in by_dtype.items()}

    try:
        jax.eval_shape(
            lambda weights, step: trace_constants(weights, step, False), weights, step_shape
        )
    except _UntranslatableError:
        return None
    return StagedFunction(compute_constants, sources[0], jax.tree.structure(result))


def _apply_equation(equation: Any, operands: list[Any]) -> list[_Value]:
    if all(isinstance(operand, _KnownValue) for operand in operands):
        depends_on_step = any(operand.depends_on_step for operand in operands)
        results = evaluate_equation(equation, [operand.array for operand in operands])
        return [_KnownValue(result, depends_on_step) for result in results]
    name, shape = equation.primitive.name, equation.outvars[0].aval.shape
    if (name in ELEMENTWISE_RULES or name == "select_n") and math.prod(shape) <= MAX_BROADCAST_SIZE:
        operands = [_broadcast_if_known(operand, shape) for operand in operands]
    # A missing rule is reported later, and only if the function's result depends on its value.
    return [
        operands[0] if expression == IDENTITY else _UnknownValue(expression, operands)
        for expression in translate_equation(equation)
    ]


def _broadcast_if_known(value: _Value, shape: tuple[int, ...]) -> _Value:
    if isinstance(value, _KnownValue):
        return _KnownValue(jnp.broadcast_to(value.array, shape), value.depends_on_step)
    return value


class _SourceBuilder:
    """Collects the statements and constants that the results depend on."""

    def __init__(self) -> None:
        self.constants: list[_KnownValue] = []
        self.statements: list[str] = []
        self.names: dict[_Value, str] = {}

    def emit_value(self, value: _Value) -> str:
        """Return the name of `value` in the generated code, and define it on its first use."""
        if value not in self.names:
            if isinstance(value, _KnownValue):
                self.names[value] = self._add_constant(value)
            else:
                self.names[value] = self._add_statement(value)
        return self.names[value]

    def _add_constant(self, value: _KnownValue) -> str:
        if not isinstance(value.array.dtype, np.dtype):  # a PRNG key
            raise _UntranslatableError
        name = f"c{len(self.constants)}"
        self.constants.append(value)
        return f"{name}[t]" if value.depends_on_step else name

    def _add_statement(self, value: _UnknownValue) -> str:
        if value.expression is None:
            raise _UntranslatableError
        if not value.operands:
            return value.expression
        # `NumpyFunction` makes NumPy's functions globals, which saves an attribute lookup per call.
        template = value.expression.replace("np.", "")
        expression = template.format(*map(self.emit_value, value.operands))
        name = f"v{len(self.statements)}"
        self.statements.append(f"{name} = {expression}")
        return name

    def build_source(
        self, parameters: list[str], result_names: list[str], step_count: int
    ) -> NumpySource:
        shared_slots, per_step_slots = [], []
        for index, constant in enumerate(self.constants):
            slot = ConstantSlot(f"c{index}", np.shape(constant.array), constant.array.dtype.name)
            if constant.depends_on_step:
                per_step_slots.append(slot._replace(shape=(step_count, *slot.shape)))
            else:
                shared_slots.append(slot)
        # A constant is returned as a copy, because `load_constants` overwrites it in place.
        results = [f"{name}.copy()" if name.startswith("c") else name for name in result_names]
        lines = [
            f"def step(t, {', '.join(parameters)}):",
            *self.statements,
            "return " + "".join(f"{result}, " for result in results),
        ]
        return NumpySource("\n    ".join(lines), (*shared_slots, *per_step_slots))
