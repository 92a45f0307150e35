"""Deciding which runs share a task, and giving each task a title that holds no secret."""

import collections
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from acritic.envs.redaction import format_kwargs


class TaskIdentity(NamedTuple):
    """What a run's metadata says about its task: its environments and their arguments."""

    title: str
    basic_title: str  # derived from `description` alone, so it is equal across stored formats
    description: str  # the names, kwargs and source hashes, which every stored format has
    fingerprints: str | None  # None before format 3
    # The run or its sweep, if the task may differ from others in something that wasn't recorded.
    unverified_origin: Hashable

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], origin: Hashable) -> Self:
        """Return the identity of a run's task.

        Args:
            metadata: The run's `run.json`.
            origin: A value that is equal only for runs that were started together.
        """
        roles = ["env", "eval_env"] if metadata["eval_env"] else ["env"]
        title, basic_title = (
            ", scored on ".join(_format_title(metadata[role], texts.get(role)) for role in roles)
            for texts in (metadata.get("kwargs_text") or {}, {})
        )
        parts = [[metadata[role], metadata.get("code", {}).get(role)] for role in roles]
        description = json.dumps(parts, sort_keys=True)
        if metadata.get("fingerprints"):
            fingerprints = json.dumps(metadata["fingerprints"], sort_keys=True)
            return cls(title, basic_title, description, fingerprints, None)
        is_described = all(_is_fully_described(metadata, role) for role in roles)
        return cls(title, basic_title, description, None, None if is_described else origin)

    @property
    def is_recorded(self) -> bool:
        """Whether the metadata holds everything that distinguishes the task."""
        return self.unverified_origin is None


def assign_titles(identities: Sequence[TaskIdentity]) -> list[str]:
    """Return a title for each of `identities`, equal only where the tasks are verified equal."""
    fingerprints_by_description = collections.defaultdict(set)
    for identity in identities:
        if identity.fingerprints:
            fingerprints_by_description[identity.description].add(identity.fingerprints)
    numbers_by_title: dict[str, dict[TaskIdentity, int]] = collections.defaultdict(dict)
    tasks = []
    for task in identities:
        candidates = fingerprints_by_description[task.description]
        if task.is_recorded and len(candidates) == 1:
            # A run without fingerprints joins the only task that matches its description.
            task = task._replace(fingerprints=min(candidates))
        numbers = numbers_by_title[task.title]
        numbers.setdefault(task, len(numbers) + 1)
        tasks.append(task)
    titles = []
    for task in tasks:
        numbers = numbers_by_title[task.title]
        titles.append(f"{task.title} #{numbers[task]}" if len(numbers) > 1 else task.title)
    return titles


def _is_fully_described(metadata: Mapping[str, Any], role: str) -> bool:
    """Return whether `metadata`, which has no fingerprints, holds all the env's arguments."""
    env = metadata[role]
    if env["kwargs"] is None or str(env["name"]).endswith(" (changed)"):
        return False
    if env["id"] is not None or env["kwargs"]:
        return True
    # An instance's arguments were never recorded. Its run had envs=1 and a numeric eval_share.
    env_count = metadata["algorithm"]["settings"].get("envs")
    return bool(env_count != 1 or metadata["options"]["eval_share"] == "auto")


def _format_title(env: Mapping[str, Any], kwargs_text: str | None) -> str:
    if env["kwargs"] is None:
        arguments = kwargs_text or "with Python objects as arguments"
    else:
        arguments = format_kwargs(env["kwargs"])
    return f"{env['name']} ({arguments})" if arguments else str(env["name"])
