"""Acting and learning as pure JAX functions, which every engine shares.

An engine calls `init_learner` once, `act` at each step, and `learn_from_rollout` whenever a rollout
is complete. These functions wrap the algorithm's `init`, `act` and `update` with what all
algorithms need: random keys, normalisation, history, storage, imitation and metrics.

Each takes the run's `StaticConfig` and `RunInputs` as its first two arguments.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from acritic.algorithm import Algorithm
from acritic.clock import Clock, RandomStream, derive_key
from acritic.engines import imitation
from acritic.engines.config import RunInputs, StaticConfig
from acritic.errors import AcriticError
from acritic.optim.hooks import scale_network_outputs
from acritic.optim.partitioned import partition_state
from acritic.optim.trainable import strip_optimisers
from acritic.preprocessing.accumulators import MIN_UPDATE_WEIGHT
from acritic.preprocessing.features import unpack_observation
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.observation_history import (
    HistoryState,
    MemoryWithHistory,
    RecordWithHistory,
    attach_history,
)
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import IntermittentMetric, Metrics, PyTree


class LearnerState(NamedTuple):
    """Everything that learning changes.

    Attributes:
        state: The algorithm's state, from `Algorithm.init`.
        average: The moving average of the actor's network, or None without `actor_averaging`.
        statistics: The normalisation statistics.
        storage: The storage of the algorithm's `Experience`.
        running_return: Each environment's discounted return so far, for the reward scale.
        step: The number of environment steps that have been ingested.
        updates: The number of calls of `Algorithm.update`.
        metric_sums: Each metric's `[sum, count]` since the metrics were last cleared.
    """

    state: PyTree
    average: PyTree
    statistics: RunningStatistics
    storage: PyTree
    running_return: Array
    step: Array
    updates: Array
    metric_sums: dict[str, Array]

    def get_metrics(self) -> dict[str, float]:
        """Return the mean of each metric that any update has reported."""
        sums = {name: np.array(pair, float) for name, pair in self.metric_sums.items()}
        return {name: float(total / count) for name, (total, count) in sums.items() if count}

    def is_finite(self) -> Array:
        """Return whether all metrics are finite, which is a cheap test for divergence."""
        return jnp.isfinite(jnp.array(list(self.metric_sums.values()))).all()

    def get_policy_params(self) -> PolicyParams:
        """Return the parameters to evaluate and save, with the averaged actor if there is one."""
        params = _extract_policy_params(self.state, self.statistics)
        return params if self.average is None else params._replace(actor=self.average)


# Initialisation


def init_learner(
    config: StaticConfig, inputs: RunInputs
) -> tuple[LearnerState, PyTree, Transition]:
    """Initialise a run.

    Returns:
        The learner's state, the initial memory for `act`, and a row of zeros with the shapes and
        dtypes that the engine must collect.

    Raises:
        AcriticError: If the algorithm's `init` or `act` returns an invalid value.
    """
    algorithm = config.build_algorithm(inputs)
    spec = config.spec
    state, statistics = _init_state_and_statistics(algorithm, spec, inputs.seed)
    learner = LearnerState(
        state=state,
        average=None if algorithm.actor_averaging is None else strip_optimisers(state.actor),
        statistics=statistics,
        storage=None,
        running_return=jnp.zeros(algorithm.envs, jnp.float32),
        step=jnp.int32(0),
        updates=jnp.int32(0),
        metric_sums={},
    )
    memory = to_32_bit(algorithm.memory(spec, derive_key(inputs.seed, RandomStream.INIT, 1)))
    params = _extract_policy_params(state, statistics)
    if history := HistoryState.create_empty(spec, algorithm.envs, params):
        memory = MemoryWithHistory(memory, history)

    row = _create_empty_row(config, inputs, learner, memory)
    storage = config.build_experience(inputs).init(attach_history(spec, row), config.row_count)
    learner = learner._replace(storage=storage)

    # Tracing one update gives the names of the algorithm's metrics.
    rollout = attach_history(spec, create_empty_rollout(row, algorithm.experience.steps))
    _, metrics = _update_once.eval_shape(config, inputs, learner, rollout, jnp.int32(0))
    metric_sums = {name: jnp.zeros(2, jnp.float32) for name in metrics}
    return learner._replace(metric_sums=metric_sums), memory, row


def create_empty_rollout(row: Transition, step_count: int) -> Transition:
    """Return zeros with the shapes of `step_count` stacked rows like `row`."""
    return jax.tree.map(lambda field: jnp.zeros((step_count, *field.shape), field.dtype), row)


def get_policy_param_shapes(algorithm: Algorithm, spec: Spec) -> PolicyParams:
    """Return the structure, shapes and dtypes of a policy's parameters, without allocating them."""

    def init_params(algorithm: Algorithm) -> PolicyParams:
        return _extract_policy_params(*_init_state_and_statistics(algorithm, spec, 0))

    # Float settings are traced, as in training, so a network that stores one has an array there.
    return jax.eval_shape(init_params, algorithm)


