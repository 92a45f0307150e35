"""The effect of each of SAC's non-classic settings: `python benchmarks/ablation.py [--seed N]`.

This is a fractional factorial design. Each setting is on in half of the runs, balanced against
every other setting, so every run contributes to every estimate.
"""

import argparse

import numpy as np
import scipy
from parallel import run_in_parallel
from scores import train_and_evaluate
from time_to_score import PUBLISHED_RETURNS, get_env_arguments

# Each setting's value when it is on, and when it is off.
FACTORS = {
    "critic_norm": (True, False),
    "learning_rate": (1e-3, 3e-4),
    "learning_rate_decay": (0.9, 0.0),
    "tau": (0.02, 0.005),
    "n_step": (2, 1),
    "prefer_recent": (True, False),
    "actor_averaging": (0.1, None),
    "actor_q": ("mean", "min"),
    "policy_delay": (2, 1),
    "initialisation": ("normal", "uniform"),
    "target_entropy": (-0.5, -1.0),
    "gamma": (0.995, 0.99),
}
TASKS = ("Ant", "Walker2d", "HalfCheetah")
RUN_COUNT = 16
STEPS = 150_000


def measure_relative_return(task, signs, seed):
    chosen = zip(FACTORS.items(), signs, strict=True)
    settings = {name: values[int(sign < 0)] for (name, values), sign in chosen}
    settings |= get_env_arguments(task) | {"updates_per_step": 0.25}  # the rate of a long run
    return (
        train_and_evaluate("sac", settings.pop("env"), STEPS, seed, 5, settings)
        / PUBLISHED_RETURNS[task][0]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100, help="of the first run")
    seed = parser.parse_args().seed
    # Each task gets its own columns and signs, so that no interaction is always confounded with
    # the same effect.
    rng = np.random.default_rng(seed)
    factor_count = len(FACTORS)
    columns = scipy.linalg.hadamard(RUN_COUNT)[:, 1:]
    designs = [
        rng.permutation(columns, 1)[:, :factor_count] * rng.choice([-1, 1], factor_count)
        for _ in TASKS
    ]
    rows = [(task, signs) for task, design in zip(TASKS, designs, strict=True) for signs in design]
    jobs = [(*row, seed + i) for i, row in enumerate(rows)]
    relative_returns = []
    for job, relative_return in zip(
        jobs, run_in_parallel(measure_relative_return, jobs), strict=True
    ):
        print(
            job[0],
            "".join("+-"[int(x < 0)] for x in job[1]),
            job[2],
            f"{relative_return:.3f}",
            flush=True,
        )
        relative_returns.append(relative_return)

    signs = np.array(designs)
    relative_returns = np.reshape(relative_returns, (len(TASKS), RUN_COUNT))
    effects = 2 * np.einsum("tri,tr->ti", signs, relative_returns) / RUN_COUNT  # on minus off
    residuals = (
        relative_returns - relative_returns.mean(1, keepdims=True) - signs @ effects.mean(0) / 2
    )
    standard_error = 2 * np.sqrt(
        (residuals**2).sum()
        / (relative_returns.size - len(TASKS) - factor_count)
        / relative_returns.size
    )
    print(f"% of the published 300k return (± {100 * standard_error:.0f}): mean, then", *TASKS)
    for name, each in zip(FACTORS, 100 * effects.T, strict=True):
        print(f"{name:20}", *(f"{x:+4.0f}" for x in (each.mean(), *each)))


if __name__ == "__main__":
    main()
