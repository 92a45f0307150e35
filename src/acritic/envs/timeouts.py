"""A timeout for user code that may wait forever, as a constructor does for a licence seat."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Iterator

MIN_TIMEOUT = 10.0  # seconds
SLOWDOWN_FACTOR = 5


class _Interrupt(BaseException):
    """Not an `Exception`, so that a retry loop in the user's code doesn't catch it."""


@contextlib.contextmanager
def limit_wait(expected_seconds: float) -> Iterator[None]:
    """Interrupt the `with` body, as Ctrl-C would, if it far exceeds `expected_seconds`.

    The body stays on the calling thread, to which a native handle may be bound. Only Python code
    on the main thread of a POSIX process can be interrupted, so a warning gives the cause first.

    Raises:
        TimeoutError: If the body was interrupted.
    """
    timeout = MIN_TIMEOUT + SLOWDOWN_FACTOR * expected_seconds
    main_thread = threading.main_thread()
    can_interrupt = hasattr(signal, "SIGURG") and threading.current_thread() is main_thread

    def raise_interrupt(*_: object) -> None:
        if is_expired.is_set():
            raise _Interrupt

    def handle_timeout() -> None:
        is_expired.set()
        try:
            warnings.warn(
                f"An instance of the environment has blocked for {timeout:.0f} s, perhaps on a "
                "licence seat or a lock that another holds. To avoid this wait, lower envs or pass "
                "one instance (on the command line, file.py:name_of_the_instance).",
                stacklevel=1,
            )
        finally:
            if can_interrupt and main_thread.ident:
                signal.pthread_kill(main_thread.ident, signal.SIGURG)

    is_expired = threading.Event()
    timer = threading.Timer(timeout, handle_timeout)
    try:
        with contextlib.ExitStack() as stack:
            if can_interrupt:  # SIGURG is ignored by default, so a late one is harmless
                previous_handler = signal.signal(signal.SIGURG, raise_interrupt)
                stack.callback(signal.signal, signal.SIGURG, previous_handler or signal.SIG_DFL)
            stack.callback(timer.cancel)
            timer.start()
            yield
    except _Interrupt:
        raise TimeoutError(f"still waiting after {timeout:.0f} s") from None
