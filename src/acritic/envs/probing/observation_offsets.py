"""Finds the components whose variation float32 would round away, and an origin for each.

An origin is subtracted in float64, before the conversion to float32. It is itself a float32
value, so that an export with float32 inputs subtracts it exactly.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

from acritic.spaces.observations import ObservationCodec, ObservationLeaf

# Below this ratio of range to magnitude, float32 leaves a component under 16,000 distinct values.
MAX_NARROW_RATIO = 2**-10
# The same ratio for the few observations of one reset, which may be close by coincidence.
MAX_INITIAL_NARROW_RATIO = 2**-17
LARGE_MAGNITUDE = 2**10  # from here, float32's resolution is coarser than 1e-4
ROUNDING_NOISE_RATIO = 1e-12  # below this ratio, a float64 component is in effect constant


class RecordingObservationCodec(ObservationCodec):
    """An observation codec that records its first observations in float64.

    Args:
        observations: The codec whose space, mask and ignored keys to use.
        origins: The offsets to subtract, in place of those of `observations`.
    """

    def __init__(
        self, observations: ObservationCodec, origins: Sequence[float] | None = None
    ) -> None:
        super().__init__(
            observations.space, origins, observations.masked, observations.ignored_keys
        )
        self.max_count = min(200, 2**22 // len(self.category_counts)) if self.category_counts else 0
        self.recorded: list[np.ndarray] = []

    def flatten(self, obs: Any, mask: Any = None) -> np.ndarray:
        if len(self.recorded) < self.max_count:
            parts = [_read_leaf(leaf, obs) for leaf in self.numeric_leaves]
            self.recorded.append(np.concatenate(parts, None, dtype=float, casting="unsafe"))
        return super().flatten(obs, mask)

    def find_origins(self) -> list[float] | None:
        """Return one origin for each component, or None if no recorded component needs one."""
        if not self.recorded:
            return None
        values = np.array(self.recorded)
        return _select_origins(self, values, _has_narrow_range(values, MAX_NARROW_RATIO))


class PrecisionMonitor(RecordingObservationCodec):
    """An observation codec that warns if its origins prove insufficient for a component."""

    def __init__(self, observations: ObservationCodec) -> None:
        super().__init__(observations, observations.origins)

    def flatten(self, obs: Any, mask: Any = None) -> np.ndarray:
        raw = super().flatten(obs, mask)
        if len(self.recorded) == self.max_count:
            # Later calls cost no more than those of a plain codec.
            self.flatten = super(RecordingObservationCodec, self).flatten  # type: ignore[method-assign]
            if self.recorded:
                self._warn_if_rounded(np.array(self.recorded) - (self.origins or 0))
        return raw

    def _warn_if_rounded(self, values: np.ndarray) -> None:
        """Warn of a component that float32 leaves with under a tenth of its distinct values."""
        is_suspect = _has_narrow_range(values, MAX_NARROW_RATIO) & ~_has_narrow_range(
            values, ROUNDING_NOISE_RATIO
        )
        for index in is_suspect.nonzero()[0]:
            column = values[:, index]
            if 10 * len(np.unique(column.astype(np.float32))) < len(np.unique(column)):
                warnings.warn(
                    f"The {self.get_component_name(index)} varies by only {np.ptp(column):.2g} "
                    f"around {column[0]:.9g}, which float32 rounds away. If the policy needs it, "
                    "give it narrow bounds in a float64 Box, or subtract its typical value.",
                    stacklevel=1,
                )
                return


def may_need_origins(observations: ObservationCodec) -> bool:
    """Return whether the space admits a component for which `find_initial_origins` gives one."""
    return any(
        _is_wider_than_float32(leaf.space.dtype)
        or np.abs(_get_bounds(leaf)).max(initial=0) >= LARGE_MAGNITUDE
        for leaf in observations.numeric_leaves
        if isinstance(leaf.space, spaces.Box)
    )


def find_initial_origins(
    observations: ObservationCodec, obs: Any, env: Any = None
) -> list[float] | None:
    """Choose origins from the first observation alone, for an environment that isn't probed.

    A component that is given with more precision than float32 gets an origin if its magnitude is
    at least `LARGE_MAGNITUDE`, its bounds are narrow, or it barely differs between the
    sub-environments.

    Args:
        observations: The codec of the single observation space.
        obs: What `reset` returned, which is a batch if `env` is a vector environment.
        env: The environment that returned `obs`, if there is one.

    Returns:
        One origin for each component, or None if no component needs one.
    """
    if not observations.numeric_leaves:
        return None
    batch = list(iterate(env.observation_space, obs)) if isinstance(env, VectorEnv) else [obs]
    columns, selections = [], []
    for leaf in observations.numeric_leaves:
        values = np.array([_read_leaf(leaf, row).ravel() for row in batch])
        is_selected = np.zeros(values.shape[1], bool)
        if isinstance(leaf.space, spaces.Box) and _is_wider_than_float32(values.dtype):
            is_selected = (
                (np.abs(values).min(0) >= LARGE_MAGNITUDE)
                | _has_narrow_range(values.astype(float), MAX_INITIAL_NARROW_RATIO)
                | _has_narrow_range(np.vstack([values, _get_bounds(leaf)]), MAX_NARROW_RATIO)
            )
        columns.append(values.astype(float))
        selections.append(is_selected)
    return _select_origins(observations, np.hstack(columns), np.concatenate(selections))


def _read_leaf(leaf: ObservationLeaf, obs: Any) -> np.ndarray:
    return (
        leaf._replace(root=None).get_checked_value(obs)
        if leaf.is_mask
        else leaf.get_checked_value(obs)
    )


def _get_bounds(leaf: ObservationLeaf) -> np.ndarray:
    return np.array([leaf.space.low.ravel(), leaf.space.high.ravel()], float)


def _is_wider_than_float32(dtype: np.dtype) -> bool:
    return not np.can_cast(dtype, np.float32)


def _has_narrow_range(values: np.ndarray, max_ratio: float) -> np.ndarray:
    """For each column: whether float32 rounds it, and 0 < range < `max_ratio` × magnitude."""
    with np.errstate(all="ignore"):
        spread = np.ptp(values, axis=0)
        is_rounded = (values.astype(np.float32) != values).any(0)
        return is_rounded & (spread > 0) & (spread < max_ratio * np.abs(values[0]))


def _select_origins(
    observations: ObservationCodec, values: np.ndarray, is_selected: np.ndarray
) -> list[float] | None:
    """Return the first row of `values` for the selected real components, and 0 for the rest."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
    is_selected = (
        is_selected & np.isfinite(rounded).all(0) & np.equal(observations.category_counts, 0)
    )
    return np.where(is_selected, rounded[0], 0).tolist() if is_selected.any() else None
