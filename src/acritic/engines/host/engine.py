"""The host engine, which trains on any Gymnasium environment by stepping it in Python."""

import dataclasses
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from acritic.clock import RandomStream
from acritic.engines.base import TIME_SLICE_SECONDS
from acritic.engines.final_info import InfoTotals, add_final_info, get_info_metrics
from acritic.engines.host.collector import Collector, FinishedEpisode
from acritic.engines.host.episode_restore import replay_episodes
from acritic.engines.host.learner import HostLearner
from acritic.engines.host.worker_collector import WorkerCollector
from acritic.engines.learner import LearnerState
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.seeding import ResetSnapshot, SeededEnv, derive_episode_seed
from acritic.envs.vector.base import VecEnv
from acritic.storage.migrations import Arrays, Metadata

MAX_REPLAYED_STEPS = 20_000  # a resume can't restore an episode that is longer


@dataclasses.dataclass(frozen=True)
class SeedSchedule:
    """The `SeedFunction` of a training run.

    Attributes:
        run_seed: The seed from which the episodes' seeds derive.
        seeded_numbers: For each sub-environment, the number of the one episode that gets a seed.
            That is 0 or, after a resume that couldn't restore it, its next episode; -1 is none.
        seeds_every_episode: Whether all other episodes get a seed too.
    """

    run_seed: int
    seeded_numbers: np.ndarray
    seeds_every_episode: bool

    def __call__(self, env_index: int, episode_number: int) -> int | None:
        if self.seeds_every_episode or episode_number == self.seeded_numbers[env_index]:
            return self.derive_seed(env_index, episode_number)
        return None

    def derive_seed(self, env_index: int, episode_number: int) -> int:
        """Return the seed that an episode has if it gets one."""
        stream = RandomStream.ENVIRONMENT
        return derive_episode_seed(self.run_seed, stream, env_index, episode_number)


