"""Critics for state values and continuous actions. `q_networks` has those for discrete actions.

Each critic has `value(obs, policy)`, its estimate of V. A Q critic also has `q(obs, action)`.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from acritic.networks.actors import DeterministicActor
from acritic.networks.architecture import Architecture
from acritic.networks.network import Network
from acritic.types import Distribution


class ValueCritic(eqx.Module):
    """A state-value function V(s), from `[..., obs_size]` features to `[...]` values."""

    network: Network

    @classmethod
    def of(cls, architecture: Architecture, key: Array) -> Self:
        """Build the critic.

        Args:
            architecture: The network to build.
            key: The random key for the initial weights.
        """
        return cls(architecture.build(1, key, critic=1))

    def __call__(self, obs: Array) -> Array:
        return self.network(obs)[..., 0]

    def value(self, obs: Array, policy: Distribution) -> Array:
        """Return V(obs), which doesn't depend on `policy`."""
        return self(obs)


class QCritics(eqx.Module):
    """An ensemble Q_j(s, a) for continuous actions. A call returns `[count, ...]` values."""

    networks: tuple[Network, ...]  # on a CPU, separate matrix products beat one batched product

    @classmethod
    def of(cls, architecture: Architecture, count: int, key: Array) -> Self:
        """Build the ensemble.

        Args:
            architecture: The network of each member.
            count: The number of members.
            key: The random key for the initial weights.
        """
        networks = tuple(
            architecture.build(1, member_key, action=True, critic=number)
            for number, member_key in enumerate(jax.random.split(key, count), start=1)
        )
        return cls(networks)

    def __call__(self, obs: Array, action: Array) -> Array:
        return jnp.stack([network(obs, action)[..., 0] for network in self.networks])

    def first(self, obs: Array, action: Array) -> Array:
        """Return Q_1(obs, action), without evaluating the other members."""
        return self.networks[0](obs, action)[..., 0]

    def q(self, obs: Array, action: Array) -> Array:
        """Return the mean of the members' values."""
        return self(obs, action).mean(0)

    def value(self, obs: Array, policy: Distribution) -> Array:
        """Return `q` at the deterministic action of `policy`."""
        return self.q(obs, policy.mode())


class CompatibleCritic(eqx.Module):
    """Q(s,a) = (a - μ(s))ᵀ ∇μ(s)ᵀ w / σ + V(s), the compatible critic of Silver et al. 2014.

    Attributes:
        actor: A copy of the policy μ, which the critic's loss doesn't train.
        weights: w, with one entry for each parameter of μ.
        baseline: V.
        unit: The exploration noise's σ. Dividing by it lets one learning rate suit both w and V.
    """

    actor: DeterministicActor
    weights: DeterministicActor
    baseline: ValueCritic
    unit: Array

    @classmethod
    def of(
        cls, architecture: Architecture, actor: DeterministicActor, std: float, key: Array
    ) -> Self:
        """Build the critic, with w = 0.

        Args:
            architecture: The network of V.
            actor: The policy μ.
            std: The σ of the exploration noise; 0 is replaced by 1.
            key: The random key for the initial weights of V.
        """
        weights = jax.tree.map(jnp.zeros_like, actor)
        return cls(actor, weights, ValueCritic.of(architecture, key), jnp.where(std > 0, std, 1.0))

    def q(self, obs: Array, action: Array) -> Array:
        """Return Q(obs, action)."""
        actor, unit = jax.lax.stop_gradient((self.actor, self.unit))
        mean, slope = jax.jvp(lambda actor: actor(obs).action, (actor,), (self.weights,))
        return ((action - mean) / unit * slope).sum(-1) + self.baseline(obs)

    first = q  # the interface of `QCritics`, for an ensemble of one

    def value(self, obs: Array, policy: Distribution) -> Array:
        """Return `q` at the deterministic action of `policy`."""
        return self.q(obs, policy.mode())
