"""One-step actor-critic (Sutton and Barto, section 13.5): the TD error replaces the return."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.online import (
    POLICY_GRADIENT_CLASSIC_SETTINGS,
    OnlineAlgorithm,
    OnlineSamples,
    StochasticPolicyGradientAlgorithm,
)
from acritic.clock import Clock
from acritic.networks.critics import ValueCritic
from acritic.transition import Transition
from acritic.types import Actor, Metrics, StochasticDistribution


class ActorCritic(OnlineAlgorithm, StochasticPolicyGradientAlgorithm):
    """TD actor-critic, for any action space. Its keyword arguments are in docs/settings.md."""

    learning_rate: float = 3e-4
    critic_learning_rate: float | None = 3e-3

    classic_settings: ClassVar = POLICY_GRADIENT_CLASSIC_SETTINGS | {"rollout_steps": 1}

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        # δ = r + γ m V(s') - V(s)
        target = batch.reward + self.gamma * batch.continues * state.critic(batch.next_obs)
        td_error = target - state.critic(batch.obs)
        samples = OnlineSamples(batch.obs, batch.action, batch.step, target, advantage=td_error)
        return self.update_actor_and_critic(state, samples, clock)

    def critic_loss(self, critic: ValueCritic, samples: OnlineSamples) -> Array:
        # w += α_w γ^n δ ∇V(s)
        td_error = samples.target - critic(samples.obs)
        return jnp.mean(self.get_critic_weight(samples) * td_error**2) / 2

    def actor_loss(
        self, actor: Actor[StochasticDistribution], samples: OnlineSamples
    ) -> tuple[Array, Metrics]:
        # θ += α_θ γ^n δ ∇log π(a|s)
        policy = actor(samples.obs)
        objective = samples.advantage * policy.log_prob(samples.action)
        objective += self.entropy_bonus * policy.entropy()
        return -jnp.mean(self.get_actor_weight(samples) * objective), {}