class HostEngine:
    """An `Engine` that alternates between a `Collector` and a `HostLearner`.

    A checkpoint doesn't contain the environments. A resume restores each sub-environment's episode
    by repeating its reset from a snapshot, and then replaying its actions.

    Args:
        host_learner: Acts and learns.
        vec_env: The training environments. The caller closes them.
        resolved_env: The environment that `vec_env` was built from.
        seed: The seed of the run.
        workers_act: Whether `vec_env` is a `SubprocVecEnv` whose workers compute their own actions.

    Attributes:
        shared_env: The only instance, if evaluation uses it too. The caller sets it, so that
            checkpoints record how evaluation has advanced its random generators.
        rebuild_envs: Replaces the sub-environments with new instances. The caller sets it if
            that loses nothing, so that a failed replay can't affect the next attempt.
    """

    compiling_rollout_count = 2  # the second rollout is the first that waits for an update

    def __init__(
        self,
        host_learner: HostLearner,
        vec_env: VecEnv,
        resolved_env: ResolvedEnv,
        seed: int,
        workers_act: bool = False,
    ) -> None:
        self.host_learner = host_learner
        self.properties = resolved_env.properties
        self.is_restorable = _is_restorable(resolved_env)
        self.shared_env: SeededEnv | None = None
        self.rebuild_envs: Callable[[], None] | None = None
        self.seed_schedule = SeedSchedule(
            seed, np.zeros(vec_env.env_count, int), self.properties.seeding == "each"
        )
        collector_class = WorkerCollector if workers_act else Collector
        self.collector = collector_class(
            host_learner.act,
            host_learner.initial_memory,
            resolved_env.codec,
            vec_env,
            self.seed_schedule,
            host_learner.max_episode_steps,
            max_recent_actions=MAX_REPLAYED_STEPS if self.is_restorable else 0,
            with_costs=resolved_env.codec.options.costs,
        )
        self._episode_sums: dict[str, list[float]] = {}  # by metric: its sum and episode count
        self._info_totals: InfoTotals = {}
        self._shared_env_snapshot: ResetSnapshot | None = None  # from a checkpoint

    @property
    def step(self) -> int:
        """See `Engine.step`."""
        return self.collector.rollout_builder.total_steps

    @property
    def steps_in_flight(self) -> int:
        """See `Engine.steps_in_flight`."""
        return self.collector.steps_in_flight

    @property
    def is_between_episodes(self) -> bool:
        """See `Engine.is_between_episodes`."""
        return bool(self.collector.just_ended)

    def run_slice(self, target_step: int, stop_at_episode_end: bool = False) -> None:
        """See `Engine.run_slice`."""
        learner = self.host_learner
        collector = self.collector
        builder = collector.rollout_builder
        deadline = time.perf_counter() + TIME_SLICE_SECONDS
        if isinstance(collector, WorkerCollector):
            collector.host_learner = learner
            collector.target_step = target_step

        def should_pause() -> bool:
            if stop_at_episode_end and collector.finished_episodes:
                return True
            return builder.total_steps >= target_step or time.perf_counter() > deadline

        size = learner.rollout_size
        try:
            while rollout := collector.collect_rollout(learner.actor_arrays, size, should_pause):
                learner.learn_from_rollout(rollout)
        finally:
            self._accumulate_episodes()

    def set_total_steps(self, total_steps: int) -> None:
        """See `Engine.set_total_steps`."""
        learner = self.host_learner
        learner.inputs = learner.inputs.with_total_steps(total_steps, learner.device)

    def call_env_method(self, name: str, arguments: tuple, keywords: dict[str, Any]) -> list[Any]:
        """See `Engine.call_env_method`."""
        return self.collector.vec_env.call(name, arguments, keywords)

    def get_learner_state(self) -> LearnerState:
        """See `Engine.get_learner_state`."""
        return self.host_learner.get_learner_state()

    def set_learner_state(self, learner: LearnerState) -> None:
        """See `Engine.set_learner_state`."""
        self.host_learner.set_learner_state(learner)

    def get_metrics(self, clear: bool) -> dict[str, float]:
        """See `Engine.get_metrics`."""
        sums = self._episode_sums
        episode_count = sums["return"][1] if sums else 0
        metrics = {"episodes": episode_count}
        metrics |= {name: total / count for name, (total, count) in sums.items()}
        metrics |= get_info_metrics(self._info_totals, int(episode_count))
        if clear:
            self._episode_sums = {}
            self._info_totals = {}
        return metrics | self.host_learner.get_metrics(clear)

    def get_snapshot(self) -> tuple[Arrays, Metadata]:
        """See `Engine.get_snapshot`."""
        self._accumulate_episodes()
        collector = self.collector
        actions = np.array(collector.recent_actions)
        if not self._can_replay_whole_run():
            ended_lengths = [episode.length for episode in collector.just_ended.values()]
            max_length = max([*collector.episodes.step, *ended_lengths])
            actions = actions[max(len(actions) - max_length, 0) :]
        arrays = collector.get_snapshot(self.host_learner.empty_transition)
        arrays |= {"recent_actions": actions} | self.host_learner.get_snapshot()
        metadata = {
            "sums": self._episode_sums,
            "info_totals": self._info_totals,
            "anchors": _to_json(collector.reset_snapshots),
            "ended": list(collector.just_ended.values()),
        }
        if self.shared_env and collector.just_ended:
            # An evaluation may have run since the episode ended, and advanced the generators.
            states = self.shared_env.get_generator_states()
            snapshot = self.shared_env.reset_snapshot._replace(generator_states=states)
            metadata["evaluated_anchor"] = _to_json(snapshot)
        return arrays, metadata

    def restore_snapshot(self, arrays: Arrays, metadata: Metadata) -> None:
        """See `Engine.restore_snapshot`."""
        collector = self.collector
        self.host_learner.restore_snapshot(arrays)
        collector.restore_snapshot(arrays, self.host_learner.empty_transition)
        collector.recent_actions.extend(arrays["recent_actions"])
        self._episode_sums = {
            name: [float(total), int(count)] for name, (total, count) in metadata["sums"].items()
        }
        self._info_totals = {
            key: [float(total), int(count), int(nonbinary_count)]
            for key, (total, count, nonbinary_count) in metadata.get("info_totals", {}).items()
        }
        if fields := metadata.get("evaluated_anchor"):
            self._shared_env_snapshot = ResetSnapshot(*fields)
        collector.just_ended = {
            int(fields[0]): FinishedEpisode(*fields) for fields in metadata["ended"]
        }
        indices = range(collector.vec_env.env_count)
        for index, fields in zip(indices, metadata["anchors"], strict=True):
            if not fields:
                continue
            seed, reset_count, states = fields
            if seed is None:  # a migrated checkpoint, whose episodes all had their own seeds
                seed = self.seed_schedule.derive_seed(index, collector.episodes.number[index])
            collector.reset_snapshots[index] = ResetSnapshot(int(seed), reset_count, states)

    def restore_episodes(self) -> int:
        """See `Engine.restore_episodes`."""
        collector = self.collector
        indices = np.arange(collector.vec_env.env_count)
        is_restored = np.zeros(len(indices), bool)
        if self.is_restorable and self.step:
            for attempt, from_run_start in enumerate(self._list_replay_modes()):
                if attempt > 0 and from_run_start and self.rebuild_envs:
                    self.rebuild_envs()
                is_restored = replay_episodes(collector, from_run_start)
                if is_restored.all():
                    break
        if self.shared_env and self._shared_env_snapshot and is_restored.all():
            self.shared_env.reset_snapshot = self._shared_env_snapshot
            self.shared_env.set_generator_states(self._shared_env_snapshot.generator_states)

        has_just_ended = np.isin(indices, list(collector.just_ended))
        is_interrupted = ~is_restored & (collector.episodes.step > 0)
        collector.truncate_episodes(is_interrupted)
        self.seed_schedule.seeded_numbers[:] = np.where(is_restored, -1, collector.episodes.number)
        collector.just_ended = {
            index: episode for index, episode in collector.just_ended.items() if is_restored[index]
        }
        collector.pending_resets = indices[has_just_ended | ~is_restored].tolist()
        return int((is_interrupted | (has_just_ended & ~is_restored)).sum())

    def _accumulate_episodes(self) -> None:
        """Move the collector's finished episodes into the sums for `get_metrics`."""
        for episode in self.collector.finished_episodes:
            add_final_info(self._info_totals, episode.info)
            for name, value in (("return", episode.episode_return), ("length", episode.length)):
                total, count = self._episode_sums.get(name, (0.0, 0))
                self._episode_sums[name] = [total + float(value), count + 1]
        self.collector.finished_episodes.clear()

    def _list_replay_modes(self) -> list[bool]:
        """Return `from_run_start` for each attempt to restore the episodes, in order."""
        if not self._can_replay_whole_run():
            return [False]
        return [True, False] if self.properties.has_hidden_state else [False, True]

    def _can_replay_whole_run(self) -> bool:
        """Return whether replaying every action since the start could restore the environments."""
        collector = self.collector
        has_all_actions = len(collector.recent_actions) * collector.vec_env.env_count == self.step
        is_repeatable = self.properties.instance_relation != "unverified"
        return has_all_actions and is_repeatable and not self.properties.needs_one_instance


def _is_restorable(resolved_env: ResolvedEnv) -> bool:
    """Return whether a resume may replay actions, which it never does on the user's instance."""
    if resolved_env.factory:
        return True
    # Evaluation episodes aren't replayed, so an instance that they have changed can't be restored.
    properties = resolved_env.properties
    is_changed_by_evaluation = properties.needs_one_instance and properties.is_nonstationary
    return resolved_env.is_owned and not resolved_env.is_vector and not is_changed_by_evaluation


def _to_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=np.ndarray.tolist))
