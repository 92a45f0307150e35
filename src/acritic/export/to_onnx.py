"""The ONNX backend. Every tensor but a constant has the shape `[batch, node.size]`."""

import json
import os
from importlib.metadata import version
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from acritic.codegen.graph import (
    FLOAT,
    INT,
    REDUCTION_OPS,
    Node,
    apply_op,
    cast_node,
    make_constant,
    make_input,
    sort_topologically,
)
from acritic.errors import AcriticError, import_extra
from acritic.export.deterministic_policy import DeterministicPolicy
from acritic.export.policy_graph import build_input_check, build_policy_graph, to_builtin_keys
from acritic.export.sample_inputs import SampleInputs
from acritic.spaces.array_actions import ArrayActionCodec
from acritic.spaces.serialisation import KeyPath

OPSET_VERSION, IR_VERSION = 17, 8  # those of ONNX 1.12, which runtimes have supported since 2022
# Any other elementwise operation has its capitalised name in ONNX, such as Add for add.
OPERATOR_NAMES = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "select": "Where"}


def render(policy: DeterministicPolicy) -> bytes:
    """Return a serialised ONNX model. See `ExportBackend`."""
    onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
    builder = _OnnxGraphBuilder(onnx, policy)
    model = onnx.helper.make_model(
        builder.build_graph(_build_guarded_outputs(policy)),
        opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
        producer_name="acritic",
        producer_version=version("acritic"),
        doc_string=_format_doc_string(policy),
    )
    input_paths = {
        name: to_builtin_keys(leaf.path)
        for name, leaf in zip(builder.input_names, policy.inputs, strict=True)
        if leaf.root == "obs"
    }
    metadata = {"inputs": json.dumps(input_paths), "spaces": json.dumps(policy.codec.to_dict())}
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def run(content: bytes, policy: DeterministicPolicy, samples: SampleInputs) -> list[np.ndarray]:
    """Run the model `content` on `samples` in onnxruntime. See `ExportBackend`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it during import
    onnxruntime = import_extra("onnxruntime", "onnx", "Checking an ONNX export")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        input_names = [model_input.name for model_input in session.get_inputs()]
        return session.run(None, dict(zip(input_names, samples.values, strict=True)))
    except Exception as error:  # onnxruntime's errors have no narrower base class
        raise AcriticError(
            f"No file was written, because onnxruntime can't run this policy: {error} "
            "Export it as .py or .c."
        ) from error


def _build_guarded_outputs(policy: DeterministicPolicy) -> list[Node]:
    """Return the outputs, changed so that invalid input gives no action and keeps the state."""
    is_valid = build_input_check(policy)
    outputs = build_policy_graph(policy)
    for index, part in enumerate(policy.codec.actions.parts):
        outputs[index] = _guard_action(outputs[index], is_valid, part.codec)
    if policy.state_size:
        previous_state = make_input(len(policy.inputs) - 1, policy.state_size, FLOAT)
        outputs[-1] = apply_op("select", is_valid, outputs[-1], previous_state)
    return outputs


def _guard_action(action: Node, is_valid: Node, codec: ArrayActionCodec) -> Node:
    """Replace `action` by a sentinel unless `is_valid`. Without a sentinel, make the model fail."""
    # Runtimes implement Where for only a few dtypes.
    wide_dtype = np.promote_types(codec.dtype, FLOAT) if codec.dtype.kind == "f" else INT
    action = cast_node(action, wide_dtype)
    sentinel = _find_sentinel(codec)
    if sentinel is not None:
        return cast_node(apply_op("select", is_valid, action, sentinel), codec.dtype)
    # Invalid input reads row 1 of a table that has only row 0, which is an error at run time.
    row_index = cast_node(apply_op("not", is_valid), INT)
    zero = Node("lookup_row", (make_constant(0, INT), row_index), 1, INT)
    return cast_node(apply_op("add", action, zero), codec.dtype)


def _find_sentinel(codec: ArrayActionCodec) -> float | None:
    """Return NaN, or a limit of an integer dtype that is not an action, or None if all are."""
    if codec.dtype.kind == "f":
        return np.nan
    if codec.dtype.kind not in "iu":
        return None
    if codec.nvec:
        low, high = codec.starts, codec.starts + codec.nvec - 1
    else:
        low, high = codec.low, codec.high
    limits = np.iinfo(codec.dtype)
    if limits.min < low.min():
        return limits.min
    return min(limits.max, 2**63 - 1) if limits.max > high.max() else None


def _format_doc_string(policy: DeterministicPolicy) -> str:
    condition = "If an input is NaN or infinite, or a category is out of range"
    if policy.spec.mask_components:
        condition += ", or the mask allows no action"
    sentinels = [_find_sentinel(part.codec) for part in policy.codec.actions.parts]
    effects = dict.fromkeys(
        "running the model fails" if sentinel is None else f"every action is {sentinel}"
        for sentinel in sentinels
    )
    lines = [*policy.header_lines, f"{condition}, {', or '.join(effects)}."]
    if policy.state_size:
        lines.append("Pass next_state as the next step's state, and zeros at an episode's start.")
    return "\n".join(lines)


class _OnnxGraphBuilder:
    """Translates graph nodes to ONNX nodes. Each `_add_*` method returns the name of a tensor."""

    def __init__(self, onnx: ModuleType, policy: DeterministicPolicy) -> None:
        self.onnx = onnx
        self.policy = policy
        self.onnx_nodes: list[Any] = []
        self.initialisers: list[Any] = []
        self.tensor_names: dict[Node, str] = {}  # of the nodes that are not constants
        self.used_names: set[str] = set()
        is_dict = isinstance(policy.codec.observations.space, spaces.Dict)
        self.input_names = []
        for leaf in policy.inputs:
            prefix = None if is_dict and leaf.root == "obs" else leaf.root
            self.input_names.append(self._reserve_name(_format_tensor_name(prefix, leaf.path)))
        names = [_format_tensor_name("action", part.path) for part in policy.codec.actions.parts]
        if policy.state_size:
            names.append("next_state")
        self.output_names = [self._reserve_name(name) for name in names]

    def build_graph(self, outputs: list[Node]) -> Any:
        """Return the `GraphProto` that computes `outputs`, one for each of the policy's."""
        for node in sort_topologically(*outputs):
            if not node.is_constant:
                self.tensor_names[node] = self._add_graph_node(node)
        output_infos = []
        for node, name, part in zip(outputs, self.output_names, self.policy.outputs, strict=True):
            shape = self._add_constant([0, *part.codec.shape], INT)
            reshape = self.onnx.helper.make_node(
                "Reshape", [self._add_batched(node), shape], [name]
            )
            self.onnx_nodes.append(reshape)
            output_infos.append(self._make_value_info(name, part.codec.space))
        input_infos = [
            self._make_value_info(name, leaf.space)
            for name, leaf in zip(self.input_names, self.policy.inputs, strict=True)
        ]
        return self.onnx.helper.make_graph(
            self.onnx_nodes, "policy", input_infos, output_infos, self.initialisers
        )

    def _add_graph_node(self, node: Node) -> str:
        match node.op:
            case "input":
                return self._add_input(node)
            case "matmul":
                return self._add_matmul(node)
            case "convolve":
                return self._add_convolution(node)
            case "lookup_row":
                table, row_index = node.inputs
                rows = self._add_constant(table.attribute.reshape(-1, node.size))
                row = self._add_op("Gather", rows, self._add_batched(row_index))
                return self._add_op("Flatten", row)
            case "concat":
                return self._add_op("Concat", *map(self._add_batched, node.inputs), axis=1)
            case "take":
                return self._add_take(node)
            case op if op in REDUCTION_OPS:
                return self._add_reduction(node)
        operands = [
            self._add_constant(operand.attribute)
            if operand.is_constant
            else self.tensor_names[operand]
            for operand in node.inputs
        ]
        if node.op == "cast":
            return self._add_op("Cast", *operands, to=self._get_element_type(node.dtype))
        return self._add_op(OPERATOR_NAMES.get(node.op, node.op.capitalize()), *operands)

    def _add_input(self, node: Node) -> str:
        leaf = self.policy.inputs[node.attribute]
        tensor = self.input_names[node.attribute]
        if leaf.space.dtype != node.dtype:
            tensor = self._add_op("Cast", tensor, to=self._get_element_type(node.dtype))
        if leaf.axes is not None:
            tensor = self._add_op("Transpose", tensor, perm=[0, *(axis + 1 for axis in leaf.axes)])
        return tensor if len(leaf.space.shape) == 1 else self._add_reshape(tensor, node.size)

    def _add_take(self, node: Node) -> str:
        source = self._add_batched(node.inputs[0])
        if indices := node.contiguous_range:
            start, stop, axis = (
                self._add_constant([x], INT) for x in (indices.start, indices.stop, 1)
            )
            return self._add_op("Slice", source, start, stop, axis)
        return self._add_op("Gather", source, self._add_constant(node.attribute), axis=1)

    def _add_matmul(self, node: Node) -> str:
        x, y = node.inputs
        batch, rows, inner, columns = node.attribute
        left = self._add_batched(x)
        if y.is_constant and node.attribute.is_vector_product:
            weights = self._add_constant(y.attribute.reshape(inner, columns))
            return self._add_op("MatMul", left, weights)
        left = self._add_reshape(left, batch, rows, inner)
        right = self._add_reshape(self._add_batched(y), batch, inner, columns)
        return self._add_op("Flatten", self._add_op("MatMul", left, right))

    def _add_convolution(self, node: Node) -> str:
        """Transpose to ONNX's channels-first layout, convolve, and transpose back."""
        x, kernel = node.inputs
        geometry = node.attribute
        image = self._add_reshape(self._add_batched(x), *geometry.image)
        image = self._add_op("Transpose", image, perm=[0, 3, 1, 2])
        weights = self._add_constant(
            kernel.attribute.reshape(geometry.kernel).transpose(3, 2, 0, 1)
        )
        pads = np.transpose(geometry.padding).ravel().tolist()
        result = self._add_op("Conv", image, weights, strides=list(geometry.strides), pads=pads)
        return self._add_op("Flatten", self._add_op("Transpose", result, perm=[0, 2, 3, 1]))

    def _add_reduction(self, node: Node) -> str:
        segments = self._add_reshape(self._add_batched(node.inputs[0]), node.size, node.attribute)
        if node.op == "reduce_sum":
            return self._add_op("ReduceSum", segments, self._add_constant([2], INT), keepdims=0)
        if node.op == "reduce_max":
            return self._add_op("ReduceMax", segments, axes=[2], keepdims=0)
        return self._add_op("ArgMax", segments, axis=2, keepdims=0)

    def _add_batched(self, node: Node) -> str:
        """Return the tensor of `node` with a row for each observation, even if it is a constant."""
        if not node.is_constant:
            return self.tensor_names[node]
        batch_size = self._add_op("Shape", self.input_names[0], end=1)
        shape = self._add_op("Concat", batch_size, self._add_constant([node.size], INT), axis=0)
        return self._add_op("Expand", self._add_constant(node.attribute), shape)

    def _add_reshape(self, tensor: str, *shape: int) -> str:
        # In ONNX, a size of 0 copies the input's size, which keeps the batch dimension.
        return self._add_op("Reshape", tensor, self._add_constant([0, *shape], INT))

    def _add_op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._reserve_name(f"{op_type.lower()}_{len(self.onnx_nodes)}")
        self.onnx_nodes.append(self.onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _add_constant(self, values: Any, dtype: np.dtype | None = None) -> str:
        name = self._reserve_name(f"constant_{len(self.initialisers)}")
        self.initialisers.append(self.onnx.numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def _reserve_name(self, name: str) -> str:
        """Append underscores to `name` until it is non-empty and unused, and mark it as used."""
        while not name or name in self.used_names:
            name += "_"
        self.used_names.add(name)
        return name

    def _make_value_info(self, name: str, space: Any) -> Any:
        shape = ["batch", *map(int, space.shape)]
        element_type = self._get_element_type(space.dtype)
        return self.onnx.helper.make_tensor_value_info(name, element_type, shape)

    def _get_element_type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _format_tensor_name(prefix: str | None, path: KeyPath) -> str:
    """Join `prefix` and the keys of `path` with dots, and escape what protobuf can't store."""
    keys = to_builtin_keys(path)
    name = ".".join(map(str, [prefix, *keys] if prefix else keys))
    return name.replace("\0", r"\0").encode(errors="backslashreplace").decode()
