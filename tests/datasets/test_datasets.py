"""How the rows of a dataset become transitions, and how invalid rows are reported."""

import csv
import types

import numpy as np
import pytest
from gymnasium import spaces
from support.structured_envs import MaskedEnv

import acritic
from acritic import AcriticError
from acritic.datasets.dataset import read_dataset
from acritic.spaces.codec import SpaceCodec

CODEC = SpaceCodec(spaces.Box(-99, 99, (2,)), spaces.Box(0, 10, (1,)))
CLEAN_CSV = """step,obs_0,obs_1,action,reward,terminated
0,1.5,10,0,0.25,0
1,2.5,20,5,0.5,1
0,3.5,30,10,0.75,0
1,4.5,40,2.5,1,0
2,5.5,50,0,1.25,0
"""


def read_csv_text(text, tmp_path, encoding="utf-8"):
    (tmp_path / "data.csv").write_text(text, encoding, newline="")
    return read_dataset(tmp_path / "data.csv", CODEC)


def test_each_row_is_paired_with_the_next_row_of_its_episode(tmp_path):
    transitions = read_csv_text(CLEAN_CSV, tmp_path).transitions
    assert transitions.obs[:, 1].tolist() == [10, 20, 30, 40]  # the last row has no successor
    assert transitions.next_obs[[0, 2, 3], 1].tolist() == [20, 40, 50]
    assert (transitions.action.ravel().tolist(), transitions.step.tolist()) == (
        [-1, 0, 1, -0.5],
        [0, 1, 0, 1],
    )
    assert (transitions.terminated.tolist(), transitions.truncated.tolist()) == (
        [0, 1, 0, 0],
        [0, 0, 0, 1],
    )


def reverse_and_quote_columns(text):
    rows = [
        [*reversed(row), "°C" if i == 0 else "a, b"]
        for i, row in enumerate(csv.reader(text.splitlines()))
    ]
    return "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)


@pytest.mark.parametrize(
    ("reformat", "encoding"),
    [
        (lambda x: x.replace(",", ";").replace(".", ","), "utf-8-sig"),
        (lambda x: "sep=;\r\n" + x.replace(",", "; ").replace("\n", ";\r\n;;;\r\n"), "utf-8"),
        (
            lambda x: "\n" + x.upper().replace(",", "\t").replace("OBS_0", "Obs [0]") + "\n\n",
            "utf-8",
        ),
        (lambda x: x.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"), "utf-8"),
        (reverse_and_quote_columns, "cp1252"),
        (lambda x: reverse_and_quote_columns(x).replace(".", ","), "utf-8"),
    ],
)
def test_common_csv_dialects_give_the_same_dataset(reformat, encoding, tmp_path):
    assert (
        read_csv_text(reformat(CLEAN_CSV), tmp_path, encoding).digest
        == read_csv_text(CLEAN_CSV, tmp_path).digest
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("3.5", "Bad Input", "row 4: obs_0 is 'Bad Input', not a number"),
        ("3.5", "", "row 4: obs_0 is empty"),
        ("0.75", "nan", "row 4: reward is nan"),
        (",30,10,", ",30,100,", "row 4: action is 100, outside"),
        ("3.5", '"3,5"', "row 4: numbers have both points and commas"),
        ("3.5", "3,5", "row 4: it has 7 cells"),
        ("1.25,0\n", "1.2", "row 6: it has 5 cells"),
        ("obs_1", "flow", "needs the columns 'obs_0', 'obs_1'"),
        ("step,obs_0", "OBS 0,Obs_0", "two columns"),
        ("3.5", "-9999", "row 4: obs_0 is -9999, far outside"),
        ("terminated", "done", "Call it terminated"),
    ],
)
def test_invalid_data_is_reported_with_its_row(old, new, cause, tmp_path):
    with pytest.raises(AcriticError, match=cause):
        read_csv_text(CLEAN_CSV.replace(old, new), tmp_path)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("step", "{}"),
        ("Time", "{}0"),
        ("Timestamp", "31.12.2026 23:0{}:00"),
        ("time", "2026-12-31T23:0{}:00Z"),
    ],
)
def test_a_gap_truncates_the_episode_and_is_reported(name, template, tmp_path):
    rows = [f"{template.format(t)},{t},0,5,1" for t in (0, 1, 2, 4, 5, 6)]
    dataset = read_csv_text("\n".join([f"{name},obs_0,obs_1,action,reward", *rows]), tmp_path)
    assert (dataset.transitions.next_obs - dataset.transitions.obs)[:, 0].tolist() == [1, 1, 1, 1]
    assert dataset.transitions.truncated.tolist() == [0, 1, 0, 1]
    assert "1 gap, first before row 5" in dataset.summary


def test_repeated_or_unreadable_times_are_rejected(tmp_path):
    for times, cause in (
        ([1, 1, 1], "row 3: it has the same time as row 2"),
        (["08:00:01", "08:00:02", "noon"], "row 4: its time can't"),
    ):
        with pytest.raises(AcriticError, match=cause):
            read_csv_text(
                "time,obs_0,obs_1,action,reward\n" + "".join(f"{t},0,0,5,1\n" for t in times),
                tmp_path,
            )


def test_a_possible_thousands_separator_is_rejected_unless_every_cell_has_it(tmp_path):
    text = "obs_0;obs_1;action;reward\n0;0;5;{}\n0;0;5;-1,250\n0;0;5;-1,500\n"
    with pytest.warns(UserWarning, match="read as a decimal mark"):
        assert read_csv_text(text.format("-2,000"), tmp_path).transitions.reward.tolist() == [
            -2,
            -1.25,
        ]
    with pytest.raises(AcriticError, match="row 3: ',' may mark thousands"):
        read_csv_text(text.format("-980"), tmp_path)


def test_a_recording_is_read_as_the_transitions_that_it_recorded(tmp_path):
    path = tmp_path / "recording.csv"
    evaluation = acritic.evaluate(lambda obs, mask: 1 + mask.argmax(), MaskedEnv, 3, record=path)
    codec = SpaceCodec.from_env(MaskedEnv()).with_options(mask="apart")
    actual, expected = read_dataset(path, codec).transitions, evaluation.recording.transitions
    for name in "obs", "action", "reward", "next_obs", "terminated", "step":
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def test_arrays_and_minari_episodes_give_the_same_dataset():
    observations = np.float32([[1, 2], [3, 4], [5, 6]])
    arrays = {
        "actions": np.array([[0], [5]]),
        "rewards": np.array([1, 2]),
        "terminations": np.array([False, True]),
        "truncations": np.zeros(2, bool),
    }
    episode = types.SimpleNamespace(observations=observations, infos={}, **arrays)
    minari_dataset = types.SimpleNamespace(iterate_episodes=lambda: [episode])
    arrays |= {"obs": observations[:-1], "next_obs": observations[1:]}
    assert read_dataset(minari_dataset, CODEC).digest == read_dataset(arrays, CODEC).digest
    assert read_dataset(arrays, CODEC).transitions.next_obs.tolist() == [[3, 4], [5, 6]]
    with pytest.raises(AcriticError, match="one row for each step"):
        read_dataset(arrays | {"obs": observations}, CODEC)
