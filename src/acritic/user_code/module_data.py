"""Checksums of module variables, which show whether a worker's fresh import reproduces them."""

import inspect
import sys
import zlib

import cloudpickle

from acritic.user_code import module_snapshot

# A worker doesn't import the script: the variables that its environment uses are pickled with it.
SCRIPT_MODULE_NAMES = {"__main__", "__mp_main__"}
CODE_PREDICATES = (inspect.isroutine, inspect.isclass, inspect.ismodule, inspect.isdatadescriptor)


def hash_module_variables() -> dict[str, int]:
    """Return a checksum of the global and class variables of each imported user module."""
    checksums = {}
    imported_names = module_snapshot.take_snapshot().keys() & sys.modules.keys()
    for name in imported_names - SCRIPT_MODULE_NAMES:
        module = sys.modules[name]
        classes = [
            value
            for value in vars(module).values()
            if inspect.isclass(value) and value.__module__ == name
        ]
        checksums[name] = hash_pickled_value(list(map(_hash_variables, [module, *classes])))
    return checksums


def hash_pickled_value(value: object) -> int:
    """Return a checksum of the pickle of `value`, or 0 if it can't be pickled.

    Unlike `ObjectHasher`, this covers the state of random generators.
    """
    try:
        return zlib.crc32(cloudpickle.dumps(value))
    except Exception:  # such as a lock or a socket, which each process creates for itself
        return 0


def _hash_variables(owner: object) -> list[tuple[str, int]]:
    """Return the name and checksum of each data attribute of the module or class `owner`."""
    return [
        (name, hash_pickled_value(value))
        for name, value in dict(vars(owner)).items()
        if not name.startswith(("__", "_abc"))
        and not any(is_code(value) for is_code in CODE_PREDICATES)
    ]
