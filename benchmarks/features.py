"""Time every feature, at a small size and at ten times that size. It needs Linux.

    python benchmarks/features.py [--only agent export]    # about four minutes, on a quiet machine

Stable-Baselines3 is timed too where it has the feature, and each library uses its own defaults.
The environment is a chain of masses, on which no default was tuned. To add a feature, add a `time_`
method that yields a label and a measurement for each row.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from structured_tasks import Doors

SCRIPT_PATH = Path(__file__).absolute()
QUIET_OPTIONS = {"progress": False, "eval_every": 0, "eval_episodes": 1}


class Chain(gymnasium.Env):
    """Damp a chain of masses on springs by pushing its two ends."""

    action_space = Box(-1, 1, (2,))

    def __init__(self, masses=5):
        self.observation_space = Box(-np.inf, np.inf, (2 * masses,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(size=self.observation_space.shape)
        self.time = 0
        return np.float32(self.state), {}

    def step(self, action):
        position, velocity = self.state.reshape(2, -1)
        velocity += 0.1 * np.convolve(position, [1, -2, 1], "same")
        velocity[[0, -1]] += 0.1 * action
        position += 0.1 * velocity
        self.time += 1
        return np.float32(self.state), -float(position @ position), False, self.time == 100, {}


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_microseconds(call):
    call()
    return 1e6 * min(timeit.repeat(call, number=200, repeat=5)) / 200


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "acritic", *arguments], check=True, capture_output=True)


class AcriticTimer:
    def __init__(self):
        import acritic

        self.lib = acritic

    def train_policy(self, masses):
        return self.lib.train(
            "ppo", Chain, 400, env_kwargs={"masses": masses}, **QUIET_OPTIONS
        ).policy

    def time_ppo(self, size):
        yield (
            "`train` PPO, 10,000 steps, s",
            measure_seconds(lambda: self.lib.train("ppo", Chain, 10_000 * size, **QUIET_OPTIONS)),
        )

    def time_sac(self, size):
        yield (
            "`train` SAC, 500 steps, s",
            measure_seconds(lambda: self.lib.train("sac", Chain, 500 * size, **QUIET_OPTIONS)),
        )

    def time_act(self, size):
        policy = self.train_policy(5 * size)
        obs, batch = np.ones(10 * size, "f4"), np.ones((100, 10 * size), "f4")
        yield "`act`, 10 features, µs", measure_microseconds(lambda: policy.act(obs))
        yield "`act`, sampled, µs", measure_microseconds(lambda: policy.act(obs, sample=True))
        yield "`act_batch` of 100, µs", measure_microseconds(lambda: policy.act_batch(batch))
        policy.save("policy.safetensors")
        yield (
            "`load` and first `act`, s",
            measure_seconds(lambda: self.lib.load("policy.safetensors").act(obs)),
        )

    def time_evaluate(self, size):
        policy = self.train_policy(5)
        yield (
            "`evaluate`, 20 episodes, s",
            measure_seconds(lambda: self.lib.evaluate(policy, Chain, 20 * size)),
        )

    def time_export(self, size):
        policy = self.train_policy(5 * size)
        for suffix in "c", "py", "onnx":
            yield (
                f"`export` .{suffix}, 10 features, s",
                measure_seconds(lambda suffix=suffix: policy.export(f"policy.{suffix}")),
            )

    def time_agent(self, size):
        env = Chain(5 * size)
        for background in False, True:
            spaces = env.observation_space, env.action_space
            agent = self.lib.Agent("sac", *spaces, steps=2000, background=background)
            times = []
            obs, _ = env.reset(seed=0)
            for _ in range(1000):
                start_time = time.perf_counter()
                obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
                agent.observe(obs, reward, terminated, truncated)
                times.append(time.perf_counter() - start_time)
                obs = env.reset()[0] if truncated else obs
                time.sleep(0.001)
            mode = ", in the background" if background else ""
            yield f"`Agent`'s worst of 1,000 steps{mode}, 10 features, ms", 1000 * max(times)

    def time_memory(self, size):
        for label, settings in {
            "`history=4`": {"history": 4},
            "`recurrent`": {"recurrent": True},
        }.items():
            yield (
                f"`train` PPO with {label}, 10,000 steps, s",
                measure_seconds(
                    lambda x=settings: self.lib.train(
                        "ppo", Chain, 10_000 * size, **QUIET_OPTIONS, **x
                    )
                ),
            )

    def time_masks(self, size):
        for name, steps in ("ppo", 10_000), ("dqn", 5000):
            yield (
                f"`train` {name.upper()} with masks, {steps:,} steps, s",
                measure_seconds(
                    lambda x=name, n=steps: self.lib.train(x, Doors, n * size, **QUIET_OPTIONS)
                ),
            )

    def time_datasets(self, size):
        def get_zero_action(obs):
            return np.zeros(2)

        spaces = Chain().observation_space, Chain.action_space
        episodes = 100 * size
        yield (
            "`evaluate` a controller and `record`, 10,000 steps, s",
            measure_seconds(
                lambda: self.lib.evaluate(get_zero_action, Chain, episodes, record="log.csv")
            ),
        )
        yield (
            "`train` SAC from those rows alone, 500 updates, s",
            measure_seconds(
                lambda: self.lib.train("sac", spaces, 500 * size, data="log.csv", **QUIET_OPTIONS)
            ),
        )

    def time_commands(self, size):
        env = f"{SCRIPT_PATH}:Chain"
        run = f"run-{size}"
        steps = 10_000 * size
        train = "train", "ppo", env, "--steps", str(steps), "--out"
        for name, arguments in {
            "train, 10,000 steps": (*train, run),
            "train --seeds 2": (*train, f"set-{size}", "--seeds", "2"),
            "resume, as many again": ("resume", run, "--env", env, "--steps", str(2 * steps)),
            "eval, 20 episodes": ("eval", run, "--env", env, "--episodes", str(20 * size)),
            "check, 10 features": ("check", env, "--env-kwargs", f'{{"masses": {5 * size}}}'),
        }.items():
            yield (
                f"command: {name}, s",
                measure_seconds(lambda arguments=arguments: run_command(*arguments)),
            )


class Sb3Timer:
    def __init__(self):
        import stable_baselines3
        import torch

        torch.set_num_threads(1)  # this is faster for small networks
        self.lib = stable_baselines3

    def time_ppo(self, size):
        yield measure_seconds(lambda: self.lib.PPO("MlpPolicy", Chain()).learn(10_000 * size))

    def time_sac(self, size):
        yield measure_seconds(lambda: self.lib.SAC("MlpPolicy", Chain()).learn(500 * size))

    def time_act(self, size):
        model = self.lib.PPO("MlpPolicy", Chain(5 * size))
        obs, batch = np.ones(10 * size, "f4"), np.ones((100, 10 * size), "f4")
        yield measure_microseconds(lambda: model.predict(obs, deterministic=True))
        yield measure_microseconds(lambda: model.predict(obs))
        yield measure_microseconds(lambda: model.predict(batch, deterministic=True))
        model.save("model")
        yield measure_seconds(lambda: self.lib.PPO.load("model").predict(obs))

    def time_evaluate(self, size):
        from stable_baselines3.common.evaluation import evaluate_policy

        model = self.lib.PPO("MlpPolicy", Chain())
        yield measure_seconds(lambda: evaluate_policy(model, Chain(), 20 * size, warn=False))


FEATURES = [name.removeprefix("time_") for name in vars(AcriticTimer) if name.startswith("time_")]


def measure_features(library, features):
    timer = {"acritic": AcriticTimer, "sb3": Sb3Timer}[library]()
    results = {
        name: [list(method(size)) for size in (1, 10)]
        for name in features
        if (method := getattr(timer, f"time_{name}", None))
    }
    print(json.dumps(results))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--only", nargs="+", default=FEATURES, choices=FEATURES)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure_features(options.measure, options.only)
    results = []
    with tempfile.TemporaryDirectory() as directory:  # so that acritic starts with an empty cache
        for python, library in (sys.executable, "acritic"), (options.peers, "sb3"):
            arguments = [
                os.path.abspath(python),
                SCRIPT_PATH,
                "--measure",
                library,
                "--only",
                *options.only,
            ]
            variables = os.environ | {"XDG_CACHE_HOME": directory}
            stdout = subprocess.check_output(arguments, cwd=directory, env=variables, text=True)
            results.append(json.loads(stdout.splitlines()[-1]))
    print("| Feature, at its small size | Small | SB3 | Ten times | SB3 |")
    print("| --- | --: | --: | --: | --: |")
    for name, sizes in results[0].items():
        for row, (label, _) in enumerate(sizes[0]):
            cells = []
            for size, rows in enumerate(sizes):
                peer_cell = f"{results[1][name][size][row]:.3g}" if name in results[1] else ""
                cells += [f"{rows[row][1]:.3g}", peer_cell]
            print(f"| {label} | {' | '.join(cells)} |")
    return None


if __name__ == "__main__":
    main()
