"""Inspect the columns that match no field.

A column that may determine the order of rows or the ends of episodes is either used, or reported in
an error that asks for `data_columns`.
"""

import re
import warnings

import numpy as np
import pandas as pd

from acritic.datasets.boundaries import Boundaries, is_regular
from acritic.datasets.columns import Field
from acritic.datasets.matching import DATE, STEP, TIME, Location
from acritic.datasets.numeric import try_parse_numbers
from acritic.datasets.ordering import MAJORITY
from acritic.datasets.rows import Rows
from acritic.datasets.tables import DataTable, format_names, to_text
from acritic.datasets.timestamps import has_timestamps, is_time_of_day
from acritic.errors import AcriticError

SAMPLE_ROW_COUNT = 2_000
MIN_MONOTONIC_ROW_COUNT = 10  # fewer values may be monotonic by chance
MIN_UNIX_TIME = 1e9
MAX_STATUS_COUNT = 10  # distinct values in a column that gives the reason for an episode's end
JUMP_RATIO = 5  # a change of observation this many times the mean suggests a reset
# Each pattern is searched for in the words of a column's name.
_COUNTER_NAME = re.compile(
    r"^t?$|time|stamp|step|\b(date|epoch|elapsed|index|idx|unnamed|row|sample|frame|tick|seq"
    r"|sequence|iter|iteration|day|hour|minute|second|sec|ts|zeit)s?\b"
)
_END_FLAG_NAME = re.compile(
    r"done|termin|trunc|time ?out|time limit|episode|\b(end|ended|last|first|final|finished|over"
    r"|reset|restart|start|discount|continue|mask|step type)s?\b"
)
_END_STATUS = r"(?i)^(?:terminated|terminal|truncated)$"  # a cell's value
_IDENTIFIER_NAME = re.compile(
    r"\b(episode|ep|eps|traj|trajectory|rollout|run|trial|batch|lot|session|experiment|seed|unit"
    r"|env|agent|worker|machine|device|asset|line|plant|site|game|trip|flight|patient|scenario"
    r"|simulation)s?( (id|uuid|idx|index|no|nr|num|number|name))?$"
)


def locate_order_columns(
    table: DataTable, locations: dict[Field, Location], unmatched: list[int], has_next_obs: bool
) -> dict[Field, Location]:
    """Return `locations` with the columns that show the time or the step, whatever their names."""
    locations = dict(locations)
    for field in DATE, TIME, Field("unit"), Field("episode"):
        for index in locations[field].indices if field in locations else ():
            if not isinstance(table.columns[index], pd.Series):
                raise AcriticError(
                    f"In {table.name}, {table.header[index]} must have one value for each step."
                )
    dates = locations.pop(DATE, Location(())).indices
    named = [*dates, *locations.pop(TIME, Location(())).indices]
    candidates = [
        index for index in _select_scalars(table, unmatched) if _has_several_values(table, index)
    ]
    inferred = [index for index in candidates if has_timestamps(table.columns[index])]
    indices = _select_time_columns(table, named, inferred)
    if indices and (indices != dates or _has_several_values(table, dates[0])):
        locations[TIME] = Location(indices)
    elif STEP not in locations and not has_next_obs:
        locations |= _locate_counter(table, candidates)
    return locations


def check_unused_columns(
    table: DataTable, unused: list[int], rows: Rows, boundaries: Boundaries, has_terminated: bool
) -> None:
    """Raise if a column at an index in `unused` may mark episode ends or identify episodes."""
    before = rows.table_index[:-1][boundaries.is_linked]
    after = rows.table_index[1:][boundaries.is_linked]
    for index in _select_scalars(table, unused):
        column, name = table.columns[index], table.header[index]
        if len(column) != len(rows.obs):
            continue
        words = _split_words(name)
        is_flag_name = _END_FLAG_NAME.search(words)
        if (is_flag_name or not has_terminated) and (is_marked := _read_flag(column)) is not None:
            if not is_flag_name:
                warnings.warn(
                    f"{table.name} has no column terminated, and its Boolean column {name!r} is "
                    "unused. List that in data_columns under 'terminated' or 'ignore'.",
                    stacklevel=1,
                )
            elif not has_terminated or (is_marked[before].any() and is_marked[after].any()):
                raise _make_unused_column_error(
                    table, index, "mark episode ends", "terminated", "truncated"
                )
        elif not has_terminated and _is_end_status(column, bool(is_flag_name)):
            raise AcriticError(
                f"{table.name} has no column terminated, and its column {name!r} may mark episode "
                "ends. If it does, add the Boolean columns terminated and truncated. If not, pass "
                f"data_columns={ {'ignore': [name]} }."
            )
        if _IDENTIFIER_NAME.search(words):
            codes, labels = pd.factorize(to_text(column))
            if len(labels) <= len(codes) / 2 and (codes[before] != codes[after]).any():
                raise _make_unused_column_error(
                    table, index, "identify episodes or units", "episode", "unit"
                )
        elif rows.next_obs is None and _is_interleaved_identifier(column, rows):
            raise _make_unused_column_error(table, index, "identify interleaved units", "unit")
        elif rows.next_obs is None and _is_episode_identifier(column, rows, boundaries):
            raise _make_unused_column_error(table, index, "identify episodes", "episode")


