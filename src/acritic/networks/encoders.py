"""Small convolutional encoders for the images and grids of an observation."""

import math
from typing import Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.networks.convolutions import ConvolutionLayers, apply_convolutions, count_windows
from acritic.networks.layers import Initialiser, Linear, normalise_rms
from acritic.spaces.spec import Grid, Spec

EMBEDDING_SIZE = 64  # output features for each image or grid
MAX_UNSTRIDED_CELLS = 400  # a grid with at most this many cells gets one convolution of stride 1

ImageShape = tuple[int, int, int]
"""Height, width and channels."""

ArrayT = TypeVar("ArrayT", Array, np.ndarray)


class ImageEncoder(eqx.Module):
    """Maps a flattened image to an RMS-normalised embedding of `EMBEDDING_SIZE` features.

    Attributes:
        convolutions: The convolutional layers.
        projection: The linear layer from the flattened feature maps to the embedding.
        shape: The shape of the image.
        padded: Whether the convolutions pad the image so that they cover all of it.
    """

    convolutions: ConvolutionLayers
    projection: Linear
    shape: ImageShape = eqx.field(static=True)
    padded: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, shape: ImageShape, is_unstrided: bool, padded: bool, init: Initialiser, key: Array
    ) -> Self:
        """Build the encoder.

        Args:
            shape: The shape of the image.
            is_unstrided: Whether to use one convolution of stride 1, not two that downsample.
            padded: Whether the convolutions pad the image.
            init: Draws the initial weights.
            key: The random key for the initial weights.
        """
        height, width, channels = shape
        keys = iter(jax.random.split(key, 3))
        convolutions = []
        for kernel, stride, filters in _get_layer_sizes(shape, is_unstrided):
            patch_size = kernel * kernel * channels
            convolutions.append(init.create_layer(patch_size, filters, None, next(keys)))
            height = count_windows(height, kernel, stride, padded)
            width = count_windows(width, kernel, stride, padded)
            channels = filters
        projection = init.create_layer(height * width * channels, EMBEDDING_SIZE, None, next(keys))
        return cls(tuple(convolutions), projection, shape, padded)

    def __call__(self, pixels: Array) -> Array:
        layer_sizes = _get_layer_sizes(self.shape, is_unstrided=len(self.convolutions) == 1)
        windows = tuple((kernel, stride) for kernel, stride, _ in layer_sizes)
        frames = pixels.reshape(-1, *self.shape)
        feature_maps = apply_convolutions(windows, self.padded, self.convolutions, frames)
        return normalise_rms(self.projection(feature_maps.reshape(*pixels.shape[:-1], -1)))


def _get_layer_sizes(shape: ImageShape, is_unstrided: bool) -> list[tuple[int, int, int]]:
    """Return the kernel size, stride and filter count of each convolutional layer."""
    if is_unstrided:
        return [(3, 1, 16)]
    if min(shape[:2]) >= 36:
        return [(8, 4, 16), (4, 2, 32)]
    return [(4, 2, 16), (3, 1, 32)]


class GridEncoder(eqx.Module):
    """Extracts the features of one `grid` from an observation, and encodes them as an `image`."""

    image: ImageEncoder
    grid: Grid = eqx.field(static=True)

    def __call__(self, obs: Array) -> Array:
        features, shape, axes = self.grid
        cells = obs[..., features.start : features.stop].reshape(-1, *shape)
        cells = cells.transpose(0, *(axis + 1 for axis in axes))
        return self.image(cells.reshape(*obs.shape[:-1], -1))


class Encoder(eqx.Module):
    """Replaces each image and each grid of an observation with its embedding.

    The output is the remaining features, then the embeddings of the `images`, then those of the
    `grids`. An observation that has neither passes through unchanged.
    """

    images: tuple[ImageEncoder, ...]
    grids: tuple[GridEncoder, ...]

    @classmethod
    def of(cls, spec: Spec, init: Initialiser, key: Array) -> Self:
        """Build the encoder for `spec`, with weights drawn by `init` from `key`."""

        def build_encoder(index: int, shape: ImageShape, is_unstrided: bool) -> ImageEncoder:
            encoder_key = jax.random.fold_in(key, index)
            return ImageEncoder.of(shape, is_unstrided, spec.padded, init, encoder_key)

        images = [
            build_encoder(index, shape, is_unstrided=False)
            for index, shape in enumerate(spec.stacked_image_shapes)
        ]
        grids = []
        for index, grid in enumerate(spec.grids, start=len(images)):
            is_small = math.prod(grid.image_shape[:2]) <= MAX_UNSTRIDED_CELLS
            grids.append(GridEncoder(build_encoder(index, grid.image_shape, is_small), grid))
        return cls(tuple(images), tuple(grids))

    @staticmethod
    def get_output_size(spec: Spec) -> int:
        """Return the number of features that the encoder for `spec` returns."""
        embedding_count = len(spec.image_shapes) + len(spec.grids)
        return spec.obs_size - spec.convolved_feature_count + EMBEDDING_SIZE * embedding_count

    def __call__(self, obs: Array) -> Array:
        # The images are the last features, so they are removed from the end.
        image_embeddings: list[Array] = []
        for image in reversed(self.images):
            size = math.prod(image.shape)
            obs, pixels = obs[..., :-size], obs[..., -size:]
            image_embeddings.insert(0, image(pixels))
        grid_embeddings = [grid(obs) for grid in self.grids]
        other_features = self.select_non_grid_features(obs)
        return jnp.concatenate([*other_features, *image_embeddings, *grid_embeddings], axis=-1)

    def select_non_grid_features(self, features: ArrayT) -> list[ArrayT]:
        """Return the slices of `features` before, between and after the grids, on the last axis."""
        starts = [0, *(encoder.grid.features.stop for encoder in self.grids)]
        stops = [*(encoder.grid.features.start for encoder in self.grids), None]
        return [features[..., start:stop] for start, stop in zip(starts, stops, strict=True)]
