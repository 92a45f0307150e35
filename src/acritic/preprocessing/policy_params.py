"""`PolicyParams`: a policy's networks and normalisation statistics, as one pytree."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from acritic.preprocessing.features import unpack_observation
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.observation_history import HistoryState, compute_cell_states
from acritic.spaces.spec import Spec
from acritic.types import Actor, PyTree


class PolicyParams(NamedTuple):
    """All the arrays that are needed to act on raw observations and to estimate their values.

    Attributes:
        actor: Maps features to an action distribution.
        critic: The algorithm's `Critic`, or None if it has none.
        statistics: Converts raw observations to features.
    """

    actor: Actor
    critic: PyTree
    statistics: RunningStatistics

    def act(
        self, spec: Spec, history: HistoryState | None, raw_obs: Array, key: Array | None = None
    ) -> tuple[Array, HistoryState | None]:
        """Compute actions for a batch of raw observations.

        Args:
            spec: The environment's spec.
            history: The actor's history, or None if `spec.history` is 0.
            raw_obs: Raw observations of shape `[envs, raw_size]`.
            key: A random key to sample the actions with, or None for the distribution's mode.

        Returns:
            The encoded actions, and the next history.
        """
        return self.act_on_unpacked(spec, history, unpack_observation(spec, raw_obs), key)

    def act_on_unpacked(
        self,
        spec: Spec,
        history: HistoryState | None,
        unpacked_obs: tuple[Array, Array | None],
        key: Array | None = None,
    ) -> tuple[Array, HistoryState | None]:
        """Do the same as `act`, for observations that are split into components and pixels."""

        def choose_action(obs: Array) -> tuple[Array]:
            distribution = self.actor(obs)
            return (distribution.mode() if key is None else distribution.sample(key),)

        # Without the critic, the history holds only the actor's recurrent state.
        actor_params = self._replace(critic=None)
        (action,), history = actor_params.apply_with_history(
            spec, history, unpacked_obs, choose_action
        )
        return action, history

    def apply_with_history(
        self,
        spec: Spec,
        history: HistoryState | None,
        unpacked_obs: tuple[Array, Array | None],
        act_fn: Callable[[Array], tuple],
    ) -> tuple[tuple, HistoryState | None]:
        """Call `act_fn` on the observations' features, and advance `history` by one step.

        Args:
            spec: The environment's spec.
            history: The history of both networks, or None if `spec.history` is 0.
            unpacked_obs: The observations' components and pixels.
            act_fn: Maps features to a tuple whose first item is the action.

        Returns:
            The result of `act_fn`, and the next history.
        """
        components, pixels = unpacked_obs
        window = None if history is None else history.get_window(spec, components, pixels)
        obs = self.statistics.encode_observation(spec, components, pixels, window)
        outputs = act_fn(obs)
        if window is None:
            return outputs, None
        cell_states = compute_cell_states((self.actor, self.critic), obs)
        return outputs, HistoryState.from_step(spec, unpacked_obs, window, outputs[0], cell_states)
