"""Final scores of default runs, on 100 held-out episodes of Gymnasium's own environment.

python benchmarks/scores.py basic                    # or: untuned, mujoco-ppo, classic
python benchmarks/scores.py sac:Hopper-v5:300000 --seeds 0 1 --set n_step=3
"""

import argparse
import itertools
import statistics

from parallel import run_in_parallel
from time_to_score import HELD_OUT_SEED

# Each row has an algorithm, an environment, a number of steps and a target return.
SUITES = {
    "basic": [
        ("sac", "Pendulum-v1", 20_000, -200),
        ("td3", "Pendulum-v1", 20_000, -200),
        ("ddpg", "Pendulum-v1", 20_000, -200),
        ("ppo", "Pendulum-v1", 300_000, -200),
        ("ppo", "CartPole-v1", 100_000, 475),
        ("a2c", "CartPole-v1", 500_000, 475),
    ],
    "untuned": [
        ("sac", "MountainCarContinuous-v0", 100_000, 90),
        ("td3", "MountainCarContinuous-v0", 100_000, 90),
        ("ppo", "Acrobot-v1", 500_000, -100),
        ("ppo", "LunarLander-v3", 1_000_000, 200),
        ("sac", "LunarLanderContinuous-v3", 300_000, 200),
        ("sac", "BipedalWalker-v3", 1_000_000, 280),
    ],
    # CleanRL's published returns
    "mujoco-ppo": [
        ("ppo", "HalfCheetah-v5", 1_000_000, 1443),
        ("ppo", "Hopper-v5", 1_000_000, 2383),
        ("ppo", "Walker2d-v5", 1_000_000, 2288),
    ],
    # The published returns, minus two standard deviations
    "classic": [
        ("sac", "HalfCheetah-v5", 100_000, 6156 - 2 * 700),
        ("td3", "HalfCheetah-v5", 100_000, 5514 - 2 * 554),
    ],
}


def train_and_evaluate(algorithm, env, steps, seed, episodes, settings):
    """Return the final policy's mean return. Periodic evaluation is off, to save time."""
    import acritic

    quiet_options = {"eval_every": 0, "eval_episodes": 1, "progress": False}
    run = acritic.train(algorithm, env, steps, seed=seed, **quiet_options | settings)
    return acritic.evaluate(run.final_policy, None, episodes, HELD_OUT_SEED).mean


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="+", help="a suite, or ALGO:ENV:STEPS")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    rows, jobs = [], []
    for name in arguments.rows:
        settings = dict(each.split("=") for each in arguments.set)
        settings |= {"preset": "classic"} if name == "classic" else {}
        for *run, target in SUITES.get(name) or [(*name.split(":"), None)]:
            rows.append((" ".join(map(str, [*run, settings or ""])).strip(), target))
            jobs += [(*run, seed, arguments.episodes, settings) for seed in arguments.seeds]
    results = run_in_parallel(train_and_evaluate, jobs)
    for title, target in rows:
        scores = list(itertools.islice(results, len(arguments.seeds)))
        each = " ".join(f"{x:.1f}" for x in scores)
        reached = "" if target is None else f", {sum(x >= target for x in scores)} reach {target}"
        print(f"{title}: {each} (median {statistics.median(scores):.1f}{reached})", flush=True)


if __name__ == "__main__":
    main()
