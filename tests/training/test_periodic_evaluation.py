"""A run's evaluations use whole episodes, happen when due, and stay within their budget."""

import json

import numpy as np
import pytest
from support.envs import Walk
from support.scripted import ScriptedEnv
from support.training import (  # noqa: F401
    RecordingDisplay,
    create_stop_callback,
    disable_curve_drawing,
    evaluate_on_run_seeds,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError, evaluation_api
from acritic.policy.evaluation import evaluator
from acritic.training import periodic_evaluation


def test_evaluations_happen_at_multiples_of_eval_every_and_the_best_policy_is_kept(tmp_path):
    run = train(steps=1000, eval_every=130, learning_rate=0.2, out=tmp_path)
    scores = run.metrics["eval_return"]
    assert run.metrics["step"][np.isfinite(scores)].tolist() == [*range(130, 1000, 130), 1000]
    best_score = evaluate_on_run_seeds(acritic.load(tmp_path, best=True))
    assert best_score.mean == np.nanmax(scores) > np.nanmin(scores)


def test_episodes_without_a_declared_time_limit_run_to_their_end():
    run = train(lambda: ScriptedEnv(1200), stop_at=-1100, eval_episodes=1, eval_every=100)
    assert (run.status, run.score.mean, run.score.cut) == ("finished", -1200, 0)
    long_score = acritic.evaluate(run.policy, lambda: ScriptedEnv(10_050), 1)
    assert long_score.returns.tolist() == [-10_050]


def test_an_endless_episode_is_awaited_once_and_later_ones_are_truncated(monkeypatch):
    for module in (evaluator, periodic_evaluation, evaluation_api):
        monkeypatch.setattr(module, "MAX_EPISODE_STEPS", 300)
    for module in (evaluator, periodic_evaluation):
        monkeypatch.setattr(module, "ENDLESS_EPISODE_STEPS", 30)
    run = train(lambda: ScriptedEnv(None), eval_every=50)
    scores = run.metrics["eval_return"]
    assert scores[np.isfinite(scores)].tolist() == [-30] * 4
    assert 300 < run.extra_steps - 5 * 2 * 30 < 2 * 300
    assert "2 didn't end" in str(run.score) and "at 30 steps" in str(run.score)
    assert acritic.evaluate(run.policy, lambda: ScriptedEnv(None), 3).lengths.tolist() == [30] * 3


@pytest.mark.parametrize(("steps", "length"), [(2000, 100), (2000, 10), (400, 100), (400, 300)])
def test_evaluation_on_an_instance_adds_a_fifth_of_the_steps_or_one_episode(steps, length):
    env, display = ScriptedEnv(length), RecordingDisplay()
    run = acritic.train("a2c", env, steps, width=8, depth=1, rollout_steps=5, progress=display)
    assert length <= env.total_steps - steps == run.extra_steps <= max(steps / 5, length)
    assert set(run.score.lengths) == {length}
    assert f"took {run.extra_steps:,} more steps" in display.text


def test_eval_share_bounds_evaluation_and_probing_together():
    actions = []

    def record_action(env, action):
        actions.append(action)
        return 1.0

    run = train(lambda: ScriptedEnv(20, record_action), 600, eval_share=0.2, eval_episodes=10)
    assert 20 < len(actions) - 600 == run.extra_steps <= 120


def test_a_score_reports_terminations_and_info_statistics(tmp_path):
    def terminate_at_random(env, action):
        return env.time == 6 and env.np_random.random() < 0.5

    def make_env():
        return ScriptedEnv(termination_fn=terminate_at_random)

    score = train(make_env, out=tmp_path, eval_episodes=20).score
    fraction = np.mean(score.lengths == 6)
    assert 0 < score.terminated == fraction < 1
    assert score.mean_length == pytest.approx(10 - 4 * fraction)
    assert (score.info, score.info_max) == ({"cost": 0}, {"cost": 3})
    assert score.info_sum["cost"] == pytest.approx(9 - 3 * fraction)
    assert f"{fraction:.0%} terminated" in str(score)
    assert f"cost: last 0, sum {9 - 3 * fraction:.3g}, max 3" in str(score)
    stored = json.loads((tmp_path / "run.json").read_text())["result"]["score"]
    assert (stored["terminated"], stored["mean_length"]) == (fraction, score.mean_length)


def test_eval_env_changes_the_scores_and_not_the_training(tmp_path):
    class ConstantRewardWalk(Walk):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 1.0, *rest

    train(eval_env=ConstantRewardWalk, out=tmp_path, callback=create_stop_callback(100))
    with pytest.raises(AcriticError, match="--eval-env"):
        resume(tmp_path)
    run = resume(tmp_path, eval_env=ConstantRewardWalk)
    np.testing.assert_array_equal(run.metrics["eval_return"], run.metrics["eval_length"])
    assert has_same_weights(run.policy, train().final_policy)


def test_eval_env_kwargs_apply_only_to_evaluation_and_policy_files_hold_no_kwargs(tmp_path):
    def make_env(length, token):
        return ScriptedEnv(length)

    kwargs = {"length": 3, "token": "hunter2"}
    run = train(make_env, env_kwargs=kwargs, eval_env_kwargs=kwargs | {"length": 5}, out=tmp_path)
    assert (np.nanmax(run.metrics["length"]), run.score.mean_length) == (3, 5)
    for name in ("policy", "best"):
        assert b"hunter2" not in (tmp_path / f"{name}.safetensors").read_bytes()
    assert acritic.evaluate(tmp_path, make_env, 1).mean_length == 3
    assert resume(tmp_path, make_env, steps=220, eval_env=make_env).score.mean_length == 5
