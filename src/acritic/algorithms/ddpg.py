"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.deterministic import DeterministicPolicyAlgorithm
from acritic.algorithms.off_policy import ReplaySamples
from acritic.clock import Clock
from acritic.networks.critics import QCritics
from acritic.transition import Transition
from acritic.types import Metrics


class DDPG(DeterministicPolicyAlgorithm):
    """DDPG, for bounded continuous actions. Its keyword arguments are in docs/settings.md."""

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        # y = r + γ m Qbar(s', μbar(s')), where a bar marks a target network
        next_action = state.actor.target(batch.next_obs).action
        next_q = state.critic.target(batch.next_obs, next_action)
        target = batch.reward + self.compute_discount(batch) * next_q

        # Q regresses on y, and then μ ascends the updated Q(s, μ(s)).
        samples = ReplaySamples(batch.obs, batch.action, target)
        critic = self.update_critic(state.critic, samples, clock)
        samples = samples._replace(critic=critic.network, key=key)
        actor, metrics = self.update_actor(state.actor, samples, clock)

        # bar ← τ·online + (1-τ)·bar
        state = ActorCriticState(actor.track(self.tau), critic.track(self.tau))
        return state, state.get_losses() | metrics

    def critic_loss(self, critic: QCritics, samples: ReplaySamples) -> Array:
        return jnp.mean((critic(samples.obs, samples.action) - samples.target) ** 2)
