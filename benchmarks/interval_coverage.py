"""How often compare's intervals cover the true IQM, and how often it separates equal methods.

python benchmarks/interval_coverage.py
"""

import numpy as np

from acritic.studies.compare import statistics

STUDY_COUNT = 2000
RESAMPLE_COUNT = 2000
SEED_COUNTS = (2, 3, 4, 5, 10, 20)

rng = np.random.default_rng(0)
DISTRIBUTIONS = {
    "normal": lambda size: rng.normal(size=size),
    "skewed": lambda size: -rng.lognormal(size=size),
    "two modes": lambda size: rng.normal(size=size) - 10 * (rng.random(size) < 0.3),
}


def compute_percentile_interval(scores: np.ndarray) -> np.ndarray:
    n = scores.shape[-1]
    resampled_iqms = statistics.compute_iqm(scores[:, rng.integers(n, size=(RESAMPLE_COUNT, n))])
    return np.quantile(resampled_iqms, [0.025, 0.975], axis=-1)


def format_coverage(intervals: list, true_iqm: float) -> str:
    if intervals[0] is None:
        return "none"
    low, high = np.concatenate(intervals, axis=1)
    return f"{np.mean((low <= true_iqm) & (true_iqm <= high)):.1%}"


def main() -> None:
    print(
        f"{STUDY_COUNT} simulated studies per cell; seeds:{'':8}"
        + "".join(f"{n:>8}" for n in SEED_COUNTS)
    )
    for name, sample_fn in DISTRIBUTIONS.items():
        true_iqm = float(statistics.compute_iqm(sample_fn(4_000_000)))
        rows: dict[str, list[str]] = {}
        for n in SEED_COUNTS:
            batches = np.split(sample_fn((STUDY_COUNT, n)), 20)
            p_values = [
                statistics.compute_p_value([sample_fn(n)], [sample_fn(n)])
                for _ in range(STUDY_COUNT)
            ]
            cells = {
                "plain bootstrap covers": format_coverage(
                    [compute_percentile_interval(x) for x in batches], true_iqm
                ),
                "compare covers": format_coverage(
                    [statistics.bootstrap_iqm_interval([x], RESAMPLE_COUNT) for x in batches],
                    true_iqm,
                ),
                "equal methods separated": f"{np.mean(np.array(p_values) < statistics.ALPHA):.1%}",
            }
            for label, cell in cells.items():
                rows.setdefault(label, []).append(cell)
        for label, row in rows.items():
            print(f"{name + ': ' + label:45}" + "".join(f"{cell:>8}" for cell in row))


if __name__ == "__main__":
    main()
