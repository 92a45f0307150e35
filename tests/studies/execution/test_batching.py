"""When runs are vectorised, and in batches of what size."""

import sys
from types import SimpleNamespace

import pytest

from acritic.studies.execution import batching
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources
from acritic.utils import jax_runtime

ENV_SOURCE = """
import numpy as np
from support.jax_envs import CountdownEnv

class ScaledEnv(CountdownEnv):
    def __init__(self, scale):
        self.scale = np.float32(scale)

def create_random_env(scale):
    return ScaledEnv(np.random.rand())
"""


@pytest.mark.parametrize(
    ("algorithm", "run_count", "settings", "gpu_count", "expected"),
    [
        ("a2c", 64, {}, 0, (2, 32, False)),
        ("a2c", 600, {}, 0, (2, 100, False)),
        ("a2c", 4, {}, 0, None),
        ("a2c", 64, {"engine": "host"}, 0, None),
        ("a2c", 64, {"minutes": 1}, 0, None),
        ("ppo", 64, {}, 0, None),
        ("reinforce", 64, {}, 0, None),
        ("ppo", 64, {}, 1, (1, 64, True)),
        ("ppo", 1024, {}, 1, (2, 128, True)),
        ("ppo", 64, {"device": "cpu"}, 1, None),
        ("ppo", 64, {"envs": 1024}, 1, None),
    ],
)
def test_runs_are_vectorised_where_that_is_faster(
    algorithm, run_count, settings, gpu_count, expected, monkeypatch
):
    monkeypatch.setattr(batching.loky, "cpu_count", lambda: 2)
    gpus = [SimpleNamespace(platform="gpu")] * gpu_count
    monkeypatch.setattr(jax_runtime, "get_gpu_devices", lambda: gpus)
    with prepare_run(RunSources(algorithm, "CartPole-v1"), settings) as prepared_run:
        assert batching.choose_batch_layout(prepared_run, run_count) == expected


@pytest.mark.parametrize(("name", "expected"), [("ScaledEnv", True), ("create_random_env", False)])
def test_only_a_reproducible_env_is_vectorised(name, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "scaled.py").write_text(ENV_SOURCE)
    sources = RunSources("a2c", f"{tmp_path / 'scaled.py'}:{name}", {"scale": 1})
    with prepare_run(sources, {}) as prepared_run:
        assert bool(batching.choose_batch_layout(prepared_run, 1000)) == expected
