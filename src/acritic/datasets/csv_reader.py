"""Read delimited text into a table of strings, without losing or shifting any row."""

import csv
import dataclasses
import io
import itertools
import statistics
from collections.abc import Iterator, Set

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from acritic.datasets import layout
from acritic.datasets.tables import TEXT_DTYPE, DataTable, to_text
from acritic.errors import AcriticError

ENCODINGS = ["utf_16", "utf_32", "ascii", "utf_8", "cp1252", "latin_1"]
DELIMITERS = "\t;,|"
PREFIX_SIZE = 2**22  # characters that are searched for the header


def read_csv(name: str, content: bytes, known_names: Set[str], header_only: bool) -> DataTable:
    """Parse `content`. With `header_only`, the table's columns are left empty."""
    # Letter statistics mislead on text that is mostly digits, so only validity is used: with a
    # sample of one byte, the first of ENCODINGS that decodes all of `content` is chosen.
    text = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=1, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    if text is None:
        raise AcriticError(f"{name} can't be decoded. Save it as CSV UTF-8, .xlsx or .parquet.")
    prefix = io.StringIO(str(text)[:PREFIX_SIZE], newline="")
    lines = list(itertools.islice(prefix, 2 * layout.MAX_PREAMBLE_ROWS))
    line_indices = range(min(len(lines), layout.MAX_PREAMBLE_ROWS))
    candidates = (next(_split_rows(lines, index), []) for index in line_indices)
    header_index = layout.find_header(candidates, known_names)
    first_rows = list(itertools.islice(_split_rows(lines, header_index), 50))
    if len(first_rows) < 2:
        raise AcriticError(
            f"{name} has no rows below a header. Give a header row, and then one row for each step."
        )
    header = [cell.strip() for cell in first_rows[0]]
    if header_only:
        return DataTable.from_header(name, header)

    delimiter = _sniff_delimiter(lines[header_index])
    named_width = max((index + 1 for index, cell in enumerate(header) if cell), default=1)
    width = max(named_width, statistics.mode([len(row) for row in first_rows[1:] if row] or [0]))
    offset = sum(map(len, lines[:header_index]))
    body, ragged_rows = _parse_rows(str(text)[offset:], delimiter, width, header_index + 1)
    if '"' in str(text):
        _check_quotes(name, body, delimiter, named_width)
    header = header[:width]
    table = layout.build_table(name, header, body, known_names)

    cell_counts = _find_misaligned_rows(body, ragged_rows, len(header), named_width)
    is_misaligned = np.isin(table.row_numbers, list(cell_counts))
    if is_misaligned.any():
        row_index = int(is_misaligned.argmax())
        raise table.make_row_error(
            row_index,
            f"it has {cell_counts[table.row_numbers[row_index]]} cells, but the header has "
            f"{len(header)}. Complete or delete the row, and quote any cell with {delimiter!r}",
        )
    return dataclasses.replace(table, delimiter=delimiter)


def _sniff_delimiter(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(DELIMITERS, key=line.count, reverse=True)
    try:
        return sniffer.sniff(line, DELIMITERS).delimiter
    except csv.Error:  # a single cell
        return ","


def _split_rows(lines: list[str], start: int) -> Iterator[list[str]]:
    """Yield the rows from `lines[start]` on, up to the first that `csv` can't parse."""
    try:
        delimiter = _sniff_delimiter(lines[start])
        yield from csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    except (csv.Error, IndexError):
        return


def _parse_rows(
    text: str, delimiter: str, width: int, header_number: int
) -> tuple[pd.DataFrame, dict[int, list[str]]]:
    """Return the rows below the header by row number, and those without `width` cells."""
    ragged_texts: dict[int, str] = {}

    def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged_texts[header_number + row.number - 1] = row.text
        return "skip"

    content = text.encode()
    labels = [str(index) for index in range(width)]
    block_size = min(len(content) + 1, 2**31 - 1)  # one block, as an open quote can span any length
    body = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=labels, use_threads=False, block_size=block_size),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=collect_ragged_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(labels, pa.large_string())),
    ).to_pandas(types_mapper=lambda _: TEXT_DTYPE)
    row_numbers = header_number + np.arange(len(body) + len(ragged_texts))
    body.index = row_numbers[~np.isin(row_numbers, list(ragged_texts))]
    ragged_rows = {
        number: next(csv.reader([row[:100_000]], delimiter=delimiter, skipinitialspace=True))
        for number, row in ragged_texts.items()
    }
    if ragged_rows:
        padded = [(row + [""] * width)[:width] for row in ragged_rows.values()]
        body = pd.concat([body, pd.DataFrame(padded, list(ragged_rows), labels, TEXT_DTYPE)])
    return body.sort_index().iloc[1:], ragged_rows


def _check_quotes(name: str, body: pd.DataFrame, delimiter: str, width: int) -> None:
    """Reject a quoted cell that has absorbed the rows after it."""
    absorbed_row = rf"(?s)[\r\n](?:.*?[{delimiter}]){{{min(width - 1, 100)}}}"
    for label in body:
        is_open = body[label].str.contains(absorbed_row).to_numpy(bool)
        if is_open.any():
            cell = body[label].iloc[is_open.argmax()].splitlines()[0]
            raise AcriticError(
                f"{name}, row {body.index[is_open.argmax()]:,}: the quotation mark before "
                f"{cell!r:.40} is not closed in that row. Close it or remove it."
            )


def _find_misaligned_rows(
    body: pd.DataFrame, ragged_rows: dict[int, list[str]], header_width: int, named_width: int
) -> dict[int, int]:
    """Return the cell count of each row whose cells may not be under their column names."""
    cell_counts: dict[int, int] = {}
    for label in body.columns[header_width:]:
        is_filled = (to_text(body[label]) != "").to_numpy(bool)
        cell_counts |= dict.fromkeys(body.index[is_filled], body.shape[1])
    if ragged_rows:
        # If the last column can be empty, a surplus delimiter may have shifted a value into it.
        can_hide_shift = (to_text(body.iloc[:, -1].drop(ragged_rows, errors="ignore")) == "").any()
        last_index = body.shape[1] - 1 if can_hide_shift else body.shape[1]
        for number, row in ragged_rows.items():
            if len(row) < named_width or (len(row) > body.shape[1] and any(row[last_index:])):
                cell_counts[number] = len(row)
    return cell_counts
