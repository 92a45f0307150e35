"""The named columns of one dataset source, before they are interpreted."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from acritic.errors import AcriticError

TEXT_DTYPE = pd.StringDtype("pyarrow")
MAX_LISTED_NAMES = 12


@dataclasses.dataclass(frozen=True)
class DataTable:
    """One file, sheet or object of a dataset. `name` identifies it in error messages."""

    name: str
    header: list[str]
    columns: list[Any]  # a Series of scalars; or an array, mapping or tuple that holds a field
    row_numbers: np.ndarray  # as the user's own tool shows them
    delimiter: str | None = None
    skipped_rows: tuple[int, ...] = ()  # the numbers of unit rows and footer rows

    @classmethod
    def from_header(cls, name: str, header: list[str]) -> Self:
        """Return a table without rows, which is enough to match its columns to fields."""
        return cls(name, header, [pd.Series()] * len(header), np.arange(0))

    def make_row_error(self, row_index: int, cause: str) -> AcriticError:
        """Report `cause`, with the row's number as the user sees it."""
        return AcriticError(f"{self.name}, row {self.row_numbers[row_index]:,}: {cause}.")

    def make_cell_error(self, row_index: int, column_index: int, expected: str) -> AcriticError:
        """Report that a cell is not `expected`, such as "a number"."""
        value = to_text(self.columns[column_index].iloc[[row_index]]).iloc[0]
        problem = f"is {value!r:.40}, not {expected}" if value else "is empty"
        return self.make_row_error(
            row_index, f"{self.header[column_index]} {problem}. Correct the cell or delete the row"
        )


def to_text(column: pd.Series) -> pd.Series:
    """Convert cells to strings without surrounding spaces or quotes; a missing cell is empty."""
    return column.astype(TEXT_DTYPE).fillna("").str.strip(' \t\r\n\xa0"')


def format_names(names: Sequence[str]) -> str:
    """Quote and join the first `MAX_LISTED_NAMES` of `names` for a message."""
    listed = [f"{name!r:.40}" for name in names[:MAX_LISTED_NAMES]]
    if len(names) > MAX_LISTED_NAMES:
        listed.append(f"and {len(names) - MAX_LISTED_NAMES:,} more")
    return ", ".join(listed) or "none"
