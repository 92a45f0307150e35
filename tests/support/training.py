"""Small training runs. Tests that use these settings share their compiled functions."""

import csv
import functools

import jax
import numpy as np
import pytest

import acritic
from acritic import registry
from acritic.clock import RandomStream
from acritic.envs.seeding import derive_episode_seed
from acritic.runs import curve
from acritic.runs.progress import Display
from acritic.settings import get_setting_definitions
from acritic.storage import files
from support.envs import Walk

SMALL_SETTINGS = {
    "width": 8,
    "depth": 1,
    "envs": 2,
    "rollout_steps": 5,
    "collect_steps": 5,
    "epochs": 2,
    "batch_size": 8,
    "replay_capacity": 100,
    "warmup": 50,
    "n_step": 2,
    "noise_correlation": 0.5,
    "max_episode_length": 12,
}
SMALL_RUN_OPTIONS = {"eval_episodes": 2, "workers": 0, "progress": False}


def evaluate_on_run_seeds(policy, env=Walk, **kwargs):
    """Evaluate `policy` on the episodes of the periodic evaluations of a small run."""
    seed = derive_episode_seed(0, RandomStream.EVALUATION, 0)
    return acritic.evaluate(policy, env, SMALL_RUN_OPTIONS["eval_episodes"], seed, **kwargs)


def get_small_settings(name):
    """Return the entries of `SMALL_SETTINGS` that the algorithm `name` has."""
    definitions = get_setting_definitions(registry.find_algorithm(name))
    return {key: value for key, value in SMALL_SETTINGS.items() if key in definitions}


def get_small_env(name, engine):
    """Return an environment that the algorithm `name` can train in with `engine`."""
    is_discrete = registry.find_algorithm(name).actions == "discrete"
    if engine == "compiled":
        return "CartPole-v1" if is_discrete else "Pendulum-v1"
    return functools.partial(Walk, is_discrete)


def train(env=Walk, steps=200, algorithm="a2c", **kwargs):
    """Call `acritic.train` with the small settings, which `kwargs` override."""
    settings = get_small_settings(algorithm)
    if not isinstance(env, type) and hasattr(env, "step") and not isinstance(env, acritic.JaxEnv):
        del settings["envs"]  # an instance determines the number of environments
    return acritic.train(algorithm, env, steps, **settings | SMALL_RUN_OPTIONS | kwargs)


def resume(path, env=Walk, **kwargs):
    return acritic.resume(path, env, **{"progress": False} | kwargs)


def create_stop_callback(step):
    """Return a callback that stops the run at the first logged row from `step` on."""
    return lambda report: report.step >= step and report.stop()


def flatten_weights(run):
    """Return all weights of the last policy of `run`, or of an `Agent`, as one vector."""
    policy = getattr(run, "final_policy", run.policy)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(policy.weights)])


def has_same_weights(policy, other):
    pairs = zip(jax.tree.leaves(policy.weights), jax.tree.leaves(other.weights), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def assert_same_run(run, other):
    assert has_same_weights(run.policy, other.policy)
    assert has_same_weights(run.final_policy, other.final_policy)
    assert has_same_weights(run.best_policy, other.best_policy)
    np.testing.assert_equal(run.metrics | {"seconds": 0}, other.metrics | {"seconds": 0})


def read_run_contents(path):
    """Return the content of a run directory that doesn't depend on the elapsed time.

    The replay buffer is left out, because a difference in it would change the weights.
    """
    with (path / "metrics.csv").open() as file:
        rows = [row | {"seconds": None} for row in csv.DictReader(file)]
    state, _ = files.read_arrays(path / "checkpoint" / "state.safetensors")
    policies = {name: (path / f"{name}.safetensors").read_bytes() for name in ("policy", "best")}
    return {"rows": rows} | policies | {name: array.tobytes() for name, array in state.items()}


def assert_same_directory(path, other):
    actual, expected = read_run_contents(path), read_run_contents(other)
    assert [name for name in actual | expected if actual.get(name) != expected.get(name)] == []


class RecordingDisplay(Display):
    """Records a run's output: `warnings`, progress `statuses`, and all other messages as `text`."""

    def __init__(self):
        self.warnings = []
        self.statuses = []
        self.text = ""

    def show_warning(self, text):
        self.warnings.append(text)

    def show_message(self, text):
        self.text += text + "\n"

    show_summary = show_message

    def update(self, status):
        self.statuses.append(status)


@pytest.fixture(autouse=True)
def disable_curve_drawing(monkeypatch):
    """Skip drawing the learning curve, which takes longer than a small run."""
    monkeypatch.setattr(curve, "draw_curve", lambda *_: None)
