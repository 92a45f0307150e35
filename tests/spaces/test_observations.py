"""Encoding and validating observations."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from support.space_strategies import QUICK_SETTINGS, observation_spaces

from acritic import AcriticError
from acritic.spaces.observations import ObservationCodec


def list_arrays(space, value):
    """Each array of an observation with its space, found without the code under test."""
    if isinstance(space, spaces.Dict):
        return [pair for key in space for pair in list_arrays(space[key], value[key])]
    if isinstance(space, spaces.Tuple):
        return [pair for item in zip(space, value, strict=True) for pair in list_arrays(*item)]
    return [(space, np.asarray(value))]


@QUICK_SETTINGS
@given(observation_spaces)
def test_a_raw_observation_holds_every_component_and_pixel(space):
    space.seed(0)
    codec, obs = ObservationCodec(space), space.sample()
    components, pixels = [], []
    for part, value in list_arrays(space, obs):
        if max(part.shape, default=0) >= 8:
            pixels += value.ravel().tolist()
        else:
            components += np.float32(value - getattr(part, "start", np.int8(0))).ravel().tolist()
    raw = codec.flatten(obs)
    assert (raw.shape, raw.dtype) == ((codec.size,), np.uint8 if pixels else np.float32)
    assert codec.get_components(raw).tolist() == components
    assert sorted(raw[4 * len(components) :] if pixels else []) == sorted(pixels)


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((84, 84), (84, 84, 1)),
        ((84, 96, 3), (84, 96, 3)),
        ((4, 84, 96), (84, 96, 4)),
        ((16, 10, 10), (10, 10, 16)),
        ((10, 10, 16), (10, 10, 16)),
        ((4, 84, 84, 3), (84, 84, 12)),
    ],
)
def test_the_height_and_width_of_an_image_are_found(shape, image):
    assert ObservationCodec(spaces.Box(0, 255, shape, np.uint8)).image_shapes == (image,)


def test_a_dict_is_read_by_key_whatever_its_order():
    parts = [("b", spaces.Discrete(3)), ("a", spaces.Discrete(5))]
    codec = ObservationCodec(spaces.Dict(parts))
    assert codec.flatten({"a": 4, "b": 1}).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (spaces.Box(0, 1, (2,)), np.zeros(3), r"has shape \(3,\).*has shape \(2,\)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"has shape \(3, 2\).*has shape \(2, 3\)"),
        (spaces.Box(0, 1, (2,)), None, "must be numbers of shape"),
        (spaces.Box(0, 1, (2,)), [1, [2, 3]], "must be numbers of shape"),
        (spaces.Discrete(3, start=-1), 2, "2 is not in Discrete"),
        (spaces.Discrete(3), 0.5, "0.5 is not in Discrete"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"has observation\['a'\], but"),
        (spaces.Box(0, 255, (8, 8), np.uint8), np.full((8, 8), 0.5), "float64 from 0.5 to 0.5"),
    ],
)
def test_an_observation_that_does_not_fit_its_space_is_described(space, obs, message):
    with pytest.raises(AcriticError, match=message):
        ObservationCodec(space).flatten(obs)


def test_a_nan_is_named_by_its_path_among_images_and_categories():
    image_space, arm = spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(-1, 1, (2, 2))
    codec = ObservationCodec(spaces.Tuple([image_space, spaces.Discrete(2), spaces.Dict(arm=arm)]))
    raw = codec.flatten((image_space.sample(), 1, {"arm": [[0, 0], [np.nan, 0]]}))
    with pytest.raises(AcriticError, match=r"observation\[2\]\['arm'\]\[1\]\[0\] is nan"):
        codec.check_finite(raw)


@pytest.mark.parametrize("gear", [-2, 2, 0.5])
def test_a_jax_environments_category_outside_its_space_is_named(gear):
    codec = ObservationCodec(
        spaces.Dict(gear=spaces.Discrete(3, start=-1), speed=spaces.Box(0, 1, ()))
    )
    assert codec.flatten_traced({"gear": 1, "speed": -2.5}, jnp).tolist() == [2, -2.5]
    raw = codec.flatten_traced({"gear": gear, "speed": 0.0}, jnp)
    with pytest.raises(AcriticError, match=r"observation\['gear'\] is outside its space"):
        codec.check_finite(np.asarray(raw))
