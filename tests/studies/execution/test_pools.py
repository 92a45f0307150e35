"""The devices that local workers are assigned."""

from acritic.studies.execution.batching import BatchLayout
from acritic.studies.execution.pools import open_pool


def get_worker_variable(name, job_limit, uses_gpu, layout=None):
    with open_pool(None, job_limit, 10, uses_gpu, layout) as pool:
        return [variables[name] for variables in pool.worker_variables]


def test_each_worker_gets_its_own_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert get_worker_variable("CUDA_VISIBLE_DEVICES", None, uses_gpu=True) == ["2", "5"]


def test_vectorised_runs_use_every_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    for worker_count, expected in (1, ["2,5"]), (3, ["2", "5", "2"]):
        layout = BatchLayout(worker_count, batch_size=4, uses_gpu=True)
        assert get_worker_variable("CUDA_VISIBLE_DEVICES", None, False, layout) == expected


def test_cpu_workers_do_not_initialise_a_gpu():
    assert get_worker_variable("JAX_PLATFORMS", 3, uses_gpu=False) == ["cpu"] * 3
