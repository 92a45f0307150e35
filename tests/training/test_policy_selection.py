"""A run delivers its last policy, unless an earlier one is clearly better."""

import numpy as np
import pytest
from scipy import stats
from support.scripted import ScriptedEnv, train_scripted
from support.training import disable_curve_drawing, train  # noqa: F401

import acritic
from acritic import AcriticError
from acritic.cli.main import main
from acritic.policy.evaluation.result import Evaluation
from acritic.training.policy_selection import is_clearly_better


def make_score(returns):
    return Evaluation(np.array(returns, float), np.ones(len(returns), int))


@pytest.mark.parametrize(
    ("paired", "run_t_test"), [(False, stats.ttest_ind), (True, stats.ttest_rel)]
)
def test_clearly_better_is_a_one_sided_t_test_at_95_percent(paired, run_t_test):
    samples = np.random.default_rng(0).normal([[0.7], [0]], 1, (100, 2, 8))
    actual = [is_clearly_better(make_score(a), make_score(b), paired) for a, b in samples]
    p_values = run_t_test(samples[:, 0], samples[:, 1], axis=1, alternative="greater").pvalue
    assert actual == (p_values < 0.05).tolist()
    assert 0 < sum(actual) < 100


@pytest.mark.parametrize(
    ("returns", "other_returns", "expected"),
    [
        ([101] * 2, [100] * 2, False),
        ([103] * 2, [100] * 2, True),
        ([9], [5], False),
        ([9], [4], True),
    ],
)
def test_a_gain_must_be_large_if_the_variance_is_zero_or_unknown(returns, other_returns, expected):
    assert is_clearly_better(make_score(returns), make_score(other_returns)) == expected


def test_the_best_policy_is_delivered_after_a_decline_and_each_command_says_so(tmp_path, capsys):
    def make_env():
        return ScriptedEnv(reward_fn=lambda env, action: action + env.np_random.normal(0, 0.1))

    run = train_scripted(make_env, 0.8, -0.8, out=tmp_path, eval_every=100)
    assert (run.delivered, run.policy) == ("best", run.best_policy)
    assert (round(run.score.mean), round(run.final_score.mean)) == (8, -8)
    assert run.score.mean not in run.metrics["eval_return"]  # it is from held-out episodes
    assert "which is better than" in run.verdict
    assert "return fell from" in run.verdict and "stopped rising" not in run.verdict
    for choice, kind, action in [
        ({}, "best", 0.8),
        ({"best": True}, "best", 0.8),
        ({"final": True}, "final", -0.8),
    ]:
        assert acritic.load(tmp_path, **choice).act([0, 0]) == pytest.approx(action)
        assert f"the {kind} policy" in capsys.readouterr().err
    main(["export", str(tmp_path), str(tmp_path / "policy.py"), "--final"])
    assert "the final policy" in capsys.readouterr().err
    assert round(acritic.compare(tmp_path).tasks[0].methods[0].iqm) == -8
    with pytest.raises(AcriticError, match="holds one policy"):
        acritic.load(tmp_path / "policy.safetensors", best=True)


def test_a_best_score_that_was_noise_leaves_the_final_policy_delivered():
    rng = np.random.default_rng(0)
    run = train_scripted(lambda: ScriptedEnv(reward_fn=lambda *_: rng.normal()), 0.5, eval_every=20)
    assert run.best_policy.origin["step"] < run.steps
    assert (run.delivered, run.policy) == ("final", run.final_policy)


def test_an_unfinished_run_says_so_and_never_provides_an_untrained_policy(tmp_path, capsys):
    def train_until_killed(step):
        def kill_run(report):
            if report.step >= step:
                raise KeyboardInterrupt  # nothing is saved after this

        with pytest.raises(KeyboardInterrupt):
            train(
                algorithm="sac", out=tmp_path / str(step), callback=kill_run, checkpoint_seconds=0
            )
        return tmp_path / str(step)

    with pytest.raises(AcriticError, match=r"learned nothing\. The run is unfinished"):
        acritic.load(train_until_killed(40), best=True)
    with pytest.raises(AcriticError, match="learned nothing"):
        train(algorithm="sac", start_from=tmp_path / "40")
    assert acritic.load(train_until_killed(100), best=True).origin["step"] > 50
    assert "The run is unfinished" in capsys.readouterr().err
