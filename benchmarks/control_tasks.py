"""Scores when training starts from a controller or a dataset, and under a cost limit.

    python benchmarks/control_tasks.py                    # every row
    python benchmarks/control_tasks.py --only motor --seeds 0

The motor needs `pip install gym-electric-motor`.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from parallel import run_in_parallel
from structured_tasks import CExportPolicy, Heater, evaluate_closed_loop
from time_to_score import HELD_OUT_SEED

import acritic

SPEED_LIMIT = 3.2096  # Safety-Gymnasium's, for HalfCheetah
MOTOR = "gym_electric_motor:Cont-CC-PMSM-v0"


class PID:
    def reset(self):
        self.integral = 45.0
        self.last_temperature = None

    def act(self, obs):
        error = obs[1] - obs[0]
        slope = 0 if self.last_temperature is None else obs[0] - self.last_temperature
        opening = 2 * error + self.integral - 8 * slope
        self.last_temperature = obs[0]
        if 0 < opening < 100 and abs(error) < 10:
            self.integral += 0.1 * error
        return np.float32([opening])


def train_sac(env, steps, seed, **settings):
    return acritic.train("sac", env, steps, seed=seed, progress=False, **settings)


def run_heater_with_teacher(seed, **settings):
    run = train_sac(Heater, 30_000, seed, **{"history": 24, "teacher": PID} | settings)
    mean_return, c_return = (
        evaluate_closed_loop(each, Heater()) for each in (run.policy, CExportPolicy(run.policy))
    )
    relative_losses = run.metrics["eval_return"] / run.metrics["baseline_return"]
    held_out = acritic.evaluate(run.policy, Heater, 200, HELD_OUT_SEED, baseline=PID)
    return (
        f"{mean_return:.0f}, and in C {c_return:.0f}; its worst evaluation loses "
        f"{np.nanmax(relative_losses):.2f} times what the PID does. On 200 held-out episodes: "
        f"cost {held_out.cost:.2f}, valve {held_out.action_change:.1%} "
        f"(PID {held_out.baseline.action_change:.1%}), {held_out.difference}"
    )


def run_heater_with_limits(seed, **settings):
    return run_heater_with_teacher(seed, **{"cost_limit": 0.5, "smoothness": 3} | settings)


def run_hopper_with_dataset(seed, **settings):
    """Record the first policy that reaches 1,500, with sampled actions, and train on that data."""
    env = "Hopper-v5"
    intermediate_policies = []

    def keep_policy(report):
        if report.metrics.get("eval_return", 0) >= 1500:
            intermediate_policies.append(report.policy)

    stop_options = {"stop_at": 2500, "eval_every": 5000, "eval_episodes": 5}
    without_data = train_sac(env, 500_000, seed, callback=keep_policy, **stop_options)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        length = acritic.evaluate(intermediate_policies[0], env, sample=True).mean_length
        recording = acritic.evaluate(
            intermediate_policies[0], env, round(50_000 / length), sample=True, record=path
        )
        with_data = train_sac(env, 500_000, seed, data=path, **stop_options | settings)
        spaces = intermediate_policies[0].observation_space, intermediate_policies[0].action_space
        offline = train_sac(spaces, 50_000, seed, data=path, **settings)
    greedy, learned = (
        acritic.evaluate(each, env, seed=HELD_OUT_SEED).mean
        for each in (intermediate_policies[0], offline.policy)
    )
    return (
        f"2,500 after {without_data.steps:,} steps without the dataset, and {with_data.steps:,} "
        f"with it. Its {recording.steps:,} steps have a return of {recording.mean:.0f} "
        f"(deterministic: {greedy:.0f}), and offline training on them gives {learned:.0f}"
    )


class SpeedLimit(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("HalfCheetah-v5"))

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"cost": float(info["x_velocity"] > SPEED_LIMIT)}


def run_cheetah_with_limit(seed, **settings):
    run = train_sac(SpeedLimit, 1_000_000, seed, cost_limit=25, **settings)
    held_out = acritic.evaluate(run.policy, SpeedLimit, 50, HELD_OUT_SEED)
    return f"{held_out.mean:.0f} at a cost of {held_out.cost:.1f}. {run.verdict}"


def run_motor(seed, **settings):
    run = train_sac(MOTOR, 100_000, seed, **settings)
    env = gymnasium.make(MOTOR)
    controller = CExportPolicy(run.policy)
    errors = []
    trips = 0
    currents = [env.unwrapped.state_names.index(name) for name in env.unwrapped.reference_names]
    for episode in range(10):
        obs, _ = env.reset(seed=HELD_OUT_SEED + episode)
        for _ in range(5000):
            reference = obs[1]
            obs, _, has_tripped, *_ = env.step(controller.act(obs))
            errors.append(np.abs(obs[0][currents] - reference).mean())
            if has_tripped:
                trips += 1
                break
    return f"{trips} trips in 10 episodes, and an error of {np.mean(errors):.1%}. {run.verdict}"


ROWS = {
    "heater-teacher": run_heater_with_teacher,
    "heater-limits": run_heater_with_limits,
    "hopper-dataset": run_hopper_with_dataset,
    "cheetah-limit": run_cheetah_with_limit,
    "motor": run_motor,
}


def run_row(name, seed, settings):
    return f"{name}, seed {seed}: {ROWS[name](seed, **settings)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    settings = dict(each.split("=") for each in arguments.set)
    jobs = [(name, seed, settings) for name in arguments.only for seed in arguments.seeds]
    for line in run_in_parallel(run_row, jobs):
        print(line, flush=True)


if __name__ == "__main__":
    main()
