"""User-defined losses, optimisers, buffers, memory and networks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from support.envs import Counter, Walk
from support.training import (  # noqa: F401
    SMALL_RUN_OPTIONS,
    create_stop_callback,
    disable_curve_drawing,
    get_small_settings,
    has_same_weights,
    resume,
)

import acritic
from acritic import AcriticError, registry
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.parts import Clock, Experience, Rollout, Transition
from acritic.spaces.codec import SpaceCodec
from acritic.types import IntermittentMetric

TINY_RUN = {"width": 2, "depth": 1, "envs": 1, "eval_every": 0} | SMALL_RUN_OPTIONS
CONSTANT_LOSSES = {
    "critic_loss": lambda self, critic, samples: 7.0 + 0 * samples.obs.sum(),
    "actor_loss": lambda self, actor, samples: (jnp.float32(3), {"custom": jnp.float32(5)}),
}
CONSTANT_METRICS = {"critic_loss": 7, "actor_loss": 3, "custom": 5}


@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_update_uses_the_losses_of_a_subclass(name):
    losses, expected = CONSTANT_LOSSES, CONSTANT_METRICS
    if name in ("q-learning", "dqn"):
        losses, expected = {"critic_loss": losses["critic_loss"]}, {"critic_loss": 7}
    algorithm_class = type("Custom", (registry.find_algorithm(name),), losses)
    action_space = (
        spaces.Discrete(2) if algorithm_class.actions == "discrete" else spaces.Box(-1, 1)
    )
    spec = SpaceCodec(spaces.Box(-1, 1), action_space).build_spec()
    algorithm = algorithm_class(depth=0, optimiser="sgd").resolve_auto_settings(spec, 80)
    shape = (4, 2) if isinstance(algorithm.experience, Rollout) else (4,)

    @jax.jit
    def compute_metrics(key):
        obs, ones, flags = jnp.zeros((*shape, 1)), jnp.ones(shape), jnp.zeros(shape, bool)
        step = jnp.zeros(shape, int)
        batch = Transition(obs, obs, ones, obs, flags, flags, step, span=ones, mask=ones)
        return algorithm.update(algorithm.init(spec, key), batch, Clock(0, 80, 1), key)[1]

    metrics = compute_metrics(jax.random.key(0))
    for metric_name, expected_value in expected.items():
        metric = metrics[metric_name]
        assert (
            metric.value if isinstance(metric, IntermittentMetric) else metric
        ) == expected_value


def test_updates_that_skip_a_delayed_actor_do_not_dilute_its_metrics():
    algorithm_class = type("Custom", (acritic.TD3,), CONSTANT_LOSSES)
    settings = get_small_settings("td3") | TINY_RUN | {"optimiser": "sgd"}
    metrics = acritic.train(algorithm_class, Walk, 80, **settings).metrics
    last_values = {name: metrics[name][np.isfinite(metrics[name])][-1] for name in CONSTANT_METRICS}
    assert last_values == CONSTANT_METRICS


@pytest.mark.slow
def test_run_with_an_optax_transformation_resumes_exactly(tmp_path):
    algorithm = acritic.A2C(optimiser=optax.contrib.muon, rollout_steps=5)
    uninterrupted = acritic.train(algorithm, Walk, 40, **TINY_RUN)
    acritic.train(algorithm, Walk, 40, out=tmp_path, callback=create_stop_callback(20), **TINY_RUN)
    with pytest.raises(AcriticError, match="your own optimiser"):
        resume(tmp_path)
    assert has_same_weights(resume(tmp_path, algorithm=algorithm).policy, uninterrupted.policy)
    assert has_same_weights(acritic.load(tmp_path), uninterrupted.policy)


class RewardHistory(Experience):
    """Stores every reward of the run, and gives their sum as the reward of each step."""

    steps = 4

    def init(self, row, rows):
        return jnp.zeros((rows, *row.reward.shape))

    def add(self, storage, rollout, clock):
        return storage.at[clock.step + jnp.arange(4)].set(rollout.reward), 1

    def batch(self, storage, rollout, index, gamma, key):
        return rollout._replace(reward=jnp.full_like(rollout.reward, storage.sum()))


class RewardSumLogger(acritic.A2C):
    experience = RewardHistory()
    scale_rewards = False

    def update(self, state, batch, clock, key):
        return state, {"sum": batch.reward}


class JaxCounter(acritic.JaxEnv):
    """`Counter` in JAX: the rewards of each episode are 1, 2 and 3."""

    observation_space = Counter.observation_space
    action_space = Counter.action_space
    max_steps = 3

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, count, action, key):
        return count + 1, count + 1, count + 1, False


@pytest.mark.parametrize("env", [Counter, JaxCounter], ids=["host", "compiled"])
def test_custom_experience_holds_the_whole_run_and_resumes(env, tmp_path):
    callback = create_stop_callback(80)
    acritic.train(RewardSumLogger, env, 160, out=tmp_path, callback=callback, **TINY_RUN)
    with pytest.raises(AcriticError, match=r"RewardHistory.*capacity"):
        resume(tmp_path, env, algorithm=RewardSumLogger, steps=200)
    run = resume(tmp_path, env, algorithm=RewardSumLogger)
    assert_array_equal(run.metrics["sum"], np.resize([1, 2, 3], 160).cumsum()[3::4])

    # The networks are built in, so the policy loads without the user's algorithm.
    loaded = acritic.load(tmp_path)
    assert loaded.act([1]) == run.policy.act([1])
    assert loaded.value([1]) == run.policy.value([1])


class StepRecorder(acritic.A2C):
    """Counts the steps of each episode in its memory, and records the count."""

    experience = Rollout(8)

    def memory(self, spec, key):
        return jnp.full(self.envs, 99)

    def reset_memory(self, memory, first):
        return jnp.where(first, 0, memory)

    def act(self, state, memory, obs, clock, key):
        return jnp.zeros((self.envs, 1)), memory + 1, memory

    def update(self, state, batch, clock, key):
        return state, {"error": jnp.abs(batch.record - batch.step), "max": batch.record.max()}


@pytest.mark.parametrize("env", [Counter, JaxCounter], ids=["host", "compiled"])
def test_memory_is_reset_at_the_start_of_each_episode(env):
    metrics = acritic.train(StepRecorder, env, 80, **TINY_RUN | {"envs": 2}).metrics
    assert np.nanmax(metrics["error"]) == 0
    assert np.nanmin(metrics["max"]) == 2


def test_user_code_is_traced_again_for_each_run():
    mutable_state = {"values": [1.0]}

    class ConstantNetwork(eqx.Module):
        weight: jax.Array

        def __init__(self, inputs, outputs, key):
            self.weight = jnp.zeros(outputs)

        def __call__(self, x):
            return self.weight + mutable_state["values"][0] / 4

    class ValueLogger(acritic.A2C):
        def update(self, state, batch, clock, key):
            return state, {"value": jnp.float32(mutable_state["values"][0])}

    for value in (1.0, 2.0):
        mutable_state["values"][0] = value
        run = acritic.train(ValueLogger(network=ConstantNetwork), JaxCounter, 10, **TINY_RUN)
        assert run.metrics["value"][-1] == value
        assert run.policy.act([0]) == value / 4
