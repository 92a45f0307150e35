"""A real Dask scheduler and two worker processes, all on 127.0.0.1."""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys

import gymnasium
import psutil
import pytest
from support.studies import (
    FLAGS,
    SETTINGS,
    clear_paused_pids,
    has_process_exited,
    list_paused_pids,
    serialise_run,
    wait_until,
    write_guess_env,
)

import acritic
from acritic.studies.execution import file_transfer

# Every process that the test starts loads this audit hook. It blocks any non-loopback address and,
# in the cluster's processes, any access to the client's files.
AUDIT_HOOK_SOURCE = """
import os, sys

def check_event(event, arguments):
    host = None
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    hidden = os.environ.get("HIDDEN")
    is_read = event in ("open", "os.listdir")
    reads_hidden_path = hidden and is_read and str(arguments[0]).startswith(hidden)
    if reads_hidden_path or host not in (None, "127.0.0.1"):
        with open(os.environ["VIOLATION_LOG"], "a") as log:
            print(event, arguments, file=log)
        raise RuntimeError("blocked by the test")

sys.addaudithook(check_event)
"""
LOOPBACK_FLAGS = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@pytest.fixture
def start_process(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK_SOURCE)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths, "VIOLATION_LOG": str(tmp_path / "violations")}
    variables |= {"GUESS_CONTROL": str(tmp_path), "DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    started_processes = []

    def start_process(name, *argv):
        (tmp_path / name).mkdir(exist_ok=True)
        hidden = {} if name == "client" else {"HIDDEN": str(tmp_path / "client")}
        options = {"cwd": tmp_path / name, "env": os.environ | variables | hidden}
        started_processes.append(
            subprocess.Popen([sys.executable, "-m", *argv], start_new_session=True, **options)
        )
        return started_processes[-1]

    yield start_process
    for process in reversed(started_processes):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert not (tmp_path / "violations").exists(), (tmp_path / "violations").read_text()


@pytest.mark.skipif(os.name != "posix", reason="uses process groups")
@pytest.mark.slow
def test_cluster_runs_both_engines_and_survives_ctrl_c_and_a_killed_worker(start_process, tmp_path):
    scheduler_file, out = tmp_path / "scheduler.json", tmp_path / "client" / "set"
    scheduler = start_process(
        "s", "dask", "scheduler", "--port=0", f"--scheduler-file={scheduler_file}", *LOOPBACK_FLAGS
    )
    env = write_guess_env(tmp_path / "client")
    algorithm_path = tmp_path / "client" / "mine.py"
    algorithm_path.write_text("from acritic import A2C\n\nclass Mine(A2C):\n    pass\n")
    algorithm = f"{algorithm_path}:Mine"
    expected = [
        serialise_run(acritic.train(algorithm, env, seed=seed, progress=False, **SETTINGS))
        for seed in range(2)
    ]
    wait_until(
        lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")
    )
    address = json.loads(scheduler_file.read_text())["address"]
    worker = ["dask", "worker", address, "--nthreads=1", *LOOPBACK_FLAGS]
    killed_worker, surviving_worker = (
        start_process("a", *worker, "--no-nanny"),
        start_process("b", *worker),
    )

    def start_client(*argv):
        clear_paused_pids(tmp_path)
        process = start_process("client", "acritic", *argv, "--cluster", address)
        wait_until(lambda: len(list_paused_pids(tmp_path)) == 2 or process.poll() is not None)
        assert process.poll() is None
        return process

    (tmp_path / "pause").touch()
    process = start_client(
        "train", "mine.py:Mine", "guess.py:Guess", "--seeds=2", "--out=set", *FLAGS
    )
    roots = [
        psutil.Process(each.pid) for each in (scheduler, killed_worker, surviving_worker, process)
    ]
    processes = [each for root in roots for each in (root, *root.children(recursive=True))]
    sockets = [connection for each in processes for connection in each.net_connections()]
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    for seed in range(2):
        result = json.loads((out / f"seed-{seed}" / "run.json").read_text())["result"]
        assert result["status"] == "interrupted" and 0 < result["steps"] < 400

    process = start_client("resume", "set", "--env=guess.py:Guess", "--algo=mine.py:Mine")
    (orphan,) = [each for each in roots[1].children() if each.pid in list_paused_pids(tmp_path)]
    killed_worker.kill()
    wait_until(lambda: has_process_exited(orphan.pid))
    (tmp_path / "pause").unlink()
    assert process.wait() == 0
    runs = acritic.resume(out, env, algorithm=algorithm, progress=False)
    assert list(map(serialise_run, runs)) == expected

    # Each evaluation sends the client the run's progress, with the returns of its training.
    argv = ["train", "a2c", "CartPole-v1", "--seeds=1", "--eval-every=80", "--out=compiled"]
    assert start_process("client", "acritic", *argv, *FLAGS, "--cluster", address).wait() == 0
    (run,) = acritic.resume(out.with_name("compiled"), progress=False)
    single_run = acritic.train("a2c", "CartPole-v1", eval_every=80, progress=False, **SETTINGS)
    assert run.record["options"]["engine"] == "compiled" and serialise_run(run) == serialise_run(
        single_run
    )


def test_links_and_paths_outside_a_run_are_not_transferred(tmp_path):
    (run := tmp_path / "run").mkdir()
    (tmp_path / "secret").write_text("x")
    (run / "run.json").write_text("{}")
    (run / "link").symlink_to(tmp_path / "secret")
    (run / "up").symlink_to(tmp_path)
    assert file_transfer.pack_directory(run) == {"run.json": b"{}"}
    with pytest.raises(acritic.AcriticError, match="outside its run"):
        file_transfer.replace_run_directory(run, {"../secret": b"y"})
    assert (tmp_path / "secret").read_text() == "x" and (run / "run.json").exists()


class FailingExecutor(concurrent.futures.Executor):
    def __init__(self, error):
        self.error = error

    def submit(self, *_):
        future = concurrent.futures.Future()
        future.set_exception(self.error)
        return future


def test_crashed_worker_fails_its_run_but_a_lost_cluster_does_not(tmp_path):
    def train_seeds(error, name):
        options = {"executor": FailingExecutor(error), "out": tmp_path / name, "progress": False}
        return acritic.train_many("a2c", "CartPole-v1", seeds=2, **options)

    with pytest.warns(UserWarning, match="seed [01] failed"):
        assert [run.status for run in train_seeds(OSError("killed"), "a")] == ["failed", "failed"]
    with pytest.raises(acritic.AcriticError, match="acritic resume"):
        train_seeds(concurrent.futures.CancelledError("connection lost"), "b")
    assert "2 (2 unfinished)" in str(acritic.compare(tmp_path / "b"))


@pytest.mark.slow
def test_list_of_files_with_named_columns_reaches_an_executor(tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for path in paths:
        rows = [f"{index / 20},0.5,1.0,{int(index == 9)}" for index in range(10)]
        path.write_text("\n".join(["obs,action,reward,over", *rows]))

    class DeletingExecutor(concurrent.futures.ThreadPoolExecutor):
        def submit(self, *arguments):
            for path in paths:
                path.unlink()
            return super().submit(*arguments)

    spaces = (gymnasium.spaces.Box(-1, 1, (1,)),) * 2
    options = {"data": paths, "data_columns": {"terminated": "over"}, "width": 8, "depth": 1}
    with DeletingExecutor(1) as executor:
        (run,) = acritic.train_many(
            "sac", spaces, 20, seeds=1, executor=executor, progress=False, **options
        )
    assert (run.status, run.error, run.steps) == ("finished", None, 20)
