"""Collecting in worker processes, each of which acts for its own shard of the sub-environments.

Between two requests all state is in the parent's collector, so checkpoints are the same with and
without workers.
"""

import collections
import functools
import math
import time
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from acritic.codegen.numpy_runtime import NumpyFunction, NumpySource
from acritic.engines.base import TIME_SLICE_SECONDS
from acritic.engines.host.collector import Collector, EpisodeState, FinishedEpisode, SeedFunction
from acritic.engines.host.learner import HostLearner
from acritic.envs.seeding import ResetSnapshot
from acritic.envs.vector.subproc import SubprocVecEnv, to_picklable_error
from acritic.envs.vector.sync import SyncVecEnv
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.observations import is_all_finite
from acritic.transition import Transition
from acritic.types import PyTree

MAX_REQUEST_GROWTH = 8  # the factor by which a request may be longer than the previous limit


class ShardRequest(NamedTuple):
    """What every worker receives. Its arrays have a row for each of all the sub-environments."""

    actor_source: NumpySource
    actor_constants: dict[str, np.ndarray]
    window_offset: int  # the index of the first step among those that `actor_constants` covers
    vector_step_count: int
    memory: list[np.ndarray]
    episodes: EpisodeState
    pending_resets: list[int]
    codec: SpaceCodec
    seed_fn: SeedFunction
    max_episode_steps: int | None


class ShardResult(NamedTuple):
    """What one worker collected, with its sub-environments numbered from 0."""

    segment: Transition
    memory: list[np.ndarray]
    episodes: EpisodeState
    finished_episodes: list[FinishedEpisode]
    reset_snapshots: list[ResetSnapshot | None]  # None for a sub-environment that wasn't reset


class ShardFailure(NamedTuple):
    """The reply of a worker that couldn't finish its request."""

    vector_step_count: int  # the steps that it completed
    error: Exception | None  # None if the actor's output wasn't finite


class WorkerCollector(Collector):
    """A `Collector` whose `SubprocVecEnv` takes many steps for each message, with a NumPy actor.

    Attributes:
        host_learner: Supplies the actor. The engine sets it before collecting.
        target_step: The step count at which to stop. The engine sets it before collecting.
    """

    host_learner: HostLearner
    target_step = 0
    _max_vector_steps = 1  # an estimate of how many fit in a time slice

    def collect_steps(self, weights: PyTree, missing_steps: int) -> None:
        """Add up to `missing_steps` transitions, rounded up to whole vector steps.

        Raises:
            Exception: The error of the worker that failed first. The rollout is left unchanged.
        """
        start_time = time.perf_counter()
        env_count = self.vec_env.env_count
        total_steps = self.rollout_builder.total_steps
        actor, window_offset = self.host_learner.prepare_numpy_actor(weights, total_steps)
        vector_step_count = min(
            math.ceil(min(missing_steps, self.target_step - total_steps) / env_count),
            self.host_learner.functions.window_steps - window_offset,
            self._max_vector_steps,
        )
        memory, memory_treedef = jax.tree.flatten(jax.device_get(self.memory))
        request = ShardRequest(
            actor_source=actor.source,
            actor_constants=actor.packed_constants,
            window_offset=window_offset,
            vector_step_count=vector_step_count,
            memory=memory,
            episodes=self.episodes,
            pending_resets=self.pending_resets,
            codec=self.codec,
            seed_fn=self.seed_fn,
            max_episode_steps=self.max_episode_steps,
        )
        replies = cast(SubprocVecEnv, self.vec_env).run_in_workers(_collect_shard, request)
        if failures := [reply for reply in replies if isinstance(reply, ShardFailure)]:
            failure = min(failures, key=lambda each: each.vector_step_count)
            self.steps_in_flight = failure.vector_step_count * env_count
            if failure.error is None:
                raise self.host_learner.create_divergence_error()
            self.steps_in_flight += env_count  # the step that raised
            raise failure.error
        self._merge_shards(replies, memory_treedef)
        steps_per_second = vector_step_count / (time.perf_counter() - start_time)
        limit = MAX_REQUEST_GROWTH * self._max_vector_steps
        self._max_vector_steps = max(1, int(min(steps_per_second * TIME_SLICE_SECONDS, limit)))

    def _merge_shards(self, shards: list[ShardResult], memory_treedef: PyTree) -> None:
        """Update this collector to the state that it would have after taking the steps itself."""
        env_count = self.vec_env.env_count
        shard_indices = [range(worker, env_count, len(shards)) for worker in range(len(shards))]
        order = np.argsort(np.concatenate(shard_indices))

        def merge_field(name: str, axis: int = 0) -> PyTree:
            trees = (getattr(shard, name) for shard in shards)
            return jax.tree.map(lambda *x: np.concatenate(x, axis).take(order, axis), *trees)

        self.episodes = merge_field("episodes")
        self.memory = jax.tree.unflatten(memory_treedef, merge_field("memory"))
        segment = merge_field("segment", axis=1)
        record_treedef = jax.tree.structure(self.host_learner.empty_transition.record)
        segment = segment._replace(record=jax.tree.unflatten(record_treedef, segment.record or ()))

        episodes_by_env = collections.defaultdict[int, collections.deque](collections.deque)
        for shard, indices in zip(shards, shard_indices, strict=True):
            for episode in shard.finished_episodes:
                index = indices[episode.env_index]
                episodes_by_env[index].append(episode._replace(env_index=index))
            for index, snapshot in zip(indices, shard.reset_snapshots, strict=True):
                self.reset_snapshots[index] = snapshot or self.reset_snapshots[index]
        self.just_ended = {}
        # Episodes are listed by step and then by sub-environment, as a single process lists them.
        for row, index in np.argwhere(segment.ended).tolist():
            self.finished_episodes.append(episodes_by_env[index].popleft())
            if row == len(segment.reward) - 1:
                self.just_ended[index] = self.finished_episodes[-1]
        self.pending_resets = list(self.just_ended)
        self.recent_actions.extend(segment.action)
        self.rollout_builder.append_segment(segment)


