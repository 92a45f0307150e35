"""Decide every automatic setting of a run. These functions are pure: they do no I/O.

A setting that the user gave explicitly is either kept or rejected with an error that names it.
"""

import dataclasses

from acritic import registry
from acritic.algorithm import Algorithm
from acritic.clock import RandomStream
from acritic.envs.probing.effective_horizon import DEFAULT_HORIZON
from acritic.envs.probing.inspection import ProbeRequirements
from acritic.envs.seeding import derive_episode_seed
from acritic.errors import AcriticError
from acritic.settings import AUTO
from acritic.training import budget, device_placement
from acritic.training.codec_options import uses_observation_origins
from acritic.training.config import EnvDescription, RunConfig, UserConfig
from acritic.training.options import RunOptions

SINGLE_INSTANCE_EVAL_SHARE = 0.2


def resolve_config(
    user_config: UserConfig, env: EnvDescription, eval_env: EnvDescription | None = None
) -> RunConfig:
    """Return the configuration of a new or resumed run.

    Args:
        user_config: The requested settings or, for a resumed run, the stored ones.
        env: The training environment, after probing.
        eval_env: The evaluation environment, if the user passed one.

    Returns:
        The configuration, in which the engine and every algorithm setting are decided.

    Raises:
        AcriticError: If settings contradict each other or the environment.
    """
    # Decide the options first, because the engine determines whether a GPU steps the environments.
    options = _resolve_options(user_config, env, eval_env or env)

    # Decide `envs` next, because rollout and batch sizes depend on it.
    algorithm = _resolve_env_count(adapt_algorithm(user_config, env), options, user_config, env)
    saturates_gpu = device_placement.is_gpu_saturated(algorithm, options, env)

    # Let the algorithm choose its remaining settings for the expected length of the run.
    if saturates_gpu:
        expected_steps = budget.estimate_gpu_steps(algorithm, options)
    else:
        expected_steps = budget.estimate_steps(algorithm, options, env)
    spec = dataclasses.replace(
        env.spec,
        effective_horizon=env.properties.effective_horizon or DEFAULT_HORIZON,
        episode_length=env.properties.episode_length,
        on_gpu=saturates_gpu,
    )
    resolved = algorithm.resolve_auto_settings(spec, expected_steps)
    requested_steps = expected_steps if options.has_time_budget else options.steps

    has_no_spare_instance = env.properties.max_instances == resolved.envs > 1 and not eval_env
    config = RunConfig(
        algorithm=resolved,
        options=options,
        auto_setting_names=[name for name, value in algorithm.to_dict().items() if value == AUTO],
        total_steps=budget.round_to_whole_rollouts(resolved, env, requested_steps),
        schedules_follow_time=options.has_time_budget or 2 * expected_steps < options.steps,
        saturates_gpu=saturates_gpu,
        device_type=device_placement.get_device_type(options, env),
        prefers_gpu=device_placement.is_gpu_preferred(resolved, options, env),
        is_offline=env.is_offline,
        is_evaluated=not env.is_offline or eval_env is not None,
        evaluates_on_training_env=(
            has_no_spare_instance or _may_evaluation_interfere(resolved.envs, env, eval_env)
        ),
        evaluates_on_jax_port=options.engine == "compiled" and env.has_jax_port and not eval_env,
        has_no_spare_instance=has_no_spare_instance,
    )
    _check_cost_limit(config, env)
    _check_stop_at(config, env)
    return config


