"""Scores of the textbook algorithms with their default settings, after 500,000 steps.

python benchmarks/textbook.py
python benchmarks/textbook.py dpg --seeds 5 6 7
"""

import argparse
import statistics

import numpy as np

import acritic
from acritic.envs.exact import LinearQuadratic
from acritic.experiments.solvers import lqr_optimal_gain
from acritic.utils.jax_runtime import configure_dedicated_process

STEPS = 500_000


def compute_mean_return(policy):
    """Return the mean of 100 held-out episodes in Gymnasium's own environment."""
    return acritic.evaluate(policy, episodes=100, seed=10_000, max_steps=500).mean


def compute_gain_error_percent(policy):
    """Return the distance of a linear policy's gain from the optimal gain, in % of its norm."""
    gain = -np.transpose([policy.act(x) - policy.act(0 * x) for x in np.eye(2)])
    best = lqr_optimal_gain(LinearQuadratic(), policy.origin["algorithm"]["settings"]["gamma"])
    return 100 * np.linalg.norm(gain - best) / np.linalg.norm(best)


# Each case has an algorithm, an environment, settings, a measure and its target.
CASES = [
    ("reinforce", "CartPole-v1", {}, compute_mean_return, "at least 450"),
    ("actor-critic", "CartPole-v1", {}, compute_mean_return, "at least 450"),
    ("a2c-q", "CartPole-v1", {}, compute_mean_return, "at least 450"),
    ("q-learning", "CliffWalking-v1", {}, compute_mean_return, "-13"),
    ("dpg", "Pendulum-v1", {}, compute_mean_return, "at least -300"),
    (
        "dpg",
        "acritic/LinearQuadratic-v0",
        {"network": "linear"},
        compute_gain_error_percent,
        "at most 5",
    ),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", help="all five, unless some are named")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    arguments = parser.parse_args()
    configure_dedicated_process()
    for name, env, settings, measure_fn, target in CASES:
        if arguments.algorithms and name not in arguments.algorithms:
            continue
        quiet_options = {"progress": False, "eval_every": 0, "eval_episodes": 1}
        runs = (
            acritic.train(name, env, STEPS, seed=s, **quiet_options, **settings)
            for s in arguments.seeds
        )
        scores = [measure_fn(run.final_policy) for run in runs]
        each = ", ".join(f"{score:.1f}" for score in scores)
        median = statistics.median(scores)
        measure = measure_fn.__name__.removeprefix("compute_")
        print(
            f"{name} on {env}: {measure} {each}; median {median:.1f}, target {target}", flush=True
        )


if __name__ == "__main__":
    main()
