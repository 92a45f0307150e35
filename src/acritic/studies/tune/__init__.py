"""Hyperparameter search with Optuna, and validation of its result on held-out seeds."""
