"""One pass through the required dependencies, which `make test-lowest` pins to their minimums."""

import importlib
import pkgutil

from support.envs import Walk
from support.training import train

import acritic
from acritic.utils.compilation_cache import prune_cache


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(acritic.__path__, "acritic.")]
    assert "acritic.api" in names
    for name in set(names) - {"acritic.__main__"}:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            assert error.name in ("onnx", "optuna", "distributed"), name  # these are extras


def test_compiled_engine_trains_resumes_and_exports(tmp_path):
    out = tmp_path / "run"
    train("Pendulum-v1", 400, "sac", out=out)
    assert acritic.resume(out, steps=800).steps == 800
    assert acritic.load(out).export(tmp_path / "policy.py").difference < 1e-5


def test_host_engine_trains_and_reads_a_recorded_dataset(tmp_path):
    dataset_path = tmp_path / "dataset.csv"
    acritic.evaluate(lambda obs: -obs[:1], Walk, 4, record=dataset_path)
    assert train(Walk, 400, "ppo", data=dataset_path).steps == 400


def test_compilation_cache_works_without_the_private_jax_function(tmp_path, monkeypatch):
    entry = tmp_path / "entry-cache"
    entry.write_bytes(b"executable")
    monkeypatch.delattr("jax._src.compilation_cache.decompress_executable")
    prune_cache(tmp_path)
    assert entry.exists()
