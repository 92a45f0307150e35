"""A network, its optimiser state and its target network, as one immutable value."""

import dataclasses
from collections.abc import Callable
from typing import Literal, Self, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from acritic.clock import Clock
from acritic.optim.partitioned import check_differentiable, partition_network
from acritic.optim.whitening import scale_by_whitening
from acritic.types import PyTree

OptimiserMethod = (
    Literal["adam", "whitened", "rmsprop", "sgd"] | Callable[..., optax.GradientTransformation]
)
"""A built-in optimiser's name, or a function from the learning rate to an Optax transformation."""


class Optimiser(eqx.Module):
    """The configuration of a gradient method. `Trainable` holds its state.

    Attributes:
        rate: The learning rate at the start of the run.
        method: "adam", "whitened", "rmsprop", "sgd", or a function such as `optax.adamw`.
        decay: The fraction of `rate` that linear decay removes by the end of the run.
        max_norm: The global norm to clip gradients to, or None not to clip them.
    """

    rate: float
    method: OptimiserMethod = eqx.field(static=True, default="adam")
    decay: float = 0.0
    max_norm: float | None = None

    def get_learning_rate(self, clock: Clock) -> Array:
        """Return the scheduled learning rate at `clock`."""
        return self.rate * (1 - self.decay * clock.progress)

    def build_transformation(self, learning_rate: Array | float) -> optax.GradientTransformation:
        """Return the Optax transformation that clips gradients and steps by `learning_rate`."""
        clipping = [] if self.max_norm is None else [optax.clip_by_global_norm(self.max_norm)]
        if callable(self.method):
            return optax.chain(*clipping, self.method(learning_rate))
        if self.method == "whitened":
            return optax.chain(*clipping, scale_by_whitening(), optax.scale(-learning_rate))
        scalings = {
            "adam": optax.scale_by_adam(),
            "rmsprop": optax.scale_by_rms(decay=0.99, eps=1e-5, eps_in_sqrt=False),
            "sgd": optax.identity(),
        }
        # These methods are elementwise, and run faster on one flat vector than on many arrays.
        direction = optax.flatten(optax.chain(*clipping, scalings[self.method]))
        return optax.chain(direction, optax.scale(-learning_rate))

    def apply_gradient(
        self, network: PyTree, gradient: PyTree, moments: list[Array], clock: Clock
    ) -> tuple[PyTree, list[Array]]:
        """Take one optimiser step.

        Args:
            network: The parameters to update.
            gradient: The gradient of the loss, in the structure of `network`.
            moments: The leaves of the Optax state.
            clock: The progress of the run, for the learning rate.

        Returns:
            The new `network` and the new `moments`.
        """
        transformation = self.build_transformation(self.get_learning_rate(clock))
        state_treedef = jax.tree.structure(jax.eval_shape(transformation.init, network))
        state = jax.tree.unflatten(state_treedef, moments)
        updates, state = transformation.update(gradient, state, network)
        if callable(self.method):
            # Weight decay must not change an array that has no gradient, such as a fixed σ.
            updates = jax.tree.map(
                lambda update, leaf: jnp.where(leaf.any(), update, 0), updates, gradient
            )
        return optax.apply_updates(network, updates), jax.tree.leaves(state)


class Running(eqx.Module):
    """Running statistics inside a network, such as batch norm's, which `descend` doesn't train.

    Attributes:
        kept: The pytree of statistics. Read it through `value`.
    """

    kept: PyTree = eqx.field(converter=lambda statistics: jax.tree.map(jnp.asarray, statistics))

    @property
    def value(self) -> PyTree:
        """The statistics, with gradients stopped."""
        return jax.lax.stop_gradient(self.kept)


