import tempfile

import pytest


@pytest.fixture(autouse=True)
def isolate_watched_directories(monkeypatch, tmp_path_factory):
    """Probing lists the working and temporary directories, where other processes write files."""
    directory = tmp_path_factory.mktemp("watched")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
