"""Decide whether a run uses a GPU, and how many environments it takes to saturate one."""

from acritic.algorithm import Algorithm
from acritic.errors import AcriticError
from acritic.training.config import EnvDescription
from acritic.training.options import RunOptions

# Each environment needs this many steps, so that the run has enough updates and whole episodes.
MIN_STEPS_PER_ENV = 10_000
# The numbers of environments from which a GPU steps them faster than a CPU.
MIN_GPU_ENV_COUNT = 256
MIN_EXPENSIVE_GPU_ENV_COUNT = 32


def get_device_type(options: RunOptions, env: EnvDescription) -> str:
    """Return `options.device`, or "gpu" if `env` requires one.

    Raises:
        AcriticError: If `env` requires a GPU and `device` is "cpu".
    """
    if not env.needs_gpu:
        return options.device
    if options.device == "cpu":
        raise AcriticError(
            f"device='cpu' can't be used: {env.name} is built for the GPU. Omit device."
        )
    return "gpu"


def is_gpu_preferred(algorithm: Algorithm, options: RunOptions, env: EnvDescription) -> bool:
    """Return whether the run's matrix products are large enough to be faster on a GPU.

    Launching a GPU kernel takes microseconds, so small products are faster on a CPU.
    """
    if env.spec.image_shapes:
        return True
    if options.engine == "compiled":
        return algorithm.has_large_networks or is_gpu_saturated(algorithm, options, env)
    return algorithm.has_large_networks and algorithm.experience.updates_per_step > 0


def is_gpu_saturated(algorithm: Algorithm, options: RunOptions, env: EnvDescription) -> bool:
    """Return whether a GPU can step the environments, and does so faster than a CPU."""
    return _can_step_on_gpu(options, env) and algorithm.envs >= _get_min_gpu_env_count(env)


def choose_gpu_env_count(
    algorithm: Algorithm, options: RunOptions, env: EnvDescription, steps: int
) -> int | None:
    """Return the largest power of 2 that leaves each environment enough of `steps`.

    Returns None if a CPU would be faster with that many, or with the most that `algorithm` allows.
    """
    if not _can_step_on_gpu(options, env):
        return None
    episode_length = env.spec.max_episode_steps or 1
    max_count = min(
        steps // max(MIN_STEPS_PER_ENV, 2 * episode_length),
        algorithm.get_gpu_env_limit(episode_length),
    )
    env_count = (1 << max_count.bit_length()) // 2
    is_gpu_required = options.device == "gpu" or env.needs_gpu
    min_count = algorithm.envs if is_gpu_required else _get_min_gpu_env_count(env)
    return env_count if env_count >= min_count else None


def _can_step_on_gpu(options: RunOptions, env: EnvDescription) -> bool:
    return env.has_gpu and options.engine == "compiled" and options.device != "cpu"


def _get_min_gpu_env_count(env: EnvDescription) -> int:
    return MIN_EXPENSIVE_GPU_ENV_COUNT if env.is_expensive else MIN_GPU_ENV_COUNT
