"""Runs episodes, and records each of the model's turns as tokens."""
