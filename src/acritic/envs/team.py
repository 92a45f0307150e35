"""A PettingZoo parallel environment as a Gymnasium environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from acritic.envs.action_masks import has_mask_in_info
from acritic.envs.step_validation import read_flag, read_reward, validate_step_result
from acritic.spaces.masks import MASK_KEY, count_mask_entries

ALL_AGENTS = "__all__"  # RLlib's key for a flag that applies to every agent


class Team(gymnasium.Env):
    """One policy controls all the agents of a parallel environment, for their summed reward.

    The observation is a dict by agent, with zeros for an absent agent. The action space is a
    MultiDiscrete if every agent's is Discrete, one flat Box if every agent's is a Box, and
    otherwise a dict by agent. `info["cost"]` is the sum of the agents' costs.

    An episode ends when every agent has been terminated, truncated or removed from `agents`.
    It counts as truncated if one of the last agents was truncated and not terminated.

    Args:
        parallel_env: An environment with PettingZoo's parallel interface.
    """

    def __init__(self, parallel_env: Any) -> None:
        self.parallel_env = parallel_env
        agents = parallel_env.possible_agents
        self.render_mode = getattr(parallel_env, "render_mode", None)
        self.observation_space = spaces.Dict(
            [(agent, parallel_env.observation_space(agent)) for agent in agents]
        )
        self.absent_obs = _make_zeros(self.observation_space)
        self.action_spaces = {agent: parallel_env.action_space(agent) for agent in agents}
        self.action_space = _join_action_spaces(self.action_spaces)
        self.mask_sizes = {
            agent: count_mask_entries(space) for agent, space in self.action_spaces.items()
        }
        self.finished_agents: set[Any] = set()  # ended, but still listed in `agents`
        # Once given, masks and costs are reported even after the agents that gave them have left.
        self.has_masks = False
        self.has_costs = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the parallel environment, and return the agents' observations."""
        super().reset(seed=seed)
        obs, info = self.parallel_env.reset(seed=seed, options=options)
        self.finished_agents = set()
        return self._fill_obs(obs), self._add_mask(obs, info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step all agents, and return their observations and their summed reward."""
        actions = self._split_action(action)
        previously_active = self._get_active_agents()
        obs, rewards, terminations, truncations, info = validate_step_result(
            self.parallel_env.step({agent: actions[agent] for agent in self._get_listed_agents()})
        )
        terminated = self._get_flagged_agents(terminations, "terminations")
        truncated = self._get_flagged_agents(truncations, "truncations") - terminated
        self.finished_agents |= terminated | truncated
        self.finished_agents &= set(self._get_listed_agents())
        has_ended = not self._get_active_agents()
        is_truncated = has_ended and not truncated.isdisjoint(previously_active)
        return (
            self._fill_obs(obs),
            sum(map(read_reward, rewards.values())),
            has_ended and not is_truncated,
            is_truncated,
            self._add_cost(self._add_mask(obs, info)),
        )

    def render(self) -> Any:
        """Return what the parallel environment renders."""
        return self.parallel_env.render()

    def close(self) -> None:
        """Close the parallel environment."""
        self.parallel_env.close()

    def _get_listed_agents(self) -> list[Any]:
        return list(getattr(self.parallel_env, "agents", self.action_spaces))

    def _get_active_agents(self) -> list[Any]:
        return [agent for agent in self._get_listed_agents() if agent not in self.finished_agents]

    def _get_flagged_agents(self, flags: Any, name: str) -> set[Any]:
        """Return the agents whose flag is set. A single flag applies to every agent."""
        flags = flags if isinstance(flags, Mapping) else {ALL_AGENTS: flags}
        flagged = {
            agent for agent, value in flags.items() if read_flag(value, f"{name}[{agent!r}]")
        }
        return set(self.action_spaces) if ALL_AGENTS in flagged else flagged

    def _split_action(self, action: Any) -> Mapping[Any, Any]:
        if isinstance(self.action_space, spaces.Dict):
            return action
        if isinstance(self.action_space, spaces.Box):
            action = spaces.unflatten(spaces.Tuple(self.action_spaces.values()), action)
        return dict(zip(self.action_spaces, action, strict=True))

    def _fill_obs(self, obs: Mapping[Any, Any]) -> dict[Any, Any]:
        return self.absent_obs | {agent: value for agent, value in obs.items() if value is not None}

    def _add_mask(self, obs: Mapping[Any, Any], info: dict[Any, Any]) -> dict[Any, Any]:
        """Join the masks in the agents' observations or infos. An inactive agent is unmasked."""
        given = {
            agent: source[MASK_KEY]
            for agent in self._get_active_agents()
            for source in list[Any]([info.get(agent), obs.get(agent)])
            if has_mask_in_info(source) and self.mask_sizes[agent]
        }
        self.has_masks |= bool(given)
        if not self.has_masks:
            return info
        masks = {
            agent: given.get(agent, np.ones(size, np.int8))
            for agent, size in self.mask_sizes.items()
        }
        is_dict = isinstance(self.action_space, spaces.Dict)
        return info | {MASK_KEY: masks if is_dict else tuple(masks.values())}

    def _add_cost(self, info: dict[Any, Any]) -> dict[Any, Any]:
        """Sum the agents' costs, unless the environment gives the team's cost itself."""
        costs = [
            read_reward(info[agent]["cost"])
            for agent in self.action_spaces
            if isinstance(info.get(agent), Mapping) and "cost" in info[agent]
        ]
        self.has_costs |= bool(costs)
        return {"cost": float(sum(costs))} | info if self.has_costs else info


def _join_action_spaces(action_spaces: dict[Any, Any]) -> spaces.Space:
    parts = list(action_spaces.values())
    if all(isinstance(part, spaces.Discrete) for part in parts):
        starts = [part.start for part in parts]
        return spaces.MultiDiscrete([part.n for part in parts], start=starts)
    if all(isinstance(part, spaces.Box) for part in parts):
        return spaces.flatten_space(spaces.Tuple(parts))
    return spaces.Dict(list(action_spaces.items()))


def _make_zeros(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _make_zeros(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_make_zeros, space))
    return np.zeros(space.shape or (), int) + getattr(space, "start", 0)
