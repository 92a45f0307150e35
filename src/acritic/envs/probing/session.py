"""The state that the checks share: the instances, the reference episodes and the findings."""

import os
from typing import Any, NamedTuple, get_args

import numpy as np

from acritic.envs.probing.episode_runner import EpisodeRunner, Trajectory, are_equal
from acritic.envs.probing.files import FileWatcher, FileWrites
from acritic.envs.probing.snapshots import Snapshot, find_instance_changes
from acritic.envs.properties import EnvProperties, InstanceRelation
from acritic.envs.redaction import redact_message
from acritic.envs.resolution import ResolvedEnv

MAX_EPISODES = 12  # the repetitions that tell a pattern from a coincidence
RELATIONS_BY_SEVERITY = get_args(InstanceRelation)


class InstanceRecord(NamedTuple):
    """The first two short episodes of a new instance: one with seed 0, then one without a seed."""

    seeded_episode: Trajectory
    seeded_snapshot: Snapshot  # the attributes after `seeded_episode`
    unseeded_episode: Trajectory


class Reference(NamedTuple):
    """What the first instance did while no other instance existed.

    Attributes:
        built_snapshot: The attributes before any reset.
        seeded_episode: The *reference episode*: a short episode with seed 0.
        seeded_snapshot: The attributes after it.
        unseeded_episode: The next short episode, whose reset had no seed.
        unseeded_snapshot: The attributes after it.
        repeats: Two or three long episodes with seed 0.
        repeat_snapshots: The attributes after each of `repeats`.
        repeat_writes: The files written during each of `repeats`.
        has_unseeded_generator: Whether a generator's state differed after the last two `repeats`.
    """

    built_snapshot: Snapshot
    seeded_episode: Trajectory
    seeded_snapshot: Snapshot
    unseeded_episode: Trajectory
    unseeded_snapshot: Snapshot
    repeats: list[Trajectory]
    repeat_snapshots: list[Snapshot]
    repeat_writes: list[FileWrites]
    has_unseeded_generator: bool

    def find_accumulators(self) -> list[str]:
        """Return the paths of the attributes that differ after two episodes with one seed."""
        return find_instance_changes(*self.repeat_snapshots[-2:])

    def find_counter(self) -> str | None:
        """Return the label of the first accumulator, or None if there is none."""
        paths = self.find_accumulators()
        return self.repeat_snapshots[-1][paths[0]].attribute.label if paths else None


