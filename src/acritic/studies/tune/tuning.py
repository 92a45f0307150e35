"""`tune`: search for settings, select the best on new seeds, and test it on further seeds."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acritic import registry
from acritic.algorithm import Algorithm
from acritic.errors import AcriticError, import_extra
from acritic.registry import AlgorithmLike, Preset
from acritic.runs.identity import inherit_fingerprints
from acritic.runs.loading import FilePath
from acritic.runs.progress import Display, create_display
from acritic.settings import get_setting_definitions
from acritic.storage import outputs
from acritic.studies.compare.comparison import Comparison, compare
from acritic.studies.compare.summaries import SCORE_OPTIONS
from acritic.studies.execution.batching import BatchLayout, choose_batch_layout
from acritic.studies.execution.cluster import ExecutorLike
from acritic.studies.execution.job_factory import JobFactory, parse_count
from acritic.studies.execution.pools import open_pool
from acritic.studies.seed_sweep import SEARCH_FILE, check_directory_unused, open_study_directory
from acritic.studies.tune.private_record import BEST_CONFIG_FILE, redact_config
from acritic.studies.tune.validation import CandidateTrainer, choose_final_settings
from acritic.training.demonstrations import ExpertInputs
from acritic.training.options import DEFAULT_STEPS
from acritic.training.prepared_run import PreparedRun, RunSources
from acritic.user_code.module_snapshot import pin_sources_temporarily
from acritic.utils.formatting import format_toml

if TYPE_CHECKING:
    from acritic.studies.tune.journal import Trial

REPORT_FILE = "report.html"
FINALIST_COUNT = 3
SEEDS_PER_FINALIST = 3
VECTORISED_ROUND_COUNT = 3  # so that later trials can use the results of earlier ones
SEED_OFFSET = 1_000_000  # between the first seeds of the trials, the finalists and the final test


@dataclasses.dataclass(frozen=True, repr=False)
class TuningResult:
    """The result of `tune`. Print it to see the final comparison."""

    settings: dict[str, Any]  # the fixed and tuned settings, as keyword arguments of `train`
    improved: bool  # whether the tuned settings are significantly better than the defaults
    verdict: str  # a sentence that explains the choice of `settings`
    comparison: Comparison  # of the tuned settings and the defaults, on held-out seeds
    trials: "list[Trial]"
    path: Path | None

    def __repr__(self) -> str:
        return f"{self.comparison}\n\n{self.verdict}"


def tune(
    algorithm: AlgorithmLike,
    env: Any,
    steps: float = DEFAULT_STEPS,
    *,
    trials: int = 30,
    out: FilePath | None = None,
    space: Mapping[str, object] | None = None,
    seeds: int = 5,
    jobs: int | None = None,
    executor: ExecutorLike = None,
    preset: Preset | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    start_from: Any = None,
    overwrite: bool = False,
    progress: bool | Display = True,
    **settings: Any,
) -> TuningResult:
    """Search for the settings with the best final return, and test them against the defaults.

    Arguments that are not listed here are those of `train_many`.

    Args:
        trials: The number of configurations to try. Repeating the call with a higher number
            continues the search.
        out: The directory for the search, best.toml and the report. It must be new, or hold the
            same search.
        space: The settings to search, instead of the default space. Each has a list of choices,
            a tuple `(low, high)`, or `{"low": ..., "high": ..., "log": True}`.
        seeds: The number of held-out seeds for the final comparison.
        overwrite: Whether to replace an edited best.toml or report in `out`.
        **settings: Settings that are fixed in every run.

    Returns:
        The selected settings, their comparison with the defaults, and every trial.

    Raises:
        AcriticError: If an argument is invalid, `out` holds another search, or every trial fails.
    """
    import_extra("optuna", "tune", "Tuning")
    from acritic.studies.tune.journal import SearchJournal, read_inherited_settings
    from acritic.studies.tune.search import run_trials, select_best_trials
    from acritic.studies.tune.space import build_default_space, describe_space, parse_space

    _reject_unsupported_settings(algorithm, settings)
    trials = parse_count("trials", trials)
    seeds = parse_count("seeds", seeds)
    jobs = None if jobs is None else parse_count("jobs", jobs)
    settings["steps"] = steps
    if out is not None:
        if not Path(out, SEARCH_FILE).expanduser().exists():
            check_directory_unused(Path(out).expanduser())
        settings = read_inherited_settings(Path(out).expanduser()) | settings
    run_inputs = {
        "preset": preset,
        "env_kwargs": env_kwargs,
        "eval_env": eval_env,
        "eval_env_kwargs": eval_env_kwargs,
        "start_from": start_from,
    }

    def create_factory(tuned_settings: dict[str, Any]) -> JobFactory:
        sources = RunSources(algorithm, env, env_kwargs, eval_env, eval_env_kwargs)
        return JobFactory.from_settings(
            sources, settings | tuned_settings, executor is not None, preset, start_from
        )

    factory = create_factory({})
    factory.check_supports_many_runs("tune")
    prepared_run = factory.prepared_run
    first_seed = prepared_run.options.seed
    prepared_run.options.replace(seed=first_seed + 3 * SEED_OFFSET)  # rejects a seed too large
    fixed_settings = _get_fixed_settings(settings, factory)
    if space is None:
        search_space = build_default_space(
            prepared_run.algorithm, prepared_run.spec, fixed_settings
        )
    else:
        search_space = parse_space(space, prepared_run.algorithm, fixed_settings)
    if not search_space:
        raise AcriticError("There is nothing to search. Fix fewer settings, or give a space.")
    config = _describe_search(factory) | {"space": describe_space(search_space), "seeds": seeds}
    trial_arguments = settings | {
        "tensorboard": False,
        "preset": preset,
        "start_from": prepared_run.initial_policy,
    }
    if executor is not None and prepared_run.options.engine == "compiled":
        # Otherwise a worker's GPU could change `envs`, and trials would differ from later runs.
        trial_arguments["envs"] = prepared_run.algorithm.envs

    jobs = factory.resolve_job_limit(jobs)
    max_run_count = max(trials, FINALIST_COUNT * SEEDS_PER_FINALIST, 2 * seeds)
    layout = _choose_trial_layout(prepared_run, search_space, trials)
    with (
        pin_sources_temporarily(factory.module_sources),
        inherit_fingerprints(factory.fingerprints),
        open_pool(executor, jobs, max_run_count, factory.uses_gpu, layout) as pool,
        open_study_directory(out) as path,
    ):
        journal = SearchJournal(path, config, search_space)
        journal.private_record.store_envs(factory.metadata, run_inputs, bool(journal.trials))
        config_path = path / BEST_CONFIG_FILE
        overwrite_config = overwrite or journal.private_record.has_config_backup()
        outputs.check_output_path(path / REPORT_FILE, "report", overwrite)
        outputs.check_output_path(config_path, "configuration", overwrite_config)
        trainer = CandidateTrainer(pool, progress, None if out is None else path)

        # Stage 1: run each trial on one seed.
        display = create_display(progress)
        signals = run_trials(journal, trials, factory, trial_arguments, pool, display)
        trainer.raise_if_interrupted(signals)

        # Stage 2: select a winner among the best trials, on new seeds.
        best_trials = select_best_trials(journal.trials, FINALIST_COUNT)
        if not best_trials:
            raise AcriticError(
                "Every trial failed. Fix the cause, and repeat the command. "
                f"The last error: {journal.trials[-1].error}"
            )
        finalists = {f"trial-{trial.number}": trial.settings for trial in best_trials}
        factories = {name: create_factory(finalists[name]) for name in finalists}
        selection_seeds = [first_seed + SEED_OFFSET + index for index in range(SEEDS_PER_FINALIST)]
        winner = trainer.select_candidate(path / "finalists", factories, selection_seeds)

        # Stage 3: compare the winner with the defaults, on seeds that selected nothing.
        test_seeds = [first_seed + 2 * SEED_OFFSET + index for index in range(seeds)]
        candidates = {"defaults": factory, winner: factories[winner]}
        sweeps = trainer.train_candidates(path / "final", candidates, test_seeds)
        comparison = compare(
            [sweep.path for sweep in sweeps],
            out=path / REPORT_FILE,
            overwrite=overwrite,
            same_task=True,  # `store_envs` has verified this
        )
        decision = choose_final_settings(comparison, winner)

        best_settings = {name: value for name, value in run_inputs.items() if value is not None}
        best_settings |= _get_instance_settings(algorithm) | fixed_settings
        if decision.uses_tuned_settings:
            best_settings |= finalists[winner]
        toml = format_toml(redact_config(best_settings), [prepared_run.title, decision.explanation])
        with outputs.write_output(config_path, "configuration", overwrite_config) as temporary_path:
            temporary_path.write_text(toml, encoding="utf-8")
    return TuningResult(
        settings=best_settings,
        improved=decision.is_significant,
        verdict=decision.explanation,
        comparison=comparison,
        trials=journal.trials,
        path=trainer.output_directory,
    )


def _reject_unsupported_settings(algorithm: AlgorithmLike, settings: Mapping[str, Any]) -> None:
    definitions = get_setting_definitions(
        registry.get_algorithm_class(registry.find_algorithm(algorithm))
    )
    # REINFORCE has a setting of its own that is also named `baseline`.
    expert_inputs, _ = ExpertInputs(*map(settings.get, ExpertInputs._fields)).split_settings(
        definitions
    )
    unsupported = expert_inputs._asdict() | {"cost_limit": settings.get("cost_limit")}
    for name, value in unsupported.items():
        if value is not None:
            raise AcriticError(
                f"tune compares unconstrained returns from scratch, so it can't take {name}. "
                f"Tune without {name}, and pass it to train afterwards."
            )


def _choose_trial_layout(
    prepared_run: PreparedRun, search_space: Mapping[str, Any], trial_count: int
) -> BatchLayout | None:
    """Vectorise trials only if every searched setting is a float, which is traced."""
    definitions = get_setting_definitions(type(prepared_run.algorithm))
    if not all(float in definitions[name].allowed_types for name in search_space):
        return None
    return choose_batch_layout(prepared_run, math.ceil(trial_count / VECTORISED_ROUND_COUNT))


def _get_fixed_settings(settings: Mapping[str, Any], factory: JobFactory) -> dict[str, Any]:
    """Return the parsed values of `settings`, which are text if they came from flags."""
    values = factory.metadata["options"] | factory.prepared_run.algorithm.to_dict()
    return {name: values[name] for name in settings if name != "seed"}


def _get_instance_settings(algorithm: AlgorithmLike) -> dict[str, Any]:
    """Return the settings that an instance such as `SAC(width=256)` was given."""
    instance = registry.find_algorithm(algorithm)
    if not isinstance(instance, Algorithm):
        return {}
    settings = instance.to_dict()
    return {name: value for name, value in settings.items() if not instance.is_unset(name)}


def _describe_search(factory: JobFactory) -> dict[str, Any]:
    """Return the values that must stay equal for earlier and later trials to be comparable."""
    metadata = factory.metadata
    return {
        "algorithm": metadata["algorithm"]["name"],
        **metadata["algorithm"]["settings"],
        **{name: metadata["options"][name] for name in (*SCORE_OPTIONS, "seed", "eval_episodes")},
        "env": metadata["env"],
        "eval_env": metadata["eval_env"],
        "start_from": bool(factory.prepared_run.initial_policy),
    }
