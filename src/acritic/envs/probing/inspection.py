"""Finds out, before training or evaluating, how an environment may be instantiated and seeded.

An instance that the user passed may be hardware, so it is never probed.
"""

import dataclasses
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from acritic.envs.action_masks import find_method, has_mask_in_info
from acritic.envs.probing import independence
from acritic.envs.probing.allocation import allocate_instances, exclude_reserved_instance
from acritic.envs.probing.attribute_checks import RunningStatisticsError
from acritic.envs.probing.effective_horizon import (
    DEFAULT_HORIZON,
    MAX_RESPONSE_STEPS,
    measure_horizon,
)
from acritic.envs.probing.file_checks import check_output_streams, check_periodic_files
from acritic.envs.probing.observation_offsets import find_initial_origins, may_need_origins
from acritic.envs.probing.repeatability import check_late_changes
from acritic.envs.probing.session import ProbeSession
from acritic.envs.properties import EnvProperties
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.step_validation import read_reset_obs
from acritic.envs.vector.gymnasium_vector import find_batched_mask_method
from acritic.envs.vector.sync import check_reset_takes_seed
from acritic.envs.wrapper_utils import iter_layers
from acritic.errors import AcriticError
from acritic.spaces.masks import MASK_METHOD
from acritic.user_code.module_data import hash_pickled_value

MAX_MEASURED_EPISODE_STEPS = 50_000
MIN_ENDLESS_EPISODE_STEPS = 1000  # a shorter unfinished episode says nothing about the length


@dataclasses.dataclass(frozen=True)
class ProbeRequirements:
    """What a run needs from probing. The defaults suit an evaluation.

    Attributes:
        env_count: The number of training environments, if instances are independent.
        min_env_count: The number that the user's settings require regardless.
        measures_episode_length: Whether to measure it where it could lower `env_count`.
        needs_episode_length: Whether to measure it unless there is a time limit.
        measures_horizon: Whether to measure the effective horizon, which decides `gamma`.
        uses_workers: Whether the user asked for worker processes.
        origins_seed: The seed of the first episode, if observation origins are needed.
        detects_periodic_files: Whether to spend up to a tenth of the steps on looking for numbered
            files that are written rarely, if the environment has a counter.
    """

    env_count: int = 1
    min_env_count: int = 1
    measures_episode_length: bool = False
    needs_episode_length: bool = False
    measures_horizon: bool = False
    uses_workers: bool = False
    origins_seed: int | None = None
    detects_periodic_files: bool = False


def probe_env(
    resolved_env: ResolvedEnv,
    steps: int,
    requirements: ProbeRequirements = ProbeRequirements(),
    *,
    enabled: bool = True,
    mask_seed: int | None = None,
    rejects_running_statistics: bool = True,
) -> ResolvedEnv:
    """Probe an environment. Closing `resolved_env` closes every instance that this builds.

    Args:
        resolved_env: An environment that hasn't been stepped.
        steps: The total environment steps of the run, to which the cost of probing is proportional.
        requirements: What the run needs.
        enabled: If false, the environment is assumed to follow Gymnasium's API.
        mask_seed: The seed of the first episode, if an action mask is to be detected.
        rejects_running_statistics: Whether a normalising wrapper is an error.

    Returns:
        `resolved_env` with its `properties` and `origins`, and with the mask source in its codec.
        It has no `factory` if the run must use a single instance.

    Raises:
        AcriticError: If a wrapper keeps running statistics, or a constructor modifies shared data.
    """
    if rejects_running_statistics:
        _reject_normalising_wrappers(resolved_env.env)
    is_host_env = resolved_env.jax_env is None
    detects_mask = mask_seed is not None and bool(resolved_env.codec.actions.nvec)
    if detects_mask:
        resolved_env = _add_mask_source(resolved_env, _has_mask_method(resolved_env))
        # Only a reset shows whether `info` has a mask.
        detects_mask = is_host_env and resolved_env.codec.options.mask is None
    if enabled and is_host_env and resolved_env.factory:
        return _probe_instances(resolved_env, steps, requirements, detects_mask)
    detects_origins = (
        is_host_env
        and requirements.origins_seed is not None
        and may_need_origins(resolved_env.codec.observations)
    )
    if detects_mask or detects_origins:
        seed = mask_seed if detects_mask else requirements.origins_seed
        resolved_env = _inspect_first_reset(resolved_env, seed, detects_mask, detects_origins)
    return apply_properties(resolved_env, resolved_env.properties)


def apply_properties(resolved_env: ResolvedEnv, properties: EnvProperties) -> ResolvedEnv:
    """Return `resolved_env`, which hasn't been stepped, with `properties` that are known."""
    if resolved_env.factory and not properties.needs_one_instance:
        resolved_env.pool.idle_envs = exclude_reserved_instance(resolved_env, [resolved_env.env])
    return _attach_properties(resolved_env, properties)


def _attach_properties(resolved_env: ResolvedEnv, properties: EnvProperties) -> ResolvedEnv:
    factory = None if properties.needs_one_instance else resolved_env.factory
    return dataclasses.replace(resolved_env, properties=properties, factory=factory)


