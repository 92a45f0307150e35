"""Hindsight experience replay (Andrychowicz et al. 2017), verified on the real transitions.

The goal reward is the value of the environment's `compute_reward` for an achieved and a desired
goal. Relabelling is correct only if it explains the real rewards, so each one is checked.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.preprocessing.features import get_raw_columns, unpack_observation
from acritic.spaces.spec import Spec
from acritic.transition import Transition

RELABEL_FRACTION = 0.8  # The fraction of samples that get a new goal.
CANDIDATE_COUNT = 8  # The number of candidates from which each sample is chosen.
TRIVIAL_GOAL_WEIGHT = 0.1  # The relative weight of a candidate that starts at its new goal.
# How far a real reward may lie above and below the goal reward, as fractions of `reward_range`.
MAX_BONUS_FRACTION = 0.01
MAX_COST_FRACTION = 0.1
GOAL_ROUNDING = 1e-6  # A bound on the relative error of a goal that is stored as float32.
MIN_SUCCESS_COUNT = 3  # The terminations that must exceed every non-terminal step's goal reward.
LOWEST_REWARD = np.float32(-3e38)

GoalRewardFn = Callable[[Array, Array], Array]
"""Computes the goal reward for raw achieved and desired goals of shape `[..., size]`."""


class HindsightState(NamedTuple):
    """What the real transitions have shown about the goal reward and about termination.

    Attributes:
        is_explicit: Whether the user set `hindsight=True`, which a mismatch doesn't override.
        has_mismatch: Whether any real reward has differed from its goal reward.
        mismatch: The real reward and the goal reward of the first mismatch.
        reward_range: The largest difference between a goal reward and the reward at the goal.
        max_ongoing: The highest goal reward of a non-terminal step.
        min_ongoing: The lowest goal reward of a non-terminal step.
        top_terminal: The `MIN_SUCCESS_COUNT` highest goal rewards of terminal steps.
        max_failure: The highest goal reward of a terminal step that didn't exceed `max_ongoing`.
    """

    is_explicit: Array
    has_mismatch: Array
    mismatch: Array
    reward_range: Array
    max_ongoing: Array
    min_ongoing: Array
    top_terminal: Array
    max_failure: Array

    @property
    def is_active(self) -> Array:
        """Whether samples are relabelled."""
        return self.is_explicit | ~self.has_mismatch

    def is_success(self, goal_reward: Array) -> Array:
        """Return whether a step with this `goal_reward` terminates by reaching its goal."""
        return (self.top_terminal.min() > self.max_ongoing) & (goal_reward > self.max_ongoing)

    def describe_mismatch(self) -> str | None:
        """Return the warning for the user, or None while every real reward has matched."""
        if not self.has_mismatch:
            return None
        actual, computed = np.asarray(self.mismatch)
        if np.isfinite(computed):
            cause = f"a step's reward was {actual:.6g}, where compute_reward gives {computed:.6g}"
            advice = " If the difference doesn't depend on the goal, set hindsight to true."
        else:
            cause = "compute_reward raised an exception or gave no finite reward for a step's goals"
            advice = ""
        if self.is_explicit:
            return f"hindsight stays on as requested, but its rewards may be wrong: {cause}."
        return f"hindsight is now off: {cause}.{advice}"


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Relabels replayed transitions with goals that were achieved later in their episode.

    Attributes:
        spec: The environment's spec, whose `goals` locate the goals in an observation.
        reward_fn: The environment's `compute_reward`, in a form that JAX can trace.
        is_explicit: Whether the user set `hindsight=True`.
    """

    spec: Spec
    reward_fn: GoalRewardFn
    is_explicit: bool = False

    def create_state(self) -> HindsightState:
        """Return the state before any real transition."""
        return HindsightState(
            is_explicit=jnp.array(self.is_explicit),
            has_mismatch=jnp.array(False),
            mismatch=jnp.zeros(2, jnp.float32),
            reward_range=jnp.float32(0),
            max_ongoing=jnp.float32(LOWEST_REWARD),
            min_ongoing=jnp.float32(-LOWEST_REWARD),
            top_terminal=jnp.full(MIN_SUCCESS_COUNT, LOWEST_REWARD),
            max_failure=jnp.float32(LOWEST_REWARD),
        )

    def update_state(self, state: HindsightState, rollout: Transition) -> HindsightState:
        """Return `state` updated from the real transitions in `rollout`."""
        achieved, desired = self._get_goals(rollout.next_obs)
        # At a sparse reward's threshold, rounding the goals to float32 can change the reward.
        error = GOAL_ROUNDING * jnp.maximum(abs(achieved), abs(desired))
        error *= jnp.sign(desired - achieved)
        rewards = self._compute_rewards(
            state,
            jnp.stack([achieved, achieved + error, achieved - error, achieved]),
            jnp.stack([desired, desired, desired, achieved]),
        )
        candidates = rewards[:3]
        reward_at_goal = rewards[3]
        closest = jnp.argmin(abs(candidates - rollout.reward), axis=0, keepdims=True)
        goal_reward = jnp.take_along_axis(candidates, closest, axis=0)[0]
        state = _check_rewards(state, rollout, goal_reward, reward_at_goal)
        return _record_terminations(state, rollout.terminated, goal_reward, reward_at_goal)

    def choose_candidates(
        self, state: HindsightState, obs: Array, future_obs: Array, key: Array
    ) -> Array:
        """Choose one candidate for each sample, preferring those that start away from the goal.

        Until a robot moves its object, nearly every new goal is achieved by doing nothing, and
        gives no learning signal. A few such samples remain, since a goal must also be maintained.

        Args:
            state: The current hindsight state.
            obs: Raw observations, with leading axes `[candidates, samples]`.
            future_obs: For each of `obs`, the observation whose achieved goal is the new goal.
            key: A random key.

        Returns:
            The index of each sample's candidate.
        """
        start, _ = self._get_goals(obs)
        new_goal, _ = self._get_goals(future_obs)
        # The extra last row gives the reward for being exactly at a goal.
        rewards = self._compute_rewards(
            state, jnp.concatenate([start, new_goal[:1]]), jnp.concatenate([new_goal, new_goal[:1]])
        )
        weights = jnp.where(rewards[:-1] >= rewards[-1], TRIVIAL_GOAL_WEIGHT, 1)
        return jax.random.categorical(key, jnp.log(weights), axis=0)

    def relabel_steps(
        self, state: HindsightState, steps: Transition, future_obs: Array, key: Array
    ) -> Transition:
        """Replace the goal, the reward and the termination flag in most samples.

        Args:
            state: The current hindsight state.
            steps: Each sample's consecutive raw transitions, with leading axes `[n_step, ...]`.
            future_obs: For each sample, the observation whose achieved goal is the new goal.
            key: The random key that chooses `RELABEL_FRACTION` of the samples.

        Returns:
            `steps`, with the chosen samples relabelled.
        """
        achieved, old_goal = self._get_goals(steps.next_obs)
        new_goal = jnp.broadcast_to(self._get_goals(future_obs)[0], old_goal.shape)
        old_reward, new_reward = self._compute_rewards(
            state, jnp.stack([achieved, achieved]), jnp.stack([old_goal, new_goal])
        )
        has_failed = steps.terminated & ~state.is_success(old_reward)
        # If every failure was further from its goal than any other step, the goal may cause it.
        has_unknown_outcome = has_failed & (state.max_failure < state.min_ongoing)
        is_valid = jnp.isfinite(new_reward - old_reward) & ~has_unknown_outcome
        is_chosen = jax.random.bernoulli(key, RELABEL_FRACTION, future_obs.shape[:-1])
        is_chosen &= state.is_active & is_valid.all(axis=0)

        assert self.spec.goals
        achieved_columns = get_raw_columns(self.spec, self.spec.goals.achieved)
        desired_columns = get_raw_columns(self.spec, self.spec.goals.desired)

        def replace_goal(obs: Array) -> Array:
            goal = jnp.where(
                is_chosen[..., None], future_obs[..., achieved_columns], obs[..., desired_columns]
            )
            return obs.at[..., desired_columns].set(goal)

        # Only the goal-dependent terms change. An action cost, a crash penalty and a crash remain.
        terminated = has_failed | state.is_success(new_reward)
        return steps._replace(
            obs=replace_goal(steps.obs),
            next_obs=replace_goal(steps.next_obs),
            reward=jnp.where(is_chosen, steps.reward - old_reward + new_reward, steps.reward),
            terminated=jnp.where(is_chosen, terminated, steps.terminated),
        )

    def _compute_rewards(self, state: HindsightState, achieved: Array, desired: Array) -> Array:
        """Return the goal rewards, or zeros without calling `reward_fn` if hindsight is off."""

        def get_zeros(goals: Array, _: Array) -> Array:
            return jnp.zeros(goals.shape[:-1], jnp.float32)

        return jax.lax.cond(state.is_active, self.reward_fn, get_zeros, achieved, desired)

    def _get_goals(self, raw_obs: Array) -> list[Array]:
        """Return the achieved and the desired goals in `raw_obs`."""
        components = unpack_observation(self.spec, raw_obs).components
        return [components[..., goal.start : goal.stop] for goal in self.spec.goals or ()]


