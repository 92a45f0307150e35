"""Vector environments: in-process, in worker processes, Gymnasium's own, and in JAX."""
