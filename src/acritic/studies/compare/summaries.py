"""Finding and reading runs for a comparison, without loading any policy or user code."""

import dataclasses
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acritic.errors import AcriticError
from acritic.policy.evaluation.result import Difference, Evaluation
from acritic.runs import directory
from acritic.runs.metrics import to_columns
from acritic.storage import files
from acritic.studies.compare.task_identity import TaskIdentity
from acritic.studies.scores import RunScore
from acritic.studies.seed_sweep import (
    COMPLETED_STATUSES,
    SEARCH_FILE,
    SWEEP_FILE,
    SeedSweep,
    read_run_metrics,
)
from acritic.utils.formatting import format_setting

# The run options that affect a score. The others control only logging and saving.
SCORE_OPTIONS = ("steps", "stop_at", "minutes", "engine", "eval_sample", "eval_max_steps")


@dataclasses.dataclass(eq=False)
class RunSummary:
    """What a comparison needs to know about one run."""

    path: Path | None
    task: str  # the task's title, which `assign_titles` makes unique
    identity: TaskIdentity
    algorithm: str
    settings: dict[str, str]  # the algorithm's settings and `SCORE_OPTIONS`, as text
    auto_setting_names: list[str]  # those known to have been resolved from "auto"
    seed: int
    status: str  # one of `COMPLETED_STATUSES`, "failed" or "unfinished"
    evaluation: RunScore | None  # None unless the run has completed
    steps: int
    seconds: float
    curve: np.ndarray  # shape [3, evaluations]: steps, seconds and returns
    curve_problem: str | None = None  # why `curve` couldn't be read
    baseline_return: float | None = None  # on the episodes of `curve`
    baseline_gain: Difference | None = None  # the selected policy's return minus the baseline's
    met_cost_limit: bool | None = None
    display_path: Path | None = None  # `path`, without the directories above the comparison

    @property
    def score(self) -> float | None:
        """The mean return of the final policy, if the run has completed."""
        return self.evaluation.mean if self.evaluation else None


def collect_summaries(sources: Iterable[object]) -> Iterator[RunSummary]:
    """Yield a summary of each run in `sources`, which holds directories, runs and lists of those.

    Raises:
        AcriticError: If a source holds no run, or a run can't be read.
    """
    for source in sources:
        if isinstance(source, str | os.PathLike):
            yield from _find_runs(Path(source).expanduser())
        elif isinstance(source, Iterable):
            yield from collect_summaries(source)
        elif path := getattr(source, "path", None):
            yield from _find_runs(path)
        elif hasattr(source, "record") and hasattr(source, "metrics"):
            yield _summarise_run(None, source.record, source.metrics, None)
        else:
            raise AcriticError(
                f"compare got a {type(source).__name__} with no directory. It takes directories, "
                "the runs of train_many, and runs of train that were saved with out=."
            )


def _find_runs(root: Path) -> list[RunSummary]:
    if not root.is_dir():
        raise AcriticError(f"There is no directory {root}. Give the --out directory of some runs.")
    runs = []
    for parent, subdirectories, file_names in os.walk(root):
        path = Path(parent)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if SWEEP_FILE in file_names:
            sweep = SeedSweep.from_directory(path)
            for seed in sweep.seeds:
                seed_path = sweep.get_seed_directory(seed)
                runs.append(_read_run(seed_path, sweep.read_seed_metadata(seed), sweep))
                if seed_path.name in subdirectories:
                    subdirectories.remove(seed_path.name)
        elif directory.RECORD_FILE in file_names:
            is_seed = (path.parent / SWEEP_FILE).exists()
            parent_sweep = SeedSweep.from_directory(path.parent) if is_seed else None
            runs.append(_read_run(path, directory.read_record(path), parent_sweep))
            subdirectories.clear()
        elif SEARCH_FILE in file_names:
            # The scores under finalists/ selected the winner, so only final/ is unbiased.
            subdirectories[:] = [name for name in subdirectories if name == "final"]
    if not runs:
        raise AcriticError(f"There are no runs in {root}. Give the --out directory of some runs.")
    for run in runs:
        assert run.path
        run.display_path = _get_display_path(run.path, root)
        if run.curve_problem:
            run.curve_problem = run.curve_problem.replace(str(run.path), str(run.display_path))
    return runs


def _get_display_path(path: Path, root: Path) -> Path:
    """Return `path` as a relative path, since an absolute one may hold the user's name."""
    if not path.is_absolute():
        return path
    if path.is_relative_to(Path.cwd()) and Path.cwd() not in Path.home().parents:
        return path.relative_to(Path.cwd())
    top_directory = root.parent if (root.parent / SWEEP_FILE).exists() else root
    return path.relative_to(top_directory.parent)


def _read_run(path: Path, metadata: Mapping[str, Any], sweep: SeedSweep | None) -> RunSummary:
    with files.guard_read(path / directory.RECORD_FILE):
        rows, problem = read_run_metrics(path, metadata["result"] or {})
        run = _summarise_run(path, metadata, to_columns(rows), sweep)
    run.curve_problem = problem
    if (policy_path := path / directory.START_POLICY_FILE).is_file():
        run.settings["start_from"] = f"policy-{zlib.crc32(policy_path.read_bytes()):08x}"
    return run


def _summarise_run(
    path: Path | None, metadata: Mapping[str, Any], metrics: files.Arrays, sweep: SeedSweep | None
) -> RunSummary:
    options = metadata["options"]
    result = metadata["result"] or {}
    dataset = metadata.get("data")
    if dataset and dataset["is_alone"] and not metadata["eval_env"]:
        raise AcriticError(
            f"{path or 'A run'} learned from a dataset alone, and has no score to compare. "
            "Train it with eval_env (--eval-env) to get one."
        )
    status = _classify_status(result, options)
    evaluation = RunScore.from_result(result) if status in COMPLETED_STATUSES else None

    origin = sweep.path if sweep else path
    if origin and (origin.resolve().parent.parent / SEARCH_FILE).exists():
        origin = origin.resolve().parent  # the final sweeps of a search share their task
    identity = TaskIdentity.from_metadata(metadata, origin.resolve() if origin else id(metadata))

    settings = metadata["algorithm"]["settings"] | {name: options[name] for name in SCORE_OPTIONS}
    if dataset:
        settings["data"] = f"dataset-{dataset['digest']}"
    curve = np.array([metrics[name] for name in ("step", "seconds", "eval_return")])
    run = RunSummary(
        path=path,
        task=identity.title,
        identity=identity,
        algorithm=str(metadata["algorithm"]["name"]),
        settings={name: format_setting(value) for name, value in settings.items()},
        auto_setting_names=sweep.auto_setting_names if sweep else [],
        seed=int(options["seed"]),
        status=status,
        evaluation=evaluation,
        steps=int(result.get("steps", 0)),
        seconds=float(result.get("seconds", 0)),
        curve=curve[:, np.isfinite(curve).all(0)],
        met_cost_limit=result.get("met_cost_limit"),
    )
    if metadata.get("baseline"):
        run.baseline_return = float(metadata["baseline"][0]["mean"])
        if evaluation:
            run.baseline_gain = Evaluation.from_dict(result["score"]).difference
    return run


def _classify_status(result: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """Return the status of `result`, or "unfinished" if the run neither completed nor failed."""
    if result.get("status") not in (*COMPLETED_STATUSES, "failed"):
        return "unfinished"
    if result["status"] != "failed" and options["minutes"] and result["final_score"] is None:
        return "unfinished"  # the environment hung until the time limit
    return result["status"]
