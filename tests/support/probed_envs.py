"""Environments that depart from Gymnasium's rules, for the probing tests. None imports JAX."""

import dataclasses
import datetime
import functools
import itertools
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class ScenarioEnv(gymnasium.Env):
    """Four steps, each with the reward that `sample_scenario` returned at the reset."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.scenario, self.time = self.sample_scenario(seed), 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(self.scenario), False, self.time == 4, {}

    def observe(self):
        return np.float32([self.scenario + self.sample_noise(), self.time])

    def sample_noise(self):
        return self.np_random.normal()

    def sample_scenario(self, seed):
        return self.np_random.random()


class CursorResetBySeed(ScenarioEnv):
    def sample_scenario(self, seed):
        self.cursor = 0 if seed is not None else self.cursor + 1
        return self.cursor


class IteratorResetBySeed(ScenarioEnv):
    def sample_scenario(self, seed):
        self.days = itertools.count() if seed is not None else self.days
        return next(self.days)


class SeededInConstructor(ScenarioEnv):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def sample_scenario(self, seed):
        return self.rng.random()


class PrivateGenerator(ScenarioEnv):
    def sample_scenario(self, seed):
        self.rng = self.rng if seed is None else random.Random(seed)
        return self.rng.random()


class GlobalGenerators(ScenarioEnv):
    def sample_scenario(self, seed):
        if seed is not None:
            np.random.seed(seed)
        return random.random()

    def sample_noise(self):
        return np.random.normal()


class ReseedsEveryReset(ScenarioEnv):
    def sample_scenario(self, seed):
        return np.random.default_rng(seed).random()


class SeedOrZero(ScenarioEnv):
    def sample_scenario(self, seed):
        self.np_random = np.random.default_rng(seed or 0)
        return self.np_random.random()


class NeedsSeed(ScenarioEnv):
    def sample_scenario(self, seed):
        return np.random.default_rng(seed + 1).random()


class HiddenGenerator(ScenarioEnv):
    """Like a simulator in C, whose generator can't be seen."""

    def sample_scenario(self, seed):
        if seed is not None:
            self.draw = np.random.default_rng(seed + 1).random
        return self.draw()

    def sample_noise(self):
        return self.draw()


UNSEEDED = np.random.default_rng()


class UnseededNoise(ScenarioEnv):
    def __init__(self):
        self.start_time, self.port, self.resets = time.time(), random.randrange(2**16), 0

    def sample_noise(self):
        return UNSEEDED.normal()

    def sample_scenario(self, seed):
        self.resets += 1
        return self.np_random.random()


class RandomOffset(ScenarioEnv):
    def __init__(self):
        self.offset = np.random.default_rng().random()

    def sample_scenario(self, seed):
        return self.offset + self.np_random.random()


class HiddenGoal(ScenarioEnv):
    def __init__(self):
        self.goal = np.random.default_rng().random(2)  # which no first step shows

    def has_arrived(self, position):
        return np.allclose(position, self.goal)


class SharedState(ScenarioEnv):
    plant = {"day": 0.0}  # noqa: RUF012

    def sample_scenario(self, seed):
        self.plant["day"] = self.np_random.random()
        return 0

    def step(self, action):
        self.scenario = self.plant["day"]
        return super().step(action)


class NoisySharedState(SharedState):
    sample_noise = UnseededNoise.sample_noise


class Curriculum(ScenarioEnv):
    def __init__(self):
        self.step_count = 0

    def sample_scenario(self, seed):
        return self.step_count // 100

    def step(self, action):
        self.step_count += 1
        return super().step(action)


class LongSequence(ScenarioEnv):
    """Its first hundred episodes are equal."""

    def __init__(self):
        self.days = itertools.cycle([0] * 100 + [1] * 100)

    def sample_scenario(self, seed):
        return next(self.days)


class DateCursor(ScenarioEnv):
    date = datetime.date(2020, 1, 1)

    def sample_scenario(self, seed):
        self.date += datetime.timedelta(1)
        return self.date.month > 6


@dataclasses.dataclass(slots=True)
class Cursor:
    position: int = 0


class SlottedCursor(ScenarioEnv):
    def __init__(self):
        self.cursor = Cursor()

    def sample_scenario(self, seed):
        self.cursor.position += 1
        return self.cursor.position // 100


class ListCurriculum(ScenarioEnv):
    def __init__(self):
        self.rewards = []

    def sample_scenario(self, seed):
        return len(self.rewards) > 500

    def step(self, action):
        self.rewards.append(self.scenario)
        return super().step(action)


class HarmlessAttributes(ScenarioEnv):
    """No attribute that it keeps affects an episode."""

    def __init__(self):
        self.colour, self.total, self.rewards = np.random.rand(3), 0, []

    def step(self, action):
        self.total += 1
        self.rewards += [self.scenario] * (self.total % 3 == 0)
        return super().step(action)

    def render(self):
        return self.colour


class RareOffset(ScenarioEnv):
    offsets = itertools.cycle([0, 0, 0, 0, 0, 1])  # two instances usually agree

    def __init__(self):
        self.offset = next(self.offsets)

    sample_scenario = RandomOffset.sample_scenario


class LazyOffset(ScenarioEnv):
    offset = None

    def sample_scenario(self, seed):
        self.offset = self.np_random.random() if self.offset is None else self.offset
        return self.offset


class LateSharedState(SharedState):
    def step(self, action):
        self.time += 1
        return self.observe(), self.plant["day"] * (self.time == 40), self.time == 40, False, {}


