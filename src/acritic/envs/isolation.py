"""Calls a method of the user's object without letting the call modify that object."""

import collections
import copy
import enum
import functools
import inspect
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np

COPIED_TYPES = (np.ndarray, set, bytearray, collections.deque)
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
# A proxy doesn't forward operators, so an object that defines one of these is used directly.
OPERATORS = ("__getitem__", "__iter__", "__len__", "__array__", "__float__", "__add__")


class IsolatedMethod:
    """A callable whose `self` is a copy-on-read proxy of the original object.

    Each attribute is copied at its first read, and assignments go to the proxy. The object itself
    is never copied, so no native handle is duplicated or released. Globals, closures and native
    objects are not isolated.

    Args:
        method: A bound method, a callable object or a function.
    """

    def __init__(self, method: Callable) -> None:
        self.assigned_names: list[str] = []
        self._proxies: dict[int, _Proxy] = {}
        self._containers: list[tuple[str, Any, str]] = []  # name, copy, and its initial repr
        self._method = self.isolate_value(method)

    def __call__(self, *arguments: Any) -> Any:
        return self._method(*arguments)

    def find_modified_attribute(self) -> str | None:
        """Return the name of an attribute that a call has assigned or mutated in place."""
        mutated = (name for name, value, initial in self._containers if repr(value) != initial)
        return next(iter(self.assigned_names), None) or next(mutated, None)

    def read_attribute(self, target: Any, name: str) -> Any:
        """Return the isolated value of `target`'s data attribute or method `name`."""
        value = self.isolate_value(getattr(target, name))
        if isinstance(value, (list, dict, *COPIED_TYPES)):
            self._containers.append((name, value, repr(value)))
        return value

    def isolate_value(self, value: Any) -> Any:
        """Return a copy or a proxy of `value`, or `value` itself if it supports neither."""
        if inspect.ismethod(value) and not inspect.isclass(value.__self__):
            return types.MethodType(value.__func__, self._get_proxy(value.__self__))
        if isinstance(value, GENERATOR_TYPES):
            return copy.deepcopy(value)
        if isinstance(value, COPIED_TYPES):
            return copy.copy(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.isolate_value, value))
        if isinstance(value, dict):
            result = copy.copy(value)
            result.update({key: self.isolate_value(item) for key, item in value.items()})
            return result
        is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType | enum.Enum)
        has_operators = any(hasattr(type(value), name) for name in OPERATORS)
        if is_code or has_operators or not hasattr(value, "__dict__"):
            return value
        return self._get_proxy(value)

    def _get_proxy(self, target: Any) -> "_Proxy":
        return self._proxies.setdefault(id(target), _Proxy(target, self))


class _Proxy:
    """Reads attributes from `target` through `owner`, and keeps assignments to itself."""

    def __init__(self, target: Any, owner: IsolatedMethod) -> None:
        object.__setattr__(self, "state", (target, owner, {}))

    def __getattribute__(self, name: str) -> Any:
        target, owner, values = object.__getattribute__(self, "state")
        if name not in values:
            descriptor = inspect.getattr_static(target, name, None)
            if isinstance(descriptor, property):
                return descriptor.__get__(self)
            if isinstance(descriptor, functools.cached_property):
                values[name] = descriptor.func(self)
            else:
                values[name] = owner.read_attribute(target, name)
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        _, owner, values = object.__getattribute__(self, "state")
        if name not in owner.assigned_names:
            owner.assigned_names.append(name)
        values[name] = value

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__call__(*arguments, **keywords)  # __getattribute__ gives the target's method
