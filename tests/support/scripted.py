"""An environment and an algorithm whose behaviour a test prescribes, so nothing is learned."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import acritic
from support.training import get_small_settings


class ScriptedEnv(gymnasium.Env):
    """Has the spaces of `Walk`, so that runs in both share their compiled functions.

    Args:
        length: The step at which an episode is truncated, or None for never.
        reward_fn: Returns the reward, given the environment and the scalar action.
        termination_fn: Returns whether the episode terminates, given the same.
        constant: The value of the second observation component. By default it is random.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(
        self,
        length=10,
        reward_fn=lambda env, action: -1.0,
        termination_fn=lambda env, action: False,
        constant=None,
    ):
        self.length = length
        self.reward_fn = reward_fn
        self.termination_fn = termination_fn
        self.constant = constant
        self.total_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        self.total_steps += 1
        obs = self.get_observation()
        reward = self.reward_fn(self, float(action[0]))
        terminated = self.termination_fn(self, float(action[0]))
        info = {"cost": 3.0 if self.time % 4 == 1 else 0.0}
        return obs, reward, terminated, self.time == self.length, info

    def get_observation(self):
        first, second = self.np_random.random(2)
        return np.float32([first, second if self.constant is None else self.constant])


class ScriptedAlgorithm(acritic.A2C):
    """Its greedy action is `early_action` in the first half of a run, and then `late_action`."""

    early_action: float = 0.0
    late_action: float = 0.0

    def update(self, state, batch, clock, key):
        action = jnp.where(clock.progress < 0.5, self.early_action, self.late_action)

        def fill_parameter(parameter):
            return jnp.full_like(parameter, action if parameter.shape == (1,) else 0)

        network = jax.tree.map(fill_parameter, state.actor.network)
        metrics = {"progress": clock.progress}
        return state._replace(actor=state.actor.with_network(network)), metrics


def create_scripted_algorithm(early_action=0.0, late_action=None):
    return ScriptedAlgorithm(
        early_action=early_action,
        late_action=early_action if late_action is None else late_action,
        std_gain=None,
        novelty=None,
        **get_small_settings("a2c"),
    )


def train_scripted(env, early_action, late_action=None, **kwargs):
    """Return a 400-step run whose greedy action is `early_action`, and then any `late_action`."""
    algorithm = create_scripted_algorithm(early_action, late_action)
    return acritic.train(algorithm, env, 400, progress=False, **kwargs)
