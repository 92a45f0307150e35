"""Comparing a critic's estimate of a policy's return with the true return."""

import functools

import jax.numpy as jnp
from jax import Array

from acritic.clock import RandomStream, derive_key
from acritic.engines.compiled.unroll import Unroller
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.preprocessing.policy_params import PolicyParams
from acritic.types import PyTree
from acritic.utils.jax_runtime import jit_with_options

START_STATE_COUNT = 64
ROLLOUT_STEPS = 200  # at γ = 0.95, later rewards have a weight of 4e-5


@functools.partial(jit_with_options, static_argnums=0)
def compute_learned_and_true_values(
    vec_env: JaxVecEnv, params: PolicyParams, gamma: float, seed: int, alpha: float | None = None
) -> Array:
    """Return the means of Q(s, μ(s)) and of the discounted return of μ, over the same start states.

    Args:
        vec_env: The environment.
        params: The actor μ, the critic Q and their normalisation statistics.
        gamma: The discount factor.
        seed: Selects the start states and any sampled actions.
        alpha: SAC's temperature. If it is given, actions are sampled, and each action after the
            first adds -α log π to the reward, as in the soft Q-function.
    """
    spec = vec_env.codec.build_spec()

    def act(params: PolicyParams, memory: None, obs: Array, is_first: Array, step: Array) -> PyTree:
        """Return the action, no memory, and the entropy bonus as the step's record."""
        policy = params.actor(params.statistics.compute_features(spec, obs))
        if alpha is None:
            return policy.mode(), None, jnp.zeros(START_STATE_COUNT)
        action, log_prob = policy.sample_with_log_prob(derive_key(seed, RandomStream.ACT, step))
        return action, None, jnp.where(is_first, 0, -alpha * log_prob)

    unroller = Unroller(vec_env, act, jnp.asarray(seed), RandomStream.EVALUATION, ROLLOUT_STEPS)
    rollout = unroller.collect_rollout(params, unroller.init_state(START_STATE_COUNT))
    start_features = params.statistics.compute_features(spec, rollout.obs[0])
    learned_values = params.critic.q(start_features, rollout.action[0])
    true_values = (gamma**rollout.step * (rollout.reward + rollout.record)).sum(0)
    return jnp.stack([learned_values.mean() * params.statistics.reward_scale, true_values.mean()])
