"""Run exported files as a user would, independently of the exporter's own check."""

import ctypes
import functools
import operator
import runpy
import subprocess

import equinox as eqx
import numpy as np
import onnx
import onnxruntime

from acritic.export import BACKENDS, DeterministicPolicy
from acritic.networks.distributions import Deterministic
from acritic.spaces.serialisation import iter_leaf_spaces
from support.policies import (
    ACTION_BOX,
    OBSERVATION_BOX,
    make_random_policy,
    sample_observations,
    with_weights,
)

STRICT_GCC = [
    *("gcc", "-std=c99", "-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"),
    *("-Wshadow", "-Wconversion", "-Wdouble-promotion"),
]


class FunctionActor(eqx.Module):
    """A deterministic actor that applies `function` to the features."""

    function: object = eqx.field(static=True)

    def __call__(self, obs):
        return Deterministic(self.function(obs))


def make_function_policy(function, actions=ACTION_BOX):
    """Return a policy whose flat action is `function` of the unnormalised observations."""
    policy = make_random_policy("dpg", OBSERVATION_BOX, actions, normalise_observations=False)
    return with_weights(policy, actor=FunctionActor(function))


def to_deterministic_policy(policy):
    return DeterministicPolicy(policy.weights.actor, policy.weights.statistics, policy.codec, "")


def split_observation(space, obs):
    """Return an array for each leaf of `space`."""
    return [
        np.asarray(functools.reduce(operator.getitem, path, obs), leaf_space.dtype)
        for path, leaf_space in iter_leaf_spaces(space)
    ]


def run_onnx_file(path, space, observations):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    columns = zip(*(split_observation(space, obs) for obs in observations), strict=True)
    names = [model_input.name for model_input in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.stack, columns), strict=True)))[0]


def run_numpy_file(path, space, observations):
    return np.array(list(map(runpy.run_path(str(path))["act"], observations)))


def load_c_library(path, *flags):
    library_path = path.with_suffix(".so")
    command = [*STRICT_GCC, *flags, "-shared", "-fPIC", path, "-o", library_path, "-lm"]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library_path))


def load_c_policy(path, action_size):
    """Compile `path`, and return a function from a flat observation to a flat action."""
    policy_act = load_c_library(path).policy_act
    policy_act.argtypes = [np.ctypeslib.ndpointer(np.float32)] * 2

    def act(obs):
        action = np.full(action_size + 1, 77, np.float32)  # the last element detects an overrun
        policy_act(np.float32(obs), action)
        assert action[-1] == 77
        return action[:-1]

    return act


def assert_exports_match(policy, directory, suffixes=tuple(BACKENDS)):
    """Export `policy` as `directory/policy.*`, and compare each file with `policy.act`."""
    space, action_space = policy.observation_space, policy.action_space
    observations = sample_observations(space)
    expected = np.array([policy.act(obs) for obs in observations])
    assert len(np.unique(expected.reshape(len(expected), -1), axis=0)) > 1
    for suffix in suffixes:
        path = directory / f"policy{suffix}"
        assert policy.export(path).observations >= 16
        if suffix == ".c":
            act = load_c_policy(path, expected[0].size)
            rows = [
                np.hstack([x.ravel() for x in split_observation(space, obs)])
                for obs in observations
            ]
            actual = (
                np.array(list(map(act, rows))).reshape(expected.shape).astype(action_space.dtype)
            )
        else:
            run_file = run_onnx_file if suffix == ".onnx" else run_numpy_file
            actual = run_file(path, space, observations)
        assert (actual.shape, actual.dtype) == (expected.shape, action_space.dtype)
        assert all(action_space.contains(actual[row, ...]) for row in range(len(actual)))
        if action_space.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, err_msg=suffix)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=suffix)
