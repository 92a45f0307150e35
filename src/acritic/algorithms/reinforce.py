"""REINFORCE (Williams 1992): the policy gradient from the returns of whole episodes."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.online import (
    POLICY_GRADIENT_CLASSIC_SETTINGS,
    OnlineSamples,
    StochasticPolicyGradientAlgorithm,
)
from acritic.buffers.episode_buffer import Episodes
from acritic.buffers.returns import discounted_sums
from acritic.clock import Clock
from acritic.networks.critics import ValueCritic
from acritic.settings import AUTO, setting
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics, PyTree, StochasticDistribution


class Reinforce(StochasticPolicyGradientAlgorithm):
    """REINFORCE, for any action space. Its keyword arguments are in docs/settings.md."""

    learning_rate: float = AUTO
    baseline: bool = setting(True, "Learn V, and subtract it from the return.")
    stepwise: bool = setting(False, "Apply an episode's updates step by step, not as their sum.")
    max_episode_length: int = setting(AUTO, "Truncate training episodes at this length.", low=1)

    classic_settings: ClassVar = POLICY_GRADIENT_CLASSIC_SETTINGS | {
        "stepwise": True,
        "learning_rate": AUTO,
    }

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        learning_rate = 1e-3
        if self.optimiser == "sgd" and not self.scale_rewards:
            # A softmax's score is bounded. A Gaussian's grows as σ shrinks, and can diverge.
            learning_rate = 1e-4 if spec.is_discrete else 1e-6
        max_length = min(spec.max_episode_steps or 1000, 10_000)
        # Truncating a longer episode would hide its last rewards. An endless one must be truncated.
        if spec.episode_length and spec.episode_length < steps:
            measured_limit = min(2 * spec.episode_length, spec.max_episode_steps or steps)
            max_length = max(max_length, measured_limit)
        return {"learning_rate": learning_rate, "max_episode_length": max_length}

    @property
    def needs_episode_length(self) -> bool:
        return self.max_episode_length == AUTO

    @property
    def experience(self) -> Episodes:
        return Episodes(self.max_episode_length)

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        state = super().init(spec, key)
        return state if self.baseline else state._replace(critic=None)  # type: ignore[arg-type]

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        reward = batch.mask * batch.reward
        length = batch.step[-1] + 1  # the padding repeats the last step
        if self.baseline:
            # If the episode was truncated, γ V(s') replaces the rewards after its end.
            bootstrap = self.gamma * batch.continues[-1] * state.critic(batch.next_obs[-1])
            reward = reward.at[length - 1].add(bootstrap)

        # G_n = Σ_t γ^t r_{n+t}
        returns = discounted_sums(reward, jnp.full_like(reward, self.gamma))
        samples = OnlineSamples(batch.obs, batch.action, batch.step, returns, mask=batch.mask)
        if not self.stepwise:
            return self.update_from_returns(state, samples, clock)

        def update_from_step(n: Array | int, carry: tuple[ActorCriticState, Metrics]) -> PyTree:
            step_samples = jax.tree.map(lambda field: field[n], samples)
            return self.update_from_returns(carry[0], step_samples, clock)

        # Step 0 runs outside the loop, to give the carry its metrics.
        return jax.lax.fori_loop(1, length, update_from_step, update_from_step(0, (state, {})))

    def update_from_returns(
        self, state: ActorCriticState, samples: OnlineSamples, clock: Clock
    ) -> tuple[ActorCriticState, Metrics]:
        """Take one gradient step on `samples`, whose `target` holds the returns G_n."""
        if self.baseline:
            # δ = G_n - V(s_n)
            advantage = samples.target - state.critic(samples.obs)
            return self.update_actor_and_critic(state, samples._replace(advantage=advantage), clock)
        # δ = G_n
        samples = samples._replace(advantage=samples.target)
        actor, metrics = self.update_actor(state.actor, samples, clock)
        return state._replace(actor=actor), {"actor_loss": actor.loss} | metrics

    def critic_loss(self, critic: ValueCritic, samples: OnlineSamples) -> Array:
        # w += α_w γ^n δ ∇V(s_n)
        error = samples.target - critic(samples.obs)
        return jnp.sum(samples.mask * self.get_critic_weight(samples) * error**2) / 2

    def actor_loss(
        self, actor: Actor[StochasticDistribution], samples: OnlineSamples
    ) -> tuple[Array, Metrics]:
        # θ += α_θ γ^n δ ∇log π(a_n|s_n)
        policy = actor(samples.obs)
        objective = samples.advantage * policy.log_prob(samples.action)
        objective += self.entropy_bonus * policy.entropy()
        return -jnp.sum(samples.mask * self.get_actor_weight(samples) * objective), {}
