"""Access to observations and actions in the environment's own types, without float32 encoding."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from acritic.spaces.observations import ObservationCodec


class Passthrough:
    """`EnvHooks` that keep what controllers and recordings need from each sub-environment.

    Args:
        observations: The codec that says which components of an observation are read.
        replace_action: Maps a decoded action to the object that the environment receives.

    Attributes:
        env_obs: The latest observation, as the object that the environment returned.
        obs_values: A copy of each component of that observation, other than images.
        previous_obs_values: The same for the observation before the last step.
        env_actions: The last action, copied before the environment could modify it.

    Each attribute is a dict by the index of the sub-environment.
    """

    def __init__(
        self, observations: ObservationCodec, replace_action: Callable[[Any], Any] | None = None
    ) -> None:
        self.observations = observations
        self.replace_action = replace_action
        self.env_obs: dict[int, Any] = {}
        self.obs_values: dict[int, list[np.ndarray]] = {}
        self.previous_obs_values: dict[int, list[np.ndarray]] = {}
        self.env_actions: dict[int, Any] = {}

    def on_action(self, index: int, action: Any) -> Any:
        """See `EnvHooks.on_action`."""
        if self.replace_action:
            action = self.replace_action(action)
        self.env_actions[index] = copy.deepcopy(action)
        self.previous_obs_values[index] = self.obs_values[index]
        return action

    def on_observation(self, index: int, obs: Any, encoded_obs: np.ndarray) -> None:
        """See `EnvHooks.on_observation`."""
        values = []
        for leaf in self.observations.numeric_leaves:
            if leaf.root == "mask":
                assert self.observations.mask
                values.append(self.observations.mask.decode(encoded_obs[None])[0])
            elif leaf.root:
                dtype = None if leaf.counts is None else leaf.space.dtype
                values.append(np.array(leaf.get_checked_value(obs), dtype))
        self.env_obs[index] = obs
        self.obs_values[index] = values
