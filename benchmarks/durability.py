"""The cost of checkpoints with a full replay buffer of 10⁶ steps, and the growth of memory.

python benchmarks/durability.py [checkpoints] [memory] [--scale 0.1]

It exits with status 1 if checkpoints take 3% of a run, or memory grows by 5%.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

import acritic
from acritic.training.trainer import Trainer
from acritic.utils.jax_runtime import configure_dedicated_process

CAPACITY = 1_000_000
# Few updates make a run quick, which is the worst case for the fraction spent on checkpoints.
CHECKPOINT_CASES = [("HalfCheetah-v5", "host", 0.02), ("Pendulum-v1", "compiled", 0.1)]
LONG_RUNS = [("sac", "Pendulum-v1", 200_000), ("ppo", "CartPole-v1", 1_000_000)]


def get_rss_megabytes():
    return psutil.Process().memory_info().rss / 1e6


def check_checkpoint_overhead(env, engine, updates_per_step, scale):
    save = Trainer._save_checkpoint
    seconds = []
    capacity = round(CAPACITY * scale)

    def time_save(trainer):
        trainer.engine.get_learner_state()  # wait for a running update before the timer starts
        start_time = time.perf_counter()
        next_save_time = save(trainer)
        seconds.append(time.perf_counter() - start_time)
        return next_save_time

    Trainer._save_checkpoint = time_save
    settings = {"engine": engine, "replay_capacity": capacity, "updates_per_step": updates_per_step}
    with tempfile.TemporaryDirectory() as out:
        run = acritic.train("sac", env, 3 * capacity // 2, out=out, progress=False, **settings)
    fraction = sum(seconds) / run.seconds
    print(
        f"sac on {env}, {engine} engine, {run.steps:,} steps, replay of {capacity:,}: "
        f"{len(seconds)} checkpoints took {sum(seconds):.2f} of {run.seconds:.0f} s, "
        f"{fraction:.2%}; the longest {max(seconds):.2f} s"
    )
    return fraction < 0.03


def check_memory_growth(algorithm, env, steps, engine, scale):
    steps = round(steps * scale)
    sizes = []

    def record_memory(report):
        if report.step >= steps / 10:
            sizes.append(get_rss_megabytes())

    with tempfile.TemporaryDirectory() as out:
        settings = {"engine": engine, "checkpoint_seconds": 1, "progress": False}
        acritic.train(algorithm, env, steps, out=out, callback=record_memory, **settings)
    growth = max(sizes) / sizes[0] - 1
    print(
        f"{algorithm} on {env}, {engine} engine, {steps:,} steps: {sizes[0]:.0f} MB after a tenth, "
        f"{sizes[-1]:.0f} MB at the end, {max(sizes):.0f} MB at most ({growth:+.1%})"
    )
    return growth < 0.05


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["checkpoints", "memory"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the runs' lengths")
    arguments = parser.parse_args()
    jobs = {
        "checkpoints": [(check_checkpoint_overhead, *case) for case in CHECKPOINT_CASES],
        "memory": [
            (check_memory_growth, *case, engine)
            for case in LONG_RUNS
            for engine in ("host", "compiled")
        ],
    }
    selected_jobs = [job for part in arguments.parts for job in jobs[part]]
    # Run one job at a time, each in a new process.
    pool = ProcessPoolExecutor(
        1, get_context("spawn"), configure_dedicated_process, max_tasks_per_child=1
    )
    with pool:
        passed = [pool.submit(*job, arguments.scale).result() for job in selected_jobs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
