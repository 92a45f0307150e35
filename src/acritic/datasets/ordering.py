"""Put a table's rows in chronological order, one episode after another.

Sorting is not always right: a clock can restart in each episode, or repeat an hour when daylight
saving time ends. So rows that are mostly in order are sorted only if that links more of them.
"""

import numpy as np
import pandas as pd

from acritic.datasets.boundaries import Boundaries, find_boundaries, get_order_key
from acritic.datasets.rows import Rows
from acritic.datasets.tables import DataTable

MAJORITY = 0.75
_NEWEST_FIRST_ADVICE = (
    "so the rows may be newest first. Add a column step or time, or sort the rows oldest first"
)
_UNIT_ADVICE = (
    "If several units or episodes are mixed, name their column in data_columns['unit']. "
    "Otherwise add a column step that counts the rows of each episode, or list the column in "
    "data_columns['ignore'] if the rows are in order"
)


def order_rows(table: DataTable, rows: Rows) -> tuple[Rows, Boundaries]:
    """Return `rows` in order, with their boundaries. Raise if the order can't be determined."""
    if get_order_key(rows) is None and rows.next_obs is None:
        return _order_without_key(table, rows)
    candidates = [_group_by_episode(rows), _group_by_episode(rows.select_rows(np.s_[::-1]))]
    ordered, boundaries = max(
        ((each, find_boundaries(each)) for each in candidates),
        key=lambda pair: pair[1].is_linked.sum(),
    )
    key = get_order_key(ordered)
    if key is not None and boundaries.is_gap.any():
        is_ascending = np.diff(key)[~boundaries.is_episode_end] >= 0
        is_shuffled = is_ascending.mean() < MAJORITY
        sorted_rows = _sort_rows(rows)
        sorted_boundaries = find_boundaries(
            sorted_rows, None if is_shuffled else boundaries.interval
        )
        has_more_links = sorted_boundaries.is_linked.sum() > boundaries.is_linked.sum()
        if has_more_links or (is_shuffled and rows.next_obs is None):
            ordered, boundaries = sorted_rows, sorted_boundaries
    if rows.next_obs is None:
        _check_order(table, ordered, boundaries)
    return ordered, boundaries


def _group_by_episode(rows: Rows) -> Rows:
    if rows.episode is None:
        return rows
    codes, _ = pd.factorize(rows.episode)
    if (np.diff(codes) >= 0).all():
        return rows
    return rows.select_rows(np.argsort(codes, kind="stable"))


def _sort_rows(rows: Rows) -> Rows:
    """Sort by the episode's start time, its label, the time and the step."""
    keys = [key for key in (rows.step, rows.time) if key is not None]
    if rows.episode is not None:
        codes, _ = pd.factorize(rows.episode, sort=True)
        keys.append(codes)
        if rows.time is not None:
            keys.append(pd.Series(rows.time).groupby(codes).transform("min").to_numpy())
    return rows.select_rows(np.lexsort(keys))


def _order_without_key(table: DataTable, rows: Rows) -> tuple[Rows, Boundaries]:
    """Keep the table's order, but separate episodes that alternate in a fixed rotation."""
    if rows.episode is None:
        return rows, find_boundaries(rows)
    grouped = _group_by_episode(rows)
    is_label_change = rows.episode[1:] != rows.episode[:-1]
    if grouped is not rows and is_label_change.mean() > 1 / 3:
        strides = np.diff(grouped.table_index)[find_boundaries(grouped).is_linked]
        if len(strides) > 1 and (np.diff(strides) == 0).mean() < MAJORITY:
            raise table.make_row_error(
                int(is_label_change.argmax()) + 1,
                "episodes alternate irregularly from here on, so the rows may be shuffled. Add a "
                "column step or time, or sort the rows by episode, oldest first",
            )
        return grouped, find_boundaries(grouped)
    is_first, is_last = np.append(True, is_label_change), np.append(is_label_change, True)
    has_ended = (rows.terminated | rows.truncated) & ~(is_first & is_last)
    if has_ended.any() and is_first[has_ended].all():
        cause = f"an episode ends in its first row, {_NEWEST_FIRST_ADVICE}"
        raise table.make_row_error(int(has_ended.argmax()), cause)
    labels = rows.episode[is_first]
    if len(labels) > 2 and (labels[1:] < labels[:-1]).all() and not has_ended[is_last].any():
        cause = f"the episode identifiers descend, {_NEWEST_FIRST_ADVICE}"
        raise table.make_row_error(int(is_label_change.argmax()) + 1, cause)
    return rows, find_boundaries(rows)


def _check_order(table: DataTable, rows: Rows, boundaries: Boundaries) -> None:
    pair_count = np.sum(~boundaries.is_episode_end)
    if boundaries.is_repeat.sum() > max(1, (1 - MAJORITY) * pair_count):
        pair_index = boundaries.is_repeat.argmax()
        first, second = rows.table_index[pair_index : pair_index + 2]
        raise table.make_row_error(
            second,
            f"it has the same {'time' if rows.step is None else 'step'} as row "
            f"{table.row_numbers[first]:,}, and so do {boundaries.is_repeat.sum() - 1:,} other "
            f"pairs of rows, so their order is unknown. {_UNIT_ADVICE}",
        )
    if pair_count and not boundaries.is_linked.any() and rows.step is not None:
        pair_index = boundaries.is_gap.argmax()
        raise table.make_row_error(
            rows.table_index[pair_index + 1],
            f"its step is {rows.step[pair_index + 1]:g} after {rows.step[pair_index]:g}, and in no "
            "row does the step rise by 1 while any time rises. Pass a step with another increment "
            "as data_columns['time'], or list the wrong column in data_columns['ignore']",
        )
