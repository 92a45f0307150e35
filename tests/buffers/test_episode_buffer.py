import operator

import jax
import numpy as np
from support.buffers import create_labelled_rows

from acritic.buffers.episode_buffer import Episodes


def test_each_episode_is_one_complete_masked_batch():
    episodes = Episodes(5)
    rows = create_labelled_rows(12)
    add, get_batch = jax.jit(episodes.add), jax.jit(episodes.batch)
    storage = jax.jit(lambda: episodes.init(jax.tree.map(lambda x: x[0], rows), 12))()
    actual = []
    for time in range(12):
        rollout = jax.tree.map(operator.itemgetter(slice(time, time + 1)), rows)
        storage, update_count = add(storage, rollout, None)
        for index in range(int(update_count)):
            batch = get_batch(storage, rollout, index, 1.0, None)
            actual.append(np.array(batch.reward)[np.array(batch.mask) == 1].tolist())

    truncated = [list(range(start, start + 4)) for start in (0, 4, 8)]
    terminated = [list(range(start, start + 3)) for start in range(1000, 1012, 3)]
    assert sorted(actual) == truncated + terminated
