"""Initialisation of a learner from a trained policy (`start_from`) or from a dataset."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.buffers.replay_buffer import Replay, ReplayBufferState
from acritic.clock import Clock, RandomStream, derive_key
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.imitation import get_actor_field_name, sample_imitation_loss
from acritic.engines.learner import LearnerState, run_updates, update_statistics
from acritic.errors import AcriticError
from acritic.optim.hooks import zero_input_weights
from acritic.optim.trainable import Optimiser, Trainable, strip_optimisers
from acritic.preprocessing.features import unpack_observation
from acritic.preprocessing.observation_history import (
    HistoryState,
    RecordWithHistory,
    attach_history,
)
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.spec import Spec
from acritic.storage.pytrees import to_arrays
from acritic.transition import Transition
from acritic.utils import jax_runtime

# Behaviour cloning, and then offline learning, each take a tenth of the run's steps as updates.
MIN_PRETRAINING_UPDATES = 10
MAX_PRETRAINING_UPDATES = 3000
CLONING_LEARNING_RATE = 3e-3


def init_from_policy(learner: LearnerState, params: PolicyParams, spec: Spec) -> LearnerState:
    """Load a trained policy's networks and statistics into a new learner.

    Args:
        learner: The state from `init_learner`.
        params: The trained policy's parameters.
        spec: The new environment's spec.

    Returns:
        `learner` with those parameters. Its optimisers and its cost controller are still new.

    Raises:
        AcriticError: If the policy has other networks or another normalisation than `learner`.
    """
    expected = learner.get_policy_params()
    params = params._replace(
        statistics=params.statistics._replace(prices=learner.statistics.prices)
    )
    _check_compatible(params, expected)
    params = jax.tree.unflatten(jax.tree.structure(expected), jax.tree.leaves(params))

    # A component that never varied still has its random initial weights. They would disturb the
    # policy if it varies in the new environment, so they are set to 0.
    is_constant = params.statistics.find_constant_components(spec)
    is_unused = np.repeat(is_constant, np.maximum(spec.category_counts, 1))
    is_unused = np.append(is_unused, [False] * spec.pixel_count).astype(bool)
    statistics = params.statistics.reset_reward_statistics()
    params = zero_input_weights(params, spec.expand_feature_flags(is_unused))

    state = learner.state
    for name, network in ("actor", params.actor), ("critic", params.critic):
        if name in state._fields:
            field = getattr(state, name)
            field = field.with_network(network) if isinstance(field, Trainable) else network
            state = state._replace(**{name: field})
    average = None if learner.average is None else params.actor
    return learner._replace(state=state, average=average, statistics=statistics)


def attach_dataset(
    inputs: RunInputs, spec: Spec, transitions: Transition, device: jax_runtime.Device
) -> RunInputs:
    """Copy a dataset to a device, and add it to a run's inputs.

    Args:
        inputs: The run's traced inputs.
        spec: The environment's spec.
        transitions: The dataset in time order, with leading axes `[count]`. Each `record` is the
            action to imitate.
        device: The device to learn on.

    Raises:
        AcriticError: If the dataset doesn't fit in the device's memory.
    """
    jax_runtime.require_memory(_jit_build_dataset.eval_shape(spec, transitions), device)
    return inputs._replace(dataset=_jit_build_dataset(spec, jax.device_put(transitions, device)))


def pretrain_on_dataset(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, clone_actions: bool
) -> LearnerState:
    """Learn from `inputs.dataset` before the first environment step.

    The statistics are fitted to the dataset, and the actor clones its actions. An algorithm with a
    replay buffer then also runs its own updates on the dataset.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs, from `attach_dataset`.
        learner: The learner's state. Its arrays are donated, and so become invalid.
        clone_actions: Whether to run behaviour cloning, which a `start_from` policy doesn't need.
    """
    update_count = int(inputs.total_steps) // 10
    update_count = min(max(update_count, MIN_PRETRAINING_UPDATES), MAX_PRETRAINING_UPDATES)
    cloning_count = update_count if clone_actions else 0
    return _jit_pretrain(config, inputs, learner, np.int32(cloning_count), np.int32(update_count))


def _check_compatible(params: PolicyParams, expected: PolicyParams) -> None:
    if _describe_structure(params) == _describe_structure(expected):
        return
    shapes, expected_shapes = (
        {name: f"shape {array.shape}" for name, array in to_arrays(tree).items()}
        for tree in (params, expected)
    )
    difference = "a network has another type or activation"
    for name in expected_shapes | shapes:
        actual_shape = shapes.get(name, "no array")
        expected_shape = expected_shapes.get(name, "no array")
        if actual_shape != expected_shape:
            difference = f"{name} has {actual_shape} there, and {expected_shape} here"
            break
    raise AcriticError(
        "The policy in start_from needs the same kind of networks and normalisation as this run, "
        f"but {difference}. Use the algorithm that trained that policy, with the same network "
        "settings."
    )


def _describe_structure(params: PolicyParams) -> str:
    """Omit object addresses, since each trace creates a network's local functions anew."""
    return re.sub(r" at 0x\w+", "", str(jax.tree.flatten(jax.tree.map(np.shape, params))))


