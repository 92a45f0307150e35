"""Team: episode ends, action spaces, masks and costs of a parallel environment's agents."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import acritic
from acritic.envs.team import Team
from acritic.spaces.actions import ActionCodec
from acritic.spaces.masks import flatten_mask


class ParallelEnv:
    """Each agent gets a reward of 1 and a cost of 0.5 a step, up to its last step."""

    possible_agents = "left", "right"

    def __init__(self, last_steps=(3, 3), flags="tt", updates_agents=True, spaces=None, masks=None):
        """`flags` has a letter for each agent: t to terminate, x to truncate, b for both."""
        self.last_steps = dict(zip(self.possible_agents, last_steps, strict=True))
        self.flags = dict(zip(self.possible_agents, flags, strict=True))
        self.spaces = dict(zip(self.possible_agents, spaces or [Discrete(2)] * 2, strict=True))
        self.updates_agents = updates_agents
        self.masks = masks or {}
        self.action_space = self.spaces.get

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def get_info(self):
        return {
            agent: {"action_mask": self.masks[agent]} if agent in self.masks else {}
            for agent in self.agents
        }

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.step_count = 0
        return dict.fromkeys(self.agents, np.float32([1])), self.get_info()

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action in self.spaces[agent] for agent, action in actions.items())
        self.step_count += 1
        rewards = {agent: float(self.step_count <= self.last_steps[agent]) for agent in actions}
        ended = {agent: self.step_count == self.last_steps[agent] for agent in actions}
        terminations = {agent: ended[agent] and self.flags[agent] in "tb" for agent in actions}
        truncations = {agent: ended[agent] and self.flags[agent] in "xb" for agent in actions}
        info = {key: each | {"cost": rewards[key] / 2} for key, each in self.get_info().items()}
        if self.updates_agents:
            self.agents = [agent for agent in actions if not ended[agent]]
        return dict.fromkeys(actions, np.float32([1])), rewards, terminations, truncations, info

    def close(self):
        pass


@pytest.mark.parametrize("updates_agents", [True, False])
@pytest.mark.parametrize(
    ("last_steps", "flags", "is_terminated"),
    [
        ((10, 10), "tt", True),
        ((10, 10), "xx", False),
        ((10, 10), "bb", True),
        ((10, 10), "tx", False),
        ((2, 5), "tt", True),
        ((2, 5), "tx", False),
        ((2, 5), "xt", True),
    ],
)
def test_episode_ends_with_the_last_agent(last_steps, flags, is_terminated, updates_agents):
    team = Team(ParallelEnv(last_steps, flags, updates_agents))
    score = acritic.evaluate(lambda obs: [0, 0], team, episodes=2, max_steps=50)
    assert score.returns.tolist() == [sum(last_steps)] * 2
    assert score.lengths.tolist() == [max(last_steps)] * 2
    assert (score.terminated, score.cut) == (is_terminated, 0)
    assert score.costs.tolist() == [sum(last_steps) / 2] * 2


@pytest.mark.parametrize(
    "spaces",
    [
        [Dict(bearing=Box(-1, 1, (1,)), power=Box(0, 100, (1,)))] * 2,
        [MultiDiscrete([3, 2])] * 2,
        [Discrete(2, start=5), Box(-1, 1, (1,))],
        [MultiBinary(3), Tuple([Discrete(3), Box(2, 3, (2, 2))])],
    ],
)
def test_each_agent_gets_a_member_of_its_action_space(spaces):
    team = Team(ParallelEnv(spaces=spaces))
    team.reset()
    codec = ActionCodec(team.action_space)
    [action] = codec.decode_to_list(codec.sample_uniform(np.random.default_rng(0), 1))
    assert team.step(action)[1] == 2


@pytest.mark.parametrize("updates_agents", [True, False])
@pytest.mark.parametrize(
    ("spaces", "mask", "expected"),
    [
        ([Discrete(3), Discrete(2)], [0, 1, 0], [0, 1, 0, 1, 1]),
        ([Discrete(3), Box(0, 1)], [0, 1, 0], [0, 1, 0]),
        ([MultiDiscrete([3, 2]), Discrete(2)], ([0, 1, 0], [1, 0]), [0, 1, 0, 1, 0, 1, 1]),
        ([Dict(a=Box(0, 1), b=Discrete(2)), MultiBinary(1)], {"b": [0, 1]}, [0, 1, 1, 1]),
    ],
)
def test_masks_are_joined_and_an_ended_agent_is_unmasked(spaces, mask, expected, updates_agents):
    team = Team(ParallelEnv((1, 3), "tt", updates_agents, spaces, {"left": mask}))
    codec = ActionCodec(team.action_space)
    assert flatten_mask(team.reset()[1]["action_mask"], codec).tolist() == expected
    info = team.step(team.action_space.sample())[4]
    assert flatten_mask(info["action_mask"], codec).tolist() == [1] * len(expected)


def test_ppo_trains_with_mixed_actions_masks_and_a_cost_limit():
    team = Team(ParallelEnv((2, 5), "tt", False, [Discrete(3), Box(0, 1)], {"left": [0, 1, 0]}))
    run = acritic.train("ppo", team, 256, cost_limit=4, width=8, progress=False)
    assert (run.score.mean, run.score.cost) == (7, 3.5)


def test_box_actions_are_concatenated_and_an_absent_agent_observes_zeros():
    class SummingEnv(ParallelEnv):
        """Each agent's reward is the sum of its action."""

        def step(self, actions):
            obs, _, *flags_and_info = super().step(actions)
            return obs, {agent: action.sum() for agent, action in actions.items()}, *flags_and_info

    team = Team(SummingEnv((1, 2), "tx", spaces=[Box(0, 9, (2,)), Box(0, 90, (1,))]))
    assert team.action_space.high.tolist() == [9, 9, 90]
    team.reset()
    assert team.step(np.float32([1, 2, 40]))[1:4] == (43, False, False)
    obs, *reward_and_flags, _ = team.step(np.float32([1, 2, 40]))
    assert reward_and_flags == [40, False, True]
    assert {agent: value.tolist() for agent, value in obs.items()} == {"left": [0], "right": [1]}
