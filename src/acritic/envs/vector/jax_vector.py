"""`JaxVecEnv`, which vectorises a JAX environment for compiled loops."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from acritic.clock import RandomStream, derive_key
from acritic.envs.jax_env import JaxEnv, get_jax_env_attribute, validate_jax_step_result
from acritic.envs.resolution import ResolvedEnv
from acritic.errors import AcriticError
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.masks import MASK_METHOD, concatenate_mask
from acritic.storage.pytrees import is_prng_key
from acritic.types import PyTree
from acritic.utils.matmul_precision import require_full_precision

# A step of a game has a few hundred operations, and one of rigid-body physics has many more.
EXPENSIVE_OPERATION_COUNT = 2000


class JaxStepResult(NamedTuple):
    """The result of a step, with a leading axis over the sub-environments."""

    states: PyTree
    obs: Array  # encoded
    reward: Array
    terminated: Array
    info: dict[str, Array]


class _StepTrace(NamedTuple):
    info_keys: list[str]
    operation_count: int


@dataclasses.dataclass(frozen=True)
class JaxVecEnv:
    """The pure counterpart of `VecEnv`: a vmapped `JaxEnv` with encoded observations and actions.

    The caller holds the states, and applies resets and the time limit. Tracing any method raises
    `AcriticError` if the environment's results have the wrong form.

    Attributes:
        cache_key: Instances with equal keys are equal, so as static arguments of `jax.jit` they
            share compiled functions.
        env: The environment.
        codec: The codec of its spaces.
    """

    cache_key: Hashable
    env: JaxEnv = dataclasses.field(compare=False)
    codec: SpaceCodec = dataclasses.field(compare=False)

    @classmethod
    def from_resolved_env(cls, resolved_env: ResolvedEnv) -> Self:
        """Vectorise `resolved_env.jax_env`."""
        codec = resolved_env.codec
        return cls((resolved_env.compilation_key, codec.options.mask), resolved_env.jax_env, codec)

    @property
    def info_keys(self) -> list[str]:
        """The keys of the scalars in a step's `info`."""
        return _trace_step(self).info_keys

    @property
    def is_expensive(self) -> bool:
        """Whether a step has so many operations that it is slow to compile and to run."""
        return _trace_step(self).operation_count > EXPENSIVE_OPERATION_COUNT

    def derive_key(self, seed: Array, stream: RandomStream, counter: Array | int) -> Array:
        """Return the key for `counter` in `stream`, of the PRNG that the environment accepts."""
        return derive_key(seed, stream, counter, get_jax_env_attribute(self.env, "fast_keys"))

    def derive_keys(
        self, seed: Array, stream: RandomStream, counter: Array | int, count: int
    ) -> Array:
        """Return the result of `derive_key`, split into `count` keys."""
        return jax.random.split(self.derive_key(seed, stream, counter), count)

    def reset(self, keys: Array) -> tuple[PyTree, Array]:
        """Return an initial state and its encoded observation for each of `keys`."""
        return jax.vmap(self._reset_one)(keys)

    def step(self, states: PyTree, actions: Array, keys: Array) -> JaxStepResult:
        """Step each of `states` with its encoded action and its key."""
        return jax.vmap(self._step_one)(states, actions, keys)

    def _reset_one(self, key: Array) -> tuple[PyTree, Array]:
        with require_full_precision():
            result = self.env.reset(key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise AcriticError("A JAX environment's reset must return state, observation.")
        state, obs = result
        # The cast removes weak types, so that the state has the same type after a step.
        return _cast_state(state, state), self._encode_obs(state, obs)

    def _step_one(self, state: PyTree, action: Array, key: Array) -> JaxStepResult:
        with require_full_precision():
            result = self.env.step(state, self.codec.actions.decode(action, jnp), key)
        next_state, obs, reward, terminated, info = validate_jax_step_result(result)
        if jnp.size(reward) != 1:
            raise AcriticError(
                f"The environment's reward has shape {jnp.shape(reward)}, "
                "where one number is expected. Return a scalar."
            )
        return JaxStepResult(
            obs=self._encode_obs(next_state, obs),
            states=_cast_state(next_state, state),
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            terminated=jnp.asarray(terminated, bool).reshape(()),
            info=info,
        )

    def _encode_obs(self, state: PyTree, obs: PyTree) -> Array:
        mask = None
        if self.codec.observations.takes_mask:
            if not hasattr(self.env, MASK_METHOD):
                raise AcriticError(
                    f"The policy needs an action mask. Define the method {MASK_METHOD}(state)."
                )
            with require_full_precision():
                mask = getattr(self.env, MASK_METHOD)(state)
            mask = concatenate_mask(mask, self.codec.actions, jnp.asarray, jnp)
        return self.codec.observations.flatten_traced(obs, jnp, mask)


@functools.lru_cache(maxsize=16)
def _trace_step(vec_env: JaxVecEnv) -> _StepTrace:
    """Trace one reset and one step, which also raises any error in the environment's code."""
    spec = vec_env.codec.build_spec()
    key = jax.eval_shape(lambda: vec_env.derive_key(jnp.uint32(0), RandomStream.ENVIRONMENT, 0))
    action = jax.ShapeDtypeStruct((spec.action_size,), "int32" if spec.is_discrete else "float32")
    state = jax.eval_shape(vec_env._reset_one, key)[0]
    traced, result = jax.make_jaxpr(vec_env._step_one, return_shape=True)(state, action, key)
    return _StepTrace(list(result.info), _count_operations(traced.jaxpr))


def _count_operations(jaxpr: Jaxpr) -> int:
    return sum(
        1 + sum(map(_count_operations, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _cast_state(state: PyTree, template: PyTree) -> PyTree:
    """Return `state` with the dtypes of `template`, because a loop's state can't change its type.

    Raises:
        AcriticError: If they differ in more than precision. A cast from float to int, for example,
            would lose data silently.
    """

    def describe_leaf(leaf: PyTree) -> str:
        return f"{str(jnp.result_type(leaf)).rstrip('0123456789')}{list(jnp.shape(leaf))}"

    def cast_leaf(template_leaf: PyTree, leaf: PyTree) -> Array:
        if is_prng_key(leaf):
            return leaf
        return jax.lax.convert_element_type(leaf, jnp.result_type(template_leaf))

    expected = jax.tree.map(describe_leaf, template)
    actual = jax.tree.map(describe_leaf, state)
    if jax.tree.flatten(expected) != jax.tree.flatten(actual):
        raise AcriticError(
            f"The environment's reset returns a state of {expected}, and its step one of {actual}. "
            "They must match: write 0.0 for a float, for instance."
        )
    return jax.tree.map(cast_leaf, template, state)
