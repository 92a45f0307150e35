"""Match a table's columns to fields: first by `data_columns`, then by name."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from acritic.datasets.columns import (
    Field,
    list_action_fields,
    list_observation_fields,
    normalise_name,
)
from acritic.datasets.tables import DataTable, format_names
from acritic.errors import AcriticError, suggest_close_match
from acritic.spaces.codec import SpaceCodec

FLAG_FIELDS = tuple(map(Field, ("terminated", "truncated", "done", "episode_start")))
ID_FIELDS = Field("unit"), Field("episode")
STEP, TIME, DATE = Field("step"), Field("time"), Field("date")
OPTION_KEYS = "ignore", "time_format"  # the keys of `data_columns` that are not fields
# The names in D4RL, Minari, RLlib, Stable-Baselines3, Tianshou and historians' exports
ALIASES = {
    "obs": "observation observations state states",
    "next_obs": "next_observation next_observations next_state next_states new_obs obs_next",
    "action": "actions act acts",
    "reward": "rewards rew rews",
    "cost": "costs",
    "mask": "action_mask action_masks",
    "next_mask": "next_action_mask next_action_masks",
    "terminated": "terminations terminals terminal terminateds termination is_terminal "
    "is_terminated",
    "truncated": "truncations timeouts timeout truncateds truncation is_truncated "
    "TimeLimit.truncated",
    "done": "dones is_done",
    "episode_start": "episode_starts is_first",
    "episode": "episode_id eps_id episode_index episode_number trajectory trajectory_id traj_id",
    "unit": "unit_id env_id env_index agent_id agent_index",
    "time": "timestamp timestamps datetime t_stamp time_utc timestamp_utc time_s time_ms",
}


class Location(NamedTuple):
    """The columns of a table that hold a field."""

    indices: tuple[int, ...]
    path: tuple[Any, ...] = ()  # the keys that select the field, if the column is a container


class Schema:
    """The fields that a run reads, and the user's `data_columns`."""

    def __init__(self, codec: SpaceCodec, data_columns: Mapping[str, Any] | None) -> None:
        self.codec = codec
        self.observations = list_observation_fields(codec)
        self.next_observations = list_observation_fields(codec, "next_")
        self.actions = list_action_fields(codec)
        self.required = [*self.observations, *self.actions, Field("reward")]
        if codec.options.costs:
            self.required.append(Field("cost"))
        optional = *self.next_observations, *FLAG_FIELDS, *ID_FIELDS, STEP, TIME, DATE
        self.fields = [*self.required, *optional]
        self.explicit = _parse_data_columns(data_columns, self.fields)
        self.time_format = next(iter(self.explicit.pop("time_format", ())), None)
        self.ignored_names = self.explicit.pop("ignore", [])
        names = [name for names in self.explicit.values() for name in names]
        for field in self.fields:
            for stem in _list_stems(field):
                names += [stem, *(f"{stem}_{index}" for index in range(min(field.size, 16)))]
        self.known_names = set(map(normalise_name, names))


def get_name_variants(name: str) -> list[str]:
    """Return `name` normalised, with and without a unit suffix such as ` (°C)`."""
    without_unit = re.sub(r"[(\[](?!\d+[)\]])[^()\[\]]*[)\]]\s*$", "", name)
    return [normalise_name(name), normalise_name(without_unit)]


def match_columns(table: DataTable, schema: Schema) -> tuple[dict[Field, Location], list[int]]:
    """Return the location of each field that `table` has, and the indices of the other columns."""
    matcher = _Matcher(table)
    for name in schema.ignored_names:
        matcher.claimed.update(matcher.find_all(name))
    explicit = {
        key: tuple(matcher.find_explicit(key, name) for name in names)
        for key, names in schema.explicit.items()
    }
    matcher.claimed.update(index for indices in explicit.values() for index in indices)
    locations = {}
    for field in schema.fields:
        if location := matcher.locate_field(field, explicit):
            locations[field] = location
            if not location.path:
                matcher.claimed.update(location.indices)
    matcher.claimed.update(index for each in locations.values() for index in each.indices)
    return locations, [index for index in range(len(table.header)) if index not in matcher.claimed]


def has_required_fields(header: list[str], schema: Schema) -> bool:
    """Return whether the columns in `header` include the observation, action and reward."""
    try:
        locations, _ = match_columns(DataTable.from_header("", header), schema)
    except AcriticError:  # a column that data_columns names is missing, or a name is repeated
        return False
    return all(field in locations for field in schema.required)


def require_fields(table: DataTable, schema: Schema, locations: Mapping[Field, Location]) -> None:
    """Raise unless `table` has the required fields, and all of the next observation or none."""
    fields = list(schema.required)
    if any(field in locations for field in schema.next_observations):
        fields += schema.next_observations
    if missing := [field for field in fields if field not in locations]:
        example = ["..."] * min(missing[0].size, 2) if missing[0].size > 1 else "..."
        encoding_hint = "If letters look wrong, save it as UTF-8. " if table.delimiter else ""
        raise AcriticError(
            f"{table.name} needs the columns "
            f"{format_names([name for field in missing for name in field.columns])}, and has "
            f"{format_names(table.header)}. Rename them, or pass "
            f"data_columns={ {missing[0].name: example} }. {encoding_hint}"
            "`evaluate` with record= writes an example."
        )


