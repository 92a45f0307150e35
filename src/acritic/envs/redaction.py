"""Redaction of `env_kwargs`. Any text may be a secret, so only names and numbers are shown."""

import contextlib
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

REDACTED = "<redacted>"
MAX_FORMATTED_ITEMS = 20
MIN_REDACTED_LENGTH = 4  # in a message; replacing shorter strings would corrupt ordinary words


def redact_value(value: Any) -> Any:
    """Return `value` with `REDACTED` for all but numbers, and lists and dicts of them.

    The keys of a dict count as names only if all are identifiers.
    """
    if isinstance(value, dict) and all(str(key).isidentifier() for key in value):
        return redact_kwargs(value)
    if isinstance(value, list):
        return [redact_value(item) for item in value]
    return value if type(value) in (bool, int, float) else REDACTED


def redact_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with their names intact and each value redacted by `redact_value`."""
    return {name: redact_value(value) for name, value in kwargs.items()}


def format_kwargs(kwargs: Mapping[str, Any]) -> str:
    """Return redacted text such as `g=9.8, load=(0, 1), url=<redacted>`."""
    return ", ".join(f"{name}={_format_value(kwargs[name])}" for name in sorted(kwargs, key=str))


def _format_value(value: Any) -> str:
    if value is None or isinstance(value, numbers.Real):
        return str(value).lower()
    if isinstance(value, dict) and isinstance(redact_value(value), dict):
        return f"{{{format_kwargs(value)}}}"
    if isinstance(value, list | tuple) and len(value) <= MAX_FORMATTED_ITEMS:
        items = ", ".join(map(_format_value, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return REDACTED


def is_redacted(value: Any) -> bool:
    """Return whether `value` is `REDACTED`, or contains it in nested lists and dicts."""
    if isinstance(value, dict | list):
        return any(map(is_redacted, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == REDACTED


def restore_value(value: Any, original: Any) -> Any:
    """Replace each `REDACTED` in `value` with the item of `original` at that position, if any."""
    if not is_redacted(value):
        return value
    if isinstance(value, str):
        return original
    if isinstance(value, dict) and isinstance(original, dict):
        return {key: restore_value(value[key], original.get(key, REDACTED)) for key in value}
    if isinstance(value, list) and isinstance(original, list) and len(value) == len(original):
        return list(map(restore_value, value, original))
    return value


def find_strings(value: Any) -> Iterator[str]:
    """Yield the text values in nested containers, and the credentials and queries of URLs."""
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_strings(item)
    elif isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
        yield from (text, repr(text)[1:-1])
        with contextlib.suppress(ValueError):
            url = urlsplit(text)
            yield from (url.username or "", url.password or "")
            yield from (parameter for _, parameter in parse_qsl(url.query))


def redact_message(message: str, strings: Iterable[str]) -> str:
    """Replace each of `strings` in `message`, which the user's code may have written."""
    long_strings = [text for text in strings if len(text) >= MIN_REDACTED_LENGTH]
    if not long_strings:
        return message
    long_strings.sort(key=len, reverse=True)
    return re.sub("|".join(map(re.escape, long_strings)), REDACTED, message)
