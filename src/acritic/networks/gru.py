"""A gated recurrent unit (Cho et al. 2014)."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from acritic.networks.layers import Initialiser, Linear


class GRU(eqx.Module):
    """h ← (1 - z) h + z tanh(Wx + r Uh), with the update gate z and the reset gate r.

    Attributes:
        inputs: Projects the input x onto z, r and the candidate state, in that order.
        recurrence: The `[size, 3 * size]` matrix that projects the state h in the same way.
    """

    inputs: Linear
    recurrence: Array

    @classmethod
    def of(cls, input_size: int, size: int, key: Array) -> Self:
        """Build a GRU with `input_size` inputs and a state of `size`, drawing weights by `key`."""
        keys = jax.random.split(key)
        init = Initialiser("normal")
        weight = init.create_layer(input_size, 3 * size, None, keys[0]).weight
        # The update gates' biases give the units initial time scales from 100 steps down to 1.
        bias = jnp.zeros(3 * size, jnp.float32)
        bias = bias.at[:size].set(jnp.linspace(-math.log(100), 2, size))
        recurrence = init.create_layer(size, 3 * size, None, keys[1]).weight
        return cls(Linear(weight, bias), recurrence)

    @property
    def size(self) -> int:
        """The size of the state."""
        return len(self.recurrence)

    def __call__(self, x: Array, state: Array) -> Array:
        return self._update_state(self.inputs(x), state)

    def unroll_sequence(self, x: Array, recorded_states: Array, restarts: Array) -> Array:
        """Run the GRU over sequences.

        Args:
            x: `[time, batch, inputs]` inputs.
            recorded_states: `[time, batch, size]` states before each step, recorded while acting.
            restarts: `[time, batch, 1]` booleans, true where the recorded state replaces the
                computed one. The first step always starts from the recorded state.

        Returns:
            The `[time, batch, size]` states after each step.
        """

        def step_fn(state: Array, step_inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            projected_input, recorded_state, is_restart = step_inputs
            previous_state = jnp.where(is_restart, recorded_state, state)
            state = self._update_state(projected_input, previous_state)
            return state, state

        initial_state = recorded_states[0]
        return jax.lax.scan(step_fn, initial_state, (self.inputs(x), recorded_states, restarts))[1]

    def _update_state(self, projected_input: Array, state: Array) -> Array:
        input_gates, input_candidate = jnp.split(projected_input, [2 * self.size], axis=-1)
        state_gates, state_candidate = jnp.split(state @ self.recurrence, [2 * self.size], axis=-1)
        gates = 0.5 + 0.5 * jnp.tanh(0.5 * (input_gates + state_gates))  # the logistic sigmoid
        z, r = jnp.split(gates, 2, axis=-1)
        return state + z * (jnp.tanh(input_candidate + r * state_candidate) - state)
