"""Agents: rollouts in which the model uses tools, drives a harness or advises another model."""
