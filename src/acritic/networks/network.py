"""The network inside every built-in actor and critic: an encoder, followed by a body."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.networks.encoders import Encoder
from acritic.networks.gru import GRU
from acritic.optim.hooks import zero_input_weights
from acritic.preprocessing.observation_history import RecurrentModule
from acritic.spaces.spec import Spec


class FeatureMask(eqx.Module):
    """Sets to 0 the `private` ranges of features, which only critics may read."""

    private: tuple[range, ...] = eqx.field(static=True)

    def __call__(self, obs: Array) -> Array:
        return _zero_ranges(obs, self.private)


class Network(eqx.Module):
    """Maps an observation, and for a Q function also an action, to a vector.

    Attributes:
        encoder: Replaces the observation's images and grids with embeddings.
        body: Maps the encoded observation, followed by any action, to the output.
        feature_mask: Hides the `critic_only` features from an actor; otherwise None.
    """

    encoder: Encoder
    body: Callable[[Array], Array]
    feature_mask: FeatureMask | None = None

    def __call__(self, obs: Array, *action: Array) -> Array:
        return self.body(jnp.concatenate([*self.compute_body_inputs(obs), *action], axis=-1))

    def mask_private_features(self, obs: Array) -> Array:
        """Return `obs` with zeros for the features that this network may not read."""
        return self.feature_mask(obs) if self.feature_mask else obs

    def compute_body_inputs(self, obs: Array) -> list[Array]:
        """Return the arrays that are concatenated into the body's input, apart from the action."""
        return [self.encoder(self.mask_private_features(obs))]

    def with_zero_input_weights(self, unused: np.ndarray) -> Self:
        """Return a copy whose body ignores the `unused` features that reach it unencoded."""
        unused_inputs = np.concatenate(self.encoder.select_non_grid_features(unused))
        return dataclasses.replace(self, body=zero_input_weights(self.body, unused_inputs))


class RecurrentNetwork(Network, RecurrentModule):
    """A `Network` whose body also reads the state of a GRU.

    Its input is the observation, followed by every network's recurrent state as recorded while
    acting. An input with three axes is a batch of sequences, with time first. Its last feature
    is then 1 at each step where the GRU restarts from the recorded state.

    Attributes:
        cell: The GRU.
        slot: The index of this network's state among the recorded states.
        obs_size: The number of features before the recorded states.
        goal_features: The features of the desired goal, which the GRU doesn't read.
    """

    cell: GRU = eqx.field(kw_only=True)
    slot: int = eqx.field(static=True, kw_only=True)
    obs_size: int = eqx.field(static=True, kw_only=True)
    goal_features: range = eqx.field(static=True, kw_only=True)

    def compute_body_inputs(self, obs: Array) -> list[Array]:
        """Return the encoded observation, and the GRU's state after reading it."""
        [encoded] = super().compute_body_inputs(obs[..., : self.obs_size])
        start = self.obs_size + self.slot * self.cell.size
        recorded_state = obs[..., start : start + self.cell.size]
        # Hindsight gives each step of a sequence a different goal, so the state must hold none.
        is_goal = np.isin(range(self.goal_features.stop), self.goal_features)
        is_goal = np.concatenate(self.encoder.select_non_grid_features(is_goal))
        cell_input = _zero_ranges(encoded, _find_true_ranges(is_goal))
        if obs.ndim == 3:
            restarts = obs[..., -1:] > 0
            return [encoded, self.cell.unroll_sequence(cell_input, recorded_state, restarts)]
        return [encoded, self.cell(cell_input, recorded_state)]

    def compute_next_state(self, obs: Array) -> Array:
        """Return the GRU's state after reading `obs`."""
        return self.compute_body_inputs(obs)[1]


def get_private_features(spec: Spec) -> tuple[range, ...]:
    """Return the ranges of network inputs, history included, that only critics may read."""
    is_private = np.zeros(spec.frame_size + spec.pixel_count, bool)
    for features in spec.private:
        is_private[features.start : features.stop] = True
    return _find_true_ranges(spec.expand_feature_flags(is_private))


def get_recurrent_layout(spec: Spec) -> dict[str, Any]:
    """Return the fields of `RecurrentNetwork` that `spec` determines, by name."""
    goal_features = spec.get_feature_range(spec.goals.desired if spec.goals else range(0))
    return {"obs_size": spec.obs_size, "goal_features": goal_features}


def _find_true_ranges(flags: np.ndarray) -> tuple[range, ...]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return tuple(range(start, stop) for start, stop in edges.reshape(-1, 2).tolist())


def _zero_ranges(x: Array, ranges: tuple[range, ...]) -> Array:
    """Return `x` with zeros in the sorted, disjoint `ranges` of its last axis."""
    edges = [edge for indices in ranges for edge in (indices.start, indices.stop)]
    segments = jnp.split(x, edges, axis=-1)
    segments[1::2] = map(jnp.zeros_like, segments[1::2])
    return jnp.concatenate(segments, axis=-1)
