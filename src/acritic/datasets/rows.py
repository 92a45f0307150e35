"""Validate a table's values against the spaces, and encode them as an engine would."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from acritic.datasets import numeric, timestamps
from acritic.datasets.columns import Field
from acritic.datasets.matching import FLAG_FIELDS, ID_FIELDS, STEP, TIME, Location, Schema
from acritic.datasets.tables import DataTable, to_text
from acritic.errors import AcriticError
from acritic.spaces.mask_ops import is_action_valid
from acritic.spaces.serialisation import get_flat_bounds

ACTION_TOLERANCE = 0.02  # beyond the scaled bounds of ±1, attributed to rounding


class Rows(NamedTuple):
    """Encoded rows. An optional field is None if the table doesn't have it."""

    table_index: np.ndarray  # each row's index in its table
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_episode_start: np.ndarray
    cost: np.ndarray | None
    next_obs: np.ndarray | None
    episode: np.ndarray | None  # labels that identify the unit and the episode
    step: np.ndarray | None
    time: np.ndarray | None

    def select_rows(self, indices: np.ndarray | slice) -> "Rows":
        return jax.tree.map(operator.itemgetter(indices), self)


def encode_rows(table: DataTable, schema: Schema, locations: Mapping[Field, Location]) -> Rows:
    """Read the fields at `locations`, in the table's order."""
    values = _FieldValues(table, schema, locations)
    obs = _encode_observations(values, schema, schema.observations)
    next_obs = None
    if schema.next_observations[0] in locations:
        next_obs = _encode_observations(values, schema, schema.next_observations)
    terminated, truncated, done, is_episode_start = map(values.get_flag, FLAG_FIELDS)
    if Field("terminated") not in locations:
        if Field("done") in locations and Field("truncated") not in locations:
            name = table.header[locations[Field("done")].indices[0]]
            raise AcriticError(
                f"{table.name} has the column {name!r}, which can mean a terminal state or a time "
                "limit. Call it terminated, or truncated for a time limit, or pass "
                f"data_columns={{'terminated': {name!r}}}."
            )
        terminated = done & ~truncated
    time = None
    if TIME in locations:
        time = timestamps.parse_time(table, locations[TIME].indices, schema.time_format)
    cost = values.get_scalar(Field("cost"))
    id_indices = [i for field in ID_FIELDS if field in locations for i in locations[field].indices]
    return Rows(
        table_index=np.arange(len(obs)),
        obs=obs,
        action=_encode_actions(values, schema, obs),
        reward=values.get_finite(Field("reward"))[:, 0].astype(np.float32),
        terminated=terminated,
        truncated=truncated | (done & ~terminated),
        is_episode_start=is_episode_start,
        cost=None if cost is None else cost.astype(np.float32),
        next_obs=next_obs,
        episode=_read_labels(table, id_indices) if id_indices else None,
        step=values.get_scalar(STEP),
        time=time,
    )


