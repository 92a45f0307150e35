"""The public building blocks for writing an algorithm. See docs/extending.md."""

from acritic.buffers.base import Experience
from acritic.buffers.episode_buffer import Episodes
from acritic.buffers.replay_buffer import Replay
from acritic.buffers.returns import discounted_sums, gae, same_shape, standardised
from acritic.buffers.rollout_buffer import Rollout, over_minibatches
from acritic.clock import Clock
from acritic.networks.actors import deterministic_actor, squashed_gaussian_actor, stochastic_actor
from acritic.networks.architecture import Architecture
from acritic.networks.critics import QCritics, ValueCritic
from acritic.networks.distributions import Categorical, Deterministic, Gaussian, SquashedGaussian
from acritic.optim.trainable import Optimiser, Running, Trainable
from acritic.settings import AUTO
from acritic.spaces.spec import Spec
from acritic.transition import Transition

__all__ = [
    "AUTO",
    "Architecture",
    "Categorical",
    "Clock",
    "Deterministic",
    "Episodes",
    "Experience",
    "Gaussian",
    "Optimiser",
    "QCritics",
    "Replay",
    "Rollout",
    "Running",
    "Spec",
    "SquashedGaussian",
    "Trainable",
    "Transition",
    "ValueCritic",
    "deterministic_actor",
    "discounted_sums",
    "gae",
    "over_minibatches",
    "same_shape",
    "squashed_gaussian_actor",
    "standardised",
    "stochastic_actor",
]
