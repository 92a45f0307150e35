"""Encodes an observation of any supported space as one flat array, the raw observation.

A raw observation holds the float32 components in the order of the space. Categories are counted
from 0. A component's origin, a large constant offset, is subtracted so that float32 keeps its
variation. An action mask counts among the components, with 0 for a valid action and 1 otherwise.
If the space has images, the array is uint8 instead: the bytes of the components, and then each
image with its channels last.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from acritic.errors import AcriticError
from acritic.spaces.actions import ActionCodec
from acritic.spaces.masks import MASK_KEY, MASK_METHOD, MaskCodec, MaskSource, flatten_mask
from acritic.spaces.serialisation import KeyPath, format_path, get_categories, iter_leaf_spaces
from acritic.spaces.spec import Grid, ObservationPart, get_image_shape
from acritic.utils.array_conversion import to_numeric_array

MIN_IMAGE_SIDE = 8
MAX_COMPONENTS = 2**20


class ObservationLeaf(NamedTuple):
    """One array of an observation, or the action mask that accompanies it.

    Attributes:
        path: The keys that lead to the array in a Dict or Tuple observation.
        space: The array's space.
        counts: For a discrete space, the number of categories of each entry.
        starts: For a discrete space, the first category of each entry.
        axes: For an image, its axes for height, width and then channels.
        origin: What is subtracted from real components before they become float32.
        is_mask: Whether the array is an action mask, or a part of one.
        root: The argument of `act` that holds the array, "obs" or "mask". None if it is ignored.
    """

    path: KeyPath
    space: Any
    counts: np.ndarray | None
    starts: np.ndarray | None
    axes: tuple[int, ...] | None
    origin: np.ndarray | None = None
    is_mask: bool = False
    root: str | None = "obs"

    def get_value(self, obs: Any) -> Any:
        """Return this leaf's item of `obs`, or a constant if the leaf is ignored.

        Raises:
            AcriticError: If `obs` has no such item.
        """
        if self.root is None:
            return np.resize(0 if self.starts is None else self.starts, self.space.shape)
        try:
            for key in self.path:
                obs = obs[key]
        except (LookupError, TypeError):
            raise AcriticError(
                f"The observation space has {format_path(self.path)}, but the observation doesn't. "
                "Give a dict for a Dict space, and a tuple for a Tuple."
            ) from None
        return obs

    def get_checked_value(self, obs: Any) -> np.ndarray:
        """Return this leaf's item of `obs` as an array with the shape of `space`.

        Raises:
            AcriticError: If the item isn't numeric, has another shape, or is an invalid category
                or pixel value. A real value may lie outside its bounds.
        """
        value = self.get_value(obs)
        array = to_numeric_array(value)
        if array is None:
            raise AcriticError(
                f"The {format_path(self.path)} must be numbers of shape {self.space.shape}, "
                f"not {value!r:.80}."
            )
        if array.shape != self.space.shape and not array.size == math.prod(self.space.shape) == 1:
            raise AcriticError(
                f"The {format_path(self.path)} has shape {array.shape}, but its space, "
                f"{self.space}, has shape {self.space.shape}. Change one to match the other."
            )
        if self.counts is not None:
            index = array.ravel() - self.starts
            if not ((index >= 0) & (index < self.counts) & (index % 1 == 0)).all():
                expected = "0 and 1" if self.is_mask else self.space
                raise AcriticError(
                    f"The {format_path(self.path)} {value} is not in {expected}. "
                    "Give only integers in that range."
                )
        if self.axes and array.dtype != np.uint8 and not (array == array.astype(np.uint8)).all():
            raise AcriticError(
                f"The {format_path(self.path)} is {array.dtype} from {array.min()} to "
                f"{array.max()}, but its space holds integers from 0 to 255. Return a uint8 array."
            )
        return array.reshape(self.space.shape)


class ObservationCodec:
    """Encodes the members of an observation space as raw observations.

    Args:
        space: The observation space of a single environment.
        origins: An offset to subtract from each component, or None for zeros.
        masked: The source of the action mask and the codec of the actions, or None for no mask.
        ignored_keys: Top-level keys that are encoded as zeros, and may be absent. A deployed
            policy ignores its `critic_only` keys.

    Attributes:
        leaves: The arrays of an observation, and then a separate mask if there is one.
        numeric_leaves: The leaves that become components.
        image_leaves: The leaves that stay bytes.
        category_counts: For each component, 0 if it is real, or else its number of categories.
        image_shapes: The height, width and channel count of each image.
        size: The length of a raw observation.
        dtype: The dtype of a raw observation.
        mask: The codec of the action mask within a raw observation, or None.
        takes_mask: Whether the mask is passed separately from the observation.
        is_plain: Whether encoding is only a conversion to a flat float32 array.

    Raises:
        AcriticError: If `space` is unsupported, empty or too large.
    """

    def __init__(
        self,
        space: Space,
        origins: Sequence[float] | None = None,
        masked: tuple[MaskSource, ActionCodec] | None = None,
        ignored_keys: Sequence[str] = (),
    ) -> None:
        self.space = space
        self.origins = origins
        self.masked = masked
        self.ignored_keys = ignored_keys
        mask_source = masked[0] if masked else None
        self.takes_mask = mask_source == "apart"  # the mask is outside the observation

        self.leaves = [
            _create_leaf(path, leaf_space, mask_source, ignored_keys)
            for path, leaf_space in iter_leaf_spaces(space)
        ]
        if masked and self.takes_mask:
            mask_space = spaces.Box(0, 1, (sum(masked[1].nvec),), bool)
            self.leaves.append(_create_mask_leaf((), mask_space, "mask"))
        if origins is not None:
            self.leaves = list(_assign_origins(self.leaves, np.array(origins, float)))
        self.numeric_leaves = [leaf for leaf in self.leaves if leaf.axes is None]
        self.image_leaves = [leaf for leaf in self.leaves if leaf.axes is not None]
        if sum(math.prod(leaf.space.shape) for leaf in self.numeric_leaves) > MAX_COMPONENTS:
            raise AcriticError(
                f"The observation has over {MAX_COMPONENTS:,} components. "
                "If it is an image, make it a Box of uint8 from 0 to 255."
            )

        self.category_counts = tuple(
            count for leaf in self.numeric_leaves for count in _get_category_counts(leaf)
        )
        self.image_shapes = tuple(
            get_image_shape(leaf.space.shape, leaf.axes or ()) for leaf in self.image_leaves
        )
        has_images = bool(self.image_shapes)
        self.dtype = np.uint8 if has_images else np.float32
        self.size = len(self.category_counts)
        if has_images:
            self.size = 4 * self.size + sum(map(math.prod, self.image_shapes))
        if self.size == 0:
            raise AcriticError(
                f"The observation space, {space}, holds no numbers. Give it at least one."
            )
        self.is_plain = isinstance(space, spaces.Box) and not (has_images or origins or masked)
        self.mask: MaskCodec | None = None
        if masked:
            mask_components = self._find_components(lambda leaf: leaf.is_mask)
            self.mask = MaskCodec(masked[1], mask_components, has_images)

    @property
    def parts(self) -> tuple[ObservationPart, ...]:
        """The features of each leaf: first the numeric leaves, and then the images."""
        leaves = self.numeric_leaves + self.image_leaves
        sizes = [
            math.prod(leaf.space.shape) if leaf.counts is None else sum(_get_category_counts(leaf))
            for leaf in leaves
        ]
        limits = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return tuple(
            ObservationPart(leaf.path, range(start, stop))
            for leaf, (start, stop) in zip(leaves, limits, strict=True)
        )

    @property
    def grids(self) -> tuple[Grid, ...]:
        """The numeric leaves with the shape of an image. A cell's categories become channels."""
        grids = []
        for leaf, part in zip(self.numeric_leaves, self.parts, strict=False):
            shape = leaf.space.shape
            axes = _find_spatial_axes(shape)
            if not (axes and part.features and len(set(_get_category_counts(leaf))) == 1):
                continue
            # A long, narrow array is more likely a table, such as of days and their prices.
            if 1 / 2 <= shape[axes[0]] / shape[axes[1]] <= 2:
                features_per_cell = len(part.features) // math.prod(shape)
                grids.append(Grid(part.features, (*shape, features_per_cell), (*axes, len(shape))))
        return tuple(grids)

    def get_component_range(self, path: KeyPath) -> range:
        """Return the indices of the components of the leaf at `path`. They may be empty."""
        return self._find_components(lambda leaf: leaf.path == path)

    def _find_components(self, predicate: Callable[[ObservationLeaf], bool]) -> range:
        """Return the components of the numeric leaves that match, which must be adjacent."""
        sizes = [math.prod(leaf.space.shape) for leaf in self.numeric_leaves]
        indices = [index for index, leaf in enumerate(self.numeric_leaves) if predicate(leaf)]
        if not indices:
            return range(0)
        return range(sum(sizes[: indices[0]]), sum(sizes[: indices[-1] + 1]))

    def get_component_name(self, component: int) -> str:
        """Return a name for messages, such as `observation['speed'][2]`, of index `component`."""
        for leaf in self.numeric_leaves:
            size = math.prod(leaf.space.shape)
            if component < size:
                indices = np.unravel_index(component, leaf.space.shape)
                name = "action mask" if leaf.root == "mask" else format_path(leaf.path)
                return name + "".join(f"[{index}]" for index in indices)
            component -= size
        raise IndexError(component)

    def flatten(self, obs: Any, mask: Any = None) -> np.ndarray:
        """Return the raw form of one observation. It is a copy, so `obs` may be reused.

        Args:
            obs: A member of the observation space.
            mask: The action mask, if and only if `takes_mask` is true.

        Raises:
            AcriticError: If `obs` doesn't fit the space, or `mask` is missing or unexpected.
        """
        if mask is not None and not self.takes_mask:
            cause = (
                "reads its mask from the observation" if self.mask else "was trained without masks"
            )
            raise AcriticError(f"This policy {cause}, so it takes no mask=. Omit mask.")
        if self.is_plain and type(obs) is np.ndarray and obs.shape == self.space.shape:
            return obs.astype(np.float32).ravel()
        if self.takes_mask and mask is None:
            raise AcriticError(
                "This policy was trained with action masks, so it needs one to act: pass mask=, "
                f"as the environment gives it in info[{MASK_KEY!r}] or from {MASK_METHOD}()."
            )
        values = [leaf.get_checked_value(obs) for leaf in self.leaves if leaf.root != "mask"]
        if self.mask and self.takes_mask:
            values.append(flatten_mask(mask, self.mask.actions))
        return _pack_raw(*self.encode_leaves(values, np), np)

    def flatten_traced(self, obs: Any, jnp: Any, mask: Any = None) -> Any:
        """Return the raw form of a JAX environment's traced `obs` and flat `mask`.

        Compiled code can't raise, so a category outside its space becomes NaN, which stops the
        run. `jnp` is `jax.numpy`, which this module doesn't import because workers load it.

        Raises:
            AcriticError: If an array has the wrong shape.
        """
        values = [
            jnp.asarray(mask if leaf.root == "mask" else leaf.get_value(obs))
            for leaf in self.leaves
        ]
        for leaf, value in zip(self.leaves, values, strict=True):
            shape_only = leaf._replace(path=(), counts=None, root="obs")
            shape_only.get_checked_value(np.zeros(value.shape, np.uint8))
        components, pixels = self.encode_leaves(values, jnp)
        counts = np.array(self.category_counts)
        if counts.any():
            # A mask component has one category, but may be 0 or 1.
            counts += np.isin(range(len(counts)), self.mask.components if self.mask else ())
            is_valid = (components >= 0) & (components < counts) & (components % 1 == 0)
            components = jnp.where(is_valid | (counts == 0), components, np.nan)
        return _pack_raw(components, pixels, jnp)

    def flatten_rows(self, values: list[np.ndarray]) -> np.ndarray:
        """Return `[rows, size]` raw observations from a checked `[rows, *shape]` array per leaf."""
        return _pack_raw(*self.encode_leaves(values, np, (len(values[0]),)), np)

    def encode_leaves(
        self, values: list[Any], xp: Any, batch_shape: tuple[int, ...] = ()
    ) -> tuple[Any, Any]:
        """Encode one array for each leaf, without checking it.

        Args:
            values: Arrays of shape `[*batch_shape, *leaf.space.shape]`.
            xp: `numpy` or `jax.numpy`.
            batch_shape: The leading dimensions of every array.

        Returns:
            The float32 components, and the uint8 pixels or None if there is no image.
        """
        components, pixels = [], []
        batch_rank = len(batch_shape)
        for leaf, value in zip(self.leaves, values, strict=True):
            if leaf.axes is not None:
                image_axes = (batch_rank + axis for axis in leaf.axes)
                value = value.transpose(*range(batch_rank), *image_axes)
            value = value.reshape(*batch_shape, math.prod(leaf.space.shape))
            if leaf.axes is not None:
                pixels.append(value.astype(np.uint8))
            elif leaf.is_mask:
                components.append(1 - value.astype(np.float32))
            elif leaf.starts is not None and leaf.starts.any():
                components.append((value - leaf.starts).astype(np.float32))
            elif leaf.origin is not None:
                components.append((value - leaf.origin).astype(np.float32))
            else:
                components.append(value.astype(np.float32))
        if components:
            flat_components = xp.concatenate(components, -1)
        else:
            flat_components = xp.zeros((*batch_shape, 0), np.float32)
        return flat_components, xp.concatenate(pixels, -1) if pixels else None

    def get_components(self, raw: np.ndarray) -> np.ndarray:
        """Return the float32 components of `[..., size]` raw observations."""
        if not self.image_shapes:
            return raw
        return raw[..., : 4 * len(self.category_counts)].copy().view(np.float32)

    def check_finite(self, raw: np.ndarray) -> None:
        """Check `[..., size]` raw observations.

        Raises:
            AcriticError: If a component is NaN or infinite. The message names the first.
        """
        components = self.get_components(raw)
        if is_all_finite(components):
            return
        index = tuple(np.argwhere(~np.isfinite(components))[0])
        name = self.get_component_name(index[-1])
        if self.category_counts[index[-1]]:
            raise AcriticError(
                f"The environment's {name} is outside its space. "
                "Return a category of that space, or enlarge the space."
            )
        raise AcriticError(
            f"The environment's {name} is {components[index]}. "
            "Every observation component must be a finite float32."
        )


