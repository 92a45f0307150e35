"""A vector environment's declared autoreset mode, and checks of it against what steps return."""

from collections import Counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorRewardWrapper

from acritic.envs.wrapper_utils import iter_layers
from acritic.errors import AcriticError

# A single episode end can be misleading, so each adds 1 to a check's score or subtracts 1.
# The check passes permanently at +DECISIVE_SCORE, and raises at -DECISIVE_SCORE.
DECISIVE_SCORE = 10
JUMP_RATIO = 3  # a change of observation this many times that of an adjacent step suggests a reset

DECLARE_MODE = (
    'Set metadata["autoreset_mode"] to its real gymnasium.vector.AutoresetMode: SAME_STEP if the '
    'step that ends an episode resets, with the last observations in info["final_obs"]; '
    "NEXT_STEP if the following step resets, with a reward of 0; DISABLED if only "
    "a call of reset with the option reset_mask does."
)
NOT_NEXT_STEP = (
    "The vector environment doesn't follow next-step autoreset, which it declares or defaults to: "
    "the step after an episode's end {}, so it was no reset. "
    f"{DECLARE_MODE}"
)
NOT_SAME_STEP = (
    'The vector environment gives info["final_obs"], as under same-step autoreset, but resets in '
    f"the step after an episode's end. {DECLARE_MODE}"
)
RESET_MASK_IGNORED = (
    "The vector environment's reset ignores its reset_mask option, and also resets the "
    f"sub-environments whose episodes haven't ended. {DECLARE_MODE}"
)
FINAL_OBS_OVERWRITTEN = (
    "The vector environment's final_obs is always the next episode's first observation, as when "
    "reset overwrites the array that step returned. Return copies, or use next-step autoreset "
    'and declare it in metadata["autoreset_mode"].'
)


def get_declared_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return the mode that the outermost wrapper or the environment declares, if any."""
    mode: Any = env.metadata.get("autoreset_mode")
    if mode == env.unwrapped.metadata.get("autoreset_mode"):  # no wrapper overrides it
        # Gymnasium 1.3 shares `metadata` between instances, so the attribute takes precedence.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or mode
    try:
        return None if mode is None else AutoresetMode(mode)
    except ValueError:
        raise AcriticError(
            f"The vector environment's autoreset_mode is {mode!r}. {DECLARE_MODE}"
        ) from None


class AutoresetChecker:
    """Raises AcriticError when the results of steps and resets contradict the mode in use.

    All observations are flat arrays of one sub-environment. A reset is recognised by the features
    that have had one value in every initial observation or, without such, by a large change.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.has_reward_wrapper = any(
            isinstance(each, VectorRewardWrapper) for each in iter_layers(env)
        )
        self.initial_obs: np.ndarray | None = None
        self.is_constant = np.zeros(0, bool)
        self.scores: Counter[str] = Counter()
        self.last_final_obs: np.ndarray | None = None

    def record_initial_obs(self, batch: np.ndarray) -> None:
        """Record the observations of a reset of all sub-environments."""
        if self.initial_obs is None:
            self.initial_obs = batch[0]
            self.is_constant = np.ones(len(batch[0]), bool)
        self.is_constant &= (batch == self.initial_obs).all(0)

    def check_next_step(self, sequence: list[np.ndarray], reward: float, has_ended: bool) -> None:
        """Check that the step after an episode's end was a reset.

        `sequence` has the observations before the last step, after it, and after the next step.
        `reward` and `has_ended` are the next step's.
        """
        if self.has_passed("step_result", "step_obs"):
            return
        previous, final, obs = sequence
        evidence = self._compare_steps(previous, final, obs)
        if has_ended:
            self._add_score("step_result", -1, NOT_NEXT_STEP.format("ended an episode again"))
        elif evidence > 0:
            self._add_score("step_result", 1)
        elif reward != 0 and not self.has_reward_wrapper:
            self._add_score("step_result", -1, NOT_NEXT_STEP.format(f"had a reward of {reward:g}"))

        # A recurring `final`, such as a goal, is no draw from a random initial distribution.
        is_fixed_start = self.is_constant.all()
        is_recurring = self.last_final_obs is not None and np.array_equal(
            final, self.last_final_obs
        )
        self.last_final_obs = final
        if not self._is_initial(final):
            self._add_score("step_obs", 2 * DECISIVE_SCORE)
        elif evidence < 0 and (is_fixed_start or not is_recurring):
            cause = "continued from an initial observation, which the last step had returned"
            self._add_score("step_obs", -1, NOT_NEXT_STEP.format(cause))
        elif not is_fixed_start:
            self._add_score("step_obs", 1)

    def check_same_step(self, sequence: list[np.ndarray]) -> None:
        """Check that the step after an episode's end was no reset. `sequence` is as above."""
        if not self.has_passed("same_step"):
            is_reset = self._compare_steps(*sequence) > 0
            self._add_score("same_step", -1 if is_reset else 1, NOT_SAME_STEP)

    def check_reset_mask(self, sequence: list[np.ndarray]) -> None:
        """Check that a sub-environment outside `reset_mask` was not reset.

        `sequence` has its observations before the last step, after it, and after the reset.
        """
        if not self.has_passed("reset_mask"):
            is_reset = self._compare_steps(*sequence) > 0
            self._add_score("reset_mask", -1 if is_reset else 1, RESET_MASK_IGNORED)

    def check_final_obs(self, sequence: list[np.ndarray], terminated: bool) -> None:
        """Check that `final_obs` isn't always the next episode's first observation.

        `sequence` has the observation before the last step, `final_obs`, and the step's own.
        """
        previous, final, obs = sequence
        if not np.array_equal(final, obs):
            self.scores["final_obs"] = self.scores["same_step"] = DECISIVE_SCORE
        elif not (terminated or np.array_equal(previous, final)):  # else it changes no target
            self._add_score("final_obs", -1, FINAL_OBS_OVERWRITTEN)

    def has_passed(self, *checks: str) -> bool:
        """Return whether all the named checks have passed permanently."""
        return all(self.scores[check] >= DECISIVE_SCORE for check in checks)

    def _add_score(self, check: str, change: int, message: str = "") -> None:
        if not self.has_passed(check):
            self.scores[check] += change
        if self.scores[check] <= -DECISIVE_SCORE and change < 0:
            raise AcriticError(message)

    def _is_initial(self, obs: np.ndarray) -> bool:
        return bool((obs == self.initial_obs)[self.is_constant].all())

    def _compare_steps(self, first: np.ndarray, second: np.ndarray, third: np.ndarray) -> int:
        """Return 1 if `third` looks like a reset's result, -1 if `second` does, and else 0."""
        if not all(map(self._is_initial, (first, second, third))):
            return self._is_initial(third) - self._is_initial(second)
        changes = np.abs(np.diff(np.array([first, second, third], float), axis=0)).sum(1)
        if changes[1] > JUMP_RATIO * changes[0]:
            return 1
        return -1 if changes[0] > JUMP_RATIO * changes[1] > 0 else 0
