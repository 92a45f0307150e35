"""What DQN, DDPG, TD3 and SAC share: a replay buffer, target networks and exploration noise."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import LARGE_ENV_COUNT, GradientBasedAlgorithm, RecurrentMixin
from acritic.algorithms.exploration import VisitCounts
from acritic.buffers.replay_buffer import Replay
from acritic.clock import Clock
from acritic.networks.layers import Activation
from acritic.optim.trainable import OptimiserMethod
from acritic.settings import AUTO, setting
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import PyTree

OFF_POLICY_CLASSIC_SETTINGS: dict[str, Any] = {
    "width": 256,
    "critic_norm": False,
    "optimiser": "adam",
    "learning_rate": 3e-4,
    "learning_rate_decay": 0.0,
    "batch_size": 256,
    "tau": 0.005,
    "n_step": 1,
    "collect_steps": 1,
    "updates_per_step": 1.0,
    "prefer_recent": False,
    "overlap": False,
    "hindsight": False,
    "noise_correlation": 0.0,
    "warmup_correlation": 0.0,
    "novelty": None,
}


class ReplaySamples(NamedTuple):
    """The argument of an off-policy algorithm's losses. Only `actor_loss` gets the last four.

    Attributes:
        obs: The observations s.
        action: The actions a.
        target: The TD target y that the critic regresses on.
        critic: The critic's network, after its own step in this update.
        alpha: SAC's temperature α.
        key: The random key for the actor's noise.
        has_terminated: In SAC, `SACState.has_terminated`.
    """

    obs: Array
    action: Array
    target: Array
    critic: PyTree = None
    alpha: PyTree = None
    key: PyTree = None
    has_terminated: PyTree = None


class OffPolicyAlgorithm(RecurrentMixin, GradientBasedAlgorithm):
    """Learns from a replay buffer, and explores with temporally correlated Gaussian noise.

    A subclass defines `init`, `update`, its losses and `get_exploratory_action`. For discrete
    actions it also overrides `get_noise_size` and `get_random_action`.
    """

    actions: ClassVar[ActionKind] = "bounded"
    is_off_policy: ClassVar = True
    max_gpu_env_count: ClassVar = 1024
    env_count_dependent_settings: ClassVar = ("collect_steps", "batch_size", "updates_per_step")
    # `warmup` follows the step budget, and tracing it lets other budgets reuse compiled code.
    traced_integer_settings: ClassVar = ("warmup",)

    gamma: float = AUTO
    envs: int = 2
    robust_scaling: bool = True
    preserve_values: bool = True
    centre_values: bool = True
    cap_penalties: bool = True
    width: int = AUTO
    activation: Activation = "relu"
    critic_norm: bool = True
    optimiser: OptimiserMethod = "whitened"
    learning_rate_decay: float = 0.9
    actor_averaging: float | None = 0.1

    tau: float = setting(0.02, "Polyak coefficient τ of the target networks.", above=0, high=1)
    replay_capacity: int = setting(1_000_000, "Capacity of the replay buffer, in steps.", low=1)
    batch_size: int = setting(AUTO, "Samples in each batch.", low=1)
    n_step: int = setting(
        AUTO, "Number of rewards to sum before the TD target bootstraps.", low=1, high=100
    )
    prefer_recent: bool = setting(
        True, "Sample steps with a probability that decreases linearly with their age."
    )
    updates_per_step: float = setting(AUTO, "Gradient updates per environment step.", above=0)
    collect_steps: int = setting(AUTO, "Steps that each environment takes between updates.", low=1)
    overlap: bool = setting(
        True, "On the host engine, collect the next rollout while learning from the last."
    )
    warmup: int = setting(AUTO, "Environment steps before the first update.", low=0)
    random_warmup: bool = setting(True, "Take uniformly random actions during the warm-up.")
    hindsight: bool = setting(
        AUTO, "Hindsight experience replay; auto enables it if the environment has goals."
    )
    warmup_correlation: float = setting(
        AUTO, "Correlation between consecutive random actions in the warm-up.", low=0, high=1
    )
    noise_correlation: float = setting(
        0.0, "Correlation of the exploration noise between consecutive steps.", low=0, high=1
    )
    novelty: float | None = setting(
        60.0,
        "With random_warmup, act at random for about this many first visits of each rare feature.",
        above=0,
    )

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        rollout_size = min(400 if steps >= 100_000 else 40, steps)
        rollout_size = spec.limit_steps_by_pixels(rollout_size, 2**19)
        # Many environments get larger batches and fewer updates, at the same replay ratio.
        batch_factor = 1
        if self.envs >= LARGE_ENV_COUNT and self.batch_size == AUTO and not spec.image_shapes:
            batch_factor = min(self.envs // 32, 32)
        cpu_width = 64 if spec.obs_size + spec.action_size <= 8 else 128
        return {
            "batch_size": 128 * batch_factor,
            "gamma": _choose_gamma(spec),
            "hindsight": spec.goals is not None,
            "n_step": _choose_n_step(spec),
            "width": 256 if spec.on_gpu else cpu_width,
            # In a long run, new steps are worth more than further updates on old ones.
            "updates_per_step": min(max(50_000 / steps, 0.25), 1.0) / batch_factor,
            "collect_steps": max(rollout_size // self.envs, 1),
            "warmup": min(10_000, steps // 10),
            # A single actuator must push for many steps to reach new states. With many actuators,
            # sustained pushes make a body fall over.
            "warmup_correlation": 0.9 if spec.action_size == 1 else 0.0,
        }

    def inherit_settings(self, saved_settings: dict[str, Any]) -> Self:
        return super().inherit_settings(saved_settings).with_defaults(random_warmup=False)

    def get_gpu_env_limit(self, max_episode_steps: int) -> int:
        # The replay buffer must hold one whole episode of every environment.
        episode_capacity = self.replay_capacity // max_episode_steps
        return min(super().get_gpu_env_limit(max_episode_steps), episode_capacity)

    @property
    def policy_lag(self) -> int:
        return int(self.overlap)

    @property
    def requested_hindsight(self) -> bool | str:
        return self.hindsight

    @property
    def starts_with_random_actions(self) -> bool:
        return self.random_warmup

    @property
    def experience(self) -> Replay:
        return Replay(
            self.replay_capacity,
            self.batch_size,
            self.collect_steps,
            self.updates_per_step,
            self.warmup,
            self.n_step,
            self.prefer_recent,
            self.batch_sequence_length,
        )

    def compute_discount(self, batch: Transition) -> Array:
        """Return γ^k m for each sample of `batch`, which spans k steps; m is 0 if it terminated."""
        return self.gamma**batch.span * batch.continues

    def memory(self, spec: Spec, key: Array) -> Array | tuple[Array, VisitCounts]:
        """Return the initial noise; with `novelty`, a pair of that and the visit counts."""
        noise = jax.random.normal(key, (self.envs, self.get_noise_size(spec)), jnp.float32)
        if self.novelty is None or not (self.random_warmup and spec.category_counts):
            return noise
        counts = jnp.zeros((self.envs, spec.frame_size), jnp.float32)
        return noise, VisitCounts(counts, jnp.zeros((self.envs, 1), jnp.float32))

    def act(
        self, state: PyTree, memory: PyTree, obs: Array, clock: Clock, key: Array
    ) -> tuple[Array, PyTree, None]:
        noise, visits = memory if isinstance(memory, tuple) else (memory, None)
        noise = self.sample_next_noise(noise, clock, key)
        policy = state.actor(obs)
        action = self.get_exploratory_action(policy, noise, clock)

        is_random = (clock.step < self.warmup) & self.random_warmup
        if visits and self.novelty is not None:
            is_novel, visits = visits.update(obs, self.novelty / self.envs, clock.step / self.envs)
            is_random |= is_novel
        action = jnp.where(is_random, self.get_random_action(policy, noise), action)
        memory = (noise, visits) if visits else noise
        return action, memory, None

    def get_noise_size(self, spec: Spec) -> int:
        """Return the number of noise values that each environment needs for one action."""
        return spec.action_size

    def sample_next_noise(self, noise: Array, clock: Clock, key: Array) -> Array:
        """Advance `noise` as ε ← ρε + √(1-ρ²) N(0,1), which keeps each ε standard normal."""
        rho = jnp.where(clock.step < self.warmup, self.warmup_correlation, self.noise_correlation)
        return rho * noise + jnp.sqrt(1 - rho**2) * jax.random.normal(key, noise.shape, jnp.float32)

    def get_exploratory_action(self, policy: PyTree, noise: Array, clock: Clock) -> Array:
        """Return the `[envs, action_size]` actions to take after the warm-up.

        Args:
            policy: The actor's distribution for the current observations.
            noise: `[envs, get_noise_size(spec)]` standard normal noise, the only randomness.
            clock: The progress of the run, for a schedule.
        """
        raise NotImplementedError

    def get_random_action(self, policy: PyTree, noise: Array) -> Array:
        """Map standard normal `noise` to uniformly random actions that `policy`'s mask allows."""
        return jax.lax.erf(noise / math.sqrt(2))


def _choose_gamma(spec: Spec) -> float:
    if not (spec.goals and spec.max_episode_steps):
        return spec.gamma
    # A goal is reached well within its episode. A longer horizon would only shrink the difference
    # in value between reaching it early and late.
    return min(spec.gamma, round(max(1 - 5 / spec.max_episode_steps, 0.95), 4))


def _choose_n_step(spec: Spec) -> int:
    if spec.effective_horizon <= 20:
        return 1  # later rewards would add more variance than signal
    reward_delay = min(spec.history // 2 + 1, 5)  # a long history suggests delayed rewards
    return max(3 if spec.is_discrete else 2, reward_delay, spec.effective_horizon // 100)
