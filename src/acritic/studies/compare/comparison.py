"""`compare`, and the `Comparison` that it returns."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from acritic.errors import AcriticError
from acritic.storage import files, outputs
from acritic.studies.compare.groups import RunGroup, group_by_task, split_by_episode_limit
from acritic.studies.compare.ranking import Ranking, rank_on_task, rank_over_tasks
from acritic.studies.compare.summaries import collect_summaries
from acritic.studies.compare.text import format_ranking

EPISODE_LIMIT_NOTE = (
    "Scores from episodes truncated at different lengths are never compared or pooled, so this "
    "task has several tables. To get one table, train with the same --eval-max-steps."
)


@dataclasses.dataclass(repr=False)
class Comparison:
    """The result of `compare`. Print it to see its tables and conclusions."""

    tasks: list[Ranking]
    overall: Ranking | None  # the ranking over all tasks, if there are several

    @property
    def rankings(self) -> list[Ranking]:
        """The ranking on each task, followed by the overall one."""
        return self.tasks if self.overall is None else [*self.tasks, self.overall]

    def describe(self) -> dict[str, Any]:
        """Return every figure and every run as JSON values, as `compare --json` prints them."""
        return {
            "tasks": [ranking.to_dict() for ranking in self.tasks],
            "overall": self.overall and self.overall.to_dict(),
        }

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Write the report: one HTML file that loads nothing and runs no script.

        Args:
            path: The file, which must end in .html.
            overwrite: Whether to replace a file that is not an unmodified report.

        Raises:
            AcriticError: If `path` may not be replaced, or can't be written.
        """
        from acritic.studies.compare.report import render_report  # matplotlib is slow to import

        path = _resolve_report_path(path, overwrite)
        with files.guard_write(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with outputs.write_output(path, "report", overwrite) as temporary_path:
            temporary_path.write_text(render_report(self.rankings), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join(map(format_ranking, self.rankings))


def compare(
    *runs: object,
    out: str | os.PathLike | None = None,
    overwrite: bool = False,
    same_task: bool = False,
) -> Comparison:
    """Compare methods over their seeds, with confidence intervals and significance tests.

    Args:
        *runs: Runs, run directories, directories that hold runs at any depth, or lists of these.
        out: An HTML file for a report with learning curves.
        overwrite: Whether to replace `out` even if it is not an unmodified report.
        same_task: Whether runs whose tasks have equal titles are compared without verification.

    Returns:
        A ranking for each task and, if there are several tasks, one over all of them.

    Raises:
        AcriticError: If there are no runs, one can't be read, or `out` can't be written.
    """
    if out is not None:
        _resolve_report_path(out, overwrite)
    groups_by_task = group_by_task(collect_summaries(runs), same_task)
    if not groups_by_task:
        raise AcriticError("There is nothing to compare. Give the directories of some runs.")
    rankings = []
    poolable_tasks = {}
    for title, groups in groups_by_task.items():
        groups_by_limit = split_by_episode_limit(groups)
        if len(groups_by_limit) == 1:
            rankings.append(rank_on_task(title, groups))
            poolable_tasks[title] = groups
        else:
            for limit, limit_groups in groups_by_limit.items():
                rankings.append(rank_on_task(f"{title}, {_format_limit(limit)}", limit_groups))
                rankings[-1].notes.append(EPISODE_LIMIT_NOTE)
        if not same_task and title != groups[0].runs[0].identity.title:
            rankings[-1].notes.append(_explain_numbered_task(groups))
    overall = rank_over_tasks(poolable_tasks) if len(poolable_tasks) > 1 else None
    comparison = Comparison(rankings, overall)
    if out is not None:
        comparison.save(out, overwrite=overwrite)
    return comparison


def _resolve_report_path(out: str | os.PathLike, overwrite: bool) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise AcriticError(f"The report is a web page, so its name must end in .html, not {path}.")
    outputs.check_output_path(path, "report", overwrite)
    return path


def _format_limit(limit: float) -> str:
    return "whole episodes" if limit == math.inf else f"episodes truncated at {limit:,} steps"


def _explain_numbered_task(groups: list[RunGroup]) -> str:
    """Return the note for a task whose title other tasks share."""
    runs = [run for group in groups for run in group.runs]
    paths = [str(run.display_path) for run in runs if run.display_path]
    subject = f"The task of {paths[0]}" if paths else "This task"
    if all(run.identity.is_recorded for run in runs):
        cause = "an argument, an attribute, a wrapper, an input file or the code differs"
    else:
        cause = "an earlier version stored the run without its arguments"
    return (
        f"{subject} is not verified to equal the others of this name: {cause}. "
        "If they are one task, compare with --same-task (same_task=True from Python)."
    )
