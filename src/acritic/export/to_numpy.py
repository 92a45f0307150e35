"""The NumPy backend, which renders a policy as one Python file that imports only NumPy."""

import ast
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from acritic.codegen.graph import REDUCTION_OPS, Node, count_uses, sort_topologically
from acritic.codegen.primitives import ELEMENTWISE_RULES
from acritic.export.deterministic_policy import DeterministicPolicy
from acritic.export.policy_graph import (
    build_mask_check,
    build_policy_graph,
    format_subscript,
    get_category_limits,
    to_builtin_keys,
)
from acritic.export.sample_inputs import SampleInputs
from acritic.spaces.actions import ActionPart
from acritic.spaces.observations import ObservationLeaf

MAX_INLINE_LENGTH = 50  # characters; a longer expression is assigned to a variable
NUMBERS_PER_LINE = 6

# The header holds the user's text, so it starts after line 2: Python reads an encoding
# declaration from the first two lines.
FILE_TEMPLATE = '''\
"""A policy exported by acritic. It needs only NumPy: `{usage}`."""

{header}

import numpy as np


@np.errstate(over="ignore")  # 1 / (1 + exp(-x)) has the correct limit when exp overflows
def act({parameters}):
    """Return the action for one observation, passed as the environment returns it.{state_doc}"""
{body}
{helpers}

def _read_input(value, shape, first=None, last=None, dtype=np.float32):
    """Validate and flatten an array of real numbers, or of categories from `first` to `last`."""
    array = np.asarray(value)
    if array.shape != shape and not array.size == np.prod(shape) == 1:
        raise ValueError(f"The observation has shape {{array.shape}}, expected {{shape}}.")
    if first is None:
        array = array.astype(dtype).ravel()
        if not np.isfinite(array).all():
            raise ValueError(f"The observation {{value}} is not finite.")
        return array
    array = array.ravel()
    if not ((array >= first) & (array <= last) & (array % 1 == 0)).all():
        raise ValueError(f"The observation {{value}} must be integers from {{first}} to {{last}}.")
    return array.astype(np.int64)


def _array(dtype, shape, text):
    return np.array(text.split()).astype(dtype).reshape(shape)

{constants}'''
STATE_DOC = """

    The next state is returned too. Pass it to the next call, and None at the start of an episode.
    """
# Each helper is included only if the graph has the operation that is its key.
HELPERS = {
    "erf": """

def erf(x):
    import math

    return np.array([math.erf(value) for value in x], x.dtype)
""",
    "convolve": '''

def _convolve(image, kernel, stride_y, stride_x):
    """Convolve a [height, width, channels] image with a kernel whose last axis is the filter."""
    windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape[:3])
    return np.tensordot(windows[::stride_y, ::stride_x, 0], kernel, 3).ravel()
''',
}


def render(policy: DeterministicPolicy) -> bytes:
    """Return a Python module that defines `act`. See `ExportBackend`."""
    outputs = build_policy_graph(policy)
    is_mask_valid = build_mask_check(policy)
    nodes = sort_topologically(is_mask_valid, *outputs)
    emitter = _NumpyEmitter(policy.inputs, nodes, outputs)
    results = list(map(emitter.format_output, outputs, policy.outputs))
    lines = list(emitter.statements)
    if policy.spec.mask_components:
        lines.append(f"if not {emitter.format_vector(is_mask_valid)}[0]:")
        lines.append('    raise ValueError("The action mask allows no action.")')
    action = policy.codec.actions.nest_values(map(_SourceText, results), to_builtin_keys)
    lines.append(f"return {action!a}")
    parameters = ", ".join(dict.fromkeys(str(leaf.root) for leaf in policy.inputs))
    usage = f"action = act({parameters})"
    if policy.state_size:
        lines.insert(0, f"state = np.zeros({policy.state_size}) if state is None else state")
        lines[-1] += f", {results[-1]}"
        usage = f"action, state = act({parameters})"
        parameters += "=None"
    ops = {node.op for node in nodes}
    return FILE_TEMPLATE.format(
        usage=usage,
        parameters=parameters,
        state_doc=STATE_DOC if policy.state_size else "",
        header="\n".join(f"# {line}" for line in policy.header_lines),
        body="\n".join(f"    {line}" for line in lines),
        helpers="".join(helper for op, helper in HELPERS.items() if op in ops),
        constants="".join(emitter.constants),
    ).encode("ascii")


def run(content: bytes, policy: DeterministicPolicy, samples: SampleInputs) -> list[np.ndarray]:
    """Execute the module `content`, and call its `act` on each sample. See `ExportBackend`."""
    namespace: dict[str, Any] = {}
    exec(content, namespace)
    with np.errstate(all="ignore"):
        results = [namespace["act"](**arguments) for arguments in samples.to_act_arguments()]
    actions, *states = zip(*results, strict=True) if policy.state_size else [results]
    action_parts = [
        [functools.reduce(operator.getitem, part.path, action) for action in actions]
        for part in policy.codec.actions.parts
    ]
    return list(map(np.array, action_parts + states))


def wrap_numbers(literals: list[str], separator: str) -> Iterator[str]:
    """Yield indented lines of source code with `NUMBERS_PER_LINE` of `literals` each."""
    for start in range(0, len(literals), NUMBERS_PER_LINE):
        yield "    " + separator.join(literals[start : start + NUMBERS_PER_LINE])


class _SourceText(str):
    """An expression whose `repr` has no quotes, so that a dict or tuple of them prints as code."""

    __repr__ = str.__str__


