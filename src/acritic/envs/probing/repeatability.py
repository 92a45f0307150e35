"""Checks whether a seed determines an episode, whatever the instance and its past."""

import contextlib
import itertools

import numpy as np

from acritic.envs.probing.episode_runner import Trajectory, are_equal, has_ended, have_similar_start
from acritic.envs.probing.session import MAX_EPISODES, InstanceRecord, ProbeSession
from acritic.envs.probing.snapshots import Snapshot, find_instance_changes, take_snapshot

MAX_EXTRA_RESETS = 256
RESETS_PER_COMPARISON = 32
CURSOR_RESET_COUNT = 7


def check_seeded_episodes(session: ProbeSession, second_episode: Trajectory) -> None:
    """Does seed 0 give the same episode every time, in both instances?

    Args:
        session: Its `behaves_identically` is set if the answer is yes.
        second_episode: The second instance's first episode with seed 0.
    """
    expected = session.reference.seeded_episode
    is_equal_when_new = are_equal(second_episode, expected)
    if not all(are_equal(episode, expected) for episode in session.reference.repeats):
        _classify_changing_episodes(session, is_equal_when_new)
    elif not is_equal_when_new:
        classify_differing_instances(session)
    else:
        session.behaves_identically = True


def _classify_changing_episodes(session: ProbeSession, is_equal_when_new: bool) -> None:
    """Find out why the first instance gave different episodes for one seed."""
    reference, second = session.reference, session.second
    last_episode = reference.repeats[-1]
    counter = reference.find_counter()
    if counter:
        session.update_properties(counter=counter)
    # A physics engine's caches may outlive a reset, and perturb an episode slightly.
    is_residual = (
        session.resolved_env.is_published
        and not counter
        and have_similar_start(reference.seeded_episode, last_episode)
    )
    if is_residual:
        session.update_properties(has_hidden_state=True)

    if are_equal(*reference.repeats[-2:]) and session.is_deterministic():
        # The episode has converged. If a different past still shows in the second instance after
        # one equal episode, the change is permanent.
        for seed in 1, 2, 3:
            second.run_episode(seed, session.short_length)
        second.run_episode(0, session.long_length)
        if not are_equal(second.run_episode(0, session.long_length), last_episode):
            session.report_nonstationary()
        elif not is_residual:
            session.report_relation("stateful", f"The reset of {session.name} leaves some state")
    elif not is_equal_when_new:
        session.report_unrepeatable()
    elif _depends_on_reset_count(session):
        session.report_sequential()
    elif counter:
        session.report_nonstationary()
    elif not is_residual:
        session.report_unrepeatable()


def _depends_on_reset_count(session: ProbeSession) -> bool:
    """Return whether as many resets, with fewer steps, give the first instance's last episode."""
    reference, second = session.reference, session.second
    while second.reset_count < 2 + len(reference.repeats):
        second.reset(0)
    if reference.has_unseeded_generator:  # as one that is seeded only in the constructor
        return True
    return are_equal(second.run_episode(0, session.short_length), reference.repeats[-1])


def classify_differing_instances(session: ProbeSession) -> None:
    """Find out why another instance's episode differs from the one that the first repeats."""
    session.behaves_identically = False
    if not session.is_deterministic():
        session.report_unrepeatable()
    elif session.can_repeat_reference():
        reason = f"Each {session.name} that is built gives different episodes for one seed"
        session.report_relation("heterogeneous", reason)
    else:
        session.report_relation("shared", f"Building another {session.name} changes the first")


def check_unseeded_episodes(session: ProbeSession, second_record: InstanceRecord) -> None:
    """After a seeded reset, do resets without a seed give new episodes that the seed determines?

    Args:
        session: Its instances give the same episode for the same seed.
        second_record: The episodes that the second instance has just run.
    """
    if _detect_common_sequence(session, second_record):
        session.report_sequential()
        return
    cursor = _find_cursor(session)
    if are_equal(second_record.unseeded_episode, session.reference.unseeded_episode):
        if cursor:
            session.update_properties(counter=cursor)
            session.report_relation("stateful", f"{cursor} keeps state across episodes")
    elif cursor:
        session.report_relation("sequential", f"A seed takes {cursor} back to its start")
    elif _has_repeatable_unseeded_start(session):
        session.update_properties(has_hidden_state=True)
    else:
        session.require_seed_each_episode("loses its seed at a reset without one")