class ProbeSession:
    """The instances under test and what has been found about them.

    All step counts follow from `run_steps`, and none from the clock, so probing is reproducible.

    Args:
        resolved_env: An environment with a factory. Its `env` becomes the first instance.
        run_steps: The total environment steps of the run.
        detects_mask: Whether to look for an action mask in `info`.

    Attributes:
        short_length: The maximum steps of most episodes.
        long_length: The maximum steps of the episodes that should reach their end.
        first: The runner of the first instance.
        second: The runner of the second instance, once it has been built.
        runners: Every runner that has been used.
        reference: What the first instance did alone, once it has been recorded.
        properties: The findings so far.
        behaves_identically: Whether a seed gave the same episode in every instance.
    """

    second: EpisodeRunner
    reference: Reference

    def __init__(self, resolved_env: ResolvedEnv, run_steps: int, detects_mask: bool) -> None:
        self.resolved_env = resolved_env
        self.name = resolved_env.name
        self.run_steps = run_steps
        self.short_length = min(max(run_steps // 1000, 2), 100)
        self.long_length = min(max(run_steps // 50, 2), 2000)
        if (resolved_env.max_episode_steps or 0) > self.long_length:  # no episode would end
            self.long_length = self.short_length
        self.first = EpisodeRunner(resolved_env.env, resolved_env.codec, detects_mask)
        self.runners = [self.first]
        self.watcher = FileWatcher(resolved_env.env, is_user_code=not resolved_env.is_published)
        self.properties = EnvProperties()
        self.behaves_identically = False

    @property
    def relation(self) -> InstanceRelation:
        """The most restrictive relation between instances that has been found."""
        return self.properties.instance_relation

    def create_runner(self, env: Any) -> EpisodeRunner:
        """Return a runner for another instance. From now on, a blocked reset times out."""
        runner = EpisodeRunner(env, self.first.codec)
        runner.reset_seconds = self.first.reset_seconds
        runner.has_timeout = self.first.has_timeout = not self.resolved_env.is_published
        return runner

    def run_next_episode(self, runner: EpisodeRunner, max_steps: int | None = None) -> Trajectory:
        """Run the episode that training would run next: unseeded, unless each needs a seed."""
        seed = None
        if self.properties.seeding == "each":
            seed = runner.seeded_env.reset_snapshot.seed + 10
        return runner.run_episode(seed, self.short_length if max_steps is None else max_steps)

    def can_repeat_reference(self) -> bool:
        """Run the reference episode in the first instance, and return whether it is unchanged."""
        episode = self.first.run_episode(0, self.short_length)
        return are_equal(episode, self.reference.seeded_episode)

    def is_deterministic(self) -> bool:
        """Return whether the first instance now repeats an episode too often for a coincidence."""
        expected = self.first.run_episode(0, self.short_length)
        count = min(max(36 // len(expected), 2), MAX_EPISODES)
        episodes = (self.first.run_episode(0, self.short_length) for _ in range(count))
        return all(are_equal(episode, expected) for episode in episodes)

    def update_properties(self, **changes: Any) -> None:
        """Apply `changes` to the fields of `properties`."""
        self.properties = self.properties.replace(**changes)

    def report_relation(self, relation: InstanceRelation, reason: str) -> None:
        """Record `relation` and its evidence, unless one as restrictive has been found."""
        if RELATIONS_BY_SEVERITY.index(relation) > RELATIONS_BY_SEVERITY.index(self.relation):
            self.update_properties(instance_relation=relation, reason=reason)
        if relation in ("stateful", "sequential", "nonstationary"):
            self.update_properties(has_hidden_state=True)

    def report_unrepeatable(self) -> None:
        """Record that episodes can't be compared, because a seed doesn't determine them."""
        self.report_relation("unverified", f"The same seed gives different episodes of {self.name}")

    def report_sequential(self) -> None:
        """Record that the number of resets, and not the seed, selects the episode."""
        self.report_relation("sequential", f"Every {self.name} runs the same episodes in order")

    def report_nonstationary(self) -> None:
        """Record that stepping an instance permanently changes its episodes."""
        evidence = f" (see {self.properties.counter})" if self.properties.counter else ""
        reason = f"The episodes of {self.name} change as it is stepped{evidence}"
        self.report_relation("nonstationary", reason)

    def require_seed_each_episode(self, evidence: str) -> None:
        """Record that every reset needs a seed. `evidence` follows the environment's name."""
        self.update_properties(seeding="each")
        if self.properties.is_independent:
            self.update_properties(reason=f"{self.name} {evidence}")

    def redact_file_name(self, path: str) -> str:
        """Return the last component of `path`, without any text from `env_kwargs`."""
        return os.path.basename(redact_message(path, self.resolved_env.find_private_strings()))

    def build_properties(self) -> EnvProperties:
        """Return the redacted findings, with the statistics of all steps so far."""
        wall_seconds, cpu_seconds = min(runner.step_seconds for runner in self.runners)
        rewards = np.concatenate([runner.rewards for runner in self.runners])
        reason, file = self.properties.reason, self.properties.file
        return self.properties.replace(
            reason=reason and redact_message(reason, self.resolved_env.find_private_strings()),
            file=file and self.redact_file_name(file),
            steps=len(rewards),
            step_seconds=wall_seconds,
            is_io_bound=cpu_seconds < wall_seconds / 4,
            is_sparse=bool(rewards.min() >= 0 and np.mean(rewards > 0) < 0.1),
        )
