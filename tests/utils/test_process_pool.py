"""The worker processes that environments and studies share."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.studies import has_process_exited

from acritic.utils import process_pool
from acritic.utils.process_pool import ProcessPool, WorkerExit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses fork and signals")


@pytest.fixture
def pool():
    def evaluate_expressions(pipe):
        with contextlib.suppress(EOFError):
            while True:
                pipe.send(eval(pipe.recv(), {"os": os, "sys": sys, "time": time}))

    with contextlib.closing(ProcessPool(evaluate_expressions)) as pool:
        yield pool


def evaluate_in_worker(pool, worker, expression):
    pool.send(worker, expression)
    return pool.receive(worker)


def test_a_crash_ends_one_worker_and_only_that_one_is_started_again(pool):
    for worker in range(2):
        pool.start(worker, {"START_ORDER": "first"})
    assert (
        evaluate_in_worker(pool, 0, "os._exit(3)")
        == evaluate_in_worker(pool, 0, "1")
        == WorkerExit(3)
    )
    for worker in range(2):
        pool.start(worker, {"START_ORDER": "second"})
    assert [
        evaluate_in_worker(pool, worker, "os.environ['START_ORDER']") for worker in range(2)
    ] == ["second", "first"]


def test_a_crash_is_seen_while_another_process_holds_the_pipe(pool):
    pool.start(0, {})
    child_pid = evaluate_in_worker(pool, 0, "os.fork() or time.sleep(60) or os._exit(0)")
    try:
        assert pool.wait_for_replies([0], 0) == []
        pool.send(0, "os._exit(3)")
        assert any(pool.wait_for_replies([0], 0.1) for _ in range(100))
        assert pool.receive(0) == WorkerExit(3) and not has_process_exited(child_pid)
    finally:
        os.kill(child_pid, signal.SIGKILL)


def test_a_worker_ignores_signals_ends_with_the_pool_and_imports_no_jax(pool, monkeypatch):
    pool.start(0, {})
    os.kill(pid := pool.processes[0].pid, signal.SIGINT)  # while it is starting
    assert evaluate_in_worker(pool, 0, "'jax' in sys.modules") is False
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        os.kill(pid, signal_number)
    assert evaluate_in_worker(pool, 0, "os.getpid()") == pid

    monkeypatch.setattr(process_pool, "GRACE_SECONDS", 0.1)
    pool.send(0, "time.sleep(60)")
    pool.close()
    assert pool.receive(0) == WorkerExit(-signal.SIGKILL)


PARENT_SCRIPT = """
import ctypes, os, time
from acritic.utils.process_pool import ProcessPool

def serve(pipe):
    parent_pid = os.getppid()
    os.getppid = lambda: parent_pid  # as on Windows, which never reparents a process
    pipe.send(os.getpid())
    {hang}

pool = ProcessPool(serve)
pool.start(0, dict())
print(pool.receive(0), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("hang", ["time.sleep(600)", "ctypes.PyDLL(None).sleep(600)"])
def test_hung_worker_ends_when_its_parent_is_killed(hang):
    script = f"import sys; sys.path[:] = {sys.path!r}\n{PARENT_SCRIPT.format(hang=hang)}"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        children = psutil.Process(parent.pid).children()
        parent.kill()
    try:
        deadline = time.monotonic() + 30
        while not all(has_process_exited(child.pid) for child in children):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
