"""Action masks in training, acting, exporting and `acritic.check`."""

import functools
import runpy
import types

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import training
from support.structured_envs import (
    MaskedEnv,
    MaskedJaxEnv,
    assert_exports_match,
    compile_c_policy,
    run_episode,
)
from support.training import (
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,  # noqa: F401
)

import acritic
from acritic import AcriticError, env_checker
from acritic.envs.team import Team
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.masks import concatenate_mask, flatten_mask


@pytest.fixture(autouse=True)
def shorten_checks(monkeypatch):
    monkeypatch.setattr(env_checker, "MAX_ROLLOUT_STEPS", 60)
    monkeypatch.setattr(env_checker, "PROBED_RUN_STEPS", 20_000)


def train(algorithm="a2c", steps=100, mask_source="info", actions="Discrete", **settings):
    return training.train(
        functools.partial(MaskedEnv, mask_source, actions), steps, algorithm, **settings
    )


@pytest.fixture(scope="module")
def policy():
    return train().policy


def test_a_masks_parts_are_matched_by_key_and_each_has_its_own_size():
    actions = SpaceCodec(
        Box(0, 1), Dict([("move", Discrete(2)), ("fire", MultiDiscrete([1, 2]))])
    ).actions
    given = {"fire": ([1], [0, 1]), "move": [1, 0]}
    assert flatten_mask(given, actions).tolist() == [1, 0, 1, 0, 1]
    assert concatenate_mask(given, actions, jnp.asarray, jnp).tolist() == [1, 0, 1, 0, 1]
    with pytest.raises(AcriticError, match="has 2 entries"):
        flatten_mask(given | {"fire": ([1, 0], [1])}, actions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "mask_source", "actions"),
    [
        ("ppo", "key", "MultiBinary"),
        ("dqn", "info", "MultiDiscrete"),
        ("sac", "method", "Discrete"),
        ("q-learning", "key", "Discrete"),
        ("a2c-q", "method", "MultiBinary"),
        ("reinforce", "info", "mixed"),
    ],
)
def test_no_invalid_action_is_taken_in_training_or_by_an_export(
    algorithm, mask_source, actions, tmp_path
):
    policy = train(algorithm, mask_source=mask_source, actions=actions).policy
    env = functools.partial(MaskedEnv, mask_source, actions)
    acritic.evaluate(policy, env, 3, sample=True)
    assert_exports_match(policy, run_episode(policy, env()), tmp_path)


def test_a_policy_rejects_a_missing_or_invalid_mask(policy, tmp_path):
    obs = np.zeros(2, "f4")
    for mask, cause in [
        (None, "needs one to act"),
        ([0, 0, 0, 0], "allows no action"),
        ([1, 1], "has 2 entries"),
        ([0, -np.inf, 0, 0], "1 for valid"),
    ]:
        with pytest.raises(AcriticError, match=cause):
            policy.act(obs, mask=mask)
    assert policy.act_batch([obs] * 4, mask=np.eye(4)).tolist() == [1, 2, 3, 4]
    assert policy.probabilities(obs, mask=[0, 0, 1, 0]).tolist() == [0, 0, 1, 0]
    with pytest.raises(AcriticError, match="environment gave none"):
        acritic.evaluate(policy, functools.partial(MaskedEnv, None))

    policy.export(tmp_path / "policy.py")
    with pytest.raises(ValueError, match="allows no action"):
        runpy.run_path(str(tmp_path / "policy.py"))["act"](obs, np.zeros(4))
    compile_c_policy(policy, tmp_path)[0](obs, np.zeros(4, "f4"), action := np.zeros(1, "f4"))
    assert np.isnan(action).all()


def test_masks_can_be_ignored_and_one_of_the_wrong_size_is_named():
    class WrongMaskSize(gymnasium.Env):
        observation_space, action_space = Box(0, 1), MultiBinary(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, "f4"), {"action_mask": np.ones(2)}

        def step(self, action):
            return np.zeros(1, "f4"), 0.0, True, False, {}

    with pytest.raises(AcriticError, match=r"has 2 entries.*off, then on.*action_masks"):
        training.train(WrongMaskSize, 100)
    with pytest.raises(AcriticError, match="trained without masks"):
        training.train(WrongMaskSize, 100, action_masks=False).policy.act([0], mask=[1, 1, 1, 1])


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("mask_source", ["info", "method"])
def test_a_wrapped_vector_environment_respects_its_masks(mask_source, mode):
    def make_vector_env():
        env = SyncVectorEnv([functools.partial(MaskedEnv, mask_source)] * 2, autoreset_mode=mode)
        return gymnasium.vector.VectorWrapper(env)

    policy = training.train(make_vector_env(), 100).policy
    assert policy.spec.mask_components
    assert len(acritic.evaluate(policy, make_vector_env(), 5).returns) == 5


