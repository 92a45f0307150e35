"""SIGKILL runs at random moments, resume them, and compare each with an uninterrupted run.

python benchmarks/kill_stress.py [--kills 100] [--seed 0]

The runs save as often as they can, and a third of the kills wait until a file is partly written.
It exits with status 1 if any run fails to resume, or differs by one bit.
"""

import argparse
import collections
import csv
import itertools
import multiprocessing
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import acritic
from acritic.runs.progress import Display
from acritic.storage import files
from acritic.utils.jax_runtime import configure_dedicated_process

STEPS = 2000
KILLS_PER_RUN = 5
COMMON_SETTINGS = {
    "envs": 2,
    "width": 16,
    "eval_episodes": 2,
    "eval_every": 500,
    "checkpoint_seconds": 0,
}
ALGORITHMS = {
    "sac": ("Pendulum-v1", {"replay_capacity": 600, "batch_size": 16, "collect_steps": 8}),
    "ppo": ("CartPole-v1", {"rollout_steps": 40, "epochs": 2, "batch_size": 20}),
}
CASES = list(itertools.product(ALGORITHMS, ("host", "compiled")))

# Children fork from a process that has imported JAX but not initialised it, which saves seconds.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["acritic.api", "matplotlib.figure"])


class SharedStepDisplay(Display):
    """Publishes the child's step to the parent process, and fails on any warning."""

    def __init__(self):
        self.step = context.RawValue("i", -1)

    def update(self, status):
        self.step.value = status.step

    def show_warning(self, text):
        raise AssertionError(text)


def train_or_resume(case, path, display):
    configure_dedicated_process()
    if path.exists():
        acritic.resume(path, progress=display)
    else:
        algorithm, engine = case
        env, settings = ALGORITHMS[algorithm]
        settings = COMMON_SETTINGS | settings | {"engine": engine, "progress": display}
        acritic.train(algorithm, env, STEPS, out=path, **settings)


def run_and_kill(case, path, kill_step=None, delay=0.0, during_save=False):
    """Train in a child process, and return whether it was killed before it finished.

    It is killed `delay` seconds after `kill_step`, where -1 means the creation of the directory.
    """
    display = SharedStepDisplay()
    child = context.Process(target=train_or_resume, args=(case, path, display))
    child.start()
    if kill_step is not None:
        while child.is_alive() and not (path.exists() and display.step.value >= kill_step):
            time.sleep(0.002)
        time.sleep(delay)
        while during_save and child.is_alive() and not is_saving(path):
            time.sleep(0.0005)
        child.kill()
    child.join()
    if child.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"{case} failed with exit code {child.exitcode}")
    return child.exitcode != 0


def is_saving(path):
    return any(path.rglob("*.partial"))


def classify_kill(path):
    if not (path / "checkpoint" / "state.safetensors").exists():
        return "before the first checkpoint"
    return "with a file half saved" if is_saving(path) else "at other moments"


def read_run_contents(path):
    """Return the run's metrics, policies and checkpoint arrays, without any times."""
    with (path / "metrics.csv").open() as file:
        rows = [row | {"seconds": None} for row in csv.DictReader(file)]
    state, _ = files.read_arrays(path / "checkpoint" / "state.safetensors")
    policies = [(path / f"{name}.safetensors").read_bytes() for name in ("policy", "best")]
    return rows, policies, {name: array.tobytes() for name, array in state.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    kills = collections.Counter()
    matches = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "run"
        expected = {}
        for case in CASES:
            run_and_kill(case, path)
            expected[case] = read_run_contents(path)
            shutil.rmtree(path)
        while kills.total() < arguments.kills:
            case = CASES[len(matches) % len(CASES)]
            # Some kills come before the first step, and some while the results are written.
            steps = sorted(rng.randint(-STEPS // 5, STEPS * 11 // 10) for _ in range(KILLS_PER_RUN))
            for step in steps[: arguments.kills - kills.total()]:
                delay = rng.uniform(0, 0.01 if step < 0 else 0.1)
                if run_and_kill(case, path, min(max(step, -1), STEPS), delay, rng.random() < 1 / 3):
                    kills[classify_kill(path)] += 1
            run_and_kill(case, path)
            matches.append(read_run_contents(path) == expected[case])
            outcome = "identical" if matches[-1] else "DIFFERENT"
            print(f"{case[0]}, {case[1]} engine: {outcome}; {kills.total()} kills", flush=True)
            shutil.rmtree(path)
    print(f"{kills.total()} kills: " + ", ".join(f"{n} {when}" for when, n in kills.items()))
    print(f"{sum(matches)} of {len(matches)} runs are bit-identical to the uninterrupted run")
    sys.exit(not all(matches))


if __name__ == "__main__":
    main()
