"""`GymnasiumVecEnv`, which adapts a user's Gymnasium vector environment in any autoreset mode."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from acritic.envs.action_masks import find_method, flatten_with_mask
from acritic.envs.step_validation import read_info_scalars, read_reset_obs, validate_step_result
from acritic.envs.vector import batched_results
from acritic.envs.vector.autoreset import DECLARE_MODE, AutoresetChecker, get_declared_mode
from acritic.envs.vector.base import EnvHooks, ResetResult, StepResult, stack_infos
from acritic.envs.vector.sync import require_method
from acritic.errors import AcriticError
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.masks import MASK_KEY, MASK_METHOD


class GymnasiumVecEnv:
    """A `VecEnv` over a `gymnasium.vector.VectorEnv`, whose sub-environments all step together.

    Args:
        env: The vector environment. It belongs to the user, so `close` leaves it open.
        codec: The codec of a single sub-environment's spaces.

    Attributes:
        observations: The observation codec, which a subclass that records its inputs may replace.
        mode: The autoreset mode in use. It starts as the declared mode, or as next-step if none is
            declared, and becomes same-step if `info` shows that.
        can_reset_individually: Whether `env` can reset one sub-environment without the others.

    Raises:
        AcriticError: If `env` declares an unknown autoreset mode, or one that can't work. `step`
            and `reset` raise it when their results contradict the mode.
    """

    def __init__(self, env: VectorEnv, codec: SpaceCodec) -> None:
        self.env = env
        self.env_count = env.num_envs
        self.observations = codec.observations
        self.actions = codec.actions
        self.mask_method = find_batched_mask_method(env) if self.observations.takes_mask else None
        self.declared_mode = get_declared_mode(env)
        self.mode = self.declared_mode or AutoresetMode.NEXT_STEP
        self.checker = AutoresetChecker(env)
        self.is_native = not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # Natively vectorised environments ignore `reset_mask`, and some wrappers reject it.
        takes_reset_mask = not self.is_native and env is env.unwrapped
        self.can_reset_individually = (
            takes_reset_mask or self.mode is AutoresetMode.DISABLED or self.env_count == 1
        )
        self._ended = np.zeros(self.env_count, bool)
        self._obs = np.zeros(0)  # the encoded observations that `env` returned last
        self._previous_obs = np.zeros(0)  # those before the last step
        uses_pipes = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        if uses_pipes and self.mode is AutoresetMode.NEXT_STEP:
            raise AcriticError(
                "With shared_memory=False, an AsyncVectorEnv ignores the first action after a "
                'reset that follows the end of an episode. Build it with autoreset_mode="SameStep".'
            )

    @property
    def has_reset_steps(self) -> bool:
        """Whether resets are deferred, so that the step after an episode's end is no transition."""
        return self.mode is AutoresetMode.NEXT_STEP and not self.can_reset_individually

    def start_episodes(
        self, seeds: Sequence[int | None], hooks: EnvHooks | None = None
    ) -> ResetResult:
        """See `VecEnv.start_episodes`. A natively vectorised environment takes `seeds[0]` only."""
        if self.is_native or seeds[0] is None:
            obs = self._reset_env(seed=seeds[0])
        else:
            obs = self._reset_env(seed=[*seeds, *[seeds[0]] * (self.env_count - len(seeds))])
        self.checker.record_initial_obs(self._obs)
        if hooks:
            for index, row in enumerate(self._split_obs(obs)[: len(seeds)]):
                hooks.on_observation(index, row, self._obs[index])
        return ResetResult(self._obs[: len(seeds)])

    def reset(self, indices: Sequence[int], seeds: Sequence[Any]) -> ResetResult:
        """See `VecEnv.reset`."""
        reset_mask = np.zeros(self.env_count, bool)
        reset_mask[list(indices)] = True
        if self.mode is AutoresetMode.SAME_STEP:
            # `step` has reset those that ended. The rest are episodes that the caller truncated.
            reset_mask &= ~self._ended
        if reset_mask.all():
            return self.start_episodes(seeds)
        if self.has_reset_steps:
            return ResetResult(None)
        if reset_mask.any():
            self._reset_env(options={"reset_mask": reset_mask})
        return ResetResult(self._obs[list(indices)])

    def step(
        self,
        actions: np.ndarray,
        indices: Sequence[int] | None = None,
        with_info: bool = False,
        hooks: EnvHooks | None = None,
    ) -> StepResult:
        """See `VecEnv.step`."""
        env_count = self.env_count
        if self.mode is AutoresetMode.DISABLED and self._ended.any():
            self._reset_env(options={"reset_mask": self._ended})
        rows = np.arange(env_count) if indices is None else np.array(indices)
        result = self.env.step(self._decode_actions(actions, rows, hooks))
        obs, reward, terminated, truncated, info = validate_step_result(result)
        reward = batched_results.read_batch(reward, env_count, "reward").astype(float)
        terminated = batched_results.read_flags(terminated, env_count, "terminated")
        truncated = batched_results.read_flags(truncated, env_count, "truncated")

        previously_ended = self._ended
        self._ended = terminated | truncated
        final_obs = self._read_final_obs(obs, info) if self._ended.any() else {}
        is_final = self._ended & (self.mode is not AutoresetMode.SAME_STEP)
        new_obs = self._encode_batch(obs, info, is_final)
        for index in previously_ended.nonzero()[0]:
            sequence = [self._previous_obs[index], self._obs[index], new_obs[index]]
            if self.mode is AutoresetMode.NEXT_STEP:
                self.checker.check_next_step(sequence, reward[index], self._ended[index])
            else:
                self.checker.check_same_step(sequence)
        self._previous_obs = self._obs
        self._obs = new_obs

        next_obs = new_obs[rows]
        infos = {}
        for row in range(len(rows)) if with_info else self._ended[rows].nonzero()[0].tolist():
            index = int(rows[row])
            if index in final_obs:
                row_info = batched_results.select_final_info(info, index, self._ended)
                next_obs[row] = self._encode_row(final_obs[index], row_info, has_ended=True)
                sequence = [self._previous_obs[index], next_obs[row], new_obs[index]]
                self.checker.check_final_obs(sequence, terminated[index])
            else:
                row_info = batched_results.select_info(info, index, env_count)
            infos[row] = read_info_scalars(row_info)
        if hooks:
            env_obs = dict(enumerate(self._split_obs(obs))) | final_obs
            for row, index in enumerate(rows.tolist()):
                hooks.on_observation(index, env_obs[index], next_obs[row])
        info = stack_infos(infos, len(rows))
        return StepResult(next_obs, reward[rows], terminated[rows], truncated[rows], info)

    def call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """See `VecEnv.call`."""
        if self.is_native:
            return [require_method(self.env, name)(*args, **kwargs)]
        return list(require_method(self.env, "call")(name, *args, **kwargs))

    def close(self) -> None:
        """Do nothing, because the vector environment belongs to the user."""

    def _reset_env(self, **kwargs: Any) -> Any:
        """Call `env.reset(**kwargs)`, store the encoded observations, and return the originals."""
        # This comes first, because Gymnasium's reset removes `reset_mask` from `options`.
        is_excluded = ~kwargs.get("options", {}).get("reset_mask", np.ones(self.env_count, bool))
        result = self.env.reset(**kwargs)
        obs = read_reset_obs(result)
        new_obs = self._encode_batch(obs, result[1], is_excluded)
        if len(self._previous_obs) and not self.checker.has_passed("reset_mask"):
            for index in is_excluded.nonzero()[0]:
                sequence = [self._previous_obs[index], self._obs[index], new_obs[index]]
                self.checker.check_reset_mask(sequence)
        if self.observations.takes_mask and is_excluded.any():
            # This `info` has no action masks for the sub-environments that weren't reset.
            new_obs[is_excluded] = self._obs[is_excluded]
        self._obs = new_obs
        self._ended = np.zeros(self.env_count, bool)
        return obs

    def _decode_actions(self, actions: np.ndarray, rows: np.ndarray, hooks: EnvHooks | None) -> Any:
        """Return the argument of `env.step`, given `actions` for the sub-environments `rows`."""
        all_actions = actions
        if len(rows) < self.env_count:
            # The other sub-environments must step too, so they repeat the first action.
            all_actions = np.tile(actions[0], (self.env_count, 1))
            if mask := self.observations.mask:
                rng = np.random.default_rng(0)
                all_actions = mask.resample_invalid_actions(self._obs, all_actions, rng)
            all_actions[rows] = actions
        if hooks is None:
            return self.actions.decode(all_actions)
        decoded = self.actions.decode_to_list(all_actions)
        for index in rows.tolist():
            decoded[index] = hooks.on_action(index, decoded[index])
        space = self.env.single_action_space
        return concatenate(space, decoded, create_empty_array(space, self.env_count))

    def _read_final_obs(self, obs: Any, info: Mapping[str, Any]) -> dict[int, Any]:
        """Return the ended episodes' final observations by index, if the mode is same-step."""
        space = self.env.single_observation_space
        final_obs = {
            index: batched_results.select_final_obs(info, space, index, self._ended)
            for index in self._ended.nonzero()[0].tolist()
        }
        is_given = all(row is not None for row in final_obs.values())
        if self.mode is AutoresetMode.SAME_STEP and not is_given:
            raise AcriticError(
                "The vector environment declares or has used same-step autoreset, but an episode "
                f'ended with no info["final_obs"]. {DECLARE_MODE}'
            )
        if self.mode is not AutoresetMode.SAME_STEP and is_given:
            # Other modes may repeat the observation as `final_obs`, which contradicts nothing.
            rows = self._split_obs(obs)
            encode = functools.partial(self._encode_row, info={}, has_ended=True)
            if self.declared_mode is None or any(
                not np.array_equal(encode(row), encode(rows[index]))
                for index, row in final_obs.items()
            ):
                self.mode = AutoresetMode.SAME_STEP
        return final_obs if self.mode is AutoresetMode.SAME_STEP else {}

    def _split_obs(self, obs: Any) -> list[Any]:
        return list(iterate(self.env.observation_space, obs))

    def _encode_batch(self, obs: Any, info: Any, is_mask_optional: np.ndarray) -> np.ndarray:
        """Encode the batched observation `obs` as a new array of shape [env_count, obs_size]."""
        is_float32_box = self.observations.is_plain and getattr(obs, "dtype", None) == np.float32
        row_shape = self.observations.space.shape or ()
        if is_float32_box and obs.shape == (self.env_count, *row_shape):
            # Encoding is only a copy here, so it needs no loop over the sub-environments.
            return np.array(obs, order="C").reshape(self.env_count, -1)
        rows = self._split_obs(obs)
        if self.mask_method:
            infos = [{MASK_KEY: mask} for mask in self.mask_method(is_mask_optional)]
        elif self.observations.takes_mask:
            infos = [batched_results.select_info(info, i, self.env_count) for i in range(len(rows))]
        else:
            infos = [{}] * len(rows)
        return np.array(list(map(self._encode_row, rows, infos, is_mask_optional)))

    def _encode_row(self, obs: Any, info: Any, has_ended: bool) -> np.ndarray:
        if not self.observations.takes_mask:
            return self.observations.flatten(obs)
        return flatten_with_mask(self.observations, obs, None, info, truncated=has_ended)


def find_batched_mask_method(env: VectorEnv) -> Callable[[np.ndarray], Any] | None:
    """Return a function that gets every sub-environment's action mask from `action_masks`.

    The function takes a boolean array that marks the sub-environments whose masks aren't needed.
    Where possible it doesn't call those, and gives None as their masks.

    Returns:
        The function, or None if `env` has no method `action_masks`.
    """
    unwrapped = env.unwrapped
    if isinstance(unwrapped, SyncVectorEnv):
        methods: list[Any] = [find_method(sub_env, MASK_METHOD) for sub_env in unwrapped.envs]

        def get_masks(is_skipped: np.ndarray) -> list[Any]:
            pairs = zip(methods, is_skipped, strict=True)
            return [None if skip else method() for method, skip in pairs]

        return get_masks if methods[0] else None
    method = find_method(env, MASK_METHOD)
    if isinstance(unwrapped, AsyncVectorEnv) and unwrapped.call("has_wrapper_attr", MASK_METHOD)[0]:
        method = functools.partial(unwrapped.call, MASK_METHOD)
    return (lambda _: method()) if method else None
