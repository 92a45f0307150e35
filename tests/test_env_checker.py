"""`acritic.check`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support.envs import Counter, CountingWalk, Faulty, OneStep, Rig, Walk

import acritic
from acritic import env_checker


@pytest.fixture(autouse=True)
def shorten_rollouts(monkeypatch):
    monkeypatch.setattr(env_checker, "MAX_ROLLOUT_STEPS", 60)
    monkeypatch.setattr(env_checker, "PROBED_RUN_STEPS", 4000)


def get_advice(env):
    report = acritic.check(env)
    assert report.ok
    return " ".join(report.advice)


def test_the_facts_are_those_of_the_environment():
    report = acritic.check(Counter, env_kwargs={"length": 4})
    assert report.facts["Episodes"] == "4 steps with random actions; 0 terminated and 15 truncated"
    assert report.facts["Rewards"] == "1 to 4 a step, and 10.0 an episode"
    assert report.facts["Logged info"] == "count"
    assert (report.seeding, report.exact_resume, report.advice) == (True, True, [])
    assert str(report).endswith("It is ready to train.")


@pytest.mark.parametrize(
    ("space", "fit", "unfit"),
    [
        (spaces.Discrete(2), {"ppo", "q-learning", "dqn", "sac"}, {"td3", "dpg"}),
        (spaces.Box(-1, 1), {"ppo", "sac", "dpg"}, {"q-learning", "a2c-q"}),
        (spaces.Box(0, np.inf), {"ppo", "a2c"}, {"sac", "td3", "ddpg"}),
    ],
)
def test_the_algorithms_that_fit_follow_the_actions(space, fit, unfit):
    algorithms = set(acritic.check(lambda: OneStep(spaces.Discrete(2), space)).algorithms)
    assert fit <= algorithms
    assert not unfit & algorithms


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", "acritic/ShortCorridor-v0", lambda: gymnasium.make_vec("CartPole-v1", 2)]
)
def test_valid_environments_get_no_advice(env, monkeypatch):
    monkeypatch.setattr(env_checker, "MAX_ROLLOUT_STEPS", 300)
    assert get_advice(env) == ""


def test_randomness_that_ignores_the_seed_is_found():
    class Noisy(Walk):
        def reward(self):
            return np.random.default_rng().normal()

    report = acritic.check(Noisy)
    assert (report.seeding, report.exact_resume) == (False, False)
    assert "self.np_random" in report.advice[1]


def test_state_that_outlives_a_reset_is_found():
    class Wearing(CountingWalk):
        def reward(self):
            return -self.steps_taken

    report = acritic.check(Wearing)
    assert (report.seeding, report.exact_resume) == (True, False)
    assert "Wearing.steps_taken), so one instance is used" in report.advice[0]


def test_no_action_is_replayed_on_an_instance():
    instance = Rig()
    report = acritic.check(instance)
    actions = [action for episode in instance.episodes for action in episode["actions"]]
    assert len(set(actions)) == len(actions) >= 60
    assert (report.seeding, report.exact_resume, instance.closed) == (True, False, False)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (lambda: Counter(length=None), "No episode ended"),
        (lambda: Counter(terminates=True), "Every episode terminated after 3 steps"),
        (lambda: OneStep(spaces.Discrete(2), spaces.Discrete(2)), "earned no reward"),
        (lambda: OneStep(spaces.Box(0, 1, (32, 32, 3)), spaces.Discrete(2)), "make it uint8"),
        (lambda: OneStep(spaces.Box(1e8, 1e8 + 64), spaces.Discrete(2)), "[0] varies too little"),
        (
            lambda: OneStep(
                spaces.Box(0, 1), spaces.Discrete(2), sample_fn=lambda _: np.float32([5])
            ),
            "Gymnasium's checker: The first element returned by `env.reset()` is not within",
        ),
    ],
)
def test_advice_says_what_to_change(env, expected):
    assert expected in get_advice(env)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda r: r[:4], "returned 4 values"),
        (lambda r: (np.float32([np.nan, 0]), *r[1:]), "observation[0] is nan"),
        (lambda r: (r[0], np.inf, *r[2:]), "reward is inf"),
    ],
)
def test_what_would_stop_training_is_a_problem(fault, problem, monkeypatch):
    monkeypatch.setattr(env_checker, "PROBED_RUN_STEPS", 200_000)
    report = acritic.check(lambda: Faulty(fault, at=30))
    assert not report.ok
    assert problem in str(report).partition("Must change:")[2]


def test_the_environments_own_exception_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        acritic.check(lambda: Faulty(lambda result: 1 / 0, at=30))
