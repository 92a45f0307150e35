"""A hash of the user's source code behind an environment or an algorithm.

Imported modules are hashed whole. The file that holds the definition is not, because it is often
the training script: changing its `train(...)` call to `resume(...)`, or "a2c" to "ppo", must not
report changed code, drop the baseline, or split the runs in `compare`. From that file, only the
statements that the definition depends on are hashed.

`run.json` stores the hash under `code`, so changing how it is computed needs a migration.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from acritic.settings import Settings
from acritic.user_code.module_snapshot import find_module_source

DEFINITION_NODES = (ast.FunctionDef, ast.ClassDef)
HASH_LENGTH = 12  # hexadecimal digits

Selector = str | int | None
"""The name of a class or function, the line number of a lambda, or None for a whole module."""


class SourceSlice(NamedTuple):
    """The part of one module that a definition depends on."""

    statements: frozenset[str]  # normalised, so without comments or formatting
    imports: frozenset[str]  # names that may be modules; a relative name starts with dots


def hash_source(*objects: object, extra_text: str = "") -> str | None:
    """Hash the user's source code behind `objects`, as it was when it was loaded.

    Paths, comments and formatting don't affect the result. No code is executed. Each user module
    that is imported, even inside a function, is recorded for `take_snapshot`.

    Args:
        *objects: Classes, functions, partial applications or instances.
        extra_text: Text to hash together with the source.

    Returns:
        The hash, or None if none of `objects` is defined in a file of the user's.
    """
    targets: list[tuple[str, Selector]] = list(dict.fromkeys(_locate_definitions(objects)))
    statements: set[str] = set()
    for module_name, selector in targets:  # imported modules are appended during the loop
        if source := find_module_source(module_name):
            source_slice = _slice_source(source.text, selector, module_name == "__main__")
            statements |= source_slice.statements
            imported_names = _resolve_imports(source_slice.imports, source.package)
            targets += {(name, None) for name in imported_names}.difference(targets)
    if not statements:
        return None
    text = "\n".join([*sorted(statements), extra_text])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:HASH_LENGTH]


def _locate_definitions(objects: Iterable[Any]) -> Iterator[tuple[str, Selector]]:
    """Yield the module name and the selector of each class or function behind `objects`."""
    for value in objects:
        if isinstance(value, functools.partial):
            yield from _locate_definitions([value.func, *value.args, *value.keywords.values()])
        elif inspect.ismethod(value):
            yield from _locate_definitions([value.__self__])
        elif inspect.isfunction(value) and value.__name__ == "<lambda>":
            yield value.__module__ or "builtins", value.__code__.co_firstlineno
        elif inspect.isfunction(value) or inspect.isclass(value):
            yield value.__module__ or "builtins", value.__name__
        else:
            settings = value.to_dict().values() if isinstance(value, Settings) else ()
            yield from _locate_definitions([type(value), *settings])


def _resolve_imports(imports: Iterable[str], package: str) -> Iterator[str]:
    """Yield the absolute name of each of `imports`, and the names of its parent packages."""
    for name in imports:
        with contextlib.suppress(ImportError):  # a relative import in a file that has no package
            parts = importlib.util.resolve_name(name, package).split(".")
            yield from itertools.accumulate(parts, "{}.{}".format)


@functools.lru_cache(maxsize=256)
def _slice_source(text: bytes, selector: Selector, is_script: bool) -> SourceSlice:
    try:
        nodes = _find_dependencies(ast.parse(text), selector, is_script)
        statements = frozenset(map(ast.unparse, nodes))
    except (SyntaxError, ValueError, RecursionError):
        # The file is partly edited, or has a very deep generated expression: hash its raw text.
        return SourceSlice(frozenset([repr(text)]), frozenset())
    imports = frozenset(name for node in nodes for name in _list_imports(node))
    return SourceSlice(statements, imports)


def _find_dependencies(tree: ast.Module, selector: Selector, is_script: bool) -> list[ast.AST]:
    """Return the selected definitions, and transitively the statements that assign their inputs."""
    body: list[ast.AST] = [node for node in tree.body if is_script or not _is_main_guard(node)]
    dependencies: list[ast.AST] = [
        node
        for node in ast.walk(tree)
        if (isinstance(node, DEFINITION_NODES) and node.name == selector)
        or (isinstance(node, ast.Lambda) and node.lineno == selector)
    ]
    if not dependencies:
        return body
    candidates = [(node, _get_written_names(node)) for node in _list_statements(body, dependencies)]
    if not is_script or any(map(_is_main_guard, tree.body)):
        # In an importable file, a top-level call may configure the simulator.
        dependencies += [
            node for node in body if isinstance(node, ast.Expr) and _get_read_names(node)
        ]
    imported_names = {
        name for node, names in candidates if any(_list_imports(node)) for name in names
    }
    for node in dependencies:  # further dependencies are appended during the loop
        # "*" matches a star import, and the node's own name matches `Env.method = ...`.
        read_names = _get_read_names(node) | {getattr(node, "name", "*"), "*"}
        for candidate, written_names in candidates:
            if isinstance(candidate, ast.Expr):
                # `table.update(...)` modifies `table`, but `acritic.train(...)` modifies no module.
                written_names = written_names - imported_names
            if written_names & read_names and candidate not in dependencies:
                dependencies.append(candidate)
    return dependencies


def _list_statements(body: Iterable[ast.AST], definitions: list[ast.AST]) -> Iterator[ast.AST]:
    """Yield the statements of `body` and of the scopes that enclose `definitions`.

    An import of several names is split into one statement for each name.
    """
    for node in body:
        if isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif _is_main_guard(node) or (
            node not in definitions and any(child in definitions for child in ast.walk(node))
        ):
            yield from _list_statements(ast.iter_child_nodes(node), definitions)
        elif isinstance(node, ast.stmt):
            yield node


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _get_read_names(node: ast.AST) -> set[str]:
    """Return the names that `node` reads from its enclosing scope."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in _get_read_names(child)}
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.walk(node):  # parameters and assigned variables are local
            if isinstance(child, ast.arg):
                names.discard(child.arg)
            elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
                names.discard(child.id)
        names |= _get_read_names(node.args) | _get_declared_globals(node)
    return names


def _get_written_names(node: ast.AST) -> set[str]:
    """Return the names that `node` binds, or whose objects it may modify."""
    if isinstance(node, DEFINITION_NODES):
        return {node.name} | _get_declared_globals(node)
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _get_root_names(node.value.func)
    if isinstance(getattr(node, "ctx", None), ast.Store) and _get_root_names(node):
        return _get_root_names(node)
    return {name for child in ast.iter_child_nodes(node) for name in _get_written_names(child)}


def _get_root_names(node: ast.AST) -> set[str]:
    """Return `{"a"}` for `a.b[c]`, or an empty set if the expression starts with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _get_declared_globals(node: ast.AST) -> set[str]:
    declarations = (child for child in ast.walk(node) if isinstance(child, ast.Global))
    return {name for declaration in declarations for name in declaration.names}


def _list_imports(node: ast.AST) -> Iterator[str]:
    for child in ast.walk(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            prefix = "." * child.level + (f"{child.module}." if child.module else "")
            yield from (prefix + alias.name for alias in child.names)
