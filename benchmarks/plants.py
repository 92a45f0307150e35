"""Small environments for task_suite.py, each with one difficulty and a known good return."""

import collections

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Plant(gymnasium.Env):
    """Subclasses define `start_episode`, `get_observation` and `apply_action`.

    `apply_action` advances the state, and returns the reward.
    """

    max_steps = 50
    action_space = Box(-1, 1, (1,))

    def __init__(self, observation_size):
        self.observation_space = Box(-np.inf, np.inf, (observation_size,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.is_terminated = False
        self.start_episode()
        return np.array(self.get_observation(), float), {}

    def step(self, action):
        self.time += 1
        reward = self.apply_action(np.ravel(action).astype(float))
        obs = np.array(self.get_observation(), float)
        return obs, reward, self.is_terminated, self.time == self.max_steps, {}

    def start_episode(self):
        pass


class Tracking(Plant):
    """Match a target that the observation determines, despite the numerical problem `case`.

    With `is_eval`, the rare event of "graded" always occurs, sensor errors never do, and the reward
    is only the negative squared error.
    """

    def __init__(self, case, size, is_eval=False):
        super().__init__(2)
        self.case, self.size, self.is_eval = case, size, is_eval
        self.action_space = Box(-size, size, (1,)) if case == "wide" else Plant.action_space

    def get_observation(self):
        random, case, size = self.np_random, self.case, self.size
        x = 2 * random.random() - 1
        uniform = random.random()
        self.target = 0.8 * x
        self.weight = 1
        if case == "sentinel" and uniform < 1e-3 and not self.is_eval:
            return -size, 0
        if case == "glitch" and uniform < 1e-4 and not self.is_eval:
            return size, 0
        if case == "heavy":
            normal = random.normal()
            self.target = 0.8 * np.tanh(normal)
            return np.exp(size * normal), 0
        if case == "graded":
            event = random.uniform(1, 5) * (self.is_eval or uniform < size)
            self.target, self.weight = (0.4 * (event - 3), 20) if event else (0, 1)
            return x, event
        return x + size * (case == "float64"), 0

    def apply_action(self, action):
        squared_error = (action[0] - self.target) ** 2
        if self.is_eval:
            return -squared_error
        extra = {"offset": self.size, "crash": -self.size * (action[0] > 0.95)}
        return extra.get(self.case, 0) - self.weight * squared_error


class Gamble(Plant):
    """An action above 0.5 gains little, and risks a huge loss. `is_eval` uses the expected loss."""

    def __init__(self, is_eval=False):
        super().__init__(1)
        self.is_eval = is_eval

    def get_observation(self):
        return [self.np_random.uniform(-1, 1)]

    def apply_action(self, action):
        ruin = 1e-3 if self.is_eval else self.np_random.random() < 1e-3
        return action[0] - 1e4 * ruin * (action[0] > 0.5)


class Bridges(Gamble):
    """Both actions risk a huge loss. The one that fails more often has the lower expected loss."""

    def apply_action(self, action):
        probability, loss = (0.005, 1e6) if action[0] > 0 else (0.02, 1e4)
        failure = probability if self.is_eval else self.np_random.random() < probability
        return -1 - loss * failure


class Gains(Plant):
    """Choose a PI controller's gains in one step. Unstable ones cost up to 1e20."""

    action_space = Box(0, np.float32([10, 2]))

    def __init__(self):
        super().__init__(1)

    def get_observation(self):
        return [1]

    def apply_action(self, gains):
        output = integral = cost = 0.0
        pipe = collections.deque([0.0, 0.0])
        for _ in range(60):
            integral += (error := 1 - output)
            output += 0.2 * (pipe.popleft() - output)
            pipe.append(gains[0] * error + gains[1] * integral)
            cost += error**2
        self.is_terminated = True
        return -cost


class Share(Plant):
    """Trade on a sine wave, for a fee. The reward is net worth, or with `is_eval` its change."""

    max_steps = 200
    action_space = Discrete(2)

    def __init__(self, is_eval=False):
        super().__init__(3)
        self.is_eval = is_eval

    def start_episode(self):
        self.prices = 100 + 5 * np.sin(np.arange(202) * np.pi / 20 + self.np_random.uniform(0, 7))
        self.position = 0
        self.worth = 10_000

    def get_observation(self):
        return *self.prices[self.time : self.time + 2], self.position

    def apply_action(self, action):
        rise = self.prices[self.time + 1] - self.prices[self.time]
        gain = action[0] * rise - 0.5 * (action[0] != self.position)
        self.position = action[0]
        self.worth += gain
        return gain if self.is_eval else self.worth


class Stock(Plant):
    """Orders take three days. Up to 4,000 are allowed, and about 100 a day are needed."""

    max_steps = 90
    action_space = Box(0, 4000, (1,))

    def __init__(self):
        super().__init__(3)

    def start_episode(self):
        self.stock = [100.0] * 3

    def get_observation(self):
        return self.stock

    def apply_action(self, action):
        order = min(action[0], 4000 - sum(self.stock))
        unsold = max(self.stock[0] - self.np_random.poisson(100), 0)
        sold = self.stock[0] - unsold
        self.stock = [unsold + self.stock[1], self.stock[2], order]
        return 10 * sold - 6 * order - 0.5 * unsold


class Upkeep(Plant):
    """A unit of maintenance costs 1 now, and gives a reward of 4 over about 1,000 later steps."""

    max_steps = 2000
    action_space = Box(0, 1, (1,))

    def __init__(self):
        super().__init__(2)

    def start_episode(self):
        self.condition = 0.0

    def get_observation(self):
        return self.condition, self.time

    def apply_action(self, action):
        self.condition += action[0] - self.condition / 1000
        return 0.004 * self.condition - action[0]


class Dock(Plant):
    """Move to a small target in a square. The reward is 1 for each of 25 steps that ends there."""

    max_steps = 25
    action_space = Box(-1, 1, (2,))

    def __init__(self):
        super().__init__(2)

    def start_episode(self):
        self.position = self.np_random.uniform(-1, 1, 2)

    def get_observation(self):
        return self.position

    def apply_action(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        return float(np.abs(self.position - 0.5).max() < 0.1)


class Pipe(Plant):
    """Control a level with a valve that acts five steps later. Pending actions are observed."""

    max_steps = 100

    def __init__(self):
        super().__init__(6)

    def start_episode(self):
        self.level = self.np_random.uniform(-1, 1)
        self.pipe = collections.deque([0.0] * 5)

    def get_observation(self):
        return self.level, *self.pipe

    def apply_action(self, action):
        self.pipe.append(action[0])
        self.level += 0.1 * self.pipe.popleft()
        return -abs(self.level)


class DmControlEnv(gymnasium.Env):
    """A DeepMind Control task, with each action held for two steps."""

    def __init__(self, domain, task):
        from dm_control import suite

        self.env = suite.load(domain, task)
        size = sum(int(np.prod(each.shape)) for each in self.env.observation_spec().values())
        bounds = self.env.action_spec()
        self.observation_space = Box(-np.inf, np.inf, (size,))
        self.action_space = Box(np.float32(bounds.minimum), np.float32(bounds.maximum))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed)
        return self.flatten_observation(self.env.reset()), {}

    def step(self, action):
        first, second = self.env.step(action), self.env.step(action)
        return (
            self.flatten_observation(second),
            first.reward + second.reward,
            False,
            second.last(),
            {},
        )

    def flatten_observation(self, step):
        return np.concatenate([np.ravel(x) for x in step.observation.values()], dtype=np.float32)
