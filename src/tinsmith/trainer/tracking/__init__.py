"""Where a run's results go: the terminal, the trajectory files, TensorBoard and W&B."""
