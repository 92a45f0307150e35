"""Measuring an algorithm's policy gradient estimate, as the change that its `update` makes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from acritic.algorithm import Algorithm
from acritic.buffers.episode_buffer import Episodes
from acritic.clock import Clock, RandomStream, derive_key
from acritic.engines.compiled.unroll import Unroller
from acritic.envs.exact import FiniteMDP
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.optim.trainable import Trainable
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import Actor, PyTree
from acritic.utils.jax_runtime import jit_with_options

# With a probability of 0.9 to continue, or with γ = 0.9, later steps have a weight of 3e-5.
EPISODE_STEPS = 100
CHUNK_EPISODES = 500  # the number of episodes in one compiled call

UNIT_LEARNING_RATE_SETTINGS: dict[str, Any] = {
    "optimiser": "sgd",
    "learning_rate": 1.0,
    "critic_learning_rate": 0.0,
    "max_grad_norm": None,
}
"""With these settings, Δθ is the gradient estimate itself, and the critic doesn't change."""


def make_example_mdp() -> FiniteMDP:
    """Return an MDP with five non-terminal states, three actions and one start state.

    Its rewards average 1, so that a baseline reduces the variance.
    """
    mdp = FiniteMDP.random()
    return FiniteMDP(mdp.transitions, mdp.rewards + 1, np.eye(6)[0], mdp.terminal)


def sample_gradients(
    algorithm: Algorithm,
    env: ResolvedEnv,
    actor: ArrayLike,
    critic: ArrayLike,
    episodes: int,
    seed: int,
) -> np.ndarray:
    """Return one gradient estimate per episode, with shape `[episodes, *actor.shape]`.

    Args:
        algorithm: An algorithm with `UNIT_LEARNING_RATE_SETTINGS` and a tabular or linear network.
        env: An environment that is written in JAX.
        actor: The actor's table or linear weights, which stay fixed.
        critic: The critic's table or linear weights, which stay fixed.
        episodes: The number of episodes.
        seed: Selects the episodes.
    """
    spec = env.codec.build_spec(EPISODE_STEPS)
    vec_env = JaxVecEnv.from_resolved_env(env)
    algorithm = algorithm.resolve_auto_settings(spec, EPISODE_STEPS)
    weights = np.asarray(actor, np.float32), np.asarray(critic, np.float32)
    chunks = [
        _sample_chunk_jit(vec_env, spec, algorithm, *weights, seed, first_episode)
        for first_episode in range(0, episodes, CHUNK_EPISODES)
    ]
    return np.concatenate(chunks, dtype=float)[:episodes]


def _sample_chunk(
    vec_env: JaxVecEnv,
    spec: Spec,
    algorithm: Algorithm,
    actor: Array,
    critic: Array,
    seed: Array,
    first_episode: Array,
) -> Array:
    key = derive_key(seed, RandomStream.INIT)
    clock = Clock(*jnp.array([0, 1, 0]))
    state = algorithm.init(spec, key)
    state = state._replace(actor=_with_weights(state.actor, actor))
    if state.critic is not None:
        state = state._replace(critic=_with_weights(state.critic, critic))

    def compute_gradient(episode: Transition) -> Array:
        change = _get_weights(algorithm.update(state, episode, clock, key)[0].actor) - actor
        # The theorems sum over an episode's steps, but an update on a rollout takes their mean.
        return change if isinstance(algorithm.experience, Episodes) else EPISODE_STEPS * change

    episodes = _collect_episodes(vec_env, spec, state.actor, seed, first_episode)
    return jax.vmap(compute_gradient, in_axes=1)(episodes)


_sample_chunk_jit = jit_with_options(_sample_chunk, static_argnums=(0, 1))


def _get_weights(trainable: Trainable) -> Array:
    return jax.tree.leaves(trainable.network)[0]


def _with_weights(trainable: Trainable, weights: Array) -> Trainable:
    (old_weights, *biases), treedef = jax.tree.flatten(trainable.network)
    leaves = [weights.reshape(old_weights.shape), *biases]
    return trainable.with_network(jax.tree.unflatten(treedef, leaves))


def _collect_episodes(
    vec_env: JaxVecEnv, spec: Spec, actor: Actor, seed: Array, first_episode: Array
) -> Transition:
    """Return `[EPISODE_STEPS, CHUNK_EPISODES]` transitions.

    An episode that has ended stays in its terminal state, with a reward of 0.
    """
    statistics = RunningStatistics.create_empty(
        spec, normalise_observations=False, scale_rewards=False
    )

    def act(actor: Actor, memory: None, obs: Array, is_first: Array, step: Array) -> PyTree:
        key = vec_env.derive_keys(seed, RandomStream.ACT, step + 1, CHUNK_EPISODES)[0]
        return actor(statistics.compute_features(spec, obs)).sample(key), None, None

    unroller = Unroller(vec_env, act, seed, RandomStream.ENVIRONMENT, EPISODE_STEPS)
    offset = first_episode * (EPISODE_STEPS + 1)  # gives each chunk its own random counters
    state = unroller.init_state(CHUNK_EPISODES, counter=offset + EPISODE_STEPS)
    rollout = unroller.collect_rollout(actor, state._replace(vector_step=offset - 1))
    return statistics.preprocess_batch(spec, rollout._replace(mask=jnp.ones_like(rollout.reward)))
