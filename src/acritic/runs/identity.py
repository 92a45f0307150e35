"""Identifying the environments of a run record, and redacting what must stay in `run.json`.

A run has up to two environments. Each has a role, "env" or "eval_env", which is its key in the
mappings of this module and in the record.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from acritic.envs.redaction import format_kwargs, redact_kwargs
from acritic.envs.resolution import ResolvedEnv
from acritic.storage.migrations import Metadata

ENV_ROLES = ("env", "eval_env")
# The keys of a record whose values are derived from `env_kwargs`, and so may reveal a secret.
ENV_RECORD_KEYS = (*ENV_ROLES, "code", "fingerprints", "kwargs_text", "examination")

_inherited_fingerprints = contextvars.ContextVar[Mapping[str, str]]("inherited_fingerprints")


def compute_fingerprints(envs: Mapping[str, ResolvedEnv]) -> dict[str, str]:
    """Return the fingerprint of each of `envs`, by role, or the one that is inherited."""
    inherited = _inherited_fingerprints.get({})
    return {role: inherited.get(role) or env.compute_fingerprint() for role, env in envs.items()}


@contextlib.contextmanager
def inherit_fingerprints(fingerprints: Mapping[str, str]) -> Iterator[None]:
    """Make `compute_fingerprints` return `fingerprints`, within the `with` block.

    The runs of a study receive pickled copies of its objects, whose fingerprints may differ.
    """
    token = _inherited_fingerprints.set(fingerprints)
    try:
        yield
    finally:
        _inherited_fingerprints.reset(token)


def format_env_kwargs(envs: Mapping[str, ResolvedEnv]) -> dict[str, str]:
    """Return the redacted kwargs of each of `envs` as text, even those that JSON can't hold."""
    return {role: format_kwargs(env.kwargs) for role, env in envs.items()}


def describe_envs(envs: Mapping[str, ResolvedEnv]) -> Metadata:
    """Return the entries of a record for `envs` that `has_env_changed` compares."""
    return {
        **{role: env.to_dict() for role, env in envs.items()},
        "code": {role: env.source_digest for role, env in envs.items()},
        "fingerprints": compute_fingerprints(envs),
    }


def has_env_changed(stored: Mapping[str, Any], current: Mapping[str, Any], role: str) -> bool:
    """Return whether the records `stored` and `current` describe different environments in `role`.

    If either record has no fingerprint, as in format 2, the digests of the source are compared.
    """
    if stored.get(role) != current.get(role):
        return True
    before, after = (record.get("fingerprints", {}).get(role) for record in (stored, current))
    if before and after:
        return bool(before.partition("-")[0] != after.partition("-")[0])
    return role in stored["code"] and stored["code"][role] != current["code"].get(role)


def redact_env(env: Mapping[str, Any] | None) -> Metadata | None:
    """Return the description `env` with its kwargs redacted."""
    if env is None:
        return None
    return {**env, "kwargs": env["kwargs"] and redact_kwargs(env["kwargs"])}


def redact_record(record: Mapping[str, Any]) -> Metadata:
    """Return a copy of `record` that is safe to share."""
    envs = {role: redact_env(record[role]) for role in ENV_ROLES}
    return {**record, **envs, "code": {}, "fingerprints": {}, "examination": {}}
