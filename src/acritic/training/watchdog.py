"""Save a run, and let it stop, while a call into its environment hangs."""

import _thread
import contextlib
import contextvars
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from acritic.envs.vector.base import VecEnv

# A call is hung after this long, or after three times the longest call that returned, if longer.
HANG_TIMEOUT_SECONDS = 2.0
# After SIGINT or SIGTERM, the environment has this long for the last evaluation.
SHUTDOWN_GRACE_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.1


class EnvCallTimeout(BaseException):
    """Raised inside a hung environment call, and in place of every later call.

    It isn't an `Exception`, so that the environment's own handlers don't catch it.
    """


class Watchdog:
    """Times the calls into a run's environments from a background thread.

    When a call hangs, the thread saves the run and keeps waiting. If the run is then asked to
    stop, the thread interrupts the call with `EnvCallTimeout`.
    """

    def __init__(self) -> None:
        self._call_start_time: float | None = None  # None between calls
        self._save_lock = threading.Lock()  # keeps a hung call from returning during a save
        self._has_timed_out = False
        self._is_interrupting = False
        self._training_thread = threading.current_thread()

    def wrap_call(self, method: Callable) -> Callable:
        """Return a function that calls `method` while the watchdog times it."""

        def call_method(*args: Any, **kwargs: Any) -> Any:
            if self._has_timed_out:
                raise EnvCallTimeout
            self._call_start_time = time.monotonic()
            try:
                return method(*args, **kwargs)
            finally:
                with self._save_lock:
                    self._call_start_time = None

        return call_method

    def consume_own_signal(self) -> bool:
        """Return whether the signal being handled was sent by the watchdog.

        Raises:
            EnvCallTimeout: If it was, and the hung call still hasn't returned.
        """
        is_own_signal = self._is_interrupting
        self._is_interrupting = False
        if is_own_signal and self._call_start_time is not None:
            raise EnvCallTimeout
        return is_own_signal

    @contextlib.contextmanager
    def monitor_calls(
        self,
        should_stop: Callable[[], bool],
        save_run: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> Iterator[None]:
        """Run the background thread for the duration of the context.

        Args:
            should_stop: Returns whether the run should stop for a reason other than a signal.
            save_run: Saves a checkpoint, and returns whether the run is now on disk.
            warn: Shows a message to the user.
        """
        finished = threading.Event()
        with _listen_for_signals() as get_signals:
            # Copy the context, which holds the directory ownership that every write checks.
            thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._poll_calls, finished, get_signals, should_stop, save_run, warn),
                daemon=True,
            )
            thread.start()
            try:
                yield
            finally:
                finished.set()
                thread.join()

    def _poll_calls(
        self,
        finished: threading.Event,
        get_signals: Callable[[], list[int]],
        should_stop: Callable[[], bool],
        save_run: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        timeout = HANG_TIMEOUT_SECONDS
        call_start_time = None  # identifies the call that is being timed
        call_seconds = 0.0
        is_saved = None  # None until a save has been attempted during this call
        first_signal_time = None
        while not finished.wait(POLL_INTERVAL_SECONDS):
            now = time.monotonic()
            signals = get_signals()
            if self._call_start_time != call_start_time:
                timeout = max(timeout, 3 * call_seconds)
                call_start_time = self._call_start_time
                is_saved = None
            call_seconds = 0 if call_start_time is None else now - call_start_time
            if signals and first_signal_time is None:
                first_signal_time = now
            if first_signal_time is not None and now > first_signal_time + SHUTDOWN_GRACE_SECONDS:
                self._has_timed_out = True
            if call_seconds < (HANG_TIMEOUT_SECONDS if self._has_timed_out else timeout):
                continue

            with self._save_lock:
                if self._call_start_time == call_start_time and is_saved is None:
                    is_saved = save_run()
            must_stop = signals or (call_seconds > 5 * HANG_TIMEOUT_SECONDS and should_stop())
            if not must_stop or self._call_start_time != call_start_time:
                continue

            warn(
                f"The environment hasn't responded for {call_seconds:,.0f} s, so the run stops "
                "without waiting for it."
            )
            self._has_timed_out = True
            self._interrupt_training_thread()
            has_finished = finished.wait(HANG_TIMEOUT_SECONDS)
            is_still_hung = not has_finished and self._call_start_time == call_start_time
            if is_still_hung and signals and is_saved:
                os._exit(128 + signals[0])  # Python can't interrupt a call in native code
            return

    def _interrupt_training_thread(self) -> None:
        if self._training_thread is not threading.main_thread():
            return
        self._is_interrupting = True
        if hasattr(signal, "pthread_kill"):  # unlike `interrupt_main`, it also ends a sleep or wait
            signal.pthread_kill(self._training_thread.ident or 0, signal.SIGINT)
        else:
            _thread.interrupt_main()


class MonitoredVecEnv:
    """A `VecEnv` whose calls into the environments are timed by a `Watchdog`."""

    def __init__(self, vec_env: VecEnv, watchdog: Watchdog) -> None:
        self.env_count = vec_env.env_count
        self.close = vec_env.close
        self.start_episodes = watchdog.wrap_call(vec_env.start_episodes)
        self.reset = watchdog.wrap_call(vec_env.reset)
        self.step = watchdog.wrap_call(vec_env.step)
        self.call = watchdog.wrap_call(vec_env.call)
        run_in_workers = getattr(vec_env, "run_in_workers", None)
        self.run_in_workers = run_in_workers and watchdog.wrap_call(run_in_workers)


@contextlib.contextmanager
def _listen_for_signals() -> Iterator[Callable[[], list[int]]]:
    """Yield a function that returns the SIGINT and SIGTERM numbers received so far.

    It reads the wakeup descriptor, because Python handlers don't run until native code returns.
    """
    signals: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield lambda: signals
        return

    def get_signals() -> list[int]:
        with contextlib.suppress(BlockingIOError):
            signals.extend(n for n in reader.recv(64) if n in (signal.SIGINT, signal.SIGTERM))
        return signals

    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield get_signals
        finally:
            signal.set_wakeup_fd(previous_descriptor)
