"""The imitation loss that pulls an actor towards the actions of a teacher or a dataset."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from acritic.algorithm import Algorithm
from acritic.buffers.replay_buffer import ReplayBufferState
from acritic.clock import Clock
from acritic.errors import AcriticError
from acritic.networks.imitation_loss import ImitationLoss
from acritic.optim.trainable import Trainable
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.spaces.spec import Spec
from acritic.types import PyTree

IMITATION_BATCH_SIZE = 256
MAX_BATCH_PIXELS = 2**20


def sample_imitation_loss(
    spec: Spec,
    dataset: ReplayBufferState,
    statistics: RunningStatistics,
    key: Array,
    **loss_options: PyTree,
) -> ImitationLoss:
    """Sample a batch of `dataset`, and return the imitation loss on it.

    Args:
        spec: The environment's spec.
        dataset: Transitions of one environment, whose `record` is the action to imitate.
        statistics: The statistics that normalise the observations.
        key: A random key.
        **loss_options: Further fields of `ImitationLoss`.
    """
    batch_size = spec.limit_steps_by_pixels(IMITATION_BATCH_SIZE, MAX_BATCH_PIXELS)
    ages = jax.random.randint(key, (batch_size,), 0, dataset.size, jnp.int32)
    batch = dataset.get_transitions(ages, jnp.zeros_like(ages))
    return ImitationLoss(statistics.compute_features(spec, batch.obs), batch.record, **loss_options)


def compute_imitation_weight(algorithm: Algorithm, clock: Clock) -> Array:
    """Return the `imitation` setting, decayed quadratically to 0 over `imitation_decay`."""
    decay_fraction = algorithm.imitation_decay
    remaining = 1 if decay_fraction is None else 1 - clock.progress / decay_fraction
    return algorithm.imitation * jnp.maximum(remaining, 0) ** 2


def get_actor_field_name(state: PyTree) -> str:
    """Return the field of the algorithm's `state` whose network chooses the actions.

    That is "critic" for a value-based algorithm such as DQN, whose `actor` is a property.

    Raises:
        AcriticError: If the field is not a `Trainable`.
    """
    name = "actor" if "actor" in state._fields else "critic"
    field = getattr(state, name, None)
    if not isinstance(field, Trainable):
        raise AcriticError(
            f"To learn from a teacher or from data, the actor must be a Trainable, but "
            f"state.{name} has type {type(field).__name__}. Wrap it with Trainable.of in init."
        )
    return name


def with_imitation_loss(state: PyTree, loss: ImitationLoss | None) -> PyTree:
    """Return the algorithm's `state` with `loss` as its actor's auxiliary loss."""
    name = get_actor_field_name(state)
    actor = dataclasses.replace(getattr(state, name), auxiliary_loss=loss)
    return state._replace(**{name: actor})
