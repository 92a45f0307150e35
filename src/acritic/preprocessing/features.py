"""Conversion of raw observations to the feature vectors that networks receive.

A raw observation is one flat array, because each extra array costs time in every environment step,
in every call into JAX and in every replay lookup. Checkpoints store it in this layout:

- Without images, it is the float32 vector of the observation's components. A component is one
  number, which is either continuous or a category index (see `Spec.category_counts`).
- With images, it is a uint8 vector: the four bytes of each component, followed by the pixels.
- An action mask is stored among the components, at `spec.mask_components`, with 0 for a valid
  action and 1 for an invalid one. Each entry is declared as a component with a single category, so
  normalisation skips it, and one-hot encoding yields 1 for a valid action at `spec.mask_features`.
  The mask thus reaches buffers, networks and exports with no code path of its own.

Read a raw observation only through `unpack_observation`, `get_raw_columns` and `get_action_mask`.
`observation_history` describes what is appended to it in a run with `history`.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.preprocessing.observation_history import HistoryWindow
from acritic.spaces.mask_ops import has_valid_action
from acritic.spaces.spec import Spec
from acritic.transition import Transition

COMPONENT_BYTES = 4


class UnpackedObservation(NamedTuple):
    """The float32 `components` of raw observations, and their uint8 `pixels` if there are any."""

    components: Array
    pixels: Array | None


def unpack_observation(spec: Spec, raw_obs: Array) -> UnpackedObservation:
    """Split `raw_obs` into its components and pixels, ignoring any appended history."""
    raw_obs = raw_obs[..., : spec.raw_size]
    if not spec.image_shapes:
        return UnpackedObservation(raw_obs, None)
    component_count = len(spec.category_counts)
    pixel_start = COMPONENT_BYTES * component_count
    shape = (*raw_obs.shape[:-1], component_count, COMPONENT_BYTES)
    component_bytes = raw_obs[..., :pixel_start].reshape(shape)
    components = jax.lax.bitcast_convert_type(component_bytes, jnp.float32)
    return UnpackedObservation(components, raw_obs[..., pixel_start:])


def get_raw_columns(spec: Spec, components: range) -> slice:
    """Return the slice of a raw observation's last axis that stores `components`."""
    width = COMPONENT_BYTES if spec.image_shapes else 1
    return slice(width * components.start, width * components.stop)


def get_action_mask(spec: Spec, raw_obs: Array) -> Array:
    """Return the action mask in `raw_obs`, which is true for each valid action."""
    components = unpack_observation(spec, raw_obs).components
    return components[..., spec.mask_components.start : spec.mask_components.stop] == 0


def encode_one_hot(
    category_counts: tuple[int, ...], indices: Array, continuous_values: Array
) -> list[Array]:
    """One-hot encode the categorical components, and pass the continuous ones through.

    Args:
        category_counts: Each component's number of categories, or 0 if it is continuous.
        indices: The array `[..., components]` from which category indices are read.
        continuous_values: The array `[..., components]` from which continuous values are read.

    Returns:
        Arrays of features, to be concatenated along the last axis.
    """
    parts = []
    start = 0
    for category_count, group in itertools.groupby(category_counts):
        stop = start + len(list(group))
        if category_count:
            categories = np.arange(category_count, dtype=np.float32)
            one_hot = indices[..., start:stop, None] == categories
            parts.append(one_hot.reshape(*one_hot.shape[:-2], -1).astype(jnp.float32))
        else:
            parts.append(continuous_values[..., start:stop])
        start = stop
    return parts


def encode_history(
    spec: Spec,
    components: Array,
    window: HistoryWindow,
    normalise_components: Callable[[Array], Array],
    normalise_change: Callable[[Array], Array],
) -> list[Array]:
    """Encode the latest change of the components, the earlier components and the last actions.

    Args:
        spec: The environment's spec, with `history` above 0.
        components: The current observation's components.
        window: The earlier observations and actions.
        normalise_components: Normalises the components of one observation.
        normalise_change: Normalises the difference between consecutive observations. It has its
            own scale, because a velocity would be tiny on the scale of a position.

    Returns:
        Arrays of features, to be concatenated along the last axis.
    """
    batch_shape = components.shape[:-1]
    category_counts = spec.category_counts
    parts = []
    if spec.history > 1 and category_counts:
        # Hindsight replaces the current goal, so earlier observations must not reveal the old one.
        desired_goal = spec.goals.desired if spec.goals else ()
        is_visible = ~np.isin(range(len(category_counts)), desired_goal)
        earlier = window.components.reshape(*batch_shape, spec.history - 1, -1)
        change = normalise_change(components - window.components[..., : len(category_counts)])
        earlier_parts = encode_one_hot(category_counts, earlier, normalise_components(earlier))
        earlier_features = jnp.concatenate(earlier_parts, axis=-1)
        earlier_features *= np.repeat(is_visible, np.maximum(category_counts, 1)).astype("f4")
        has_change = is_visible & np.equal(category_counts, 0)
        parts += [change * has_change.astype("f4"), earlier_features.reshape(*batch_shape, -1)]
    actions = window.actions.reshape(*batch_shape, spec.history, -1)
    action_category_counts = spec.nvec + (0,) * len(spec.bounded)
    action_parts = encode_one_hot(action_category_counts, actions - 1, actions)
    return [*parts, jnp.concatenate(action_parts, axis=-1).reshape(*batch_shape, -1)]


def stack_frames(spec: Spec, frames: Array) -> list[Array]:
    """Return each image in `frames`, of shape `[..., history, pixels]`, with time as channels."""
    batch_shape = frames.shape[:-2]
    image_ends = np.cumsum([math.prod(shape) for shape in spec.image_shapes])
    images = jnp.split(frames, image_ends[:-1], -1)
    parts = []
    for (_, _, channel_count), image in zip(spec.image_shapes, images, strict=True):
        image = image.reshape(*batch_shape, spec.history, -1, channel_count)
        parts.append(image.swapaxes(-3, -2).reshape(*batch_shape, -1))
    return parts


def ensure_valid_action(spec: Spec, features: Array) -> Array:
    """Return `features` with every action marked as valid wherever the mask allows none.

    An episode's final observation may allow no action, but its value must still be finite.
    """
    columns = slice(spec.mask_features.start, spec.mask_features.stop)
    has_no_action = ~has_valid_action(features[..., columns] > 0, spec.nvec, jnp)
    return features.at[..., columns].add(jnp.repeat(has_no_action, np.array(spec.nvec), axis=-1))


def append_restart_flags(batch: Transition) -> Transition:
    """Append a feature that is 1 where an observation doesn't follow the previous one in time.

    A recurrent network restarts there from the cell state that was recorded during acting.

    Args:
        batch: Sequences with leading axes `[length, sequences]`.
    """
    span = jnp.ones_like(batch.step) if batch.span is None else batch.span

    def is_consecutive(step: Array) -> Array:
        return step == jnp.roll(step, 1, axis=0) + 1

    def append_flag(features: Array, is_continuation: Array) -> Array:
        return jnp.concatenate([features, ~is_continuation[..., None]], axis=-1)

    follows_episode_end = jnp.roll(batch.ended & (span == 1), 1, axis=0)
    obs_continues = is_consecutive(batch.step) & ~follows_episode_end
    next_obs_continues = obs_continues & is_consecutive(batch.step + span)
    return batch._replace(
        obs=append_flag(batch.obs, obs_continues),
        next_obs=append_flag(batch.next_obs, next_obs_continues),
    )
