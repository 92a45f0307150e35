"""The gain from averaging the actor during a run: `python benchmarks/averaging.py`.

Averaging doesn't affect training, so one run gives a policy with it and one without.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from parallel import run_in_parallel
from time_to_score import PUBLISHED_RETURNS, evaluate_averaged_and_last_actor, get_env_arguments

TASKS = ("Ant", "Walker2d", "Hopper", "HalfCheetah")
SEEDS = (100, 101)
CHECKPOINT_STEPS = range(50_000, 300_001, 50_000)  # in a run of 1,000,000 steps


def measure_gains(task, seed):
    import acritic

    def stop_at_checkpoint(report):
        if report.step in CHECKPOINT_STEPS:
            report.stop()

    common = {"callback": stop_at_checkpoint, "progress": False}
    with tempfile.TemporaryDirectory() as temporary_directory:
        quiet_options = {"eval_every": 0, "eval_episodes": 1}
        directory = Path(temporary_directory)
        acritic.train(
            "sac",
            steps=10**6,
            seed=seed,
            out=directory,
            **get_env_arguments(task) | quiet_options | common,
        )
        pairs = [evaluate_averaged_and_last_actor(directory, 5)]
        for _ in CHECKPOINT_STEPS[1:]:
            acritic.resume(directory, **common)
            pairs.append(evaluate_averaged_and_last_actor(directory, 5))
    return [100 * (averaged - last) / PUBLISHED_RETURNS[task][0] for averaged, last in pairs]


def main():
    print("% of the published 300k return that averaging adds, at steps", *CHECKPOINT_STEPS)
    jobs = list(itertools.product(TASKS, SEEDS))
    means = []
    for job, gains in zip(jobs, run_in_parallel(measure_gains, jobs), strict=True):
        print(*job, *(f"{gain:+.0f}" for gain in gains), flush=True)
        means.append(np.mean(gains))
    print(f"mean {np.mean(means):+.1f} ± {np.std(means, ddof=1) / len(means) ** 0.5:.1f}")


if __name__ == "__main__":
    main()
