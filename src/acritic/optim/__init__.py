"""Optimisers, and `Trainable`, which pairs a network with its optimiser state."""
