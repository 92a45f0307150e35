"""Evaluating a policy or a controller in a `VecEnv`."""

import dataclasses
import itertools
import operator
from typing import Literal

import jax
import numpy as np

from acritic.clock import RandomStream
from acritic.engines.host.collector import Collector
from acritic.envs.seeding import derive_episode_seed
from acritic.envs.vector.base import StepResult, VecEnv
from acritic.policy.controller import Controller
from acritic.policy.evaluation.accumulator import (
    EvaluationSteps,
    summarise_rounds,
)
from acritic.policy.evaluation.config import EvaluationConfig
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.evaluation.step_buffer import StepBuffer
from acritic.policy.passthrough import Passthrough
from acritic.policy.policy import Policy
from acritic.policy.trajectory_recording import RawTransition, TrajectoryRecorder, get_action_parts
from acritic.preprocessing.observation_history import HistoryState
from acritic.transition import Transition
from acritic.types import Behaviour, PyTree

PolicyOrController = Policy | Controller

SeedingMode = Literal["once", "each", "paired"]
"""Which resets get a seed: the first of each sub-environment, or all of them. With "paired", every
seed depends only on the episode's index, so it is the same for any number of sub-environments."""


def evaluate_on_host(
    policy: PolicyOrController,
    vec_env: VecEnv,
    config: EvaluationConfig,
    seeding: SeedingMode | None = "once",
) -> Evaluation:
    """Run the episodes of `config` in rounds, with one episode in each sub-environment.

    A round waits for its longest episode, because taking the first episodes to finish would favour
    the short ones.

    Args:
        policy: What acts. A controller may have state, so it runs one episode at a time.
        vec_env: The environments. They must be in this process for a controller or a recording.
        config: The episodes to run.
        seeding: Which resets get a seed. With None, the environments continue from their state.

    Returns:
        The evaluation, which has at least one episode.
    """
    observations = policy.codec.deployed.observations
    if isinstance(policy, Controller):
        passthrough: Passthrough | None = Passthrough(observations, policy.get_env_action)
        history = None
        max_round_size = 1
    else:
        passthrough = Passthrough(observations) if config.recording_mode else None
        history = policy.create_empty_history(vec_env.env_count)
        max_round_size = vec_env.env_count
    observer = _StepObserver(policy, config, passthrough)

    def get_seed(env_index: int, episode_number: int) -> int | None:
        stream = RandomStream.EVALUATION
        if seeding == "paired":
            return derive_episode_seed(config.seed, stream, observer.episode_count + env_index)
        if seeding == "each" or (seeding == "once" and episode_number == 0):
            return derive_episode_seed(config.seed, stream, env_index, episode_number)
        return None

    behaviour = _make_behaviour(config, passthrough)
    collector = Collector(behaviour, history, policy.codec, vec_env, get_seed, config.max_steps)
    for _ in range(config.skipped_episodes):
        vec_env.start_episodes(collector.get_seeds([0]))
        collector.advance_episode(0)

    expected_length = config.expected_length
    step_count = 0
    while observer.episode_count < config.episode_count:
        affordable_count = (config.step_budget - step_count) / expected_length
        if observer.episode_count == 0:
            affordable_count = max(affordable_count, 1)
        remaining_count = config.episode_count - observer.episode_count
        round_size = int(min(max_round_size, remaining_count, affordable_count))
        if round_size < 1:
            break
        episodes = collector.run_episodes(policy, round_size, observer.on_step, passthrough)
        observer.finish_round(round_size)
        if config.stops_after_cut and any(episode.is_cut for episode in episodes):
            break
        for episode in episodes:
            step_count += episode.length
            # After a termination the next episode may well be longer, so allow for twice as long.
            length_bound = 2 * episode.length if episode.terminated else episode.length
            expected_length = min(max(expected_length, length_bound), config.max_steps)
    return observer.build_evaluation()


def _make_behaviour(config: EvaluationConfig, passthrough: Passthrough | None) -> Behaviour:
    """Return a `Behaviour` that takes the policy or the controller as its weights."""
    sample_counter = itertools.count(1)
    rng = np.random.default_rng(config.seed)

    def act(
        policy: PolicyOrController,
        history: HistoryState | None,
        obs: np.ndarray,
        is_first: np.ndarray,
        _: int,
    ) -> PyTree:
        if isinstance(policy, Controller):
            assert passthrough
            applied, chosen = policy.act(passthrough.env_obs[0], obs, bool(is_first[0]))
            return applied, None, chosen
        if config.action_mode == "random":
            actions = policy.codec.actions.sample_uniform(rng, len(obs))
            if mask := policy.codec.observations.mask:
                actions = mask.resample_invalid_actions(obs, actions, rng)
            return actions, history, None
        is_sampled = config.action_mode == "sampled"
        sample_seed = (config.seed, next(sample_counter)) if is_sampled else None
        history = history and history.reset_where(is_first, np)
        return *policy.compute_flat_actions(obs, history, sample_seed), None

    return act


class _StepObserver:
    """Passes the collector's steps to the accumulator, and to the recording if there is one."""

    def __init__(
        self, policy: PolicyOrController, config: EvaluationConfig, passthrough: Passthrough | None
    ) -> None:
        self.policy = policy
        self.is_sampled = config.action_mode == "sampled"
        self.passthrough = passthrough
        mode = config.recording_mode
        self.recorder = TrajectoryRecorder(policy.codec.deployed, mode) if mode else None
        self.episode_count = 0  # in the finished rounds
        self.buffer = StepBuffer(policy.spec)

    def on_step(self, transition: Transition, result: StepResult, is_active: np.ndarray) -> None:
        # Only the components are buffered, so that images are freed at once.
        components = self.policy.codec.observations.get_components(np.asarray(transition.obs))
        self.buffer.add_step(
            EvaluationSteps(
                is_active=is_active,
                components=components,
                action=transition.action,
                reward=result.reward,
                terminated=result.terminated,
                truncated=result.truncated,
                info=result.info,
            )
        )
        if self.recorder:
            for index in is_active.nonzero()[0].tolist():
                self._record_step(self.recorder, index, transition, result)

    def finish_round(self, round_size: int) -> None:
        self.buffer.finish_round()
        self.episode_count += round_size

    def build_evaluation(self) -> Evaluation:
        policy = self.policy
        evaluation = summarise_rounds(
            self.buffer.collect_totals(), policy.spec, self.is_sampled, policy.list_ignored_features
        )
        recording = self.recorder.finish_recording() if self.recorder else None
        return dataclasses.replace(evaluation, recording=recording)

    def _record_step(
        self, recorder: TrajectoryRecorder, index: int, transition: Transition, result: StepResult
    ) -> None:
        episode_index = self.episode_count + index
        if not recorder.is_recorded(episode_index):
            return
        raw_transition = None
        if recorder.mode != "transitions":
            assert self.passthrough
            action_parts = get_action_parts(self.passthrough.env_actions[index], self.policy.codec)
            raw_transition = RawTransition(
                obs=self.passthrough.previous_obs_values[index],
                action=list(map(np.asarray, action_parts)),
                reward=result.reward[index],
                next_obs=self.passthrough.obs_values[index],
            )
        row = jax.tree.map(operator.itemgetter(index), transition)
        recorder.add_step(episode_index, row, raw_transition, result.get_row_info(index))
