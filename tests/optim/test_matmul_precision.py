"""An A100 or H100 rounds a float32 product's operands to TF32 unless it requests full precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from jax._src.lax import lax
from jax.extend.core import jaxprs_in_params

import acritic
from acritic import registry
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.engines.compiled.loop import collect_and_learn, init_engine_state
from acritic.engines.config import split_config
from acritic.envs.adapters.jax_to_gymnasium import JaxToGymnasium
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.optim.whitening import scale_by_whitening
from acritic.utils import jax_runtime

SIZE = 37  # no other test has this shape, so JAX's trace caches can't mix emulated and exact code
FULL_PRECISION = (jax.lax.Precision.HIGHEST,) * 2


@pytest.fixture
def emulate_tf32(monkeypatch):
    dot_general = lax.dot_general

    def multiply_in_tf32(left, right, dimension_numbers, precision=None, *args, **kwargs):
        if (precision or jax.config.jax_default_matmul_precision) != "highest":
            left, right = (jax.lax.reduce_precision(x, 8, 10) for x in (left, right))
        return dot_general(left, right, dimension_numbers, precision, *args, **kwargs)

    monkeypatch.setattr(lax, "dot_general", multiply_in_tf32)
    identity = jnp.eye(SIZE)
    assert (identity * 1.0001 @ identity)[0, 0] == 1, "the emulation has no effect"


def collect_precisions(jaxpr):
    precisions = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            precisions.add(equation.params["precision"])
        for inner in jaxprs_in_params(equation.params):
            precisions |= collect_precisions(inner)
    return precisions


@pytest.mark.parametrize("configured", [None, "tensorfloat32"])
def test_whitening_matches_the_eigendecomposition_in_tf32(configured, emulate_tf32):
    random = np.random.default_rng(0)
    gradient = random.normal(size=(SIZE, 4)) @ random.normal(size=(4, SIZE))
    product = gradient @ gradient.T
    values, vectors = np.linalg.eigh(product / np.trace(product) + 1e-5 * np.eye(SIZE))
    expected = vectors / np.sqrt(values) @ vectors.T @ gradient
    expected *= 0.2 / np.sqrt(np.square(expected).mean())

    gradients, transform = [jnp.float32(gradient), jnp.ones(1)], scale_by_whitening()
    with jax.default_matmul_precision(configured):
        updates = jax.jit(transform.update)(gradients, transform.init(gradients))[0]
    np.testing.assert_allclose(updates[0], expected, atol=1e-3)


class MatrixEnv(acritic.JaxEnv):
    """Multiplies its state by 1.0001 in `reset` and in `step`. TF32 rounds that factor to 1."""

    observation_space, action_space, max_steps = Box(0, 2, (SIZE,)), Box(-1, 1, (1,)), 5
    matrix = np.float32(1.0001 * np.eye(SIZE))

    def reset(self, key):
        state = jnp.ones(SIZE) @ self.matrix
        return state, state

    def step(self, state, action, key):
        state = state @ self.matrix
        return state, state, 0.0, False


@pytest.mark.parametrize("configured", [None, "tensorfloat32"])
def test_env_dynamics_keep_float32_precision_in_tf32(configured, emulate_tf32):
    with jax.default_matmul_precision(configured):
        vec_env = JaxVecEnv.from_resolved_env(resolve_env(MatrixEnv))
        keys = jax.random.split(jax.random.key(0), 2)
        stepped = vec_env.step(vec_env.reset(keys)[0], jnp.zeros((2, 1)), keys)
        env = JaxToGymnasium(MatrixEnv())
        env.reset(seed=0)
        host_obs = env.step(np.zeros(1))[0]
    np.testing.assert_allclose([*stepped.obs, host_obs], 1.0001**2, rtol=1e-6)


@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_default_training_has_no_product_that_a_gpu_would_round(name):
    """The jaxpr includes the gradients' products, which the emulation doesn't reach."""
    algorithm_class = registry.find_algorithm(name)
    resolved_env = resolve_env(
        "CartPole-v1" if algorithm_class.actions == "discrete" else "Pendulum-v1"
    )
    spec = resolved_env.codec.build_spec()
    vec_env = JaxVecEnv.from_resolved_env(resolved_env)
    config, inputs = split_config(
        algorithm_class().resolve_auto_settings(spec, 10_000), spec, 10_000, 0
    )
    state = jax.eval_shape(functools.partial(init_engine_state, config, vec_env), inputs)
    loop_fn = jax_runtime.jit_with_options(functools.partial(collect_and_learn, config, vec_env))
    traced = loop_fn.trace(inputs, *state, np.int32(1))
    assert collect_precisions(traced.jaxpr.jaxpr) == {FULL_PRECISION}


@pytest.mark.parametrize("configured", [None, "tensorfloat32"])
def test_compiled_functions_use_and_preserve_the_configured_precision(configured):
    with jax.default_matmul_precision(configured):
        traced = jax_runtime.jit_with_options(lambda x: x @ x).trace(np.eye(2, dtype=np.float32))
        assert jax.config.jax_default_matmul_precision == configured
    expected = (jax.lax.Precision.HIGH,) * 2 if configured else FULL_PRECISION
    assert collect_precisions(traced.jaxpr.jaxpr) == {expected}
