"""Return and advantage estimators. Time is the first axis of every array."""

import jax
import jax.numpy as jnp
from jax import Array


def same_shape(*arrays: Array) -> None:
    """Check that all `arrays` have the same shape.

    Shapes `[B]` and `[B, 1]` silently broadcast to `[B, B]`. An algorithm with that bug often still
    learns, so the bug is hard to find without this check.

    Raises:
        ValueError: If the shapes differ.
    """
    shapes = [jnp.shape(array) for array in arrays]
    if len(set(shapes)) > 1:
        raise ValueError(
            f"Expected arrays of one shape, but got {shapes}. Squeeze any extra axis of size 1."
        )


def discounted_sums(terms: Array, discounts: Array) -> Array:
    """Compute x_t = terms_t + discounts_t x_{t+1} backwards in time, with x_T = 0.

    Args:
        terms: The values to sum, of shape `[T, ...]`.
        discounts: The discount at each step, of the same shape. A 0 ends a sum.

    Returns:
        The sums x, of the same shape.

    Raises:
        ValueError: If the shapes differ.
    """
    same_shape(terms, discounts)

    def step_backwards(next_sum: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        term, discount = step
        total = term + discount * next_sum
        return total, total

    final_sum = jnp.zeros_like(terms[0])
    _, sums = jax.lax.scan(step_backwards, final_sum, (terms, discounts), reverse=True)
    return sums


def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Compute generalised advantage estimates, A_t = δ_t + γλ A_{t+1} (Schulman et al. 2016).

    Args:
        reward: The rewards, of shape `[T, ...]` like the other arrays.
        value: V(obs).
        next_value: V(next_obs).
        terminated: Whether each step terminated, which stops the bootstrap and the recursion.
        truncated: Whether each step was truncated, which stops only the recursion.
        gamma: The discount factor γ.
        gae_lambda: The trace decay λ.

    Returns:
        The advantages, of shape `[T, ...]`.

    Raises:
        ValueError: If the shapes differ.
    """
    same_shape(reward, value, next_value, terminated, truncated)
    td_error = reward + gamma * jnp.where(terminated, 0, next_value) - value
    return discounted_sums(td_error, jnp.where(terminated | truncated, 0, gamma * gae_lambda))


def standardised(values: Array, scale: Array | None = None) -> Array:
    """Subtract the mean of `values`, and divide by `scale`.

    Args:
        values: An array of any shape.
        scale: The divisor. The default is the standard deviation of `values`.

    Returns:
        The standardised values. A single value is returned unchanged, since it would become 0.
    """
    if values.size == 1:
        return values
    centred = values - values.mean()
    if scale is None:
        scale = values.std()
    return centred / (scale + 1e-8)
