"""The host engine, which steps Gymnasium environments in Python and learns in JAX."""
