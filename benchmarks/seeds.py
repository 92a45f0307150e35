"""The wall time of `acritic train` on Pendulum-v1, with many seeds and with one.

python benchmarks/seeds.py [--algorithm ppo] [--seeds 10] [--steps 300000] [--jobs 2]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loky


def time_training(arguments: argparse.Namespace, out: Path, cache: Path, *flags: str) -> float:
    command = [sys.executable, "-m", "acritic", "train", arguments.algorithm, "Pendulum-v1"]
    command += ["--no-progress", f"--steps={arguments.steps}", f"--out={out}", *flags]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    start_time = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--jobs", help="train the seeds in this many processes, without vmap")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=300_000)
    arguments = parser.parse_args()
    flags = [f"--seeds={arguments.seeds}"]
    if arguments.jobs:
        flags.append(f"--jobs={arguments.jobs}")
    print(
        f"{arguments.algorithm} on Pendulum-v1, {arguments.steps:,} steps, {loky.cpu_count()} cores"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for cache in ("empty", "filled"):  # the first round fills each command's own cache
            single_seconds = time_training(arguments, root / cache / "single", root / "a")
            sweep_seconds = time_training(arguments, root / cache / "sweep", root / "b", *flags)
            print(
                f"compilation cache {cache}: one run {single_seconds:.1f} s, "
                f"{arguments.seeds} seeds {sweep_seconds:.1f} s, "
                f"ratio {sweep_seconds / single_seconds:.2f}"
            )


if __name__ == "__main__":
    main()
