"""Drawing a run's learning curve."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from acritic.runs.metrics import MetricsRow
from acritic.storage import files


def draw_curve(rows: Sequence[MetricsRow], title: str, path: Path) -> None:
    """Plot the training, evaluation and baseline returns in `rows`, as the PNG file `path`."""
    from matplotlib.figure import Figure  # unlike pyplot, this has no global state or GUI backend
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4.2), dpi=110)
    axes = figure.add_axes((0.13, 0.12, 0.84, 0.8))
    for column, label, style in (("return", "training", "-"), ("eval_return", "evaluation", "o-")):
        points = [(row["step"], row[column]) for row in rows if column in row]
        axes.plot(*np.reshape(points, (-1, 2)).T, style, label=label, markersize=3)
    if baseline_returns := [row["baseline_return"] for row in rows if "baseline_return" in row]:
        axes.axhline(baseline_returns[-1], color="0.3", linestyle="--", label="baseline")
    axes.set(xlabel="environment steps", ylabel="mean return")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with files.warn_if_write_denied(), files.write_atomically(path, durable=False) as temporary:
        figure.savefig(temporary, format="png")
