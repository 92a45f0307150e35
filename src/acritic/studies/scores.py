"""A run's score as studies use it, and the check that scores are comparable."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from acritic.errors import AcriticError
from acritic.utils.formatting import format_number


class RunScore(NamedTuple):
    """The summary of one evaluation. A search's journal stores the fields by position."""

    mean: float  # the mean episode return
    mean_length: float | None
    terminated: float | None  # the fraction of episodes; format 1 didn't record it
    max_length: int
    cut_at: int | None  # the length at which evaluation truncated episodes, if it did

    @classmethod
    def from_result(cls, result: Mapping[str, Any]) -> Self:
        """Return the final policy's score from the `result` of a `run.json`.

        The best policy's score is not used, because selecting a maximum biases it upwards.
        """
        return cls.from_evaluation(result["final_score"])

    @classmethod
    def from_evaluation(cls, evaluation: Mapping[str, Any]) -> Self:
        """Summarise `evaluation`, a result of `Evaluation.to_dict`.

        Raises:
            ValueError: If a value is NaN or infinite.
        """
        lengths = [int(length) for length in evaluation.get("lengths", ())]
        max_length = max(lengths, default=0)
        terminated = evaluation.get("terminated")
        score = cls(
            mean=float(evaluation["mean"]),
            mean_length=float(np.mean(lengths)) if lengths else None,
            terminated=None if terminated is None else float(terminated),
            max_length=max_length,
            cut_at=max_length if evaluation.get("cut") else None,
        )
        if not all(math.isfinite(value or 0) for value in score):
            raise ValueError("its score is not finite")
        return score

    def is_valid_at_limit(self, episode_limit: float) -> bool:
        """Return whether truncating episodes at `episode_limit` would give the same score."""
        if self.cut_at:
            return self.cut_at == episode_limit
        return self.max_length <= episode_limit


def find_episode_limit(scores: Iterable[RunScore]) -> float:
    """Return the largest `cut_at` of `scores` if no episode was longer, and otherwise infinity."""
    scores = list(scores)
    limit = max((score.cut_at for score in scores if score.cut_at), default=math.inf)
    return limit if all(score.max_length <= limit for score in scores) else math.inf


def check_scores_comparable(scores_by_name: Mapping[str, list[RunScore]]) -> None:
    """Check that one episode limit explains all the scores of a search.

    Raises:
        AcriticError: If some episodes were truncated at a length that others exceeded.
    """
    named_scores = [(name, score) for name, scores in scores_by_name.items() for score in scores]
    limit = find_episode_limit(score for _, score in named_scores)
    for name, score in named_scores:
        if not score.is_valid_at_limit(limit):
            longest_name, longest = max(
                named_scores, key=lambda pair: (pair[1].max_length, not pair[1].cut_at)
            )
            raise AcriticError(
                f"The episodes of {name} were truncated at {score.max_length:,} steps, and those "
                f"of {longest_name} ran to {longest.max_length:,}, so their scores can't be "
                "compared. Search again in a new directory with --eval-max-steps N."
            )


def average_episode_stats(scores: Iterable[RunScore]) -> tuple[float | None, float | None]:
    """Return the means of `mean_length` and `terminated`; each is None if any score lacks it."""
    rows = np.array([(score.mean_length, score.terminated) for score in scores], float)
    if not len(rows):
        return None, None
    mean_length, terminated = (None if math.isnan(mean) else mean for mean in rows.mean(0).tolist())
    return mean_length, terminated


def format_episode_stats(scores: Iterable[RunScore]) -> tuple[str, str]:
    """Return `average_episode_stats` as text, with "-" for an unknown value."""
    mean_length, terminated = average_episode_stats(scores)
    return (
        "-" if mean_length is None else format_number(mean_length),
        "-" if terminated is None else f"{terminated:.0%}",
    )
