"""The C backend, which renders a policy as one C99 file that computes in float."""

import dataclasses
import itertools
import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acritic.codegen.graph import FLOAT, cast_node, concatenate_nodes, sort_topologically
from acritic.errors import AcriticError
from acritic.export import c_templates
from acritic.export.c_codegen import CFunctionBody, format_float
from acritic.export.deterministic_policy import (
    MAX_LISTED_COMPONENTS,
    DeterministicPolicy,
    escape_text,
)
from acritic.export.policy_graph import (
    build_mask_check,
    build_policy_graph,
    format_subscript,
    get_category_limits,
)
from acritic.export.sample_inputs import SampleInputs
from acritic.spaces.serialisation import KeyPath, format_path

MAX_EXACT_INTEGER = 2**24  # in a float32
MAX_STACK_BYTES = 64 * 1024
UNCHECKED_ADVICE = "or export without the check: --unchecked, or check=False in Python."


class _InputLayout(NamedTuple):
    """Where a policy's inputs lie in the C arrays `obs`, `mask` and `state`."""

    offsets: list[tuple[str, int]]  # for each input, the name of its array and its offset there
    array_sizes: dict[str, int]  # in the order of the parameters of policy_act


def render(policy: DeterministicPolicy) -> bytes:
    """Return a C file that defines `policy_act`. See `ExportBackend`."""
    _check_representable(policy)
    layout = _compute_input_layout(policy)
    body = _build_function_body(policy, layout)
    origins = _get_origins(policy)
    sizes = layout.array_sizes | {"action": policy.spec.action_size}
    parameters = [
        f"const float *{name}" if name in ("obs", "mask") else f"float *{name}" for name in sizes
    ]
    buffer_bytes = FLOAT.itemsize * (sum(body.buffer_sizes.values()) + origins.size)
    storage_class, storage_comment = "", c_templates.STACK_STORAGE_COMMENT
    if buffer_bytes > MAX_STACK_BYTES:
        storage_class, storage_comment = " static", c_templates.STATIC_STORAGE_COMMENT
    usage = c_templates.MASK_COMMENT if policy.spec.mask_components else ""
    if policy.state_size:
        usage += c_templates.STATE_COMMENT
    function, entry_points = "void policy_act", ""
    if origins.size:
        usage += c_templates.DOUBLE_COMMENT
        function = "static void act_on_offsets"
        entry_points = _format_entry_points(origins, parameters[1:], list(sizes)[1:])
    return c_templates.FILE.format(
        header="\n * ".join(map(_escape_comment, policy.header_lines)),
        layout="\n".join(f" *   {_escape_comment(x)}" for x in _describe_layout(policy, layout)),
        usage=usage,
        constant_bytes=body.constant_bytes + origins.nbytes,
        buffer_bytes=buffer_bytes,
        storage_comment=storage_comment,
        size_macros="\n".join(f"#define {_get_size_macro(x)} {size}" for x, size in sizes.items()),
        storage_class=storage_class,
        definitions="".join(body.definitions),
        function=function,
        parameters=", ".join(parameters),
        buffers="".join(
            f"    POLICY_STORAGE float {name}[{size}];\n"
            for name, size in body.buffer_sizes.items()
        ),
        input_checks="\n".join(f"    {line}" for line in _format_input_checks(policy, layout)),
        statements="\n".join(f"    {line}" for line in body.statements),
        entry_points=entry_points,
    ).encode("ascii")


