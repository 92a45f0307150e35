"""Hindsight in whole runs: both engines, resume, datasets and `Agent`."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from support.jax_envs import share_compiled_functions  # noqa: F401
from support.structured_envs import QUICK_COMPILE_SETTINGS, ReachingEnv, share_goal_rewards
from support.training import (  # noqa: F401
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.envs.goal_reward import GoalReward
from acritic.envs.resolution import resolve_env
from acritic.training.messages import list_findings
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources

LINE = spaces.Box(-9, 9, (1,))
GOALS = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
ACTIONS = spaces.Box(-1, 1, (1,))
SETTINGS = QUICK_COMPILE_SETTINGS | {"n_step": 1, "network": "linear"}


def compute_reward(achieved_goal, desired_goal, info):
    return -1.0 * (abs(achieved_goal - desired_goal).sum(-1) > 0.5)


def build_observation(position):
    return {"achieved_goal": np.float32([position]), "desired_goal": np.float32([9])}


def format_mismatch_message(reward):
    return f"hindsight is now off: a step's reward was {reward}, where compute_reward gives -1."


class LateCollisionEnv(gymnasium.Env):
    """Each reward is -1, as `compute_reward` gives, except for -5 at step 15 of each episode."""

    observation_space = GOALS
    action_space = ACTIONS
    compute_reward = staticmethod(compute_reward)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return build_observation(0), {}

    def step(self, action):
        self.time += 1
        reward = -5.0 if self.time == 15 else -1.0
        return build_observation(action[0]), reward, False, self.time == 20, {}


class ScaledRewardEnv(acritic.JaxEnv):
    observation_space = GOALS
    action_space = ACTIONS
    max_steps = 5
    fast_keys = cheap_reset = True
    compute_reward = staticmethod(compute_reward)

    def reset(self, key):
        return 0, build_observation(0)

    def step(self, state, action, key):
        return state, {"achieved_goal": action, "desired_goal": jnp.full(1, 9.0)}, -3.0, False


class UnreachableBitsEnv(acritic.JaxEnv):
    """The goal is three set bits, but no action sets the third. So every real reward is 0."""

    bits = spaces.MultiBinary(3)
    observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
    action_space = spaces.Discrete(3)
    max_steps = 4
    fast_keys = cheap_reset = True

    def reset(self, key):
        state = jnp.zeros(3, "int8")
        return state, {"achieved_goal": state, "desired_goal": jnp.ones(3, "int8")}

    def step(self, state, action, key):
        state = state.at[action % 2].set(1)
        return state, {"achieved_goal": state, "desired_goal": jnp.ones(3, "int8")}, 0.0, False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 50.0 * jnp.all(achieved_goal == desired_goal)


@pytest.mark.parametrize(("env", "reward"), [(LateCollisionEnv, -5), (ScaledRewardEnv(), -3)])
def test_a_mismatch_disables_hindsight_also_after_resume(env, reward, tmp_path, monkeypatch):
    share_goal_rewards(monkeypatch)
    with pytest.warns(UserWarning, match=format_mismatch_message(reward)) as warnings:
        expected = train(env, 100, "ddpg", **SETTINGS)
        train(env, 100, "ddpg", callback=create_stop_callback(60), out=tmp_path, **SETTINGS)
        resumed = resume(tmp_path, env)
    assert sum("hindsight" in str(warning.message) for warning in warnings) == 3
    assert_same_run(resumed, expected)


def test_a_dataset_is_verified():
    data = {
        "obs": {"achieved_goal": np.zeros((8, 1)), "desired_goal": np.full((8, 1), 9)},
        "action": np.zeros((8, 1)),
        "reward": np.full(8, -2.0),
    }
    with pytest.warns(UserWarning, match=format_mismatch_message(-2)):
        train(LateCollisionEnv, 100, "ddpg", data=data, **SETTINGS)


def test_a_jax_env_with_discrete_goals_gets_relabelled_rewards():
    run = train(UnreachableBitsEnv(), 60, "dqn", **SETTINGS)
    assert run.policy.weights.statistics.reward_scale > 20


def build_agent(reward_fn):
    algorithm = acritic.DDPG(width=4, collect_steps=1, batch_size=4, overlap=False, **SETTINGS)
    return acritic.Agent(algorithm, GOALS, ACTIONS, steps=20, compute_reward=reward_fn)


def test_an_agent_uses_hindsight_and_warns_of_a_mismatch(tmp_path):
    agent = build_agent(compute_reward)
    assert agent.algorithm.hindsight
    agent.save(tmp_path / "agent")
    with pytest.raises(AcriticError, match="no compute_reward"):
        acritic.Agent.load(tmp_path / "agent")
    agent.act(build_observation(0))
    with pytest.warns(UserWarning, match=format_mismatch_message(-2)):
        agent.observe(build_observation(1), -2.0, False, False)


def test_an_agent_warns_of_an_unusable_compute_reward():
    with pytest.warns(UserWarning, match="hindsight can't be used: .* doesn't depend on both"):
        assert not build_agent(lambda achieved, desired, info: 0.0).algorithm.hindsight


def create_reward_wrapped_env():
    return gymnasium.wrappers.TransformReward(ReachingEnv(), lambda reward: 2 * reward)


class InfoIndexingEnv(ReachingEnv):
    def compute_reward(self, achieved_goal, desired_goal, info):
        is_own_step = achieved_goal is self.__dict__.get("position")
        return 0 if is_own_step else info["distance"]


class InfoReadingEnv(ReachingEnv):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(info.get("is_success", False))


class HalvedReward(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward / 2, *rest


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (create_reward_wrapped_env, "TransformReward changes"),
        (InfoIndexingEnv, "KeyError: 'distance'"),
    ],
)
def test_explicit_hindsight_is_rejected_with_the_cause_that_check_reports(env, cause):
    with pytest.raises(AcriticError, match=cause):
        train(env, 100, "sac", hindsight=True)
    assert cause in acritic.check(env).facts["Goals"]


def test_explicit_hindsight_is_rejected_without_goals():
    with pytest.raises(AcriticError, match="needs achieved_goal and desired_goal"):
        train("Pendulum-v1", 100, "sac", hindsight=True)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (HalvedReward(ReachingEnv()), "HalvedReward may change"),
        (InfoReadingEnv(), "reads its info"),
    ],
)
def test_automatic_hindsight_is_rejected_with_its_cause(env, cause):
    with pytest.raises(AcriticError, match=cause):
        GoalReward.from_resolved_env(resolve_env(env)).check_auto_hindsight()


def test_automatic_hindsight_stays_off_and_reports_the_cause():
    with prepare_run(RunSources("ddpg", create_reward_wrapped_env), {"steps": 60}) as prepared:
        assert not prepared.spec.goals
        assert "TransformReward changes" in " ".join(list_findings(prepared))
