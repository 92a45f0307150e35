"""The "whitened" optimiser: Muon-like updates for hidden matrices, and Adam for all other arrays.

Muon orthogonalises a matrix's momentum M at every update, so that the update is equally large in
all directions. That doubles the update time of a small network. Here the update is
(E[M Mᵀ])^(-1/2) M, and the inverse root is recomputed only every `ROOT_INTERVAL` updates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from acritic.optim.hooks import find_hidden_matrices
from acritic.types import PyTree
from acritic.utils.matmul_precision import require_full_precision

COVARIANCE_INTERVAL = 8  # updates between two samples of M Mᵀ
ROOT_INTERVAL = 64  # updates between two inverse roots, after the first `ROOT_INTERVAL` updates
MOMENTUM_RATE = 0.1  # weight of the newest gradient in M
COVARIANCE_RATE = 0.15  # weight of the newest sample in E[M Mᵀ]
EIGENVALUE_FLOOR = 1e-5  # relative to the trace
NEWTON_SCHULZ_ITERATIONS = 16
# The RMS of each whitened update before the learning rate is applied; 0.2 is typical of Adam.
UPDATE_RMS = 0.2


class WhiteningState(NamedTuple):
    """Each list has one entry for each hidden matrix. Checkpoints store the leaves by position."""

    update_count: Array
    momenta: list[Array]
    covariances: list[Array]
    inverse_roots: list[Array]
    adam: optax.OptState


def scale_by_whitening() -> optax.GradientTransformation:
    """Return the Optax transformation. `find_hidden_matrices` selects the arrays to whiten."""
    adam = optax.flatten(optax.scale_by_adam())

    def init_fn(network: PyTree) -> WhiteningState:
        matrices, other_arrays = _split_leaves(network)
        momenta = [jnp.zeros_like(matrix) for matrix in matrices]
        zeros = [jnp.zeros((len(matrix), len(matrix)), matrix.dtype) for matrix in matrices]
        return WhiteningState(jnp.int32(0), momenta, zeros, zeros, adam.init(other_arrays))

    def update_fn(
        gradient: PyTree, state: WhiteningState, params: PyTree = None
    ) -> tuple[PyTree, WhiteningState]:
        matrix_gradients, other_gradients = _split_leaves(gradient)
        adam_updates, adam_state = adam.update(other_gradients, state.adam)
        momenta = optax.incremental_update(matrix_gradients, state.momenta, MOMENTUM_RATE)

        def update_covariances(
            covariances: list[Array], roots: list[Array]
        ) -> tuple[list[Array], list[Array]]:
            samples = [_multiply_matrices(momentum, momentum.T) for momentum in momenta]
            covariances = optax.incremental_update(samples, covariances, COVARIANCE_RATE)
            is_due = (state.update_count % ROOT_INTERVAL == 0) | (
                state.update_count < ROOT_INTERVAL
            )
            return covariances, jax.lax.cond(
                is_due, lambda: list(map(_compute_inverse_root, covariances)), lambda: roots
            )

        covariances, roots = jax.lax.cond(
            state.update_count % COVARIANCE_INTERVAL == 0,
            update_covariances,
            lambda *unchanged: unchanged,
            state.covariances,
            state.inverse_roots,
        )
        whitened_updates = [
            _normalise_update(_multiply_matrices(root, momentum))
            for root, momentum in zip(roots, momenta, strict=True)
        ]
        updates = _merge_leaves(gradient, whitened_updates, adam_updates)
        new_state = WhiteningState(state.update_count + 1, momenta, covariances, roots, adam_state)
        return updates, new_state

    return optax.GradientTransformation(init_fn, update_fn)  # type: ignore[arg-type]


def _split_leaves(tree: PyTree) -> tuple[list[Array], list[Array]]:
    """Return the hidden matrices of `tree`, and its other leaves."""
    matrices: list[Array] = []
    other_arrays: list[Array] = []
    for leaf, is_hidden in zip(jax.tree.leaves(tree), find_hidden_matrices(tree), strict=True):
        (matrices if is_hidden else other_arrays).append(leaf)
    return matrices, other_arrays


def _merge_leaves(like: PyTree, matrices: PyTree, other_arrays: PyTree) -> PyTree:
    """Invert `_split_leaves`, giving a tree with the structure of `like`."""
    sources = {True: iter(matrices), False: iter(other_arrays)}
    leaves = [next(sources[is_hidden]) for is_hidden in find_hidden_matrices(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _multiply_matrices(left: Array, right: Array) -> Array:
    """Multiply in float32: TF32's error exceeds `EIGENVALUE_FLOOR`, and the root would diverge."""
    with require_full_precision():
        return left @ right


def _normalise_update(update: Array) -> Array:
    return UPDATE_RMS * update * jax.lax.rsqrt(jnp.square(update).mean() + 1e-30)


def _compute_inverse_root(covariance: Array) -> Array:
    """Return `covariance`^(-1/2), up to a positive factor, by Newton-Schulz iteration."""
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    normalised = covariance / (jnp.trace(covariance) + 1e-30) + EIGENVALUE_FLOOR * identity

    def refine_roots(_: Array, roots: tuple[Array, Array]) -> tuple[Array, Array]:
        root, inverse_root = roots
        correction = 1.5 * identity - _multiply_matrices(0.5 * inverse_root, root)
        return _multiply_matrices(root, correction), _multiply_matrices(correction, inverse_root)

    return jax.lax.fori_loop(0, NEWTON_SCHULZ_ITERATIONS, refine_roots, (normalised, identity))[1]
