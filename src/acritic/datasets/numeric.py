"""Convert columns to numbers. An inconsistent or ambiguous decimal mark is rejected."""

import contextlib
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from acritic.datasets.tables import DataTable, to_text
from acritic.errors import AcriticError

BOOLEANS = {"1": "true|yes|on|wahr|vrai|verdadero", "0": "false|no|off|falsch|faux|falso"}
OTHER_MARK = {".": ",", ",": "."}
SPACE_LIKE_SEPARATORS = " '’"  # of thousands
_FITS_EITHER_MARK = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$|^[^.,]*$"


def parse_numbers(
    table: DataTable, limits: Mapping[int, float | None], is_scale_free: bool = False
) -> dict[int, np.ndarray]:
    """Convert the columns whose indices are the keys of `limits`, all with one decimal mark.

    A limit is the largest magnitude that the column's space allows, or None if it has no space.
    `is_scale_free` says that a common factor in all values, such as 1000, has no effect.
    """
    values, texts = {}, {}
    for index in limits:
        values[index], text = _split_column(table.columns[index])
        if len(text):
            texts[index] = text
    parsed = _parse_columns(texts, ".")
    if parsed is None:
        parsed = _parse_columns(texts, ",")
    if parsed is None:
        raise _make_number_error(table, texts)
    if decimal_mark := _resolve_ambiguity(table, texts, limits, is_scale_free):
        parsed = {
            index: _convert_with_mark(_normalise_text(texts[index]), decimal_mark)
            for index in texts
        }
    for index, text in texts.items():
        values[index][text.index] = parsed[index]
    return values


def try_parse_numbers(column: pd.Series) -> np.ndarray | None:
    """Convert an unused column for inspection, or return None if it is not numeric."""
    values, text = _split_column(column)
    if len(text):
        text = _normalise_text(text).replace("", "nan").str.replace(",", ".")
        if (parsed := _cast_to_float(text)) is None:
            return None
        values[text.index] = parsed
    return values


