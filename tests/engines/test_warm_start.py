"""Initialising a learner from a trained policy."""

import jax
import numpy as np
import pytest
from support.envs import Walk
from support.policies import make_random_policy

import acritic
from acritic.engines.config import split_config
from acritic.engines.learner import init_learner
from acritic.engines.warm_start import init_from_policy
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources


@pytest.fixture(scope="module")
def policy():
    return make_random_policy(
        "sac", Walk().observation_space, Walk().action_space, critic_norm=False
    )


def create_zero_learner(algorithm, spec):
    config, inputs = split_config(algorithm, spec, 80, 0)
    shapes = jax.eval_shape(lambda: init_learner(config, inputs)[0])
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def test_start_from_keeps_the_policys_networks_over_the_defaults(policy):
    assert acritic.SAC().resolve_auto_settings(policy.spec, 80).critic_norm
    with prepare_run(RunSources("sac", Walk), {"steps": 80}, start_from=policy) as prepared:
        algorithm, spec = prepared.algorithm, prepared.spec
    assert (algorithm.width, algorithm.critic_norm) == (8, False)
    learner = init_from_policy(create_zero_learner(algorithm, spec), policy.weights, spec)
    actual = jax.tree.leaves(learner.get_policy_params().critic)
    np.testing.assert_equal(actual, jax.tree.leaves(policy.weights.critic))


def test_an_incompatible_policy_is_rejected_with_the_array_that_differs(policy):
    algorithm = acritic.SAC(width=4, critic_norm=False).resolve_auto_settings(policy.spec, 80)
    learner = create_zero_learner(algorithm, policy.spec)
    with pytest.raises(
        acritic.AcriticError, match=r"start_from.*weight has shape \(2, 8\).*\(2, 4\)"
    ):
        init_from_policy(learner, policy.weights, policy.spec)
