"""Which columns decide the order of rows and the ends of episodes."""

import types

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from acritic import AcriticError
from acritic.datasets.dataset import read_dataset
from acritic.spaces.codec import SpaceCodec

CODEC = SpaceCodec(Box(0, 1000), Box(0, 100))
INDEX = np.arange(30)
TIMES = pd.date_range("2026-03-04 23:45", periods=30, freq="min")
IS_LAST = INDEX % 10 == 9
SHUFFLE = np.random.default_rng(0).permutation(30)
ORDERS = {"newest first": INDEX[::-1], "shuffled": SHUFFLE, "late row": [*INDEX[INDEX != 7], 7]}


def make_frame(**columns):
    """In the true order, the observation rises by 1 in each step."""
    return pd.DataFrame({"obs": INDEX, "action": 60, "reward": -1, **columns})


def list_pairs(dataset):
    return list(zip(dataset.transitions.obs[:, 0], dataset.transitions.next_obs[:, 0], strict=True))


def make_pairs(starts):
    return [(start, start + 1) for start in starts]


@pytest.fixture
def read_csv(tmp_path):
    def write_and_read(frame, **data_columns):
        frame.to_csv(path := tmp_path / "plant.csv", index=False)
        return read_dataset(path, CODEC, data_columns)

    return write_and_read


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "columns",
    [
        *({name: TIMES} for name in ("time", "Date", "Time (UTC)", "t_stamp", "Zeitstempel")),
        {"Date": TIMES.date, "Time": TIMES.time},
        {"Datum": TIMES.strftime("%d.%m.%Y"), "Uhrzeit": TIMES.strftime("%H:%M")},
        {"Date": 46085 + (1425 + INDEX) // 1440, "Time": (1425 + INDEX) % 1440 / 1440},
        {"Timestamp UTC": 1772615400 + 60 * INDEX},
        {"time [min]": INDEX / 2},
        {"step": INDEX},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_rows_are_ordered_by_time(columns, order, read_csv):
    frame = make_frame(**columns).iloc[ORDERS[order]]
    assert list_pairs(read_csv(frame)) == make_pairs(range(29))
    dataset = read_csv(frame.drop(20))
    assert list_pairs(dataset) == make_pairs([*range(19), *range(21, 29)])
    assert dataset.has_gaps


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("index", [TIMES, TIMES - TIMES[0], TIMES.to_period("min")])
def test_time_index_orders_a_frame_without_changing_it(index, order):
    frame = make_frame().set_index(index).iloc[ORDERS[order]]
    original = frame.copy()
    assert list_pairs(read_dataset(frame, CODEC)) == make_pairs(range(29))
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.parametrize("name", ["t", "sim_time", "elapsed_s", "Sample", "Unnamed: 0"])
def test_other_counters_show_gaps_and_reorder_only_if_named(name, read_csv):
    frame = make_frame(**{name: INDEX})
    assert list_pairs(read_csv(frame.drop(20))) == make_pairs([*range(19), *range(21, 29)])
    for order in INDEX[::-1], SHUFFLE:
        with pytest.raises(AcriticError, match=rf"'{name}'.* may give the order"):
            read_csv(frame.iloc[order])
        assert list_pairs(read_csv(frame.iloc[order], time=name)) == make_pairs(range(29))


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("start", ["2026-03-29 00:00", "2026-10-25 00:00"])
def test_daylight_saving_changes(start, direction, read_csv):
    times = pd.date_range(start, periods=30, freq="10min", tz="Europe/Berlin")
    frame = make_frame(time=times)[::direction]
    assert list_pairs(read_csv(frame)) == make_pairs(range(29))
    assert list_pairs(read_dataset(frame.set_index("time"), CODEC)) == make_pairs(range(29))
    local = read_csv(make_frame(time=times.tz_localize(None))[::direction])
    before_change = 11 if "03-29" in start else 17
    assert list_pairs(local) == make_pairs(INDEX[:29][INDEX[:29] != before_change])


def test_time_of_day_continues_across_midnight(read_csv):
    assert list_pairs(read_csv(make_frame(time=TIMES.time))) == make_pairs(range(29))


def test_restarting_clock_is_not_sorted(read_csv):
    dataset = read_csv(make_frame(time=INDEX % 10 + INDEX // 10 / 3))
    assert list_pairs(dataset) == make_pairs(INDEX[~IS_LAST])


@pytest.mark.parametrize("key", [{}, {"step": INDEX % 10}, {"time": TIMES[INDEX % 10]}])
@pytest.mark.parametrize("name", ["episode", "eps_id", "unit", "env_id"])
def test_interleaved_episodes_are_separated(name, key, read_csv):
    frame = make_frame(**{name: INDEX // 10}, **key)
    expected = make_pairs(INDEX[~IS_LAST])
    assert list_pairs(read_csv(frame.iloc[INDEX.reshape(3, 10).T.ravel()])) == expected
    if key:
        assert list_pairs(read_csv(frame.iloc[SHUFFLE])) == expected
        assert list_pairs(read_csv(frame[::-1])) == expected
    else:
        with pytest.raises(AcriticError, match="may be shuffled"):
            read_csv(frame.iloc[SHUFFLE])


@pytest.mark.parametrize(
    "key", [{}, {"step": INDEX % 10}, {"time": INDEX % 10}, {"time": INDEX % 10 * 3 + INDEX // 10}]
)
@pytest.mark.parametrize("name", ["Machine", "Ofen"])
def test_interleaved_units_under_another_name_need_data_columns(name, key, read_csv):
    frame = make_frame(**{name: np.repeat(["A", "B", "C"], 10)}, **key)
    frame = frame.iloc[INDEX.reshape(3, 10).T.ravel()]
    with pytest.raises(AcriticError, match=r"data_columns.*'unit'"):
        read_csv(frame)
    assert list_pairs(read_csv(frame, unit=name)) == make_pairs(INDEX[~IS_LAST])


def test_shuffled_rows_with_repeated_steps_are_rejected(read_csv):
    with pytest.raises(AcriticError, match="same step"):
        read_csv(make_frame(step=INDEX % 10).iloc[SHUFFLE])


@pytest.mark.parametrize("flags", [{}, {"terminated": IS_LAST}])
def test_reversed_episodes_without_a_time_are_rejected(flags, read_csv):
    with pytest.raises(AcriticError, match="newest first"):
        read_csv(make_frame(episode=INDEX // 10, **flags)[::-1])


@pytest.mark.parametrize(
    "flags",
    [
        *({name: INDEX == 9, "timeouts": INDEX == 19} for name in ("terminal", "terminals")),
        {"terminateds": INDEX == 9, "truncateds": INDEX == 19},
        {"done": np.isin(INDEX, [9, 19]), "truncated": INDEX == 19},
        {"dones": np.isin(INDEX, [9, 19]), "terminated": INDEX == 9},
        {"is_terminal": INDEX == 9, "episode_starts": INDEX % 10 == 0},
    ],
    ids=lambda flags: "+".join(flags),
)
def test_flags_of_other_libraries(flags, read_csv):
    arrays = {"observations": INDEX, "new_obs": INDEX + 1, "actions": INDEX, "rewards": INDEX}
    for dataset in (
        read_dataset(arrays | flags, CODEC),
        read_csv(pd.DataFrame(arrays | flags)),
    ):
        assert list_pairs(dataset) == make_pairs(INDEX)
        assert np.flatnonzero(dataset.transitions.terminated).tolist() == [9]
        assert np.flatnonzero(dataset.transitions.truncated).tolist() == [19, 29]


@pytest.mark.parametrize("name", ["is_done", "EpisodeEnd", "game_over", "last", "reset"])
def test_possible_end_flag_needs_data_columns(name, read_csv):
    frame = make_frame(**{name: IS_LAST})
    with pytest.raises(AcriticError, match=f"data_columns={{'terminated': '{name}'}}"):
        read_csv(frame)
    assert read_csv(frame, terminated=name).transitions.terminated.tolist() == IS_LAST.tolist()
    assert list_pairs(read_csv(frame, ignore=[name])) == make_pairs(range(29))


def test_unused_boolean_is_reported_if_there_is_no_terminal_flag(read_csv):
    with pytest.warns(UserWarning, match="Boolean column 'broken'"):
        read_csv(make_frame(broken=IS_LAST))


def test_possible_identifier_needs_data_columns(read_csv):
    frame = make_frame(**{"Batch No": INDEX // 10})
    with pytest.raises(AcriticError, match=r"data_columns={'episode': 'Batch No'}"):
        read_csv(frame)
    assert list_pairs(read_csv(frame, episode="Batch No")) == make_pairs(INDEX[~IS_LAST])


def test_unrelated_columns_are_only_named(read_csv):
    noise = np.random.default_rng(0).random(30)
    unrelated = {"residence_time": noise, "batch_temperature": INDEX // 10, "line": noise}
    dataset = read_csv(make_frame(**unrelated, date="2026-03-05 08:00", shift=INDEX % 3))
    assert list_pairs(dataset) == make_pairs(range(29))
    assert "Unused columns: 'residence_time', 'batch_temperature', 'line'," in dataset.summary


def test_observation_keys_are_not_taken_for_other_fields():
    codec = SpaceCodec(Dict(terminal=Box(0, 99), unit=Box(0, 99)), Box(0, 100))
    transitions = read_dataset(make_frame(terminal=INDEX, unit=INDEX), codec).transitions
    assert transitions.next_obs.tolist() == [[index, index] for index in range(1, 30)]


def test_mappings_hold_nested_or_flat_arrays_beside_metadata():
    codec = SpaceCodec(Dict(state=Box(0, 99, (2,)), goal=Box(0, 99)), Box(0, 100))
    obs = {"state": np.stack([INDEX, INDEX], 1), "goal": INDEX[:, None]}
    others = {"action": range(30), "reward": [-1] * 30, "infos": [{}] * 30, "seed": 3}
    others |= {"metadata/algorithm": b"SAC", "space": Box(0, 1), "returns": np.ones(3)}
    for data in others | obs, others | {"observations": obs}:
        transitions = read_dataset(data, codec).transitions
        assert transitions.next_obs.tolist() == [[index] * 3 for index in range(1, 30)]


def test_data_columns_names_any_field_and_is_validated():
    codec = SpaceCodec(Box(0, 99, (2,)), Box(0, 100))
    frame = pd.DataFrame({"TT101": INDEX, "FT102": 7, "CV103": 100, "profit": 2})
    names = {"obs": ["FT102", "TT101"], "action": "CV103", "reward": "profit"}
    transitions = read_dataset(frame, codec, names).transitions
    assert (transitions.obs[3].tolist(), transitions.action[3, 0], transitions.reward[3]) == (
        [7, 3],
        1,
        2,
    )
    for change, cause in [
        ({"terminate": "profit"}, "Did you mean 'terminated'"),
        ({"reward": "proffit"}, "Did you mean 'profit'"),
        ({"obs": ["FT102"]}, r"obs must be numbers of shape \(2,\)"),
    ]:
        with pytest.raises(AcriticError, match=cause):
            read_dataset(frame, codec, names | change)


def test_minari_keys_outside_the_spaces_are_ignored():
    def make_episode(length):
        positions = np.arange(length + 1.0)[:, None]
        return types.SimpleNamespace(
            observations={"position": positions, "mission": ["reach"] * (length + 1)},
            actions=np.zeros(length, int),
            rewards=np.zeros(length),
            terminations=np.arange(length) == length - 1,
            truncations=np.zeros(length, bool),
            infos={},
        )

    data = types.SimpleNamespace(iterate_episodes=lambda: [make_episode(2), make_episode(3)])
    dataset = read_dataset(data, SpaceCodec(Dict(position=Box(0, 9)), Discrete(2)))
    assert list_pairs(dataset) == make_pairs([0, 1, 0, 1, 2])


@pytest.mark.parametrize(
    "columns",
    [
        {"Month": pd.date_range("2020-01-01", periods=30, freq="MS").strftime("%Y-%m")},
        {"Week": [f"2026-W{week + 1:02}" for week in INDEX]},
        {"created": 1.77e9 + INDEX**3},
        {"elapsed": INDEX**3},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_descending_periods_and_irregular_times_are_reported(read_csv, columns):
    frame = make_frame(**columns)
    assert list_pairs(read_csv(frame)) == make_pairs(range(29))
    with pytest.raises(AcriticError, match="may give the order of the rows"):
        read_csv(frame[::-1])


def test_gap_in_a_counter_of_any_name_is_reported(read_csv):
    frame = make_frame(unix=1.77e9 + 60 * INDEX).drop(index=[10, 11])
    with pytest.raises(AcriticError, match=r"'unix'.*may give the order of the rows"):
        read_csv(frame)
    assert list_pairs(read_csv(frame, time="unix")) == make_pairs([*range(9), *range(12, 29)])


@pytest.mark.parametrize(
    "columns",
    [
        {"status": np.where(IS_LAST, "terminated", "running")},
        {"end_reason": np.where(IS_LAST, "crash", "")},
        {"discount": np.where(IS_LAST, 0, 0.99)},
        {"step_type": np.where(IS_LAST, 2, INDEX % 10 > 0)},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_non_boolean_end_marker_is_reported(read_csv, columns):
    [name] = columns
    with pytest.raises(AcriticError, match=f"'{name}' may mark episode ends"):
        read_csv(make_frame(**columns))
    assert read_csv(make_frame(**columns, terminated=IS_LAST)).transitions.terminated.sum() == 3


def test_episode_identifier_of_any_name_is_reported_if_observations_jump(read_csv):
    frame = make_frame(Charge=INDEX // 10)
    assert list_pairs(read_csv(frame)) == make_pairs(range(29))
    frame["obs"] = INDEX % 10
    with pytest.raises(AcriticError, match=r"'Charge'.*may identify episodes"):
        read_csv(frame)
    assert list_pairs(read_csv(frame, episode="Charge")) == make_pairs(range(9)) * 3


def test_unused_process_variables_are_accepted(read_csv):
    frame = make_frame(
        battery=100 * 0.9**INDEX,
        energy=np.random.default_rng(0).uniform(1, 2, 30).cumsum(),
        status=np.where(IS_LAST, "alarm", "normal"),
        operator=np.repeat(["Eva", "Bo", "Al"], 10),
    )
    assert list_pairs(read_csv(frame)) == make_pairs(range(29))
