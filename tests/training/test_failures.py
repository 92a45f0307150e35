"""A failed run names the cause and the step, keeps its valid state, and can be resumed."""

import errno
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from support.envs import Faulty, Walk
from support.faults import (
    read_checkpoint_arrays,
    read_checkpoint_step,
    read_status,
    train_with_fault,
)
from support.training import (  # noqa: F401
    assert_same_directory,
    assert_same_run,
    disable_curve_drawing,
    get_small_settings,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError

pytestmark = pytest.mark.filterwarnings("ignore:This run was training on")


@pytest.fixture(scope="module")
def reference_run():
    return train(steps=600)


def divide_by_zero(step_result):
    return 1 / 0


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        (lambda result: (np.float32([0, np.nan]), *result[1:]), r"observation\[1\] is nan"),
        (lambda result: (np.float32([-np.inf, 0]), *result[1:]), r"observation\[0\] is -inf"),
        (lambda result: (result[0], np.nan, *result[2:]), "reward is nan"),
        (lambda result: (np.zeros(5), *result[1:]), r"has shape \(5,\)"),
    ],
)
def test_an_invalid_step_result_is_named(fault, pattern, reference_run, tmp_path):
    with pytest.raises(AcriticError, match=f"(?s){pattern}.*stopped at step 500"):
        train_with_fault(fault, 500, 600, out=tmp_path)
    assert (read_status(tmp_path), read_checkpoint_step(tmp_path)) == ("failed", 490)
    assert_same_run(resume(tmp_path), reference_run)


@pytest.mark.parametrize(
    ("fault", "error_type"), [(divide_by_zero, ZeroDivisionError), (sys.exit, SystemExit)]
)
def test_an_environments_exception_keeps_its_traceback(fault, error_type, reference_run, tmp_path):
    with pytest.raises(error_type) as caught:
        train_with_fault(fault, 500, 600, out=tmp_path)
    assert "step" in [entry.name for entry in caught.traceback]
    assert "stopped at step 500. Its checkpoint from step 498" in caught.value.__notes__[0]
    assert has_same_weights(acritic.load(tmp_path), caught.value.run.policy)
    assert_same_run(resume(tmp_path), reference_run)


def test_an_instance_is_not_stepped_after_its_exception(tmp_path):
    env = Faulty(divide_by_zero, 100)
    with pytest.raises(ZeroDivisionError) as caught:
        train(env, out=tmp_path, eval_every=0)
    assert env.steps_taken == 100
    assert has_same_weights(acritic.load(tmp_path), caught.value.run.policy)


@pytest.mark.filterwarnings("ignore:The code of this run's eval_env")
def test_resuming_repeats_an_evaluation_that_failed(tmp_path):
    settings = {"steps": 1000, "eval_every": 100, "probe": False}
    with pytest.raises(ZeroDivisionError):
        train(**settings, eval_env=lambda: Faulty(divide_by_zero, 20), out=tmp_path / "run")
    assert 0 < read_checkpoint_step(tmp_path / "run") < 1000
    resume(tmp_path / "run", eval_env=Walk)
    train(**settings, out=tmp_path / "reference")
    assert_same_directory(tmp_path / "run", tmp_path / "reference")


class NanAfter249Steps(acritic.JaxEnv):
    observation_space = spaces.Box(0, 9, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    max_steps = 1000

    def reset(self, key):
        return 0.0, jnp.zeros(2)

    def step(self, state, action, key):
        return state + 1, jnp.array([0, jnp.sqrt(248 - state)]), 0.0, False


def test_a_nan_in_the_compiled_engine_is_named_and_never_saved(tmp_path):
    with pytest.raises(AcriticError, match=r"(?s)observation\[1\] is nan.*stopped at step 500"):
        train(NanAfter249Steps, 1000, out=tmp_path, checkpoint_seconds=0, eval_every=0)
    assert 400 < read_checkpoint_step(tmp_path) < 500
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(acritic.load(tmp_path).weights))


