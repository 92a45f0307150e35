"""Prepares the instances that a run will use, and finds out whether their number is limited."""

from typing import Any

from acritic.envs.probing.independence import compare_further_instance
from acritic.envs.probing.session import ProbeSession
from acritic.envs.resolution import ResolvedEnv


def allocate_instances(session: ProbeSession, env_count: int, min_env_count: int) -> None:
    """Leave the run's instances idle in the pool, and set `max_instances` if too few can be built.

    Args:
        session: A session whose checks have finished.
        env_count: The number of training environments, if instances are independent.
        min_env_count: The number that the user's settings require regardless.
    """
    resolved_env = session.resolved_env
    pool, factory = resolved_env.pool, resolved_env.factory
    assert factory

    def apply_user_override() -> None:
        if session.properties.needs_one_instance and min_env_count > 1:
            session.update_properties(is_overruled=session.relation != "shared")

    def count_missing() -> int:
        properties = session.properties
        if properties.needs_one_instance:
            return 0
        training_count = properties.choose_env_count(env_count, min_env_count, session.run_steps)
        return max(training_count + 1 - len(pool.idle_envs), 0)  # one more for evaluation

    pool.idle_envs = exclude_reserved_instance(resolved_env, list(pool.open_envs.values()))
    if resolved_env.is_published and not session.properties.needs_one_instance:
        pool.release(pool.idle_envs)  # a native physics engine may keep state that no check shows
    while _can_reuse_probed_instances(session) and count_missing():
        if not _try_add_instance(session):
            break
    apply_user_override()

    if session.properties.needs_one_instance:
        # Closing a "shared" instance may shut down a simulator that `resolved_env.env` uses.
        if session.relation != "shared":
            pool.release(env for env in pool.idle_envs if env is not resolved_env.env)
        pool.idle_envs = []
        return
    if not _can_reuse_probed_instances(session):
        pool.release(pool.idle_envs)
        if count_missing() <= 2:  # two are known to work, and are built when they are needed
            return
        pool.idle_envs = pool.acquire(factory, count_missing(), min_count=1)
    if count_missing():
        session.update_properties(max_instances=len(pool.idle_envs))


def exclude_reserved_instance(resolved_env: ResolvedEnv, envs: list[Any]) -> list[Any]:
    """Return `envs` without `resolved_env.env` if hindsight may call its `compute_reward`.

    That instance must stay open and unused.
    """
    if not resolved_env.codec.goals:
        return envs
    return [env for env in envs if env is not resolved_env.env]


def _can_reuse_probed_instances(session: ProbeSession) -> bool:
    """Return whether a run would gain nothing from instances that have never been stepped."""
    properties = session.properties
    is_stateless = properties.is_independent and not properties.has_hidden_state
    return is_stateless or session.relation == "unverified"


def _try_add_instance(session: ProbeSession) -> bool:
    """Build and check one more idle instance, and return whether it works."""
    resolved_env = session.resolved_env
    pool = resolved_env.pool
    assert resolved_env.factory
    try:
        env = pool.add(pool.build(resolved_env.factory, is_optional=True))
    except Exception:  # as where no licence is left
        return False
    pool.idle_envs.append(env)
    if session.behaves_identically and not resolved_env.is_published:
        try:
            compare_further_instance(session, env)
        except Exception:  # as where `reset` takes the licence
            pool.release([env])
            return False
    return True
