"""`Evaluation`, the result of running a policy or a controller for whole episodes."""

import dataclasses
import math
import sys
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from acritic.policy.trajectory_recording import Recording
from acritic.storage.migrations import Metadata
from acritic.utils.formatting import format_count, format_number
from acritic.utils.t_test import estimate_mean_difference

MIN_COST_LIMIT_EPISODES = 10  # fewer episodes can't show that a policy meets a cost limit
MAX_LISTED_NAMES = 4

# The fields that `Evaluation.to_dict` stores unchanged.
_JSON_FIELDS = (
    "cut",
    "sampled",
    "terminated",
    "info",
    "info_sum",
    "info_max",
    "ignored",
    "in_order",
    "action_change",
    "is_paired",
)


class EpisodeExtremes(NamedTuple):
    """What a run's diagnostics need besides the returns. Checkpoints store it by position."""

    mean_final_reward: float  # over the episodes that the environment ended
    reward_range: np.ndarray  # the minimum and maximum, over the steps that ended no episode
    action_range: np.ndarray  # the minimum and maximum of each encoded entry, whose bounds are ±1


class Difference(NamedTuple):
    """The difference between two mean returns, and its 95% confidence interval.

    The interval is infinite if either evaluation has a single episode.
    """

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        text = f"+{format_number(self.mean)}" if self.mean > 0 else format_number(self.mean)
        if math.isfinite(self.low):
            text += f" (95% interval {format_number(self.low)} to {format_number(self.high)})"
        return text


