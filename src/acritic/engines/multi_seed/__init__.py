"""Training several runs of the compiled engine together, under `jax.vmap`."""
