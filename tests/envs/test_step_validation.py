"""Observations, rewards, flags and `info` in the types of other libraries."""

import decimal

import numpy as np
import pytest
from gymnasium import spaces
from support.envs import Walk
from support.training import assert_same_run, disable_curve_drawing, train  # noqa: F401

import acritic
from acritic import AcriticError
from acritic.envs.step_validation import read_flag, read_info_scalars, read_reward
from acritic.spaces.observations import ObservationCodec


class FakeTensor:
    """As in PyTorch, `size` is a method, and a tensor that requires gradients gives no array."""

    def __init__(self, values, requires_grad=False):
        self.values = np.asarray(values)
        self.requires_grad = requires_grad
        self.shape = self.values.shape
        self.item = self.values.item
        self.tolist = self.values.tolist

    def size(self):
        return self.shape

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad:
            raise RuntimeError("Can't call numpy() on a tensor that requires grad")
        return self.values


class TableRow:
    """Like a row of a DataFrame whose columns have different types."""

    def __init__(self, *values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, object)


class NumpyEnv(Walk):
    def step(self, action):
        return *super().step(action)[:4], {"x": self.x}


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tensors_give_the_same_run_as_arrays(requires_grad):
    class TensorEnv(Walk):
        def step(self, action):
            tensors = [FakeTensor(value, requires_grad) for value in super().step(action)[:4]]
            return *tensors, {"x": FakeTensor([self.x], requires_grad)}

    run = train(TensorEnv)
    assert_same_run(run, train(NumpyEnv))
    assert "x" in run.score.info
    expected = run.policy.act([0.5, 3])
    assert run.policy.act(FakeTensor([0.5, 3], requires_grad)) == expected
    assert run.policy.act(TableRow(0.5, 3)) == expected
    assert run.policy.codec.actions.encode(FakeTensor([0.25], requires_grad)) == [0.25]


def test_agent_accepts_tensors_and_table_rows():
    def collect_actions(make_obs, make_scalar):
        algorithm = acritic.A2C(width=8, depth=1, rollout_steps=2)
        agent = acritic.Agent(algorithm, Walk().observation_space, Walk().action_space)
        actions = []
        for step in range(5):
            actions.append(agent.act(make_obs(step, True)).item())
            agent.observe(make_obs(step + 1, True), *map(make_scalar, (1.5, step == 2, False)))
        return actions

    expected = collect_actions(lambda *values: list(values), lambda value: value)
    assert collect_actions(TableRow, lambda value: FakeTensor(value, True)) == expected


@pytest.mark.parametrize(
    "obs",
    [
        TableRow(0.5, True, np.int8(3)),
        TableRow(decimal.Decimal("0.5"), np.True_, 3),
        np.array([(0.5, True, 3)], "f8,?,i4")[0],
        [np.array([0.5]), True, FakeTensor(3, True)],
    ],
)
def test_observation_of_mixed_numeric_types_is_converted(obs):
    assert ObservationCodec(spaces.Box(0, 9, (3,))).flatten(obs).tolist() == [0.5, 1, 3]


@pytest.mark.parametrize(
    "obs", [TableRow(0.5, "1", 3), TableRow(0.5, None, 3), [0.5, [1, 2], 3], {1: 2}]
)
def test_non_numeric_observation_raises(obs):
    with pytest.raises(AcriticError, match="must be numbers of shape"):
        ObservationCodec(spaces.Box(0, 9, (3,))).flatten(obs)


def test_rewards_flags_and_info_values_must_be_scalars():
    info = {
        "vector": FakeTensor([1, 2]),
        "text": "3",
        "numpy_text": np.str_("4"),
        "decimal": decimal.Decimal(5),
        "none": None,
        "nested": {"tensor": FakeTensor(6)},
        "overflow": 10**400,
    }
    assert read_info_scalars(info) == {"decimal": 5, "nested.tensor": 6}
    assert read_reward(decimal.Decimal("1.5")) == 1.5
    with pytest.raises(AcriticError, match="not True or False"):
        read_flag(FakeTensor([True, False]), "terminated")
