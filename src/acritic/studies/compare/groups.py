"""Grouping runs by task and by method. The runs of a group differ only in their seed."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from acritic.studies.compare.summaries import SCORE_OPTIONS, RunSummary
from acritic.studies.compare.task_identity import assign_titles
from acritic.studies.scores import RunScore, find_episode_limit

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
MAX_SETTINGS_IN_NAME = 3
INPUT_SETTINGS = ("start_from", "data")  # present only in the runs that had such an input


@dataclasses.dataclass(eq=False)
class RunGroup:
    """The runs of one algorithm, with one choice of settings, on one task."""

    algorithm: str
    settings: dict[str, str]
    runs: list[RunSummary]
    duplicates: list[RunSummary]  # runs that repeat a seed of `runs`, and aren't counted
    name: str = ""

    @property
    def evaluations(self) -> list[RunScore]:
        """The scores of the completed runs."""
        return [run.evaluation for run in self.runs if run.evaluation]

    @property
    def directory_name(self) -> str | None:
        """The name of the directory that holds the runs, if they all have the same one."""
        names = {run.path.absolute().parent.name if run.path else None for run in self.runs}
        return names.pop() if len(names) == 1 else None


def group_by_task(
    summaries: Iterable[RunSummary], same_task: bool = False
) -> dict[str, list[RunGroup]]:
    """Return the named groups of each task, by title.

    Args:
        summaries: The runs. A directory that appears twice is counted once.
        same_task: Whether equal titles suffice for runs to share a task.
    """
    runs = list({run.path.resolve() if run.path else id(run): run for run in summaries}.values())
    identities = [run.identity for run in runs]
    if not same_task:
        titles = assign_titles(identities)
    elif all(identity.fingerprints for identity in identities):
        titles = [identity.title for identity in identities]
    else:
        titles = [identity.basic_title for identity in identities]
    for run, title in zip(runs, titles, strict=True):
        run.task = title
    groups_by_task = {}
    for title, task_runs in _group_by(runs, lambda run: run.task).items():
        methods = _group_by(task_runs, lambda run: (run.algorithm, frozenset(run.settings.items())))
        groups = [group for method_runs in methods.values() for group in _make_groups(method_runs)]
        _assign_names(groups)
        groups_by_task[title] = groups
    return groups_by_task


def split_by_episode_limit(groups: Sequence[RunGroup]) -> dict[float, list[RunGroup]]:
    """Split one task's `groups` by the length at which evaluation truncated their episodes.

    A run that wasn't truncated stays with the rest of its group if its episodes are short enough.

    Returns:
        The groups for each limit, largest first. Infinity stands for no truncation.
    """
    task_limit = find_episode_limit(score for group in groups for score in group.evaluations)
    groups_by_limit = collections.defaultdict(list)
    for group in groups:
        limits = [
            *sorted({score.cut_at for score in group.evaluations if score.cut_at}),
            task_limit,
        ]
        runs_by_limit = collections.defaultdict(list)
        for run in group.runs:
            valid_limits = (
                limit
                for limit in limits
                if not run.evaluation or run.evaluation.is_valid_at_limit(limit)
            )
            runs_by_limit[next(valid_limits)].append(run)
        for limit, runs in runs_by_limit.items():
            seeds = {run.seed for run in runs}
            duplicates = [run for run in group.duplicates if run.seed in seeds]
            part = dataclasses.replace(group, runs=runs, duplicates=duplicates)
            groups_by_limit[limit].append(part)
    return dict(sorted(groups_by_limit.items(), reverse=True))


def match_across_tasks(groups_by_task: dict[str, list[RunGroup]]) -> dict[str, list[RunGroup]]:
    """Return the methods that ran on every task, by name, each with one group for each task.

    A method is identified by the settings that distinguish it within some task. Other settings,
    and those resolved from "auto", may differ from task to task.
    """
    key_settings: dict[str, set[str]] = collections.defaultdict(set)
    for groups in groups_by_task.values():
        for group in groups:
            key_settings[group.algorithm] |= set(_find_distinguishing_settings(group, groups))

    def get_method_key(group: RunGroup) -> tuple:
        settings = group.settings | dict.fromkeys(group.runs[0].auto_setting_names, "auto")
        names = sorted(key_settings[group.algorithm] & set(settings))
        return group.algorithm, tuple((name, settings[name]) for name in names)

    tasks = [_group_by(groups, get_method_key) for groups in groups_by_task.values()]
    shared_keys = [key for key in tasks[0] if all(len(task.get(key, [])) == 1 for task in tasks)]
    methods = [RunGroup(algorithm, dict(settings), [], []) for algorithm, settings in shared_keys]
    _assign_names(methods)
    return {
        method.name: [task[key][0] for task in tasks]
        for method, key in zip(methods, shared_keys, strict=True)
    }


def find_differing_settings(groups: Sequence[RunGroup]) -> list[str]:
    """Return the names of the settings that have more than one value among `groups`.

    A setting that an algorithm doesn't have is no difference, but a missing input is.
    """

    def count_values(name: str) -> int:
        is_optional = name in (*INPUT_SETTINGS, "directory")
        relevant_groups = (group for group in groups if is_optional or name in group.settings)
        return len({group.settings.get(name) for group in relevant_groups})

    names = dict.fromkeys(name for group in groups for name in group.settings)
    return [name for name in names if count_values(name) > 1]


def _assign_names(groups: Sequence[RunGroup]) -> None:
    """Name each group by its algorithm and distinguishing settings or, if many, its directory."""
    directory_counts = collections.Counter(group.directory_name for group in groups)
    for group in groups:
        names = _find_distinguishing_settings(group, groups)
        labels = [f"{name}={group.settings[name]}" for name in names if name in group.settings]
        if len(labels) > MAX_SETTINGS_IN_NAME:
            if group.directory_name and directory_counts[group.directory_name] == 1:
                labels = [f"({group.directory_name})"]
            else:
                labels = [*labels[:MAX_SETTINGS_IN_NAME], "..."]
        group.name = " ".join([group.algorithm, *labels])
    for same_name_groups in _group_by(groups, lambda group: group.name).values():
        if len(same_name_groups) > 1:
            for number, group in enumerate(same_name_groups, 1):
                group.name += f" #{number}"


def _group_by(items: Iterable[Item], key_fn: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    items_by_key = collections.defaultdict(list)
    for item in items:
        items_by_key[key_fn(item)].append(item)
    return dict(items_by_key)


def _find_distinguishing_settings(group: RunGroup, groups: Sequence[RunGroup]) -> list[str]:
    """Return the settings that vary within `group`'s algorithm, and the run options that vary."""
    same_algorithm = [other for other in groups if other.algorithm == group.algorithm]
    run_options = [
        name for name in find_differing_settings(groups) if name in SCORE_OPTIONS + INPUT_SETTINGS
    ]
    return list(dict.fromkeys([*find_differing_settings(same_algorithm), *run_options]))