MARKET = {}


class ModuleVariable(ScenarioEnv):
    """The price is read long after the first steps, and two instances often draw the same."""

    def sample_scenario(self, seed):
        MARKET["price"] = self.np_random.choice([-1.0, 1.0])
        return MARKET["price"]

    def step(self, action):
        self.time += 1
        return self.observe(), self.get_price() * (self.time == 300), self.time == 300, False, {}

    def get_price(self):
        return MARKET["price"]


class CopiedModuleVariable(ModuleVariable):
    def get_price(self):
        return self.scenario


class MarketConfig:
    price = 0


class ClassVariable(ModuleVariable):
    def sample_scenario(self, seed):
        MarketConfig.price = int(self.np_random.integers(2))
        return MarketConfig.price

    def get_price(self):
        return MarketConfig.price


class SharedArray(ScenarioEnv):
    def __init__(self, table):
        self.table = table

    def step(self, action):
        self.table[self.time + 1] = self.table[self.time] + action[0]
        self.scenario = self.table[self.time + 1]
        return super().step(action)


class RunningMaximum(ScenarioEnv):
    def __init__(self):
        self.peak = 10.0

    def sample_noise(self):
        self.peak = max(self.peak, load := 1e5 ** (self.np_random.random() < 1e-5))
        return load / self.peak


class SuccessCurriculum(ScenarioEnv):
    def __init__(self):
        self.level = 0

    def sample_scenario(self, seed):
        return self.level

    def step(self, action):
        self.level += bool(abs(action[0]) < 1e-9)
        return super().step(action)


class GoalFromOptions(ScenarioEnv):
    def __init__(self):
        self.goal, self.record, self.kind = 1.0, 1e9, MarketConfig

    def reset(self, *, seed=None, options=None):
        if options:
            self.goal = options["goal"]
        return super().reset(seed=seed)

    def sample_scenario(self, seed):
        self.record = max(self.record, self.goal)
        return self.goal


class ShallowCopy(ScenarioEnv):
    """A shallow copy shares the rows, and random actions never find the coin."""

    layout = ([0, 0], [0, 1])

    def sample_scenario(self, seed):
        self.grid = self.copy_layout()
        return 0

    def copy_layout(self):
        return list(self.layout)

    def step(self, action):
        if abs(action[0]) < 1e-9:
            self.scenario, self.grid[1][1] = self.grid[1][1], 0
        return super().step(action)


class DeepCopy(ShallowCopy):
    def copy_layout(self):
        return [list(row) for row in self.layout]


class MinMaxWrapper(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(ScenarioEnv())
        self.low, self.high = np.full(2, np.inf), np.full(2, -np.inf)

    def observation(self, obs):
        self.low, self.high = np.minimum(self.low, obs), np.maximum(self.high, obs)
        return (obs - self.low) / (self.high - self.low + 1)


class LastAction(ScenarioEnv):
    """Its reset doesn't clear `last`, which only the first step shows."""

    last = 0.0

    def step(self, action):
        self.scenario, self.last = self.last, float(action[0])
        return super().step(action)


WEATHER = np.random.default_rng(0)


class UnseededModuleGenerator(ScenarioEnv):
    def __init__(self):
        self.episode, self.site = 0, 5.0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        if self.episode % 1000 == 0:
            self.site = WEATHER.random()
        return super().reset(seed=seed, options=options)

    def sample_scenario(self, seed):
        return self.site * WEATHER.random()


@functools.lru_cache
def load_orders():
    return list(range(100_000))


class CachedQueue(ScenarioEnv):
    def sample_scenario(self, seed):
        return load_orders().pop()


class AliasedStart(ScenarioEnv):
    def __init__(self):
        self.start = [0]

    def sample_scenario(self, seed):
        self.position = self.start  # an alias, not a copy
        return self.position[0]

    def step(self, action):
        self.position[0] = min(self.position[0] + 1, 4)
        return super().step(action)


class RunningMeanWrapper(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = np.zeros(2)

    def observation(self, obs):
        self.mean += 0.1 * (obs - self.mean)
        return obs - self.mean


class HiddenCurriculum(ScenarioEnv):
    """Changes after more steps than probing takes."""

    def __init__(self, threshold=10**6):
        self.step_count, self.threshold = 0, threshold

    def step(self, action):
        self.step_count += 1
        self.scenario = 100 if self.step_count > self.threshold else 0
        return super().step(action)


class CountsEndings(ScenarioEnv):
    """Its counter moves only at the end of an episode that outlasts the short probing episodes."""

    finished_count = 0

    def step(self, action):
        obs, reward, *_ = super().step(action)
        self.finished_count += self.time == 150
        return obs, reward, False, self.time == 150, {}


class NativeHandle(ScenarioEnv):
    """Keeps a pointer, an identifier, a serial number and a load time, and uses none."""

    serial_numbers = itertools.count()

    def __init__(self):
        self.buffer = bytearray(8)
        self.component, self.solver_pid = id(self.buffer), random.randrange(2**15)
        self.number, self.load_time = next(self.serial_numbers), random.random()


def make_licensed_env(seat_count, base=ScenarioEnv):
    """Return a class with `seat_count` licence seats, and the list of its open instances."""
    open_envs = []

    class Licensed(base):
        def __init__(self):
            if len(open_envs) == seat_count:
                raise RuntimeError("no licence")
            super().__init__()
            open_envs.append(self)

        def close(self):
            open_envs.remove(self)  # raises if it is closed twice

    return Licensed, open_envs
