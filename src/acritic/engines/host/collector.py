"""The Python loop of acting and stepping, which training, evaluation and video all use.

A step is a fixed number of array operations, however many sub-environments there are. Only the end
of an episode runs Python code for a single sub-environment.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from acritic.engines.finite_checks import check_step_finite, create_missing_cost_error
from acritic.engines.host.rollout_builder import RolloutBuilder
from acritic.envs.seeding import ResetSnapshot
from acritic.envs.vector.base import EnvHooks, ResetResult, StepResult, VecEnv, merge_step_results
from acritic.spaces.codec import SpaceCodec
from acritic.storage import pytrees
from acritic.storage.migrations import Arrays
from acritic.transition import Transition
from acritic.types import Behaviour, PyTree

SeedFunction = Callable[[int, int], int | None]
"""Maps a sub-environment's index and an episode's number to the seed of its reset, if any."""

StepCallback = Callable[[Transition, StepResult, np.ndarray], None]
"""Receives a step's transition, the environment's result, and which sub-environments stepped."""


class EpisodeState(NamedTuple):
    """The current episode of each sub-environment. Every field has the leading axis [env_count]."""

    number: np.ndarray  # counted from 0 in each sub-environment
    step: np.ndarray  # the steps taken in the episode
    episode_return: np.ndarray
    obs: np.ndarray  # the encoded observation to act on next


class FinishedEpisode(NamedTuple):
    """The summary of an episode. Checkpoints store its fields by position."""

    env_index: int
    episode_return: float
    length: int
    terminated: bool
    is_cut: bool  # truncated by the collector's `max_episode_steps`, and not by the environment
    info: dict[str, float]  # the scalars in the `info` of the last step


class TransitionRecorder:
    """Computes actions, and turns their results into transitions and finished episodes.

    The caller steps the environment: it alternates between `act` and `observe`.

    Args:
        behaviour: Computes the actions.
        memory: The initial state of `behaviour`.
        codec: The codec of the environment's spaces.
        env_count: The number of sub-environments.
        max_episode_steps: The length at which episodes are truncated, if any.
        with_costs: Whether transitions get `info["cost"]`, which every step must then have.

    Attributes:
        episodes: The current episodes.
        behaviour_output: The action, memory and record from the last `act`, which `observe` reads.
        finished_episodes: The episodes that have ended. The caller clears this list.
        just_ended: The episodes that ended in the last step, by sub-environment.
        rollout_builder: Holds the transitions that the caller appends, and counts the steps.
    """

    def __init__(
        self,
        behaviour: Behaviour,
        memory: PyTree,
        codec: SpaceCodec,
        env_count: int,
        max_episode_steps: int | None,
        with_costs: bool = False,
    ) -> None:
        self.behaviour = behaviour
        self.memory = memory
        self.codec = codec
        self.observations = codec.observations
        self.actions = codec.actions
        self.max_episode_steps = max_episode_steps
        self.with_costs = with_costs
        self.episodes = EpisodeState(
            number=np.zeros(env_count, int),
            step=np.zeros(env_count, np.int32),
            episode_return=np.zeros(env_count),
            obs=np.zeros((env_count, self.observations.size), self.observations.dtype),
        )
        self.rollout_builder = RolloutBuilder(env_count)
        self.finished_episodes: list[FinishedEpisode] = []
        self.just_ended: dict[int, FinishedEpisode] = {}

    def act(self, weights: PyTree, is_active: np.ndarray | None = None) -> np.ndarray:
        """Return the encoded actions for the current observations, of shape [env_count, size].

        No state advances until `observe`, so a step that fails in between can be repeated.

        Args:
            weights: The first argument of `behaviour`.
            is_active: Marks the sub-environments whose next step is a transition; by default all.

        Raises:
            AcriticError: If the action mask of an active sub-environment forbids its action.
        """
        obs = self.episodes.obs
        is_first = self.episodes.step == 0
        total_steps = self.rollout_builder.total_steps
        self.behaviour_output = self.behaviour(weights, self.memory, obs, is_first, total_steps)
        actions = self.behaviour_output[0]
        if mask := self.observations.mask:
            rows = slice(None) if is_active is None else is_active
            mask.check_action_valid(obs[rows], actions[rows])
        return actions

    def observe(self, result: StepResult, is_active: np.ndarray | None = None) -> Transition:
        """Advance the episodes by the result of the last `act`, and return the transitions.

        Args:
            result: A row for every sub-environment.
            is_active: As for `act`. The other rows of the returned transitions are padding.

        Raises:
            AcriticError: If an observation or a reward isn't finite, or a required cost is missing.
        """
        number, step, episode_return, obs = self.episodes
        next_obs, exact_reward, terminated, truncated, info = result
        reward = exact_reward.astype(np.float32)
        check_step_finite(self.observations, next_obs, reward)
        extras = {"cost": _read_costs(info, is_active)} if self.with_costs else None

        length = step + 1
        episode_return = episode_return + exact_reward
        if is_active is not None:
            length = length * is_active
            episode_return = episode_return * is_active
        if self.max_episode_steps:
            truncated = truncated | (length >= self.max_episode_steps)
        self.episodes = EpisodeState(number, length, episode_return, next_obs)
        self.just_ended = {}
        for index in (terminated | truncated).nonzero()[0].tolist():
            self._finish_episode(index, result)
        action, self.memory, record = self.behaviour_output
        # Positional arguments, because keywords take a tenth of the time of this method.
        return Transition(
            obs, action, reward, next_obs, terminated, truncated, step, record, extras
        )

    def advance_episode(self, indices: int | np.ndarray) -> None:
        """Move the sub-environments that `indices` selects to the start of their next episode."""
        self.episodes.number[indices] += 1
        self.episodes.step[indices] = 0
        self.episodes.episode_return[indices] = 0

    def truncate_episodes(self, is_truncated: np.ndarray) -> None:
        """End the marked episodes without logging them, as when a resume can't restore them."""
        self.advance_episode(is_truncated)
        self.rollout_builder.truncate_last_row(is_truncated)

    def get_snapshot(self, empty_transition: Transition) -> Arrays:
        """Return the arrays for a checkpoint. `empty_transition` gives the shapes of a row."""
        arrays = pytrees.to_arrays({"memory": self.memory, "episodes": self.episodes})
        return arrays | self.rollout_builder.get_snapshot(empty_transition)

    def restore_snapshot(self, arrays: Arrays, empty_transition: Transition) -> None:
        """Restore the state that `get_snapshot` returned."""
        saved = pytrees.from_arrays({"memory": self.memory, "episodes": self.episodes}, arrays)
        self.memory = saved["memory"]
        self.episodes = saved["episodes"]
        self.rollout_builder.restore_snapshot(arrays, empty_transition)

    def _finish_episode(self, index: int, result: StepResult) -> None:
        terminated = result.terminated.item(index)
        episode = FinishedEpisode(
            env_index=index,
            episode_return=self.episodes.episode_return.item(index),
            length=self.episodes.step.item(index),
            terminated=terminated,
            is_cut=not (terminated or result.truncated.item(index)),
            info=result.get_row_info(index),
        )
        self.just_ended[index] = episode
        self.finished_episodes.append(episode)
        self.advance_episode(index)


