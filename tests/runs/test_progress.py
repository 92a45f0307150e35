"""What a run displays while it trains."""

import io
import sys
import time
import types

import pytest
from support.envs import Walk
from support.training import RecordingDisplay, disable_curve_drawing, train  # noqa: F401

from acritic.cli.main import main
from acritic.runs.progress import NotebookDisplay, ProgressStatus, SpeedEstimator, create_display


def test_a_status_is_formatted_as_one_line():
    status = ProgressStatus(2_000, 20_000, 200.0, -1234.56, 0.5)
    assert str(status) == "2,000/20,000  return -1,234.6  eval 0.5  200 steps/s  01:30 left"
    assert str(ProgressStatus(0, 10, 0.0)) == "0/10"


def test_the_speed_is_correct_when_steps_arrive_in_bursts():
    estimator = SpeedEstimator()
    estimator.add(1000, 0.001)
    assert estimator.speed == 0
    for _ in range(200):
        estimator.add(0, 0.099)
        estimator.add(1000, 0.001)
    assert estimator.speed == pytest.approx(10_000, rel=0.01)


@pytest.mark.parametrize(("algorithm", "slow_step_count"), [("a2c", 20), ("sac", 50)])
def test_the_speed_excludes_compilation_and_warmup(algorithm, slow_step_count, monkeypatch):
    """Only the environment advances the fake clock: by 30 s per step at first, and then 0.1 s."""
    clock = types.SimpleNamespace(now=0.0, step_count=0)

    class TimedWalk(Walk):
        def step(self, action):
            clock.step_count += 1
            clock.now += 30 if clock.step_count < slow_step_count else 0.1
            return super().step(action)

    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    display = RecordingDisplay()
    train(TimedWalk, 400, algorithm, eval_every=0, progress=display)
    speeds = [status.speed for status in display.statuses if 60 < status.step < 400]
    assert speeds == pytest.approx([10] * len(speeds))
    assert len(speeds) > 20


def test_without_a_terminal_progress_is_plain_lines_on_standard_error(capsys):
    train(progress=True)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert sum("/200" in line for line in stderr.splitlines()) >= 10
    assert "Final policy: mean return" in stderr
    assert not {"\x1b", "\r"} & set(stderr)


def test_on_a_terminal_progress_is_a_bar_that_restores_the_cursor(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    train(progress=True)
    show_cursor = "\x1b[?25h"
    during, _, after = terminal.getvalue().rpartition(show_cursor)
    assert "━" in during
    assert "200/200" in during
    assert "Finished after 200 steps" in after


def test_in_a_notebook_progress_is_one_line_that_is_updated(monkeypatch):
    calls = []
    handle = types.SimpleNamespace(update=lambda content, raw: calls.append(("update", content)))

    def show_content(content, raw, display_id):
        calls.append(("new", content))
        return handle

    ipython = types.SimpleNamespace(get_ipython=lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=show_content))
    display = create_display(True)
    assert isinstance(display, NotebookDisplay)
    display.update(ProgressStatus(5, 10, 0.0))
    display.update(ProgressStatus(10, 10, 0.0))
    assert calls == [
        ("new", {"text/plain": "█" * 10 + "░" * 10 + " 5/10"}),
        ("update", {"text/plain": "█" * 20 + " 10/10"}),
    ]


def replace_with_cp1252_pipe(monkeypatch, stream_name):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, stream_name, pipe)
    return pipe.buffer


def test_progress_escapes_what_the_stream_cannot_encode(tmp_path, monkeypatch):
    pipe = replace_with_cp1252_pipe(monkeypatch, "stderr")
    train(out=tmp_path / "γé", progress=True)
    assert r"\u03b3é" in pipe.getvalue().decode("cp1252")
    assert sys.stderr.errors == "strict"


def test_help_escapes_what_the_stream_cannot_encode(monkeypatch):
    pipe = replace_with_cp1252_pipe(monkeypatch, "stdout")
    with pytest.raises(SystemExit, match="0"):
        main(["train", "ppo", "--help"])
    assert rb"\u03b3" in pipe.getvalue()
