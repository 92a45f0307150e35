"""Action distributions against numerical integration, finite differences and statistical tests."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import integrate, stats

from acritic.clock import RandomStream, derive_key
from acritic.networks.distributions import Categorical, Gaussian, SquashedGaussian


def test_gaussian_density_entropy_and_kl_match_their_integrals():
    grid = np.linspace(-12, 12, 4001, dtype=np.float32)[:, None]
    p = Gaussian(np.float32([0.3]), np.float32([-0.5]))
    q = Gaussian(np.float32([-0.4]), np.float32([0.2]))
    evaluate_fn = jax.jit(lambda p, q: (p.log_prob(grid), q.log_prob(grid), p.entropy(), p.kl(q)))
    log_p, log_q, entropy, kl = jax.device_get(evaluate_fn(p, q))
    integrands = np.exp(log_p) * np.array([np.ones_like(log_p), -log_p, log_p - log_q])
    assert_allclose(integrate.trapezoid(integrands, grid[:, 0]), [1, entropy, kl], rtol=1e-4)


def test_squashed_density_integrates_to_one_and_gives_the_mean_and_std():
    transform_fn = jax.jit(SquashedGaussian.transform_noise_with_log_prob)
    policy = SquashedGaussian(np.float32([0.5]), np.float32([-0.2]))
    action, log_prob = transform_fn(policy, np.linspace(-6, 6, 4001, dtype=np.float32)[:, None])
    action = np.ravel(action)
    density = np.exp(log_prob)
    mean = integrate.trapezoid(density * action, action)
    std = np.sqrt(integrate.trapezoid(density * (action - mean) ** 2, action))
    assert_allclose(integrate.trapezoid(density, action), 1, atol=1e-3)
    assert_allclose(
        np.ravel(jax.jit(SquashedGaussian.mean_and_std)(policy)), [mean, std], atol=1e-3
    )

    saturated = SquashedGaussian(np.float32([50]), np.float32([0]))
    assert_allclose(transform_fn(saturated, np.float32([0]))[1], 100 - 2.3052, atol=1e-3)


def test_squashed_sample_and_density_have_the_gradients_of_their_formulas():
    def compute_expected(mean, log_std):
        action = np.tanh(mean + 0.5 * np.exp(log_std))
        return np.array([action, stats.norm.logpdf(0.5) - log_std - np.log(1 - action**2)])

    @jax.jit
    @jax.jacrev
    def compute_jacobian(point):
        policy = SquashedGaussian(point[:1], point[1:])
        action, log_prob = policy.transform_noise_with_log_prob(jnp.full(1, 0.5))
        return jnp.stack([action[0], log_prob])

    for mean in (-4.0, -0.3, 0.0, 1.2):
        point = np.array([mean, -0.7])
        slopes = [
            (compute_expected(*point + step) - compute_expected(*point - step)) / 2e-6
            for step in 1e-6 * np.eye(2)
        ]
        assert_allclose(np.array(compute_jacobian(np.float32(point))).T, slopes, atol=1e-5)


def test_categorical_samples_follow_its_probabilities():
    logits = np.log(np.float32([0.2, 0.3, 0.5, 0.9, 0.1]))
    policy = Categorical(np.tile(logits, (20_000, 1)), (3, 2))
    sample_fn = jax.jit(lambda policy: policy.sample(derive_key(0, RandomStream.ACT)))
    first, second = np.array(sample_fn(policy)).T
    expected = 20_000 * np.outer([0.2, 0.3, 0.5], [0.9, 0.1]).ravel()
    assert stats.chisquare(np.bincount(2 * first + second), expected).pvalue > 1e-3
