"""TD3 without each of its three changes in turn (Fujimoto et al. 2018, table 2)."""

import numpy as np

from acritic.experiments.exploitation import (
    ABLATION_SETTINGS,
    SECOND_HALF,
    STAGE_COUNT,
    make_td3_ablations,
    measure_errors_and_returns,
)
from acritic.experiments.multi_seed import compute_stage_ends
from acritic.experiments.result import (
    EXACT_LINE_STYLE,
    ExperimentResult,
    create_panels,
    estimate_mean,
    plot_error_bars,
)

LEARNING_RATES = (0.001, 0.003)
QUANTITY_LABELS = {"error": "learned - true Q", "return": "discounted return"}


def run(seeds: int = 24, steps: int = 6000) -> ExperimentResult:
    """Train each ablation for `steps` steps, with `seeds` seeds at each of `LEARNING_RATES`."""
    ablations = make_td3_ablations(steps)
    variants = {
        (rate, name): algorithm.replace(learning_rate=rate)
        for name, algorithm in ablations.items()
        for rate in LEARNING_RATES
    }
    errors, returns = measure_errors_and_returns(variants, 1, seeds, steps)
    numbers = {
        quantity: {
            rate: {name: curves[rate, name] for name in ablations} for rate in LEARNING_RATES
        }
        for quantity, curves in (("error", errors), ("return", returns))
    }

    def compute_differences(quantity: str, rate: float, removed: str) -> np.ndarray:
        """Return each seed's difference from TD3, which has the same warm-up and start states."""
        curves = numbers[quantity][rate]
        return (curves[f"TD3 - {removed}"] - curves["TD3"])[:, SECOND_HALF].mean(1)

    title = f"TD3 on a regulator with noisy rewards: mean of {seeds} seeds, 95% intervals"
    figure, panels = create_panels(title, 2)
    positions = np.arange(len(ABLATION_SETTINGS))
    for axes, (quantity, label) in zip(panels, QUANTITY_LABELS.items(), strict=True):
        for offset, rate in zip((-0.1, 0.1), LEARNING_RATES, strict=True):
            differences = [compute_differences(quantity, rate, name) for name in ABLATION_SETTINGS]
            estimate = estimate_mean(np.transpose(differences))
            plot_error_bars(axes, positions + offset, estimate, f"step size {rate}")
        axes.axhline(0, **EXACT_LINE_STYLE)
        axes.set_xticks(positions, [f"no {name}" for name in ABLATION_SETTINGS], fontsize="small")
        axes.set(ylabel=f"{label}, minus TD3's", xlim=(-0.5, len(positions) - 0.5))
    panels[0].legend()

    def summarise_rate(rate: float) -> str:
        td3_error = errors[rate, "TD3"][:, SECOND_HALF].mean()
        td3_return = returns[rate, "TD3"][:, SECOND_HALF].mean()
        changes = "; ".join(
            f"no {name} {estimate_mean(compute_differences('error', rate, name)):+.1f}, "
            f"{estimate_mean(compute_differences('return', rate, name)):+.1f}"
            for name in ABLATION_SETTINGS
        )
        return f"At step size {rate}, from {td3_error:+.1f} and {td3_return:.1f}: {changes}."

    finding = "Changes from TD3's learned minus true Q, and from its return. "
    finding += " ".join(map(summarise_rate, LEARNING_RATES))
    stage_ends = compute_stage_ends(steps, STAGE_COUNT)
    return ExperimentResult(finding, {"step": stage_ends} | numbers, figure)
