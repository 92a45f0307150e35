"""Actors, which map observations to action distributions, and the functions that build them."""

import dataclasses
from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.networks.architecture import Architecture
from acritic.networks.distributions import (
    Categorical,
    Deterministic,
    Gaussian,
    MixedDistribution,
    SquashedGaussian,
)
from acritic.networks.network import Network
from acritic.spaces.mask_ops import INVALID_LOGIT
from acritic.spaces.spec import Spec

StdKind = Literal["fixed", "learned", "state"]
LOG_STD_RANGE = (-20.0, 2.0)


class CategoricalActor(eqx.Module):
    """The actor for discrete actions.

    Attributes:
        network: Returns the logits of all action dimensions, concatenated.
        nvec: The number of actions in each dimension.
        mask_features: The observation features that are 1 for a valid action; empty without masks.
    """

    network: Network
    nvec: tuple[int, ...] = eqx.field(static=True)
    mask_features: range = eqx.field(static=True, default=range(0))

    def __call__(self, obs: Array) -> Categorical:
        return Categorical(_mask_logits(self.network(obs), obs, self.mask_features), self.nvec)


def _mask_logits(logits: Array, obs: Array, mask_features: range) -> Array:
    if not mask_features:
        return logits
    is_valid = obs[..., mask_features.start : mask_features.stop] > 0
    return jnp.where(is_valid, logits, INVALID_LOGIT)


class Novelty(eqx.Module):
    """A count-based lower bound on σ: 1/σ² ≤ 1/σ₀² + n / visits.

    A state-independent σ shrinks to suit the common states, so rare states would never be explored.
    Here n is the pseudo-count of a state's rarest feature x: the sum of that feature's squares
    over all states so far, divided by x².

    Attributes:
        squares: Each feature's sum of squares over all states so far.
        visits: The pseudo-count that adds 1 to the bound on 1/σ².
        initial_std: σ₀, the lower bound in a state that has never been visited.
    """

    squares: Array
    visits: Array
    initial_std: Array

    def compute_min_log_std(self, obs: Array) -> Array:
        """Return the `[..., 1]` lower bound on log σ for `obs`, with gradients stopped."""
        inverse_counts = jnp.square(obs[..., : len(self.squares)]) / (self.squares + 1e-6)
        precision = self.initial_std**-2 + 1 / (self.visits * inverse_counts.max(-1, keepdims=True))
        # A user-defined `update` may never update `squares`, and σ must then be unconstrained.
        precision += jnp.where(self.squares.any(), 0, jnp.inf)
        return jax.lax.stop_gradient(-0.5 * jnp.log(precision))


class GaussianActor(eqx.Module):
    """The actor for continuous actions with an unsquashed diagonal Gaussian.

    Attributes:
        network: Returns the mean; if `std` is "state", followed by an offset to log σ.
        log_std: The state-independent part of log σ, divided by `gain`.
        std: Whether σ is fixed, learned, or depends on the state.
        gain: A constant factor on `log_std`, which makes σ learn faster; None means 1.
        novelty: The lower bound on σ in rare states, or None for no bound.
    """

    network: Network
    log_std: Array
    std: StdKind = eqx.field(static=True)
    gain: Array | None = None
    novelty: Novelty | None = None

    def __call__(self, obs: Array) -> Gaussian:
        return self._build_gaussian(self.network(obs), obs)

    def _build_gaussian(self, outputs: Array, obs: Array) -> Gaussian:
        mean = outputs
        log_std = self.log_std if self.std == "learned" else jax.lax.stop_gradient(self.log_std)
        if self.gain is not None:
            log_std *= jax.lax.stop_gradient(self.gain)
        if self.std == "state":
            mean, log_std_offset = jnp.split(outputs, 2, axis=-1)
            log_std = jnp.clip(log_std + log_std_offset, *LOG_STD_RANGE)
        if self.novelty:
            visible_obs = self.network.mask_private_features(obs)
            log_std = jnp.maximum(log_std, self.novelty.compute_min_log_std(visible_obs))
        return Gaussian(mean, jnp.broadcast_to(log_std, mean.shape))

    def with_novelty(self, spec: Spec, visits: float, initial_std: float) -> Self:
        """Return a copy with a new `Novelty` bound, unless `spec` has only images."""
        if not spec.category_counts:
            return self
        squares = jnp.zeros(spec.frame_size, jnp.float32)
        novelty = Novelty(squares, jnp.asarray(visits), jnp.asarray(initial_std))
        return dataclasses.replace(self, novelty=novelty)

    def update_novelty_counts(self, obs: Array) -> Self:
        """Return a copy whose `novelty`, if it has one, counts the batch `obs` as visited."""
        if not self.novelty:
            return self
        features = obs.reshape(-1, obs.shape[-1])[:, : len(self.novelty.squares)]
        squares = self.novelty.squares + jnp.square(features).sum(0)
        return eqx.tree_at(lambda actor: actor.novelty.squares, self, squares)


