"""Users' text stays text in the header of every CSV file."""

import csv

import gymnasium
import numpy as np
import pytest

import acritic
from acritic.runs.loggers import CsvLogger
from acritic.runs.metrics import read_metrics_csv
from acritic.storage.csv_header import format_csv_header

NAMES = ["flow\r", "a\r\nb", "a\u2028b", "a\x0cb", 'a"b,c', "a;=1", "=1+1", "@a", "'=1", "'a"]


class NamedInfoEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return action, 1.0, True, False, dict.fromkeys(NAMES, 2.0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("info.flow_1", "info.flow_1"),
        ("flow\r", '"flow\r"'),
        ("a\u2028b", '"a\u2028b"'),
        ("=1+1", '"\'=1+1"'),
        ("-a", '"\'-a"'),
        (" +a", '"\' +a"'),
        ("a\udc80", '"a\\udc80"'),
    ],
)
def test_a_name_is_quoted_and_never_starts_a_formula(name, expected):
    assert format_csv_header(["step", name]) == f"step,{expected}\n"


def test_a_recording_has_one_header_row(tmp_path):
    acritic.evaluate(lambda obs: obs, NamedInfoEnv(), 2, record=tmp_path / "steps.csv")
    with (tmp_path / "steps.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row[f"info.{name}"] for row in rows for name in NAMES] == ["2.0"] * 2 * len(NAMES)


def test_metrics_are_read_back_under_their_own_names(tmp_path):
    rows = [{"step": step} | dict.fromkeys(NAMES, 2.0) for step in (1, 2)]
    logger = CsvLogger(tmp_path / "metrics.csv")
    logger.replace_rows(rows[:1])
    logger.append_row(rows[1])
    assert read_metrics_csv(logger.path) == rows
    with logger.path.open(newline="", encoding="utf-8") as file:
        assert not any(cell.startswith(("=", "@")) for cell in next(csv.reader(file)))
