"""The interface, precision and memory use of an exported C file."""

import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from support.exports import (
    load_c_library,
    load_c_policy,
    make_function_policy,
    to_deterministic_policy,
)
from support.policies import MIXED_SPACE, make_random_policy

from acritic.export import to_c


def test_the_layout_is_documented_and_invalid_input_gives_nan(tmp_path):
    policy = make_random_policy("ppo", MIXED_SPACE)
    path = policy.export(tmp_path / "policy.c").path
    source = path.read_text()
    assert "obs[4]          obs['gear'] in Python: Discrete(4, start=-1)" in source
    assert "so policy_act is re-entrant" in source and "malloc" not in source
    act = load_c_policy(path, 2)
    obs = {"speed": [[1, 2], [3, 4]], "gear": -1, "arm": ([0, 1], 7), "dials": [6, 2]}
    flat_obs = np.float32([1, 2, 3, 4, -1, 0, 1, 7, 6, 2])
    np.testing.assert_allclose(act(flat_obs), policy.act(obs), atol=1e-5)
    for index, value in (0, np.nan), (7, np.inf), (4, 3), (4, 0.5), (8, 0):
        assert np.isnan(act(np.where(np.arange(10) == index, value, flat_obs))).all()


def test_a_double_entry_point_is_defined_if_a_float_loses_digits(tmp_path):
    space = spaces.Box(0, 2e9, (2,), np.float64)
    policy = make_random_policy("a2c", space, codec_options={"origins": [0, 1.7e9]})
    result = policy.export(tmp_path / "policy.c")
    assert "Call policy_act_double" in str(result)
    library = load_c_library(result.path, "-Dpolicy_act=steer")
    for name, dtype in ("steer_double", np.float64), ("steer", np.float32):
        function = getattr(library, name)
        function.argtypes = [np.ctypeslib.ndpointer(dtype), np.ctypeslib.ndpointer(np.float32)]
        obs = np.array([0.5, 1.7e9 + 0.75], dtype)
        action = np.zeros(2, np.float32)
        function(obs, action)
        np.testing.assert_allclose(action, policy.act(obs), atol=1e-5)


def test_buffers_are_reused_and_large_ones_are_static():
    deep_policy = make_random_policy("ppo", width=64, depth=6)
    source = to_c.render(to_deterministic_policy(deep_policy)).decode()
    assert source.count("POLICY_STORAGE float") <= 5 and "#define POLICY_STORAGE\n" in source
    wide_policy = make_random_policy("ppo", spaces.Discrete(20_000), width=1, depth=1)
    source = to_c.render(to_deterministic_policy(wide_policy)).decode()
    assert "NOT re-entrant" in source and "#define POLICY_STORAGE static\n" in source


def test_fast_math_is_a_compile_error(tmp_path):
    path = make_random_policy("ppo").export(tmp_path / "policy.c", check=False).path
    for flag in "-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations":
        command = ["gcc", "-fsyntax-only", path, flag]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode and "Add -fno-fast-math" in process.stderr, flag
        subprocess.run([*command, "-fno-fast-math"], check=True)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float16, 1), (np.float64, 1e20)])
def test_float32_actions_stay_within_the_bounds_of_any_float_dtype(dtype, bound, tmp_path):
    policy = make_function_policy(lambda obs: obs[:, :1], spaces.Box(-bound, bound, (1,), dtype))
    act = load_c_policy(policy.export(tmp_path / "policy.c").path, 1)
    assert 0.999999 * bound < act([9, 0, 0]).item() <= bound


def test_tanh_is_accurate_for_small_and_large_arguments(tmp_path):
    policy = make_function_policy(lambda obs: jnp.tanh(obs[:, :1]), spaces.Box(-1, 1, (1,)))
    act = load_c_policy(policy.export(tmp_path / "policy.c").path, 1)
    arguments = np.float32(np.outer([-1, 1], np.geomspace(1e-12, 1e3, 500))).ravel()
    actual = [act([x, 0, 0])[0] for x in arguments]
    np.testing.assert_allclose(actual, np.tanh(arguments), rtol=2e-6)
