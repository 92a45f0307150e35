"""The run directory: its checkpoints, metrics and learning curve, and loading its policies."""