def _check_rewards(
    state: HindsightState, rollout: Transition, goal_reward: Array, reward_at_goal: Array
) -> HindsightState:
    """Record the first step whose reward isn't `goal_reward` less a small cost or a crash penalty.

    Any other difference may depend on the goal, and would then be wrong for a new goal.
    """
    shortfall = reward_at_goal - goal_reward
    is_finite = jnp.isfinite(shortfall)
    reward_range = abs(shortfall).max(where=is_finite, initial=state.reward_range)
    difference = rollout.reward - goal_reward
    rounding = GOAL_ROUNDING * (abs(goal_reward) + reward_range)
    is_crash = rollout.terminated & (shortfall > 0)
    is_match = is_finite & (difference <= MAX_BONUS_FRACTION * reward_range + rounding)
    is_match &= is_crash | (-difference <= MAX_COST_FRACTION * reward_range + rounding)
    rewards = jnp.stack([rollout.reward, jnp.where(is_finite, goal_reward, jnp.nan)])
    mismatch = rewards.reshape(2, -1)[:, jnp.argmin(is_match)]
    return state._replace(
        has_mismatch=state.has_mismatch | ~is_match.all(),
        mismatch=jnp.where(state.has_mismatch | is_match.all(), state.mismatch, mismatch),
        reward_range=reward_range,
    )


