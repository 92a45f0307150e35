"""The options of a run, which apply to every algorithm."""

from typing import Literal

from acritic.settings import AUTO, Settings, setting

MAX_TOTAL_STEPS = 2**31 - 2**24  # the step counter is an int32
DEFAULT_STEPS = 100_000

# The options and the algorithm settings that `resume` accepts, besides `steps`.
RESUME_OPTIONS = ("stop_at", "minutes", "workers", "device", "checkpoint_seconds")
LEARNING_RATE_SETTINGS = ("learning_rate", "critic_learning_rate")


class RunOptions(Settings):
    """The budget, the hardware and the evaluation settings of a run."""

    steps: int = setting(
        AUTO,
        "Total environment steps, summed over the parallel environments; auto is 100,000, or as "
        "many as fit in minutes.",
        low=1,
        high=MAX_TOTAL_STEPS,
    )
    seed: int = setting(0, "Seed of all randomness in the run.", low=0, high=2**32 - 1)
    stop_at: float | None = setting(None, "Stop once an evaluation reaches this mean return.")
    minutes: float | None = setting(
        None, "Stop after this many minutes. Without steps, this is the run's budget.", above=0
    )
    engine: Literal["auto", "host", "compiled"] = setting(
        "auto", "host steps the environment in Python; compiled needs a JAX environment or port."
    )
    workers: int = setting(
        AUTO,
        "Worker processes that step the environments, at most envs; auto starts them if they are "
        "likely to save time.",
        low=0,
        high=1024,
    )
    device: Literal["auto", "cpu", "gpu"] = setting("auto", "Device that runs the updates.")
    probe: bool = setting(
        True, "Before training, step the environment to check that its instances are independent."
    )
    eval_every: int = setting(
        AUTO,
        "Steps between evaluations; auto keeps their cost small, and 0 evaluates only at the end.",
        low=0,
    )
    eval_episodes: int = setting(
        10, "Episodes per evaluation; fewer if they would exceed eval_share.", low=1, high=10**6
    )
    eval_sample: bool = setting(False, "Evaluate with sampled actions instead of greedy ones.")
    eval_max_steps: int = setting(AUTO, "Truncate evaluation episodes at this length.", low=1)
    eval_share: float | None = setting(
        AUTO,
        "Maximum evaluation and probing steps, as a fraction of the training steps; auto is 0.2 "
        "with a single instance, unless eval_every, eval_episodes or stop_at is given.",
        above=0,
    )
    checkpoint_seconds: float = setting(
        20.0,
        "Minimum time between checkpoints; longer if saving would take over 2% of the run's time.",
        low=0,
    )
    tensorboard: bool = setting(False, "Also write TensorBoard logs to the run directory.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps == AUTO and self.minutes is None:
            object.__setattr__(self, "steps", DEFAULT_STEPS)

    @property
    def has_time_budget(self) -> bool:
        """Whether `minutes` alone sets the length of the run."""
        return self.steps == AUTO

    @property
    def has_evaluation_schedule(self) -> bool:
        """Whether the user specified when to evaluate, or on how many episodes."""
        has_interval = self.eval_every not in (AUTO, 0)
        return has_interval or self.stop_at is not None or "eval_episodes" in self.explicit_names

    @property
    def has_evaluation_step_limit(self) -> bool:
        """Whether `eval_share` is a number."""
        return self.eval_share not in (AUTO, None)

    @property
    def requested_worker_count(self) -> int:
        """The value of `workers`, or 0 if it is automatic."""
        return 0 if self.workers == AUTO else self.workers

    @property
    def nominal_steps(self) -> int:
        """`steps`, or `DEFAULT_STEPS` under a time budget, when the speed isn't known yet."""
        return DEFAULT_STEPS if self.has_time_budget else self.steps
