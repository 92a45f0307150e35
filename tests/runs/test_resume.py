"""A run that is stopped and resumed equals the run that was never stopped."""

import functools
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support.envs import Rig, Walk
from support.training import (  # noqa: F401
    RecordingDisplay,
    assert_same_directory,
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    get_small_env,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.storage import files


@pytest.mark.parametrize("engine", ["host", "compiled"])
@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(name, marks=[] if name in ("a2c", "ppo", "sac") else [pytest.mark.slow])
        for name in BUILT_IN_ALGORITHMS
    ],
)
def test_a_resumed_run_is_bit_identical(algorithm, engine, tmp_path):
    env = get_small_env(algorithm, engine)
    start_run = functools.partial(train, env, 560, algorithm, engine=engine, eval_max_steps=20)
    uninterrupted = start_run(out=tmp_path / "uninterrupted")

    # Stop during the warm-up, and twice after the replay buffer of 100 steps has wrapped around.
    # None of the steps is a multiple of the rollout's 10.
    path = tmp_path / "interrupted"
    display = RecordingDisplay()
    first_part = start_run(out=path, callback=create_stop_callback(42))
    assert first_part.steps == 42
    assert not has_same_weights(first_part.policy, uninterrupted.policy)
    for step in (154, 462):
        run = resume(path, env, callback=create_stop_callback(step), progress=display)
        assert run.steps == step
    assert_same_run(resume(path, env, progress=display), uninterrupted)
    assert_same_directory(path, uninterrupted.path)
    assert display.warnings == []


def test_extending_keeps_the_metrics_and_best_policy_and_grows_the_replay(tmp_path, monkeypatch):
    monkeypatch.setattr("acritic.engines.config.MIN_REPLAY_FLOATS", 1)

    class ActionCostWalk(Walk):
        def step(self, action):
            obs, _, _, truncated, info = super().step(action)
            return obs, -abs(action[0]), False, truncated, info

    first = train(ActionCostWalk, 60, "sac", out=tmp_path, eval_every=0)
    # This learning rate drives the actions to their bounds, so the later policies are worse.
    extended = resume(tmp_path, ActionCostWalk, steps=200, learning_rate=3)
    assert (extended.status, extended.steps) == ("finished", 200)
    for name, column in first.metrics.items():
        np.testing.assert_array_equal(extended.metrics[name][: len(column)], column)
    assert (np.diff(extended.metrics["step"]) > 0).all()
    assert has_same_weights(acritic.load(tmp_path, best=True), first.policy)
    assert not has_same_weights(acritic.load(tmp_path, final=True), first.policy)
    _, metadata = files.read_arrays(tmp_path / "checkpoint" / "state.safetensors")
    # 50 rows of two environments fill the capacity of 100. The first run needed only 64.
    assert metadata["segments"] == [[50, 100]]


def test_resuming_a_finished_run_changes_nothing_and_fewer_steps_are_rejected(tmp_path):
    run = train(out=tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    assert_same_run(resume(tmp_path / "run"), run)
    with pytest.raises(AcriticError, match="200 steps"):
        resume(tmp_path / "run", steps=100)
    assert_same_directory(tmp_path / "run", tmp_path / "before")


class UnseededWalk(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize("cause", ["unseeded", "too long"])
def test_an_episode_that_cannot_be_restored_restarts_with_a_warning(cause, tmp_path, monkeypatch):
    env = UnseededWalk if cause == "unseeded" else Walk
    if cause == "too long":
        monkeypatch.setattr("acritic.engines.host.engine.MAX_REPLAYED_STEPS", 2)
    train(env, out=tmp_path, callback=create_stop_callback(8))
    display = RecordingDisplay()
    assert resume(tmp_path, env, progress=display).steps == 200
    assert re.search(r"\b2 .*new episode", display.warnings[0])


def test_actions_are_never_replayed_on_an_instance(tmp_path):
    train(Rig(), out=tmp_path, callback=create_stop_callback(5), eval_every=0)
    rig = Rig()
    display = RecordingDisplay()
    assert resume(tmp_path, rig, progress=display).extra_steps == rig.steps_taken - (200 - 5)
    assert re.search(r"\b1 .*new episode", display.warnings[0])


def test_state_that_probing_cannot_see_is_restored_by_replaying_the_run(tmp_path):
    class HiddenGeneratorWalk(Walk):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.draw_reward = np.random.default_rng(seed).random
            return super().reset(seed=seed)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, self.draw_reward(), *rest

    train(HiddenGeneratorWalk, out=tmp_path, callback=create_stop_callback(90))
    assert_same_run(resume(tmp_path, HiddenGeneratorWalk), train(HiddenGeneratorWalk))


@pytest.mark.parametrize("env", ["Hopper-v5", "LunarLanderContinuous-v3"])
def test_mujoco_and_box2d_are_restored_in_the_middle_of_an_episode(env, tmp_path):
    start_run = functools.partial(train, env, eval_max_steps=5)
    start_run(out=tmp_path, callback=create_stop_callback(110))
    assert_same_run(resume(tmp_path, None), start_run())


def test_a_run_on_a_vector_environment_resumes(tmp_path):
    def make_vec_env():
        return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Walk, Walk]))

    train(make_vec_env(), out=tmp_path, callback=create_stop_callback(62))
    with pytest.raises(AcriticError, match=r"\b2\b.*\b1\b"):  # the numbers of environments
        resume(tmp_path, Walk())
    assert 190 <= resume(tmp_path, make_vec_env(), progress=RecordingDisplay()).steps <= 200