def _make_groups(runs: list[RunSummary]) -> list[RunGroup]:
    """Return `runs`, which have equal settings, as one group or as one for each directory.

    If a seed has two different scores, something differs that no `run.json` records, such as an
    environment variable. Each parent directory is then a separate method.
    """
    scored_by_seed = _group_by((run for run in runs if run.score is not None), lambda run: run.seed)
    runs_by_directory: dict[Path | None, list[RunSummary]] = {None: runs}
    if any(len({run.score for run in seed_runs}) > 1 for seed_runs in scored_by_seed.values()):
        runs_by_directory = _group_by(runs, lambda run: run.path and run.path.parent)
    groups = []
    for directory_runs in runs_by_directory.values():
        first_run = directory_runs[0]
        group = RunGroup(first_run.algorithm, dict(first_run.settings), [], [])
        if len(runs_by_directory) > 1:
            path = first_run.display_path
            group.settings["directory"] = str(path and path.parent)
        for seed_runs in _group_by(directory_runs, lambda run: run.seed).values():
            # Prefer a completed run to a failed one, and a failed run to an unfinished one.
            seed_runs.sort(key=lambda run: (run.score is None, run.status != "failed"))
            group.runs.append(seed_runs[0])
            group.duplicates += seed_runs[1:]
        group.runs.sort(key=lambda run: run.seed)
        groups.append(group)
    return groups
