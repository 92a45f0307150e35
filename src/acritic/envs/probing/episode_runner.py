"""Runs repeatable episodes of random actions in one instance, through `reset` and `step` alone."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from acritic.envs.action_masks import has_mask_in_info
from acritic.envs.probing.observation_offsets import RecordingObservationCodec
from acritic.envs.properties import EnvProperties
from acritic.envs.seeding import SeededEnv
from acritic.envs.timeouts import limit_wait
from acritic.envs.vector.base import VecEnv
from acritic.envs.vector.sync import SyncVecEnv
from acritic.errors import AcriticError
from acritic.spaces.codec import SpaceCodec

MAX_OBSERVATION_COLUMNS = 500
# With these properties, an instance gets private copies of both global random generators.
ISOLATED_GLOBAL_GENERATORS = EnvProperties(uses_numpy_random=True, uses_python_random=True)

Trajectory: TypeAlias = np.ndarray
"""A row for the reset and for each step: reward, terminated, truncated, then the observation."""


class ProbeStep(NamedTuple):
    """The result of one step, with the raw next observation."""

    obs: np.ndarray
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


class EpisodeRunner:
    """Steps one instance, and records its rewards and timings.

    Args:
        env: The instance.
        codec: The codec of its spaces.
        detects_mask: Whether to look for an action mask in `info`, and add it to `codec`.

    Attributes:
        observations: The observation codec, which records its first inputs in float64.
        rewards: The reward of every step so far.
        step_seconds: The wall time and the CPU time of the fastest step.
        reset_seconds: The wall time of the slowest reset.
        has_timeout: Whether a reset is interrupted if it blocks, as on another instance's licence.
    """

    def __init__(self, env: Any, codec: SpaceCodec, detects_mask: bool = False) -> None:
        self.env = env
        self.detects_mask = detects_mask
        self.actions = codec.actions
        self._vec_env = SyncVecEnv([env], codec, ISOLATED_GLOBAL_GENERATORS)
        self._set_codec(codec)
        self.seeded_env: SeededEnv = self._vec_env.seeded_envs[0]
        self._column_width = math.ceil(codec.observations.size / MAX_OBSERVATION_COLUMNS)
        self._obs: np.ndarray  # the latest, whose mask the next action must respect
        self.rewards: list[float] = []
        self.step_seconds = (math.inf, 0.0)
        self.reset_count = 0
        self.reset_seconds = 0.0
        self.has_timeout = False

    def _set_codec(self, codec: SpaceCodec) -> None:
        self.codec = codec
        self.observations = RecordingObservationCodec(codec.observations)
        self._vec_env.observations = self.observations

    @property
    def step_count(self) -> int:
        """The number of steps so far."""
        return len(self.rewards)

    def run_first_reset(self, seed: int) -> None:
        """Do the first reset, which may sample fixed parameters, and shows a mask in `info`."""
        self.reset(seed)
        if self.detects_mask:
            mask = self.codec.choose_mask_source(lambda: has_mask_in_info(self._vec_env.last_info))
            if mask:
                self._set_codec(self.codec.with_options(mask=mask))

    def reset(self, seed: int | None) -> None:
        """Start an episode with `seed`."""
        self.reset_count += 1
        start = time.perf_counter()
        with limit_wait(self.reset_seconds) if self.has_timeout else contextlib.nullcontext():
            obs = self._vec_env.start_episodes([seed]).obs
        assert obs is not None
        self._obs = obs[0]
        self.reset_seconds = max(self.reset_seconds, time.perf_counter() - start)

    def step(self, action: np.ndarray) -> ProbeStep:
        """Take the flat `action`, of shape [1, size], or a valid one if the mask forbids it.

        Raises:
            AcriticError: If the step gives a mask in `info`, and the first reset didn't.
        """
        mask = self.observations.mask
        if mask:
            if self.observations.takes_mask and (method := self._vec_env.mask_methods[0]):
                # Another instance may have changed the mask since this one's last step.
                self._obs = mask.replace_mask(self._obs, method())
            mask.check_has_valid_action(self._obs)
            generator = np.random.default_rng(action[0].view(np.uint32))
            action = mask.resample_invalid_actions(self._obs[None], action, generator)
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        result = self._vec_env.step(action)
        seconds = time.perf_counter() - wall_start, time.thread_time() - cpu_start
        self.step_seconds = min(self.step_seconds, seconds)
        if self.detects_mask and not mask and has_mask_in_info(self._vec_env.last_info):
            raise AcriticError(
                "The environment's step gives an action_mask in info, and its reset doesn't. Give "
                "one there too or, to ignore them, set action_masks to false."
            )
        self._obs = result.next_obs[0]
        reward = result.reward.item()
        self.rewards.append(reward)
        return ProbeStep(self._obs, reward, result.terminated.item(), result.truncated.item())

    def step_randomly(self, generator: np.random.Generator) -> ProbeStep:
        """Take a valid action that `generator` draws."""
        return self.step(self.actions.sample_uniform(generator, 1))

    def run_episode(
        self, seed: int | None, max_steps: int, before_step: Callable[[], object] | None = None
    ) -> Trajectory:
        """Reset with `seed`, and take the same random actions as in every other call.

        Args:
            seed: The seed of the reset.
            max_steps: The steps after which the episode is abandoned. With 0 there is only a reset.
            before_step: Called before each step.
        """
        self.reset(seed)
        generator = np.random.default_rng(0)
        rows = [self.make_row(ProbeStep(self._obs))]
        while len(rows) <= max_steps and not has_ended(rows):
            if before_step:
                before_step()
            rows.append(self.make_row(self.step_randomly(generator)))
        return np.nan_to_num(np.array(rows))

    def measure_episode_length(self, max_steps: int) -> int | None:
        """Return the length of an episode of random actions, or None if it exceeds `max_steps`."""
        generator = np.random.default_rng(1)
        self.reset(2)
        for length in range(1, max_steps + 1):
            if self.step_randomly(generator).is_last:
                return length
        return None

    def make_row(self, step: ProbeStep) -> np.ndarray:
        """Return the `Trajectory` row of `step`. A large observation is summed in groups."""
        group_starts = range(0, len(step.obs), self._column_width)
        sums = np.add.reduceat(step.obs.astype(float), group_starts)
        return np.concatenate([[step.reward, step.terminated, step.truncated], sums])


def run_reference_episode(vec_env: VecEnv, codec: SpaceCodec, max_steps: int) -> np.ndarray:
    """Return each observation's sum and the reward, for a fixed seed and fixed random actions.

    Args:
        vec_env: The environment. Only its first sub-environment is used.
        codec: The codec of its spaces.
        max_steps: The steps after which the episode is abandoned.
    """
    generator = np.random.default_rng(0)
    mask = codec.observations.mask
    obs: Any = vec_env.start_episodes([0]).obs
    rows = [(obs.sum(dtype=float), 0.0)]
    for _ in range(max_steps):
        action = codec.actions.sample_uniform(generator, 1)
        if mask:
            action = mask.resample_invalid_actions(obs, action, generator)
        obs, [reward], [terminated], [truncated], _ = vec_env.step(action, [0])
        rows.append((obs.sum(dtype=float), reward))
        if terminated or truncated:
            break
    return np.array(rows)


def has_ended(trajectory: Trajectory | list[np.ndarray]) -> bool:
    """Return whether the last row of `trajectory` is terminated or truncated."""
    return bool(trajectory[-1][1:3].any())


def are_equal(first: Trajectory, second: Trajectory) -> bool:
    """Return whether the trajectories agree over the steps that both have."""
    length = min(len(first), len(second))
    return bool(np.allclose(first[:length], second[:length], rtol=1e-5, atol=0))


def have_similar_start(first: Trajectory, second: Trajectory) -> bool:
    """Return whether the first observations agree up to a physics engine's residual state."""
    return bool(np.allclose(first[0], second[0], rtol=0.01, atol=0.01))
