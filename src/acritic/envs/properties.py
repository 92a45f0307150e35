"""The properties of an environment that probing finds, and that `run.json` records."""

from typing import Literal

from acritic.settings import Settings, setting

# A round trip to a worker process costs about a tenth of this.
SLOW_STEP_SECONDS = 1e-3

# How the instances of one environment relate, from the least to the most restrictive.
InstanceRelation = Literal[
    "independent",  # Instances are interchangeable, and keep no state across episodes.
    "stateful",  # An attribute outlives a reset, with no effect that probing observed.
    "unverified",  # Episodes don't repeat, so interference can't be ruled out.
    "sequential",  # Every instance runs the same episodes in the same order.
    "heterogeneous",  # Each instance has, or may have, different dynamics or rewards.
    "nonstationary",  # An instance's episodes change permanently as it is stepped.
    "numbering",  # Instances would overwrite each other's numbered files.
    "shared",  # Instances corrupt each other, or only one can exist.
]
SINGLE_INSTANCE_RELATIONS = ("heterogeneous", "nonstationary", "numbering", "shared")


class EnvProperties(Settings):
    """What probing found. The defaults describe an environment that follows Gymnasium's API."""

    instance_relation: InstanceRelation = setting("independent", "How its instances relate.")
    reason: str | None = setting(None, "The evidence for instance_relation or for seeding.")
    counter: str | None = setting(None, "An attribute that accumulates across episodes.")
    file: str | None = setting(None, "A file that all instances rewrite.")
    max_instances: int | None = setting(None, "How many instances can exist at once.", low=1)
    is_overruled: bool = setting(False, "Whether the user required several instances regardless.")
    seeding: Literal["once", "each"] = setting(
        "once", "Whether an instance is seeded at its first reset only, or at each reset."
    )
    uses_numpy_random: bool = setting(False, "Whether it draws from NumPy's global generator.")
    uses_python_random: bool = setting(False, "Whether it draws from the random module.")
    has_hidden_state: bool = setting(
        False, "Whether state other than its random generators outlives a reset."
    )
    has_side_effects: bool = setting(False, "Whether stepping it changes the script's variables.")
    is_sparse: bool = setting(
        False, "Whether under a tenth of its rewards were positive, and none was negative."
    )
    effective_horizon: int | None = setting(
        None, "For how many steps an action affects the reward, if not the default.", low=1
    )
    episode_length: int | None = setting(
        None, "The length of an episode of random actions, if it was measured.", low=1
    )
    step_seconds: float = setting(0.0, "The shortest wall time of a step.", low=0)
    is_io_bound: bool = setting(False, "Whether a step mostly waits, as on a socket.")
    steps: int = setting(0, "The number of environment steps that probing took.", low=0)

    @property
    def is_independent(self) -> bool:
        """Whether instances are interchangeable, so that several can train in parallel."""
        return self.instance_relation == "independent"

    @property
    def is_nonstationary(self) -> bool:
        """Whether stepping an instance permanently changes its episodes."""
        return self.instance_relation == "nonstationary"

    @property
    def writes_numbered_files(self) -> bool:
        """Whether a second instance or process would overwrite the files of the first."""
        return self.instance_relation == "numbering"

    @property
    def needs_one_instance(self) -> bool:
        """Whether evaluation must use the instance that trains."""
        return self.instance_relation in SINGLE_INSTANCE_RELATIONS and not self.is_overruled

    @property
    def allows_parallel_runs(self) -> bool:
        """Whether nothing suggests that runs in separate processes would interfere."""
        is_exclusive = self.instance_relation in ("numbering", "shared")
        return not (self.file or self.max_instances or is_exclusive)

    @property
    def has_ordered_episodes(self) -> bool:
        """Whether an episode depends on how many episodes or steps preceded it."""
        return self.instance_relation in ("sequential", "nonstationary")

    @property
    def is_slow(self) -> bool:
        """Whether a step is slow enough for worker processes to be worthwhile.

        This depends on the machine, so it may decide `workers` and advice, but no other default.
        """
        return self.step_seconds > SLOW_STEP_SECONDS

    def limit_env_count(self, requested: int) -> int:
        """Return `requested` if instances are independent, and otherwise 1."""
        return requested if self.is_independent else 1

    def choose_env_count(self, requested: int, min_count: int, steps: int) -> int:
        """Return the number of training environments.

        Each must complete two episodes within `steps`, and one instance is left for evaluation.

        Args:
            requested: The number to use if nothing limits it.
            min_count: The number that the user's settings require. The result is smaller only if
                that many instances can't work together.
            steps: The total environment steps of the run.
        """
        if self.needs_one_instance:
            return 1
        count = self.limit_env_count(requested)
        if self.episode_length:
            count = min(count, steps // (2 * self.episode_length))
        if self.max_instances:
            count = min(count, self.max_instances - 1)
            min_count = min(min_count, self.max_instances)
        return max(count, min_count)

    def list_findings(self, env_count: int = 1) -> list[str]:
        """Return a message for each unusual property: the evidence, its effect and the override.

        Args:
            env_count: The number of training environments that the run uses.
        """
        findings = []
        if self.reason:
            findings.append(f"{self.reason}, {self._describe_effect(env_count)}")
        if self.file:
            findings.append(
                f"Every instance rewrites {self.file}, so by default no two step at once. "
                "For workers and parallel seeds, give each instance a file of its own."
            )
        if self.max_instances:
            findings.append(
                f"Only {self.max_instances} instances could be built at once, so training and "
                "evaluation use no more."
            )
        return findings

    def _describe_effect(self, env_count: int) -> str:
        if self.is_independent:
            return "so every episode gets a seed."
        if env_count > 1 or self.is_overruled:
            return "so several training environments may mislead this run. --envs 1 is safe."
        if self.instance_relation == "shared":
            return "so one instance is used for training and evaluation. --no-probe overrides this."
        if self.needs_one_instance:
            return "so one instance is used for training and evaluation. --envs N overrides this."
        return "so training uses one environment. --envs N overrides this."
