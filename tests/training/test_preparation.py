"""`prepare_run` passes what it finds in real environments to `resolve_config`. Nothing trains."""

import functools

import gymnasium
import pytest
from support.envs import Counter, Walk

from acritic import PPO, AcriticError
from acritic.training.demonstrations import ExpertInputs
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources

make_long_env = functools.partial(Counter, length=400)


def prepare_test_run(algorithm, env, preset=None, expert_inputs=None, eval_env=None, **settings):
    sources = RunSources(algorithm, env, eval_env=eval_env)
    settings = {"steps": 2000, "gamma": 0.99} | settings
    with prepare_run(sources, settings, preset, expert_inputs=expert_inputs) as prepared_run:
        return prepared_run


def test_an_explicit_env_count_that_equals_the_default_stands():
    assert prepare_test_run(PPO(), make_long_env).algorithm.envs < 8
    prepared_run = prepare_test_run(PPO(envs=8), make_long_env)
    assert prepared_run.algorithm.envs == 8
    assert prepared_run.to_metadata()["explicit"] == ["envs", "gamma", "steps"]


def test_an_instance_rejects_an_explicit_env_count_and_limits_evaluation():
    with pytest.raises(AcriticError, match=r"envs=8 can't be used.*set it to 1"):
        prepare_test_run(PPO(envs=8), make_long_env())
    assert prepare_test_run(PPO(), make_long_env()).options.eval_share == 0.2


def test_a_presets_env_count_follows_a_vector_environment():
    env = gymnasium.vector.SyncVectorEnv([make_long_env] * 2)
    assert prepare_test_run("sac", env, preset="classic").algorithm.envs == 2


def test_data_columns_without_data_is_rejected():
    with pytest.raises(AcriticError, match="data_columns"):
        prepare_test_run("sac", Walk(), expert_inputs=ExpertInputs(data_columns={"time": "Date"}))


def test_an_eval_env_with_other_spaces_is_rejected():
    with pytest.raises(AcriticError, match="The training environment observes"):
        prepare_test_run("ppo", Walk, eval_env=Counter)


def test_a_cost_limit_is_rejected_for_a_jax_port():
    with pytest.raises(AcriticError, match=r'info\["cost"\]'):
        prepare_test_run("ppo", "Pendulum-v1", cost_limit=1)
