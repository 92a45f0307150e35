"""Sampling from the replay buffer."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.buffers import create_labelled_rows, fill_buffer, sample_batch

from acritic.buffers.episode_buffer import Episodes
from acritic.buffers.replay_buffer import Replay
from acritic.buffers.rollout_buffer import Rollout
from acritic.preprocessing.features import append_restart_flags
from acritic.transition import Transition


@pytest.mark.parametrize("n_step", [1, 3])
def test_wrapped_buffer_gives_true_successors_and_n_step_sums(n_step):
    rows = create_labelled_rows(33)
    batch = sample_batch(Replay(capacity=14, batch_size=300, steps=3, n_step=n_step), rows, 0.5)

    assert set(batch.obs[:, 0]) == set(rows.obs[-7:].ravel())
    for index, label in enumerate(batch.obs[:, 0]):
        env_index, time = divmod(int(label), 1000)
        steps_to_episode_end = (4, 3)[env_index] - rows.step[time, env_index]
        span = min(n_step, 33 - time, steps_to_episode_end)
        expected_reward = rows.reward[time : time + span, env_index] @ 0.5 ** np.arange(span)
        assert batch.span[index] == span
        assert batch.reward[index] == expected_reward
        assert batch.next_obs[index] == rows.next_obs[time + span - 1, env_index]
        assert batch.terminated[index] == rows.terminated[time + span - 1, env_index]


def test_buffer_allocates_only_the_runs_rows_and_samples_only_written_ones():
    replay = Replay(capacity=10**9, batch_size=100, steps=2)
    rows = create_labelled_rows(10)
    storage = jax.eval_shape(lambda: replay.init(jax.tree.map(lambda x: x[0], rows), 10))
    assert storage.rows.reward.shape == (10, 2)
    assert set(sample_batch(replay, rows, rollout_count=1).obs.ravel()) == {0, 1, 1000, 1001}


def test_update_counts_follow_updates_per_step_after_the_warmup():
    replay = Replay(100, 1, steps=2, updates_per_step=0.375, warmup=6)
    _, _, update_counts = fill_buffer(replay, create_labelled_rows(10))
    assert update_counts == [0, 0, 2, 1, 2]


def test_prefer_recent_makes_the_probability_linear_in_time():
    batch = sample_batch(Replay(100, 50_000, steps=5, prefer_recent=True), create_labelled_rows(5))
    times = batch.obs.ravel().astype(int) % 1000
    assert_allclose(np.bincount(times) / 50_000, np.array([1, 3, 5, 7, 9]) / 25, atol=0.01)


def test_sequences_are_consecutive_and_flag_their_restarts():
    time = np.arange(6, dtype="f4")[:, None]
    rows = Transition(
        obs=time[..., None],
        action=time[..., None],
        reward=time,
        next_obs=time[..., None] + 0.5,
        terminated=time == 2,
        truncated=time < 0,
        step=np.int32(time % 3),
    )
    batch = sample_batch(Replay(8, 400, steps=6, n_step=2, length=4), rows)
    batch = jax.tree.map(np.array, jax.jit(append_restart_flags)(batch))

    assert set(batch.obs[0, :, 0]) == {0, 1, 2}
    sequence = jax.tree.map(lambda field: field[:, batch.obs[0, :, 0].argmin()], batch)
    assert sequence.obs[:, 0].tolist() == [0, 1, 2, 3]
    assert sequence.next_obs[:, 0].tolist() == [1.5, 2.5, 2.5, 4.5]
    assert sequence.obs[1:, 1].tolist() == [0, 0, 1]
    assert sequence.next_obs[1:, 1].tolist() == [0, 1, 1]


@pytest.mark.parametrize("experience", [Rollout(4), Replay(100, 9, steps=4, n_step=2), Episodes(4)])
def test_extras_are_sampled_and_summed_like_rewards(experience):
    rows = create_labelled_rows(4)
    batch = sample_batch(experience, rows._replace(extras={"cost": -rows.reward}), 0.5)
    assert_array_equal(batch.extras["cost"], -batch.reward)
