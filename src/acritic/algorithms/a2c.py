"""Advantage actor-critic (Mnih et al. 2016): one gradient step on each short rollout."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.on_policy import (
    ON_POLICY_CLASSIC_SETTINGS,
    OnPolicyAlgorithm,
    RolloutSamples,
)
from acritic.buffers.returns import standardised
from acritic.clock import Clock
from acritic.settings import AUTO
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics, StochasticDistribution


class A2C(OnPolicyAlgorithm):
    """A2C, for any action space. Its keyword arguments are in docs/settings.md."""

    learning_rate: float = AUTO
    normalise_advantages: bool = False

    classic_settings: ClassVar = ON_POLICY_CLASSIC_SETTINGS | {
        "rollout_steps": 5,
        "optimiser": "rmsprop",
        "learning_rate": 7e-4,
        "gae_lambda": 1.0,
    }

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        rollout_steps = 10
        if spec.effective_horizon > 100:
            # A reward far beyond the end of a rollout would reach the actor only through V.
            rollout_steps = max(min(spec.effective_horizon // 4, steps // (40 * self.envs)), 10)
        # Longer rollouts give fewer updates, which need a higher learning rate.
        learning_rate = min(2e-3 * (rollout_steps / 10) ** 0.5, 5e-3)
        chosen = {"rollout_steps": rollout_steps, "learning_rate": learning_rate}
        resolved = self.fill_auto_settings(**chosen)
        std_gain = resolved.choose_std_gain(steps / (self.envs * resolved.rollout_steps))
        return super().defaults(spec, steps) | chosen | {"std_gain": std_gain}

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        # A_t = δ_t + γλ A_{t+1}, and V regresses on A + V
        advantage, lambda_return = self.compute_advantages_and_returns(state.critic, batch)
        old_policy = state.actor(batch.obs)
        samples = RolloutSamples(batch.obs, batch.action, old_policy, advantage, lambda_return)

        state, metrics = self.update_actor_and_critic(state, samples, clock)
        return self.update_novelty_counts(state, batch), metrics

    def actor_loss(
        self, actor: Actor[StochasticDistribution], samples: RolloutSamples
    ) -> tuple[Array, Metrics]:
        policy = actor(samples.obs)
        advantage = samples.advantage
        if self.normalise_advantages:
            advantage = standardised(advantage)
        # θ += η mean(A ∇log π(a|s))
        objective = jnp.mean(advantage * policy.log_prob(samples.action))
        objective -= self.bound_penalty * self.compute_bound_penalty(policy)
        entropy = policy.entropy().mean()
        return -(objective + self.entropy_bonus * entropy), {"entropy": entropy}
