"""Checks of attribute values, for effects that a few episodes of random actions don't show."""

import re

from acritic.envs.probing.episode_runner import are_equal
from acritic.envs.probing.session import ProbeSession
from acritic.envs.probing.snapshots import Snapshot, find_changes, find_instance_changes
from acritic.envs.seeding import are_different
from acritic.envs.wrapper_utils import iter_layers
from acritic.errors import AcriticError

# Random actions seldom succeed, so attributes with these names may stay constant while probing.
PROGRESS_NAME = re.compile(
    r"_?(current_)?(level|stage|difficulty|curriculum\w*|success(es|_count)|wins|peak|best_\w+)"
)
STATISTIC_NAME = re.compile(r"(^|_)(mean|var|std)($|_)")


class RunningStatisticsError(AcriticError):
    """The wrapper or attribute `name` normalises by statistics that a policy can't store."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} rescales by running statistics, which a saved or exported policy would lack. "
            "Remove that wrapper: acritic normalises observations and rewards itself, and saves "
            "the scales with the policy."
        )


def check_running_statistics(session: ProbeSession) -> None:
    """Does a wrapper have a changing mean or variance, while the episodes change too?

    Raises:
        RunningStatisticsError: If it does.
    """
    reference = session.reference
    if are_equal(reference.seeded_episode, reference.repeats[-1]):
        return
    unwrapped_prefix = "env." * len(list(iter_layers(session.first.env)))
    for path in find_instance_changes(reference.built_snapshot, reference.repeat_snapshots[-1]):
        attribute = reference.built_snapshot[path].attribute
        if STATISTIC_NAME.search(str(attribute.key)) and not path.startswith(unwrapped_prefix):
            raise RunningStatisticsError(attribute.label)


def check_persistent_state(session: ProbeSession) -> None:
    """Does an attribute accumulate across episodes, or look as if it could?

    An iterator's position can't be read, and a curriculum's level may move only after a success.
    So either counts as persistent state if no reset replaces it.
    """
    reference = session.reference
    if counter := reference.find_counter():
        session.update_properties(counter=counter)
        session.report_relation("stateful", f"{counter} keeps state across episodes")
    for path, entry in reference.built_snapshot.items():
        is_level = entry.kind == "number" and PROGRESS_NAME.fullmatch(str(entry.attribute.key))
        is_never_replaced = all(
            path in snapshot and snapshot[path].value is entry.value
            for snapshot in reference.repeat_snapshots
        )
        is_suspect = is_level or entry.kind == "iterator"
        if is_suspect and is_never_replaced and entry.attribute.is_per_instance:
            session.report_relation(
                "stateful", f"{entry.attribute.label} may change across episodes"
            )


def check_shallow_copies(session: ProbeSession, second_snapshot: Snapshot) -> None:
    """Do both instances hold the same inner list, each in its own copy of the outer list?"""
    for path, entry in session.reference.seeded_snapshot.items():
        other = second_snapshot.get(path)
        if (
            other is not None
            and type(entry.value) is type(entry.attribute.container) is list
            and entry.value is other.value
            and entry.attribute.container is not other.attribute.container
        ):
            label = entry.attribute.label
            session.report_relation(
                "unverified", f"Every {session.name} has the same lists in {label}"
            )


def check_instance_constants(session: ProbeSession, other_snapshot: Snapshot, index: int) -> None:
    """Does a constant differ between instances, such as a goal that no episode has reached?

    Args:
        session: The probing session.
        other_snapshot: The attributes of another instance after the reference episode.
        index: The number of instances that were built before that one.
    """
    reference = session.reference
    snapshot, built = reference.seeded_snapshot, reference.built_snapshot
    variable_paths = {
        path
        for later_snapshot in (reference.unseeded_snapshot, *reference.repeat_snapshots)
        for path in find_changes(snapshot, later_snapshot)
    }
    for path in find_instance_changes(snapshot, other_snapshot):
        value, other_value = snapshot[path].content, other_snapshot[path].content
        is_serial_number = type(value) is type(other_value) is int and other_value == value + index
        if path in variable_paths or is_serial_number:
            continue
        is_set_by_constructor = path in built and not are_different(value, built[path].content)
        if is_set_by_constructor or session.behaves_identically:
            label = snapshot[path].attribute.label
            session.report_relation(
                "heterogeneous", f"Each {session.name} that is built has its own {label}"
            )
