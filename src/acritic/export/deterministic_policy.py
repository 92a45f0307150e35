"""The function that is exported: the greedy action, with its encoding and normalisation."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from acritic.preprocessing.features import unpack_observation
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.observation_history import HistoryState
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.actions import ActionPart
from acritic.spaces.array_actions import ArrayActionCodec
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.observations import ObservationLeaf
from acritic.spaces.spec import Spec
from acritic.types import Actor
from acritic.utils import jax_runtime

MAX_LISTED_COMPONENTS = 100  # in the header of an exported file


@dataclass(frozen=True)
class DeterministicPolicy:
    """The part of a policy that selects greedy actions, with any history as one state vector.

    Attributes:
        actor: The actor network.
        statistics: The statistics that normalise its observations.
        codec: The deployed codec, which doesn't read critic-only keys.
        title: One line of printable ASCII, which is copied into generated code.
    """

    actor: Actor
    statistics: RunningStatistics
    codec: SpaceCodec
    title: str

    @functools.cached_property
    def spec(self) -> Spec:
        return self.codec.build_spec()

    @property
    def params(self) -> PolicyParams:
        return PolicyParams(self.actor, None, self.statistics)

    @functools.cached_property
    def state_size(self) -> int:
        """The number of floats in the state vector, which is 0 for a policy without history."""
        history = HistoryState.create_empty(self.spec, 1, self.actor)
        return sum(array.size for array in jax.tree.leaves(history))

    @functools.cached_property
    def inputs(self) -> list[ObservationLeaf]:
        """The observation leaves that the actor reads, then any mask, then any state."""
        leaves = [leaf for leaf in self.codec.observations.leaves if leaf.root]
        if self.state_size:
            leaves.append(ObservationLeaf((), self._state_space, None, None, None, root="state"))
        return leaves

    @functools.cached_property
    def outputs(self) -> list[ActionPart]:
        """The action parts, then any next state, each with its columns in `compute_outputs`."""
        parts = list(self.codec.actions.parts)
        if self.state_size:
            columns = slice(self.spec.action_size, None)
            parts.append(ActionPart((), ArrayActionCodec(self._state_space), columns))
        return parts

    @property
    def _state_space(self) -> Box:
        return Box(-np.inf, np.inf, (self.state_size,))

    @property
    def header_lines(self) -> list[str]:
        """The description at the top of an exported file, as lines of printable ASCII."""
        lines = [self.title]
        ignored = np.flatnonzero(self.statistics.find_constant_components(self.spec))
        if len(ignored):
            lines.append("These inputs never varied in training, so the policy ignores them:")
        for index in ignored[:MAX_LISTED_COMPONENTS]:
            lines.append(f"  {escape_text(self.codec.observations.get_component_name(index))}")
        if len(ignored) > MAX_LISTED_COMPONENTS:
            lines.append(f"  and {len(ignored) - MAX_LISTED_COMPONENTS:,} more")
        return lines

    def compute_outputs(self, encoded_obs: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Run the policy in JAX, and return rows that hold a flat action and the next state."""
        params = jax.device_put(self.params, jax_runtime.get_cpu_device())
        return np.hstack(_act_on_encoded_obs(params, self.spec, encoded_obs, states))


def escape_text(text: str) -> str:
    """Return `text` as one line of printable ASCII, with Python's backslash escapes."""
    return ascii(text)[1:-1]


def act_with_flat_state(
    params: PolicyParams, spec: Spec, unpacked_obs: tuple, state: Array
) -> list[Array]:
    """Return the flat greedy action and, if the policy has a history, the next `state`.

    `unpacked_obs` is the pair of the observation's components and its pixels, which may be None.
    """
    history = HistoryState.create_empty(spec, 1, params.actor)
    if history:
        vector, pixels = jnp.split(state, [history.vector.size], axis=-1)
        history = HistoryState(vector, pixels if spec.image_shapes else None)
    action, history = params.act_on_unpacked(spec, history, unpacked_obs)
    if not history:
        return [action]
    arrays = [array.astype(jnp.float32) for array in jax.tree.leaves(history)]
    return [action, jnp.concatenate(arrays, axis=-1)]


@functools.partial(jax_runtime.jit_with_options, static_argnums=1)
def _act_on_encoded_obs(
    params: PolicyParams, spec: Spec, encoded_obs: Array, state: Array
) -> list[Array]:
    return act_with_flat_state(params, spec, unpack_observation(spec, encoded_obs), state)
