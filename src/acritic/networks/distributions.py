"""Action distributions, which implement the protocols in `acritic.types`.

The last axis indexes the action's dimensions, and `log_prob`, `entropy` and `kl` sum over it.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.spaces.mask_ops import INVALID_LOGIT, split_by_action

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
QUADRATURE_NODE_COUNT = 96


class Deterministic(NamedTuple):
    """A point mass.

    Attributes:
        action: The action.
        unsquashed: The network's output before tanh, if the actor provides it.
    """

    action: Array
    unsquashed: Any = None

    def mode(self) -> Array:
        """Return the action."""
        return self.action

    def sample(self, key: Array) -> Array:
        """Return the action, ignoring `key`."""
        return self.action

    def mean_and_std(self) -> tuple[Array, Array]:
        """Return the action, and a standard deviation of 0."""
        return self.action, jnp.zeros_like(self.action)


class Gaussian(NamedTuple):
    """A diagonal Gaussian: a = μ + εσ, with ε ~ N(0, I).

    Attributes:
        mean: μ.
        log_std: log σ, in the shape of `mean`.
    """

    mean: Array
    log_std: Array

    def mode(self) -> Array:
        """Return μ."""
        return self.mean

    def sample(self, key: Array) -> Array:
        """Return a reparameterised sample, drawn with `key`."""
        return self.transform_noise(jax.random.normal(key, self.mean.shape, jnp.float32))

    def transform_noise(self, noise: Array) -> Array:
        """Return the action for the standard normal `noise` ε."""
        return self.mean + noise * jnp.exp(self.log_std)

    def mean_and_std(self) -> tuple[Array, Array]:
        """Return μ and σ."""
        return self.mean, jnp.exp(self.log_std)

    def log_prob(self, action: Array) -> Array:
        """Return the log-density of `action`."""
        noise = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * noise**2 - self.log_std - HALF_LOG_2PI).sum(-1)

    def entropy(self) -> Array:
        """Return the differential entropy."""
        return (0.5 + HALF_LOG_2PI + self.log_std).sum(-1)

    def kl(self, other: "Gaussian") -> Array:
        """Return KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.exp(2 * log_ratio) + shift**2 - 1) - log_ratio).sum(-1)


class SquashedGaussian(NamedTuple):
    """A diagonal Gaussian squashed into (-1, 1): a = tanh(μ + εσ), with ε ~ N(0, I).

    Attributes:
        mean: μ, before squashing.
        log_std: log σ, in the shape of `mean`.
    """

    mean: Array
    log_std: Array

    def mode(self) -> Array:
        """Return tanh μ."""
        return jnp.tanh(self.mean)

    def sample(self, key: Array) -> Array:
        """Return a reparameterised sample, drawn with `key`."""
        return self.sample_with_log_prob(key)[0]

    def transform_noise(self, noise: Array) -> Array:
        """Return the action for the standard normal `noise` ε."""
        return jnp.tanh(self.mean + noise * jnp.exp(self.log_std))

    def mean_and_std(self) -> tuple[Array, Array]:
        """Return the squashed action's mean and standard deviation, by Gauss-Hermite quadrature."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODE_COUNT)
        actions = jax.vmap(self.transform_noise, out_axes=-1)(jnp.asarray(nodes, jnp.float32))
        weights = (weights / weights.sum()).astype(np.float32)
        mean = actions @ weights
        return mean, jnp.sqrt(jnp.square(actions - mean[..., None]) @ weights)

    def sample_with_log_prob(self, key: Array) -> tuple[Array, Array]:
        """Return a reparameterised sample, drawn with `key`, and its log-density."""
        noise = jax.random.normal(key, self.mean.shape, jnp.float32)
        return self.transform_noise_with_log_prob(noise)

    def transform_noise_with_log_prob(self, noise: Array) -> tuple[Array, Array]:
        """Return the action for the standard normal `noise` ε, and its log-density."""
        action, log_jacobian = _apply_tanh(self.mean + noise * jnp.exp(self.log_std))
        log_density = -0.5 * noise**2 - self.log_std - HALF_LOG_2PI
        return action, (log_density - log_jacobian).sum(-1)


@jax.custom_jvp
def _apply_tanh(u: Array) -> tuple[Array, Array]:
    """Return tanh u, and log(1 - tanh²u) in a form that stays finite where tanh saturates."""
    magnitude = jnp.abs(u)
    return jnp.tanh(u), 2 * (math.log(2) - magnitude - jnp.log(1 + jnp.exp(-2 * magnitude)))


@_apply_tanh.defjvp
def _compute_tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """Give the derivatives in closed form, which saves several of autodiff's exponentials."""
    (u,) = primals
    (du,) = tangents
    tanh, log_jacobian = _apply_tanh(u)
    return (tanh, log_jacobian), ((1 + tanh) * (1 - tanh) * du, -2 * tanh * du)


