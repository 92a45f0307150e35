"""Q-learning (Watkins 1989) and double Q-learning (van Hasselt 2010), without replay."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithms.exploration import EpsilonGreedyMixin
from acritic.algorithms.online import PLAIN_SGD_SETTINGS, OnlineAlgorithm, OnlineSamples
from acritic.clock import Clock
from acritic.networks.architecture import FunctionClass
from acritic.networks.layers import Activation
from acritic.networks.q_networks import ActionValues, GreedyActor
from acritic.optim.trainable import OptimiserMethod, Trainable
from acritic.settings import AUTO, setting
from acritic.spaces.spec import ActionKind, Spec
from acritic.transition import Transition
from acritic.types import Metrics

MAX_DEFAULT_TABLE_STATES = 10_000  # a larger discrete observation space gets an MLP by default


class QLearningState(NamedTuple):
    """The training state of Q-learning and DQN: a Q function, which also defines the policy."""

    critic: Trainable

    @property
    def actor(self) -> GreedyActor:
        """The policy that is greedy with respect to `critic`."""
        return GreedyActor(self.critic.network)


class QLearning(EpsilonGreedyMixin, OnlineAlgorithm):
    """Q-learning, for discrete actions. Its keyword arguments are in docs/settings.md."""

    is_off_policy: ClassVar = True
    actions: ClassVar[ActionKind] = "discrete"

    envs: int = 8
    scale_rewards: bool = AUTO
    network: FunctionClass = AUTO
    activation: Activation = "relu"
    critic_norm: bool = True
    optimiser: OptimiserMethod = AUTO
    learning_rate: float = AUTO
    double: bool = setting(
        False, "Double Q-learning: one estimator selects a', and the other evaluates it."
    )

    classic_settings: ClassVar = PLAIN_SGD_SETTINGS | {
        "rollout_steps": 1,
        "epsilon": 0.1,
        "epsilon_decay": 0.0,
    }

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        network = self.network
        if network == AUTO:
            state_count = math.prod(spec.category_counts)  # 0 if any component is continuous
            fits_table = 0 < state_count <= MAX_DEFAULT_TABLE_STATES
            network = "tabular" if fits_table and not (spec.image_shapes or spec.history) else "mlp"
        if network == "tabular":
            return {
                "network": network,
                "optimiser": "sgd",
                # An update averages over `envs` steps, so each moves its entry by at most 1/8 of δ.
                "learning_rate": min(0.125 * self.envs, 1),
                "rollout_steps": 1,
                "scale_rewards": False,
            }
        return super().defaults(spec, steps) | {
            "network": network,
            "optimiser": "adam",
            "learning_rate": 1e-3,
            "scale_rewards": True,
        }

    def init(self, spec: Spec, key: Array) -> QLearningState:
        count = 2 if self.double else 1
        critic = ActionValues.of(self.get_critic_architecture(spec), count, key, is_actor=True)
        return QLearningState(self.make_trainable_critic(critic))

    def act(
        self, state: QLearningState, memory: None, obs: Array, clock: Clock, key: Array
    ) -> tuple[Array, None, None]:
        return state.actor(obs).sample_epsilon_greedy(self.get_epsilon(clock), key), None, None

    def update(
        self, state: QLearningState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[QLearningState, Metrics]:
        # y_j = r + γ m Q_other(s', argmax_a' Q_j(s', a')); with one estimator, that is the maximum
        next_q = state.critic.network.compute_ensemble(batch.next_obs)
        next_action = next_q.argmax(-1, keepdims=True)
        next_value = jnp.take_along_axis(next_q[::-1], next_action, axis=-1)[..., 0]
        target = batch.reward + self.gamma * batch.continues * next_value

        # Each step updates one estimator at random, which keeps their errors independent.
        mask: Array | bool = True
        if self.double:
            updates_first = jax.random.bernoulli(key, shape=batch.reward.shape)
            mask = jnp.stack([updates_first, ~updates_first])
        samples = OnlineSamples(batch.obs, batch.action, batch.step, target, mask=mask)
        critic = self.update_critic(state.critic, samples, clock)
        return QLearningState(critic), {"critic_loss": critic.loss}

    def critic_loss(self, critic: ActionValues, samples: OnlineSamples) -> Array:
        # w += α δ ∇Q(s,a)
        q = critic.select_action_value(critic.compute_ensemble(samples.obs), samples.action)
        td_error = samples.target - q
        return jnp.mean(jnp.sum(samples.mask * td_error**2, axis=0)) / 2
