"""Each sentence of a verdict appears only where its premise holds. Nothing here trains."""

import numpy as np
import pytest

from acritic.policy.evaluation.result import EpisodeExtremes, Evaluation
from acritic.training.diagnostics import ActionRange, BestEvaluation, RunFacts, write_verdict
from acritic.training.policy_selection import ReferenceScore
from acritic.training.trend import CurvePoint

STEP_COUNT = 40_000
RISE = np.linspace(-1200, -168, 20).tolist()


def make_score(mean, spread=0.0, lengths=50, cost=None, episode_count=10, **fields):
    returns = mean + spread * np.resize([1.0, -1.0], episode_count)
    costs = None if cost is None else np.resize(np.array(cost, float), episode_count)
    return Evaluation(returns, np.resize(lengths, episode_count), costs=costs, **fields)


def make_reference(mean, length=50, **fields):
    return ReferenceScore(mean, 0.1, length, 100, **fields)


def make_extremes(final_reward, min_reward, max_reward):
    return EpisodeExtremes(final_reward, np.array([min_reward, max_reward]), np.zeros((2, 1)))


def get_verdict(score, returns=(), **facts):
    steps = np.linspace(0, STEP_COUNT, len(returns) + 1)[1:].astype(int)
    curve = list(map(CurvePoint, steps, returns))
    return write_verdict(RunFacts(score=score, curve=curve, step_count=STEP_COUNT, **facts))


def test_a_run_without_a_score_says_why():
    assert "learned nothing" in get_verdict(make_score(1), is_trained=False)
    assert "UNEVALUATED" in get_verdict(None, has_evaluation_env=False)
    assert get_verdict(None) == ""


@pytest.mark.parametrize(
    ("mean", "relation"),
    [(30, "better"), (26, "not clearly better"), (24, "no better"), (20, "worse")],
)
def test_the_return_is_ranked_against_random_actions_beyond_two_standard_errors(mean, relation):
    verdict = get_verdict(make_score(mean, spread=3), reference=make_reference(25))
    assert f"which is {relation} than random actions (25.0)." in verdict
    assert ("check that the observation" in verdict) == (mean < 30)
    assert ("Evaluate the policy on more episodes" in verdict) == (mean == 26)


def test_truncated_episodes_are_compared_with_as_many_random_steps():
    verdict = get_verdict(make_score(-50, lengths=500, cut=10), reference=make_reference(-5, 10))
    assert "better than random actions (-250.0 in as many steps)" in verdict


def test_a_warm_start_that_matches_its_first_episodes_gets_no_advice():
    reference = make_reference(25, source="first_episodes")
    verdict = get_verdict(make_score(25), reference=reference, is_warm_started=True)
    assert "no better than the first training episodes" in verdict and "Try" not in verdict


@pytest.mark.parametrize(
    ("policy_cost", "random_cost", "is_compared"),
    [(11.1, 16.7, False), (11.1, None, False), (14, 12, False), (11.1, 12, True)],
)
def test_random_actions_are_compared_only_within_the_limit(policy_cost, random_cost, is_compared):
    score, reference = make_score(23.6, cost=policy_cost), make_reference(25, cost=random_cost)
    verdict = get_verdict(score, reference=reference, cost_limit=12.5)
    assert (
        ("than random actions" in verdict)
        == ("check that the observation" in verdict)
        == is_compared
    )
    assert ("Random actions cost 16.7, over the limit" in verdict) == (random_cost == 16.7)


@pytest.mark.parametrize(
    ("policy_cost", "baseline_cost", "expected"),
    [
        (1, 1, "worse than the baseline (30.0)"),
        (1, 5, "30.0 at a cost of 5, over the limit, so it isn't comparable"),
        (1, None, "30.0 at an unknown cost, so it isn't comparable"),
        (5, 1, "30.0 within the cost limit"),
    ],
)
def test_a_baseline_is_compared_only_if_both_meet_the_limit(policy_cost, baseline_cost, expected):
    score = make_score(20, cost=policy_cost, baseline=make_score(30, cost=baseline_cost))
    assert expected in get_verdict(score, cost_limit=2).splitlines()[-1]


