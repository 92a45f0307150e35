"""Errors for environments with another API than Gymnasium's, and the code that they suggest."""

import re

import gymnasium
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from support.envs import Walk
from support.training import assert_same_run, disable_curve_drawing, train  # noqa: F401

from acritic import AcriticError
from acritic.envs.resolution import resolve_env
from acritic.envs.team import Team


class OldGymEnv(Walk):
    def reset(self):
        return super().reset()[0]


class NoOptionsEnv(Walk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class ForwardingWrapper(gymnasium.Wrapper):
    def reset(self, **kwargs):
        if kwargs is not None:
            return self.env.reset(**kwargs)


class OldGymAdapter(gymnasium.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(), {}


class ParallelEnv:
    """PettingZoo's parallel API. An agent's reward is its action, and "a" leaves after one step."""

    possible_agents = "a", "b"

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": [1], "b": [2]}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.agents = self.agents[1:]
        terminations = {agent: agent == "a" for agent in actions}
        truncations = dict.fromkeys(actions, not self.agents)
        return {agent: [3] for agent in actions}, dict(actions), terminations, truncations, {}

    def close(self):
        pass


def get_suggested_code(env, error_pattern):
    """Return the text in the last backquotes of the error that `env` causes."""
    with pytest.raises(AcriticError, match=error_pattern) as caught:
        resolve_env(env)
    return re.findall("`(.*?)`", str(caught.value))[-1]


def test_stable_baselines_vec_env_raises_and_suggests_a_factory():
    class DummyVecEnv:
        num_envs = 2
        observation_space = action_space = spaces.Discrete(2)
        reset = step = step_wait = lambda self: None

    code = get_suggested_code(DummyVecEnv(), "Stable-Baselines3 VecEnv")
    assert code == 'acritic.train("ppo", make, envs=8)'


def test_dict_info_to_list_is_accepted_only_as_the_outermost_wrapper():
    class InfoEnv(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"x": self.x}

    def make_env():
        return SyncVectorEnv([InfoEnv] * 2)

    assert_same_run(train(wrappers.vector.DictInfoToList(make_env())), train(make_env()))
    with pytest.raises(AcriticError, match="Leave DictInfoToList out"):
        resolve_env(VectorWrapper(wrappers.vector.DictInfoToList(make_env())))


def test_text_observation_raises_and_suggests_code_that_removes_it():
    space = spaces.Dict({"mission": spaces.Text(9), "position": Walk().observation_space})
    env = wrappers.TransformObservation(Walk(), lambda x: {"mission": "go", "position": x}, space)
    code = get_suggested_code(env, r"observation\['mission'\] is a Text space")
    assert_same_run(train(eval(code, {"gymnasium": gymnasium, "env": env})), train(Walk()))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: wrappers.TimeLimit(OldGymEnv(), 9), "OldGymEnv.reset takes no seed.*TimeLimit"),
        (
            lambda: wrappers.TimeLimit(ForwardingWrapper(OldGymEnv()), 9),
            "OldGymEnv.reset takes no seed.*ForwardingWrapper",
        ),
        (lambda: wrappers.ClipAction(NoOptionsEnv()), "NoOptionsEnv.reset takes no options"),
        (EnvSpec("OldGym-v0", OldGymEnv), "OldGymEnv.reset takes no seed"),
    ],
)
def test_old_reset_signature_inside_a_wrapper_raises(env, message):
    with pytest.raises(AcriticError, match=message + r".*reset\(self, \*, seed=None"):
        resolve_env(env)


def test_wrapper_that_adapts_an_old_reset_signature_is_accepted():
    adapted = resolve_env(lambda: wrappers.TimeLimit(OldGymAdapter(OldGymEnv()), 9))
    assert adapted.max_episode_steps == 9
    assert resolve_env(lambda: ForwardingWrapper(NoOptionsEnv())).name == "NoOptionsEnv"


def test_pettingzoo_parallel_env_raises_and_suggests_code_that_trains():
    code = get_suggested_code(ParallelEnv, "PettingZoo parallel")
    env_factory = eval(code, {"Team": Team, "make": ParallelEnv})
    assert train(env_factory, 1000, learning_rate=0.03).score.mean == 6


def test_pettingzoo_aec_env_raises_and_suggests_a_conversion():
    class AecEnv(ParallelEnv):
        agent_iter = None

    code = get_suggested_code(AecEnv, "PettingZoo AEC")
    assert "Team(pettingzoo.utils.aec_to_parallel(make()))" in code