def _split_column(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return the cells that are numbers already, with NaN elsewhere, and the others as text."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan), column.iloc[:0]
    values = np.full(len(column), np.nan)
    if isinstance(column.dtype, pd.StringDtype):
        return values, to_text(column)
    is_number = np.array([isinstance(cell, numbers.Number | np.bool_) for cell in column], bool)
    values[is_number] = column.to_numpy(object)[is_number]
    return values, to_text(column[~is_number])


def _parse_columns(texts: Mapping[int, pd.Series], decimal_mark: str) -> dict[int, Any] | None:
    """Return the values of `texts`, or None unless all are numbers with `decimal_mark`."""
    parsed = {}
    for index, text in texts.items():
        values = None
        if decimal_mark == ".":
            values = _cast_to_float(text)
        elif not text.str.contains(".", regex=False).any():
            values = _cast_to_float(text.str.replace(",", "."))
        if values is None:
            if not all(_is_number(part, decimal_mark).all() for part in (text.head(10), text)):
                return None
            values = _convert_with_mark(_normalise_text(text), decimal_mark)
        parsed[index] = values
    return parsed


def _cast_to_float(text: pd.Series) -> np.ndarray | None:
    for arrow_type in pa.float64(), pa.bool_():
        with contextlib.suppress(pa.ArrowInvalid):
            pa.array(text.head(10)).cast(arrow_type)  # a failing cast of every row is slow
            return np.asarray(pa.array(text).cast(arrow_type), float)
    return None


def _is_number(text: pd.Series, decimal_mark: str) -> pd.Series:
    """Mark the valid numbers. One with thousands has one kind of separator, and no exponent."""
    fraction = f"(?:[{decimal_mark}][0-9]*)?"
    patterns = [f"(?:[0-9]+{fraction}|[{decimal_mark}][0-9]+)(?:e[-+]?[0-9]+)?", "nan|inf|infinity"]
    for separator in OTHER_MARK[decimal_mark] + SPACE_LIKE_SEPARATORS:
        patterns.append(f"[1-9][0-9]{{0,2}}(?:[{separator}][0-9]{{3}})+{fraction}")
    return _normalise_text(text).str.contains(f"(?i)^[-+]?(?:{'|'.join(patterns)})$")


def _normalise_text(text: pd.Series) -> pd.Series:
    """Replace Boolean words, typographic minus signs and no-break spaces."""
    if text.str.contains(r"[^-+0-9.,eE]").any():
        for digit, words in BOOLEANS.items():
            text = text.mask(text.str.contains(f"(?i)^(?:{words})$"), digit)
        text = text.str.replace("−", "-").str.replace("[\xa0\u202f\u2009]", " ", regex=True)
    return text


def _convert_with_mark(text: pd.Series, decimal_mark: str) -> np.ndarray | None:
    for separator in OTHER_MARK[decimal_mark] + SPACE_LIKE_SEPARATORS:
        text = text.str.replace(separator, "")
    return _cast_to_float(text.str.replace(decimal_mark, "."))


def _make_number_error(table: DataTable, texts: Mapping[int, pd.Series]) -> AcriticError:
    """Report the first invalid cell under the decimal mark that fits the most leading rows."""
    first_failures = []
    for mark in OTHER_MARK:
        is_valid = {index: _is_number(text, mark) for index, text in texts.items()}
        failures = [(each.idxmin(), index) for index, each in is_valid.items() if not each.all()]
        first_failures.append((*min(failures), mark))
    row_index, index, mark = max(first_failures)
    cell = texts[index].loc[[row_index]]
    if _is_number(cell, OTHER_MARK[mark]).all():
        return table.make_row_error(
            row_index,
            f"numbers have both points and commas as decimal marks ({table.header[index]} is "
            f"{cell.iloc[0]!r}). Save them all with one",
        )
    return table.make_cell_error(row_index, index, "a number")


def _resolve_ambiguity(
    table: DataTable,
    texts: Mapping[int, pd.Series],
    limits: Mapping[int, float | None],
    is_scale_free: bool,
) -> str | None:
    """Return the decimal mark if every mark could also separate thousands, as in `1,450`."""
    for row_limit in 10, None:
        for text in texts.values():
            if not _normalise_text(text.iloc[:row_limit]).str.contains(_FITS_EITHER_MARK).all():
                return None
    marked = {index: text[text.str.contains("[.,]")] for index, text in texts.items()}
    marked = {index: _normalise_text(text) for index, text in marked.items() if len(text)}
    if not marked:
        return None
    index = min(marked, key=lambda index: marked[index].index[0])
    row_index, cell = marked[index].index[0], marked[index].iloc[0]
    mark = cell[-4]
    cause = f"{mark!r} may mark thousands or decimals ({table.header[index]} is {cell!r})"
    if all(text.str.contains(mark, regex=False).all() for text in marked.values()):
        for each, text in marked.items():
            if np.abs(_convert_with_mark(text, OTHER_MARK[mark])).max() > (limits[each] or np.inf):
                return mark
        is_fixed_precision = all(len(text) == len(texts[each]) for each, text in marked.items())
        if is_fixed_precision and is_scale_free:
            return mark
        has_trailing_zero = any(text.str.endswith("0").any() for text in marked.values())
        if (table.delimiter, mark) == (",", ".") and (is_fixed_precision or not has_trailing_zero):
            return mark  # standard CSV
        is_in_space = any(limits[each] is not None for each in marked)
        if (table.delimiter, mark) == (";", ",") and is_fixed_precision and not is_in_space:
            warnings.warn(f"{table.name}: {cause}. It is read as a decimal mark.", stacklevel=1)
            return mark
    raise table.make_row_error(
        row_index,
        f"{cause}, so the value is ambiguous. Save numbers without thousands separators, or with "
        "other than three decimals",
    )