class _NonFiniteActionError(Exception):
    """Stops a worker's collector when the actor's output is NaN or infinite."""


@functools.lru_cache(maxsize=1)
def _compile_actor(source: NumpySource) -> NumpyFunction:
    return NumpyFunction(source)


def _collect_shard(
    vec_env: SyncVecEnv, shard: slice, request: ShardRequest
) -> ShardResult | ShardFailure:
    """Collect the steps of `request` in a worker, whose sub-environments `shard` selects."""
    actor = _compile_actor(request.actor_source)
    actor.load_constants(request.actor_constants)
    all_obs = request.episodes.obs.copy()
    all_is_first = request.episodes.step == 0
    global_indices = range(len(all_obs))[shard]

    def act(_: None, memory: list, obs: np.ndarray, is_first: np.ndarray, step: int) -> Any:
        # The actor runs on all rows, because a matrix product of another shape rounds differently.
        all_obs[shard] = obs
        all_is_first[shard] = is_first
        window_step = request.window_offset + step // len(obs)
        all_actions, *outputs = actor.step(window_step, *memory, all_obs, all_is_first)
        actions = all_actions[shard]
        if not is_all_finite(actions):
            raise _NonFiniteActionError
        record = [leaf[shard] for leaf in outputs[len(memory) :]]
        return actions, outputs[: len(memory)], record or None

    def get_seed(index: int, episode_number: int) -> int | None:
        return request.seed_fn(global_indices[index], episode_number)

    collector = Collector(
        act,
        request.memory,
        request.codec,
        vec_env,
        get_seed,
        request.max_episode_steps,
        with_costs=request.codec.options.costs,
    )
    collector.episodes = EpisodeState(*(field[shard].copy() for field in request.episodes))
    collector.pending_resets = [
        index
        for index, global_index in enumerate(global_indices)
        if global_index in request.pending_resets
    ]
    segment_size = request.vector_step_count * vec_env.env_count
    try:
        segment = collector.collect_rollout(None, segment_size, lambda: False)
    except Exception as error:
        completed_steps = collector.rollout_builder.total_steps // vec_env.env_count
        if isinstance(error, _NonFiniteActionError):
            return ShardFailure(completed_steps, None)
        return ShardFailure(completed_steps, to_picklable_error(error))
    assert segment
    return ShardResult(
        segment=segment,
        memory=[leaf[shard] for leaf in collector.memory],
        episodes=collector.episodes,
        finished_episodes=collector.finished_episodes,
        reset_snapshots=collector.reset_snapshots,
    )