def test_an_earlier_return_is_not_compared_under_a_cost_limit():
    facts = {"best_evaluation": BestEvaluation(1000, 50), "last_evaluation_return": 20}
    score = make_score(20, cost=1, episode_count=2)
    assert "Try run.best_policy" in get_verdict(score, **facts)
    verdict = get_verdict(score, [50] * 20 + [20] * 20, cost_limit=2, **facts)
    assert verdict.splitlines()[1:] == ["The policy's mean return is 20.0."]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (make_score(0, cost=1), "meets the cost limit of 2: its mean cost is 1 over 10"),
        (make_score(0, cost=3), "NO policy met the cost limit of 2"),
        (make_score(0), "UNCHECKED"),
        (make_score(0, cost=1, cut=3), "truncated 3 of them"),
        (make_score(0, cost=1, episode_count=1), "over 1 episode, but at least 10"),
        (make_score(0, cost=[0, 3.9], episode_count=100), "within one standard error"),
    ],
)
def test_the_cost_limit_sentence_gives_the_actual_reason(score, expected):
    assert expected in get_verdict(score, cost_limit=2).splitlines()[0]


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        (RISE + [-168] * 20, "had stopped rising"),
        (RISE + [-168] * 10 + [-823] * 10, "training return fell from -168.0 to -823.0"),
        ([-168] * 39 + [-823], "training return fell from -168.0 to -823.0"),
        (np.linspace(-168, -823, 40), "training return fell from -168.0 to -823.0"),
        (np.linspace(-1200, -168, 40), "was still rising, so"),
        ([0] * 38 + [1, 1], "was still rising, so"),
        ([5] * 40, "no clear rise"),
        ([0, 1, 2, 3], "Too few training returns"),
    ],
)
def test_the_trend_matches_the_training_curve(returns, expected):
    return_sentence, trend_sentence = get_verdict(make_score(1), returns).split(". ")
    assert return_sentence.endswith("mean return is 1")
    assert expected in trend_sentence


def test_noise_on_a_plateau_is_seldom_reported_as_a_trend():
    noise = np.random.default_rng(0).normal(0, 30, (200, 40))
    verdicts = [get_verdict(make_score(1), RISE + [-168] * 20 + row) for row in noise]
    assert sum("stopped rising" in verdict for verdict in verdicts) >= 180


@pytest.mark.parametrize("is_best_delivered", [False, True])
def test_a_decline_in_evaluation_is_reported_though_training_was_flat(is_best_delivered):
    verdict = get_verdict(
        make_score(-168 if is_best_delivered else -823, spread=50),
        RISE + [-168] * 20,
        best_evaluation=BestEvaluation(20_000, -168),
        last_evaluation_return=-823,
        rejected_final_score=make_score(-823) if is_best_delivered else None,
    )
    assert "fell from -168.0 at step 20,000 to -823.0 at the end" in verdict
    assert "stopped rising" not in verdict
    assert ("Try run.best_policy" in verdict) != is_best_delivered


def test_a_best_evaluation_within_the_noise_is_not_a_decline():
    facts = {"best_evaluation": BestEvaluation(20_000, -140), "last_evaluation_return": -168}
    assert "fell" not in get_verdict(make_score(-168, spread=50), **facts)


