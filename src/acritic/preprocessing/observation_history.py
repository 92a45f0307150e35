"""The observation history and recurrent state that a policy carries through an episode.

This module owns the two packed layouts of a history. Other code uses the named fields.

- `HistoryState.vector` concatenates a flag that is 1 once the episode has started, the earlier
  components, the last actions, and each recurrent cell's state. It is one vector because the
  exported policies expose it as their `state`, and because each array that is passed to JAX costs
  time at every step.
- Before a rollout is stored, `attach_history` appends each history to its raw observation. Every
  `Experience`, including a user's, then stores and samples histories without knowing of them, and
  an n-step sample gets the history that belongs to its `next_obs`.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import PyTree


class RecurrentModule(eqx.Module):
    """A network with a recurrent cell, which reads the cell's state from its input features.

    Attributes:
        slot: The index of this network's state among the cell states that end the features.
    """

    slot: eqx.AbstractVar[int]

    @abc.abstractmethod
    def compute_next_state(self, obs: Array) -> Array:
        """Return the cell's state `[..., cell_size]` after one step on the features `obs`."""


class HistoryWindow(NamedTuple):
    """The unpacked fields of a `HistoryState`, each ordered from newest to oldest.

    Attributes:
        components: The components of the previous `history - 1` observations. An episode's first
            observation substitutes for those before it.
        pixels: The pixels of those observations, or None without images.
        actions: The last `history` actions. Discrete ones count from 1, so that 0 means none.
        cells: The concatenated states of the recurrent cells.
    """

    components: Array
    pixels: Array | None
    actions: Array
    cells: Array


class HistoryState(NamedTuple):
    """What a policy remembers of each environment's episode. It is all zeros at the start.

    Observations are stored raw, because the normalisation statistics change during training.

    Attributes:
        vector: The packed float32 values, as described in this module's docstring.
        pixels: The uint8 pixels of the earlier observations, or None without images.
    """

    vector: Array
    pixels: Array | None

    @classmethod
    def create_empty(cls, spec: Spec, env_count: int, networks: PyTree) -> "HistoryState | None":
        """Create the history at the start of an episode.

        Args:
            spec: The environment's spec.
            env_count: The number of parallel episodes.
            networks: A pytree of the networks whose recurrent cells need a state.

        Returns:
            NumPy arrays of zeros, or None if `spec.history` is 0.
        """
        if not spec.history:
            return None
        cell_count = len(_find_recurrent_modules(networks))
        size = _get_field_starts(spec).cells + spec.cell_size * cell_count
        vector: Any = np.zeros((env_count, size), np.float32)
        pixels: Any = np.zeros((env_count, _count_earlier_pixels(spec)), np.uint8)
        return cls(vector, pixels if spec.image_shapes else None)

    @classmethod
    def from_step(
        cls,
        spec: Spec,
        unpacked_obs: tuple[Array, Array | None],
        window: HistoryWindow,
        action: Array,
        cell_states: list[Array],
    ) -> "HistoryState":
        """Create the history after one more step.

        Args:
            spec: The environment's spec.
            unpacked_obs: The components and pixels of the step's observation.
            window: The history before the step.
            action: The action that was taken.
            cell_states: The next state of each recurrent cell.
        """

        def push_newest(newest: Array, queue: Array) -> Array:
            return jnp.concatenate([newest, queue], axis=-1)[..., : queue.shape[-1]]

        components, pixels = unpacked_obs
        components = push_newest(components, window.components)
        if pixels is not None and window.pixels is not None:
            pixels = push_newest(pixels, window.pixels)
        actions = push_newest(_encode_action(spec, action), window.actions)
        has_started = jnp.ones((*action.shape[:-1], 1), jnp.float32)
        vector = jnp.concatenate([has_started, components, actions, *cell_states], axis=-1)
        return cls(vector, pixels)

    def get_window(self, spec: Spec, components: Array, pixels: Array | None) -> HistoryWindow:
        """Unpack this history, given the current observation's `components` and `pixels`."""
        has_started, earlier_components, actions, cells = jnp.split(
            self.vector, list(_get_field_starts(spec)), axis=-1
        )

        def fill_at_episode_start(earlier: Array, current: Array) -> Array:
            # The empty slice keeps the list non-empty when `history` is 1.
            repeated = jnp.concatenate([current[..., :0], *[current] * (spec.history - 1)], axis=-1)
            return jnp.where(has_started > 0, earlier, repeated)

        earlier_components, earlier_pixels = jax.tree.map(
            fill_at_episode_start, (earlier_components, self.pixels), (components, pixels)
        )
        return HistoryWindow(earlier_components, earlier_pixels, actions, cells)

    def reset_where(self, is_first: PyTree, xp: Any = jnp) -> "HistoryState":
        """Return this history with zeros where `is_first` is true, using the array module `xp`."""
        return jax.tree.map(lambda field: xp.where(is_first[:, None], 0, field), self)

    def with_action(self, spec: Spec, action: Array) -> "HistoryState":
        """Return this history with its newest action replaced by `action`."""
        columns = _get_newest_action_columns(spec)
        vector = jnp.asarray(self.vector).at[:, columns].set(_encode_action(spec, action))
        return self._replace(vector=vector)

    def compute_action_change(self, spec: Spec, action: Array) -> Array:
        """Return the change from the newest action to `action`, or 0 at an episode's start."""
        has_started = self.vector[..., 0]
        newest_action = self.vector[..., _get_newest_action_columns(spec)]
        change = spec.compute_action_change(newest_action, _encode_action(spec, action), jnp)
        return has_started * change

    def append_to_observation(self, raw_obs: Array) -> Array:
        """Return one array that holds `raw_obs` followed by this history."""
        if self.pixels is None:
            return jnp.concatenate([raw_obs, self.vector], axis=-1)
        return jnp.concatenate([raw_obs, self.vector.view("u1"), self.pixels], axis=-1)

    @classmethod
    def extract_from_observation(cls, spec: Spec, obs_with_history: Array) -> "HistoryState":
        """Return the history that `append_to_observation` appended."""
        appended = obs_with_history[..., spec.raw_size :]
        if not spec.image_shapes:
            return cls(appended, None)
        pixel_start = appended.shape[-1] - _count_earlier_pixels(spec)
        vector_bytes, pixels = jnp.split(appended, [pixel_start], -1)
        return cls(vector_bytes.view("f4"), pixels)