@dataclass(frozen=True)
class Evaluation:
    """The results of evaluation episodes. `str` gives a summary.

    Attributes:
        returns: The undiscounted return of each episode.
        lengths: The number of steps in each episode.
        cut: The number of episodes that evaluation truncated at its own limit on their length.
        sampled: Whether the actions were sampled from the policy, and not greedy.
        terminated: The fraction of episodes that ended in a terminal state.
        info: For each scalar in `info`, the mean of its value in the episodes' last steps.
        info_sum: For each scalar in `info`, the mean of its sum over an episode.
        info_max: For each scalar in `info`, its maximum over all steps.
        info_count: For each mean in `info` that omits some episodes, the number that it includes.
        ignored: The observation components that varied here, but that the policy ignores because
            they were constant in training.
        in_order: Whether the episodes are part of a fixed sequence, and not a random sample.
        action_change: The mean change of the bounded continuous actions from one step to the next,
            as a fraction of their range. It is None if there are no such actions.
        costs: The sum of `info["cost"]` over each episode, if every step gave one.
        baseline: The evaluation of the baseline, if there is one.
        is_paired: Whether any other policy would get the same episodes from the same seed.
        recording: The recorded steps, if a recording or a plot was requested.
        extremes: Statistics for a run's diagnostics.
        extra_steps: The steps of episodes that were run and then discarded.
    """

    returns: np.ndarray
    lengths: np.ndarray
    cut: int = 0
    sampled: bool = False
    terminated: float | None = None
    info: dict[str, float] = field(default_factory=dict)
    info_sum: dict[str, float] = field(default_factory=dict)
    info_max: dict[str, float] = field(default_factory=dict)
    info_count: dict[str, int] = field(default_factory=dict, kw_only=True)
    ignored: list[str] = field(default_factory=list)
    in_order: bool = False
    action_change: float | None = None
    costs: np.ndarray | None = None
    baseline: "Evaluation | None" = None
    is_paired: bool = False
    recording: Recording | None = field(default=None, repr=False)
    extremes: EpisodeExtremes | None = field(default=None, repr=False)
    extra_steps: int = field(default=0, repr=False)

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    @property
    def mean_length(self) -> float:
        """The mean number of steps in an episode."""
        return float(self.lengths.mean())

    @property
    def cost(self) -> float | None:
        """The mean of `costs`, or None if there are none."""
        return None if self.costs is None else float(self.costs.mean())

    @property
    def steps(self) -> int:
        """The number of environment steps that the evaluation took, including `extra_steps`."""
        return int(self.lengths.sum()) + self.extra_steps

    @property
    def difference(self) -> Difference | None:
        """The mean return minus the baseline's.

        It is None without a baseline, or if one evaluation's episodes were cut at a length that
        the other's exceeded, which makes their returns incomparable.
        """
        baseline = self.baseline
        if baseline is None or self._is_cut_before(baseline) or baseline._is_cut_before(self):
            return None
        is_paired = self.is_paired and baseline.is_paired
        estimate = estimate_mean_difference(self.returns, baseline.returns, paired=is_paired)
        margin = estimate.compute_margin(0.975)
        return Difference(estimate.mean, estimate.mean - margin, estimate.mean + margin)

    def compute_excess_cost(self, cost_limit: float | None) -> float:
        """Return by how much the mean cost exceeds `cost_limit`, or 0 if it doesn't.

        Without costs the limit isn't known to hold, so the result is the largest float.
        """
        if cost_limit is None:
            return 0.0
        return sys.float_info.max if self.cost is None else max(self.cost - cost_limit, 0.0)

    def is_within_cost_limit(self, cost_limit: float) -> bool:
        """Return whether the mean cost plus its standard error is at most `cost_limit`.

        That needs at least `MIN_COST_LIMIT_EPISODES` episodes, none of which was cut.
        """
        if self.costs is None or self.cut or len(self.costs) < MIN_COST_LIMIT_EPISODES:
            return False
        standard_error = self.costs.std(ddof=1) / math.sqrt(len(self.costs))
        return bool(self.costs.mean() + standard_error <= cost_limit)

    def with_baseline(self, baseline: "Evaluation | None") -> Self:
        """Return a copy that is compared with `baseline`."""
        return dataclasses.replace(self, baseline=baseline)

    def with_extra_steps(self, step_count: int) -> Self:
        """Return a copy with `step_count` added to `extra_steps`."""
        return dataclasses.replace(self, extra_steps=self.extra_steps + step_count)

    def to_dict(self) -> Metadata:
        """Return the evaluation as JSON values, without `recording` and `extremes`."""
        result: Metadata = {"mean": self.mean, "std": self.std, "mean_length": self.mean_length}
        if self.info_count:
            result["info_count"] = self.info_count
        if self.baseline:
            difference = self.difference or [math.nan] * 3
            result["baseline"] = self.baseline.to_dict()
            result["difference"] = [value if math.isfinite(value) else None for value in difference]
        result["returns"] = self.returns.tolist()
        result["lengths"] = self.lengths.tolist()
        result["costs"] = None if self.costs is None else self.costs.tolist()
        return result | {name: getattr(self, name) for name in _JSON_FIELDS}

    @classmethod
    def from_dict(cls, stored: Metadata) -> Self:
        """Rebuild an evaluation from `to_dict`'s result. A key "conduct" may give `extremes`."""
        extremes = stored.get("conduct")
        return cls(
            returns=np.array(stored["returns"], float),
            lengths=np.array(stored["lengths"], int),
            info_count=stored.get("info_count", {}),
            costs=None if stored["costs"] is None else np.array(stored["costs"], float),
            baseline=cls.from_dict(stored["baseline"]) if stored.get("baseline") else None,
            extremes=EpisodeExtremes(*map(np.array, extremes)) if extremes else None,
            **{name: stored[name] for name in _JSON_FIELDS},
        )

    def __str__(self) -> str:
        lines = [self._format_returns()]
        if self.in_order:
            lines.append("The episodes come in a fixed order, so later ones may score differently.")
        lines += map(self._format_info, self.info | self.info_sum)
        if self.action_change is not None:
            lines.append(f"Actions change by {self.action_change:.1%} of their range in a step.")
        if self.baseline:
            lines.append(self._format_baseline(self.baseline))
        if self.ignored:
            names = format_name_list(self.ignored)
            lines.append(f"The policy ignores {names}: constant in training, but not here.")
        return "\n  ".join(lines)

    def _is_cut_before(self, other: "Evaluation") -> bool:
        return bool(self.cut and self.lengths.max() < other.lengths.max())

    def _format_returns(self) -> str:
        action_mode = "sampled" if self.sampled else "greedy"
        text = (
            f"mean return {format_number(self.mean)} ± {format_number(self.std)} "
            f"(standard deviation) over {format_count(len(self.returns), 'episode')}, "
            f"{action_mode} actions; mean length {round(self.mean_length, 1):,g}"
        )
        if self.terminated is not None:
            text += f", {self.terminated:.0%} terminated"
        if self.cut:
            text += f"; {self.cut} didn't end, and were cut at {self.lengths.max():,} steps"
        return text

    def _format_info(self, key: str) -> str:
        statistics = {"last": self.info, "sum": self.info_sum, "max": self.info_max}
        parts = [
            f"{label} {format_number(values[key])}"
            for label, values in statistics.items()
            if key in values
        ]
        text = f"{key}: {', '.join(parts)}"
        if key in self.info_count:
            text += f" (last: the mean of the {self.info_count[key]:,} episodes that gave it)"
        return text

    def _format_baseline(self, baseline: "Evaluation") -> str:
        episodes = (
            "the same episodes" if self.is_paired and baseline.is_paired else "other episodes"
        )
        text = f"The baseline's mean return is {format_number(baseline.mean)} on {episodes}"
        if baseline.cost is not None:
            text += f", at a cost of {format_number(baseline.cost)}"
        if baseline.action_change is not None:
            text += f", and its actions change by {baseline.action_change:.1%}"
        difference = self.difference or "unknown, since the episodes were cut differently"
        return f"{text}. Difference: {difference}."


def format_name_list(names: list[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names`, followed by the number of the others."""
    text = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES:,} more"
    return text