def _init_state_and_statistics(
    algorithm: Algorithm, spec: Spec, seed: Array | int
) -> tuple[PyTree, RunningStatistics]:
    grids = spec.grids if algorithm.convolve_grids else ()
    spec = dataclasses.replace(spec, grids=grids, padded=algorithm.pad_images)
    state = to_32_bit(partition_state(algorithm.init(spec, derive_key(seed, RandomStream.INIT))))
    if not hasattr(state, "actor"):
        raise AcriticError(
            f"{type(algorithm).__name__}.init must return a state with an `actor`, but returned a "
            f"{type(state).__name__} without one. Return a NamedTuple with an `actor` field."
        )
    statistics = RunningStatistics.create_empty(
        spec,
        normalise_observations=algorithm.normalise_observations,
        scale_rewards=algorithm.scale_rewards,
        robust_scaling=algorithm.robust_scaling,
        centre_values=algorithm.centre_values,
        cap_penalties=algorithm.cap_penalties,
        scale_pixels=algorithm.normalise_observations and algorithm.scale_pixels,
        has_reward_penalties=algorithm.cost_limit is not None or algorithm.smoothness is not None,
    )
    return state, statistics


def _create_empty_row(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, memory: PyTree
) -> Transition:
    """Trace `act` for the shapes of its action and record, and return a row of zeros."""
    algorithm = config.build_algorithm(inputs)
    spec = config.spec
    env_count = algorithm.envs
    obs = jnp.zeros((env_count, spec.raw_size), jnp.uint8 if spec.image_shapes else jnp.float32)
    flags = jnp.zeros(env_count, bool)
    reward = jnp.zeros(env_count, jnp.float32)
    action, _, record = jax.eval_shape(
        lambda: act(config, inputs, learner, memory, obs, flags, learner.step)
    )
    expected_shape = env_count, spec.action_size
    if action.shape != expected_shape:
        raise AcriticError(
            f"{type(algorithm).__name__}.act returned actions of shape {action.shape}, "
            f"where {expected_shape} is expected. Return an array of shape [envs, action_size]."
        )
    row = Transition(
        obs=obs,
        action=action,
        reward=reward,
        next_obs=obs,
        terminated=flags,
        truncated=flags,
        step=jnp.zeros(env_count, jnp.int32),
        record=record,
        extras={"cost": reward} if spec.has_costs else None,
    )
    return jax.tree.map(jnp.zeros_like, row)


# Acting


def act(
    config: StaticConfig,
    inputs: RunInputs,
    learner: LearnerState,
    memory: PyTree,
    raw_obs: Array,
    is_first: Array,
    step: Array,
) -> tuple[Array, PyTree, PyTree]:
    """Choose exploratory actions. With `config` and `inputs` bound, this is a `Behaviour`.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs.
        learner: The learner's state, whose `storage` is not read.
        memory: The memory from `init_learner` or from the previous call.
        raw_obs: Raw observations of shape `[envs, raw_size]`.
        is_first: Whether each observation is the first of its episode.
        step: The number of environment steps so far, from which the random key is derived.

    Returns:
        The encoded actions, the next memory, and the transition's `record`. If `spec.history` is
        set, the last two are a `MemoryWithHistory` and a `RecordWithHistory`.
    """
    algorithm = config.build_algorithm(inputs)
    spec = config.spec
    clock = Clock(step, inputs.total_steps, learner.updates)
    key = derive_key(inputs.seed, RandomStream.ACT, step)
    history = None
    if spec.history:
        history = memory.history.reset_where(is_first)
        memory = memory.algorithm
    memory = algorithm.reset_memory(memory, is_first)

    params = _extract_policy_params(learner.state, learner.statistics)
    (action, next_memory, record), next_history = params.apply_with_history(
        spec,
        history,
        unpack_observation(spec, raw_obs),
        lambda obs: algorithm.act(learner.state, memory, obs, clock, key),
    )
    if history and next_history:
        next_memory = MemoryWithHistory(next_memory, next_history)
        record = RecordWithHistory(record, history, next_history)
    return to_32_bit((action, next_memory, record))


