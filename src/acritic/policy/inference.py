"""The pure functions behind the methods of `Policy`, and the caches of their compiled forms.

A query has the signature `query(params, spec, encoded_obs, history, *arguments)`, and is batched
over the first axis. The caches are keyed by structure, so similar policies share one compilation.
"""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array

from acritic.clock import RandomStream, derive_key
from acritic.codegen.partial_eval import StagedFunction, stage_function
from acritic.preprocessing.observation_history import HistoryState
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.spec import Spec
from acritic.types import Critic, PyTree
from acritic.utils import jax_runtime


@functools.lru_cache(maxsize=128)
def compile_query(query: Callable, spec: Spec, treedef: PyTree, code_key: Hashable) -> Callable:
    """Return `query` as a jitted function of `(param_leaves, encoded_obs, history, *arguments)`.

    `treedef` is the structure of the `PolicyParams`. `code_key` is only a part of the cache key.
    """

    def run_query(param_leaves: list[Array], *arguments: PyTree) -> PyTree:
        return query(jax.tree.unflatten(treedef, param_leaves), spec, *arguments)

    return jax_runtime.jit_with_options(run_query)


@functools.lru_cache(maxsize=128)
def stage_greedy_actor(
    spec: Spec, treedef: PyTree, param_shapes: tuple, code_key: Hashable, batch_size: int
) -> StagedFunction | None:
    """Stage the greedy `act` for NumPy, or return None if it must run in JAX.

    `param_shapes` are those of the leaves of `treedef`. `code_key` is only a part of the cache key.
    """

    def act(
        param_leaves: list[Array], step: Array, encoded_obs: Array, history: HistoryState | None
    ) -> PyTree:
        return jax.tree.unflatten(treedef, param_leaves).act(spec, history, encoded_obs)

    obs_shape = jax.ShapeDtypeStruct((batch_size, len(spec.category_counts)), "f4")
    actor = jax.tree.unflatten(treedef, param_shapes).actor
    history = HistoryState.create_empty(spec, batch_size, actor)
    staged = stage_function(act, list(param_shapes), 1, obs_shape, history)
    if staged is None:
        return None
    return staged._replace(compute_constants=jax_runtime.jit_with_options(staged.compute_constants))


@functools.lru_cache(maxsize=128)  # the policies of a seed sweep all have the same shapes
def infer_action_shape(spec: Spec, treedef: PyTree, param_shapes: tuple) -> tuple[int, ...]:
    """Return the shape of the flat actions for a batch of one observation, by tracing alone."""

    def act(params: PolicyParams, encoded_obs: Array, history: HistoryState | None) -> Array:
        return params.act(spec, history, encoded_obs)[0]

    params = jax.tree.unflatten(treedef, param_shapes)
    obs_shape = jax.ShapeDtypeStruct((1, spec.raw_size), "u1" if spec.image_shapes else "f4")
    history = HistoryState.create_empty(spec, 1, params.actor)
    return jax.eval_shape(act, params, obs_shape, history).shape


def select_actions(
    params: PolicyParams,
    spec: Spec,
    encoded_obs: Array,
    history: HistoryState | None,
    seed_and_counter: Array | None,
) -> tuple[Array, HistoryState | None]:
    """Return flat actions and the next history. Without `seed_and_counter`, they are greedy."""
    key = None
    if seed_and_counter is not None:
        key = derive_key(seed_and_counter[0], RandomStream.EVALUATION, seed_and_counter[1])
    return params.act(spec, history, encoded_obs, key)


def compute_value(
    params: PolicyParams, spec: Spec, encoded_obs: Array, history: HistoryState | None
) -> Array:
    """Return V(obs) in the units of the environment's reward."""
    features = _compute_features(params, spec, encoded_obs, history)
    critic: Critic = params.critic
    return params.statistics.denormalise_value(critic.value(features, params.actor(features)))


def compute_q_value(
    params: PolicyParams,
    spec: Spec,
    encoded_obs: Array,
    history: HistoryState | None,
    flat_actions: Array,
) -> Array:
    """Return Q(obs, action) in the units of the environment's reward."""
    features = _compute_features(params, spec, encoded_obs, history)
    return params.statistics.denormalise_value(params.critic.q(features, flat_actions))


def compute_probabilities(
    params: PolicyParams, spec: Spec, encoded_obs: Array, history: HistoryState | None
) -> Array:
    """Return the probabilities of all discrete action entries, concatenated."""
    return params.actor(_compute_features(params, spec, encoded_obs, history)).probabilities()


def compute_mean_and_std(
    params: PolicyParams, spec: Spec, encoded_obs: Array, history: HistoryState | None
) -> Array:
    """Return the mean and standard deviation of the flat continuous action, stacked."""
    distribution = params.actor(_compute_features(params, spec, encoded_obs, history))
    return jnp.stack(distribution.mean_and_std())


def _compute_features(
    params: PolicyParams, spec: Spec, encoded_obs: Array, history: HistoryState | None
) -> Array:
    if history:
        encoded_obs = history.append_to_observation(encoded_obs)
    return params.statistics.compute_features(spec, encoded_obs)
