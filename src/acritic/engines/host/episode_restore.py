"""Bringing new sub-environments to the states of a checkpoint, by replaying its actions."""

from typing import NamedTuple

import numpy as np

from acritic.engines.host.collector import Collector


class _ReplayResult(NamedTuple):
    """The state of each sub-environment after the replay."""

    is_aligned: np.ndarray  # whether it is at the same step of the same episode as the checkpoint
    obs: np.ndarray
    episode_return: np.ndarray


def replay_episodes(collector: Collector, from_run_start: bool) -> np.ndarray:
    """Replay `collector.recent_actions` in `collector.vec_env`.

    Args:
        collector: A collector that has been restored from a checkpoint. It isn't modified.
        from_run_start: Whether to replay every episode of the run, which also restores state that
            outlives a reset. Otherwise each last episode is replayed from its reset snapshot.

    Returns:
        A boolean array that marks the sub-environments that reached the stored observation, with
        the stored return.
    """
    lengths = collector.episodes.step.copy()
    expected_returns = collector.episodes.episode_return.copy()
    # An episode that has just ended is replayed too, because the next reset may depend on it.
    for index, episode in collector.just_ended.items():
        lengths[index] = episode.length
        expected_returns[index] = episode.episode_return
    result = _replay_run(collector) if from_run_start else _replay_last_episodes(collector, lengths)
    has_same_obs = (result.obs == collector.episodes.obs).all(-1)
    return result.is_aligned & has_same_obs & (result.episode_return == expected_returns)


def _replay_run(stored: Collector) -> _ReplayResult:
    replayer = Collector(
        lambda actions, *_: (actions, None, None),  # the stored actions are passed as the weights
        None,
        stored.codec,
        stored.vec_env,
        stored.seed_fn,
        stored.max_episode_steps,
    )
    for actions in stored.recent_actions:
        is_active = replayer.reset()
        replayer.step(_ensure_valid_actions(stored, replayer.episodes.obs, actions), is_active)
    number, step, episode_return, obs = replayer.episodes
    for index, episode in replayer.just_ended.items():
        episode_return[index] = episode.episode_return
    is_aligned = (number == stored.episodes.number) & (step == stored.episodes.step)
    return _ReplayResult(is_aligned, obs, episode_return)


def _replay_last_episodes(collector: Collector, lengths: np.ndarray) -> _ReplayResult:
    vec_env = collector.vec_env
    snapshots = collector.reset_snapshots
    history = list(collector.recent_actions)
    is_aligned = (lengths <= len(history)) & [snapshot is not None for snapshot in snapshots]
    has_just_ended = np.isin(range(vec_env.env_count), list(collector.just_ended))
    obs = np.zeros_like(collector.episodes.obs)
    episode_return = np.zeros(len(lengths))
    if indices := is_aligned.nonzero()[0].tolist():
        obs[indices] = vec_env.reset(indices, [snapshots[index] for index in indices]).obs
    # All episodes lead up to the last action in `history`, so the longest one starts first.
    for steps_left in range(int(lengths[is_aligned].max(initial=0)), 0, -1):
        indices = (is_aligned & (lengths >= steps_left)).nonzero()[0].tolist()
        if not indices:
            continue
        actions = _ensure_valid_actions(collector, obs, history[-steps_left])
        result = vec_env.step(actions[indices], indices)
        obs[indices] = result.next_obs
        episode_return[indices] += result.reward
        may_end = has_just_ended[indices] & (steps_left == 1)
        is_aligned[indices] = may_end | ~(result.terminated | result.truncated)
    return _ReplayResult(is_aligned, obs, episode_return)


def _ensure_valid_actions(collector: Collector, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Replace the `actions` that the masks in `obs` forbid, as they may once a replay diverges."""
    if mask := collector.observations.mask:
        return mask.resample_invalid_actions(obs, actions, np.random.default_rng(0))
    return actions