class Categorical(eqx.Module):
    """An independent categorical distribution for each action dimension.

    Attributes:
        logits: The logits of all dimensions, concatenated. A masked one is `INVALID_LOGIT`.
        nvec: The number of actions in each dimension.
    """

    logits: Array
    nvec: tuple[int, ...] = eqx.field(static=True)

    @property
    def is_valid(self) -> Array:
        """Whether each action is allowed by the mask, in the layout of `logits`."""
        return self.logits > INVALID_LOGIT

    def log_probabilities(self) -> Array:
        """Return each action's log-probability, in the layout of `logits`."""
        logits_by_dimension = split_by_action(self.logits, self.nvec)
        return jnp.concatenate(list(map(jax.nn.log_softmax, logits_by_dimension)), axis=-1)

    def probabilities(self) -> Array:
        """Return each action's probability, in the layout of `logits`."""
        return jnp.exp(self.log_probabilities())

    def mode(self) -> Array:
        """Return the index of the most probable action in each dimension."""
        return self.select_best(self.logits)

    def sample(self, key: Array) -> Array:
        """Return an index for each dimension, drawn with `key` by the Gumbel-max trick."""
        gumbel_noise = jax.random.gumbel(key, self.logits.shape, jnp.float32)
        return self.select_best(self.logits + gumbel_noise)

    def log_prob(self, action: Array) -> Array:
        """Return the log-probability of `action`, which has an index for each dimension."""
        one_hot = [action[..., i, None] == jnp.arange(count) for i, count in enumerate(self.nvec)]
        return jnp.where(jnp.concatenate(one_hot, axis=-1), self.log_probabilities(), 0).sum(-1)

    def entropy(self) -> Array:
        """Return the entropy."""
        return -(self.probabilities() * self.log_probabilities()).sum(-1)

    def compute_max_entropy(self) -> Array:
        """Return the entropy of the uniform distribution over the valid actions."""
        masks = split_by_action(self.is_valid, self.nvec)
        return sum(jnp.log(mask.sum(-1)) for mask in masks)  # type: ignore[return-value]

    def kl(self, other: "Categorical") -> Array:
        """Return KL(self ‖ other)."""
        log_ratio = self.log_probabilities() - other.log_probabilities()
        return (self.probabilities() * log_ratio).sum(-1)

    def select_best(self, scores: Array) -> Array:
        """Return each dimension's argmax of `scores`, which are in the layout of `logits`."""
        indices = [part.argmax(-1).astype(jnp.int32) for part in split_by_action(scores, self.nvec)]
        return jnp.stack(indices, axis=-1)


class MixedDistribution(NamedTuple):
    """Independent `discrete` and `continuous` parts. An action is their float32 concatenation."""

    discrete: Categorical
    continuous: Gaussian

    def mode(self) -> Array:
        """Return the modes of both parts."""
        return _join_action(self.discrete.mode(), self.continuous.mode())

    def sample(self, key: Array) -> Array:
        """Return a sample of both parts, drawn with `key`."""
        keys = jax.random.split(key)
        return _join_action(self.discrete.sample(keys[0]), self.continuous.sample(keys[1]))

    def split_action(self, action: Array) -> list[Array]:
        """Return the discrete part of `action`, and its continuous part."""
        return jnp.split(action, [len(self.discrete.nvec)], axis=-1)

    def log_prob(self, action: Array) -> Array:
        """Return the joint log-probability of `action`."""
        indices, values = self.split_action(action)
        return self.discrete.log_prob(indices) + self.continuous.log_prob(values)

    def entropy(self) -> Array:
        """Return the sum of both parts' entropies."""
        return self.discrete.entropy() + self.continuous.entropy()

    def kl(self, other: "MixedDistribution") -> Array:
        """Return KL(self ‖ other)."""
        return self.discrete.kl(other.discrete) + self.continuous.kl(other.continuous)

    def probabilities(self) -> Array:
        """Return the probabilities of the discrete part."""
        return self.discrete.probabilities()

    def mean_and_std(self) -> tuple[Array, Array]:
        """Return the mean and standard deviation of the continuous part."""
        return self.continuous.mean_and_std()


def _join_action(indices: Array, values: Array) -> Array:
    return jnp.concatenate([indices.astype(jnp.float32), values], axis=-1)