@pytest.mark.parametrize(
    ("step_result", "pattern"),
    [
        ((0.0, np.zeros(2), 0.0, False, False), "state, obs, reward, terminated"),
        ((0.0, np.zeros(3), 0.0, False), r"has shape \(3,\)"),
        ((0.0, np.zeros(2), np.zeros(2), False), r"reward has shape \(2,\)"),
        ((0, np.zeros(2), 0.0, False), "must match"),
    ],
)
def test_a_malformed_jax_env_is_rejected_before_the_directory_exists(
    step_result, pattern, tmp_path
):
    env = type("Malformed", (NanAfter249Steps,), {"step": lambda *_: step_result})
    with pytest.raises(AcriticError, match=pattern):
        train(env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_non_finite_initial_weights_are_rejected_before_the_directory_exists(tmp_path):
    class NanInit(acritic.A2C):
        def init(self, spec, key):
            return jax.tree.map(lambda x: x * jnp.nan, super().init(spec, key))

    with pytest.raises(AcriticError, match="initial weights contain NaN"):
        acritic.train(NanInit(**get_small_settings("a2c")), Walk, 100, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algorithm", ["a2c", "sac"])
@pytest.mark.parametrize("env", [Walk, "Pendulum-v1"])
def test_a_diverging_loss_is_named_and_never_saved(algorithm, env, tmp_path):
    settings = {"learning_rate": 1e30, "checkpoint_seconds": 0, "eval_every": 0}
    with pytest.raises(AcriticError, match=r"(?s)diverged: \w+ is (nan|inf).*stopped at step \d"):
        train(env, 560, algorithm, out=tmp_path, **settings)
    assert all(np.isfinite(array).all() for array in read_checkpoint_arrays(tmp_path).values())
    assert read_status(tmp_path) == "failed"


def test_a_diverged_run_resumes_with_a_lower_learning_rate(tmp_path):
    with pytest.raises(AcriticError, match=r"diverged(?s:.*)learning_rate=1e\+29"):
        train(learning_rate=1e30, std_gain=None, out=tmp_path)
    assert_same_run(resume(tmp_path, learning_rate=0.01), train(learning_rate=0.01, std_gain=None))


class DivergingAtStep400(acritic.A2C):
    def update(self, state, batch, clock, key):
        reward = jnp.where(clock.step < 400, batch.reward, jnp.nan)
        return super().update(state, batch._replace(reward=reward), clock, key)


def test_a_divergence_between_checkpoints_keeps_the_best_policy(tmp_path):
    algorithm = DivergingAtStep400(**get_small_settings("a2c"))
    with pytest.raises(AcriticError, match="diverged") as caught:
        acritic.train(algorithm, "Pendulum-v1", 800, out=tmp_path, eval_every=160, progress=False)
    run = caught.value.run
    best_policy = acritic.load(tmp_path, best=True, algorithm=DivergingAtStep400)
    assert read_checkpoint_step(tmp_path) == 0 < run.steps <= 400
    assert best_policy.weights.statistics.readings.samples in (160, 320)
    assert has_same_weights(best_policy, run.best_policy)


@pytest.mark.parametrize("file_name", ["replay-", "state", "policy"])
def test_a_full_disk_during_a_save_leaves_a_valid_checkpoint(file_name, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes
    matching_writes = []

    def write_until_full(path, data):
        matching_writes.append(file_name in path.name)
        if sum(matching_writes) < 15:
            return write_bytes(path, data)
        write_bytes(path, data[:50])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(AcriticError, match=f"(?s){file_name}.*No space left.*intact") as caught:
            train(algorithm="sac", out=tmp_path, checkpoint_seconds=0)
    assert caught.value.run.steps >= read_checkpoint_step(tmp_path) > 0
    assert list(tmp_path.rglob("*.partial")) == []
    assert_same_run(resume(tmp_path), train(algorithm="sac"))