def test_a_user_defined_environment_must_be_passed_again(tmp_path):
    train(env_kwargs={"drift": 0.1}, out=tmp_path, callback=create_stop_callback(50))
    with pytest.raises(AcriticError, match=r"again.*--env\b"):
        resume(tmp_path, None)
    with pytest.raises(AcriticError, match="observ"):
        resume(tmp_path, "Pendulum-v1")
    assert_same_run(resume(tmp_path), train(env_kwargs={"drift": 0.1}))
    display = RecordingDisplay()
    resume(tmp_path, env_kwargs={"drift": 0.2}, progress=display)
    assert re.search(r"drift\W+0\.1.*'Walk'.*drift\W+0\.2", display.warnings[0])


@pytest.mark.parametrize("value", [(1, 2), {1: 2}, "data/prices.csv", np.zeros(2)])
def test_kwargs_that_json_would_change_or_that_name_files_must_be_passed_again(value, tmp_path):
    def make_env(option):
        return Walk()

    train(make_env, env_kwargs={"option": value}, out=tmp_path, callback=create_stop_callback(50))
    with pytest.raises(AcriticError, match=r"again.*--env-kwargs"):
        resume(tmp_path, make_env)
    assert resume(tmp_path, make_env, env_kwargs={"option": value}).steps == 200


def test_the_directory_can_be_resumed_at_every_stage_of_a_save(tmp_path, monkeypatch):
    """A snapshot before each rename and each deletion is what a kill at that point would leave."""
    run = tmp_path / "run"
    snapshots = []

    def with_snapshot(operation):
        def run_operation(path, *arguments, **options):
            if run.exists() and path.exists():
                snapshots.append(shutil.copytree(run, tmp_path / str(len(snapshots))))
            return operation(path, *arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", with_snapshot(Path.replace))
        patch.setattr(Path, "unlink", with_snapshot(Path.unlink))
        train(Walk, 200, "sac", out=run, checkpoint_seconds=0)
    assert not (snapshots[0] / "checkpoint").exists()
    for snapshot in snapshots[:6] + snapshots[-30:-22] + snapshots[-4:]:
        resume(snapshot)
        assert_same_directory(snapshot, run)


# Trains or resumes, and kills itself during the save whose number is its argument.
KILLED_RUN_SCRIPT = """
import os, pathlib, signal, sys
from support import training

replace = pathlib.Path.replace
remaining_saves = int(sys.argv[1])

def replace_or_kill(path, target):
    global remaining_saves
    if target.name == "state.safetensors":
        remaining_saves -= 1
    if remaining_saves == 0:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)

pathlib.Path.replace = replace_or_kill
if os.path.exists("run"):
    training.resume("run")
else:
    training.train(algorithm="sac", out="run", checkpoint_seconds=0)
"""


@pytest.mark.slow
def test_a_run_survives_sigkill_in_its_first_and_later_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    train(algorithm="sac", out=tmp_path / "uninterrupted")
    for save_number in (1, 14, 16):
        command = [sys.executable, "-c", KILLED_RUN_SCRIPT, str(save_number)]
        assert subprocess.run(command, cwd=tmp_path).returncode == -signal.SIGKILL
    resume(tmp_path / "run")
    assert_same_directory(tmp_path / "run", tmp_path / "uninterrupted")
    assert list((tmp_path / "run").rglob("*.partial")) == []