def build_act_arguments(
    leaves: Sequence[ObservationLeaf], columns: Sequence[Iterable]
) -> list[dict[str, Any]]:
    """Return the keyword arguments of `act` for each row, from one of `columns` for each leaf.

    A Tuple observation becomes a dict with integer keys, which is indexed in the same way.
    """
    rows = []
    for values in zip(*columns, strict=True):
        arguments: dict[Any, Any] = {}
        for leaf, value in zip(leaves, values, strict=True):
            *parent_keys, last_key = leaf.root, *leaf.path
            container = arguments
            for key in parent_keys:
                container = container.setdefault(key, {})
            container[last_key] = value
        rows.append(arguments)
    return rows


def is_all_finite(array: np.ndarray) -> bool:
    """Return `np.isfinite(array).all()`, in half of its time for a small `array`."""
    return np.count_nonzero(np.isfinite(array)) == array.size


def _pack_raw(components: Any, pixels: Any, xp: Any) -> Any:
    return components if pixels is None else xp.concatenate([components.view(np.uint8), pixels], -1)


def _create_leaf(
    path: KeyPath, space: Any, mask_source: MaskSource | None, ignored_keys: Sequence[str]
) -> ObservationLeaf:
    if mask_source == "key" and path[0] == MASK_KEY:
        return _create_mask_leaf(path, space, "obs")
    root = None if path and path[0] in ignored_keys else "obs"
    if not isinstance(space, spaces.Box):
        return ObservationLeaf(path, space, *get_categories(space), axes=None, root=root)
    has_pixel_range = space.dtype == np.uint8 and (space.high == 255).all()
    axes = _find_spatial_axes(space.shape) if has_pixel_range else None
    return ObservationLeaf(path, space, counts=None, starts=None, axes=axes, root=root)


