"""The progress of a run, and the random keys that are derived from it."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.types import IntermittentMetric, PyTree
from acritic.utils.prng import FAST_PRNG_IMPL


class Clock(NamedTuple):
    """The step counters that schedules depend on.

    Attributes:
        step: The environment steps so far, summed over the parallel environments.
        total: The step budget of the run.
        updates: The number of completed calls of `Algorithm.update`.
    """

    step: Array
    total: Array
    updates: Array

    @property
    def progress(self) -> Array:
        """The fraction of the budget that is spent: 0 at the start, and at most 1."""
        return jnp.minimum(self.step / self.total, 1)

    def run_every(
        self, period: int, update_fn: Callable, value: PyTree, has_aux: bool = False
    ) -> PyTree:
        """Apply `update_fn` to `value` at every `period`-th update.

        Args:
            period: The static number of updates between two calls of `update_fn`.
            update_fn: Maps `value` to a new value of the same structure.
            value: The argument of `update_fn`.
            has_aux: Whether `update_fn` returns a pair of the new value and a dict of metrics.

        Returns:
            `update_fn(value)` if it is due, and otherwise `value`. With `has_aux`, a pair of that
            and the metrics, which are logged only for the updates that computed them.
        """
        if period == 1:
            return update_fn(value)
        is_due = (self.updates + 1) % period == 0
        if not has_aux:
            return jax.lax.cond(is_due, update_fn, lambda unchanged: unchanged, value)
        # With `jit`, the shape evaluation and the branch share one trace of `update_fn`.
        jitted_fn = jax.jit(update_fn)
        zero_metrics = jax.tree.map(jnp.zeros_like, jitted_fn.eval_shape(value)[1])
        value, metrics = jax.lax.cond(
            is_due, jitted_fn, lambda unchanged: (unchanged, zero_metrics), value
        )
        return value, {name: IntermittentMetric(metric, is_due) for name, metric in metrics.items()}


class RandomStream(IntEnum):
    """The independent uses of randomness. Resumed runs depend on these numbers."""

    INIT = 0
    ACT = 1
    UPDATE = 2
    ENVIRONMENT = 3
    EVALUATION = 4
    HINDSIGHT = 5
    CLONING = 6
    RESET = 7


def derive_key(
    seed: Array | int, stream: RandomStream, counter: Array | int = 0, fast: bool = True
) -> Array:
    """Return the random key for one use of randomness.

    No key is carried from step to step, so evaluating or saving can't change a run's draws.

    Args:
        seed: The seed of the run.
        stream: What the key is for.
        counter: The index of the use within `stream`, such as the step or the update.
        fast: Whether to use acritic's faster generator instead of JAX's Threefry.
    """
    root_key = jax.random.key(seed, impl=FAST_PRNG_IMPL if fast else "threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(root_key, stream), counter)
