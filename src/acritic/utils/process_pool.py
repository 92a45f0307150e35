"""A pool of worker processes, used by vector environments and by studies.

Worker processes import this module, so it must not import JAX.
"""

import contextlib
import dataclasses
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import psutil
from loky.backend.context import get_context

GRACE_SECONDS = 5  # how long a worker may take to exit after its pipe is closed
ORPHAN_GRACE_SECONDS = 3  # how long a worker may take to exit after its parent dies

Reply = TypeVar("Reply")
WorkerFunction = Callable[[Connection], None]
"""The main loop of a worker, given its end of the pipe. It must return when the pipe closes."""


@dataclasses.dataclass(frozen=True)
class WorkerExit:
    """What `ProcessPool.receive` returns for a worker that has exited.

    Attributes:
        code: The exit code, which is -N for a process that signal N killed.
    """

    code: int | None


class ProcessPool(Generic[Reply]):
    """Worker processes that are addressed by index, each through its own pipe.

    Unlike in `ProcessPoolExecutor`, one worker's crash leaves the others usable, and the user's
    script needs no `__main__` guard. Workers ignore SIGINT and SIGTERM, which reach the whole
    process group, so that the parent can save a checkpoint first. They never outlive the parent.

    Args:
        serve: The function that every worker runs.
    """

    def __init__(self, serve: WorkerFunction) -> None:
        self.serve = serve
        self.pipes: dict[int, Connection] = {}
        self.processes: dict[int, BaseProcess] = {}
        self.monitor: tuple[BaseProcess, Connection] | None = None

    def start(self, worker: int, environment: Mapping[str, str]) -> None:
        """Start `worker` with the additional variables in `environment`, unless it is running."""
        if worker in self.processes and self.processes[worker].is_alive():
            return
        with _ignore_sigint():
            self.processes[worker], self.pipes[worker] = _start_process(self.serve, environment)
            if self.monitor is None:
                self.monitor = _start_process(functools.partial(_watch_parent, os.getpid()), {})
            with contextlib.suppress(OSError):  # the pool still works if its monitor was killed
                self.monitor[1].send(self.processes[worker].pid)

    def send(self, worker: int, message: object) -> None:
        """Send `message` to `worker`. If the worker has exited, `receive` reports that."""
        with contextlib.suppress(OSError):
            self.pipes[worker].send(message)

    def wait_for_replies(self, workers: Collection[int], timeout: float) -> list[int]:
        """Wait up to `timeout` seconds, and return the `workers` that have replied or exited."""
        readable = wait([self.pipes[worker] for worker in workers], timeout)
        return [
            worker
            for worker in workers
            if self.pipes[worker] in readable or not self.processes[worker].is_alive()
        ]

    def receive(self, worker: int) -> Reply | WorkerExit:
        """Wait for the next message from `worker`, or return `WorkerExit` if it has exited."""
        pipe, process = self.pipes[worker], self.processes[worker]
        with contextlib.suppress(EOFError, OSError):
            # A simulator's child process can keep a dead worker's pipe open, so don't rely on EOF.
            while process.is_alive() or pipe.poll():
                if pipe.poll(1):
                    return pipe.recv()
        self._stop_workers([worker])
        return WorkerExit(process.exitcode)

    def close(self) -> None:
        """Stop every worker, and kill those that are still running after `GRACE_SECONDS`."""
        self._stop_workers(self.processes)
        if self.monitor is not None:
            process, pipe = self.monitor
            self.monitor = None
            _kill_process(process)
            pipe.close()

    def _stop_workers(self, workers: Collection[int]) -> None:
        for worker in workers:
            self.pipes[worker].close()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in (self.processes[worker] for worker in workers):
            if process.is_alive():
                process.join(max(deadline - time.monotonic(), 0))
            _kill_process(process)


@contextlib.contextmanager
def _ignore_sigint() -> Iterator[None]:
    """Ignore SIGINT. A child inherits that, so Ctrl-C can't interrupt its imports."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, previous or signal.SIG_DFL)
        yield


def _start_process(
    serve: WorkerFunction, environment: Mapping[str, str]
) -> tuple[BaseProcess, Connection]:
    context = get_context("loky")
    pipe, child_pipe = context.Pipe()
    process = context.Process(target=_run_worker, args=(serve, child_pipe), env=environment)
    with child_pipe:
        process.start()
    return process, pipe


def _kill_process(process: BaseProcess) -> None:
    if process.is_alive():
        psutil.Process(process.pid).kill()
        process.join()


def _run_worker(serve: WorkerFunction, pipe: Connection) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    serve(pipe)


def _watch_parent(parent_pid: int, pipe: Connection) -> None:
    """Receive the pids of workers, and kill those that outlive the parent.

    A hung worker never reads its pipe. A thread in it would not run while native code holds the
    GIL, so this is a separate process.
    """
    workers = []
    with contextlib.suppress(EOFError, OSError):
        parent = _find_process(parent_pid)
        # A process that the parent has forked can keep the pipe open, so don't rely on EOF.
        while _is_running(parent) or pipe.poll():
            if pipe.poll(1):
                workers.append(_find_process(pipe.recv()))
    deadline = time.monotonic() + ORPHAN_GRACE_SECONDS
    while any(map(_is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in filter(None, workers):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()  # psutil checks that the pid has not been reused


def _find_process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def _is_running(process: psutil.Process | None) -> bool:
    try:
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
