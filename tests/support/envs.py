"""Small Gymnasium environments for the tests. Importing this doesn't import JAX."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """A noisy walk of 7 to 13 steps, rewarded near 0. A subclass can override each output."""

    def __init__(self, discrete=False, drift=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-1, 1, (1,))
        self.drift = drift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.left = self.np_random.uniform(-1, 1), int(self.np_random.integers(7, 14))
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.x += 0.3 * np.asarray(action).item() + self.drift + self.np_random.normal(0, 0.02)
        self.left -= 1
        return self.observe(), self.reward(), bool(abs(self.x) > 2), self.left == 0, self.info()

    def observe(self):
        return np.array([self.x, self.left], np.float32)

    def reward(self):
        return -abs(self.x)

    def info(self):
        return {}


class CountingWalk(Walk):
    """Counts its steps across episodes, which by default limits a run to one environment."""

    steps_taken = 0

    def step(self, action):
        self.steps_taken += 1
        return super().step(action)


class Faulty(CountingWalk):
    """Returns `fault(result)` in place of the result of this instance's step number `at`."""

    def __init__(self, fault, at):
        super().__init__()
        self.fault, self.at = fault, at

    def step(self, action):
        result = super().step(action)
        return self.fault(result) if self.steps_taken == self.at else result


class Rig(CountingWalk):
    """Can't be copied, and records each episode's seed, actions and whether it ended."""

    def __init__(self):
        super().__init__()
        self.episodes, self.closed = [], False

    def __reduce_ex__(self, protocol):
        raise RuntimeError("there is only one rig")

    def reset(self, *, seed=None, options=None):
        self.episodes.append({"seed": seed, "actions": [], "ended": False})
        return super().reset(seed=seed)

    def step(self, action):
        assert not self.episodes[-1]["ended"]
        result = super().step(action)
        self.episodes[-1]["actions"].append(float(action[0]))
        self.episodes[-1]["ended"] = result[2] or result[3]
        return result

    def close(self):
        self.closed = True


class Counter(gymnasium.Env):
    """Observes its step count, returns that count as the reward, and is truncated at `length`."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=3, in_place=False, terminates=False):
        self.length, self.in_place, self.terminates = length, in_place, terminates
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        count = int(self.count[0])
        ended = count == self.length
        return self.observe(), float(count), ended and self.terminates, ended, {"count": count}

    def observe(self):
        return self.count if self.in_place else self.count.copy()


class OneStep(gymnasium.Env):
    """Observes a random member of a space, and returns `reward_fn(obs, action)`."""

    def __init__(
        self, observation_space, action_space, reward_fn=lambda obs, action: 0.0, sample_fn=None
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self.reward_fn, self.sample_fn = reward_fn, sample_fn

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.sample_fn is None:
            self.observation_space.seed(seed)
        self.obs = (
            self.sample_fn(self.np_random) if self.sample_fn else self.observation_space.sample()
        )
        return self.obs, {}

    def step(self, action):
        assert action in self.action_space
        return self.obs, self.reward_fn(self.obs, action), True, False, {}


class Levels(Counter):
    """Each of an episode's four rewards is the level at which the episode began."""

    level = 0

    def __init__(self):
        super().__init__(length=4)

    def set_level(self, level):
        previous_level = self.level
        self.level = level
        return previous_level

    def reset(self, *, seed=None, options=None):
        self.episode_level = self.level
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.episode_level), *rest
