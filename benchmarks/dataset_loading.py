"""CPU seconds to load a dataset of a million rows, without imports.

python benchmarks/dataset_loading.py [ROW_COUNT]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from gymnasium.spaces import Box

from acritic.datasets.dataset import read_dataset
from acritic.spaces.codec import SpaceCodec

CODEC = SpaceCodec(Box(0, 100, (4,)), Box(0, 100))


def make_table(row_count):
    rng = np.random.default_rng(0)
    index = np.arange(row_count)
    names = ["obs_0", "obs_1", "obs_2", "obs_3", "action", "reward"]
    columns = {name: rng.uniform(0, 100, row_count).round(4) for name in names}
    times = np.datetime64("2026-01-11T00:00:00") + 10 * index
    return pa.table({"time": times, **columns, "terminated": index % 1000 == 999})


def write_csv(table, path, delimiter=","):
    options = pyarrow.csv.WriteOptions(delimiter=delimiter, quoting_style="none")
    pyarrow.csv.write_csv(table, path, options)


def write_shuffled_csv(table, path):
    write_csv(table.take(np.random.default_rng(0).permutation(len(table))), path)


def write_german_csv(table, path):
    columns = {name: table[name].cast(pa.string()) for name in table.column_names}
    columns = {name: pc.replace_substring(text, ".", ",") for name, text in columns.items()}
    columns["time"] = pc.strftime(table["time"], "%d.%m.%Y %H:%M:%S")
    write_csv(pa.table(columns), path, ";")


def write_us_csv(table, path):
    write_csv(table.set_column(0, "time", pc.strftime(table["time"], "%m/%d/%y %I:%M:%S %p")), path)


WRITERS = {
    "plain.csv": write_csv,
    "shuffled.csv": write_shuffled_csv,
    "decimal_commas_and_dotted_dates.csv": write_german_csv,
    "us_dates.csv": write_us_csv,
    "plain.parquet": pyarrow.parquet.write_table,
}


def main(row_count=1_000_000):
    table = make_table(row_count)
    read_dataset(table.slice(0, 10), CODEC)  # imports the readers
    with tempfile.TemporaryDirectory() as directory:
        for name, write_file in WRITERS.items():
            write_file(table, path := Path(directory, name))
            start = time.process_time()
            dataset = read_dataset(path, CODEC)
            seconds = time.process_time() - start
            step_count = len(dataset.transitions.reward)
            print(f"{name}: {seconds:.1f} s, {step_count:,} steps, {dataset.digest}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
