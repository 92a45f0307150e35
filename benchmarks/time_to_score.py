"""Wall time to a good policy: the whole `acritic train` process, with default settings.

    python benchmarks/time_to_score.py pendulum          # compared with Stable-Baselines3
    python benchmarks/time_to_score.py mujoco [--algorithm td3] [--tasks Hopper] [--seeds 0]
    python benchmarks/time_to_score.py plot docs/figures/time-to-score.png

A score counts when one of the run's own evaluations reaches it, and that same policy reaches it
again on held-out episodes, which aren't timed. The run then stops. With --to-the-end, the stopped
runs are then resumed in parallel for their final returns, which resuming doesn't affect.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from parallel import run_in_parallel

# SAC's published returns at 300k and at 1M steps (SimbaV2's baselines, 10 seeds, v4 tasks)
PUBLISHED_RETURNS = {
    "HalfCheetah": (8593, 11321),
    "Hopper": (2160, 2787),
    "Walker2d": (2470, 4536),
    "Ant": (3532, 5734),
    "Humanoid": (3015, 4826),
    "Ant-with-contacts": (3532, 5734),
}
HELD_OUT_SEED = 1_000_003  # no run's periodic evaluation uses this seed
HELD_OUT_EPISODES = 10
OUTPUT_DIRECTORY = Path(__file__).with_name("out")

# Trains as the command does, with a callback that prints each evaluation and its timestamp.
TRAIN_SCRIPT = f"""
import json, sys, time
from acritic.cli.arguments import initialise_jax
initialise_jax()
import acritic
train_kwargs = json.loads(sys.argv[1])
target_return = float(sys.argv[2])
untimed_seconds = 0
def check_return(report):
    global untimed_seconds
    if (score := report.metrics.get("eval_return")) is not None:
        now = time.time()
        is_reached = score >= target_return and acritic.evaluate(
            report.policy, None, {HELD_OUT_EPISODES}, {HELD_OUT_SEED}
        ).mean >= target_return
        print(json.dumps([report.step, now - untimed_seconds, score, is_reached]))
        untimed_seconds += time.time() - now
        if is_reached:
            report.stop()