def test_detecting_a_mask_costs_an_instance_no_extra_reset():
    class Counting(MaskedEnv):
        def __init__(self):
            super().__init__()
            self.calls = ""

        def reset(self, **arguments):
            self.calls += "r"
            return super().reset(**arguments)

        def step(self, action):
            self.calls += "s"
            return super().step(action)

    assert training.train(env := Counting(), 100).policy.spec.mask_components
    assert "rr" not in env.calls


@pytest.mark.slow
def test_the_compiled_engine_respects_masks_and_stops_an_algorithm_that_does_not():
    run = training.train(MaskedJaxEnv(), 100, "dqn")
    assert np.nanmin(run.metrics["return"]) >= 0
    assert acritic.evaluate(run.policy, MaskedJaxEnv(), 3, sample=True).returns.min() >= 0

    class IgnoresMask(acritic.A2C):
        def act(self, state, memory, obs, clock, key):
            return jnp.zeros((len(obs), 1), "int32"), None, None

    for engine in "compiled", "host":
        with pytest.raises(AcriticError, match="that the mask forbids"):
            acritic.train(IgnoresMask, MaskedJaxEnv(), 160, engine=engine, width=2, progress=False)


def test_an_agent_learns_from_each_next_states_mask(tmp_path):
    env = MaskedEnv()
    algorithm = acritic.DQN(width=8, collect_steps=2, warmup=30, batch_size=4)
    agent, masks = acritic.Agent(algorithm, env.observation_space, env.action_space, steps=40), []
    obs, info = env.reset(seed=1)
    for step in range(5):
        masks.append(info["action_mask"])
        obs, reward, _, _, info = env.step(agent.act(obs, mask=masks[-1]))
        agent.observe(obs, reward, False, False)
        if step == 1:
            agent.save(tmp_path / "agent")
            agent = acritic.Agent.load(tmp_path / "agent")
    stored = agent._learner.get_learner_state().storage.rows
    np.testing.assert_array_equal(1 - stored.next_obs[:4, 0, 2:], masks[1:])
    assert not stored.truncated[:4].any()
    with pytest.raises(AcriticError, match="needs one to act"):
        agent.act(obs)


@pytest.mark.parametrize(
    ("mask_source", "expected"),
    [("info", "in info["), ("method", "from action_masks()"), ("key", "in obs[")],
)
def test_check_says_where_it_found_the_mask(mask_source, expected):
    report = acritic.check(functools.partial(MaskedEnv, mask_source))
    assert report.ok
    assert report.facts["Action mask"].startswith(expected)
    assert not any("invalid action" in line for line in report.advice)
    assert {"dqn", "sac", "ppo"} <= set(report.algorithms)


def test_probing_respects_shared_masks_and_reports_one_that_reset_omits():
    class Shared(MaskedEnv):
        board = types.SimpleNamespace()
        valid = property(
            lambda self: self.board.valid, lambda self, x: setattr(self.board, "valid", x)
        )

    for mask_source in "method", "info":
        assert acritic.check(functools.partial(Shared, mask_source)).facts["Instances"] == "shared"

    class Late(MaskedEnv):
        def reset(self, **arguments):
            obs, _ = super().reset(**arguments)
            self.valid = [np.ones(4, bool)]
            return obs, {}

    assert "its reset doesn't" in acritic.check(Late).problems[0]


def test_a_team_joins_its_agents_masks():
    game = types.SimpleNamespace(possible_agents=["a", "b", "c"], agents=["a", "b"])
    game.observation_space = game.action_space = lambda agent: Discrete(2)
    game.reset = lambda **_: ({"a": {"action_mask": [0, 1]}}, {"b": {"action_mask": [1, 0]}})
    np.testing.assert_equal(Team(game).reset()[1]["action_mask"], [[0, 1], [1, 0], [1, 1]])


@pytest.mark.slow
def test_discrete_sac_resumes_exactly(tmp_path):
    env = functools.partial(MaskedEnv, "method", "Discrete")
    train("sac", mask_source="method", out=tmp_path / "run", callback=create_stop_callback(60))
    assert_same_run(training.resume(tmp_path / "run", env), train("sac", mask_source="method"))
    assert acritic.load(tmp_path / "run").origin["algorithm"]["name"] == "sac"
