"""One dataset, in the forms that spreadsheets and historians save."""

import datetime
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from acritic import AcriticError
from acritic.datasets.dataset import find_mask_source, read_dataset
from acritic.spaces.codec import SpaceCodec

CODEC = SpaceCodec(Dict({"température": Box(0, 3000)}), Box(0, 100))
HEADER = "time,température,action,reward\n"
START = datetime.datetime(2026, 3, 4, 11, 55)
TIMES = [START + datetime.timedelta(minutes=index) for index in range(10)]
VALUES = [10.5 + index for index in range(10)]


def format_rows(time_format="%Y-%m-%d %H:%M:%S", times=TIMES, suffix=""):
    rows = zip(times, VALUES, strict=True)
    return "".join(f"{time.strftime(time_format)},{value},60,-1{suffix}\n" for time, value in rows)


def make_frame():
    return pd.DataFrame({"time": TIMES, "température": VALUES, "action": 60, "reward": -1})


def assert_is_clean(dataset, values=VALUES):
    assert dataset.transitions.obs[:, 0].tolist() == values[:-1]
    assert dataset.transitions.next_obs[:, 0].tolist() == values[1:]
    assert dataset.transitions.reward.tolist() == [-1] * (len(values) - 1)
    assert not dataset.has_gaps


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, encoding="utf-8", **data_columns):
        (path := tmp_path / "plant.csv").write_bytes(text.encode(encoding))
        return read_dataset(path, CODEC, data_columns)

    return write_and_read


@pytest.mark.parametrize(
    "time_format",
    [
        "%m/%d/%Y %H:%M",
        "%m/%d/%y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%d-%b-%y %H:%M:%S",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d %H:%M",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S CET",
        "%Y-%m-%dT%H:%M:%S.%f+01:00",
        '"%b %d, %Y %I:%M %p"',
        '"%d.%m.%Y %H:%M:%S,500"',
        "%Y%m%d%H%M%S",
        "%H:%M:%S",
        "%I:%M %p",
        "%s",
        "%s000",
    ],
)
def test_time_formats(time_format, read_text):
    if "%s" in time_format:
        rows = [f"{1772615400 + 60 * i}{time_format[2:]},{x},60,-1\n" for i, x in enumerate(VALUES)]
    else:
        rows = format_rows(time_format).splitlines(keepends=True)
    assert_is_clean(read_text(HEADER + "".join(reversed(rows))))


