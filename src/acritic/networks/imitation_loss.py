"""The loss that pulls a policy towards demonstrated actions."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from acritic.networks.distributions import (
    Categorical,
    Gaussian,
    MixedDistribution,
    SquashedGaussian,
)
from acritic.networks.q_networks import ActionValues
from acritic.types import PyTree

# Behaviour cloning fits a Gaussian's log σ to this value, since wider noise would undo the cloning.
CLONED_LOG_STD = math.log(0.15)
# The scaled Q-value by which a demonstrated action should exceed all others (Hester et al. 2018).
Q_MARGIN = 0.05


class ImitationLoss(eqx.Module):
    """A loss function of an actor, or of a Q function that acts, on one batch of demonstrations.

    It is the negative log-likelihood for discrete actions, the root mean squared error for
    continuous ones, and a large-margin loss for a Q function.

    Attributes:
        obs: The preprocessed observations.
        action: The demonstrated actions.
        weight: The factor on the loss.
        fits_std: Whether to also fit a Gaussian policy's log σ to `CLONED_LOG_STD`.
    """

    obs: Array
    action: Array
    weight: Array | float = 1.0
    fits_std: bool = eqx.field(static=True, default=False)

    def __call__(self, network: PyTree) -> Array:
        if not isinstance(network, ActionValues):
            return self.weight * self._compute_policy_loss(network(self.obs), self.action)
        q_values = network(self.obs)
        with_margin = q_values + Q_MARGIN * ~network.encode_one_hot(self.action)
        margin_loss = with_margin.max(-1) - network.select_action_value(q_values, self.action)
        return self.weight * jnp.mean(margin_loss)

    def _compute_policy_loss(self, policy: PyTree, action: Array) -> Array:
        if isinstance(policy, MixedDistribution):
            losses = map(self._compute_policy_loss, policy, policy.split_action(action))
            return sum(losses)  # type: ignore[return-value]
        if isinstance(policy, Categorical):
            return -policy.log_prob(action).mean()
        # The root makes the gradient independent of the actions' scale, so the actor can deviate
        # only in proportion to how much the demonstrated actions themselves vary.
        loss = jnp.sqrt(jnp.square(policy.mode() - action).mean() + 1e-8)
        if self.fits_std and isinstance(policy, Gaussian | SquashedGaussian):
            loss += 0.1 * jnp.square(policy.log_std - CLONED_LOG_STD).mean()
        return loss
