"""Real runs supply the facts that their verdicts need. test_diagnostics.py tests the rules."""

import itertools
import re

import numpy as np
import pytest
from gymnasium import spaces
from support.scripted import ScriptedEnv, train_scripted
from support.training import disable_curve_drawing, train  # noqa: F401

import acritic

# Every step has a negative reward, and an action above 0.9 ends the episode.
EARLY_TERMINATION = {
    "reward_fn": lambda env, action: -1 - env.np_random.random(),
    "termination_fn": lambda env, action: action > 0.9,
}
CAUSES = ["worse than", "Ending early", "--gamma 0.99", "its range", "never varied"]


def penalise_action(env, action):
    return -abs(action) - 0.01 * env.np_random.random()


@pytest.mark.parametrize(
    ("env_kwargs", "action", "expected"),
    [
        ({"reward_fn": lambda env, a: a, "length": 600}, -1, ["worse than", "--gamma 0.99"]),
        (EARLY_TERMINATION, 1, ["Ending early"]),
        ({"reward_fn": lambda env, a: -abs(a), "constant": 7}, 0, ["its range", "never varied"]),
    ],
)
def test_the_verdict_names_a_cause_only_if_it_applies(env_kwargs, action, expected):
    verdict = train_scripted(lambda: ScriptedEnv(**env_kwargs), action, eval_episodes=3).verdict
    assert [cause for cause in CAUSES if cause in verdict] == expected
    assert len(verdict.splitlines()) <= 3


def test_a_failure_that_is_reported_as_truncation_counts_as_ending_early():
    class TruncatingEnv(ScriptedEnv):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, False, terminated or truncated, info

    verdict = train_scripted(lambda: TruncatingEnv(**EARLY_TERMINATION), 0, 1).verdict
    assert "Ending early" in verdict


def test_a_cost_limit_verdict_uses_the_measured_cost_of_random_actions():
    class QuadraticCostEnv(ScriptedEnv):
        def step(self, action):
            return *super().step(action)[:4], {"cost": float(action[0]) ** 2}

    # Uniform actions in [-1, 1] have a return of 5 and a cost of 10/3. For 0.3, they are 3 and 0.9.
    run = train_scripted(lambda: QuadraticCostEnv(10, lambda env, a: abs(a)), 0.3, cost_limit=1)
    random_cost = re.search(r"Random actions cost (\S+), over the limit", run.verdict)[1]
    assert float(random_cost) == pytest.approx(10 / 3, rel=0.2)
    assert run.met_cost_limit and "than random actions" not in run.verdict


def test_endless_episodes_are_compared_with_as_many_random_steps():
    def make_env():
        # Random actions terminate within a few steps, so their episodes have a higher return.
        return ScriptedEnv(10**9, penalise_action, lambda env, action: action > 0.8)

    verdict = train_scripted(make_env, 0.1, eval_episodes=30, eval_max_steps=100).verdict
    assert "Ending early" not in verdict
    match = re.search(r"is better than random actions \((\S+) in as many steps", verdict)
    assert match, verdict
    assert float(match[1]) == pytest.approx(-0.5 * 100, rel=0.3)


@pytest.mark.parametrize(("settings", "is_advised"), [({}, True), ({"gamma": 0.99}, False)])
def test_a_lower_gamma_is_advised_for_endless_episodes_unless_gamma_is_explicit(
    settings, is_advised
):
    env = ScriptedEnv(None, penalise_action)
    run = train(env, 400, eval_episodes=3, eval_max_steps=20, **settings)
    assert ("--gamma 0.9." in run.verdict) == is_advised


def test_the_verdict_of_a_rising_run_has_the_command_that_extends_it(tmp_path):
    counter = itertools.count()
    env = ScriptedEnv(reward_fn=lambda *_: next(counter))
    run = train(env, 400, out=tmp_path, eval_every=0, eval_share=0.2)
    assert "still rising" in run.verdict
    assert f"acritic.resume({str(tmp_path)!r}, env=..., steps=800)" in run.verdict


def test_sampling_is_advised_if_greedy_actions_loop():
    class CombinationLockEnv(ScriptedEnv):
        """Ends once three different actions have been taken, which a greedy policy never does."""

        action_space = spaces.Discrete(3, start=-1)

        def step(self, action):
            self.used_actions = {*self.used_actions, action} if self.time else {action}
            self.time += 1
            return np.float32([0, 1]), -1.0, len(self.used_actions) == 3, self.time == 50, {}

    run = train(CombinationLockEnv, 400, learning_rate=0, eval_episodes=10)
    assert run.score.mean < -25
    assert "eval --sample and train --eval-sample" in run.verdict


def test_evaluation_names_a_feature_that_was_constant_only_in_training():
    policy = train(lambda: ScriptedEnv(constant=7)).policy
    for constant, is_named in [(7, False), (8, True), (None, True)]:
        score = acritic.evaluate(policy, ScriptedEnv, 2, env_kwargs={"constant": constant})
        assert ("ignores observation[1]" in str(score)) == is_named
