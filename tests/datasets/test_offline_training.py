"""Training from a dataset, with and without an environment."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from support.structured_envs import TankEnv, compute_proportional_action
from support.training import (
    SMALL_RUN_OPTIONS,
    create_stop_callback,
    disable_curve_drawing,  # noqa: F401
    get_small_settings,
    has_same_weights,
)

import acritic
from acritic import AcriticError
from acritic.buffers.replay_buffer import Replay, ReplayBufferState
from acritic.clock import Clock
from acritic.datasets.dataset import read_dataset
from acritic.spaces.codec import SpaceCodec

TANK_SPACES = TankEnv.observation_space, TankEnv.action_space


def test_a_batch_is_half_offline_and_fully_offline_while_the_buffer_is_empty():
    data = {"obs": range(5), "action": [0] * 5, "reward": [1] * 5}
    transitions = read_dataset(data, SpaceCodec(Box(0, 9), Box(-1, 1))).transitions
    offline_rows = jax.tree.map(lambda array: array[:, None], transitions)
    replay = Replay(8, 10, steps=4)

    @jax.jit
    def count_offline_samples(offline_rows):
        key = jax.random.key(0)
        dataset = ReplayBufferState(offline_rows, np.int32(4), 0.0)
        online_rows = offline_rows._replace(record=None, reward=-offline_rows.reward)
        empty_buffer = replay.init(jax.tree.map(lambda array: array[0], online_rows), 8)
        filled_buffer, _ = replay.add(empty_buffer, online_rows, Clock(0, 8, 0))
        counts = []
        for buffer in empty_buffer, filled_buffer:
            batch = replay.batch(buffer, online_rows, 0, 1.0, key)
            batch = replay.add_dataset_samples(batch, buffer, dataset, 1.0, key)
            counts.append((batch.reward > 0).sum())
        return counts

    assert jax.device_get(count_offline_samples(offline_rows)) == [10, 5]


@pytest.mark.parametrize(
    ("algorithm", "settings", "pattern"),
    [
        ("ppo", {}, "needs an environment"),
        ("sac", {"recurrent": True}, "history"),
        ("sac", {"baseline": compute_proportional_action}, "eval_env"),
    ],
)
def test_settings_that_need_an_environment_are_rejected(algorithm, settings, pattern, tmp_path):
    acritic.evaluate(compute_proportional_action, TankEnv, 1, record=tmp_path / "data.csv")
    with pytest.raises(AcriticError, match=pattern):
        acritic.train(
            algorithm, TANK_SPACES, 100, data=tmp_path / "data.csv", progress=False, **settings
        )


@pytest.mark.slow
def test_an_offline_run_learns_is_marked_unevaluated_and_resumes_without_the_file(tmp_path):
    path = tmp_path / "data.csv"
    recorded_return = acritic.evaluate(compute_proportional_action, TankEnv, 50, record=path).mean
    constant_return = acritic.evaluate(lambda obs: [5], TankEnv, 50).mean
    settings = {"data": path, "width": 32, "history": 2, "progress": False}
    run = acritic.train("td3", TANK_SPACES, 3000, **settings)
    assert run.score is None
    assert "UNEVALUATED" in run.verdict
    threshold = recorded_return + 0.15 * (constant_return - recorded_return)
    assert acritic.evaluate(run.policy, TankEnv, 50).mean > threshold

    stop_early = create_stop_callback(100)
    acritic.train("td3", TANK_SPACES, 3000, **settings, out=tmp_path / "run", callback=stop_early)
    path.unlink()
    assert has_same_weights(acritic.resume(tmp_path / "run", progress=False).policy, run.policy)


@pytest.mark.slow
def test_seeds_share_the_dataset_and_their_report_shows_the_baseline(tmp_path):
    path = tmp_path / "data.csv"
    acritic.evaluate(compute_proportional_action, TankEnv, 5, record=path)
    settings = get_small_settings("a2c") | SMALL_RUN_OPTIONS
    settings |= {"data": path, "baseline": compute_proportional_action, "cost_limit": 9}
    [sweep_run] = acritic.train_many(
        "a2c", TankEnv, 100, seeds=[1], out=tmp_path / "runs", **settings
    )
    single_run = acritic.train("a2c", TankEnv, 100, seed=1, **settings)
    assert has_same_weights(sweep_run.policy, single_run.policy)
    assert sweep_run.score.difference == single_run.score.difference
    assert sweep_run.met_cost_limit is True
    acritic.compare(tmp_path / "runs", out=tmp_path / "report.html")
    assert "baseline on 0 of 1 seeds" in (tmp_path / "report.html").read_text()
