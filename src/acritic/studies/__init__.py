"""Studies of many runs: seed sweeps, statistical comparison and hyperparameter search."""