@pytest.mark.parametrize(
    "time_format", ["%d-%b-%y %H:%M:%S", "%b %d %Y %I:%M %p", "%Y-%b-%d %H:%M"]
)
@pytest.mark.parametrize("start", ["2026-03-04 23:55", "2026-04-30 23:55", "2026-12-31 23:55"])
def test_upper_case_months_across_midnight(start, time_format, read_text):
    rows = format_rows(time_format, pd.date_range(start, periods=10, freq="min"))
    assert_is_clean(read_text(HEADER + rows.upper()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_encodings_and_delimiters(encoding, delimiter, read_text):
    assert_is_clean(read_text((HEADER + format_rows()).replace(",", delimiter), encoding))


@pytest.mark.parametrize(
    "text",
    [
        "Oven 3\n\n" + HEADER + format_rows(),
        "Tags:,température\nExported; 2026-03-05\n\n" + HEADER + format_rows(),
        HEADER + ",°C,%,\n" + format_rows(),
        HEADER + format_rows() + "\nEnd of report\nRows: 10\n",
        HEADER + format_rows() + "Total,150,600,-10\n",
        'time (UTC),"température\n(°C)",action [%],reward\n' + format_rows(),
        HEADER.replace("\n", ",note\n") + format_rows(suffix=',"two, lines\nof text"'),
        HEADER.replace("\n", ",note\n") + format_rows(suffix=', "a, b"'),
        HEADER.replace("\n", ",note\n") + format_rows(suffix=',5" valve'),
        HEADER.replace("\n", ',note; a "free" text\n') + format_rows(suffix=",a"),
        HEADER + format_rows(suffix=","),
        HEADER.replace("\n", ",\n") + format_rows(),
        (HEADER + format_rows()).replace("\n", "\r"),
        (HEADER + format_rows()).replace(",-1", ",−1"),
        "Date,Time,température,action,reward\n" + format_rows("%d/%m/%Y,%H:%M"),
    ],
)
def test_layouts(text, read_text):
    assert_is_clean(read_text(text))


def test_summary_row_is_skipped_and_unused_columns_are_named(read_text):
    rows = "".join(f",{value},60,-1\n" for value in VALUES)
    dataset = read_text(f"note,température,action,reward\n{rows}Total,150,60,-10\n")
    assert_is_clean(dataset)
    assert "footers: 12. Unused columns: 'note'." in dataset.summary


@pytest.mark.parametrize("later_comment", ["", '5"', '"valve free'])
def test_open_quote_is_rejected_with_its_row(later_comment, read_text):
    comments = {10: '"valve stuck', 500: later_comment}
    rows = "".join(f"{index},40,60,-1,{comments.get(index, '')}\n" for index in range(1000))
    with pytest.raises(AcriticError, match="row 12: the quotation mark before 'valve stuck'"):
        read_text(HEADER.replace("\n", ",note\n") + rows)


@pytest.mark.parametrize("status", ["Bad", "I/O Timeout", "#N/A", "NULL", "45%", "1,2,3"])
def test_status_text_is_rejected_with_its_row(status, read_text):
    with pytest.raises(AcriticError, match=f"row 5: température is '{status}', not a number"):
        read_text("Oven 3\n" + HEADER + format_rows().replace("12.5", f'"{status}"'))


def test_unquoted_delimiter_cannot_shift_a_value_into_an_empty_column(read_text):
    rows = format_rows(suffix=",").replace("12.5", "1,45")
    with pytest.raises(AcriticError, match="row 4: it has 6 cells"):
        read_text(HEADER.replace("\n", ",note\n") + rows)


def format_numbers(cells, delimiter):
    rows = [["température", "action", "reward"], *([f'"{cell}"', "60", "-1"] for cell in cells)]
    return "\n".join(map(delimiter.join, rows))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("template", ["1,{}.0", "1.{},0", "1\xa0{},0", "1'{}", "1 {}"])
def test_thousands_separators(template, delimiter, read_text):
    cells = [template.format(digits) for digits in (450, 500, 550)]
    assert_is_clean(read_text(format_numbers(cells, delimiter)), [1450, 1500, 1550])


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("cells", ["1,450 1,500 1,550", "1,450 980 1,550", "1.450 980 1.550"])
def test_ambiguous_separator_is_rejected(cells, delimiter, read_text):
    with pytest.raises(AcriticError, match=r"row 2: '.' may mark thousands or decimals"):
        read_text(format_numbers(cells.split(), delimiter))


def test_bounds_resolve_an_ambiguous_separator(read_text):
    dataset = read_text(format_numbers(["21,500", "22", "22,250"], "\t"))
    assert_is_clean(dataset, [21.5, 22, 22.25])


@pytest.mark.parametrize("year", ["%Y", "%y"])
def test_ambiguous_day_and_month(year, read_text):
    def format_file(start, date_format):
        times = pd.date_range(start, periods=10, freq="min")
        return HEADER + format_rows(f"{date_format}/{year} %H:%M", times)

    text = format_file("2026-03-04 23:55", "%d/%m")
    with pytest.raises(AcriticError, match=rf"row 7: .* is ambiguous .*'%d/%m/{year} %H:%M'"):
        read_text(text)
    assert_is_clean(read_text(text, time_format=f"%d/%m/{year} %H:%M"))
    for date_format in "%d/%m", "%m/%d":
        assert_is_clean(read_text(format_file("2026-03-12 23:55", date_format)))


def test_workbook_with_title_units_text_cells_and_other_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    workbook.active.append(["The action is in %."])
    sheet = workbook.create_sheet("data")
    for row in ["Oven 3"], [], ["Date", "Time", "température", "action", "reward"], ["", "", "°C"]:
        sheet.append(row)
    for time, value in zip(TIMES[::-1], VALUES[::-1], strict=True):
        sheet.append([time.date(), time.time(), "12,5" if value == 12.5 else value, 60, -1])
    workbook.save(path := tmp_path / "plant.xlsx")
    assert_is_clean(read_dataset(path, CODEC))
    sheet["C7"] = "Bad"
    workbook.save(path)
    with pytest.raises(AcriticError, match=r"sheet 'data'\), row 7: température is 'Bad'"):
        read_dataset(path, CODEC)


def test_parquet_with_an_index_and_with_array_cells(tmp_path):
    make_frame().set_index("time")[::-1].to_parquet(path := tmp_path / "plant.parquet")
    assert_is_clean(read_dataset(path, CODEC))
    make_frame().assign(obs=[[value, 0] for value in VALUES]).to_parquet(path)
    assert_is_clean(read_dataset(path, SpaceCodec(Box(0, 99, (2,)), Box(0, 100))))


def test_files_are_joined_only_where_their_times_continue(tmp_path):
    frame = make_frame()
    paths = [tmp_path / name for name in ("a.csv", "b.xlsx", "c.parquet")]
    frame[7:].to_csv(paths[0], index=False)
    frame[:3].to_excel(paths[1], index=False)
    frame[3:7].to_parquet(paths[2])
    assert_is_clean(read_dataset(paths, CODEC))
    untimed = frame.drop(columns="time")
    transitions = read_dataset([untimed[:3], untimed[:3]], CODEC).transitions
    assert transitions.next_obs[:, 0].tolist() == [11.5, 12.5, 11.5, 12.5]
    with pytest.raises(AcriticError, match=r"data\[0\] has a column for time, but data\[1\]"):
        read_dataset([frame, untimed], CODEC)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_unreadable_files_are_rejected_by_name(suffix, tmp_path):
    path = tmp_path / f"plant{suffix}"
    for content in None, b"", np.random.default_rng(0).bytes(5000):
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(AcriticError, match=path.name):
            read_dataset(path, CODEC)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_mask_columns_are_found_in_the_header(suffix, tmp_path):
    frame = pd.DataFrame({"obs": VALUES, "action": 0, "reward": -1, "can_stop": 1, "can_run": 1})
    write = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[suffix]
    write(path := tmp_path / f"plant{suffix}")
    codec = SpaceCodec(Box(0, 99), Discrete(2))
    assert find_mask_source(path, codec) is None
    assert find_mask_source(path, codec, {"mask": ["can_stop", "can_run"]}) == "apart"


@pytest.mark.slow
def test_pandas_is_imported_only_to_read_a_dataset():
    code = "import sys, acritic.api, acritic.evaluation_api; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,250E+01", "2,500E+00", "5,000E-01"], [12.5, 2.5, 0.5]),
        (["1 450,500", "980,250", "1 000,000"], [1450.5, 980.25, 1000]),
    ],
)
def test_three_decimals_after_a_comma_are_not_thousands(cells, expected, tmp_path):
    (path := tmp_path / "plant.csv").write_text(format_numbers(cells, ";"), "utf-8")
    codec = SpaceCodec(Dict({"température": Box(-np.inf, np.inf)}), Box(0, 100))
    assert_is_clean(read_dataset(path, codec), expected)


