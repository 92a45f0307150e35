"""Many short runs on the compiled engine, without a full run's evaluations or files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from acritic.algorithm import Algorithm
from acritic.engines.compiled.engine import CompiledEngine
from acritic.engines.config import RunInputs, StaticConfig, split_config
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.policy.policy import Policy
from acritic.utils.jax_runtime import get_cpu_device

Name = TypeVar("Name")
T = TypeVar("T")

SMALL_OFF_POLICY_SETTINGS: dict[str, Any] = {
    "envs": 10,
    "width": 32,
    "batch_size": 64,
    "learning_rate": 3e-3,
    "gamma": 0.95,
    "tau": 0.05,
}
"""Changes to a `classic` preset that make its values converge within thousands of updates."""


def train_in_stages(
    algorithm: Algorithm, env: ResolvedEnv, steps: int, seed: int, count: int = 1
) -> Iterator[CompiledEngine]:
    """Train as `acritic.train` would, and yield the engine after each of `count` equal stages."""
    config, inputs = build_engine_inputs(algorithm, env, steps, seed)
    engine = CompiledEngine(config, inputs, JaxVecEnv.from_resolved_env(env), get_cpu_device())
    vector_step_count = int(inputs.total_steps) // algorithm.envs
    for target_step in compute_stage_ends(vector_step_count, count) * algorithm.envs:
        while engine.step < target_step:
            engine.run_slice(target_step)
        yield engine


def build_engine_inputs(
    algorithm: Algorithm, env: ResolvedEnv, steps: int, seed: int
) -> tuple[StaticConfig, RunInputs]:
    """Return the engine's arguments for a run of `steps`, rounded down to whole rollouts."""
    spec = env.codec.build_spec(env.max_episode_steps)
    algorithm = algorithm.resolve_auto_settings(spec, steps)
    steps -= steps % (algorithm.experience.steps * algorithm.envs)
    config, inputs = split_config(algorithm, spec, steps, seed)
    # `code_key` forces a recompilation in case a user-defined class has changed. The experiments'
    # subclasses never change, so their runs can share one compiled function.
    return config._replace(code_key=None), inputs


def compute_stage_ends(steps: int, count: int) -> np.ndarray:
    """Return the step at which each of `count` equal stages of `steps` ends."""
    return np.arange(1, count + 1) * steps // count


def train_policies(
    algorithm: Algorithm, env: ResolvedEnv, steps: int, seed: int, count: int = 1
) -> Iterator[Policy]:
    """Yield the policy after each stage of `train_in_stages`."""
    for engine in train_in_stages(algorithm, env, steps, seed, count):
        yield Policy(engine.get_learner_state().get_policy_params(), env.codec, {})


def measure_over_seeds(
    measure_fn: Callable[[Any, int], Any], variants: Mapping[Name, Any], seeds: Iterable[int]
) -> dict[Name, np.ndarray]:
    """Return `measure_fn(variant, seed)` for each of `variants`, with `seeds` on the first axis."""
    seeds = list(seeds)
    # Order the runs by seed, so that different variants compile concurrently.
    runs = {(name, seed): (variants[name], seed) for seed in seeds for name in variants}
    results = run_in_threads(measure_fn, runs)
    return {name: np.array([results[name, seed] for seed in seeds]) for name in variants}


def run_in_threads(function: Callable[..., T], arguments: Mapping[Name, tuple]) -> dict[Name, T]:
    """Call `function` with each tuple of `arguments` in a thread pool, and return the results."""
    executor = ThreadPoolExecutor()
    try:
        futures = {name: executor.submit(function, *args) for name, args in arguments.items()}
        return {name: future.result() for name, future in futures.items()}
    finally:
        executor.shutdown(cancel_futures=True)  # after Ctrl-C, wait only for calls that have begun
