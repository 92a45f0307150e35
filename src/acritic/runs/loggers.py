"""The `Logger` protocol, and the loggers that write CSV and TensorBoard files."""

import contextlib
import csv
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from acritic.errors import AcriticError, import_extra
from acritic.runs.directory import METRICS_FILE, TENSORBOARD_DIRECTORY
from acritic.runs.metrics import MAX_LOG_BYTES, MetricsRow, list_column_names
from acritic.storage import files
from acritic.storage.csv_header import format_csv_header


class Logger(Protocol):
    """A destination for the rows of metrics that a run logs.

    The trainer calls `replace_rows` before it trains, `append_row` for each new row,
    `replace_rows` again when the run ends, and finally `close`. A logger must not modify the rows.
    It need not be durable, because the checkpoint stores every row too.
    """

    def replace_rows(self, rows: Sequence[MetricsRow]) -> None:
        """Make `rows` the complete log, in place of anything that was logged before.

        Args:
            rows: Every row so far, in order of step. It is empty when a new run starts. When a run
                resumes, it holds the checkpoint's rows, so later rows from the earlier process are
                obsolete. The last row may have gained an evaluation since it was appended.
        """

    def append_row(self, row: MetricsRow) -> None:
        """Log `row`, whose step is above all earlier ones. It may have new keys or omit some."""

    def close(self) -> None:
        """Flush and release any resources. It is also called if training fails or never starts."""


def create_loggers(run_directory: Path, tensorboard: bool) -> list[Logger]:
    """Return a `CsvLogger` for `run_directory`, and a `TensorBoardLogger` if `tensorboard`."""
    loggers: list[Logger] = [CsvLogger(run_directory / METRICS_FILE)]
    if tensorboard:
        loggers.append(TensorBoardLogger(run_directory / TENSORBOARD_DIRECTORY))
    return loggers


class CsvLogger(Logger):
    """Writes the rows to the CSV file `path`.

    While another program locks the file, writes give a warning instead of an error. The first
    write that succeeds afterwards includes the rows that were missed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: list[MetricsRow] = []
        self._header: list[str] = []  # the file's columns; empty while the file is out of date

    def replace_rows(self, rows: Sequence[MetricsRow]) -> None:
        self._rows = list(rows)
        self._rewrite_file()

    def append_row(self, row: MetricsRow) -> None:
        self._rows.append(row)
        if set(row) <= set(self._header):
            with (
                contextlib.suppress(files.WriteDeniedError),
                files.guard_write(self.path),
                self.path.open("a", newline="", encoding="utf-8") as file,
            ):
                csv.DictWriter(file, self._header, lineterminator="\n").writerow(row)
                return
        self._rewrite_file()  # `row` has a new column, or appending was denied

    def close(self) -> None:
        """Do nothing, because the file is closed after each write."""

    def _rewrite_file(self) -> None:
        self._header = []
        header = list_column_names(self._rows)
        with files.warn_if_write_denied():
            with (
                files.write_atomically(self.path, durable=False) as temporary_path,
                temporary_path.open("w", newline="", encoding="utf-8") as file,
            ):
                file.write(format_csv_header(header))
                csv.DictWriter(file, header, lineterminator="\n").writerows(self._rows)
            self._header = header


class TensorBoardLogger(Logger):
    """Writes each column of the rows as a scalar, to a TensorBoard event file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._writer: Any = None

    @staticmethod
    def import_backend() -> ModuleType:
        """Return the module tensorboardX, or raise an `AcriticError` on how to install it."""
        return import_extra("tensorboardX", "tensorboard", "Logging to TensorBoard")

    def replace_rows(self, rows: Sequence[MetricsRow]) -> None:
        """Start a new event file, in which `rows` keep the wall times that they were logged at."""
        self.close()
        with files.guard_write(self.directory):
            if self.directory.is_symlink():
                self.directory.unlink()
            wall_times = dict(self._read_wall_times())
            shutil.rmtree(self.directory, ignore_errors=True)
            log_directory = str(self.directory.absolute())
            self._writer = self.import_backend().SummaryWriter(log_directory, flush_secs=5)
        for row in rows:
            self._write_scalars(row, wall_times.get(int(row["step"])))

    def append_row(self, row: MetricsRow) -> None:
        self._write_scalars(row, wall_time=None)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write_scalars(self, row: MetricsRow, wall_time: float | None) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"], wall_time)

    def _read_wall_times(self) -> Iterator[tuple[int, float]]:
        """Yield the step and wall time of each stored event, up to a file's first damaged one."""
        from google.protobuf.message import DecodeError
        from tensorboardX.proto.event_pb2 import Event

        for path in self.directory.glob("events.*"):
            with contextlib.suppress(AcriticError, DecodeError):
                files.check_size(path, MAX_LOG_BYTES)
                data = memoryview(path.read_bytes())
                # A TFRecord is an 8-byte length, a 4-byte CRC, the event and another 4-byte CRC.
                while data:
                    event_end = 12 + int.from_bytes(data[:8], "little")
                    event = Event.FromString(bytes(data[12:event_end]))
                    data = data[event_end + 4 :]
                    yield event.step, event.wall_time
