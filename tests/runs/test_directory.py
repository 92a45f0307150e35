"""A run directory is never overwritten, and only one process writes to it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.envs import Walk
from support.training import (  # noqa: F401
    disable_curve_drawing,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.runs import curve, metrics
from acritic.runs.curve import draw_curve
from acritic.runs.directory import NumberedPath, lock_directory
from acritic.storage.migrations import FORMAT_VERSION


def test_a_run_directory_holds_the_documented_files(tmp_path, monkeypatch):
    monkeypatch.setattr(curve, "draw_curve", draw_curve)
    run = train(out=tmp_path, gamma=0.9)
    names = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("[!.]*.*")}
    assert names == {
        "run.json",
        "metrics.csv",
        "curve.png",
        "policy.safetensors",
        "best.safetensors",
        "checkpoint/state.safetensors",
    }
    assert len({(tmp_path / name).stat().st_mode for name in names}) == 1
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format"] == FORMAT_VERSION
    assert record["algorithm"]["settings"]["gamma"] == 0.9
    assert record["versions"]["numpy"] == np.__version__
    assert record["result"]["score"]["mean"] == run.score.mean
    rows = metrics.read_metrics_csv(tmp_path / "metrics.csv")
    np.testing.assert_equal(metrics.to_columns(rows), run.metrics)
    assert has_same_weights(acritic.load(tmp_path), run.policy)


def test_nothing_is_written_without_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train().path is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("run", "already holds a run"),
        (".", "is not empty"),
        ("run/run.json", "not a writable directory"),
        ("run/run.json/below", "not a writable directory"),
        ("x" * 300, "too long"),
    ],
)
def test_out_is_checked_before_the_environment_is_built(out, message, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text("{}")
    with pytest.raises(AcriticError, match=message):
        train(lambda: pytest.fail("The environment was built."), out=tmp_path / out)


def test_concurrent_runs_get_different_numbers(tmp_path):
    out = NumberedPath(tmp_path, "a2c-Walk")
    paths = []

    def make_env():
        if not paths:  # a second run starts and ends while the first builds its environment
            paths.append(train(out=out).path)
        return Walk()

    paths.append(train(make_env, out=out).path)
    assert [path.name for path in paths] == ["a2c-Walk-1", "a2c-Walk-2"]


def test_the_directory_is_locked_during_training(tmp_path):
    def try_to_resume(report):
        with pytest.raises(AcriticError, match="Another process is writing"):
            resume(tmp_path)
        assert acritic.load(tmp_path / "policy.safetensors")  # reading needs no lock
        report.stop()

    assert train(out=tmp_path, callback=try_to_resume).status == "callback"
    assert resume(tmp_path).status == "finished"


def test_the_lock_is_released_when_its_process_is_killed(tmp_path):
    script = "import filelock; lock = filelock.FileLock('.lock'); lock.acquire(); input('!')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as process:
        process.stdout.read(1)
        with (
            pytest.raises(AcriticError, match="Another process is writing"),
            lock_directory(tmp_path),
        ):
            pass
        process.kill()
    with lock_directory(tmp_path):
        assert (tmp_path / ".owner").is_file()


def test_resuming_a_directory_that_is_not_a_run_leaves_it_unchanged(tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text("{}")
    with pytest.raises(AcriticError, match=f"not a run directory.*Did you mean {run}"):
        resume(tmp_path)
    assert list(tmp_path.iterdir()) == [run]
