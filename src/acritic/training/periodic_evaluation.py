"""Evaluation during a run: how often, on how many episodes, and within what step budget."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from acritic.envs.probing.episode_runner import run_reference_episode
from acritic.policy.evaluation.config import ActionMode, EvaluationConfig
from acritic.policy.evaluation.evaluator import (
    ENDLESS_EPISODE_STEPS,
    MAX_EPISODE_STEPS,
    EpisodeEvaluator,
)
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.settings import AUTO
from acritic.training.config import RunConfig
from acritic.training.demonstrations import (
    EVALUATION_STEP_BOUNDS,
    get_default_step_budget,
    get_evaluation_seed,
)
from acritic.training.history import TrainingHistory
from acritic.training.options import MAX_TOTAL_STEPS
from acritic.training.prepared_run import PreparedRun

# If episodes come in a fixed order, a few would cover only its start, so the final score has more.
MAX_SEQUENTIAL_EPISODES = 1000
# The bounds on the length of the episode that compares the training and evaluation instances.
REFERENCE_EPISODE_STEP_BOUNDS = (4, 200)
# The last policy gets this fraction of the remaining steps. The rest can retest the best policy.
FINAL_EVALUATION_FRACTION = 0.6


class PeriodicEvaluator:
    """Evaluates a run's policies on fixed seeds that training doesn't use.

    All state that it accumulates is kept in the `TrainingHistory`, and nothing depends on the
    elapsed time, so runs are reproducible.

    Args:
        prepared_run: The run.
        episode_evaluator: Runs the evaluation episodes.
        training_env_evaluator: Runs episodes on the training instance. It is given if stepping
            may change that instance, as in a curriculum.

    Attributes:
        has_step_limit: Whether `eval_share` limits the evaluation steps.
        can_build_envs: Whether evaluation has a factory, so that extra episodes are harmless.
        needs_separate_final_evaluation: Whether `evaluate_final` differs from a periodic one.
    """

    def __init__(
        self,
        prepared_run: PreparedRun,
        episode_evaluator: EpisodeEvaluator,
        training_env_evaluator: EpisodeEvaluator | None = None,
    ) -> None:
        self.prepared_run = prepared_run
        self.config = config = prepared_run.config
        self.options = options = config.options
        self.episode_evaluator = episode_evaluator
        self._training_env_evaluator = training_env_evaluator
        env = episode_evaluator.resolved_env

        self.has_step_limit = options.has_evaluation_step_limit
        self.can_build_envs = env.factory is not None
        self._step_fraction = float(options.eval_share or 0) if self.has_step_limit else math.inf
        self._has_ordered_episodes = (
            env.properties.has_ordered_episodes and options.eval_share is not None
        )
        self.needs_separate_final_evaluation = (
            config.evaluates_on_jax_port or self._has_ordered_episodes
        )
        # Steps may be slow, so by default a short run doesn't wait long for an episode to end.
        is_long_run = config.total_steps >= EVALUATION_STEP_BOUNDS[0] and not self.has_step_limit
        self._waits_for_long_episodes = self.can_build_envs and (
            is_long_run or options.eval_share is None
        )
        self._reference_episode_steps = int(
            np.clip(config.total_steps // 50, *REFERENCE_EPISODE_STEP_BOUNDS)
        )
        self._step_ratio = _choose_step_ratio(config)

    def get_next_evaluation_step(self, step: int, last_evaluation: Evaluation | None) -> float:
        """Return the step from which another evaluation is due, after `last_evaluation`."""
        interval = self.options.eval_every
        if not interval or not self.config.is_evaluated or self.config.has_no_spare_instance:
            return MAX_TOTAL_STEPS
        if interval != AUTO:
            return (step // interval + 1) * interval
        if last_evaluation is None:
            return step + 1
        return step + 1 + int(self._estimate_cost(last_evaluation) / self._step_ratio)

    def _estimate_cost(self, evaluation: Evaluation) -> int:
        """Return the number of training steps that take as long to simulate as `evaluation`."""
        lengths = evaluation.lengths
        if self.config.saturates_gpu and self.episode_evaluator.resolved_env.jax_env is not None:
            # A GPU takes as long to step a few environments as to step all the training ones.
            return max(lengths.sum(), lengths.max() * self.config.algorithm.envs)
        return lengths.sum()

    def get_earliest_affordable_step(self, history: TrainingHistory) -> float:
        """Return the step from which another evaluation fits within half of `eval_share`."""
        if not self.has_step_limit or self.config.is_offline:
            return 0
        episode_length = self._estimate_episode_length(history)
        if not episode_length:  # the cost is unknown until an episode has ended
            return history.step + self.config.total_steps / 20
        steps = self._count_used_steps(history)
        steps += self._choose_episode_count(history) * episode_length
        return max(2 * steps / self._step_fraction, history.step + 1)

    def get_remaining_steps(self, history: TrainingHistory) -> float | None:
        """Return the evaluation steps that `eval_share` still allows, or None without a limit."""
        if not self.has_step_limit:
            return None
        return self._step_fraction * history.step - self._count_used_steps(history)

    def evaluate_and_record(
        self, policy: Policy, history: TrainingHistory, is_last: bool
    ) -> Evaluation:
        """Run a periodic evaluation of `policy`, and add it to the last row of `history`.

        The best policy is evaluated again if its stored score is no longer comparable.

        Args:
            policy: The current policy.
            history: The run's history.
            is_last: Whether training has ended, so that the remaining step budget can be used.
        """
        step_budget: float | None = None
        if is_last and (remaining_steps := self.get_remaining_steps(history)) is not None:
            step_budget = FINAL_EVALUATION_FRACTION * remaining_steps
        elif self.has_step_limit:
            episode_length = self._estimate_episode_length(history)
            step_budget = self._choose_episode_count(history) * episode_length
        on_jax_port = self.config.evaluates_on_jax_port
        cost_limit = self.config.algorithm.cost_limit

        evaluation = self._run_episodes(policy, history, step_budget, on_jax_port=on_jax_port)
        truncation_length = int(evaluation.lengths.max()) if evaluation.cut else None
        episode_limit = f"cut at {truncation_length}"  # checkpoints store this text
        if history.best and history.best_episode_limit != episode_limit:
            score = self._run_episodes(history.best, history, step_budget, on_jax_port=on_jax_port)
            history.best_return = score.mean
            history.best_excess = score.compute_excess_cost(cost_limit)
        history.best_episode_limit = episode_limit
        history.add_evaluation(policy, evaluation, cost_limit)
        if baseline := self.prepared_run.baseline:
            history.rows[-1]["baseline_return"] = baseline.periodic.mean
        return evaluation

    def get_last_valid_score(self, history: TrainingHistory) -> Evaluation | None:
        """Return the evaluation of the last row, unless there is none or it is out of date."""
        if "eval_return" in history.rows[-1] and history.best_episode_limit and history.last_score:
            return Evaluation.from_dict(history.last_score)
        return None

    def evaluate_final(
        self, policy: Policy, history: TrainingHistory, action_mode: ActionMode | None = None
    ) -> Evaluation:
        """Evaluate `policy` for the final score: never on a JAX port, and on more ordered episodes.

        `action_mode` defaults to the one that `eval_sample` selects.
        """
        return self._run_episodes(
            policy,
            history,
            self.get_remaining_steps(history),
            action_mode=action_mode,
            episode_count=MAX_SEQUENTIAL_EPISODES if self._has_ordered_episodes else None,
        )

    def evaluate_held_out(
        self,
        policy: Policy,
        history: TrainingHistory,
        action_mode: ActionMode | None = None,
        episode_count: int | None = None,
    ) -> Evaluation:
        """Evaluate `policy` on held-out seeds that were not used to select the best policy.

        `action_mode` and `episode_count` default to what the run's options specify.
        """
        return self._run_episodes(
            policy,
            history,
            self.get_remaining_steps(history),
            action_mode=action_mode,
            episode_count=MAX_SEQUENTIAL_EPISODES if self._has_ordered_episodes else episode_count,
            is_held_out=True,
        )

    def compile_ahead(self, policy: Policy) -> None:
        """Compile the evaluation of a JAX environment, by running episodes of one step."""
        config = EvaluationConfig(
            episode_count=self.options.eval_episodes,
            seed=0,
            max_steps=1,
            action_mode=self._default_action_mode,
        )
        self.episode_evaluator.evaluate(policy, config)

    def call_env_method(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """Call the method `name` of each Python environment that only evaluation uses."""
        env = self.episode_evaluator.resolved_env
        if self.episode_evaluator.uses_training_env or (env.jax_env and not env.has_jax_port):
            return []
        return self.episode_evaluator.call(name, args, kwargs)

    def switch_to_training_env_if_changed(self, history: TrainingHistory) -> bool:
        """Evaluate on the training instance from now on, if training has changed its episodes.

        Call this after training. It detects a curriculum whose threshold probing didn't reach.

        Returns:
            Whether the instance was switched.
        """
        training_env_evaluator = self._training_env_evaluator
        if training_env_evaluator is None:
            return False
        episodes = [
            run_reference_episode(
                evaluator.get_vec_env(), evaluator.resolved_env.codec, self._reference_episode_steps
            )
            for evaluator in (self.episode_evaluator, training_env_evaluator)
        ]
        history.evaluation_steps += sum(len(episode) - 1 for episode in episodes)
        self._training_env_evaluator = None
        has_changed = not np.array_equal(*episodes)
        if has_changed:
            self.episode_evaluator = training_env_evaluator
        return has_changed

    @property
    def _default_action_mode(self) -> ActionMode:
        return "sampled" if self.options.eval_sample else "greedy"

    def _count_used_steps(self, history: TrainingHistory) -> int:
        """Return the steps that count against `eval_share`, including those reserved for later."""
        reserved_steps = 2 * self._reference_episode_steps if self._training_env_evaluator else 0
        return history.evaluation_steps + self.prepared_run.probing_steps + reserved_steps

    def _estimate_episode_length(self, history: TrainingHistory) -> int:
        """Return the highest mean episode length so far, or 0 if nothing is known about it."""
        env = self.episode_evaluator.resolved_env
        lengths = history.get_column("length") + history.get_column("eval_length")
        max_length = math.ceil(max(lengths, default=0))
        return max_length or env.properties.episode_length or env.max_episode_steps or 0

    def _choose_episode_count(self, history: TrainingHistory) -> int:
        """Return an episode count at which about four evaluations fit in half of `eval_share`."""
        episode_length = max(self._estimate_episode_length(history), 1)
        episode_count = self._step_fraction * self.config.total_steps / (8 * episode_length)
        return min(max(int(episode_count), 1), self.options.eval_episodes)

    def _choose_max_episode_steps(self, history: TrainingHistory) -> int:
        if self.options.eval_max_steps != AUTO:
            return self.options.eval_max_steps
        if time_limit := self.episode_evaluator.resolved_env.max_episode_steps:
            return time_limit
        max_training_length = math.ceil(max(history.get_column("length"), default=0))
        if self.has_step_limit and not max_training_length:  # no training episode has ended
            if self.config.algorithm.envs == 1:
                return max(int(self._step_fraction * history.step), 1)
            return ENDLESS_EPISODE_STEPS
        if history.has_endless_episodes and max_training_length < ENDLESS_EPISODE_STEPS:
            return ENDLESS_EPISODE_STEPS
        # Round up to a power of 10, so that runs with different seeds get comparable scores.
        rounded_length = 10 ** math.ceil(math.log10(2 * max_training_length + 1))
        min_length = MAX_EPISODE_STEPS if self._waits_for_long_episodes else ENDLESS_EPISODE_STEPS
        return max(min_length, rounded_length)

    def _run_episodes(
        self,
        policy: Policy,
        history: TrainingHistory,
        step_budget: float | None,
        *,
        action_mode: ActionMode | None = None,
        episode_count: int | None = None,
        on_jax_port: bool = False,
        is_held_out: bool = False,
    ) -> Evaluation:
        options, evaluator = self.options, self.episode_evaluator
        total_steps = self.config.total_steps
        if step_budget is None:
            is_default = options.eval_share == AUTO
            step_budget = get_default_step_budget(total_steps) if is_default else math.inf
        # The baseline was scored with a run seed of 0, so paired episodes need the same.
        is_paired = bool(self.prepared_run.baseline)
        config = EvaluationConfig(
            episode_count=episode_count or options.eval_episodes,
            seed=get_evaluation_seed(0 if is_paired else options.seed, is_held_out),
            max_steps=self._choose_max_episode_steps(history),
            action_mode=action_mode or self._default_action_mode,
            step_budget=step_budget,
            expected_length=max(self._estimate_episode_length(history), 1),
            skipped_episodes=options.eval_episodes if is_held_out else 0,
            is_paired=is_paired,
        )
        has_time_limit = options.eval_max_steps != AUTO or evaluator.resolved_env.max_episode_steps
        # A separate instance may seed the global generators that the training instances draw from.
        with contextlib.nullcontext() if evaluator.uses_training_env else _preserve_global_rngs():
            if not has_time_limit and config.max_steps == MAX_EPISODE_STEPS:
                expects_long_episodes = ENDLESS_EPISODE_STEPS < config.expected_length < total_steps
                evaluation = evaluator.evaluate_without_time_limit(
                    policy, config, expects_long_episodes
                )
                history.has_endless_episodes |= bool(evaluation.cut)
            else:
                evaluation = evaluator.evaluate(policy, config, on_jax_port)
        history.evaluation_steps += evaluation.steps
        return evaluation


def _choose_step_ratio(config: RunConfig) -> float:
    """Return the evaluation steps per training step for `eval_every="auto"`."""
    # Updates from a replay buffer take far longer than steps, so evaluation is relatively cheap.
    ratio = max(0.1, min(config.algorithm.experience.updates_per_step, 1) / 4)
    if config.evaluates_on_jax_port and not config.saturates_gpu:
        ratio *= 20  # compiled steps are far cheaper
    if config.options.stop_at is not None:
        ratio *= 4  # the run can stop only at an evaluation
    return ratio


@contextlib.contextmanager
def _preserve_global_rngs() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)
