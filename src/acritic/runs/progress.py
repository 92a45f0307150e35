"""Displaying a run's progress: as a bar on a terminal, in a notebook, or as plain lines."""

import datetime
import importlib
import math
import sys
import time
import warnings
from typing import Any, NamedTuple, TextIO

from acritic.utils.formatting import format_number

SPEED_DECAY_SECONDS = 30
# A shorter measurement may include collecting a rollout but not the update that follows it.
MIN_SPEED_SECONDS = 0.3
MAX_LINE_INTERVAL_SECONDS = 30


class ProgressStatus(NamedTuple):
    """A run's progress, which `str` formats as one line.

    Attributes:
        step: The number of environment steps so far.
        total: The number of steps at which the run ends.
        speed: Recent steps per second, or 0 while that is unknown.
        train_return: The latest mean return of training episodes, if any.
        eval_return: The mean return of the latest evaluation, if any.
    """

    step: int
    total: int
    speed: float
    train_return: float | None = None
    eval_return: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.step:,}/{self.total:,}"]
        for label, value in (("return", self.train_return), ("eval", self.eval_return)):
            if value is not None:
                parts.append(f"{label} {format_number(value)}")
        if self.speed:
            remaining = datetime.timedelta(seconds=math.ceil((self.total - self.step) / self.speed))
            parts += [f"{self.speed:,.0f} steps/s", f"{str(remaining).removeprefix('0:')} left"]
        return "  ".join(parts)


class SpeedEstimator:
    """An exponential moving average of steps per second.

    Attributes:
        speed: The estimate, or 0 while too little time has been measured.
    """

    def __init__(self) -> None:
        self.reset()

    def add(self, steps: int, seconds: float) -> None:
        """Record that `steps` more steps took `seconds`."""
        decay = math.exp(-seconds / SPEED_DECAY_SECONDS)
        self._steps: float = decay * self._steps + steps
        self._seconds: float = decay * self._seconds + seconds
        if self._seconds > MIN_SPEED_SECONDS:
            self.speed = self._steps / self._seconds

    def reset(self) -> None:
        """Discard every measurement so far."""
        self.speed = self._steps = self._seconds = 0.0


class Display:
    """The base class of progress displays. It shows only warnings, as `progress=False` does."""

    def show_message(self, text: str) -> None:
        """Show an informational message."""

    def show_warning(self, text: str) -> None:
        """Show a warning about the run."""
        warnings.warn(text, stacklevel=2)

    def update(self, status: ProgressStatus) -> None:
        """Show `status`. The trainer calls this about five times per second."""

    def is_stop_requested(self) -> bool:
        """Return True to stop the run as Ctrl-C would, but without raising an exception."""
        return False

    def close(self) -> None:
        """Stop showing progress. Messages and the summary may still follow."""

    def show_summary(self, text: str) -> None:
        """Show the summary of a run that has ended."""


class LineDisplay(Display):
    """Prints a line to standard error after each tenth of the run, and at least every 30 s.

    Args:
        summary_file: Where to print the summary. The default is standard error.
    """

    def __init__(self, summary_file: TextIO | None = None) -> None:
        self.summary_file = summary_file
        self._last_decile = 0
        self._last_line_time = time.monotonic()

    def show_message(self, text: str) -> None:
        _print_line(text, sys.stderr)

    def show_warning(self, text: str) -> None:
        self.show_message(text)

    def update(self, status: ProgressStatus) -> None:
        decile = 10 * status.step // status.total
        now = time.monotonic()
        if decile > self._last_decile or now > self._last_line_time + MAX_LINE_INTERVAL_SECONDS:
            self._last_decile = decile
            self._last_line_time = now
            self.show_message(str(status))

    def show_summary(self, text: str) -> None:
        _print_line(text, self.summary_file or sys.stderr)


class BarDisplay(LineDisplay):
    """Shows a progress bar on the terminal's standard error."""

    _bar: Any = None

    def update(self, status: ProgressStatus) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        if self._bar is None:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            console = Console(stderr=True)
            console.width -= 3  # leaves room for the terminal to echo "^C" without wrapping
            self._bar = Progress(BarColumn(None), text, console=console, auto_refresh=False)
            self._bar.start()
            self._bar.add_task("", total=status.total)
        (task_id,) = self._bar.task_ids
        self._bar.update(
            task_id,
            total=status.total,
            completed=status.step,
            description=str(status),
            refresh=True,
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


class NotebookDisplay(LineDisplay):
    """Shows one line in a Jupyter cell's output, and updates it in place."""

    _handle: Any = None

    def show_message(self, text: str) -> None:
        _print_line(text, sys.stdout)  # a notebook shows standard error in red

    def update(self, status: ProgressStatus) -> None:
        filled = 20 * status.step // status.total
        content = {"text/plain": f"{'█' * filled}{'░' * (20 - filled)} {status}"}
        if self._handle is None:
            display = importlib.import_module("IPython.display").display
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


def create_display(progress: bool | Display, summary_file: TextIO | None = None) -> Display:
    """Return the display for the `progress` argument of `train`.

    Args:
        progress: False shows only warnings, True selects a display that suits the notebook,
            terminal or log file, and a `Display` is returned unchanged.
        summary_file: Where to print the summary outside a notebook. The default is standard error.
    """
    if isinstance(progress, Display):
        return progress
    if not progress:
        return Display()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return NotebookDisplay(sys.stdout)
    return BarDisplay(summary_file) if sys.stderr.isatty() else LineDisplay(summary_file)


def _print_line(text: str, file: TextIO) -> None:
    """Print `text`, escaping what `file` can't encode, so that the user's stream is unchanged."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