def _detect_common_sequence(session: ProbeSession, second_record: InstanceRecord) -> bool:
    """Return whether differently seeded instances agree on a value that changes every episode.

    If unseeded resets instead repeat one episode, as after `seed or 0`, this records that every
    episode needs a seed.
    """
    first, second = session.first, session.second
    second_episodes = [second_record.seeded_episode, second_record.unseeded_episode]
    first_episodes = [first.run_episode(1, session.short_length), session.run_next_episode(first)]
    while True:
        length = min(map(len, first_episodes + second_episodes))
        # These have a row for each episode, and a column for each value at each step.
        values = np.array([episode[:length].ravel() for episode in second_episodes])
        other_values = np.array([episode[:length].ravel() for episode in first_episodes])
        common_values = values[:, (values == other_values).all(0) & (values != values[0]).any(0)]
        distinct_count = (np.diff(np.sort(common_values, 0), axis=0) != 0).sum(0).max(initial=0) + 1
        is_stuck = (
            (values[1:] == values[1]).all()
            and (other_values[1:] == values[1]).all()
            and (values[0] != other_values[0]).any()
        )
        is_last = len(values) == MAX_EPISODES
        if distinct_count >= 5 or (distinct_count >= 3 and is_last):
            return True
        if is_stuck and is_last:
            session.require_seed_each_episode("repeats one episode at every reset without a seed")
        if is_last or not (common_values.size or is_stuck):
            return False
        second_episodes.append(session.run_next_episode(second))
        first_episodes.append(session.run_next_episode(first))


def _find_cursor(session: ProbeSession) -> str | None:
    """Return the label of an integer attribute that every unseeded reset advances equally."""
    before, after = session.reference.seeded_snapshot, session.reference.unseeded_snapshot
    paths = [
        path for path in find_instance_changes(before, after) if type(before[path].content) is int
    ]
    snapshots: list[Snapshot] = []
    while paths and len(snapshots) < CURSOR_RESET_COUNT:
        session.run_next_episode(session.first, max_steps=0)
        snapshots.append(take_snapshot(session.first.env))
        paths = [path for path in paths if _has_constant_increment(snapshots, path)]
    return snapshots[0][paths[0]].attribute.label if paths else None


def _has_constant_increment(snapshots: list[Snapshot], path: str) -> bool:
    if not all(path in snapshot and type(snapshot[path].content) is int for snapshot in snapshots):
        return False
    values = [snapshot[path].content for snapshot in snapshots]
    increments = {after - before for before, after in itertools.pairwise(values)}
    return len(increments) <= 1 and 0 not in increments


def _has_repeatable_unseeded_start(session: ProbeSession) -> bool:
    """Return whether the unseeded reset after the reference episode always gives one start."""
    for _ in range(4):  # one agreement may be a coincidence
        session.first.run_episode(0, session.short_length)
        start = session.run_next_episode(session.first, max_steps=0)
        if not have_similar_start(start, session.reference.unseeded_episode):
            return False
    return True


def check_late_changes(session: ProbeSession) -> None:
    """Is the reference episode unchanged after all other probing, and after many more resets?"""
    if not session.behaves_identically or session.relation not in ("independent", "stateful"):
        return
    if not session.can_repeat_reference():
        if session.properties.counter:
            session.report_nonstationary()
            return
        if not session.can_repeat_reference():
            session.report_unrepeatable()
            return
        session.update_properties(has_hidden_state=True)  # such as a physics engine's caches
    last_episode = session.reference.repeats[-1]
    if session.relation != "stateful" or not has_ended(last_episode):
        return
    # The first episodes of a long sequence may all be equal, so do a tenth of the run's resets.
    max_resets = min(session.run_steps // (10 * (len(last_episode) - 1)), MAX_EXTRA_RESETS)
    with contextlib.suppress(Exception):  # as from running past the end of its data
        for count in range(1, max_resets + 1):
            session.run_next_episode(session.first, max_steps=0)
            is_due = count % RESETS_PER_COMPARISON == 0 or count == max_resets
            if is_due and not session.can_repeat_reference():
                session.report_sequential()
                return
