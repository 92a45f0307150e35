"""Retraining the best trials of a search on held-out seeds, and testing the winner."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from acritic.errors import AcriticError
from acritic.runs.progress import Display, create_display
from acritic.storage import files
from acritic.studies.compare.comparison import Comparison
from acritic.studies.execution.job_factory import JobFactory
from acritic.studies.execution.pools import JobPool, raise_for_signals
from acritic.studies.scores import RunScore, check_scores_comparable
from acritic.studies.seed_jobs import SeedJob, create_sweep, train_seeds
from acritic.studies.seed_sweep import (
    COMPLETED_STATUSES,
    SWEEP_FILE,
    SeedSweep,
    open_study_directory,
)
from acritic.utils.formatting import format_count


class TuningDecision(NamedTuple):
    """The outcome of comparing the winning trial with the default settings."""

    uses_tuned_settings: bool
    is_significant: bool  # whether the tuned settings are significantly better
    explanation: str


@dataclasses.dataclass
class CandidateTrainer:
    """Trains a seed sweep for each of several candidate configurations."""

    pool: JobPool
    progress: bool | Display
    output_directory: Path | None  # the search's `out`, for the hint after an interrupt

    def select_candidate(
        self, path: Path, factories: dict[str, JobFactory], seeds: Sequence[int]
    ) -> str:
        """Return the name of the candidate that does best in `train_candidates`.

        The scores of the trials can't decide this, because selection has biased them upwards.
        """
        if len(factories) == 1:
            return next(iter(factories))
        sweeps = self.train_candidates(path, factories, seeds)
        scores = {sweep.path.name: _read_final_scores(sweep) for sweep in sweeps}
        check_scores_comparable(scores)
        # Prefer more completed runs, and then a higher mean.
        return max(
            scores, key=lambda name: (len(scores[name]), sum(score.mean for score in scores[name]))
        )

    def train_candidates(
        self, path: Path, factories: dict[str, JobFactory], seeds: Sequence[int]
    ) -> list[SeedSweep]:
        """Train each of `factories` on `seeds` in `path/NAME`, skipping completed runs.

        Returns:
            The sweep of each candidate.
        """
        display = create_display(self.progress)
        sweeps = []
        seed_jobs = []
        with contextlib.ExitStack() as stack:
            for name, factory in factories.items():
                if path.is_symlink() or (path / name).is_symlink():
                    raise AcriticError(
                        f"{path / name} is a link, and a search writes only inside its own "
                        "directory. Replace the link with the directory itself."
                    )
                sweep_path = stack.enter_context(open_study_directory(path / name))
                if (sweep_path / SWEEP_FILE).exists():
                    sweep = SeedSweep.from_directory(sweep_path)
                else:
                    sweep = create_sweep(sweep_path, seeds, factory)
                sweep.create_seed_directories()
                sweeps.append(sweep)
                seed_jobs += [
                    SeedJob(f"{name}, seed {seed}", sweep, seed, factory)
                    for seed in sweep.seeds
                    if sweep.read_seed_result(seed)["status"] not in COMPLETED_STATUSES
                ]
            seed_text = format_count(len(seeds), "held-out seed")
            display.show_message(f"Running {', '.join(factories)} on {seed_text} each")
            _, signals = train_seeds(seed_jobs, self.pool, display)
            self.raise_if_interrupted(signals)
        return sweeps

    def raise_if_interrupted(self, signals: list[int]) -> None:
        """If there are any `signals`, show how to continue the search and raise for them."""
        if signals and self.output_directory:
            create_display(self.progress).show_summary(
                f"Interrupted. To continue, repeat the command with --out {self.output_directory}"
            )
        raise_for_signals(signals, KeyboardInterrupt())


def choose_final_settings(comparison: Comparison, winner: str) -> TuningDecision:
    """Decide between the defaults and the candidate named `winner`, from their `comparison`."""
    if len(comparison.tasks) > 1:
        explanation = (
            f"On held-out seeds, {winner} and the defaults can't be compared, because episodes "
            "were truncated at different lengths. The defaults are kept."
        )
        return TuningDecision(False, False, explanation)
    (ranking,) = comparison.tasks
    if len(ranking.methods) == 1:
        return TuningDecision(False, False, "The best settings found are the defaults.")
    (pair,) = ranking.pairs
    defaults, tuned = sorted(
        ranking.methods, key=lambda method: method.groups[0].directory_name == winner
    )
    if pair.separated and pair.ahead == tuned.name:
        explanation = f"On held-out seeds, {winner} beat the defaults, so its settings are used."
        return TuningDecision(True, True, explanation)
    has_higher_iqm = tuned.iqm is not None and (defaults.iqm is None or tuned.iqm > defaults.iqm)
    if has_higher_iqm and not pair.separated:
        explanation = (
            f"On held-out seeds, {winner} scored higher than the defaults, so its settings are "
            "used, but the gain is not statistically significant."
        )
        return TuningDecision(True, False, explanation)
    explanation = f"On held-out seeds, {winner} did no better than the defaults, which are kept."
    return TuningDecision(False, False, explanation)


def _read_final_scores(sweep: SeedSweep) -> list[RunScore]:
    results = [sweep.read_seed_result(seed) for seed in sweep.seeds]
    with files.guard_read(sweep.path):
        return [
            RunScore.from_result(result)
            for result in results
            if result["status"] in COMPLETED_STATUSES and result["final_score"]
        ]