# Learning


def learn_from_rollout(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, rollout: Transition
) -> LearnerState:
    """Ingest a `[steps, envs]` rollout that `act` just collected, and run the updates due."""
    rollout = attach_history(config.spec, rollout)
    ingested, update_count = ingest_rollout(config, inputs, learner, rollout)
    # The updates normalise observations as `act` did, so that PPO can recompute π_old exactly.
    acting_statistics = ingested.statistics.with_observation_scales(learner.statistics)
    learner = ingested._replace(statistics=acting_statistics, step=learner.step)
    learner = run_updates(config, inputs, learner, rollout, update_count)
    learner = learner._replace(statistics=ingested.statistics, step=ingested.step)
    return update_actor_average(config, inputs, learner, rollout.reward.size)


def ingest_rollout(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, rollout: Transition
) -> tuple[LearnerState, Array | int]:
    """Add `rollout`, with its history attached, to the storage and the statistics.

    Returns:
        The learner's new state, and the number of updates that its `Experience` requests.
    """
    experience = config.build_experience(inputs)
    storage, update_count = experience.add(learner.storage, rollout, _get_clock(inputs, learner))
    relabel_key = derive_key(inputs.seed, RandomStream.HINDSIGHT, learner.step)
    rollout = experience.relabel_rollout(storage, rollout, relabel_key)
    run_fraction = rollout.reward.size / inputs.total_steps
    statistics, running_return = update_statistics(
        config, inputs, learner, rollout, learner.running_return, run_fraction
    )
    state = learner.state
    if config.build_algorithm(inputs).preserve_values and hasattr(state, "critic"):
        factor = _compute_popart_factor(learner, statistics)
        state = state._replace(critic=scale_network_outputs(state.critic, factor))
    learner = learner._replace(
        state=state,
        statistics=statistics,
        storage=storage,
        running_return=running_return,
        step=learner.step + rollout.reward.size,
    )
    return learner, update_count


def update_statistics(
    config: StaticConfig,
    inputs: RunInputs,
    learner: LearnerState,
    rollout: Transition,
    running_return: Array,
    run_fraction: Array | float,
) -> tuple[RunningStatistics, Array]:
    """Update the learner's normalisation statistics from a rollout.

    Args:
        config: The run's static config.
        inputs: The run's traced inputs.
        learner: The learner's state before the rollout.
        rollout: The new transitions, with leading axes `[steps, envs]`.
        running_return: Each environment's discounted return before the rollout.
        run_fraction: The rollout's size as a fraction of the run's steps.

    Returns:
        The new statistics, and `running_return` after the rollout.
    """
    algorithm = config.build_algorithm(inputs)
    statistics = learner.statistics.update_observations(config.spec, rollout.obs, rollout.next_obs)
    statistics = statistics.update_reward_penalties(
        rollout, algorithm.gamma, run_fraction, algorithm.cost_limit, algorithm.smoothness
    )
    clock = _get_clock(inputs, learner)
    return statistics.update_rewards(
        running_return, rollout, algorithm.gamma, clock, algorithm.reward_centring_threshold
    )


def run_updates(
    config: StaticConfig,
    inputs: RunInputs,
    learner: LearnerState,
    rollout: Transition | None,
    update_count: Array | int,
) -> LearnerState:
    """Call `Algorithm.update` `update_count` times, and accumulate its metrics.

    `rollout` is the latest ingested rollout. It may be None for a replay buffer, which ignores it.
    """

    def run_update(index: Array, carry: tuple[PyTree, Array, Metrics]) -> tuple:
        state, updates, metric_sums = carry
        # Without `metric_sums`, the arguments match the trace that `init_learner` made.
        current = learner._replace(state=state, updates=updates, metric_sums={})
        state, metrics = _update_once(config, inputs, current, rollout, jnp.asarray(index, "int32"))
        # Instead of overflowing, the int32 count wraps to 2³⁰, so that it stays positive.
        updates = jnp.where(updates == 2**31 - 1, 2**30, updates + 1)
        metric_sums = {
            name: sums + _to_sum_and_count(metrics[name]) for name, sums in metric_sums.items()
        }
        return state, updates, metric_sums

    carry = learner.state, learner.updates, learner.metric_sums
    state, updates, metric_sums = jax.lax.fori_loop(0, update_count, run_update, carry)
    return learner._replace(state=state, updates=updates, metric_sums=metric_sums)


