"""The vocabulary that every other package shares. It needs numpy and nothing else."""
