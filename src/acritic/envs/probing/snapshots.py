"""Copies of an environment's attribute values, compared to find state that outlives a reset.

An attribute is only a reason to use fewer instances. Only behaviour leads to an error.
"""

import collections
import datetime
import io
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from acritic.envs.introspection import (
    Attribute,
    get_package,
    has_type,
    is_generator,
    walk_attributes,
)
from acritic.envs.seeding import are_different, get_generator_state
from acritic.envs.wrapper_utils import unwrap_env

MAX_ARRAY_ENTRIES = 10_000
BOOKKEEPING_NAME = re.compile(
    r"(^|[._])(p?id|uu?id|port|seed|handle|pointer|ptr|client|fd|rank)($|[._])"
    r"|(load|init|build|setup|startup|wall|cpu)\w*_(time|seconds|duration|ms|ns)$",
    re.IGNORECASE,
)


class SnapshotEntry(NamedTuple):
    """The value of one attribute at the time of a snapshot."""

    attribute: Attribute
    kind: str  # number, array, length, text, generator or iterator
    content: Any  # a copy of the value, or of its length or generator state
    value: Any  # the object itself, for comparing identities


Snapshot = dict[str, SnapshotEntry]  # by attribute path


def take_snapshot(env: Any) -> Snapshot:
    """Copy what `env`, its classes and its module hold, except in Gymnasium's own objects."""
    snapshot = {}
    for path, attribute in walk_attributes(env, type(unwrap_env(env)).__module__):
        is_gymnasium = get_package(attribute.owner_type) == "gymnasium"
        if not is_gymnasium and (summary := _summarise_value(value := attribute.value)):
            snapshot[path] = SnapshotEntry(attribute, *summary, value)
    return snapshot


def find_changes(before: Snapshot, after: Snapshot) -> list[str]:
    """Return the paths whose content differs, except for clocks, pointers and identifiers."""
    return [
        path
        for path, entry in before.items()
        if path in after
        and are_different(entry.content, after[path].content)
        and not _is_bookkeeping(path, entry.content, after[path].content)
    ]


def find_instance_changes(before: Snapshot, after: Snapshot) -> list[str]:
    """Return the changed numbers and lengths that belong to the instance."""
    return [
        path
        for path in find_changes(before, after)
        if after[path].attribute.is_per_instance and after[path].kind not in ("generator", "text")
    ]


def _summarise_value(value: Any) -> tuple[str, Any] | None:
    """Return the kind and a comparable copy of `value`, or None if it has no such form."""
    if type(value) in (int, float, bool):
        return "number", value
    if has_type(value, (np.integer, np.floating)):
        return "number", value.item()
    if has_type(value, datetime.date):
        return "number", datetime.date.toordinal(value)
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return "array", value.flat[:MAX_ARRAY_ENTRIES]
    if type(value) is str:
        return "text", value
    for base in (list, dict, set, collections.deque):
        if has_type(value, base):
            return "length", base.__len__(value)
    if is_generator(value):
        return "generator", get_generator_state(value)
    if has_type(value, Iterator) and not has_type(value, io.IOBase):
        return "iterator", None
    return None


def _is_bookkeeping(path: str, *values: Any) -> bool:
    """Return whether `values` look like identifiers, pointers or times, by name or by value."""
    is_pointer = all(type(value) is int and value >= 2**22 and value % 8 == 0 for value in values)
    return bool(BOOKKEEPING_NAME.search(path)) or is_pointer or all(map(_is_timestamp, values))


def _is_timestamp(value: Any) -> bool:
    """Return whether `value` is a recent value of a clock, in s, ms or ns."""
    if type(value) not in (int, float):
        return False
    # A monotonic clock may be small, and must not be confused with a count.
    clocks = [(time.time(), scale) for scale in (1, 1e3, 1e9)]
    clocks.append((time.perf_counter(), 1 if type(value) is float else 1e9))
    return any(0 <= now - value / scale < min(3600, now / 2) for now, scale in clocks)
