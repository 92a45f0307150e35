"""Prepare a new or resumed run: the I/O that comes before and after `resolve_config`."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from acritic import registry
from acritic.algorithm import Algorithm
from acritic.datasets.dataset import OfflineDataset, find_mask_source, read_dataset
from acritic.envs.goal_reward import GoalReward
from acritic.envs.jax_env import get_jax_env_attribute
from acritic.envs.offline_env import OfflineEnv, create_offline_env
from acritic.envs.probing.inspection import ProbeRequirements, apply_properties, probe_env
from acritic.envs.properties import EnvProperties
from acritic.envs.resolution import ResolvedEnv, get_source_name, resolve_env, restore_env_source
from acritic.envs.vector.factory import MAX_AUTO_WORKERS, make_vec_env
from acritic.envs.vector.gymnasium_vector import GymnasiumVecEnv
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.envs.wrapper_utils import unwrap_env
from acritic.errors import AcriticError
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.runs import directory, identity, loggers
from acritic.runs.loading import FilePath, read_trained_policy, select_policy_file
from acritic.settings import AUTO, check_setting_names, get_setting_definitions
from acritic.spaces.codec import SpaceCodec
from acritic.storage import files
from acritic.storage.migrations import Metadata
from acritic.training.codec_options import (
    apply_algorithm_options,
    choose_codec_options,
    select_goal_reward,
    uses_observation_origins,
)
from acritic.training.config import EnvDescription, RunConfig, UserConfig
from acritic.training.config_resolution import (
    adapt_algorithm,
    get_first_episode_seed,
    plan_probing,
    resolve_config,
)
from acritic.training.demonstrations import (
    BaselineScores,
    ExpertInputs,
    collect_demonstrations,
    evaluate_baseline,
)
from acritic.training.options import LEARNING_RATE_SETTINGS, MAX_TOTAL_STEPS, RunOptions
from acritic.training.prepared_run import PreparedRun, RunSources
from acritic.utils import jax_runtime


class _EnvSource(NamedTuple):
    """The arguments of `resolve_env`."""

    env: Any
    kwargs: Mapping[str, Any] | None


@contextlib.contextmanager
def prepare_run(
    sources: RunSources,
    settings: Mapping[str, Any],
    preset: str | None = None,
    start_from: Policy | FilePath | None = None,
    expert_inputs: ExpertInputs | None = None,
    is_remote: bool = False,
) -> Iterator[PreparedRun]:
    """Open and probe the environments of a new run, and resolve its configuration.

    Args:
        sources: The algorithm and the environments, as the user passed them.
        settings: The algorithm's settings and the run options together.
        preset: The name of the algorithm's preset, if any.
        start_from: A policy, or its path, that provides the initial networks.
        expert_inputs: The teacher, the dataset and the baseline.
        is_remote: Whether the run trains on another machine. If so, this machine's GPU doesn't
            determine the number of environments.

    Yields:
        The prepared run. Its environments are closed on exit.

    Raises:
        AcriticError: If an argument is invalid, or contradicts another or the environment.
    """
    jax_runtime.configure_jax()
    start_time = time.perf_counter()
    user_config, experts = _parse_settings(sources, settings, preset, expert_inputs)
    with contextlib.ExitStack() as stack:
        sources, env, eval_env = _open_new_envs(stack, sources, experts.data)
        initial_policy = _load_initial_policy(start_from, user_config.algorithm, env)
        user_config = dataclasses.replace(
            user_config,
            initial_policy_settings=(
                initial_policy.origin["algorithm"]["settings"] if initial_policy else None
            ),
            has_demonstrations=experts.has_demonstrations,
            is_remote=is_remote,
        )
        options = user_config.options
        env = _probe_training_env(env, user_config, initial_policy, experts)
        if eval_env:
            eval_env = eval_env.with_stored_codec(env.codec.deployed, "The training environment")
            eval_env = probe_env(eval_env, options.nominal_steps, enabled=options.probe)
        config = _resolve_config_for_envs(user_config, env, eval_env)
        prepared_run = PreparedRun(sources, config, env, eval_env, start_time, initial_policy)
        yield _load_expert_inputs(prepared_run, experts)


def _parse_settings(
    sources: RunSources,
    settings: Mapping[str, Any],
    preset: str | None,
    expert_inputs: ExpertInputs | None,
) -> tuple[UserConfig, ExpertInputs]:
    """Split `settings` between the algorithm and the run options, and validate both."""
    base_algorithm = registry.find_algorithm(sources.algorithm)
    algorithm_class = registry.get_algorithm_class(base_algorithm)
    definitions = get_setting_definitions(algorithm_class)
    option_definitions = get_setting_definitions(RunOptions)
    experts, further_settings = (expert_inputs or ExpertInputs()).split_settings(definitions)
    settings = {**settings, **further_settings}
    check_setting_names(settings, definitions | option_definitions, algorithm_class.__name__)
    options = RunOptions(**{k: v for k, v in settings.items() if k in option_definitions})
    algorithm_settings = {k: v for k, v in settings.items() if k not in option_definitions}
    algorithm = registry.create_algorithm(base_algorithm, preset, algorithm_settings)
    return UserConfig(algorithm, options), experts


def _open_env(stack: contextlib.ExitStack, source: _EnvSource) -> ResolvedEnv:
    return stack.enter_context(contextlib.closing(resolve_env(*source)))


def _open_new_envs(
    stack: contextlib.ExitStack, sources: RunSources, data: Any
) -> tuple[RunSources, ResolvedEnv, ResolvedEnv | None]:
    """Return `sources` with their defaults filled in, and the environments that they name."""
    offline_env = None if data is None else create_offline_env(sources.env, data)
    env = _open_env(stack, _EnvSource(offline_env or sources.env, sources.env_kwargs))
    if offline_env:
        sources = dataclasses.replace(sources, env=None)
    if sources.eval_env is None and sources.eval_env_kwargs is None:
        return sources, env, None
    if sources.eval_env is None:
        sources = dataclasses.replace(sources, eval_env=sources.env)
    return sources, env, _open_env(stack, _EnvSource(sources.eval_env, sources.eval_env_kwargs))


def _load_initial_policy(
    start_from: Policy | FilePath | None, algorithm: Algorithm, env: ResolvedEnv
) -> Policy | None:
    if start_from is None:
        return None
    if isinstance(start_from, Policy):
        policy = start_from
    else:
        user_algorithm = algorithm if algorithm.is_user_defined else None
        policy = read_trained_policy(select_policy_file(start_from), user_algorithm)
    policy.codec.check_compatible(env.codec, "The policy in start_from")
    return policy


def _probe_training_env(
    env: ResolvedEnv, user_config: UserConfig, initial_policy: Policy | None, experts: ExpertInputs
) -> ResolvedEnv:
    """Return `env` with the results of probing, and with the codec that the run trains with."""
    options, description = user_config.options, _describe_env(env)
    algorithm = adapt_algorithm(user_config, description)
    apply_algorithm_options(algorithm, env.codec)  # rejects invalid settings before any step
    seeks_mask = algorithm.action_masks and not description.is_offline
    env = probe_env(
        env,
        options.nominal_steps,
        plan_probing(algorithm, user_config, description),
        enabled=options.probe,
        mask_seed=get_first_episode_seed(options) if seeks_mask else None,
    )
    env_options = env.codec.options
    if algorithm.action_masks and description.is_offline:
        mask_source = find_mask_source(experts.data, env.codec, experts.data_columns)
        env_options = env_options._replace(mask=mask_source)
    if initial_policy:
        _check_masks_match(bool(env_options.mask), bool(initial_policy.codec.options.mask))
        env = env.with_stored_codec(initial_policy.codec, "The policy in start_from")
        env_options = env.codec.options
    elif uses_observation_origins(algorithm):
        env_options = env_options._replace(origins=env.origins)
    goal_reward = select_goal_reward(algorithm, lambda: GoalReward.from_resolved_env(env))
    goals = env.codec.goals if goal_reward else None
    return env.with_codec_options(choose_codec_options(algorithm, env_options, goals))


def _check_masks_match(has_run_masks: bool, has_policy_masks: bool) -> None:
    if has_run_masks and not has_policy_masks:
        raise AcriticError(
            "env has action masks, but the policy in start_from was trained without them. "
            "To ignore them, set action_masks to false."
        )
    if has_policy_masks and not has_run_masks:
        raise AcriticError(
            "The policy in start_from has action masks, but this run has none. Pass an env that "
            "provides them, and leave action_masks on."
        )


def _describe_env(env: ResolvedEnv) -> EnvDescription:
    """Return the facts about `env` that can be read from its attributes."""
    return EnvDescription(
        name=env.name,
        spec=env.codec.build_spec(env.max_episode_steps),
        properties=env.properties,
        fixed_env_count=env.fixed_env_count,
        is_owned=env.is_owned,
        is_offline=isinstance(env.env, OfflineEnv),
        is_vector=env.is_vector,
        supports_compiled_engine=env.jax_env is not None,
        has_jax_port=env.has_jax_port,
        critic_only=tuple(get_jax_env_attribute(env.jax_env, "critic_only")),
        needs_gpu=bool(get_jax_env_attribute(env.jax_env, "needs_gpu")),
    )


def _describe_training_env(env: ResolvedEnv, user_config: UserConfig) -> EnvDescription:
    """Extend `_describe_env` with the facts that require a `VecEnv`."""
    description = _describe_env(env)
    if env.is_vector:
        vec_env = make_vec_env(env, env.fixed_env_count or 1)
        if isinstance(vec_env, GymnasiumVecEnv):
            return dataclasses.replace(
                description,
                has_reset_steps=vec_env.has_reset_steps,
                can_reset_individually=vec_env.can_reset_individually,
            )
    if env.jax_env is None:
        return description
    # `is_expensive` and `info_keys` trace the environment, so they are read only if needed.
    jax_vec_env = JaxVecEnv.from_resolved_env(env)
    has_gpu = user_config.options.device != "cpu" and bool(jax_runtime.get_gpu_devices())
    has_cost_limit = user_config.algorithm.cost_limit is not None
    return dataclasses.replace(
        description,
        has_gpu=has_gpu,
        is_expensive=has_gpu and jax_vec_env.is_expensive,
        lacks_cost=has_cost_limit and "cost" not in jax_vec_env.info_keys,
    )


def _resolve_config_for_envs(
    user_config: UserConfig, env: ResolvedEnv, eval_env: ResolvedEnv | None
) -> RunConfig:
    eval_description = None
    if eval_env:
        eval_description = dataclasses.replace(
            _describe_env(eval_env),
            is_training_instance=unwrap_env(eval_env.env) is unwrap_env(env.env),
        )
    config = resolve_config(user_config, _describe_training_env(env, user_config), eval_description)
    if config.options.tensorboard:
        loggers.TensorBoardLogger.import_backend()  # reports a missing extra before training
    return config


def _load_expert_inputs(prepared_run: PreparedRun, experts: ExpertInputs) -> PreparedRun:
    """Return `prepared_run` with its dataset, the teacher's transitions and the baseline scores."""
    config, env = prepared_run.config, prepared_run.env
    _check_expert_inputs(prepared_run, experts)
    dataset = None
    if experts.data is not None:
        dataset = read_dataset(experts.data, env.codec, experts.data_columns)
        if dataset.has_gaps:
            warnings.warn(dataset.summary, stacklevel=1)
    teacher_steps = 0
    if experts.teacher is not None:
        demonstrations, teacher_steps = collect_demonstrations(
            experts.teacher, env, config.total_steps
        )
        dataset = dataset.concatenate(demonstrations) if dataset else demonstrations
    baseline = experts.teacher if experts.baseline is None else experts.baseline
    baseline_scores = None
    if baseline is not None:
        baseline_scores = evaluate_baseline(
            baseline, prepared_run.eval_env or env, config.options, config.total_steps
        )
    return dataclasses.replace(
        prepared_run, dataset=dataset, teacher_steps=teacher_steps, baseline=baseline_scores
    )


