"""Decoding and encoding actions."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support.space_strategies import QUICK_SETTINGS, array_spaces

from acritic.spaces.actions import ActionCodec

FLOAT32_MAX = float(np.finfo(np.float32).max)


@QUICK_SETTINGS
@given(array_spaces, st.integers(0, 99), st.sampled_from([0.5, 3, 1e6, 1e38]))
def test_every_action_is_a_member_of_its_space(space, seed, scale):
    actions, generator = ActionCodec(space), np.random.default_rng(seed)
    if actions.nvec:
        flat = generator.integers(actions.nvec, size=(4, len(actions.nvec)), dtype=np.int32)
    else:
        flat = generator.uniform(-scale, scale, (4, len(actions.bounded))).astype(np.float32)
        flat[0], flat[1] = -1, 1
    assert all(member in space for member in actions.decode_to_list(flat))


@QUICK_SETTINGS
@given(array_spaces)
def test_every_member_of_an_action_space_can_be_reached(space):
    space.seed(0)
    actions, member = ActionCodec(space), space.sample()
    reached = actions.decode_to_list(actions.encode(member)[None])[0].astype(float)
    tolerance = 0 if actions.nvec else 1e-6 * (actions.radius + np.abs(member).ravel() + 1)
    assert (np.abs(reached - member).ravel() <= tolerance).all()


@pytest.mark.parametrize("xp", [np, jnp])
def test_bounds_of_2_and_10_turn_minus_1_0_and_1_into_2_6_and_10(xp):
    actions = ActionCodec(spaces.Box(2, 10, (1,)))
    assert actions.decode(xp.array([[-1.0], [0], [1], [7]]), xp).ravel().tolist() == [2, 6, 10, 10]


def test_integers_get_equal_parts_of_the_range():
    actions = ActionCodec(spaces.Box(-1, 2, (1,), np.int32))
    values, counts = np.unique(actions.decode(np.linspace(-1, 1, 400)[:, None]), return_counts=True)
    assert (values.tolist(), counts.tolist()) == ([-1, 0, 1, 2], [100] * 4)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "bounded"),
    [
        (-np.inf, np.inf, "f4", False),
        (0, np.inf, "f4", False),
        (-FLOAT32_MAX, FLOAT32_MAX, "f4", False),
        (-np.inf, 5, "i4", False),
        (0, np.inf, "i8", False),
        (-1e9, 1e9, "f4", True),
        (3e9, 4e9, "i8", True),
        (0, 255, "u1", True),
    ],
)
def test_the_limits_of_a_dtype_mean_no_bound(low, high, dtype, bounded):
    assert ActionCodec(spaces.Box(low, high, (1,), np.dtype(dtype))).bounded == (bounded,)
