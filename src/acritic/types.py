"""Type aliases, and the protocols that the engines and `Policy` require of networks."""

from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from jax import Array

PyTree: TypeAlias = Any
"""Nested arrays, in a structure that an algorithm or an environment defines."""

Metrics = dict[str, PyTree]
"""What an update logs, by name: an array, whose mean is logged, or an `IntermittentMetric`."""


class IntermittentMetric(NamedTuple):
    """A metric that only some updates compute. Its mean counts only those with `is_present`."""

    value: Array
    is_present: Array


class Distribution(Protocol):
    """The action distribution that an actor returns, with the batch axes of its observations."""

    def mode(self) -> Array:
        """Return the `[..., action_size]` deterministic action, which evaluation and export use."""

    def sample(self, key: Array) -> Array:
        """Return a `[..., action_size]` random action, drawn with `key`."""


class StochasticDistribution(Distribution, Protocol):
    """A distribution with a density, as policy gradients need. Results have the batch axes only."""

    def log_prob(self, action: Array) -> Array:
        """Return the log-probability or log-density of a `[..., action_size]` `action`."""

    def entropy(self) -> Array:
        """Return the entropy, in nats."""

    def kl(self, other: Self) -> Array:
        """Return KL(self ‖ other), in nats."""


DistributionT = TypeVar("DistributionT", bound=Distribution, covariant=True)


class Actor(Protocol[DistributionT]):
    """A policy network."""

    def __call__(self, obs: Array) -> DistributionT:
        """Return the action distribution for `[..., obs_size]` features `obs`."""


class Critic(Protocol):
    """A value network. One that learns Q also has `q(obs, action)`."""

    def value(self, obs: Array, policy: Any) -> Array:
        """Return the estimate of V(obs), where `policy` is the actor's distribution for `obs`."""


class Behaviour(Protocol):
    """The function that a collector calls for actions, in training and in evaluation."""

    def __call__(
        self, params: PyTree, memory: PyTree, raw_obs: PyTree, first: PyTree, counter: PyTree, /
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Choose an action for each environment.

        Args:
            params: The networks and normalisation statistics to act with.
            memory: The memory that the previous call returned.
            raw_obs: `[envs, raw_size]` observations, before normalisation.
            first: `[envs]` booleans, true where the observation begins an episode.
            counter: The integer from which the random key of this step is derived.

        Returns:
            The actions, the new memory, and the record to store with the transition.
        """
