"""What A2C and PPO share: a stochastic actor, a V critic, and GAE on fresh rollouts."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import ActorCriticState, GradientBasedAlgorithm, RecurrentMixin
from acritic.buffers.returns import gae
from acritic.buffers.rollout_buffer import Rollout
from acritic.networks.actors import GaussianActor, StdKind, stochastic_actor
from acritic.networks.critics import ValueCritic
from acritic.networks.distributions import Gaussian, MixedDistribution
from acritic.optim.trainable import Trainable
from acritic.settings import AUTO, setting
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import StochasticDistribution

ON_POLICY_CLASSIC_SETTINGS: dict[str, Any] = {
    "width": 64,
    "activation": "tanh",
    "initialisation": "orthogonal",
    "critic_norm": False,
    "max_grad_norm": 0.5,
    "learning_rate_decay": 0.0,
    "initial_std": 1.0,
    "std_gain": None,
    "entropy_bonus": 0.0,
    "bound_penalty": 0.0,
    "novelty": None,
}


class RolloutSamples(NamedTuple):
    """The argument of A2C's and PPO's losses.

    Attributes:
        obs: The observations s.
        action: The sampled actions a, before clipping to the bounds.
        old_policy: The distributions π_old that the actions were sampled from.
        advantage: The GAE(λ) advantages, not yet standardised.
        lambda_return: The λ-returns that the critic regresses on.
        advantage_scale: What to divide centred advantages by; None for their standard deviation.
    """

    obs: Array
    action: Array
    old_policy: StochasticDistribution
    advantage: Array
    lambda_return: Array
    advantage_scale: Array | None = None


class OnPolicyAlgorithm(RecurrentMixin, GradientBasedAlgorithm):
    """Learns from each rollout of the current policy, and then discards it.

    A subclass defines `update` and `actor_loss`.
    """

    # With negative rewards and uncentred values, states that V has never seen would look best,
    # and would attract the policy. So centring starts at a much smaller mean than with replay.
    reward_centring_threshold: ClassVar[float] = 1.0
    max_gpu_env_count: ClassVar = 4096
    env_count_dependent_settings: ClassVar[tuple[str, ...]] = ("rollout_steps",)
    inherited_settings: ClassVar = (*GradientBasedAlgorithm.inherited_settings, "novelty")

    gamma: float = AUTO
    envs: int = 8
    width: int = AUTO
    robust_scaling: bool = True
    preserve_values: bool = True
    centre_values: bool = True
    cap_penalties: bool = True
    max_grad_norm: float | None = 0.5

    rollout_steps: int = setting(AUTO, "Steps that each environment takes between updates.", low=1)
    gae_lambda: float = setting(
        AUTO, "λ of GAE: 0 gives the TD error, and 1 the Monte Carlo return.", low=0, high=1
    )
    normalise_advantages: bool = setting(True, "Standardise the advantages of each batch.")
    entropy_bonus: float = setting(0.0, "Weight of the entropy in the actor's objective.", low=0)
    bound_penalty: float = setting(
        AUTO, "Weight of the penalty on a Gaussian's mean outside the action bounds.", low=0
    )
    std: StdKind = setting(
        "learned", "Whether a Gaussian policy's σ is fixed, learned, or a function of the state."
    )
    initial_std: float = setting(
        0.6, "Initial σ of a Gaussian policy, where action bounds are ±1.", above=0
    )
    std_gain: float | None = setting(
        AUTO, "Factor by which log σ learns faster than the network's weights.", above=0
    )
    novelty: float | None = setting(
        60.0, "Keep a learned σ wide for about this many visits of each rare feature.", above=0
    )

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        # If the user gave γ, this value is ignored, and λ gets its usual value of 0.95.
        gamma = spec.gamma if self.gamma == AUTO else 0.99
        return {
            "gamma": gamma,
            "width": 128 if spec.on_gpu else 64,
            "gae_lambda": round(1 - 5 * (1 - gamma), 4),  # λ's horizon is a fifth of γ's
            "bound_penalty": 0.1 if spec.bounded and all(spec.bounded) else 0.0,
        }

    def choose_std_gain(self, gradient_steps: float) -> float:
        """Return the `std_gain`, from 1 to 20, that lets log σ move by 8 in `gradient_steps`.

        Adam moves a parameter by at most about the learning rate per step, which is too little
        for σ in a short run.
        """
        max_change = gradient_steps * self.learning_rate * (1 - self.learning_rate_decay / 2)
        return round(min(max(8 / max(max_change, 1e-9), 1), 20), 1)

    @property
    def experience(self) -> Rollout:
        return Rollout(self.rollout_steps)

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        architecture = self.get_actor_architecture(spec)
        actor = stochastic_actor(architecture, actor_key, self.std, self.initial_std, self.std_gain)
        if self.novelty is not None and isinstance(actor, GaussianActor) and self.std == "learned":
            actor = actor.with_novelty(spec, self.novelty, self.initial_std)
        critic = ValueCritic.of(self.get_critic_architecture(spec), critic_key)
        return ActorCriticState(
            self.make_trainable_actor(actor), self.make_trainable_critic(critic)
        )

    def compute_advantages_and_returns(
        self, critic: Trainable, batch: Transition
    ) -> tuple[Array, Array]:
        """Return the GAE(λ) advantages of the rollout `batch` under `critic`, and its λ-returns."""
        value = critic(batch.obs)
        next_value = critic(batch.next_obs)
        end_flags = batch.terminated, batch.truncated
        advantage = gae(batch.reward, value, next_value, *end_flags, self.gamma, self.gae_lambda)
        return advantage, advantage + value

    def critic_loss(self, critic: ValueCritic, samples: RolloutSamples) -> Array:
        return jnp.mean((critic(samples.obs) - samples.lambda_return) ** 2)

    def compute_bound_penalty(self, policy: StochasticDistribution) -> Array | float:
        """Return the mean squared distance, in σ, of a Gaussian `policy`'s mean outside ±1.

        Beyond a bound all samples are clipped to the same action, so the policy gradient alone
        would never bring the mean back. The result is 0 for a discrete `policy`.
        """
        if isinstance(policy, MixedDistribution):
            policy = policy.continuous
        if not isinstance(policy, Gaussian):
            return 0.0
        std = jax.lax.stop_gradient(jnp.exp(policy.log_std))
        excess = jax.nn.relu(jnp.abs(policy.mean) - 1) / std
        return jnp.square(excess).sum(-1).mean()

    def update_novelty_counts(self, state: ActorCriticState, batch: Transition) -> ActorCriticState:
        """Return `state` with the observations of `batch` added to a Gaussian actor's counts."""
        actor = state.actor.network
        if not isinstance(actor, GaussianActor):
            return state
        actor = actor.update_novelty_counts(batch.obs)
        return state._replace(actor=state.actor.with_network(actor))
