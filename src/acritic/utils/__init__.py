"""General helpers: JAX configuration, worker processes, formatting and statistical tests."""