class Trainable(eqx.Module):
    """A network with its optimiser state. Create it with `of`; calling it calls the network.

    Attributes:
        network: The current parameters.
        optimiser: The gradient method.
        moments: The leaves of the Optax state, so that stored runs don't depend on its classes.
            They follow the order of the network's fields, which therefore must not change.
        loss: The loss at the last call of `descend`.
        target: The target network, or None if the algorithm keeps none.
        auxiliary_loss: None, or a second loss function of the network, such as imitation.
            `descend` adds its gradient, scaled by the norm of the main loss's gradient.
    """

    network: PyTree
    optimiser: Optimiser
    moments: list[Array]
    loss: Array
    target: PyTree
    auxiliary_loss: PyTree = None

    @classmethod
    def of(cls, network: PyTree, optimiser: Optimiser, *, target: bool = False) -> Self:
        """Pair `network` with a new state of `optimiser`.

        Args:
            network: Any Equinox module or pytree of floats. Its arrays are trained. If it has
                leaves such as functions or integers, those and its Python floats are constants.
            optimiser: The gradient method.
            target: Whether to keep a target network, which starts equal to `network`.

        Raises:
            AcriticError: If `network` has an integer or boolean array.
        """
        network = partition_network(network)
        check_differentiable(network)
        moments = jax.tree.leaves(optimiser.build_transformation(optimiser.rate).init(network))
        return cls(network, optimiser, moments, jnp.float32(0), network if target else None)

    def __call__(self, *inputs: Array) -> PyTree:
        return self.network(*inputs)

    @overload
    def descend(self, loss: Callable[[PyTree], Array], clock: Clock) -> Self: ...

    @overload
    def descend(self, loss: Callable, clock: Clock, has_aux: bool) -> tuple[Self, PyTree]: ...

    def descend(self, loss: Callable, clock: Clock, has_aux: bool = False) -> PyTree:
        """Take one gradient step on `loss`.

        Args:
            loss: Maps the network to a scalar. Everything that it closes over is a constant.
            clock: The progress of the run, for the learning rate.
            has_aux: Whether `loss` returns a pair of the scalar and any other value.

        Returns:
            The updated `Trainable`; with `has_aux`, a pair of that and the other value.
        """
        output, gradient = jax.value_and_grad(loss, has_aux=has_aux)(self.network)
        if self.auxiliary_loss is not None:
            norm = jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
            auxiliary_gradient = jax.grad(self.auxiliary_loss)(self.network)
            gradient = jax.tree.map(
                lambda main, auxiliary: main + norm * auxiliary, gradient, auxiliary_gradient
            )
        network, moments = self.optimiser.apply_gradient(
            self.network, gradient, self.moments, clock
        )
        loss_value = output[0] if has_aux else output
        updated = dataclasses.replace(self, network=network, moments=moments, loss=loss_value)
        return (updated, output[1]) if has_aux else updated

    def track(self, tau: float) -> Self:
        """Return a copy after one Polyak update: target ← τ·network + (1-τ)·target."""
        target = optax.incremental_update(self.network, self.target, tau)
        return dataclasses.replace(self, target=target)

    def with_network(self, network: PyTree) -> Self:
        """Return a copy in which `network` replaces both the network and any target network."""
        network = partition_network(network)
        target = None if self.target is None else network
        return dataclasses.replace(self, network=network, target=target)

    def with_statistics(self, other: PyTree) -> Self:
        """Return a copy with the `Running` statistics of the same-shaped network `other`."""
        network = replace_nodes_of_type(Running, other, self.network)
        return dataclasses.replace(self, network=network)


def replace_nodes_of_type(node_type: type, source: PyTree, tree: PyTree) -> PyTree:
    """Return `tree` with each `node_type` replaced by the node at the same path in `source`."""

    def select_node(node: PyTree, source_node: PyTree) -> PyTree:
        return source_node if isinstance(node, node_type) else node

    return jax.tree.map(select_node, tree, source, is_leaf=lambda node: isinstance(node, node_type))


def strip_optimisers(tree: PyTree) -> PyTree:
    """Return `tree` with each `Trainable` replaced by its network."""

    def is_trainable(node: PyTree) -> bool:
        return isinstance(node, Trainable)

    return jax.tree.map(
        lambda node: node.network if is_trainable(node) else node, tree, is_leaf=is_trainable
    )
