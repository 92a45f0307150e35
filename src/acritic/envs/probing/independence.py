"""Decides how the instances of an environment relate, by running the same episodes in several.

The functions here are the stages of probing, in order. Each `check_` function that they call
answers one question, and reports its answer to the `ProbeSession`, which keeps the most
restrictive finding.
"""

from typing import Any

from acritic.envs.probing import attribute_checks, file_checks, interference, repeatability
from acritic.envs.probing.episode_runner import EpisodeRunner, Trajectory, are_equal
from acritic.envs.probing.files import FileWrites
from acritic.envs.probing.session import InstanceRecord, ProbeSession, Reference
from acritic.envs.probing.snapshots import Snapshot, find_instance_changes, take_snapshot
from acritic.envs.seeding import are_different
from acritic.envs.wrapper_utils import unwrap_env

# Instance `i` first resets with this seed plus `i`, so that anything it samples only once differs.
INITIAL_SEED = 50


def run_first_instance(session: ProbeSession) -> None:
    """Record `session.reference`, before another instance can affect the first.

    Raises:
        RunningStatisticsError: If a wrapper normalises by running statistics.
    """
    runner = session.first
    built_snapshot = take_snapshot(runner.env)
    has_attributes = any(entry.attribute.is_per_instance for entry in built_snapshot.values())
    if session.resolved_env.is_published and not has_attributes:  # nothing visible can accumulate
        session.long_length = session.short_length
    runner.run_first_reset(INITIAL_SEED)
    record = _run_first_episodes(session)
    unseeded_snapshot = take_snapshot(runner.env)

    # An attribute that differs after two equal episodes accumulates. It may lag by one episode,
    # so a difference is confirmed by a third.
    repeats: list[Trajectory] = []
    snapshots: list[Snapshot] = []
    repeat_writes: list[FileWrites] = []
    generator_states = []
    while len(repeats) < 2 or (len(repeats) == 2 and find_instance_changes(*snapshots)):
        with session.watcher.record_writes() as writes:
            repeats.append(runner.run_episode(0, session.long_length))
        repeat_writes.append(writes)
        snapshots.append(take_snapshot(runner.env))
        generator_states.append(runner.seeded_env.get_generator_states())
    session.reference = Reference(
        built_snapshot,
        *record,
        unseeded_snapshot,
        repeats,
        snapshots,
        repeat_writes,
        has_unseeded_generator=are_different(*generator_states[-2:]),
    )
    attribute_checks.check_running_statistics(session)


def _run_first_episodes(session: ProbeSession) -> InstanceRecord:
    """Run a seeded and an unseeded episode, and record which random generators they use."""
    runner = session.first
    seeded_episode = runner.run_episode(0, session.short_length)
    seeded_snapshot = take_snapshot(runner.env)
    initial_states = runner.seeded_env.reset_snapshot.generator_states
    seeded_states = runner.seeded_env.get_generator_states()
    try:
        unseeded_episode = session.run_next_episode(runner)
    except TypeError:  # as from `seed + 1`; an error with another cause is raised again
        session.require_seed_each_episode("needs a seed at every reset")
        unseeded_episode = session.run_next_episode(runner)
    final_states = runner.seeded_env.get_generator_states()
    has_visible_generator = are_different(seeded_states, final_states)
    has_hidden_generator = not (
        has_visible_generator or are_equal(seeded_episode, unseeded_episode)
    )
    session.update_properties(
        uses_numpy_random=are_different(initial_states["numpy"], final_states["numpy"]),
        uses_python_random=are_different(initial_states["random"], final_states["random"]),
        has_hidden_state=has_hidden_generator and session.properties.seeding == "once",
    )
    return InstanceRecord(seeded_episode, seeded_snapshot, unseeded_episode)


def add_second_instance(session: ProbeSession) -> bool:
    """Build `session.second` without stepping it, and return whether that succeeded.

    Raises:
        AcriticError: If its constructor modifies data that the first instance uses.
    """
    pool, factory = session.resolved_env.pool, session.resolved_env.factory
    assert factory
    try:
        env = pool.build(factory, is_optional=True)
    except Exception as error:
        session.report_relation(
            "shared", f"A second {session.name} can't be built ({_format_error(error)})"
        )
        return False
    if unwrap_env(env) is unwrap_env(session.first.env):
        session.report_relation("shared", f"The factory has only one {session.name}")
        return False
    session.second = session.create_runner(pool.add(env))
    interference.check_constructor_side_effects(session)
    file_checks.check_numbered_files(session)
    return True


def compare_two_instances(session: ProbeSession) -> None:
    """Run the first episodes of the second instance, and compare the two instances."""
    runner = session.second
    session.runners.append(runner)
    file_checks.check_overwritten_files(session)
    if session.relation == "shared":
        return
    runner.run_first_reset(INITIAL_SEED + 1)
    with session.watcher.record_writes() as writes:
        record = InstanceRecord(
            seeded_episode=runner.run_episode(0, session.short_length),
            seeded_snapshot=take_snapshot(runner.env),
            unseeded_episode=session.run_next_episode(runner),
        )
    file_checks.check_shared_file(session, writes)
    repeatability.check_seeded_episodes(session, record.seeded_episode)
    if session.behaves_identically:
        repeatability.check_unseeded_episodes(session, record)
    interference.check_interleaved_steps(session)
    attribute_checks.check_persistent_state(session)
    attribute_checks.check_shallow_copies(session, record.seeded_snapshot)
    attribute_checks.check_instance_constants(session, record.seeded_snapshot, index=1)


def compare_further_instance(session: ProbeSession, env: Any) -> None:
    """Compare `env` with the first instance, since two may have sampled equal parameters."""
    index = len(session.runners)
    runner = session.create_runner(env)
    session.runners.append(runner)
    runner.run_first_reset(INITIAL_SEED + index)
    if not are_equal(runner.run_episode(0, session.short_length), session.reference.seeded_episode):
        repeatability.classify_differing_instances(session)
    attribute_checks.check_instance_constants(session, take_snapshot(env), index)


def confirm_conflict(session: ProbeSession, error: Exception, only_env: Any) -> None:
    """Attribute `error` to a conflict between instances, unless `only_env` raises on its own."""
    runner = EpisodeRunner(only_env, session.first.codec)
    session.runners.append(runner)
    runner.run_episode(0, session.short_length)
    reason = f"Two instances of {session.name} can't run at once ({_format_error(error)})"
    session.report_relation("shared", reason)


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