acritic.train(**train_kwargs, callback=check_return, progress=False)
"""

# Stable-Baselines3 with its defaults, and with the same evaluation schedule as acritic.
PEER_SCRIPT = """
import sys, torch, stable_baselines3 as sb3
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
torch.set_num_threads(int(sys.argv[2]))
stop = StopTrainingOnRewardThreshold(-200)
envs = make_vec_env("Pendulum-v1", 10, seed=1000)
model = sb3.SAC("MlpPolicy", "Pendulum-v1", seed=int(sys.argv[1]), device="cpu")
model.learn(20_000, EvalCallback(envs, stop, n_eval_episodes=10, eval_freq=500, verbose=0))
print(model.num_timesteps)
"""


def get_env_arguments(task):
    """Return `env` and `env_kwargs`. "Ant" omits the contact forces, as the published v4 does."""
    kwargs = {"include_cfrc_ext_in_observation": False} if task == "Ant" else None
    return {"env": task.split("-")[0] + "-v5", "env_kwargs": kwargs}


def time_command(command, timeout=None, **variables):
    """Run `command` with these environment `variables`. Return its start, duration and output."""
    start_time = time.time()
    process = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=timeout
    )
    if process.returncode:
        sys.exit(process.stderr[-2000:])
    return start_time, time.time() - start_time, process.stdout


def time_pendulum(arguments):
    times = {"sb3": [], "cold": [], "warm": []}
    for seed in map(str, arguments.seeds):
        _, seconds, steps = time_command(
            [arguments.peers, "-c", PEER_SCRIPT, seed, str(arguments.peer_threads)]
        )
        times["sb3"].append(seconds)
        print(f"seed {seed} sb3: {seconds:.1f} s, {steps.strip()} steps")
        with tempfile.TemporaryDirectory() as temporary_directory:
            # Matplotlib's font list is not part of acritic's cache.
            caches = {
                "XDG_CACHE_HOME": temporary_directory,
                "MPLCONFIGDIR": str(OUTPUT_DIRECTORY / "matplotlib"),
            }
            for cache in ("cold", "warm"):
                command = [sys.executable, "-m", "acritic", "train", "sac", "Pendulum-v1"]
                command += ["--steps", "20000", "--stop-at", "-200", "--seed", seed]
                _, seconds, _ = time_command(
                    [*command, "--out", f"{temporary_directory}/{cache}"], **caches
                )
                times[cache].append(seconds)
                result = json.loads(Path(temporary_directory, cache, "run.json").read_text())[
                    "result"
                ]
                print(f"seed {seed} {cache}: {seconds:.1f} s, {result['steps']} steps,", end=" ")
                print(f"{result['score']['mean']:.0f} in Gymnasium", flush=True)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, seconds in medians.items():
        print(f"{name}: median {seconds:.1f} s, {medians['sb3'] / seconds:.1f}× Stable-Baselines3")


def time_mujoco(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = []
        for seed, task in itertools.product(arguments.seeds, arguments.tasks):
            directories.append(
                directory := Path(temporary_directory, f"{arguments.algorithm}.{task}.{seed}")
            )
            train_kwargs = {"algorithm": arguments.algorithm, "steps": 1_000_000, "seed": seed}
            train_kwargs |= get_env_arguments(task) | {"out": str(directory)}
            command = [
                sys.executable,
                "-c",
                TRAIN_SCRIPT,
                json.dumps(train_kwargs),
                str(PUBLISHED_RETURNS[task][0]),
            ]
            start_time, _, stdout = time_command(command, XDG_CACHE_HOME=f"{directory}.cache")
            rows = [json.loads(line) for line in stdout.splitlines()]
            curve = [(step, timestamp - start_time, score) for step, timestamp, score, _ in rows]
            (OUTPUT_DIRECTORY / f"{directory.name}.json").write_text(json.dumps(curve))
            outcome = "reached" if rows[-1][-1] else "not reached"
            print(
                directory.name,
                outcome,
                "at step {}, {:.0f} s: {:.0f}".format(*curve[-1]),
                flush=True,
            )
        if arguments.to_the_end:
            final_scores = run_in_parallel(
                compute_final_returns, [(directory,) for directory in directories]
            )
            for directory, (final, last) in zip(directories, final_scores, strict=True):
                fraction = final / PUBLISHED_RETURNS[directory.name.split(".")[1]][1]
                print(directory.name, f"ends at {final:.0f}, {fraction:.0%} of SAC's;", end=" ")
                print(f"{last:.0f} without averaging", flush=True)


def compute_final_returns(directory):
    import acritic

    acritic.resume(directory, progress=False)
    return evaluate_averaged_and_last_actor(directory)


def evaluate_averaged_and_last_actor(directory, episodes=HELD_OUT_EPISODES):
    """Return the scores of a run's policy, which averages recent actors, and of its last actor."""
    import acritic
    from acritic.storage import files, pytrees

    policy = acritic.load(directory, final=True)
    name = "learner/state.actor.network"
    arrays, _ = files.read_arrays(directory / "checkpoint" / "state.safetensors")
    actor = pytrees.from_arrays({name: policy.weights.actor}, arrays)[name]
    last = acritic.Policy(policy.weights._replace(actor=actor), policy.codec, policy.origin)
    return [acritic.evaluate(each, None, episodes, HELD_OUT_SEED).mean for each in (policy, last)]


def plot_curves(arguments):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.9), dpi=100, layout="constrained")
    for axes, task in zip(figure.subplots(1, 4), PUBLISHED_RETURNS, strict=False):
        for path in sorted(OUTPUT_DIRECTORY.glob(f"{arguments.algorithm}.{task}.*.json")):
            _, seconds, scores = zip(*json.loads(path.read_text()), strict=True)
            axes.plot(seconds, scores, label=f"seed {path.suffixes[-2][1:]}")
        for score, steps, style in zip(
            PUBLISHED_RETURNS[task], ("300k", "1M"), ("--", ":"), strict=True
        ):
            axes.axhline(score, color="grey", linestyle=style, label=f"published, {steps} steps")
        axes.set(title=task, xlabel="wall time, seconds", xlim=(0, None))
    figure.axes[0].set_ylabel("evaluation return")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(arguments.file)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["pendulum", "mujoco", "plot"])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--algorithm", default="sac")
    parser.add_argument(
        "--tasks", nargs="+", default=list(PUBLISHED_RETURNS)[:4], choices=PUBLISHED_RETURNS
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--to-the-end", action="store_true", help="then finish the runs")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--peer-threads", type=int, default=2, help="see throughput.py's result")
    arguments = parser.parse_args()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    commands = {"pendulum": time_pendulum, "mujoco": time_mujoco, "plot": plot_curves}
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
