"""An environment in JAX, which runs inside the compiled engine's loop."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

import acritic


class Puck(acritic.JaxEnv):
    """Push a puck to the origin. acritic adds the batching, the resets and the time limit."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(-1.0, 1.0, (2,))
    max_steps = 100

    def reset(self, key):
        position = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        velocity = jnp.zeros(2)
        return (position, velocity), jnp.concatenate([position, velocity])

    def step(self, state, action, key):
        position, velocity = state
        velocity = 0.95 * velocity + 0.1 * action + 0.01 * jax.random.normal(key, (2,))
        position = position + 0.1 * velocity
        distance = jnp.linalg.norm(position)
        obs = jnp.concatenate([position, velocity])
        return (position, velocity), obs, -distance, distance < 0.05


if __name__ == "__main__":
    acritic.train("ppo", Puck, steps=100_000)
