"""Ranking methods on one task or over all tasks, and testing each pair for a difference."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from acritic.studies.compare import statistics
from acritic.studies.compare.groups import RunGroup, find_differing_settings, match_across_tasks
from acritic.studies.compare.summaries import RunSummary
from acritic.studies.scores import RunScore, average_episode_stats

STATUS_NOTES = {
    "failed": "failed, and counted as the task's worst score",
    "unfinished": "unfinished, and not counted, so these figures may change",
    "stop_at": "ended on reaching stop_at, which caps the score, so compare the steps",
    "minutes": "reached the minutes limit, and scored at that point",
    "callback": "stopped by a callback, and scored at that point",
}


@dataclasses.dataclass(eq=False)
class RankedMethod:
    """One row of a ranking: an algorithm with one choice of settings."""

    name: str
    groups: list[RunGroup]  # one for each task
    # The scores on each task for the IQM. A failed run has the task's worst score, and in a
    # ranking over several tasks the scores are normalised.
    values: list[np.ndarray]
    iqm: float | None = None  # None if no run has completed
    interval: tuple[float, float] | None = None  # None if there are too few seeds

    @property
    def scores(self) -> list[np.ndarray]:
        """The raw scores on each task, with minus infinity for a failed run."""
        return [_get_scores(group) for group in self.groups]

    @property
    def runs(self) -> list[RunSummary]:
        """The runs on all tasks."""
        return [run for group in self.groups for run in group.runs]

    @property
    def evaluations(self) -> list[RunScore]:
        """The evaluations on a single task. Episode lengths aren't pooled over several."""
        return self.groups[0].evaluations if len(self.groups) == 1 else []

    def to_dict(self) -> dict[str, Any]:
        """Return the method's figures and runs as JSON values."""
        mean_length, terminated = average_episode_stats(self.evaluations)
        return {
            "name": self.name,
            "algorithm": self.groups[0].algorithm,
            "iqm": self.iqm,
            "interval": self.interval and list(self.interval),
            "mean_length": mean_length,
            "terminated": terminated,
            "runs": list(map(_describe_run, self.runs)),
        }


@dataclasses.dataclass(frozen=True)
class PairwiseTest:
    """The comparison of two methods. The field names are keys of `compare --json`."""

    ahead: str
    behind: str
    probability: float  # that a run of `ahead` beats a run of `behind`
    p_value: float  # adjusted for the number of pairs in the ranking
    separated: bool  # whether the difference is statistically significant