def _check_expert_inputs(prepared_run: PreparedRun, experts: ExpertInputs) -> None:
    if experts.data_columns is not None and experts.data is None:
        raise AcriticError(
            "data_columns names the columns of data, but data is missing. "
            "Pass data, or omit data_columns."
        )
    if experts.teacher is not None and prepared_run.config.is_offline:
        raise AcriticError(
            "teacher needs an environment to act in, but this run has only spaces. "
            "Pass an environment as env, or omit teacher."
        )
    if experts.teacher is not None and prepared_run.initial_policy:
        raise AcriticError(
            "teacher can't be combined with start_from, because each initialises the policy. "
            "Pass only one of them."
        )
    if experts.baseline is not None and not prepared_run.config.is_evaluated:
        raise AcriticError(
            "baseline needs an environment to be evaluated in, but this run has only spaces. "
            "Give eval_env, or omit baseline."
        )


@contextlib.contextmanager
def prepare_resumed_run(
    sources: RunSources, metadata: Metadata, metadata_path: Path, overrides: Mapping[str, Any]
) -> Iterator[PreparedRun]:
    """Reopen the environments of a stored run, and resolve its stored configuration.

    Args:
        sources: The user's code and arguments that the run directory can't provide.
        metadata: The content of `run.json`.
        metadata_path: The path of that file.
        overrides: New values for run options and learning rates.

    Yields:
        The prepared run. Its environments are closed on exit.

    Raises:
        AcriticError: If `metadata` is damaged, or the arguments don't match the stored run.
    """
    jax_runtime.configure_jax()
    start_time = time.perf_counter()
    # This is outside `guard_read`, which would blame the file for an error in the user's code.
    user_algorithm = sources.algorithm and registry.find_algorithm(sources.algorithm)
    with files.guard_read(metadata_path):
        stored_config = _read_stored_config(metadata, user_algorithm)
        codec = SpaceCodec.from_dict(metadata["spaces"])
        env_sources = _restore_env_sources(sources, metadata, codec)
        stored_properties = {
            role: EnvProperties(**values) for role, values in metadata["examination"].items()
        }
        dataset, teacher_steps, baseline = None, 0, None
        if data := metadata["data"]:
            dataset_path = metadata_path.with_name(directory.DATASET_FILE)
            dataset = OfflineDataset.load(dataset_path, data["digest"])
            teacher_steps = int(data["taught_steps"])
        if metadata["baseline"]:
            baseline = BaselineScores(*map(Evaluation.from_dict, metadata["baseline"]))
    user_config = _apply_overrides(stored_config, overrides)
    with contextlib.ExitStack() as stack:
        envs = {}
        for role, source in env_sources.items():
            env = _open_env(stack, source)
            env = env.with_stored_codec(codec if role == "env" else codec.deployed, "This run")
            envs[role] = _restore_properties(
                env, role, metadata, stored_properties.get(role), user_config
            )
        env, eval_env = envs["env"], envs.get("eval_env")
        config = _resolve_config_for_envs(user_config, env, eval_env)
        evaluated_role = "eval_env" if eval_env else "env"
        if identity.has_env_changed(metadata, identity.describe_envs(envs), evaluated_role):
            baseline = None  # its scores are from another environment
        yield PreparedRun(
            sources,
            config,
            env,
            eval_env,
            start_time,
            dataset=dataset,
            teacher_steps=teacher_steps,
            baseline=baseline,
        )


