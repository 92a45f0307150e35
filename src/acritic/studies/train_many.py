"""`train_many`, and the public `resume`, which continues a seed sweep or a single run."""

import collections
import contextlib
import dataclasses
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from acritic import api
from acritic.errors import AcriticError
from acritic.policy.policy import Policy
from acritic.registry import AlgorithmLike, Preset
from acritic.runs import identity
from acritic.runs.directory import lock_directory
from acritic.runs.loading import FilePath
from acritic.runs.progress import Display, create_display
from acritic.settings import check_setting_names, get_setting_definitions
from acritic.studies.compare.statistics import compute_iqm
from acritic.studies.execution.batching import choose_batch_layout
from acritic.studies.execution.cluster import ExecutorLike
from acritic.studies.execution.job_factory import JobFactory, parse_count
from acritic.studies.execution.pools import JobPool, open_pool, raise_for_signals
from acritic.studies.seed_jobs import SeedJob, SeedRun, create_sweep, read_seed_run, train_seeds
from acritic.studies.seed_sweep import (
    COMPLETED_STATUSES,
    EARLY_STOP_STATUSES,
    SEARCH_FILE,
    SWEEP_FILE,
    SeedSweep,
    check_directory_unused,
    open_study_directory,
)
from acritic.training import messages
from acritic.training.demonstrations import ExpertInputs
from acritic.training.options import LEARNING_RATE_SETTINGS, RESUME_OPTIONS, RunOptions
from acritic.training.prepared_run import PreparedRun, RunSources
from acritic.training.result import Run
from acritic.training.trainer import Callback
from acritic.utils.formatting import format_count, format_number

STOPPING_OPTIONS = ("steps", "stop_at", "minutes")  # changing one can extend a completed run

PendingSeeds = dict[int, Mapping[str, Any]]
"""The seeds to train, each with its keyword arguments for `resume`."""


class SweepInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a seed sweep. `runs` holds the result of each seed so far."""

    def __init__(self, runs: list[SeedRun]) -> None:
        super().__init__("training was interrupted; this exception's .runs holds the runs so far")
        self.runs = runs


def train_many(
    algorithm: AlgorithmLike,
    env: Any,
    steps: float = RunOptions.steps,
    *,
    seeds: int | Iterable[int] = 10,
    out: FilePath | None = None,
    jobs: int | None = None,
    executor: ExecutorLike = None,
    preset: Preset | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    start_from: Policy | FilePath | None = None,
    teacher: Any = None,
    data: Any = None,
    data_columns: Mapping[str, Any] | None = None,
    baseline: Any = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
    **settings: Any,
) -> list[SeedRun]:
    """Train one run for each seed, in parallel.

    Each run equals the result of `train` with that seed. Where it is faster, seeds are vectorised
    with `vmap`, and are then equal only up to rounding. Arguments that are not listed here are
    those of `train`.

    Args:
        seeds: A list of seeds, or a number of consecutive seeds that start at `seed`.
        out: A new directory, which gets a run directory `seed-K` for each seed.
        jobs: The maximum number of concurrent runs; by default, one for each core. If it is
            given, seeds are never vectorised.
        executor: A Dask scheduler's address, a Dask client or cluster, or a `concurrent.futures`
            executor. By default, the runs use local processes.
        callback: As in `train`, but each run calls its own copy in another process.

    Returns:
        A run for each seed, in order. A failed seed doesn't stop the others: its run has the
        status "failed" and an `error`.

    Raises:
        AcriticError: If an argument is invalid or can't be pickled. Nothing is written then.
        KeyboardInterrupt: After Ctrl-C, once every seed is saved. Its `runs` holds the runs.
    """
    seed_list = _parse_seeds(seeds, settings.pop("seed", None))
    jobs = None if jobs is None else parse_count("jobs", jobs)
    if out is not None:
        check_directory_unused(Path(out).expanduser())
    factory = JobFactory.from_settings(
        RunSources(algorithm, env, env_kwargs, eval_env, eval_env_kwargs),
        settings | {"steps": steps},
        is_remote=executor is not None,
        preset=preset,
        start_from=start_from,
        callback=callback,
        expert_inputs=ExpertInputs(teacher, data, baseline, data_columns),
    )
    if out is None and factory.prepared_run.options.tensorboard:
        raise AcriticError("tensorboard=True writes to the run directories. Pass out= as well.")
    if len(seed_list) > 1:
        factory.check_supports_many_runs(f"seeds={len(seed_list)}")
    jobs = factory.resolve_job_limit(jobs)
    layout = choose_batch_layout(factory.prepared_run, len(seed_list), bool(callback))
    with (
        open_pool(executor, jobs, len(seed_list), factory.uses_gpu, layout) as pool,
        open_study_directory(out) as path,
    ):
        sweep = create_sweep(path, seed_list, factory)
        pending: PendingSeeds = {seed: {} for seed in seed_list}
        display = create_display(progress)
        return _train_sweep(sweep, factory, pending, pool, display, is_temporary=out is None)


def resume(
    path: FilePath,
    env: Any = None,
    steps: float | None = None,
    *,
    algorithm: AlgorithmLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
    jobs: int | None = None,
    executor: ExecutorLike = None,
    **options: Any,
) -> Run | list[SeedRun]:
    """Continue a run, or every run of a seed sweep, exactly as if it had never stopped.

    Args:
        path: A run directory, or the `out` directory of `train_many`.
        env: The environment. It is required unless the run used a registered Gymnasium id.
        steps: A new total number of steps, to extend the runs.
        algorithm: The algorithm. It is required if it or its network is user-defined.
        env_kwargs: The environment's arguments. They are required if they held paths or objects.
        eval_env: The evaluation environment, required like `env`.
        eval_env_kwargs: Its arguments, required like `env_kwargs`.
        callback: As in `train`.
        progress: As in `train`.
        jobs: For a seed sweep, as in `train_many`.
        executor: For a seed sweep, as in `train_many`.
        **options: New values for `stop_at`, `minutes`, `workers`, `device`,
            `checkpoint_seconds`, `learning_rate` or `critic_learning_rate`.

    Returns:
        The run, or for a seed sweep a list with the run of each seed.

    Raises:
        AcriticError: If `path` holds no run or sweep, another process is using it, or a required
            argument is missing.
    """
    path = Path(path).expanduser()
    sources = RunSources(algorithm, env, env_kwargs, eval_env, eval_env_kwargs)
    if (path / SEARCH_FILE).exists():
        raise AcriticError(f"{path} holds a search. To continue it, repeat its tune command.")
    if not (path / SWEEP_FILE).exists():
        if jobs is not None or executor is not None:
            raise AcriticError(
                f"jobs and executor (--jobs, --cluster) apply to a seed sweep, and {path} has no "
                f"{SWEEP_FILE}. Omit them to resume a single run."
            )
        options |= vars(sources)
        return api.resume(path, steps=steps, callback=callback, progress=progress, **options)

    overrides = _parse_overrides(options, steps)
    jobs = None if jobs is None else parse_count("jobs", jobs)
    with lock_directory(path):
        sweep = SeedSweep.from_directory(path)
        factory = JobFactory.from_sweep(sweep, sources, overrides, executor is not None, callback)
        pending = _find_pending_seeds(sweep, factory.prepared_run.options, overrides)
        _update_env_metadata(sweep, factory)
        # Only seeds at the same step can be vectorised together, so make them adjacent.
        start_steps = {seed: sweep.read_checkpoint_step(seed) for seed in pending}
        pending = {seed: pending[seed] for seed in sorted(pending, key=start_steps.__getitem__)}
        group_size = len(pending) // len(set(start_steps.values())) if pending else 1
        layout = choose_batch_layout(factory.prepared_run, group_size, bool(callback))
        jobs = factory.resolve_job_limit(jobs)
        with open_pool(executor, jobs, len(sweep.seeds), factory.uses_gpu, layout) as pool:
            for name in overrides.keys() & STOPPING_OPTIONS:
                sweep.metadata["options"][name] = overrides[name]
            sweep.write_manifest()
            display = create_display(progress)
            return _train_sweep(sweep, factory, pending, pool, display, is_temporary=False)


def _parse_seeds(seeds: Any, first_seed: Any) -> list[int]:
    parse_seed = get_setting_definitions(RunOptions)["seed"].parse
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        start = parse_seed(first_seed or 0)
        seeds = range(start, start + parse_count("seeds", seeds))
    elif first_seed is not None:
        raise AcriticError(
            f"seed={first_seed!r} can't be combined with a list of seeds. "
            "Omit seed, or pass the number of seeds as seeds."
        )
    seed_list = [parse_seed(seed) for seed in seeds]
    if not seed_list:
        raise AcriticError("seeds is empty. Give at least one seed.")
    seed, count = collections.Counter(seed_list).most_common(1)[0]
    if count > 1:
        raise AcriticError(f"In seeds, seed {seed} appears {count} times. Give each seed once.")
    return seed_list


def _parse_overrides(options: Mapping[str, Any], steps: float | None) -> dict[str, Any]:
    """Return the options that `resume` changes, converted from text where they came from flags."""
    check_setting_names(options, dict.fromkeys(RESUME_OPTIONS + LEARNING_RATE_SETTINGS), "resume")
    if steps is not None:
        options = {**options, "steps": steps}
    definitions = get_setting_definitions(RunOptions)
    return {
        name: definitions[name].parse(value) if name in definitions else value
        for name, value in options.items()
    }


def _update_env_metadata(sweep: SeedSweep, factory: JobFactory) -> None:
    """Keep the sweep's fingerprints if its environments are unchanged, or record the new ones."""
    current = factory.metadata
    if any(identity.has_env_changed(sweep.metadata, current, role) for role in identity.ENV_ROLES):
        sweep.metadata |= {key: current.get(key) for key in identity.ENV_RECORD_KEYS}
    sweep.metadata["fingerprints"] = sweep.metadata["fingerprints"] or current["fingerprints"]
    factory.fingerprints = sweep.metadata["fingerprints"]


