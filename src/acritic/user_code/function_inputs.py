"""The definition of a user's function, and the global and closure values that it reads."""

import ast
import collections
import contextlib
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from acritic.user_code.module_snapshot import find_module_source


def describe_function(function: FunctionType) -> tuple[Any, dict[str, Any]]:
    """Return the normalised source of `function`, and the external values that it reads.

    Source is preferred to bytecode, which differs between Python versions. Bytecode is returned if
    the source is missing or ambiguous, as for two lambdas on one line.
    """
    code_objects = list(_walk_code(function.__code__))
    local_names = {name for code in code_objects for name in code.co_varnames + code.co_cellvars}
    values = {
        name: function.__globals__[name]
        for code in code_objects
        for name in code.co_names
        if name in function.__globals__ and name not in local_names
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    nodes = _find_definitions(function)
    if nodes:
        values = _select_used_values(values, nodes)
    if len(nodes) == 1:
        return ast.unparse(nodes[0]), values
    bytecode = []
    for code in code_objects:
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        bytecode.append((code.co_code, code.co_names, constants))
    return bytecode, values


def _select_used_values(values: dict[str, Any], nodes: list[ast.AST]) -> dict[str, Any]:
    """Return the parts of `values` that `nodes` read.

    If the source reads only `args.mass` or `config["mass"]`, other fields are omitted.
    """
    used = {}
    for parent in (descendant for node in nodes for descendant in ast.walk(node)):
        for child in ast.iter_child_nodes(parent):
            if not isinstance(child, ast.Name) or child.id not in values:
                continue
            value = values[child.id]
            fields: dict[Any, Any] = {}
            key: Any = None
            if isinstance(parent, ast.Attribute):
                fields = getattr(value, "__dict__", {})
                key = parent.attr
            elif isinstance(parent, ast.Subscript) and isinstance(parent.slice, ast.Constant):
                fields = value if type(value) is dict else {}
                key = parent.slice.value
            is_library = isinstance(value, ModuleType) and not find_module_source(value.__name__)
            if key in fields and not is_library and not isinstance(value, type):
                used[ast.unparse(parent)] = fields[key]
            else:
                used[child.id] = value
    return used


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _find_definitions(function: FunctionType) -> list[ast.AST]:
    code = function.__code__
    source = find_module_source(function.__globals__.get("__name__", "builtins"))
    text: str | bytes
    if source and source.path == code.co_filename:
        text = source.text
    else:
        text = "".join(linecache.getlines(code.co_filename))  # this includes notebook cells
    return _index_definitions(text).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=32)
def _index_definitions(text: str | bytes) -> dict[tuple[str, int], list[ast.AST]]:
    """Index the functions and lambdas in `text` by name and first line."""
    index: dict[tuple[str, int], list[ast.AST]] = collections.defaultdict(list)
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Lambda):
                index["<lambda>", node.lineno].append(node)
            elif isinstance(node, ast.FunctionDef):
                first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                index[node.name, first_line].append(node)
    return index
