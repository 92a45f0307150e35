"""SAC for discrete actions (Christodoulou 2019): exact expectations over π replace its samples."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.off_policy import ReplaySamples
from acritic.algorithms.sac import SAC, SACState
from acritic.clock import Clock
from acritic.networks.actors import stochastic_actor
from acritic.networks.distributions import Categorical
from acritic.networks.q_networks import ActionValues
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics, PyTree


class DiscreteSAC(SAC):
    """The class that `sac` selects for discrete actions. It has SAC's settings and `update`."""

    actions: ClassVar[ActionKind] = "discrete"

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        # The minimum of two critics, taken for each action, underestimates the values severely.
        return super().defaults(spec, steps) | {"pessimism": "never"}

    def networks(self, spec: Spec, keys: Array) -> tuple[PyTree, PyTree]:
        actor = stochastic_actor(self.get_actor_architecture(spec), keys[0])
        return actor, ActionValues.of(self.get_critic_architecture(spec), 2, keys[1])

    def get_noise_size(self, spec: Spec) -> int:
        return sum(spec.nvec)

    def get_exploratory_action(self, policy: Categorical, noise: Array, clock: Clock) -> Array:  # type: ignore[override]
        # Sample from π by the Gumbel-max trick, with the normal noise mapped to Gumbel noise.
        gumbel_noise = -jnp.log(-jax.scipy.special.log_ndtr(noise))
        return policy.select_best(policy.logits + gumbel_noise)

    def get_random_action(self, policy: Categorical, noise: Array) -> Array:
        return policy.select_best(jnp.where(policy.is_valid, noise, -jnp.inf))

    def compute_soft_value(self, state: SACState, obs: Array, alpha: Array, key: Array) -> Array:
        """Return V(s) = Σ_a π(a|s) (Qbar(s, a) - α log π(a|s)) for s = `obs`."""
        policy = state.actor(obs)
        target_critic = state.critic.target
        q_values = self.reduce_target_q(target_critic.compute_ensemble(obs), state.has_terminated)
        return target_critic.compute_expectation(q_values, policy) + alpha * policy.entropy()

    def compute_entropy_surplus(
        self, actor: PyTree, batch: Transition, clock: Clock, key: Array
    ) -> Array:
        policy = actor(batch.obs)
        target_fraction = self.choice_entropy * jnp.exp(-self.entropy_fall * clock.progress)
        return jnp.mean(policy.entropy() - target_fraction * policy.compute_max_entropy())

    def critic_loss(self, critic: ActionValues, samples: ReplaySamples) -> Array:  # type: ignore[override]
        q = critic.select_action_value(critic.compute_ensemble(samples.obs), samples.action)
        return jnp.mean((q - samples.target) ** 2)

    def actor_loss(  # type: ignore[override]
        self, actor: Actor[Categorical], samples: ReplaySamples
    ) -> tuple[Array, Metrics]:
        # -Σ_a π(a|s) (Q(s, a) - α log π(a|s))
        policy = actor(samples.obs)
        critic = samples.critic
        q_values = self.reduce_actor_q(critic.compute_ensemble(samples.obs), samples.has_terminated)
        soft_value = critic.compute_expectation(q_values, policy) + samples.alpha * policy.entropy()
        return -jnp.mean(soft_value), {}
