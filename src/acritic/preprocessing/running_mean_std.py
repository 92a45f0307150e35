"""A running mean and standard deviation that is accurate in float32."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from acritic.preprocessing.accumulators import get_decay


class RunningMeanStd(NamedTuple):
    """The mean and standard deviation of all values so far.

    There is no epsilon, so the result doesn't depend on the values' unit. The mean is stored in two
    parts, so that small changes of a large value aren't rounded away, and a constant has a standard
    deviation of exactly 0.

    Attributes:
        samples: The sample count, which `get_decay` bounds.
        origin: One of the first values.
        offset: The mean minus `origin`.
        std: The standard deviation.
    """

    samples: Array
    origin: Array
    offset: Array
    std: Array

    @classmethod
    def create_empty(cls, *shape: int) -> Self:
        """Return the statistics of no samples, for values of `shape`."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(jnp.float32(0), zeros, zeros, zeros)

    @property
    def mean(self) -> Array:
        """The mean, rounded to float32."""
        return self.origin + self.offset

    def update(self, values: Array) -> "RunningMeanStd":
        """Return these statistics with the samples along the first axis of `values` included."""
        previous_count = self.samples * get_decay(self.samples, len(values))
        count = previous_count + len(values)
        old_weight = previous_count / count
        # Above 2²⁴, `count` is rounded, and weights that don't sum to 1 would bias the variance.
        new_weight = jnp.where(count > 2**24, 1 - old_weight, len(values) / count)

        # The origin is a median of three, since the first value may be a sensor's sentinel.
        first, middle, last = values[0], values[len(values) // 2], values[-1]
        median = jnp.clip(first, jnp.minimum(middle, last), jnp.maximum(middle, last))
        origin = jnp.where(self.samples == 0, median, self.origin)
        deviation = values - origin - self.offset

        # Dividing by the largest term keeps the squares of both 1e-25 and 1e25 within float32.
        scale = jnp.maximum(jnp.abs(deviation).max(0), self.std)
        scale = jnp.where(scale > 0, scale, 1)
        mean_shift = (deviation / scale).mean(0)
        batch_variance = jnp.square(deviation / scale - mean_shift).mean(0)
        variance = old_weight * jnp.square(self.std / scale) + new_weight * (
            batch_variance + old_weight * jnp.square(mean_shift)
        )
        offset = self.offset + new_weight * mean_shift * scale
        return RunningMeanStd(count, origin, offset, scale * jnp.sqrt(variance))
