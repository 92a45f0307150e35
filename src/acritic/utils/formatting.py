"""Formatting numbers, settings and tables as plain text."""

import json
import os
from collections.abc import Mapping, Sequence

import tomli_w


def format_number(value: float) -> str:
    """Format `value` with one decimal from 10 to 1e12, and otherwise three significant digits."""
    return f"{value:,.1f}" if 10 <= abs(value) < 1e12 else f"{value:.3g}"


def format_setting(value: object) -> str:
    """Format a setting's value from `run.json` as it would be written on the command line."""
    if isinstance(value, dict) and list(value) == ["custom"]:
        value = value["custom"]
    return value if isinstance(value, str) else json.dumps(value).replace("null", "none")


def escape_unprintable(text: str) -> str:
    """Escape unprintable characters, so that `text` from a file can't control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, as in "1 seed" and "2 seeds"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each of `rows`, with the first column left-aligned and the rest right."""
    rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in rows
    ]


def format_toml(values: Mapping[str, object], comments: Sequence[str]) -> str:
    """Return a TOML document with `comments` at the top, followed by `values`.

    None is written as "none". A value that TOML can't represent is omitted, with a comment.
    """
    converted = {}
    comments = list(comments)
    for name, value in values.items():
        try:
            converted[name] = _to_toml_value("none" if value is None else value)
        except TypeError:
            comments.append(f"{name} has no form in TOML, so give it again yourself.")
    header = "".join(f"# {escape_unprintable(comment)}\n" for comment in comments)
    return header + tomli_w.dumps(converted)


def _to_toml_value(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _to_toml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_toml_value(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float):
        return value
    raise TypeError(value)
