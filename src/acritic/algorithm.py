"""The base class of all algorithms: the contract between an algorithm and the code that runs it."""

import functools
from typing import Any, ClassVar, Self, cast

import jax
from jax import Array

from acritic.buffers.base import Experience
from acritic.clock import Clock
from acritic.settings import (
    AUTO,
    ObservationKeys,
    Settings,
    get_setting_definitions,
    is_json_scalar,
    setting,
)
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import Metrics, PyTree

INPUT_SETTING_NAMES = (
    "action_masks",
    "history",
    "critic_only",
    "recurrent",
    "cell_size",
    "hindsight",
)
"""The settings that decide which inputs the networks receive."""

COMMON_CLASSIC_SETTINGS: dict[str, Any] = {
    "gamma": 0.99,
    "envs": 1,
    "normalise_observations": False,
    "robust_scaling": False,
    "scale_pixels": False,
    "pad_images": False,
    "convolve_grids": False,
    "scale_rewards": False,
    "preserve_values": False,
    "centre_values": False,
    "cap_penalties": False,
    "actor_averaging": None,
}
"""What every `classic` preset starts from: one environment and no preprocessing."""


class Algorithm(Settings):
    """A reinforcement-learning algorithm: immutable settings, and pure functions of a state.

    A subclass must define `experience`, `init` and `update`. Every other member has a default.
    The engine calls them in this order:

        algorithm = algorithm.resolve_auto_settings(spec, steps)  # calls `defaults`
        state = algorithm.init(spec, key)
        memory = algorithm.memory(spec, key)
        until the step budget is spent:
            for each of the `experience.steps` steps of a rollout:
                memory = algorithm.reset_memory(memory, first)
                action, memory, record = algorithm.act(state, memory, obs, clock, key)
                step the `envs` environments
            add the rollout to `experience`, and for each batch that is then due:
                state, metrics = algorithm.update(state, batch, clock, key)

    `init`, `memory`, `reset_memory`, `act` and `update` are traced by JAX. They must have no side
    effects, and must take their randomness from the `key` of the call. `state` and `memory` must
    keep their structure, shapes and dtypes, and can't hold a random key.

    The engine does the preprocessing. An observation arrives as a normalised float32 vector of
    `spec.obs_size` features, and rewards arrive scaled. Discrete actions are indices from 0, and
    continuous actions have their finite bounds at ±1.

    Each dataclass field is a setting; see `acritic.setting`. An algorithm is a pytree whose leaves
    are its float settings, so changing one of them compiles nothing, and no `if` or shape may
    depend on one in a traced method. All other settings are static.

    Attributes:
        actions: The kind of action space that the algorithm supports. Any other is rejected.
        is_off_policy: Whether it can learn from actions that its own policy didn't choose.
        classic_settings: The settings of `classic()`, on top of `COMMON_CLASSIC_SETTINGS`.
        sample_efficient_settings: The settings of `sample_efficient()`; empty if it has none.
        traced_integer_settings: Integer settings to trace like the floats.
        inherited_settings: Settings that stored weights and statistics depend on, so that a run
            with `start_from` must take them from the saved policy.
        reward_centring_threshold: With `centre_values`, values are centred if the mean reward
            exceeds this many standard deviations of the reward.
        max_gpu_env_count: The largest `envs` to choose automatically on a GPU; 0 keeps `envs`.
        env_count_dependent_settings: Settings whose automatic values scale with `envs`.
    """

    actions: ClassVar[ActionKind] = "any"
    is_off_policy: ClassVar[bool] = False
    classic_settings: ClassVar[dict[str, Any]] = {}
    sample_efficient_settings: ClassVar[dict[str, Any]] = {}
    traced_integer_settings: ClassVar[tuple[str, ...]] = ()
    inherited_settings: ClassVar[tuple[str, ...]] = (
        "robust_scaling",
        "centre_values",
        "cap_penalties",
        "scale_pixels",
        "pad_images",
        "convolve_grids",
    )
    reward_centring_threshold: ClassVar[float] = 10.0
    max_gpu_env_count: ClassVar[int] = 0
    env_count_dependent_settings: ClassVar[tuple[str, ...]] = ()

    gamma: float = setting(0.99, "Discount factor γ.", low=0, high=1)
    envs: int = setting(1, "Number of parallel environments.", low=1, high=2**20)
    action_masks: bool = setting(
        True, "Choose only valid actions, if the environment provides action masks."
    )
    history: int = setting(
        0, "Number of recent observations and actions that the networks see.", low=0, high=1000
    )
    critic_only: ObservationKeys = setting(
        None, "Keys of a Dict observation that are hidden from the actor."
    )
    cost_limit: float | None = setting(
        None, 'Upper limit on the mean, over episodes, of the summed info["cost"].', low=0
    )
    smoothness: float | None = setting(
        None,
        "Penalty for changing an action by its whole range, in standard deviations of the reward.",
        low=0,
    )
    imitation: float = setting(
        3.0, "With teacher or data: weight of the imitation loss on the actor.", low=0
    )
    imitation_decay: float | None = setting(
        0.2,
        "Fraction of the run over which the imitation weight decays to 0; none keeps it constant.",
        above=0,
    )
    normalise_observations: bool = setting(
        True, "Standardise each observation component by its running mean and standard deviation."
    )
    robust_scaling: bool = setting(
        False, "Make observation normalisation robust to outliers and rare events."
    )
    scale_pixels: bool = setting(
        True, "With normalise_observations, scale pixels by their observed contrast, not by 255."
    )
    pad_images: bool = setting(
        True, "Pad images so that strided convolutions cover the last rows and columns."
    )
    convolve_grids: bool = setting(
        True, "Encode grid-shaped observations of at least 8×8 with a convolutional network."
    )
    scale_rewards: bool = setting(
        True, "Divide rewards by the root mean square of the discounted return."
    )
    preserve_values: bool = setting(
        False, "Rescale the critic's output layer when the reward scale changes (PopArt)."
    )
    centre_values: bool = setting(
        False, "With scale_rewards, subtract a large constant offset from the values."
    )
    cap_penalties: bool = setting(
        False, "With scale_rewards, clip very large penalties while the policy avoids them."
    )
    actor_averaging: float | None = setting(
        None,
        "Use as the policy a moving average of the actor over this fraction of the steps so far.",
        above=0,
        high=1,
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(
            cls, _flatten_algorithm, functools.partial(_unflatten_algorithm, cls)
        )

    # Acting and learning

    @property
    def experience(self) -> Experience:
        """The buffer that turns rollouts into batches, such as `Rollout` or `Replay`."""
        raise NotImplementedError(f"{type(self).__name__} must define `experience`.")

    def init(self, spec: Spec, key: Array) -> PyTree:
        """Create the training state.

        Args:
            spec: The sizes of the encoded observations and actions.
            key: The random key for the initial weights.

        Returns:
            A `NamedTuple` of arrays and modules. Its `actor` maps observations to a distribution
            with `mode()` and `sample(key)`, and is what is evaluated, saved and exported. Its
            optional `critic` has `value(obs, policy)`, which `Policy.value` calls.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `init`.")

    def memory(self, spec: Spec, key: Array) -> PyTree:
        """Create what `act` carries from one step to the next, such as correlated noise.

        Args:
            spec: The sizes of the encoded observations and actions.
            key: The random key for the initial memory.

        Returns:
            A pytree of arrays, or None (the default) if `act` is stateless.
        """
        return None

    def reset_memory(self, memory: PyTree, first: Array) -> PyTree:
        """Prepare the memory for the next call of `act`.

        Args:
            memory: The memory that the previous call of `act` returned.
            first: `[envs]` booleans, true where the next observation begins an episode.

        Returns:
            The memory to pass to `act`; by default `memory` unchanged.
        """
        return memory

    def act(
        self, state: PyTree, memory: PyTree, obs: Array, clock: Clock, key: Array
    ) -> tuple[Array, PyTree, PyTree]:
        """Choose the actions to take in training; by default, sample them from the actor.

        Args:
            state: The training state.
            memory: The result of `reset_memory`.
            obs: `[envs, spec.obs_size]` features.
            clock: The progress of the run.
            key: The random key of this step.

        Returns:
            `[envs, spec.action_size]` actions, the new memory, and a pytree of `[envs, ...]`
            arrays (or None) that `update` receives as `batch.record`.
        """
        return state.actor(obs).sample(key), memory, None

    def update(
        self, state: PyTree, batch: Transition, clock: Clock, key: Array
    ) -> tuple[PyTree, Metrics]:
        """Learn from one batch.

        Args:
            state: The training state.
            batch: Preprocessed transitions, whose leading axes depend on `experience`.
            clock: The progress of the run.
            key: The random key of this update.

        Returns:
            The new state, and metrics by name. Each logged row holds a metric's mean over the
            updates since the previous row, and a metric that isn't finite stops the run.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    # Presets and automatic settings

    @classmethod
    def classic(cls, **changes: Any) -> Self:
        """Return the published algorithm, with its published settings and nothing added.

        Args:
            **changes: Settings that override the preset.
        """
        return cls._from_preset(COMMON_CLASSIC_SETTINGS | cls.classic_settings, changes)

    @classmethod
    def sample_efficient(cls, **changes: Any) -> Self:
        """Return the preset that spends more computation to learn from fewer environment steps.

        Args:
            **changes: Settings that override the preset.
        """
        return cls._from_preset(cls.sample_efficient_settings, changes)

    @classmethod
    def _from_preset(cls, preset: dict[str, Any], changes: dict[str, Any]) -> Self:
        algorithm = cls(**preset | changes)
        return algorithm.with_explicit_names(algorithm.explicit_names & changes.keys())

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        """Choose values for the settings whose default is `AUTO`.

        This runs once, in Python, before `init`.

        Args:
            spec: The encoded spaces, and what is known of the environment.
            steps: The step budget of the run.

        Returns:
            A value for each such setting, by name. It is ignored if the user gave that setting.
        """
        return {}

    def resolve_auto_settings(self, spec: Spec, steps: int) -> Self:
        """Return a copy in which `defaults(spec, steps)` replace every `AUTO`.

        Raises:
            AcriticError: If the algorithm doesn't support the actions in `spec`.
        """
        spec.check_action_kind(self.actions, type(self).__name__)
        return self.fill_auto_settings(**self.defaults(spec, steps))

    def fill_auto_settings(self, **values: Any) -> Self:
        """Return a copy in which each setting that is `AUTO` takes its entry of `values`."""
        return self.with_resolved(
            **{name: value for name, value in values.items() if getattr(self, name) == AUTO}
        )

    def inherit_settings(self, saved_settings: dict[str, Any]) -> Self:
        """Return a copy for a run with `start_from`, whose policy has `saved_settings`.

        Raises:
            AcriticError: If an explicit setting contradicts the policy's stored preprocessing.
        """
        saved = self._select_known_settings(saved_settings)
        # The critic's values hold for one γ, and the weights for one network architecture.
        optional_names = {"width", "critic_norm", *INPUT_SETTING_NAMES}
        if self.gamma == AUTO:
            optional_names.add("gamma")
        optional = {name: saved[name] for name in saved if name in optional_names}
        required = {name: saved[name] for name in saved if name in self.inherited_settings}
        return self.with_defaults(**optional).with_required(
            "the policy in start_from was trained with another value", **required
        )

    def with_dataset_defaults(self, is_offline: bool, has_initial_policy: bool) -> Self:
        """Return a copy for a run with `teacher` or `data`, which needs no random warm-up.

        Args:
            is_offline: Whether the run has no environment, and learns from the dataset alone.
            has_initial_policy: Whether the run has `start_from`.

        Raises:
            AcriticError: If `is_offline` and an explicit setting requires collected steps.
        """
        defaults: dict[str, Any] = {"random_warmup": False, "warmup": 0}
        required: dict[str, Any] = {}
        if is_offline:
            defaults |= {"collect_steps": 1, "updates_per_step": 1.0, "imitation_decay": None}
            required = {"warmup": 0, "replay_capacity": 1}
        elif has_initial_policy:
            defaults["imitation"] = 0.0
        return self.with_defaults(**self._select_known_settings(defaults)).with_required(
            "a run from data alone collects no steps", **self._select_known_settings(required)
        )

    def with_open_ended_defaults(self) -> Self:
        """Return a copy for an `Agent`, whose learning rate must stay above 0 past its budget."""
        if getattr(self, "learning_rate_decay", 0) == 1:
            return self.with_defaults(learning_rate_decay=0.9)
        return self

    def with_updates_disabled(self) -> Self:
        """Return a copy that only stores steps. It requires `supports_background_learning`."""
        return self.with_resolved(updates_per_step=1e-30)  # the setting must be above 0

    def _select_known_settings(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in self.to_dict() if name in values}

    # Declarations that the training code reads, so that it needs no algorithm's setting names.
    # A default that looks for a conventional setting serves user-defined algorithms too.

    @property
    def policy_lag(self) -> int:
        """1 if the host engine may collect a rollout while it learns from the last; otherwise 0."""
        return 0

    @property
    def recurrent_state_size(self) -> int:
        """The size of each network's recurrent state; 0 for feedforward networks."""
        return 0

    @property
    def requested_hindsight(self) -> bool | str:
        """Whether to relabel goals: True, False, or `AUTO` for wherever the environment allows."""
        return False

    @property
    def starts_with_random_actions(self) -> bool:
        """Whether the actions before the first update are uniformly random."""
        return False

    @property
    def needs_episode_length(self) -> bool:
        """Whether `defaults` reads `spec.episode_length`, so that probing must measure it."""
        return False

    @property
    def learning_rates(self) -> dict[str, float]:
        """The positive learning rates that `resume` can change, by setting name."""
        names = ("learning_rate", "critic_learning_rate")
        return {name: rate for name in names if (rate := getattr(self, name, None))}

    @property
    def has_large_networks(self) -> bool:
        """Whether the networks train faster on a GPU. Read it after `resolve_auto_settings`."""
        return False

    @property
    def uses_minibatches(self) -> bool:
        """Whether updates sample minibatches, which keep a CPU core busy with a single seed."""
        return hasattr(self, "batch_size")

    @property
    def supports_offline_learning(self) -> bool:
        """Whether `update` can learn from a dataset, before or without any collected step."""
        return hasattr(self, "warmup")

    @property
    def supports_background_learning(self) -> bool:
        """Whether updates may lag behind collection or be skipped, as they may with replay."""
        return hasattr(self, "updates_per_step")

    @property
    def is_user_defined(self) -> bool:
        """Whether the class or a setting is user code, which a run directory doesn't store."""
        is_built_in = type(self).__module__.startswith("acritic.algorithms.")
        return not (is_built_in and all(map(is_json_scalar, self.to_dict().values())))

    def get_gpu_env_limit(self, max_episode_steps: int) -> int:
        """Return the largest `envs` to choose automatically on a GPU, or 0 to keep `envs`.

        It is 0 if the user has set a rollout or batch size, which was meant for the usual `envs`.

        Args:
            max_episode_steps: The environment's time limit, or 1 if it has none.
        """
        if any(getattr(self, name) != AUTO for name in self.env_count_dependent_settings):
            return 0
        return self.max_gpu_env_count


@functools.cache
def _split_setting_names(cls: Any) -> tuple[list[str], list[str]]:
    """Return the names of the traced settings of `cls`, and those of its static settings."""
    definitions = get_setting_definitions(cls)
    traced_names = [name for name in definitions if float in definitions[name].allowed_types]
    traced_names += cls.traced_integer_settings
    return traced_names, [name for name in definitions if name not in traced_names]


def _flatten_algorithm(algorithm: Algorithm) -> tuple[tuple, tuple]:
    traced_names, static_names = _split_setting_names(cast(Any, type(algorithm)))
    values = vars(algorithm)
    traced_values = tuple(values[name] for name in traced_names)
    static_values = tuple(values[name] for name in static_names)
    return traced_values, static_values


def _unflatten_algorithm(
    cls: type[Algorithm], static_values: tuple, traced_values: tuple
) -> Algorithm:
    traced_names, static_names = _split_setting_names(cast(Any, cls))
    # Bypass `__init__`, because its range checks can't compare tracers.
    algorithm = object.__new__(cls)
    vars(algorithm).update(zip(traced_names, traced_values, strict=True))
    vars(algorithm).update(zip(static_names, static_values, strict=True))
    return algorithm
