"""When a run logs, evaluates and ends, in steps and in elapsed time."""

import bisect
import math
import time
from collections.abc import Set

from acritic.engines.base import Engine
from acritic.runs.metrics import compute_log_steps
from acritic.settings import AUTO
from acritic.training.budget import estimate_final_step
from acritic.training.history import TrainingHistory
from acritic.training.options import MAX_TOTAL_STEPS
from acritic.training.prepared_run import PreparedRun


class TrainingSchedule:
    """Tracks a run's total steps, its elapsed time and its `minutes` and `stop_at` limits.

    Args:
        prepared_run: The run.
        engine: Its engine, whose learning rate and exploration schedules follow the total steps.
        history: Its history, which holds the state that must survive a resume.
    """

    def __init__(self, prepared_run: PreparedRun, engine: Engine, history: TrainingHistory) -> None:
        self.config = config = prepared_run.config
        self.engine = engine
        self.history = history
        self.total_steps = config.total_steps
        self._start_time = prepared_run.start_time
        # The episodes of a vector environment never all end together, so it is never free.
        self._evaluates_only_at_end = (
            config.evaluates_on_training_env and prepared_run.env.is_vector
        )
        self._set_total_steps(config.total_steps)

    def restore_state(self, history: TrainingHistory, overridden_names: Set[str]) -> None:
        """Continue from a restored `history`.

        A limit that was reached no longer applies, unless it is among `overridden_names`.
        """
        self.history = history
        self._start_time -= history.seconds
        history.limits_reached = sorted(set(history.limits_reached) - overridden_names)
        has_new_time_limit = "minutes" in overridden_names
        if has_new_time_limit:
            history.time_limit_start = history.seconds
        if self.config.options.has_time_budget:
            if has_new_time_limit or not history.total_steps:
                self._set_total_steps(self.engine.step + self.config.total_steps)
            else:
                self._set_total_steps(history.total_steps)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The time until the `minutes` limit, which is infinite if none applies."""
        used_seconds = self.elapsed_seconds - self.history.time_limit_start
        return 60 * self.get_limit("minutes") - used_seconds

    @property
    def is_out_of_time(self) -> bool:
        return self.remaining_seconds <= 0

    @property
    def has_remaining_steps(self) -> bool:
        return self.engine.step < self.total_steps

    @property
    def next_log_step(self) -> int:
        return self._log_steps[bisect.bisect_right(self._log_steps, self.engine.step)]

    @property
    def next_evaluation_step(self) -> int:
        """`history.next_evaluation`, rounded up to a step at which the engine can stop."""
        due_step = self.history.next_evaluation
        if due_step >= self.total_steps or self._evaluates_only_at_end:
            return self.total_steps
        if self.config.options.eval_every == AUTO:
            return self._log_steps[bisect.bisect_left(self._log_steps, due_step)]
        return int(due_step + -due_step % self.config.algorithm.envs)

    def get_limit(self, name: str) -> float:
        """Return the option `name`, "minutes" or "stop_at", or infinity if it doesn't apply."""
        value = getattr(self.config.options, name)
        return math.inf if value is None or name in self.history.limits_reached else value

    def update_total_steps(self, steps_per_second: float) -> None:
        """Re-estimate the total steps, if the schedules are to end when `minutes` have passed.

        Args:
            steps_per_second: The measured speed, or 0 if it isn't known yet.
        """
        if not self.config.schedules_follow_time or self.get_limit("minutes") == math.inf:
            return
        step, rollout_size = self.engine.step, self.config.rollout_size
        seconds = self.remaining_seconds
        if seconds > 0 and not steps_per_second:  # keep going until the speed is known
            total_steps = max(self.total_steps, estimate_final_step(2 * step, 0, 0, rollout_size))
        else:
            total_steps = estimate_final_step(step, steps_per_second, seconds, rollout_size)
            if seconds <= 0:
                total_steps -= rollout_size  # end now, and not after the next rollout
        self._set_total_steps(max(total_steps, rollout_size))

    def _set_total_steps(self, total_steps: int) -> None:
        """End the engine's schedules at `total_steps`, and under a time budget the run too."""
        if self.config.options.has_time_budget:
            self.engine.set_total_steps(min(total_steps, MAX_TOTAL_STEPS))
            self.total_steps = self.history.total_steps = total_steps
        else:
            self.engine.set_total_steps(min(total_steps, self.total_steps))
        self._log_steps = compute_log_steps(self.total_steps, self.config.algorithm.envs)
