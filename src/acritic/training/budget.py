"""Convert a run's budget of steps or minutes into step counts."""

import math

from acritic import registry
from acritic.algorithm import Algorithm
from acritic.errors import AcriticError
from acritic.training.config import EnvDescription
from acritic.training.options import DEFAULT_STEPS, MAX_TOTAL_STEPS, RunOptions

# Rough seconds of updates per environment step on a CPU.
REPLAY_SECONDS_PER_STEP = 2e-4
ON_POLICY_SECONDS_PER_STEP = 2e-5
# Rough seconds per step on a GPU, including the step of a robot simulator.
GPU_REPLAY_SECONDS_PER_STEP = 1e-5
GPU_ON_POLICY_SECONDS_PER_STEP = 2e-6
# The assumed step time of an instance that the user passed. It may be hardware, so it isn't timed.
UNPROBED_SECONDS_PER_STEP = 0.01
# A JAX environment isn't probed. Its episodes are assumed to reach a time limit above this.
LONG_TIME_LIMIT = 1000


def estimate_steps(algorithm: Algorithm, options: RunOptions, env: EnvDescription) -> int:
    """Return the number of steps that the automatic settings should be chosen for.

    This is `options.steps`, unless `minutes` is the budget or will stop a slow environment sooner.
    """
    properties = env.properties
    if options.minutes is None or not (options.has_time_budget or properties.is_slow):
        return options.nominal_steps
    experience = algorithm.resolve_auto_settings(env.spec, DEFAULT_STEPS).experience
    if experience.updates_per_step:
        update_seconds = REPLAY_SECONDS_PER_STEP
    else:
        update_seconds = ON_POLICY_SECONDS_PER_STEP
    if not (env.is_owned or env.supports_compiled_engine):
        step_seconds = UNPROBED_SECONDS_PER_STEP
    elif properties.is_slow:  # workers step the instances of a slow environment in parallel
        step_seconds = properties.step_seconds / algorithm.envs
    else:
        step_seconds = properties.step_seconds
    steps = _convert_minutes_to_steps(options.minutes, update_seconds + step_seconds)
    return steps if options.has_time_budget else min(steps, options.steps)


def estimate_gpu_steps(algorithm: Algorithm, options: RunOptions) -> int:
    """Return the counterpart of `estimate_steps` for environments that saturate a GPU."""
    if not options.has_time_budget:
        return options.steps
    if algorithm.is_off_policy:
        seconds_per_step = GPU_REPLAY_SECONDS_PER_STEP
    else:
        seconds_per_step = GPU_ON_POLICY_SECONDS_PER_STEP
    return _convert_minutes_to_steps(options.minutes or 0, seconds_per_step)


def _convert_minutes_to_steps(minutes: float, seconds_per_step: float) -> int:
    """Round down to a power of 2, so that timing noise seldom changes the settings."""
    steps = min(max(60 * minutes / seconds_per_step, 16), MAX_TOTAL_STEPS)
    return 2 ** int(math.log2(steps))


def estimate_final_step(
    step: int, steps_per_second: float, remaining_seconds: float, rollout_size: int
) -> int:
    """Return the first multiple of `rollout_size` after the step at which the time runs out."""
    final_step = step + steps_per_second * max(remaining_seconds, 0)
    final_step = min(final_step, MAX_TOTAL_STEPS - rollout_size)
    return (int(final_step) // rollout_size + 1) * rollout_size


def limit_env_count(env: EnvDescription, env_count: int, steps: int) -> int:
    """Return at most `env_count`, such that each environment completes two episodes in `steps`."""
    properties, time_limit = env.properties, env.spec.max_episode_steps
    if env.supports_compiled_engine and (time_limit or 0) > LONG_TIME_LIMIT:
        properties = properties.replace(episode_length=time_limit)
    return properties.choose_env_count(env_count, 1, steps)


def round_to_whole_rollouts(algorithm: Algorithm, env: EnvDescription, requested_steps: int) -> int:
    """Return the largest multiple of the rollout size that never exceeds `requested_steps`.

    Raises:
        AcriticError: If the run would end before its first update, or if the algorithm needs
            whole episodes from a vector environment that can't provide them.
    """
    name, experience = registry.get_algorithm_name(algorithm), algorithm.experience
    rollout_size = experience.steps * algorithm.envs
    if experience.max_length and not env.can_reset_individually:
        raise AcriticError(
            f"{name} learns from whole episodes, so it needs a vector environment that can reset "
            "one sub-environment. Pass a plain SyncVectorEnv or a single environment as env."
        )
    steps = requested_steps
    if env.has_reset_steps:
        steps -= algorithm.envs - 1  # the last vector step can overshoot a rollout by this much
    if steps < rollout_size:
        raise AcriticError(
            f"steps={requested_steps:,} is too few: with these settings, {name} learns from "
            f"rollouts of {rollout_size:,} steps. Give it more steps."
        )
    if experience.warmup >= steps:
        raise AcriticError(
            f"The run would end within its warmup of {experience.warmup:,} steps. "
            f"Set warmup below {steps:,}, or give it more steps."
        )
    return steps - steps % rollout_size