def test_a_cell_without_a_mark_does_not_resolve_an_ambiguous_separator(read_text):
    with pytest.raises(AcriticError, match="row 2: ',' may mark thousands or decimals"):
        read_text(format_numbers(["1,450", "1 500", "1,550"], ";"))


def test_dates_in_both_orders_are_rejected(read_text):
    rows = format_rows("%d/%m/%Y %H:%M", pd.date_range("2026-03-10", periods=10))
    with pytest.raises(AcriticError, match="order of day and month is ambiguous"):
        read_text(HEADER + rows.replace("19/03", "03/19"))


def test_times_with_a_zone_name_are_found_under_any_name(read_text):
    rows = format_rows("%Y-%m-%d %H:%M:%S CET").splitlines(keepends=True)
    assert_is_clean(read_text(HEADER.replace("time", "Zeitstempel") + "".join(reversed(rows))))


def test_a_sheet_without_an_optional_column_is_read_too(tmp_path):
    frame = make_frame()
    with pd.ExcelWriter(path := tmp_path / "plant.xlsx") as writer:
        frame[:5].assign(terminated=False).to_excel(writer, sheet_name="Monday", index=False)
        frame[5:].to_excel(writer, sheet_name="Tuesday", index=False)
        frame[["time", "action", "reward"]].to_excel(writer, sheet_name="Chart", index=False)
    assert_is_clean(read_dataset(path, CODEC))


def test_an_array_with_its_axes_in_another_order_is_rejected():
    codec = SpaceCodec(Box(0, 99, (2, 3)), Box(0, 100))
    obs = np.arange(24).reshape(4, 2, 3)
    arrays = {"action": [60] * 4, "reward": [-1] * 4}
    for valid in obs, obs.reshape(4, 6), obs[:, None]:
        transitions = read_dataset(arrays | {"obs": valid}, codec).transitions
        assert transitions.obs[1].tolist() == [6, 7, 8, 9, 10, 11]
    with pytest.raises(AcriticError, match=r"shape \(2, 3\).*shape \(3, 2\)"):
        read_dataset(arrays | {"obs": obs.transpose(0, 2, 1)}, codec)


@pytest.mark.parametrize("suffix", [".npz", ".feather", ".jsonl", ".csv.gz"])
def test_unsupported_file_type_is_named(tmp_path, suffix):
    (path := tmp_path / f"plant{suffix}").write_bytes(b"a,b\n1\n")
    with pytest.raises(AcriticError, match=f"{path.suffix} files are not supported"):
        read_dataset(path, CODEC)
