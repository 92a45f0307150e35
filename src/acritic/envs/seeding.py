"""Seeding a sub-environment, isolating its random generators, and restoring them on a resume."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from acritic.envs.introspection import GENERATOR_TYPES, Attribute, find_generators, has_type
from acritic.envs.properties import EnvProperties

GeneratorStates = dict[str, Any]
"""By the generator's attribute path, or by "numpy" or "random" for a module's global generator."""


def derive_episode_seed(*keys: int) -> int:
    """Return a 31-bit seed that is independent of those for any other `keys`.

    The keys are typically the run's seed, a `RandomStream`, a sub-environment and an episode. With
    `seed + index`, runs with adjacent seeds would share most of their episodes.
    """
    return int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1)


class ResetSnapshot(NamedTuple):
    """What is needed to repeat a reset in a new instance. Checkpoints store it by position."""

    seed: int  # the last seed that the environment was given
    reset_count: int  # the unseeded resets since then, including this one; 0 if this one was seeded
    generator_states: GeneratorStates  # immediately before this reset


class SeededEnv:
    """Wraps an environment that acritic built, and records a `ResetSnapshot` at each reset.

    If the environment draws from NumPy's or Python's global generator, a private generator replaces
    the global one during each call. Otherwise, seeding one sub-environment or an evaluation
    environment would seed all the others too.

    Args:
        env: The environment.
        properties: Says which global generators it uses, and whether state outlives its resets.

    Attributes:
        step: The environment's `step`.
        reset_snapshot: The snapshot of the last reset.
        first_reset: The seed and the result of a reset that `env` has already done, if any. If the
            first call of `reset` has the same seed, it returns that result without another reset.
    """

    def __init__(self, env: Any, properties: EnvProperties) -> None:
        self.env = env
        self.properties = properties
        self.reset_snapshot = ResetSnapshot(0, 0, {})
        self.generator_attributes: dict[str, Attribute] = {}
        self.global_generators: dict[str, Any] = {}
        self.reset_call_count = 0
        self.first_reset: tuple | None = None
        self.step = env.step
        self._reset_env = env.reset
        if properties.uses_numpy_random or properties.uses_python_random:
            self.step = functools.partial(self._call_with_private_generators, env.step)
            self._reset_env = functools.partial(self._call_with_private_generators, env.reset)

    def reset(self, *, seed: int | None) -> Any:
        """Update `reset_snapshot`, and return the result of `env.reset(seed=seed)`."""
        if seed is None:
            last_seed = self.reset_snapshot.seed
            reset_count = self.reset_snapshot.reset_count + 1
        else:
            last_seed = seed
            reset_count = 0
            self._seed_private_generators(seed)
        self.reset_call_count += 1
        # Some generators are created on first use or by a seed, so the slow search is repeated
        # after each seeded reset, and whenever the number of calls is a power of 2.
        if self.reset_call_count.bit_count() == 1 or reset_count == 1:
            self.generator_attributes = find_generators(self.env)
        self.reset_snapshot = ResetSnapshot(last_seed, reset_count, self.get_generator_states())
        if self.reset_call_count == 1 and self.first_reset and self.first_reset[0] == seed:
            return self.first_reset[1]
        return self._reset_env(seed=seed)

    def repeat_reset(self, snapshot: ResetSnapshot) -> Any:
        """Start the episode of `snapshot` again, and return the result of its reset."""
        if snapshot.reset_count:
            self.reset(seed=snapshot.seed)
            if self.properties.has_hidden_state:
                # Repeating the resets in between advances any counter of episodes.
                for _ in range(snapshot.reset_count - 1):
                    self._reset_env(seed=None)
        self.set_generator_states(snapshot.generator_states)
        result = self.reset(seed=None if snapshot.reset_count else snapshot.seed)
        self.reset_snapshot = snapshot
        return result

    def get_generator_states(self) -> GeneratorStates:
        """Return the current state of each known generator of the environment."""
        states = {
            path: get_generator_state(attribute.value)
            for path, attribute in self.generator_attributes.items()
        }
        states["numpy"] = get_generator_state(self.global_generators.get("numpy"))
        states["random"] = self.global_generators.get("random")
        return {path: state for path, state in states.items() if state is not None}

    def set_generator_states(self, states: GeneratorStates) -> None:
        """Restore the result of `get_generator_states`. Only a resume may call this."""
        self.generator_attributes = find_generators(self.env)
        for path in self.generator_attributes.keys() & states.keys():
            _set_generator_state(self.generator_attributes[path].value, states[path])
        if "numpy" in self.global_generators and "numpy" in states:
            _set_generator_state(self.global_generators["numpy"], states["numpy"])
        if "random" in self.global_generators and "random" in states:
            self.global_generators["random"] = _to_python_random_state(states["random"])

    def _seed_private_generators(self, seed: int) -> None:
        if self.properties.uses_numpy_random:
            self.global_generators["numpy"] = np.random.MT19937(seed)
        if self.properties.uses_python_random:
            # The prefix separates this sequence from that of the environment's `random.seed(seed)`.
            # Changing it would change every seeded run.
            self.global_generators["random"] = random.Random(f"copy {seed}").getstate()

    def _call_with_private_generators(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        private = self.global_generators
        outer_numpy_generator = np.random.get_bit_generator()
        outer_python_state = random.getstate() if "random" in private else None
        np.random.set_bit_generator(private.get("numpy", outer_numpy_generator))
        if outer_python_state:
            random.setstate(private["random"])
        try:
            return method(*args, **kwargs)
        finally:
            np.random.set_bit_generator(outer_numpy_generator)
            if outer_python_state:
                private["random"] = random.getstate()
                random.setstate(outer_python_state)


def are_different(first: Any, second: Any) -> bool:
    """Return whether two numbers, arrays or generator states differ. NaN equals NaN."""
    if isinstance(first, dict) and isinstance(second, dict):
        return any(are_different(first[key], second.get(key)) for key in first)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return not np.array_equal(first, second, equal_nan=True)
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return True
    return first != second and (first == first or second == second)


def get_generator_state(generator: Any) -> Any:
    """Return the state of a NumPy or Python random generator, or None for any other object."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if has_type(generator, GENERATOR_TYPES):
        return getattr(generator, "bit_generator", generator).state
    return None


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(_to_python_random_state(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _to_python_random_state(state: Any) -> tuple:
    """Convert the lists that JSON has made back to the tuples that `random.setstate` requires."""
    return tuple(tuple(part) if isinstance(part, list) else part for part in state)
