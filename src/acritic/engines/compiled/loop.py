"""The compiled engine's training loop, as pure JAX functions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.clock import RandomStream
from acritic.engines.compiled.unroll import Unroller, UnrollState
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.learner import (
    LearnerState,
    act,
    create_empty_rollout,
    init_learner,
    learn_from_rollout,
)
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.transition import Transition
from acritic.types import PyTree


class CollectorState(NamedTuple):
    """All of the compiled engine's state except the learner's.

    The sums are over the episodes that have ended since the metrics were last cleared.

    Attributes:
        unroll_state: The state of the environments.
        rollout: The rollout that is being collected, with leading axes `[steps, envs]`.
        episode_sums: The episodes' count, total return and total length, of shape `[3, envs]`.
        info_sums: For each `info` key, the count and sum of its final values, of shape `[2, envs]`.
        nonbinary_counts: For each `info` key, how many of those values were neither 0 nor 1.
    """

    unroll_state: UnrollState
    rollout: Transition
    episode_sums: Array
    info_sums: dict[str, Array]
    nonbinary_counts: dict[str, Array]


def init_engine_state(
    config: StaticConfig, vec_env: JaxVecEnv, inputs: RunInputs
) -> tuple[LearnerState, CollectorState]:
    """Return the states of the learner and the collector at the start of a run."""
    learner, memory, row = init_learner(config, inputs)
    env_count = len(row.reward)
    collector = CollectorState(
        unroll_state=_build_unroller(config, vec_env, inputs).init_state(env_count, memory),
        rollout=create_empty_rollout(row, config.build_algorithm(inputs).experience.steps),
        episode_sums=jnp.zeros((3, env_count), jnp.float32),
        info_sums={key: jnp.zeros((2, env_count), jnp.float32) for key in vec_env.info_keys},
        nonbinary_counts={key: jnp.zeros(env_count, jnp.float32) for key in vec_env.info_keys},
    )
    return learner, collector


def collect_and_learn(
    config: StaticConfig,
    vec_env: JaxVecEnv,
    inputs: RunInputs,
    learner: LearnerState,
    collector: CollectorState,
    target_vector_step: Array,
    is_true_in_any_run: Callable[[Array], Array] = jnp.any,
) -> tuple[LearnerState, CollectorState, Array]:
    """Alternate between collecting a rollout and learning from it.

    The loop stops early at a NaN or infinity in a rollout or in the metrics. Under `vmap`, that
    stops all runs. The others may then have a complete rollout, which the next call learns first.

    Args:
        config: The run's static config.
        vec_env: The environments.
        inputs: The run's traced inputs.
        learner: The learner's state.
        collector: The collector's state.
        target_vector_step: The vector step at which to stop, which may fall within a rollout.
        is_true_in_any_run: Returns whether a condition holds in any of the vmapped runs.

    Returns:
        The new `learner` and `collector`, and whether this run's values are all finite.
    """
    rollout_steps, env_count = collector.rollout.reward.shape
    unroller = _build_unroller(config, vec_env, inputs)._replace(
        is_true_in_any_run=is_true_in_any_run
    )

    def run_iteration(carry: tuple[LearnerState, CollectorState, Array, Array]) -> tuple:
        learner, collector, _, _ = carry
        rollout_end = learner.step // env_count + rollout_steps
        stop = jnp.minimum(target_vector_step, rollout_end)
        unroll_state, collector = unroller.fold_steps(
            learner,
            collector.unroll_state,
            collector._replace(unroll_state=None),  # type: ignore[arg-type]
            _record_row,
            lambda state, _: state.vector_step < stop,
        )
        collector = collector._replace(unroll_state=unroll_state)

        is_finite = _is_rollout_finite(collector.rollout)
        should_learn = ~is_true_in_any_run(~is_finite) & (stop == rollout_end)
        # This loop runs once or not at all. A `cond` would copy the replay buffer.
        learner = jax.lax.fori_loop(
            0,
            should_learn.astype(jnp.int32),
            lambda _, learner: learn_from_rollout(config, inputs, learner, collector.rollout),
            learner,
        )
        is_finite &= learner.is_finite()
        has_steps_left = unroll_state.vector_step < target_vector_step
        return learner, collector, is_finite, has_steps_left & ~is_true_in_any_run(~is_finite)

    learner, collector, is_finite, _ = jax.lax.while_loop(
        lambda carry: carry[-1],
        run_iteration,
        (learner, collector, jnp.array(True), jnp.array(True)),
    )
    return learner, collector, is_finite


def map_metric_sums(
    function: Callable[[Array], Array], learner: LearnerState, collector: CollectorState
) -> tuple[LearnerState, CollectorState]:
    """Return `learner` and `collector` with `function` applied to every array of metric sums."""
    learner = learner._replace(metric_sums=jax.tree.map(function, learner.metric_sums))
    collector = collector._replace(
        episode_sums=function(collector.episode_sums),
        info_sums=jax.tree.map(function, collector.info_sums),
        nonbinary_counts=jax.tree.map(function, collector.nonbinary_counts),
    )
    return learner, collector


def _build_unroller(config: StaticConfig, vec_env: JaxVecEnv, inputs: RunInputs) -> Unroller:
    algorithm = config.build_algorithm(inputs)

    def act_at_vector_step(
        learner: LearnerState, memory: PyTree, raw_obs: Array, is_first: Array, vector_step: Array
    ) -> PyTree:
        return act(config, inputs, learner, memory, raw_obs, is_first, vector_step * algorithm.envs)

    max_episode_steps = vec_env.env.max_steps
    if algorithm.experience.max_length:
        max_episode_steps = min(max_episode_steps, algorithm.experience.max_length)
    return Unroller(
        vec_env,
        act_at_vector_step,
        inputs.seed,
        RandomStream.ENVIRONMENT,
        max_episode_steps,
        auto_reset=True,
    )


def _record_row(collector: CollectorState, state: UnrollState, row: Transition) -> CollectorState:
    """Write `row` into the rollout, and add the episodes that it ends to the sums."""
    rollout = collector.rollout
    row_index = state.vector_step % len(rollout.reward)

    def write_field(field: Array, value: Array) -> Array:
        # Unlike `.at[].set`, this needs no bounds check.
        return jax.lax.dynamic_update_index_in_dim(field, value, row_index, 0)

    def is_counted(value: Array) -> Array:
        # A step whose `info` omits a key has a non-finite value for it.
        return row.ended & jnp.isfinite(value)

    def add_final_values(sums: Array, *values: Array) -> Array:
        terms = jnp.stack([jnp.ones(len(row.reward), jnp.float32), *values])
        return sums + jnp.where(is_counted(values[-1]), terms, 0)

    episode_return = state.episode_return + row.reward
    episode_length = (row.step + 1).astype(jnp.float32)
    info = row.extras
    learned_extras = rollout.extras and {key: info[key] for key in rollout.extras}
    return collector._replace(
        rollout=jax.tree.map(write_field, rollout, row._replace(extras=learned_extras)),
        episode_sums=add_final_values(collector.episode_sums, episode_return, episode_length),
        info_sums={
            key: add_final_values(sums, info[key]) for key, sums in collector.info_sums.items()
        },
        nonbinary_counts={
            key: count + (is_counted(info[key]) & (info[key] != 0) & (info[key] != 1))
            for key, count in collector.nonbinary_counts.items()
        },
    )


def _is_rollout_finite(rollout: Transition) -> Array:
    fields = rollout.obs, rollout.action, rollout.reward, rollout.next_obs, rollout.extras
    return jnp.stack([jnp.isfinite(field).all() for field in jax.tree.leaves(fields)]).all()
