"""A checkpoint stores the replay buffer as segments, each of which is written once."""

import jax
import numpy as np
import pytest

from acritic.buffers.replay_buffer import ReplayBufferState
from acritic.engines.learner import LearnerState
from acritic.runs import checkpoint
from acritic.runs.checkpoint import CheckpointStore
from acritic.storage import files
from acritic.transition import Transition

CAPACITY = 10
ROW_BYTES = 7


def make_learner(write_count):
    """Return a learner whose replay buffer holds each row's number in all of the row's entries."""
    row_numbers = np.zeros(CAPACITY)
    for row_number in range(write_count):
        row_numbers[row_number % CAPACITY] = row_number
    rows = Transition(*[None] * 7)._replace(
        reward=np.float32(row_numbers)[:, None],
        obs=np.uint8(row_numbers)[:, None, None].repeat(3, -1),
    )
    buffer = jax.device_put(ReplayBufferState(rows, np.int32(write_count), np.float32(0)))
    return LearnerState(*[None] * len(LearnerState._fields))._replace(storage=buffer)


@pytest.mark.parametrize("write_counts", [[0, 3, 4, 9], [7, 12, 19, 23], [2, 45], [10, 10, 20]])
def test_the_replay_buffer_is_restored_from_its_segments(write_counts, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SEGMENT_BYTES", 4 * ROW_BYTES)
    monkeypatch.setattr(checkpoint, "LOAD_CHUNK_BYTES", 3 * ROW_BYTES)
    store = CheckpointStore(tmp_path, has_replay_buffer=True)
    for write_count in write_counts:
        store.save(make_learner(write_count), {}, {})
        loaded, _, _ = CheckpointStore(tmp_path, has_replay_buffer=True).load(make_learner(0))
        jax.tree.map(np.testing.assert_array_equal, loaded, make_learner(write_count))
    segments = [files.read_arrays(path)[0]["reward"] for path in tmp_path.glob("replay-*")]
    assert sum(map(len, segments)) < CAPACITY + 4


def test_a_save_writes_only_the_new_rows(tmp_path):
    store = CheckpointStore(tmp_path, has_replay_buffer=True)
    store.save(make_learner(6), {}, {})
    inode = (tmp_path / "replay-0-6.safetensors").stat().st_ino
    store.save(make_learner(8), {}, {})
    assert (tmp_path / "replay-0-6.safetensors").stat().st_ino == inode
    arrays, _ = files.read_arrays(tmp_path / "replay-6-8.safetensors")
    assert arrays["reward"].tolist() == [[6], [7]]