def _record_terminations(
    state: HindsightState, terminated: Array, goal_reward: Array, reward_at_goal: Array
) -> HindsightState:
    """Update the extreme goal rewards from which `is_success` infers why episodes terminate."""
    is_finite = jnp.isfinite(goal_reward)
    is_ongoing = is_finite & ~terminated
    is_terminal = is_finite & terminated
    max_ongoing = goal_reward.max(where=is_ongoing, initial=state.max_ongoing)
    is_failure = is_terminal & (goal_reward <= max_ongoing)
    # A crash may happen to be nearer the goal than any other step, but rarely exactly at it. So one
    # exact success counts as `MIN_SUCCESS_COUNT` successes.
    is_exact_success = is_terminal & (goal_reward >= reward_at_goal)
    exact_success_reward = goal_reward.max(where=is_exact_success, initial=LOWEST_REWARD)
    terminal_rewards = [
        state.top_terminal,
        jnp.where(is_terminal, goal_reward, LOWEST_REWARD).ravel(),
        jnp.full(MIN_SUCCESS_COUNT, exact_success_reward),
    ]
    return state._replace(
        max_ongoing=max_ongoing,
        min_ongoing=goal_reward.min(where=is_ongoing, initial=state.min_ongoing),
        top_terminal=jax.lax.top_k(jnp.concatenate(terminal_rewards), MIN_SUCCESS_COUNT)[0],
        max_failure=goal_reward.max(where=is_failure, initial=state.max_failure),
    )
