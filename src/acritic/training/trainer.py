"""The training loop: run the engine in slices, and log, evaluate and save between them."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator, Set
from typing import Any

from acritic.buffers.replay_buffer import HindsightMonitor
from acritic.engines.finite_checks import DivergenceError, NonFiniteError, create_divergence_error
from acritic.engines.multi_seed.scheduler import get_active_run_count
from acritic.errors import AcriticError
from acritic.policy.policy import Policy
from acritic.runs.metrics import MetricsRow
from acritic.runs.progress import Display, ProgressStatus, SpeedEstimator
from acritic.storage.files import WriteError
from acritic.training import finalisation, messages
from acritic.training.history import TrainingHistory
from acritic.training.options import LEARNING_RATE_SETTINGS
from acritic.training.policy_selection import FinalScores
from acritic.training.prepared_run import PreparedRun
from acritic.training.result import Interrupted, Report, Run, create_unscored_result
from acritic.training.run_writer import RunWriter
from acritic.training.schedule import TrainingSchedule
from acritic.training.setup import TrainingRuntime, is_finite_tree
from acritic.training.signals import defer_signals
from acritic.training.watchdog import EnvCallTimeout

Callback = Callable[[Report], object]

MAX_CHECKPOINT_TIME_FRACTION = 0.02


class Trainer:
    """Trains one run, with any engine.

    Args:
        prepared_run: The run.
        runtime: Its engine, evaluator and watchdog.
        writer: Writes the run directory. None if the run isn't saved.
        display: Shows progress and messages.
        callback: Called with a `Report` for each logged row.
    """

    def __init__(
        self,
        prepared_run: PreparedRun,
        runtime: TrainingRuntime,
        writer: RunWriter | None,
        display: Display,
        callback: Callback | None,
    ) -> None:
        self.prepared_run = prepared_run
        self.config = prepared_run.config
        self.engine, self.evaluator, self.watchdog = runtime
        self.writer = writer
        self.display = display
        self.callback = callback
        self.history = TrainingHistory(
            next_evaluation=self.evaluator.get_next_evaluation_step(0, None),
            is_warm_started=bool(prepared_run.initial_policy or prepared_run.dataset),
        )
        self.schedule = TrainingSchedule(prepared_run, self.engine, self.history)
        self.status = "finished"  # until something stops the run early
        self._path = writer.path if writer else None
        self._code_key = object()  # lets all policies of the run share compiled functions
        self._has_evaluated = False  # in this process
        self._last_finite_policy: Policy
        self._hindsight_monitor = HindsightMonitor(display.show_warning)
        self._postpone_evaluation()

    def restore_checkpoint(self, overridden_names: Set[str]) -> None:
        """Continue from the run directory's checkpoint.

        Args:
            overridden_names: The options and settings that the user passed to `resume`.
        """
        assert self.writer
        has_new_learning_rates = not overridden_names.isdisjoint(LEARNING_RATE_SETTINGS)
        self.history = self.writer.restore_checkpoint(
            self.engine, self._get_policy(), has_new_learning_rates
        )
        self.schedule.restore_state(self.history, overridden_names)
        self.display.show_message(f"Resuming from step {self.engine.step:,}.")
        if self.history.has_called_envs:
            self._run_callback()  # repeats its calls on the newly built environments
        if self.schedule.has_remaining_steps and (reset_count := self.engine.restore_episodes()):
            self.display.show_warning(messages.format_episode_restart_warning(reset_count))
        if has_new_learning_rates:
            self._save_checkpoint()

    def train(self) -> Run:
        """Train until the budget is used or the run is stopped, and then score and save it.

        Any other exception propagates, with the result so far as its `run` where possible.

        Raises:
            Interrupted: After SIGINT, once the run is saved.
            SystemExit: After SIGTERM, once the run is saved.
        """
        with (
            defer_signals(self.watchdog.consume_own_signal) as signals,
            contextlib.closing(self.display),
            self.watchdog.monitor_calls(
                self._should_stop, self._save_during_hang, self.display.show_warning
            ),
        ):
            try:
                with self._handle_env_timeout(signals):
                    self._run_loop(signals)
                self._save_checkpoint()
                run, history = self._finalise_run(signals)
                if self.writer:
                    self.writer.save_run(run, history.rows)
            except BaseException as error:
                self._handle_failure(error)
                raise
        self.display.show_summary(messages.format_summary(run, history, self.prepared_run))
        if signal.SIGTERM in signals:
            raise SystemExit(128 + signal.SIGTERM)
        if signals:
            raise Interrupted(run)
        return run

    # The loop

    def _run_loop(self, signals: list[int]) -> None:
        engine, schedule = self.engine, self.schedule
        if self.writer:
            self.writer.write_result(None)
            self.writer.replace_rows(self.history.rows)
        next_checkpoint_time = self._save_checkpoint()
        speed_estimator = SpeedEstimator()
        transient_steps = self._list_transient_steps()
        while schedule.has_remaining_steps and self.status == "finished":
            start_step = engine.step
            start_time = time.perf_counter()
            had_evaluated = self._has_evaluated
            self._run_slice()
            if schedule.is_out_of_time and not self.config.options.has_time_budget:
                self._record_limit_reached("minutes")
            if (signals or self.display.is_stop_requested()) and schedule.has_remaining_steps:
                self.status = "interrupted"
            if time.perf_counter() > next_checkpoint_time:
                next_checkpoint_time = self._save_checkpoint()
            if any(start_step <= step < engine.step for step in transient_steps):
                speed_estimator.reset()
            elif had_evaluated == self._has_evaluated:  # the first evaluation also compiles
                speed_estimator.add(engine.step - start_step, time.perf_counter() - start_time)
            schedule.update_total_steps(speed_estimator.speed)
            self._show_progress(speed_estimator.speed)

    def _list_transient_steps(self) -> list[int]:
        """Return the steps up to which compilation or the warm-up makes the speed untypical."""
        first_step, rollout_size = self.engine.step, self.config.rollout_size
        compilation_steps = [
            first_step + (index + 1) * rollout_size - 1
            for index in range(self.engine.compiling_rollout_count)
        ]
        return [first_step, *compilation_steps, self.config.algorithm.experience.warmup]

    def _run_slice(self) -> None:
        """Train for a short time, and then log and evaluate if those are due."""
        engine, schedule = self.engine, self.schedule
        log_step, evaluation_step = schedule.next_log_step, schedule.next_evaluation_step
        if engine.step < evaluation_step:
            engine.run_slice(min(log_step, evaluation_step))
        elif not self._can_evaluate():
            engine.run_slice(log_step, stop_at_episode_end=True)
        is_evaluation_due = engine.step >= evaluation_step and self._can_evaluate()
        if engine.step >= log_step or is_evaluation_due:
            self._log_row(should_evaluate=is_evaluation_due or not schedule.has_remaining_steps)

    def _can_evaluate(self) -> bool:
        """Return whether evaluating now would leave the training episodes undisturbed."""
        return not self.config.evaluates_on_training_env or self.engine.is_between_episodes

    def _log_row(self, should_evaluate: bool) -> None:
        rows = self.history.rows
        # A resumed run may have logged this step already, and only its evaluation is missing.
        is_new_row = not rows or rows[-1]["step"] < self.engine.step
        if is_new_row:
            rows.append(self._read_metrics(clear=True))
        if self.prepared_run.env.codec.options.hindsight:
            self._hindsight_monitor.check_storage(self.engine.get_learner_state().storage)
        if should_evaluate and self.config.is_evaluated:
            self._evaluate_policy()
        self._postpone_evaluation()
        if self.writer and is_new_row:
            self.writer.append_row(rows[-1])
        elif self.writer:
            self.writer.replace_rows(rows)
        is_stop_requested = self._run_callback()
        if is_stop_requested and self.schedule.has_remaining_steps:
            self.status = "callback"

    def _read_metrics(self, clear: bool) -> MetricsRow:
        metrics = self.engine.get_metrics(clear)
        seconds = round(self.schedule.elapsed_seconds, 3)
        return {"step": self.engine.step, "seconds": seconds} | metrics

    def _show_progress(self, steps_per_second: float) -> None:
        total_steps = self.schedule.total_steps
        status = ProgressStatus(
            min(self.engine.step, total_steps),
            total_steps,
            steps_per_second,
            self.history.get_latest("return"),
            self.history.get_latest("eval_return"),
        )
        self.display.update(status)

    def _get_policy(self) -> Policy:
        """Return the current policy, or raise `DivergenceError` if its weights aren't finite."""
        state = self.engine.get_learner_state()
        origin = self.prepared_run.policy_metadata | {
            "step": self.engine.step,
            "is_trained": bool(state.updates) or self.history.is_warm_started,
        }
        codec = self.prepared_run.env.codec
        policy = Policy(state.get_policy_params(), codec, origin, self._code_key)
        if not is_finite_tree(policy.weights):
            raise create_divergence_error(state.get_metrics())
        self._last_finite_policy = policy
        return policy

    # Evaluation and callbacks

    def _evaluate_policy(self) -> None:
        evaluation = self.evaluator.evaluate_and_record(
            self._get_policy(), self.history, is_last=not self.schedule.has_remaining_steps
        )
        self._has_evaluated = True
        self.history.next_evaluation = self.evaluator.get_next_evaluation_step(
            self.engine.step, evaluation
        )
        excess_cost = evaluation.compute_excess_cost(self.config.algorithm.cost_limit)
        if evaluation.mean >= self.schedule.get_limit("stop_at") and not excess_cost:
            self._record_limit_reached("stop_at")

    def _postpone_evaluation(self) -> None:
        """Delay the next evaluation until it fits within `eval_share`."""
        earliest_step = self.evaluator.get_earliest_affordable_step(self.history)
        self.history.next_evaluation = max(self.history.next_evaluation, earliest_step)

    def _run_callback(self) -> bool:
        """Call the callback with the last row, and return whether it requested a stop."""
        if not self.callback:
            return False
        row = dict(self.history.rows[-1])
        report = Report(self.engine.step, row, self._get_policy(), self._call_env_method)
        self.callback(report)
        return report.is_stop_requested

    def _call_env_method(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        results = self.engine.call_env_method(name, args, kwargs)
        self.history.has_called_envs = True
        return results + self.evaluator.call_env_method(name, args, kwargs)

    # Saving and stopping

    def _save_checkpoint(self) -> float:
        """Save the run, and return the `perf_counter` time at which the next save is due."""
        policy = self._get_policy()  # raises instead of saving a diverged run
        start_time = time.perf_counter()
        if self.writer:
            self.history.seconds = self.schedule.elapsed_seconds
            self.writer.save_checkpoint(self.engine, self.history)
            self.writer.save_policies(policy, self.history.best)
        now = time.perf_counter()
        if not (min_interval := self.config.options.checkpoint_seconds):
            return now
        # Runs that share one vmapped engine all wait for each other's saves.
        save_seconds = (now - start_time) * get_active_run_count()
        return now + max(min_interval, save_seconds / MAX_CHECKPOINT_TIME_FRACTION)

    def _save_during_hang(self) -> bool:
        """Save from the watchdog's thread, and return whether the run is on disk."""
        try:
            if self.status != "failed":  # a failed run has already saved its valid state
                self._save_checkpoint()
        except AcriticError:  # the training thread reports this error, if it continues
            return False
        return self.writer is not None

    def _record_limit_reached(self, name: str) -> None:
        self.history.limits_reached.append(name)
        if self.schedule.has_remaining_steps:
            self.status = name

    def _should_stop(self) -> bool:
        return (
            self.status in ("minutes", "failed")
            or self.schedule.is_out_of_time
            or self.display.is_stop_requested()
        )

    @contextlib.contextmanager
    def _handle_env_timeout(self, signals: list[int]) -> Iterator[None]:
        """Suppress `EnvCallTimeout`, and record why the watchdog stopped the run."""
        try:
            yield
        except EnvCallTimeout:
            if self.status == "finished" and self.schedule.is_out_of_time and not signals:
                self._record_limit_reached("minutes")
            if self.status not in ("minutes", "failed"):
                self.status = "interrupted"

    def _finalise_run(self, signals: list[int]) -> tuple[Run, TrainingHistory]:
        """Score the last policy, and return the result with the history that includes its scores.

        That history is a copy, so that a resumed run equals one that never stopped.
        """
        policy = self._get_policy()
        history = dataclasses.replace(self.history, rows=list(self.history.rows))
        if history.step < self.engine.step or not history.rows:
            history.rows.append(self._read_metrics(clear=False))
        scores = finalisation.score_final_policy(
            policy,
            history,
            self.evaluator,
            has_failed=self.status == "failed",
            timeout_handler=self._handle_env_timeout(signals),
        )
        return self._build_run(policy, history, scores), history

    def _build_run(
        self,
        policy: Policy,
        history: TrainingHistory,
        scores: FinalScores | None,
        has_diverged: bool = False,
    ) -> Run:
        return finalisation.build_run(
            self.prepared_run,
            policy,
            history,
            scores,
            status=self.status,
            seconds=self.schedule.elapsed_seconds,
            path=self._path,
            has_diverged=has_diverged,
        )

    def _handle_failure(self, error: BaseException) -> None:
        """Save the state that is still valid, and tell the user through `error` how to resume."""
        self.status = "failed"
        step = self.engine.step + self.engine.steps_in_flight
        # A second Ctrl-C can arrive in the middle of an update, so nothing is saved after it.
        if not isinstance(error, KeyboardInterrupt):
            is_saved = self._save_failed_run(error)
            if self.writer and not is_saved:
                seconds = self.schedule.elapsed_seconds
                result = create_unscored_result("failed", self.writer.saved_step, seconds)
                with contextlib.suppress(WriteError):
                    self.writer.write_result(result)
                    self.writer.draw_curve(self.history.rows)
        saved_step = self.writer.saved_step if self.writer else 0
        finalisation.annotate_error(error, self.prepared_run, step, self._path, saved_step)

    def _save_failed_run(self, error: BaseException) -> bool:
        """Attach the result so far to `error` as `run`, and return whether it was also written."""
        can_write = not isinstance(error, WriteError)
        with contextlib.suppress(AcriticError):  # `error` is the one to report
            if can_write and not isinstance(error, NonFiniteError):
                self._save_checkpoint()
            if isinstance(error, DivergenceError):
                history = self.history
                run = self._build_run(self._last_finite_policy, history, None, has_diverged=True)
            else:
                run, history = self._finalise_run(signals=[])
            error.run = run  # type: ignore[attr-defined]
            if self.writer and can_write:
                self.writer.save_run(run, history.rows)
                return True
        return False