def update_actor_average(
    config: StaticConfig, inputs: RunInputs, learner: LearnerState, step_count: int
) -> LearnerState:
    """Update the actor's moving average after `step_count` more steps.

    The latest weights fluctuate around a good solution, and their average is closer to it. The
    average spans the fraction `actor_averaging` of the steps so far.
    """
    averaging_fraction = config.build_algorithm(inputs).actor_averaging
    if averaging_fraction is None:
        return learner
    weight = jnp.clip(step_count / (averaging_fraction * learner.step), MIN_UPDATE_WEIGHT, 1)
    actor = strip_optimisers(learner.state.actor)
    return learner._replace(average=optax.incremental_update(actor, learner.average, weight))


# The jit lets `init_learner` and `run_updates` share one trace of the algorithm's update.
@functools.partial(jax.jit, static_argnums=0)
def _update_once(
    config: StaticConfig,
    inputs: RunInputs,
    learner: LearnerState,
    rollout: Transition,
    index: Array,
) -> tuple[PyTree, Metrics]:
    """Sample and preprocess a batch, and return the result of `Algorithm.update` on it."""
    algorithm = config.build_algorithm(inputs)
    experience = config.build_experience(inputs)
    clock = _get_clock(inputs, learner)
    key = derive_key(inputs.seed, RandomStream.UPDATE, learner.updates)
    batch_key, update_key = jax.random.split(key)
    state, statistics = learner.state, learner.statistics

    batch = experience.batch(learner.storage, rollout, index, algorithm.gamma, batch_key)
    if inputs.dataset:
        dataset_key, imitation_key = jax.random.split(jax.random.fold_in(batch_key, 2))
        batch = experience.add_dataset_samples(
            batch, learner.storage, inputs.dataset, algorithm.gamma, dataset_key
        )
        weight = imitation.compute_imitation_weight(algorithm, clock)
        imitation_loss = imitation.sample_imitation_loss(
            config.spec, inputs.dataset, statistics, imitation_key, weight=weight
        )
        state = imitation.with_imitation_loss(state, imitation_loss)

    batch = statistics.preprocess_batch(config.spec, batch, algorithm.gamma)
    state, metrics = algorithm.update(state, batch, clock, update_key)

    if inputs.dataset:
        state = imitation.with_imitation_loss(state, None)
    if config.spec.has_costs and statistics.prices:
        metrics = metrics | {"cost_price": statistics.prices.multiplier}
    return to_32_bit((state, metrics))


def _compute_popart_factor(learner: LearnerState, new_statistics: RunningStatistics) -> Array:
    """Return the output scaling that preserves the critic's values in reward units (PopArt).

    The factor is 1 until the critic has learned from a reward. It is also 1 while rewards are
    clipped, because the values must then follow the moving ceiling.
    """
    old_statistics = learner.statistics
    if old_statistics.returns is None:
        return jnp.float32(1)
    preserves_values = (learner.updates > 0) & (old_statistics.returns.std > 0)
    if new_statistics.penalties:
        preserves_values &= new_statistics.penalties.ceiling == 0
    return jnp.where(preserves_values, old_statistics.reward_scale / new_statistics.reward_scale, 1)


def _get_clock(inputs: RunInputs, learner: LearnerState) -> Clock:
    return Clock(learner.step, inputs.total_steps, learner.updates)


def _to_sum_and_count(metric: Array | IntermittentMetric) -> Array:
    value, count = metric if isinstance(metric, IntermittentMetric) else (metric, 1)
    return jnp.array([jnp.mean(value), count], jnp.float32)


def _extract_policy_params(state: PyTree, statistics: RunningStatistics) -> PolicyParams:
    critic = getattr(state, "critic", None)
    return PolicyParams(strip_optimisers(state.actor), strip_optimisers(critic), statistics)


def to_32_bit(tree: PyTree) -> PyTree:
    """Convert the 64-bit and weakly typed leaves of `tree` to strongly typed 32-bit arrays.

    An array that is loaded from a checkpoint is never weakly typed, so it would cause a retrace.

    Raises:
        AcriticError: If a leaf is a random key.
    """

    def convert_leaf(leaf: Array) -> Array:
        dtype = jnp.result_type(leaf)
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            raise AcriticError(
                "An algorithm's state, memory or record can't hold a random key. Use the `key` "
                "argument that each call of act and update receives."
            )
        narrow_dtype = {"float64": "float32", "int64": "int32"}.get(str(dtype), dtype)
        return jax.lax.convert_element_type(leaf, narrow_dtype)

    return jax.tree.map(convert_leaf, tree)
