"""What a `HostLearner` decides before training: how it acts, what it compiles, and if it fits."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

from acritic import AcriticError, registry
from acritic.engines.config import split_config
from acritic.engines.host.learner import HostLearner
from acritic.spaces.spec import Spec
from acritic.utils import jax_runtime, system_memory


class SortingNetwork(eqx.Module):
    """A network with a primitive that has no NumPy rule."""

    linear: eqx.nn.Linear

    def __init__(self, input_size, output_size, key):
        self.linear = eqx.nn.Linear(input_size, output_size, key=key)

    def __call__(self, x):
        return self.linear(jnp.sort(x))


def create_config_and_inputs(name, spec, total_steps, **settings):
    algorithm = registry.create_algorithm(name, settings=settings)
    return split_config(algorithm.resolve_auto_settings(spec, total_steps), spec, total_steps, 0)


def test_a_network_without_a_numpy_translation_acts_through_jax():
    spec = Spec((0, 0), (), (), (True,))
    config, inputs = create_config_and_inputs("a2c", spec, 1000, network=SortingNetwork)
    learner = HostLearner(config, inputs, jax_runtime.get_cpu_device())
    row = learner.empty_transition
    actions, _, _ = learner.act(learner.actor_arrays, None, row.obs, row.truncated, 0)
    assert learner.numpy_actor is None and len(np.unique(actions)) == 8


def test_different_step_budgets_share_one_static_config():
    spec = Spec((0, 0, 0), (), (), (True,))
    configs = {create_config_and_inputs("sac", spec, steps)[0] for steps in (2000, 20_000, 31_000)}
    assert len(configs) == 1


def test_the_memory_check_counts_temporary_arrays(monkeypatch):
    spec = Spec((10_000,), (), (2,), ())  # a rollout's one-hot observations take 80 MB
    config, inputs = create_config_and_inputs("ppo", spec, 100_000, width=2)
    monkeypatch.setattr(system_memory, "get_available_bytes", lambda: 50e6)
    with pytest.raises(AcriticError, match="GB of memory"):
        HostLearner(config, inputs, jax_runtime.get_cpu_device())
