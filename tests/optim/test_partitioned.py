"""Ordinary Equinox modules, whose leaves include functions and Python scalars, as networks."""

import copy
import dataclasses
from typing import NamedTuple

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.envs import Walk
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
from acritic.engines.config import split_config
from acritic.engines.learner import init_learner
from acritic.envs.resolution import resolve_env
from acritic.networks.architecture import Architecture
from acritic.parts import Clock, Gaussian, Optimiser, SquashedGaussian, Trainable
from acritic.storage.pytrees import to_arrays

CLOCK = Clock(0, 1, 0)


class BatchedMLP(eqx.Module):
    """Has each kind of non-array leaf: functions, an int, a float, a bool and a string."""

    layers: list
    output_count: int
    scale: float = 0.5
    use_scale: bool = True
    label: str = "mlp"

    def __init__(self, input_count, output_count, key):
        mlp = eqx.nn.MLP(input_count, output_count, 4, 2, lambda x: jnp.tanh(x), key=key)
        self.layers, self.output_count = [mlp, jnp.tanh], output_count

    def __call__(self, x):
        outputs = x.reshape(-1, x.shape[-1])
        for layer in self.layers:
            outputs = jax.vmap(layer)(outputs)
        if self.use_scale:
            outputs *= self.scale
        return outputs.reshape(*x.shape[:-1], self.output_count)


class Actor(eqx.Module):
    mlp: BatchedMLP

    def __call__(self, obs):
        return SquashedGaussian(*jnp.split(self.mlp(obs), 2, axis=-1))


class Critics(eqx.Module):
    mlp: BatchedMLP
    gain: float

    def __call__(self, obs, action):
        return self.gain * self.mlp(jnp.concatenate([obs, action], -1)).T

    def value(self, obs, policy):
        return self(obs, policy.mode()).mean(0)


class CustomSAC(acritic.SAC):
    gain: float = acritic.setting(2.0, "A traced setting that a network holds.")

    def networks(self, spec, keys):
        actor = Actor(BatchedMLP(spec.obs_size, 2 * spec.action_size, keys[0]))
        return actor, Critics(BatchedMLP(spec.obs_size + spec.action_size, 2, keys[1]), self.gain)


@pytest.mark.parametrize("method", ["sgd", "adam", "whitened"])
def test_descend_trains_arrays_and_keeps_other_leaves_constant(method):
    network, x = BatchedMLP(3, 2, jax.random.key(0)), jnp.ones((1, 3))

    def compute_loss(network):
        return network(x).sum()

    trainable = Trainable.of(network, Optimiser(0.01, method), target=True)
    trained = jax.jit(lambda old: old.descend(compute_loss, CLOCK).track(1.0))(trainable)
    assert compute_loss(trained.target) < compute_loss(network)
    assert (trained.network.scale, trained.network.output_count) == (0.5, 2)
    if method == "sgd":
        updates = jax.tree.map(lambda g: -0.01 * g, eqx.filter_grad(compute_loss)(network))
        assert_allclose(trained(x), eqx.apply_updates(network, updates)(x), rtol=1e-5)
    for clone in (copy.deepcopy(trained), cloudpickle.loads(cloudpickle.dumps(trained))):
        assert_allclose(clone(x), trained(x))


class ScaledLinear(eqx.Module):
    weight: jax.Array
    scale: float


def test_python_float_in_a_network_of_floats_is_trained_and_stored():
    """Stored runs hold an array and optimiser moments for such a field, so it must stay a leaf."""
    trainable = Trainable.of(ScaledLinear(jnp.float32(3), 2.0), Optimiser(0.1, "sgd"))
    trained = trainable.descend(lambda network: network.scale * network.weight, CLOCK)
    stored = to_arrays(trained.network)
    assert stored == {"weight": pytest.approx(2.8), "scale": pytest.approx(1.7)}


def test_integer_array_is_rejected_by_name():
    with pytest.raises(AcriticError, match=r"network\['indices'\] has type int32"):
        Trainable.of({"weight": jnp.ones(2), "indices": jnp.arange(2)}, Optimiser(0.1))


class MLPArchitecture(Architecture):
    def build(self, outputs, key, *, action=False, **options):
        network = super().build(outputs, key, action=action, **options)
        input_count = self.spec.obs_size + (self.spec.action_size if action else 0)
        return dataclasses.replace(network, body=BatchedMLP(input_count, outputs, key))


@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_every_algorithm_traces_its_update_with_plain_modules(name):
    class CustomAlgorithm(registry.find_algorithm(name)):
        def get_actor_architecture(self, spec):
            return MLPArchitecture(spec)

    is_discrete = CustomAlgorithm.actions == "discrete"
    spec = resolve_env("CartPole-v1" if is_discrete else "Pendulum-v1").codec.build_spec()
    algorithm = CustomAlgorithm(optimiser="sgd").resolve_auto_settings(spec, 1000)
    config, inputs = split_config(algorithm, spec, 1000, 0)
    learner = jax.eval_shape(lambda inputs: init_learner(config, inputs)[0], inputs)
    assert "critic_loss" in learner.metric_sums
    assert learner.get_policy_params().actor.__class__.__name__.endswith("Actor")


@pytest.mark.slow
def test_compiled_run_with_plain_modules_resumes_loads_and_exports(tmp_path):
    env = "Pendulum-v1"
    options = get_small_settings("sac") | SMALL_RUN_OPTIONS | {"eval_max_steps": 10}
    out = tmp_path / "run"
    expected = acritic.train(CustomSAC, env, 120, **options).final_policy
    acritic.train(CustomSAC, env, 120, out=out, callback=create_stop_callback(70), **options)
    resumed = resume(out, env, algorithm=CustomSAC)
    assert has_same_weights(resumed.final_policy, expected)

    policy = acritic.load(out, algorithm=CustomSAC)
    assert has_same_weights(policy, resumed.policy)
    obs = np.zeros(policy.observation_space.shape, np.float32)
    assert policy.value(obs) == resumed.policy.value(obs)
    assert policy.export(tmp_path / "policy.py").difference < 1e-5


@pytest.mark.slow
def test_host_run_starts_from_a_policy_with_plain_modules():
    options = get_small_settings("sac") | SMALL_RUN_OPTIONS | {"eval_every": 0}
    policy = acritic.train(CustomSAC, Walk, 60, **options).policy
    run = acritic.train(CustomSAC, Walk, 60, start_from=policy, learning_rate=0, **options)
    weights = [jax.tree.leaves(source.weights.actor) for source in (run.policy, policy)]
    np.testing.assert_equal(*weights)


class GaussianActor(eqx.Module):
    mlp: BatchedMLP

    def __call__(self, obs):
        return Gaussian(*jnp.split(self.mlp(obs), 2, axis=-1))


class UpdateCounter(eqx.Module):
    count: int


class CountingState(NamedTuple):
    actor: GaussianActor
    counter: UpdateCounter


class CountingAlgorithm(acritic.Algorithm):
    experience = acritic.parts.Rollout(5)

    def init(self, spec, key):
        return CountingState(GaussianActor(BatchedMLP(spec.obs_size, 2, key)), UpdateCounter(0))

    def update(self, state, batch, clock, key):
        counter = UpdateCounter(state.counter.count + 1)
        return state._replace(counter=counter), {"lead": counter.count - clock.updates}


def test_state_holds_a_plain_module_outside_a_trainable():
    run = acritic.train(CountingAlgorithm, Walk, 20, **SMALL_RUN_OPTIONS)
    assert run.metrics["lead"][-1] == 1
