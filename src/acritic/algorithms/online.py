"""What the textbook algorithms share: online updates, and the γ^n of the gradient theorems.

n is the index of a step within its episode. In TD targets, m is 1 - terminated.
"""

from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from acritic.algorithms.base import ActorCriticState, GradientBasedAlgorithm
from acritic.buffers.rollout_buffer import Rollout
from acritic.networks.actors import StdKind, stochastic_actor
from acritic.networks.critics import ValueCritic
from acritic.settings import AUTO, setting
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import PyTree

PLAIN_SGD_SETTINGS: dict[str, Any] = {
    "optimiser": "sgd",
    "learning_rate_decay": 0.0,
    "max_grad_norm": None,
    "critic_norm": False,
}
POLICY_GRADIENT_CLASSIC_SETTINGS = PLAIN_SGD_SETTINGS | {
    "gamma_n": "both",
    "learning_rate": 1e-4,
    "critic_learning_rate": 1e-3,
}


class OnlineSamples(NamedTuple):
    """The argument of a textbook algorithm's losses.

    Attributes:
        obs: The observations s.
        action: The actions a.
        step: The index n of each step within its episode.
        target: What the critic regresses on: the TD target y, or the return G.
        advantage: For a stochastic actor, the factor on ∇log π.
        critic: For a deterministic actor, the Q function that it ascends.
        mask: In REINFORCE and Q-learning, 0 for a sample to ignore and 1 for the others.
    """

    obs: Array
    action: Array
    step: Array
    target: Array
    advantage: PyTree = None
    critic: PyTree = None
    mask: PyTree = None


class OnlineAlgorithm(GradientBasedAlgorithm):
    """Learns from each step once. An update is the mean of the per-step updates of a rollout."""

    envs: int = 16
    rollout_steps: int = setting(AUTO, "Steps that each environment takes between updates.", low=1)

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        return {"rollout_steps": max(min(32, steps) // self.envs, 1)}

    @property
    def experience(self) -> Rollout:
        return Rollout(self.rollout_steps)


class PolicyGradientAlgorithm(GradientBasedAlgorithm):
    """Optionally weights step n of an episode by γ^n, as the policy gradient theorems do.

    The weighting is off by default, because it wastes most of a long episode.
    """

    gamma_n: Literal["both", "actor", "off"] = setting(
        "off", "Which networks' updates weight step n of an episode by γ^n."
    )

    def get_actor_weight(self, samples: OnlineSamples | Transition) -> Array | float:
        """Return the weight of each of `samples` in the actor's loss: γ^n or 1."""
        return 1.0 if self.gamma_n == "off" else self.gamma**samples.step

    def get_critic_weight(self, samples: OnlineSamples | Transition) -> Array | float:
        """Return the weight of each of `samples` in the critic's loss: γ^n or 1."""
        return self.gamma**samples.step if self.gamma_n == "both" else 1.0


class StochasticPolicyGradientAlgorithm(PolicyGradientAlgorithm):
    """A policy gradient algorithm with a categorical or Gaussian actor, and a V critic."""

    entropy_bonus: float = setting(0.0, "Weight of the entropy in the actor's objective.", low=0)
    std: StdKind = setting(
        "learned", "Whether a Gaussian policy's σ is fixed, learned, or a function of the state."
    )
    initial_std: float = setting(
        0.6, "Initial σ of a Gaussian policy, where action bounds are ±1.", above=0
    )

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        architecture = self.get_actor_architecture(spec)
        actor = stochastic_actor(architecture, actor_key, self.std, self.initial_std)
        critic = ValueCritic.of(self.get_critic_architecture(spec), critic_key)
        return ActorCriticState(
            self.make_trainable_actor(actor), self.make_trainable_critic(critic)
        )
