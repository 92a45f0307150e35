"""The inputs and the output of `config_resolution.resolve_config`. All are plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from acritic.algorithm import Algorithm
from acritic.envs.properties import EnvProperties
from acritic.spaces.spec import Spec
from acritic.training.options import MAX_TOTAL_STEPS, RunOptions

# Under a time budget, storage is allocated for this multiple of the estimated steps.
TIME_BUDGET_CAPACITY_FACTOR = 16


@dataclass(frozen=True)
class UserConfig:
    """What the user requested. Settings may still be "auto".

    Attributes:
        algorithm: The algorithm, with the user's settings and preset applied.
        options: The run options.
        initial_policy_settings: The algorithm settings of the policy in `start_from`, if any.
        has_demonstrations: Whether the user passed `teacher` or `data`.
        is_remote: Whether the run trains on another machine, whose GPUs are unknown.
        is_resumed: Whether the settings come from `run.json`, and so must not be chosen again.
    """

    algorithm: Algorithm
    options: RunOptions
    initial_policy_settings: Mapping[str, Any] | None = None
    has_demonstrations: bool = False
    is_remote: bool = False
    is_resumed: bool = False


@dataclass(frozen=True)
class EnvDescription:
    """The facts about an environment that the configuration depends on.

    The defaults describe an ordinary Gymnasium environment that was given as an id or a class.

    Attributes:
        name: The name to use in messages.
        spec: The observations and actions as the algorithm sees them, and the time limit.
        properties: The results of probing.
        fixed_env_count: The number of instances, if no more can be built.
        is_owned: Whether acritic built the instance. One that the user passed isn't probed.
        is_offline: Whether there are only spaces, because the run trains on a dataset alone.
        is_training_instance: For an evaluation environment, whether it is the training object.
        is_vector: Whether it is a Gymnasium vector environment.
        has_reset_steps: Whether a vector environment spends a step on each automatic reset.
        can_reset_individually: Whether one sub-environment can be reset without the others.
        supports_compiled_engine: Whether it is a JAX environment, or has a JAX port.
        has_jax_port: Whether it is a Gymnasium environment with a JAX port.
        critic_only: The observation keys that a JAX environment reserves for the critic.
        lacks_cost: Whether it is known, before any step, that `info` has no "cost".
        has_gpu: Whether this machine has a GPU that could step it.
        needs_gpu: Whether it runs only on a GPU.
        is_expensive: Whether a step has thousands of operations, as in rigid-body physics.
    """

    name: str
    spec: Spec
    properties: EnvProperties = field(default_factory=EnvProperties)
    fixed_env_count: int | None = None
    is_owned: bool = True
    is_offline: bool = False
    is_training_instance: bool = False

    is_vector: bool = False
    has_reset_steps: bool = False
    can_reset_individually: bool = True

    supports_compiled_engine: bool = False
    has_jax_port: bool = False
    critic_only: tuple[str, ...] = ()
    lacks_cost: bool = False
    has_gpu: bool = False
    needs_gpu: bool = False
    is_expensive: bool = False

    @property
    def has_factory(self) -> bool:
        """Whether more instances can be built."""
        return self.fixed_env_count is None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The resolved configuration of a run.

    `options.workers` and the evaluation options may remain "auto", because they depend on what
    happens during the run. They don't change what it learns.

    Attributes:
        algorithm: The algorithm, with no setting left at "auto".
        options: The run options, with `engine` decided.
        auto_setting_names: The settings that were "auto" before resolution.
        total_steps: The steps, rounded down to whole rollouts. An estimate under a time budget.
        schedules_follow_time: Whether schedules end when `minutes` have passed.
        saturates_gpu: Whether there are enough environments to be stepped faster on a GPU.
        device_type: The value of `device`, or "gpu" if the environment requires one.
        prefers_gpu: Whether a `device_type` of "auto" selects a GPU, if there is one.
        is_offline: Whether the run trains on a dataset alone.
        is_evaluated: Whether there is an environment to evaluate in.
        evaluates_on_training_env: Whether evaluation uses the training instance, or one that
            could interfere with it. It then has to wait for the end of a training episode.
        evaluates_on_jax_port: Whether periodic evaluations use the JAX port, and not Gymnasium.
        has_no_spare_instance: Whether several training instances use up all that can exist.
    """

    algorithm: Algorithm
    options: RunOptions
    auto_setting_names: list[str]
    total_steps: int
    schedules_follow_time: bool
    saturates_gpu: bool
    device_type: str
    prefers_gpu: bool
    is_offline: bool
    is_evaluated: bool
    evaluates_on_training_env: bool
    evaluates_on_jax_port: bool
    has_no_spare_instance: bool

    @property
    def rollout_size(self) -> int:
        """The steps in one rollout, summed over the parallel environments."""
        return self.algorithm.experience.steps * self.algorithm.envs

    @property
    def max_total_steps(self) -> int:
        """The number of steps that the experience storage is allocated for."""
        if self.options.has_time_budget:
            return min(TIME_BUDGET_CAPACITY_FACTOR * self.total_steps, MAX_TOTAL_STEPS)
        return self.total_steps
