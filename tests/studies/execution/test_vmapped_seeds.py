"""Runs that are vectorised with `vmap` equal the same runs trained separately."""

import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose
from support.jax_envs import CountdownEnv
from support.training import (  # noqa: F401
    SMALL_RUN_OPTIONS,
    RecordingDisplay,
    create_stop_callback,
    disable_curve_drawing,
    flatten_weights,
    get_small_settings,
    resume,
    train,
)

import acritic
from acritic.engines.multi_seed import scheduler
from acritic.engines.multi_seed.vmapped_state import VmappedRuns
from acritic.studies.execution import batching


class SaturatingEnv(acritic.JaxEnv):
    """Its reward is NaN from the 15th step of an episode in which every action exceeded 0.99."""

    observation_space = Box(0, 99, (1,))
    action_space = Box(-1, 1, (1,))
    max_steps = 30

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(1)

    def step(self, state, action, key):
        state = state + jnp.array([1, jnp.abs(action[0]) > 0.99])
        return state, state[:1], jnp.where((state >= 15).all(), jnp.nan, -(action[0] ** 2)), False


class ConstantRewardEnv(SaturatingEnv):
    def __init__(self, reward):
        self.reward = jnp.float32(reward)

    def step(self, state, action, key):
        return state, state[:1], self.reward, False


@pytest.fixture
def batches(monkeypatch):
    """Every `VmappedRuns` that the scheduler creates."""
    created = []

    def create_batch(*arguments):
        created.append(VmappedRuns(*arguments))
        return created[-1]

    monkeypatch.setattr(scheduler, "VmappedRuns", create_batch)
    return created


def train_vectorised(train_fn, *run_options):
    """Return the run or the error of `train_fn(**options)` for each of `run_options`."""

    def try_training(options):
        try:
            return train_fn(**options)
        except acritic.AcriticError as error:
            return error

    calls = [functools.partial(try_training, options) for options in run_options]
    return scheduler.BatchScheduler().run_all(calls)


def assert_runs_close(run, expected):
    assert_allclose(flatten_weights(run), flatten_weights(expected), rtol=1e-3, atol=2e-4)
    assert run.metrics.keys() == expected.metrics.keys()
    for name in run.metrics.keys() - {"seconds"}:
        assert_allclose(run.metrics[name], expected.metrics[name], rtol=2e-3, atol=2e-3)


def assert_counters_are_unbatched(batch):
    """With a batched counter, every update would copy the replay buffer."""
    structure = jax.tree.structure((batch.inputs, batch.learners, batch.collectors))
    _, learner, collector = jax.tree.unflatten(structure, batch.is_batched)
    counters = [learner.step, learner.updates, learner.storage.write_count]
    assert not any([*counters, collector.unroll_state.vector_step])
    assert learner.state.actor.loss and learner.storage.rows.reward


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [pytest.param("sac", "Pendulum-v1", marks=pytest.mark.slow), ("a2c", CountdownEnv)],
)
def test_each_run_equals_a_separate_run_and_resumes_separately(algorithm, env, batches, tmp_path):
    train_fn = functools.partial(
        train, env, algorithm=algorithm, optimiser="adam", eval_max_steps=9
    )
    stopping = {"seed": 2, "callback": create_stop_callback(134), "out": tmp_path}
    runs = train_vectorised(train_fn, {"seed": 0}, {"seed": 1, "learning_rate": 0.01}, stopping)
    assert [batch.run_count for batch in batches] == [3] and runs[2].steps < 200
    assert_runs_close(runs[1], train_fn(seed=1, learning_rate=0.01))
    assert_runs_close(resume(tmp_path, env), train_fn(seed=2))
    assert np.abs(flatten_weights(runs[0]) - flatten_weights(runs[1])).max() > 0.1
    if algorithm == "sac":
        assert_counters_are_unbatched(batches[0])


def test_failing_runs_report_their_own_error_and_do_not_stop_the_others(batches):
    train_fn = functools.partial(train, SaturatingEnv, eval_every=0)
    saturating = {"initial_std": 1e4, "bound_penalty": 0}
    runs = train_vectorised(train_fn, {}, saturating, {"learning_rate": 1e30})
    assert [batch.run_count for batch in batches] == [3]
    assert_runs_close(runs[0], train_fn())
    assert "reward" in str(runs[1]) and runs[1].failure.step == 30
    assert "diverged" in str(runs[2]).lower()


def test_different_environments_are_not_vectorised_together(batches):
    runs = train_vectorised(train, *({"env": ConstantRewardEnv(reward)} for reward in (1, 2, 1)))
    assert [run.score.mean for run in runs] == [30, 60, 30]
    assert [batch.run_count for batch in batches] == [2]


MULTI_DEVICE_SCRIPT = """
import functools, acritic
from acritic.engines.multi_seed import scheduler, vmapped_state

batches = []

def create_batch(*arguments):
    batches.append(vmapped_state.VmappedRuns(*arguments))
    return batches[-1]

scheduler.VmappedRuns = create_batch
train = functools.partial(acritic.train, "a2c", "CartPole-v1", 160, width=8, progress=False)
runs = scheduler.BatchScheduler().run_all([functools.partial(train, seed=i) for i in range(3)])
print([[batch.learners.step.device.id, batch.run_count] for batch in batches])
print([run.metrics["critic_loss"][-1].item() for run in (runs[1], train(seed=1), runs[0])])
"""


@pytest.mark.slow
def test_runs_are_distributed_over_the_devices():
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", MULTI_DEVICE_SCRIPT]
    output = subprocess.check_output(command, env=variables, text=True)
    placement, (vectorised_loss, separate_loss, other_loss) = map(json.loads, output.splitlines())
    assert placement == [[0, 2], [1, 1]]
    assert vectorised_loss == pytest.approx(separate_loss, 1e-3) != other_loss


@pytest.mark.slow
def test_vectorised_sweep_writes_ordinary_run_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "MIN_CPU_BATCH_STEPS", 0)
    monkeypatch.setattr(batching.loky, "cpu_count", lambda: 1)
    display = RecordingDisplay()
    settings = get_small_settings("a2c") | SMALL_RUN_OPTIONS | {"progress": display}
    runs = acritic.train_many("a2c", "CartPole-v1", 200, seeds=4, out=tmp_path, **settings)
    assert "batches of 4" in display.text
    assert_runs_close(runs[3], train("CartPole-v1", seed=3))
    assert resume(tmp_path / "seed-3", None, steps=300).status == "finished"