class _NumpyEmitter:
    """Generates the body of `act`, and the module-level constants that it reads.

    Inputs, outputs, the input of each layer and values that are used twice get a variable. Any
    other short expression is inlined.
    """

    def __init__(
        self, leaves: list[ObservationLeaf], nodes: list[Node], outputs: list[Node]
    ) -> None:
        self.leaves = leaves
        self.statements: list[str] = []
        self.constants: list[str] = []
        self.expressions: dict[Node, str] = {}
        use_counts = count_uses(nodes)
        named_nodes = {node for node in nodes if node.op == "input" or use_counts[node] != 1}
        named_nodes |= {node.inputs[0] for node in nodes if node.op in ("matmul", "convolve")}
        named_nodes |= set(outputs)
        for node in nodes:
            if node.is_constant:
                continue
            expression = self._format_operation(node)
            if node.op != "input":  # unparsing would undo the escapes in an input's keys
                expression = ast.unparse(ast.parse(expression))  # drops redundant parentheses
            if node in named_nodes or len(expression) > MAX_INLINE_LENGTH:
                self.expressions[node] = f"x{len(self.statements)}"
                self.statements.append(f"{self.expressions[node]} = {expression}")
            else:
                self.expressions[node] = f"({expression})"

    def format_output(self, node: Node, part: ActionPart) -> str:
        """Return the expression of `node` in the shape of the space of `part`."""
        expression = self.format_vector(node)
        if node.op in ("constant", "lookup_row", "take"):  # these may be views of the weights
            expression += ".copy()"
        if isinstance(part.codec.space, spaces.Discrete):
            return f"{expression}[0]"
        if part.codec.shape != (node.size,):
            return f"{expression}.reshape({part.codec.shape})"
        return expression

    def format_vector(self, node: Node) -> str:
        if node not in self.expressions:
            self.expressions[node] = self._define_constant(node.attribute)
        return self.expressions[node]

    def _format_operation(self, node: Node) -> str:
        match node.op:
            case "input":
                return _format_input(self.leaves[node.attribute])
            case "matmul":
                return self._format_matmul(node)
            case "convolve":
                return self._format_convolution(node)
            case "lookup_row":
                table, row_index = node.inputs
                rows = self._format_array(table, table.size // node.size, node.size)
                return f"{rows}[{self.format_vector(row_index)}[0]]"
            case "concat":
                return f"np.concatenate([{', '.join(map(self.format_vector, node.inputs))}])"
            case "take":
                if indices := node.contiguous_range:
                    subscript = f"{indices.start}:{indices.stop}"
                else:
                    subscript = self._define_constant(node.attribute)
                return f"{self.format_vector(node.inputs[0])}[{subscript}]"
            case op if op in REDUCTION_OPS:
                segments = self._format_array(node.inputs[0], node.size, node.attribute)
                return f"{segments}.{op.removeprefix('reduce_')}(1)"
        return self._format_elementwise(node)

    def _format_matmul(self, node: Node) -> str:
        x, y = node.inputs
        batch, rows, inner, columns = node.attribute
        if node.attribute.is_vector_product:
            return f"{self.format_vector(x)} @ {self._format_array(y, inner, columns)}"
        left = self._format_array(x, batch, rows, inner)
        right = self._format_array(y, batch, inner, columns)
        return f"({left} @ {right}).ravel()"

    def _format_convolution(self, node: Node) -> str:
        geometry = node.attribute
        image = self._format_array(node.inputs[0], *geometry.image)
        if np.any(geometry.padding):
            image = f"np.pad({image}, {(*geometry.padding, (0, 0))})"
        kernel = self._format_array(node.inputs[1], *geometry.kernel)
        return f"_convolve({image}, {kernel}, {geometry.strides[0]}, {geometry.strides[1]})"

    def _format_elementwise(self, node: Node) -> str:
        operands = [self._format_operand(operand) for operand in node.inputs]
        match node.op:
            case "cast":
                return f"{operands[0]}.astype({node.dtype.name!r})"
            case "select":  # without the cast, two scalar branches would give float64
                return f"np.where({', '.join(operands)}).astype({node.dtype.name!r})"
            case "round":
                return f"np.round({operands[0]})"
        template = ELEMENTWISE_RULES[node.op].numpy
        assert template
        return template.format(*operands)

    def _format_operand(self, node: Node) -> str:
        if node.is_constant and node.size == 1 and np.isfinite(node.attribute[0]):
            return f"({node.attribute[0]!s})"
        return self.format_vector(node)

    def _format_array(self, node: Node, *shape: int) -> str:
        if node.is_constant:
            return self._define_constant(node.attribute.reshape(shape))
        return f"{self.expressions[node]}.reshape{shape}"

    def _define_constant(self, values: np.ndarray) -> str:
        """Add a module-level array that holds `values`, and return its name."""
        name = f"{'W' if values.ndim > 1 else 'C'}{len(self.constants)}"
        if values.dtype == bool:
            expression = f"np.array({values.tolist()})"
        else:
            text = "\n".join(wrap_numbers([str(value) for value in values.flat], " "))
            expression = f'_array("{values.dtype.name}", {values.shape}, """\n{text}\n""")'
        self.constants.append(f"\n{name} = {expression}\n")
        return name


def _format_input(leaf: ObservationLeaf) -> str:
    shape = tuple(map(int, leaf.space.shape))
    arguments = f"{format_subscript(leaf.root, leaf.path)}, {shape}"
    if limits := get_category_limits(leaf):
        first, last = (x[0] if (x == x[0]).all() else x.tolist() for x in limits)
        arguments += f", {first}, {last}"
    elif leaf.origin is not None:
        arguments += ", dtype=np.float64"
    expression = f"_read_input({arguments})"
    if leaf.axes is None or list(leaf.axes) == sorted(leaf.axes):
        return expression
    return f"{expression}.reshape({shape}).transpose({leaf.axes}).ravel()"
