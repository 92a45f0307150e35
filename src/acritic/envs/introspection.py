"""Read-only traversal of an environment's attributes.

Values come straight from instance dictionaries, slots and built-in containers, so no property,
`__getattr__` or other user code runs. That includes `isinstance`, which may read `__class__`.
"""

import collections
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from acritic.user_code.module_snapshot import find_module_source

MAX_OBJECTS = 2000
MAX_ITEMS = 64  # a longer list or tuple is data, and its items aren't visited
MAX_DEPTH = 12
GENERATOR_TYPES = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    random.Random,
)
# Other objects of the standard library are processes, threads, sockets, loggers and the like.
TRAVERSED_STANDARD_MODULES = {"types", "argparse", "__main__"}


class Attribute(NamedTuple):
    """A reference to one attribute or container item, from which its value can be read again."""

    container: Any  # a dict, a list, a tuple, or an object with slots
    key: Any
    label: str  # Class.attribute, for messages
    owner_type: type  # of the nearest object that isn't a built-in container
    is_per_instance: bool  # False if it is reached through a class or a module

    @property
    def value(self) -> Any:
        """The current value, or None if it has been removed."""
        try:
            for base in (dict, list, tuple):
                if has_type(self.container, base):
                    return _get_item(base, self.container, self.key)
            return _get_slots(type(self.container))[self.key].__get__(self.container)
        except (LookupError, AttributeError):
            return None


def has_type(value: object, expected: type | tuple[type, ...]) -> bool:
    """Return `isinstance(value, expected)`, without reading `value.__class__`."""
    return issubclass(type(value), expected)


def get_package(owner: type) -> str:
    """Return the top-level package that defines `owner`. A native type may name none."""
    return str(vars(owner).get("__module__", "builtins")).partition(".")[0]


def walk_attributes(env: object, module: str | None = None) -> Iterator[tuple[str, Attribute]]:
    """Yield the path and a reference for each attribute that `env` can reach, breadth first.

    A path, such as "env.solver.state", is the same in all instances. Other instances of the
    environment, of which a class or a module may keep a list, are skipped.

    Args:
        env: The environment.
        module: The name of a module whose variables are visited too. If it is given, the walk also
            enters the user's classes and modules.
    """
    visited: dict[int, object] = {}
    env_types: set[type] = set()
    roots: list[tuple[str, Any]] = [("env", env)]
    if module in sys.modules:
        roots.append(("module", vars(sys.modules[module])))
    for root_path, root in roots:
        root_attribute = Attribute({"": root}, "", "", type(env), root is env)
        pending = collections.deque([(root_path, root_attribute)])
        while pending and len(visited) < MAX_OBJECTS:
            path, parent = pending.popleft()
            value = parent.value
            if id(value) in visited or path.count(".") > MAX_DEPTH:
                continue
            if set(path.split(".")) == {"env"}:  # a wrapper, or the environment within it
                env_types.add(type(value))
            elif type(value) in env_types:
                continue
            visited[id(value)] = value
            for child in _list_children(parent, enters_code=module is not None):
                yield f"{path}.{child.key}", child
                pending.append((f"{path}.{child.key}", child))


def find_generators(env: object) -> dict[str, Attribute]:
    """Return the random generators that `env` can reach, by path."""
    return {
        path: attribute for path, attribute in walk_attributes(env) if is_generator(attribute.value)
    }


def is_generator(value: object) -> bool:
    """Return whether `value` is a random generator with a readable state."""
    return has_type(value, GENERATOR_TYPES) and not has_type(value, random.SystemRandom)


def _list_children(parent: Attribute, enters_code: bool) -> Iterator[Attribute]:
    value = parent.value
    if has_type(value, (dict, list, tuple)):
        for key in _list_keys(value, is_namespace=not parent.label):
            yield parent._replace(container=value, key=key, label=parent.label or str(key))
        return
    if has_type(value, (type, types.ModuleType)):
        if enters_code and _is_user_code(value):
            variables = dict(vars(value))
            for key in _list_keys(variables, is_namespace=True):
                yield Attribute(variables, key, f"{value.__name__}.{key}", parent.owner_type, False)
        return
    owner = type(value)
    package = get_package(owner)
    is_standard = package in sys.stdlib_module_names and package not in TRAVERSED_STANDARD_MODULES
    if is_standard or has_type(value, GENERATOR_TYPES):
        return
    class_variables = {
        key: item for base in owner.__mro__[::-1] for key, item in vars(base).items()
    }
    descriptor = class_variables.get("__dict__")
    variables = {}
    if has_type(descriptor, (types.GetSetDescriptorType, types.MemberDescriptorType)):
        variables = descriptor.__get__(value)  # type: ignore[union-attr]
    inherited = {
        key: item
        for key, item in class_variables.items()
        if key not in variables and not hasattr(type(item), "__get__")
    }
    for container, keys in (
        (variables, variables),
        (value, _get_slots(owner)),
        (inherited, inherited),
    ):
        is_per_instance = parent.is_per_instance and container is not inherited
        for key in _list_keys(keys, is_namespace=True):
            yield Attribute(container, key, f"{owner.__name__}.{key}", owner, is_per_instance)


def _list_keys(container: Any, is_namespace: bool) -> list[Any]:
    """Return no key for a long container, which is data, unless it is a namespace."""
    if not has_type(container, dict):
        length = (list if has_type(container, list) else tuple).__len__(container)
        return list(range(length)) if length <= MAX_ITEMS else []
    if dict.__len__(container) > 2 * MAX_ITEMS and not is_namespace:
        return []
    keys = list(dict.keys(container))
    return [key for key in keys if type(key) in (str, int) and not str(key).startswith("__")]


def _get_item(base: Any, container: Any, key: Any) -> Any:
    # dict.__getitem__ would call a defaultdict's __missing__, which inserts the key.
    return dict.get(container, key) if base is dict else base.__getitem__(container, key)


def _get_slots(owner: type) -> dict[str, Any]:
    items = (item for base in owner.__mro__ for item in vars(base).items())
    return {key: item for key, item in items if has_type(item, types.MemberDescriptorType)}


def _is_user_code(code: Any) -> bool:
    name = vars(code).get("__module__" if has_type(code, type) else "__name__")
    return type(name) is str and name in sys.modules and find_module_source(name) is not None
