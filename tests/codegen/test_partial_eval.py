"""The generated NumPy code computes what the JAX function does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from acritic import registry
from acritic.codegen.numpy_runtime import NumpyFunction
from acritic.codegen.partial_eval import stage_function
from acritic.engines import learner
from acritic.engines.config import split_config
from acritic.spaces.spec import Spec

MIXED_CATEGORY_COUNTS = (0, 3, 0)


def run_staged(function, weights, steps, *arguments):
    """Return the result of `function` at each of `steps`, computed by its NumPy part."""
    staged = stage_function(function, weights, len(steps), *arguments)
    numpy_function = NumpyFunction(staged.source)
    numpy_function.load_constants(jax.jit(staged.compute_constants)(weights, np.int32(steps)))
    leaves = jax.tree.leaves(arguments)
    results = [numpy_function.step(index, *leaves) for index in range(len(steps))]
    return list(map(staged.output_structure.unflatten, results))


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("ppo", Spec(MIXED_CATEGORY_COUNTS, (), (2, 3), ())),
        ("ppo", Spec(MIXED_CATEGORY_COUNTS, (), (), (True, False))),
        ("sac", Spec(MIXED_CATEGORY_COUNTS, (), (), (True, True))),
        ("td3", Spec(MIXED_CATEGORY_COUNTS, (), (), (True,))),
        ("q-learning", Spec((3, 3, 3), (), (2, 3), ())),
    ],
)
def test_each_kind_of_actor_acts_as_in_jax(name, spec):
    algorithm = registry.create_algorithm(name, settings={"width": 8, "envs": 4})
    config, inputs = split_config(algorithm.resolve_auto_settings(spec, 1000), spec, 1000, 0)
    obs = np.float32(np.random.default_rng(0).integers(3, size=(4, 3)))
    is_first = np.zeros(4, bool)

    def init_state():
        state, memory, _ = learner.init_learner(config, inputs)
        statistics = state.statistics.update_observations(spec, obs)
        return state._replace(statistics=statistics, storage=None), memory

    def act(state, step, memory, obs):
        return learner.act(config, inputs, state, memory, obs, is_first, step)

    state, memory = jax.device_get(jax.jit(init_state)())
    steps = [0, 4, 500]  # the last is after the warm-up
    jitted_act = jax.jit(act)
    for step, result in zip(steps, run_staged(act, state, steps, memory, obs), strict=True):
        expected_leaves = jax.tree.leaves(jitted_act(state, np.int32(step), memory, obs))
        for actual, expected in zip(jax.tree.leaves(result), expected_leaves, strict=True):
            assert actual.dtype == expected.dtype
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_only_primitives_that_the_result_depends_on_need_a_rule():
    x = np.float32([[3, 1, 2]])
    assert stage_function(lambda weight, step, x: jnp.sort(x) * weight, 2.0, 1, x) is None
    [result] = run_staged(lambda weight, step, x: (jnp.sort(x), x * weight + step)[1], 2.0, [10], x)
    assert result.tolist() == [[16, 12, 14]]


def test_a_debug_print_is_skipped():
    def scale_and_print(weight, step, x):
        jax.debug.print("{}", x)
        return x * weight

    assert run_staged(scale_and_print, 2.0, [0], np.float32([3]))[0].tolist() == [6]