@dataclasses.dataclass
class Ranking:
    """The methods on one task, or over several tasks."""

    title: str
    methods: list[RankedMethod]  # in descending order of IQM
    pairs: list[PairwiseTest]
    notes: list[str]  # caveats for the reader
    failure_score: float | None  # the score given to a failed run; None over several tasks

    def list_differing_settings(self) -> list[list[str]]:
        """Return a row for each setting that differs: its name, then its value for each method."""
        if self.failure_score is None:
            return []
        groups = [method.groups[0] for method in self.methods]
        return [
            [name, *(group.settings.get(name, "") for group in groups)]
            for name in find_differing_settings(groups)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the whole ranking as JSON values."""
        method_names = [method.name for method in self.methods]
        return {
            "title": self.title,
            "methods": [method.to_dict() for method in self.methods],
            "pairs": [dataclasses.asdict(pair) for pair in self.pairs],
            "settings": {
                name: dict(zip(method_names, values, strict=True))
                for name, *values in self.list_differing_settings()
            },
            "notes": self.notes,
        }


def rank_on_task(title: str, groups: Sequence[RunGroup]) -> Ranking:
    """Rank `groups`, which all ran on the task `title`."""
    worst_score, _ = _get_score_range(groups)
    methods = [
        RankedMethod(group.name, [group], [np.maximum(_get_scores(group), worst_score)])
        for group in groups
    ]
    notes = []
    for group in groups:
        notes += [*_list_run_notes(group), *_list_constraint_notes(group)]
    differing_settings = find_differing_settings(groups)
    if "steps" in differing_settings:
        notes.append("The methods were given different numbers of steps.")
    if "directory" in differing_settings:
        notes.append(
            "Runs with the same settings and seed have different scores, so something differs "
            "that isn't recorded. Each directory is treated as a separate method."
        )
    return _rank_methods(title, methods, notes, worst_score)


def rank_over_tasks(groups_by_task: dict[str, list[RunGroup]]) -> Ranking:
    """Rank the methods that ran on every task, with each task's scores normalised to [0, 1]."""
    score_ranges = [_get_score_range(groups) for groups in groups_by_task.values()]
    notes = ["On each task, the worst run scores 0 and the best 1."]
    methods = []
    for name, groups in match_across_tasks(groups_by_task).items():
        values = [
            (np.maximum(_get_scores(group), low) - low) / (high - low or 1)
            for group, (low, high) in zip(groups, score_ranges, strict=True)
        ]
        methods.append(RankedMethod(name, groups, values))
        auto_names = {setting for group in groups for setting in group.runs[0].auto_setting_names}
        varied = [
            setting for setting in find_differing_settings(groups) if setting not in auto_names
        ]
        if varied:
            notes.append(f"{name} differs from task to task in {', '.join(varied)}.")
    all_groups = {group for groups in groups_by_task.values() for group in groups}
    omitted_groups = all_groups - {group for method in methods for group in method.groups}
    if omitted_names := sorted({group.name for group in omitted_groups}):
        notes.append(f"Omitted, as not run on every task: {', '.join(omitted_names)}.")
    return _rank_methods(f"Over {len(groups_by_task)} tasks", methods, notes, None)


def _rank_methods(
    title: str, methods: list[RankedMethod], notes: list[str], failure_score: float | None
) -> Ranking:
    """Set the IQM and the interval of each of `methods`, sort them, and test every pair."""
    for method in methods:
        if all(map(len, method.scores)) and any(run.score is not None for run in method.runs):
            method.iqm = float(statistics.compute_pooled_iqm(method.values))
            if (bounds := statistics.bootstrap_iqm_interval(method.values)) is not None:
                method.interval = float(bounds[0]), float(bounds[1])
    methods.sort(key=lambda method: np.inf if method.iqm is None else -method.iqm)
    testable = [method for method in methods if all(map(len, method.scores))]
    pairs = _test_pairs(testable)
    if any(method.iqm is not None and method.interval is None for method in methods):
        notes.append(f"A confidence interval needs at least {statistics.MIN_INTERVAL_SEEDS} seeds.")
    if pairs and not any(pair.separated for pair in pairs):
        min_seed_count = statistics.get_min_seed_count(len(pairs), len(testable[0].scores))
        if max(len(scores) for method in testable for scores in method.scores) < min_seed_count:
            notes.append(
                f"No difference, however large, is significant with under {min_seed_count} seeds "
                "for each method."
            )
    return Ranking(title, methods, pairs, notes, failure_score)


def _test_pairs(methods: Sequence[RankedMethod]) -> list[PairwiseTest]:
    method_pairs = list(itertools.combinations(methods, 2))
    p_values = statistics.apply_holm_correction(
        [statistics.compute_p_value(first.scores, second.scores) for first, second in method_pairs]
    )
    tests = []
    for (ahead, behind), p_value in zip(method_pairs, p_values, strict=True):
        probability = statistics.compute_improvement_probability(ahead.scores, behind.scores)
        if probability < 0.5:
            ahead, behind = behind, ahead
            probability = 1 - probability
        is_significant = p_value < statistics.ALPHA
        tests.append(PairwiseTest(ahead.name, behind.name, probability, p_value, is_significant))
    return tests


def _get_scores(group: RunGroup) -> np.ndarray:
    """Return the scores of the runs that have completed or failed.

    A failed run ranks below all others, because omitting it would favour its method.
    """
    runs = [run for run in group.runs if run.status != "unfinished"]
    return np.array([-np.inf if run.score is None else run.score for run in runs])


def _get_score_range(groups: Sequence[RunGroup]) -> tuple[float, float]:
    scores = [run.score for group in groups for run in group.runs if run.score is not None]
    return min(scores, default=0.0), max(scores, default=0.0)


def _describe_run(run: RunSummary) -> dict[str, Any]:
    return {
        "task": run.task,
        "seed": run.seed,
        "status": run.status,
        "score": run.score,
        "mean_length": run.evaluation and run.evaluation.mean_length,
        "terminated": run.evaluation and run.evaluation.terminated,
        "cut_at": run.evaluation and run.evaluation.cut_at,
        "steps": run.steps,
        "seconds": run.seconds,
        "path": run.display_path and str(run.display_path),
    }


def _list_constraint_notes(group: RunGroup) -> Iterator[str]:
    """Yield notes on how `group` compares with its baseline and its cost limit."""
    if gains := sorted(run.baseline_gain for run in group.runs if run.baseline_gain):
        significant_count = sum(gain.low > 0 for gain in gains)
        yield (
            f"{group.name} is shown to beat its baseline on {significant_count} of {len(gains)} "
            f"seeds. The median seed's difference is {gains[(len(gains) - 1) // 2]}."
        )
    if seeds := [str(run.seed) for run in group.runs if run.met_cost_limit is False]:
        yield f"{group.name} wasn't shown to meet its cost limit on seed {', '.join(seeds)}."


def _list_run_notes(group: RunGroup) -> Iterator[str]:
    """Yield notes on failed, stopped, truncated and repeated runs, and on missing curves."""
    seeds_by_note = collections.defaultdict(list)
    for run in group.runs:
        if run.status in STATUS_NOTES:
            seeds_by_note[STATUS_NOTES[run.status]].append(run.seed)
        if run.evaluation and (limit := run.evaluation.cut_at):
            note = f"some episodes didn't end, and were truncated at {limit:,} steps"
            seeds_by_note[note].append(run.seed)
    for run in group.duplicates:
        seeds_by_note["given more than once, and counted once"].append(run.seed)
    for note, seeds in seeds_by_note.items():
        yield f"{group.name}, seed {', '.join(map(str, dict.fromkeys(seeds)))}: {note}."
    yield from (run.curve_problem for run in group.runs if run.curve_problem)
