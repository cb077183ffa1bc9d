"""Environments, which grade a model's replies and may answer them over several turns."""