def _parse_data_columns(data_columns: Any, fields: Sequence[Field]) -> dict[str, list[str]]:
    if not isinstance(data_columns, Mapping | None):
        raise AcriticError(
            f"data_columns must be a mapping such as {{'time': 'Date'}}, not {data_columns!r:.80}."
        )
    parsed = {}
    for key, value in (data_columns or {}).items():
        keys = [*OPTION_KEYS, *ALIASES, *(field.name for field in fields)]
        if key not in keys and not any(key in field.columns for field in fields):
            hint = (
                suggest_close_match(str(key), keys)
                or f" Its keys can be {', '.join(dict.fromkeys(keys))}."
            )
            raise AcriticError(f"data_columns has the key {key!r}, which is not a field.{hint}")
        names = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(name, str | int) for name in names):
            raise AcriticError(
                f"data_columns[{key!r}] must be a column name or a list, not {value!r:.80}. "
                "To leave a column unused, list it under the key 'ignore'."
            )
        parsed[key] = list(map(str, names))
    return parsed


def _list_root_names(field: Field) -> list[str]:
    return [field.root, *ALIASES.get(field.root, "").split()]


def _list_stems(field: Field) -> Iterator[str]:
    """Yield the names that `field` can have before any index suffix, best first."""
    yield field.name
    for root in _list_root_names(field):
        yield field._replace(root=root).qualified_name


def _is_container(column: Any, path: tuple[Any, ...]) -> bool:
    """Whether `column` is a whole array, or if `path` has keys, a collection of arrays."""
    if isinstance(column, pd.Series):
        return False
    if (
        not path
        or hasattr(column, "keys")
        or getattr(getattr(column, "dtype", None), "names", None)
    ):
        return True
    return isinstance(column, tuple | list) and isinstance(path[0], int)


class _Matcher:
    def __init__(self, table: DataTable) -> None:
        self.table = table
        self.claimed: set[int] = set()
        self.by_name = collections.defaultdict[str, list[int]](list)
        self.by_name_without_unit = collections.defaultdict[str, list[int]](list)
        for index, name in enumerate(table.header):
            full_name, name_without_unit = get_name_variants(name)
            self.by_name[full_name].append(index)
            self.by_name_without_unit[name_without_unit].append(index)

    def find_all(self, name: str) -> list[int]:
        """Return the unclaimed columns that match `name` most closely."""
        key = normalise_name(name)
        similar = self.by_name.get(key, [])
        exact = [index for index in similar if self.table.header[index] == name]
        for indices in exact, similar, self.by_name_without_unit.get(key, []):
            if unclaimed := [index for index in indices if index not in self.claimed]:
                return unclaimed
        return []

    def find_one(self, name: str) -> int | None:
        indices = self.find_all(name)
        if len(indices) > 1:
            raise AcriticError(
                f"{self.table.name} has two columns for {name!r}: "
                f"{format_names([self.table.header[index] for index in indices])}. "
                "Rename one, or choose one in data_columns."
            )
        return indices[0] if indices else None

    def find_explicit(self, key: str, name: str) -> int:
        index = self.find_one(name)
        if index is None:
            raise AcriticError(
                f"data_columns[{key!r}] is {name!r}, but {self.table.name} has the columns "
                f"{format_names(self.table.header)}.{suggest_close_match(name, self.table.header)}"
            )
        return index

    def locate_field(
        self, field: Field, explicit: Mapping[str, tuple[int, ...]]
    ) -> Location | None:
        if field.name in explicit:
            return Location(explicit[field.name]) if explicit[field.name] else None
        if len(explicit.get(field.root, ())) == 1:
            return Location(explicit[field.root], field.path)
        if field == Field("unit"):  # several columns can identify a unit together
            indices = [index for name in _list_root_names(field) for index in self.find_all(name)]
            return Location(tuple(indices)) if indices else None
        containers = [(name, field.path) for name in _list_root_names(field) if field.path]
        for name, path in [*containers, *((stem, ()) for stem in _list_stems(field))]:
            for index in self.find_all(name)[:1]:
                if _is_container(self.table.columns[index], path):
                    return Location((index,), path)
        for stem in _list_stems(field):
            if indices := self._find_elements(field, stem, explicit):
                return Location(tuple(indices))
        return None

    def _find_elements(
        self, field: Field, stem: str, explicit: Mapping[str, tuple[int, ...]]
    ) -> list[int]:
        """Return a column for each element of `field`, or none if any element has no column."""
        if field.size == 1 and (index := self.find_one(stem)) is not None:
            return [index]
        indices = []
        for element in range(field.size):
            name = f"{stem}_{element}"
            index = explicit[name][0] if explicit.get(name) else self.find_one(name)
            if index is None:
                return []
            indices.append(index)
        return indices
