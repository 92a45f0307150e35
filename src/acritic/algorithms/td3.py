"""TD3 (Fujimoto et al. 2018): DDPG with two critics, a smoothed target and a delayed actor."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.deterministic import DeterministicPolicyAlgorithm
from acritic.algorithms.off_policy import ReplaySamples
from acritic.buffers.replay_buffer import Replay
from acritic.clock import Clock
from acritic.networks.critics import QCritics
from acritic.settings import setting
from acritic.transition import Transition
from acritic.types import Metrics


class TD3(DeterministicPolicyAlgorithm):
    """TD3, for bounded continuous actions. Its keyword arguments are in docs/settings.md."""

    critic_target: Literal["min", "double", "single"] = setting(
        "min", "TD target: the minimum of two critics, double Q-learning, or a single critic."
    )
    smoothing_std: float = setting(
        0.2, "Standard deviation σ' of the noise on the target action; 0 disables it.", low=0
    )
    smoothing_clip: float = setting(0.5, "Bound c on the noise on the target action.", low=0)
    policy_delay: int = setting(
        2, "Critic updates per update of the actor and the target networks.", low=1
    )

    @property
    def critic_count(self) -> int:
        return 1 if self.critic_target == "single" else 2

    @property
    def experience(self) -> Replay:
        # In double Q-learning, each critic learns from its own batch.
        batch_count = 2 if self.critic_target == "double" else 1
        return dataclasses.replace(super().experience, batch_size=batch_count * self.batch_size)

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        # a' = clip(μbar(s') + clip(N(0, σ'²), ±c)), where a bar marks a target network
        noise = self.smoothing_std * jax.random.normal(key, batch.action.shape, jnp.float32)
        noise_scale = self.get_noise_scale(clock)
        noise = noise_scale * jnp.clip(noise, -self.smoothing_clip, self.smoothing_clip)
        next_action = jnp.clip(state.actor.target(batch.next_obs).action + noise, -1, 1)

        # y = r + γ m min_j Qbar_j(s', a'); in double Q-learning, each critic takes the other's Qbar
        next_q = state.critic.target(batch.next_obs, next_action)
        next_q = next_q[::-1] if self.critic_target == "double" else next_q.min(0)
        target = batch.reward + self.compute_discount(batch) * next_q

        # The critics regress on y.
        samples = ReplaySamples(batch.obs, batch.action, target)
        state = state._replace(critic=self.update_critic(state.critic, samples, clock))

        # Every `policy_delay` updates, μ ascends Q_1(s, μ(s)) and all target networks move.
        samples = samples._replace(critic=state.critic.network, key=jax.random.fold_in(key, 1))

        def update_actor_and_targets(state: ActorCriticState) -> tuple[ActorCriticState, Metrics]:
            actor, metrics = self.update_actor(state.actor, samples, clock)
            return ActorCriticState(actor.track(self.tau), state.critic.track(self.tau)), metrics

        state, metrics = clock.run_every(
            self.policy_delay, update_actor_and_targets, state, has_aux=True
        )
        return state, state.get_losses() | metrics

    def critic_loss(self, critic: QCritics, samples: ReplaySamples) -> Array:
        td_error = critic(samples.obs, samples.action) - samples.target
        if self.critic_target == "double":
            # The first critic learns from the even samples, and the second from the odd ones.
            td_error = jnp.stack([td_error[0, ::2], td_error[1, 1::2]])
        return jnp.mean(td_error**2)
