"""The tables and sentences of a ranking, which the terminal output and the HTML report share."""

import collections

import numpy as np

from acritic.studies.compare.ranking import PairwiseTest, RankedMethod, Ranking
from acritic.studies.scores import format_episode_stats
from acritic.utils.formatting import escape_unprintable, format_number, format_table

SCORE_COLUMNS = ("method", "seeds", "IQM", "95% interval", "worst", "best", "steps", "seconds")
MAX_SETTINGS_TABLE_METHODS = 4  # for more methods, only the HTML report lists differing settings


def format_ranking(ranking: Ranking) -> str:
    """Return the title, tables, conclusions and notes of `ranking` as plain text."""
    sections = []
    if ranking.methods:
        sections.append(format_table(format_score_rows(ranking)))
    settings = ranking.list_differing_settings()
    if settings and len(ranking.methods) <= MAX_SETTINGS_TABLE_METHODS:
        header = ["setting", *(method.name for method in ranking.methods)]
        sections.append(format_table([header, *settings]))
    if lines := format_conclusions(ranking) + ranking.notes:
        sections.append(list(map(escape_unprintable, lines)))
    body = "\n\n".join("\n".join(section) for section in sections)
    return f"{escape_unprintable(ranking.title)}\n{body}"


def format_score_rows(ranking: Ranking) -> list[list[str]]:
    """Return the cells of the score table: a header, then a row for each method."""
    header = list(SCORE_COLUMNS)
    rows = list(map(_format_score_row, ranking.methods))
    if ranking.failure_score is not None:  # episode statistics apply only to a single task
        header += ["length", "terminated"]
        for row, method in zip(rows, ranking.methods, strict=True):
            row += format_episode_stats(method.evaluations)
    return [header, *rows]


def format_conclusions(ranking: Ranking) -> list[str]:
    """Return sentences that compare the first method of `ranking` with each of the others."""
    if len(ranking.pairs) <= 1:
        return [_format_conclusion(pair, pair.ahead, pair.behind) for pair in ranking.pairs]
    first_name = ranking.methods[0].name
    lines = [f"{first_name} has the highest IQM."]
    for pair in ranking.pairs:
        if pair.ahead == first_name:
            lines.append(_format_conclusion(pair, "It" if pair.separated else "it", pair.behind))
        elif pair.behind == first_name:
            lines.append(_format_conclusion(pair, pair.ahead, "it"))
    return lines


def _format_conclusion(pair: PairwiseTest, ahead: str, behind: str) -> str:
    evidence = f"probability of improvement {pair.probability:.2f}, p = {pair.p_value:.2g}"
    if pair.separated:
        return f"{ahead} is better than {behind} ({evidence})."
    return f"These seeds can't separate {ahead} from {behind} ({evidence})."


def _format_score_row(method: RankedMethod) -> list[str]:
    counts = collections.Counter(run.status for run in method.runs)
    seeds = str(len(method.runs))
    if unscored := [f"{counts[key]} {key}" for key in ("failed", "unfinished") if counts[key]]:
        seeds += f" ({', '.join(unscored)})"
    if method.iqm is None:
        return [method.name, seeds, *["-"] * (len(SCORE_COLUMNS) - 2)]
    completed = [run for run in method.runs if run.score is not None]
    values = np.concatenate(method.values)
    return [
        method.name,
        seeds,
        format_number(method.iqm),
        " to ".join(map(format_number, method.interval)) if method.interval else "too few seeds",
        "failed" if counts["failed"] else format_number(values.min()),
        format_number(values.max()),
        f"{np.median([run.steps for run in completed]):,.0f}",
        format_number(np.median([run.seconds for run in completed])),
    ]