def adapt_algorithm(user_config: UserConfig, env: EnvDescription) -> Algorithm:
    """Return the algorithm, adapted to the action space, `start_from` and any demonstrations.

    This part of `resolve_config` needs no probing results, so it also determines what to probe.

    Raises:
        AcriticError: If the algorithm or an explicit setting can't be used with those.
    """
    algorithm = user_config.algorithm
    initial_settings = user_config.initial_policy_settings
    if initial_settings is not None:
        algorithm = algorithm.inherit_settings(dict(initial_settings))
    elif env.critic_only and not user_config.is_resumed:
        algorithm = algorithm.with_defaults(critic_only=",".join(env.critic_only))
    algorithm = registry.select_action_variant(algorithm, env.spec)
    if user_config.has_demonstrations:
        has_initial_policy = initial_settings is not None
        _check_demonstrations(algorithm, env.is_offline, has_initial_policy)
        algorithm = algorithm.with_dataset_defaults(env.is_offline, has_initial_policy)
    return algorithm


def _check_demonstrations(algorithm: Algorithm, is_offline: bool, has_initial_policy: bool) -> None:
    name = type(algorithm).__name__
    if algorithm.recurrent_state_size:
        raise AcriticError(
            "recurrent can't be combined with teacher or data, because their transitions have no "
            "recurrent states. Omit recurrent, and use history instead."
        )
    if has_initial_policy and not algorithm.supports_offline_learning:
        raise AcriticError(
            f"start_from can't be combined with teacher or data for {name}, which has no replay "
            "buffer. Pass only one of them."
        )
    if is_offline and not algorithm.supports_offline_learning:
        raise AcriticError(
            f"{name} learns only from its own steps, so it needs an environment. Pass one as env, "
            "or use an algorithm with a replay buffer, such as sac."
        )


def plan_probing(
    algorithm: Algorithm, user_config: UserConfig, env: EnvDescription
) -> ProbeRequirements:
    """Return what probing must measure for `algorithm`, the result of `adapt_algorithm`."""
    options = user_config.options
    worker_count = options.requested_worker_count
    origins_seed = None
    inherits_origins = user_config.initial_policy_settings is not None
    if uses_observation_origins(algorithm) and not (env.is_offline or inherits_origins):
        origins_seed = get_first_episode_seed(options)
    return ProbeRequirements(
        env_count=algorithm.envs,
        min_env_count=_get_min_env_count(algorithm, options),
        measures_episode_length=_is_env_count_automatic(algorithm, options),
        needs_episode_length=algorithm.needs_episode_length,
        measures_horizon=algorithm.gamma == AUTO,
        uses_workers=worker_count > 0,
        # This check takes a tenth of the steps, which may not fit within an explicit `eval_share`.
        detects_periodic_files=not options.has_evaluation_step_limit,
        origins_seed=origins_seed,
    )


def get_first_episode_seed(options: RunOptions) -> int:
    """Return the seed of the first episode of the first training environment."""
    return derive_episode_seed(options.seed, RandomStream.ENVIRONMENT, 0, 0)


def _resolve_options(
    user_config: UserConfig, env: EnvDescription, eval_env: EnvDescription
) -> RunOptions:
    """Return the options with `engine` decided, and `workers` and `eval_share` if they must be."""
    options, properties = user_config.options, env.properties
    # Each worker would restart a class-level or module-level file counter.
    if properties.needs_one_instance or properties.instance_relation == "numbering":
        options = options.with_required(str(properties.reason), workers=0)
    if options.has_evaluation_schedule and not user_config.is_resumed:
        options = options.with_defaults(eval_share=None)
    is_single_instance = not (eval_env.has_factory or eval_env.supports_compiled_engine)
    if options.eval_share == AUTO and is_single_instance:
        options = options.with_resolved(eval_share=SINGLE_INSTANCE_EVAL_SHARE)
    return options.with_resolved(engine=_select_engine(options, env))


def _select_engine(options: RunOptions, env: EnvDescription) -> str:
    worker_count = options.requested_worker_count
    if options.engine == "compiled" and not env.supports_compiled_engine:
        raise AcriticError(
            f"engine='compiled' needs a JAX environment, but {env.name} isn't one, and has no JAX "
            "port with these arguments and wrappers. Omit engine, or set it to 'host'."
        )
    if options.engine == "compiled" and worker_count:
        raise AcriticError(
            f"workers={worker_count} can't be used with engine='compiled', which steps all "
            "environments in one process. Omit workers, or set engine to 'host'."
        )
    if worker_count and not env.has_factory:
        raise AcriticError(
            f"workers={worker_count} can't be used: workers build their own environments, so they "
            "need a class, a factory or an id, but env is already built. Pass one of those as "
            "env, or omit workers."
        )
    if options.engine != AUTO:
        return options.engine
    return "compiled" if env.supports_compiled_engine and not worker_count else "host"


