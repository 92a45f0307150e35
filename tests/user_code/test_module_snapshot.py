"""Every worker uses the code and the registered ids that the run started with."""

import functools
import json
import os
import subprocess
import sys
import threading

import cloudpickle
import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec
from support.studies import SETTINGS, FakePool

import acritic
from acritic.envs.resolution import resolve_env
from acritic.studies.execution.job_types import JobResult
from acritic.studies.tune import tuning
from acritic.user_code.module_snapshot import is_file_pinned

# Each episode is one step, whose reward is the sum of constants from three files.
# Pickling the module by value would fail on its lock, and miss the import inside `step`.
ENV_SOURCE = """
import threading
import gymnasium, numpy as np
from shop_parts.rates import RATE

BONUS = 1
LOCK = threading.Lock()

class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, extra=0):
        self.extra = extra

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        from shop_lazy import LAZY
        with LOCK:
            return np.zeros(1, np.float32), BONUS + RATE + LAZY + self.extra, True, False, {}

gymnasium.register("Shop-v0", Shop)
"""
WORKER_SOURCE = """
import pickle, sys
for pickled in pickle.load(sys.stdin.buffer):
    try:
        factory, query_fn = pickle.loads(pickled)
        print(query_fn(factory()))
    except Exception as error:
        print(repr(error))
"""


@pytest.fixture
def env_reference(tmp_path, monkeypatch):
    (tmp_path / "shop_parts").mkdir()
    (tmp_path / "shop.py").write_text(ENV_SOURCE)
    (tmp_path / "shop_parts" / "rates.py").write_text("RATE = 10")
    (tmp_path / "shop_lazy.py").write_text("LAZY = 100")
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield f"{tmp_path / 'shop.py'}:Shop"
    gymnasium.registry.pop("Shop-v0", None)
    for name in [name for name in sys.modules if name.startswith("shop")]:
        del sys.modules[name]


def edit_sources(directory):
    (directory / "shop.py").write_text(ENV_SOURCE.replace("BONUS = 1", "BONUS = 2000"))
    (directory / "shop_parts" / "rates.py").write_text("RATE = 2000")
    (directory / "shop_lazy.py").unlink(missing_ok=True)


def query_in_new_process(*queries):
    """For each `(factory, query_fn)`, return `query_fn(factory())` or its error, as text."""
    result = subprocess.run(
        [sys.executable, "-c", WORKER_SOURCE],
        input=cloudpickle.dumps([cloudpickle.dumps(query) for query in queries]),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    return result.stdout.decode().splitlines()


def test_worker_that_starts_after_an_edit_runs_the_original_code(env_reference, tmp_path):
    original = resolve_env(env_reference)
    query = original.factory, lambda env: env.step(0)[1]
    edit_sources(tmp_path)
    assert query_in_new_process(query) == ["111"]
    # A new run loads the edited file, which must not affect the first run's workers.
    assert resolve_env(env_reference).source_digest != original.source_digest
    assert query_in_new_process(query) == ["111"]


def test_finalists_of_a_search_run_the_code_of_its_trials(env_reference, tmp_path, monkeypatch):
    sent_sources = []

    class EditingPool(FakePool):
        def start_job(self, job):
            super().start_job(job)
            module_name = resolve_env(env_reference).env.__module__
            sent_sources.append(job.payload.sources[module_name].text)
            edit_sources(tmp_path)
            if job.path:  # the first finalist
                raise InterruptedError

    monkeypatch.setattr(tuning, "open_pool", lambda *_: EditingPool(JobResult("finished", 1.0)))
    with pytest.raises(InterruptedError):
        acritic.tune("a2c", env_reference, trials=2, progress=False, **SETTINGS)
    assert sent_sources == [ENV_SOURCE.encode()] * 3
    assert not is_file_pinned(env_reference.rpartition(":")[0])
    assert not [finder for finder in sys.meta_path if finder.__module__.startswith("acritic")]


TRAINING_SCRIPT = """
import concurrent.futures, json, sys
import gymnasium
import shop

class DoubleReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

def create_shop(extra):
    return DoubleReward(gymnasium.make("Shop-v0", extra=extra))

def create_env():
    assert gymnasium.spec("CartPole-v1").max_episode_steps == 7
    return gymnasium.make("Script-v0")

gymnasium.register("Script-v0", "__main__:create_shop", kwargs={"extra": 4})
gymnasium.spec("CartPole-v1").max_episode_steps = 7

import acritic
from acritic.envs.resolution import resolve_env
from acritic.runs.progress import Display

class EditingDisplay(Display):
    def show_message(self, text):
        open("shop.py", "w").write("raise SystemExit")
        open("shop_parts/rates.py", "w").write("RATE = 2000")

def check_digest(report, expected=resolve_env(create_env).source_digest):
    assert expected and resolve_env(create_env).source_digest == expected

executor = concurrent.futures.ThreadPoolExecutor() if sys.argv[1] == "executor" else None
options = {"executor": executor, "callback": check_digest, "progress": EditingDisplay()}
(run,) = acritic.train_many("a2c", create_env, seeds=1, **json.loads(sys.argv[2]), **options)
print(run.error or run.score.mean)
"""


@pytest.mark.parametrize("pool", ["local", "executor"])
@pytest.mark.slow
def test_seed_and_its_workers_have_the_ids_and_code_of_the_script(pool, env_reference, tmp_path):
    (tmp_path / "script.py").write_text(TRAINING_SCRIPT)
    command = [sys.executable, "script.py", pool, json.dumps(SETTINGS | {"workers": 1})]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "230.0"


def test_unpicklable_registration_fails_only_if_its_id_is_used(monkeypatch):
    lock = threading.Lock()
    spec = EnvSpec("CartPole-v1", lambda: lock and gymnasium.make("Pendulum-v1").unwrapped)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    factories = [
        resolve_env(functools.partial(gymnasium.make, env_id)).factory
        for env_id in ("Acrobot-v1", spec.id)
    ]
    unused, used = query_in_new_process(*((make, lambda env: env.spec.id) for make in factories))
    assert unused == "Acrobot-v1"
    assert "registration of CartPole-v1" in used


@pytest.mark.slow
def test_jax_env_from_a_file_reference_runs_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "hall.py").write_text(
        "from acritic.envs.exact import ShortCorridor\n\nclass Hall(ShortCorridor):\n    pass\n"
    )
    factory = resolve_env(f"{tmp_path / 'hall.py'}:Hall").factory
    query = factory, lambda env: env.reset(seed=0) and env.step(0)[1]
    assert query_in_new_process(query) == ["-1.0"]