@pytest.mark.parametrize(
    ("lengths", "reference_length", "extremes", "fields", "is_advised"),
    [
        ([4, 6], 20, make_extremes(-1, -2, -1), {}, True),
        ([2, 8], 5, make_extremes(-1, -2, -1), {}, False),  # random episodes are as long
        ([2, 8], 6, make_extremes(-1, -2, -1), {}, False),  # within the noise
        ([4, 6], None, make_extremes(-1, -2, -1), {}, False),
        ([4, 6], 20, make_extremes(-1, -1, -1), {}, False),  # a constant time penalty
        ([4, 6], 20, make_extremes(1, -2, -1), {}, False),  # the ending is rewarded
        ([4, 6], 20, make_extremes(-1, -2, -1), {"info": {"is_success": 1}}, False),
    ],
)
def test_early_termination_advice_needs_episodes_shorter_than_before_learning(
    lengths, reference_length, extremes, fields, is_advised
):
    score = make_score(-7, lengths=lengths, terminated=1.0, extremes=extremes, **fields)
    reference = reference_length and make_reference(-30, reference_length)
    assert (
        "Ending early raises the return" in get_verdict(score, reference=reference)
    ) == is_advised


@pytest.mark.parametrize(
    ("is_sampled", "facts", "is_advised"),
    [
        (False, {"sampled_score": make_score(10)}, True),
        (False, {"sampled_score": make_score(0), "high_training_return": 10}, False),
        (False, {"high_training_return": 10}, True),
        (True, {"high_training_return": 10}, False),
        (False, {"high_training_return": 10, "can_sample_actions": False}, False),
        (False, {"high_training_return": 10, "cost_limit": 1}, False),
        (False, {"high_training_return": 10, "has_separate_eval_env": True}, False),
    ],
)
def test_sampling_is_advised_only_where_it_could_help(is_sampled, facts, is_advised):
    verdict = get_verdict(make_score(0, sampled=is_sampled), has_discrete_actions=True, **facts)
    assert ("--eval-sample" in verdict) == is_advised


@pytest.mark.parametrize(
    ("smoothness", "expected"), [(None, "--smoothness 1."), (3, "a smoothness above 3.")]
)
def test_smoothness_advice_accounts_for_the_given_value(smoothness, expected):
    score = make_score(0, action_change=0.4, baseline=make_score(0, action_change=0.1))
    verdict = get_verdict(score, smoothness=smoothness)
    assert "change 4 times as much" in verdict and verdict.endswith(expected)


@pytest.mark.parametrize(
    ("facts", "is_advised"),
    [
        ({}, True),
        ({"is_gamma_default": False}, False),
        ({"gamma": 0.9}, False),
        ({"returns": [1.0]}, False),  # a training episode ended, so only evaluation truncated them
    ],
)
def test_a_short_horizon_is_advised_only_for_an_endless_env(facts, is_advised):
    score = make_score(-5, cut=10, extremes=make_extremes(0, -1, 0))
    assert (
        "--gamma 0.9." in get_verdict(score, **{"is_gamma_default": True} | facts)
    ) == is_advised


@pytest.mark.parametrize(("gamma", "is_advised"), [(0.99, True), (0.999, False), (1, False)])
def test_a_higher_gamma_is_advised_only_if_episodes_outlast_the_horizon(gamma, is_advised):
    verdict = get_verdict(make_score(0, lengths=2000), reference=make_reference(9), gamma=gamma)
    assert ("--gamma 0.999." in verdict) == is_advised


def test_fewer_environments_are_advised_only_if_no_episode_ended_and_the_count_can_change():
    score = make_score(0, lengths=9000)
    assert "first 5,000 steps" in get_verdict(score, env_count=8)
    assert "--envs 1" in get_verdict(score, env_count=8)
    assert "--envs" not in get_verdict(score, env_count=8, is_env_count_fixed=True)
    assert "saw only" not in get_verdict(score, [1.0], env_count=8)


@pytest.mark.parametrize(
    ("used_range", "is_advised"), [((40, 42), True), ((40, 50), False), ((99, 100), False)]
)
def test_narrower_bounds_are_advised_for_a_narrow_unsaturated_action(used_range, is_advised):
    ranges = [ActionRange(3, 3, 3, 3), ActionRange(*used_range, 0, 100)]
    verdict = get_verdict(make_score(0), action_ranges=ranges)
    assert ("Action 1 uses under 5% of its range, from 40.0 to 42.0" in verdict) == is_advised
    assert ("Narrower" in verdict) == is_advised
