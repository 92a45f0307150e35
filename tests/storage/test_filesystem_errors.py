"""Runs on file systems that lack `fsync` or locks, and with files that Windows keeps locked."""

import errno
import fcntl
import os
import stat
import time
from pathlib import Path

import pytest
from support.training import disable_curve_drawing, has_same_weights, resume, train  # noqa: F401

import acritic
from acritic import AcriticError
from acritic.runs import curve
from acritic.runs.curve import draw_curve
from acritic.runs.metrics import read_metrics_csv


def raise_os_error(code):
    raise OSError(code, os.strerror(code))


def fail_directory_fsync(monkeypatch, code):
    def fsync_fn(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise_os_error(code)

    monkeypatch.setattr(os, "fsync", fsync_fn)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES])
def test_a_mount_that_cannot_flush_a_directory_is_usable(code, tmp_path, monkeypatch):
    fail_directory_fsync(monkeypatch, code)
    assert has_same_weights(train(out=tmp_path / "run").policy, acritic.load(tmp_path / "run"))


def test_a_failing_disk_is_reported(tmp_path, monkeypatch):
    fail_directory_fsync(monkeypatch, errno.EIO)
    with pytest.raises(AcriticError, match="Input/output error"):
        train(out=tmp_path / "run")


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_without_flock_the_lock_is_a_file_that_the_error_names(code, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: raise_os_error(code))
    path = tmp_path / "run"

    def try_to_resume(report):
        with pytest.raises(AcriticError, match=r"If there is none, delete .*\.lock") as error:
            resume(path)
        assert Path(str(error.value).partition("delete ")[2]).is_file()
        report.stop()

    assert train(out=path, callback=try_to_resume).status == "callback"
    assert resume(path).status == "finished"


@pytest.fixture
def locked_patterns(monkeypatch):
    """A set of glob patterns. Changing a file that matches one is denied, as on Windows."""
    patterns = set()

    def patch_method(name, get_changed_path):
        original = getattr(Path, name)

        def call_unless_locked(path, *arguments, **options):
            changed = get_changed_path(path, *arguments)
            if changed and changed.exists() and any(map(changed.match, [*patterns])):
                raise_os_error(errno.EACCES)
            return original(path, *arguments, **options)

        monkeypatch.setattr(Path, name, call_unless_locked)

    patch_method("replace", lambda path, target: target)
    patch_method("unlink", lambda path, *_: path)
    patch_method("open", lambda path, mode="r", *_: mode[0] in "aw" and path)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    return patterns


@pytest.mark.parametrize("name", ["policy.safetensors", "run.json", "state.safetensors"])
def test_a_run_waits_for_a_locked_file(name, locked_patterns, tmp_path, monkeypatch):
    delays = []

    def unlock_after_three_seconds(seconds):
        delays.append(seconds)
        if sum(delays) >= 3:
            locked_patterns.clear()

    monkeypatch.setattr(time, "sleep", unlock_after_three_seconds)
    run = train(out=tmp_path, callback=lambda _: locked_patterns.add(name))
    assert delays
    assert has_same_weights(run.policy, acritic.load(tmp_path))


def test_a_policy_file_that_stays_locked_is_reported_and_loses_no_steps(locked_patterns, tmp_path):
    with pytest.raises(AcriticError, match=r"(?s)another program has it open.*step 200 is intact"):
        train(out=tmp_path, callback=lambda _: locked_patterns.add("policy.safetensors"))


def test_rows_that_were_logged_while_the_csv_was_locked_are_written_later(
    locked_patterns, tmp_path
):
    row_counts = []

    def lock_for_two_rows(report):
        row_counts.append(len(read_metrics_csv(tmp_path / "metrics.csv")))
        if len(row_counts) in (10, 11):
            locked_patterns.add("metrics.csv")
        else:
            locked_patterns.clear()

    with pytest.warns(UserWarning, match=r"metrics\.csv.*close it"):
        train(out=tmp_path, callback=lock_for_two_rows)
    assert row_counts[8:14] == [9, 10, 10, 10, 13, 14]


def test_the_csv_and_the_curve_may_stay_locked_until_the_end(
    locked_patterns, tmp_path, monkeypatch
):
    monkeypatch.setattr(curve, "draw_curve", draw_curve)

    def lock_files(report):
        (tmp_path / "curve.png").touch()
        locked_patterns.update(["metrics.csv", "curve.png"])

    with pytest.warns(UserWarning, match="out of date") as warnings:
        assert train(out=tmp_path, callback=lock_files).status == "finished"
    assert "curve.png" in str(warnings[-1].message)


def test_a_locked_obsolete_segment_is_deleted_later(locked_patterns, tmp_path):
    locked_patterns.add("replay-*")
    train(algorithm="sac", out=tmp_path, checkpoint_seconds=0)
    segments = set(tmp_path.glob("checkpoint/replay-*"))
    locked_patterns.clear()
    resume(tmp_path)
    assert set(tmp_path.glob("checkpoint/replay-*")) < segments
