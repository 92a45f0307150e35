"""Gives each instance its own copy of the constructor's arguments, which it may modify."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium.envs.registration import EnvSpec

MAX_COPIED_BYTES = 2**20
# A longer or deeper container is copied or shared as a whole, and not item by item.
MAX_CONTAINER_LENGTH = 50
MAX_CONTAINER_DEPTH = 5


class _SharingCandidate(NamedTuple):
    original: Any
    copied: Any  # what the first constructor received
    checksum: int  # of `copied`, before that constructor ran


class ArgumentCopier:
    """Copies a constructor's arguments for each instance, except those that should be shared.

    A value that can't be copied is always shared. Large data, and objects that are compared by
    identity, such as a logger or a client, are shared if the first constructor leaves its copy of
    them unmodified.

    Args:
        arguments: Nested dicts, lists and tuples of values. The arguments of a
            `functools.partial`, which may be the entry point of an `EnvSpec`, are copied too.
    """

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments
        self.shared_values: dict[int, Any] = {}  # by id
        self.candidates: list[_SharingCandidate] | None = []  # None after the first constructor

    def copy_arguments(self) -> Any:
        """Return the arguments for one instance."""
        memo = dict(self.shared_values)  # `deepcopy` returns a value in its memo as it is
        copy_value = functools.partial(self._copy_value, memo)
        return _map_values(copy_value, self.arguments, MAX_CONTAINER_DEPTH)

    def share_unmodified_values(self) -> bool:
        """Decide which values later instances share. Call this after each constructor.

        Returns:
            Whether that constructor received a copy of a value that will now be shared.
        """
        unmodified = [
            candidate.original
            for candidate in self.candidates or ()
            if _PickleChecksum(candidate.copied).value == candidate.checksum
        ]
        self.candidates = None
        self.shared_values |= {id(value): value for value in unmodified}
        return bool(unmodified)

    def _copy_value(self, memo: dict[int, Any], value: Any) -> Any:
        if _is_always_shared(value):
            return value
        memo_size = len(memo)
        try:
            copied = copy.deepcopy(value, memo)
        except Exception:  # `value` holds a lock, a socket or the like
            while len(memo) > memo_size:  # discard the partial copies
                memo.popitem()
            self.shared_values[id(value)] = value
            return value
        if self.candidates is not None and copied is not value:
            checksum = _PickleChecksum(copied)
            is_compared_by_identity = type(value).__eq__ is object.__eq__
            if checksum.size > MAX_COPIED_BYTES or is_compared_by_identity:
                self.candidates.append(_SharingCandidate(value, copied, checksum.value))
        return copied


def _map_values(function: Callable[[Any], Any], value: Any, depth: int) -> Any:
    """Rebuild the containers of `value` to `depth` levels, with `function` applied to the items."""
    if isinstance(value, EnvSpec):  # Gymnasium itself copies the spec's kwargs
        entry_point = _map_values(function, value.entry_point, depth)
        return dataclasses.replace(value, entry_point=entry_point)
    if type(value) is functools.partial:
        args, keywords = _map_values(function, (value.args, value.keywords), MAX_CONTAINER_DEPTH)
        return functools.partial(value.func, *args, **keywords)
    if type(value) not in (dict, list, tuple) or len(value) > MAX_CONTAINER_LENGTH or not depth:
        return function(value)
    if isinstance(value, dict):
        return {key: _map_values(function, item, depth - 1) for key, item in value.items()}
    return type(value)(_map_values(function, item, depth - 1) for item in value)


def _is_always_shared(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(value, np.memmap) or not value.flags.writeable
    # An iterator may allocate unique values such as ports, and the `__del__` of a copy would
    # release the original's resources.
    return callable(value) or isinstance(value, Iterator) or hasattr(type(value), "__del__")


class _PickleChecksum:
    """The CRC-32 and the size of an object's pickle, which is streamed and never stored."""

    def __init__(self, value: Any) -> None:
        self.value = 0
        self.size = 0
        with contextlib.suppress(Exception):  # use the bytes before an unpicklable part
            cloudpickle.dump(value, self)

    def write(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        self.value = zlib.crc32(raw, self.value)
        self.size += len(raw)
