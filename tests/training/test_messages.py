"""What a run prints before training is true of its configuration. Nothing here trains."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support.envs import Counter

from acritic.training import messages
from acritic.training.demonstrations import ExpertInputs
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources


def get_findings(sources, **settings):
    with prepare_run(sources, {"steps": 2000, "gamma": 0.9} | settings) as prepared_run:
        return "\n".join(messages.list_findings(prepared_run))


def test_the_env_count_is_explained_only_if_it_was_reduced():
    sources = RunSources("a2c", lambda: gymnasium.wrappers.TimeLimit(Counter(300), 300))
    assert "up to 300 steps, so envs is 3." in get_findings(sources)
    assert "An episode" not in get_findings(sources, envs=8)


@pytest.mark.parametrize(("eval_env_kwargs", "is_advised"), [(None, True), ({}, False)])
def test_eval_env_kwargs_is_advised_only_if_it_was_omitted(eval_env_kwargs, is_advised):
    sources = RunSources("a2c", Counter, {"length": 5}, Counter, eval_env_kwargs)
    assert ("use eval_env_kwargs" in get_findings(sources)) == is_advised


@pytest.mark.parametrize("eval_env", [None, "Pendulum-v1"])
def test_the_eval_command_of_an_offline_run_names_an_environment(eval_env):
    env = gymnasium.make("Pendulum-v1")
    sources = RunSources("sac", (env.observation_space, env.action_space), eval_env=eval_env)
    data = {"obs": np.zeros((9, 3)), "action": np.zeros((9, 1)), "reward": np.zeros(9)}
    with prepare_run(sources, {"steps": 10}, expert_inputs=ExpertInputs(data=data)) as prepared_run:
        command = messages.format_command("eval", Path("run"), prepared_run)
    assert command == f"acritic eval run --env {eval_env or 'ENV'}"


def test_the_python_form_of_the_eval_command_keeps_sampling():
    with prepare_run(RunSources("a2c", Counter), {"eval_sample": True}) as prepared_run:
        command = messages.format_command("eval", Path("run"), prepared_run, best=True)
    assert command == "acritic.evaluate(acritic.load('run', best=True), env=..., sample=True)"


def test_a_changed_text_argument_is_reported_without_its_value():
    def get_metadata(token):
        sources = RunSources("a2c", lambda token: Counter(5), {"token": token})
        with prepare_run(sources, {"steps": 400}) as prepared_run:
            return prepared_run.to_metadata()

    [warning] = messages.list_resume_warnings(get_metadata("hunter2"), get_metadata("hunter3"))
    assert "token" in warning and "hunter" not in warning
