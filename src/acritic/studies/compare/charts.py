"""Learning curves and strip plots as inline SVG. They contain no text that the user supplied."""

import io
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from acritic.studies.compare import statistics
from acritic.studies.compare.ranking import RankedMethod

STEPS_ROW, SECONDS_ROW, RETURNS_ROW = range(3)  # of `RunSummary.curve`
CURVE_POINT_COUNT = 80
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#b8509a", "#b08800", "#7a68d8", "#777777")
LINE_STYLES = ("-", "--", ":", "-.")
# Keep text as SVG text, and make the output reproducible.
MATPLOTLIB_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "axes.formatter.useoffset": False}


class AggregateCurve(NamedTuple):
    """A method's evaluation return over its seeds, at each value of `x`."""

    x: np.ndarray
    iqm: np.ndarray
    low: np.ndarray  # the confidence interval or, with too few seeds, their range
    high: np.ndarray


def aggregate_curves(
    method: RankedMethod, x_row: int, failure_score: float
) -> AggregateCurve | None:
    """Interpolate the learning curves of `method` on a common grid, and aggregate them.

    Before its first evaluation, a run has the lowest first return of any run. After its last, it
    keeps its last return or, if it failed, has `failure_score`, as in the table.

    Args:
        method: The method, on one task.
        x_row: `STEPS_ROW` or `SECONDS_ROW`.
        failure_score: The score given to a failed run.

    Returns:
        None if no completed run has a curve.
    """
    runs = [run for run in method.runs if run.status != "unfinished"]
    curves = [run.curve for run in runs if run.score is not None and run.curve.size]
    if not curves:
        return None
    x_start = np.median([curve[x_row, 0] for curve in curves])
    x_ends = [curve[x_row, -1] for curve in curves]
    x_end = max(x_ends)
    if x_row == SECONDS_ROW:  # the few seeds that compiled can take much longer than the rest
        x_end = min(x_end, 2 * np.median(x_ends))
    x = np.linspace(x_start, x_end, CURVE_POINT_COUNT)
    initial_return = min(curve[RETURNS_ROW, 0] for curve in curves)
    interpolated = []
    for run in runs:
        final_return = failure_score if run.score is None else None
        if run.curve.size:
            run_x, run_returns = run.curve[[x_row, RETURNS_ROW]]
            interpolated.append(np.interp(x, run_x, run_returns, initial_return, final_return))
        elif final_return is not None:
            interpolated.append(np.full(CURVE_POINT_COUNT, final_return))
    returns = np.array(interpolated).T
    resamples = min(2000, 200_000 // len(interpolated))
    bounds = statistics.bootstrap_iqm_interval([returns], resamples)
    low, high = (returns.min(1), returns.max(1)) if bounds is None else bounds
    return AggregateCurve(x, statistics.compute_iqm(returns), low, high)


def draw_learning_curves(methods: Sequence[RankedMethod], x_row: int, failure_score: float) -> str:
    """Return a chart of `aggregate_curves` for each of `methods`, or "" if none has a curve."""
    axes = Figure(figsize=(6, 3.9), layout="constrained").add_subplot()
    for index, method in reversed(list(enumerate(methods))):  # draw the best method on top
        if curve := aggregate_curves(method, x_row, failure_score):
            css_class = f"curve m{index}"
            colour, line_style = _get_method_style(index)
            axes.fill_between(curve.x, curve.low, curve.high, fc=colour, alpha=0.15, gid=css_class)
            axes.plot(
                curve.x, curve.iqm, f".{line_style}", color=colour, markevery=[-1], gid=css_class
            )
    if not axes.lines:
        return ""
    baseline_returns = [run.baseline_return for method in methods for run in method.runs]
    for value in sorted({value for value in baseline_returns if value is not None}):
        axes.axhline(value, color="grey", linestyle="--", linewidth=1)
        axes.annotate("baseline", (0, value), (2, 3), textcoords="offset points", color="grey")
    x_label = "environment steps" if x_row == STEPS_ROW else "wall time, seconds"
    axes.set(xlabel=x_label, ylabel="evaluation return", xlim=(0, None), frame_on=False)
    if x_row == STEPS_ROW:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(length=0)
    axes.grid(color="grey", alpha=0.3)
    return _render_svg(axes, f'class="chart" role="img" aria-label="Return against {x_label}"')


def draw_strip_plot(methods: Sequence[RankedMethod], index: int) -> str:
    """Return the scores, interval and IQM of `methods[index]`, on the scale of all `methods`."""
    method = methods[index]
    if method.iqm is None:
        return ""
    colour, _ = _get_method_style(index)
    values = np.concatenate(method.values)
    all_values = np.concatenate(
        [task_values for other in methods if other.iqm is not None for task_values in other.values]
    )
    axes = _create_inline_axes(width_inches=1.75)
    axes.update_datalim([(all_values.min(), 0), (all_values.max(), 0)])
    axes.plot(values, np.zeros_like(values), ".", color=colour, alpha=0.6)
    if method.interval:
        axes.axvspan(*method.interval, 0.1, 0.9, facecolor=colour, alpha=0.25)
    axes.axvline(method.iqm, gid="iqm")
    return _render_svg(axes, 'class="strip"')


def draw_legend_line(index: int) -> str:
    """Return a short line in the style of the method at `index`."""
    colour, line_style = _get_method_style(index)
    axes = _create_inline_axes(width_inches=0.28)
    axes.axhline(0.5, color=colour, linestyle=line_style)
    return _render_svg(axes, 'class="swatch"')


def _get_method_style(index: int) -> tuple[str, str]:
    return COLOURS[index % len(COLOURS)], LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]


def _create_inline_axes(width_inches: float) -> Axes:
    axes = Figure(figsize=(width_inches, 0.19)).add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    return axes


def _render_svg(axes: Axes, attributes: str) -> str:
    """Return the figure of `axes` as an `<svg>` element with `attributes`, for use inside HTML."""
    for artist in axes.findobj():
        artist.set_clip_on(False)  # otherwise a marker on the edge is cut in half
    figure = cast(Figure, axes.figure)
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", transparent=True)
    width, height = 72 * figure.get_size_inches()
    # Drop the file's header, and turn ids into classes because they repeat between charts.
    body = buffer.getvalue().partition("</metadata>")[2].replace("<g id=", "<g class=")
    return f'<svg {attributes} width="{width:g}pt" viewBox="0 0 {width:g} {height:g}">{body}'
