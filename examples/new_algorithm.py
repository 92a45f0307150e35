"""A complete algorithm from `acritic.parts`: advantage-weighted regression (Peng et al. 2019).

acritic train examples/new_algorithm.py:AWR CartPole-v1
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import acritic
from acritic.parts import (
    Architecture,
    Optimiser,
    Rollout,
    Trainable,
    ValueCritic,
    gae,
    standardised,
    stochastic_actor,
)


class AWRState(NamedTuple):
    actor: Trainable  # the policy that is evaluated, saved and exported
    critic: Trainable


class AWR(acritic.Algorithm):
    envs: int = 8
    temperature: float = acritic.setting(1.0, "β in the weights exp(A/β).", above=0)

    @property
    def experience(self):
        return Rollout(steps=25)

    def init(self, spec, key):
        actor_key, critic_key = jax.random.split(key)
        architecture = Architecture(spec, width=64)
        optimiser = Optimiser(rate=3e-3, decay=1.0)
        actor = stochastic_actor(architecture, actor_key)
        critic = ValueCritic.of(architecture, critic_key)
        return AWRState(Trainable.of(actor, optimiser), Trainable.of(critic, optimiser))

    def update(self, state, batch, clock, key):
        value = state.critic(batch.obs)
        next_value = state.critic(batch.next_obs)
        end_flags = batch.terminated, batch.truncated
        advantage = gae(batch.reward, value, next_value, *end_flags, self.gamma, gae_lambda=0.95)
        weight = jnp.minimum(jnp.exp(standardised(advantage) / self.temperature), 20)

        def critic_loss(critic):
            return jnp.mean((critic(batch.obs) - (value + advantage)) ** 2)

        def actor_loss(actor):
            return -jnp.mean(weight * actor(batch.obs).log_prob(batch.action))

        actor = state.actor.descend(actor_loss, clock)
        critic = state.critic.descend(critic_loss, clock)
        return AWRState(actor, critic), {"actor_loss": actor.loss, "critic_loss": critic.loss}


if __name__ == "__main__":
    acritic.train(AWR, "CartPole-v1", steps=200_000, out="runs/awr")
    acritic.load("runs/awr", algorithm=AWR).export("awr.py")
