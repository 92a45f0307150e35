"""`SyncVecEnv`, which steps Gymnasium environments one after another in this process."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from acritic.envs.action_masks import find_method, flatten_with_mask
from acritic.envs.pool import EnvPool
from acritic.envs.properties import EnvProperties
from acritic.envs.seeding import ResetSnapshot, SeededEnv
from acritic.envs.step_validation import (
    read_flag,
    read_info_scalars,
    read_reset_obs,
    read_reward,
    validate_step_result,
)
from acritic.envs.vector.base import EnvHooks, ResetResult, StepResult, stack_infos
from acritic.errors import AcriticError
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.masks import MASK_METHOD


class SyncVecEnv:
    """A `VecEnv` over a list of environments, which is faster than Gymnasium's `SyncVectorEnv`.

    Args:
        envs: The sub-environments.
        codec: Encodes their observations and decodes their actions.
        properties: What probing found out about environments that acritic built. With None, `envs`
            are the user's own instances: their attributes aren't read, and resets have no snapshot.
        pool: The owner of `envs`, to which `close` releases them. With None they stay open.
        pending_reset: A list that holds the result of a reset that `envs[0]` has just done, if any.
            Its next reset removes and uses that result, and doesn't call the environment.

    Attributes:
        observations: The observation codec, which a subclass that records its inputs may replace.
        seeded_envs: `envs`, each wrapped in a `SeededEnv` if `properties` is given.
        mask_methods: Each sub-environment's `action_masks` method, or None.
        last_info: The unmodified `info` of the latest reset or step of any sub-environment.

    Raises:
        AcriticError: If the environments' `reset` has no parameter `seed`.
    """

    def __init__(
        self,
        envs: list[Any],
        codec: SpaceCodec,
        properties: EnvProperties | None = None,
        pool: EnvPool | None = None,
        pending_reset: list | None = None,
    ) -> None:
        check_reset_takes_seed(envs[0])
        self.env_count = len(envs)
        self.observations = codec.observations
        self.actions = codec.actions
        self.properties = properties
        self.pool = pool
        self.pending_reset = pending_reset
        self._set_envs(envs)
        self.last_info: Any = None
        self._last_obs: list[Any] = [None] * len(envs)
        self._all_indices = range(len(envs))
        self._all_false = np.zeros(len(envs), bool)

    def start_episodes(
        self, seeds: Sequence[int | None], hooks: EnvHooks | None = None
    ) -> ResetResult:
        """See `VecEnv.start_episodes`."""
        return self.reset(range(len(seeds)), seeds, hooks)

    def reset(
        self,
        indices: Sequence[int],
        seeds: Sequence[int | ResetSnapshot | None],
        hooks: EnvHooks | None = None,
    ) -> ResetResult:
        """See `VecEnv.reset`. `hooks` receives the initial observations."""
        initial_obs = []
        snapshots = []
        for index, seed in zip(indices, seeds, strict=True):
            env = self.seeded_envs[index]
            if isinstance(seed, ResetSnapshot):
                result = env.repeat_reset(seed)
            elif self.pending_reset and index == 0:
                result = self.pending_reset.pop()
            else:
                result = env.reset(seed=seed)
            obs = read_reset_obs(result)
            self.last_info = result[1]
            self._last_obs[index] = self.encode_obs(index, obs, self.last_info)
            initial_obs.append(self._last_obs[index])
            if hooks:
                hooks.on_observation(index, obs, self._last_obs[index])
            if isinstance(env, SeededEnv):
                snapshots.append(env.reset_snapshot)
        return ResetResult(np.array(initial_obs), snapshots)

    def step(
        self,
        actions: np.ndarray,
        indices: Sequence[int] | None = None,
        with_info: bool = False,
        hooks: EnvHooks | None = None,
    ) -> StepResult:
        """See `VecEnv.step`."""
        if indices is None:
            indices = self._all_indices
        last_obs = self._last_obs
        next_obs = []
        rewards = []
        infos = {}
        end_flags = {}
        for row, action in enumerate(self.actions.decode_to_list(actions)):
            index = indices[row]
            if hooks:
                action = hooks.on_action(index, action)
            result = self.seeded_envs[index].step(action)
            obs, reward, terminated, truncated, info = validate_step_result(result)
            self.last_info = info
            has_ended = False
            if terminated is not False or truncated is not False:  # most steps skip the conversion
                terminated = read_flag(terminated, "terminated")
                truncated = read_flag(truncated, "truncated")
                if has_ended := terminated or truncated:
                    end_flags[row] = terminated, truncated
            if obs is not None or not has_ended:
                last_obs[index] = self.encode_obs(index, obs, info, terminated, truncated)
                if hooks:
                    hooks.on_observation(index, obs, last_obs[index])
            if has_ended or with_info:
                infos[row] = read_info_scalars(info)
            next_obs.append(last_obs[index])
            rewards.append(read_reward(reward))

        row_count = len(rewards)
        terminations = truncations = self._all_false
        if end_flags or row_count != self.env_count:
            terminations = np.zeros(row_count, bool)
            truncations = np.zeros(row_count, bool)
            for row, flags in end_flags.items():
                terminations[row], truncations[row] = flags
        info = stack_infos(infos, row_count) if infos else {}
        return StepResult(np.array(next_obs), np.array(rewards), terminations, truncations, info)

    def encode_obs(
        self, index: int, obs: Any, info: Any, terminated: bool = False, truncated: bool = False
    ) -> np.ndarray:
        """Encode an observation of sub-environment `index`, with its action mask if it has one."""
        if not self.observations.takes_mask:
            return self.observations.flatten(obs)
        mask_method = self.mask_methods[index]
        return flatten_with_mask(self.observations, obs, mask_method, info, terminated, truncated)

    def call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """See `VecEnv.call`."""
        return [require_method(env, name)(*args, **kwargs) for env in self.envs]

    def close(self) -> None:
        """See `VecEnv.close`."""
        if self.pool:
            self.pool.release(self.envs)

    def rebuild(self, env_factory: Callable[[], Any]) -> None:
        """Close the sub-environments, and replace them with new ones from `env_factory`."""
        assert self.pool
        self.pool.release(self.envs)
        self._set_envs(self.pool.acquire(env_factory, self.env_count, self.env_count))

    def _set_envs(self, envs: list[Any]) -> None:
        properties = self.properties
        self.envs = envs
        self.seeded_envs = [SeededEnv(env, properties) for env in envs] if properties else envs
        self.mask_methods = [find_method(env, MASK_METHOD) for env in envs]


def check_reset_takes_seed(env: Any) -> None:
    """Raise `AcriticError` unless `env.reset` accepts the keyword argument `seed`."""
    parameters = inspect.signature(env.reset).parameters.values()
    if not any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
        raise AcriticError(
            "The environment's reset takes no seed. Define it as "
            "reset(self, *, seed=None, options=None), and call super().reset(seed=seed)."
        )


def require_method(env: Any, name: str) -> Callable:
    """Return the outermost method `name` among `env` and its wrappers.

    Raises:
        AcriticError: If none of them has the method.
    """
    if method := find_method(env, name):
        return method
    class_name = type(getattr(env, "unwrapped", env)).__name__
    raise AcriticError(
        f"{class_name} has no method {name!r}. Define it on the environment or on a wrapper."
    )
