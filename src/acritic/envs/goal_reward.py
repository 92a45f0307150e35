"""An environment's `compute_reward`, as a function that the learner's compiled code can call.

The checks here need no environment step. `buffers/hindsight.py` compares the function with the
rewards of the transitions that a run collects.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import ObservationWrapper, RewardWrapper
from gymnasium.vector import AsyncVectorEnv, VectorObservationWrapper, VectorRewardWrapper
from jax import Array

from acritic.envs.isolation import IsolatedMethod
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.wrapper_utils import iter_layers, unwrap_env
from acritic.errors import AcriticError
from acritic.spaces.codec import GOAL_KEYS, SpaceCodec

REWARD_METHOD = "compute_reward"
CORRECT_REWARD_ADVICE = "Correct that method, or set hindsight to false"
# Gymnasium's wrappers that override `step` and return the inner goals and reward unchanged.
TRANSPARENT_WRAPPERS = frozenset(
    {
        "ActionWrapper",
        "DictInfoToList",
        "HumanRendering",
        "OrderEnforcing",
        "PassiveEnvChecker",
        "RecordEpisodeStatistics",
        "RecordVideo",
        "RenderCollection",
        "SyncVectorEnv",
        "TimeLimit",
        "VectorActionWrapper",
        "VectorWrapper",
        "Wrapper",
    }
)
TEST_GOAL_COUNT = 23  # a prime, so that a sum over the wrong axis is unlikely to have this shape
TEST_GOAL_SPAN = 200.0  # of a goal component without finite bounds


class HindsightUnavailableError(AcriticError):
    """Goals can't be relabelled, for the reason that the clause `cause` gives."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"hindsight can't be used: {cause}.")


class _EmptyInfo(dict):
    """An empty `info` that records lookups, since a default may differ from what `step` passed."""

    is_read = False

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def __missing__(self, key: Any) -> Any:
        self.is_read = True
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self.is_read = True
        return super().__contains__(key)


def _may_change_goals(wrapper: Any) -> bool:
    """Return whether `wrapper` could return other goals or rewards than the layer that it wraps."""
    if isinstance(wrapper, ObservationWrapper | VectorObservationWrapper):
        return type(wrapper).__name__ != "FilterObservation"
    step = type(wrapper).step
    is_transparent = step.__qualname__.partition(".")[0] in TRANSPARENT_WRAPPERS
    return not (step.__module__.startswith("gymnasium.") and is_transparent)


