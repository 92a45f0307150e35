"""Pixel normalisation, which gives a low-contrast image the range of a high-contrast one."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.spaces.spec import Spec

MAX_FRAMES_PER_UPDATE = 32  # The mean is computed from a subsample of each rollout.
MAX_MEAN_UPDATE_COUNT = 2**16  # With more, float32 rounds away a change of one intensity level.


class PixelScaling(NamedTuple):
    """Subtracts each pixel's mean, and divides each channel by the widest range of its pixels.

    A static background, however bright, therefore doesn't affect the scale. The divisor is a range
    because a standard deviation would be tiny in an image with few moving objects.

    Attributes:
        samples: The number of updates, up to `MAX_MEAN_UPDATE_COUNT`.
        mean: Each pixel's mean.
        gain: Each pixel's multiplier, which is equal within a channel of an image.
        lowest: Each pixel's minimum.
        highest: Each pixel's maximum.
    """

    samples: Array
    mean: Array
    gain: Array
    lowest: Array
    highest: Array

    @classmethod
    def create_empty(cls, spec: Spec) -> "PixelScaling":
        """Return the scaling before any frame, which divides by 255."""

        def fill_pixels(value: float) -> Array:
            return jnp.full(spec.pixel_count, value, jnp.float32)

        return cls(
            samples=jnp.float32(0),
            mean=fill_pixels(0),
            gain=fill_pixels(1 / 255),
            lowest=fill_pixels(255),
            highest=fill_pixels(0),
        )

    def update(self, spec: Spec, frames: Array) -> "PixelScaling":
        """Return this scaling updated from `frames`, of shape `[samples, pixels]`."""
        count = jnp.minimum(self.samples + 1, MAX_MEAN_UPDATE_COUNT)
        stride = math.ceil(len(frames) / MAX_FRAMES_PER_UPDATE) | 1  # Rounded up to be odd.
        mean = self.mean + (frames[::stride].astype(jnp.float32).mean(0) - self.mean) / count
        lowest = jnp.minimum(self.lowest, frames.min(0))
        highest = jnp.maximum(self.highest, frames.max(0))

        image_ends = np.cumsum([math.prod(shape) for shape in spec.image_shapes])
        ranges_by_image = jnp.split(highest - lowest, image_ends[:-1])
        gains = []
        for shape, ranges in zip(spec.image_shapes, ranges_by_image, strict=True):
            channel_range = ranges.reshape(shape).max((0, 1))
            channel_gain = 1 / jnp.where(channel_range > 0, channel_range, 255)
            gains.append(jnp.broadcast_to(channel_gain, shape).ravel())
        return PixelScaling(count, mean, jnp.concatenate(gains), lowest, highest)

    def scale_pixels(self, pixels: Array) -> Array:
        """Return the normalised float32 `pixels`."""
        return (pixels - self.mean) * self.gain
