"""Deep Q-learning (Mnih et al. 2015), with double (van Hasselt et al. 2016) and n-step targets."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.exploration import EpsilonGreedyMixin
from acritic.algorithms.off_policy import (
    OFF_POLICY_CLASSIC_SETTINGS,
    OffPolicyAlgorithm,
    ReplaySamples,
)
from acritic.algorithms.q_learning import QLearningState
from acritic.clock import Clock
from acritic.networks.q_networks import ActionValues, GreedyDistribution, count_joint_actions
from acritic.settings import setting
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import Metrics


class DQN(EpsilonGreedyMixin, OffPolicyAlgorithm):
    """DQN, for discrete actions. Its keyword arguments are in docs/settings.md."""

    actions: ClassVar[ActionKind] = "discrete"

    noise_correlation: float = 0.5
    double: bool = setting(
        True, "Double DQN: the online network selects a', and the target network evaluates it."
    )

    classic_settings: ClassVar = OFF_POLICY_CLASSIC_SETTINGS | {
        "double": False,
        "epsilon": 0.1,
        "epsilon_decay": 0.1,
    }

    def init(self, spec: Spec, key: Array) -> QLearningState:
        critic = ActionValues.of(self.get_critic_architecture(spec), 1, key, is_actor=True)
        return QLearningState(self.make_trainable_critic(critic, target=True))

    def get_noise_size(self, spec: Spec) -> int:
        # One value decides whether to explore, and the others select the random action.
        return 1 + count_joint_actions(spec)

    def get_exploratory_action(
        self, policy: GreedyDistribution, noise: Array, clock: Clock
    ) -> Array:
        # A standard normal value is below its ε-quantile with probability ε.
        is_random = noise[:, :1] < jax.scipy.special.ndtri(self.get_epsilon(clock))
        return jnp.where(is_random, self.get_random_action(policy, noise), policy.mode())

    def get_random_action(self, policy: GreedyDistribution, noise: Array) -> Array:
        return policy.select_best_valid(noise[:, 1:])

    def update(
        self, state: QLearningState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[QLearningState, Metrics]:
        # a' = argmax Q(s', ·); without `double`, the target network Qbar selects it
        next_q = state.critic.target(batch.next_obs)
        selecting_q = state.critic(batch.next_obs) if self.double else next_q
        next_action = selecting_q.argmax(-1, keepdims=True)

        # y = r + γ m Qbar(s', a')
        discount = self.compute_discount(batch)
        target = batch.reward + discount * jnp.take_along_axis(next_q, next_action, -1)[..., 0]

        # Q regresses on y, and then Qbar ← τ Q + (1-τ) Qbar.
        samples = ReplaySamples(batch.obs, batch.action, target)
        critic = self.update_critic(state.critic, samples, clock)
        return QLearningState(critic.track(self.tau)), {"critic_loss": critic.loss}

    def critic_loss(self, critic: ActionValues, samples: ReplaySamples) -> Array:
        return jnp.mean((critic.q(samples.obs, samples.action) - samples.target) ** 2)
