"""The precision of float32 matrix products.

By default, NVIDIA GPUs since the A100 round the operands to TF32, which has 10 mantissa bits.
Both context managers are thread-local, act at trace time, and have no effect on a CPU.
"""

from contextlib import AbstractContextManager

import jax


def require_full_precision() -> AbstractContextManager:
    """Trace products in full float32, whatever `jax_default_matmul_precision` is."""
    return jax.default_matmul_precision("highest")


def prefer_full_precision() -> AbstractContextManager:
    """Trace products in full float32, unless the user has set `jax_default_matmul_precision`."""
    configured = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(configured or "highest")
