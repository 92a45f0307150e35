"""The result of an experiment, and the confidence intervals that its figure shows."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from acritic.storage import files, outputs

EXACT_LINE_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


class ExperimentResult(NamedTuple):
    """What an experiment's `run` returns.

    Attributes:
        finding: A summary of the result in a few sentences.
        numbers: The measurements, as arrays in nested dicts. Seeds are on the first axis.
        figure: A plot of the measurements.
    """

    finding: str
    numbers: dict[str, Any]
    figure: Figure

    def save(self, stem: Path, overwrite: bool = False) -> None:
        """Write the figure to `stem`.png, and the finding and the numbers to `stem`.json.

        Raises:
            AcriticError: If `overwrite` is false, and a file exists that this method didn't write.
        """
        with outputs.write_output(stem.with_suffix(".png"), "figure", overwrite) as temporary_path:
            self.figure.savefig(temporary_path, format="png")
        content = {"finding": self.finding, "numbers": _to_json_value(self.numbers)}
        with outputs.write_output(stem.with_suffix(".json"), "figure", overwrite) as temporary_path:
            temporary_path.write_bytes(files.encode_json(content))


class IntervalEstimate(NamedTuple):
    """A statistic with its 95% confidence interval, which formats as "centre ± half-width"."""

    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __format__(self, spec: str) -> str:
        return f"{self.centre:{spec}} ± {(self.high - self.low) / 2:{spec.lstrip('+')}}"


def estimate_mean(samples: ArrayLike) -> IntervalEstimate:
    """Return the mean over the first axis of `samples`, with Student's t interval."""
    samples = np.asarray(samples, float)
    mean = samples.mean(0)
    margin = scipy.stats.t.ppf(0.975, len(samples) - 1) * scipy.stats.sem(samples)
    return IntervalEstimate(mean, mean - margin, mean + margin)


def estimate_geometric_mean(samples: ArrayLike) -> IntervalEstimate:
    """Return `estimate_mean` in log space, for positive `samples` on a logarithmic axis."""
    return IntervalEstimate(*np.exp(estimate_mean(np.log(samples))))


def estimate_median(samples: ArrayLike) -> IntervalEstimate:
    """Return the median over the first axis of `samples`, with a distribution-free interval."""
    ordered = np.sort(samples, axis=0)
    low_rank = max(int(scipy.stats.binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
    return IntervalEstimate(np.median(ordered, axis=0), ordered[low_rank], ordered[-1 - low_rank])


def create_panels(title: str, count: int, **subplot_options: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure with `title`, and its `count` panels from left to right."""
    figure = Figure(figsize=(max(4.6 * count, 7.5), 4), dpi=90, layout="constrained")
    figure.suptitle(title)
    panels = list(figure.subplots(1, count, squeeze=False, **subplot_options)[0])
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure, panels


def plot_band(
    axes: Axes, x: ArrayLike, estimate: IntervalEstimate, label: str | None, **style: Any
) -> None:
    """Plot `estimate` against `x` as a line, and shade its confidence interval."""
    (line,) = axes.plot(x, estimate.centre, label=label, **style)
    axes.fill_between(x, estimate.low, estimate.high, color=line.get_color(), alpha=0.15, lw=0)


def plot_error_bars(
    axes: Axes,
    positions: ArrayLike,
    estimate: IntervalEstimate,
    label: str | None,
    horizontal: bool = False,
) -> None:
    """Plot `estimate` as points with error bars. `positions` are x, or y if `horizontal`."""
    errors = np.reshape([estimate.centre - estimate.low, estimate.high - estimate.centre], (2, -1))
    style: dict[str, Any] = {"fmt": "o", "markersize": 4, "label": label}
    if horizontal:
        axes.errorbar(estimate.centre, positions, xerr=errors, **style)
    else:
        axes.errorbar(positions, estimate.centre, errors, **style)


def _to_json_value(numbers: Any) -> Any:
    """Convert keys to strings, arrays to lists, and NaN and infinity to None."""
    if isinstance(numbers, dict):
        return {str(name): _to_json_value(value) for name, value in numbers.items()}
    values = np.asarray(numbers, float)
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
