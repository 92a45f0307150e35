"""Evaluating a policy in a JAX environment, with all episodes in one compiled loop."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.clock import RandomStream
from acritic.engines.compiled.unroll import Unroller, UnrollState
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.errors import AcriticError
from acritic.policy.evaluation.accumulator import (
    EvaluationSteps,
    EvaluationTotals,
    accumulate_steps,
    create_totals,
    summarise_rounds,
)
from acritic.policy.evaluation.config import EvaluationConfig
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.preprocessing.features import get_action_mask, unpack_observation
from acritic.preprocessing.observation_history import HistoryState
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.mask_ops import resample_invalid_actions
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import PyTree
from acritic.utils import jax_runtime


def evaluate_compiled(
    policy: Policy, vec_env: JaxVecEnv, config: EvaluationConfig, device: jax_runtime.Device = None
) -> Evaluation:
    """Run `config.episode_count` episodes in parallel.

    Args:
        policy: The policy.
        vec_env: The environment.
        config: Only its `episode_count`, `seed`, `max_steps` and `action_mode` apply.
        device: Where to run; by default on the CPU.

    Raises:
        AcriticError: If a return isn't finite.
    """
    params = policy.weights._replace(critic=None)
    params = jax.device_put(params, device or jax_runtime.get_cpu_device())
    is_sampled = config.action_mode == "sampled"
    totals = _run_episodes(
        vec_env,
        policy.spec,
        policy.code_key,
        config.episode_count,
        is_sampled,
        params,
        np.uint32(config.seed),
        min(config.max_steps, vec_env.env.max_steps),
        config.action_mode == "random",
    )
    totals = jax.tree.map(np.array, totals)
    if not np.isfinite(totals.returns).all():
        # A compiled loop can't raise, so an invalid action is reported as a reward of NaN.
        other_cause = ", or its mask allows no action," if policy.spec.mask_components else ""
        raise AcriticError(
            f"The environment's reward is {totals.returns.sum()}{other_cause} in an evaluation "
            "episode. Make step return a finite reward in every state."
        )
    return summarise_rounds([totals], policy.spec, is_sampled, policy.list_ignored_features)


@functools.partial(jax_runtime.jit_with_options, static_argnums=(0, 1, 2, 3, 4))
def _run_episodes(
    vec_env: JaxVecEnv,
    spec: Spec,
    code_key: Hashable,  # only a cache key, which differs if the user's networks do
    episode_count: int,
    is_sampled: bool,
    params: PolicyParams,
    seed: Array,
    max_steps: Array,
    is_random: Array,  # traced, to avoid compiling an expensive simulator a second time
) -> EvaluationTotals:
    def act(
        params: PolicyParams, history: HistoryState | None, obs: Array, _: Array, vector_step: Array
    ) -> PyTree:
        # The environments use the first `episode_count` keys of this step.
        key = unroller.get_keys(vector_step + 1, episode_count + 1)[-1]
        action, history = params.act(spec, history, obs, key if is_sampled else None)
        return jnp.where(is_random, _sample_random_actions(spec, obs, key), action), history, None

    def add_step(totals: EvaluationTotals, _: UnrollState, row: Transition) -> EvaluationTotals:
        step = EvaluationSteps(
            is_active=~totals.has_ended,
            components=unpack_observation(spec, row.obs).components,
            action=row.action,
            reward=row.reward,
            terminated=row.terminated,
            truncated=row.step + 1 >= vec_env.env.max_steps,
            info=row.extras or {},
        )
        return accumulate_steps(totals, jax.tree.map(lambda x: x[None], step), spec, jnp)

    def should_continue(state: UnrollState, totals: EvaluationTotals) -> Array:
        return (state.vector_step < max_steps) & ~totals.has_ended.all()

    unroller = Unroller(vec_env, act, seed, RandomStream.EVALUATION, max_steps)
    history = HistoryState.create_empty(spec, episode_count, params.actor)
    state = unroller.init_state(episode_count, history)
    totals = create_totals(spec, episode_count, jnp.float32, vec_env.info_keys, jnp)
    return unroller.fold_steps(params, state, totals, add_step, should_continue)[1]


def _sample_random_actions(spec: Spec, obs: Array, key: Array) -> Array:
    """Return an encoded action for each row of `obs`, uniformly among those that are valid."""
    row_count = len(obs)
    continuous_key, mask_key = jax.random.split(key)
    shape = row_count, len(spec.nvec)
    actions = jax.random.randint(key, shape, 0, np.int32(spec.nvec or 1), "int32")
    if spec.bounded:
        shape = row_count, len(spec.bounded)
        continuous = jax.random.uniform(continuous_key, shape, "float32", -1, 1)
        actions = jnp.concatenate([actions.astype("float32"), continuous], axis=-1)
    if not spec.mask_components:
        return actions
    noise = 1 + jax.random.uniform(mask_key, (row_count, len(spec.mask_components)), "float32")
    return resample_invalid_actions(get_action_mask(spec, obs), spec.nvec, actions, noise, jnp)
