"""Build transitions from a dataset's tables."""

from typing import NamedTuple

import jax
import numpy as np

from acritic.datasets import matching, unmatched
from acritic.datasets.boundaries import Boundaries, find_boundaries, get_order_key
from acritic.datasets.columns import Field
from acritic.datasets.ordering import order_rows
from acritic.datasets.rows import Rows, encode_rows
from acritic.datasets.tables import DataTable, format_names
from acritic.errors import AcriticError
from acritic.transition import Transition


class OrderedTable(NamedTuple):
    table: DataTable
    rows: Rows
    boundaries: Boundaries
    unused_names: list[str]


def build_transitions(
    tables: list[DataTable], schema: matching.Schema
) -> tuple[Transition, str, bool]:
    """Return the transitions of `tables`, a summary for the user, and whether there are gaps."""
    parts = [_order_table(table, schema) for table in tables]
    _check_same_fields(parts)
    if parts[0].rows.time is not None:
        parts.sort(key=lambda part: part.rows.time[0])  # type: ignore[index]
    rows = jax.tree.map(lambda *arrays: np.concatenate(arrays), *(part.rows for part in parts))
    is_linked = [
        np.append(part.boundaries.is_linked, _is_continued(part, successor))
        for part, successor in zip(parts, [*parts[1:], None], strict=True)
    ]
    steps = _pair_rows(rows, ~np.concatenate(is_linked))
    name = tables[0].name if len(tables) == 1 else f"The dataset of {len(tables):,} tables"
    if len(steps.reward) < 2:
        raise AcriticError(
            f"{name} has under two whole steps to learn from. "
            "Give more consecutive rows of an episode, or add next_obs columns."
        )
    segments = _format_count(np.sum(steps.step == 0), "segment")
    summary = f"{name} has {len(steps.reward):,} steps in {segments}."
    has_gaps = any(part.boundaries.is_gap.any() for part in parts)
    return steps, " ".join([summary, *_describe_findings(parts)]), has_gaps


def _order_table(table: DataTable, schema: matching.Schema) -> OrderedTable:
    locations, unused = matching.match_columns(table, schema)
    matching.require_fields(table, schema, locations)
    if len(table.row_numbers) == 0:
        raise AcriticError(f"{table.name} has no rows. Give one row for each step.")
    has_next_obs = schema.next_observations[0] in locations
    date_indices = locations.get(matching.DATE, matching.Location(())).indices
    locations = unmatched.locate_order_columns(table, locations, unused, has_next_obs)
    used = {index for location in locations.values() for index in location.indices}
    unused = sorted({*date_indices, *unused} - used)
    rows, boundaries = order_rows(table, encode_rows(table, schema, locations))
    has_terminated = any(Field(name) in locations for name in ("terminated", "done"))
    unmatched.check_unused_columns(table, unused, rows, boundaries, has_terminated)
    unused_names = [table.header[index] for index in unused if table.header[index]]
    return OrderedTable(table, rows, boundaries, unused_names)


def _check_same_fields(parts: list[OrderedTable]) -> None:
    for name in Rows._fields:
        has_field = {getattr(part.rows, name) is not None: part.table.name for part in parts}
        if len(has_field) > 1:
            raise AcriticError(
                f"{has_field[True]} has a column for {name}, but {has_field[False]} has none. "
                "Give all tables the same fields."
            )


def _is_continued(part: OrderedTable, successor: OrderedTable | None) -> bool:
    """Whether the first row of `successor` is shown to follow the last row of `part`."""
    if successor is None or (get_order_key(part.rows) is None and part.rows.next_obs is None):
        return False
    if part.rows.step is None and part.rows.time is not None and not part.boundaries.interval:
        return False
    pair = jax.tree.map(lambda a, b: np.concatenate([a[-1:], b[:1]]), part.rows, successor.rows)
    return bool(find_boundaries(pair, part.boundaries.interval).is_linked[0])


def _pair_rows(rows: Rows, is_last: np.ndarray) -> Transition:
    """Pair each row with its successor. `is_last` marks the last row of each segment."""
    index = np.arange(len(rows.obs))
    segment_start = np.maximum.accumulate(np.where(np.roll(is_last, 1), index, 0))
    next_obs = rows.next_obs
    if next_obs is None:
        next_obs = rows.obs[np.where(is_last, index, index + 1)]
    steps = Transition(
        obs=rows.obs,
        action=rows.action,
        reward=rows.reward,
        next_obs=next_obs,
        terminated=rows.terminated,
        truncated=is_last & ~rows.terminated,
        step=(index - segment_start).astype(np.int32),
        record=rows.action,
        extras=None if rows.cost is None else {"cost": rows.cost},
    )
    if rows.next_obs is not None:
        return steps
    # A truncated row has no known successor, so it only supplies the previous row's next_obs.
    is_kept = ~steps.truncated
    steps = steps._replace(truncated=np.roll(steps.truncated, -1) & ~is_last)
    return jax.tree.map(lambda array: array[is_kept], steps)


def _describe_findings(parts: list[OrderedTable]) -> list[str]:
    sentences = []
    if with_gaps := [part for part in parts if part.boundaries.is_gap.any()]:
        gap_count = sum(part.boundaries.is_gap.sum() for part in parts)
        table, rows, boundaries, _ = with_gaps[0]
        location = f"row {table.row_numbers[rows.table_index[boundaries.is_gap.argmax() + 1]]:,}"
        if len(parts) > 1:
            location += f" of {table.name}"
        sentences.append(
            f"It has {_format_count(gap_count, 'gap')}, first before {location}, "
            "and nothing is learned across one."
        )
    elif parts[0].rows.next_obs is None and get_order_key(parts[0].rows) is None:
        sentences.append(
            "With no column step or time, no gap would show: each row is taken to follow the last."
        )
    if any((np.diff(part.rows.table_index) != 1).any() for part in parts):
        sentences.append("Its rows were put in chronological order, episode by episode.")
    if skipped := sorted({number for part in parts for number in part.table.skipped_rows}):
        sentences.append(f"Rows skipped as units or footers: {', '.join(map(str, skipped))}.")
    if names := list(dict.fromkeys(name for part in parts for name in part.unused_names)):
        sentences.append(f"Unused columns: {format_names(names)}.")
    return sentences


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
