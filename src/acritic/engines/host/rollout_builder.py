"""Stacking the transitions of single vector steps into rollouts of shape [steps, env_count]."""

import operator

import jax
import numpy as np

from acritic.storage import pytrees
from acritic.storage.migrations import Arrays
from acritic.transition import Transition
from acritic.types import PyTree


class RolloutBuilder:
    """Accumulates rows, which are the transitions of one vector step, until a rollout is complete.

    A sub-environment is inactive in a row if that step only performed a deferred reset. Such
    entries are not counted as steps, and `take_rollout` removes them.

    Args:
        env_count: The number of sub-environments.

    Attributes:
        rows: The latest rows, which haven't been stacked yet.
        total_steps: The number of transitions so far.
        pending_steps: The number of transitions in the incomplete rollout.
    """

    def __init__(self, env_count: int) -> None:
        self.env_count = env_count
        self.rows: list[Transition] = []
        self.total_steps = 0
        self.pending_steps = 0
        self._segments: list[Transition] = []  # stacked rows, which precede `rows`
        self._active_masks: list[np.ndarray | None] = []  # for each row; None if all are active

    def append_row(self, row: Transition, is_active: np.ndarray | None = None) -> None:
        """Append a row, in which `is_active` marks the transitions; by default all entries."""
        self.rows.append(row)
        self._active_masks.append(is_active)
        step_count = self.env_count if is_active is None else int(is_active.sum())
        self.total_steps += step_count
        self.pending_steps += step_count

    def append_segment(self, segment: Transition) -> None:
        """Append transitions with leading axes [steps, env_count], all of which are active."""
        self._segments = [*self._list_segments(), segment]
        self.rows = []
        self._active_masks += [None] * len(segment.reward)
        self.total_steps += segment.reward.size
        self.pending_steps += segment.reward.size

    def truncate_last_row(self, is_truncated: np.ndarray) -> None:
        """Mark the last transitions of sub-environments whose next steps don't continue them."""
        if self.rows:
            self.rows[-1] = self.rows[-1]._replace(truncated=self.rows[-1].truncated | is_truncated)

    def take_rollout(self, rollout_size: int) -> Transition:
        """Remove and return the first `rollout_size` transitions, which must reach the last row."""
        rollout = _concatenate_segments(self._list_segments())
        last_rows = self.rows[-1:]
        is_dense = len(self._active_masks) * self.env_count == rollout_size
        is_active = None if is_dense else self._stack_active_masks()
        self.rows = []
        self._segments = []
        self._active_masks = []
        self.pending_steps -= rollout_size
        if is_active is None:
            return rollout
        if self.pending_steps:
            # The last row's surplus transitions start the next rollout.
            kept_count = is_active[-1].sum() - self.pending_steps
            is_surplus = is_active[-1] & (np.cumsum(is_active[-1]) > kept_count)
            is_active[-1] &= ~is_surplus
            self.rows = last_rows
            self._active_masks = [is_surplus]
        return remove_reset_steps(rollout, is_active)

    def get_snapshot(self, empty_transition: Transition) -> Arrays:
        """Return the arrays for a checkpoint. `empty_transition` gives the shapes of a row."""
        # With a dummy first row, the arrays have their shapes even if there are no other rows.
        padded = _concatenate_segments([_stack_rows([empty_transition]), *self._list_segments()])
        return pytrees.to_arrays(
            {
                "rows": jax.tree.map(lambda field: field[1:], padded),
                "real": self._stack_active_masks(),
                "step": np.int32(self.total_steps),
            }
        )

    def restore_snapshot(self, arrays: Arrays, empty_transition: Transition) -> None:
        """Restore the state that `get_snapshot` returned."""
        row_count = len(arrays["real"])
        template = {
            "rows": pytrees.stack_shapes(empty_transition, row_count),
            "real": np.ones((row_count, self.env_count), bool),
        }
        saved = pytrees.from_arrays(template, arrays)
        self.rows = [jax.tree.map(operator.itemgetter(i), saved["rows"]) for i in range(row_count)]
        self._active_masks = list(saved["real"])
        self.pending_steps = int(saved["real"].sum())
        self.total_steps = int(arrays["step"])

    def _list_segments(self) -> list[Transition]:
        return [*self._segments, _stack_rows(self.rows)] if self.rows else self._segments

    def _stack_active_masks(self) -> np.ndarray:
        all_active = np.ones(self.env_count, bool)
        masks = [all_active if mask is None else mask for mask in self._active_masks]
        return np.array(masks, bool).reshape(-1, self.env_count)


def remove_reset_steps(rollout: Transition, is_active: np.ndarray) -> Transition:
    """Rearrange the active entries of `rollout` into a rollout with the same number of columns.

    The sub-environments' transitions are concatenated and split into equal columns. Wherever a
    column doesn't continue with the same sub-environment, the transition is marked as truncated,
    so that return estimators bootstrap there, as they do at the end of any rollout.

    Args:
        rollout: Transitions with leading axes [steps, env_count].
        is_active: Marks the entries to keep. Their number must be a multiple of env_count.
    """
    env_count = is_active.shape[1]
    env_indices, row_indices = np.nonzero(is_active.T)
    is_cut = np.append(env_indices[1:] != env_indices[:-1], True).reshape(env_count, -1).T
    is_cut[-1] = True
    indices = row_indices.reshape(env_count, -1).T, env_indices.reshape(env_count, -1).T
    dense = jax.tree.map(lambda field: field[indices], rollout)
    return dense._replace(truncated=dense.truncated | is_cut)


def _concatenate_segments(segments: list[Transition]) -> Transition:
    if len(segments) == 1:
        return segments[0]
    return jax.tree.map(lambda *fields: np.concatenate(fields), *segments)


def _stack_rows(rows: list[Transition]) -> Transition:
    def stack_field(values: tuple) -> PyTree:
        # Flattening every row as a pytree would be slow, so only nested fields are flattened.
        if values[0] is None:
            return None
        if isinstance(values[0], np.ndarray):
            return np.array(values)
        return jax.tree.map(lambda *leaves: np.array(leaves), *values)

    return Transition._make(map(stack_field, zip(*rows, strict=True)))
