"""Observation scaling that is robust to outliers, heavy tails and rare events.

Each component's scale is its standard deviation, clipped to limits that come from quantiles of its
magnitude. A well-behaved component never reaches those limits, and is simply standardised.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

BIN_COUNT = 128  # Each histogram bin spans a factor of 4, so together they cover float32.
LINEAR_RANGE = 4.0  # Beyond this many scales from the centre, a feature grows logarithmically.


class RobustScaling(NamedTuple):
    """The centre and scale of each observation component, and the histogram behind them.

    Attributes:
        counts: A histogram `[BIN_COUNT, components]` of the non-zero distances from the origin.
        offset: The centre, relative to the origin of the component's `RunningMeanStd`.
        scale: The divisor, which is 0 for a constant component.
    """

    counts: Array
    offset: Array
    scale: Array

    @classmethod
    def create_empty(cls, component_count: int) -> Self:
        """Return the scaling before any sample."""
        zeros = jnp.zeros(component_count, jnp.float32)
        return cls(jnp.zeros((BIN_COUNT, component_count), jnp.float32), zeros, zeros)

    def decay_counts(self, decay: Array) -> "RobustScaling":
        """Multiply `counts` by `decay`, except for a component with under 2 samples left."""
        return self._replace(counts=self.counts * jnp.where(self.counts.sum(0) >= 2, decay, 1))

    def update(
        self, distances: Array, mean: Array, std: Array, sample_count: Array
    ) -> "RobustScaling":
        """Add samples to the histogram, and recompute `offset` and `scale`.

        Args:
            distances: The new samples minus the origin, of shape `[samples, components]`.
            mean: The mean of all samples so far, including the new ones, minus the origin.
            std: The standard deviation of those samples.
            sample_count: The number of those samples.
        """
        # A sample's bin is the high seven bits of its float32 exponent.
        bins = jax.lax.bitcast_convert_type(jnp.abs(distances), jnp.int32) >> 24
        indices = bins, jnp.arange(distances.shape[1])
        # Count the new samples separately, since adding 1 to a count of 2²⁴ changes nothing.
        # The dtype must differ too, or XLA merges the addition into the scatter.
        zeros = jnp.zeros(self.counts.shape, jnp.int32)
        new_counts = zeros.at[indices].add(distances != 0, mode="promise_in_bounds")
        counts = self.counts + new_counts.astype(jnp.float32)
        nonzero_count = counts.sum(0)

        # An isolated bin holds a sentinel, such as -9999, which says nothing about the range.
        padded_counts = jnp.pad(counts, ((1, 1), (0, 0)))
        is_isolated = counts > 10 * (padded_counts[:-2] + padded_counts[2:])
        inlier_counts = jnp.where(is_isolated, jnp.minimum(counts, 0.004 * nonzero_count), counts)
        median = _compute_quantile(counts, 0.5)
        high_quantile = _compute_quantile(inlier_counts, 0.99)

        # The second term keeps large values distinct even if most are noise around the origin.
        max_scale = jnp.maximum(3 * median, high_quantile / 300)
        # If a component is mostly at its origin, a typical event falls just within LINEAR_RANGE.
        min_scale = median / 3 * jnp.square(1 - nonzero_count / sample_count)
        scale = jnp.where(std > 0, jnp.clip(std, min_scale, max_scale), 0)
        return RobustScaling(counts, jnp.clip(mean, -max_scale / 2, max_scale / 2), scale)


def compress_tails(values: Array) -> Array:
    """Return `values` unchanged within ±`LINEAR_RANGE`, and growing logarithmically beyond it."""
    excess = jnp.maximum(jnp.abs(values) - LINEAR_RANGE, 0)
    return jnp.clip(values, -LINEAR_RANGE, LINEAR_RANGE) + jnp.sign(values) * jnp.log1p(excess)


def _compute_quantile(counts: Array, level: float) -> Array:
    """Interpolate a quantile. Bin k starts at 2^(2k - 127), and is taken as log-uniform."""
    counts_below = jnp.cumsum(counts, 0) - counts
    bin_fractions = (level * counts.sum(0) - counts_below) / jnp.maximum(counts, 1e-9)
    position = jnp.clip(bin_fractions, 0, 1).sum(0)
    return jnp.exp2(jnp.minimum(2 * position - 127, 125))