def _resolve_env_count(
    algorithm: Algorithm, options: RunOptions, user_config: UserConfig, env: EnvDescription
) -> Algorithm:
    """Return `algorithm` with `envs`, the number of parallel environments, decided."""
    properties, fixed_count = env.properties, env.fixed_env_count
    if user_config.is_resumed:
        if fixed_count not in (None, algorithm.envs):
            remedy = properties.reason or "Pass its class or a factory as env"
            raise AcriticError(
                f"This run has envs={algorithm.envs}, but env provides {fixed_count}. {remedy}."
            )
        return algorithm
    if fixed_count:
        reason = f"{env.name} has {fixed_count}, and only a class or a factory can build more"
        return algorithm.with_required(properties.reason or reason, envs=fixed_count)
    if not _is_env_count_automatic(algorithm, options):
        min_count = _get_min_env_count(algorithm, options)
        env_count = properties.choose_env_count(algorithm.envs, min_count, options.nominal_steps)
        reason = f"only {properties.max_instances} instances of {env.name} can be built"
        return algorithm.with_required(reason, envs=env_count)
    if not user_config.is_remote:
        gpu_steps = budget.estimate_gpu_steps(algorithm, options)
        if gpu_count := device_placement.choose_gpu_env_count(algorithm, options, env, gpu_steps):
            return algorithm.with_resolved(envs=gpu_count)
    return algorithm.with_resolved(
        envs=budget.limit_env_count(env, algorithm.envs, options.nominal_steps)
    )


def _is_env_count_automatic(algorithm: Algorithm, options: RunOptions) -> bool:
    return algorithm.is_unset("envs") and not options.requested_worker_count


def _get_min_env_count(algorithm: Algorithm, options: RunOptions) -> int:
    """Return the number of environments that an explicit `envs` or `workers` requires."""
    if "envs" in algorithm.explicit_names:
        return algorithm.envs
    return min(max(options.requested_worker_count, 1), algorithm.envs)


def _may_evaluation_interfere(
    env_count: int, env: EnvDescription, eval_env: EnvDescription | None
) -> bool:
    """Return whether stepping the evaluation environment could change a training episode."""
    is_same_env = eval_env is None or eval_env.is_training_instance
    relation = env.properties.instance_relation
    if not env.has_factory:
        return is_same_env or relation == "shared"
    return is_same_env and relation == "unverified" and env_count == 1


def _check_cost_limit(config: RunConfig, env: EnvDescription) -> None:
    cost_limit = config.algorithm.cost_limit
    if cost_limit is not None and (env.is_offline or env.lacks_cost):
        raise AcriticError(
            f'cost_limit={cost_limit:g} needs an environment whose step returns info["cost"], '
            f"but {env.name} doesn't. Add that key, or omit cost_limit."
        )


def _check_stop_at(config: RunConfig, env: EnvDescription) -> None:
    if config.options.stop_at is None:
        return
    if not config.is_evaluated:
        problem = "a run that trains on data alone needs eval_env"
    elif config.options.eval_every == 0:
        problem = "eval_every can't be 0. Omit eval_every or stop_at"
    elif config.has_no_spare_instance:
        env_count = config.algorithm.envs
        problem = f"one instance must be left for them. Lower envs to {env_count - 1}"
    elif config.evaluates_on_training_env and env.is_vector:
        problem = "a vector environment needs eval_env"
    else:
        return
    raise AcriticError(f"stop_at needs evaluations during training, so {problem}.")
