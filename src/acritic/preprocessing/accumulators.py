"""Keeps float32 running statistics accurate in runs of up to 2³¹ steps.

Adding an increment below 2⁻²⁴ of a float32 sum changes nothing. So a sample count, and every sum
that is divided by it, is halved once it holds `MAX_UPDATE_COUNT` increments. That preserves their
ratios, and from then on weights recent samples more. Shorter runs are unaffected.
"""

import jax.numpy as jnp
from jax import Array

MAX_UPDATE_COUNT = 2**20
MIN_UPDATE_WEIGHT = 1 / MAX_UPDATE_COUNT  # A moving average rounds away a much smaller weight.


def get_decay(count: Array, increment: Array | int) -> Array:
    """Return the factor, 1 or 0.5, to apply to `count` before adding `increment` to it."""
    is_full = (increment > 0) & (count * MIN_UPDATE_WEIGHT >= increment)
    return jnp.where(is_full, jnp.float32(0.5), jnp.float32(1))
