"""Training on images, compared with Stable-Baselines3. It needs Linux.

    python benchmarks/images.py            # PPO and SAC on 84×84×4 frames that cost nothing
    python benchmarks/images.py pong       # PPO's speed on Pong; needs ale-py and OpenCV
    python benchmarks/images.py breakout   # PPO's return on MinAtar's Breakout; needs MinAtar

Each library has its own image network. Batches, epochs and updates are the same.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

ENVS, ROLLOUT, EPOCHS, BATCH = 8, 128, 4, 256  # PPO's, as is usual on Atari
SAC_BATCH, WARMUP = 128, 130  # with one update of each network a step
MIN_SECONDS = 3  # of steady-state training


class RandomFramesEnv(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)

    def __init__(self, is_discrete):
        self.action_space = spaces.Discrete(6) if is_discrete else spaces.Box(-1, 1, (2,))
        self.frames = np.random.default_rng(0).integers(0, 256, (51, 84, 84, 4), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.frames[0], {}

    def step(self, action):
        self.count += 1
        return self.frames[self.count], self.np_random.random(), False, self.count == 50, {}


def make_pong():
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4"))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def make_breakout():
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 1000)


ENV_FACTORIES = {
    "ppo": lambda: RandomFramesEnv(True),
    "sac": lambda: RandomFramesEnv(False),
    "pong": make_pong,
}


def time_sb3(workload, clock):
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if workload == "sac":
        sizes = {"batch_size": SAC_BATCH, "learning_starts": WARMUP, "buffer_size": 2000}
        model = stable_baselines3.SAC("CnnPolicy", ENV_FACTORIES[workload](), device="cpu", **sizes)
        steps = 1
        model.learn(WARMUP + 2)
    else:
        sizes = {"n_steps": ROLLOUT, "n_epochs": EPOCHS, "batch_size": BATCH}
        envs = make_vec_env(ENV_FACTORIES[workload], ENVS)
        steps = ENVS * ROLLOUT
        model = stable_baselines3.PPO("CnnPolicy", envs, device="cpu", **sizes)
        model.learn(steps)
    start_time = clock()
    step_count = 0
    while clock() < start_time + MIN_SECONDS:
        model.learn(steps, reset_num_timesteps=False)
        step_count += steps
    weights = [w for name, w in model.policy.named_parameters() if "target" not in name]
    return step_count / (clock() - start_time), sum(w.numel() for w in weights)


def time_acritic(workload, clock):
    """Time a `train` call between two logged rows. Return its speed and its number of weights."""
    import jax

    import acritic

    if workload == "sac":
        sizes = {"batch_size": SAC_BATCH, "warmup": WARMUP, "updates_per_step": 1.0}
        algorithm = acritic.SAC(policy_delay=1, replay_capacity=2000, collect_steps=4, **sizes)
        rollout_size = 8
        warmup_end = WARMUP + 8
        steps = 640
    else:
        algorithm = acritic.PPO(envs=ENVS, rollout_steps=ROLLOUT, epochs=EPOCHS, batch_size=BATCH)
        rollout_size = warmup_end = ENVS * ROLLOUT
        steps = 40 * rollout_size  # gives one logged row per rollout
    times = []

    def record_time(report):
        if report.step > warmup_end and report.step % rollout_size == 0:
            times.append((report.step, clock()))
            if times[-1][1] > times[0][1] + MIN_SECONDS:
                report.stop()

    quiet_options = {"eval_every": 0, "eval_episodes": 1, "progress": False, "device": "cpu"}
    run = acritic.train(
        algorithm, ENV_FACTORIES[workload], steps, callback=record_time, **quiet_options
    )
    (first_step, start_time), *_, (last_step, end_time) = times
    weights = jax.tree.leaves((run.policy.weights.actor, run.policy.weights.critic))
    return (last_step - first_step) / (end_time - start_time), sum(w.size for w in weights)


def compare_speeds(workloads, arguments):
    print("| workload | library | weights | steps/s | ratio |\n| --- | --- | --: | --: | --: |")
    for workload in workloads:
        speeds = []
        for library, python in (("sb3", arguments.peers), ("acritic", sys.executable)):
            flags = ["--measure", library, workload]
            if arguments.cpu_time:
                flags.append("--cpu-time")
            output = subprocess.check_output([python, __file__, *flags], text=True)
            speed, weights = json.loads(output.splitlines()[-1])
            speeds.append(speed)
            ratio = speed / speeds[0]
            print(
                f"| {workload} | {library} | {weights:,} | {speed:,.1f} | {ratio:.1f}× |",
                flush=True,
            )


def train_breakout(arguments):
    import acritic

    for seed in arguments.seeds:
        settings = {"convolve_grids": not arguments.flat, "eval_every": 0, "progress": False}
        run = acritic.train("ppo", make_breakout, arguments.steps, seed=seed, **settings)
        score = acritic.evaluate(run.policy, make_breakout, 100).mean
        print(f"seed {seed}: {score:.1f} over 100 episodes, in {run.seconds:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["frames", "pong", "breakout"], default="frames")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, default=300_000, help="of Breakout")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of Breakout")
    parser.add_argument("--flat", action="store_true", help="Breakout with no convolution")
    arguments = parser.parse_args()
    if arguments.measure:
        library, workload = arguments.measure
        clock = time.process_time if arguments.cpu_time else time.perf_counter
        print(json.dumps({"sb3": time_sb3, "acritic": time_acritic}[library](workload, clock)))
    elif arguments.part == "breakout":
        train_breakout(arguments)
    else:
        compare_speeds(["pong"] if arguments.part == "pong" else ["ppo", "sac"], arguments)


if __name__ == "__main__":
    main()
