"""Defer SIGINT and SIGTERM until the training loop reaches a point where it can save."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def defer_signals(consume_signal: Callable[[], bool] | None = None) -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM instead of handling them. A second SIGINT interrupts at once.

    Only the main thread can set signal handlers, so on other threads nothing is recorded.

    Args:
        consume_signal: Called first for each signal, which is ignored if it returns true.

    Yields:
        The list to which the signal numbers are appended as they arrive.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: Any) -> None:
        if consume_signal and consume_signal():
            return
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
