"""Validating the result of a JAX environment's step."""

import numpy as np

from acritic.envs.jax_env import validate_jax_step_result


def test_cost_and_success_are_kept_beyond_the_limit_on_info_keys():
    info = {f"key_{index}": np.float32(index) for index in range(150)}
    result = None, None, 0.0, False, info | {"cost": 2.0, "is_success": True}
    assert list(validate_jax_step_result(result)[4]) == [*list(info)[:98], "cost", "is_success"]
