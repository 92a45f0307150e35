"""`private/run.json`: values that a search needs, but redacts from files that users share."""

import filecmp
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acritic.envs.redaction import REDACTED, is_redacted, redact_kwargs, restore_value
from acritic.errors import AcriticError
from acritic.runs.directory import RECORD_FILE
from acritic.runs.identity import ENV_ROLES, has_env_changed
from acritic.storage import files
from acritic.storage.migrations import Metadata

BEST_CONFIG_FILE = "best.toml"
PRIVATE_RECORD_FILE = Path("private", RECORD_FILE)
SOURCE_KEYS = ("eval_env", "start_from")  # of best.toml: each is a name, a path or an object


class PrivateRecord:
    """Holds the search's `task`, the `config` values that best.toml redacts, and trial `errors`."""

    def __init__(self, search_directory: Path) -> None:
        self.search_directory = search_directory
        self.path = search_directory / PRIVATE_RECORD_FILE
        self.config_path = search_directory / BEST_CONFIG_FILE
        self.config_backup_path = self.path.with_name(BEST_CONFIG_FILE)
        self.content: Metadata = {"task": None, "config": {}, "errors": {}}
        if self.path.exists():
            stored = files.read_json(self.path)
            with files.guard_read(self.path):
                self.content = {key: stored[key] and dict(stored[key]) for key in self.content}

    def import_listing(self, listing: Metadata) -> None:
        """Store the kwargs and errors from an earlier version's `tune.json`, and its best.toml."""
        envs: Metadata = {role: listing["terms"].get(role) for role in ENV_ROLES}
        errors = {
            str(trial["number"]): trial["error"] for trial in listing["trials"] if trial["error"]
        }
        self._update_content(task=envs | {"code": {}}, errors=errors)
        if self.config_path.is_file():
            with files.write_atomically(self.config_backup_path) as temporary_path:
                temporary_path.write_bytes(self.config_path.read_bytes())

    def has_config_backup(self) -> bool:
        """Return whether best.toml equals the backup that `import_listing` made."""
        paths = self.config_path, self.config_backup_path
        return all(path.is_file() for path in paths) and filecmp.cmp(*paths, shallow=False)

    def store_envs(self, metadata: Metadata, config: Mapping[str, Any], has_trials: bool) -> None:
        """Store the identity of the search's environments, and the values that best.toml redacts.

        Args:
            metadata: The `run.json` of a run of the search.
            config: The arguments of `tune` that name environments and the initial policy.
            has_trials: Whether the search has trials, so that its environments may not change.

        Raises:
            AcriticError: If the search has trials on another environment.
        """
        with files.guard_read(self.path):
            stored = self.content["task"] if has_trials else None
            for role in ENV_ROLES:
                if stored and has_env_changed(stored, metadata, role):
                    raise AcriticError(
                        f"{self.search_directory} holds a search that differs in {role}: in an "
                        "argument, an attribute, an input file or the code. Choose a new "
                        f"directory or, if the environment is the same, delete {self.path}"
                    )
        values = {
            f"{role}_kwargs": metadata[role]["kwargs"] for role in ENV_ROLES if metadata[role]
        }
        for key in SOURCE_KEYS:
            if isinstance(config[key], str | os.PathLike):
                values[key] = os.fspath(config[key])
        envs = {key: metadata[key] for key in (*ENV_ROLES, "code", "fingerprints")}
        self._update_content(task=envs, config=values)

    def add_error(self, trial_number: int, message: str) -> None:
        """Store the error message of a failed trial."""
        self._update_content(errors=self.content["errors"] | {str(trial_number): message})

    def get_error(self, trial_number: int) -> str | None:
        """Return the error message of a failed trial, if it is stored."""
        return self.content["errors"].get(str(trial_number))

    def _update_content(self, **changes: Any) -> None:
        if self.path.parent.is_symlink():
            raise AcriticError(
                f"{self.path.parent} is a symbolic link. Replace it with the directory itself."
            )
        self.content |= changes
        with files.guard_write(self.path):
            self.path.parent.mkdir(exist_ok=True)
        files.write_json(self.path, self.content)


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` for best.toml, without text kwargs, absolute paths or Python objects."""
    redacted = dict(config)
    for key in config.keys() & {"env_kwargs", "eval_env_kwargs"}:
        redacted[key] = redact_kwargs(config[key])
    for key in config.keys() & SOURCE_KEYS:
        if not isinstance(config[key], str | os.PathLike) or os.path.isabs(config[key]):
            redacted[key] = REDACTED
    return redacted


def restore_config(config: Mapping[str, Any], config_path: Path) -> dict[str, Any]:
    """Return `config` with its redacted values read from the search that wrote `config_path`.

    Raises:
        AcriticError: If a redacted value is not stored there.
    """
    if not is_redacted(dict(config)):
        return dict(config)
    private_record = PrivateRecord(config_path.parent)
    originals = private_record.content["config"] or {}
    restored = {key: restore_value(config[key], originals.get(key) or REDACTED) for key in config}
    for key, value in restored.items():
        if is_redacted(value):
            raise AcriticError(
                f"{config_path} has {REDACTED} in {key}, and {private_record.path} doesn't have "
                f"the value. Give it with --{key.replace('_', '-')}, or in the file."
            )
    return restored
