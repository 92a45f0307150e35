"""Optuna's journal storage, adapted to survive a killed process and restricted filesystems."""

import json
import threading
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from acritic.storage import files

MAX_JOURNAL_BYTES = 2**28


def open_study(path: Path) -> optuna.Study:
    """Load or create the study in the journal file `path`, whose directory must be locked."""
    storage = JournalStorage(_JournalBackend(path))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna logs the creation of a study
    try:
        return optuna.create_study(
            storage=storage, study_name="search", direction="maximize", load_if_exists=True
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


class _JournalBackend(JournalFileBackend):
    """Uses a thread lock, because Optuna's lock file would remain after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = b""
        if path.exists():
            files.check_size(path, MAX_JOURNAL_BYTES)
            content = path.read_bytes()
        with files.write_atomically(path) as temporary_path:  # drop a partly written last line
            temporary_path.write_bytes(content[: content.rfind(b"\n") + 1])
        super().__init__(str(path), threading.Lock())  # type: ignore[arg-type]

    def read_logs(self, log_number_from: int) -> Any:
        files.check_ownership(self.path)  # a replaced directory holds another search's trials
        return super().read_logs(log_number_from)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Append `logs`. Optuna's own method fails on a filesystem that doesn't support fsync."""
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode()
        try:
            with files.guard_write(self.path):
                with self.path.open("ab") as file:
                    file.write(lines)
                files.flush_to_disk(self.path)
        except files.WriteDeniedError:
            # Some mounts can replace a file but not append to one.
            with files.write_atomically(self.path) as temporary_path:
                temporary_path.write_bytes(self.path.read_bytes() + lines)