class _FieldValues:
    """The numeric fields of a table, each as an array of shape `[rows, size]`."""

    def __init__(
        self, table: DataTable, schema: Schema, locations: Mapping[Field, Location]
    ) -> None:
        self.table = table
        self.locations = {f: each for f, each in locations.items() if f not in (*ID_FIELDS, TIME)}
        spaces = _get_spaces(schema)
        columns = list(table.columns)
        limits: dict[int, float | None] = {}
        for field, (indices, _) in self.locations.items():
            for index in indices:
                if isinstance(columns[index], pd.Series):
                    limits[index] = _get_limit(spaces[field]) if field in spaces else None
                    if field in FLAG_FIELDS and not pd.api.types.is_numeric_dtype(columns[index]):
                        columns[index] = to_text(columns[index]).replace("", "0")
        filled_table = dataclasses.replace(table, columns=columns)
        parsed = numeric.parse_numbers(filled_table, limits)
        self.arrays = {field: self._stack_columns(field, parsed) for field in self.locations}
        lengths = {
            field.name: len(self.arrays.get(field, columns[location.indices[0]]))
            for field, location in locations.items()
        }
        self.row_count = min(lengths.values())
        if self.row_count != max(lengths.values()):
            raise AcriticError(
                f"The arrays in {table.name} must have one row for each step, but have {lengths}."
            )

    def _stack_columns(self, field: Field, parsed: Mapping[int, np.ndarray]) -> np.ndarray:
        indices, path = self.locations[field]
        columns = [parsed.get(index, self.table.columns[index]) for index in indices]
        try:
            parts = [np.asarray(functools.reduce(operator.getitem, path, x)) for x in columns]
            array = parts[0] if len(parts) == 1 else np.stack(parts, axis=-1)
            # Reshaping would scramble an array whose axes are in another order, such as an image's.
            axes = [length for length in array.shape[1:] if length != 1]
            if len(axes) > 1 and axes != [length for length in field.shape if length != 1]:
                raise ValueError(f"each step has shape {array.shape[1:]}")
            if array.dtype != np.uint8:
                array = array.astype(float, copy=False)
            return array.reshape(len(array), field.size)
        except (LookupError, TypeError, ValueError) as error:
            raise AcriticError(
                f"In {self.table.name}, {field.name} must be numbers of shape {field.shape} for "
                f"each step ({type(error).__name__}: {error})."
            ) from None

    def reject_invalid(self, field: Field, is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            row_index, element = np.argwhere(is_invalid)[0]
            indices = self.locations[field].indices
            name = field.columns[element]
            if len(indices) == field.size and not self.locations[field].path:
                name = self.table.header[indices[element]]
            value = self.arrays[field][row_index, element]
            raise self.table.make_row_error(
                row_index, f"{name} is {value:g}, {cause}. Correct the cell or delete the row"
            )

    def get_finite(self, field: Field) -> np.ndarray:
        array = self.arrays[field]
        if array.dtype.kind == "f":
            self.reject_invalid(field, ~(np.abs(array) < 3e38), "but must be a finite float32")
        return array

    def get_scalar(self, field: Field) -> np.ndarray | None:
        return self.get_finite(field)[:, 0].astype(float) if field in self.arrays else None

    def get_category(self, field: Field, starts: Any, counts: Any, space: Any) -> np.ndarray:
        index = self.get_finite(field) - starts
        is_invalid = (index < 0) | (index >= counts) | (index % 1 != 0)
        self.reject_invalid(field, is_invalid, f"which isn't in {space}")
        return index

    def get_flag(self, field: Field) -> np.ndarray:
        if field not in self.arrays:
            return np.zeros(self.row_count, bool)
        return self.get_category(field, 0, 2, "0 and 1")[:, 0] == 1


def _get_spaces(schema: Schema) -> dict[Field, Any]:
    observation_spaces = [leaf.space for leaf in schema.codec.observations.leaves]
    action_spaces = [codec.space for _, codec, _ in schema.codec.actions.parts]
    fields = [*schema.observations, *schema.next_observations, *schema.actions]
    return dict(
        zip(fields, [*observation_spaces, *observation_spaces, *action_spaces], strict=True)
    )


def _get_limit(space: Any) -> float:
    """Return the largest magnitude that validation accepts for a value of `space`."""
    if not hasattr(space, "low"):
        return np.inf
    low, high = space.low.astype(float), space.high.astype(float)
    return float(np.max(np.maximum(-low, high) + (high - low)))


def _encode_observations(values: _FieldValues, schema: Schema, fields: list[Field]) -> np.ndarray:
    codec = schema.codec.observations
    arrays = []
    for leaf, field in zip(codec.leaves, fields, strict=True):
        array = values.get_finite(field)
        if leaf.axes:
            values.get_category(field, 0, 256, leaf.space)
        elif leaf.counts is not None:
            values.get_category(field, leaf.starts, leaf.counts, leaf.space)
        else:
            low, high = (bound.astype(float) for bound in get_flat_bounds(leaf.space))
            is_far = (np.abs(np.clip(array, low, high) - array) > high - low) & (high > low)
            cause = f"far outside {leaf.space}: perhaps a code for a missing value"
            values.reject_invalid(field, is_far, cause)
        arrays.append(array.reshape(-1, *field.shape))
    return codec.flatten_rows(arrays)


def _encode_actions(values: _FieldValues, schema: Schema, obs: np.ndarray) -> np.ndarray:
    actions = schema.codec.actions
    encoded = np.zeros((len(obs), len(actions.nvec + actions.bounded)), actions.dtype)
    for (_, codec, part), field in zip(actions.parts, schema.actions, strict=True):
        if codec.nvec:
            encoded[:, part] = values.get_category(field, codec.starts, codec.nvec, codec.space)
        else:
            encoded[:, part] = codec.normalise_values(values.get_finite(field))
            is_outside = (np.abs(encoded[:, part]) > 1 + ACTION_TOLERANCE) & np.array(codec.bounded)
            values.reject_invalid(field, is_outside, f"outside {codec.space}")
    if mask := schema.codec.observations.mask:
        is_allowed = is_action_valid(mask.decode(obs), mask.nvec, encoded).all(1)
        if not is_allowed.all():
            raise values.table.make_row_error(
                int(is_allowed.argmin()),
                "its mask forbids its action. Correct the mask or the action, or delete the row",
            )
    return schema.codec.build_spec().clip_action(encoded).astype(actions.dtype)


def _read_labels(table: DataTable, indices: list[int]) -> np.ndarray:
    """Combine the identifier columns at `indices` into one sortable label for each row."""
    texts = [to_text(table.columns[index]) for index in indices]
    for index, text in zip(indices, texts, strict=True):
        is_empty = (text == "").to_numpy(bool)
        if is_empty.any() and not is_empty.all():
            raise table.make_cell_error(int(is_empty.argmax()), index, "an identifier")
    padded = [text.str.pad(20, fillchar="0") for text in texts]  # so that 9 sorts before 10
    codes, labels = pd.factorize(functools.reduce(lambda left, right: left + "/" + right, padded))
    return labels.to_numpy(object)[codes]
