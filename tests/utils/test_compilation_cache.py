"""Pruning the persistent compilation cache."""

import os
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from acritic.utils.jax_runtime import enable_compilation_cache


@pytest.fixture
def simulate_process(tmp_path, monkeypatch):
    """A function that opens the cache as a new process does, and returns the cache's entries.

    It also compiles one small function for each array size in its arguments.
    """
    original_directory = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def open_and_compile(*sizes):
        jax.config.update("jax_compilation_cache_dir", None)
        enable_compilation_cache()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for size in sizes:
            jax.jit(lambda x: x + 1)(np.zeros(size, np.float32))
        return set(tmp_path.rglob("*-cache"))

    yield open_and_compile
    jax.config.update("jax_compilation_cache_dir", original_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_a_truncated_entry_is_written_again(kept_fraction, simulate_process):
    (entry,) = simulate_process(1)
    (other_entry,) = simulate_process(2) - {entry}
    size = entry.stat().st_size
    other_mtime = other_entry.stat().st_mtime_ns
    os.truncate(entry, int(kept_fraction * size))
    with warnings.catch_warnings(action="error"):
        simulate_process(1, 2)
    assert entry.stat().st_size > 0.9 * size
    assert other_entry.stat().st_mtime_ns == other_mtime


def test_the_least_recently_used_entry_is_evicted(simulate_process, monkeypatch):
    entries = sorted(simulate_process(1, 2, 3))
    for age, entry in enumerate(entries):
        os.utime(entry, (1e9 - age, 1e9 + age))  # access times order opposite to modification
    total_bytes = sum(entry.stat().st_size for entry in entries)
    monkeypatch.setattr("acritic.utils.compilation_cache.MAX_CACHE_BYTES", total_bytes - 1)
    assert simulate_process() == set(entries[:2])
