"""Score an algorithm on a broad suite, where 0 is an untrained policy and 1 the reference return.

    python benchmarks/task_suite.py sac --set n_step=3    # the tasks that defaults are tuned on
    python benchmarks/task_suite.py ppo --held-out        # the third that is never used for tuning
    python benchmarks/task_suite.py sac --only plants Hopper --seeds 0

The group `control` needs `pip install dm_control`.
"""

import argparse
import itertools
import os
import time
from typing import NamedTuple

import numpy as np
import plants
from parallel import run_in_parallel
from time_to_score import HELD_OUT_SEED, PUBLISHED_RETURNS


class Task(NamedTuple):
    env: object
    steps: tuple[int | None, int | None]  # off-policy and on-policy; None skips the task
    untrained_return: float
    reference_return: float
    kwargs: dict | None = None
    has_eval_mode: bool = False
    is_held_out: bool = False


SHORT_BUDGETS = 20_000, 100_000


def make_tracking_task(case, size, mean_square=0.64 / 3):
    """The action 0 has an error of `mean_square` per step, so the score is 1 - relative error."""
    return Task(
        plants.Tracking, SHORT_BUDGETS, -50 * mean_square, 0, {"case": case, "size": size}, True
    )


def make_mujoco_task(name, untrained_return, **options):
    """The reference is SAC's published return at 300,000 steps."""
    return Task(
        f"{name}-v5", (150_000, 300_000), untrained_return, PUBLISHED_RETURNS[name][0], **options
    )


def make_control_task(domain, task, best_return, **options):
    """The reference is the best published return at this number of steps."""
    kwargs = {"domain": domain, "task": task}
    return Task(plants.DmControlEnv, (250_000, None), 0, best_return, kwargs, **options)


# The reference is a hand-written rule's return for a plant, and the usual threshold for Gymnasium.
GROUPS = {
    "numbers": {
        "sentinel": make_tracking_task("sentinel", 9999),
        "glitch": make_tracking_task("glitch", 1e6),
        "float64": make_tracking_task("float64", 1.7e9),
        "offset": make_tracking_task("offset", 1000),
        "crash": make_tracking_task("crash", 1e5),
        "graded": make_tracking_task("graded", 0.002),
        "heavy": make_tracking_task("heavy", 3, 0.252),
        "wide": make_tracking_task("wide", 100),
        "Gamble": Task(plants.Gamble, SHORT_BUDGETS, -450, 25, has_eval_mode=True),
        "Gains": Task(plants.Gains, (10_000, 40_000), -60, -3.7),
        "Share": Task(plants.Share, (None, 100_000), 0, 44.7, has_eval_mode=True),
        "Bridges": Task(plants.Bridges, SHORT_BUDGETS, -250_050, -10_050, has_eval_mode=True),
    },
    "plants": {
        "Stock": Task(plants.Stock, (100_000, 100_000), 2989, 34_619),
        "Upkeep": Task(plants.Upkeep, (30_000, 100_000), 0, 2680),
        "Dock": Task(plants.Dock, SHORT_BUDGETS, 0, 21, is_held_out=True),
        "Pipe": Task(plants.Pipe, SHORT_BUDGETS, -50, -3.9, is_held_out=True),
    },
    "classic": {
        "CartPole": Task("CartPole-v1", (None, 100_000), 22, 500),
        "Pendulum": Task("Pendulum-v1", (20_000, 300_000), -1200, -150),
        "MountainCar": Task("MountainCarContinuous-v0", (100_000, None), 0, 90),
        "Acrobot": Task("Acrobot-v1", (None, 100_000), -500, -85, is_held_out=True),
    },
    "box2d": {
        "LunarLander": Task("LunarLander-v3", (None, 300_000), -180, 200),
        "LunarLanderContinuous": Task(
            "LunarLanderContinuous-v3", (100_000, 300_000), -200, 200, is_held_out=True
        ),
        "BipedalWalker": Task("BipedalWalker-v3", (150_000, 300_000), -100, 300, is_held_out=True),
    },
    "mujoco": {
        "HalfCheetah": make_mujoco_task("HalfCheetah", -280),
        "Hopper": make_mujoco_task("Hopper", 20),
        "Walker2d": make_mujoco_task("Walker2d", 0, is_held_out=True),
        "Ant": make_mujoco_task("Ant", -60),
        "Ant-no-contacts": make_mujoco_task(
            "Ant", -60, kwargs={"include_cfrc_ext_in_observation": False}
        ),
        "Humanoid": make_mujoco_task("Humanoid", 120, is_held_out=True),
    },
    "control": {
        "cartpole-swingup_sparse": make_control_task("cartpole", "swingup_sparse", 846),
        "quadruped-run": make_control_task("quadruped", "run", 940),
        "cheetah-run": make_control_task("cheetah", "run", 905, is_held_out=True),
        "walker-run": make_control_task("walker", "run", 837, is_held_out=True),
    },
}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}


def get_step_budget(algorithm, task):
    return task.steps[algorithm not in ("sac", "td3", "ddpg")]


def measure_score(algorithm, name, seed, settings):
    os.environ["MUJOCO_GL"] = "disable"
    import acritic

    task = TASKS[name]
    start_time = time.perf_counter()
    settings = {"eval_every": 0, "eval_episodes": 1, "progress": False, "seed": seed} | settings
    settings.setdefault("steps", get_step_budget(algorithm, task))
    run = acritic.train(algorithm, task.env, env_kwargs=task.kwargs, **settings)
    kwargs = (task.kwargs or {}) | ({"is_eval": True} if task.has_eval_mode else {})
    mean_return = acritic.evaluate(
        run.final_policy, task.env, 10, HELD_OUT_SEED, env_kwargs=kwargs
    ).mean
    return (mean_return - task.untrained_return) / (
        task.reference_return - task.untrained_return
    ), time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("algorithm")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--only", nargs="+", default=GROUPS, choices=[*GROUPS, *TASKS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    algorithm = arguments.algorithm
    settings = dict(each.split("=") for each in arguments.set)
    names = [
        name
        for each in arguments.only
        for name in GROUPS.get(each, [each])
        if get_step_budget(algorithm, TASKS[name]) and TASKS[name].is_held_out == arguments.held_out
    ]
    if not names:
        parser.error("No task matches. Pass --held-out for held-out tasks, and omit it for others.")
    jobs = [(algorithm, name, seed, settings) for name in names for seed in arguments.seeds]
    results = run_in_parallel(measure_score, jobs)
    strata = []
    for name in names:
        scores, seconds = np.transpose(list(itertools.islice(results, len(arguments.seeds))))
        print(f"{name:24}", *(f"{x:6.2f}" for x in scores), f"{seconds.mean():5.0f} s", flush=True)
        strata.append(scores.clip(0, 1.5))  # so that no single task dominates the mean

    rng = np.random.default_rng(0)  # for a bootstrap over each task's seeds
    resampled_means = np.mean([rng.choice(each, (10_000, len(each))) for each in strata], (0, 2))
    low, high = np.percentile(resampled_means, [2.5, 97.5])
    interval = f" (95%: {low:.2f} to {high:.2f})" if len(arguments.seeds) > 1 else ""
    print(f"mean {np.mean(strata):.2f}{interval}")


if __name__ == "__main__":
    main()
