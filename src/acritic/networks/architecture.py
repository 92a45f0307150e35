"""The factory that builds a `Network` from a function class and its sizes."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from acritic.errors import AcriticError
from acritic.networks.encoders import Encoder
from acritic.networks.gru import GRU
from acritic.networks.layers import (
    MLP,
    Activation,
    CustomBody,
    Initialiser,
    Linear,
    Quadratic,
    Table,
)
from acritic.networks.network import (
    FeatureMask,
    Network,
    RecurrentNetwork,
    get_private_features,
    get_recurrent_layout,
)
from acritic.spaces.spec import Spec

FunctionClass = Literal["mlp", "linear", "tabular"] | Callable[..., Callable]
"""A built-in body's name, or a factory `f(inputs, outputs, key=)` of Equinox modules."""

MAX_TABLE_STATES = 10**7


class Architecture(NamedTuple):
    """The description from which actors and critics build their networks.

    Attributes:
        spec: The sizes of the encoded observations and actions.
        kind: The function class of the body.
        width: The number of units in each hidden layer of an MLP.
        depth: The number of hidden layers of an MLP.
        activation: The nonlinearity of an MLP.
        normalise: Whether an MLP applies RMS normalisation to its hidden layers.
        init: Draws the initial weights of an MLP and of the encoder.
    """

    spec: Spec
    kind: FunctionClass = "mlp"
    width: int = 64
    depth: int = 2
    activation: Activation = "relu"
    normalise: bool = False
    init: Initialiser = Initialiser("uniform")

    def build(
        self, outputs: int, key: Array, *, gain: float = 1, action: bool = False, critic: int = 0
    ) -> Network:
        """Build one network.

        Args:
            outputs: The size of the output vector.
            key: The random key for the initial weights.
            gain: The scale of an MLP's initial outputs. Linear and tabular networks start at 0.
            action: Whether the network takes an action after the observation.
            critic: The number of the critic, from 1; or 0 for the network that acts, from which
                the `critic_only` features are hidden.

        Returns:
            A `RecurrentNetwork` if `spec` has a recurrent state, and otherwise a `Network`.

        Raises:
            AcriticError: If the function class can't represent these inputs.
        """
        encoder_key, body_key = jax.random.split(key)
        # Only an MLP convolves grids. The other function classes read their cells directly.
        spec = self.spec if self.kind == "mlp" else dataclasses.replace(self.spec, grids=())
        encoded_size = Encoder.get_output_size(spec)
        input_size = encoded_size + spec.cell_size + (spec.action_size if action else 0)

        body: Callable[[Array], Array]
        if callable(self.kind):
            body = CustomBody.of(self.kind, input_size, outputs, body_key)
        elif self.kind == "tabular":
            body = self._build_table(outputs, action)
        elif self.kind == "linear":
            body = _build_linear(input_size, outputs, action)
        else:
            body = self._build_mlp(input_size, outputs, gain, body_key)

        encoder = Encoder.of(spec, self.init, encoder_key)
        private_features = get_private_features(spec)
        feature_mask = FeatureMask(private_features) if private_features and not critic else None
        if not spec.cell_size:
            return Network(encoder, body, feature_mask)
        # The encoder folds small indices into its key, so 2**20 gives an independent one.
        cell = GRU.of(encoded_size, spec.cell_size, jax.random.fold_in(encoder_key, 2**20))
        return RecurrentNetwork(
            encoder, body, feature_mask, cell=cell, slot=critic, **get_recurrent_layout(spec)
        )

    def _build_mlp(self, input_size: int, output_size: int, gain: float, key: Array) -> MLP:
        sizes = [input_size, *[self.width] * self.depth, output_size]
        gains = [*[None] * self.depth, gain]
        keys = jax.random.split(key, len(gains))
        layers = tuple(
            self.init.create_layer(*shape, layer_gain, layer_key)
            for shape, layer_gain, layer_key in zip(
                itertools.pairwise(sizes), gains, keys, strict=True
            )
        )
        return MLP(layers, self.activation, self.normalise)

    def _build_table(self, output_size: int, takes_action: bool) -> Table:
        category_counts = self.spec.category_counts
        if self.spec.history:
            raise AcriticError(
                "network='tabular' can't be used with history, recurrent or smoothness. "
                "Set network to linear or mlp."
            )
        if takes_action or self.spec.image_shapes or 0 in category_counts:
            inputs = "continuous actions" if takes_action else "continuous observations"
            raise AcriticError(
                f"network='tabular' can't be indexed by {inputs}. Set network to linear or mlp."
            )
        state_count = math.prod(category_counts)
        if state_count > MAX_TABLE_STATES:
            raise AcriticError(
                f"network='tabular' supports up to {MAX_TABLE_STATES:,} states, and this "
                f"observation space has {state_count:,}. Set network to mlp."
            )
        return Table(jnp.zeros((state_count, output_size), jnp.float32), category_counts)


def _build_linear(input_size: int, output_size: int, takes_action: bool) -> Linear | Quadratic:
    feature_count = Quadratic.count_features(input_size) if takes_action else input_size
    weight = jnp.zeros((feature_count, output_size), jnp.float32)
    linear = Linear(weight, jnp.zeros(output_size, jnp.float32))
    return Quadratic(linear) if takes_action else linear
