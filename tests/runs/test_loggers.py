"""The CSV and TensorBoard loggers."""

import itertools
import struct
import time

import pytest
from support.training import disable_curve_drawing, resume, train  # noqa: F401
from tensorboardX.proto.event_pb2 import Event

from acritic.runs.loggers import create_loggers
from acritic.runs.metrics import read_metrics_csv


def read_scalar_events(run_directory):
    (path,) = (run_directory / "tensorboard").iterdir()
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event = Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]
        if event.summary.value:
            yield event


def read_tensorboard_rows(run_directory):
    rows = {}
    for event in read_scalar_events(run_directory):
        row = rows.setdefault(event.step, {"step": event.step})
        row |= {value.tag: value.simple_value for value in event.summary.value}
    return list(rows.values())


@pytest.mark.parametrize(
    "read_rows", [lambda path: read_metrics_csv(path / "metrics.csv"), read_tensorboard_rows]
)
def test_replace_rows_discards_earlier_rows_and_append_row_may_add_a_column(read_rows, tmp_path):
    rows = [{"step": 1, "return": 0.5}, {"step": 2, "return": 1.5}, {"step": 3, "loss": 0.25}]
    for logger in create_loggers(tmp_path, tensorboard=True):
        logger.replace_rows([])
        logger.append_row(rows[0])
        logger.append_row({"step": 9, "obsolete": 1.0})
        logger.replace_rows(rows[:1])
        logger.append_row(rows[1])
        logger.append_row(rows[2])
        logger.close()
    assert read_rows(tmp_path) == rows


def test_tensorboard_keeps_the_wall_time_of_each_row_after_resuming(tmp_path):
    callback_times = {}

    def record_time(report):
        callback_times[report.step] = time.time()
        if report.step == 100:
            report.stop()

    train(out=tmp_path, tensorboard=True, callback=record_time)
    with next((tmp_path / "tensorboard").iterdir()).open("ab") as file:
        file.write(b"\x40" + bytes(11) + b"\x09cut")  # an incomplete record, as a kill leaves
    resume(tmp_path, callback=record_time)
    wall_times = {event.step: event.wall_time for event in read_scalar_events(tmp_path)}
    steps = sorted(callback_times)
    assert sorted(wall_times) == steps
    for previous, step in itertools.pairwise(steps):
        assert callback_times[previous] <= wall_times[step] <= callback_times[step]
