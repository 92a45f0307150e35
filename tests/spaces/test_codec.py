"""`SpaceCodec`: supported spaces, serialisation and the `Spec`."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from support.space_strategies import QUICK_SETTINGS, array_spaces, observation_spaces

from acritic import AcriticError
from acritic.spaces.codec import SpaceCodec


@QUICK_SETTINGS
@given(observation_spaces, array_spaces)
def test_serialised_spaces_round_trip(observation_space, action_space):
    codec = SpaceCodec(observation_space, action_space)
    rebuilt = SpaceCodec.from_dict(json.loads(json.dumps(codec.to_dict(), allow_nan=False)))
    observation_space.seed(0)
    obs = observation_space.sample()
    assert np.array_equal(rebuilt.observations.flatten(obs), codec.observations.flatten(obs))
    assert rebuilt.build_spec() == codec.build_spec()
    flat = np.zeros((1, codec.build_spec().action_size), np.int32)
    actual, expected = (item.actions.decode(flat) for item in (codec, rebuilt))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (spaces.Text(5), spaces.Discrete(2), "observation is a Text space"),
        (
            spaces.Dict(queue=spaces.Sequence(spaces.Discrete(2))),
            spaces.Discrete(2),
            r"observation\['queue'\] is a Sequence space",
        ),
        (spaces.Graph(spaces.Discrete(2), None), spaces.Discrete(2), "is a Graph space"),
        (spaces.OneOf([spaces.Discrete(2)]), spaces.Discrete(2), "is a OneOf space"),
        (spaces.Dict(), spaces.Discrete(2), "holds no numbers"),
        (spaces.Discrete(10**12), spaces.Discrete(2), "categories"),
        (spaces.Discrete(2), spaces.Dict(a=spaces.Text(3)), r"action\['a'\] is a Text"),
        (spaces.Discrete(2), spaces.Tuple([]), "holds no numbers"),
        (spaces.Discrete(2), spaces.Box(2**60, 2**61, (1,), np.int64), "too large"),
        (spaces.Discrete(2), [0, 1], "action is a builtins.list"),
    ],
)
def test_unsupported_spaces_are_rejected_by_name(observation_space, action_space, message):
    with pytest.raises(AcriticError, match=message):
        SpaceCodec(observation_space, action_space)


def test_a_spec_gives_the_features_of_each_named_part():
    camera = spaces.Box(0, 255, (8, 8), np.uint8)
    arm = spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (2,))])
    observed = spaces.Dict([("camera", camera), ("arm", arm)])
    assert SpaceCodec(observed, spaces.Discrete(2)).build_spec().parts == (
        (("arm", 0), range(4)),
        (("arm", 1), range(4, 6)),
        (("camera",), range(6, 70)),
    )


@pytest.mark.parametrize(
    ("has_key", "action_space", "has_separate_mask", "expected"),
    [
        (True, spaces.Discrete(2), True, "key"),
        (False, spaces.Discrete(2), True, "apart"),
        (False, spaces.Discrete(2), False, None),
        (True, spaces.Box(-1, 1), True, None),
    ],
)
def test_a_mask_key_takes_precedence(has_key, action_space, has_separate_mask, expected):
    key = "action_mask" if has_key else "switches"
    codec = SpaceCodec(spaces.Dict({key: spaces.MultiBinary(2)}), action_space)
    assert codec.choose_mask_source(lambda: has_separate_mask) == expected