def _probe_instances(
    resolved_env: ResolvedEnv, steps: int, requirements: ProbeRequirements, detects_mask: bool
) -> ResolvedEnv:
    session = ProbeSession(resolved_env, steps, detects_mask)
    script_hash = _hash_script_variables(resolved_env)
    independence.run_first_instance(session)
    session.update_properties(has_side_effects=_hash_script_variables(resolved_env) != script_hash)

    has_second_instance = independence.add_second_instance(session)
    # Stepping a second instance could overwrite the numbered files of the first.
    needs_local_instances = requirements.min_env_count > 1 and not requirements.uses_workers
    may_step_second = needs_local_instances or not session.properties.writes_numbered_files
    if has_second_instance and check_output_streams(session):
        # The second constructor has truncated the file that the first instance holds open.
        resolved_env = _replace_all_instances(resolved_env)
    elif has_second_instance and may_step_second:
        try:
            independence.compare_two_instances(session)
        except AcriticError:
            raise
        except Exception as error:  # as from a lock or a licence that the other instance holds
            resolved_env = _replace_all_instances(resolved_env)
            independence.confirm_conflict(session, error, resolved_env.env)
        else:
            _measure_episode_length(session, requirements)
            if requirements.measures_horizon:
                _measure_effective_horizon(session)
            check_late_changes(session)
            if requirements.detects_periodic_files:
                check_periodic_files(session, needs_local_instances)

    allocate_instances(session, requirements.env_count, requirements.min_env_count)
    origins = session.first.observations.find_origins()
    resolved_env = dataclasses.replace(resolved_env, codec=session.first.codec, origins=origins)
    return _attach_properties(resolved_env, session.build_properties())


def _replace_all_instances(resolved_env: ResolvedEnv) -> ResolvedEnv:
    """Close every instance, and return `resolved_env` with a new one."""
    assert resolved_env.factory
    resolved_env.pool.close()
    return dataclasses.replace(resolved_env, env=resolved_env.pool.add(resolved_env.factory()))


def _measure_episode_length(session: ProbeSession, requirements: ProbeRequirements) -> None:
    steps = session.run_steps
    time_limit = session.resolved_env.max_episode_steps
    fits_two_episodes = time_limit and 2 * requirements.env_count * time_limit <= steps
    may_lower_env_count = (
        requirements.measures_episode_length
        and requirements.env_count > 1
        and session.properties.is_independent
        and not fits_two_episodes
    )
    if may_lower_env_count or (requirements.needs_episode_length and not time_limit):
        max_steps = min(steps // 4, MAX_MEASURED_EPISODE_STEPS)
        length = session.second.measure_episode_length(max_steps) or time_limit
        if length is None and max_steps >= MIN_ENDLESS_EPISODE_STEPS:
            length = steps  # the episode is taken to be endless
        session.update_properties(episode_length=length)


def _measure_effective_horizon(session: ProbeSession) -> None:
    if not session.behaves_identically or session.relation not in ("independent", "stateful"):
        return  # a difference between the instances wouldn't be due to their actions
    is_sparse = session.build_properties().is_sparse
    max_steps = min(session.run_steps // 5, 6 * MAX_RESPONSE_STEPS)
    horizon = measure_horizon(session.first, session.second, max_steps)
    if horizon and not (is_sparse and horizon < DEFAULT_HORIZON):
        session.update_properties(effective_horizon=horizon)


def _hash_script_variables(resolved_env: ResolvedEnv) -> int:
    """Hash the factory's pickle, which includes the variables that a script's class uses."""
    if resolved_env.is_published:
        return 0
    return hash_pickled_value(getattr(resolved_env.factory, "source", None))


def _reject_normalising_wrappers(env: Any) -> None:
    for layer in iter_layers(env):
        has_statistics = {"obs_rms", "return_rms"} & getattr(layer, "__dict__", {}).keys()
        if has_statistics and getattr(layer, "update_running_mean", True):
            raise RunningStatisticsError(type(layer).__name__)


def _has_mask_method(resolved_env: ResolvedEnv) -> bool:
    env = _get_first_env(resolved_env)
    if isinstance(env, VectorEnv):
        return bool(find_batched_mask_method(env))
    return bool(find_method(env, MASK_METHOD))


def _add_mask_source(resolved_env: ResolvedEnv, has_separate_mask: bool) -> ResolvedEnv:
    codec = resolved_env.codec
    mask = codec.choose_mask_source(lambda: has_separate_mask)
    return dataclasses.replace(resolved_env, codec=codec.with_options(mask=mask))


def _inspect_first_reset(
    resolved_env: ResolvedEnv, seed: int | None, detects_mask: bool, detects_origins: bool
) -> ResolvedEnv:
    """Find a mask in `info` and the origins from one reset, which the run then uses as its own."""
    env = _get_first_env(resolved_env)
    check_reset_takes_seed(env)
    result = env.reset(seed=seed)
    obs = read_reset_obs(result)
    if resolved_env.factory:
        resolved_env = dataclasses.replace(resolved_env, first_reset=(seed, result))
    elif not (resolved_env.is_owned or isinstance(env, VectorEnv)):
        resolved_env = dataclasses.replace(resolved_env, pending_reset=[result])
    if detects_origins:
        origins = find_initial_origins(resolved_env.codec.observations, obs, env)
        resolved_env = dataclasses.replace(resolved_env, origins=origins)
    if detects_mask:
        resolved_env = _add_mask_source(resolved_env, has_mask_in_info(result[1]))
    return resolved_env


def _get_first_env(resolved_env: ResolvedEnv) -> Any:
    """Return `env`, or the first sub-environment if it is a plain `SyncVectorEnv`."""
    env = resolved_env.env
    return env.envs[0] if type(env) is SyncVectorEnv else env
