"""`acritic.evaluate` with controllers and baselines."""

import csv
import json

import numpy as np
import pytest
from scipy import stats
from support import structured_envs
from support.envs import Walk
from support.policies import make_random_policy
from support.structured_envs import MaskedEnv, TankEnv, compute_proportional_action

import acritic
from acritic import AcriticError, Evaluation
from acritic.cli.main import main


class RampController:
    """Opens the valve by 1 more at each step of an episode."""

    def reset(self):
        self.opening = 0

    def act(self, obs):
        self.opening += 1
        return np.float32([self.opening])


def test_a_controller_is_reset_for_each_episode_and_scored_with_cost_and_action_change():
    score = acritic.evaluate(RampController, TankEnv, 3)
    assert score.costs.tolist() == [2, 2, 2]  # the openings of 7 and 8
    assert score.action_change == pytest.approx(1 / 10)


def test_a_controllers_action_is_clipped_and_must_be_finite():
    assert acritic.evaluate(lambda obs: [99], TankEnv, 1).info_max["opening"] == 10
    with pytest.raises(AcriticError, match=r"\[nan\]"):
        acritic.evaluate(lambda obs: [np.nan], TankEnv, 1)


def test_a_controller_needs_an_env():
    with pytest.raises(AcriticError, match="env is missing"):
        acritic.evaluate(compute_proportional_action)


def test_a_controller_receives_the_action_mask():
    assert acritic.evaluate(lambda obs, mask: 1 + mask.argmax(), MaskedEnv, 2).mean >= 0


def test_a_baseline_is_evaluated_on_the_same_episodes(tmp_path):
    policy = make_random_policy("a2c", Walk().observation_space, Walk().action_space, envs=3)
    plot_path = tmp_path / "episode.png"
    score = acritic.evaluate(policy, Walk, 5, baseline=lambda obs: policy.act(obs), plot=plot_path)
    assert len(set(score.lengths)) > 1
    np.testing.assert_allclose(score.returns, score.baseline.returns, rtol=1e-5)
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_the_difference_from_a_baseline_has_the_paired_confidence_interval():
    returns, baseline_returns = np.array([1.0, 5, 9, 20]), np.array([0.0, 3, 8, 16])
    lengths = np.ones(4, int)
    baseline = Evaluation(baseline_returns, lengths, is_paired=True)
    score = Evaluation(returns, lengths, is_paired=True, baseline=baseline)
    expected = stats.ttest_rel(returns, baseline_returns).confidence_interval()
    np.testing.assert_allclose(score.difference, [2, expected.low, expected.high])
    restored = Evaluation.from_dict(json.loads(json.dumps(score.to_dict())))
    assert restored.difference == score.difference
    unpaired = Evaluation(returns, lengths, baseline=Evaluation(baseline_returns, lengths))
    assert unpaired.difference.low < -10


def test_few_or_truncated_episodes_are_no_evidence_for_a_limit_or_a_difference():
    def make_score(costs, length=5, cut=0):
        count = len(costs)
        return Evaluation(np.zeros(count), np.full(count, length), cut, costs=np.array(costs))

    assert make_score([0.9] * 10).is_within_cost_limit(1)
    for score in make_score([0] * 9), make_score([0] * 10, cut=1), make_score([0] * 9 + [9]):
        assert not score.is_within_cost_limit(1)
    assert make_score([0, 0]).with_baseline(make_score([0, 0], length=3, cut=2)).difference is None


def test_the_eval_command_scores_and_records_a_controller(tmp_path, capsys):
    controller = f"{structured_envs.__file__}:compute_proportional_action"
    record_path = tmp_path / "steps.csv"
    flags = f"--env {structured_envs.__file__}:TankEnv --episodes 2 --json --record {record_path}"
    main(["eval", controller, "--baseline", controller, *flags.split()])
    output = json.loads(capsys.readouterr().out)
    with record_path.open() as file:
        rows = list(csv.DictReader(file))
    assert output["difference"] == [0, 0, 0]
    assert sum(float(row["reward"]) for row in rows) / 2 == pytest.approx(output["mean"])
    assert list(rows[0]) == [
        *("episode", "step", "level", "target", "action", "reward", "terminated", "truncated"),
        *("cost", "info.opening", "next_level", "next_target"),
    ]