class MixedActor(GaussianActor):
    """The actor for actions with discrete and continuous parts. Its network's logits come first."""

    nvec: tuple[int, ...] = eqx.field(static=True, kw_only=True)
    mask_features: range = eqx.field(static=True, kw_only=True)

    def __call__(self, obs: Array) -> MixedDistribution:  # type: ignore[override]
        logits, gaussian_outputs = jnp.split(self.network(obs), [sum(self.nvec)], axis=-1)
        discrete = Categorical(_mask_logits(logits, obs, self.mask_features), self.nvec)
        return MixedDistribution(discrete, self._build_gaussian(gaussian_outputs, obs))


class SquashedGaussianActor(eqx.Module):
    """SAC's actor, whose `network` returns the mean and log σ of a Gaussian before tanh."""

    network: Network

    def __call__(self, obs: Array) -> SquashedGaussian:
        mean, log_std = jnp.split(self.network(obs), 2, axis=-1)
        return SquashedGaussian(mean, jnp.clip(log_std, *LOG_STD_RANGE))


class DeterministicActor(eqx.Module):
    """A deterministic policy, which applies tanh to the action dimensions that are `bounded`."""

    network: Network
    bounded: tuple[bool, ...] = eqx.field(static=True)

    def __call__(self, obs: Array) -> Deterministic:
        unsquashed = self.network(obs)
        action = jnp.where(np.array(self.bounded), jnp.tanh(unsquashed), unsquashed)
        return Deterministic(action, unsquashed)


def stochastic_actor(
    architecture: Architecture,
    key: Array,
    std: StdKind = "learned",
    initial_std: float = 1.0,
    std_gain: float | None = None,
) -> CategoricalActor | GaussianActor:
    """Build a categorical, Gaussian or mixed actor, as the action space requires.

    Args:
        architecture: The network to build.
        key: The random key for the initial weights.
        std: Whether a Gaussian's σ is "fixed", "learned", or depends on the "state".
        initial_std: The initial σ, in units where the action bounds are ±1.
        std_gain: How much faster than the other parameters log σ learns; None means 1.

    Returns:
        An actor whose initial distribution is almost independent of the observation.
    """
    spec = architecture.spec
    output_size = sum(spec.nvec) + len(spec.bounded) * (2 if std == "state" else 1)
    network = architecture.build(output_size, key, gain=0.01)
    if spec.is_discrete:
        return CategoricalActor(network, spec.nvec, spec.mask_features)
    log_std = jnp.full(len(spec.bounded), jnp.log(initial_std), jnp.float32)
    gain = None
    if std_gain is not None:
        gain = jnp.asarray(std_gain)
        log_std = log_std / gain
    if spec.nvec:
        return MixedActor(
            network, log_std, std, gain, nvec=spec.nvec, mask_features=spec.mask_features
        )
    return GaussianActor(network, log_std, std, gain)


def squashed_gaussian_actor(architecture: Architecture, key: Array) -> SquashedGaussianActor:
    """Build a tanh-squashed Gaussian actor, for bounded continuous actions.

    Args:
        architecture: The network to build.
        key: The random key for the initial weights.
    """
    return SquashedGaussianActor(architecture.build(2 * architecture.spec.action_size, key))


def deterministic_actor(architecture: Architecture, key: Array) -> DeterministicActor:
    """Build a deterministic actor, for continuous actions.

    Args:
        architecture: The network to build.
        key: The random key for the initial weights.
    """
    spec = architecture.spec
    return DeterministicActor(architecture.build(spec.action_size, key), spec.bounded)
