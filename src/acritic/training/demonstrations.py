"""Run the user's controllers before training: a teacher to imitate and a baseline to beat.

Their episodes don't depend on the run's seed, so the runs of a seed sweep get the same results.
The results are stored with the run, so resuming doesn't need the controllers.
"""

import contextlib
import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from acritic.clock import RandomStream
from acritic.datasets.dataset import OfflineDataset
from acritic.engines.finite_checks import create_missing_cost_error
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.seeding import derive_episode_seed
from acritic.envs.vector.factory import make_vec_env
from acritic.policy.controller import Controller, is_controller
from acritic.policy.evaluation.config import EvaluationConfig
from acritic.policy.evaluation.evaluator import MAX_EPISODE_STEPS, EpisodeEvaluator
from acritic.policy.evaluation.result import Evaluation
from acritic.settings import AUTO
from acritic.training.options import RunOptions

TEACHER_STEP_FRACTION = 0.15  # of the run's steps
MAX_TEACHER_STEPS = 50_000
# The standard deviation for actions scaled to [-1, 1], or the probability of a random discrete one.
TEACHER_NOISE = 0.2
HELD_OUT_EPISODE_COUNT = 100  # in the final comparison with a baseline or a cost limit
EVALUATION_STEP_BOUNDS = (20_000, 100_000)


class ExpertInputs(NamedTuple):
    """The arguments of `train` with these names, as the user passed them."""

    teacher: Any = None
    data: Any = None
    baseline: Any = None
    data_columns: Mapping[str, Any] | None = None

    @property
    def has_demonstrations(self) -> bool:
        return self.teacher is not None or self.data is not None

    def split_settings(
        self, setting_names: Container[str]
    ) -> tuple["ExpertInputs", dict[str, Any]]:
        """Separate the values that are algorithm settings, such as REINFORCE's `baseline=False`.

        Args:
            setting_names: The names of the algorithm's settings.

        Returns:
            The remaining inputs, and the values in `setting_names` that aren't controllers.
        """
        settings = {
            name: value
            for name, value in self._asdict().items()
            if name in setting_names and value is not None and not is_controller(value)
        }
        return self._replace(**dict.fromkeys(settings)), settings


class BaselineScores(NamedTuple):
    """The baseline's scores, on the same episodes as the policy's."""

    periodic: Evaluation  # on the episodes of the periodic evaluations
    held_out: Evaluation  # on the episodes of the final comparison


def get_evaluation_seed(run_seed: int, is_held_out: bool) -> int:
    """Return the seed of a run's periodic or held-out evaluations.

    It differs from `run_seed`, so that `evaluate` by default uses episodes that selected no policy.
    """
    return derive_episode_seed(run_seed, RandomStream.EVALUATION, int(is_held_out))


def get_default_step_budget(total_steps: int) -> int:
    """Return the maximum steps of one evaluation in a run of `total_steps`, by default."""
    return int(np.clip(total_steps, *EVALUATION_STEP_BOUNDS))


def collect_demonstrations(
    teacher: Any, env: ResolvedEnv, total_steps: int
) -> tuple[OfflineDataset, int]:
    """Run `teacher` with exploration noise, and record its transitions.

    Args:
        teacher: A controller, in any form that `evaluate` accepts.
        env: The training environment.
        total_steps: The length of the run, to which the number of transitions is proportional.

    Returns:
        The transitions, and the number of environment steps that were taken.

    Raises:
        AcriticError: If the run has a cost limit, but a step had no `info["cost"]`.
    """
    step_budget = min(max(int(TEACHER_STEP_FRACTION * total_steps), 2), MAX_TEACHER_STEPS)
    config = EvaluationConfig(
        episode_count=step_budget,
        seed=derive_episode_seed(0, RandomStream.CLONING),
        max_steps=min(env.max_episode_steps or step_budget, step_budget),
        step_budget=step_budget,
        recording_mode="transitions",
    )
    evaluation = _evaluate_controller(Controller(teacher, env.codec, TEACHER_NOISE), env, config)
    assert evaluation.recording
    transitions = evaluation.recording.transitions
    if env.codec.options.costs:
        if evaluation.costs is None:
            raise create_missing_cost_error()
        transitions = transitions._replace(extras={"cost": evaluation.recording.costs})
    summary = f"Collected {evaluation.steps:,} steps from the teacher."
    return OfflineDataset(transitions, summary), evaluation.steps


def evaluate_baseline(
    baseline: Any, env: ResolvedEnv, options: RunOptions, total_steps: int
) -> BaselineScores:
    """Score `baseline` on the periodic and on the held-out evaluation episodes.

    If `eval_share` limits the evaluation steps, the baseline is evaluated only once, with a
    quarter of those steps.

    Args:
        baseline: A controller, in any form that `evaluate` accepts.
        env: The environment that the run is evaluated in.
        options: The run's resolved options.
        total_steps: The length of the run.
    """
    env = env.with_all_observation_keys()
    controller = Controller(baseline, env.codec)
    step_budget: float
    if options.has_evaluation_step_limit:
        step_budget = (options.eval_share or 0) * total_steps / 4
        fallback_max_steps = max(int(4 * step_budget), 1)
    else:
        step_budget = get_default_step_budget(total_steps)
        fallback_max_steps = MAX_EPISODE_STEPS
    max_steps = options.eval_max_steps
    if max_steps == AUTO:
        max_steps = env.max_episode_steps or fallback_max_steps
    config = EvaluationConfig(
        episode_count=options.eval_episodes,
        seed=get_evaluation_seed(0, is_held_out=False),
        max_steps=max_steps,
        step_budget=step_budget,
        is_paired=True,
    )
    score = _evaluate_controller(controller, env, config)
    if options.has_evaluation_step_limit:
        # The same score stands in for the held-out one: unpaired, with its steps counted once.
        unpaired_score = dataclasses.replace(score, is_paired=False)
        return BaselineScores(score, unpaired_score.with_extra_steps(-score.steps))
    held_out_config = config._replace(
        episode_count=HELD_OUT_EPISODE_COUNT,
        seed=get_evaluation_seed(0, is_held_out=True),
        skipped_episodes=config.episode_count,
    )
    return BaselineScores(score, _evaluate_controller(controller, env, held_out_config))


def _evaluate_controller(
    controller: Controller, env: ResolvedEnv, config: EvaluationConfig
) -> Evaluation:
    with contextlib.closing(EpisodeEvaluator(env, lambda: make_vec_env(env, 1))) as evaluator:
        if not env.max_episode_steps and config.max_steps == MAX_EPISODE_STEPS:
            return evaluator.evaluate_without_time_limit(controller, config)
        return evaluator.evaluate(controller, config)
