"""Deterministic policy gradient (Silver et al. 2014): DDPG without replay or target networks."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.online import (
    POLICY_GRADIENT_CLASSIC_SETTINGS,
    OnlineAlgorithm,
    OnlineSamples,
    PolicyGradientAlgorithm,
)
from acritic.clock import Clock
from acritic.errors import AcriticError
from acritic.networks.actors import deterministic_actor
from acritic.networks.critics import CompatibleCritic, QCritics
from acritic.networks.distributions import Deterministic
from acritic.networks.layers import Activation
from acritic.settings import setting
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics


class DPG(OnlineAlgorithm, PolicyGradientAlgorithm):
    """DPG, for continuous actions. Its keyword arguments are in docs/settings.md."""

    is_off_policy: ClassVar = True
    actions: ClassVar[ActionKind] = "continuous"

    gamma: float = 0.97
    envs: int = 32
    activation: Activation = "relu"
    critic_norm: bool = True
    learning_rate: float = 3e-4
    critic_learning_rate: float | None = 3e-3
    exploration_std: float = setting(
        1.0, "Standard deviation of the exploration noise, where action bounds are ±1.", low=0
    )
    compatible_critic: bool = setting(
        False, "Use Silver's critic, Q = (a - μ(s))ᵀ ∇μ(s)ᵀ w + V(s), instead of a Q network."
    )

    classic_settings: ClassVar = POLICY_GRADIENT_CLASSIC_SETTINGS | {
        "rollout_steps": 1,
        "gamma": 0.99,
        "exploration_std": 0.5,
        "activation": "tanh",  # ReLU features grow with the values until plain SGD diverges
    }

    def resolve_auto_settings(self, spec: Spec, steps: int) -> Self:
        if self.compatible_critic and self.preserve_values:
            raise AcriticError(
                "preserve_values can't rescale a compatible_critic. Set one of them to false."
            )
        return super().resolve_auto_settings(spec, steps)

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        actor = deterministic_actor(self.get_actor_architecture(spec), actor_key)
        architecture = self.get_critic_architecture(spec)
        critic = (
            CompatibleCritic.of(architecture, actor, self.exploration_std, critic_key)
            if self.compatible_critic
            else QCritics.of(architecture, 1, critic_key)
        )
        return ActorCriticState(
            self.make_trainable_actor(actor), self.make_trainable_critic(critic)
        )

    def act(
        self, state: ActorCriticState, memory: None, obs: Array, clock: Clock, key: Array
    ) -> tuple[Array, None, None]:
        # Without noise, the critic would see one action in each state, and couldn't learn ∇_a Q.
        action = state.actor(obs).action
        action += self.exploration_std * jax.random.normal(key, action.shape, jnp.float32)
        limit = np.where(state.actor.network.bounded, 1, np.inf)
        return jnp.clip(action, -limit, limit), None, None

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        # Behaviour cloning may have changed the actor since the last update.
        state = self._sync_compatible_critic(state)

        # y = r + γ m Q(s', μ(s'))
        next_q = state.critic.network.first(batch.next_obs, state.actor(batch.next_obs).action)
        target = batch.reward + self.gamma * batch.continues * next_q

        # Q regresses on y, and then μ ascends the updated Q(s, μ(s)).
        samples = OnlineSamples(batch.obs, batch.action, batch.step, target)
        critic = self.update_critic(state.critic, samples, clock)
        samples = samples._replace(critic=critic.network)
        actor, metrics = self.update_actor(state.actor, samples, clock)

        state = self._sync_compatible_critic(ActorCriticState(actor, critic))
        return state, state.get_losses() | metrics

    def critic_loss(self, critic: QCritics | CompatibleCritic, samples: OnlineSamples) -> Array:
        # w += α_w γ^n δ ∇Q(s,a)
        td_error = samples.target - critic.first(samples.obs, samples.action)
        return jnp.mean(self.get_critic_weight(samples) * td_error**2) / 2

    def actor_loss(
        self, actor: Actor[Deterministic], samples: OnlineSamples
    ) -> tuple[Array, Metrics]:
        # θ += α_θ γ^n ∇_θ μ(s) ∇_a Q(s,a) at a = μ(s)
        q = samples.critic.first(samples.obs, actor(samples.obs).action)
        return -jnp.mean(self.get_actor_weight(samples) * q), {}

    def _sync_compatible_critic(self, state: ActorCriticState) -> ActorCriticState:
        """Copy the current actor into a compatible critic, whose features are its gradients."""
        if not self.compatible_critic:
            return state
        critic = dataclasses.replace(state.critic.network, actor=state.actor.network)
        return state._replace(critic=state.critic.with_network(critic))
