"""Render a graph as C loops, with constant bounds so that compilers can unroll and vectorise them.

Every value is a C float, including integers and Booleans.
"""

from collections import defaultdict

import numpy as np

from acritic.codegen.graph import BOOL, ELEMENTWISE_OPS, FLOAT, INT, REDUCTION_OPS, Node, count_uses
from acritic.export.to_numpy import wrap_numbers

# Any other elementwise operation is the <math.h> function of its name, such as expf for exp.
EXPRESSION_TEMPLATES = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    "eq": "({} == {})",
    "lt": "({} < {})",
    "le": "({} <= {})",
    "and": "({} && {})",
    "or": "({} || {})",
    "neg": "(-{})",
    "not": "(!{})",
    "select": "({} ? {} : {})",
    "max": "fmaxf({}, {})",
    "min": "fminf({}, {})",
    "abs": "fabsf({})",
    "round": "rintf({})",
    "tanh": "fast_tanh({})",
}
TANH_DEFINITION = """
/* tanhf would dominate the run time. Near 0, where 1 - e cancels, this uses the Taylor series. */
static float fast_tanh(float x)
{
    const float magnitude = fabsf(x), e = magnitude > 10.0f ? 0.0f : expf(-2.0f * magnitude);
    return magnitude < 0.04f ? x - x * x * x / 3.0f : copysignf((1.0f - e) / (1.0f + e), x);
}
"""


class CFunctionBody:
    """The C statements that compute a graph, and the definitions that they need.

    An elementwise value that is read once is inlined. Every other computed value is stored in a
    buffer, which is reused after the value's last use.

    Args:
        nodes: The graph in topological order. The last node is its output.
        input_offsets: For each input of the policy, the name of its C array and its offset there.
        output_name: The C array to which the output is written.

    Attributes:
        statements: The lines of the function body.
        definitions: The constant arrays and helper functions, which go at file scope.
        constant_bytes: The total size of the constant arrays.
        buffer_sizes: The number of floats in each buffer, by name. The caller declares these.
    """

    def __init__(
        self, nodes: list[Node], input_offsets: list[tuple[str, int]], output_name: str
    ) -> None:
        self.statements: list[str] = []
        self.definitions: list[str] = []
        self.constant_bytes = 0
        self.buffer_sizes: dict[str, int] = {}
        self._input_offsets = input_offsets
        self._buffer_names: dict[Node, str] = {}
        self._constant_names: dict[Node, str] = {}
        buffered = _select_buffered_nodes(nodes)
        last_readers = {
            source: node for node in buffered for source in _find_buffered_inputs(node, buffered)
        }
        free_buffers: dict[int, list[str]] = defaultdict(list)  # by size
        for node in buffered:
            if node is nodes[-1]:
                target = output_name
            elif free_buffers[node.size]:
                target = free_buffers[node.size].pop()
            else:
                target = f"x{len(self.buffer_sizes)}"
                self.buffer_sizes[target] = node.size
            self.statements += self._format_node(node, target)
            self._buffer_names[node] = target
            for source in _find_buffered_inputs(node, buffered):
                if last_readers[source] is node:
                    free_buffers[source.size].append(self._buffer_names[source])
        if any(node.op == "tanh" for node in nodes):
            self.definitions.append(TANH_DEFINITION)

    def _format_node(self, node: Node, target: str) -> list[str]:
        """Return the statements that write `node` to the array `target`."""
        if node.op == "convolve":
            return self._format_convolution(node, target)
        if node.op == "matmul":
            return self._format_matmul(node, target)
        if node.op in REDUCTION_OPS:
            return self._format_reduction(node, target)
        statements, offset = [], 0
        for part in node.inputs if node.op == "concat" else [node]:
            value = self._format_element(part, "i")
            statements.append(_format_assignment(target, offset, part.size, value))
            offset += part.size
        return statements

    def _format_matmul(self, node: Node, target: str) -> list[str]:
        x, y = node.inputs
        batch, rows, inner, columns = node.attribute
        # With j innermost, consecutive iterations update independent sums, and so vectorise.
        loops = [_format_loop("k", inner), _format_loop("j", columns)]
        target_index, x_index, y_index = "j", "k", f"k * {columns} + j"
        if not node.attribute.is_vector_product:
            loops.insert(0, _format_loop("i", batch * rows))
            target_index = f"i * {columns} + j"
            x_index = f"i * {inner} + k"
            y_index = f"i / {rows} * {inner * columns} + {y_index}"
        product = f"{self._format_element(x, x_index)} * {self._format_element(y, y_index)}"
        return _format_accumulation(target, node.size, loops, target_index, product)

    def _format_convolution(self, node: Node, target: str) -> list[str]:
        """Loop over output pixels `i`, kernel positions `w`, channels `k` and filters `j`."""
        image, kernel = node.inputs
        height, width, channels = node.attribute.image
        kernel_height, kernel_width, _, filters = node.attribute.kernel
        stride_y, stride_x = node.attribute.strides
        (top, _), (left, right) = node.attribute.padding
        output_width = (left + width + right - kernel_width) // stride_x + 1
        # These are unsigned, so an index in the top or left padding wraps to beyond the image too.
        row = f"(i / {output_width} * {stride_y} + w / {kernel_width} - {top})"
        column = f"(i % {output_width} * {stride_x} + w % {kernel_width} - {left})"
        pixel = self._format_element(image, f"({row} * {width} + {column}) * {channels} + k")
        weight = self._format_element(kernel, f"(w * {channels} + k) * {filters} + j")
        loops = [
            _format_loop("i", node.size // filters),
            _format_loop("w", kernel_height * kernel_width),
            f"if ({row} < {height} && {column} < {width})",
            _format_loop("k", channels),
            _format_loop("j", filters),
        ]
        product = f"{pixel} * {weight}"
        return _format_accumulation(target, node.size, loops, f"i * {filters} + j", product)

    def _format_reduction(self, node: Node, target: str) -> list[str]:
        segment_length = node.attribute
        index = f"i * {segment_length} + k" if node.size > 1 else "k"
        result = f"{target}[i]"
        initialisation, update = {
            "reduce_sum": (f"{result} = 0.0f;", f"{result} += value;"),
            "reduce_max": (f"{result} = -INFINITY;", f"{result} = fmaxf({result}, value);"),
            "argmax": (
                f"float best = -INFINITY; {result} = 0.0f;",
                f"if (value > best) {{ best = value; {result} = (float)k; }}",
            ),
        }[node.op]
        return [
            f"{_format_loop('i', node.size)} {{",
            f"    {initialisation}",
            f"    {_format_loop('k', segment_length)} {{",
            f"        const float value = {self._format_element(node.inputs[0], index)};",
            f"        {update}",
            "    }",
            "}",
        ]

    def _format_element(self, node: Node, index: str) -> str:
        """Return the C expression of the element of `node` at the C expression `index`."""
        if node.size == 1:
            index = "0"
        if node in self._buffer_names:
            return f"{self._buffer_names[node]}[{index}]"
        match node.op:
            case "constant" if node.size == 1:
                return format_float(node.attribute[0])
            case "constant":
                return f"{self._define_constant(node)}[{index}]"
            case "input":
                array_name, offset = self._input_offsets[node.attribute]
                return f"{array_name}[{_add_offset(offset, index)}]"
            case "take" if indices := node.contiguous_range:
                return self._format_element(node.inputs[0], _add_offset(indices.start, index))
            case "take":
                source_index = f"{self._define_constant(node)}[{index}]"
                return self._format_element(node.inputs[0], source_index)
            case "lookup_row":
                table, row_index = node.inputs
                row = self._format_element(row_index, "0")
                return self._format_element(table, f"(size_t){row} * {node.size} + {index}")
        operands = [self._format_element(operand, index) for operand in node.inputs]
        if node.op == "cast":
            return _format_cast(operands[0], node.inputs[0].dtype, node.dtype)
        if node.op in EXPRESSION_TEMPLATES:
            return EXPRESSION_TEMPLATES[node.op].format(*operands)
        return f"{node.op}f({', '.join(operands)})"

    def _define_constant(self, node: Node) -> str:
        """Return the name of the array with a constant's values, or with the indices of a take."""
        if node not in self._constant_names:
            name = self._constant_names[node] = f"c{len(self._constant_names)}"
            c_type = "float" if node.is_constant else "size_t"
            literals = [format_float(x) if node.is_constant else str(x) for x in node.attribute]
            text = ",\n".join(wrap_numbers(literals, ", "))
            self.definitions.append(
                f"\nstatic const {c_type} {name}[{node.size}] = {{\n{text}\n}};\n"
            )
            self.constant_bytes += FLOAT.itemsize * node.size
        return self._constant_names[node]


def format_float(value: float) -> str:
    """Return the shortest C literal that parses to `value` as a float32."""
    text = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, text + "f")


