"""A search's journal needs no more of the filesystem than a run does, and holds no error text."""

import errno
import os
from pathlib import Path

import pytest

from acritic.studies.tune.journal import SearchJournal


def add_trial(directory, score, error):
    journal = SearchJournal(directory, {}, {})
    journal.finish_trial(journal.start_trial(), len(journal.trials), score, error)


@pytest.mark.parametrize("operation", ["fsync", "append"])
def test_journal_is_written_without_an_unsupported_operation(operation, tmp_path, monkeypatch):
    open_path = Path.open

    def reject_fsync(descriptor):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    def reject_append(path, mode="r", *arguments, **options):
        if "a" in mode:
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return open_path(path, mode, *arguments, **options)

    if operation == "fsync":
        monkeypatch.setattr(os, "fsync", reject_fsync)
    else:
        monkeypatch.setattr(Path, "open", reject_append)
    add_trial(tmp_path, 2.5, None)
    (tmp_path / "tune.json").unlink()
    assert [trial.score for trial in SearchJournal(tmp_path, {}, {}).trials] == [2.5]


def test_error_text_is_stored_only_in_the_private_record(tmp_path):
    add_trial(tmp_path, 2.5, None)
    add_trial(tmp_path, None, "bad token MARKER")
    assert SearchJournal(tmp_path, {}, {}).trials[1].error == "bad token MARKER"
    for name in ("tune.json", "journal.log"):
        assert "MARKER" not in (tmp_path / name).read_text()
