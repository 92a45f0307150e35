"""A comparison as one HTML page. All user text passes through `_render_tag`, which escapes it."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources

import matplotlib.style

from acritic.studies.compare import charts
from acritic.studies.compare.ranking import Ranking
from acritic.studies.compare.text import format_conclusions, format_score_rows
from acritic.utils.formatting import escape_unprintable

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
STRIP_PLOT_COLUMN = 4  # the strip plot follows the confidence interval
FOOTER_TEXT = (
    "A run's score is the mean return of its final policy. The interquartile mean (IQM) is the "
    "mean of the middle half of the seeds' scores, and its confidence interval comes from a "
    "stratified bootstrap. Steps and seconds are medians. Length is the mean episode length, and "
    "terminated is the fraction of episodes that ended before any time limit. A difference is "
    "significant if a Mann-Whitney test, with Holm's correction for the number of pairs, gives "
    "p < 0.05."
)
CURVES_CAPTION = (
    "Each line is the IQM over seeds. Its band is the 95% confidence interval or, with under five "
    "seeds, their range. If a run trained on the JAX port of a Gymnasium environment, its curve "
    "comes from the port and its score from Gymnasium. Hover over a name to highlight its curves."
)
MATRIX_CAPTION = (
    "The probability that a run of the row's method beats a run of the column's method. "
    "Significant differences are bold."
)


def render_report(rankings: Sequence[Ranking]) -> str:
    """Return a self-contained HTML page with a section for each of `rankings`."""
    css = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    for index in range(max(len(ranking.methods) for ranking in rankings)):
        css += f"section:has(.key.m{index}:hover) .curve:not(.m{index}){{opacity:.1}}\n"
    with matplotlib.style.context(["default", charts.MATPLOTLIB_STYLE]):  # ignore user styles
        sections = "\n".join(map(_render_section, rankings))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>Comparison of runs</title>\n<style>{css}</style>'
        f"</head>\n<body><h1>Comparison of runs</h1>\n{sections}\n"
        f"{_render_tag('footer', FOOTER_TEXT)}</body></html>\n"
    )


def _render_section(ranking: Ranking) -> str:
    names = [method.name for method in ranking.methods]
    legend_entries = [
        f'<span class="key m{index}">'
        f"{charts.draw_legend_line(index)}{_render_tag('span', name)}</span>"
        for index, name in enumerate(names)
    ]
    parts = [_render_tag("h2", ranking.title)]
    if names:
        parts.append(_render_score_table(ranking, legend_entries))
    if lines := format_conclusions(ranking) + ranking.notes:
        parts.append(f"<ul>{_render_tags('li', lines)}</ul>")
    parts.append(_render_curves(ranking, legend_entries))
    if len(ranking.pairs) > 1:
        parts.append(
            f"<h3>Probability of improvement</h3>{_render_improvement_matrix(ranking, names)}"
            f'<p class="aside">{MATRIX_CAPTION}</p>'
        )
    if settings := ranking.list_differing_settings():
        header, *rows = zip(["method", *names], *settings, strict=True)
        table = _render_table(header, [_render_tags("td", row) for row in rows])
        parts.append(f"<h3>Settings that differ</h3>{table}")
    return f"<section>{''.join(parts)}</section>"


def _render_score_table(ranking: Ranking, legend_entries: Sequence[str]) -> str:
    header, *rows = format_score_rows(ranking)
    header.insert(STRIP_PLOT_COLUMN, "runs")
    html_rows = [
        f"<td>{legend_entries[index]}</td>{_render_tags('td', row[1:STRIP_PLOT_COLUMN])}"
        f"<td>{charts.draw_strip_plot(ranking.methods, index)}</td>"
        f"{_render_tags('td', row[STRIP_PLOT_COLUMN:])}"
        for index, row in enumerate(rows)
    ]
    return _render_table(header, html_rows)


def _render_curves(ranking: Ranking, legend_entries: Sequence[str]) -> str:
    if ranking.failure_score is None:  # curves of different tasks aren't combined
        return ""
    svg = "".join(
        charts.draw_learning_curves(ranking.methods, x_row, ranking.failure_score)
        for x_row in (charts.STEPS_ROW, charts.SECONDS_ROW)
    )
    if not svg:
        return ""
    return (
        f'<h3>Learning curves</h3><div class="charts">{svg}</div>'
        f'<p class="legend">{"".join(legend_entries)}</p><p class="aside">{CURVES_CAPTION}</p>'
    )


def _render_improvement_matrix(ranking: Ranking, names: Sequence[str]) -> str:
    cells = {}
    for pair in ranking.pairs:
        tag = "b" if pair.separated else "span"
        cells[pair.ahead, pair.behind] = _render_tag(tag, f"{pair.probability:.2f}")
        cells[pair.behind, pair.ahead] = _render_tag(tag, f"{1 - pair.probability:.2f}")
    html_rows = [
        _render_tag("td", f"{number}. {name}")
        + "".join(f"<td>{cells.get((name, other), '')}</td>" for other in names)
        for number, name in enumerate(names, 1)
    ]
    return _render_table(["method", *map(str, range(1, len(names) + 1))], html_rows)


def _render_table(header: Iterable[str], html_rows: Iterable[str]) -> str:
    head = f"<thead><tr>{_render_tags('th', header)}</tr></thead>\n"
    body = "".join(f"<tr>{row}</tr>\n" for row in html_rows)
    return f'<div class="scroll"><table>{head}{body}</table></div>'


def _render_tags(name: str, texts: Iterable[str]) -> str:
    return "".join(_render_tag(name, text) for text in texts)


def _render_tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(escape_unprintable(text))}</{name}>"
