"""Network bodies, which map `[..., inputs]` to `[..., outputs]`, and their initialisation."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.errors import AcriticError
from acritic.optim.hooks import is_square_matrix
from acritic.optim.partitioned import PartitionedModule, check_differentiable
from acritic.types import PyTree

Activation = Literal["relu", "tanh"]
InitialisationScheme = Literal["uniform", "normal", "orthogonal"]


class Linear(eqx.Module):
    """An affine layer, with an `[inputs, outputs]` `weight` and an `[outputs]` `bias`."""

    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class Initialiser(NamedTuple):
    """Draws the initial weights of layers.

    Attributes:
        scheme: "orthogonal" is the PPO authors' scheme, and "uniform" is the TD3 authors'.
            "normal" preserves the variance from layer to layer, and starts every output near 0.
    """

    scheme: InitialisationScheme

    def create_layer(
        self, input_size: int, output_size: int, gain: float | None, key: Array
    ) -> Linear:
        """Return a randomly initialised layer.

        Args:
            input_size: The number of inputs.
            output_size: The number of outputs.
            gain: The scale of an output layer's weights, or None for a hidden layer.
            key: The random key.
        """
        shape = input_size, output_size
        if self.scheme == "orthogonal":
            init_fn = jax.nn.initializers.orthogonal(math.sqrt(2) if gain is None else gain)
            return Linear(init_fn(key, shape, jnp.float32), jnp.zeros(output_size, jnp.float32))
        if self.scheme == "normal":
            std = (1 if gain is None else 0.01) / math.sqrt(input_size)
            weight = std * jax.random.normal(key, shape, jnp.float32)
            return Linear(weight, jnp.zeros(output_size, jnp.float32))
        limit = (1 if gain is None else gain) / math.sqrt(input_size)
        # The extra row is the bias.
        rows = jax.random.uniform(key, (input_size + 1, output_size), jnp.float32, -limit, limit)
        return Linear(rows[:-1], rows[-1])


class MLP(eqx.Module):
    """A multilayer perceptron. It defines all the methods of `acritic.optim.hooks`.

    Attributes:
        layers: The hidden layers, followed by the linear output layer.
        activation: The nonlinearity after each hidden layer.
        normalise: Whether to apply RMS normalisation before each activation.
    """

    layers: tuple[Linear, ...]
    activation: Activation = eqx.field(static=True)
    normalise: bool = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        for layer in self.layers[:-1]:
            x = normalise_rms(layer(x)) if self.normalise else layer(x)
            x = jnp.tanh(x) if self.activation == "tanh" else jax.nn.relu(x)
        return self.layers[-1](x)

    def mark_hidden_matrices(self) -> PyTree:
        """Return this module with each array replaced by whether to whiten it.

        The weights between two hidden layers are whitened, whatever their shape. So is an input or
        output weight that is square, because the optimiser state of stored runs has that layout.
        """
        inner_indices = range(1, len(self.layers) - 1)
        marks = []
        for index, layer in enumerate(self.layers):
            is_inner = index in inner_indices and min(layer.weight.shape) > 1
            marks += [is_inner or is_square_matrix(layer.weight), False]  # weight and bias
        return jax.tree.unflatten(jax.tree.structure(self), marks)

    def with_scaled_outputs(self, factor: Array) -> Self:
        """Return a copy whose outputs are multiplied by the scalar `factor`."""
        output_layer = jax.tree.map(lambda array: factor * array, self.layers[-1])
        return eqx.tree_at(lambda mlp: mlp.layers[-1], self, output_layer)

    def with_zero_input_weights(self, unused: np.ndarray) -> Self:
        """Return a copy that ignores input i wherever `unused[i]` is true.

        `unused` may be shorter than the input. This runs outside `jit`.
        """
        weight = np.array(self.layers[0].weight)
        weight[unused.nonzero()] = 0
        return eqx.tree_at(lambda mlp: mlp.layers[0].weight, self, weight)


def normalise_rms(x: Array) -> Array:
    """Return `x` divided by its root mean square over the last axis."""
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


class Quadratic(eqx.Module):
    """A linear layer over the inputs and their pairwise products.

    A Q function that is linear in the action has the same best action in every state, so this is
    the smallest function class from which a deterministic policy can learn.
    """

    linear: Linear

    @staticmethod
    def count_features(input_size: int) -> int:
        """Return the number of inputs that `linear` needs for `input_size` inputs."""
        return input_size + input_size * (input_size + 1) // 2

    def __call__(self, x: Array) -> Array:
        rows, columns = np.triu_indices(x.shape[-1])
        return self.linear(jnp.concatenate([x, x[..., rows] * x[..., columns]], axis=-1))


class Table(eqx.Module):
    """A lookup table, whose input is the concatenation of one-hot vectors.

    Attributes:
        rows: The outputs for each combination of categories.
        category_counts: The length of each one-hot vector.
    """

    rows: Array
    category_counts: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        index: Any = 0
        for start, stop in itertools.pairwise([0, *itertools.accumulate(self.category_counts)]):
            index = index * (stop - start) + x[..., start:stop].argmax(-1)
        return self.rows[index]


class CustomBody(PartitionedModule):
    """A user's Equinox module for one input vector, vectorised over any leading axes."""

    @classmethod
    def of(
        cls, factory: Callable[..., Any], input_size: int, output_size: int, key: Array
    ) -> "CustomBody":
        """Create the module by calling `factory(input_size, output_size, key=key)`.

        Raises:
            AcriticError: If the module has an array that isn't float, or the wrong output shape.
        """
        module = factory(input_size, output_size, key=key)
        body = cls.from_module(module)
        check_differentiable(body.weights)
        shape = jax.eval_shape(lambda: module(jnp.zeros(input_size, jnp.float32))).shape
        if shape != (output_size,):
            raise AcriticError(
                f"The module from network(inputs, outputs, key=) returns shape {shape}, but "
                f"outputs is {output_size}. Make it return a vector of shape ({output_size},)."
            )
        return body

    def __call__(self, x: Array) -> Array:
        outputs = jax.vmap(self.combine_leaves())(x.reshape(-1, x.shape[-1]))
        return outputs.reshape(*x.shape[:-1], -1)
