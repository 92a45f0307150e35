"""The default search space of each algorithm."""

import jax
import pytest

from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.envs.resolution import resolve_env
from acritic.registry import create_algorithm
from acritic.studies.tune.space import build_default_space


@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_default_space_is_valid_and_has_no_static_setting(name):
    algorithm = create_algorithm(name)
    env = resolve_env("CartPole-v1" if algorithm.actions == "discrete" else "Pendulum-v1")
    spec = env.codec.build_spec(env.max_episode_steps)
    algorithm = algorithm.resolve_auto_settings(spec, 10_000)
    space = build_default_space(algorithm, spec, fixed_names=["gamma"])
    assert "learning_rate" in space and "gamma" not in space
    for setting, distribution in space.items():
        values = getattr(distribution, "choices", None) or (distribution.low, distribution.high)
        for value in values:
            changed = algorithm.replace(**{setting: value})
            assert jax.tree.structure(changed) == jax.tree.structure(algorithm)
            assert changed.experience == algorithm.experience
