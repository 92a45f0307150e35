"""Sub-environments in worker processes."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.envs import Faulty, Walk
from support.studies import has_process_exited, wait_until
from support.training import assert_same_run, disable_curve_drawing, resume, train  # noqa: F401

from acritic import AcriticError
from acritic.envs.probing.inspection import probe_env
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.factory import make_vec_env
from acritic.envs.vector.subproc import WorkerError

HANGING_SCRIPT = """
import os, signal, time
import numpy as np
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.factory import make_vec_env
from support.envs import Faulty

def kill_parent_and_hang(result):
    print(os.getpid(), flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)

print("script", flush=True)
vec_env = make_vec_env(resolve_env(lambda: Faulty(kill_parent_and_hang, 1)), 1, worker_count=1)
vec_env.start_episodes([0])
vec_env.step(np.zeros((1, 1), np.float32))
"""


def with_pid_file(directory, env_factory):
    """Return a factory that also creates a file named after the calling process."""

    def make_env():
        (directory / f"{os.getpid()}.pid").touch()
        return env_factory()

    return make_env


def read_worker_pids(directory):
    return {int(path.stem) for path in directory.glob("*.pid")} - {os.getpid()}


def test_workers_give_the_same_run_and_then_exit(tmp_path):
    class LocalEnv(Walk):  # not importable, like a class in a notebook
        def info(self):
            return {"x": self.x}

    run = train(with_pid_file(tmp_path, LocalEnv), workers=2)
    assert_same_run(run, train(LocalEnv))
    assert len(read_worker_pids(tmp_path)) == 4  # two for training and two for evaluation
    assert all(map(has_process_exited, read_worker_pids(tmp_path)))


@pytest.mark.filterwarnings("ignore:This run was training on")
@pytest.mark.parametrize(
    ("fault", "error_type", "message"),
    [
        (lambda result: 1 / 0, WorkerError, r"(?s)envs.py.*in step.*ZeroDivisionError"),
        (lambda result: os._exit(3), AcriticError, "exit code 3"),
    ],
)
def test_worker_failure_is_reported_and_the_run_can_resume(fault, error_type, message, tmp_path):
    env_factory = with_pid_file(tmp_path, lambda: Faulty(fault, 60))
    with pytest.raises(error_type, match=message) as caught:
        train(env_factory, workers=1, out=tmp_path / "run", eval_every=0)
    assert caught.value.run.steps == 118
    assert read_worker_pids(tmp_path)
    assert all(map(has_process_exited, read_worker_pids(tmp_path)))
    assert_same_run(resume(tmp_path / "run", workers=0), train(eval_every=0))


@pytest.mark.slow
def test_script_needs_no_main_guard_and_a_hung_worker_exits_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    (tmp_path / "script.py").write_text(HANGING_SCRIPT)
    # The worker inherits stdout, so this returns only once the worker has closed it too.
    process = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, timeout=120
    )
    script_output, worker_pid = process.stdout.split()
    assert script_output == b"script"
    wait_until(lambda: has_process_exited(int(worker_pid)))
    assert has_process_exited(int(worker_pid))


def test_environment_that_cannot_be_sent_to_workers_raises():
    lock = threading.Lock()
    with pytest.raises(AcriticError, match="can't be sent to worker processes"):
        train(lambda: lock and Walk(), workers=2)
    with pytest.raises(AcriticError, match="a class, a factory or an id"):
        train(Walk(), workers=2)


def test_worker_closes_its_instances_when_a_later_one_fails_to_build(tmp_path):
    class LicensedEnv(Walk):
        def __init__(self):
            seat_count = len(list(tmp_path.iterdir()))
            if seat_count == 2:
                raise RuntimeError("no licence")
            super().__init__()
            self.seat_file = tmp_path / str(seat_count)
            self.seat_file.touch()

        def close(self):
            self.seat_file.unlink()

    resolved_env = probe_env(resolve_env(LicensedEnv), 1, enabled=False)
    with pytest.raises(WorkerError, match="no licence"):
        make_vec_env(resolved_env, 3, worker_count=1)
    assert list(tmp_path.iterdir()) == []
