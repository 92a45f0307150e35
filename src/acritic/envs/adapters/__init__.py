"""Adapters for gymnax and JAX environments, and errors for unsupported environment APIs."""