def _read_stored_config(metadata: Metadata, user_algorithm: Any) -> UserConfig:
    algorithm = registry.deserialise_algorithm(metadata["algorithm"], user_algorithm)
    options = RunOptions(**metadata["options"])
    explicit_names = set(metadata["explicit"])
    algorithm = algorithm.with_explicit_names(explicit_names & algorithm.to_dict().keys())
    options = options.with_explicit_names(explicit_names & options.to_dict().keys())
    if options.workers != AUTO:  # an untrusted directory must not start any number of processes
        options = options.with_resolved(workers=min(options.workers, MAX_AUTO_WORKERS))
    return UserConfig(algorithm, options, is_resumed=True)


def _apply_overrides(stored_config: UserConfig, overrides: Mapping[str, Any]) -> UserConfig:
    """Return `stored_config` with the learning rates and the run options in `overrides`."""
    learning_rates = {k: v for k, v in overrides.items() if k in LEARNING_RATE_SETTINGS}
    option_values = {k: v for k, v in overrides.items() if k not in LEARNING_RATE_SETTINGS}
    if stored_config.options.has_time_budget and "steps" in option_values:
        option_values.setdefault("minutes", None)  # `steps` replaces the time budget
    algorithm = stored_config.algorithm.replace(**learning_rates)
    options = stored_config.options.replace(**option_values)

    experience = algorithm.experience
    old_row_count, new_row_count = (
        experience.get_row_count(
            MAX_TOTAL_STEPS if each.has_time_budget else each.steps, algorithm.envs
        )
        for each in (stored_config.options, options)
    )
    if old_row_count != new_row_count and not experience.is_replay_buffer:
        raise AcriticError(
            f"steps can't change, because {type(experience).__name__}'s storage is sized by the "
            "run's steps. To extend a run, give its experience a capacity within the first total."
        )
    return dataclasses.replace(stored_config, algorithm=algorithm, options=options)


