"""The pure functions of the learner, and the host learner's policy lag."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import acritic
from acritic.engines.config import split_config
from acritic.engines.host.learner import HostLearner
from acritic.engines.learner import (
    create_empty_rollout,
    ingest_rollout,
    init_learner,
    learn_from_rollout,
    run_updates,
)
from acritic.parts import Rollout, Spec
from acritic.utils.jax_runtime import get_cpu_device

SPEC = Spec((0,), (), (), (True,))


def create_config(algorithm, total_steps):
    return split_config(algorithm.resolve_auto_settings(SPEC, total_steps), SPEC, total_steps, 0)


def run_compiled(function):
    return jax.tree.map(np.array, jax.jit(function)())


class CountingState(NamedTuple):
    actor: jax.Array


class CountingAlgorithm(acritic.Algorithm):
    """Its actor is the number of rollouts that it has learned from. It records that when acting."""

    lag: int = acritic.setting(0, "The policy lag.")

    @property
    def experience(self):
        return Rollout(10)

    @property
    def policy_lag(self):
        return self.lag

    def init(self, spec, key):
        return CountingState(jnp.float32(0))

    def act(self, state, memory, obs, clock, key):
        return jnp.zeros((1, 1)), memory, state.actor[None]

    def update(self, state, batch, clock, key):
        return CountingState(state.actor + 1), {"obs_std": batch.obs.std()}


def learn_from_rollouts(algorithm, observations):
    """Return the learner after one rollout for each of the `[rollouts, 10]` observations."""
    config, inputs = create_config(algorithm, observations.size)

    def run():
        learner, _, row = init_learner(config, inputs)

        def learn_from_observation(learner, obs):
            rollout = create_empty_rollout(row, 10)._replace(obs=obs[:, None, None])
            return learn_from_rollout(config, inputs, learner, rollout), None

        return jax.lax.scan(learn_from_observation, learner, np.float32(observations))[0]

    return run_compiled(run)


def test_the_policy_is_the_moving_average_of_the_actor():
    learner = learn_from_rollouts(CountingAlgorithm(actor_averaging=0.5), np.zeros((5, 10)))
    # The weights are 1, 1, 2/3, 1/2 and 2/5, so the averages are 1, 2, 8/3, 10/3 and 4.
    assert_allclose(learner.get_policy_params().actor, 4, rtol=1e-6)


def test_the_first_update_sees_normalised_observations():
    learner = learn_from_rollouts(CountingAlgorithm(), 7 * np.arange(10)[None])
    assert learner.get_metrics()["obs_std"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("lag", [0, 1])
def test_the_acting_weights_are_exactly_policy_lag_rollouts_old(lag):
    algorithm = CountingAlgorithm(lag=lag, normalise_observations=False, scale_rewards=False)
    learner = HostLearner(*create_config(algorithm, 400), get_cpu_device())
    row = learner.empty_transition
    rollout = jax.tree.map(lambda field: np.stack([field] * 10), row)
    for index in range(40):
        for step in range(10 * index, 10 * index + 10):
            _, _, record = learner.act(learner.actor_arrays, None, row.obs, row.truncated, step)
            assert record == max(index - lag, 0)
        learner.learn_from_rollout(rollout)
    learner.close()


def test_ingesting_and_updating_are_separate_steps():
    algorithm = acritic.DDPG.classic(width=4, depth=1, warmup=8, normalise_observations=True)
    config, inputs = create_config(algorithm.replace(collect_steps=40), 80)

    def run():
        initial, _, row = init_learner(config, inputs)
        rollout = create_empty_rollout(row, 40)
        rollout = rollout._replace(obs=rollout.obs + 3, reward=rollout.reward + 1)
        ingested, update_count = ingest_rollout(config, inputs, initial, rollout)
        return initial, ingested, update_count, run_updates(config, inputs, ingested, rollout, 7)

    initial, ingested, update_count, updated = run_compiled(run)
    assert update_count == 32
    assert (ingested.step, ingested.storage.write_count, ingested.updates) == (40, 40, 0)
    assert_array_equal(ingested.statistics.readings.origin, [3])
    jax.tree.map(assert_array_equal, ingested.state, initial.state)
    assert (updated.step, updated.storage.write_count, updated.updates) == (40, 40, 7)
    assert updated.state.critic.loss > 0


def test_a_new_reward_scale_preserves_the_critics_values():
    algorithm = acritic.SAC(width=4, collect_steps=2, cap_penalties=False, optimiser="sgd")
    config, inputs = create_config(algorithm, 1000)

    def run():
        learner, _, row = init_learner(config, inputs)

        def ingest_rewards(learner, rewards):
            rollout = create_empty_rollout(row, 2)._replace(reward=rewards)
            learner, _ = ingest_rollout(config, inputs, learner, rollout)
            critic, one = learner.state.critic, jnp.ones((1, 1))
            scale = learner.statistics.reward_scale
            values = scale * jnp.stack([critic(one, one), critic.target(one, one)])
            return learner._replace(updates=jnp.int32(1)), (scale, values)

        rewards = np.float32([[1, -2], [3, -1]])
        return jax.lax.scan(ingest_rewards, learner, np.stack([rewards, 100 * rewards]))[1]

    scales, values = run_compiled(run)
    assert scales[1] > 50 * scales[0]
    assert_allclose(values[1], values[0], rtol=1e-5)