class Collector(TransitionRecorder):
    """A `TransitionRecorder` that also resets and steps a `VecEnv`.

    Args:
        behaviour: Computes the actions.
        memory: The initial state of `behaviour`.
        codec: The codec of the environment's spaces.
        vec_env: The environment. The caller closes it.
        seed_fn: Gives the seed of each reset.
        max_episode_steps: The length at which episodes are truncated, if any.
        max_recent_actions: The number of steps whose actions are kept in `recent_actions`.
        with_costs: Whether transitions get `info["cost"]`, which every step must then have.

    Attributes:
        recent_actions: The encoded actions of the last steps, which a resume replays.
        reset_snapshots: The snapshot of each sub-environment's last reset, if it has one.
        pending_resets: The sub-environments that must be reset before the next step.
        steps_in_flight: The steps that have started and not finished, as after an exception.
    """

    def __init__(
        self,
        behaviour: Behaviour,
        memory: PyTree,
        codec: SpaceCodec,
        vec_env: VecEnv,
        seed_fn: SeedFunction,
        max_episode_steps: int | None,
        max_recent_actions: int = 0,
        with_costs: bool = False,
    ) -> None:
        env_count = vec_env.env_count
        super().__init__(behaviour, memory, codec, env_count, max_episode_steps, with_costs)
        self.vec_env = vec_env
        self.seed_fn = seed_fn
        self.recent_actions: collections.deque = collections.deque(maxlen=max_recent_actions)
        self.reset_snapshots: list[ResetSnapshot | None] = [None] * env_count
        self.pending_resets = list(range(env_count))
        self.steps_in_flight = 0

    def collect_rollout(
        self, weights: PyTree, rollout_size: int, should_pause: Callable[[], bool]
    ) -> Transition | None:
        """Collect `rollout_size` transitions, counted over all sub-environments.

        Returns:
            The rollout, with leading axes [steps, env_count], or None as soon as `should_pause()`
            is true. The next call continues the same rollout.
        """
        builder = self.rollout_builder
        while builder.pending_steps < rollout_size:
            if should_pause():
                return None
            self.collect_steps(weights, rollout_size - builder.pending_steps)
        return builder.take_rollout(rollout_size)

    def collect_steps(self, weights: PyTree, missing_steps: int) -> None:
        """Add one vector step to the rollout. A subclass may add more of the `missing_steps`."""
        is_active = self.reset()
        self.rollout_builder.append_row(self.step(weights, is_active), is_active)

    def step(self, weights: PyTree, is_active: np.ndarray | None = None) -> Transition:
        """Act and step in every sub-environment. `is_active` is the result of `reset`."""
        actions = self.act(weights, is_active)
        self.steps_in_flight = len(actions)
        transition = self.observe(self.vec_env.step(actions, None, self.with_costs), is_active)
        self.steps_in_flight = 0
        self.pending_resets = list(self.just_ended)
        self.recent_actions.append(actions)
        return transition

    def reset(self) -> np.ndarray | None:
        """Reset the sub-environments in `pending_resets`, if there are any.

        Returns:
            A boolean array that marks the sub-environments whose next step is a transition, or None
            if that is all of them. For the others, the next step performs a deferred reset.
        """
        indices = self.pending_resets
        if not indices:
            return None
        seeds = self.get_seeds(indices)
        if len(indices) == self.vec_env.env_count and not self.just_ended:
            result = self.vec_env.start_episodes(seeds)
        else:
            result = self.vec_env.reset(indices, seeds)
        self._record_reset(indices, result)
        if result.obs is not None:
            return None
        is_active = np.ones(self.vec_env.env_count, bool)
        is_active[indices] = False
        return is_active

    def run_episodes(
        self,
        weights: PyTree,
        episode_count: int,
        on_step: StepCallback,
        hooks: EnvHooks | None = None,
    ) -> list[FinishedEpisode]:
        """Run one whole episode in each of the first `episode_count` sub-environments.

        A sub-environment whose episode has ended waits for the others. No rollout is built.

        Args:
            weights: The first argument of `behaviour`.
            episode_count: At most the number of sub-environments.
            on_step: Called after each step. Its arrays have a row for every sub-environment, and
                `info` is read in every active row.
            hooks: Passed to the vector environment.

        Returns:
            The episodes, in the order of their sub-environments.
        """
        env_count = self.vec_env.env_count
        indices = list(range(episode_count))
        self._record_reset(indices, self.vec_env.start_episodes(self.get_seeds(indices), hooks))
        is_active = np.arange(env_count) < episode_count
        while indices:
            if len(indices) == env_count:
                result = self.vec_env.step(self.act(weights), None, True, hooks)
                transition = self.observe(result)
            else:
                actions = self.act(weights, is_active)[is_active]
                result = self.vec_env.step(actions, indices, True, hooks)
                result = merge_step_results([(is_active, result)], self.episodes.obs)
                transition = self.observe(result, is_active)
            on_step(transition, result, is_active)
            if self.just_ended:
                is_active = is_active & ~transition.ended
                indices = is_active.nonzero()[0].tolist()
        episodes = sorted(self.finished_episodes)
        self.finished_episodes = []
        return episodes

    def get_seeds(self, indices: Sequence[int]) -> list[int | None]:
        """Return the seed of the current episode of each sub-environment in `indices`."""
        return [self.seed_fn(index, self.episodes.number.item(index)) for index in indices]

    def _record_reset(self, indices: list[int], result: ResetResult) -> None:
        if result.obs is not None:
            self.observations.check_finite(result.obs)
            # The last transition refers to the old array, as its `next_obs`.
            obs = self.episodes.obs.copy()
            obs[indices] = result.obs
            self.episodes = self.episodes._replace(obs=obs)
        for row, snapshot in enumerate(result.snapshots):
            self.reset_snapshots[indices[row]] = snapshot
        self.just_ended = {}
        self.pending_resets = []


def _read_costs(info: dict[str, np.ndarray], is_active: np.ndarray | None) -> np.ndarray:
    """Return `info["cost"]` as float32, with 0 in inactive rows, or raise if one is missing."""
    costs = info.get("cost", np.float32(np.nan)).astype(np.float32)
    if is_active is not None:
        costs = np.where(is_active, costs, np.float32(0))
    if not np.isfinite(costs).all():
        raise create_missing_cost_error()
    return costs
