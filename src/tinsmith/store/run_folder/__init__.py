"""The folder of a training run: its config, logs and checkpoints."""
