"""What DDPG and TD3 share: a deterministic actor that explores with additive noise."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.off_policy import (
    OFF_POLICY_CLASSIC_SETTINGS,
    OffPolicyAlgorithm,
    ReplaySamples,
)
from acritic.clock import Clock
from acritic.networks.actors import deterministic_actor
from acritic.networks.critics import QCritics
from acritic.networks.distributions import Deterministic
from acritic.settings import setting
from acritic.spaces.spec import Spec
from acritic.types import Actor, Metrics


class DeterministicPolicyAlgorithm(OffPolicyAlgorithm):
    """A deterministic actor μ that ascends the first of its Q critics. All have target networks."""

    exploration_std: float = setting(
        0.2, "Standard deviation of the exploration noise, where action bounds are ±1.", low=0
    )
    noise_decay: float = setting(
        0.5, "Decay of the noise, which is scaled by (1 - noise_decay × progress)².", low=0, high=1
    )
    actor_smoothing: float = setting(
        0.1, "Standard deviation of the noise added to the action in the actor's loss.", low=0
    )
    saturation_penalty: float = setting(
        1e-4, "Weight of the penalty on the actor's squared output before tanh.", low=0
    )

    classic_settings: ClassVar = OFF_POLICY_CLASSIC_SETTINGS | {
        "exploration_std": 0.1,
        "noise_decay": 0.0,
        "actor_smoothing": 0.0,
        "saturation_penalty": 0.0,
    }

    @property
    def critic_count(self) -> int:
        """The number of Q networks."""
        return 1

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        actor = deterministic_actor(self.get_actor_architecture(spec), actor_key)
        critic = QCritics.of(self.get_critic_architecture(spec), self.critic_count, critic_key)
        return ActorCriticState(
            self.make_trainable_actor(actor, target=True),
            self.make_trainable_critic(critic, target=True),
        )

    def get_exploratory_action(self, policy: Deterministic, noise: Array, clock: Clock) -> Array:
        decayed_noise = self.get_noise_scale(clock) * noise
        return jnp.clip(policy.action + self.exploration_std * decayed_noise, -1, 1)

    def get_noise_scale(self, clock: Clock) -> Array:
        """Return the factor on exploration and target noise at `clock`, which starts at 1."""
        return (1 - self.noise_decay * clock.progress) ** 2

    def actor_loss(
        self, actor: Actor[Deterministic], samples: ReplaySamples
    ) -> tuple[Array, Metrics]:
        # -Q_1(s, μ(s)), plus a penalty that keeps tanh from saturating
        policy = actor(samples.obs)
        q = samples.critic.first(samples.obs, self.add_smoothing_noise(policy, samples.key))
        return -q.mean() + self.saturation_penalty * jnp.mean(policy.unsquashed**2), {}

    def add_smoothing_noise(self, policy: Deterministic, key: Array | None) -> Array:
        """Return the action of `policy` plus `actor_smoothing` noise, or without if `key` is None.

        A ReLU critic is piecewise linear, so its maximum lies at a breakpoint. Its mean over the
        noise is smooth, and can peak between breakpoints.
        """
        if key is None:
            return policy.action
        noise = jax.random.normal(key, policy.action.shape, jnp.float32)
        return jnp.clip(policy.action + self.actor_smoothing * noise, -1, 1)
