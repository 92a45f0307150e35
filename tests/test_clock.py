"""Periodic updates, and the statistical quality of derived random keys."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from acritic.clock import Clock, RandomStream, derive_key


def test_derived_keys_give_uniform_independent_samples():
    @jax.jit
    @jax.vmap
    def sample_uniform(seed, counter):
        keys = [derive_key(seed, use, counter) for use in (RandomStream.ACT, RandomStream.UPDATE)]
        keys += list(jax.random.split(keys[0]))
        return jnp.concatenate([jax.random.uniform(key, (2,)) for key in keys])

    varying = np.arange(50_001, dtype=np.uint32)
    constant = np.zeros_like(varying)
    for arguments in ((varying, constant), (constant, varying)):
        samples = np.array(sample_uniform(*arguments))
        # Pair each row with that of the next seed, or of the next counter.
        samples = np.hstack([samples[:-1], samples[1:]])
        assert stats.kstest(samples[:, :8].ravel(), "uniform").pvalue > 1e-4
        bins = (samples * 8).astype(int)
        for i, j in zip(*np.triu_indices(16, 1), strict=True):
            counts = np.bincount(8 * bins[:, i] + bins[:, j], minlength=64)
            assert stats.chisquare(counts).pvalue > 1e-6


def test_run_every_applies_the_function_only_at_its_period():
    run_fn = jax.jit(lambda updates: Clock(0, 1, updates).run_every(3, lambda x: x + 1, 0))
    assert [run_fn(updates) for updates in range(6)] == [0, 0, 1, 0, 0, 1]
