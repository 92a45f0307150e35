"""Build the graph of a policy: observation encoding, normalisation, the actor, action decoding."""

import json
import math

import numpy as np
from jax import Array

from acritic.codegen.graph import (
    BOOL,
    FLOAT,
    INT,
    Node,
    apply_op,
    cast_node,
    clip_node,
    concatenate_nodes,
    make_constant,
    make_input,
    take_elements,
)
from acritic.codegen.lowering import lower_function
from acritic.export.deterministic_policy import DeterministicPolicy, act_with_flat_state
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.array_actions import ArrayActionCodec
from acritic.spaces.mask_ops import split_by_action
from acritic.spaces.observations import ObservationLeaf
from acritic.spaces.serialisation import KeyPath


def build_policy_graph(
    policy: DeterministicPolicy, action_dtype: np.dtype | None = None
) -> list[Node]:
    """Lower `policy` to a graph from `policy.inputs` to `policy.outputs`.

    An `input` node is int64 if its leaf holds categories, float64 if the leaf has an origin, and
    float32 otherwise. A backend must supply an image with its channels last.

    Args:
        policy: The policy to lower.
        action_dtype: The dtype of every action part. By default, each has that of its space.

    Returns:
        A node for each of `policy.outputs`.

    Raises:
        AcriticError: The actor uses a primitive that the graph can't express.
    """
    spec = policy.spec

    def act(params: PolicyParams, components: Array, pixels: Array, state: Array) -> list[Array]:
        unpacked_obs = components, pixels if spec.image_shapes else None
        return act_with_flat_state(params, spec, unpacked_obs, state)

    leaves = policy.codec.observations.leaves
    flat_action, *next_state = lower_function(
        act,
        policy.params,
        _encode_leaves(policy, [leaf for leaf in leaves if leaf.axes is None]),
        _encode_leaves(policy, [leaf for leaf in leaves if leaf.axes is not None]),
        _encode_leaves(policy, [leaf for leaf in policy.inputs if leaf.root == "state"]),
    )
    actions = []
    for part in policy.codec.actions.parts:
        flat_part = take_elements(flat_action, range(flat_action.size)[part.columns])
        actions.append(_decode_action(flat_part, part.codec, action_dtype or part.codec.dtype))
    return actions + next_state


def build_input_check(policy: DeterministicPolicy) -> Node:
    """Return a Boolean scalar that is true if the input is valid.

    That requires finite numbers, categories within their spaces, and a passing `build_mask_check`.
    """
    conditions = [build_mask_check(policy)]
    for index, leaf in enumerate(policy.inputs):
        size = math.prod(leaf.space.shape)
        if size and (limits := get_category_limits(leaf)):
            value = make_input(index, size, INT)
            conditions += [apply_op("le", limits[0], value), apply_op("le", value, limits[1])]
        elif size and leaf.space.dtype.kind == "f":
            conditions.append(apply_op("lt", apply_op("abs", _encode_input(index, leaf)), np.inf))
    return _reduce_all(conditions)


def build_mask_check(policy: DeterministicPolicy) -> Node:
    """Return a Boolean scalar that is false if the mask forbids all values of an action entry."""
    mask_leaves = [leaf for leaf in policy.inputs if leaf.is_mask]
    if not mask_leaves:
        return make_constant(True)
    is_forbidden = _encode_leaves(policy, mask_leaves)
    conditions = [
        apply_op("lt", _reduce_sum(take_elements(is_forbidden, indices)), len(indices))
        for indices in split_by_action(np.arange(is_forbidden.size), policy.spec.nvec)
    ]
    return _reduce_all(conditions)


def get_category_limits(leaf: ObservationLeaf) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the first and last category of each element of `leaf`, or None if it is a Box."""
    if leaf.starts is None or leaf.counts is None:
        return None
    return leaf.starts, leaf.starts + leaf.counts - 1


def to_builtin_keys(path: KeyPath) -> list[str | int]:
    """Convert the keys in `path`, which may be subclasses of str and int, to those exact types."""
    return json.loads(json.dumps(path))


def format_subscript(root: str | None, path: KeyPath) -> str:
    """Return a Python expression such as `obs['arm'][0]`, as one line of printable ASCII."""
    return f"{root}" + "".join(f"[{key!a}]" for key in to_builtin_keys(path))


def _reduce_all(conditions: list[Node]) -> Node:
    flags = cast_node(concatenate_nodes([make_constant([], BOOL), *conditions]), FLOAT)
    if flags.is_constant:
        return make_constant(flags.attribute.all())
    return apply_op("eq", _reduce_sum(flags), flags.size)


def _reduce_sum(node: Node) -> Node:
    return Node("reduce_sum", (node,), 1, FLOAT, node.size)


def _encode_leaves(policy: DeterministicPolicy, leaves: list[ObservationLeaf]) -> Node:
    """Encode and concatenate `leaves`. A critic-only leaf is not an input, and becomes zeros."""
    input_indices = {id(leaf): index for index, leaf in enumerate(policy.inputs)}
    parts = [make_constant([], FLOAT)]
    for leaf in leaves:
        if leaf.root:
            parts.append(_encode_input(input_indices[id(leaf)], leaf))
        else:
            parts.append(make_constant(np.zeros(math.prod(leaf.space.shape)), FLOAT))
    return concatenate_nodes(parts)


def _encode_input(index: int, leaf: ObservationLeaf) -> Node:
    """Read input number `index`, and encode it as the observation codec does."""
    size = math.prod(leaf.space.shape)
    if leaf.origin is not None:
        value = apply_op("sub", make_input(index, size, leaf.origin.dtype), leaf.origin)
    elif leaf.is_mask:
        value = apply_op("eq", make_input(index, size, INT), 0)
    elif leaf.starts is not None and size:
        value = apply_op("sub", make_input(index, size, INT), leaf.starts)
    else:
        value = make_input(index, size, FLOAT)
    return cast_node(value, FLOAT)


def _decode_action(flat_action: Node, codec: ArrayActionCodec, dtype: np.dtype) -> Node:
    """Build the graph of `codec.decode`."""
    if flat_action.is_constant:
        return make_constant(codec.decode(flat_action.attribute), dtype)
    if codec.nvec:
        return cast_node(apply_op("add", cast_node(flat_action, INT), codec.starts), dtype)
    # Many runtimes and microcontrollers lack float64, so a float32 action is computed without it.
    compute_dtype = FLOAT if dtype == FLOAT else np.dtype(np.float64)
    action = apply_op("mul", cast_node(flat_action, compute_dtype), codec.radius)
    action = apply_op("add", action, codec.centre)
    if codec.is_integer:
        action = apply_op("round", action)
    low = _round_bound(codec.low, 1, compute_dtype)
    high = _round_bound(codec.high, -1, compute_dtype)
    return cast_node(clip_node(action, low, high), dtype)


def _round_bound(bound: np.ndarray, direction: int, dtype: np.dtype) -> np.ndarray:
    """Convert `bound` to `dtype`, rounding up if `direction` is 1 and down if it is -1."""
    max_value = float(np.finfo(dtype).max)
    nearest = np.clip(bound, -max_value, max_value).astype(dtype)
    is_outside = direction * nearest < direction * bound
    return np.where(is_outside, np.nextafter(nearest, dtype.type(direction * max_value)), nearest)
