"""The compiled `act` and `learn` functions that a Python loop calls.

Flattening the learner's modules at every call would cost more than acting does. So these functions
take the learner's state packed by a `PytreePacker`, and `act` takes only the arrays that it reads.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.codegen.partial_eval import StagedFunction, stage_function
from acritic.engines.config import RunInputs, StaticConfig
from acritic.engines.host.pytree_packing import PytreePacker
from acritic.engines.learner import act, init_learner, learn_from_rollout
from acritic.transition import Transition
from acritic.types import PyTree
from acritic.utils import jax_runtime

MAX_WINDOW_STEPS = 1024

jit_init_learner = jax_runtime.jit_with_options(init_learner, static_argnums=0)


class HostFunctions(NamedTuple):
    """The compiled functions of one `StaticConfig`.

    Attributes:
        act: Maps `(actor_arrays, inputs, memory, obs, is_first, step)` to the result of
            `learner.act`. `is_first` may be None unless `reads_is_first` is true.
        learn: Maps `(arrays, storage, inputs, rollout)` to the new `arrays` and `storage`, and
            whether the metrics are finite. It donates `arrays` and `storage`.
        packer: Converts a `LearnerState` without its storage to and from `arrays`.
        actor_indices: The indices of `actor_arrays` within `arrays`.
        reads_is_first: Whether `act` depends on `is_first`.
        staged: `act` split into a JAX function that precomputes constants and random draws, and
            NumPy code for each step. It is None if `act` can't run in NumPy.
        window_steps: The number of vector steps for which `staged` precomputes at a time.
    """

    act: Callable
    learn: Callable
    packer: PytreePacker
    actor_indices: list[int]
    reads_is_first: bool
    staged: StagedFunction | None
    window_steps: int


@functools.lru_cache(maxsize=32)
def build_host_functions(config: StaticConfig) -> HostFunctions:
    """Trace and return the functions for `config`, which all runs with that config share."""
    float_settings = np.zeros(config.algorithm_treedef.num_leaves, np.float32)
    inputs = RunInputs(float_settings, np.uint32(0), np.int32(1))
    learner, memory, row = jit_init_learner.eval_shape(config, inputs)
    learner = learner._replace(storage=None)
    packer = PytreePacker(learner)
    array_shapes = jax.eval_shape(lambda tree: packer.pack_tree(tree, jnp), learner)
    step_shapes = memory, row.obs, row.truncated

    def act_on_packed(
        arrays: list[Array],
        inputs: RunInputs,
        memory: PyTree,
        obs: Array,
        is_first: Array | None,
        step: Array,
    ) -> PyTree:
        if is_first is None:
            is_first = jnp.zeros(len(obs), bool)
        learner = packer.unpack_tree(arrays)
        return act(config, inputs, learner, memory, obs, is_first, jnp.int32(step))

    *is_leaf_read, reads_is_first, _ = _find_read_inputs(
        act_on_packed, array_shapes, inputs, *step_shapes, 0
    )
    # Index 0 is the packed vector, which is always passed.
    actor_indices = [0, *(i for i in range(1, len(array_shapes)) if is_leaf_read[i])]

    def act_on_actor_arrays(actor_arrays: list[Array], *arguments: PyTree) -> PyTree:
        # An array that is never read is represented by its shape.
        arrays = list(array_shapes)
        for index, array in zip(actor_indices, actor_arrays, strict=True):
            arrays[index] = array
        return act_on_packed(arrays, *arguments)

    def learn_on_packed(
        arrays: list[Array], storage: PyTree, inputs: RunInputs, rollout: Transition
    ) -> tuple[list[Array], PyTree, Array]:
        learner = packer.unpack_tree(arrays)._replace(storage=storage)
        learner = learn_from_rollout(config, inputs, learner, rollout)
        arrays = packer.pack_tree(learner._replace(storage=None), jnp)
        return arrays, learner.storage, learner.is_finite()

    window_steps = min(config.build_algorithm(inputs).experience.steps, MAX_WINDOW_STEPS)
    staged = None
    if window_steps > 1:  # Precomputing is itself a call into JAX, so one step would gain nothing.
        constants = [array_shapes[index] for index in actor_indices], inputs
        staged = _stage_act(
            act_on_actor_arrays, constants, step_shapes, window_steps, len(row.reward)
        )
    return HostFunctions(
        act=jax_runtime.jit_with_options(act_on_actor_arrays),
        learn=jax_runtime.jit_with_options(learn_on_packed, donate_argnums=(0, 1)),
        packer=packer,
        actor_indices=actor_indices,
        reads_is_first=reads_is_first,
        staged=staged,
        window_steps=window_steps,
    )


def _find_read_inputs(function: Callable, *arguments: PyTree) -> list[bool]:
    """Return whether `function` reads each leaf of `arguments`."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    read_ids = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    read_ids |= set(map(id, jaxpr.outvars))
    return [id(variable) in read_ids for variable in jaxpr.invars]


def _stage_act(
    act_fn: Callable, constants: tuple, step_shapes: tuple, window_steps: int, env_count: int
) -> StagedFunction | None:
    """Stage `act_fn`. The result's `compute_constants` takes `(actor_arrays, inputs, step)`."""

    def act_at_step(constants: tuple, step: Array, *step_inputs: PyTree) -> PyTree:
        return act_fn(*constants, *step_inputs, step)

    staged = stage_function(act_at_step, constants, window_steps, *step_shapes)
    if staged is None:
        return None

    def compute_window_constants(
        actor_arrays: list[Array], inputs: RunInputs, start_step: Array
    ) -> dict[str, Array]:
        steps = start_step + env_count * np.arange(window_steps, dtype=np.int32)
        return staged.compute_constants((actor_arrays, inputs), steps)

    return staged._replace(compute_constants=jax_runtime.jit_with_options(compute_window_constants))
