"""The shapes of observations and actions, as an algorithm sees them."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from acritic.errors import AcriticError

ActionKind = Literal["any", "discrete", "continuous", "bounded"]


class ObservationPart(NamedTuple):
    """One array of a Dict or Tuple observation."""

    keys: tuple[str | int, ...]  # as in obs[keys[0]][keys[1]]
    features: range  # its indices in the vector that networks see


class Grid(NamedTuple):
    """Observation components that have the spatial layout of an image."""

    features: range  # their indices in the vector that networks see
    shape: tuple[int, ...]  # of those features
    axes: tuple[int, ...]  # the axes of `shape` for height, width and then channels

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The height, width and channel count."""
        return get_image_shape(self.shape, self.axes)


class GoalComponents(NamedTuple):
    """The indices of `achieved_goal` and `desired_goal` among the observation components."""

    achieved: range
    desired: range


def get_image_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, int, int]:
    """Return the height, width and channel count of an array whose `axes` are in that order."""
    height, width, *channels = (shape[axis] for axis in axes)
    return height, width, math.prod(channels)


@dataclass(frozen=True)
class Spec:
    """The shapes of observations and actions after `SpaceCodec` has encoded them.

    A *component* is one number of an observation, outside its images. A *feature* is one input of
    a network. Networks see an observation as a float32 vector of `obs_size` features:

    1. the components in order, real ones normalised and categorical ones one-hot;
    2. with `history`, their latest change, the earlier components and the last actions;
    3. the scaled pixels of each image.

    An action is a vector of `action_size` numbers: the discrete actions as indices from 0, and
    then the continuous actions, scaled so that finite bounds are at ±1.

    Attributes:
        category_counts: For each component, 0 if it is real, or else its number of categories.
        image_shapes: The height, width and channel count of each image.
        grids: The arrays of components that get a convolutional encoder.
        padded: Whether convolutions pad their input, and so cover every row and column.
        nvec: The number of values of each discrete action.
        bounded: For each continuous action, whether both of its bounds are finite.
        max_episode_steps: The time limit, if the environment declares one.
        parts: The arrays of the observation, in the order of their features.
        effective_horizon: For how many steps an action affects the reward, for `defaults`.
        episode_length: The length of an episode of random actions, if probing measured it.
        on_gpu: Whether the environments are stepped on a GPU, for `defaults`.
        mask_components: The components that hold the action mask, in which 0 means valid. Each
            has one category, so its feature is 1 for a valid action.
        private: The features, among `parts`, that only critics see.
        goals: The components that hindsight relabels, or None without hindsight.
        history: The number of recent observations and actions that networks see.
        has_costs: Whether each step reports a cost.
        cell_size: The size of a recurrent network's state, or 0 for a feed-forward network.
    """

    category_counts: tuple[int, ...]
    image_shapes: tuple[tuple[int, int, int], ...]
    grids: tuple[Grid, ...] = field(default=(), kw_only=True)
    padded: bool = field(default=True, kw_only=True)
    nvec: tuple[int, ...]
    bounded: tuple[bool, ...]
    max_episode_steps: int | None = None
    parts: tuple[ObservationPart, ...] = ()
    effective_horizon: int = 100
    episode_length: int | None = field(default=None, kw_only=True)
    on_gpu: bool = False
    mask_components: range = range(0)
    private: tuple[range, ...] = ()
    goals: GoalComponents | None = None
    history: int = 0
    has_costs: bool = False
    cell_size: int = 0

    @property
    def gamma(self) -> float:
        """The discount factor for which 1 / (1 - γ) equals `effective_horizon`."""
        return round(1 - 1 / self.effective_horizon, 4)

    @property
    def is_discrete(self) -> bool:
        """Whether every action is discrete."""
        return not self.bounded

    @property
    def action_size(self) -> int:
        """The length of a flat action."""
        return len(self.nvec) + len(self.bounded)

    @property
    def obs_size(self) -> int:
        """The number of features that networks see."""
        return len(self.expand_feature_flags(np.zeros(self.frame_size + self.pixel_count, bool)))

    @property
    def raw_size(self) -> int:
        """The length of a raw observation: float32 values or, if it has images, bytes."""
        component_count = len(self.category_counts)
        return 4 * component_count + self.pixel_count if self.image_shapes else component_count

    @property
    def frame_size(self) -> int:
        """The number of features that the components of one observation give."""
        return sum(max(count, 1) for count in self.category_counts)

    @property
    def pixel_count(self) -> int:
        """The number of values in the images of one observation."""
        return sum(math.prod(shape) for shape in self.image_shapes)

    @property
    def convolved_feature_count(self) -> int:
        """The number of features that pass through a convolutional encoder."""
        stacked_pixel_count = self.pixel_count * max(self.history, 1)
        return stacked_pixel_count + sum(len(grid.features) for grid in self.grids)

    @property
    def stacked_image_shapes(self) -> tuple[tuple[int, int, int], ...]:
        """The image shapes with the frames of `history` stacked as channels."""
        frame_count = max(self.history, 1)
        return tuple(
            (height, width, channels * frame_count) for height, width, channels in self.image_shapes
        )

    @property
    def mask_features(self) -> range:
        """The features that are 1 for a valid action and 0 for an invalid one."""
        return self.get_feature_range(self.mask_components)

    def get_feature_range(self, components: range) -> range:
        """Return the indices of the features that encode `components`."""
        start, stop = (
            sum(max(count, 1) for count in self.category_counts[:end])
            for end in (components.start, components.stop)
        )
        return range(start, stop)

    def expand_feature_flags(self, flags: np.ndarray) -> np.ndarray:
        """Extend `flags` on the features in `parts` to the history features derived from them.

        Args:
            flags: Booleans of shape `[frame_size + pixel_count]`.

        Returns:
            Booleans of shape `[obs_size]`, which are false for the last actions.
        """
        frame_flags, pixel_flags = np.split(flags, [self.frame_size])
        sections = [frame_flags]
        if self.history > 1:
            sizes = np.maximum(self.category_counts, 1).astype(int)
            sections.append(frame_flags[np.cumsum(sizes) - sizes])  # the latest change
            sections.append(np.tile(frame_flags, self.history - 1))
        sections.append(np.zeros(self.history * (sum(self.nvec) + len(self.bounded)), bool))
        sections.append(np.repeat(pixel_flags, max(self.history, 1)))
        return np.concatenate(sections)

    def limit_steps_by_pixels(self, steps: int, pixels: int) -> int:
        """Return `steps`, or fewer if their images and grids would exceed `pixels` values.

        A run can stop only between rollouts, and learning from a rollout takes time in proportion
        to its pixels.
        """
        if not self.convolved_feature_count:
            return steps
        return min(steps, max(pixels // self.convolved_feature_count, 1))

    def clip_action(self, action: Any, xp: Any = np) -> Any:
        """Clip the bounded entries of a flat `action` to ±1, with the array module `xp`."""
        continuous_limits = [1 if is_bounded else np.inf for is_bounded in self.bounded]
        limit = np.float32([np.inf] * len(self.nvec) + continuous_limits)
        return xp.clip(action, -limit, limit)

    def compute_action_change(self, action: Any, next_action: Any, xp: Any = np) -> Any:
        """Return the mean change from `action` to `next_action`, as a fraction of the range.

        A discrete entry that differs counts as 1. `xp` is `numpy` or `jax.numpy`.
        """
        distance = xp.abs(self.clip_action(next_action, xp) - self.clip_action(action, xp))
        is_discrete = np.arange(self.action_size) < len(self.nvec)
        return xp.where(is_discrete, xp.minimum(distance, 1), distance / 2).mean(-1)

    def check_action_kind(self, kind: ActionKind, algorithm: str) -> None:
        """Check that the actions are of the `kind` that the algorithm named `algorithm` supports.

        Raises:
            AcriticError: If they aren't. The message names an algorithm that fits.
        """
        if kind != "any" and self.nvec and self.bounded:
            raise AcriticError(
                f"{algorithm} can't take actions that mix discrete and continuous parts. Use ppo."
            )
        if kind == "discrete" and not self.is_discrete:
            alternative = "sac" if all(self.bounded) else "ppo"
            raise AcriticError(
                f"{algorithm} needs discrete actions, and this environment's are continuous. "
                f"Use {alternative}."
            )
        if kind in ("continuous", "bounded") and self.is_discrete:
            raise AcriticError(
                f"{algorithm} needs continuous actions, and this environment's are discrete. "
                "Use ppo."
            )
        if kind == "bounded" and not all(self.bounded):
            raise AcriticError(
                f"{algorithm} needs finite action bounds, and action dimension "
                f"{self.bounded.index(False)} is unbounded. Give the Box its real limits, "
                "or use ppo."
            )