def run(content: bytes, policy: DeterministicPolicy, samples: SampleInputs) -> list[np.ndarray]:
    """Compile `content` with a test harness, and run it on `samples`. See `ExportBackend`."""
    # $CC is not used, because it is often a cross-compiler where a C export is needed.
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if compiler is None:
        raise AcriticError(
            "No file was written, because there is no cc, gcc or clang on PATH to check it with. "
            f"Install one, {UNCHECKED_ADVICE}"
        )
    inputs = np.hstack([values.reshape(len(values), -1).astype(float) for values in samples.values])
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "check.c").write_bytes(content + _format_test_harness(policy).encode())
        inputs.tofile(directory / "inputs")
        compile_command = [compiler, "-std=c99", "-O2", "check.c", "-o", "check.exe", "-lm"]
        for command in (compile_command, [str(directory / "check.exe")]):
            process = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
            if process.returncode:
                cause = process.stderr.strip()[-500:] or f"exit status {process.returncode}"
                raise AcriticError(
                    f"No file was written, because checking it with {compiler} failed: {cause}\n"
                    f"Fix that compiler, {UNCHECKED_ADVICE}"
                )
        outputs = np.fromfile(directory / "outputs", FLOAT).reshape(len(inputs), -1)
    return np.split(outputs, np.cumsum([part.codec.size for part in policy.outputs])[:-1], axis=1)


def _check_representable(policy: DeterministicPolicy) -> None:
    """Raise if `policy` reads an image, or has an integer that a float can't hold exactly."""
    if images := policy.codec.observations.image_leaves:
        raise AcriticError(
            f"The {format_path(images[0].path)} is an image, which C export doesn't support. "
            "Export this policy as .onnx or .py."
        )
    integer_ranges = {}
    for leaf in policy.inputs:
        if not leaf.is_mask and (limits := get_category_limits(leaf)):
            integer_ranges[format_path(leaf.path)] = limits
    for path, codec, _ in policy.codec.actions.parts:
        name = format_path(path, "action")
        if codec.nvec:
            integer_ranges[name] = codec.starts, codec.starts + codec.nvec - 1
        elif codec.is_integer:
            integer_ranges[name] = codec.centre - codec.radius, codec.centre + codec.radius
    for name, limits in integer_ranges.items():
        if (np.abs(limits) > MAX_EXACT_INTEGER + 0.5).any():
            raise AcriticError(
                f"The {name} has integers beyond ±{MAX_EXACT_INTEGER:,}, which a C float can't "
                "hold exactly. Export this policy as .onnx or .py."
            )


def _compute_input_layout(policy: DeterministicPolicy) -> _InputLayout:
    layout = _InputLayout([], {})
    for leaf in policy.inputs:
        name = str(leaf.root)
        offset = layout.array_sizes.get(name, 0)
        layout.offsets.append((name, offset))
        layout.array_sizes[name] = offset + math.prod(leaf.space.shape)
    return layout


def _get_origins(policy: DeterministicPolicy) -> np.ndarray:
    """Return the value to subtract from each element of `obs`, or an empty array if all are 0."""
    parts = [
        np.zeros(math.prod(leaf.space.shape)) if leaf.origin is None else leaf.origin
        for leaf in policy.inputs
        if leaf.root == "obs"
    ]
    origins = np.concatenate([[], *parts])
    return origins if origins.any() else origins[:0]


def _build_function_body(policy: DeterministicPolicy, layout: _InputLayout) -> CFunctionBody:
    # The entry points subtract any origins, so the graph must not.
    codec = policy.codec.with_options(origins=None).deployed
    outputs = build_policy_graph(dataclasses.replace(policy, codec=codec), FLOAT)
    if not (policy.spec.mask_components or policy.state_size):
        nodes = sort_topologically(concatenate_nodes(outputs))
        return CFunctionBody(nodes, layout.offsets, "action")
    # The outputs go to a buffer first, and are stored only if the mask allows an action.
    result = concatenate_nodes([*outputs, cast_node(build_mask_check(policy), FLOAT)])
    body = CFunctionBody(sort_topologically(result), layout.offsets, "result")
    body.buffer_sizes["result"] = result.size
    is_mask_valid = f"result[{result.size - 1}] != 0.0f"
    body.statements.append(c_templates.STORE_ACTION.format(valid=is_mask_valid))
    if policy.state_size:
        body.statements += c_templates.STORE_STATE.format(valid=is_mask_valid).splitlines()
    return body