def _build_dataset_buffer(spec: Spec, transitions: Transition) -> ReplayBufferState:
    """Return a full replay buffer of one environment, with the histories that acting would give."""
    rows = jax.tree.map(lambda field: field[:, None], transitions)

    def advance_history(
        history: HistoryState, row: Transition
    ) -> tuple[HistoryState, RecordWithHistory]:
        history = history.reset_where(row.step == 0)
        unpacked_obs = unpack_observation(spec, row.obs)
        window = history.get_window(spec, *unpacked_obs)
        next_history = HistoryState.from_step(spec, unpacked_obs, window, row.action, [])
        return next_history, RecordWithHistory(row.record, history, next_history)

    if empty_history := HistoryState.create_empty(spec, 1, None):
        _, records = jax.lax.scan(advance_history, empty_history, rows)
        rows = attach_history(spec, rows._replace(record=records))
    return ReplayBufferState(rows, jnp.int32(len(rows.reward)), jnp.float32(0))


def _pretrain_learner(
    config: StaticConfig,
    inputs: RunInputs,
    learner: LearnerState,
    cloning_count: Array,
    update_count: Array,
) -> LearnerState:
    learner = _fit_statistics(config, inputs, learner)
    learner = _clone_actions(config, inputs, learner, cloning_count)
    if config.build_experience(inputs).is_replay_buffer:
        learner = run_updates(config, inputs, learner, None, update_count)
    return learner._replace(
        average=None if learner.average is None else strip_optimisers(learner.state.actor),
        metric_sums=jax.tree.map(jnp.zeros_like, learner.metric_sums),
    )


def _fit_statistics(config: StaticConfig, inputs: RunInputs, learner: LearnerState) -> LearnerState:
    """Update the statistics, and any hindsight state, from the whole dataset."""
    experience = config.build_experience(inputs)
    dataset = inputs.dataset
    assert dataset
    if isinstance(experience, Replay) and experience.hindsight:
        storage = experience.verify_hindsight(learner.storage, dataset.rows)
        learner = learner._replace(storage=storage)
        dataset = dataset._replace(hindsight=storage.hindsight)
    # `ingest_rollout` uses this stream's key at step 0 for the first rollout.
    relabel_key = jax.random.fold_in(derive_key(inputs.seed, RandomStream.HINDSIGHT), 1)
    rows = experience.relabel_rollout(dataset, dataset.rows, relabel_key)
    running_return = jnp.zeros(1, jnp.float32)
    statistics, _ = update_statistics(config, inputs, learner, rows, running_return, 0.0)
    return learner._replace(statistics=statistics)


def _clone_actions(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, update_count: Array
) -> LearnerState:
    """Run behaviour cloning with a temporary optimiser, which leaves the actor's own unchanged."""

    def descend_imitation_loss(index: Array, actor: Trainable) -> Trainable:
        assert inputs.dataset
        key = derive_key(inputs.seed, RandomStream.CLONING, index)
        loss = sample_imitation_loss(
            config.spec, inputs.dataset, learner.statistics, key, fits_std=True
        )
        return actor.descend(loss, Clock(index, update_count, index))

    name = get_actor_field_name(learner.state)
    actor = getattr(learner.state, name)
    clone = Trainable.of(actor.network, Optimiser(CLONING_LEARNING_RATE, decay=1.0))
    clone = jax.lax.fori_loop(0, update_count, descend_imitation_loss, clone)
    state = learner.state._replace(**{name: actor.with_network(clone.network)})
    return learner._replace(state=state)


_jit_build_dataset = jax_runtime.jit_with_options(_build_dataset_buffer, static_argnums=0)
_jit_pretrain = jax_runtime.jit_with_options(_pretrain_learner, static_argnums=0, donate_argnums=2)
