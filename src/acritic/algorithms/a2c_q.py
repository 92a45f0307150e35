"""Advantage actor-critic as lectures teach it: one Q critic gives both the TD target and V.

In the formulas, m is 1 - terminated, and n is the index of the step within its episode.
"""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.online import (
    POLICY_GRADIENT_CLASSIC_SETTINGS,
    OnlineAlgorithm,
    OnlineSamples,
    PolicyGradientAlgorithm,
)
from acritic.clock import Clock
from acritic.networks.actors import stochastic_actor
from acritic.networks.q_networks import ActionValues
from acritic.settings import setting
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics, StochasticDistribution


class A2CQ(OnlineAlgorithm, PolicyGradientAlgorithm):
    """A2C with a Q critic, for discrete actions. Its keyword arguments are in docs/settings.md."""

    actions: ClassVar[ActionKind] = "discrete"

    learning_rate: float = 3e-4
    critic_learning_rate: float | None = 3e-3
    critic_target: Literal["max", "expected"] = setting(
        "expected", "TD target: Q-learning's, which learns Q*, or expected SARSA's, for Q^π."
    )
    entropy_bonus: float = setting(0.0, "Weight of the entropy in the actor's objective.", low=0)

    classic_settings: ClassVar = POLICY_GRADIENT_CLASSIC_SETTINGS | {
        "rollout_steps": 1,
        "critic_target": "max",
    }

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        actor = stochastic_actor(self.get_actor_architecture(spec), actor_key)
        critic = ActionValues.of(self.get_critic_architecture(spec), 1, critic_key)
        return ActorCriticState(
            self.make_trainable_actor(actor), self.make_trainable_critic(critic)
        )

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        def compute_value(obs: Array) -> Array:
            # V(s) = Σ_b π(b|s) Q(s,b)
            return state.critic.network.value(obs, state.actor(obs))

        # y = r + γ m V(s'), or y = r + γ m max_b Q(s',b)
        if self.critic_target == "max":
            next_value = state.critic(batch.next_obs).max(-1)
        else:
            next_value = compute_value(batch.next_obs)
        target = batch.reward + self.gamma * batch.continues * next_value

        # A = y - V(s)
        advantage = target - compute_value(batch.obs)
        samples = OnlineSamples(batch.obs, batch.action, batch.step, target, advantage)
        return self.update_actor_and_critic(state, samples, clock)

    def critic_loss(self, critic: ActionValues, samples: OnlineSamples) -> Array:
        # w += α_w γ^n δ ∇Q(s,a)
        td_error = samples.target - critic.q(samples.obs, samples.action)
        return jnp.mean(self.get_critic_weight(samples) * td_error**2) / 2

    def actor_loss(
        self, actor: Actor[StochasticDistribution], samples: OnlineSamples
    ) -> tuple[Array, Metrics]:
        # θ += α_θ γ^n A ∇log π(a|s)
        policy = actor(samples.obs)
        objective = samples.advantage * policy.log_prob(samples.action)
        objective += self.entropy_bonus * policy.entropy()
        return -jnp.mean(self.get_actor_weight(samples) * objective), {}