class GoalReward:
    """Maps `[..., size]` raw achieved and desired goals to rewards, with an empty `info`.

    The reward is NaN where `method` raises. `auto_rejection_cause` says why `hindsight="auto"`
    stays off, or is None. An explicit `hindsight=True` ignores it.

    Args:
        codec: The codec of the environment's spaces.
        method: `compute_reward(achieved_goal, desired_goal, info)`, or None if there is none.
        is_jax: Whether `method` can be traced. Otherwise it is called through a host callback.

    Raises:
        HindsightUnavailableError: If the observation has no goals, or `method` is None, raises or
            ignores one of its goal arguments.
    """

    def __init__(self, codec: SpaceCodec, method: Callable | None, is_jax: bool = False) -> None:
        if codec.goals is None:
            raise HindsightUnavailableError(
                f"the observation needs {' and '.join(GOAL_KEYS)}, of one shape and type"
            )
        if method is None:
            raise HindsightUnavailableError(
                f"the environment has no {REWARD_METHOD}(achieved_goal, desired_goal, info). "
                "Define that method, or set hindsight to false"
            )
        self.method = method if is_jax else IsolatedMethod(method)
        self.is_jax = is_jax
        self.leaf = next(leaf for leaf in codec.observations.leaves if leaf.path == GOAL_KEYS[:1])
        self.takes_batches = False
        self.achieved_indices = codec.goals.achieved
        self.origin: np.ndarray | None = None  # the test goals have none
        self.info = _EmptyInfo()
        achieved, desired = self._sample_test_goals(len(codec.goals.achieved))
        pairs = (achieved, desired), (achieved, achieved), (desired, desired), (achieved, desired)
        try:
            rewards, at_achieved, at_desired, repeated = self._evaluate_pairs(pairs)
        except Exception as error:
            cause = f"{REWARD_METHOD}, given an empty info, raised {type(error).__name__}: {error}"
            raise HindsightUnavailableError(f"{cause}. {CORRECT_REWARD_ADVICE}") from error
        self.auto_rejection_cause = self._find_impurity(
            np.array_equal(rewards, repeated, equal_nan=True)
        )
        if np.array_equal(rewards, at_achieved) or np.array_equal(rewards, at_desired):
            cause = (
                f"the result of {REWARD_METHOD} doesn't depend on both {' and '.join(GOAL_KEYS)}"
            )
            raise HindsightUnavailableError(
                f"{self.auto_rejection_cause or cause}. {CORRECT_REWARD_ADVICE}"
            )
        if not is_jax:
            self._detect_batch_support(pairs[:2], np.stack([rewards, at_achieved]))
        self.set_origins(codec.options.origins)

    @classmethod
    def from_resolved_env(cls, resolved_env: ResolvedEnv) -> "GoalReward":
        """Return the goal reward of the outermost layer that has `compute_reward`.

        Raises:
            HindsightUnavailableError: If the method is unusable, or a wrapper changes the rewards.
        """
        if resolved_env.jax_env is not None:
            return cls(
                resolved_env.codec, getattr(resolved_env.jax_env, REWARD_METHOD, None), is_jax=True
            )
        layers = list(iter_layers(resolved_env.env))
        for layer in layers:
            if isinstance(layer, RewardWrapper | VectorRewardWrapper):
                raise HindsightUnavailableError(
                    f"{type(layer).__name__} changes the rewards, and {REWARD_METHOD} doesn't. "
                    "Remove that wrapper, or set hindsight to false"
                )
        if isinstance(unwrap_env(resolved_env.env), AsyncVectorEnv):
            raise HindsightUnavailableError(
                f"{REWARD_METHOD} can't be called in an AsyncVectorEnv. Pass the class instead"
            )
        wrappers = list(
            itertools.takewhile(lambda layer: not hasattr(layer, REWARD_METHOD), layers)
        )
        owner = layers[len(wrappers)] if len(wrappers) < len(layers) else None
        reward = cls(resolved_env.codec, getattr(owner, REWARD_METHOD, None))
        if names := [type(layer).__name__ for layer in wrappers if _may_change_goals(layer)]:
            reward.auto_rejection_cause = f"{names[0]} may change the goals or the rewards"
        return reward

    def set_origins(self, origins: list[float] | None) -> None:
        """Record the observation's `origins`, which have been subtracted from the raw goals."""
        self.origin = np.array(origins)[self.achieved_indices] if origins else None

    def check_auto_hindsight(self) -> "GoalReward":
        """Return this object, or raise `HindsightUnavailableError` if auto hindsight is unsafe."""
        if self.auto_rejection_cause:
            raise HindsightUnavailableError(
                f"{self.auto_rejection_cause}. If that does no harm, set hindsight to true"
            )
        return self

    def __call__(self, achieved: Array, desired: Array) -> Array:
        """Return the `[...]` float32 rewards of `[..., size]` raw goals."""
        goals = [goal.reshape(-1, goal.shape[-1]) for goal in (achieved, desired)]
        if self.is_jax:
            return self._call_traced(*goals).reshape(achieved.shape[:-1])
        result_type = jax.ShapeDtypeStruct(goals[0].shape[:1], np.float32)
        return jax.pure_callback(self._call_or_nan, result_type, *goals).reshape(
            achieved.shape[:-1]
        )

    def _sample_test_goals(self, size: int) -> np.ndarray:
        """Return `[2, TEST_GOAL_COUNT, size]` goals that cover the goal space."""
        generator = np.random.default_rng(0)
        shape = (2, TEST_GOAL_COUNT, size)
        if self.leaf.counts is not None:
            return generator.integers(self.leaf.counts, size=shape).astype(np.float32)
        space = self.leaf.space
        low, high = (
            np.ravel(getattr(space, name, default)).astype(float)
            for name, default in (("low", 0), ("high", 1))
        )
        low = np.where(low > -1e9, low, np.minimum(high - TEST_GOAL_SPAN, -TEST_GOAL_SPAN / 2))
        high = np.where(high < 1e9, high, low + TEST_GOAL_SPAN)
        return generator.uniform(low, high, shape)

    def _evaluate_pairs(self, pairs: tuple) -> np.ndarray:
        """Return the rewards of each `(achieved, desired)` pair of test goal arrays."""
        if self.is_jax:
            return np.reshape(self._call_traced(*np.concatenate(pairs, axis=1)), (len(pairs), -1))
        with np.errstate(all="ignore"):
            return np.stack([self._call_on_host(*pair) for pair in pairs])

    def _find_impurity(self, is_repeatable: bool) -> str | None:
        if not is_repeatable:
            return f"{REWARD_METHOD} gives different rewards for the same goals"
        if isinstance(self.method, IsolatedMethod) and (
            name := self.method.find_modified_attribute()
        ):
            return f"{REWARD_METHOD} modifies the attribute {name}"
        return (
            f"{REWARD_METHOD} reads its info, which would be empty" if self.info.is_read else None
        )

    def _detect_batch_support(self, pairs: tuple, expected: np.ndarray) -> None:
        """Set `takes_batches` if batches reproduce the `expected` rewards of single goals."""
        goals = np.concatenate(pairs, axis=1)[:, 1:]  # distinct and equal goals in one batch
        self.takes_batches = True
        try:
            [actual] = self._evaluate_pairs((goals,))
            self.takes_batches = np.allclose(actual, expected.ravel()[1:], equal_nan=True)
        except Exception:
            self.takes_batches = False

    def _decode_goals(self, raw: Any) -> Any:
        values = raw + (0 if self.leaf.starts is None else self.leaf.starts)
        if self.origin is not None:
            values = values + self.origin
        if not np.issubdtype(self.leaf.space.dtype, np.floating):
            values = values.round()
        return values.reshape(len(values), *self.leaf.space.shape)

    def _call_traced(self, *goals: Array) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(self.leaf.space.dtype)
        arguments = (self._decode_goals(goal).astype(dtype) for goal in goals)
        return jax.vmap(lambda *pair: jnp.float32(self.method(*pair, self.info)).reshape(()))(
            *arguments
        )

    def _call_on_host(self, *goals: Any) -> np.ndarray:
        dtype = self.leaf.space.dtype
        arguments = [self._decode_goals(np.asarray(goal)).astype(dtype) for goal in goals]
        if self.takes_batches:
            rewards = self.method(*arguments, np.full(len(arguments[0]), self.info))
        else:
            rewards = [self.method(*pair, self.info) for pair in zip(*arguments, strict=True)]
        return np.asarray(rewards, np.float32).reshape(len(arguments[0]))

    def _call_or_nan(self, *goals: Any) -> np.ndarray:
        try:
            return self._call_on_host(*goals)
        except Exception:
            return np.full(len(goals[0]), np.nan, np.float32)
