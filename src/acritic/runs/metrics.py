"""The rows of metrics that a run logs: their schedule, their columns, and reading them back."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from acritic.storage import files
from acritic.storage.csv_header import unescape_column_name

MetricsRow = dict[str, float]
"""The metrics at one step, by column name. Every row has "step", and other keys may vary."""

MIN_ROW_COUNT = 40
MAX_ROW_STEPS = 2**20  # keeps the float32 sums between two rows accurate
FIRST_COLUMNS = ("step", "seconds", "episodes", "return", "length", "eval_return")
MAX_LOG_BYTES = 2**28


def compute_log_steps(total_steps: int, env_count: int) -> list[int]:
    """Return the steps at which a run logs a row, in increasing order.

    The steps are evenly spaced, and rounded down to multiples of `env_count`. A long run gets
    additional rows before the first of those, because it may be stopped early.
    """
    row_count = max(MIN_ROW_COUNT, math.ceil(total_steps / MAX_ROW_STEPS))
    steps = {total_steps * index // row_count for index in range(1, row_count + 1)}
    early_step = total_steps // row_count
    while (early_step := early_step // 2) >= 1000:
        steps |= {early_step, 3 * early_step}
    return sorted({step - step % env_count for step in steps} - {0})


def list_column_names(rows: Sequence[MetricsRow]) -> list[str]:
    """Return `FIRST_COLUMNS`, followed by every other key of `rows` in alphabetical order."""
    return [*FIRST_COLUMNS, *sorted({name for row in rows for name in row} - set(FIRST_COLUMNS))]


def to_columns(rows: Sequence[MetricsRow]) -> dict[str, np.ndarray]:
    """Return one array for each column of `rows`, with NaN where a row lacks that column."""
    return {
        name: np.array([row.get(name, math.nan) for row in rows])
        for name in list_column_names(rows)
    }


def read_metrics_csv(path: Path, last_step: int | None = None) -> list[MetricsRow]:
    """Return the rows of a `metrics.csv`, sorted by step.

    Args:
        path: The file to read.
        last_step: The final step of a run that has ended, which the file must reach. Without it,
            the run may still be writing, so a last line with no line ending is ignored.

    Raises:
        AcriticError: If the file is missing, too large, incomplete or can't be parsed.
    """
    files.check_size(path, MAX_LOG_BYTES)
    with files.guard_read(path), path.open(newline="", encoding="utf-8-sig") as file:
        lines = (line for line in file if last_step is not None or line[-1] in "\r\n")
        reader = csv.DictReader(lines)
        names = reader.fieldnames = [unescape_column_name(cell) for cell in reader.fieldnames or []]
        if any(names.count(name) != 1 for name in ("step", "seconds", "eval_return")):
            raise ValueError("its first line is not a comma-separated list of the column names")
        rows = [row for row in map(_parse_row, reader) if row]
        rows_by_step = {row["step"]: row for row in rows}
        if len(rows_by_step) < len(rows):
            raise ValueError("it has a step twice")
        if max(rows_by_step, default=0) < (last_step or 0):
            raise ValueError(f"it ends before step {last_step:,}")
        return [rows_by_step[step] for step in sorted(rows_by_step)]


def _parse_row(cells: dict[str, str]) -> MetricsRow:
    return {
        name: int(text) if name in ("step", "episodes") else float(text)
        for name, text in cells.items()
        if text
    }
