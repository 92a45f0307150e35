"""The bound penalty, the novelty floor on σ, and the running scale of the advantages."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.buffers import create_key

import acritic
from acritic.algorithms.on_policy import RolloutSamples
from acritic.parts import Clock, Gaussian, Spec, Transition, standardised


@pytest.mark.parametrize("algorithm_class", [acritic.PPO, acritic.A2C])
@pytest.mark.parametrize(("is_bounded", "expected"), [(True, 0.1 * (4**2 + 1**2) / 2), (False, 0)])
def test_bound_penalty_is_the_squared_excess_in_standard_deviations(
    algorithm_class, is_bounded, expected
):
    spec = Spec((0,), (), (), (True, is_bounded))
    algorithm = algorithm_class().resolve_auto_settings(spec, 1000)

    @jax.jit
    def compute_loss():
        policy = Gaussian(jnp.array([[0.9, -3.0], [1.5, 0.0]]), jnp.log(jnp.full((2, 2), 0.5)))
        samples = RolloutSamples(None, policy.mean, policy, jnp.zeros(2), None)
        return algorithm.actor_loss(lambda obs: policy, samples)[0]

    assert compute_loss() == pytest.approx(expected)


def test_sigma_stays_large_for_a_rare_observation():
    spec = Spec((0, 0), (), (), (True,))
    algorithm = acritic.PPO(width=2, initial_std=0.5, novelty=10).resolve_auto_settings(spec, 1000)

    @jax.jit
    def compute_stds(observations):
        actor = algorithm.init(spec, create_key()).actor.network
        actor = dataclasses.replace(actor, log_std=jnp.array([-9.0]))
        policy = actor.update_novelty_counts(observations)(jnp.array([[1.0, 0], [1, 1]]))
        return actor(observations[-1]).log_std, policy.mean_and_std()[1]

    uncounted_log_std, std = compute_stds(np.float32([[1, 0]] * 9_990 + [[1, 1]] * 10))
    assert np.array(uncounted_log_std) <= -9
    assert_allclose(np.array(std)[:, 0] ** -2, [4 + 10_000 / 10, 4 + 10 / 10], rtol=1e-4)


def test_ordinary_advantages_stay_small_after_a_rare_large_one():
    class LoggingPPO(acritic.PPO):
        def actor_loss(self, actor, samples):
            advantage = standardised(samples.advantage, samples.advantage_scale)
            return 0.0, {"magnitude": jnp.abs(advantage).mean()}

    spec = Spec((0,), (), (), (True,))
    algorithm = LoggingPPO(width=2, gamma=0, epochs=1, advantage_memory=0.1, optimiser="adam")
    algorithm = algorithm.resolve_auto_settings(spec, 1000)

    def run_update(state, rewards):
        obs, flags = jnp.zeros((4, 1, 1)), jnp.zeros((4, 1), bool)
        batch = Transition(obs, obs, rewards[:, None], obs, flags, flags, jnp.int32(flags))
        state, metrics = algorithm.update(state, batch, Clock(0, 40, 0), create_key())
        return state, metrics["magnitude"]

    @jax.jit
    def run_updates(rewards):
        return jax.lax.scan(run_update, algorithm.init(spec, create_key()), rewards)[1]

    magnitudes = run_updates(np.float32([[-100, 100, -100, 100], [-1, 1, -1, 1]]))
    assert_allclose(magnitudes, [1, np.e / 100], rtol=1e-4)