def _select_buffered_nodes(nodes: list[Node]) -> dict[Node, None]:
    """Return the nodes that are stored in a buffer instead of being inlined, as an ordered set."""
    use_counts = count_uses(nodes)
    repeatedly_read = {
        source
        for node in nodes
        for source in node.inputs
        if use_counts[source] > 1
        or node.op in ("matmul", "convolve", "take", "lookup_row")
        or (node.op in ELEMENTWISE_OPS and source.size < node.size)
    }
    return dict.fromkeys(
        node
        for node in nodes
        if node is nodes[-1]
        or node.op not in ("constant", "input", "take", "lookup_row", *ELEMENTWISE_OPS)
        or (node.op in ELEMENTWISE_OPS and node in repeatedly_read)
    )


def _find_buffered_inputs(node: Node, buffered: dict[Node, None]) -> dict[Node, None]:
    """Return the nodes of `buffered` that `node` reads, directly or through inlined nodes."""
    found: dict[Node, None] = {}
    for source in node.inputs:
        found |= {source: None} if source in buffered else _find_buffered_inputs(source, buffered)
    return found


def _format_cast(operand: str, source_dtype: np.dtype, target_dtype: np.dtype) -> str:
    if target_dtype == BOOL:
        return f"({operand} != 0.0f)"
    if source_dtype == BOOL:
        return f"(float){operand}"
    return f"truncf({operand})" if target_dtype == INT else operand


def _format_assignment(target: str, offset: int, size: int, value: str) -> str:
    """Set `size` elements of `target`, from `offset` on, to `value`, which may read `i`."""
    if size == 1:
        return f"{target}[{offset}] = {value};"
    return f"{_format_loop('i', size)} {target}[{_add_offset(offset, 'i')}] = {value};"


def _format_accumulation(
    target: str, size: int, loops: list[str], target_index: str, term: str
) -> list[str]:
    """Clear `target`, and then add `term` to its element `target_index` inside nested `loops`."""
    lines = [*loops, f"{target}[{target_index}] += {term};"]
    indented = ["    " * depth + line for depth, line in enumerate(lines)]
    return [_format_assignment(target, 0, size, "0.0f"), *indented]


def _format_loop(counter: str, count: int) -> str:
    return f"for (size_t {counter} = 0; {counter} < {count}; {counter}++)"


def _add_offset(offset: int, index: str) -> str:
    if offset == 0:
        return index
    return str(offset) if index == "0" else f"{offset} + {index}"
