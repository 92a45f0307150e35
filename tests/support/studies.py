"""Shared by the tests of studies: a small environment, fake job pools, and stored runs."""

import contextlib
import json
import time
from pathlib import Path

import numpy as np
import psutil

# One configuration for all tests, so that it is compiled once.
SETTINGS = {"steps": 400, "envs": 2, "width": 8, "depth": 1, "eval_episodes": 2, "workers": 0}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]

# While $GUESS_CONTROL/pause exists, a worker's run slows down and records its pid.
GUESS_SOURCE = """
import multiprocessing, os, time
from pathlib import Path
import gymnasium, numpy as np
from guess_rules import EPISODE_LENGTH

class Guess(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    step_count = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = EPISODE_LENGTH
        return self.sample_obs(), {}

    def sample_obs(self):
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs

    def step(self, action):
        self.step_count += 1
        self.remaining_steps -= 1
        control_directory = Path(os.environ.get("GUESS_CONTROL", __file__))
        is_worker = multiprocessing.parent_process() is not None  # the client probes the env too
        if is_worker and self.step_count > 20 and (control_directory / "pause").exists():
            (control_directory / f"paused-{os.getpid()}").touch()
            time.sleep(0.05)
        reward = float(self.obs[0]) * (2 * int(action) - 1)
        return self.sample_obs(), reward, self.remaining_steps == 0, False, {}
"""


class FakePool(contextlib.AbstractContextManager):
    """A `JobPool` that records each job, and ends it immediately with `result`."""

    capacity = 1

    def __init__(self, result=None):
        self.result = result
        self.jobs = []

    def describe_capacity(self, run_count):
        return ""

    def start_job(self, job):
        self.jobs.append(job)

    def receive_messages(self, timeout):
        yield self.jobs[-1], self.result

    def __exit__(self, *_):
        pass


def write_guess_env(directory):
    """Write an environment that imports a sibling module, and return its file reference."""
    directory.mkdir(exist_ok=True)
    (directory / "guess.py").write_text(GUESS_SOURCE)
    (directory / "guess_rules.py").write_text("EPISODE_LENGTH = 5\n")
    return f"{directory / 'guess.py'}:Guess"


def list_paused_pids(control_directory):
    return [int(path.name.removeprefix("paused-")) for path in control_directory.glob("paused-*")]


def clear_paused_pids(control_directory):
    for path in control_directory.glob("paused-*"):
        path.unlink()


def read_directory_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def read_run_json(run_directory):
    return json.loads(Path(run_directory, "run.json").read_text())


def has_process_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)


def serialise_run(run):
    """Return the weights, metrics and score of `run` for an exact comparison, without timings."""
    import jax

    weights = jax.tree.leaves((run.policy.weights, run.best_policy.weights))
    metrics = {name: column.astype(float).tobytes() for name, column in run.metrics.items()}
    del metrics["seconds"]
    return [leaf.tobytes() for leaf in weights], metrics, run.score.returns.tolist(), run.steps


def write_run(
    path, seed, score, algorithm="sac", task="Task-v0", status="finished", kwargs=None, **settings
):
    """Write a run directory in format 1 whose evaluations rise to `score`, without training."""
    options = {"steps": 10_000, "stop_at": None, "minutes": None, "engine": "host"}
    options |= {"eval_sample": False, "eval_max_steps": "auto", "seed": seed, "workers": seed}
    options |= {name: settings.pop(name) for name in options if name in settings}
    seconds = 20.0 + seed + len(algorithm)
    result = {
        "status": status,
        "steps": options["steps"],
        "seconds": seconds,
        "score": None if score is None else {"mean": score, "lengths": [1], "cut": 0},
    }
    metadata = {
        "format": 1,
        "algorithm": {"name": algorithm, "settings": {"gamma": 0.99, "width": 64} | settings},
        "env": {"name": task, "id": task, "kwargs": kwargs or {}},
        "eval_env": None,
        "options": options,
        "spaces": {},
        "versions": {},
        "result": result if status else None,
    }
    Path(path).mkdir(parents=True)
    Path(path, "run.json").write_text(json.dumps(metadata))
    lines = ["step,seconds,eval_return"]
    if score is not None:
        for progress in np.linspace(0.05, 1, 20):
            eval_return = score * (1 - (1 - progress) ** 3)
            lines.append(f"{round(progress * options['steps'])},{progress * seconds},{eval_return}")
    Path(path, "metrics.csv").write_text("\n".join(lines) + "\n")
    return metadata


def write_runs(path, scores, **options):
    """Write a run `path/seed-K` for each of `scores`, and return `path`."""
    for seed, score in enumerate(scores):
        write_run(path / f"seed-{seed}", seed, float(score), **options)
    return path
