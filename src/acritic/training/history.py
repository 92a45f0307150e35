"""The metrics and the evaluation state that a run accumulates."""

import dataclasses
from typing import NamedTuple

import numpy as np

from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.runs.metrics import MetricsRow
from acritic.storage.migrations import Metadata


class MeanReturn(NamedTuple):
    """Statistics of the training episodes that ended within a range of steps."""

    mean: float
    standard_error: float
    episode_count: int
    mean_length: float


@dataclasses.dataclass
class TrainingHistory:
    """The training loop's state outside the engine. A checkpoint stores every field by name.

    Attributes:
        rows: The logged metrics.
        seconds: The elapsed time at the last checkpoint.
        time_limit_start: The elapsed time at which the current `minutes` limit began.
        total_steps: Under a time budget, the latest estimate of the run's steps.
        next_evaluation: The step from which the next periodic evaluation is due.
        best_return: The mean return of `best`.
        best_excess: The amount by which the mean cost of `best` exceeds `cost_limit`.
        best_step: The step of `best`.
        limits_reached: Which of "stop_at" and "minutes" were reached. A resume ignores those.
        best: The policy with the best periodic evaluation so far.
        last_score: The latest evaluation, serialised.
        best_episode_limit: Identifies the length at which episodes were truncated when `best` was
            scored. It is empty if the stored scores are out of date.
        evaluation_steps: The environment steps of all evaluations.
        has_endless_episodes: Whether an evaluation reached its step cap with no episode end.
        is_warm_started: Whether the run began from a policy, a teacher or a dataset.
        has_called_envs: Whether a callback has used `Report.call`.
    """

    rows: list[MetricsRow] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    time_limit_start: float = 0.0
    total_steps: int = 0
    next_evaluation: float = 0.0
    best_return: float = 0.0
    best_excess: float = 0.0
    best_step: int = 0
    limits_reached: list[str] = dataclasses.field(default_factory=list)
    best: Policy | None = None
    last_score: Metadata | None = None
    best_episode_limit: str = ""
    evaluation_steps: int = 0
    has_endless_episodes: bool = False
    is_warm_started: bool = False
    has_called_envs: bool = False

    @property
    def step(self) -> int:
        """The step of the last row, or 0 if there is none."""
        return int(self.rows[-1]["step"]) if self.rows else 0

    def add_evaluation(
        self, policy: Policy, evaluation: Evaluation, cost_limit: float | None = None
    ) -> None:
        """Add `evaluation` to the last row, and keep `policy` if it is the best so far.

        Policies are ranked by their cost above `cost_limit`, and then by their mean return. The
        later policy wins a tie, because it has trained for longer.
        """
        # Replace the row, which a copy of this history may share, instead of modifying it.
        self.rows[-1] = self.rows[-1] | _to_metrics(evaluation)
        extremes = [np.asarray(value).tolist() for value in evaluation.extremes or ()]
        self.last_score = evaluation.to_dict() | {"conduct": extremes}
        excess_cost = evaluation.compute_excess_cost(cost_limit)
        is_better = (-excess_cost, evaluation.mean) >= (-self.best_excess, self.best_return)
        if policy.origin["is_trained"] and (not self.best or is_better):
            self.best = policy
            self.best_return = evaluation.mean
            self.best_excess = excess_cost
            self.best_step = self.step

    def get_latest(self, column: str) -> float | None:
        """Return the most recent value of `column`, or None if no row has one."""
        return next((row[column] for row in reversed(self.rows) if column in row), None)

    def get_column(self, column: str) -> list[float]:
        """Return the values of `column` from the rows that have one."""
        return [row[column] for row in self.rows if column in row]

    def compute_mean_return(self, start_step: float, end_step: float) -> MeanReturn | None:
        """Summarise the training episodes of the rows with `start_step < step <= end_step`.

        Returns None if no episode ended in those rows.
        """
        rows = [r for r in self.rows if start_step < r["step"] <= end_step and "return" in r]
        if not rows:
            return None
        counts = np.array([row["episodes"] for row in rows])
        returns = np.array([row["return"] for row in rows])
        mean = float(np.average(returns, weights=counts))
        variance = np.average((returns - mean) ** 2, weights=counts) / max(len(rows) - 1, 1)
        mean_length = float(np.average([row["length"] for row in rows], weights=counts))
        return MeanReturn(mean, float(np.sqrt(variance)), int(counts.sum()), mean_length)


def _to_metrics(evaluation: Evaluation) -> MetricsRow:
    row = {f"eval_info_{key}": value for key, value in evaluation.info.items()}
    row |= {f"eval_sum_{key}": value for key, value in evaluation.info_sum.items()}
    row |= {f"eval_max_{key}": value for key, value in evaluation.info_max.items()}
    row |= {f"eval_count_{key}": value for key, value in evaluation.info_count.items()}
    row["eval_return"] = evaluation.mean
    row["eval_std"] = evaluation.std
    row["eval_length"] = evaluation.mean_length
    row["eval_terminated"] = evaluation.terminated or 0
    if evaluation.action_change is not None:
        row["eval_action_change"] = evaluation.action_change
    return row
