"""Locate the data in a sheet that also has a title, unit rows, blank rows or a footer."""

import re
from collections.abc import Iterable, Sequence, Set

import numpy as np
import pandas as pd

from acritic.datasets.matching import get_name_variants
from acritic.datasets.tables import DataTable, to_text
from acritic.errors import AcriticError

MAX_PREAMBLE_ROWS = 200  # above the header
MAX_ANNOTATION_ROWS = 20  # between the header and the data, and below the data
MIN_FIELD_COUNT = 3  # the observation, the action and the reward
_DATA_CELL = re.compile(r"[-+−]?[.,]?\d[\d.,:/\seETZ+-]*|\d.*\d:\d\d.*")
_SUMMARY_LABEL = re.compile(
    r"(grand )?(totals?|sum|summe|gesamt|mean|average|avg|median|std ?(dev)?|(min|max)(imum)?"
    r"|(row |record )?count|rows|records)\W*",
    re.IGNORECASE,
)


def find_header(rows: Iterable[Sequence[str]], known_names: Set[str]) -> int:
    """Return the index of the first row with the most `known_names`, else the most cells."""
    best_index, best_score = 0, (0, 0)
    for index, row in enumerate(rows):
        match_count = count_known_names(row, known_names)
        score = match_count, 0 if match_count else sum(map(bool, row))
        if score > best_score:
            best_index, best_score = index, score
        elif best_score[0] >= MIN_FIELD_COUNT and index > best_index + MAX_ANNOTATION_ROWS:
            break
    return best_index


def build_table(
    name: str, header: list[str], body: pd.DataFrame, known_names: Set[str]
) -> DataTable:
    """Drop the blank, unit and footer rows of `body`, whose index holds the row numbers."""
    blank_rows = body
    for label in body:
        blank_rows = blank_rows[(to_text(blank_rows[label]) == "").to_numpy(bool)]
    if len(blank_rows):
        body = body.drop(blank_rows.index)
    if body.empty:
        raise AcriticError(
            f"{name} has no rows below a header. Give a header row, and then one row for each step."
        )
    known = [index for index, cell in enumerate(header) if _is_known(cell, known_names)]
    start = _count_annotation_rows(body, known)
    stop = len(body) - _count_annotation_rows(body.iloc[start:].iloc[::-1], known)
    skipped_rows = (*body.index[:start], *body.index[stop:])
    body = body.iloc[start:stop]
    columns = [body[label].reset_index(drop=True).infer_objects() for label in body]
    return DataTable(name, header, columns[: len(header)], np.array(body.index), None, skipped_rows)


def count_known_names(row: Sequence[str], known_names: Set[str]) -> int:
    return sum(_is_known(cell, known_names) for cell in row)


def _is_known(cell: str, known_names: Set[str]) -> bool:
    return not known_names.isdisjoint(get_name_variants(cell))


def _count_annotation_rows(body: pd.DataFrame, known_columns: list[int]) -> int:
    """Count the leading rows that are summaries, or have no value in any of `known_columns`."""
    for row_index, row in enumerate(body.head(MAX_ANNOTATION_ROWS).to_numpy(object)):
        cells = [str(cell).strip(' "') for cell in row]
        is_summary = any(
            _SUMMARY_LABEL.fullmatch(cell) and (to_text(body.iloc[:, index]) == cell).sum() == 1
            for index, cell in [(index, cell) for index, cell in enumerate(cells) if cell][:1]
        )
        if not is_summary and any(_DATA_CELL.fullmatch(cells[index]) for index in known_columns):
            return row_index
    return 0
