"""Validated settings, each defined once for keyword arguments, flags, TOML keys and stored JSON."""

import copy
import dataclasses
import functools
import inspect
import math
import numbers
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, dataclass_transform

from acritic.errors import AcriticError, suggest_close_match
from acritic.sb3_arguments import get_sb3_hint

AUTO: Any = "auto"
"""The default of a setting that is chosen from the environment and the step budget."""

ObservationKeys = str | Sequence[str] | None
"""A list of keys, or one comma-separated string. It is stored as the sorted string."""


def setting(
    default: Any,
    help: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
) -> Any:
    """Declare a field of an algorithm as a keyword argument, a command-line flag and a TOML key.

    The field's annotation gives its type: `float`, `int`, `bool` or a `Literal`, optionally with
    `| None`.

    Args:
        default: The default value, or `AUTO` to have `Algorithm.defaults` choose it.
        help: The text that `--help` shows.
        low: An inclusive lower bound.
        above: An exclusive lower bound.
        high: An inclusive upper bound.

    Returns:
        A dataclass field, to assign in the class body.
    """
    metadata = {"help": help, "low": low, "above": above, "high": high}
    return dataclasses.field(default=default, metadata=metadata)


class SettingDefinition(NamedTuple):
    """A setting's name and type, with the arguments that `setting` was given for it."""

    name: str
    allowed_types: tuple[Any, ...]  # the members of the field's union annotation
    default: Any
    help: str = ""
    low: float | None = None
    above: float | None = None
    high: float | None = None

    @property
    def choices(self) -> tuple[str, ...]:
        """The strings that a `Literal` annotation allows; empty for any other setting."""
        literals = [hint for hint in self.allowed_types if typing.get_origin(hint) is Literal]
        return tuple(choice for literal in literals for choice in typing.get_args(literal))

    def parse(self, value: Any) -> Any:
        """Convert `value` to this setting's type. A string is read as a command-line value.

        Raises:
            AcriticError: If `value` has the wrong type, or is out of range.
        """
        if _is_auto(value) and self.default == AUTO:
            return AUTO
        if types.NoneType in self.allowed_types and (value is None or str(value).lower() == "none"):
            return None
        if self.choices:
            return self._parse_choice(value)
        if Sequence[str] in self.allowed_types:
            return self._parse_keys(value)
        if bool in self.allowed_types:
            return self._parse_bool(value)
        if int in self.allowed_types or float in self.allowed_types:
            return self._parse_number(value)
        return value

    def _parse_choice(self, value: Any) -> Any:
        accepts_callable = len(self.allowed_types) > 1
        if value in self.choices or (callable(value) and accepts_callable):
            return value
        hint = suggest_close_match(str(value), self.choices)
        raise self._make_error(value, "one of " + ", ".join(self.choices), hint)

    def _parse_keys(self, value: Any) -> str | None:
        keys = [key.strip() for key in value.split(",")] if isinstance(value, str) else value
        is_collection = isinstance(keys, list | tuple | set)
        if not (is_collection and all(isinstance(key, str) and "," not in key for key in keys)):
            raise self._make_error(value, "a list of keys, each a string with no comma")
        return ",".join(sorted(set(keys))) or None

    def _parse_bool(self, value: Any) -> bool:
        text = str(value).lower()
        if text not in ("true", "false"):
            raise self._make_error(value, "true or false")
        return text == "true"

    def _parse_number(self, value: Any) -> float:
        requires_integer = float not in self.allowed_types
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (requires_integer and not number.is_integer()):
            raise self._make_error(value, "a whole number" if requires_integer else "a number")
        if self.low is not None and number < self.low:
            raise self._make_error(value, f"at least {self.low:,}")
        if self.above is not None and number <= self.above:
            raise self._make_error(value, f"above {self.above:,}")
        if self.high is not None and number > self.high:
            raise self._make_error(value, f"at most {self.high:,}")
        return int(number) if requires_integer else number

    def _make_error(self, value: Any, expected: str, hint: str = "") -> AcriticError:
        return AcriticError(f"{self.name} must be {expected}, not {value!r}.{hint}")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Base class of frozen, keyword-only dataclasses whose fields are validated on construction.

    An instance records which settings its caller gave, so that an automatic choice never
    overrides one, even where the given value equals the default.

    Raises:
        AcriticError: On construction, for a positional argument, an unknown name or a bad value.
    """

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field]]
    _explicit_names: typing.ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        # A dataclass would ignore `gamma = 0.9`, which has no annotation, so copy the parent's.
        annotations = inspect.get_annotations(cls)
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls) and name not in annotations:
                annotations[name] = field.type
        cls.__annotations__ = annotations
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __new__(cls, *positional: Any, **values: Any) -> Self:
        if positional:
            raise AcriticError(
                f"{cls.__name__} takes only keyword settings, not {positional[0]!r:.40}. Pass the "
                f"environment to train: acritic.train({cls.__name__}(...), env, steps)."
            )
        check_setting_names(values, get_setting_definitions(cls), cls.__name__)
        instance = super().__new__(cls)
        object.__setattr__(instance, "_explicit_names", _get_explicit_names(values))
        return instance

    def __post_init__(self) -> None:
        for name, definition in get_setting_definitions(type(self)).items():
            object.__setattr__(self, name, definition.parse(getattr(self, name)))

    @property
    def explicit_names(self) -> frozenset[str]:
        """The names of the settings that the user gave a value other than "auto"."""
        return self._explicit_names

    def with_explicit_names(self, names: Iterable[str]) -> Self:
        """Return a copy in which exactly the settings in `names` count as explicit."""
        result = copy.copy(self)
        object.__setattr__(result, "_explicit_names", frozenset(names))
        return result

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, which count as explicit."""
        names = (self.explicit_names - changes.keys()) | _get_explicit_names(changes)
        return dataclasses.replace(self, **changes).with_explicit_names(names)

    def is_unset(self, name: str) -> bool:
        """Return whether neither the user nor a preset has chosen the setting `name`."""
        default = get_setting_definitions(type(self))[name].default
        return name not in self.explicit_names and getattr(self, name) == default

    def with_defaults(self, **values: Any) -> Self:
        """Return a copy in which each unset setting takes its entry of `values`."""
        return self.with_resolved(**{name: values[name] for name in values if self.is_unset(name)})

    def with_resolved(self, **values: Any) -> Self:
        """Return a copy with automatically chosen `values`, which don't count as explicit."""
        return dataclasses.replace(self, **values).with_explicit_names(self.explicit_names)

    def with_required(self, reason: str, /, **values: Any) -> Self:
        """Return a copy with `values`, which the run needs because of `reason`.

        Raises:
            AcriticError: If the user gave one of these settings another value.
        """
        for name, required in values.items():
            if name in self.explicit_names and (actual := getattr(self, name)) != required:
                raise AcriticError(
                    f"{name}={actual!r} can't be used: {reason}. "
                    f"Omit {name}, or set it to {required!r}."
                )
        return self.with_resolved(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the value of every setting, by name."""
        return {name: getattr(self, name) for name in get_setting_definitions(type(self))}


def get_setting_definitions(cls: type[Settings]) -> dict[str, SettingDefinition]:
    """Return the definition of each setting of `cls`, by name.

    A subclass that only changes a setting's default inherits its help text and range.
    """
    # The cast is for mypy, which takes a frozen dataclass's type to be unhashable.
    return _build_setting_definitions(typing.cast(Any, cls))


def check_setting_names(given: Mapping[str, Any], known: Mapping[str, Any], owner: str) -> None:
    """Check that every key of `given` is a key of `known`.

    Args:
        given: The user's values, by name.
        known: The accepted settings, by name.
        owner: The name of what the settings belong to, for the error message.

    Raises:
        AcriticError: For the first unknown name, with the setting that was probably meant.
    """
    for name in given:
        if name not in known:
            hint = get_sb3_hint(name, known) or suggest_close_match(name, known)
            hint = hint or f" Its settings are: {', '.join(known)}."
            raise AcriticError(f"{owner} has no setting {name!r}.{hint}")


def is_json_scalar(value: Any) -> bool:
    """Return whether a setting's `value` can be stored as JSON; any other is a user's object."""
    return value is None or isinstance(value, str | numbers.Real)


def serialise_setting(value: Any) -> Any:
    """Return `value` as JSON. An object is stored by name, which detects a later replacement."""
    if is_json_scalar(value):
        return value
    return {"custom": getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))}


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO


def _get_explicit_names(values: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in values.items() if not _is_auto(value))


@functools.cache
def _build_setting_definitions(cls: type[Settings]) -> dict[str, SettingDefinition]:
    hints = typing.get_type_hints(cls)
    definitions = {}
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        allowed_types = typing.get_args(hint) if is_union else (hint,)
        metadata = _find_field_metadata(cls, field.name)
        definitions[field.name] = SettingDefinition(
            field.name, allowed_types, field.default, **metadata
        )
    return definitions


def _find_field_metadata(cls: type, name: str) -> Mapping[str, Any]:
    """Return the help text and range from the nearest class that declares `name` by `setting`."""
    for base in cls.mro():
        field = getattr(base, "__dataclass_fields__", {}).get(name)
        if field and field.metadata:
            return field.metadata
    return {}
