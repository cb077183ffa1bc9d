"""Rollouts in which the model uses tools, drives an outside harness or advises another model."""
