"""The forward and backward pass, and the state of each model in training."""
