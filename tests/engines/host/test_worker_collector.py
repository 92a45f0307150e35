"""Worker processes that compute their own actions."""

from unittest import mock

import pytest
from support.envs import Faulty
from support.training import (  # noqa: F401
    assert_same_directory,
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

from acritic.engines.host.worker_collector import WorkerCollector
from acritic.envs.vector.subproc import WorkerError

# Workers act for themselves only if a rollout is long enough.
SETTINGS = {"envs": 3, "steps": 900, "eval_episodes": 1, "eval_every": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm_settings",
    [
        {"algorithm": "a2c", "rollout_steps": 60},
        {"algorithm": "sac", "collect_steps": 60, "replay_capacity": 600},
    ],
)
def test_acting_workers_give_the_same_run_and_checkpoint(algorithm_settings, tmp_path):
    settings = SETTINGS | algorithm_settings
    expected = train(out=tmp_path / "expected", **settings)
    train(out=tmp_path / "run", callback=create_stop_callback(400), **settings)
    with mock.patch.object(
        WorkerCollector, "_merge_shards", autospec=True, side_effect=WorkerCollector._merge_shards
    ) as merge_shards:
        resume(tmp_path / "run", workers=2, callback=create_stop_callback(700))
    assert merge_shards.called
    assert_same_run(resume(tmp_path / "run", workers=0), expected)
    assert_same_directory(tmp_path / "run", expected.path)


@pytest.mark.slow
def test_error_in_an_acting_worker_reports_its_step(tmp_path):
    def make_env():
        return Faulty(lambda result: 1 / 0, 100)

    with pytest.raises(WorkerError, match="ZeroDivisionError") as caught:
        train(make_env, workers=1, out=tmp_path / "run", rollout_steps=60, **SETTINGS)
    assert caught.value.failure.step == 300
