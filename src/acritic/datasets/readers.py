"""Load each supported source as tables: files, DataFrames, mappings and Minari datasets."""

import itertools
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet
import python_calamine
from pandas.api.types import is_list_like

from acritic.datasets import csv_reader, layout
from acritic.datasets.matching import Schema, has_required_fields
from acritic.datasets.tables import DataTable, to_text
from acritic.errors import AcriticError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# These would otherwise be parsed as CSV, with a misleading error about their rows.
UNSUPPORTED_SUFFIX = re.compile(
    r"\.(np[yz]|h5|hdf5?|mat|pkl|pickle|jsonl?|ndjson|feather|arrow|gz|bz2|xz|zst|zip)"
)


def read_tables(
    data: Any, schema: Schema, header_only: bool = False, name: str = "data"
) -> list[DataTable]:
    """Return a table for each file, sheet or object in `data`.

    The names in `schema` identify a header row. With `header_only`, most rows may be left unread.
    """
    if isinstance(data, list | tuple) and data:
        return [
            table
            for index, item in enumerate(data)
            for table in read_tables(item, schema, header_only, f"{name}[{index}]")
        ]
    if isinstance(data, str | os.PathLike):
        try:
            return _read_file(Path(data).expanduser(), schema, header_only)
        except (OSError, ValueError, python_calamine.CalamineError) as error:
            cause = getattr(error, "strerror", None) or error
            raise AcriticError(
                f"Can't read {data}: {cause}. "
                "Pass the path of a readable CSV, Excel or Parquet file."
            ) from error
    if hasattr(data, "iterate_episodes"):
        episodes = itertools.islice(data.iterate_episodes(), 1 if header_only else None)
        return [_convert_mapping(name, _concatenate_episodes(list(episodes)))]
    if hasattr(data, "to_pandas"):  # Arrow, Polars
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        return [_convert_frame(name, data)]
    if hasattr(data, "keys"):
        return [_convert_mapping(name, data)]
    raise AcriticError(
        f"{name} must be a CSV, Excel or Parquet file, a DataFrame, a mapping of arrays, "
        f"a Minari dataset, or a list of these, not {data!r:.80}."
    )


def _read_file(path: Path, schema: Schema, header_only: bool) -> list[DataTable]:
    with path.open("rb") as file:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            row_limit = 2 * layout.MAX_PREAMBLE_ROWS if header_only else None
            sheets = pd.read_excel(
                file,
                sheet_name=None,
                header=None,
                dtype=object,
                na_filter=False,
                nrows=row_limit,
                engine="calamine",
            )
            return _convert_sheets(path.name, sheets, schema)
        if path.suffix.lower() in (".parquet", ".pq"):
            parquet = pyarrow.parquet.ParquetFile(file)
            arrow_table = parquet.schema_arrow.empty_table() if header_only else parquet.read()
            return [_convert_frame(path.name, arrow_table.flatten().to_pandas())]
        if UNSUPPORTED_SUFFIX.fullmatch(path.suffix.lower()):
            raise AcriticError(
                f"Can't read {path.name}: {path.suffix} files are not supported. Convert it to "
                "CSV, Excel or Parquet, or load it and pass a DataFrame or a mapping of arrays."
            )
        return [csv_reader.read_csv(path.name, file.read(), schema.known_names, header_only)]


def _convert_sheets(
    file_name: str, sheets: Mapping[str, pd.DataFrame], schema: Schema
) -> list[DataTable]:
    """Return a table for each sheet that has the required fields, or the most known names."""
    candidates = []
    for sheet_name, sheet in sheets.items():
        rows = [list(to_text(row)) for _, row in sheet.head(layout.MAX_PREAMBLE_ROWS).iterrows()]
        header_index = layout.find_header(rows, schema.known_names)
        if header_index + 1 < len(sheet):
            name = file_name if len(sheets) == 1 else f"{file_name} (sheet {sheet_name!r})"
            body = sheet.set_axis(sheet.index + 1).iloc[header_index + 1 :]
            match_count = layout.count_known_names(rows[header_index], schema.known_names)
            candidates.append((match_count, name, rows[header_index], body))
    if not candidates:
        raise AcriticError(
            f"{file_name} has no rows below a header. "
            "Give a header row, and then one row for each step."
        )
    max_count = max(match_count for match_count, *_ in candidates)
    return [
        layout.build_table(name, header, body, schema.known_names)
        for match_count, name, header, body in candidates
        if match_count == max_count or has_required_fields(header, schema)
    ]


def _convert_frame(name: str, frame: pd.DataFrame) -> DataTable:
    """Any index other than the row positions becomes a column."""
    if frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame))):
        frame = frame.reset_index(allow_duplicates=True)
    header = [
        ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        for label in frame.columns
    ]
    columns = [_convert_column(column) for _, column in frame.items()]
    return DataTable(name, header, columns, np.arange(len(frame)))


def _convert_mapping(name: str, data: Any) -> DataTable:
    keys = list(data.keys())
    columns = [_convert_column(data[key]) for key in keys]
    return DataTable(
        name, list(map(str, keys)), columns, np.arange(max(map(_count_rows, columns), default=0))
    )


def _count_rows(values: Any) -> int:
    """Return the length of the longest array in `values`, which may be nested."""
    if isinstance(values, Mapping):
        return max(map(_count_rows, values.values()), default=0)
    if not (is_list_like(values) and hasattr(values, "__len__")):
        return 0
    if isinstance(values, tuple):
        return max([len(values), *map(_count_rows, values)])
    return len(values)


def _convert_column(values: Any) -> Any:
    """Return a Series if `values` has one scalar for each row, and otherwise a container."""
    if isinstance(values, pd.Series | pd.Index):
        if values.dtype == object and len(values) and is_list_like(values.array[0]):
            return list(values)
        return pd.Series(values.array)
    if isinstance(values, list | tuple | range):
        return values if len(values) and is_list_like(values[0]) else pd.Series(list(values))
    shape = tuple(getattr(values, "shape", None) or ())
    if shape and shape[1:] in [(), (1,)] and hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.dtype.names is None and not hasattr(values, "keys"):
            return _convert_column(pd.Series(array.ravel()))
    return values


def _concatenate_episodes(episodes: list[Any]) -> dict[str, Any]:
    """Convert Minari episodes, which hold one more observation than actions, to columns."""
    per_episode = []
    for number, episode in enumerate(episodes):
        infos = episode.infos or {}
        step_count = len(episode.rewards)
        arrays = {
            "episode": np.full(step_count, number),
            "action": episode.actions,
            "reward": episode.rewards,
            "terminated": episode.terminations,
            "truncated": episode.truncations,
            "obs": _slice_leaves(episode.observations, slice(-1)),
            "next_obs": _slice_leaves(episode.observations, slice(1, None)),
        }
        if "cost" in infos:
            arrays["cost"] = infos["cost"][-step_count:]
        if "action_mask" in infos:
            arrays["mask"] = _slice_leaves(infos["action_mask"], slice(-1))
            arrays["next_mask"] = _slice_leaves(infos["action_mask"], slice(1, None))
        per_episode.append(arrays)
    if not per_episode:
        return {}
    return jax.tree.map(lambda *parts: np.concatenate(parts), *per_episode, is_leaf=_is_list)


def _slice_leaves(tree: Any, rows: slice) -> Any:
    return jax.tree.map(operator.itemgetter(rows), tree, is_leaf=_is_list)


def _is_list(value: Any) -> bool:
    """Minari stores the values of a Text space as a list."""
    return isinstance(value, list)