def _restore_env_sources(
    sources: RunSources, metadata: Metadata, codec: SpaceCodec
) -> dict[str, _EnvSource]:
    """Return the source of each environment by role. The user's arguments take precedence."""
    if metadata["data"] and metadata["data"]["is_alone"]:
        if sources.env is not None:
            raise AcriticError(
                "env can't be given, because this run trains on data alone. To continue in an "
                "environment, begin a new run with start_from."
            )
        source = _EnvSource(OfflineEnv(codec.observations.space, codec.actions.space), None)
    else:
        source = _EnvSource(*restore_env_source(metadata["env"], sources.env, sources.env_kwargs))

    eval_env, eval_kwargs, stored = sources.eval_env, sources.eval_env_kwargs, metadata["eval_env"]
    if stored and (eval_env is None or get_source_name(eval_env) == stored["name"]):
        eval_env, eval_kwargs = restore_env_source(stored, eval_env, eval_kwargs, "eval_env")
    elif eval_env is None and eval_kwargs is not None:
        eval_env = source.env
    if eval_env is None:
        return {"env": source}
    return {"env": source, "eval_env": _EnvSource(eval_env, eval_kwargs)}


def _restore_properties(
    env: ResolvedEnv,
    role: str,
    metadata: Metadata,
    stored_properties: EnvProperties | None,
    user_config: UserConfig,
) -> ResolvedEnv:
    """Return `env` with its stored properties, or probe it again if it has changed.

    Reusing the properties of an unchanged environment keeps the resumed run reproducible.
    """
    has_changed = identity.has_env_changed(metadata, identity.describe_envs({role: env}), role)
    if stored_properties is not None and env.factory and not has_changed:
        return apply_properties(env, stored_properties)
    env_count = user_config.algorithm.envs if role == "env" else 1
    return probe_env(
        env,
        user_config.options.nominal_steps,
        ProbeRequirements(env_count, min_env_count=env_count),
        enabled=user_config.options.probe,
        rejects_running_statistics=stored_properties is not None,
    )
