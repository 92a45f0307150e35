"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905): maximise reward plus entropy."""

from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.off_policy import (
    OFF_POLICY_CLASSIC_SETTINGS,
    OffPolicyAlgorithm,
    ReplaySamples,
)
from acritic.clock import Clock
from acritic.networks.actors import squashed_gaussian_actor
from acritic.networks.critics import QCritics
from acritic.networks.distributions import SquashedGaussian
from acritic.optim.trainable import Optimiser, Trainable
from acritic.settings import AUTO, setting
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics, PyTree


class SACState(NamedTuple):
    """The training state of SAC.

    Attributes:
        actor: The policy π.
        critic: Two Q functions, with their target networks.
        log_alpha: The logarithm of the temperature α.
        has_terminated: Whether any sampled transition has terminated so far. It is None unless
            `pessimism` is "terminating".
    """

    actor: Trainable
    critic: Trainable
    log_alpha: Trainable
    has_terminated: Array | None = None


class SAC(OffPolicyAlgorithm):
    """SAC, for bounded continuous actions; with discrete actions it is replaced by `DiscreteSAC`.

    Its keyword arguments are in docs/settings.md.
    """

    learning_rate: float = AUTO
    noise_correlation: float = 0.5

    alpha: float = setting(0.01, "Temperature α: its initial value, or its fixed one.", above=0)
    learn_alpha: bool = setting(True, "Adjust α so that the entropy meets its target.")
    target_entropy: float = setting(-0.5, "Initial target entropy per action dimension.", high=0.69)
    entropy_fall: float = setting(1.0, "Decrease of the target entropy over the run.", low=0)
    choice_entropy: float = setting(
        0.5,
        "For discrete actions: the initial target entropy, as a fraction of the maximum.",
        low=0,
        high=1,
    )
    pessimism: Literal["always", "terminating", "never"] = setting(
        AUTO,
        "When the TD target uses the minimum of the critics instead of their mean; terminating "
        "means once an episode has terminated.",
    )
    actor_q: Literal["same", "min", "mean"] = setting(
        "same", "How the actor's loss combines the two critics; same follows the TD target."
    )
    policy_delay: int = setting(2, "Critic updates per update of the actor and α.", low=1)

    classic_settings: ClassVar = OFF_POLICY_CLASSIC_SETTINGS | {
        "alpha": 1.0,
        "target_entropy": -1.0,
        "entropy_fall": 0.0,
        "choice_entropy": 0.98,
        "pessimism": "always",
        "actor_q": "min",
        "policy_delay": 1,
    }
    sample_efficient_settings: ClassVar = {
        "updates_per_step": 2.0,
        "collect_steps": 10,
        "tau": 0.005,
    }

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        defaults = super().defaults(spec, steps)
        updates_per_step = self.updates_per_step
        if updates_per_step == AUTO:
            updates_per_step = defaults["updates_per_step"]
        return defaults | {
            # Fewer updates need a higher learning rate to make the same progress.
            "learning_rate": round(1e-3 / max(updates_per_step, 0.25) ** 0.5, 5),
            # Without `critic_norm`, only the minimum keeps Q from diverging.
            "pessimism": "terminating" if self.critic_norm else "always",
        }

    def init(self, spec: Spec, key: Array) -> SACState:
        actor, critic = self.networks(spec, jax.random.split(key))
        return SACState(
            actor=self.make_trainable_actor(actor),
            critic=self.make_trainable_critic(critic, target=True),
            log_alpha=Trainable.of(jnp.log(self.alpha), Optimiser(self.learning_rate)),
            has_terminated=jnp.array(False) if self.pessimism == "terminating" else None,
        )

    def networks(self, spec: Spec, keys: Array) -> tuple[PyTree, PyTree]:
        """Return the actor and the pair of critics for `spec`, from one of two `keys` each."""
        actor = squashed_gaussian_actor(self.get_actor_architecture(spec), keys[0])
        return actor, QCritics.of(self.get_critic_architecture(spec), 2, keys[1])

    def get_exploratory_action(self, policy: SquashedGaussian, noise: Array, clock: Clock) -> Array:
        return policy.transform_noise(noise)  # tanh(μ + εσ)

    def update(
        self, state: SACState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[SACState, Metrics]:
        target_key, actor_key = jax.random.split(key)
        alpha = jnp.exp(state.log_alpha.network)
        if state.has_terminated is not None:
            state = state._replace(has_terminated=state.has_terminated | batch.terminated.any())

        # The critics regress on y = r + γ m V(s').
        next_value = self.compute_soft_value(state, batch.next_obs, alpha, target_key)
        target = batch.reward + self.compute_discount(batch) * next_value
        samples = ReplaySamples(batch.obs, batch.action, target)
        critic = self.update_critic(state.critic, samples, clock)

        # Every `policy_delay` updates, α and the actor take a step.
        samples = samples._replace(
            critic=critic.network, alpha=alpha, key=actor_key, has_terminated=state.has_terminated
        )

        def update_alpha_and_actor(pair: tuple[Trainable, Trainable]) -> tuple[PyTree, Metrics]:
            actor, log_alpha = pair
            if self.learn_alpha:
                # α descends -α (log π + H̄), so it rises while the entropy is below its target H̄.
                surplus = self.compute_entropy_surplus(actor, batch, clock, actor_key)
                log_alpha = log_alpha.descend(lambda value: jnp.exp(value) * surplus, clock)
            actor, metrics = self.update_actor(actor, samples, clock)
            return (actor, log_alpha), metrics

        (actor, log_alpha), metrics = clock.run_every(
            self.policy_delay, update_alpha_and_actor, (state.actor, state.log_alpha), has_aux=True
        )

        # Qbar ← τ Q + (1-τ) Qbar
        state = state._replace(actor=actor, critic=critic.track(self.tau), log_alpha=log_alpha)
        losses = {"actor_loss": actor.loss, "critic_loss": critic.loss, "alpha": alpha}
        return state, losses | metrics

    def compute_soft_value(self, state: SACState, obs: Array, alpha: Array, key: Array) -> Array:
        """Return V(s) = min_j Qbar_j(s, a) - α log π(a|s) at s = `obs`, with a ~ π."""
        action, log_prob = state.actor(obs).sample_with_log_prob(key)
        q = self.reduce_target_q(state.critic.target(obs, action), state.has_terminated)
        return q - alpha * log_prob

    def compute_entropy_surplus(
        self, actor: PyTree, batch: Transition, clock: Clock, key: Array
    ) -> Array:
        """Return the mean entropy of `actor` on `batch`, minus the target entropy at `clock`."""
        entropy = -actor(batch.obs).sample_with_log_prob(key)[1].mean()
        target_per_dimension = self.target_entropy - self.entropy_fall * clock.progress
        return entropy - target_per_dimension * batch.action.shape[-1]

    def critic_loss(self, critic: QCritics, samples: ReplaySamples) -> Array:
        return jnp.mean((critic(samples.obs, samples.action) - samples.target) ** 2)

    def actor_loss(
        self, actor: Actor[SquashedGaussian], samples: ReplaySamples
    ) -> tuple[Array, Metrics]:
        # α log π(a|s) - min_j Q_j(s, a), with a reparameterised sample a ~ π
        action, log_prob = actor(samples.obs).sample_with_log_prob(samples.key)
        q = self.reduce_actor_q(samples.critic(samples.obs, action), samples.has_terminated)
        return jnp.mean(samples.alpha * log_prob - q), {}

    def reduce_target_q(self, q_values: Array, has_terminated: Array | None) -> Array:
        """Reduce `q_values` of shape `[2, ...]` over the critics, for the TD target.

        Use the minimum (clipped double Q) if `pessimism` is "always" or `has_terminated` is true.
        It guards against overestimating actions that end the episode. Otherwise use the mean,
        because without termination the minimum mostly suppresses exploration.
        """
        if has_terminated is None:
            return q_values.min(0) if self.pessimism == "always" else q_values.mean(0)
        return jnp.where(has_terminated, q_values.min(0), q_values.mean(0))

    def reduce_actor_q(self, q_values: Array, has_terminated: Array | None) -> Array:
        """Reduce `q_values` of shape `[2, ...]` over the critics, as `actor_q` specifies."""
        if self.actor_q == "same":
            return self.reduce_target_q(q_values, has_terminated)
        return q_values.min(0) if self.actor_q == "min" else q_values.mean(0)
