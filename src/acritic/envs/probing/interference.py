"""Checks whether building or stepping the second instance affects the first."""

import itertools

import numpy as np

from acritic.envs.probing.episode_runner import Trajectory, are_equal, has_ended
from acritic.envs.probing.session import MAX_EPISODES, ProbeSession
from acritic.envs.probing.snapshots import SnapshotEntry, find_changes, take_snapshot
from acritic.envs.seeding import are_different
from acritic.errors import AcriticError


def check_constructor_side_effects(session: ProbeSession) -> None:
    """Did building the second instance modify, in place, a constant array of the first?

    Raises:
        AcriticError: If that changed the first instance's episodes, which can't be undone.
    """
    built = session.reference.built_snapshot
    before = session.reference.repeat_snapshots[-1]
    after = take_snapshot(session.first.env)
    for path in find_changes(before, after):
        entry = before[path]
        is_in_place = entry.kind == "array" and entry.value is after[path].value
        was_constant = path in built and not are_different(entry.content, built[path].content)
        if not (is_in_place and was_constant):
            continue
        label = entry.attribute.label
        session.report_relation("heterogeneous", f"Building another {session.name} changes {label}")
        if not session.can_repeat_reference() and session.is_deterministic():
            raise AcriticError(
                f"Building a second {session.name} modifies {label}, which all instances share, "
                "and so changes their episodes. Copy it in the constructor, or pass one instance "
                "(on the command line, file.py:name_of_the_instance)."
            )


def check_interleaved_steps(session: ProbeSession) -> None:
    """Does an episode of the first instance change if the second is stepped between its steps?"""
    if session.relation == "unverified" or not are_equal(*session.reference.repeats[-2:]):
        return  # episodes differ even without interference
    first = session.first
    length = session.short_length
    expected = first.run_episode(0, length)
    second_seed, overwritten = _find_overwritten_variables(session)
    if overwritten:  # they may be read only late in the episode
        length = session.long_length
        expected = first.run_episode(0, length)
    is_affected = _is_affected(session, expected, length, second_seed)
    if is_affected:  # confirm it, since the episode before `expected` may have left some state
        first.run_episode(0, length)
        expected = first.run_episode(0, length)
        is_affected = _is_affected(session, expected, length, second_seed)

    if not is_affected:
        if overwritten and not has_ended(expected):
            label = overwritten[0].attribute.label
            session.report_relation("unverified", f"Every {session.name} writes {label}")
    elif any(entry.kind == "generator" for entry in overwritten):
        session.report_relation("unverified", f"Every {session.name} has the same random generator")
    elif session.is_deterministic():
        session.report_relation("shared", f"Stepping one {session.name} changes another")
    else:
        session.report_unrepeatable()


def _find_overwritten_variables(session: ProbeSession) -> tuple[int, list[SnapshotEntry]]:
    """Return a seed of the second instance, and the variables of the first that it overwrites."""
    first, built = session.first, session.reference.built_snapshot
    before = take_snapshot(first.env)
    has_changed_global = any(
        not before[path].attribute.is_per_instance and before[path].kind != "length"
        for path in find_changes(before, built)
    )
    has_new_global = any(path.startswith("module.") for path in before.keys() - built.keys())
    # Two seeds may write the same value to a class or module variable, so try several.
    seed_count = MAX_EPISODES if has_changed_global or has_new_global else 1
    for seed in range(1, seed_count + 1):
        session.second.run_episode(seed, session.short_length if seed == 1 else 0)
        changed_paths = find_changes(before, take_snapshot(first.env))
        if not changed_paths:
            continue
        # Repeating the first's episode restores its state, but not a count or log of all calls.
        first.run_episode(0, session.short_length)
        after = take_snapshot(first.env)
        counter_paths = find_changes(before, after)
        if overwritten := [before[path] for path in changed_paths if path not in counter_paths]:
            return seed, overwritten
        before = after
    return 1, []


def _is_affected(
    session: ProbeSession, expected: Trajectory, length: int, second_seed: int
) -> bool:
    """Return whether the first's episode differs with the second one step ahead, or level."""
    try:
        return not all(
            are_equal(_run_interleaved(session, length, second_seed, lag), expected)
            for lag in (0, 1)
        )
    except Exception:  # as where one instance's step invalidates the other's mask or handle
        return True


def _run_interleaved(session: ProbeSession, length: int, second_seed: int, lag: int) -> Trajectory:
    """Run seed 0 in the first instance, and step the second before all but `lag` of its steps."""
    generator = np.random.default_rng(1)
    call_indices = itertools.count()
    needs_reset = True

    def step_second() -> None:
        nonlocal needs_reset
        if needs_reset:
            session.second.reset(second_seed)
        needs_reset = next(call_indices) >= lag and session.second.step_randomly(generator).is_last

    return session.first.run_episode(0, length, before_step=step_second)
