"""The interface of an exported ONNX model, and its result for invalid input."""

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from support.exports import run_onnx_file
from support.policies import (
    ACTION_BOX,
    DISCRETE_SPACE,
    MIXED_SPACE,
    make_random_policy,
    sample_observations,
)


def test_inputs_and_outputs_have_the_names_dtypes_and_shapes_of_the_spaces(tmp_path):
    path = make_random_policy("ppo", MIXED_SPACE).export(tmp_path / "policy.onnx").path
    model = onnx.load(path)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [17])
    session = onnxruntime.InferenceSession(path)
    assert [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("speed", "tensor(double)", ["batch", 2, 2]),
        ("gear", "tensor(int64)", ["batch"]),
        ("arm.0", "tensor(int8)", ["batch", 2]),
        ("arm.1", "tensor(int16)", ["batch"]),
        ("dials", "tensor(int64)", ["batch", 2]),
        ("action", "tensor(float)", ["batch", 2]),
    ]


@pytest.mark.parametrize(
    ("actions", "sentinel"),
    [
        (ACTION_BOX, np.nan),
        (spaces.Box(-1, 1, (), np.float16), np.nan),
        (DISCRETE_SPACE, -(2**63)),
        (spaces.MultiBinary(2), -128),
        (spaces.Box(0, 100, (2,), np.uint8), 255),
        (spaces.Box(0, 255, (2,), np.uint8), None),
        (spaces.Box(0, 1, (2,), bool), None),
    ],
    ids=str,
)
def test_invalid_input_gives_no_valid_action(actions, sentinel, tmp_path):
    policy = make_random_policy("ppo", MIXED_SPACE, actions)
    path = policy.export(tmp_path / "policy.onnx", check=False).path
    [valid_obs] = sample_observations(MIXED_SPACE, 1)
    changes = [{"speed": [[0, 0], [0, x]]} for x in (np.nan, np.inf, -np.inf, 1e300)]
    changes += [{"gear": 3}, {"gear": -2}, {"dials": [6, 3]}, {"arm": ([0, 2], 7)}]
    invalid_obs = [valid_obs | change for change in changes]
    [action] = run_onnx_file(path, MIXED_SPACE, [valid_obs])
    np.testing.assert_allclose(action, policy.act(valid_obs), 1e-3)
    if sentinel is None:
        assert "running the model fails" in onnx.load(path).doc_string
        with pytest.raises(Exception, match="Gather"):
            run_onnx_file(path, MIXED_SPACE, invalid_obs[:1])
    else:
        assert f"every action is {sentinel}." in onnx.load(path).doc_string
        action, *sentinels = run_onnx_file(path, MIXED_SPACE, [valid_obs, *invalid_obs])
        assert actions.contains(np.asarray(action))
        np.testing.assert_array_equal(sentinels, np.full_like(sentinels, sentinel))
