"""Content hashes of Python objects that are equal across processes. Objects are only read."""

import contextlib
import copyreg
import ctypes
import functools
import hashlib
import io
import json
import os
import random
import threading
import types
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from acritic.user_code.function_inputs import describe_function
from acritic.user_code.module_snapshot import find_module_source

MAX_OBJECT_COUNT = 50_000  # further objects count as opaque
LARGE_CONTAINER_LENGTH = 1000  # plain data of at least this length is hashed as JSON, for speed
SCALAR_TYPES = frozenset({type(None), type(...), bool, int, float, complex, range})
# Only the type of these objects is hashed: `reset` seeds generators, and a lock is no parameter.
STATELESS_TYPES = (
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
)


class ObjectHasher:
    """Hashes values by content, following the references of objects, classes and functions.

    A pickle can't be used instead: it depends on object identity and set order, and refers to
    importable functions by name only.

    Attributes:
        file_paths: The hashed strings that are paths of existing files.
        opaque_objects: The objects whose content can't be read, which were hashed by type alone.
    """

    def __init__(self) -> None:
        self.file_paths: set[str] = set()
        self.opaque_objects: list[Any] = []
        self._digests: dict[int, tuple[Any, bytes]] = {}  # the reference prevents reuse of the id

    def hash_value(self, value: Any) -> bytes:
        """Return the SHA-256 digest of the content of `value`."""
        if type(value) in SCALAR_TYPES:
            return _hash_bytes(repr(value).encode())
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            try:
                digest = self._hash_content(value)
            except Exception:  # `__reduce_ex__` raises for a socket or a native handle
                self.opaque_objects.append(value)
                digest = _hash_bytes(type(value).__qualname__.encode())
            self._digests[id(value)] = value, digest
        return self._digests[id(value)][1]

    def _hash_content(self, value: Any) -> bytes:
        if len(self._digests) > MAX_OBJECT_COUNT:
            raise OverflowError(f"more than {MAX_OBJECT_COUNT} objects")
        if isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            if os.path.isfile(os.path.expanduser(text)):
                self.file_paths.add(text)
            return _hash_bytes(b"str", text.encode(errors="surrogatepass"))
        if isinstance(value, bytes | bytearray):
            return _hash_bytes(b"bytes", value)
        if _is_native_memory(value):
            raise TypeError("the memory may have been freed")
        if type(value) is np.ndarray and not value.dtype.hasobject:
            header = f"{value.dtype}{value.shape}".encode()
            return _hash_bytes(header, np.ravel(value).view(np.uint8).data)
        if type(value) in (list, tuple) and set(map(type, value)) <= SCALAR_TYPES:
            return _hash_bytes(repr(value).encode())
        if type(value) in (list, tuple, dict) and len(value) >= LARGE_CONTAINER_LENGTH:
            with contextlib.suppress(TypeError, ValueError):
                return _hash_bytes(json.dumps(value).encode())
        if type(value) in (list, tuple):
            digests = list(map(self.hash_value, value))
        elif type(value) in (set, frozenset):
            digests = sorted(map(self.hash_value, value))
        elif type(value) is dict:
            digests = sorted(
                self._hash_key(key) + self.hash_value(item) for key, item in value.items()
            )
        else:
            return self.hash_value(_decompose_object(value))
        return _hash_bytes(type(value).__name__.encode(), *digests)

    def _hash_key(self, key: Any) -> bytes:
        # A string key is hashed as bytes, so that it isn't taken for a file path.
        return self.hash_value(key.encode() if isinstance(key, str) else key)


def _hash_bytes(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _is_native_memory(value: Any) -> bool:
    """Return whether `value` is a ctypes or NumPy view of memory that native code owns."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return hasattr(type(value), "_b_needsfree_") and not value._b_needsfree_


def _is_user_module(name: str | None) -> bool:
    return name in (None, "__main__") or find_module_source(str(name)) is not None


def _decompose_object(value: Any) -> Any:
    """Return the values that determine `value`. Raises if there is no way to read them."""
    if isinstance(value, types.ModuleType):
        return value.__name__.encode()
    if isinstance(value, type):
        return _decompose_class(value)
    if isinstance(value, types.FunctionType):
        return _decompose_function(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, STATELESS_TYPES):
        return type(value)
    if isinstance(value, np.memmap):  # sample it, since it may be too large to read
        stride = max(value.size // LARGE_CONTAINER_LENGTH, 1)
        return value.filename, value.shape, np.array(value.flat[::stride])
    if isinstance(value, ctypes.CDLL):
        return value._name
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return getattr(value, "name")  # noqa: B009
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        raise TypeError("reading an iterator would consume it")
    if isinstance(value, gymnasium.Space):
        return type(value), vars(value) | {"_np_random": None}
    if hasattr(type(value), "step") and hasattr(value, "__dict__"):
        return type(value), vars(value)  # an environment's pickle may omit its attributes
    if "__wrapped__" in getattr(value, "__dict__", ()) or hasattr(type(value), "__wrapped__"):
        return type(value), value.__wrapped__
    if hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray):
        return np.asarray(value)
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced.encode()
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _decompose_class(cls: type) -> Any:
    if not _is_user_module(cls.__module__):
        return f"{cls.__module__}.{cls.__qualname__}".encode()
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return cls.__name__.encode(), cls.__bases__, attributes


def _decompose_function(function: types.FunctionType) -> Any:
    defaults = function.__defaults__, function.__kwdefaults__
    module_name = function.__globals__.get("__name__")
    if _is_user_module(module_name):
        return describe_function(function), defaults
    name = f"{module_name}.{function.__code__.co_qualname}".encode()
    # A library function is identified by its name, but a decorator's closure holds user values.
    return name, [cell.cell_contents for cell in function.__closure__ or ()]
