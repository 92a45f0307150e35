"""Run the GPU tests, and time whole commands on a GPU from an empty compilation cache.

    python benchmarks/gpu.py                      # the tests and acritic's rows, within ten minutes
    python benchmarks/gpu.py --only brax-cartpole brax-walker
    python benchmarks/gpu.py --trial              # tiny runs, which need no GPU

It needs the `playground` extra and gymnax. A command that exceeds its timeout is stopped, and
its progress is reported.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAYGROUND = "mujoco_playground:"
ROWS = {  # the arguments of `acritic train`, its steps, and a timeout in seconds
    "cheetah-sac": (f"sac {PLAYGROUND}CheetahRun --stop-at 850", 5e6, 100),
    "cheetah-ppo": (f"ppo {PLAYGROUND}CheetahRun --stop-at 850", 30e6, 100),
    "cartpole": (f"ppo {PLAYGROUND}CartpoleSwingup --stop-at 693", 10e6, 50),
    "walker": (f"sac {PLAYGROUND}WalkerRun --stop-at 601", 5e6, 100),
    "seeds": ("ppo Pendulum-v1 --seeds 1024", 300e3, 80),
    "breakout": ("ppo gymnax:Breakout-MinAtar --stop-at 28", 20e6, 60),
}
TESTS_TIMEOUT = 100
PEERS = {"brax-cartpole": ("CartpoleSwingup", 693), "brax-walker": ("WalkerRun", 601)}
PEER_TIMEOUT = 290

# Playground's own settings for Brax's PPO, on the physics backend that acritic uses.
BRAX_SCRIPT = """
import os, sys, jax, numpy as np
def put_replicated(tree, devices):  # which Brax 0.14.2 calls, and newer JAX lacks
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), sharding), tree)
jax.device_put_replicated = put_replicated
from brax.training.agents.ppo.train import train
from mujoco_playground import registry, wrapper
from mujoco_playground.config.dm_control_suite_params import brax_ppo_config
def check_return(step, metrics):
    print(f"return {metrics['eval/episode_reward']:.0f} after {step:,} steps", flush=True)
    if metrics["eval/episode_reward"] >= float(sys.argv[2]):
        os._exit(0)
env = registry.load(sys.argv[1], config_overrides={"impl": "jax"})
settings = dict(brax_ppo_config(sys.argv[1]))
train(env, wrap_env_fn=wrapper.wrap_for_brax_training, progress_fn=check_return, **settings)
"""


def run_python(arguments, timeout, directory):
    """Run Python with `arguments`. Return how it ended, and the last line of its output."""
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    start_time = time.perf_counter()
    log = directory / "log"
    with log.open("w") as file:
        options = {"stdout": file, "stderr": file, "env": environment, "timeout": timeout}
        try:
            code = subprocess.run([sys.executable, *arguments], **options).returncode
            outcome = "FAILED after" if code else "took"
        except subprocess.TimeoutExpired:
            outcome = "STOPPED after"
    return f"{outcome} {time.perf_counter() - start_time:.0f} s", log.read_text().strip().split(
        "\n"
    )[-1]


def time_training(name, is_trial, directory):
    arguments, steps, timeout = ROWS[name]
    if is_trial:
        arguments = arguments.replace("1024", "2")
        steps = 2000
        timeout = None
    command = f"-m acritic train {arguments} --steps {steps:.0f} --out".split()
    outcome, last_line = run_python([*command, str(directory / "run")], timeout, directory)
    scores = []
    for file in (directory / "run").rglob("metrics.csv"):
        rows = csv.DictReader(file.read_text().splitlines())
        scores += [(float(x["eval_return"]), x["step"]) for x in rows if x["eval_return"]][-1:]
    if not scores or outcome.startswith("FAILED"):
        return outcome, last_line
    score, step = sorted(scores)[len(scores) // 2]
    return outcome, f"return {score:.0f} after {int(step):,} steps, the median of {len(scores)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=["tests", *ROWS, *PEERS])
    parser.add_argument("--trial", action="store_true")
    options = parser.parse_args()
    for name in options.only or [*ROWS, "tests"]:
        with tempfile.TemporaryDirectory() as directory:
            if name in ROWS:
                outcome = time_training(name, options.trial, Path(directory))
            elif name in PEERS:
                outcome = run_python(
                    ["-c", BRAX_SCRIPT, *map(str, PEERS[name])], PEER_TIMEOUT, Path(directory)
                )
            else:
                tests = str(Path(__file__).parents[1] / "tests" / "engines" / "test_gpu.py")
                outcome = run_python(
                    ["-m", "pytest", "-q", "-n", "8", tests], TESTS_TIMEOUT, Path(directory)
                )
        print(f"{name}: {'; '.join(outcome)}", flush=True)


if __name__ == "__main__":
    main()