def _format_entry_points(origins: np.ndarray, parameters: list[str], arguments: list[str]) -> str:
    """Define `policy_act_double` and `policy_act`, given the parameters that follow `obs`."""
    text = c_templates.ORIGIN_DEFINITIONS.format(
        origins=",\n    ".join(map(repr, origins.tolist())), parameters=", ".join(parameters)
    )
    for name, obs_type in ("POLICY_ACT_DOUBLE", "double"), ("policy_act", "float"):
        text += c_templates.ORIGIN_ENTRY_POINT.format(
            name=name,
            obs_type=obs_type,
            parameters=", ".join(parameters),
            arguments=", ".join(arguments),
        )
    return text


def _format_test_harness(policy: DeterministicPolicy) -> str:
    offsets = np.cumsum([0, *_compute_input_layout(policy).array_sizes.values()])
    arguments = [f"floats + {offset}" for offset in offsets[:-1]]
    function = "policy_act"
    if _get_origins(policy).size:
        function = "policy_act_double"
        arguments[0] = "doubles"
    return c_templates.TEST_HARNESS.format(
        function=function,
        arguments=", ".join(arguments),
        input_size=offsets[-1],
        state_size=policy.state_size,
    )


def _format_input_checks(policy: DeterministicPolicy, layout: _InputLayout) -> Iterator[str]:
    """Yield statements that clear `valid` for a non-finite input or a category out of range."""
    for name in layout.array_sizes:
        loop = f"for (size_t i = 0; i < {_get_size_macro(name)}; i++)"
        yield f"{loop} valid = valid && isfinite({name}[i]);"
    for leaf, (name, start) in zip(policy.inputs, layout.offsets, strict=True):
        limits = get_category_limits(leaf) or ((), ())
        value = f"{name}[i]"
        for (first, last), elements in itertools.groupby(zip(*limits, strict=True)):
            stop = start + len(list(elements))
            is_in_range = f"{value} >= {format_float(first)} && {value} <= {format_float(last)}"
            yield f"for (size_t i = {start}; i < {stop}; i++)"
            yield f"    valid = valid && {is_in_range} && {value} == floorf({value});"
            start = stop


def _get_size_macro(array_name: str) -> str:
    return f"POLICY_{array_name.upper()}_SIZE"


def _describe_layout(policy: DeterministicPolicy, layout: _InputLayout) -> Iterator[str]:
    """Yield the lines of the header comment that say which indices hold which value."""
    for leaf, (name, offset) in zip(policy.inputs, layout.offsets, strict=True):
        if math.prod(leaf.space.shape) and name != "state":
            yield _describe_slice(name, offset, leaf.path, leaf.space)
        if leaf.origin is not None:
            for index in np.flatnonzero(leaf.origin)[:MAX_LISTED_COMPONENTS]:
                spacing = np.spacing(FLOAT.type(np.abs(leaf.origin)[index]))
                yield f"  obs[{offset + index}] needs finer steps than a float's, of {spacing:.2g}."
    offset = 0
    for path, codec, _ in policy.codec.actions.parts:
        yield _describe_slice("action", offset, path, codec.space)
        offset += codec.size


def _describe_slice(array_name: str, offset: int, path: KeyPath, space: Any) -> str:
    last = offset + math.prod(space.shape) - 1
    indices = f"{offset}..{last}" if last > offset else str(offset)
    python_name = f"{format_subscript(array_name, path)} in Python: " if path else ""
    space_text = escape_text(" ".join(str(space).split()))
    return f"{array_name}[{indices}]  ".ljust(16) + python_name + space_text


def _escape_comment(text: str) -> str:
    """Escape ASCII `text` so that it can't end a C comment, start one, or form a trigraph."""
    return text.replace("*", r"\x2a").replace("?", r"\x3f")
