"""Checks whether instances would overwrite each other's files."""

import contextlib
from collections.abc import Callable

from acritic.envs.probing.episode_runner import EpisodeRunner
from acritic.envs.probing.files import (
    FileWrites,
    find_numbered_files,
    find_output_streams,
    find_paths,
    get_name_pattern,
)
from acritic.envs.probing.session import ProbeSession

# `check_periodic_files` watches two intervals, of this fraction of the run's steps each.
INTERVAL_FRACTION = 0.05
MAX_INTERVAL_STEPS = 25_000


def check_shared_file(session: ProbeSession, second_writes: FileWrites) -> None:
    """Does every episode of both instances rewrite one file, such as a solver's input?"""
    earlier_writes, last_writes = session.reference.repeat_writes[-2:]
    for path, is_rewritten in last_writes.items():
        if is_rewritten and path in second_writes and path in earlier_writes:
            session.update_properties(file=path)


def check_output_streams(session: ProbeSession) -> bool:
    """Does each instance open the same file for writing, such as a log? Return the answer."""
    second_streams = find_output_streams(session.second.env)
    for path, stream in find_output_streams(session.first.env).items():
        if second_streams.get(path, stream) is not stream:
            name = session.redact_file_name(path)
            session.report_relation(
                "shared", f"Each {session.name} that is built overwrites {name}"
            )
            return True
    return False


def check_numbered_files(session: ProbeSession) -> None:
    """Does each episode write a file with a new number, in a directory that instances share?"""
    _report_numbered_files(session, find_numbered_files(*session.reference.repeat_writes[-2:]))


def check_overwritten_files(session: ProbeSession) -> None:
    """If episodes write numbered files, does either instance reuse the number of an existing one?

    Instances that take their numbers from one shared counter don't.
    """
    if session.properties.writes_numbered_files:
        paths = find_numbered_files(*session.reference.repeat_writes[-2:])
        _report_overwrites(
            session, paths, lambda runner: runner.run_episode(0, session.long_length)
        )


def check_periodic_files(session: ProbeSession, needs_local_instances: bool) -> None:
    """Does an instance with a counter write a numbered file only once in many episodes?

    The evaluation instance would count from the same start, and overwrite the files of the
    training instance. The first instance runs for two intervals, so this finds files that are
    written at least once per interval.

    Args:
        session: The probing session.
        needs_local_instances: Whether the user requires several instances in this process, so
            that it matters whether they actually overwrite each other's files.
    """
    if session.resolved_env.is_published or not session.reference.find_accumulators():
        return
    if session.relation == "shared" or session.properties.writes_numbered_files:
        return
    if session.properties.needs_one_instance and not needs_local_instances:
        return  # no other instance will be stepped
    interval_steps = min(int(INTERVAL_FRACTION * session.run_steps), MAX_INTERVAL_STEPS)

    def run_steps(runner: EpisodeRunner, step_count: int) -> None:
        last_step = runner.step_count + step_count
        with contextlib.suppress(Exception):  # as from running past the end of its data
            while runner.step_count < last_step:
                # The last episode may overrun, because a file is often written at its end.
                session.run_next_episode(runner, max_steps=step_count)

    initial_reset_count = session.first.reset_count
    with session.watcher.record_writes() as earlier_writes:
        run_steps(session.first, interval_steps)
    with session.watcher.record_writes() as later_writes:
        run_steps(session.first, interval_steps)
    paths = find_numbered_files(earlier_writes, later_writes)
    _report_numbered_files(session, paths)
    if session.properties.writes_numbered_files and needs_local_instances:
        # Bring the second instance to the episode at which the first began to write those files.
        with contextlib.suppress(Exception):
            while session.second.reset_count < initial_reset_count:
                session.run_next_episode(session.second, max_steps=0)
        _report_overwrites(session, paths, lambda runner: run_steps(runner, interval_steps))


def _report_numbered_files(session: ProbeSession, paths: list[str]) -> None:
    private_paths = tuple(find_paths(session.first.env) - find_paths(session.second.env))
    for path in paths:
        if not path.startswith(private_paths):
            name = session.redact_file_name(path)
            session.report_relation(
                "numbering", f"{session.name} writes numbered files, such as {name}"
            )


def _report_overwrites(
    session: ProbeSession, paths: list[str], run: Callable[[EpisodeRunner], object]
) -> None:
    """Call `run` on each instance, and report if it rewrites a file that is named like `paths`."""
    patterns = {get_name_pattern(path) for path in paths}
    for runner in session.second, session.first:
        existing_files = session.watcher.list_files()
        with session.watcher.record_writes() as writes:
            run(runner)
        if any(path in existing_files and get_name_pattern(path) in patterns for path in writes):
            session.report_relation(
                "shared", f"Instances of {session.name} overwrite each other's files"
            )
            return
