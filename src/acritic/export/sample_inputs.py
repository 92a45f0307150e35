"""Generate the inputs on which an export is compared with its policy."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from acritic.export.deterministic_policy import DeterministicPolicy
from acritic.spaces.mask_ops import split_by_action
from acritic.spaces.observations import ObservationLeaf, build_act_arguments

MAX_FINITE_BOUND = 1e30  # a bound of larger magnitude is treated as infinite
GROUP_COUNT = 4  # typical values, uniform values, corners and outliers


class SampleInputs(NamedTuple):
    """A batch of inputs for an exported policy.

    Attributes:
        leaves: The policy's inputs.
        values: For each leaf, an array of shape `[count, *shape]` with the dtype of its space.
    """

    leaves: list[ObservationLeaf]
    values: list[np.ndarray]

    @property
    def states(self) -> np.ndarray:
        """The state vectors, which have no columns if the policy has no history."""
        if self.leaves[-1].root == "state":
            return self.values[-1]
        return np.zeros((len(self.values[0]), 0), np.float32)

    def to_act_arguments(self) -> list[dict[str, Any]]:
        """Return the keyword arguments of the exported `act` for each sample."""
        return build_act_arguments(self.leaves, self.values)

    def encode_observations(self, policy: DeterministicPolicy) -> np.ndarray:
        """Return the observations and masks as `policy.compute_outputs` takes them."""
        codec = policy.codec.observations
        rows = self.to_act_arguments()
        return np.array([codec.flatten(row["obs"], row.get("mask")) for row in rows])


def generate_sample_inputs(policy: DeterministicPolicy) -> SampleInputs:
    """Return up to 512 reproducible inputs for `policy`, or fewer if its observations are large.

    A quarter each follow the training statistics, are uniform over the space, lie on its corners,
    and lie far outside it.
    """
    rng = np.random.default_rng(0)
    group_size = int(np.clip(2**20 // policy.spec.obs_size, 4, 128))
    count = GROUP_COUNT * group_size
    masks = np.zeros(0)
    if policy.spec.mask_components:
        masks = _sample_masks(policy.spec.nvec, count, rng)
    values, start = [], 0
    for leaf in policy.codec.observations.leaves:
        size = math.prod(leaf.space.shape)
        mean_and_std = None
        if leaf.axes is None:
            mean_and_std = _get_training_moments(policy, leaf, slice(start, start + size))
            start += size
        if leaf.is_mask:
            samples, masks = masks[:, :size], masks[:, size:]
        elif leaf.counts is None or leaf.starts is None:
            samples = _sample_box(leaf.space, mean_and_std, (group_size, size), rng)
        else:
            samples = leaf.starts + rng.integers(leaf.counts, size=(count, size))
        if leaf.root:
            values.append(samples.astype(leaf.space.dtype).reshape(count, *leaf.space.shape))
    if policy.state_size:
        encoded_obs = SampleInputs(policy.inputs[:-1], values).encode_observations(policy)
        values.append(_sample_states(policy, encoded_obs))
    return SampleInputs(policy.inputs, values)


def _get_training_moments(
    policy: DeterministicPolicy, leaf: ObservationLeaf, components: slice
) -> np.ndarray | None:
    """Return the centre and scale of `leaf` in training as two rows, or None if unknown."""
    moments, scaling = policy.statistics.readings, policy.statistics.scaling
    if moments is None or not moments.samples > 0:
        return None
    offset, scale = (scaling.offset, scaling.scale) if scaling else (moments.offset, moments.std)
    result = np.array([moments.origin + offset, scale], float)[:, components]
    if leaf.origin is not None:
        result[0] += leaf.origin
    return result


def _sample_masks(nvec: tuple[int, ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """Return masks that allow from one to all of the values of each action entry."""
    scores = split_by_action(rng.random((count, sum(nvec))), nvec)
    threshold = rng.random((count, 1))
    return np.hstack([(x < threshold) | (x == x.min(1, keepdims=True)) for x in scores])


def _sample_states(policy: DeterministicPolicy, encoded_obs: np.ndarray) -> np.ndarray:
    """Return the states after episodes of 0 or more steps through the preceding observations."""
    states = np.zeros((len(encoded_obs), policy.state_size), np.float32)
    for steps_left in range(policy.spec.history + 3, 0, -1):
        outputs = policy.compute_outputs(np.roll(encoded_obs, steps_left, axis=0), states)
        states = outputs[:, policy.spec.action_size :]
        states = np.where(np.isfinite(states), states, 0).astype(np.float32)
        states[steps_left - 1 :: 2 * policy.spec.history + 7] = 0  # these rows start an episode
    return states


def _sample_box(
    space: Box, mean_and_std: np.ndarray | None, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Return `GROUP_COUNT` groups of flat values, each of `shape`, that fit `space.dtype`."""
    low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
    has_low, has_high = low > -MAX_FINITE_BOUND, high < MAX_FINITE_BOUND
    low = np.where(has_low, low, np.where(has_high, high - 6, -3))
    high = np.where(has_high, high, low + 6)
    mean, std = ((low + high) / 2, (high - low) / 6) if mean_and_std is None else mean_and_std

    typical = mean + std * rng.standard_normal(shape)
    uniform = rng.uniform(low, high, shape)
    corners = np.where(rng.random(shape) < 0.5, low, high)
    corners[0], corners[1], corners[2] = low, high, 0
    # In each outlier, from 10% to all of the components move by 10 to 10⁹ standard deviations.
    distance = 10 ** rng.uniform(1, 9, (shape[0], 1)) * np.where(std > 0, std, 1)
    is_moved = rng.random(shape) < np.linspace(1, 0.1, shape[0])[:, None]
    outliers = typical + is_moved * rng.choice([-1, 1], shape) * distance

    samples = np.concatenate([typical, uniform, corners, outliers])
    if space.dtype.kind == "f":
        max_value = min(float(np.finfo(space.dtype).max), float(np.finfo(np.float32).max))
        return samples.clip(-max_value, max_value)
    if space.dtype == bool:
        return samples.round().clip(0, 1)
    limits = np.iinfo(space.dtype)
    return samples.round().clip(max(limits.min, -(2**62)), min(limits.max, 2**62))