def _make_unused_column_error(
    table: DataTable, index: int, purpose: str, *keys: str
) -> AcriticError:
    name = table.header[index]
    options = " or ".join(f"data_columns={ {key: name} }" for key in keys)
    examples = format_names(list(to_text(table.columns[index]).unique()[:3]))
    return AcriticError(
        f"{table.name} has the column {name!r} ({examples}), which may {purpose}. If it does, pass "
        f"{options}. If not, pass data_columns={ {'ignore': [name]} }."
    )


def _select_scalars(table: DataTable, indices: list[int]) -> list[int]:
    """Leave out containers, and the `info` columns of a recording."""
    return [
        index
        for index in indices
        if isinstance(table.columns[index], pd.Series)
        and not re.match(r"infos?[./]", table.header[index])
    ]


def _has_several_values(table: DataTable, index: int) -> bool:
    column = table.columns[index]
    return to_text(column.head(10)).nunique() > 1 or to_text(column).nunique() > 1


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _select_time_columns(
    table: DataTable, named: list[int], inferred: list[int]
) -> tuple[int, ...]:
    """Return one time column, or a date column and a time-of-day column."""
    clocks = [index for index in named + inferred if is_time_of_day(table.columns[index])]
    dates = [index for index in named + inferred if _is_date_only(table.columns[index])]
    if clocks and dates and set(named) <= {dates[0], clocks[0]}:
        return dates[0], clocks[0]
    if len(named) > 1:
        fraction = try_parse_numbers(table.columns[named[-1]])
        is_serial_date = try_parse_numbers(table.columns[named[0]].head(1)) is not None
        if is_serial_date and fraction is not None and fraction.max() < 1:
            return tuple(named)  # a spreadsheet's day number and fraction of a day
        return (named[-1],)
    precise = [index for index in inferred if index not in dates]
    if named and not (named[0] in dates and precise):
        return tuple(named)
    if len(candidates := precise or inferred) > 1:
        names = [table.header[index] for index in candidates]
        raise AcriticError(
            f"{table.name} has several time columns: {format_names(names)}. Choose one, as in "
            f"data_columns={ {'time': names[0]} }."
        )
    return tuple(candidates)


def _is_date_only(column: pd.Series) -> bool:
    if column.dtype.kind == "M":
        return bool((column == column.dt.normalize()).all())
    times = to_text(column.head(SAMPLE_ROW_COUNT)).str.extract(r"(\d:\d\d.*)")[0]
    is_compact = to_text(column.head(1)).str.contains(r"^(?:19|20)\d{6}$").all()
    return times.nunique() <= 1 and bool(is_compact or has_timestamps(column))


def _locate_counter(table: DataTable, candidates: list[int]) -> dict[Field, Location]:
    """Use an evenly spaced numeric column if it ascends. Raise if it implies another row order."""
    unordered = []
    for index in candidates:
        is_counter_name = _COUNTER_NAME.search(_split_words(table.header[index]))
        column = table.columns[index]
        values = try_parse_numbers(column if is_counter_name else column.head(SAMPLE_ROW_COUNT))
        if values is None and _is_descending_label(column):
            unordered.append(index)
        if values is None or not np.isfinite(values).all():
            continue
        spacings = np.diff(np.unique(values))
        if len(spacings) < 2 or not _is_mostly(spacings, spacing := np.median(spacings)):
            may_be_time = is_counter_name or values.min() >= MIN_UNIX_TIME
            if may_be_time and _is_descending(pd.Series(values)):
                unordered.append(index)
            continue
        if is_counter_name and _is_mostly(np.diff(values), spacing):
            is_step = spacing == 1 and (spacings % 1 == 0).all()
            return {STEP if is_step else TIME: Location((index,))}
        is_unique = len(spacings) + 1 == len(values)
        may_be_counter = is_unique and (is_counter_name or _is_ascending_with_gaps(column, spacing))
        if may_be_counter or _is_mostly(-np.diff(values), spacing):
            unordered.append(index)
    if unordered:
        raise _make_unused_column_error(table, unordered[0], "give the order of the rows", "time")
    return {}


