"""A replay buffer of images stores each frame once, for both `obs` and `next_obs`."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from support.envs import OneStep
from support.training import (  # noqa: F401
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

from acritic.buffers import frame_buffer
from acritic.buffers.replay_buffer import Replay
from acritic.clock import Clock
from acritic.engines.learner import LearnerState
from acritic.runs import checkpoint
from acritic.transition import Transition

REPLAY = Replay(capacity=64, batch_size=1000, steps=3, n_step=3)
add_rollout = jax.jit(REPLAY.add)
sample_batch = jax.jit(
    lambda buffer, gamma: REPLAY.batch(buffer, None, 0, gamma, jax.random.key(0))
)


@pytest.fixture(autouse=True)
def share_small_frames(monkeypatch):
    monkeypatch.setattr(frame_buffer, "MIN_FRAME_BYTES", 0)
    monkeypatch.setattr(frame_buffer, "SPARE_BYTES", 0)


def make_transitions(episode_lengths):
    """Return 90 steps of two environments, whose observations are (env index, episode, step)."""
    time = np.arange(90)[:, None]
    episode, step = np.divmod(time, episode_lengths)
    obs = np.uint8(np.stack([np.broadcast_to([0, 1], step.shape), episode, step], -1))
    reward = np.float32(time + np.array([0, 1000]))
    ended = step == np.array(episode_lengths) - 1
    flags = ended & [False, True], ended & [True, False]
    return Transition(obs, obs, reward, obs + np.uint8([0, 0, 1]), *flags, np.int32(step))


def fill_buffer(transitions):
    """Return the state of the buffer after each rollout of three steps."""
    buffer = REPLAY.init(jax.tree.map(lambda x: x[0], transitions), 90)
    states = []
    for start in range(0, 90, 3):
        rollout = jax.tree.map(lambda x, start=start: x[start : start + 3], transitions)
        buffer, _ = add_rollout(buffer, rollout, Clock(2 * start, 1000, 0))
        states.append(buffer)
    return states


def wrap_in_learner(buffer):
    return LearnerState(*[None] * len(LearnerState._fields))._replace(storage=buffer)


@pytest.mark.parametrize(("episode_lengths", "row_count"), [([9, 11], 32), ([1, 5], 18)])
def test_each_frame_is_stored_once_and_final_observations_are_kept(episode_lengths, row_count):
    transitions = make_transitions(episode_lengths)
    buffer = fill_buffer(transitions)[-1]
    assert buffer.frames.observations.shape == (36, 2, 3)
    batch = jax.device_get(sample_batch(buffer, 0.0))
    assert set(batch.reward.tolist()) == set(transitions.reward[-row_count:].ravel())
    assert_array_equal(batch.obs, batch.action)
    assert_array_equal(batch.next_obs, batch.obs + batch.span[:, None] * np.array([0, 0, 1]))


@pytest.mark.parametrize("saves_next_obs", [False, True])
@pytest.mark.parametrize("episode_lengths", [[9, 11], [1, 5]])
def test_frames_are_restored_from_a_checkpoint(
    episode_lengths, saves_next_obs, tmp_path, monkeypatch
):
    """Format 1 saved every `next_obs`, as a buffer of small observations still does."""
    monkeypatch.setattr(checkpoint, "SEGMENT_BYTES", 500)
    monkeypatch.setattr(checkpoint, "LOAD_CHUNK_BYTES", 150)
    transitions = make_transitions(episode_lengths)
    expected_buffers = saved_buffers = fill_buffer(transitions)
    if saves_next_obs:
        with monkeypatch.context() as patch:
            patch.setattr(frame_buffer, "MIN_FRAME_BYTES", 10**6)
            saved_buffers = fill_buffer(transitions)

    writer = checkpoint.CheckpointStore(tmp_path, has_replay_buffer=True)
    for index in (1, 4, 12, 29):
        writer.save(wrap_in_learner(saved_buffers[index]), {}, {})
        empty = jax.device_put(jax.tree.map(np.zeros_like, expected_buffers[0]))
        reader = checkpoint.CheckpointStore(tmp_path, has_replay_buffer=True)
        loaded = reader.load(wrap_in_learner(empty))[0].storage
        expected = sample_batch(expected_buffers[index], 1.0)
        jax.tree.map(assert_array_equal, sample_batch(loaded, 1.0), expected)


def test_run_on_images_resumes_exactly(tmp_path):
    def make_env():
        return OneStep(
            spaces.Box(0, 255, (8, 9), np.uint8),
            spaces.Box(-1, 1),
            reward_fn=lambda obs, action: obs[0, 0] * action[0],
            sample_fn=lambda rng: rng.integers(0, 9, (8, 9), np.uint8),
        )

    uninterrupted = train(make_env, 200, "ddpg", optimiser="sgd")
    train(make_env, 200, "ddpg", optimiser="sgd", out=tmp_path, callback=create_stop_callback(130))
    assert_same_run(resume(tmp_path, make_env), uninterrupted)