def _create_mask_leaf(path: KeyPath, space: Any, root: str) -> ObservationLeaf:
    zeros = np.zeros(math.prod(space.shape), np.int64)
    return ObservationLeaf(path, space, zeros + 2, zeros, axes=None, is_mask=True, root=root)


def _assign_origins(
    leaves: list[ObservationLeaf], origins: np.ndarray
) -> Iterator[ObservationLeaf]:
    sizes = [0 if leaf.axes else math.prod(leaf.space.shape) for leaf in leaves]
    if origins.shape != (sum(sizes),) or not np.isfinite(origins).all():
        raise ValueError("its origins don't fit its observation space")
    for leaf, origin in zip(leaves, np.split(origins, np.cumsum(sizes)[:-1]), strict=True):
        yield leaf._replace(origin=origin) if origin.any() else leaf


def _get_category_counts(leaf: ObservationLeaf) -> list[int]:
    """Return 0 for each real entry of `leaf`. A mask entry has the single category "valid"."""
    if leaf.counts is None or leaf.is_mask:
        return [int(leaf.is_mask)] * math.prod(leaf.space.shape)
    return leaf.counts.tolist()


def _find_spatial_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the two largest adjacent axes and then the others, or None if those are too small."""
    if len(shape) < 2:
        return None
    pairs = list(itertools.pairwise(shape))
    first = pairs.index(max(pairs, key=lambda sides: (min(sides), sides[0] == sides[1])))
    if min(shape[first : first + 2]) < MIN_IMAGE_SIDE:
        return None
    return first, first + 1, *(axis for axis in range(len(shape)) if axis not in (first, first + 1))