def _is_descending(values: pd.Series) -> bool:
    is_long_enough = len(values) >= MIN_MONOTONIC_ROW_COUNT
    return is_long_enough and values.is_monotonic_decreasing and values.is_unique


def _is_descending_label(column: pd.Series) -> bool:
    """Whether `column` is numbered text in descending order, such as 2026-W52, 2026-W51."""
    text = to_text(column.head(SAMPLE_ROW_COUNT))
    return _is_descending(text) and bool(text.str.contains(r"\d").all())


def _is_ascending_with_gaps(column: pd.Series, spacing: float) -> bool:
    """Whether `column` rises by `spacing` in each row, except for a few larger increments."""
    values = try_parse_numbers(column)
    if values is None or len(values) < MIN_MONOTONIC_ROW_COUNT:
        return False
    increments = np.diff(values)
    is_gap = ~is_regular(increments, spacing)
    is_constant_rate = np.isclose(increments, spacing, rtol=0.05).mean() > MAJORITY
    return bool(is_constant_rate and is_gap.any() and (increments[is_gap] > spacing).all())


def _is_mostly(increments: np.ndarray, expected: float) -> bool:
    return bool(is_regular(increments, expected).mean() > 0.5)


def _read_flag(column: pd.Series) -> np.ndarray | None:
    """Mark the rows that have the rarer value, if `column` is a Boolean that varies."""
    if to_text(column.head(SAMPLE_ROW_COUNT)).nunique() > 5:
        return None
    values = try_parse_numbers(column)
    if values is None or np.unique(values := np.nan_to_num(values)).tolist() != [0, 1]:
        return None
    return values == (1 if values.mean() <= 0.5 else 0)


def _is_end_status(column: pd.Series, is_flag_name: bool) -> bool:
    """Whether `column` has one usual value, and its name or its other values denote an end."""
    if to_text(column.head(SAMPLE_ROW_COUNT)).nunique() > MAX_STATUS_COUNT:
        return False
    shares = to_text(column).value_counts(normalize=True)
    if not 1 < len(shares) <= MAX_STATUS_COUNT or shares.iloc[0] <= MAJORITY:
        return False
    return is_flag_name or bool(shares.index[1:].str.contains(_END_STATUS).any())


def _is_episode_identifier(column: pd.Series, rows: Rows, boundaries: Boundaries) -> bool:
    """Whether each value of `column` fills one range of rows, at whose end observations jump."""
    if rows.obs.dtype == np.uint8:  # images
        return False
    if to_text(sample := column.head(SAMPLE_ROW_COUNT)).nunique() > len(sample) / 3:
        return False
    values = column if column.dtype.kind in "biuf" else to_text(column)  # formatting is slow
    codes, labels = pd.factorize(values.iloc[rows.table_index], use_na_sentinel=False)
    is_label_change = np.diff(codes) != 0
    between = np.flatnonzero(is_label_change & boundaries.is_linked)
    within = np.flatnonzero(~is_label_change & boundaries.is_linked)
    if is_label_change.sum() != len(labels) - 1 or min(len(between), len(within)) < 2:
        return False
    change_between, change_within = (
        np.abs(rows.obs[indices + 1] - rows.obs[indices]).mean(0)
        for indices in (between, within[:: len(within) // SAMPLE_ROW_COUNT + 1])
    )
    # A feature that is constant within each range is a setting, which may change in an episode.
    return bool(((change_between > JUMP_RATIO * change_within) & (change_within > 0)).any())


def _is_interleaved_identifier(column: pd.Series, rows: Rows) -> bool:
    """Whether `column` alternates, and the observations change far less within each value."""
    if rows.obs.dtype == np.uint8:  # images
        return False
    codes, labels = pd.factorize(to_text(column.iloc[rows.table_index[:SAMPLE_ROW_COUNT]]))
    if not 1 < len(labels) <= len(codes) / 3 or (np.diff(codes) != 0).mean() < MAJORITY:
        return False
    order = np.argsort(codes, kind="stable")
    strides = np.diff(order)[np.diff(codes[order]) == 0]
    if (np.diff(strides) == 0).mean() < MAJORITY:
        return False
    obs = rows.obs[: len(codes)]
    change_within = np.abs(np.diff(obs[order], axis=0))[np.diff(codes[order]) == 0].mean()
    return bool(change_within < np.abs(np.diff(obs, axis=0)).mean() / 2)
