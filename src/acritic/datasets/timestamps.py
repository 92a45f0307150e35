"""Convert time columns to numbers. pandas parses the text, and ambiguous dates are rejected."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from acritic.datasets.numeric import parse_numbers, try_parse_numbers
from acritic.datasets.tables import DataTable, to_text

SECONDS_PER_DAY = 86_400
SAMPLE_SIZE = 50
_TIMESTAMP = r"\d:\d\d|\d[-/.]\w+[-/.]\d|\d{8}[T _]\d{4}|[A-Za-z]{3}.* \d{4}$"
_TIME_OF_DAY = r"\d+:\d\d(?:[:.,]\d+)*(?: ?[AaPp]\.?[Mm]\.?)?"
_DURATION = r"^(?:\d+ days?,? )?\d+:\d\d:\d\d(?:\.\d+)?$"
_NUMERIC_DATE = re.compile(r"(?:^|\s)(\d\d?)([-/.])(\d\d?)[-/.](\d\d+)")


def has_timestamps(column: pd.Series) -> bool:
    """Return whether most of `column` is dates or times of day."""
    sample = to_text(column.iloc[:: len(column) // SAMPLE_SIZE + 1])
    if not len(sample) or sample.str.contains(_TIMESTAMP).mean() <= 0.5:
        return False
    return column.dtype.kind in "mM" or np.isfinite(_parse_text(sample)).mean() > 0.5


def is_time_of_day(column: pd.Series) -> bool:
    """Return whether `column` starts with a time of day that has no date."""
    return bool(to_text(column.head(1)).str.contains(f"^(?:0 days )?{_TIME_OF_DAY}$").all())


def parse_time(table: DataTable, indices: Sequence[int], time_format: str | None) -> np.ndarray:
    """Return each row's time, from one column or from a date column and a time-of-day column.

    Args:
        table: The table to read.
        indices: The indices of the columns, whose times are summed.
        time_format: The strptime format of the first column, or None to let pandas infer it.

    Returns:
        Seconds for timestamps. Numbers keep their unit, because only intervals are compared.

    Raises:
        AcriticError: A cell can't be parsed, or the order of day and month is ambiguous.
    """
    total = np.zeros(len(table.columns[indices[0]]))
    for index in indices:
        times = _parse_column(table, index, time_format if index == indices[0] else None)
        if not np.isfinite(times).all():
            row_index = int(np.isfinite(times).argmin())
            value = to_text(table.columns[index]).iloc[row_index]
            raise table.make_row_error(
                row_index,
                f"its time can't be read ({table.header[index]} is {value!r:.40}). Write it as "
                "2026-12-31 23:59:59 or in seconds, or give its strptime format in "
                "data_columns['time_format']",
            )
        total += times
    if len(indices) == 1 and is_time_of_day(table.columns[indices[0]]):
        unwrapped = np.unwrap(total, period=SECONDS_PER_DAY)
        if (np.diff(unwrapped) >= 0).all() or (np.diff(unwrapped) <= 0).all():
            return unwrapped  # continuous across midnight
    return total


def _parse_column(table: DataTable, index: int, time_format: str | None) -> np.ndarray:
    column = table.columns[index]
    if column.dtype.kind in "mM":
        return _to_seconds(column)
    if time_format is not None:
        return _parse_text(to_text(column), time_format)
    if try_parse_numbers(column.head(1)) is not None:
        compact_format = guess_datetime_format(to_text(column.head(1)).iloc[0]) or ""
        if compact_format.startswith("%Y%m%d"):
            times = _parse_text(to_text(column), compact_format)
            if not np.isnan(times).any():
                return times
        return parse_numbers(table, {index: None}, is_scale_free=True)[index]
    text = to_text(column)
    if all(cells.str.contains(_DURATION).all() for cells in (text.head(1), text)):
        codes, durations = pd.factorize(text)
        return _to_seconds(pd.to_timedelta(pd.Series(durations)))[codes]
    # pandas takes about 70 µs for a cell of unknown format, but a long file has few distinct dates
    # and few distinct times of day. So those are parsed separately, and once each.
    date_codes, dates = pd.factorize(text.str.replace(_TIME_OF_DAY, "00:00", n=1, regex=True))
    matches = pc.extract_regex(pa.array(text), f"(?P<time>{_TIME_OF_DAY})")
    time_codes, times_of_day = pd.factorize(pc.struct_field(matches, 0).fill_null("").to_pandas())
    is_day_first = _is_day_first(table, index, pd.Series(dates), date_codes)
    midnights = _parse_text(pd.Series(dates), is_day_first=is_day_first)
    return midnights[date_codes] + _parse_text("1970-01-01 " + pd.Series(times_of_day))[time_codes]


def _is_day_first(table: DataTable, index: int, dates: pd.Series, codes: np.ndarray) -> bool:
    """Return whether numeric `dates` have the day first. `codes` indexes them for each row.

    pandas would guess for each cell separately. This raises if a guess could change an interval.
    """
    parts = dates.str.extract(_NUMERIC_DATE.pattern).dropna().drop_duplicates()
    is_day_first, is_month_first = ((parts[group].astype(int) > 12).any() for group in (0, 2))
    if is_day_first != is_month_first:
        return bool(is_day_first)
    if len(parts) < 2 or (not is_month_first and (parts[1] == ".").all()):
        return bool((parts[1] == ".").any())
    _, separator, _, year = parts.iloc[1]
    example = separator.join(["%d", "%m", "%y" if len(year) == 2 else "%Y"]) + " %H:%M"
    row_index = int(np.argmax(codes == parts.index[1]))
    raise table.make_row_error(
        row_index,
        f"the order of day and month is ambiguous ({table.header[index]} is "
        f"{table.columns[index].iloc[row_index]!r}). Write dates as 2026-12-31, or give the "
        f"strptime format of the whole cell, such as data_columns={ {'time_format': example} } "
        f"for {pd.Timestamp('2026-12-31 23:59').strftime(example)}",
    )


def _parse_text(
    text: pd.Series, time_format: str = "mixed", is_day_first: bool = False
) -> np.ndarray:
    """Return seconds since 1970, or NaN for a cell that pandas can't parse."""
    if time_format == "mixed":  # pandas rejects zone names such as CET, so read those as local
        text = text.str.replace(r" [A-Z]{2,3}T$", "", regex=True)
    with warnings.catch_warnings(action="ignore"):
        return _to_seconds(
            pd.to_datetime(
                text, format=time_format, dayfirst=is_day_first, utc=True, errors="coerce"
            )
        )


def _to_seconds(times: pd.Series) -> np.ndarray:
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True, cache=False) - pd.Timestamp(0, unit="s", tz="UTC")
    return times.dt.total_seconds().to_numpy(float, copy=True, na_value=np.nan)
