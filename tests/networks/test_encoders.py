"""Convolutional encoders for images and grids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from support.envs import OneStep
from support.exports import assert_exports_match
from support.policies import make_random_policy
from support.training import train

import acritic
from acritic.networks import convolutions
from acritic.networks.layers import Linear
from acritic.optim.hooks import zero_input_weights
from acritic.spaces.codec import SpaceCodec


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "windows", "padded"),
    [((39, 45, 3), ((8, 4), (4, 2)), True), ((9, 11, 1), ((4, 2), (3, 1)), False)],
)
def test_matrix_products_match_a_convolution_and_its_gradients(shape, windows, padded, monkeypatch):
    monkeypatch.setattr(convolutions, "CHUNK_PIXELS", 2 * np.prod(shape))
    sample_fn = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    layers = tuple(
        Linear(sample_fn((kernel**2 * channels, filters)) / (kernel * channels), sample_fn(filters))
        for (kernel, _), channels, filters in zip(windows, (shape[-1], 16), (16, 8), strict=True)
    )
    frames = sample_fn((6, *shape))

    def apply_reference(layers, x):
        for layer, (kernel, stride) in zip(layers, windows, strict=True):
            padding = (0, stride - 1 if padded else 0)
            x = jnp.pad(x, [(0, 0), padding, padding, (0, 0)])
            weight = layer.weight.reshape(kernel, kernel, x.shape[-1], -1).transpose(3, 2, 0, 1)
            x = jax.lax.conv(x.transpose(0, 3, 1, 2), weight, (stride, stride), "VALID")
            x = jax.nn.relu(x.transpose(0, 2, 3, 1) + layer.bias)
        return x

    def compute_gradients_and_outputs(apply_fn):
        def compute_loss(layers, x):
            outputs = apply_fn(layers, x)
            return jnp.sin(outputs).mean(), outputs

        return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(layers, frames)

    apply_fn = functools.partial(convolutions.apply_convolutions, windows, padded)
    actual, expected = map(compute_gradients_and_outputs, (apply_fn, apply_reference))
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-3, atol=1e-5), actual, expected)


@pytest.mark.parametrize("shape", [(9, 9), (11, 8, 3), (43, 38)])
def test_every_row_and_column_affects_the_action(shape):
    height, width = shape[:2]
    images = np.zeros((1 + height + width, *shape), np.uint8)  # the first stays black
    for row in range(height):
        images[1 + row, row] = 255
    for column in range(width):
        images[1 + height + column, :, column] = 255
    actions = make_random_policy("ppo", make_image_space(*shape)).act_batch(list(images))
    assert (np.abs(actions[1:] - actions[0]).max(1) > 1e-6).all()


@pytest.mark.slow
def test_faint_label_in_the_last_row_is_learned():
    def sample_image(rng):
        image = np.full((9, 9), 100, np.uint8)
        image[0] = 255
        image[-1, rng.integers(7, 9)] = rng.integers(101, 103)
        return image

    def compute_reward(obs, action):
        return float(obs[-1].max() == 101 + action)

    def make_env():
        return OneStep(make_image_space(9, 9), spaces.Discrete(2), compute_reward, sample_image)

    run = train(make_env, 1500, "ppo", rollout_steps=50, batch_size=25, epochs=4, eval_every=0)
    assert acritic.evaluate(run.policy, make_env, 50).mean == 1


@pytest.mark.parametrize(
    ("space", "expected_shapes"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), [(10, 10, 4)]),
        (spaces.Box(-1, 1, (2, 9, 8)), [(9, 8, 2)]),
        (spaces.MultiBinary((8, 8)), [(8, 8, 2)]),
        (spaces.MultiDiscrete(np.full((8, 9), 3)), [(8, 9, 3)]),
        (spaces.MultiDiscrete(2 + np.eye(8, dtype=int)), []),
        (spaces.Box(0, 1, (7, 10)), []),
        (spaces.Box(0, 1, (30, 10)), []),
    ],
)
def test_grid_is_detected_with_its_channels(space, expected_shapes):
    spec = SpaceCodec(space, spaces.Discrete(2)).build_spec()
    assert [grid.image_shape for grid in spec.grids] == expected_shapes


def test_grids_are_saved_and_exported_in_every_format(tmp_path):
    space = spaces.Dict(
        heights=spaces.Box(-1, 1, (2, 21, 20)),
        pose=spaces.Box(-1, 1),
        walls=spaces.MultiBinary((8, 9)),
    )
    make_random_policy("ppo", space).save(tmp_path / "policy.safetensors")
    policy = acritic.load(tmp_path / "policy.safetensors")
    assert len(policy.weights.actor.network.encoder.grids) == 2
    assert_exports_match(policy, tmp_path)


def test_zeroing_a_feature_after_a_grid_selects_its_row_of_weights():
    space = spaces.Tuple([spaces.Box(0, 1, (8, 8)), spaces.Box(0, 1, (2,))])
    unused = np.isin(np.arange(66), [5, 65])
    actor = zero_input_weights(make_random_policy("ppo", space).weights.actor, unused)
    assert np.flatnonzero(~actor.network.body.layers[0].weight.any(1)).tolist() == [1]


def test_linear_policy_reads_a_grid_without_an_encoder():
    policy = make_random_policy("ppo", spaces.Box(0, 1, (8, 8)), network="linear")
    assert policy.weights.actor.network.body.weight.shape == (64, 2)
