"""The algorithms' targets and distributions cover only valid actions."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete

from acritic import registry
from acritic.clock import Clock
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.spaces.codec import SpaceCodec
from acritic.transition import Transition

CODEC = SpaceCodec(Discrete(2), Discrete(3)).with_options(mask="apart")


CLOCK, KEY = Clock(jnp.int32(0), jnp.int32(100), jnp.int32(0)), jax.random.key(0)


def make_batch(next_mask, truncated=False):
    """One step from state 0 to state 1, with reward 1, as an algorithm is given it."""
    codec = CODEC.observations
    batch = Transition(
        obs=codec.flatten(0, [1, 1, 0])[None],
        action=np.int32([[0]]),
        reward=np.float32([1]),
        next_obs=codec.flatten(1, next_mask)[None],
        terminated=np.array([False]),
        truncated=np.array([truncated]),
        step=np.int32([0]),
        span=np.int32([1]),
    )
    return RunningStatistics(None, None).preprocess_batch(CODEC.build_spec(), batch)


def create_tabular(name, values, **settings):
    """With every table's row for both states set to `values`, and a loss that shows the target."""
    kind = type(registry.select_action_variant(registry.create_algorithm(name), CODEC.build_spec()))

    class ReportsTarget(kind):
        def critic_loss(self, critic, samples):
            return samples.target.mean()

    algorithm = ReportsTarget(network="tabular", gamma=0.5, **settings).resolve_auto_settings(
        CODEC.build_spec(), 100
    )
    state = algorithm.init(CODEC.build_spec(), KEY)
    return algorithm, jax.tree.map(lambda x: x + values if np.shape(x) == (2, 3) else x, state)


def compute_target(algorithm, state, batch):
    return float(jax.jit(algorithm.update)(state, batch, CLOCK, KEY)[1]["critic_loss"])


@pytest.mark.parametrize("name", ["q-learning", "dqn", "a2c-q"])
def test_a_max_over_next_actions_takes_the_next_states_own_mask(name):
    settings = {"critic_target": "max"} if name == "a2c-q" else {}
    algorithm, state = create_tabular(name, np.float32([2, 8, 4]), **settings)
    assert compute_target(algorithm, state, make_batch([1, 0, 1])) == 1 + 0.5 * 4
    # At a time limit with nothing allowed, every action counts.
    assert compute_target(algorithm, state, make_batch([0, 0, 0], truncated=True)) == 1 + 0.5 * 8


def test_dqn_lets_the_online_network_choose_and_the_target_value():
    for double, value in (True, 7), (False, 9):
        algorithm, state = create_tabular("dqn", np.float32([2, 8, 4]), double=double)
        _, other = create_tabular("dqn", np.float32([9, 10, 7]))
        critic = jax.tree.map(lambda x: x, state.critic)
        object.__setattr__(critic, "target", other.critic.network)
        assert (
            compute_target(algorithm, state._replace(critic=critic), make_batch([1, 0, 1]))
            == 1 + value / 2
        )


def test_discrete_sac_sums_over_the_valid_actions():
    values = np.float32([0, 5, math.log(3)])  # so π is 1/4, 0, 3/4
    algorithm, state = create_tabular(
        "sac", values, alpha=2.0, choice_entropy=0.5, entropy_fall=0.0
    )
    batch, entropy = make_batch([1, 0, 1]), -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    soft_value = 0.75 * math.log(3) + 2 * entropy
    assert compute_target(algorithm, state, batch) == pytest.approx(1 + 0.5 * soft_value)
    surplus = algorithm.compute_entropy_surplus(
        state.actor, batch._replace(obs=batch.next_obs), CLOCK, KEY
    )
    assert surplus == pytest.approx(entropy - 0.5 * math.log(2))
    noise = jax.random.normal(KEY, (4000, 3))
    policy = state.actor(jnp.repeat(batch.next_obs, 4000, 0))
    for draw, expected in (
        (functools.partial(algorithm.get_exploratory_action, clock=CLOCK), [1, 0, 3]),
        (algorithm.get_random_action, [2, 0, 2]),
    ):
        frequencies = np.bincount(draw(policy, noise)[:, 0], minlength=3) / 1000
        np.testing.assert_allclose(frequencies, expected, atol=0.1)


def test_the_policy_is_renormalised_and_its_gradients_stay_finite():
    _, state = create_tabular("a2c", np.float32([0, 5, math.log(3)]))
    obs = make_batch([1, 0, 1]).next_obs
    policy, uniform = state.actor(obs), create_tabular("a2c", np.zeros(3, "f4"))[1].actor(obs)
    np.testing.assert_allclose(policy.probabilities(), [[0.25, 0, 0.75]], rtol=1e-6)
    assert policy.kl(uniform) == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5))
    gradient = jax.grad(lambda net: (net(obs).entropy() + net(obs).kl(uniform)).sum())
    assert np.isfinite(gradient(state.actor.network).network.body.rows).all()