def _find_pending_seeds(
    sweep: SeedSweep, options: RunOptions, overrides: Mapping[str, Any]
) -> PendingSeeds:
    """Return the seeds that need more training under `options`, which include `overrides`."""
    results = {seed: sweep.read_seed_result(seed) for seed in sweep.seeds}
    max_step = max(result["steps"] for result in results.values())
    if overrides.get("steps", max_step) < max_step:
        raise AcriticError(
            f"steps={overrides['steps']} is the new total, and a seed has taken {max_step:,} steps "
            "already. Give at least that many."
        )
    limits = {name: getattr(options, name) for name in STOPPING_OPTIONS}
    pending: PendingSeeds = {}
    for seed, result in results.items():
        # An earlier `resume` may have been interrupted before its overrides reached this seed.
        unapplied = {}
        with contextlib.suppress(AcriticError):
            stored = sweep.read_seed_metadata(seed)["options"]
            unapplied = {name: value for name, value in limits.items() if stored.get(name) != value}
        if not options.has_time_budget and result["steps"] > options.steps:
            unapplied.pop("steps", None)
        can_continue = options.has_time_budget or result["status"] != "finished"
        has_new_limit = bool(unapplied or overrides.keys() & STOPPING_OPTIONS)
        is_completed = result["status"] in COMPLETED_STATUSES
        if not is_completed or "steps" in unapplied or (can_continue and has_new_limit):
            pending[seed] = unapplied | dict(overrides)
    if pending:
        return pending
    # Every seed has completed. As for a single run, those that stopped early continue to `steps`.
    return {seed: overrides for seed in sweep.seeds if results[seed]["status"] != "finished"}


def _train_sweep(
    sweep: SeedSweep,
    factory: JobFactory,
    pending: PendingSeeds,
    pool: JobPool,
    display: Display,
    is_temporary: bool,
) -> list[SeedRun]:
    """Train the `pending` seeds, show a summary, and return the runs of all the sweep's seeds."""
    sweep.create_seed_directories()
    prepared_run = factory.prepared_run
    if pending:
        header = (
            f"{prepared_run.title}: {format_count(len(pending), 'seed')} of "
            f"{messages.format_budget(prepared_run)}, {pool.describe_capacity(len(pending))}"
        )
        if completed_count := len(sweep.seeds) - len(pending):
            header += f"; {completed_count} done already"
        for line in (header, *messages.list_findings(prepared_run)):
            display.show_message(line)
    seed_jobs = [SeedJob(f"seed {seed}", sweep, seed, factory, pending[seed]) for seed in pending]
    errors, signals = train_seeds(seed_jobs, pool, display)
    algorithm = prepared_run.algorithm if prepared_run.algorithm.is_user_defined else None
    runs = [
        read_seed_run(sweep, seed, algorithm, errors.get(f"seed {seed}")) for seed in sweep.seeds
    ]
    if is_temporary:
        runs = [dataclasses.replace(run, path=None) for run in runs]
    display.show_summary(_format_summary(runs, None if is_temporary else sweep.path, prepared_run))
    raise_for_signals(signals, SweepInterrupted(runs))
    return runs


def _format_summary(runs: list[SeedRun], path: Path | None, prepared_run: PreparedRun) -> str:
    completed = [run for run in runs if run.status in COMPLETED_STATUSES]
    lines = [f"{len(completed)} of {len(runs)} seeds finished."]
    for status in ("failed", *EARLY_STOP_STATUSES):
        if seeds := [str(run.seed) for run in runs if run.status == status]:
            label = "Failed" if status == "failed" else f"Ended early, by {status}"
            lines.append(f"{label}: seed {', '.join(seeds)}")
    if returns := [run.final_score.mean for run in completed if run.final_score]:
        lines.append(
            f"Final returns: IQM {format_number(compute_iqm(returns))}, "
            f"from {format_number(min(returns))} to {format_number(max(returns))}"
        )
    if scored_runs := [(run.score.mean, run) for run in completed if run.score]:
        scored_runs.sort(key=lambda pair: pair[0])
        _, median_run = scored_runs[(len(scored_runs) - 1) // 2]
        lines.append(f"The median run, seed {median_run.seed}: {median_run.verdict}")
    if path:
        if len(completed) < len(runs):
            next_command = messages.format_command("resume", path, prepared_run)
        else:
            next_command = shlex.join(["acritic", "compare", str(path)])
        lines += [f"Saved in {path}", f"Next: {next_command}"]
    return "\n".join(lines)
