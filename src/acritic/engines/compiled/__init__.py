"""The compiled engine, which runs a JAX environment and the learner in one XLA loop."""
