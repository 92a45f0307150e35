"""The `VecEnv` protocol, through which the host engine and evaluation step environments."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from acritic.envs.seeding import ResetSnapshot


class ResetResult(NamedTuple):
    """The result of a reset, with one row for each sub-environment that was reset.

    Attributes:
        obs: The encoded initial observations, of shape [rows, obs_size]. None means that the reset
            is deferred: the next step of these sub-environments is a reset step, which ignores
            the action, is not a transition, and returns the initial observation as `next_obs`.
        snapshots: A snapshot for each row, from which `VecEnv.reset` can start the same episode
            again. It is empty if the vector environment can't repeat a reset.
    """

    obs: np.ndarray | None
    snapshots: Sequence[ResetSnapshot] = ()


class StepResult(NamedTuple):
    """The result of a step, with one row for each sub-environment that was stepped.

    Attributes:
        next_obs: The encoded observations, of shape [rows, obs_size]. Where an episode ended, this
            is its final observation, never the first of the next episode. If the environment gave
            no final observation, it is the previous one, which is the nearest to bootstrap from.
        reward: The float64 rewards, of shape [rows].
        terminated: Whether each episode reached a terminal state.
        truncated: Whether the environment truncated each episode.
        info: A float64 array of shape [rows] for each scalar in `info`, with nested keys joined by
            dots. NaN marks a row that has no finite value for the key, or whose `info` wasn't read.
    """

    next_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, np.ndarray]

    def get_row_info(self, row: int) -> dict[str, float]:
        """Return the scalars that `info` has for one row."""
        values = {key: array.item(row) for key, array in self.info.items()}
        return {key: value for key, value in values.items() if not math.isnan(value)}


class EnvHooks(Protocol):
    """Access to actions and observations in the environment's own types, outside the codec."""

    def on_action(self, index: int, action: Any) -> Any:
        """Return the object that sub-environment `index` receives for the decoded `action`."""

    def on_observation(self, index: int, obs: Any, encoded_obs: np.ndarray) -> None:
        """Receive the object that sub-environment `index` returned, which it may modify later."""


class VecEnv(Protocol):
    """A batch of sub-environments that takes and returns arrays in a `SpaceCodec`'s encoding.

    There is no autoreset. The caller begins with `start_episodes`, and calls `reset` for each
    sub-environment whose episode has ended before it steps that sub-environment again. It may also
    reset one in mid-episode, provided that the implementation doesn't defer resets.

    An implementation validates the types and shapes of what the environment returns, and raises
    `AcriticError` if they are wrong. The caller checks that the values are finite. Returned arrays
    share no memory with the environment, and neither side modifies them afterwards.

    Attributes:
        env_count: The number of sub-environments.
    """

    env_count: int

    def start_episodes(
        self, seeds: Sequence[int | None], hooks: EnvHooks | None = None, /
    ) -> ResetResult:
        """Reset the first `len(seeds)` sub-environments immediately, whatever their state.

        The others may be reset too, so their episodes can't be continued.

        Args:
            seeds: The seed of each sub-environment. None continues its random sequence.
            hooks: Receives the initial observations. It needs sub-environments in this process.

        Returns:
            The initial observations, which are never deferred.
        """

    def reset(
        self, indices: Sequence[int], seeds: Sequence[int | ResetSnapshot | None], /
    ) -> ResetResult:
        """Start new episodes in the sub-environments `indices`, and leave the others unchanged.

        Args:
            indices: The sub-environments to reset, in ascending order.
            seeds: For each of `indices`, a seed, None, or a snapshot from an earlier `ResetResult`,
                which repeats that reset. An environment that resets itself ignores them.

        Returns:
            A row for each of `indices`.
        """

    def step(
        self,
        actions: np.ndarray,
        indices: Sequence[int] | None = None,
        with_info: bool = False,
        hooks: EnvHooks | None = None,
        /,
    ) -> StepResult:
        """Decode `actions`, and take one step.

        Args:
            actions: The encoded actions, with one row for each of `indices`.
            indices: The sub-environments to step, in ascending order; by default all. If the
                sub-environments can only step together, the others receive arbitrary valid actions,
                so their episodes can't be continued.
            with_info: Whether to read `info` in every row, and not only where an episode ended.
            hooks: Replaces the decoded actions and receives the next observations. It needs
                sub-environments in this process.

        Returns:
            A row for each of `indices`.
        """

    def call(self, name: str, args: tuple, kwargs: dict[str, Any], /) -> list[Any]:
        """Call the method `name` of every sub-environment, and return the results in order.

        A natively vectorised environment is called once, and the list has one result.

        Raises:
            AcriticError: If the environment has no such method.
        """

    def close(self) -> None:
        """Close the environments and processes that acritic created. The user's own stay open."""


def stack_infos(infos: Mapping[int, Mapping[str, float]], row_count: int) -> dict[str, np.ndarray]:
    """Return `StepResult.info` for `infos`, which maps some of the rows to their scalars."""
    columns: dict[str, list[float]] = collections.defaultdict(lambda: [math.nan] * row_count)
    for row, scalars in infos.items():
        for key, value in scalars.items():
            columns[key][row] = value
    return {key: np.array(column) for key, column in columns.items()}


def merge_step_results(
    parts: Iterable[tuple[Any, StepResult]], default_obs: np.ndarray
) -> StepResult:
    """Combine the results of some sub-environments into a result with more rows.

    Args:
        parts: Pairs of row indices in the merged result, and the result to write to those rows.
        default_obs: The `next_obs` of the rows that no part has, which get a reward of 0 and no
            flags. It has the shape of the merged `next_obs`.
    """
    row_count = len(default_obs)
    merged = StepResult(
        next_obs=default_obs.copy(),
        reward=np.zeros(row_count),
        terminated=np.zeros(row_count, bool),
        truncated=np.zeros(row_count, bool),
        info={},
    )
    for rows, part in parts:
        merged.next_obs[rows] = part.next_obs
        merged.reward[rows] = part.reward
        merged.terminated[rows] = part.terminated
        merged.truncated[rows] = part.truncated
        for key, values in part.info.items():
            merged.info.setdefault(key, np.full(row_count, np.nan))[rows] = values
    return merged
