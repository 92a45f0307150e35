"""Convolutional layers with a fast gradient on the CPU.

XLA's gradient of a convolution is ten times slower inside a compiled loop than outside one. On the
CPU, the same sums are therefore computed as matrix products, over a few frames at a time.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from acritic.networks.layers import Linear

CHUNK_PIXELS = 2**18  # this many input values, with their activations, fit in one core's cache

ConvolutionLayers = tuple[Linear, ...]
"""The layers' parameters. Each weight has shape `[kernel * kernel * channels, filters]`."""

ConvolutionWindows = tuple[tuple[int, int], ...]
"""Each layer's kernel size and stride. The kernel size must be a multiple of the stride."""


def apply_convolutions(
    windows: ConvolutionWindows, padded: bool, layers: ConvolutionLayers, x: Array
) -> Array:
    """Apply convolutional layers, with a ReLU after each.

    Args:
        windows: Each layer's kernel size and stride.
        padded: Whether to pad the bottom and right edges so that the windows cover them.
        layers: Each layer's weight and bias.
        x: `[frames, height, width, channels]` inputs.

    Returns:
        The `[frames, rows, columns, filters]` feature maps of the last layer.
    """
    return jax.lax.platform_dependent(
        layers,
        x,
        cpu=functools.partial(_convolve_by_matmul, windows, padded),
        default=functools.partial(_convolve_natively, windows, padded),
    )


def count_windows(length: int, kernel: int, stride: int, padded: bool) -> int:
    """Return how many windows fit along `length`. Unless `padded`, they may miss its end."""
    padding = stride - 1 if padded else 0
    return (length - kernel + padding) // stride + 1


def _compute_padding(x: Array, kernel: int, stride: int, padded: bool) -> list[int]:
    """Return the rows and columns by which the last windows overhang `x`; negative to crop it."""
    return [
        (count_windows(length, kernel, stride, padded) - 1) * stride + kernel - length
        for length in x.shape[1:3]
    ]


def _convolve_natively(
    windows: ConvolutionWindows, padded: bool, layers: ConvolutionLayers, x: Array
) -> Array:
    for layer, (kernel, stride) in zip(layers, windows, strict=True):
        weight = layer.weight.reshape(kernel, kernel, x.shape[-1], -1)
        padding = [(0, max(size, 0)) for size in _compute_padding(x, kernel, stride, padded)]
        x = jax.lax.conv_general_dilated(
            x, weight, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer.bias)
    return x


def _convolve_by_matmul(
    windows: ConvolutionWindows, padded: bool, layers: ConvolutionLayers, x: Array
) -> Array:
    def apply_layers(chunk: Array) -> Array:
        for index, (layer, (kernel, stride)) in enumerate(zip(layers, windows, strict=True)):
            if index > 0:
                chunk = _split_into_tiles(chunk, kernel, stride, padded)
            preactivation = _convolve_tiles(chunk, layer.weight, kernel, stride) + layer.bias
            chunk = jax.nn.relu(checkpoint_name(preactivation, "preactivation"))
        return chunk

    # The first layer's tiles are made outside the loop, so that an actor and a critic share them.
    tiles = _split_into_tiles(x, *windows[0], padded)
    frame_count = len(x)
    divisors = (size for size in range(1, frame_count + 1) if frame_count % size == 0)
    chunk_size = min(divisors, key=lambda size: abs(math.log(size * x[0].size / CHUNK_PIXELS)))
    policy = jax.checkpoint_policies.save_only_these_names("preactivation")
    chunk_fn = jax.checkpoint(apply_layers, prevent_cse=False, policy=policy)
    feature_maps = jax.lax.map(chunk_fn, tiles.reshape(-1, chunk_size, *tiles.shape[1:]))
    return feature_maps.reshape(frame_count, *feature_maps.shape[2:])


def _split_into_tiles(x: Array, kernel: int, stride: int, padded: bool) -> Array:
    """Return the `stride` × `stride` tiles of `x`, as `[frames, rows, columns, stride, rest]`.

    The last two axes stay separate, because merging them here makes the copy much slower.
    """
    bottom, right = _compute_padding(x, kernel, stride, padded)
    x = jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), (0, bottom, 0), (0, right, 0), (0, 0, 0)])
    rows = x.shape[1] // stride
    columns = x.shape[2] // stride
    return x.reshape(len(x), rows, stride, columns, -1).swapaxes(2, 3)


def _convolve_tiles(tiles: Array, weight: Array, kernel: int, stride: int) -> Array:
    """Return the convolution of `tiles` with `weight`, whose window covers `span` × `span` tiles.

    The tiles are shifted before the matrix product or after it, whichever copies less memory.
    """
    tiles = tiles.reshape(*tiles.shape[:3], -1)
    _, rows, columns, tile_size = tiles.shape
    span = kernel // stride
    filter_count = weight.shape[-1]
    weight = weight.reshape(span, stride, span, -1, filter_count).swapaxes(1, 2)
    shifts = [
        (slice(None), slice(i, rows - span + 1 + i), slice(j, columns - span + 1 + j))
        for i, j in itertools.product(range(span), repeat=2)
    ]
    if tile_size < filter_count:
        patches = jnp.concatenate([tiles[shift] for shift in shifts], -1)
        return _multiply_last_axis(patches, weight.reshape(-1, filter_count))
    weight = weight.reshape(-1, tile_size, filter_count).swapaxes(0, 1).reshape(tile_size, -1)
    # The gradient of a split is a single concatenation, which is cheaper than that of slices.
    products = jnp.split(_multiply_last_axis(tiles, weight), len(shifts), -1)
    shifted = (product[shift] for product, shift in zip(products, shifts, strict=True))
    return functools.reduce(jnp.add, shifted)


def _multiply_last_axis(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(*x.shape[:-1], -1)
