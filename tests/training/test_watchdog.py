"""A run whose environment hangs is saved, and can still be stopped."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.faults import train_with_fault
from support.training import (  # noqa: F401
    RecordingDisplay,
    assert_same_run,
    disable_curve_drawing,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.training import watchdog
from acritic.training.schedule import TrainingSchedule

NATIVE_HANG_SCRIPT = """
import ctypes, os, signal, threading
from support.faults import train_with_fault
from acritic.training import watchdog

watchdog.HANG_TIMEOUT_SECONDS = 0.3

def deadlock(step_result):
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)

train_with_fault(deadlock, 500, 1000, out="run")
"""


@pytest.mark.parametrize("status", ["minutes", "interrupted"])
def test_a_hung_step_is_interrupted_and_the_run_is_saved(status, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "HANG_TIMEOUT_SECONDS", 0.3)
    reference_run, display = train(steps=1000), RecordingDisplay()

    def hang_in_step(step_result):
        if status == "interrupted":
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            monkeypatch.setattr(TrainingSchedule, "elapsed_seconds", 3601)
        time.sleep(60)

    options = {"minutes": 60} if status == "minutes" else {}
    try:
        run = train_with_fault(hang_in_step, 500, 1000, out=tmp_path, progress=display, **options)
    except acritic.Interrupted as error:
        run = error.run
    monkeypatch.undo()
    assert (run.status, run.steps, run.score) == (status, 498, None)
    assert "hasn't responded" in display.warnings[0]
    assert_same_run(resume(tmp_path, progress=display), reference_run)


@pytest.mark.slow
def test_sigterm_ends_a_run_that_hangs_in_native_code_once_it_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    process = subprocess.run([sys.executable, "-c", NATIVE_HANG_SCRIPT], cwd=tmp_path, timeout=120)
    assert (process.returncode, acritic.load(tmp_path / "run").origin["step"]) == (143, 498)


def test_a_save_during_a_hang_never_writes_into_another_runs_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "HANG_TIMEOUT_SECONDS", 0.2)
    other_run = train(out=tmp_path / "other", seed=1)

    def replace_directory_and_hang(step_result):
        (tmp_path / "run").rename(tmp_path / "moved")
        (tmp_path / "other").rename(tmp_path / "run")
        time.sleep(1)
        return step_result

    with pytest.raises(AcriticError):
        train_with_fault(replace_directory_and_hang, 500, 1000, out=tmp_path / "run", envs=1)
    assert has_same_weights(acritic.load(tmp_path / "run"), other_run.policy)
