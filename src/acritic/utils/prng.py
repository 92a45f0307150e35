"""A counter-based PRNG that is cheap to compile, behind the interface of `jax.random`.

On a CPU, XLA inlines a generator's arithmetic into every kernel that uses its output. Threefry
and Philox take hundreds of operations per draw, which doubles the time to compile an update.
Here a draw is two rounds of a 32-bit hash, each keyed by half of a 64-bit key. That is sufficient
for exploration and sampling, but not for cryptography.

Every constant in this module affects seeded results, including those of resumed runs.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

# Distinct salts (digits of π) make seeding, drawing, splitting and folding unrelated functions.
_SPLIT_SALT = np.array([0x243F6A88, 0x85A308D3], np.uint32)
_FOLD_SALT = np.array([0x13198A2E, 0x03707344], np.uint32)
_SEED_SALT = np.array([0xA4093822, 0x299F31D0], np.uint32)


def _shuffle_bits(x: Any) -> Array:
    """Apply Wellons's lowbias32 hash: each input bit flips each output bit half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _hash_counter(key: Array, counter: Array, salt: Any = 0) -> Array:
    return _shuffle_bits(_shuffle_bits(counter ^ key[0] ^ salt) + key[1] + salt)


def _make_counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _draw_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width == 64:
        halves = _hash_counter(key, _make_counters((2, *shape))).astype(jnp.uint64)
        return halves[0] << 32 | halves[1]
    return _hash_counter(key, _make_counters(shape)).astype(f"uint{bit_width}")


FAST_PRNG_IMPL: Any = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _shuffle_bits(seed.astype(jnp.uint32) + _SEED_SALT),
    split=lambda key, shape: _hash_counter(key, _make_counters(shape)[..., None], _SPLIT_SALT),
    random_bits=_draw_bits,
    fold_in=lambda key, data: _hash_counter(key, jnp.asarray(data, jnp.uint32), _FOLD_SALT),
    name="acritic",
    tag="acr",
)
"""Pass this as `impl` to `jax.random.key`."""