class MemoryWithHistory(NamedTuple):
    """What a collector carries between steps in a run with `history`.

    Attributes:
        algorithm: The memory of `Algorithm.act`.
        history: The history for the next observation.
    """

    algorithm: PyTree
    history: HistoryState


class RecordWithHistory(NamedTuple):
    """A transition's `record` in a run with `history`, until `attach_history` unwraps it.

    Attributes:
        algorithm: The record that `Algorithm.act` returned.
        history: The history for `obs`.
        next_history: The history for `next_obs`.
    """

    algorithm: PyTree
    history: HistoryState
    next_history: HistoryState


def attach_history(spec: Spec, transitions: Transition) -> Transition:
    """Move the histories from the transitions' `record` into their observations.

    Args:
        spec: The environment's spec. If its `history` is 0, `transitions` is returned unchanged.
        transitions: Transitions whose `record` is a `RecordWithHistory`.

    Returns:
        Transitions with the algorithm's own `record`, and with each action's change from the
        previous action in `extras["change"]`, for the `smoothness` penalty.
    """
    if not spec.history:
        return transitions
    algorithm_record, history, next_history = transitions.record
    action_change = history.compute_action_change(spec, transitions.action)
    return transitions._replace(
        obs=history.append_to_observation(transitions.obs),
        next_obs=next_history.append_to_observation(transitions.next_obs),
        record=algorithm_record,
        extras=(transitions.extras or {}) | {"change": action_change},
    )


def compute_cell_states(networks: PyTree, obs: Array) -> list[Array]:
    """Return the next state of each recurrent cell in `networks`, given the features `obs`."""
    return [module.compute_next_state(obs) for module in _find_recurrent_modules(networks)]


def _find_recurrent_modules(networks: PyTree) -> list[RecurrentModule]:
    """Return one module for each slot that `networks` uses, in slot order."""
    nodes = jax.tree.leaves(networks, is_leaf=lambda node: isinstance(node, RecurrentModule))
    modules_by_slot = {node.slot: node for node in nodes if isinstance(node, RecurrentModule)}
    return [modules_by_slot[slot] for slot in sorted(modules_by_slot)]


def _encode_action(spec: Spec, action: Array) -> Array:
    """Clip `action` as the environment receives it, and count discrete entries from 1."""
    offset = np.float32([1] * len(spec.nvec) + [0] * len(spec.bounded))
    return spec.clip_action(action.astype(jnp.float32), jnp) + offset


class _FieldStarts(NamedTuple):
    """The index in `HistoryState.vector` at which each field after the flag starts."""

    components: int
    actions: int
    cells: int


def _get_field_starts(spec: Spec) -> _FieldStarts:
    actions_start = 1 + (spec.history - 1) * len(spec.category_counts)
    return _FieldStarts(1, actions_start, actions_start + spec.history * spec.action_size)


def _get_newest_action_columns(spec: Spec) -> slice:
    start = _get_field_starts(spec).actions
    return slice(start, start + spec.action_size)


def _count_earlier_pixels(spec: Spec) -> int:
    return (spec.history - 1) * spec.pixel_count
