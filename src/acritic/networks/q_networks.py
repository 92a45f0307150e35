"""Q functions for discrete actions, and the actor that is greedy with respect to one."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.errors import AcriticError
from acritic.networks.architecture import Architecture
from acritic.networks.distributions import Categorical
from acritic.networks.network import Network
from acritic.spaces.mask_ops import INVALID_LOGIT, get_offsets
from acritic.spaces.spec import Spec

MAX_JOINT_ACTIONS = 2**16


class ActionValues(eqx.Module):
    """Q(s, ·) as the mean of an ensemble. A call returns `[..., joint actions]` values.

    An action with several dimensions has one output for each combination of them. A sum over the
    dimensions would need fewer outputs, but couldn't represent interactions between them.

    Attributes:
        networks: The members of the ensemble.
        nvec: The number of actions in each dimension.
        mask_features: The observation features that are 1 for a valid action; empty without masks.
            An invalid action has the value `INVALID_LOGIT`.
    """

    networks: tuple[Network, ...]
    nvec: tuple[int, ...] = eqx.field(static=True)
    mask_features: range = eqx.field(static=True, default=range(0))

    @classmethod
    def of(cls, architecture: Architecture, count: int, key: Array, is_actor: bool = False) -> Self:
        """Build the ensemble.

        Args:
            architecture: The network of each member.
            count: The number of members.
            key: The random key for the initial weights.
            is_actor: Whether the policy is greedy in this Q function, with no separate actor.

        Raises:
            AcriticError: If there are too many joint actions, or `is_actor` meets `critic_only`.
        """
        spec = architecture.spec
        if is_actor and spec.private:
            raise AcriticError(
                "critic_only needs an actor that is separate from the critic, and this algorithm "
                "acts with its Q function. Use sac or ppo, or omit critic_only."
            )
        keys = jax.random.split(key, count)
        networks = tuple(
            architecture.build(count_joint_actions(spec), member_key, critic=number)
            for number, member_key in enumerate(keys, start=0 if is_actor else 1)
        )
        return cls(networks, spec.nvec, spec.mask_features)

    def __call__(self, obs: Array) -> Array:
        first, *others = (network(obs) for network in self.networks)
        return self._mask_values(sum(others, first) / len(self.networks), obs)

    def compute_ensemble(self, obs: Array) -> Array:
        """Return each member's Q_j(obs, ·), as `[count, ..., joint actions]`."""
        return self._mask_values(jnp.stack([network(obs) for network in self.networks]), obs)

    def q(self, obs: Array, action: Array) -> Array:
        """Return Q(obs, action)."""
        return self.select_action_value(self(obs), action)

    def value(self, obs: Array, policy: "Categorical | GreedyDistribution") -> Array:
        """Return V(obs) = Σ_b π(b|obs) Q(obs, b), where π is `policy`."""
        return self.compute_expectation(self(obs), policy)

    def select_action_value(self, q_values: Array, action: Array) -> Array:
        """Return the entry of `[..., joint actions]` `q_values` that belongs to `action`."""
        return jnp.where(self.encode_one_hot(action), q_values, 0).sum(-1)

    def encode_one_hot(self, action: Array) -> Array:
        """Return `[..., joint actions]` booleans that are true only for `action`."""
        return (action[..., None, :] == list_joint_actions(self.nvec)).all(-1)

    def compute_expectation(
        self, q_values: Array, policy: "Categorical | GreedyDistribution"
    ) -> Array:
        """Return the mean of `q_values` under `policy`, whose dimensions are independent."""
        probabilities = policy.probabilities()
        if len(self.nvec) > 1:
            probabilities = probabilities[..., self._logit_indices].prod(-1)
        return (probabilities * q_values).sum(-1)

    def _mask_values(self, q_values: Array, obs: Array) -> Array:
        if not self.mask_features:
            return q_values
        mask = obs[..., self.mask_features.start : self.mask_features.stop]
        if len(self.nvec) > 1:
            mask = mask[..., self._logit_indices].min(-1)
        return jnp.where(mask > 0, q_values, INVALID_LOGIT)

    @property
    def _logit_indices(self) -> np.ndarray:
        """`[joint actions, dimensions]` indices into the concatenated per-dimension logits."""
        return list_joint_actions(self.nvec) + get_offsets(self.nvec)


class GreedyDistribution(eqx.Module):
    """A point mass on the action of highest value.

    Attributes:
        values: The `[..., joint actions]` Q-values.
        nvec: The number of actions in each dimension.
    """

    values: Array
    nvec: tuple[int, ...] = eqx.field(static=True)

    def mode(self) -> Array:
        """Return the greedy action."""
        return self._decode_action(self.values.argmax(-1))

    def sample(self, key: Array) -> Array:
        """Return the greedy action, ignoring `key`."""
        return self.mode()

    def probabilities(self) -> Array:
        """Return the greedy action as concatenated one-hot vectors, one for each dimension."""
        action = self.mode()
        one_hot = [action[..., i, None] == np.arange(count) for i, count in enumerate(self.nvec)]
        return jnp.concatenate(one_hot, axis=-1).astype(jnp.float32)

    def sample_epsilon_greedy(self, epsilon: Array, key: Array) -> Array:
        """Return a random valid action with probability `epsilon`, and otherwise a greedy one.

        Ties are broken at random, or a table of zeros would always choose action 0.
        """
        is_best = self.values == self.values.max(-1, keepdims=True)
        is_valid = self.values > INVALID_LOGIT
        probabilities = epsilon * is_valid / is_valid.sum(-1, keepdims=True)
        probabilities += (1 - epsilon) * is_best / is_best.sum(-1, keepdims=True)
        return self._decode_action(jax.random.categorical(key, jnp.log(probabilities)))

    def select_best_valid(self, scores: Array) -> Array:
        """Return the valid action with the highest of the `[..., joint actions]` `scores`."""
        masked_scores = jnp.where(self.values > INVALID_LOGIT, scores, INVALID_LOGIT)
        return self._decode_action(masked_scores.argmax(-1))

    def _decode_action(self, joint_index: Array) -> Array:
        return jnp.asarray(list_joint_actions(self.nvec))[joint_index]


class GreedyActor(eqx.Module):
    """The actor that is greedy with respect to the Q function `q`."""

    q: ActionValues

    def __call__(self, obs: Array) -> GreedyDistribution:
        return GreedyDistribution(self.q(obs), self.q.nvec)


def count_joint_actions(spec: Spec) -> int:
    """Return the number of outputs of a Q function for the discrete actions in `spec`.

    Raises:
        AcriticError: If that exceeds `MAX_JOINT_ACTIONS`.
    """
    count = math.prod(spec.nvec)
    if count > MAX_JOINT_ACTIONS:
        raise AcriticError(
            f"The action space has {count:,} joint actions. A Q function needs an output for each, "
            f"and supports at most {MAX_JOINT_ACTIONS:,}. Use ppo."
        )
    return count


def list_joint_actions(nvec: tuple[int, ...]) -> np.ndarray:
    """Return all `[joint actions, dimensions]` actions, in the order of a Q function's outputs."""
    return np.indices(nvec, np.int32).reshape(len(nvec), -1).T
