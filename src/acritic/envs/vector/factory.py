"""Choosing and building the `VecEnv` for an environment."""

import contextlib

import cloudpickle
import loky
from gymnasium.vector import SyncVectorEnv

from acritic.envs.resolution import ResolvedEnv
from acritic.envs.vector.base import VecEnv
from acritic.envs.vector.gymnasium_vector import GymnasiumVecEnv
from acritic.envs.vector.subproc import SubprocVecEnv, WorkerError
from acritic.envs.vector.sync import SyncVecEnv
from acritic.errors import AcriticError
from acritic.user_code import module_data

MAX_AUTO_WORKERS = max(16, loky.cpu_count())  # an explicit `workers` may be larger
MIN_STEP_SECONDS = 2e-5  # what acting and bookkeeping cost for each step, however fast the step is
MIN_SECONDS_FOR_WORKERS = 5  # of stepping in the whole run; less doesn't repay starting processes


def make_vec_env(
    resolved_env: ResolvedEnv,
    env_count: int,
    worker_count: int = 0,
    min_env_count: int | None = None,
) -> VecEnv:
    """Build a `VecEnv` of new instances, or adapt the user's instance or vector environment.

    Args:
        resolved_env: The environment.
        env_count: The number of instances to build, if `resolved_env` has a factory.
        worker_count: The number of worker processes. With 0, instances are built in this process.
        min_env_count: The number of instances that is enough if building one more fails, as with a
            limited number of licence seats. By default all `env_count` are required.

    Returns:
        The vector environment, which the caller must close.

    Raises:
        Exception: The factory's, with a note, if fewer than `min_env_count` instances were built.
    """
    min_env_count = min_env_count or env_count
    env = resolved_env.env
    codec = resolved_env.codec
    if type(env) is SyncVectorEnv:
        # Stepping its sub-environments directly bypasses autoreset, so there is none to undo.
        return SyncVecEnv(list(env.envs), codec, pending_reset=resolved_env.pending_reset)
    if resolved_env.is_vector:
        return GymnasiumVecEnv(env, codec)
    if resolved_env.factory is None:
        properties = resolved_env.properties if resolved_env.is_owned else None
        return SyncVecEnv([env], codec, properties, pending_reset=resolved_env.pending_reset)
    if worker_count:
        try:
            return _start_workers(resolved_env, env_count, worker_count)
        except WorkerError:
            if min_env_count == env_count:
                raise
    try:
        envs = resolved_env.pool.acquire(resolved_env.factory, env_count, min_env_count)
    except Exception as error:
        error.add_note(
            f"One {resolved_env.name} was built, and then another failed. Lower envs or, if only "
            "one can exist, pass that instance (on the command line, file.py:name_of_the_instance)."
        )
        raise
    vec_env = SyncVecEnv(envs, codec, resolved_env.properties, resolved_env.pool)
    if envs[0] is env:
        vec_env.seeded_envs[0].first_reset = resolved_env.first_reset
    return vec_env


def choose_worker_count(
    resolved_env: ResolvedEnv, env_count: int, steps: int, workers_act: bool = False
) -> int:
    """Return the number of worker processes for `workers="auto"`, which is 0 if they don't help.

    Args:
        resolved_env: The probed environment.
        env_count: The number of sub-environments.
        steps: The number of environment steps in the run.
        workers_act: Whether the workers would compute their own actions. They then need one message
            for many steps, so they help with fast environments too.
    """
    properties = resolved_env.properties
    if resolved_env.factory is None or properties.file or properties.has_side_effects:
        return 0
    if not (properties.is_slow or workers_act):
        return 0
    if max(properties.step_seconds, MIN_STEP_SECONDS) * steps < MIN_SECONDS_FOR_WORKERS:
        return 0
    # A simulator that mostly waits, as on a socket, gains from more workers than cores.
    is_waiting = properties.is_io_bound and properties.is_slow
    worker_count = min(env_count, MAX_AUTO_WORKERS if is_waiting else loky.cpu_count())
    return worker_count if worker_count > 1 and _is_picklable(resolved_env.factory) else 0


def try_start_workers(
    resolved_env: ResolvedEnv, env_count: int, worker_count: int
) -> SubprocVecEnv | None:
    """Build a `SubprocVecEnv`, provided that its workers would run the same environment.

    Returns:
        None if the workers can't build the environment, or if a variable in one of the user's
        modules has another value there, because a script changed it after the import.
    """
    try:
        vec_env = _start_workers(resolved_env, env_count, worker_count)
    except (AcriticError, WorkerError):
        return None
    with contextlib.ExitStack() as stack:
        stack.callback(vec_env.close)
        expected = module_data.hash_module_variables()
        worker_hashes = vec_env.run_in_workers(_hash_worker_modules, None)
        if all(actual.items() <= expected.items() for actual in worker_hashes):
            stack.pop_all()
            return vec_env
    return None


def _start_workers(resolved_env: ResolvedEnv, env_count: int, worker_count: int) -> SubprocVecEnv:
    assert resolved_env.factory
    # Idle instances in this process may hold licence seats that the workers need.
    resolved_env.pool.release(resolved_env.pool.idle_envs)
    return SubprocVecEnv(
        resolved_env.factory, env_count, resolved_env.codec, resolved_env.properties, worker_count
    )


def _hash_worker_modules(*_: object) -> dict[str, int]:
    return module_data.hash_module_variables()


def _is_picklable(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
